"""Searches for the largest micro-batch that fits in a budget of memory.

The search alternates between a *probe*, which is a traced run of the gradients,
and a prediction from it. It probes only sizes that are predicted to fit.
"""

import math
from typing import Dict, List, NamedTuple, Optional, Sequence

from tensorflow.python.framework import errors

from ...compat.type_aliases import Graph
from . import bfc_model, devices, extrapolation, probes, schedules, timeline
from .timeline import Buffer, Peak

# This share of the budget is left for the error of a prediction.
_SAFETY_MARGIN = 0.01
# Kernels change their scratch space with the size. So a probe is at most 8
# times the previous one, and the final size is at most 3 times a probed one.
_MAX_GROWTH, _MAX_FINAL_GROWTH = 8, 3
# No size that is further from the last probe is predicted.
_MAX_EXTRAPOLATION = 32
# A smaller gain is not worth another probe.
_MIN_GROWTH = 1.02
_MAX_SIZE = 2**31 - 1
# Fragmentation may let one size fit by luck, so these multiples must fit.
_POOL_MARGINS = (1.02, 1)
# The size shrinks by these factors after a simulated allocation failure, and
# after a real out-of-memory error.
_BACKOFF_AFTER_MODEL, _BACKOFF_AFTER_ERROR = 0.98, 0.8


class Result(NamedTuple):
  """The outcome of the search.

  Attributes:
    size: The largest size that fits, or 0.
    peak: The peak of a training step at that size, or else at size 1.
    buffers: All the buffers of that step, on any device.
  """

  size: int
  peak: Peak
  buffers: List[Buffer]


def find_largest_size(
  prober: probes.Prober, graph: Graph, budget: int, max_size: Optional[int]
) -> Result:
  """Probes ever larger sizes, until the next would not fit in `budget`."""
  simulated = prober.simulate_one_example()
  peak = find_recorded_peak(simulated)
  if peak.total_bytes > budget:
    return Result(0, peak, simulated)

  limit = min(prober.batch_size or _MAX_SIZE, max_size or _MAX_SIZE)
  predictor = _Predictor(prober, graph, budget)
  size = 1
  while True:
    try:
      predictor.probe(size)
    except errors.ResourceExhaustedError:
      # The device has less than the budget, or shares it with something else.
      if size == 1:
        raise
      limit = max(int(size * _BACKOFF_AFTER_ERROR), predictor.probed_size)
      size = predictor.probed_size
    best = predictor.predict_largest_size(min(limit, _MAX_EXTRAPOLATION * size))
    if best <= size or (best <= size * _MIN_GROWTH and best < limit):
      break
    size = _choose_next_probe(size, best)

  if best:
    size = min(size, best)
  else:
    # There is nothing smaller to be safe with, so one example gets no margin.
    is_within_budget = predictor.predict_peak(1).total_bytes <= budget
    size = 1 if is_within_budget and predictor.pools_can_serve(1) else 0
  return Result(size, predictor.predict_peak(max(size, 1)), predictor.buffers)


def _choose_next_probe(probed_size: int, predicted_size: int) -> int:
  if probed_size == 1:
    return 2  # It takes two probes to see how each buffer grows.
  near_enough = math.ceil(predicted_size / _MAX_FINAL_GROWTH)
  if probed_size >= near_enough:
    return predicted_size
  return min(near_enough, probed_size * _MAX_GROWTH)


class _Predictor:
  """Predicts a step's memory at any size, from the probes so far.

  Attributes:
    probed_size: The size of the last probe that ran to its end.
    buffers: That probe's buffers, with the sizes of the last prediction.
  """

  def __init__(self, prober: probes.Prober, graph: Graph, budget: int) -> None:
    self.probed_size = 0
    self.buffers: List[Buffer] = []
    self._prober, self._graph, self._budget = prober, graph, budget
    self._extrapolator: Optional[extrapolation.Extrapolator] = None
    self._schedules: Dict[str, schedules.Schedules] = {}
    self._pool_checks: Dict[str, bfc_model.FragmentationCheck] = {}

  def probe(self, size: int) -> None:
    self.buffers, pool_limits = self._prober.run(size)
    self.probed_size = size
    num_fed = self._prober.count_fed_examples(size)
    self._extrapolator = extrapolation.Extrapolator(
      self.buffers,
      extrapolation.BatchSizes(size, num_fed),
      self._graph,
      self._extrapolator,
    )
    self._schedules = make_schedules(self.buffers)
    for device in pool_limits.keys() & self._schedules.keys():
      if device not in self._pool_checks:
        limit = pool_limits[device]
        self._pool_checks[device] = bfc_model.FragmentationCheck(limit)
      self._pool_checks[device].add_probe(self._schedules[device])

  def predict_peak(self, size: int) -> Peak:
    self._resize(size)
    return find_worst_peak(self.buffers, self._schedules)

  def predict_largest_size(self, limit: int) -> int:
    """Returns the largest size up to `limit` that fits with a margin, or 0."""
    usable_bytes = (1 - _SAFETY_MARGIN) * self._budget
    best, too_large = 0, limit + 1
    while best + 1 < too_large:
      middle = (best + too_large) // 2
      if self.predict_peak(middle).total_bytes <= usable_bytes:
        best = middle
      else:
        too_large = middle
    while best and not all(
      self.pools_can_serve(best * margin) for margin in _POOL_MARGINS
    ):
      best = int(best * _BACKOFF_AFTER_MODEL)
    return best

  def pools_can_serve(self, size: float) -> bool:
    self._resize(size)
    return all(check.can_train() for check in self._pool_checks.values())

  def _resize(self, size: float) -> None:
    assert self._extrapolator is not None
    num_fed = self._prober.batch_size or size
    self._extrapolator.resize(extrapolation.BatchSizes(size, num_fed))


def make_schedules(buffers: Sequence[Buffer]) -> Dict[str, schedules.Schedules]:
  """Returns the schedules of each device that the budget applies to."""
  return {
    device: schedules.Schedules(on_device)
    for device, on_device in _group_budgeted_buffers(buffers).items()
  }


def find_worst_peak(
  buffers: Sequence[Buffer], by_device: Dict[str, schedules.Schedules]
) -> Peak:
  """Returns the fullest device's peak, in the worst order of the ops."""
  peaks = [find_recorded_peak(buffers)]
  for device_schedules in by_device.values():
    live = device_schedules.worst_peak()
    # The recorded times only hint at when this peak would come.
    time = max((x.producer.end for x in live if x.is_temporary), default=0)
    peaks.append(Peak(time, live))
  return max(peaks, key=lambda peak: peak.total_bytes)


def find_recorded_peak(buffers: Sequence[Buffer]) -> Peak:
  """Returns the fullest device's peak, in the order of the buffers' times."""
  peaks = [
    timeline.find_peak(on_device, has_variables=True)
    for on_device in _group_budgeted_buffers(buffers).values()
  ]
  return max(peaks, key=lambda peak: peak.total_bytes)


def _group_budgeted_buffers(
  buffers: Sequence[Buffer],
) -> Dict[str, List[Buffer]]:
  """Returns the buffers that count against the budget, by device.

  If an accelerator works on the gradients, the budget is the accelerator's, and
  the host may keep larger variables. The host's temporaries for the gradients
  still count there, so that no size is too large for the host.
  """

  def is_for_gradients(buffer: Buffer) -> bool:
    is_update = buffer.producer.type == timeline.ESTIMATED_UPDATE
    return buffer.is_temporary and not is_update and not buffer.is_received

  if any(not devices.is_cpu(x.device) and is_for_gradients(x) for x in buffers):
    buffers = [
      x for x in buffers if not devices.is_cpu(x.device) or is_for_gradients(x)
    ]
  return timeline.group_by_device(buffers)
