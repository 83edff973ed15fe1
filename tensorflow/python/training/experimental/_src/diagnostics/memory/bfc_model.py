"""Predicts whether the BFC allocator, which serves a GPU's tensors, will fail.

A step can fail in a pool that has more free bytes than it asks for. A tensor
needs one unbroken chunk, and gets the whole of a chunk that is less than twice
its size. A pool grows by regions, which it never joins or frees.

`Pool` is a model of that allocator. Where each tensor lands depends on all that
came before it, which no trace shows. So `FragmentationCheck` plays several
likely histories of training on the model, and every one must succeed.
"""

import bisect
import collections
import copy
import random
from typing import (
  Dict,
  Iterable,
  Iterator,
  List,
  NamedTuple,
  Optional,
  Sequence,
)

from ...graph import op_types
from . import schedules, timeline
from .timeline import AllocatorEvent, Buffer

_ALIGNMENT = 256
_MAX_PADDING = 2**27
# The size of a growing pool's first region, in older and in newer TensorFlow.
_FIRST_REGION_SIZES = (2**20, 2**21)

_NUM_RANDOM_SCHEDULES = 6
_STEPS_PER_HISTORY = 3
_HISTORIES_PER_POOL = 3


class _Chunk(NamedTuple):
  size: int
  address: int

  @property
  def end(self) -> int:
    return self.address + self.size


class Pool:
  """A pool of `limit` bytes, whose regions double from `first_region` on."""

  def __init__(self, limit: int, first_region: int) -> None:
    self._unclaimed_bytes = limit // _ALIGNMENT * _ALIGNMENT
    self._next_region_size = first_region
    self._regions: List[_Chunk] = []
    self._free: List[_Chunk] = []  # It is sorted, the smallest first.
    self._free_by_start: Dict[int, _Chunk] = {}
    self._free_by_end: Dict[int, _Chunk] = {}

  def empty_copy(self) -> "Pool":
    """Returns a pool with the same regions, and nothing in them."""
    pool = copy.copy(self)
    pool._regions = list(self._regions)
    pool._free, pool._free_by_start, pool._free_by_end = [], {}, {}
    for region in self._regions:
      pool._add_free(region)
    return pool

  def replay(self, events: Iterable[AllocatorEvent]) -> bool:
    """Allocates and frees in this order. Returns False at the first failure."""
    chunks: Dict[Buffer, _Chunk] = {}
    for buffer, is_allocation, source in events:
      if source is not None and source not in chunks:
        continue  # The source is empty, or has passed its chunk on already.
      old_chunk = chunks.pop(buffer, None)
      if source is not None:
        chunks[buffer] = chunks.pop(source)
      elif is_allocation and buffer.size:
        chunk = self._allocate(buffer.size + -buffer.size % _ALIGNMENT)
        if chunk is None:
          return False
        chunks[buffer] = chunk
      if old_chunk is not None:
        self._release(old_chunk)
    return True

  def _allocate(self, size: int) -> Optional[_Chunk]:
    """Takes the smallest free chunk that is large enough, if there is one."""
    has_room = self._free and self._free[-1].size >= size
    if not has_room and not self._add_region(size):
      return None
    chunk = self._free[bisect.bisect_left(self._free, (size, 0))]
    self._remove_free(chunk)
    padding = chunk.size - size
    if padding < min(size, _MAX_PADDING):
      return chunk
    self._add_free(_Chunk(padding, chunk.address + size))
    return _Chunk(size, chunk.address)

  def _add_region(self, min_size: int) -> bool:
    if min_size > self._unclaimed_bytes:
      return False
    was_large_enough = min_size <= self._next_region_size
    while min_size > self._next_region_size:
      self._next_region_size *= 2
    # The gap keeps its chunks from merging with those of the last region.
    address = self._regions[-1].end + 1 if self._regions else 0
    region = _Chunk(min(self._next_region_size, self._unclaimed_bytes), address)
    self._regions.append(region)
    self._unclaimed_bytes -= region.size
    self._add_free(region)
    if was_large_enough:
      self._next_region_size *= 2
    return True

  def _release(self, chunk: _Chunk) -> None:
    size, address = chunk
    before = self._free_by_end.get(address)
    after = self._free_by_start.get(address + size)
    for neighbor in filter(None, (before, after)):
      self._remove_free(neighbor)
      size, address = size + neighbor.size, min(address, neighbor.address)
    self._add_free(_Chunk(size, address))

  def _add_free(self, chunk: _Chunk) -> None:
    bisect.insort(self._free, chunk)
    self._free_by_start[chunk.address] = self._free_by_end[chunk.end] = chunk

  def _remove_free(self, chunk: _Chunk) -> None:
    del self._free[bisect.bisect_left(self._free, chunk)]
    del self._free_by_start[chunk.address], self._free_by_end[chunk.end]


class FragmentationCheck:
  """Tells whether one device's pool can serve training, however it breaks up.

  Training may run in a new process, or in this one, where the search's trial
  runs (*probes*) have added regions to the pool. Both are checked.
  """

  def __init__(self, limit: int) -> None:
    self._new_pools = [Pool(limit, size) for size in _FIRST_REGION_SIZES]
    self._probed_pools = self._new_pools

  def add_probe(self, probe: schedules.Schedules) -> None:
    """Records a probe, whose buffers `can_train` uses from now on."""
    self._probe = probe
    self._random_steps = [
      probe.random_events(seed) for seed in range(_NUM_RANDOM_SCHEDULES)
    ]
    self._probed_pools = [pool.empty_copy() for pool in self._probed_pools]
    initialization = [
      AllocatorEvent(buffer, True) for buffer in _list_persistent(probe.buffers)
    ]
    for pool in self._probed_pools:
      pool.replay(initialization + self._random_steps[0])

  def can_train(self) -> bool:
    """Whether every history succeeds, with the buffers' present sizes."""
    worst_step = self._probe.worst_events()
    pools = (self._new_pools + self._probed_pools) * _HISTORIES_PER_POOL
    return all(
      pool.empty_copy().replay(self._make_history(seed, worst_step))
      for seed, pool in enumerate(pools)
    )

  def _make_history(
    self, seed: int, worst_step: List[AllocatorEvent]
  ) -> Iterator[AllocatorEvent]:
    """Yields the initializers in a random order, and then a few steps."""
    generator = random.Random(seed)
    persistent = _list_persistent(self._probe.buffers)
    generator.shuffle(persistent)
    variables_by_size = collections.defaultdict(list)
    for buffer in persistent:
      yield AllocatorEvent(buffer, True)
      if buffer.producer.type in op_types.VARIABLE:
        variables_by_size[buffer.size].append(buffer)
    for step in generator.sample(self._random_steps, _STEPS_PER_HISTORY):
      for event in step:
        # A variable that is assigned a tensor of the update moves to that
        # tensor's chunk. The gaps that this leaves are too small for others.
        buffer = event.buffer
        if (
          not event.is_allocation
          and buffer.producer.type == timeline.ESTIMATED_UPDATE
          and variables_by_size[buffer.size]
          and generator.random() < 0.5
        ):
          variable = generator.choice(variables_by_size[buffer.size])
          yield AllocatorEvent(variable, True, source=buffer)
        else:
          yield event
    yield from worst_step


def _list_persistent(buffers: Sequence[Buffer]) -> List[Buffer]:
  """Lists variables and constants. A fed value stays where NumPy has it."""
  return [x for x in buffers if not x.is_temporary and not x.producer.is_feed]
