"""Describes a run as buffers of memory and the ops that use them.

Every other file of this folder builds or reads a `Timeline`. One comes from the
trace of a real run (`traces.py`), or from the graph alone (`simulation.py`).
Times are in microseconds since the run began.
"""

import collections
import math
from typing import Dict, Iterable, List, NamedTuple, Optional, Sequence, Tuple

from ...graph import op_types

# Beside the op types of TensorFlow, an `OpRun` may have one of these types.
# The op brings a tensor from another device.
RECEIVE = "_Recv"
# The op belongs to the optimizer's update, and was simulated instead of run.
ESTIMATED_UPDATE = "estimated update"
# The op stands for the constant that a variable was initialized from.
INITIAL_VALUE = "initial value"


class OpRun:
  """One execution of an op. An op in a loop has one for each iteration.

  Attributes:
    name: The op's name.
    type: The op's type.
    end: The time at which the op finished.
    inputs: The buffers that the op read.
    outputs: The buffer of each output. Only a trace fills this list.
    parents: The op runs that this one waited for, by data or control edges.
    loops: The `parallel_iterations` of each loop around the op, or 1 if that is
      not known. A called function counts as a loop.
  """

  def __init__(
    self,
    name: str,
    op_type: str,
    end: float,
    inputs: Iterable[Optional["Buffer"]] = (),
    parents: Iterable[Optional["OpRun"]] = (),
  ) -> None:
    self.name = name
    self.type = op_type
    self.end = end
    self.inputs = [buffer for buffer in inputs if buffer is not None]
    self.outputs: List[Optional[Buffer]] = []
    self.parents = [parent for parent in parents if parent is not None]
    self.loops: Tuple[int, ...] = max(
      (parent.loops for parent in self.parents), key=len, default=()
    )
    if op_type in op_types.EXIT:
      self.loops = self.loops[:-1]
    elif op_type in op_types.ENTER or self.is_function_argument:
      self.loops += (1,)

  @property
  def is_feed(self) -> bool:
    """Whether the op yields a value of the `feed_dict`."""
    return self.name.startswith(("_arg_", "_recv_"))

  @property
  def is_function_argument(self) -> bool:
    return self.type == "_Arg" and not self.is_feed

  @property
  def parallel_iterations(self) -> int:
    """The most iterations of a loop around the op that may run at once."""
    return max(self.loops, default=1)


class Buffer:
  """A block of a device's memory.

  Attributes:
    producer: The op run that allocated the buffer, or else the first one that
      yielded it.
    device: The device whose memory it is.
    size: The bytes that were requested. For scratch space, a trace tells only
      the bytes that the allocator gave.
    start: The time of allocation. It is minus infinity for a variable, a
      constant or a fed value.
    end: The time of release, or infinity if the buffer outlived the run.
    assigned_at: The time at which the buffer became a variable's value, which
      freed the variable's old buffer. It is infinity if that never happened.
    readers: The op runs that took the buffer as an input.
    is_scratch: Whether the producer had the buffer only for its own use.
    overwrites: If the producer worked in place, the input whose memory it took.
  """

  def __init__(
    self, producer: OpRun, device: str, size: int, start: float = -math.inf
  ) -> None:
    self.producer = producer
    self.device = device
    self.size = size
    self.start = start
    self.end = math.inf
    self.assigned_at = math.inf
    self.readers: List[OpRun] = []
    self.is_scratch = False
    self.overwrites: Optional[Buffer] = None

  @property
  def is_temporary(self) -> bool:
    """Whether the run allocated the buffer. The others are *persistent*."""
    return self.start > -math.inf

  @property
  def is_received(self) -> bool:
    """Whether the buffer is a copy of a tensor of another device."""
    return self.producer.type == RECEIVE

  @property
  def is_assigned(self) -> bool:
    """Whether the buffer became a variable's value."""
    return self.assigned_at < math.inf

  @property
  def counted_until(self) -> float:
    """The time from which the buffer adds nothing to the variables' bytes."""
    return min(self.end, self.assigned_at)


class Timeline(NamedTuple):
  """The buffers of a run.

  Attributes:
    buffers: Every buffer that the run allocated or read, in the order in which
      their producers finished.
    by_tensor: The last buffer that each tensor had, by the tensor's name.
    op_runs: The last execution of each op, by the op's name.
  """

  buffers: List[Buffer]
  by_tensor: Dict[str, Optional[Buffer]]
  op_runs: Dict[str, OpRun]


class AllocatorEvent(NamedTuple):
  """An allocation or a release.

  Attributes:
    buffer: The buffer that gets memory, or gives it up.
    is_allocation: Whether it gets memory. Any that it had is then freed.
    source: The buffer whose memory it takes over, if it needs none of its own.
  """

  buffer: Buffer
  is_allocation: bool
  source: Optional[Buffer] = None


class Peak(NamedTuple):
  """The time at which a device is fullest, and the buffers that exist then."""

  time: float
  buffers: List[Buffer]

  @property
  def total_bytes(self) -> int:
    return sum(buffer.size for buffer in self.buffers)


def find_peak(buffers: Iterable[Buffer], *, has_variables: bool) -> Peak:
  """Returns the peak of one device's buffers, by their recorded times.

  Args:
    buffers: The buffers of the device.
    has_variables: Whether the variables are among them. A buffer that is
      assigned to a variable then stops counting, since the variable counts.
  """
  # Within one microsecond releases come first, but never ahead of the
  # allocation that they undo.
  early_release, allocation, late_release = range(3)
  events = []
  for buffer in buffers:
    end = buffer.counted_until if has_variables else buffer.end
    events.append((buffer.start, allocation, buffer))
    if end > buffer.start:
      events.append((end, early_release, buffer))
    else:
      events.append((buffer.start, late_release, buffer))
  events.sort(key=lambda event: event[:2])

  live_bytes = peak_bytes = num_events = 0
  for count, (_, kind, buffer) in enumerate(events, 1):
    live_bytes += buffer.size if kind == allocation else -buffer.size
    if live_bytes > peak_bytes:
      peak_bytes, num_events = live_bytes, count
  if not num_events:
    return Peak(-math.inf, [])
  # A buffer that has had only one of its two events is live.
  counts = collections.Counter(event[2] for event in events[:num_events])
  live = [buffer for buffer, count in counts.items() if count == 1]
  return Peak(events[num_events - 1][0], live)


def group_by_device(buffers: Iterable[Buffer]) -> Dict[str, List[Buffer]]:
  by_device: Dict[str, List[Buffer]] = {}
  for buffer in buffers:
    by_device.setdefault(buffer.device, []).append(buffer)
  return by_device


def split_in_place_ops(traced: Timeline) -> Timeline:
  """Gives the output of each op that worked in place a buffer of its own.

  An op takes over its input's memory only if no other op still holds that
  input. So an op that did so in the traced run may not in the next one.

  The buffers of `traced` are changed: each ends when it is first overwritten.
  """
  buffers: List[Buffer] = []
  last_part: Dict[Buffer, Buffer] = {}
  for buffer in traced.buffers:
    buffers += _split_at_writes(buffer) if buffer.is_temporary else [buffer]
    last_part[buffer] = buffers[-1]
  buffers.sort(key=lambda buffer: buffer.producer.end)
  by_tensor = {
    name: None if buffer is None else last_part[buffer]
    for name, buffer in traced.by_tensor.items()
  }
  return Timeline(buffers, by_tensor, traced.op_runs)


def _split_at_writes(buffer: Buffer) -> List[Buffer]:
  """Returns `buffer`, and one more buffer for each value written into it."""
  end, assigned_at = buffer.end, buffer.assigned_at
  readers = list(dict.fromkeys(buffer.readers))
  buffer.readers = []
  parts = [buffer]
  for i, reader in enumerate(readers):
    previous = parts[-1]
    previous.readers.append(reader)
    if buffer in reader.outputs and _may_have_written(reader, readers[i + 1 :]):
      part = Buffer(reader, buffer.device, buffer.size, reader.end)
      part.overwrites = previous
      part.end, part.assigned_at = max(end, reader.end), assigned_at
      previous.end = reader.end
      parts.append(part)
  return parts


def _may_have_written(op_run: OpRun, later_readers: Sequence[OpRun]) -> bool:
  """Whether the op may write, and no later reader takes the earlier value."""
  if op_types.may_alias_without_writing(op_run.type):
    return False
  downstream = {op_run}
  for reader in later_readers:
    if not downstream.isdisjoint(reader.parents):
      downstream.add(reader)
    elif reader.type not in op_types.ALIASES_FIRST_INPUT:
      return False
  return True
