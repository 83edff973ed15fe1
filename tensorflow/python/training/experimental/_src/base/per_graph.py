"""Keeps one value per graph, so that an optimizer can serve several."""

from typing import Any, Callable, Dict, Generic, Optional, TypeVar

from tensorflow.python.framework import ops

from . import tf_compat

T = TypeVar("T")


class PerGraph(Generic[T]):
  """Eager calls and their `tf.function`s count as one graph."""

  def __init__(self, make: Callable[[], T]) -> None:
    self._make = make
    self._values: Dict[Any, T] = {}

  def current(self) -> T:
    """The default graph's value, made on first use."""
    graph = tf_compat.outer_graph()
    if graph not in self._values:
      self._values[graph] = self._make()
    return self._values[graph]

  def find(self) -> Optional[T]:
    """The default graph's value; outside any graph's block, the newest."""
    graph = tf_compat.outer_graph()
    if graph in self._values or ops.has_default_graph():
      return self._values.get(graph)
    return next(reversed(list(self._values.values())), None)
