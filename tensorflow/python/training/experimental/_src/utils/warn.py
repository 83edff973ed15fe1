"""Logs a message once, however often the code that it is about is built."""

from typing import Set

from tensorflow.python.platform import tf_logging

from . import per_graph


class Log:
  """Remembers the messages that it has logged."""

  def __init__(self) -> None:
    self._keys: Set[str] = set()

  def once(self, message: str, key: str = "") -> None:
    """Logs a warning, unless it or one with the same `key` has been logged."""
    if self._is_new(key or message):
      tf_logging.warning("%s", message)

  def info_once(self, message: str) -> None:
    """Like `once`, at the level of information."""
    if self._is_new(message):
      tf_logging.info("%s", message)

  def _is_new(self, key: str) -> bool:
    is_new = key not in self._keys
    self._keys.add(key)
    return is_new


_logs = per_graph.PerGraph(Log)


def once(message: str) -> None:
  """Logs a warning, unless it has been logged for the default graph."""
  _logs.current().once(message)


def info_once(message: str) -> None:
  """Like `once`, at the level of information."""
  _logs.current().info_once(message)
