"""Exact tests for NaN and Inf, and the norm that such a test gives away."""

from typing import Dict, List, NamedTuple, Optional, Sequence

import numpy as np
from tensorflow.python.framework import constant_op, dtypes
from tensorflow.python.ops import array_ops, math_ops, nn_ops

from ..compat import tf_compat
from ..compat.type_aliases import Gradient, Tensor
from ..graph import control_flow, placement
from . import gradient_ops

# Below this many numbers, an op's fixed cost outweighs its work.
_SMALL = 2**12
_MOST_IN_A_GROUP = 64


class KnownFiniteness(NamedTuple):
  """A note on a list of gradients: the result of a test that was built."""

  finite: Tensor


class GradientStats(NamedTuple):
  """What one pass over some gradients shows.

  Attributes:
    faults: A bool vector that tells, for each, whether it is not finite.
    norm: Their global norm, in float64. A float32 one beyond 1e19 is Inf.
  """

  faults: Tensor
  norm: Tensor


def compute_stats(
  gradients: Sequence[Gradient], others: Sequence[Tensor] = ()
) -> GradientStats:
  """`others` are tested after `gradients`, but are no part of the norm."""
  # One pass, as a rule. NaN and Inf survive a sum of squares, so a finite sum
  # clears all. Large finite values may overflow it too, so any other sum is
  # followed by a look at each value.
  count = len(gradients)
  values = [
    gradient_ops.cast(x, gradient_ops.accumulation_dtype(x.dtype))
    for x in map(gradient_ops.values, [*gradients, *others])
  ]
  of_gradients = _groups(values[:count])
  places = of_gradients + [
    [count + i for i in g] for g in _groups(values[count:])
  ]
  groups = [[values[i] for i in group] for group in places]

  def half_of_squares(group: List[Tensor]) -> Tensor:
    with placement.on_device_of(group[0]):
      x = tf_compat.stack(group) if group[1:] else group[0]
      return math_ops.cast(nn_ops.l2_loss(x), dtypes.float64)

  halves = list(map(half_of_squares, groups))
  half = math_ops.add_n(halves[: len(of_gradients)])

  def look_at_each() -> Tensor:
    shared = [i for i, group in enumerate(groups) if len(group) > 1]
    alone = [i for i, group in enumerate(groups) if len(group) == 1]
    finite = [_each_finite(groups[i]) for i in shared]
    if alone:
      inner = gradient_ops.AllAxes()  # A branch cannot see an outer constant.
      finite.append(
        tf_compat.stack([_is_finite(groups[i][0], inner) for i in alone])
      )
    order = np.argsort(np.concatenate([places[i] for i in shared + alone]))
    return ~array_ops.gather(array_ops.concat(finite, 0), order)

  faults = control_flow.cond(
    math_ops.is_finite(math_ops.add_n([half, *halves[len(of_gradients) :]])),
    lambda: array_ops.zeros([len(values)], dtypes.bool),
    look_at_each,
    large=True,
  )
  return GradientStats(faults, math_ops.sqrt(2 * half))


def _groups(values: Sequence[Tensor]) -> List[List[int]]:
  """Indices of `values`: small ones of a kind together, and others alone."""
  alike: Dict[object, List[int]] = {}
  for i, value in enumerate(values):
    size = value.shape.num_elements()
    is_small = size is not None and size <= _SMALL
    kind = (
      (value.dtype, value.device, *value.shape.as_list()) if is_small else i
    )
    alike.setdefault(kind, []).append(i)
  return [
    indices[start : start + _MOST_IN_A_GROUP]
    for indices in alike.values()
    for start in range(0, len(indices), _MOST_IN_A_GROUP)
  ]


def _each_finite(group: List[Tensor]) -> Tensor:
  """A bool vector with an entry for each tensor of one shape."""
  with placement.on_device_of(group[0]):
    finite = math_ops.is_finite(tf_compat.stack(group))
    axes = math_ops.range(1, array_ops.rank(finite))
    return math_ops.reduce_all(finite, axes)


def _is_finite(x: Tensor, axes: gradient_ops.AllAxes) -> Tensor:
  with placement.on_device_of(x):
    finite = math_ops.is_finite(x)
    return math_ops.reduce_all(finite, axes.of(finite))


def all_finite(gradients: Sequence[Optional[Gradient]]) -> Tensor:
  """A bool scalar; None counts as finite."""
  present = [g for g in gradients if g is not None]
  if not present:
    return constant_op.constant(True)
  axes = gradient_ops.AllAxes()
  return math_ops.reduce_all([_is_finite(_testable(g), axes) for g in present])


def _testable(gradient: Gradient) -> Tensor:
  # TensorFlow 1.15 has no IsFinite kernel for bfloat16.
  numbers = gradient_ops.values(gradient)
  is_bfloat = getattr(numbers, "dtype", None) == dtypes.bfloat16
  return gradient_ops.upcast(numbers) if is_bfloat else numbers
