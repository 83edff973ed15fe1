"""Warnings about what the user may mean."""

from typing import Set

from tensorflow.python.platform import tf_logging

from . import per_graph

_given: per_graph.PerGraph[Set[str]] = per_graph.PerGraph(set)


def once(message: str) -> None:
  """Logs a warning, unless this graph has had it."""
  if message not in _given.current():
    _given.current().add(message)
    tf_logging.warning("%s", message)
