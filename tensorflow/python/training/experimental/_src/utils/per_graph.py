"""Keeps one value per graph, so that an optimizer can serve several."""

from typing import Callable, Dict, Generic, List, Optional, TypeVar
import weakref

from tensorflow.python.framework import ops

from ..compat import tf_graphs
from ..compat.type_aliases import Graph

T = TypeVar("T")
# Not a string, so that a MetaGraph leaves this collection out.
_VALUES = ("tf_headroom", "per_graph")


class PerGraph(Generic[T]):
  """Eager calls and their `tf.function`s count as one graph.

  A value refers to its graph through every tensor that it holds. So the graph
  keeps the value, and both go when the program drops the graph.
  """

  def __init__(self, make: Callable[[], T]) -> None:
    self._make = make
    self._eager: Dict[object, T] = {}
    # In the order of first use. None stands for eager calls.
    self._served: List[Optional["weakref.ref[Graph]"]] = []

  def current(self) -> T:
    """The default graph's value, made on first use."""
    graph = tf_graphs.outermost_graph()
    values = self._values(graph)
    if self not in values:
      values[self] = self._make()
      self._served = [x for x in self._served if x is None or x() is not None]
      self._served.append(None if graph is None else weakref.ref(graph))
    return values[self]

  def find(self) -> Optional[T]:
    """The default graph's value; outside any graph's block, the newest."""
    found = self._values(tf_graphs.outermost_graph()).get(self)
    if found is not None or ops.has_default_graph():
      return found
    for reference in reversed(self._served):
      graph = None if reference is None else reference()
      if reference is None or graph is not None:
        return self._values(graph).get(self)
    return None

  def _values(self, graph: Optional[Graph]) -> Dict[object, T]:
    if graph is None:
      return self._eager
    holder = graph.get_collection_ref(_VALUES)
    if not holder:
      holder.append({})
    return holder[0]
