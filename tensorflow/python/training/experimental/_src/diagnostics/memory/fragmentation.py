"""Tells whether a device's pool can serve training, however it has broken up.

Where each tensor lands depends on all that came before, which no trace shows.
So several likely histories are played on the model of the allocator, and every
one of them must succeed.
"""

import collections
import random
from typing import Iterator, List, Sequence

from . import bfc_model, categories, schedules, traces

_RANDOM_ORDERS, _STEPS = 6, 3
_HISTORIES_PER_POOL = 3


class Histories:
  """The pool of one device, in this process and in one that only trains."""

  def __init__(self, limit: int) -> None:
    self._fresh = [
      bfc_model.Pool(limit, size) for size in bfc_model.FIRST_REGIONS
    ]
    self._probed = self._fresh

  def add_probe(self, each: schedules.Orders) -> None:
    """Takes the buffers of a probe, which has added regions to the pool."""
    self._orders = each
    self._steps = [each.random_events(seed) for seed in range(_RANDOM_ORDERS)]
    self._probed = [earlier.emptied() for earlier in self._probed]
    lasting = [
      bfc_model.Event(buffer, True) for buffer in _lasting(each.buffers)
    ]
    for probed in self._probed:
      probed.serves(lasting + self._steps[0])

  def all_succeed(self) -> bool:
    """Whether they do with the sizes that the last probe's buffers now have."""
    worst = self._orders.worst_events()
    starts = (self._fresh + self._probed) * _HISTORIES_PER_POOL
    return all(
      start.emptied().serves(self._training(random.Random(seed), worst))
      for seed, start in enumerate(starts)
    )

  def _training(
    self, generator: random.Random, worst: List[bfc_model.Event]
  ) -> Iterator[bfc_model.Event]:
    """The initializers in any order, and then a few steps."""
    lasting = _lasting(self._orders.buffers)
    generator.shuffle(lasting)
    yield from (bfc_model.Event(buffer, True) for buffer in lasting)
    variables = collections.defaultdict(list)
    for buffer in lasting:
      if buffer.maker.type in traces.VARIABLE_OPS:
        variables[buffer.size].append(buffer)
    for step in generator.sample(self._steps, _STEPS):
      for event in step:
        # A variable that is assigned a tensor of the update moves to that
        # tensor's chunk. The gaps that this leaves are too small for others.
        freed = event.buffer
        if (
          not event.is_allocation
          and freed.maker.type == categories.FORESEEN
          and variables[freed.size]
          and generator.random() < 0.5
        ):
          yield bfc_model.Event(
            generator.choice(variables[freed.size]), True, freed
          )
        else:
          yield event
    yield from worst


def _lasting(buffers: Sequence[traces.Buffer]) -> List[traces.Buffer]:
  """Variables and constants. A fed value stays where NumPy has it."""
  return [b for b in buffers if not b.is_new and not traces.is_feed(b.maker)]
