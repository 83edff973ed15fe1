"""The limit on skipped windows, for a step that XLA compiles.

XLA drops assertions, so a compiled step cannot fail by itself. Python reads the
count of skips instead, before and after each call of the `tf.function`.
"""

import contextlib
from typing import Iterator, Optional

from tensorflow.python.framework import errors, ops

from ..compat import tf_graphs, tf_tracing
from ..compat.type_aliases import Variable


class CompiledSkipLimit:
  """Raises what the assertion would have raised."""

  def __init__(self, skips_in_a_row: Variable) -> None:
    self._skips = skips_in_a_row
    self._limit: Optional[int] = None
    self._message = ""
    self._checked_at = 0

  def enforce(self, limit: int, message: str) -> None:
    """Watches the functions being traced. Of two limits the higher holds."""
    if tf_graphs.outermost_graph() is not None:
      return  # A Session runs the function, with no Python in between.
    if self._limit is None or limit > self._limit:
      self._limit, self._message = limit, message
    with ops.init_scope():
      self._checked_at = self._read()
    tf_tracing.wrap_later_calls(self._watching)

  def check(self) -> None:
    """Raises if a skip since the last check has reached the limit."""
    if self._limit is None:
      return
    before, self._checked_at = self._checked_at, self._read()
    if self._checked_at != before and self._checked_at >= self._limit:
      raise errors.InvalidArgumentError(None, None, self._message)

  @contextlib.contextmanager
  def _watching(self) -> Iterator[None]:
    # A count that was restored from a checkpoint is no reason to fail.
    self._checked_at = self._read()
    yield
    self.check()

  def _read(self) -> int:
    return int(self._skips.numpy())
