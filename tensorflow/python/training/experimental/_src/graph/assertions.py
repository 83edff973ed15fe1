"""Checks of values that are known only in a run."""

from typing import Callable, NamedTuple

from tensorflow.python.ops import array_ops, math_ops

from ..compat import tf_compat
from ..compat.type_aliases import Tensor
from . import control_deps, placement


class ScalarRule(NamedTuple):
  """What a scalar must be like, and the message if it is not."""

  holds: Callable[[Tensor], Tensor]
  message: str

  def enforce(self, value: Tensor) -> Tensor:
    """`value`, which fails a run in which it is no scalar or breaks this."""
    with placement.on_host():
      good = self.holds(value)
      if value.shape.ndims is None:
        is_scalar = math_ops.equal(array_ops.rank(value), 0)
        good = math_ops.reduce_all(good) & is_scalar
      check = tf_compat.assert_op(good, [self.message + ", got", value])
      return array_ops.reshape(control_deps.identity_after([check], value), [])

  def as_scalar(self, value: Tensor) -> Tensor:
    """`value`, checked only if its rank is unknown."""
    return self.enforce(value) if value.shape.ndims is None else value
