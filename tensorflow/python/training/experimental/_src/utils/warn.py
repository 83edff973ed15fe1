"""Logs a message once, however often the code that it is about is built."""

from typing import Set

from tensorflow.python.platform import tf_logging

from . import per_graph

_logged_messages: per_graph.PerGraph[Set[str]] = per_graph.PerGraph(set)


def once(message: str) -> None:
  """Logs a warning, unless it has been logged for the default graph."""
  if message not in _logged_messages.current():
    _logged_messages.current().add(message)
    tf_logging.warning("%s", message)


def info_once(message: str) -> None:
  """Like `once`, at the level of information."""
  if message not in _logged_messages.current():
    _logged_messages.current().add(message)
    tf_logging.info("%s", message)
