"""Caps this process's resident memory, on Linux and without privileges.

Linux ignores RLIMIT_RSS, RLIMIT_AS and RLIMIT_DATA also count pages that are
reserved and never touched, and a cgroup needs an administrator's consent. So a
small second process reads the kernel's record of our peak, and kills us once
that is over the cap. A thread would not do: it can wait long for the GIL.
"""

import contextlib
import ctypes
import math
import os
import re
import select
import signal
import subprocess
import sys
from typing import Iterator, Optional, Union

_M_MMAP_THRESHOLD = -3
_FASTEST_GROWTH = 50_000  # MiB a second; it sets how often the watcher looks.


def peak_mib(process: Union[int, str] = "self") -> Optional[float]:
  """The most that a process has had resident; None if the system won't say."""
  # Not getrusage: its peak starts at that of the process that started this one.
  return _status_mib(process, b"VmHWM")


def resident_mib() -> Optional[float]:
  """What this process has resident now; None if the system won't say."""
  return _status_mib("self", b"VmRSS")


def _status_mib(process: Union[int, str], field: bytes) -> Optional[float]:
  try:
    with open(f"/proc/{process}/status", "rb") as file:
      found = re.search(field + rb":\s*(\d+) kB", file.read())
  except OSError:
    return None
  return int(found.group(1)) / 1024 if found else None


def return_freed_blocks() -> None:
  """Has the memory of a freed tensor go back to the system.

  Two allocators would keep it resident. glibc keeps freed blocks of up to
  32 MiB. With oneDNN on, TensorFlow takes large tensors from a pool that never
  shrinks, even when a session closes. A choice in the environment is kept.

  Call this before TensorFlow makes its first tensor, when it chooses the pool.
  """
  os.environ.setdefault("TF_ONEDNN_USE_SYSTEM_ALLOCATOR", "1")
  if sys.platform == "linux" and "MALLOC_MMAP_THRESHOLD_" not in os.environ:
    libc = ctypes.CDLL(None)
    if hasattr(libc, "mallopt"):
      libc.mallopt(_M_MMAP_THRESHOLD, 128 * 1024)
      # glibc has no getter, so only this keeps the meter from resetting it.
      os.environ["MALLOC_MMAP_THRESHOLD_"] = str(128 * 1024)


def trim() -> None:
  """Has glibc give back the small blocks that a closed session has freed."""
  libc = ctypes.CDLL(None)
  if hasattr(libc, "malloc_trim"):
    libc.malloc_trim(0)


@contextlib.contextmanager
def enforced(
  cap_mib: int, advice: str, way_out: str = "Pass --memory_cap=0."
) -> Iterator[None]:
  """Within this, a peak over the cap ends in a message and SIGKILL.

  Args:
    cap_mib: The cap, or 0 for none.
    advice: The message's last sentence.
    way_out: How to run without a cap, if none can be set.
  """
  if not cap_mib:
    yield
    return
  if peak_mib() is None:
    sys.exit(f"A cap on memory needs Linux's /proc. {way_out}")
  command = [sys.executable, "-I", "-S", os.path.abspath(__file__)]
  # In a session of its own, so that Ctrl-C does not end it. Leaving the block
  # closes its input, and waits for its last look.
  with subprocess.Popen(
    [*command, str(os.getpid()), str(cap_mib), advice],
    stdin=subprocess.PIPE,
    stdout=subprocess.PIPE,
    start_new_session=True,
  ) as watcher:
    if not watcher.stdout.readline():
      sys.exit(f"The watcher of memory did not start. {way_out}")
    yield


def _watch(process: int, cap_mib: int, advice: str) -> None:
  """Watches the parent until it ends, or closes our input."""
  is_last, is_first = False, True
  while True:
    peak = peak_mib(process)
    if peak is None or os.getppid() != process:
      return
    if peak > cap_mib:
      os.kill(process, signal.SIGKILL)
      sys.exit(
        f"\nKilled: the process reached {math.ceil(peak):,} MiB, over its cap "
        f"of {cap_mib:,} MiB. {advice}"
      )
    if is_last:
      return
    if is_first:
      print("Watching.", flush=True)
      is_first = False
    pause = max((cap_mib - peak) / _FASTEST_GROWTH, 0.002)
    is_last = bool(select.select([sys.stdin], [], [], pause)[0])


if __name__ == "__main__":
  _watch(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
