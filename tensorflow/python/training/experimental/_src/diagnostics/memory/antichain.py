"""Finds the heaviest set of items of which no two are ordered: an antichain.

Let each item take over the weight of items before it, as a buffer takes the
memory of buffers that were freed. When as much as possible is taken over, the
weight that remains is that of the heaviest antichain (Dilworth's theorem). This
is a maximum flow, which is found by augmenting paths.

For speed, a set of items is held as the bits of an int.
"""

from typing import Dict, Iterator, List, Optional, Sequence, Set, Tuple

# Maps each item that a search has reached to the giver whose weight it would
# release, and to the item that would take that weight. The first item has None.
_Path = Dict[int, Optional[Tuple[int, int]]]


def find_heaviest(
  weights: Sequence[int], predecessors: Sequence[int]
) -> List[int]:
  """Returns the indices of the heaviest antichain.

  Args:
    weights: The weight of each item.
    predecessors: Bit j of `predecessors[i]` says that item j is before item i.
  """
  flow = _Flow(weights, predecessors)
  for item, missing in enumerate(weights):
    while missing:
      taken = flow.augment(item, missing)
      if not taken:
        break
      missing -= taken
  return [i for i in sorted(flow.unsatisfied) if not flow.exhausted >> i & 1]


class _Flow:
  """Records how much weight each item (a taker) has from each other (a giver).

  Attributes:
    unsatisfied: The items that lack weight, and the takers of weight that one
      of those items could use.
    exhausted: The predecessors of the unsatisfied items. All of their weight is
      taken for good.
  """

  def __init__(
    self, weights: Sequence[int], predecessors: Sequence[int]
  ) -> None:
    self.unsatisfied: Set[int] = set()
    self.exhausted = 0
    self._predecessors = predecessors
    self._spare = list(weights)
    self._have_spare = sum(1 << i for i, weight in enumerate(weights) if weight)
    self._given: List[Dict[int, int]] = [{} for _ in weights]  # [giver][taker]

  def augment(self, item: int, wanted: int) -> int:
    """Gives `item` up to `wanted` more weight, and returns how much.

    Other takers may have to release weight for it, and take theirs elsewhere.
    """
    path: _Path = {item: None}
    queue, seen_givers = [item], self.exhausted
    for taker in queue:
      givers = self._predecessors[taker] & ~seen_givers
      if givers & self._have_spare:
        giver = (givers & self._have_spare).bit_length() - 1
        return self._shift_along_path(giver, taker, path, wanted)
      seen_givers |= givers
      for giver in _iterate_bits(givers):
        for other_taker in self._given[giver].keys() - path.keys():
          path[other_taker] = giver, taker
          queue.append(other_taker)
    self.unsatisfied.update(queue)
    self.exhausted = seen_givers
    return 0

  def _shift_along_path(
    self, spare_giver: int, last_taker: int, path: _Path, wanted: int
  ) -> int:
    """Moves as much weight as the path allows, and returns that amount."""
    increased, decreased = [(spare_giver, last_taker)], []
    taker, link = last_taker, path[last_taker]
    while link is not None:
      giver, next_taker = link
      decreased.append((giver, taker))
      increased.append((giver, next_taker))
      taker, link = next_taker, path[next_taker]
    releasable = (self._given[giver][taker] for giver, taker in decreased)
    amount = min(wanted, self._spare[spare_giver], *releasable)

    for giver, taker in increased:
      self._given[giver][taker] = self._given[giver].get(taker, 0) + amount
    for giver, taker in decreased:
      self._given[giver][taker] -= amount
      if not self._given[giver][taker]:
        del self._given[giver][taker]
    self._spare[spare_giver] -= amount
    if not self._spare[spare_giver]:
      self._have_spare ^= 1 << spare_giver
    return amount


def _iterate_bits(bits: int) -> Iterator[int]:
  while bits:
    highest = bits.bit_length() - 1
    yield highest
    bits ^= 1 << highest
