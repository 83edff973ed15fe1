"""Fails a run of a Session that has left out part of what it was asked for.

If a rewrite of TensorFlow's makes a cycle of our edges (see `fusions`), a
`tf.function` raises an error. A Session does not: it skips every op behind the
cycle, and complains only if a fetched *tensor* has no value. So whenever an op
that needs our edges is fetched, a tensor that waits for it is fetched too.

That does not reach an op that is fetched by its name or by a callable, a graph
that was imported, or a Session that takes no new ops.
"""

import threading
from typing import Dict, Iterable, List, Optional, Set

from tensorflow.python.framework import constant_op, ops
from tensorflow.python.ops import gen_control_flow_ops

from ..compat import tf_graphs, tf_sessions
from ..compat.type_aliases import Operation, Tensor
from . import traversal

# Not a string, so that a MetaGraph leaves this collection out.
_KEY = ("tf_headroom", "completion")


class _Guard:
  """The ops of one graph that we have delayed, and the fetches that need them.

  The proof of a fetched op is a tensor that has a value only once it has run.
  """

  def __init__(self) -> None:
    self.delayed: Set[Operation] = set()
    self.delays_in_functions = False
    self._proofs: Dict[Operation, Optional[Tensor]] = {}
    self._undelayed: Set[Operation] = set()
    self._lock = threading.Lock()

  def proof_of(self, fetched: Operation) -> Optional[Tensor]:
    with self._lock:
      if fetched not in self._proofs:
        at_risk = self._needs_a_delayed_op(fetched)
        if at_risk and not tf_sessions.running_session_takes_new_ops():
          return None
        self._proofs[fetched] = _tensor_after(fetched) if at_risk else None
      return self._proofs[fetched]

  def _needs_a_delayed_op(self, fetched: Operation) -> bool:
    """Whether `fetched` waits for an op that we have delayed.

    A run may fetch an op for each variable. So the search ends at the first
    find, and never visits an op again that an earlier search has cleared.
    """
    seen, pending = {fetched}, [fetched]
    for op in pending:
      if self._is_delayed(op) or self._proofs.get(op) is not None:
        return True
      fresh = set(traversal.parents(op)) - seen - self._undelayed
      seen |= fresh
      pending += fresh
    self._undelayed |= seen
    return False

  def _is_delayed(self, op: Operation) -> bool:
    """A Session inlines the functions of an `If`, a `While` or a call."""
    return op in self.delayed or (
      self.delays_in_functions and op.type.endswith(("If", "While", "Call"))
    )


def guard_ops(delayed: Iterable[Operation]) -> None:
  """Has every run that needs one of these ops prove that it came to its end."""
  graph = tf_graphs.outermost_graph()
  if graph is None:
    return
  guards: List[_Guard] = graph.get_collection_ref(_KEY)
  if not guards:
    guards.append(_Guard())
  if graph is ops.get_default_graph():
    guards[0].delayed.update(delayed)
  else:
    guards[0].delays_in_functions = True


def _tensor_after(op: Operation) -> Tensor:
  with tf_graphs.add_ops_to(op.graph), op.graph.device(op.device):
    with ops.control_dependencies([op]):
      # Unlike other ops, this one runs even after a branch that is not taken.
      ended = gen_control_flow_ops.control_trigger(name="run_has_ended")
    with ops.control_dependencies([ended]):
      # A GPU keeps an int32 in the host's memory, so nothing is copied.
      return constant_op.constant(0, name="run_has_ended")


def _proof_of(fetched: Operation) -> Optional[Tensor]:
  guards = fetched.graph.get_collection(_KEY)
  if not guards or not fetched.graph.is_fetchable(fetched):
    return None
  return guards[0].proof_of(fetched)


tf_sessions.add_implicit_fetches(_proof_of)
