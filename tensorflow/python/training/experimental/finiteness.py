"""Exact tests for NaN and Inf."""

from typing import Sequence

from tensorflow.python.framework import constant_op, dtypes
from tensorflow.python.ops import array_ops, math_ops

from . import branching, gradient_ops, tf_compat


def faults(gradients: Sequence[gradient_ops.Gradient]) -> tf_compat.Tensor:
  """A bool vector that tells, for each gradient, whether it is not finite."""
  # One pass, as a rule. NaN and Inf survive a sum, so a finite sum clears all.
  # Large finite values may overflow it too, so any other sum is followed by a
  # look at each value.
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
    lambda: ~_each_finite(gradients),
  )


def _each_finite(
  gradients: Sequence[gradient_ops.Gradient],
) -> tf_compat.Tensor:
  """A bool vector that tells, for each gradient, whether it is finite."""
  return tf_compat.stack(
    [math_ops.reduce_all(math_ops.is_finite(_testable(g))) for g in gradients]
  )


def all_finite(gradients: Sequence[gradient_ops.Gradient]) -> tf_compat.Tensor:
  """A bool scalar; None counts as finite."""
  present = [g for g in gradients if g is not None]
  if not present:
    return constant_op.constant(True)
  return math_ops.reduce_all(_each_finite(present))


def _testable(gradient: gradient_ops.Gradient) -> tf_compat.Tensor:
  # TensorFlow 1.15 has no IsFinite kernel for bfloat16.
  numbers = gradient_ops.values(gradient)
  is_bfloat = getattr(numbers, "dtype", None) == dtypes.bfloat16
  return gradient_ops.widen(numbers) if is_bfloat else numbers
