"""Remembers which ops were made in each `recompute_scope`.

Ops get rising ids as they are made, so a scope is a range of ids. Unlike a name
scope, that leaves the names of ops and variables as they are.
"""

import bisect
import contextlib
import math
from typing import Dict, Iterator, List, MutableMapping, NamedTuple, Sequence
import weakref

from tensorflow.python.framework import ops
from tensorflow.python.ops import control_flow_ops

from ..compat import tf_graphs
from ..compat.type_aliases import Graph
from .activations import Activation


class _IdRange(NamedTuple):
  """The op ids above `start`, up to `end`. An open scope has no end yet."""

  start: int
  end: float = math.inf


# The outermost scopes of each graph, in order.
_scopes: MutableMapping[Graph, List[_IdRange]] = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def record_scope() -> Iterator[None]:
  """Records the block as a scope of the default graph, unless it is in one."""
  graph = ops.get_default_graph()
  ranges = _scopes.setdefault(graph, [])
  if ranges and ranges[-1].end == math.inf:
    yield
    return
  ranges.append(_IdRange(_next_op_id(graph)))
  try:
    yield
  finally:
    ranges[-1] = ranges[-1]._replace(end=_next_op_id(graph))


def any_in(graph: Graph) -> bool:
  """Whether the graph has a `recompute_scope`."""
  return graph in _scopes


def assign_scopes(
  graph: Graph, activations: Sequence[Activation]
) -> Dict[Activation, int]:
  """Maps each activation that was made in a scope to the scope's index."""
  ranges = _scopes[graph]
  starts = [id_range.start for id_range in ranges]
  scope_indices = {}
  for activation in activations:
    op_id = tf_graphs.op_id(activation.tensor.op)
    index = bisect.bisect_left(starts, op_id) - 1
    if index >= 0 and op_id <= ranges[index].end:
      scope_indices[activation] = index
  return scope_indices


def _next_op_id(graph: Graph) -> int:
  """Returns an id above that of every op so far, by making an op.

  `Graph.version` would make none, but it lags in TensorFlow 2.
  """
  with graph.as_default():
    return tf_graphs.op_id(control_flow_ops.no_op("recompute_scope"))
