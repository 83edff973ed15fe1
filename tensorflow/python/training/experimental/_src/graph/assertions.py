"""Checks of values that are known only in a run."""

from typing import Callable, NamedTuple

from tensorflow.python.ops import array_ops, math_ops

from ..base import tf_compat
from ..base.aliases import Tensor
from . import branching, placement


class Rule(NamedTuple):
  """What a scalar must be like, and the message if it is not."""

  holds: Callable[[Tensor], Tensor]
  message: str

  def checked(self, value: Tensor) -> Tensor:
    """`value`, which fails a run in which it is no scalar or breaks this."""
    with placement.on_host():
      good = self.holds(value)
      if value.shape.ndims is None:
        is_scalar = math_ops.equal(array_ops.rank(value), 0)
        good = math_ops.reduce_all(good) & is_scalar
      check = tf_compat.assert_op(good, [self.message + ", got", value])
      return array_ops.reshape(branching.after([check], value), [])

  def as_scalar(self, value: Tensor) -> Tensor:
    """`value`, checked only if its rank is unknown."""
    return self.checked(value) if value.shape.ndims is None else value
