"""TensorFlow's private means to steer and to inspect a trace in progress.

That covers AutoGraph, the ops that are being built, and the `tf.function`s that
are being traced.
"""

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
from tensorflow.python.eager import backprop, context, def_function
from tensorflow.python.framework import op_callbacks, op_def_library, ops
from tensorflow.python.ops import control_flow_util_v2, resource_variable_ops
from tensorflow.python.util import nest

from . import call_stack
from .type_aliases import DType, Operation, Tensor, Variable

# Makes a context manager that surrounds one call of a `tf.function`.
Watcher = Callable[[], ContextManager[None]]
F = TypeVar("F", bound=Callable[..., object])


# AutoGraph.


def skip_autograph(fn: F) -> F:
  """Keeps AutoGraph from converting `fn`.

  Unlike with `do_not_convert`, AutoGraph stays enabled while `fn` runs.
  """
  vars(fn)["autograph_info__"] = None
  return fn


def inline_function(fn: Callable[..., Any]) -> Callable[..., Any]:
  """Makes `fn` build its ops in the caller's graph, even as a `tf.function`.

  AutoGraph converts `fn` if it would have done so for a direct call, without
  the library's code in between.
  """
  if isinstance(fn, def_function.Function):
    return autograph.convert(recursive=True)(fn.python_function)
  status = ag_ctx.control_status_ctx()
  return autograph.tf_convert(fn, status, convert_by_default=False)


def convert_like_caller(fn: Callable[..., Any], inline: bool = False) -> Any:
  """Applies AutoGraph to `fn`, if it was on where the user called the library.

  Args:
    fn: A user's function that was passed to a `no_autograph` entry point.
    inline: Whether a `tf.function` builds its ops in the graph that calls it.
  """
  # The last context is the one that `no_autograph` has entered.
  status = ag_ctx._control_ctx()[-2].status
  if isinstance(fn, def_function.Function):
    if not inline:
      return fn
    status = ag_ctx.Status.ENABLED
  elif status is not ag_ctx.Status.ENABLED:
    return fn

  def call(*arguments: object) -> object:
    with ag_ctx.ControlStatusCtx(status):
      return inline_function(fn)(*arguments)

  return call


# Ops that are being built.


def add_outputs_to_if(
  op: Operation, branches: Sequence[Any], added: Sequence[Sequence[Tensor]]
) -> List[Tensor]:
  """Gives an `If` op more outputs, and returns them.

  Args:
    op: The `If` op.
    branches: The graphs of its two branches.
    added: For each branch, the tensors that become the new outputs.
  """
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
  """Builds an op like `op` on other inputs, and returns its first output.

  An active gradient tape records the new op.
  """
  attrs = {attr.name: op.get_attr(attr.name) for attr in op.op_def.attr}
  keywords: Dict[str, object] = dict(attrs)
  remaining = list(inputs)
  for argument in op.op_def.input_arg:
    # These two attributes are inferred from the inputs.
    keywords.pop(argument.type_attr, None)
    keywords.pop(argument.number_attr, None)
    if argument.number_attr:
      count = attrs[argument.number_attr]
      keywords[argument.name], remaining = remaining[:count], remaining[count:]
    else:
      keywords[argument.name] = remaining.pop(0)
  output = nest.flatten(op_def_library.apply_op(op.type, **keywords))[0]
  flat_attrs = tuple(item for pair in attrs.items() for item in pair)
  backprop.record_gradient(op.type, list(inputs), flat_attrs, [output])
  return output


def is_recording(tape: Any) -> bool:
  """Whether the `with` block of a gradient tape is open."""
  return tape._recording


@contextlib.contextmanager
def replace_op_outputs(
  replace: Callable[[Operation], Optional[List[Tensor]]],
) -> Iterator[None]:
  """In the block, code that builds an op gets `replace(op)` as its outputs.

  If `replace` returns None, the op's own outputs are used. Other threads are
  not affected.
  """

  def callback(
    op_type: str,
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
    else:  # TensorFlow 1.15.
      undo.enter_context(op_callbacks.op_callback(callback))
    yield


class LoopCounters:
  """Finds the iteration counters of the loops that are built after it."""

  def __init__(self) -> None:
    self._graph = ops.get_default_graph()
    self._context = self._graph._get_control_flow_context()
    self._v1_counters: Dict[object, Tensor] = {}

  def in_initial_scope(self) -> bool:
    """Whether a new op would be in no later `cond`, loop or function."""
    graph = ops.get_default_graph()
    return graph is self._graph and (
      graph._get_control_flow_context() is self._context
    )

  def current_iterations(self) -> Optional[List[Tensor]]:
    """Returns the counter of each loop around a new op, innermost first.

    The result is None if the op would be in an inner function, in a variable's
    initializer, or in the condition of a v1 loop.
    """
    graph, counters = ops.get_default_graph(), []
    while graph is not self._graph:
      class_name = type(graph).__name__
      if class_name.startswith(("WhileBody", "WhileCond")):
        # A functional loop's first argument is its counter.
        counters.append(graph.get_operations()[0].outputs[0])
      elif not class_name.startswith("CondBranch"):
        return None
      graph = graph.outer_graph
    flow_context = graph._get_control_flow_context()
    while flow_context is not self._context:
      if flow_context is None:
        return None
      if flow_context.IsWhileContext():
        if flow_context.pivot is None:  # The loop's condition is being built.
          return None
        counters.append(self._get_v1_counter(flow_context))
      flow_context = flow_context.outer_context
    return counters

  def _get_v1_counter(self, loop: Any) -> Tensor:
    if loop not in self._v1_counters:
      # Leaving this block also restores the control flow context.
      with ops.control_dependencies(None):
        self._graph._set_control_flow_context(loop.outer_context)
        _, next_iteration = loop.AddForwardLoopCounter(None)
      self._v1_counters[loop] = next_iteration.op.inputs[0]
    return self._v1_counters[loop]


# Functions that are being traced.


def watched_variables(graph: Any) -> List[Variable]:
  """Returns the variables that a function's graph has read, in no order.

  That includes the reads in the graph's branches and loops.
  """
  return list(getattr(graph, "_watched_variables", ()))


def handle_dtype(handle: Tensor) -> DType:
  """Returns the dtype of the variable that has this handle."""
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
  """Replaces the `_call` method of a `tf.function`; see `wrap_later_calls`."""

  def __init__(self, original: Callable[..., object]) -> None:
    self._original = original
    self.watchers: List[Watcher] = []

  def __call__(self, *args: object, **kwargs: object) -> object:
    with contextlib.ExitStack() as scopes:
      for watcher in list(self.watchers):
        if context.executing_eagerly():
          scopes.enter_context(watcher())
        else:
          wrap_later_calls(watcher)
      return self._original(*args, **kwargs)
