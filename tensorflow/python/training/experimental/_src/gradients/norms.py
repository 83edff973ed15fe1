"""Euclidean norms that neither overflow nor underflow.

A norm is held as two factors, `peak * root`: the largest magnitude, and the
norm of the numbers divided by it. No square is then larger than 1.
"""

from typing import List, Optional, Sequence, Tuple

from tensorflow.python.ops import array_ops, math_ops, nn_ops

from ..compat import tf_compat
from ..compat.type_aliases import Scalar, Tensor
from ..graph import ordering, placement
from . import gradient_ops

Axes = Optional[Sequence[int]]


def norm_factors(parts: Sequence[Tensor], axes: Axes) -> Tuple[Tensor, Tensor]:
  """Returns `(peak, root)` for the norm of all `parts` together.

  Args:
    parts: float32 or float64 tensors, all of one type.
    axes: The axes that the norm spans, which are kept with length 1; or None
      for one scalar norm of everything.
  """
  every_axis = gradient_ops.AllAxes()

  def peak_of(i: int) -> Tensor:
    over = every_axis.of(parts[i]) if axes is None else axes
    with placement.on_device_of(parts[i]):
      return math_ops.reduce_max(math_ops.abs(parts[i]), over, axes is not None)

  # The floor serves parts that are empty or all zero.
  floor = gradient_ops.smallest_normal(parts[0].dtype)
  peak = math_ops.maximum(
    _largest(ordering.build_in_groups(parts, peak_of)), floor
  )

  def squares_of(i: int) -> Tensor:
    with placement.on_device_of(parts[i]):
      if axes is None:
        return nn_ops.l2_loss(parts[i] / peak)  # Half of their sum.
      return math_ops.reduce_sum(math_ops.square(parts[i] / peak), axes, True)

  total = math_ops.add_n(ordering.build_in_groups(parts, squares_of))
  return peak, math_ops.sqrt(2 * total if axes is None else total)


def limit(parts: Sequence[Tensor], bound: Scalar, axes: Axes) -> List[Tensor]:
  """Scales `parts` down to a norm of `bound`, where their norm is larger.

  Elsewhere no bit changes, and so NaN and Inf are kept.
  """
  peak, root = norm_factors(parts, axes)
  too_long = peak * root > bound
  one = array_ops.ones_like(peak)
  # Two steps, because bound / (peak * root) can underflow.
  divisor = array_ops.where_v2(too_long, peak, one)
  factor = array_ops.where_v2(too_long, bound / root, one)
  return [
    gradient_ops.map_values(lambda x: x / divisor * factor, p) for p in parts
  ]


def _largest(tensors: Sequence[Tensor]) -> Tensor:
  if len(tensors) == 1:
    return tensors[0]
  return math_ops.reduce_max(tf_compat.stack(tensors), axis=0)
