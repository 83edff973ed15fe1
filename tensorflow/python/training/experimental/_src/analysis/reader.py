"""Reads the ops of a graph into a `program.Program`."""

import collections
from typing import (
  Any,
  Callable,
  Dict,
  FrozenSet,
  Iterable,
  List,
  Optional,
  Sequence,
  Set,
  Tuple,
)

from tensorflow.python.framework import dtypes

from ..compat import tf_functions, tf_graphs
from ..compat.type_aliases import Operation, Tensor
from ..graph import op_types, traversal, variable_access
from . import seed_state
from .program import (
  Node,
  Program,
  Value,
  count_selectors,
  is_loop_merge,
  is_loop_switch,
  skip_copies,
)

# Stateful ops that take no variable, such as prints, all "write" this resource.
_OUTSIDE_WORLD = "the outside world"
_MAX_SHARED_BYTES = 64

# Maps an op to the tensors that are to be taken for its inputs.
Wiring = Callable[[Operation], Sequence[Tensor]]


def _list_inputs(op: Operation) -> Sequence[Tensor]:
  return op.inputs


def read_program(
  inputs: Sequence[Tensor],
  outputs: Sequence[Tensor],
  operations: Set[Operation],
  wiring: Wiring = _list_inputs,
) -> Program:
  """Reads `operations`. Any other tensor that they use is taken as given."""
  program = Program(inputs)
  reader = _Reader(program, inputs, program.inputs, wiring)
  reader.read(operations)
  program.outputs = list(map(reader.find_value, outputs))
  program.values = reader.values
  _order_resource_accesses(program.nodes)
  program.written = {x for node in program.nodes for x in node.writes}
  return program


def find_needed_ops(
  roots: Iterable[Operation], is_given: Any, wiring: Wiring = _list_inputs
) -> Set[Operation]:
  """Returns `roots` and their ancestors, up to the ops that `is_given`."""

  def list_parents(op: Operation) -> List[Operation]:
    return [x for x in _list_parents(op, wiring) if not is_given(x)]

  return set(
    traversal.walk([x for x in roots if not is_given(x)], list_parents)
  )


def _list_parents(op: Operation, wiring: Wiring) -> List[Operation]:
  return [x.op for x in wiring(op)] + list(op.control_inputs)


class _Reader:
  """Adds the ops of one graph, or of one call of a function, to a program."""

  def __init__(
    self,
    program: Program,
    tensors: Sequence[Tensor],
    values: Sequence[Value],
    wiring: Wiring,
    call: Optional[Node] = None,
  ) -> None:
    self._program, self._wiring, self._call = program, wiring, call
    self.values: Dict[int, Value] = dict(zip(map(id, tensors), values))
    # For each op, the nodes that another op waits for by waiting for that op.
    self._nodes: Dict[Operation, List[Node]] = {}
    self._constants: Dict[Tuple[bytes, str], List[Value]] = {}
    # For each op, the reference variables whose writes it waits for.
    self._awaited_writes: Dict[Operation, FrozenSet[object]] = {}
    self._own_context = tf_graphs.current_control_flow()

  def find_value(self, tensor: Tensor) -> Value:
    if id(tensor) not in self.values:
      value = self.values[id(tensor)] = Value(tensor)
      value.outer = tensor
    return self.values[id(tensor)]

  def read(self, operations: Set[Operation]) -> None:
    for op in traversal.topological_order(
      operations, lambda x: _list_parents(x, self._wiring)
    ):
      node = Node(op, self._call)
      node.inputs = list(map(self.find_value, self._wiring(op)))
      node.control_inputs = [
        x for source in op.control_inputs for x in self._nodes.get(source, ())
      ]
      if self._call is None:
        awaited = (x for x in op.control_inputs if x not in operations)
        self._program.awaited_ops.update(dict.fromkeys(awaited))
      self._reread_references(node)
      _find_place(node)
      node.follows_outer_branch = node.is_inside and any(
        x.outer is not None
        and x.outer.op not in operations
        and tf_graphs.control_flow_context(x.outer.op) is not self._own_context
        and tf_graphs.control_flow_context(x.outer.op) is not None
        for x in node.inputs
      )
      if _is_inlined(node):
        outputs = self._inline(node)
      elif node.type == "Const" and not (node.is_inside or op.control_inputs):
        outputs = self._add_constant(node)
      else:
        outputs = self._add(node)
      self.values.update(zip(map(id, op.outputs), outputs))

  def _reread_references(self, node: Node) -> None:
    """Has a node that waits for a write to a reference variable see that write.

    Such a variable is read once, but the result shares the variable's memory.
    """
    # A gradient op must see what its forward op has seen.
    sources = [*traversal.parents(node.op), tf_graphs.original_op(node.op)]
    written = self._awaited_writes[node.op] = frozenset(
      x for op in sources for x in self._awaited_writes.get(op, ())
    )
    for i, value in enumerate(node.inputs if written else ()):
      read = value.node
      if (
        read
        and read.type == "Identity"
        and read.reads & written
        and not read.is_inside
      ):
        again = Node(read.op, self._call)
        again.inputs, again.reads, again.position = (
          read.inputs,
          read.reads,
          node.position,
        )
        again.outputs = [Value(value.tensor)]
        again.outputs[0].node, node.inputs[i] = again, again.outputs[0]
        self._program.nodes.append(again)

  def _inline(self, node: Node) -> List[Value]:
    """Adds the nodes of a call in its place, and returns the call's outputs."""
    self._nodes[node.op] = []
    if node.type == "IdentityN":
      return node.inputs
    name = node.attrs["f"].func.name if "f" in node.attrs else node.type
    graph = tf_functions.function_graph(node.op, name, node.op.inputs)
    start = len(self._program.nodes)
    reader = _Reader(
      self._program, graph.inputs, node.inputs, self._wiring, node
    )
    outputs = graph.outputs[: len(node.op.outputs)]
    reader.read(_find_function_ops(graph, outputs, self._wiring))
    for inner in self._program.nodes[start:]:
      if inner.must_run:
        inner.control_inputs += node.control_inputs
        self._nodes[node.op].append(inner)
    return list(map(reader.find_value, outputs))

  def _add_constant(self, node: Node) -> List[Value]:
    """Shares equal small constants, which are a third of a step's ops."""
    proto = node.attrs["value"]
    if proto.ByteSize() > _MAX_SHARED_BYTES:
      return self._add(node)
    key = proto.SerializeToString(), node.device
    if key not in self._constants:
      node.block, self._constants[key] = "", self._add(node)
    return self._constants[key]

  def _add(self, node: Node) -> List[Value]:
    """Adds a node, and returns the values for which its outputs stand."""
    # A v1 loop's Merge has asked for the value of its back edge already.
    node.outputs = list(map(self.find_value, node.op.outputs))
    for value in node.outputs:
      value.node, value.outer = node, None
      value.frames, value.num_conds = _find_output_place(node)
    node.bodies = _read_bodies(node, self._wiring)
    _find_effects(node)
    self._program.nodes.append(node)
    self._nodes[node.op] = [node]
    references = set(filter(variable_access.is_reference, node.writes))
    if references:
      self._awaited_writes[node.op] |= references
    invariants = (
      node.bodies[1].invariants if node.type in op_types.WHILE else ()
    )
    return [
      node.inputs[i] if i in invariants else value
      for i, value in enumerate(node.outputs)
    ]


def _is_inlined(node: Node) -> bool:
  """Whether the node is a call or an `IdentityN` that can be left out."""
  if node.is_inside or node.marker:
    return False
  if node.type in op_types.CALL:
    compile_flag = node.attrs.get("_XlaMustCompile")
    return not (compile_flag and compile_flag.b) or tf_graphs.in_xla_function()
  return node.type == "IdentityN" or _is_defun(node)


def _is_defun(node: Node) -> bool:
  """Whether the node's type is a function, as in `tf.nn.swish` on 1.15."""
  return (
    "_" in node.type
    and node.type != "_Arg"
    and bool(tf_functions.find_function(node.op.graph, node.type))
  )


def _find_function_ops(
  graph: Any, outputs: Sequence[Tensor], wiring: Wiring
) -> Set[Operation]:
  arguments = {x.op for x in graph.inputs}
  roots = [x.op for x in outputs] + list(graph.control_outputs)
  return find_needed_ops(roots, arguments.__contains__, wiring)


def _read_bodies(node: Node, wiring: Wiring) -> List[Program]:
  attrs, arguments = node.attrs, list(node.op.inputs)
  if node.type in op_types.IF:
    functions = [attrs["then_branch"].func, attrs["else_branch"].func]
  elif node.type in op_types.CASE:
    functions = list(attrs["branches"].list.func)
  elif node.type in op_types.WHILE:
    functions = [attrs["cond"].func, attrs["body"].func]
  elif node.type in op_types.CALL:
    functions = [attrs["f"].func]
  else:
    return []
  arguments = arguments[count_selectors(node) :]
  bodies = []
  for i, function in enumerate(functions):
    graph = tf_functions.function_graph(node.op, function.name, arguments)
    is_condition = node.type in op_types.WHILE and i == 0
    outputs = graph.outputs[: 1 if is_condition else len(node.outputs)]
    operations = _find_function_ops(graph, outputs, wiring)
    bodies.append(read_program(graph.inputs, outputs, operations, wiring))
    seed_state.mark_seed_accesses(bodies[-1])
  if node.type in op_types.WHILE:
    pairs = enumerate(zip(bodies[1].inputs, bodies[1].outputs))
    bodies[1].invariants = {i for i, (x, y) in pairs if skip_copies(y) is x}
  return bodies


# v1 control flow. An op's context does not tell where it runs, since the
# gradient of a branch is built outside that branch's context.


def _find_place(node: Node) -> None:
  places = [(x.frames, x.num_conds) for x in node.inputs]
  places += map(_find_output_place, node.control_inputs)
  if places:
    node.frames = max((frames for frames, _ in places), key=len)
    node.num_conds = max(num_conds for _, num_conds in places)


def _find_output_place(node: Node) -> Tuple[Tuple[bytes, ...], int]:
  frames, num_conds = node.frames, node.num_conds
  if node.type in op_types.ENTER:
    frames += (node.attrs["frame_name"].s,)
  elif node.type in op_types.EXIT:
    frames = frames[:-1]
  elif node.type in op_types.SWITCH and not is_loop_switch(node):
    num_conds += 1
  elif node.type in op_types.MERGE and not is_loop_merge(node):
    num_conds = max(min(x.num_conds for x in node.inputs) - 1, 0)
  return frames, num_conds


# Effects.


def _find_effects(node: Node) -> None:
  """Sets what the node does besides computing its outputs."""
  if node.bodies:
    _inherit_effects_of_bodies(node)
  elif node.type in op_types.CHECKS:
    node.checks = True
  elif not (
    node.type in op_types.V1_CONTROL_FLOW
    or op_types.uses_v1_container(node.type)
  ):
    _find_own_effects(node)
  # An effect in a v1 branch or loop can be waited for only by way of its exit.
  for parent in [x.node for x in node.inputs] + list(node.control_inputs):
    if parent is not None and parent.is_inside and not parent.must_run:
      node.checks |= parent.checks
      node.writes |= parent.writes


def _find_own_effects(node: Node) -> None:
  resources = {
    skip_copies(x)
    for x in node.inputs
    if x.dtype == dtypes.resource or variable_access.is_reference(x)
  }
  if node.type in op_types.FORWARDS_HANDLE:
    if not variable_access.is_reference(node.outputs[0]):
      node.reads = {x for x in resources if x.dtype != dtypes.resource}
  elif node.type in op_types.READS_VARIABLE | op_types.READS_TABLE:
    node.reads = set(resources)
  elif any(x.dtype == dtypes.resource for x in resources) or (
    resources and any(arg.is_ref for arg in node.op.op_def.input_arg)
  ):
    node.writes = set(resources)
  elif not tf_graphs.is_stateful(node.op):
    node.reads = set(resources)
    node.is_repeatable = op_types.is_pure_function(node.type) or (
      bool(node.block) or node.type == "PlaceholderWithDefault"
    )
  elif op_types.is_random(node.type):
    node.draws = True
    node.is_repeatable = node.type in op_types.HAS_STATELESS_FORM
  elif node.type.startswith("CudnnRNN"):
    node.is_repeatable = not node.attrs["dropout"].f
  elif not (node.block or node.type in op_types.VARIABLE):
    node.writes = {_OUTSIDE_WORLD}
  if node.writes:
    node.is_repeatable = False


def _inherit_effects_of_bodies(node: Node) -> None:
  arguments = node.inputs[count_selectors(node) :]
  for body in node.bodies:
    outer: Dict[object, object] = dict(
      zip(body.inputs, map(skip_copies, arguments))
    )
    for inner in body.nodes:
      node.reads.update(outer.get(x, _OUTSIDE_WORLD) for x in inner.reads)
      node.writes.update(outer.get(x, _OUTSIDE_WORLD) for x in inner.writes)
      node.checks |= inner.checks
      node.draws |= inner.draws
      node.is_repeatable &= inner.is_repeatable
  if node.block:  # Its author has vouched for it.
    node.writes.discard(_OUTSIDE_WORLD)
    node.is_repeatable = not node.writes


def _order_resource_accesses(nodes: Sequence[Node]) -> None:
  """Orders reads and writes as the program has them, as `tf.function` does."""
  last_writers: Dict[object, Node] = {}
  readers: Dict[object, List[Node]] = collections.defaultdict(list)
  for node in nodes:
    for resource in node.reads | node.writes:
      if resource in last_writers:
        node.after.append(last_writers[resource])
      if resource in node.writes:
        node.after += readers.pop(resource, [])
        last_writers[resource] = node
      else:
        readers[resource].append(node)
