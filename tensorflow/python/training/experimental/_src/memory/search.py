"""Climbs to the largest micro-batch that fits: probe, predict, probe again."""

import collections
from typing import Dict, List, Optional, Tuple

from ..base.aliases import Graph
from . import forecast, probes, traces

# What a run holds varies with the order of its ops. So there must be room for
# its largest tensor twice more: at least the first share of what it allocates,
# and at most the second of the budget.
_LEAST_ROOM, _MOST_ROOM = 0.05, 0.08
# Kernels change their scratch space with the size. So a probe is at most so
# many times the last, and the limit itself is approached only from near it.
_LONGEST_STEP, _LAST_STEP = 8, 3
_WORTH_A_PROBE = 1.02
_MOST = 2**31 - 1


def largest_size(
  prober: probes.Prober, graph: Graph, budget: int, max_size: Optional[int]
) -> Tuple[int, List[traces.Buffer]]:
  """The size, or 0; and a step's buffers at that size, or at 1."""
  estimated = prober.estimate_one()
  if _peak(fullest(estimated)) > budget:
    return 0, estimated

  def in_training(size: int, overlapping: bool = True) -> List[traces.Buffer]:
    assert known is not None
    return known.at(forecast.Sizes(size, prober.most or size), overlapping)

  most = min(prober.most or _MOST, max_size or _MOST)
  known, size = None, 1
  while True:
    probed = forecast.Sizes(size, prober.rows(size))
    known = forecast.Forecast(prober.run(size), probed, graph, known)
    best, too_many = 0, min(most, 32 * size) + 1
    while best + 1 < too_many:
      middle = (best + too_many) // 2
      if _fits_with_room(fullest(in_training(middle)), budget):
        best = middle
      else:
        too_many = middle
    if best <= size or (best <= size * _WORTH_A_PROBE and best < most):
      break
    near = -(-best // _LAST_STEP)
    step = best if near <= size else min(near, size * _LONGEST_STEP)
    size = 2 if size == 1 else step
  if best:
    return min(size, best), in_training(min(size, best))
  # There is nothing smaller to be safe with, so one example gets no room.
  least = in_training(1, overlapping=False)
  return int(_peak(fullest(least)) <= budget), least


def fullest(buffers: List[traces.Buffer]) -> List[traces.Buffer]:
  """Those of the device that holds most. Accelerators go before the host."""
  by_device: Dict[str, List[traces.Buffer]] = collections.defaultdict(list)
  for buffer in buffers:
    by_device[buffer.device].append(buffer)
  accelerators = [
    each for name, each in by_device.items() if "CPU:" not in name
  ]
  candidates = accelerators or list(by_device.values())
  return max(candidates, key=_peak) if candidates[1:] else candidates[0]


def _peak(buffers: List[traces.Buffer]) -> int:
  _, held = traces.held_at_peak(buffers, until_adopted=True)
  return sum(buffer.size for buffer in held)


def _fits_with_room(buffers: List[traces.Buffer], budget: int) -> bool:
  _, held = traces.held_at_peak(buffers, until_adopted=True)
  new = [buffer.size for buffer in held if buffer.is_new]
  room = max(_LEAST_ROOM * sum(new), 2 * max(new, default=0))
  room = min(room, _MOST_ROOM * budget)
  return sum(buffer.size for buffer in held) + room <= budget
