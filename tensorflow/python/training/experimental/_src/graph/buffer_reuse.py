"""Keeps a large variable in its buffer, although an optimizer assigns to it.

`assign` gives a resource variable the buffer of its new value. glibc cannot put
an aligned tensor into the gap that one of the same size has left, so a
hand-written optimizer fills the heap with gaps. Here the new value is copied
back into the old buffer. The variable holds a right value at every moment, and
TensorFlow allocates a new buffer if anything else still uses the old one.
"""

from typing import List, Optional

from tensorflow.python.ops import gen_math_ops, gen_resource_variable_ops

from ..compat import tf_graphs
from ..compat.type_aliases import Operation
from . import control_deps, fills, placement, tensor_sizes, traversal


def keep_buffers(start: Optional[Operation], end: Operation) -> List[Operation]:
  """Returns ops that move back the variables that an update assigns to.

  Args:
    start: The result of `ordering.mark_position`, from before the update.
    end: The update's op.
  """
  if start is None or not may_use_glibc():
    return []
  new_ops = set(traversal.ops_created_since(start))
  context = tf_graphs.control_flow_context(start)
  moves, always = [], None
  for op in traversal.walk(
    [end], lambda op: [x for x in traversal.parents(op) if x in new_ops]
  ):
    if op.type != "AssignVariableOp" or "/job:" in op.device:
      continue
    handle, value = op.inputs
    reads = [x for x in handle.consumers() if x in new_ops and x is not op]
    is_only_write = all(
      (x is op or x.type == "ReadVariableOp")
      and tf_graphs.control_flow_context(x) is context
      for x in [op, *reads]
    )
    if not (reads and is_only_write):
      continue
    old = min(reads, key=tf_graphs.op_id).outputs[0]
    if tensor_sizes.is_large(old.shape, old.dtype) and old.shape == value.shape:
      if always is None:
        always = fills.runtime_zero() < 1
      with placement.on_device_of(op), control_deps.wait_for([op]):
        # Unlike `Select`, this op writes into an input that nothing else holds.
        copy = gen_math_ops.select_v2(always, value, old)
        moves.append(gen_resource_variable_ops.assign_variable_op(handle, copy))
  return moves


def may_use_glibc() -> bool:
  """Whether the tensors of new ops may come from `malloc`."""
  return placement.has_only_cpus() and not tf_graphs.in_xla_function()
