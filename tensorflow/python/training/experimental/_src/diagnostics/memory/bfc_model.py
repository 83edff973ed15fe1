"""A model of the BFC allocator, which serves a GPU's tensors from a pool.

A step can fail in a pool that has more free bytes than it asks for. A tensor
needs one unbroken chunk, and gets the whole of a chunk that is less than twice
its size. A pool that grows does so in regions, which it never joins or frees.
"""

import bisect
import copy
from typing import Dict, Iterable, List, NamedTuple, Optional, Tuple

from . import traces

_ALIGNMENT = 256
_MOST_PADDING = 2**27
# The first region of a pool that grows, in older and in newer TensorFlow.
FIRST_REGIONS = (2**20, 2**21)

_Chunk = Tuple[int, int]  # Its size and its address.


class Event(NamedTuple):
  """An allocation or a release.

  Attributes:
    buffer: What gets a chunk, or gives one up.
    is_allocation: Whether it gets one. A chunk that it had is then freed.
    source: The buffer whose chunk it takes over, if it needs no new one.
  """

  buffer: traces.Buffer
  is_allocation: bool
  source: Optional[traces.Buffer] = None


class Pool:
  """A pool of `limit` bytes, whose regions double from `first_region` on."""

  def __init__(self, limit: int, first_region: int) -> None:
    self._unclaimed = limit // _ALIGNMENT * _ALIGNMENT
    self._next_region = first_region
    self._regions: List[_Chunk] = []
    self._free: List[_Chunk] = []
    self._free_from: Dict[int, _Chunk] = {}
    self._free_until: Dict[int, _Chunk] = {}

  def emptied(self) -> "Pool":
    """A pool with the same regions, and nothing in them."""
    other = copy.copy(self)
    other._regions = list(self._regions)
    other._free, other._free_from, other._free_until = [], {}, {}
    for region in self._regions:
      other._list(region)
    return other

  def serves(self, events: Iterable[Event]) -> bool:
    """Allocates and frees in this order; False at the first failure."""
    chunks: Dict[traces.Buffer, _Chunk] = {}
    for buffer, is_allocation, source in events:
      if source is not None and source not in chunks:
        continue  # It is empty, or has passed its chunk on already.
      old = chunks.pop(buffer, None)
      if source is not None:
        chunks[buffer] = chunks.pop(source)
      elif is_allocation and buffer.size:
        chunk = self._allocate(-(-buffer.size // _ALIGNMENT) * _ALIGNMENT)
        if chunk is None:
          return False
        chunks[buffer] = chunk
      if old is not None:
        self._release(old)
    return True

  def _allocate(self, size: int) -> Optional[_Chunk]:
    """Takes the smallest free chunk that is large enough."""
    if (not self._free or self._free[-1][0] < size) and not self._grow(size):
      return None
    chunk = self._free[bisect.bisect_left(self._free, (size, 0))]
    self._unlist(chunk)
    whole, address = chunk
    if whole - size < min(size, _MOST_PADDING):
      return chunk
    self._list((whole - size, address + size))
    return size, address

  def _grow(self, size: int) -> bool:
    if size > self._unclaimed:
      return False
    is_enough = size <= self._next_region
    while size > self._next_region:
      self._next_region *= 2
    # The gap keeps its chunks from merging with those of the last region.
    address = sum(self._regions[-1]) + 1 if self._regions else 0
    self._regions.append((min(self._next_region, self._unclaimed), address))
    self._unclaimed -= self._regions[-1][0]
    self._list(self._regions[-1])
    if is_enough:
      self._next_region *= 2
    return True

  def _release(self, chunk: _Chunk) -> None:
    size, address = chunk
    before = self._free_until.get(address)
    after = self._free_from.get(address + size)
    for neighbour in filter(None, (before, after)):
      self._unlist(neighbour)
      size, address = size + neighbour[0], min(address, neighbour[1])
    self._list((size, address))

  def _list(self, chunk: _Chunk) -> None:
    bisect.insort(self._free, chunk)
    self._free_from[chunk[1]] = self._free_until[sum(chunk)] = chunk

  def _unlist(self, chunk: _Chunk) -> None:
    del self._free[bisect.bisect_left(self._free, chunk)]
    del self._free_from[chunk[1]], self._free_until[sum(chunk)]
