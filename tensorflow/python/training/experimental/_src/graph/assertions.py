"""Checks of values that are known only in a run."""

from tensorflow.python.ops import array_ops, math_ops

from ..base import tf_compat
from ..base.aliases import Tensor
from . import branching


def checked_scalar(value: Tensor, good: Tensor, message: str) -> Tensor:
  """`value`, which fails a run in which it is no scalar or is not `good`."""
  if value.shape.ndims is None:
    good = math_ops.reduce_all(good) & math_ops.equal(array_ops.rank(value), 0)
  check = tf_compat.assert_op(good, [message + ", got", value])
  return array_ops.reshape(branching.after([check], value), [])
