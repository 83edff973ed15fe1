"""Copies the forward ops of a plan, and has the backward ops read the copies.

Copying is not enough. TensorFlow would run a copy as soon as its inputs exist,
which is during the forward pass, or merge it with its original. So each segment
gets a gate: a scalar 1 that is computed from the gradient which arrives at the
segment. The segment's inputs are multiplied by the gate, so no copy can run
before the backward pass needs it.
"""

import collections
from typing import Dict, List, Optional, Sequence, Set, Tuple

from tensorflow.python.framework import dtypes, ops
from tensorflow.python.ops import (
  array_ops,
  control_flow_ops,
  gen_control_flow_ops,
  math_ops,
)

from ..compat import tf_graphs
from ..compat.type_aliases import Operation, Tensor
from ..graph import equivalents, fusions, op_types, placement, traversal
from . import conds, guards, masks
from . import passes as passes_lib
from . import plan as plan_lib
from .activations import ActivationMap

# For each segment, a map from its forward ops to their copies.
Copies = List[Dict[Operation, Operation]]
# See `build_copy_barriers`.
Barriers = Dict[Optional[Operation], List[Operation]]


def rewire(
  passes: passes_lib.Passes,
  by_name: ActivationMap,
  plan: plan_lib.Plan,
  packed_masks: masks.PackedMasks,
) -> Copies:
  """Carries out `plan`, from its last segment to its first."""
  readers, originals, needed_names = _find_segment_ops(passes, by_name, plan)
  stages = _BackwardStages(passes, readers)
  read_indices = collections.defaultdict(list)
  for op, input_index in passes.forward_reads:
    read_indices[op].append(input_index)

  copies: Copies = [{} for _ in plan]
  recomputed: Dict[str, Tensor] = {}
  previous_gate: List[Operation] = []
  trigger = None
  for segment in reversed(range(len(plan))):
    incoming_gradient = stages.last_gradient(segment + 1)
    if incoming_gradient is not None:
      trigger = incoming_gradient
    gate = _build_gate(previous_gate + stages.final_ops(segment + 1), trigger)
    previous_gate = [gate.op]
    copier = _SegmentCopier(passes, by_name, packed_masks, gate)
    for op in originals[segment]:
      outputs = [x for x in op.outputs if x.name in needed_names]
      copied_outputs = copier.copy(op, outputs)
      copies[segment][op] = copied_outputs[outputs[0].name].op
      recomputed.update(copied_outputs)
    for op in stages.ops[segment]:
      for input_index in read_indices[op]:
        name = op.inputs[input_index].name
        if name in recomputed:
          equivalents.replace_input(op, input_index, recomputed[name])
        elif name in copier.gated_inputs and op in passes.unconditional:
          # Reading the gated input too lets the buffer before the gate go.
          equivalents.replace_input(op, input_index, copier.gated_inputs[name])
    for op in stages.ops[segment]:
      _prevent_wrong_relu_fusion(op, gate)
  return copies


def build_copy_barriers(passes: passes_lib.Passes, copies: Copies) -> Barriers:
  """Builds the control inputs that let a variable's update wait for copies.

  Returns:
    For each forward op, ops that finish once every copy downstream of it has
    run. The entry for None waits for all copies.
  """
  # Entry i waits for the copies of segment i and of all later segments.
  barriers: List[List[Operation]] = [[]]
  first_segment = {op: len(copies) for op in passes.forward}
  for segment in reversed(range(len(copies))):
    always_run, may_be_dead = [], []
    for original, copy in copies[segment].items():
      first_segment[original] = segment
      if original in passes.unconditional:
        always_run.append(copy)
      else:
        may_be_dead.append(copy)
    if may_be_dead:
      # Unlike other ops, this one runs after the ops of a branch not taken.
      with ops.control_dependencies(may_be_dead):
        always_run.append(gen_control_flow_ops.control_trigger())
    barriers.insert(0, [control_flow_ops.group(*always_run, *barriers[0])])
  for op in reversed(passes.forward):
    for x in op.inputs:
      first_segment[x.op] = min(first_segment[x.op], first_segment[op])
  by_op: Barriers = {op: barriers[i] for op, i in first_segment.items()}
  by_op[None] = barriers[0]
  return by_op


def _find_segment_ops(
  passes: passes_lib.Passes, by_name: ActivationMap, plan: plan_lib.Plan
) -> Tuple[List[List[Operation]], List[List[Operation]], Set[str]]:
  """Translates a plan from activations to ops.

  Returns:
    For each segment, the backward ops that read it; for each segment, the
    forward ops to copy, in order; and the names of the tensors to recompute.
  """
  index_of = {x: index for index, segment in enumerate(plan) for x in segment}
  segment_of = {n: index_of[x] for n, x in by_name.items() if x in index_of}
  readers: List[List[Operation]] = [[] for _ in plan]
  needed_names = set()
  for op, input_index in passes.forward_reads:
    name = op.inputs[input_index].name
    if name in segment_of:
      readers[segment_of[name]].append(op)
      needed_names.add(name)
  originals: List[List[Operation]] = [[] for _ in plan]
  for op in reversed(passes.forward):
    output_names = [x.name for x in op.outputs if x.name in needed_names]
    for segment in {segment_of[name] for name in output_names}:
      originals[segment].append(op)
      if not _makes_packed_mask(op, by_name):
        needed_names.update(x.name for x in op.inputs if x.name in segment_of)
  return readers, [segment[::-1] for segment in originals], needed_names


def _makes_packed_mask(op: Operation, by_name: ActivationMap) -> bool:
  """Whether the output of `op` is unpacked from bits, and not recomputed."""
  output = by_name[op.outputs[0].name]
  return (
    output.tensor.op is op
    and output.compact_form is not None
    and not tf_graphs.is_if(op)
  )


def _prevent_wrong_relu_fusion(op: Operation, gate: Tensor) -> None:
  """Hides a `Relu` from Grappler, if that would fuse its gradient wrongly."""
  relu_gradient = fusions.relu_gradient_of(op)
  if relu_gradient is not None and fusions.mixes_two_batch_norms(op):
    with placement.on_device(relu_gradient.device):
      features = relu_gradient.inputs[1]
      gated_features = features * math_ops.cast(gate, features.dtype)
    equivalents.replace_input(relu_gradient, 1, gated_features)


class _BackwardStages:
  """Groups the backward ops by the earliest segment that they depend on.

  Stage i belongs to segment i, and one more stage has the ops that depend on no
  segment. Stages run from the highest to the lowest. The gate of segment i
  waits only for stages above i, which cannot depend on that segment, so
  rewiring makes no cycle. The gradients of batch norm and ReLU share a stage,
  so fusing them makes none either.

  Attributes:
    ops: The ops of each stage, in topological order.
  """

  def __init__(self, passes: passes_lib.Passes, readers: List[List[Operation]]):
    self._unconditional = passes.unconditional
    self._children = traversal.reverse_edges(passes.backward, traversal.parents)
    self._depth = traversal.depths(passes.backward)
    inner_loops = traversal.reverse_edges(
      passes.backward, lambda op: [passes_lib.enclosing_loop(op)]
    )
    inner_loops.pop(passes_lib.enclosing_loop(passes.start), None)
    partners = fusions.find_fusion_partners(passes.backward)

    def dependents(op: Operation) -> List[Operation]:
      # An inner loop stalls until all of its inputs have come, so it joins a
      # stage whole.
      loop_ops = inner_loops.pop(passes_lib.enclosing_loop(op), [])
      return self._children[op] + partners.get(op, []) + loop_ops

    stage_of = traversal.first_reached_by(
      [*readers, passes.backward], dependents
    )
    self.ops: List[List[Operation]] = [[] for _ in range(len(readers) + 1)]
    self._outgoing_gradients = collections.defaultdict(list)
    for op in passes.backward:
      self.ops[stage_of[op]].append(op)
      for x in op.inputs:
        if (
          stage_of.get(x.op, -1) > stage_of[op]
          and x.dtype.is_floating
          and x.op in self._unconditional
          and x.op.type != "Const"
        ):
          self._outgoing_gradients[stage_of[x.op]].append(x)

  def final_ops(self, stage: int) -> List[Operation]:
    """Returns the ops that end a stage, and would hold its buffers if late."""
    arithmetic = [
      op
      for op in self.ops[stage]
      if op in self._unconditional
      and op.inputs
      and any(x.dtype.is_floating for x in op.outputs)
      and passes_lib.is_pure(op)
    ]
    members = set(arithmetic)
    return [op for op in arithmetic if members.isdisjoint(self._children[op])]

  def last_gradient(self, stage: int) -> Optional[Tensor]:
    """Returns the last float tensor that a stage hands to a later stage."""
    gradients = self._outgoing_gradients[stage]
    return max(gradients, key=lambda x: self._depth[x.op], default=None)


def _build_gate(
  control_inputs: Sequence[Operation], trigger: Optional[Tensor]
) -> Tensor:
  """Returns a scalar 1 that no compiler can know before `trigger` has a value.

  Control inputs are not enough: XLA drops them, and would then merge each copy
  with its original.
  """
  with ops.name_scope("wait"), ops.control_dependencies(control_inputs):
    if trigger is None:
      return array_ops.identity(1.0, name="ready")
    with placement.on_device(trigger.op.device):
      first = math_ops.cast(array_ops.reshape(trigger, [-1])[:1], "float32")
      zero_or_one = math_ops.cast(math_ops.reduce_any(first > 0), "float32")
      return math_ops.maximum(zero_or_one, 1.0, name="ready")


class _SegmentCopier:
  """Copies the ops of one segment, so that no copy can run before the gate.

  Attributes:
    gated_inputs: The segment's inputs times the gate, by the inputs' names.
  """

  def __init__(
    self,
    passes: passes_lib.Passes,
    by_name: ActivationMap,
    packed_masks: masks.PackedMasks,
    gate: Tensor,
  ):
    self._passes = passes
    self._by_name = by_name
    self._packed_masks = packed_masks
    self._gate = gate
    self._copied: Dict[str, Tensor] = {}
    # The ops that wait for the gate by a data edge, and by a control edge only.
    self._data_gated: Set[Operation] = set()
    self._control_gated: Set[Operation] = set()
    self.gated_inputs: Dict[str, Tensor] = {}

  def copy(self, op: Operation, outputs: Sequence[Tensor]) -> Dict[str, Tensor]:
    """Recomputes some outputs of `op`; returns them by the originals' names."""
    with placement.on_device(op.device):
      if _makes_packed_mask(op, self._by_name):
        (mask,) = op.outputs
        unpacked = self._packed_masks.unpack_after(mask, self._gate.op)
        self._copied[mask.name] = unpacked
        return {mask.name: unpacked}
      if tf_graphs.is_if(op):
        # Nothing in a branch runs before the predicate is known.
        predicate = math_ops.cast(op.inputs[0], dtypes.bool) & (self._gate > 0)
        inputs = [predicate, *map(self._substitute, op.inputs[1:])]
        copied = conds.copy_if(op, outputs, inputs)
        self._data_gated.update(x.op for x in copied.values())
      else:
        copy = self._copy_plain_op(op)
        copied = {x.name: copy.outputs[x.value_index] for x in outputs}
    for tensor in outputs:
      copied[tensor.name].set_shape(tensor.shape)
      guards.guard_original(tensor, copied[tensor.name].op)
    self._copied.update(copied)
    return copied

  def _copy_plain_op(self, op: Operation) -> Operation:
    if not any(self._substitute(x).op in self._data_gated for x in op.inputs):
      self._gate_largest_input(op)
    inputs = [self._substitute(x) for x in op.inputs]
    is_data_gated = any(x.op in self._data_gated for x in inputs)
    control_inputs = list(op.control_inputs)
    # Only the first op of a chain gets the control edge, because oneDNN aborts
    # on a `Conv2D` and its `BiasAdd` with the same control input.
    if not (is_data_gated or any(x.op in self._control_gated for x in inputs)):
      control_inputs.insert(0, self._gate.op)
    with ops.control_dependencies(control_inputs):
      copy = passes_lib.copy_op(op, inputs)
    tf_graphs.set_original_op(copy, op)
    if is_data_gated:
      self._data_gated.add(copy)
    else:
      self._control_gated.add(copy)
    return copy

  def _substitute(self, tensor: Tensor) -> Tensor:
    """Returns the tensor that a copy reads in place of a forward tensor."""
    if tensor.name in self._copied:
      return self._copied[tensor.name]
    return self.gated_inputs.get(tensor.name, tensor)

  def _gate_largest_input(self, op: Operation) -> None:
    """Multiplies the largest eligible input of `op`, if any, by the gate."""
    if op_types.is_random_float(op.type):
      seed = op.inputs[1]
      # An unsigned key cannot be multiplied.
      candidates = [] if seed.dtype.is_unsigned else [seed]
    else:
      candidates = list(filter(self._can_be_gated, op.inputs))
    if not candidates:
      return
    tensor = max(candidates, key=lambda x: self._by_name[x.name].num_bytes)
    is_mask = tensor.dtype == dtypes.bool
    multiply = math_ops.logical_and if is_mask else math_ops.multiply
    with ops.name_scope("gate"):
      gated = multiply(tensor, math_ops.cast(self._gate, tensor.dtype))
    self.gated_inputs[tensor.name] = gated
    self._data_gated.add(gated.op)

  def _can_be_gated(self, x: Tensor) -> bool:
    """Whether `x` is a kept activation or a feed, and no weight or shape."""
    if not (x.dtype.is_floating or x.dtype == dtypes.bool):
      return False
    if x.name in self._copied or x.op in self._passes.constant:
      return False
    activation = self._by_name[x.name]
    is_fed = activation.tensor.op.type == "Placeholder"
    return activation.num_bytes > 0 or is_fed
