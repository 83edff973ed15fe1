"""Makes a cheap activation again just before the op that needs it.

Dropout's output is its input times a mask, and the backward pass needs both.
Made at the last moment, it is never held, not even within its segment.
"""

import collections
from typing import Dict, List, Optional, Set

from tensorflow.python.framework import dtypes, ops
from tensorflow.python.ops import control_flow_ops

from ..compat import tf_graphs
from ..compat.type_aliases import Operation, Tensor
from ..graph import placement, traversal
from . import activations, guards, masks
from . import passes as passes_lib

_CHEAP = ("Add", "AddV2", "Cast", "Mul", "RealDiv", "Select", "SelectV2", "Sub")
_MOST_OPS = 3


def remake(
  passes: passes_lib.Passes, buffers: Dict[str, activations.Activation]
) -> bool:
  """Adds such copies to the backward pass; tells whether there were any."""
  reads = _Reads(passes, buffers)
  gone: Set[activations.Activation] = set()

  def is_at_hand(x: Tensor) -> bool:
    a = buffers[x.name]
    is_mask = x.dtype == dtypes.bool and a.residue is not None
    is_held = is_mask or (a.saved and a.size > 0 and a not in gone)
    # Not a reference variable, which its update might overwrite first.
    return is_held or x.op in passes.constant or x.op.type == "ReadVariableOp"

  def recipe(x: Tensor, depth: int = _MOST_OPS) -> Optional[List[Operation]]:
    """The ops that make `x` from what is at hand, parents first."""
    if not depth or x.op.type not in _CHEAP or buffers[x.name].pinned:
      return None
    if not x.dtype.is_floating:
      return None
    found: List[Operation] = []
    for each in x.op.inputs:
      above = [] if is_at_hand(each) else recipe(each, depth - 1)
      if above is None:
        return None
      found += above
    return [*found, x.op]

  for a in activations.in_order(buffers):
    gradient = None if a.pinned else reads.gradient_before(a)
    steps = gradient and recipe(a.tensor)
    if gradient and steps and _is_of_one(steps, buffers):
      reads.redirect(a, _copied(steps, gradient))
      gone.add(a)
  return bool(gone)


def _is_of_one(
  steps: List[Operation], buffers: Dict[str, activations.Activation]
) -> bool:
  """Whether a few ops change one activation, unlike a residual sum."""
  size = buffers[steps[-1].outputs[0].name].size
  sources = {
    buffers[x.name]
    for op in steps
    for x in op.inputs
    if x.op not in steps and x.dtype.is_floating
  }
  return len(steps) <= _MOST_OPS and sum(a.size >= size for a in sources) <= 1


def unpack(
  passes: passes_lib.Passes,
  buffers: Dict[str, activations.Activation],
  packed: masks.Packed,
) -> List[Operation]:
  """Has the backward pass read masks from their bits; returns their ops."""
  reads, found = _Reads(passes, buffers), []
  start = control_flow_ops.no_op()
  for a in activations.in_order(buffers):
    gradient = reads.gradient_before(a)
    is_mask = a.tensor.dtype == dtypes.bool and not a.pinned
    if gradient and is_mask and a.residue:
      reads.redirect(a, packed.after(a.tensor, gradient))
      a.saved, a.residue.saved = False, True
      found.append(a.tensor.op)
  passes.reads = [
    (op, i) for op, i in passes.reads if op.inputs[i].name in buffers
  ]
  passes.backward = traversal.topological_order(
    {*passes.backward, *traversal.ops_created_since(start)}
  )
  return found


class _Reads:
  """The backward ops that read each activation, in topological order."""

  def __init__(
    self, passes: passes_lib.Passes, buffers: Dict[str, activations.Activation]
  ) -> None:
    self._passes = passes
    self._depth = traversal.depths(passes.backward)
    self._of = collections.defaultdict(list)
    for op, slot in passes.reads:
      self._of[buffers[op.inputs[slot].name]].append((op, slot))

  def gradient_before(self, a: activations.Activation) -> Optional[Operation]:
    """The deepest op that the first reader of `a` waits for, if all can."""
    readers = self._of[a]
    if not a.saved or any(op.inputs[i] is not a.tensor for op, i in readers):
      return None
    first = readers[0][0]
    above = [x.op for x in first.inputs if x.dtype.is_floating]
    above = [op for op in above + first.control_inputs if op in self._depth]
    last = max(above, key=self._depth.__getitem__, default=None)
    # If that op is in a branch which is not taken, so must each reader be.
    runs = last in self._passes.certain or all(op is first for op, _ in readers)
    return last if runs else None

  def redirect(self, a: activations.Activation, late: Tensor) -> None:
    for op, slot in self._of[a]:
      tf_graphs.replace_input(op, slot, late)


def _copied(steps: List[Operation], gradient: Operation) -> Tensor:
  late: Dict[str, Tensor] = {}
  for op in steps:
    with placement.on_device(op.device), ops.control_dependencies([gradient]):
      copy = passes_lib.copy_of(op, [late.get(x.name, x) for x in op.inputs])
    tf_graphs.set_original_op(copy, op)
    late[op.outputs[0].name] = copy.outputs[0]
    guards.guard(op.outputs[0], copy)
  return copy.outputs[0]
