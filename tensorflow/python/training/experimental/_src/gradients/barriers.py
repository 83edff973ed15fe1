"""Stops differentiation at a tensor, or makes it an error to get there."""

from typing import Callable, List, Sequence, Tuple

import numpy as np
from tensorflow.python.framework import dtypes
from tensorflow.python.ops import array_ops, custom_gradient, math_ops

from ..compat import tf_graphs
from ..compat.type_aliases import Tensor
from ..graph import assertions

_INTEGER_DTYPE_BY_SIZE = {2: dtypes.int16, 4: dtypes.int32, 8: dtypes.int64}
_GRADIENT_IS_ZERO = assertions.ScalarRule(
  lambda gradient: math_ops.equal(gradient, 0),
  "chunked_softmax_cross_entropy has no second derivative. For a gradient "
  "penalty, use the plain loss. The gradient that flows into its gradient "
  "must be 0",
)


def detach(x: Tensor) -> Tensor:
  """Returns the real float tensor `x`, cut off from all that it came from.

  `stop_gradient` is not enough: `tf.gradients` walks on through it, and into
  any loop behind it. It does not walk through an integer tensor.
  """
  bits = array_ops.bitcast(x, _INTEGER_DTYPE_BY_SIZE[x.dtype.size])
  return array_ops.stop_gradient(array_ops.bitcast(bits, x.dtype.base_dtype))


def forbid_second_derivative(inputs: Sequence[Tensor]) -> Tensor:
  """Returns a float32 zero whose gradient with respect to `inputs` fails a run.

  Add it to a hand-written gradient that cannot be differentiated again. It
  cannot fail while the graph is built: a persistent tape builds the second
  derivatives of a `tf.function`, whether or not they are used.
  """

  def grad_fn(output_grad: Tensor) -> List[Tensor]:
    if not tf_graphs.in_xla_function():  # XLA drops assertions; it gets NaN.
      output_grad = _GRADIENT_IS_ZERO.enforce(output_grad)
    is_unused = _GRADIENT_IS_ZERO.holds(output_grad)
    zero_or_nan = array_ops.where_v2(is_unused, 0.0, np.nan)
    return [
      array_ops.fill(array_ops.shape(x), math_ops.cast(zero_or_nan, x.dtype))
      for x in inputs
    ]

  def zero(*_: Tensor) -> Tuple[Tensor, Callable[[Tensor], List[Tensor]]]:
    return array_ops.zeros([]), grad_fn

  return custom_gradient.custom_gradient(zero)(*inputs)
