"""Splits a differentiated graph into its forward and its backward pass.

It also decides which forward ops are recomputable: safe to run a second time,
later in the same step, and sure to give the same values then.
"""

from typing import Any, Container, Dict, List, Sequence, Set

from tensorflow.python.framework import dtypes, ops
from tensorflow.python.ops import control_flow_util

from ..compat import tf_graphs
from ..compat.type_aliases import Operation, Tensor
from ..graph import op_types, traversal, variable_access


def is_pure(op: Operation) -> bool:
  """Whether `op` only maps the values of its inputs to its outputs."""
  return (
    (op_types.is_pure_arithmetic(op.type) or op_types.is_random_float(op.type))
    and not tf_graphs.is_stateful(op)
    and all(
      x.dtype.is_numpy_compatible and not variable_access.is_reference(x)
      for x in (*op.inputs, *op.outputs)
    )
  )


def copy_op(op: Operation, inputs: Sequence[Tensor]) -> Operation:
  """Adds a copy of `op` with other inputs to the default graph."""
  copy = ops.get_default_graph().create_op(
    op.type,
    inputs,
    [x.dtype for x in op.outputs],
    name=op.name,
    attrs=dict(op.node_def.attr),
  )
  for output, copied_output in zip(op.outputs, copy.outputs):
    copied_output.set_shape(output.shape)
  return copy


def enclosing_loop(op: Operation) -> Any:
  """Returns the innermost v1 `while_loop` context around `op`, or None."""
  context = tf_graphs.control_flow_context(op)
  return control_flow_util.GetContainingWhileContext(context)


class Passes:
  """The forward and backward ops of one differentiation.

  Attributes:
    start: An op made just before the backward ops, in the same `cond` or loop.
    forward: The ops that the losses depend on, in topological order.
    backward: The ops after `start` that only the gradients depend on, in
      topological order.
    position: The index of each op in `forward`.
    unconditional: The ops that run exactly when `start` does. That leaves out
      the ops of an inner v1 `cond` or `while_loop`, and their gradients.
    conditional: The other ops, unless they are in an inner loop.
    constant: The forward ops that depend only on constants and shapes, and do
      not grow with an unknown length.
    recomputable: The forward ops that give the same values if run again later.
    forward_reads: A (backward op, input index) pair for each read of a forward
      value.
    live: The ops whose values reach a gradient or a side effect. With
      `gate_gradients`, the gradients also wait for other ops, such as the
      gradient of a constant, and Grappler removes those.
  """

  def __init__(
    self,
    start: Operation,
    loss_ops: Sequence[Operation],
    gradient_ops: Sequence[Operation],
    updated_variables: Sequence[Tensor],
    frozen_ifs: Container[Operation],
  ):
    """Analyzes the graph.

    Args:
      start: See the attribute.
      loss_ops: The ops that produce the losses.
      gradient_ops: The ops that produce the gradients.
      updated_variables: The variables whose update can be made to wait.
      frozen_ifs: The `If` ops that cannot be given more outputs.
    """
    self.start = start
    forward = traversal.ancestors(loss_ops)
    order = traversal.topological_order(
      forward | traversal.ancestors([start, *gradient_ops])
    )
    start_id = tf_graphs.op_id(start)
    self.forward = [op for op in order if op in forward]
    self.backward = [
      op for op in order if op not in forward and tf_graphs.op_id(op) > start_id
    ]
    self.position = {op: index for index, op in enumerate(self.forward)}

    cond_depth, own_loop = _find_cond_depths(order), enclosing_loop(start)
    in_own_loop = {op for op in order if enclosing_loop(op) is own_loop}
    self.unconditional = {
      op
      for op in in_own_loop
      if cond_depth[op] <= cond_depth[start]
      and op.type not in op_types.ENTER_OR_SWITCH
    }
    self.conditional = in_own_loop - self.unconditional

    self.constant = _find_constant_ops(self.forward)
    volatile_ops = self._find_volatile_ops(updated_variables)
    self.recomputable = {
      op
      for op in self.forward
      if op not in self.constant
      and op not in frozen_ifs
      and self._can_be_copied(op)
      and not any(x.op in volatile_ops for x in _used_inputs(op))
    }

    backward = set(self.backward)
    self.live = _find_live_ops(backward, gradient_ops)
    self.forward_reads = [
      (op, index)
      for op in self.backward
      # A shape is read during the forward pass, unless something delays it.
      if op.type not in op_types.SHAPE_OPS or backward & set(op.control_inputs)
      for index, tensor in enumerate(op.inputs)
      if tensor.op in forward
    ]

  def _can_be_copied(self, op: Operation) -> bool:
    """Whether a copy of `op` would run exactly when `op` does, and be pure."""
    op_context = tf_graphs.control_flow_context(op)
    start_context = tf_graphs.control_flow_context(self.start)
    is_beside_start = op in self.unconditional and op_context is start_context
    if is_beside_start and is_pure(op):
      return True
    if tf_graphs.in_xla_function():
      return False
    if enclosing_loop(op) is not enclosing_loop(self.start):
      return False
    if tf_graphs.is_if(op):
      return is_beside_start
    # The copy of an op in a v1 `cond` reads the `cond`'s Switch ops, or copies
    # of them, so it runs for the same value of the predicate.
    is_in_cond = op in self.conditional or op.type == "Merge"
    return (
      is_in_cond
      and (_routes_floats(op) or is_pure(op))
      and control_flow_util.IsContainingContext(op_context, start_context)
    )

  def _find_volatile_ops(
    self, updated_variables: Sequence[Tensor]
  ) -> Set[Operation]:
    """Returns the forward ops whose output may be overwritten during the run.

    Reading a reference variable makes no copy, so a later write shows in the
    tensor that was read, and in every tensor that shares its memory.
    """
    stable_names = self._find_stable_variables(updated_variables)
    volatile_ops = set()
    for op in self.forward:
      if not op.inputs:
        if any(
          variable_access.is_reference(x) and x.name not in stable_names
          for x in op.outputs
        ):
          volatile_ops.add(op)
      elif any(x.op in volatile_ops for x in op.inputs) and not _allocates(op):
        # Not only a view can share the memory: `v * 1` and `v[:3]` can too.
        mixes_in_other_data = any(
          x.dtype.is_floating
          and x.op not in volatile_ops
          and x.op not in self.constant
          for x in op.inputs
        )
        if (
          not mixes_in_other_data
          or op.type in op_types.MERGE
          or op.type == "IdentityN"
          or _outputs_reference(op)
        ):
          volatile_ops.add(op)
    return volatile_ops

  def _find_stable_variables(
    self, updated_variables: Sequence[Tensor]
  ) -> Set[str]:
    """Names the variables that nothing writes before the recomputation ends.

    An update that uses these gradients can be made to wait. The update of a
    moving average, or of another optimizer, cannot.
    """
    get_collection = self.start.graph.get_collection
    names = {v.name for v in get_collection(ops.GraphKeys.TRAINABLE_VARIABLES)}
    if updated_variables:
      names &= {v.name for v in updated_variables}
    updates = [
      getattr(x, "op", x) for x in get_collection(ops.GraphKeys.UPDATE_OPS)
    ]
    update_ops = [x for x in updates if isinstance(x, Operation)]
    for op in traversal.ancestors(self.forward + update_ops):
      # An op that writes a reference variable returns the reference.
      if op.type not in op_types.ENTER_OR_SWITCH and _outputs_reference(op):
        writer = op
        while writer.inputs and variable_access.is_reference(writer.inputs[0]):
          names.discard(writer.inputs[0].name)
          writer = writer.inputs[0].op
    return names


def _outputs_reference(op: Operation) -> bool:
  return any(map(variable_access.is_reference, op.outputs))


def _routes_floats(op: Operation) -> bool:
  """Whether `op` takes a float value into or out of a v1 `cond`."""
  return (
    (op.type in op_types.SWITCH or op.type in op_types.MERGE)
    and op.outputs[0].dtype.is_floating
    and not _outputs_reference(op)
  )


def _find_constant_ops(forward: Sequence[Operation]) -> Set[Operation]:
  constant_ops: Set[Operation] = set()
  for op in forward:
    if op.type in op_types.SHAPE_OPS or (
      (is_pure(op) or op.type in op_types.ENTER_OR_SWITCH)
      and not op_types.is_random_float(op.type)
      and not any(map(_grows_with_input, op.outputs))
      and all(x.op in constant_ops for x in op.inputs)
    ):
      constant_ops.add(op)
  return constant_ops


def _find_live_ops(
  backward: Set[Operation], gradient_ops: Sequence[Operation]
) -> Set[Operation]:
  def producers(op: Operation) -> List[Operation]:
    return [x.op for x in op.inputs] if op in backward else []

  impure_ops = [op for op in backward if not is_pure(op)]
  return set(traversal.walk([*impure_ops, *gradient_ops], producers))


def _grows_with_input(tensor: Tensor) -> bool:
  """Whether the tensor is data of an unknown size, which Grappler cannot fold.

  A causal mask for an unknown sequence length is an example.
  """
  is_data = tensor.dtype.is_floating or tensor.dtype == dtypes.bool
  return is_data and not tensor.shape.is_fully_defined()


def _allocates(op: Operation) -> bool:
  """Whether the output of `op` is sure not to share an input's memory.

  This covers the ops by which a random seed is made from the global step.
  """
  if op.type == "Cast":
    return op.inputs[0].dtype.base_dtype != op.outputs[0].dtype
  return op.type == "Pack" and len(op.inputs) > 1


def _used_inputs(op: Operation) -> Sequence[Tensor]:
  """Returns the inputs, less the averages that training batch norm ignores."""
  if op.type in op_types.FUSED_BATCH_NORM:
    factor = op.node_def.attr.get("exponential_avg_factor")
    if op.get_attr("is_training") and (factor is None or factor.f == 1):
      return op.inputs[:3]
  return op.inputs


def _find_cond_depths(order: Sequence[Operation]) -> Dict[Operation, int]:
  """Maps each op to the number of v1 `cond`s that decide whether it runs.

  Control flow contexts do not tell, since the gradient of a branch is built
  outside of the branch's context.
  """
  depth: Dict[Operation, int] = {}
  for op in order:
    parent_depths = [
      depth[parent]
      for parent in traversal.parents(op)
      if parent.type not in op_types.NEXT_ITERATION
    ]
    depth[op] = max(parent_depths, default=0)
    # A loop has Switch and Merge ops too, which do not count.
    if op.type in op_types.SWITCH:
      if op.inputs[1].op.type != "LoopCond":
        depth[op] += 1
    elif op.type in op_types.MERGE:
      if not any(x.op.type in op_types.NEXT_ITERATION for x in op.inputs):
        depth[op] = max(min(depth[x.op] for x in op.inputs) - 1, 0)
  return depth
