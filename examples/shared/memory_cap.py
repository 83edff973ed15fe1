"""Caps the resident memory of this process, on Linux and without privileges.

The usual limits do not work for this. Linux ignores RLIMIT_RSS. RLIMIT_AS and
RLIMIT_DATA also count pages that are reserved but never touched. A cgroup needs
an administrator. So a small watcher process polls the kernel's record of the
training process's peak, and kills that process once the peak exceeds the cap. A
watcher thread would react too late, because it can wait long for the GIL.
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

# The watcher polls often enough to catch memory that grows at this rate.
_MAX_MIB_PER_SECOND = 50_000


def peak_mib(process: Union[int, str] = "self") -> Optional[float]:
  """Returns a process's peak resident memory, or None if it is unavailable."""
  # `getrusage` would be wrong here: a process inherits its parent's peak.
  return _read_status_mib(process, b"VmHWM")


def resident_mib() -> Optional[float]:
  """Returns this process's resident memory, or None if it is unavailable."""
  return _read_status_mib("self", b"VmRSS")


def _read_status_mib(process: Union[int, str], field: bytes) -> Optional[float]:
  try:
    with open(f"/proc/{process}/status", "rb") as file:
      match = re.search(field + rb":\s*(\d+) kB", file.read())
  except OSError:
    return None
  return int(match.group(1)) / 1024 if match else None


def trim() -> None:
  """Asks glibc to return free heap memory, such as a closed session leaves."""
  libc = ctypes.CDLL(None)
  if hasattr(libc, "malloc_trim"):
    libc.malloc_trim(0)


@contextlib.contextmanager
def enforce(
  cap_mib: int, advice: str, advice_if_unavailable: str = "Pass --memory_cap=0."
) -> Iterator[None]:
  """Kills this process with SIGKILL if it exceeds the cap inside the block.

  Args:
    cap_mib: The cap on peak resident memory, or 0 for no cap.
    advice: The last sentence of the message that is printed after the kill.
    advice_if_unavailable: The last sentence of the error message if this system
      cannot enforce a cap.
  """
  if not cap_mib:
    yield
    return
  if peak_mib() is None:
    sys.exit(f"A cap on memory needs Linux's /proc. {advice_if_unavailable}")
  command = [sys.executable, "-I", "-S", os.path.abspath(__file__)]
  # The watcher gets its own session, so that Ctrl-C does not end it. Leaving
  # the block closes the watcher's stdin, and waits for its last poll.
  with subprocess.Popen(
    [*command, str(os.getpid()), str(cap_mib), advice],
    stdin=subprocess.PIPE,
    stdout=subprocess.PIPE,
    start_new_session=True,
  ) as watcher:
    if not watcher.stdout.readline():
      sys.exit(f"The memory watcher did not start. {advice_if_unavailable}")
    yield


def _watch_parent(process: int, cap_mib: int, advice: str) -> None:
  """Polls the parent's peak until the parent exits or closes the stdin pipe."""
  is_last_poll, is_first_poll = False, True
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
    if is_last_poll:
      return
    if is_first_poll:
      print("Watching.", flush=True)
      is_first_poll = False
    pause = max((cap_mib - peak) / _MAX_MIB_PER_SECOND, 0.002)
    is_last_poll = bool(select.select([sys.stdin], [], [], pause)[0])


if __name__ == "__main__":
  _watch_parent(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
