"""Where differentiation must stop, or must not come."""

from typing import Callable, List, Sequence, Tuple

import numpy as np
from tensorflow.python.framework import dtypes
from tensorflow.python.ops import array_ops, custom_gradient, math_ops

from ..compat import tf_graphs
from ..compat.type_aliases import Tensor
from ..graph import assertions

_BITS = {2: dtypes.int16, 4: dtypes.int32, 8: dtypes.int64}
_FIRST_ORDER = assertions.ScalarRule(
  lambda gradient: math_ops.equal(gradient, 0),
  "chunked_softmax_cross_entropy has no second derivative; use the plain loss "
  "for a gradient penalty. The gradient by its gradient must be 0",
)


def detach(x: Tensor) -> Tensor:
  """The real float tensor `x`, with no way back that a gradient could find.

  `tf.gradients` walks on through `stop_gradient`, and into any loop behind it.
  """
  bits = array_ops.bitcast(x, _BITS[x.dtype.size])
  return array_ops.stop_gradient(array_ops.bitcast(bits, x.dtype.base_dtype))


def forbid_second_derivative(inputs: Sequence[Tensor]) -> Tensor:
  """A float32 0 that fails a run which differentiates it by `inputs`.

  It cannot fail sooner: a persistent tape builds the second derivatives of a
  `tf.function`, whether or not they are used.
  """

  def gradients(upstream: Tensor) -> List[Tensor]:
    if not tf_graphs.in_xla_function():  # XLA drops assertions.
      upstream = _FIRST_ORDER.enforce(upstream)
    poison = array_ops.where_v2(_FIRST_ORDER.holds(upstream), 0.0, np.nan)
    return [
      array_ops.fill(array_ops.shape(x), math_ops.cast(poison, x.dtype))
      for x in inputs
    ]

  def zero(*_: Tensor) -> Tuple[Tensor, Callable[[Tensor], List[Tensor]]]:
    return array_ops.zeros([]), gradients

  return custom_gradient.custom_gradient(zero)(*inputs)
