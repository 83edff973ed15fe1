"""Puts back the variables that a first pass wrote, for the second to write."""

from typing import List, Sequence

from tensorflow.python.framework import ops
from tensorflow.python.ops import (
  gen_array_ops,
  gen_resource_variable_ops,
  state_ops,
)

from ..compat import tf_tracing
from ..compat.type_aliases import MaybeOp, Tensor
from ..graph import variable_access


def save(sources: Sequence[Tensor]) -> List[Tensor]:
  """The values of the variables with these sources; see `usage`."""
  return list(map(_value, sources))


def restore(
  sources: Sequence[Tensor], values: Sequence[Tensor]
) -> List[MaybeOp]:
  return list(map(_assign, sources, values))


def _value(source: Tensor) -> Tensor:
  with ops.device(source.device):
    if variable_access.is_reference(source):  # It is written in place.
      return gen_array_ops.deep_copy(source)
    dtype = tf_tracing.handle_dtype(source)
    return gen_resource_variable_ops.read_variable_op(source, dtype)


def _assign(source: Tensor, value: Tensor) -> MaybeOp:
  with ops.device(source.device):
    if variable_access.is_reference(source):
      return state_ops.assign(source, value)
    return gen_resource_variable_ops.assign_variable_op(source, value)
