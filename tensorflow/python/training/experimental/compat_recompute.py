"""The private TensorFlow names that recomputation needs."""

from typing import Any

from tensorflow.python.framework import ops


def op_id(op: ops.Operation) -> int:
  """A number that rises with each op made in a graph."""
  return op._id


def flow_context(op: ops.Operation) -> Any:
  """The v1 `cond` branch or `while_loop` that holds `op`, or None."""
  return op._get_control_flow_context()


def is_stateful(op: ops.Operation) -> bool:
  return op._is_stateful


def replace_input(op: ops.Operation, index: int, tensor: Any) -> None:
  op._update_input(index, tensor)


def add_control_input(op: ops.Operation, before: ops.Operation) -> None:
  op._add_control_input(before)
