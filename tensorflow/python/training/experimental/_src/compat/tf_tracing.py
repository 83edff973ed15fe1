"""TensorFlow's private means to trace a function and to take it apart."""

import contextlib
from typing import (
  Any,
  Callable,
  ContextManager,
  Dict,
  Iterator,
  List,
  Optional,
  Sequence,
  TypeVar,
)

from tensorflow.python.autograph.core import ag_ctx
from tensorflow.python.autograph.impl import api as autograph
from tensorflow.python.eager import (
  backprop,
  context,
  def_function,
  wrap_function,
)
from tensorflow.python.framework import (
  func_graph,
  op_callbacks,
  op_def_library,
  ops,
)
from tensorflow.python.ops import control_flow_util_v2, resource_variable_ops
from tensorflow.python.util import nest

from . import call_stack
from .type_aliases import DType, Graph, Operation, Tensor, Variable

Watcher = Callable[[], ContextManager[None]]
F = TypeVar("F", bound=Callable[..., object])


def skip_autograph(fn: F) -> F:
  """AutoGraph leaves `fn` alone but, unlike with `do_not_convert`, stays on."""
  vars(fn)["autograph_info__"] = None
  return fn


def inline_function(fn: Callable[..., Any]) -> Callable[..., Any]:
  """`fn`, to be traced into the caller's graph even if it is a `tf.function`.

  AutoGraph converts it if it would have, had our code not stood in between.
  """
  if isinstance(fn, def_function.Function):
    return autograph.convert(recursive=True)(fn.python_function)
  status = ag_ctx.control_status_ctx()
  return autograph.tf_convert(fn, status, convert_by_default=False)


def convert_like_caller(fn: Callable[..., Any], inline: bool = False) -> Any:
  """`fn`, converted if AutoGraph was on before our `no_autograph` entry point.

  With `inline`, a `tf.function` is traced into the graph that calls it.
  """
  status = ag_ctx._control_ctx()[-2].status
  if inline and isinstance(fn, def_function.Function):
    status = ag_ctx.Status.ENABLED
  elif status is not ag_ctx.Status.ENABLED or isinstance(
    fn, def_function.Function
  ):
    return fn

  def call(*arguments: object) -> object:
    with ag_ctx.ControlStatusCtx(status):
      return inline_function(fn)(*arguments)

  return call


def scratch_graph() -> Graph:
  """A graph that sees the default one's tensors, and never runs."""
  return func_graph.FuncGraph("rehearsal")


def trace(fn: Callable[..., object], specs: Sequence[object]) -> Graph:
  """A graph that holds the ops of `fn`, and never runs."""

  def call(*arguments: Tensor) -> List[Tensor]:
    fn(*arguments)
    return []

  return func_graph.func_graph_from_py_func(
    "rehearsal", call, None, None, specs, add_control_dependencies=False
  )


def prune_graph(
  graph: Graph, inputs: Sequence[Tensor], outputs: Sequence[Tensor]
) -> Callable[..., List[Tensor]]:
  """A function of only those ops of a `trace` that `outputs` need."""
  holder = wrap_function.VariableHolder()
  whole = wrap_function.WrappedFunction(graph, holder)
  return whole.prune(list(inputs), list(outputs))


def add_outputs_to_if(
  op: Operation, branches: Sequence[Any], added: Sequence[Sequence[Tensor]]
) -> List[Tensor]:
  """Has an `If` op put out these tensors of its branches too."""
  for attribute, branch, tensors in zip(
    ("then_branch", "else_branch"), branches, added
  ):
    branch.outputs.extend(tensors)
    branch.name += "_extended"
    name = control_flow_util_v2.create_new_tf_function(branch)
    op._set_func_attr(attribute, name)
  op._set_type_list_attr("Tout", branches[0].output_types)
  shapes = [x.shape for x in added[0]]
  op._set_shape_list_attr(
    "output_shapes", [x.shape for x in op.outputs] + shapes
  )
  op._add_outputs([x.dtype for x in added[0]], shapes)
  return list(op.outputs[-len(shapes) :])


def rebuild_op(op: Operation, inputs: Sequence[Tensor]) -> Tensor:
  """The output of an op like `op` on other inputs. A tape records it."""
  attrs = {a.name: op.get_attr(a.name) for a in op.op_def.attr}
  keywords: Dict[str, object] = dict(attrs)
  rest = list(inputs)
  for argument in op.op_def.input_arg:
    keywords.pop(argument.type_attr, None)  # The inputs tell these.
    keywords.pop(argument.number_attr, None)
    if argument.number_attr:
      count = attrs[argument.number_attr]
      keywords[argument.name], rest = rest[:count], rest[count:]
    else:
      keywords[argument.name] = rest.pop(0)
  output = nest.flatten(op_def_library.apply_op(op.type, **keywords))[0]
  flat = tuple(item for pair in attrs.items() for item in pair)
  backprop.record_gradient(op.type, list(inputs), flat, [output])
  return output


def is_recording(tape: Any) -> bool:
  return tape._recording


@contextlib.contextmanager
def replace_op_outputs(
  replace: Callable[[Operation], Optional[List[Tensor]]],
) -> Iterator[None]:
  """In the block, this thread gets `replace(op)` for an op's own outputs."""

  def callback(
    kind: str,
    inputs: object,
    attrs: object,
    outputs: Sequence[Tensor],
    op_name: object = None,
    graph: object = None,
  ) -> Optional[List[Tensor]]:
    return replace(outputs[0].op) if graph is not None and outputs else None

  with contextlib.ExitStack() as undo:
    if hasattr(op_callbacks, "add_op_callback"):
      op_callbacks.add_op_callback(callback)
      undo.callback(op_callbacks.remove_op_callback, callback)
    else:
      undo.enter_context(op_callbacks.op_callback(callback))
    yield


class LoopCounters:
  """Counts the turns of the loops that are built from here on."""

  def __init__(self) -> None:
    self._graph = ops.get_default_graph()
    self._scope = self._graph._get_control_flow_context()
    self._known: Dict[object, Tensor] = {}

  def is_home(self) -> bool:
    """Whether a new op stands in no `cond`, loop or function begun since."""
    graph = ops.get_default_graph()
    return graph is self._graph and (
      graph._get_control_flow_context() is self._scope
    )

  def around(self) -> Optional[List[Tensor]]:
    """Those around a new op; None if it is in a function or an initializer."""
    graph, found = ops.get_default_graph(), []
    while graph is not self._graph:
      kind = type(graph).__name__
      if kind.startswith(("WhileBody", "WhileCond")):
        # A functional loop's first argument is its counter.
        found.append(graph.get_operations()[0].outputs[0])
      elif not kind.startswith("CondBranch"):
        return None
      graph = graph.outer_graph
    scope = graph._get_control_flow_context()
    while scope is not self._scope:
      if scope is None:
        return None
      if scope.IsWhileContext():
        if scope.pivot is None:  # Its condition is being built.
          return None
        found.append(self._of_v1_loop(scope))
      scope = scope.outer_context
    return found

  def _of_v1_loop(self, loop: Any) -> Tensor:
    if loop not in self._known:
      with ops.control_dependencies(None):  # It puts the context back too.
        self._graph._set_control_flow_context(loop.outer_context)
        _, next_turn = loop.AddForwardLoopCounter(None)
      self._known[loop] = next_turn.op.inputs[0]
    return self._known[loop]


def watched_variables(graph: Any) -> List[Variable]:
  """Those that a function's graph, or one in it, has read; in no order."""
  return list(getattr(graph, "_watched_variables", ()))


def handle_dtype(handle: Tensor) -> DType:
  """The type of the variable that has this handle."""
  data = resource_variable_ops.get_eager_safe_handle_data(handle)
  return DType(data.shape_and_type[0].dtype)


def wrap_later_calls(watcher: Watcher) -> None:
  """Runs each later eager call of the `tf.function`s being traced in `watcher`.

  That holds too for any `tf.function` that calls one of them.
  """
  for function in call_stack.running_instances(def_function.Function):
    if hasattr(function, "_call"):  # Not on 1.15, which has no `jit_compile`.
      if not isinstance(function._call, _WatchedCall):
        function._call = _WatchedCall(function._call)
      if watcher not in function._call.watchers:
        function._call.watchers.append(watcher)


class _WatchedCall:
  def __init__(self, stock: Callable[..., object]) -> None:
    self._stock = stock
    self.watchers: List[Watcher] = []

  def __call__(self, *args: object, **kwargs: object) -> object:
    with contextlib.ExitStack() as watching:
      for watcher in list(self.watchers):
        if context.executing_eagerly():
          watching.enter_context(watcher())
        else:
          wrap_later_calls(watcher)
      return self._stock(*args, **kwargs)
