"""TensorFlow's private means to steer and to inspect a trace in progress.

That covers AutoGraph, the ops that are being built, and the `tf.function`s that
are being traced.
"""

import contextlib
import threading
from typing import (
  Any,
  Callable,
  ContextManager,
  List,
  Sequence,
  Tuple,
  TypeVar,
)
import weakref

from tensorflow.python.autograph.core import ag_ctx
from tensorflow.python.autograph.impl import api as autograph
from tensorflow.python.eager import context, def_function
from tensorflow.python.framework import ops
from tensorflow.python.ops import control_flow_util_v2
from tensorflow.python.util import nest

from . import call_stack, tf_compat, tf_graphs
from .type_aliases import Operation, Tensor, Variable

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


def convert_like_caller(fn: Callable[..., Any]) -> Any:
  """Applies AutoGraph to `fn`, if it was on where the user called the library.

  `fn` is a user's function that was passed to a `no_autograph` entry point.
  """
  # The last context is the one that `no_autograph` has entered.
  status = ag_ctx._control_ctx()[-2].status
  is_function = isinstance(fn, def_function.Function)
  if is_function or status is not ag_ctx.Status.ENABLED:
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


# Functions that are being traced.


def watched_variables(graph: Any) -> List[Variable]:
  """Returns the variables that a function's graph has read, in no order.

  That includes the reads in the graph's branches and loops.
  """
  return list(getattr(graph, "_watched_variables", ()))


def can_meet_other_replicas() -> bool:
  """Whether this is a replica's own thread, at a place where it may wait."""
  graph: Any = getattr(threading.current_thread(), "graph", None)
  return (
    graph is ops.get_default_graph()
    and graph._get_control_flow_context() is None
    and tf_compat.distribute.get_replica_context() is not None
  )


def list_captures(graph: Any) -> List[Tuple[Tensor, Tensor]]:
  """Pairs each tensor that `graph` has captured with its placeholder there.

  A value that is fetched at each call, such as a collective's key, is captured
  by the default graph for that.
  """
  pairs = list(graph.captures)
  deferred = graph.deferred_external_captures, graph.deferred_internal_captures
  for fetch, inner in zip(*deferred):
    flat = (nest.flatten(x, expand_composites=True) for x in (fetch(), inner))
    pairs += zip(*flat)
  return pairs


def watch_outermost_trace() -> Callable[[], bool]:
  """Returns a test of whether the present trace, if any, is still going on."""

  def find_trace() -> Any:
    traces = tf_graphs.list_open_traces()
    return traces[-1] if traces else None

  trace = find_trace()
  if trace is None:
    return lambda: False
  reference = weakref.ref(trace)
  return lambda: reference() is not None and reference() is find_trace()


def call_when_trace_ends(callback: Callable[[], None]) -> None:
  """Calls back when the trace of the default graph, a function's, ends."""
  # TensorFlow 1.15 has no such hook.
  if hasattr(ops, "add_exit_callback_to_default_func_graph"):
    ops.add_exit_callback_to_default_func_graph(callback)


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
