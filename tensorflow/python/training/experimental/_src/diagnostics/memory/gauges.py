"""Measures how much memory a call takes on a device, and how much is free."""

import contextlib
import importlib
import pathlib
import threading
from typing import Any, Callable, Optional

from tensorflow.python.client import session as session_lib
from tensorflow.python.eager import context
from tensorflow.python.framework import config, ops

from .. import heap_trimmer
from . import devices

_POLL_SECONDS = 0.0005
# The files of a container's limit and of its use, in cgroups v2 and v1.
_CGROUP_ROOT = pathlib.Path("/sys/fs/cgroup")
_CGROUP_FILES = (
  ("memory.max", "memory.current", "memory.stat"),
  (
    "memory/memory.limit_in_bytes",
    "memory/memory.usage_in_bytes",
    "memory/memory.stat",
  ),
)


def _import_psutil() -> Any:
  """Only this module needs the package, so a fork can do without it."""
  return importlib.import_module("psutil")


class Gauge:
  """Measures what calls add to the memory that a device holds now.

  An allocator with a pool knows that, as on a GPU or with oneDNN. On a CPU the
  growth of the process counts too, without the gaps that glibc can give back.

  Attributes:
    resident_bytes: The process's size now, or None unless the device is a CPU.
    remembers_peak: Whether the process has been seen to keep freed tensors in a
      pool, so that no call seems to take less than an earlier one.
  """

  def __init__(self, device: str) -> None:
    self._device, self.remembers_peak = device, False
    self.resident_bytes: Optional[int] = None
    if devices.is_cpu(device):
      heap_trimmer.trim()
      self.resident_bytes = _import_psutil().Process().memory_info().rss

  def measure_growth(self, call: Callable[[], object]) -> int:
    try:
      config.reset_memory_stats(self._device)
      pooled = config.get_memory_info(self._device)["current"]
    except ValueError:  # This allocator has no pool.
      pooled = None
    growth = 0
    if self.resident_bytes is None:
      call()
    else:
      self.remembers_peak = pooled is not None
      growth = _measure_resident_peak(call) - self.resident_bytes
    if pooled is None:
      return max(growth, 0)
    return max(growth, config.get_memory_info(self._device)["peak"] - pooled)


def _measure_resident_peak(call: Callable[[], object]) -> int:
  process, is_done = _import_psutil().Process(), threading.Event()
  peak = process.memory_info().rss

  def watch() -> None:
    nonlocal peak
    while not is_done.wait(_POLL_SECONDS):
      peak = max(peak, process.memory_info().rss)

  watcher = threading.Thread(target=watch, name="memory_gauge", daemon=True)
  watcher.start()
  try:
    with contextlib.closing(heap_trimmer.HeapTrimmer()):
      call()
  finally:
    is_done.set()
    watcher.join()
  return peak


def find_free_bytes(device: str) -> int:
  """Returns how much more a device can take.

  For a CPU that is the least of what the machine and the container have free.
  """
  if not devices.is_cpu(device):
    with ops.Graph().as_default():
      with session_lib.Session(config=context.context().config) as session:
        pool = devices.find_pool_limit(session, device)
    return pool - config.get_memory_info(device)["current"]
  free = [_import_psutil().virtual_memory().available]
  for names in _CGROUP_FILES:
    paths = [_CGROUP_ROOT / name for name in names]
    if all(x.exists() for x in paths):
      limit, used, details = (x.read_text().split() for x in paths)
      # The kernel gives up the cache of files that are not in use.
      cached = details[details.index("inactive_file") + 1]
      if limit != ["max"]:
        free.append(int(limit[0]) - int(used[0]) + int(cached))
  return min(free)
