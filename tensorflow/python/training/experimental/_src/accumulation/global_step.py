"""Makes `global_step` rise by exactly 1 per update, whoever adds that 1."""

from typing import Callable, Optional

from tensorflow.python.framework import tensor_util
from tensorflow.python.ops import control_flow_ops, math_ops, state_ops

from ..compat import tf_graphs, tf_variables
from ..compat.type_aliases import Operation, Variable
from ..graph import control_deps, traversal, variable_access

_ADDS = ("AssignAdd", "AssignAddVariableOp")


def check(global_step: object) -> None:
  is_variable = hasattr(global_step, "assign") or variable_access.is_reference(
    global_step
  )
  if global_step is not None and not is_variable:
    raise ValueError(
      f"`global_step` must be a variable or None, got {global_step!r}."
    )


def counted(
  update: Callable[[], Operation],
  global_step: Optional[Variable],
  on_servers: bool,
) -> Operation:
  """The op of `update()`, which may move the step by itself or ignore it.

  Other optimizers, threads and workers may move the step meanwhile, so the ops
  of the update decide where they can, and not the step's value.
  """
  if global_step is None:
    return update()
  copies = tf_variables.components(global_step)
  read = getattr(copies[0], "read_value", lambda: copies[0])
  target = None if on_servers else math_ops.add(read(), 1)
  start = control_flow_ops.no_op()
  with control_deps.wait_for([target]):
    applied = update()
  if tf_graphs.outermost_graph() is not None:  # No op shows an eager write.
    moves = variable_access.writers_since(start, copies[0])
    sure = (
      traversal.ancestors([applied]).intersection(moves) if moves else set()
    )
    if sure and (on_servers or (len(moves) == 1 and _adds_one(start, *moves))):
      return applied
    if on_servers or not moves:
      with control_deps.wait_for([applied]):
        return control_deps.group(
          [state_ops.assign_add(copy, 1, use_locking=True) for copy in copies]
        )
  with control_deps.wait_for([applied]):
    return control_deps.group(
      [state_ops.assign(copy, target) for copy in copies]
    )


def _adds_one(start: Operation, op: Operation) -> bool:
  """Whether `op` adds 1 in every run in which `start` runs."""
  return (
    op.type in _ADDS
    and tf_graphs.control_flow_context(op)
    is tf_graphs.control_flow_context(start)
    and tensor_util.constant_value(op.inputs[1]) == 1
  )
