"""TensorFlow's private means for graphs, ops and control flow."""

import contextlib
from typing import (
  TYPE_CHECKING,
  Any,
  Callable,
  Iterator,
  List,
  Optional,
)

from tensorflow.core.framework import attr_value_pb2
from tensorflow.python.eager import context
from tensorflow.python.framework import ops
from tensorflow.python.ops import control_flow_util
from tensorflow.python.util import nest

from . import call_stack, tf_compat
from .type_aliases import Graph, Operation, Tensor

if TYPE_CHECKING:
  from typing_extensions import TypeGuard


def outermost_graph() -> Optional[Graph]:
  """The graph that new variables go to; None if they would be eager."""
  with ops.init_scope():
    return None if context.executing_eagerly() else ops.get_default_graph()


def current_control_flow() -> Any:
  """The `cond` or loop being built, of either version, or None."""
  if context.executing_eagerly():
    return None
  graph = ops.get_default_graph()
  if type(graph).__name__.startswith(("CondBranch", "WhileBody", "WhileCond")):
    return graph
  scope = graph._get_control_flow_context()
  return None if scope is None or scope.IsXLAContext() else scope


def in_loop() -> bool:
  """Whether a new op stands in a `while_loop`, of either version."""
  graph = ops.get_default_graph()
  while type(graph).__name__.startswith("CondBranch"):
    graph = graph.outer_graph
  scope = graph._get_control_flow_context()
  in_v1_loop = scope is not None and scope.GetWhileContext() is not None
  return in_v1_loop or type(graph).__name__.startswith("While")


def in_session_graph() -> bool:
  """Whether ops are built for a Session: not eagerly, not in `tf.function`."""
  if context.executing_eagerly():
    return False
  graph = ops.get_default_graph()
  while type(graph).__name__.startswith(("CondBranch", "WhileBody")):
    graph = graph.outer_graph
  return not graph.building_function


def in_xla_function() -> bool:
  """Whether XLA must compile every op that is built now."""
  return control_flow_util.GraphOrParentsInXlaContext(ops.get_default_graph())


@contextlib.contextmanager
def outside_xla() -> Iterator[None]:
  """Keeps new ops out of the clusters that XLA picks or a `jit_scope` marks."""
  never = {"_XlaCompile": attr_value_pb2.AttrValue(b=False)}
  with ops.get_default_graph()._attr_scope(never):
    yield


@contextlib.contextmanager
def control_flow_v1() -> Iterator[None]:
  """Builds Switch and Merge ops, whatever the program's setting.

  No argument of `cond` or `while_loop` chooses the version, and only these ops
  can write reference variables.
  """
  setting = control_flow_util.ENABLE_CONTROL_FLOW_V2
  control_flow_util.ENABLE_CONTROL_FLOW_V2 = False
  try:
    yield
  finally:
    control_flow_util.ENABLE_CONTROL_FLOW_V2 = setting


@contextlib.contextmanager
def without_switches(device: str) -> Iterator[None]:
  """In the v1 branch being built, takes tensors of `device` with no Switch.

  An op that uses one waits for the branch's pivot instead, as an op with no
  inputs does, and so runs only if the branch is taken. A Switch for each slot
  and weight doubles the time of a Session's first run. Tensors of other devices
  keep theirs, which stops them from being sent in vain, or too early.
  """
  branch = ops.get_default_graph()._get_control_flow_context()
  add = branch._AddOpInternal

  def add_directly(op: Operation) -> None:
    outer = {t.name for t in op.inputs if t.device == device} - branch._values
    if not outer or op.type.endswith("Merge"):  # A Merge ignores the pivot.
      add(op)
      return
    branch._values.update(outer)
    add(op)
    branch._values.difference_update(outer)
    if branch.pivot.op not in op.control_inputs:
      op._add_control_input(branch.pivot.op)

  if branch.GetWhileContext() is None:  # A loop needs its Enter ops.
    branch._AddOpInternal = add_directly
  try:
    yield
  finally:
    vars(branch).pop("_AddOpInternal", None)


@contextlib.contextmanager
def without_control_inputs() -> Iterator[None]:
  """`tf.control_dependencies(None)`, but it stays in any `cond` or loop."""
  graph = ops.get_default_graph()
  scope = graph._get_control_flow_context()
  with ops.control_dependencies(None):
    graph._set_control_flow_context(scope)
    yield


@contextlib.contextmanager
def add_ops_to(graph: Any) -> Iterator[None]:
  """Builds at the top of `graph`, in no scope, even if it is finalized."""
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


def prevent_lowering(if_op: Operation) -> None:
  """Stops an `If` op from being lowered to Switch and Merge, or compiled."""
  if_op._set_attr("_XlaCompile", attr_value_pb2.AttrValue(b=False))
  if_op._clear_attr("_lower_using_switch_merge")


def set_int_attr(op: Operation, name: str, value: int) -> None:
  op._set_attr(name, attr_value_pb2.AttrValue(i=value))


def find_captures(graph: Any, tensor: Tensor) -> List[Tensor]:
  """What stands for `tensor` in a branch that uses it; elsewhere, itself."""
  if not graph.building_function or (
    is_symbolic(tensor) and tensor.graph is graph
  ):
    return [tensor]
  return [inner for outer, inner in graph.captures if outer is tensor]


def outer_control_inputs() -> List[Any]:
  """Ops outside the control flow v2 branch being built that it waits for."""
  graph = ops.get_default_graph()
  if hasattr(graph, "function_captures"):
    return list(graph.function_captures.control)
  return list(getattr(graph, "control_captures", []))


def estimator_loss_divisor() -> int:
  """What the last `compute_gradients` divided its loss by, for Estimator."""
  divided = ops.get_default_graph()._is_loss_scaled_by_optimizer
  return (
    tf_compat.distribute.get_strategy().num_replicas_in_sync if divided else 1
  )


def is_symbolic(value: object) -> "TypeGuard[Tensor]":
  """Whether `value` is a tensor of a graph."""
  return isinstance(value, Tensor) and not isinstance(value, ops.EagerTensor)


def op_id(op: Operation) -> int:
  """A number that rises with each op made in a graph."""
  return op._id


def control_flow_context(op: Operation) -> Any:
  """The v1 `cond` branch or `while_loop` that holds `op`, or None."""
  return op._get_control_flow_context()


def is_stateful(op: Operation) -> bool:
  return op._is_stateful


def function_definition(graph: Graph, name: str) -> Any:
  """The `FunctionDef` of a branch, loop body or function that `graph` calls."""
  function = graph._get_function(name)
  return getattr(function, "cached_definition", None) or function.definition


def is_if(op: Operation) -> bool:
  return op.type in ("If", "StatelessIf")


def branch_graphs(op: Any) -> List[Graph]:
  """The graphs of an `If` op's branches; for any other op, none."""
  if not is_if(op):
    return []
  # On 1.15 they are imported anew at each call, which is slow.
  name, graphs = getattr(op, "headroom_branches", ("", []))
  if name != op.get_attr("then_branch").name:
    graphs = list(tf_compat.import_first("ops.cond_v2:get_func_graphs")(op))
    op.headroom_branches = op.get_attr("then_branch").name, graphs
  return graphs


def set_original_op(op: Any, original: Operation) -> None:
  op._original_op = original


def original_op(op: Any) -> Operation:
  """The op that `op` is a copy of, or differentiates; else `op` itself."""
  return op._original_op or op


def replace_input(op: Operation, index: int, tensor: Any) -> None:
  op._update_input(index, tensor)


def control_outputs(op: Operation) -> List[Operation]:
  return op._control_outputs


def add_control_input(op: Operation, before: Operation) -> None:
  op._add_control_input(before)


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
