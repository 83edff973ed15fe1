"""Predicts a step's peak at other sizes, from one probe or two.

A peak is the maximum of many curves, and at small sizes the weights' gradients
hide the activations, so no line through two peaks will do. Each buffer is
scaled by itself, and the peak is found anew in the probe's timeline.
"""

import collections
import itertools
import math
from typing import Dict, List, NamedTuple, Optional, Set, Tuple

from ..base.aliases import Graph
from . import purposes, simulation, traces

_Key = Tuple[str, int]  # An op's name, and which of its buffers.
_HIGHEST_POWER = 3  # As in a loss over all triplets.


class Sizes(NamedTuple):
  """The examples in a micro-batch, and in the batch that is fed."""

  micro: int
  fed: int


class _Growth(NamedTuple):
  """The fixed share of a buffer, and the power that the rest grows by."""

  fixed: float
  power: int = 1


class Forecast:
  """The buffers of one probe, with how each grows.

  Attributes:
    probed: The sizes of that probe.
  """

  def __init__(
    self,
    buffers: List[traces.Buffer],
    probed: Sizes,
    graph: Graph,
    earlier: Optional["Forecast"] = None,
  ) -> None:
    self.probed = probed
    self._buffers = buffers
    self._alone = _lone_scratch(buffers)
    self._bytes = [buffer.size for buffer in buffers]
    keys, turns = _keys(buffers)
    self._largest: Dict[_Key, int] = {}
    for key, buffer in zip(keys, buffers):
      self._largest[key] = max(buffer.size, self._largest.get(key, 0))
    # What a loop makes follows the micro-batch, and the rest the fed batch.
    self._in_loop = [turns[name] > 1 for name, _ in keys]
    self._growths = [
      self._growth(key, in_loop, earlier)
      or _Growth(float(_is_static(b, graph)))
      for b, key, in_loop in zip(buffers, keys, self._in_loop)
    ]

  def at(self, sizes: Sizes, overlapping: bool = True) -> List[traces.Buffer]:
    """The probe's buffers, which are given the bytes of these sizes.

    With `overlapping`, scratch space counts twice where it may be held twice.
    """
    for buffer, size, in_loop, (fixed, power) in zip(
      self._buffers, self._bytes, self._in_loop, self._growths
    ):
      factor = (
        fixed + (1 - fixed) * _ratio(sizes, self.probed, in_loop) ** power
      )
      copies = 2 if overlapping and buffer in self._alone else 1
      buffer.size = math.ceil(size * factor) * copies
    return self._buffers

  def _growth(
    self, key: _Key, in_loop: bool, earlier: Optional["Forecast"]
  ) -> Optional[_Growth]:
    """Through two probes: a line, or else a power, which is rounded up."""
    if earlier is None or not earlier._largest.get(key):
      return None
    ratio = _ratio(self.probed, earlier.probed, in_loop)
    growth = max(self._largest[key] / earlier._largest[key], 1)
    if ratio <= 1:
      return None
    power = math.ceil(math.log(growth, ratio) - 0.1)
    if power > 1:  # Above the highest, a kernel has changed its algorithm.
      return _Growth(0, power if power <= _HIGHEST_POWER else 1)
    return _Growth(max(1 - (1 - 1 / growth) / (1 - 1 / ratio), 0))


def _ratio(sizes: Sizes, base: Sizes, in_loop: bool) -> float:
  return sizes.micro / base.micro if in_loop else sizes.fed / base.fed


def _lone_scratch(buffers: List[traces.Buffer]) -> Set[traces.Buffer]:
  """The scratch space of backward ops beside which no other had any.

  A layer's two gradients are ready to run at once, and in another run they do.
  """
  scratch = [
    b
    for b in buffers
    if b.is_scratch and purposes.BACKWARD.search(b.maker.name)
  ]
  scratch.sort(key=lambda buffer: buffer.start)
  alone = set(scratch)
  for i, first in enumerate(scratch):
    for second in itertools.islice(scratch, i + 1, None):
      if second.start >= first.end:
        break
      if second.maker is not first.maker:
        alone -= {
          a for a, b in [(first, second), (second, first)] if b.size >= a.size
        }
  return alone


def _keys(buffers: List[traces.Buffer]) -> Tuple[List[_Key], Dict[str, int]]:
  """Each buffer's key, and how often each op has run."""
  keys, turns = [], collections.Counter()  # type: ignore[var-annotated]
  counts: Dict[int, int] = collections.Counter()
  for buffer in buffers:
    step = buffer.maker
    name = f"{step.name} {step.type}"
    keys.append((name, counts[id(step)]))
    turns[name] += not counts[id(step)]
    counts[id(step)] += 1
  return keys, turns


def _is_static(buffer: traces.Buffer, graph: Graph) -> bool:
  """Whether the graph shows that its size is the same in any run."""
  step = buffer.maker
  if not buffer.is_new:
    return not traces.is_feed(step)
  if step.type == purposes.FORESEEN:
    return True
  if "Conv" in step.type and buffer.is_scratch:
    return True  # Its scratch space is filled to a limit, even for one image.
  try:
    outputs = graph.get_operation_by_name(step.name).outputs
  except (KeyError, ValueError):  # Grappler has made it.
    return False
  return buffer.size in map(simulation.static_size, outputs)
