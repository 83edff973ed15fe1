"""Remembers which ops were made in each `recompute_scope`.

Ops get rising ids as they are made, so a scope is a range of ids. Unlike a name
scope, that leaves the names of ops and variables as they are.
"""

import bisect
import contextlib
import math
from typing import (
  Callable,
  Dict,
  Iterator,
  List,
  MutableMapping,
  NamedTuple,
  Optional,
  Sequence,
)
import weakref

from tensorflow.python.framework import ops
from tensorflow.python.ops import control_flow_ops

from ..compat import tf_graphs
from ..compat.type_aliases import Graph, Operation
from .activations import Activation

# Maps an op to the index of its scope, or to None.
FindScope = Callable[[Operation], Optional[int]]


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


def find_scopes(
  graph: Graph,
  find_position: Callable[[Operation], Optional[int]] = tf_graphs.op_id,
) -> Optional[FindScope]:
  """Returns a function that tells an op's scope, if the graph has any scopes.

  Args:
    graph: The graph in which the scopes were entered.
    find_position: Maps an op to its id, or to that of its original in `graph`.
  """
  if graph not in _scopes:
    return None
  ranges = _scopes[graph]
  starts = [id_range.start for id_range in ranges]

  def find_scope(op: Operation) -> Optional[int]:
    position = find_position(op) or 0
    index = bisect.bisect_left(starts, position) - 1
    return index if index >= 0 and position <= ranges[index].end else None

  return find_scope


def assign_scopes(
  find_scope: FindScope, activations: Sequence[Activation]
) -> Dict[Activation, int]:
  """Maps each activation that was made in a scope to the scope's index."""
  indices = {x: find_scope(x.tensor.op) for x in activations}
  return {x: index for x, index in indices.items() if index is not None}


def _next_op_id(graph: Graph) -> int:
  """Returns an id above that of every op so far, by making an op.

  `Graph.version` would make none, but it lags in TensorFlow 2.
  """
  with graph.as_default():
    return tf_graphs.op_id(control_flow_ops.no_op("recompute_scope"))
