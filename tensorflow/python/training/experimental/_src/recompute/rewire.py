"""Points backward ops at late copies of the forward ops."""

import collections
import contextlib
from typing import Dict, Iterator, List, Optional, Sequence, Set

from tensorflow.python.framework import dtypes, ops
from tensorflow.python.ops import array_ops, control_flow_ops, math_ops

from ..base import tf_compat
from ..base.aliases import Operation, Tensor
from ..graph import ancestry
from . import bypassed
from . import passes as passes_lib
from . import plan as plan_lib

# Dropout draws, stretches, shifts and compares.
_MASK_DEPTH = 4


def rewire(
  passes: passes_lib.Passes,
  buffers: Dict[str, plan_lib.Activation],
  plan: plan_lib.Plan,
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
    copier = _Copier(passes, buffers, one)
    for op in reversed(originals[index]):
      dropped = [t for t in op.outputs if t.name in needed]
      copies[index][op] = copy = copier.copy(op, dropped)
      late.update((t.name, copy.outputs[t.value_index]) for t in dropped)
      _delay_mask(passes, op)
    # This stage reads the segment's inputs through their gates too, so that
    # the buffer from before the gate can go.
    for op in stages.ops[index]:
      for slot in reads[op]:
        name = op.inputs[slot].name
        if name in late:
          tf_compat.replace_input(op, slot, late[name])
        elif name in copier.gated and op in passes.certain:
          tf_compat.replace_input(op, slot, copier.gated[name])
  return copies


class _Stages:
  """Groups backward ops by the earliest segment that they depend on.

  Stage `len(readers)` depends on none. Segment i waits only for stages above
  i, which cannot depend on it, so rewiring makes no cycle.
  """

  def __init__(self, passes: passes_lib.Passes, readers: List[List[Operation]]):
    self._certain = passes.certain
    self._children = collections.defaultdict(list)
    self._depth: Dict[Operation, int] = {}
    loops = collections.defaultdict(list)
    for op in passes.backward:
      above = ancestry.parents(op)
      self._depth[op] = 1 + max(
        (self._depth.get(p, 0) for p in above), default=0
      )
      for parent in above:
        self._children[parent].append(op)
      loops[passes_lib.loop_of(op)].append(op)
    loops.pop(passes_lib.loop_of(passes.start), None)
    self._stage: Dict[Operation, int] = {}
    for index, first in enumerate([*readers, passes.backward]):
      stack = list(first)
      while stack:
        op = stack.pop()
        if op not in self._stage:
          self._stage[op] = index
          stack += self._children[op]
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


@contextlib.contextmanager
def _on_device_of(op: Operation) -> Iterator[None]:
  graph = op.graph
  with graph.colocate_with(None, ignore_existing=True), graph.device(None):
    with graph.device(op.device):
      yield


def _one_after(waits: Sequence[Operation], trigger: Optional[Tensor]) -> Tensor:
  """A scalar 1 that no compiler can know before `trigger` has its value.

  XLA drops control edges, and would merge each copy with its original.
  """
  with ops.name_scope("wait"), ops.control_dependencies(waits):
    if trigger is None:
      return array_ops.identity(1.0, name="ready")
    with _on_device_of(trigger.op):
      first = math_ops.cast(array_ops.reshape(trigger, [-1])[:1], "float32")
      bit = math_ops.cast(math_ops.reduce_any(first > 0), "float32")
      return math_ops.maximum(bit, 1.0, name="ready")


class _Copier:
  """Copies the ops of one segment, so that none can run before `one`."""

  def __init__(
    self,
    passes: passes_lib.Passes,
    buffers: Dict[str, plan_lib.Activation],
    one: Tensor,
  ):
    self._passes, self._buffers, self._one = passes, buffers, one
    self._copied: Dict[str, Tensor] = {}
    self._behind_gate: Set[Operation] = set()
    self.gated: Dict[str, Tensor] = {}

  def copy(self, op: Operation, dropped: Sequence[Tensor]) -> Operation:
    """Copies `op`; later copies read it in place of the `dropped` outputs."""
    with _on_device_of(op):
      if not any(self._late(t).op in self._behind_gate for t in op.inputs):
        self._gate_an_input(op)
      inputs = [self._late(t) for t in op.inputs]
      behind_gate = any(t.op in self._behind_gate for t in inputs)
      waits = [] if behind_gate else [self._one.op]
      with ops.control_dependencies(waits + list(op.control_inputs)):
        copy = op.graph.create_op(
          op.type,
          inputs,
          [t.dtype for t in op.outputs],
          name=op.name,
          attrs=dict(op.node_def.attr),
        )
    tf_compat.set_origin(copy, op)
    if behind_gate:
      self._behind_gate.add(copy)
    for old, new in zip(op.outputs, copy.outputs):
      new.set_shape(old.shape)
    for tensor in dropped:
      self._copied[tensor.name] = copy.outputs[tensor.value_index]
      bypassed.guard(tensor, copy)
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


def _delay_mask(passes: passes_lib.Passes, op: Operation) -> None:
  """Makes a forward cast of a mask wait for the tensor that it will scale.

  A dropout mask depends on no activation, so every layer's would be cast to
  floats as the run begins, and use the memory that was to be saved.
  """
  if op.type != "Cast" or op.inputs[0].dtype != dtypes.bool:
    return
  if not _is_drawn(op.inputs[0].op, _MASK_DEPTH):
    return  # A padding mask may be fetched without the activation's feeds.
  users = [u for u in op.outputs[0].consumers() if u in passes.position]
  if len(users) == 1 and users[0].type == "Mul":
    for tensor in users[0].inputs:
      other = tensor.op
      is_older = passes.position[other] < passes.position[op]
      if is_older and other in passes.copyable:
        if other not in op.control_inputs:
          tf_compat.add_control_input(op, other)


def _is_drawn(op: Operation, depth: int) -> bool:
  """Whether a random op lies at most `depth` ops before `op`."""
  return "Random" in op.type or (
    depth > 0 and any(_is_drawn(t.op, depth - 1) for t in op.inputs)
  )


def waits_for_copies(
  passes: passes_lib.Passes, copies: List[Dict[Operation, Operation]]
) -> Dict[Optional[Operation], List[Operation]]:
  """For each forward op, ops that end once all copies downstream of it have.

  The key None stands for any op.
  """
  first = {op: len(copies) for op in passes.forward}
  done: List[List[Operation]] = [[]]
  for index in reversed(range(len(copies))):
    done.insert(0, [control_flow_ops.group(*copies[index].values(), *done[0])])
    first.update(dict.fromkeys(copies[index], index))
  for op in reversed(passes.forward):
    for tensor in op.inputs:
      first[tensor.op] = min(first[tensor.op], first[op])
  return {None: done[0], **{op: done[index] for op, index in first.items()}}
