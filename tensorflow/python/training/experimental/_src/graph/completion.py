"""Fails a run of a Session that has left out part of what it was asked for.

If a rewrite of TensorFlow's makes a cycle of our edges (see `fusions`), a
`tf.function` raises an error. A Session does not: it skips every op behind the
cycle, and complains only if a fetched *tensor* has no value. So whenever an op
that needs our edges is fetched, a tensor that waits for it is fetched too.
"""

import threading
from typing import Dict, Iterable, List, Optional, Set

from tensorflow.python.framework import constant_op, ops
from tensorflow.python.ops import gen_control_flow_ops

from ..base import tf_callers, tf_graphs
from ..base.aliases import Operation, Tensor
from . import ancestry

# Not a string, so that a MetaGraph leaves this collection out.
_KEY = ("tf_headroom", "completion")


class _Guard:
  """The ops of one graph that we have made wait, and the proofs of its runs."""

  def __init__(self) -> None:
    self.delayed: Set[Operation] = set()
    self._proofs: Dict[Operation, Optional[Tensor]] = {}
    self._lock = threading.Lock()

  def proof_of(self, fetched: Operation) -> Optional[Tensor]:
    with self._lock:
      if fetched not in self._proofs:
        is_safe = self.delayed.isdisjoint(ancestry.ancestors([fetched]))
        self._proofs[fetched] = None if is_safe else _tensor_after(fetched)
      return self._proofs[fetched]


def guard(delayed: Iterable[Operation]) -> None:
  """Has every run that needs one of these ops prove that it came to its end."""
  graph = ops.get_default_graph()
  if not graph.building_function:
    guards: List[_Guard] = graph.get_collection_ref(_KEY)
    if not guards:
      guards.append(_Guard())
    guards[0].delayed.update(delayed)


def _tensor_after(op: Operation) -> Tensor:
  with tf_graphs.adding_to(op.graph), op.graph.device(op.device):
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


tf_callers.fetch_along(_proof_of)
