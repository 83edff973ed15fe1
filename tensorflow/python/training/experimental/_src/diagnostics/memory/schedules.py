"""The most that a step can hold at once, in any order of its ops.

Two buffers can exist together unless the maker of one waits for every reader
of the other. So the worst order holds the heaviest set of buffers in which no
two are ordered: an antichain, which Dilworth's theorem turns into a flow.

Loops and calls cut the step into stretches, and these keep their traced order.
But an op that no loop or call waits for may be put off until the last stretch.
"""

import bisect
import collections
import itertools
import math
import random
from typing import Callable, Dict, List, Sequence, Set, Tuple

from ...graph import op_types
from . import antichain, bfc_model, lifetimes, traces

_CALLS = (
  "Case If PartitionedCall StatefulPartitionedCall StatelessCase StatelessIf "
  "StatelessWhile While"
).split()


class Orders:
  """The orders in which a step may allocate and free on one device.

  Attributes:
    buffers: That device's. Their sizes may change between questions.
  """

  def __init__(self, buffers: Sequence[traces.Buffer]) -> None:
    self.buffers = buffers
    self._holders = lifetimes.of(buffers)
    steps = lifetimes.with_ancestors(
      step for each in self._holders.values() for step in each
    )
    groups: List[List[traces.Step]] = [[]]
    for step in steps:
      if _begins_a_stretch(step):
        groups.append([])
      groups[-1].append(step)
    self._groups = groups
    beginnings = [group[0].end for group in groups[1:]]
    earliest = {step: i for i, group in enumerate(groups) for step in group}
    awaited = set(
      lifetimes.with_ancestors(
        step for step in steps if step.loops or _begins_a_stretch(step)
      )
    )
    final = len(groups) - 1
    latest = {x: earliest[x] if x in awaited else final for x in steps}
    groups[final] = [step for step in steps if latest[step] == final]
    after_loop = collections.defaultdict(list)
    for step in lifetimes.first_makers_after_loops(steps, self._holders):
      after_loop[earliest[step]].append(step)
    # The first and the last stretch in which each buffer exists.
    self._spans: Dict[traces.Buffer, Tuple[int, int]] = {}
    made_or_freed: List[lifetimes.Holders] = [{} for _ in groups]
    for buffer, each in self._holders.items():
      freed = bisect.bisect(beginnings, _end(buffer))
      if any(step.type in traces.ENTERS for step in each):
        each += after_loop[freed]
      first, last = earliest[buffer.maker], max(latest[x] for x in each)
      # A loop, a stack or a list may hold it past its last reader.
      if _end(buffer) == math.inf or freed > last:
        last = freed - (_end(buffer) < math.inf)
        each.clear()
      self._spans[buffer] = first, last
      made_or_freed[first][buffer] = []
      if each:
        made_or_freed[last][buffer] = [x for x in each if latest[x] == last]
    self._stretches = list(map(_Stretch, groups, made_or_freed))

  def worst(self) -> List[traces.Buffer]:
    """The buffers that the worst order holds at its peak."""
    changes = [0] * (len(self._stretches) + 1)
    for buffer, (first, last) in self._spans.items():
      changes[first] += buffer.size
      changes[last + 1] -= buffer.size
    totals = list(itertools.accumulate(changes[:-1]))
    most, where, absent = -1, 0, set()
    for i in sorted(range(len(totals)), key=lambda i: -totals[i]):
      if totals[i] <= most:
        break
      left_out = self._stretches[i].left_out()
      total = totals[i] - sum(buffer.size for buffer in left_out)
      if total > most:
        most, where, absent = total, i, left_out
    return [
      b
      for b in self.buffers
      if not b.is_new
      or (self._spans[b][0] <= where <= self._spans[b][1] and b not in absent)
    ]

  def worst_events(self) -> List[bfc_model.Event]:
    """The allocations and releases of an order that holds the `worst` set."""
    held = [buffer for buffer in self.worst() if buffer.is_new]
    early = set(
      lifetimes.with_ancestors(x for b in held for x in b.maker.parents)
    )
    slow = {step for buffer in held for step in self._holders[buffer]} - early
    return self._events(lambda step: 1e6 if step in slow else 1)

  def random_events(self, seed: int) -> List[bfc_model.Event]:
    """Those of an order in which a few ops take far longer than the others."""
    generator = random.Random(seed)
    return self._events(lambda _: generator.paretovariate(1))

  def _events(
    self, duration: Callable[[traces.Step], float]
  ) -> List[bfc_model.Event]:
    starts: Dict[traces.Step, float] = {}
    ends: Dict[traces.Step, float] = {}
    borders = [0.0]
    for group in self._groups:
      for step in group:
        starts[step] = max([borders[-1], *(ends[x] for x in step.parents)])
        ends[step] = starts[step] + duration(step)
      borders.append(max((ends[step] for step in group), default=0))
    # A kernel may free scratch space, and then allocate more.
    last_allocation = {
      b.maker: b.start for b in sorted(self._holders, key=lambda b: b.start)
    }
    timed = []  # At one moment, the releases of finished steps come first.
    for buffer, each in self._holders.items():
      maker, start = buffer.maker, starts[buffer.maker]
      end = max(
        (ends[step] for step in each),
        default=borders[self._spans[buffer][1] + 1],
      )
      others = self._holders.get(buffer.reuses, []) if buffer.reuses else []
      takes_over = bool(others) and all(
        step is maker or ends[step] <= start for step in others
      )
      event = bfc_model.Event(
        buffer, True, buffer.reuses if takes_over else None
      )
      timed.append(((start, 1, buffer.start), event))
      is_brief = buffer.is_scratch and buffer.end <= last_allocation[maker]
      release = (start, 1, buffer.end) if is_brief else (end, 0, 0)
      timed.append((release, bfc_model.Event(buffer, False)))
    timed.sort(key=lambda each: each[0])
    return [event for _, event in timed]


class _Stretch:
  """Steps that run in any order that their edges allow."""

  def __init__(
    self,
    steps: List[traces.Step],
    freed_after: lifetimes.Holders,
  ) -> None:
    """Takes steps, parents first, and the buffers that they make or free.

    A buffer is freed after the steps listed for it; with none, it outlasts all.
    """
    self._buffers = sorted(freed_after, key=_end)
    bits = {buffer: 1 << i for i, buffer in enumerate(self._buffers)}
    index = {step: i for i, step in enumerate(steps)}
    parents = [[index[x] for x in s.parents if x in index] for s in steps]
    # Sets of steps and of buffers are the bits of an int.
    after = [0] * len(steps)
    for i in reversed(range(len(steps))):
      for parent in parents[i]:
        after[parent] |= after[i] | 1 << i

    def after_all(each: Sequence[traces.Step]) -> int:
      common = -1
      for step in each:
        common &= after[index[step]]
      return common

    freed = [0] * len(steps)  # The buffers that are gone before each starts.
    for buffer, each in freed_after.items():
      later = after_all(each) if each else 0
      while later:
        first = (later & -later).bit_length() - 1
        freed[first] |= bits[buffer]
        later &= ~(after[first] | 1 << first)
    for i in range(len(steps)):
      for parent in parents[i]:
        freed[i] |= freed[parent]

    scratch = collections.defaultdict(list)
    for buffer in self._buffers:
      if buffer.is_scratch and freed_after[buffer]:
        scratch[buffer.maker].append(buffer)
    self._before = []
    for buffer in self._buffers:
      maker, old = buffer.maker, buffer.reuses
      gone = freed[index[maker]] if maker in index else 0
      if maker in index and old is not None and freed_after.get(old):
        others = [step for step in freed_after[old] if step is not maker]
        if after_all(others) >> index[maker] & 1:
          gone |= bits[old]
      for other in scratch.get(maker, ()):  # A kernel keeps its own order.
        if other.start < buffer.start and other.end <= buffer.start:
          gone |= bits[other]
      self._before.append(gone)

  def left_out(self) -> Set[traces.Buffer]:
    """The buffers that the worst order has freed at its peak, or not made."""
    kept = antichain.heaviest([b.size for b in self._buffers], self._before)
    return set(self._buffers) - {self._buffers[i] for i in kept}


def _end(buffer: traces.Buffer) -> float:
  return min(buffer.end, buffer.adopted)


def _begins_a_stretch(step: traces.Step) -> bool:
  """Whether it begins a loop's next turn or a function, or follows a call."""
  if step.type == "_Arg":
    return not traces.is_feed(step)
  return step.type in _CALLS or any(
    parent.type in op_types.NEXT_ITERATION for parent in step.parents
  )
