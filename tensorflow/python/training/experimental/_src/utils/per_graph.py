"""Keeps one value per graph, so that one optimizer can serve several graphs.

Estimator, for one, builds a new graph for each call of `train`.
"""

from typing import Callable, Dict, Generic, List, Optional, TypeVar
import weakref

from tensorflow.python.framework import ops

from ..compat import tf_graphs
from ..compat.type_aliases import Graph

T = TypeVar("T")
# The key is not a string, so that a MetaGraph leaves the collection out.
_COLLECTION = ("tf_headroom", "per_graph")


class PerGraph(Generic[T]):
  """A value for each graph. Eager code and its `tf.function`s share one value.

  A value refers to its graph through every tensor that it holds, so a weak
  dictionary would never let go of it. Instead the graph holds the value, and
  both are freed when the program drops the graph.
  """

  def __init__(self, make_value: Callable[[], T]) -> None:
    self._make_value = make_value
    self._eager_values: Dict[object, T] = {}
    # The graphs that have a value, oldest first. None stands for eager code.
    self._graphs: List[Optional["weakref.ref[Graph]"]] = []

  def current(self) -> T:
    """Returns the default graph's value, and makes it on first use."""
    graph = tf_graphs.outermost_graph()
    values = self._get_values(graph)
    if self not in values:
      values[self] = self._make_value()
      self._graphs = [x for x in self._graphs if x is None or x() is not None]
      self._graphs.append(None if graph is None else weakref.ref(graph))
    return values[self]

  def find(self) -> Optional[T]:
    """Returns the default graph's value, or None if it has none.

    Outside any `with graph.as_default()` block, this falls back to the newest
    value, since programs often build in a block and then run outside it.
    """
    value = self._get_values(tf_graphs.outermost_graph()).get(self)
    if value is not None or ops.has_default_graph():
      return value
    for reference in reversed(self._graphs):
      graph = None if reference is None else reference()
      if reference is None or graph is not None:
        return self._get_values(graph).get(self)
    return None

  def _get_values(self, graph: Optional[Graph]) -> Dict[object, T]:
    """Returns a graph's table from each `PerGraph` to its value."""
    if graph is None:
      return self._eager_values
    collection = graph.get_collection_ref(_COLLECTION)
    if not collection:
      collection.append({})
    return collection[0]
