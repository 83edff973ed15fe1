"""Hooks into `Session` and `MonitoredSession`, through their private parts."""

import functools
import threading
from typing import Any, Callable, FrozenSet, List, Optional, Tuple
import weakref

from tensorflow.python.client import session as session_lib
from tensorflow.python.framework import ops
from tensorflow.python.training import monitored_session, session_run_hook
from tensorflow.python.util import nest

from . import call_stack
from .type_aliases import Graph, Operation, Session, Tensor


class _EndHook(session_run_hook.SessionRunHook):
  def __init__(self, function: Callable[[Session], None]) -> None:
    self._function = function

  def end(self, session: Session) -> None:
    self._function(session)


def call_before_hooks_end(function: Callable[[Session], None]) -> None:
  """Has a `MonitoredSession` call `function` before the `end` of any hook.

  The session puts its saver hook, which also evaluates and exports, ahead of
  the user's hooks. So a hook that must act first calls this from its `begin`.
  """
  sessions = call_stack.running_instances(monitored_session._MonitoredSession)
  session = next(sessions, None)
  if session is not None:
    session._hooks = [_EndHook(function), *session._hooks]


def guard_feeds(
  graph: Any, may_feed: Callable[[Tensor, FrozenSet[Operation]], bool]
) -> None:
  """Has `Session.run` refuse a feed unless `may_feed(tensor, fetched_ops)`."""
  stock_is_feedable = graph.is_feedable

  def is_feedable(tensor: Tensor) -> bool:
    run = call_stack.find_locals(call_stack.SESSION_RUN) or {}
    fetched_ops = frozenset(_list_fetched_ops(graph, run.get("fetches")))
    return stock_is_feedable(tensor) and may_feed(tensor, fetched_ops)

  graph.is_feedable = is_feedable


def guard_fetches(graph: Any, check: Callable[[Operation], None]) -> None:
  """Has `Session.run` call `check` on the op of each fetch before it runs."""
  stock_is_fetchable = graph.is_fetchable

  def is_fetchable(fetch: Any) -> bool:
    check(getattr(fetch, "op", fetch))
    return stock_is_fetchable(fetch)

  graph.is_fetchable = is_fetchable


def list_running_fetches() -> List[Operation]:
  """Returns the ops that the caller of `guard_fetches`' check is fetching."""
  run = call_stack.find_locals(call_stack.SESSION_FETCHES)
  return _list_fetched_ops(run["self"].graph, run["fetches"]) if run else []


def _list_fetched_ops(graph: Graph, fetches: object) -> List[Operation]:
  flat = nest.flatten(fetches, expand_composites=True)
  elements = [graph.as_graph_element(x) for x in flat if x is not None]
  return [getattr(x, "op", x) for x in elements]


def add_implicit_fetches(
  tensor_for: Callable[[Operation], Optional[Tensor]],
) -> None:
  """Has every Session fetch `tensor_for(op)`, if any, with each fetched op.

  The caller of `Session.run` still gets None for the op.
  """

  # A Session picks the conversion of a fetch by `isinstance`. This metaclass
  # makes that test true for just the ops that have an implicit fetch.
  class Matcher(type):
    def __instancecheck__(cls, fetch: object) -> bool:
      if not isinstance(fetch, Operation) or tensor_for(fetch) is None:
        return False
      # `make_callable` of a single op asserts that it fetches no tensor.
      caller = call_stack.find_locals(call_stack.SESSION_MAKE_CALLABLE) or {}
      return caller.get("fetches") is not fetch

  def expand(op: Operation) -> Tuple[List[object], Callable[..., None]]:
    return [op, tensor_for(op)], lambda values: None

  session_lib.register_session_run_conversion_functions(
    Matcher("WatchedOperation", (), {}), expand
  )


def running_session_takes_new_ops() -> bool:
  """False in a run of a Session that has `optimize_for_static_graph` set."""
  session = next(call_stack.running_instances(session_lib.BaseSession), None)
  config = getattr(session, "_config", None)
  return config is None or not config.experimental.optimize_for_static_graph


def may_have_session(graph: Graph) -> bool:
  """Whether a Session may be open on `graph`."""
  return not graph.building_function and _sessions.may_be_open_on(graph)


class _SessionRegistry:
  """Records every new Session, since a graph does not know its Sessions."""

  def __init__(self) -> None:
    self._lock = threading.Lock()
    self._sessions: Any = weakref.WeakSet()
    counter = session_lib._python_session_create_counter
    self._has_missed_sessions = counter.get_cell().value() > 0
    self._first_uid = ops.uid()
    stock_init = session_lib.BaseSession.__init__

    @functools.wraps(stock_init)
    def init(session: Any, *args: object, **kwargs: object) -> None:
      stock_init(session, *args, **kwargs)
      with self._lock:
        self._sessions.add(session)

    session_lib.BaseSession.__init__ = init

  def may_be_open_on(self, graph: Any) -> bool:
    # A Session from before the library's import is unknown. It can only be on a
    # graph that is as old, which the number in the graph's key tells.
    graph_uid = int("".join(filter(str.isdigit, graph._graph_key)) or 0)
    if self._has_missed_sessions and graph_uid < self._first_uid:
      return True
    with self._lock:
      return any(x.graph is graph and not x._closed for x in self._sessions)


_sessions = _SessionRegistry()
