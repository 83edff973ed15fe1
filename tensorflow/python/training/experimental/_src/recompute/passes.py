"""Reads a differentiated graph: its two passes, and what may run twice."""

import re
from typing import Any, Container, Dict, Sequence, Set

from tensorflow.python.framework import dtypes, ops
from tensorflow.python.ops import (
  control_flow_util,
  gen_array_ops,
  gen_image_ops,
  gen_linalg_ops,
  gen_manip_ops,
  gen_math_ops,
  gen_nn_ops,
  gen_spectral_ops,
)

from ..compat import tf_graphs
from ..compat.type_aliases import Operation, Tensor
from ..graph import op_types, traversal, variable_access

# Only TensorFlow's own arithmetic is copied. Elsewhere "not stateful" is no
# promise: custom ops communicate, and function calls hide anything.
_ARITHMETIC = frozenset(
  name
  for module in (
    gen_array_ops,
    gen_image_ops,
    gen_linalg_ops,
    gen_manip_ops,
    gen_math_ops,
    gen_nn_ops,
    gen_spectral_ops,
  )
  for name in vars(module)
)
_RANDOM = re.compile(
  r"(Stateless)?(Random(Uniform|Normal|StandardNormal)|TruncatedNormal)(V2)?"
)
# Fed, random or writing in place, although not marked as stateful.
_IMPURE = (
  "Placeholder",
  "ExtractGlimpse",
  "Fractional",
  "Inplace",
  "Debug",
  "CheckNumerics",
)
# Ops whose output is the buffer of their first input.
VIEWS = (
  "EnsureShape",
  "ExpandDims",
  "Identity",
  "PreventGradient",
  "Reshape",
  "Squeeze",
  "StopGradient",
)
ENTRANCES = ("Enter", "RefEnter", "Switch", "RefSwitch")
_MERGES = ("Merge", "RefMerge")


def is_random(op: Operation) -> bool:
  """Whether `op` draws floats, with a state or from a seed."""
  return bool(_RANDOM.fullmatch(op.type))


def copy_of(op: Operation, inputs: Sequence[Tensor]) -> Operation:
  """An op like `op` in the default graph, with these inputs."""
  copy = ops.get_default_graph().create_op(
    op.type,
    inputs,
    [t.dtype for t in op.outputs],
    name=op.name,
    attrs=dict(op.node_def.attr),
  )
  for old, new in zip(op.outputs, copy.outputs):
    new.set_shape(old.shape)
  return copy


def is_pure(op: Operation) -> bool:
  """Whether `op` only maps the values of its inputs to its outputs."""
  return (
    (op.type in _ARITHMETIC or is_random(op))
    and not op.type.startswith(_IMPURE)
    and not tf_graphs.is_stateful(op)
    and all(
      t.dtype.is_numpy_compatible and not variable_access.is_reference(t)
      for t in (*op.inputs, *op.outputs)
    )
  )


def loop_of(op: Operation) -> Any:
  """The innermost v1 `while_loop` around `op`, or None."""
  context = tf_graphs.control_flow_context(op)
  return control_flow_util.GetContainingWhileContext(context)


class Passes:
  """The forward and backward ops of one differentiation.

  Attributes:
    start: An op made just before the backward ops, in the same place.
    forward: The ops that the losses depend on, in topological order.
    backward: The new ops that only the gradients depend on, likewise.
    position: Each forward op's index.
    certain: The ops that run exactly when `start` does: not those in an inner
      v1 `cond` or `while_loop`, nor their gradients.
    conditional: The others, if they are in no inner loop.
    constant: The forward ops that depend only on constants and shapes, and
      do not grow with an unknown length.
    copyable: The forward ops that give the same values when run again later.
    reads: The (backward op, input index) pairs that need a forward value.
    useful: The backward ops whose values count. Gating has the gradients wait
      for others too, as that by a constant, and Grappler removes those.
  """

  def __init__(
    self,
    start: Operation,
    ys: Sequence[Operation],
    gradients: Sequence[Operation],
    updated: Sequence[Tensor],
    fixed: Container[Operation],
  ):
    """Reads the graph.

    Args:
      start: See above.
      ys: The ops of the losses.
      gradients: The ops of the gradients.
      updated: The variables whose update can be made to wait.
      fixed: The `If` ops that can be given no more outputs.
    """
    self.start = start
    forward = traversal.ancestors(ys)
    order = traversal.topological_order(
      forward | traversal.ancestors([start, *gradients])
    )
    first = tf_graphs.op_id(start)
    self.forward = [op for op in order if op in forward]
    self.backward = [
      op for op in order if op not in forward and tf_graphs.op_id(op) > first
    ]
    self.position = {op: index for index, op in enumerate(self.forward)}
    depth, loop = _cond_depths(order), loop_of(start)
    self.certain = {
      op
      for op in order
      if depth[op] <= depth[start]
      and loop_of(op) is loop
      and op.type not in ENTRANCES
    }
    self.conditional = {
      op for op in order if op not in self.certain and loop_of(op) is loop
    }
    self.constant: Set[Operation] = set()
    for op in self.forward:
      if op.type in op_types.SHAPE_OPS or (
        (is_pure(op) or op.type in ENTRANCES)
        and not is_random(op)
        and not any(map(_grows_with_input, op.outputs))
        and all(t.op in self.constant for t in op.inputs)
      ):
        self.constant.add(op)
    changing = self._changing_ops(updated)
    self.copyable = {
      op
      for op in self.forward
      if op not in self.constant
      and op not in fixed
      and self._can_run_again(op)
      and not any(t.op in changing for t in _values_read(op))
    }
    self.useful = _values_used(self.backward, gradients)
    backward = set(self.backward)
    self.reads = [
      (op, index)
      for op in self.backward
      # A shape is read during the forward pass, unless something delays it.
      if op.type not in op_types.SHAPE_OPS or backward & set(op.control_inputs)
      for index, tensor in enumerate(op.inputs)
      if tensor.op in forward
    ]

  def _can_run_again(self, op: Operation) -> bool:
    """A copy in a v1 `cond` reads Switch ops, and so runs in the same case."""
    own, home = map(tf_graphs.control_flow_context, (op, self.start))
    if op in self.certain and own is home and is_pure(op):
      return True
    if tf_graphs.in_xla_function() or loop_of(op) is not loop_of(self.start):
      return False
    if tf_graphs.is_if(op):
      return op in self.certain and own is home
    is_gate = op.type in ("Merge", "Switch") and op.outputs[0].dtype.is_floating
    is_inner = op in self.conditional or op.type == "Merge"
    return (
      is_inner
      and (is_gate or is_pure(op))
      and control_flow_util.IsContainingContext(own, home)
    )

  def _changing_ops(self, updated: Sequence[Tensor]) -> Set[Operation]:
    """Ops whose output may be a buffer that is overwritten during the run.

    Reading a reference variable makes no copy. A write that uses these
    gradients can be made to wait for the recomputation; that of a moving
    average or of another optimizer cannot.
    """
    collection = self.start.graph.get_collection
    steady = {v.name for v in collection(ops.GraphKeys.TRAINABLE_VARIABLES)}
    if updated:
      steady &= {v.name for v in updated}
    updates = [
      getattr(u, "op", u) for u in collection(ops.GraphKeys.UPDATE_OPS)
    ]
    for op in traversal.ancestors(
      [*self.forward, *(u for u in updates if isinstance(u, Operation))]
    ):
      if op.type not in ENTRANCES and any(
        map(variable_access.is_reference, op.outputs)
      ):
        written = op.outputs[0]
        while written.op.inputs and variable_access.is_reference(
          written.op.inputs[0]
        ):
          written = written.op.inputs[0]
          steady.discard(written.name)
    changing = set()
    for op in self.forward:
      if not op.inputs:
        if any(
          variable_access.is_reference(t) and t.name not in steady
          for t in op.outputs
        ):
          changing.add(op)
      elif any(t.op in changing for t in op.inputs) and not _allocates(op):
        # Beside a view, `v * 1` or `v[:3]` can share the buffer.
        is_mixed = any(
          t.dtype.is_floating
          and t.op not in changing
          and t.op not in self.constant
          for t in op.inputs
        )
        passes_on = op.type in (*_MERGES, "IdentityN")
        if (
          passes_on
          or not is_mixed
          or any(map(variable_access.is_reference, op.outputs))
        ):
          changing.add(op)
    return changing


def _values_used(
  backward: Sequence[Operation], gradients: Sequence[Operation]
) -> Set[Operation]:
  found = {op for op in backward if not is_pure(op)}.union(gradients)
  for op in reversed(backward):
    if op in found:
      found.update(x.op for x in op.inputs)
  return found


def _grows_with_input(x: Tensor) -> bool:
  """As a causal mask of an unknown length, which Grappler cannot fold."""
  is_data = x.dtype.is_floating or x.dtype == dtypes.bool
  return is_data and not x.shape.is_fully_defined()


def _allocates(op: Operation) -> bool:
  """Whether its output is never an input's buffer, as in a seed from a step."""
  if op.type == "Cast":
    return op.inputs[0].dtype.base_dtype != op.outputs[0].dtype
  return op.type == "Pack" and len(op.inputs) > 1


def _values_read(op: Operation) -> Sequence[Tensor]:
  """The inputs that matter: batch norm in training ignores its averages."""
  if op.type in ("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3"):
    attrs = op.node_def.attr
    factor = attrs.get("exponential_avg_factor")
    if op.get_attr("is_training") and (factor is None or factor.f == 1):
      return op.inputs[:3]
  return op.inputs


def _cond_depths(order: Sequence[Operation]) -> Dict[Operation, int]:
  """How many v1 `cond`s decide whether each op runs.

  Contexts do not tell: the gradient of a branch is built outside of it.
  """
  depth: Dict[Operation, int] = {}
  for op in order:
    above = [
      depth[p]
      for p in traversal.parents(op)
      if p.type not in op_types.NEXT_ITERATION
    ]
    depth[op] = max(above, default=0)
    if control_flow_util.IsSwitch(op):
      depth[op] += op.inputs[1].op.type != "LoopCond"
    elif op.type in _MERGES:
      if not any(t.op.type in op_types.NEXT_ITERATION for t in op.inputs):
        depth[op] = max(min(depth[t.op] for t in op.inputs) - 1, 0)
  return depth
