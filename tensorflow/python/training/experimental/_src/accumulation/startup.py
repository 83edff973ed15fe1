"""Saves the time that a Session spends on starting a window's handles.

An executor hands each op that has no inputs to its thread pool by itself, in
every run, and that costs more than making a handle does. An op that waits for
another runs inline.
"""

from typing import Dict, Sequence

from ..compat import tf_graphs, tf_variables
from ..compat.type_aliases import Operation, Variable
from ..graph import op_types, variable_access


def start_handles_together(
  new_ops: Sequence[Operation],
  own_variables: Sequence[Variable],
  optimizer_ops: Sequence[Operation],
) -> None:
  """Makes the new handles of sums and slots wait for one on their device.

  Other variables, such as moving averages, are left alone, because an export
  of one would then need the variable that it waits for.

  Args:
    new_ops: The ops that no Session has run yet.
    own_variables: The window's sums and counters.
    optimizer_ops: The ops of the update. Its fused ops show the slots.
  """
  handles = [
    x.handle for v in own_variables for x in tf_variables.components(v)
  ]
  handles += [
    x
    for op in optimizer_ops
    if op_types.applies_update(op.type)
    for x in filter(variable_access.is_handle, op.inputs[1:])
  ]
  ids = set(map(id, variable_access.find_outermost_handles(handles)))
  first_by_device: Dict[str, Operation] = {}
  for op in new_ops:
    if op.type == "VarHandleOp" and id(op.outputs[0]) in ids:
      first = first_by_device.setdefault(op.device, op)
      if first is not op:
        tf_graphs.add_control_input(op, first)
