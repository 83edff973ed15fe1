"""Climbs to the largest micro-batch that fits: probe, predict, probe again."""

from typing import Dict, Optional, Tuple

from tensorflow.python.framework import errors

from ...compat.type_aliases import Graph
from . import extrapolation, fragmentation, peak_demand, probes

# The share of the budget that is left for the error of a forecast.
_ROOM = 0.01
# Kernels change their scratch space with the size. So a probe is at most so
# many times the last, and the limit itself is approached only from near it.
_LONGEST_STEP, _LAST_STEP = 8, 3
_WORTH_A_PROBE = 1.02
_MOST = 2**31 - 1
# A pool may serve one size by luck, so it must serve these multiples too.
_POOL_MARGINS = (1.02, 1)
# The next size to try, after the model of a pool has failed or a real one has.
_AFTER_A_MODEL, _AFTER_A_FAILURE = 0.98, 0.8


def largest_size(
  prober: probes.Prober, graph: Graph, budget: int, max_size: Optional[int]
) -> Tuple[int, peak_demand.Need]:
  """The size, or 0; and a step's need at that size, or at 1."""
  estimated = peak_demand.as_scheduled(prober.estimate_one())
  if estimated.total > budget:
    return 0, estimated
  most = min(prober.most or _MOST, max_size or _MOST)
  known = _Knowledge(prober, graph, budget)
  size = 1
  while True:
    try:
      known.probe(size)
    except errors.ResourceExhaustedError:
      # The device has less than the budget, or shares it with something else.
      if size == 1:
        raise
      size, most = known.size, max(int(size * _AFTER_A_FAILURE), known.size)
    best = known.largest(min(most, 32 * size))
    if best <= size or (best <= size * _WORTH_A_PROBE and best < most):
      break
    near = -(-best // _LAST_STEP)
    step = best if near <= size else min(near, size * _LONGEST_STEP)
    size = 2 if size == 1 else step
  if best:
    return min(size, best), known.need(min(size, best))
  # There is nothing smaller to be safe with, so one example gets no room.
  fits = known.need(1).total <= budget and known.pools_serve(1)
  return int(fits), known.need(1)


class _Knowledge:
  """What the probes so far tell of other sizes.

  Attributes:
    size: That of the last probe that has run to its end.
  """

  def __init__(self, prober: probes.Prober, graph: Graph, budget: int) -> None:
    self.size = 0
    self._prober, self._graph, self._budget = prober, graph, budget
    self._forecast: Optional[extrapolation.Forecast] = None
    self._pools: Dict[str, fragmentation.Histories] = {}

  def probe(self, size: int) -> None:
    probe = self._prober.run(size)
    sizes = extrapolation.Sizes(size, self._prober.rows(size))
    self._forecast = extrapolation.Forecast(
      probe.buffers, sizes, self._graph, self._forecast
    )
    self.size, self._needs = size, peak_demand.Needs(probe.buffers)
    for device in probe.pools.keys() & self._needs.orders.keys():
      histories = fragmentation.Histories(probe.pools[device])
      self._pools.setdefault(device, histories)
      self._pools[device].add_probe(self._needs.orders[device])

  def need(self, size: int) -> peak_demand.Need:
    self._resize(size)
    return self._needs.in_any_order()

  def largest(self, most: int) -> int:
    """The largest size up to `most` that fits with room, or 0."""
    best, too_many = 0, most + 1
    while best + 1 < too_many:
      middle = (best + too_many) // 2
      if self.need(middle).total <= (1 - _ROOM) * self._budget:
        best = middle
      else:
        too_many = middle
    while best and not all(self.pools_serve(best * x) for x in _POOL_MARGINS):
      best = int(best * _AFTER_A_MODEL)
    return best

  def pools_serve(self, size: float) -> bool:
    self._resize(size)
    return all(each.all_succeed() for each in self._pools.values())

  def _resize(self, size: float) -> None:
    assert self._forecast is not None
    self._forecast.resize(extrapolation.Sizes(size, self._prober.most or size))
