"""Checks of scalar arguments whose values are known only when a graph runs."""

from typing import Callable, NamedTuple

from tensorflow.python.ops import array_ops, math_ops

from ..compat import tf_compat
from ..compat.type_aliases import Tensor
from . import control_deps, placement


class ScalarRule(NamedTuple):
  """A condition that a scalar tensor must meet.

  Attributes:
    holds: Maps the scalar to a bool tensor that tells whether it is valid.
    message: The start of the error message. The value is appended.
  """

  holds: Callable[[Tensor], Tensor]
  message: str

  def enforce(self, value: Tensor) -> Tensor:
    """Returns `value` as a scalar, which fails the run if it is invalid."""
    with placement.on_host():
      is_valid = self.holds(value)
      if value.shape.ndims is None:
        is_scalar = math_ops.equal(array_ops.rank(value), 0)
        is_valid = math_ops.reduce_all(is_valid) & is_scalar
      check = tf_compat.assert_op(is_valid, [self.message + ", got", value])
      return array_ops.reshape(control_deps.identity_after([check], value), [])

  def as_scalar(self, value: Tensor) -> Tensor:
    """Like `enforce`, but builds no check if the rank of `value` is known."""
    return self.enforce(value) if value.shape.ndims is None else value
