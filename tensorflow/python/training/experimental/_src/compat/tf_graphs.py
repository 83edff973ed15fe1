"""The private parts of TensorFlow's graphs, ops and control flow."""

import contextlib
from typing import TYPE_CHECKING, Any, Callable, Iterator, List, Optional, Set

from tensorflow.core.framework import attr_value_pb2
from tensorflow.python.eager import context
from tensorflow.python.framework import ops
from tensorflow.python.ops import control_flow_util
from tensorflow.python.util import nest

from . import call_stack, tf_compat
from .type_aliases import Graph, Operation, Tensor

if TYPE_CHECKING:
  from typing_extensions import TypeGuard


# Where new ops are being built.


def outermost_graph() -> Optional[Graph]:
  """Returns the graph that new variables go to, or None if they are eager."""
  with ops.init_scope():
    return None if context.executing_eagerly() else ops.get_default_graph()


def list_creating_graphs() -> List[Graph]:
  """Returns the default graph, and the one that `init_scope` would enter."""
  inner = ops.get_default_graph()
  with ops.init_scope():
    return list(dict.fromkeys([ops.get_default_graph(), inner]))


def walk_outward(graph: Any) -> Iterator[Any]:
  """Yields `graph`, and then each graph around it."""
  while graph is not None:
    yield graph
    graph = getattr(graph, "outer_graph", None)


def list_open_traces() -> List[Any]:
  """Returns the graphs of the functions being traced, innermost first."""
  graphs = walk_outward(ops.get_default_graph())
  return [graph for graph in graphs if graph.building_function]


def current_control_flow() -> Any:
  """Returns the branch or loop that is being built, v1 or v2, or else None."""
  if context.executing_eagerly():
    return None
  graph = ops.get_default_graph()
  if type(graph).__name__.startswith(("CondBranch", "WhileBody", "WhileCond")):
    return graph
  v1_context = graph._get_control_flow_context()
  return None if v1_context is None or v1_context.IsXLAContext() else v1_context


def in_loop() -> bool:
  """Whether a new op would be inside a `while_loop`, v1 or v2."""
  graph = ops.get_default_graph()
  while type(graph).__name__.startswith("CondBranch"):
    graph = graph.outer_graph
  v1_context = graph._get_control_flow_context()
  if v1_context is not None and v1_context.GetWhileContext() is not None:
    return True
  return type(graph).__name__.startswith("While")


def in_session_graph() -> bool:
  """Whether new ops are for a Session: not eager, nor in a `tf.function`."""
  if context.executing_eagerly():
    return False
  graph = ops.get_default_graph()
  while type(graph).__name__.startswith(("CondBranch", "WhileBody")):
    graph = graph.outer_graph
  return not graph.building_function


def in_xla_function() -> bool:
  """Whether XLA will have to compile every new op."""
  return control_flow_util.GraphOrParentsInXlaContext(ops.get_default_graph())


def outer_control_inputs() -> List[Any]:
  """Returns the outer ops that the v2 branch being built has to wait for."""
  graph = ops.get_default_graph()
  if hasattr(graph, "function_captures"):
    return list(graph.function_captures.control)
  return list(getattr(graph, "control_captures", []))


def estimator_loss_divisor() -> int:
  """Returns the number by which the last `compute_gradients` divided its loss.

  Under an Estimator with a strategy, that is the number of replicas.
  """
  if not ops.get_default_graph()._is_loss_scaled_by_optimizer:
    return 1
  return tf_compat.distribute.get_strategy().num_replicas_in_sync


# Scopes that change how new ops are built.


@contextlib.contextmanager
def outside_xla() -> Iterator[None]:
  """Keeps new ops out of XLA's automatic clusters, and out of `jit_scope`s."""
  never_compile = {"_XlaCompile": attr_value_pb2.AttrValue(b=False)}
  with ops.get_default_graph()._attr_scope(never_compile):
    yield


@contextlib.contextmanager
def control_flow_v1() -> Iterator[None]:
  """Builds `cond`s and loops of Switch and Merge ops, whatever the setting.

  Only these ops can write reference variables, and no argument of `cond` or
  `while_loop` chooses them.
  """
  setting = control_flow_util.ENABLE_CONTROL_FLOW_V2
  control_flow_util.ENABLE_CONTROL_FLOW_V2 = False
  try:
    yield
  finally:
    control_flow_util.ENABLE_CONTROL_FLOW_V2 = setting


@contextlib.contextmanager
def without_switches(device: str) -> Iterator[None]:
  """Lets the v1 branch being built use tensors of `device` with no Switch op.

  A Switch for each slot and weight doubles the time of a Session's first run.
  An op that uses such a tensor waits for the branch's pivot instead, as an op
  with no inputs does, and so still runs only if the branch is taken. Tensors of
  other devices keep their Switch, which stops them from being sent in vain, or
  too early.
  """
  branch = ops.get_default_graph()._get_control_flow_context()
  stock_add_op = branch._AddOpInternal

  def add_op(op: Operation) -> None:
    # A branch adds no Switch for a tensor whose name is in its `_values`.
    outer = {x.name for x in op.inputs if x.device == device} - branch._values
    if not outer or op.type.endswith("Merge"):  # A Merge ignores the pivot.
      stock_add_op(op)
      return
    branch._values.update(outer)
    stock_add_op(op)
    branch._values.difference_update(outer)
    if branch.pivot.op not in op.control_inputs:
      op._add_control_input(branch.pivot.op)

  if branch.GetWhileContext() is None:  # A loop needs its Enter ops.
    branch._AddOpInternal = add_op
  try:
    yield
  finally:
    vars(branch).pop("_AddOpInternal", None)


@contextlib.contextmanager
def without_control_inputs() -> Iterator[None]:
  """Like `tf.control_dependencies(None)`, but stays in any `cond` or loop."""
  graph = ops.get_default_graph()
  v1_context = graph._get_control_flow_context()
  with ops.control_dependencies(None):
    graph._set_control_flow_context(v1_context)
    yield


@contextlib.contextmanager
def add_ops_to(graph: Any) -> Iterator[None]:
  """Builds ops at the top level of `graph`, even if it has been finalized."""
  with contextlib.ExitStack() as scopes:
    if graph.finalized:
      graph._unsafe_unfinalize()
      scopes.callback(graph.finalize)
    scopes.enter_context(graph.as_default())
    scopes.enter_context(graph.control_dependencies(None))
    scopes.enter_context(graph.name_scope(None))
    scopes.enter_context(graph.colocate_with(None, ignore_existing=True))
    scopes.enter_context(graph.device(None))
    yield


# Reading ops and graphs.


def is_symbolic(value: object) -> "TypeGuard[Tensor]":
  """Whether `value` is a tensor of a graph, and not an eager one."""
  return isinstance(value, Tensor) and not isinstance(value, ops.EagerTensor)


def op_id(op: Operation) -> int:
  """Returns a number that rises with each op that is added to a graph."""
  return op._id


def control_flow_context(op: Operation) -> Any:
  """Returns the v1 branch or loop that holds `op`, or else None."""
  return op._get_control_flow_context()


def control_outputs(op: Operation) -> List[Operation]:
  """Returns the ops that have `op` as a control input."""
  return op._control_outputs


def is_stateful(op: Operation) -> bool:
  """Whether TensorFlow has registered the op's type as stateful."""
  return op._is_stateful


def original_op(op: Any) -> Operation:
  """Returns the op that `op` is a copy or a gradient of, or else `op`."""
  return op._original_op or op


def find_captures(graph: Any, tensor: Tensor) -> List[Tensor]:
  """Returns the tensors by which the ops of `graph` can refer to `tensor`.

  In a function that captures it, these are placeholders, and if the function
  does not use it, there are none. Elsewhere the tensor stands for itself.
  """
  if not graph.building_function or (
    is_symbolic(tensor) and tensor.graph is graph
  ):
    return [tensor]
  return [inner for outer, inner in graph.captures if outer is tensor]


def find_captured_ids() -> Set[int]:
  """Returns the ids of the outer tensors that the current traces have used."""
  return {id(outer) for x in list_open_traces() for outer, _ in x.captures}


def is_if(op: Operation) -> bool:
  """Whether `op` is the functional form of a `cond`."""
  return op.type in ("If", "StatelessIf")


def branch_graphs(op: Any) -> List[Graph]:
  """Returns the graphs of an `If` op's two branches; for other ops, none."""
  if not is_if(op):
    return []
  name, graphs = getattr(op, "headroom_branches", ("", []))
  if name != op.get_attr("then_branch").name:
    graphs = list(tf_compat.import_first("ops.cond_v2:get_func_graphs")(op))
    remember_branch_graphs(op, graphs)
  return graphs


def remember_branch_graphs(if_op: Any, graphs: List[Graph]) -> None:
  """Has `branch_graphs` return these graphs until the op's branches change.

  TensorFlow 1.15 imports a branch anew at each request. That is slow, and it
  fails for some ops that update a variable, since handles lose their shapes.
  """
  if_op.headroom_branches = if_op.get_attr("then_branch").name, graphs


# Changing ops that have been built.


def replace_input(op: Operation, index: int, tensor: Any) -> None:
  op._update_input(index, tensor)


def add_control_input(op: Operation, before: Operation) -> None:
  op._add_control_input(before)


def set_control_inputs(op: Any, inputs: List[Operation]) -> None:
  op._remove_all_control_inputs()
  op._add_control_inputs(inputs)


def clear_placement(op: Operation) -> None:
  """Lets the placer put `op` anywhere."""
  op._set_device("")
  op._clear_attr("_class")


def set_original_op(op: Any, original: Operation) -> None:
  """Records that `op` is a copy of `original`; see `original_op`."""
  op._original_op = original


def prevent_lowering(if_op: Operation) -> None:
  """Keeps an `If` op from being lowered to Switch and Merge, or compiled."""
  if_op._set_attr("_XlaCompile", attr_value_pb2.AttrValue(b=False))
  if_op._clear_attr("_lower_using_switch_merge")


def on_differentiation(
  tensor: Any, callback: Callable[[List[Tensor]], None]
) -> None:
  """Has `tf.gradients(ys, xs)` call `callback(ys)` if `tensor` is in `xs`."""
  stock_consumers = tensor.consumers

  # `tf.gradients` begins by asking each of `xs` for its consumers.
  def consumers() -> List[Operation]:
    call = call_stack.find_locals(call_stack.GRADIENTS)
    if call is not None and any(x is tensor for x in nest.flatten(call["xs"])):
      callback(nest.flatten(call["ys"]))
    return stock_consumers()

  tensor.consumers = consumers
