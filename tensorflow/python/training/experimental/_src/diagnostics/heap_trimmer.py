"""Keeps the gaps between tensors from growing the process, with no setting.

glibc puts small objects among the tensors, and then cannot reuse the gaps that
freed tensors leave. So a step grows the process by up to twice what its tensors
need. A traced run, whose records live until it ends, grows it by many times
that.

`malloc_trim` gives the pages of those gaps back to the system. The gaps arise
within one run, so a thread must call it while the run goes on.

A low `M_MMAP_THRESHOLD` would prevent the gaps, but it cannot be undone: glibc
does not tell the earlier value, and stops adapting it once it has been set.
"""

import ctypes
import mmap
import os
import sys
import threading
from typing import Callable

_MEMORY_STATS = "/proc/self/statm"
_POLL_SECONDS = 0.001
# A trim locks the heap, so it waits until the process has grown by this much.
_TRIM_AFTER_BYTES = 2**21


class HeapTrimmer:
  """Returns the heap's free pages to the system, from now until `close`.

  It does nothing if the C library is not glibc.

  Args:
    is_abandoned: Tells the thread to end, for a caller that may get no chance
      to call `close`.
    allowed_bytes: Nothing is trimmed while the process is smaller than this.
  """

  def __init__(
    self,
    is_abandoned: Callable[[], bool] = lambda: False,
    allowed_bytes: int = 0,
  ) -> None:
    self._is_abandoned, self._allowed_bytes = is_abandoned, allowed_bytes
    self._closed = threading.Event()
    self._thread = threading.Thread(
      target=self._trim_until_closed, name="heap_trimmer", daemon=True
    )
    if _can_trim():
      self._thread.start()

  def close(self) -> None:
    self._closed.set()
    if self._thread.is_alive():
      self._thread.join()

  def _trim_until_closed(self) -> None:
    # `ctypes` releases the GIL during the call, as `Session.run` does.
    malloc_trim = ctypes.CDLL(None).malloc_trim
    no_padding = ctypes.c_size_t(0)
    lowest_bytes = 0
    while not self._is_abandoned():
      resident_bytes = _read_resident_bytes()
      lowest_bytes = min(lowest_bytes, resident_bytes)
      if resident_bytes >= max(
        lowest_bytes + _TRIM_AFTER_BYTES, self._allowed_bytes
      ):
        malloc_trim(no_padding)
        lowest_bytes = _read_resident_bytes()
      if self._closed.wait(_POLL_SECONDS):
        break
    if _read_resident_bytes() >= self._allowed_bytes:
      malloc_trim(no_padding)


def trim() -> None:
  """Returns the heap's free pages to the system once, if the C library can."""
  if _can_trim():
    ctypes.CDLL(None).malloc_trim(ctypes.c_size_t(0))


def _can_trim() -> bool:
  return (
    sys.platform == "linux"
    and os.path.exists(_MEMORY_STATS)
    and hasattr(ctypes.CDLL(None), "malloc_trim")
  )


def _read_resident_bytes() -> int:
  with open(_MEMORY_STATS, "rb") as stats:
    return int(stats.read().split()[1]) * mmap.PAGESIZE
