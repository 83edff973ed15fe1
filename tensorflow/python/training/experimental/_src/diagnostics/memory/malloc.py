"""Keeps a traced run from breaking up the C library's heap.

A trace makes small records that live until the run ends. glibc puts them among
the tensors, and then cannot reuse the gaps, so that the process may grow to
twice its size and more. Blocks that are mapped on their own leave no gaps.
"""

import ctypes
import os
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_SMALL = 2**17
# Where glibc takes the threshold by itself, as large blocks are freed.
_USUAL = 2**25


def map_large_blocks() -> None:
  """Frees the heap's gaps, and has every block from 128 KiB on mapped."""
  if _is_ours_to_set():
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, _SMALL)
    libc.malloc_trim(0)


def keep_large_blocks() -> None:
  """Undoes `map_large_blocks`, under which each tensor costs page faults.

  The threshold cannot be read, and no longer moves once it has been set.
  """
  if _is_ours_to_set():
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, _USUAL)
    libc.mallopt(_M_TRIM_THRESHOLD, 2 * _USUAL)


def _is_ours_to_set() -> bool:
  is_chosen = (
    "MALLOC_MMAP_THRESHOLD_" in os.environ
    or "mmap_threshold" in os.environ.get("GLIBC_TUNABLES", "")
  )
  return platform.libc_ver()[0] == "glibc" and not is_chosen
