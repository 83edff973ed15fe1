"""Chooses the activations to recompute.

A plan is a list of segments in forward order. A segment is a list of
activations that are dropped after the forward pass, and recomputed together
when the backward pass reaches them. Memory then holds that segment, and every
activation that was kept before the segment's end. So early segments can be
longer than late ones, and the peak grows as the square root of the depth.

A cut is the position in the forward pass at which a segment ends.
"""

import bisect
import collections
import itertools
from typing import Dict, Iterable, List, Optional, Sequence, Set, Tuple

import numpy as np

from ..graph import op_types
from .activations import Activation

Plan = List[List[Activation]]

# The time of the search is quadratic in the number of candidate cuts.
_MAX_CUTS = 512
# The cost of a matmul or convolution per element, if an elementwise op's is 1.
_MATMUL_COST = 20
_BISECTION_STEPS = 16


def plan_from_cuts(
  activations: Sequence[Activation], cuts: Sequence[int]
) -> Plan:
  """Returns a segment per cut. An activation that crosses a cut is kept."""
  segments: Plan = [[] for _ in cuts]
  for x in activations:
    index = bisect.bisect_left(cuts, x.position)
    if index < len(cuts) and not x.must_keep and _last_use(x) <= cuts[index]:
      segments[index].append(x)
  return _drop_unneeded(segments)


def plan_from_groups(group_of: Dict[Activation, int]) -> Plan:
  """Returns a segment per group. An activation that another reads is kept."""
  segments = collections.defaultdict(list)
  for x, group in group_of.items():
    leaves_group = any(group_of.get(y, group) != group for y in x.consumers)
    if not (x.must_keep or leaves_group):
      segments[group].append(x)
  return _drop_unneeded([segments[group] for group in sorted(segments)])


def search_plan(
  activations: Sequence[Activation], budget: Optional[int]
) -> Plan:
  """Returns the fastest plan found within `budget`, or else the smallest."""
  # The second search keeps the results of matmuls and convolutions. It saves
  # less memory, but at almost no cost in time.
  searches = [
    _CutSearch(activations, also_keep=()),
    _CutSearch(activations, also_keep=filter(_is_expensive, activations)),
  ]
  plans: List[Plan] = [[], *(search.smallest_plan() for search in searches)]
  if budget is not None:
    plans += [search.plan_within(budget) for search in searches]
    fitting_plans = [
      trim_to_budget(activations, plan, budget)
      for plan in plans
      if peak_bytes(activations, plan) <= budget
    ]
    if fitting_plans:
      return min(fitting_plans, key=_time_cost)
  return min(plans, key=lambda p: (peak_bytes(activations, p), _time_cost(p)))


def trim_to_budget(
  activations: Sequence[Activation], plan: Plan, budget: int
) -> Plan:
  """Takes segments off the end of `plan` while it stays within `budget`."""
  low, high = 0, len(plan)
  while low < high:
    middle = (low + high) // 2
    if peak_bytes(activations, plan[:middle]) <= budget:
      high = middle
    else:
      low = middle + 1
  return plan[:high]


def kept_activations(
  activations: Sequence[Activation], plan: Plan
) -> List[Activation]:
  """Returns the activations that stay in memory after the forward pass."""
  dropped = set(itertools.chain(*plan))
  return [x for x in activations if x not in dropped and _is_needed(x, dropped)]


def peak_bytes(activations: Sequence[Activation], plan: Plan) -> int:
  """Returns the most bytes that wait for the backward pass at one time."""
  kept = kept_activations(activations, plan)
  positions = [x.position for x in kept]
  cumulative_bytes = [0, *itertools.accumulate(x.num_bytes for x in kept)]
  segment_peaks = [
    cumulative_bytes[bisect.bisect_right(positions, segment[-1].position)]
    + sum(x.num_bytes for x in segment if x.is_saved)
    for segment in plan
  ]
  return max([cumulative_bytes[-1], *segment_peaks])


def _is_needed(activation: Activation, recomputed: Set[Activation]) -> bool:
  """Whether the backward pass reads the activation, or a recomputed op does."""
  return activation.is_saved or not recomputed.isdisjoint(activation.consumers)


def _drop_unneeded(segments: Plan) -> Plan:
  """Removes the activations that nobody needs, and the segments left empty."""
  plan = []
  for segment in segments:
    needed: Set[Activation] = set()
    for activation in reversed(segment):
      if _is_needed(activation, needed):
        needed.add(activation)
    if needed:
      plan.append([x for x in segment if x in needed])
  return plan


def _last_use(activation: Activation) -> int:
  positions = (consumer.position for consumer in activation.consumers)
  return max(positions, default=activation.position)


def _is_expensive(activation: Activation) -> bool:
  return op_types.is_matmul_or_convolution(activation.tensor.op.type)


def _time_cost(plan: Plan) -> float:
  return sum(
    x.num_elements * (_MATMUL_COST if _is_expensive(x) else 1)
    for x in itertools.chain(*plan)
  )


class _CutSearch:
  """Finds where to cut the forward pass, by dynamic programming."""

  def __init__(
    self, activations: Sequence[Activation], also_keep: Iterable[Activation]
  ):
    self._activations = activations
    self._must_keep = {x for x in activations if x.must_keep}.union(also_keep)
    needed: Set[Activation] = set()
    may_be_recomputed: Set[Activation] = set()
    for x in reversed(activations):
      if _is_needed(x, may_be_recomputed):
        needed.add(x)
        if x not in self._must_keep:
          may_be_recomputed.add(x)

    rows = [
      (x.position, _last_use(x), x.num_bytes, x.is_saved, x in self._must_keep)
      for x in activations
      if x in needed
    ]
    columns = np.array(rows, float).reshape(-1, 5).T
    positions, last_uses, sizes = columns[:3]
    is_saved, must_keep = columns[3:] > 0
    self._cuts = _find_candidate_cuts(
      positions, last_uses, sizes * ~must_keep, sizes * is_saved
    )
    counts = np.searchsorted(positions, self._cuts, side="right")

    def bytes_before_each_cut(mask: np.ndarray) -> np.ndarray:
      return np.concatenate([[0], np.cumsum(sizes * mask)])[counts]

    # Entry [j][i] is for a segment from cut i to cut j: the bytes that it keeps
    # after the forward pass, and the bytes that it holds in its backward pass.
    self._kept_bytes, self._working_bytes = [], []
    for j, cut in enumerate(self._cuts):
      is_kept = must_keep | (last_uses > cut)
      kept = bytes_before_each_cut(is_kept)
      working = bytes_before_each_cut(is_kept | is_saved)
      self._kept_bytes.append(kept[j] - kept[:j])
      self._working_bytes.append(working[j] - working[:j])
    self._saved_bytes = (sizes * is_saved).sum()
    self._saved_after = self._saved_bytes - bytes_before_each_cut(is_saved)

  def plan_within(self, limit: float) -> Plan:
    """Returns a plan whose peak is within `limit`, or else an empty plan."""
    segments = plan_from_cuts(self._activations, self._find_cuts(limit) or [])
    return _drop_unneeded(
      [[x for x in segment if x not in self._must_keep] for segment in segments]
    )

  def smallest_plan(self) -> Plan:
    """Returns the plan for the lowest limit that can be met."""
    low, high = 0.0, self._saved_bytes
    for _ in range(_BISECTION_STEPS):
      middle = (low + high) / 2
      if self._find_cuts(middle) is None:
        low = middle
      else:
        high = middle
    return self.plan_within(high)

  def _find_cuts(self, limit: float) -> Optional[List[int]]:
    """Returns cuts within `limit` that end as early as possible, or None.

    Nothing after the last cut is recomputed, so an early end saves time.
    """
    least_kept = np.zeros(len(self._cuts))  # The bytes kept up to each cut.
    previous_cut = [0] * len(self._cuts)
    for j in range(len(self._cuts)):
      if j:
        fits = least_kept[:j] + self._working_bytes[j] <= limit
        options = np.where(fits, least_kept[:j] + self._kept_bytes[j], np.inf)
        previous_cut[j] = int(options.argmin())
        least_kept[j] = options[previous_cut[j]]
      if least_kept[j] + self._saved_after[j] <= limit:
        cuts = []
        while j:
          cuts.append(self._cuts[j])
          j = previous_cut[j]
        return cuts[::-1]
    return None


def _find_candidate_cuts(
  positions: np.ndarray,
  last_uses: np.ndarray,
  droppable_bytes: np.ndarray,
  saved_bytes: np.ndarray,
) -> List[int]:
  """Returns -1, for the start, and the positions where a cut is cheapest.

  The forward pass is divided into `_MAX_CUTS` intervals with equal shares of
  the saved bytes. Each gives the position that the fewest bytes cross. The
  arguments have an entry for each activation.
  """
  length = int(max(last_uses.max(initial=0), positions.max(initial=0))) + 1

  def cumulative_sum(indices: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    return np.cumsum(np.bincount(indices.astype(int), sizes, length))

  allocated = cumulative_sum(positions, droppable_bytes)
  crossing_bytes = allocated - cumulative_sum(last_uses, droppable_bytes)
  saved = cumulative_sum(positions, saved_bytes)
  intervals = (saved * _MAX_CUTS / max(saved[-1], 1)).astype(int)
  best: Dict[int, Tuple[float, int]] = {}
  for position, interval in enumerate(intervals):
    candidate = (crossing_bytes[position], position)
    best[interval] = min(best.get(interval, candidate), candidate)
  return [-1, *(position for _, position in best.values())]
