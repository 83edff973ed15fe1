"""Chooses the largest micro-batch with which a Keras step fits in a budget."""

from typing import Dict, List, NamedTuple, Optional

from tensorflow.python.framework import errors

from ..diagnostics.memory import devices, gauges, report
from . import meter as meter_lib
from .meter import Meter, Setting

# A measured step may take this share of what the variables and the batch leave
# free. The rest is for the gaps that an allocator leaves over many steps.
_USABLE_SHARE = 0.8
_USABLE_SHARE_WITH_XLA = 0.86
# The search ends once a size is predicted to be at most this much larger.
_CLOSE_ENOUGH = 1.06
_MAX_GROWTH = 8
# With the one that trains, these are five compiles.
_MAX_COMPILES = 4


class Choice(NamedTuple):
  """The result of a search.

  Attributes:
    setting: How the step is to run.
    description: That, and where the memory goes, for the log.
    resident_limit: The size beyond which the process must give back the gaps in
      its heap, if the tensors are there.
  """

  setting: Setting
  description: str
  resident_limit: Optional[int]


def choose(meter: Meter, budget: Optional[int], recomputes: bool) -> Choice:
  """Returns the cheapest setting that fits.

  Args:
    meter: Measures the step.
    budget: The bytes that the device's tensors may take, or None for all.
    recomputes: Whether the user has turned recomputation on.

  Raises:
    ValueError: If no setting fits.
  """
  meter.prepare(recomputes)
  if not meter.can_split:
    meter.prepare_whole(recomputes)
  if not meter.batch_size:  # A worker's share of a batch can be empty.
    return Choice(Setting(None, recomputes), "The batch is empty.", None)
  if budget is None:
    budget = gauges.find_free_bytes(meter.device)
    if devices.is_cpu(meter.device):
      budget //= meter.num_local_replicas
    budget += meter.count_held()
  search = _Search(meter, budget)
  modes = [recomputes] if recomputes or not meter.is_training else [False, True]
  for mode in modes if meter.can_split else ():
    size = search.find_largest_size(mode, is_split=True)
    if size:
      is_whole = size == meter.batch_size
      return search.describe(Setting(None if is_whole else size, mode), size)
  # A whole batch needs no sums of gradients.
  for mode in modes:
    if search.find_largest_size(mode, is_split=False) == meter.batch_size:
      return search.describe(Setting(None, mode), meter.batch_size)
  raise search.make_error()


class _Search:
  """Measures sizes from 1 upwards, each only if it is predicted to fit."""

  def __init__(self, meter: Meter, budget: int) -> None:
    self._meter, self._budget = meter, budget
    self._held = meter.count_held()
    share = _USABLE_SHARE_WITH_XLA if meter.is_compiled else _USABLE_SHARE
    self._share = share
    self._room = share * (budget - self._held)
    # The temporaries' bytes by size, in the last search.
    self._measured: Dict[int, float] = {}
    self._least_need = float("inf")
    # Of those, the bytes that are known to be the same at every size.
    self._fixed = 0

  def find_largest_size(self, recomputes: bool, is_split: bool) -> int:
    """Returns the most examples that fit at a time, or 0."""
    meter, self._measured = self._meter, {}
    costs = meter.costs
    per_example = max(costs.estimate_example(recomputes) if costs else 0, 1)
    fixed = meter.count_trained() * meter.is_training * is_split
    fixed += costs.estimate_whole(meter.batch_size) if costs and is_split else 0
    self._fixed = fixed
    needed = 1 if is_split else meter.batch_size
    if fixed + needed * per_example > self._room and not meter.is_compiled:
      self._least_need = min(self._least_need, fixed + needed * per_example)
      return 0
    size = 1
    if meter.is_compiled:
      size = int((self._room - fixed) // (2 * per_example))
      size = min(max(size, needed), meter.batch_size)
    meter.warm_up(Setting(1 if is_split else None, recomputes))
    while size and size not in self._measured:
      self._measured[size] = self._measure(size, recomputes, is_split)
      size = self._choose_next(per_example, needed)
      if 0 < size < max(self._measured) and meter.gauge.remembers_peak:
        # No smaller size can be measured now, so it is interpolated.
        predicted = self._predict(size, per_example)
        self._measured[size] = min(predicted, self._room)
    best = max(self._list_fitting(), default=0)
    if best < needed:
      self._least_need = min(
        self._least_need, self._predict(needed, per_example)
      )
    return best

  def _measure(self, size: int, recomputes: bool, is_split: bool) -> float:
    setting = Setting(size if is_split else None, recomputes)
    try:
      return self._meter.measure(setting, size) - self._held
    except errors.ResourceExhaustedError:
      return float("inf")

  def _list_fitting(self) -> List[int]:
    return [x for x, taken in self._measured.items() if taken <= self._room]

  def _find_slope(self, per_example: int) -> float:
    """Returns the bytes that one more example takes."""
    sizes = sorted(
      x for x, taken in self._measured.items() if taken < float("inf")
    )
    near = sorted(sizes, key=lambda x: abs(self._measured[x] - self._room))[:2]
    if len(near) < 2:
      slopes = [(self._measured[x] - self._fixed) / x for x in near]
      return max([per_example, *slopes])
    slope = (self._measured[near[1]] - self._measured[near[0]]) / (
      near[1] - near[0]
    )
    # At small sizes, the weights' gradients hide the activations.
    return max(slope, 1 if self._meter.is_compiled else per_example)

  def _predict(self, size: int, per_example: int) -> float:
    near = min(self._measured, key=lambda x: abs(x - size))
    return self._measured[near] + (size - near) * self._find_slope(per_example)

  def _choose_next(self, per_example: int, needed: int) -> int:
    """Returns the next size to measure, or 0 to end the search."""
    low = max(self._list_fitting(), default=0)
    high = min(
      (x for x in self._measured if x > low), default=self._meter.batch_size + 1
    )
    base = low or high
    if self._measured[base] == float("inf"):
      return high // 2
    room = self._room - self._measured[base]
    size = base + int(room // self._find_slope(per_example))
    if self._measured.get(high) == float("inf"):
      size = min(size, (low + high) // 2)
    if not self._meter.is_compiled:
      size = min(size, max(_MAX_GROWTH * low, 1))
    elif len(self._measured) >= _MAX_COMPILES - 1 and not low:
      size = max(size * 3 // 4, 1)  # The last compile must fit.
    size = min(size, high - 1)
    is_over = self._meter.is_compiled and len(self._measured) >= _MAX_COMPILES
    is_close = size <= low * _CLOSE_ENOUGH and size < self._meter.batch_size
    is_short = self._meter.is_compiled and size < needed
    return 0 if size <= low or is_over or is_close or is_short else size

  def describe(self, setting: Setting, size: int) -> Choice:
    meter = self._meter
    way = f"in micro-batches of {size}" if setting.size else "whole"
    way += ", with recomputation," * setting.recomputes
    peak = self._held + int(self._measured[size])
    limit = None if meter.is_compiled else meter.gauge.resident_bytes
    return Choice(
      setting,
      f"A batch of {meter.batch_size} runs {way} to fit in "
      f"{_format(self._budget)}.\n{meter.make_report(peak, size)}",
      limit and limit + int(self._room) * meter.num_local_replicas,
    )

  def make_error(self) -> ValueError:
    meter, held = self._meter, dict(self._meter.list_held())
    num_examples = 1 if meter.can_split else meter.batch_size
    need = self._held + self._least_need / self._share
    remedies = []
    if meter.are_logits_notable(int(self._least_need), num_examples):
      remedies.append(meter_lib.CHUNK_LOGITS)
    if held.pop(meter_lib.BATCH) > self._budget / 3:
      remedies.append(
        "The batch's own tensors are large. Pass `fit` smaller batches, and "
        "accumulate them with `hr.keras.AccumulatingOptimizer`."
      )
    if sum(held.values()) + meter.count_trained() > self._budget / 2:
      remedies.append(
        "The weights, their gradients and the optimizer's state are most of it."
        " Train fewer weights, as LoRA does, or use an optimizer with fewer "
        "slots, such as Adafactor."
      )
    if meter.is_state_notable(need):
      remedies.append(meter_lib.OFFLOAD)
    if not meter.can_split:
      remedies.append(f"The batch must stay whole. {meter.refusal}")
    remedies.append("Use shorter or smaller examples, or mixed precision.")
    subject = "one example" if meter.can_split else f"a batch of {num_examples}"
    return ValueError(
      f"A step on {subject} does not fit in {_format(self._budget)}"
      f"{', even with recomputation' * meter.is_training}. It needs at least "
      f"{_format(need)}. " + " ".join(remedies)
    )


def _format(num_bytes: float) -> str:
  return report.format_bytes(num_bytes).strip()
