"""Remembers which ops were made in each `recompute_scope`."""

import bisect
import contextlib
import math
from typing import Dict, Iterator, List, MutableMapping, Sequence
import weakref

from tensorflow.python.framework import ops
from tensorflow.python.ops import control_flow_ops

from ..compat import tf_graphs
from ..compat.type_aliases import Graph
from . import activations

# For each graph, the [after, up to] op ids of its outermost scopes, in order.
_scopes: MutableMapping[Graph, List[List[float]]] = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def marking() -> Iterator[None]:
  """Makes the block a scope of the default graph, unless it lies in one."""
  graph = ops.get_default_graph()
  spans = _scopes.setdefault(graph, [])
  if spans and spans[-1][1] == math.inf:
    yield
    return
  span = [_mark(graph), math.inf]
  spans.append(span)
  try:
    yield
  finally:
    span[1] = _mark(graph)


def any_in(graph: Graph) -> bool:
  return graph in _scopes


def indices(
  graph: Graph, every: Sequence[activations.Activation]
) -> Dict[activations.Activation, int]:
  """The scope of each activation that was made in one."""
  spans = _scopes[graph]
  starts = [start for start, _ in spans]
  found = {}
  for a in every:
    made = tf_graphs.op_id(a.tensor.op)
    index = bisect.bisect_left(starts, made) - 1
    if index >= 0 and made <= spans[index][1]:
      found[a] = index
  return found


def _mark(graph: Graph) -> int:
  """An id above that of every op so far. `Graph.version` lags on 2.x."""
  with graph.as_default():
    return tf_graphs.op_id(control_flow_ops.no_op("recompute_scope"))
