"""A form of traced ops that is easy to analyze and to copy; see `reader.py`.

A program differs from TensorFlow's graph in three ways. Calls of `tf.function`s
are inlined, so that a cut can fall inside one. The bodies of branches and loops
are at hand. And each node lists the earlier nodes that use the same variables,
so that nodes can be reordered safely.
"""

from typing import (
  Any,
  Dict,
  List,
  Optional,
  Sequence,
  Set,
  Tuple,
)

from ..compat import tf_functions, tf_graphs
from ..compat.type_aliases import DType, Operation, Tensor
from ..graph import op_types, traversal

# The attributes by which `declarations` marks ops.
BLOCK_ATTRIBUTE, MARKER_ATTRIBUTE = "_headroom_block", "_headroom_marker"


class Value:
  """A tensor of a program.

  Attributes:
    tensor: The traced tensor, or None if the analysis has added the value.
    dtype: Its dtype.
    node: The node that computes it, or None if it is given from outside.
    outer: For a value that is given, the tensor to use in a copy.
    frames: The names of the v1 loops that it is in, outermost first.
    num_conds: The number of v1 `cond`s that decide whether it is computed.
  """

  def __init__(self, tensor: Any, dtype: Optional[DType] = None) -> None:
    self.tensor = tensor
    self.dtype: DType = dtype or tensor.dtype
    self.node: Optional[Node] = None
    self.outer: Optional[Tensor] = None
    self.frames: Tuple[bytes, ...] = ()
    self.num_conds = 0

  @property
  def is_inside(self) -> bool:
    """Whether it is in a v1 loop or branch, from which it cannot be taken."""
    return bool(self.frames or self.num_conds)

  def __repr__(self) -> str:
    return f"Value({getattr(self.tensor, 'name', None)})"


class Node:
  """An op of a program.

  Attributes:
    op: The traced op.
    type: Its type.
    name: Its name, after that of any call that it was inlined from.
    position: The id of the outermost op that it is a part of.
    device: The device that it asks for.
    attrs: Its attributes.
    function_names: The functions that those name.
    inputs: Its inputs.
    outputs: Its outputs.
    control_inputs: The nodes that it waits for.
    bodies: The functions that it runs. A loop's condition comes first.
    frames: Like `Value.frames`, for the place where the node runs.
    num_conds: Like `Value.num_conds`, for that place.
    block: The name of the declared block that it is in, or "".
    marker: Its role, if it is one of the markers of `declarations`, or "".
    reads: The resources, such as variables, that it reads.
    writes: The resources that it may write.
    checks: Whether it may fail the run on purpose, as an assertion does.
    draws: Whether it draws random numbers from a state of its own.
    is_repeatable: Whether a second run can be made to give the same outputs,
      and has no effect.
    after: The earlier nodes that it must follow, since they share a resource.
    is_seed_access: Whether it reads or writes a variable that only seeds random
      ops; see `seed_state`.
    follows_outer_branch: Whether it reads a tensor in a v1 `cond` that was
      built before the program, as that `cond`'s gradient does.
  """

  def __init__(self, op: Operation, call: Optional["Node"]) -> None:
    self.op = op
    self.type: str = op.type
    self.name: str = op.name if call is None else f"{call.name}/{op.name}"
    self.position: int = tf_graphs.op_id(op) if call is None else call.position
    self.device: str = op.device or (call.device if call else "")
    definition = op.node_def
    self.attrs: tf_functions.Attributes = dict(definition.attr)
    self.function_names = traversal.called_function_names(definition)
    self.inputs: List[Value] = []
    self.outputs: List[Value] = []
    self.control_inputs: List[Node] = []
    self.bodies: List[Program] = []
    self.frames: Tuple[bytes, ...] = ()
    self.num_conds = 0
    self.block: str = self._read_text(BLOCK_ATTRIBUTE) or (
      call.block if call else ""
    )
    self.marker = self._read_text(MARKER_ATTRIBUTE)
    self.reads: Set[object] = set()
    self.writes: Set[object] = set()
    self.checks = False
    self.draws = False
    self.is_repeatable = True
    self.after: List[Node] = []
    self.follows_outer_branch = False
    self.is_seed_access = False

  @property
  def is_inside(self) -> bool:
    return bool(self.frames or self.num_conds)

  @property
  def is_pure(self) -> bool:
    """Whether its outputs depend on its inputs alone, wherever it runs."""
    return self.is_repeatable and not (self.reads or self.draws)

  @property
  def must_run(self) -> bool:
    """Whether it has an effect that a copy of the program must wait for."""
    return self.can_be_waited_for and bool(self.writes or self.checks)

  @property
  def can_be_waited_for(self) -> bool:
    """Whether it ends outside all v1 loops and branches."""
    if not self.outputs:
      return not self.is_inside
    return not any(x.is_inside for x in self.outputs)

  def _read_text(self, name: str) -> str:
    return self.attrs[name].s.decode() if name in self.attrs else ""

  def __repr__(self) -> str:
    return f"`{self.name}` ({self.type})"


class Program:
  """The nodes that some outputs and effects need, in topological order.

  Attributes:
    inputs: The values that a caller gives.
    nodes: The nodes. Only the back edge of a v1 loop points backwards.
    outputs: The results.
    invariants: For the body of a loop, the indices of the inputs that it hands
      on unchanged.
    written: The resources that its nodes may write.
    values: The value for which each traced tensor stands, by the tensor's id.
    awaited_ops: Its keys are the ops from before it that some of its ops await.
  """

  def __init__(self, inputs: Sequence[Tensor]) -> None:
    self.inputs = [Value(x) for x in inputs]
    self.nodes: List[Node] = []
    self.outputs: List[Value] = []
    self.invariants: Set[int] = set()
    self.written: Set[object] = set()
    self.values: Dict[int, Value] = {}
    self.awaited_ops: Dict[Operation, None] = {}


def count_selectors(node: Node) -> int:
  """Returns how many inputs choose the node's branch, and are no arguments."""
  return int(node.type in op_types.IF or node.type in op_types.CASE)


def skip_copies(value: Value) -> Value:
  """Follows a value back through the ops that only hand it on."""
  while value.node is not None and value.node.type in op_types.FORWARDS_HANDLE:
    value = value.node.inputs[0]
  return value


def is_loop_switch(node: Node) -> bool:
  return node.op.inputs[1].op.type == "LoopCond"


def is_loop_merge(node: Node) -> bool:
  return any(x.op.type in op_types.NEXT_ITERATION for x in node.op.inputs)
