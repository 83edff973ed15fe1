"""Like `tf_compat`, for what only TensorFlow's own running frames can tell."""

import contextlib
from typing import (
  Any,
  Callable,
  ContextManager,
  FrozenSet,
  List,
  Optional,
  Tuple,
)

from tensorflow.python.client import session as session_lib
from tensorflow.python.eager import context, def_function
from tensorflow.python.training import monitored_session, session_run_hook
from tensorflow.python.util import nest

from . import call_stack, tf_compat
from .aliases import Operation, Session, Tensor

Watcher = Callable[[], ContextManager[None]]


class _AtEnd(session_run_hook.SessionRunHook):
  def __init__(self, function: Callable[[Session], None]) -> None:
    self._function = function

  def end(self, session: Session) -> None:
    self._function(session)


def end_first(function: Callable[[Session], None]) -> None:
  """From a hook's `begin`, has the session call this before any hook's `end`.

  A session puts its saver's hook, which evaluates and exports, before a user's.
  """
  session = next(call_stack.owners(monitored_session._MonitoredSession), None)
  if session is not None:
    session._hooks = [_AtEnd(function), *session._hooks]


def in_estimator() -> bool:
  """Whether an Estimator is calling its `model_fn`."""
  return call_stack.locals_of("_call_model_fn") is not None


def estimator_is_training() -> bool:
  """Whether an Estimator's own loop is about to run the train op, or does."""
  return call_stack.locals_of("_train_with_estimator_spec") is not None


def pass_for(variable: Any, stand_in: Tensor) -> None:
  """From a custom getter, lets a layer know `stand_in` as it knows `variable`.

  A layer of `tf.layers` adds a regularizer for whatever it takes to be new.
  """
  layer = call_stack.locals_of("add_weight", having="existing_variables")
  if layer is not None and layer["regularizer"]:
    known = layer["existing_variables"]
    is_cut = tf_compat.is_a(variable, "PartitionedVariable")
    if (next(iter(variable)) if is_cut else variable) in (known or ()):
      known.add(stand_in)


def when_differentiated_by(
  tensor: Any, function: Callable[[List[Tensor]], None]
) -> None:
  """Has `tf.gradients(ys, xs)` call `function(ys)` if `xs` has `tensor`."""
  consumers = tensor.consumers

  def watched() -> List[Operation]:
    if call_stack.locals_of("_MarkReachedOps", within=3) is not None:
      call = call_stack.locals_of("_GradientsHelper") or {}
      if any(x is tensor for x in nest.flatten(call.get("xs"))):
        function(nest.flatten(call["ys"]))
    return consumers()

  tensor.consumers = watched


def guard_feeds(
  graph: Any, may_feed: Callable[[Tensor, FrozenSet[Operation]], bool]
) -> None:
  """Has `Session.run` also ask `may_feed(tensor, the ops that it fetches)`."""
  is_feedable = graph.is_feedable

  def checked(tensor: Tensor) -> bool:
    run = call_stack.locals_of("_run", within=2, having="fetches") or {}
    flat = nest.flatten(run.get("fetches"), expand_composites=True)
    elements = [graph.as_graph_element(x) for x in flat if x is not None]
    fetched = frozenset(getattr(x, "op", x) for x in elements)
    return is_feedable(tensor) and may_feed(tensor, fetched)

  graph.is_feedable = checked


def guard_fetches(graph: Any, check: Callable[[Operation], None]) -> None:
  """Has `Session.run` call `check` with the op of each fetch, beforehand."""
  is_fetchable = graph.is_fetchable

  def checked(fetch: Any) -> bool:
    check(getattr(fetch, "op", fetch))
    return is_fetchable(fetch)

  graph.is_fetchable = checked


def fetch_along(tensor_for: Callable[[Operation], Optional[Tensor]]) -> None:
  """Has every Session fetch `tensor_for(op)`, if any, with each fetched op.

  The caller of `Session.run` gets None for the op, as ever.
  """

  class Matcher(type):
    def __instancecheck__(cls, fetch: object) -> bool:
      if not isinstance(fetch, Operation) or tensor_for(fetch) is None:
        return False
      # The callable of a lone op asserts that it fetches no tensor.
      caller = call_stack.locals_of("make_callable", within=6) or {}
      return caller.get("fetches") is not fetch

  def expand(op: Operation) -> Tuple[List[object], Callable[..., None]]:
    return [op, tensor_for(op)], lambda values: None

  session_lib.register_session_run_conversion_functions(
    Matcher("WatchedOperation", (), {}), expand
  )


def running_session_takes_new_ops() -> bool:
  """False in a run of a Session that has `optimize_for_static_graph`."""
  session = next(call_stack.owners(session_lib.BaseSession), None)
  config = getattr(session, "_config", None)
  return config is None or not config.experimental.optimize_for_static_graph


def around_later_calls(watcher: Watcher) -> None:
  """Runs each later eager call of the `tf.function`s being traced in `watcher`.

  That holds too for any `tf.function` that calls one of them.
  """
  for function in call_stack.owners(def_function.Function):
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
          around_later_calls(watcher)
      return self._stock(*args, **kwargs)
