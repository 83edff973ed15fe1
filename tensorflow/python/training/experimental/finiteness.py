"""An exact test for NaN and Inf that usually costs one pass over the data."""

from typing import Sequence

from tensorflow.python.framework import dtypes
from tensorflow.python.ops import array_ops, math_ops

from . import branching, gradient_ops, tf_compat


def faults(gradients: Sequence[gradient_ops.Gradient]) -> tf_compat.Tensor:
  """A bool vector that tells, for each gradient, whether it is not finite."""
  # NaN and Inf survive a sum, so a finite sum clears all. Large finite values
  # may overflow it too, so any other sum is followed by a look at each value.
  totals = [
    math_ops.cast(
      math_ops.reduce_sum(gradient_ops.values(gradient_ops.widen(gradient))),
      dtypes.float32,
    )
    for gradient in gradients
  ]
  return branching.cond(
    math_ops.is_finite(math_ops.add_n(totals)),
    lambda: array_ops.zeros([len(gradients)], dtypes.bool),
    lambda: ~gradient_ops.each_finite(gradients),
  )
