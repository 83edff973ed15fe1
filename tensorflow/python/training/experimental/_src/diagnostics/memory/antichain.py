"""The heaviest set of items in a partial order, no two of which are ordered.

Let each item take over the weight of items before it, as a buffer takes the
memory of those that were freed. When as much as possible is taken over, what
remains is the weight of that set (Dilworth's theorem). A set of items is held
as the bits of an int.
"""

from typing import Dict, Iterator, List, Optional, Sequence, Set, Tuple


def heaviest(weights: Sequence[int], before: Sequence[int]) -> List[int]:
  """The indices of the set. Bit j of `before[i]` says that j is before i."""
  flow = _Flow(weights, before)
  for item, weight in enumerate(weights):
    while weight:
      taken = flow.take(item, weight)
      if not taken:
        break
      weight -= taken
  return [i for i in sorted(flow.stuck) if not flow.exhausted >> i & 1]


class _Flow:
  """Who has taken how much from whom.

  Attributes:
    stuck: The items that lack weight, or hold some that one of those wants.
    exhausted: The items before these. All their weight is taken for good.
  """

  def __init__(self, weights: Sequence[int], before: Sequence[int]) -> None:
    self.stuck: Set[int] = set()
    self.exhausted = 0
    self._before = before
    self._spare = list(weights)
    self._with_spare = sum(1 << i for i, n in enumerate(weights) if n)
    self._takers: List[Dict[int, int]] = [{} for _ in weights]

  def take(self, item: int, wanted: int) -> int:
    """Gets `item` some weight, for which others may have to take elsewhere."""
    # For each item reached, what it would give up, and to whom.
    reached: Dict[int, Optional[Tuple[int, int]]] = {item: None}
    queue, seen = [item], self.exhausted
    for taker in queue:
      givers = self._before[taker] & ~seen
      if givers & self._with_spare:
        giver = (givers & self._with_spare).bit_length() - 1
        return self._pass_on(giver, taker, reached, wanted)
      seen |= givers
      for giver in _members(givers):
        for other in self._takers[giver].keys() - reached.keys():
          reached[other] = giver, taker
          queue.append(other)
    self.stuck.update(queue)
    self.exhausted = seen
    return 0

  def _pass_on(
    self,
    giver: int,
    taker: int,
    reached: Dict[int, Optional[Tuple[int, int]]],
    wanted: int,
  ) -> int:
    gains, losses = [(giver, taker)], []
    link = reached[taker]
    while link is not None:
      losses.append((link[0], gains[-1][1]))
      gains.append(link)
      link = reached[link[1]]
    amount = min(
      wanted, self._spare[giver], *(self._takers[a][b] for a, b in losses)
    )
    for a, b in gains:
      self._takers[a][b] = self._takers[a].get(b, 0) + amount
    for a, b in losses:
      self._takers[a][b] -= amount
      if not self._takers[a][b]:
        del self._takers[a][b]
    self._spare[giver] -= amount
    if not self._spare[giver]:
      self._with_spare ^= 1 << giver
    return amount


def _members(bits: int) -> Iterator[int]:
  while bits:
    highest = bits.bit_length() - 1
    yield highest
    bits ^= 1 << highest
