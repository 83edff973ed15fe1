"""Pools batch norm's mean and variance over micro-batches and replicas.

Means and variances cannot be added, but raw sums can. So the moments of each
part become three rows, [count, sum, sum of squares], with a column for each
channel. The rows of all parts are added, and converted back.

The rows are float64, so that a large mean does not drown the variance. They are
stored in checkpoints, so their order and their meaning must not change.
"""

from typing import Optional, Tuple

from tensorflow.python.framework import dtypes
from tensorflow.python.ops import array_ops, math_ops

from ..compat import tf_compat
from ..compat.type_aliases import Tensor


def to_sums(
  count: Tensor,
  mean: Tensor,
  variance: Tensor,
  mean_error: Optional[Tensor] = None,
) -> Tensor:
  """Returns the rows [count, sum, sum of squares] of some values.

  Args:
    count: The number of values in each channel, a scalar. If it is 0, the rows
      are zeros, even if the moments are NaN.
    mean: The mean of each channel.
    variance: The mean of `(x - mean) ** 2`, without Bessel's correction.
    mean_error: The mean of `x - mean`, if it is known. This is the rounding
      error of `mean`, which matters where the mean is far above the spread.
  """
  count, mean, variance = (
    math_ops.cast(x, dtypes.float64) for x in (count, mean, variance)
  )
  if mean_error is None:
    exact_mean, mean_square = mean, mean * mean + variance
  else:
    mean_error = math_ops.cast(mean_error, dtypes.float64)
    exact_mean = mean + mean_error
    mean_square = mean * (mean + 2 * mean_error) + variance
  rows = tf_compat.stack([array_ops.ones_like(mean), exact_mean, mean_square])
  return math_ops.mul_no_nan(rows, count)


def from_sums(sums: Tensor) -> Tuple[Tensor, Tensor, Tensor]:
  """Returns each channel's count, mean and variance, given rows of `to_sums`.

  The variance has no Bessel's correction. Both moments are 0 if the count is.
  """
  count = sums[0]
  mean = math_ops.div_no_nan(sums[1], count)
  variance = math_ops.div_no_nan(sums[2], count) - mean * mean
  # Rounding can leave a constant channel with a variance just below 0.
  return count, mean, math_ops.maximum(variance, 0)
