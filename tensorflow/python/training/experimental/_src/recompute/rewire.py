"""Points backward ops at late copies of the forward ops."""

import collections
from typing import Dict, List, Optional, Sequence, Set

from tensorflow.python.framework import dtypes, ops
from tensorflow.python.ops import (
  array_ops,
  control_flow_ops,
  gen_control_flow_ops,
  math_ops,
)

from ..compat import tf_graphs
from ..compat.type_aliases import Operation, Tensor
from ..graph import fusions, placement, traversal
from . import conds, guards, masks
from . import passes as passes_lib
from . import plan as plan_lib


def rewire(
  passes: passes_lib.Passes,
  buffers: Dict[str, plan_lib.Activation],
  plan: plan_lib.Plan,
  packed: masks.Packed,
) -> List[Dict[Operation, Operation]]:
  """Carries out `plan`; returns each segment's copies, by their originals."""
  index_of = {a: index for index, segment in enumerate(plan) for a in segment}
  segment_of = {n: index_of[a] for n, a in buffers.items() if a in index_of}
  readers: List[List[Operation]] = [[] for _ in plan]
  reads = collections.defaultdict(list)
  needed = set()
  for op, slot in passes.reads:
    reads[op].append(slot)
    name = op.inputs[slot].name
    if name in segment_of:
      readers[segment_of[name]].append(op)
      needed.add(name)
  originals: List[List[Operation]] = [[] for _ in plan]
  for op in reversed(passes.forward):
    for index in {segment_of[t.name] for t in op.outputs if t.name in needed}:
      originals[index].append(op)
      if not _is_mask(op, buffers):
        needed.update(t.name for t in op.inputs if t.name in segment_of)
  stages = _Stages(passes, readers)

  copies: List[Dict[Operation, Operation]] = [{} for _ in plan]
  late: Dict[str, Tensor] = {}
  waits: List[Operation] = []
  trigger = None
  for index in reversed(range(len(plan))):
    newest = stages.last_gradient(index + 1)
    trigger = trigger if newest is None else newest
    one = _one_after(waits + stages.ends(index + 1), trigger)
    waits = [one.op]
    copier = _Copier(passes, buffers, packed, one)
    for op in reversed(originals[index]):
      dropped = [t for t in op.outputs if t.name in needed]
      made = copier.copy(op, dropped)
      copies[index][op] = made[dropped[0].name].op
      late.update(made)
    # This stage reads the segment's inputs through their gates too, so that
    # the buffer from before the gate can go.
    for op in stages.ops[index]:
      for slot in reads[op]:
        name = op.inputs[slot].name
        if name in late:
          tf_graphs.replace_input(op, slot, late[name])
        elif name in copier.gated and op in passes.certain:
          tf_graphs.replace_input(op, slot, copier.gated[name])
    for op in stages.ops[index]:
      _keep_unfused(op, one)
  return copies


def _keep_unfused(op: Operation, one: Tensor) -> None:
  """Hides a `Relu` from the remapper, if it would fuse the gradient wrongly."""
  relu_gradient = fusions.relu_gradient_of(op)
  if relu_gradient is not None and fusions.mixes_two_batch_norms(op):
    with placement.on_device(relu_gradient.device):
      features = relu_gradient.inputs[1]
      hidden = features * math_ops.cast(one, features.dtype)
    tf_graphs.replace_input(relu_gradient, 1, hidden)


def _is_mask(op: Operation, buffers: Dict[str, plan_lib.Activation]) -> bool:
  """Whether its output is unpacked, and not computed again."""
  a = buffers[op.outputs[0].name]
  return a.tensor.op is op and a.residue is not None and not tf_graphs.is_if(op)


class _Stages:
  """Groups backward ops by the earliest segment that they depend on.

  Stage `len(readers)` depends on none. Segment i waits only for stages above
  i, which cannot depend on it, so rewiring makes no cycle. The gradients of
  batch norm and ReLU share a stage, so fusing them makes none either.
  """

  def __init__(self, passes: passes_lib.Passes, readers: List[List[Operation]]):
    self._certain = passes.certain
    self._children = collections.defaultdict(list)
    self._depth = traversal.depths(passes.backward)
    loops = collections.defaultdict(list)
    for op in passes.backward:
      for parent in traversal.parents(op):
        self._children[parent].append(op)
      loops[passes_lib.loop_of(op)].append(op)
    loops.pop(passes_lib.loop_of(passes.start), None)
    partners = fusions.find_fusion_partners(passes.backward)
    self._stage: Dict[Operation, int] = {}
    for index, first in enumerate([*readers, passes.backward]):
      stack = list(first)
      while stack:
        op = stack.pop()
        if op not in self._stage:
          self._stage[op] = index
          stack += self._children[op] + partners.get(op, [])
          # An inner loop stalls until all of its inputs have come.
          stack += loops.pop(passes_lib.loop_of(op), [])
    self.ops: List[List[Operation]] = [[] for _ in range(len(readers) + 1)]
    self._handed = collections.defaultdict(list)
    for op in passes.backward:
      self.ops[self._stage[op]].append(op)
      for tensor in op.inputs:
        stage = self._stage.get(tensor.op, -1)
        if stage > self._stage[op] and tensor.dtype.is_floating:
          if tensor.op in self._certain and tensor.op.type != "Const":
            self._handed[stage].append(tensor)

  def ends(self, index: int) -> List[Operation]:
    """Ops that finish a stage. Left to lag, they would hold its buffers."""
    work = [
      op
      for op in self.ops[index]
      if op in self._certain
      and op.inputs
      and any(t.dtype.is_floating for t in op.outputs)
      and passes_lib.is_pure(op)
    ]
    inside = set(work)
    return [op for op in work if inside.isdisjoint(self._children[op])]

  def last_gradient(self, index: int) -> Optional[Tensor]:
    """The last float tensor that a stage hands to a later one."""
    handed = self._handed[index]
    return max(handed, key=lambda t: self._depth[t.op], default=None)


def _one_after(waits: Sequence[Operation], trigger: Optional[Tensor]) -> Tensor:
  """A scalar 1 that no compiler can know before `trigger` has its value.

  XLA drops control edges, and would merge each copy with its original.
  """
  with ops.name_scope("wait"), ops.control_dependencies(waits):
    if trigger is None:
      return array_ops.identity(1.0, name="ready")
    with placement.on_device(trigger.op.device):
      first = math_ops.cast(array_ops.reshape(trigger, [-1])[:1], "float32")
      bit = math_ops.cast(math_ops.reduce_any(first > 0), "float32")
      return math_ops.maximum(bit, 1.0, name="ready")


class _Copier:
  """Copies the ops of one segment, so that none can run before `one`."""

  def __init__(
    self,
    passes: passes_lib.Passes,
    buffers: Dict[str, plan_lib.Activation],
    packed: masks.Packed,
    one: Tensor,
  ):
    self._packed = packed
    self._passes, self._buffers, self._one = passes, buffers, one
    self._copied: Dict[str, Tensor] = {}
    self._behind_gate: Set[Operation] = set()
    self._waiting: Set[Operation] = set()
    self.gated: Dict[str, Tensor] = {}

  def copy(self, op: Operation, dropped: Sequence[Tensor]) -> Dict[str, Tensor]:
    """By name, late forms of the `dropped` outputs, which later copies read."""
    with placement.on_device(op.device):
      if _is_mask(op, self._buffers):
        (mask,) = op.outputs
        self._copied[mask.name] = self._packed.after(mask, self._one.op)
        return {mask.name: self._copied[mask.name]}
      if tf_graphs.is_if(op):
        # Nothing of a branch runs before its predicate.
        test = math_ops.cast(op.inputs[0], dtypes.bool) & (self._one > 0)
        made = conds.copy(op, dropped, [test, *map(self._late, op.inputs[1:])])
        self._behind_gate.update(x.op for x in made.values())
      else:
        copy = self._plain_copy(op)
        made = {x.name: copy.outputs[x.value_index] for x in dropped}
    for tensor in dropped:
      made[tensor.name].set_shape(tensor.shape)
      guards.guard(tensor, made[tensor.name].op)
    self._copied.update(made)
    return made

  def _plain_copy(self, op: Operation) -> Operation:
    if not any(self._late(t).op in self._behind_gate for t in op.inputs):
      self._gate_an_input(op)
    inputs = [self._late(t) for t in op.inputs]
    behind_gate = any(t.op in self._behind_gate for t in inputs)
    # oneDNN aborts on a `Conv2D` and its `BiasAdd` with the same control input.
    is_late = behind_gate or any(t.op in self._waiting for t in inputs)
    waits = [] if is_late else [self._one.op]
    with ops.control_dependencies(waits + list(op.control_inputs)):
      copy = passes_lib.copy_of(op, inputs)
    tf_graphs.set_original_op(copy, op)
    (self._behind_gate if behind_gate else self._waiting).add(copy)
    return copy

  def _late(self, tensor: Tensor) -> Tensor:
    return self._copied.get(tensor.name, self.gated.get(tensor.name, tensor))

  def _gate_an_input(self, op: Operation) -> None:
    """Multiplies the largest input that is not a weight or a shape by one."""
    choices = [
      t
      for t in op.inputs
      if (t.dtype.is_floating or t.dtype == dtypes.bool)
      and t.name not in self._copied
      and t.op not in self._passes.constant
      and (self._buffers[t.name].size or _is_fed(self._buffers[t.name].tensor))
    ]
    if passes_lib.is_random(op):  # Its seed; a key has no product.
      choices = [] if op.inputs[1].dtype.is_unsigned else [op.inputs[1]]
    if choices:
      tensor = max(choices, key=lambda t: self._buffers[t.name].size)
      is_mask = tensor.dtype == dtypes.bool
      times = math_ops.logical_and if is_mask else math_ops.multiply
      with ops.name_scope("gate"):
        gate = times(tensor, math_ops.cast(self._one, tensor.dtype))
      self.gated[tensor.name] = gate
      self._behind_gate.add(gate.op)


def _is_fed(tensor: Tensor) -> bool:
  return tensor.op.type == "Placeholder"


def waits_for_copies(
  passes: passes_lib.Passes, copies: List[Dict[Operation, Operation]]
) -> Dict[Optional[Operation], List[Operation]]:
  """For each forward op, ops that end once all copies downstream of it have.

  The key None stands for any op.
  """
  first = {op: len(copies) for op in passes.forward}
  done: List[List[Operation]] = [[]]
  for index in reversed(range(len(copies))):
    sure = [new for old, new in copies[index].items() if old in passes.certain]
    unsure = [
      new for old, new in copies[index].items() if old not in passes.certain
    ]
    if unsure:  # Unlike other ops, this one runs after those of an idle branch.
      with ops.control_dependencies(unsure):
        sure.append(gen_control_flow_ops.control_trigger())
    done.insert(0, [control_flow_ops.group(*sure, *done[0])])
    first.update(dict.fromkeys(copies[index], index))
  for op in reversed(passes.forward):
    for tensor in op.inputs:
      first[tensor.op] = min(first[tensor.op], first[op])
  return {None: done[0], **{op: done[index] for op, index in first.items()}}
