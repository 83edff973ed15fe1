"""Makes a Session fail, and not skip ops silently, if its graph has a cycle.

Recomputation delays ops by control edges. If TensorFlow then fuses two ops with
such an edge between them (see `fusions`), the graph has a cycle. A
`tf.function` raises an error for that. A Session skips every op behind the
cycle, and complains only if a fetched *tensor* gets no value. A train op is no
tensor, so training would silently do nothing.

Therefore, whenever a fetched op depends on a delayed op, the Session also
fetches a *sentinel*: a tensor that gets a value only once that op has run.

The guard does not cover an op that is fetched by its name or by a callable, an
imported graph, or a Session that takes no new ops.
"""

import threading
from typing import Dict, Iterable, List, Optional, Set

from tensorflow.python.framework import constant_op, ops
from tensorflow.python.ops import gen_control_flow_ops

from ..compat import tf_graphs, tf_sessions
from ..compat.type_aliases import Operation, Tensor
from . import op_types, traversal

# The key is not a string, so that a MetaGraph leaves the collection out.
_COLLECTION = ("tf_headroom", "cycle_guard")


class _Guard:
  """The delayed ops of one graph, and the sentinels of its fetches.

  Attributes:
    delayed_ops: The delayed ops of the graph itself.
    has_delays_in_functions: Whether a function of the graph has delayed ops.
  """

  def __init__(self) -> None:
    self.delayed_ops: Set[Operation] = set()
    self.has_delays_in_functions = False
    self._sentinels: Dict[Operation, Optional[Tensor]] = {}
    self._safe_ops: Set[Operation] = set()
    self._lock = threading.Lock()

  def get_sentinel(self, fetched: Operation) -> Optional[Tensor]:
    """Returns the tensor to fetch along with an op, if the op needs one."""
    with self._lock:
      if fetched not in self._sentinels:
        sentinel = None
        if self._needs_delayed_op(fetched):
          if not tf_sessions.running_session_takes_new_ops():
            return None
          sentinel = _build_sentinel(fetched)
        self._sentinels[fetched] = sentinel
      return self._sentinels[fetched]

  def _needs_delayed_op(self, fetched: Operation) -> bool:
    """Whether `fetched` waits for a delayed op.

    A run may fetch one op for each variable. So the search ends at the first
    find, and never revisits an op that an earlier search has shown to be safe.
    """
    visited = []
    for op in traversal.walk([fetched], self._list_unchecked_parents):
      if self._is_delayed(op) or self._sentinels.get(op) is not None:
        return True
      visited.append(op)
    self._safe_ops.update(visited)
    return False

  def _list_unchecked_parents(self, op: Operation) -> Set[Operation]:
    return set(traversal.parents(op)) - self._safe_ops

  def _is_delayed(self, op: Operation) -> bool:
    # A Session inlines the functions that an op runs.
    return op in self.delayed_ops or (
      self.has_delays_in_functions and op.type in op_types.RUNS_FUNCTION
    )


def guard_ops(delayed_ops: Iterable[Operation]) -> None:
  """Has every run that needs one of the ops fail unless it runs to its end."""
  graph = tf_graphs.outermost_graph()
  if graph is None:
    return
  guards: List[_Guard] = graph.get_collection_ref(_COLLECTION)
  if not guards:
    guards.append(_Guard())
  if graph is ops.get_default_graph():
    guards[0].delayed_ops.update(delayed_ops)
  else:
    guards[0].has_delays_in_functions = True


def _build_sentinel(op: Operation) -> Tensor:
  with tf_graphs.add_ops_to(op.graph), op.graph.device(op.device):
    with ops.control_dependencies([op]):
      # Unlike other ops, this one runs even after a branch that is not taken.
      ended = gen_control_flow_ops.control_trigger(name="run_has_ended")
    with ops.control_dependencies([ended]):
      # A GPU keeps an int32 in the host's memory, so nothing is copied.
      return constant_op.constant(0, name="run_has_ended")


def _find_sentinel(fetched: Operation) -> Optional[Tensor]:
  guards = fetched.graph.get_collection(_COLLECTION)
  if not guards or not fetched.graph.is_fetchable(fetched):
    return None
  return guards[0].get_sentinel(fetched)


tf_sessions.add_implicit_fetches(_find_sentinel)
