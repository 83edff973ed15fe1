"""Predicts the size of each buffer at other batch sizes, from one run or two.

A peak is the maximum of many curves, and at small sizes the weights' gradients
hide the activations. So no line through two peaks will do. Instead each buffer
is scaled by itself, and the caller finds the peak anew among them.
"""

import collections
import math
from typing import Dict, List, NamedTuple, Optional, Tuple

from ...compat.type_aliases import Graph
from . import simulation, timeline
from .timeline import Buffer, OpRun

# This identifies a buffer in any run: by the name and the type of its producer,
# and by its index among the producer's buffers.
_BufferKey = Tuple[str, str, int]
_MAX_POWER = 3  # A loss over all triplets of examples has this power.


class BatchSizes(NamedTuple):
  """The number of examples in a micro-batch, and in the batch that is fed."""

  micro: float
  fed: float


class _Growth(NamedTuple):
  """The share of a buffer that is fixed, and the power that the rest has."""

  fixed_share: float
  power: int = 1


class Extrapolator:
  """Resizes the buffers of one run.

  Args:
    buffers: The run's buffers.
    batch_sizes: The run's batch sizes.
    graph: The graph that ran.
    previous: The extrapolator of a run at a smaller size, if there was one.
      Without it, a buffer is either static or proportional to the size.
  """

  def __init__(
    self,
    buffers: List[Buffer],
    batch_sizes: BatchSizes,
    graph: Graph,
    previous: Optional["Extrapolator"] = None,
  ) -> None:
    self._buffers, self._batch_sizes = buffers, batch_sizes
    self._measured_bytes = [buffer.size for buffer in buffers]
    keys = _make_keys(buffers)
    self._max_bytes: Dict[_BufferKey, int] = {}
    for key, buffer in zip(keys, buffers):
      self._max_bytes[key] = max(buffer.size, self._max_bytes.get(key, 0))
    # An op that made a first buffer more than once is in a loop.
    key_counts = collections.Counter(keys)
    self._is_in_loop = [
      key_counts[name, op_type, 0] > 1 for name, op_type, _ in keys
    ]
    self._growths = []
    for buffer, key, is_in_loop in zip(buffers, keys, self._is_in_loop):
      growth = self._fit_growth(key, is_in_loop, previous)
      if growth is None:
        growth = _Growth(1.0 if _has_static_size(buffer, graph) else 0.0)
      self._growths.append(growth)

  def resize(self, batch_sizes: BatchSizes) -> None:
    """Sets the `size` of each buffer to its bytes at these batch sizes."""
    for buffer, measured_bytes, is_in_loop, (fixed_share, power) in zip(
      self._buffers, self._measured_bytes, self._is_in_loop, self._growths
    ):
      ratio = _size_ratio(batch_sizes, self._batch_sizes, is_in_loop)
      factor = fixed_share + (1 - fixed_share) * ratio**power
      buffer.size = math.ceil(measured_bytes * factor)

  def _fit_growth(
    self, key: _BufferKey, is_in_loop: bool, previous: Optional["Extrapolator"]
  ) -> Optional[_Growth]:
    """Fits a line through two runs, or else a power, which is rounded up."""
    if previous is None or not previous._max_bytes.get(key):
      return None
    ratio = _size_ratio(self._batch_sizes, previous._batch_sizes, is_in_loop)
    if ratio <= 1:
      return None
    bytes_ratio = max(self._max_bytes[key] / previous._max_bytes[key], 1)
    power = math.ceil(math.log(bytes_ratio, ratio) - 0.1)
    if power > _MAX_POWER:  # The kernel must have changed its algorithm.
      return _Growth(0)
    if power > 1:
      return _Growth(0, power)
    growing_share = (1 - 1 / bytes_ratio) / (1 - 1 / ratio)
    return _Growth(max(1 - growing_share, 0))


def _size_ratio(new: BatchSizes, old: BatchSizes, is_in_loop: bool) -> float:
  # A loop's buffers follow the micro-batch, and the others the fed batch.
  return new.micro / old.micro if is_in_loop else new.fed / old.fed


def _make_keys(buffers: List[Buffer]) -> List[_BufferKey]:
  keys = []
  num_buffers: Dict[OpRun, int] = collections.Counter()
  for buffer in buffers:
    producer = buffer.producer
    keys.append((producer.name, producer.type, num_buffers[producer]))
    num_buffers[producer] += 1
  return keys


def _has_static_size(buffer: Buffer, graph: Graph) -> bool:
  """Whether the graph shows that the buffer has the same size in any run."""
  producer = buffer.producer
  if not buffer.is_temporary:
    return not producer.is_feed
  if buffer.is_received and producer.inputs:
    return _has_static_size(producer.inputs[0], graph)
  if producer.type == timeline.ESTIMATED_UPDATE:
    return True
  if "Conv" in producer.type and buffer.is_scratch:
    return True  # The scratch space is filled to a limit, even for one image.
  try:
    outputs = graph.get_operation_by_name(producer.name).outputs
  except (KeyError, ValueError):  # Grappler has made the op.
    return False
  return buffer.size in map(simulation.static_bytes, outputs)
