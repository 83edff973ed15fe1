"""Chooses the activations to recompute.

A plan is a list of segments in forward order. A segment is a list of
activations that are dropped, and recomputed together when the backward pass
reaches them. While it does, memory holds that segment and all that was kept
before its end. So early segments can be longer than late ones, and the peak
grows as the square root of the depth.
"""

import bisect
import collections
import itertools
from typing import Dict, Iterable, List, Optional, Sequence, Set, Tuple

import numpy as np

from . import activations

Activation = activations.Activation
Plan = List[List[Activation]]

_MAX_CUTS = 512  # The search is quadratic in the places where it may cut.
_HEAVY_COST = 20  # Per element, against an elementwise op.


def between(every: Sequence[Activation], cuts: Sequence[int]) -> Plan:
  """Segments that end at these positions. What crosses a cut is kept."""
  segments: Plan = [[] for _ in cuts]
  for a in every:
    index = bisect.bisect_left(cuts, a.position)
    if index < len(cuts) and not a.pinned and _last_use(a) <= cuts[index]:
      segments[index].append(a)
  return _needed(segments)


def grouped(group: Dict[Activation, int]) -> Plan:
  """One segment per group. What another group reads is kept."""
  segments = collections.defaultdict(list)
  for a, index in group.items():
    if not a.pinned and all(group.get(r, index) == index for r in a.readers):
      segments[index].append(a)
  return _needed([segments[index] for index in sorted(segments)])


def _needed(segments: Plan) -> Plan:
  """Leaves out what the backward pass needs neither directly nor as a step."""
  plan = []
  for segment in segments:
    needed: Set[Activation] = set()
    for a in reversed(segment):
      if a.saved or any(reader in needed for reader in a.readers):
        needed.add(a)
    if needed:
      plan.append([a for a in segment if a in needed])
  return plan


def _last_use(a: Activation) -> int:
  return max((reader.position for reader in a.readers), default=a.position)


def kept(every: Sequence[Activation], plan: Plan) -> List[Activation]:
  """The activations that stay in memory from the forward pass."""
  dropped = set(itertools.chain(*plan))
  return [
    a
    for a in every
    if a not in dropped and (a.saved or any(r in dropped for r in a.readers))
  ]


def peak(every: Sequence[Activation], plan: Plan) -> int:
  """The most bytes of activations that wait for the backward pass at once."""
  held = kept(every, plan)
  positions = [a.position for a in held]
  totals = [0, *itertools.accumulate(a.size for a in held)]
  peaks = [
    totals[bisect.bisect_right(positions, segment[-1].position)]
    + sum(a.size for a in segment if a.saved)
    for segment in plan
  ]
  return max([totals[-1], *peaks])


def _is_heavy(a: Activation) -> bool:
  return activations.is_heavy(a.tensor.op)


def _cost(plan: Plan) -> float:
  return sum(
    a.elements * (_HEAVY_COST if _is_heavy(a) else 1)
    for a in itertools.chain(*plan)
  )


def automatic(every: Sequence[Activation], budget: Optional[int]) -> Plan:
  """The cheapest plan found within `budget`, or else the smallest."""
  # The second search keeps products and convolutions: it saves less memory,
  # but at almost no cost in time.
  searches = [_Search(every, ()), _Search(every, filter(_is_heavy, every))]
  plans: List[Plan] = [[], *(search.smallest() for search in searches)]
  if budget is not None:
    plans += [search.within(budget) or [] for search in searches]
    fitting = [plan for plan in plans if peak(every, plan) <= budget]
    if fitting:
      return min((shortened(every, p, budget) for p in fitting), key=_cost)
  return min(plans, key=lambda plan: (peak(every, plan), _cost(plan)))


def shortened(every: Sequence[Activation], plan: Plan, budget: int) -> Plan:
  """Takes segments off the end of `plan` while it stays within `budget`."""
  low, high = 0, len(plan)
  while low < high:
    middle = (low + high) // 2
    if peak(every, plan[:middle]) <= budget:
      high = middle
    else:
      low = middle + 1
  return plan[:high]


class _Search:
  """Finds where to cut the forward pass, by dynamic programming."""

  def __init__(self, every: Sequence[Activation], keep: Iterable[Activation]):
    self._every = every
    self._pinned = {a for a in every if a.pinned}.union(keep)
    useful = set()
    for a in reversed(every):
      if a.saved or any(
        r in useful and r not in self._pinned for r in a.readers
      ):
        useful.add(a)
    rows = [
      (a.position, _last_use(a), a.size, a.saved, a in self._pinned)
      for a in every
      if a in useful
    ]
    born, used, size, saved, pinned = np.array(rows, float).reshape(-1, 5).T
    saved, pinned = saved > 0, pinned > 0
    self._cuts = _narrow_places(born, used, size * ~pinned, size * saved)
    counts = np.searchsorted(born, self._cuts, side="right")

    def before_each_cut(mask: np.ndarray) -> np.ndarray:
      return np.concatenate([[0], np.cumsum(size * mask)])[counts]

    # For a segment from cut i to cut j, at [j][i]: the bytes that it leaves in
    # memory, and the bytes that it holds during its backward pass.
    self._leaves, self._holds = [], []
    for j, cut in enumerate(self._cuts):
      stays = pinned | (used > cut)
      leaves, holds = before_each_cut(stays), before_each_cut(stays | saved)
      self._leaves.append(leaves[j] - leaves[:j])
      self._holds.append(holds[j] - holds[:j])
    self._total = (size * saved).sum()
    self._after = self._total - before_each_cut(saved)

  def _cuts_within(self, limit: float) -> Optional[List[int]]:
    """The cuts that leave the longest end of the pass as it is, or None."""
    least = np.zeros(len(self._cuts))  # Bytes kept up to each cut.
    previous = [0] * len(self._cuts)
    for j in range(len(self._cuts)):
      if j:
        fits = least[:j] + self._holds[j] <= limit
        options = np.where(fits, least[:j] + self._leaves[j], np.inf)
        previous[j] = int(options.argmin())
        least[j] = options[previous[j]]
      if least[j] + self._after[j] <= limit:
        cuts = []
        while j:
          cuts.append(self._cuts[j])
          j = previous[j]
        return cuts[::-1]
    return None

  def within(self, limit: float) -> Optional[Plan]:
    cuts = self._cuts_within(limit)
    if cuts is None:
      return None
    segments = between(self._every, cuts)
    return _needed([[a for a in s if a not in self._pinned] for s in segments])

  def smallest(self) -> Plan:
    low, high = 0.0, self._total
    for _ in range(16):
      middle = (low + high) / 2
      if self._cuts_within(middle) is None:
        low = middle
      else:
        high = middle
    return self.within(high) or []


def _narrow_places(
  born: np.ndarray, used: np.ndarray, size: np.ndarray, saved: np.ndarray
) -> List[int]:
  """The start, and in each stretch the position that fewest bytes cross."""
  length = int(max(used.max(initial=0), born.max(initial=0))) + 1

  def running(positions: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return np.cumsum(np.bincount(positions.astype(int), weights, length))

  crossing = running(born, size) - running(used, size)
  progress = running(born, saved)
  stretch = (progress * _MAX_CUTS / max(progress[-1], 1)).astype(int)
  best: Dict[int, Tuple[float, int]] = {}
  for position, key in enumerate(stretch):
    place = (crossing[position], position)
    best[key] = min(best.get(key, place), place)
  return [-1, *(position for _, position in best.values())]
