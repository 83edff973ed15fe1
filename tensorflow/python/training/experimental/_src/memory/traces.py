"""Reads a traced run as buffers: who made each, who used it, and when."""

import collections
import math
import re
from typing import Dict, Iterable, List, NamedTuple, Optional, Tuple

from tensorflow.core.framework import step_stats_pb2
from tensorflow.core.protobuf import config_pb2

from ..base.aliases import Feeds, Session
from . import malloc

VARIABLE_OPS = ("VarHandleOp", "VariableV2", "Variable")
# Ops that run compiled code, whose buffers bypass the trace.
_XLA_OPS = ("_XlaRun", "XlaLaunch", "XlaLaunchV2")
_LABEL = re.compile(r" = (\w+)\((.*)")


class Step(NamedTuple):
  """One execution of an op; `end` is in microseconds."""

  name: str
  type: str
  end: float
  inputs: List["Buffer"]


class Buffer:
  """A block of a device's memory. Times are in microseconds.

  Attributes:
    maker: The step that allocated it, or else the first that yielded it.
    device: Whose memory it is.
    size: Its bytes.
    start: Minus infinity for a variable, a constant or a fed value.
    end: When it was freed; infinity if it outlived the run.
    adopted: When it took the place of a variable's buffer, if it did.
    readers: The steps that took it as an input.
    is_scratch: Whether its maker had it only for its own use.
  """

  def __init__(
    self, maker: Step, device: str, size: int, start: float = -math.inf
  ) -> None:
    self.maker = maker
    self.device = device
    self.size = size
    self.start = start
    self.end = math.inf
    self.adopted = math.inf
    self.readers: List[Step] = []
    self.is_scratch = False

  @property
  def is_new(self) -> bool:
    """Whether the run allocated it."""
    return self.start > -math.inf

  def shift(self, time: float) -> None:
    """Moves its own times, and those of its readers."""
    self.start += time
    self.end += time
    self.adopted += time
    self.readers = [step._replace(end=step.end + time) for step in self.readers]


class Timeline(NamedTuple):
  """A run's buffers, and the last that each tensor had, by its name."""

  found: List[Buffer]
  by_name: Dict[str, Optional[Buffer]]


def options() -> config_pb2.RunOptions:
  """Has a run traced. A full trace would start NVIDIA's profiler too."""
  return config_pb2.RunOptions(trace_level=config_pb2.RunOptions.SOFTWARE_TRACE)


def run(
  session: Session, fetches: object, feed_dict: Optional[Feeds]
) -> Tuple[object, config_pb2.RunMetadata]:
  """The results of one run, and its trace."""
  trace = config_pb2.RunMetadata()
  malloc.map_large_blocks()
  try:
    results = session.run(
      fetches, feed_dict=feed_dict, options=options(), run_metadata=trace
    )
  finally:
    malloc.keep_large_blocks()
  return results, trace


def ran_xla(trace: config_pb2.RunMetadata) -> bool:
  """Whether a trace lacks buffers, since XLA does not report its own."""
  return any(
    _parse(node)[0] in _XLA_OPS
    for device in trace.step_stats.dev_stats
    for node in device.node_stats
  )


def buffers(trace: config_pb2.RunMetadata) -> List[Buffer]:
  """Every buffer that the run allocated or read, by its maker's end."""
  return read(trace).found


def read(trace: config_pb2.RunMetadata) -> Timeline:
  nodes = [
    (device.device, node)
    for device in trace.step_stats.dev_stats
    for node in device.node_stats
  ]
  reader = _Reader()
  for device, node in sorted(nodes, key=lambda each: _end(each[1])):
    reader.add(device, node)
  return Timeline(reader.found, reader.by_name)


def held_at_peak(
  each: Iterable[Buffer], *, until_adopted: bool
) -> Tuple[float, List[Buffer]]:
  """The moment at which most bytes are held, and the buffers that are."""
  events = []
  for buffer in each:
    end = min(buffer.end, buffer.adopted) if until_adopted else buffer.end
    # Within one microsecond releases come first, but never ahead of the
    # allocation that they undo.
    release = (end, 0) if end > buffer.start else (buffer.start, 2)
    events += [((buffer.start, 1), 1, buffer), (release, -1, buffer)]
  events.sort(key=lambda event: event[0])
  total = most = count = 0
  for i, (_, sign, buffer) in enumerate(events, 1):
    total += sign * buffer.size
    if total > most:
      most, count = total, i
  signs: Dict[Buffer, int] = collections.Counter()
  for _, sign, buffer in events[:count]:
    signs[buffer] += sign
  moment = events[count - 1][0][0] if count else -math.inf
  return moment, [buffer for buffer, sign in signs.items() if sign]


class _Reader:
  """Follows buffers from op to op: by a tensor's name, or by its address."""

  def __init__(self) -> None:
    self.found: List[Buffer] = []
    self.by_name: Dict[str, Optional[Buffer]] = {}
    self._by_address: Dict[Tuple[str, int], Buffer] = {}

  def add(self, device: str, node: step_stats_pb2.NodeExecStats) -> None:
    kind, names = _parse(node)
    inputs = [self.by_name.get(x if ":" in x else x + ":0") for x in names]
    step = Step(node.node_name, kind, _end(node), list(filter(None, inputs)))
    for buffer in step.inputs:
      buffer.readers.append(step)
    new = _allocated(step, device, node)
    self.found += new
    unclaimed = sorted(new, key=lambda buffer: -buffer.end)
    for output in node.output:
      block = output.tensor_description.allocation_description
      size = max(block.requested_bytes, block.allocated_bytes)
      address = (device.partition("/device:")[0], block.ptr)
      known = self._by_address.get(address) if block.ptr else None
      fits = [b for b in unclaimed if block.requested_bytes <= b.size <= size]
      if fits and fits[0].end >= int(step.end):
        known = fits[0]
        unclaimed.remove(known)
      elif kind == "ReadVariableOp" and step.inputs:
        known = step.inputs[0]
        known.size = max(known.size, block.requested_bytes)
      elif _holds_its_own(step):
        known = self._lasting(step, device, block.requested_bytes)
      if known is not None and block.ptr:
        self._by_address[address] = known
      self.by_name[f"{node.node_name}:{output.slot}"] = known

    for buffer in unclaimed:
      buffer.is_scratch = buffer.end <= step.end

    if kind == "AssignVariableOp":
      adopted = [*inputs[1:2], *new]
    elif kind.startswith(("Assign", "Resource")):  # They copy on write.
      adopted = list(new if kind == "Assign" else unclaimed)
    else:
      adopted = []
    for buffer in filter(None, adopted):
      if buffer.is_new:
        buffer.adopted = min(buffer.adopted, step.end)

  def _lasting(self, step: Step, device: str, size: int) -> Buffer:
    """The buffer of a variable, a constant or a feed; a loop meets it again."""
    earlier = self.by_name.get(step.name + ":0")
    if earlier is not None and (earlier.device, earlier.size) == (device, size):
      return earlier
    is_handle = step.type == "VarHandleOp"
    self.found.append(Buffer(step, device, 0 if is_handle else size))
    return self.found[-1]


def is_feed(step: Step) -> bool:
  return step.name.startswith(("_arg_", "_recv_"))


def _holds_its_own(step: Step) -> bool:
  return is_feed(step) or step.type in ("Const", "HostConst", *VARIABLE_OPS)


def _parse(node: step_stats_pb2.NodeExecStats) -> Tuple[str, List[str]]:
  """The op's type, and the names of its inputs."""
  match = _LABEL.search(node.timeline_label)
  return (match[1], match[2].rstrip(")").split(", ")) if match else ("", [])


def _end(node: step_stats_pb2.NodeExecStats) -> float:
  return (node.all_start_nanos + node.op_end_rel_nanos) / 1000


def _allocated(
  step: Step, device: str, node: step_stats_pb2.NodeExecStats
) -> List[Buffer]:
  made: List[Buffer] = []
  for memory in node.memory:
    owner = _owner(device, memory.allocator_name)
    live = collections.defaultdict(list)
    for record in memory.allocation_records:
      time, size = record.alloc_micros, record.alloc_bytes
      if size > 0:
        made.append(Buffer(step, owner, size, time))
        live[size].append(made[-1])
      elif live[-size]:
        live[-size].pop().end = time
  return made


def _owner(device: str, allocator: str) -> str:
  """The device whose memory it is: an accelerator's ops use the host's too."""
  on_host = "cpu" in allocator.lower() or "host" in allocator.lower()
  if not on_host or "CPU:" in device:
    return device
  return device.partition("/device:")[0] + "/device:CPU:0"
