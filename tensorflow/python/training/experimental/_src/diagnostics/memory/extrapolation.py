"""Predicts a step's peak at other sizes, from one probe or two.

A peak is the maximum of many curves, and at small sizes the weights' gradients
hide the activations, so no line through two peaks will do. Each buffer is
scaled by itself, and the peak is found anew among them.
"""

import collections
import math
from typing import Dict, List, NamedTuple, Optional, Tuple

from ...compat.type_aliases import Graph
from . import categories, simulation, traces

_Key = Tuple[str, int]  # An op's name, and which of its buffers.
_HIGHEST_POWER = 3  # As in a loss over all triplets.


class Sizes(NamedTuple):
  """The examples in a micro-batch, and in the batch that is fed."""

  micro: float
  fed: float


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
    self._bytes = [buffer.size for buffer in buffers]
    keys, turns = _keys(buffers)
    self._largest: Dict[_Key, int] = {}
    for key, size in zip(keys, self._bytes):
      self._largest[key] = max(size, self._largest.get(key, 0))
    # What a loop makes follows the micro-batch, and the rest the fed batch.
    self._in_loop = [turns[name] > 1 for name, _ in keys]
    self._growths = [
      self._growth(key, in_loop, earlier)
      or _Growth(float(_is_static(b, graph)))
      for b, key, in_loop in zip(buffers, keys, self._in_loop)
    ]

  def resize(self, sizes: Sizes) -> None:
    """Gives the probe's buffers the bytes that they ask for at these sizes."""
    for buffer, size, in_loop, (fixed, power) in zip(
      self._buffers, self._bytes, self._in_loop, self._growths
    ):
      factor = (
        fixed + (1 - fixed) * _ratio(sizes, self.probed, in_loop) ** power
      )
      buffer.size = math.ceil(size * factor)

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
  if buffer.is_received and step.inputs:
    return _is_static(step.inputs[0], graph)
  if step.type == categories.FORESEEN:
    return True
  if "Conv" in step.type and buffer.is_scratch:
    return True  # Its scratch space is filled to a limit, even for one image.
  try:
    outputs = graph.get_operation_by_name(step.name).outputs
  except (KeyError, ValueError):  # Grappler has made it.
    return False
  return buffer.size in map(simulation.static_size, outputs)
