"""Reads a traced run as buffers: who made each, who used it, and when."""

import collections
import contextlib
import math
import re
from typing import (
  Dict,
  Iterable,
  List,
  NamedTuple,
  Optional,
  Sequence,
  Set,
  Tuple,
)

from tensorflow.core.framework import step_stats_pb2
from tensorflow.core.protobuf import config_pb2
from tensorflow.python.framework import dtypes

from ...compat.type_aliases import FeedDict, Graph, Session
from . import malloc

VARIABLE_OPS = ("VarHandleOp", "VariableV2", "Variable")
# Ops that run compiled code, whose buffers bypass the trace.
_XLA_OPS = ("_XlaRun", "XlaLaunch", "XlaLaunchV2")
ENTERS, EXITS = ("Enter", "RefEnter"), ("Exit", "RefExit")
_LABEL = re.compile(r" = (\w+)\((.*)")
# The type of a step that brings a tensor from another device. A trace leaves
# such ops out, but their readers name them: the sender's name and a number.
RECEIVE = "_Recv"
_RECEIVED = re.compile(r"(.+?)(/_\d+|_[SG]\d+)+")


class Step:
  """One execution of an op.

  Attributes:
    name: The op's name.
    type: The op's type.
    end: When it finished, in microseconds since the run began.
    inputs: The buffers that it read.
    outputs: The buffers that it yielded, in a traced run.
    parents: The steps that it waited for, by data or control edges.
    loops: The `parallel_iterations` of each loop around it, or 1 if that is
      not known. A called function counts as a loop.
  """

  def __init__(
    self,
    name: str,
    kind: str,
    end: float,
    inputs: Iterable[Optional["Buffer"]] = (),
    parents: Iterable[Optional["Step"]] = (),
  ) -> None:
    self.name = name
    self.type = kind
    self.end = end
    self.inputs = [buffer for buffer in inputs if buffer is not None]
    self.outputs: List[Optional[Buffer]] = []
    self.parents = [step for step in parents if step is not None]
    self.loops: Tuple[int, ...] = max(
      (step.loops for step in self.parents), key=len, default=()
    )
    if kind in EXITS:
      self.loops = self.loops[:-1]
    elif kind in ENTERS or (kind == "_Arg" and not is_feed(self)):
      self.loops += (1,)

  @property
  def overlap(self) -> int:
    """How many turns of a loop around it may run at once."""
    return max(self.loops, default=1)


class Buffer:
  """A block of a device's memory. Times are in microseconds.

  Attributes:
    maker: The step that allocated it, or else the first that yielded it.
    device: Whose memory it is.
    size: The bytes that were asked for. Of scratch space, a trace tells only
      those that the allocator gave.
    start: Minus infinity for a variable, a constant or a fed value.
    end: When it was freed; infinity if it outlived the run.
    adopted: When it took the place of a variable's buffer, if it did.
    readers: The steps that took it as an input.
    is_scratch: Whether its maker had it only for its own use.
    reuses: The input whose memory its maker took over, if it is listed apart.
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
    self.reuses: Optional[Buffer] = None

  @property
  def is_new(self) -> bool:
    """Whether the run allocated it."""
    return self.start > -math.inf

  @property
  def is_received(self) -> bool:
    """Whether it is the copy of a tensor of another device."""
    return self.maker.type == RECEIVE


class Timeline(NamedTuple):
  """A run's buffers.

  Attributes:
    found: Every buffer that the run allocated or read, by its maker's end.
    by_name: The last buffer that each tensor had.
    steps: The last execution of each op, by its name.
  """

  found: List[Buffer]
  by_name: Dict[str, Optional[Buffer]]
  steps: Dict[str, Step]


def options() -> config_pb2.RunOptions:
  """Has a run traced. A full trace would start NVIDIA's profiler too."""
  return config_pb2.RunOptions(trace_level=config_pb2.RunOptions.SOFTWARE_TRACE)


def run(
  session: Session,
  fetches: object,
  feed_dict: Optional[FeedDict],
  with_graphs: bool = False,
) -> Tuple[object, config_pb2.RunMetadata]:
  """The results of one run, and its trace.

  `with_graphs` adds the graphs that the devices ran, constants included. Only
  those show the control inputs of the ops that oneDNN has replaced.
  """
  wanted = options()
  wanted.output_partition_graphs = with_graphs
  trace = config_pb2.RunMetadata()
  malloc.map_large_blocks()
  try:
    results = session.run(
      fetches, feed_dict=feed_dict, options=wanted, run_metadata=trace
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


def read(trace: config_pb2.RunMetadata, graph: Optional[Graph]) -> Timeline:
  nodes = [
    (device.device, node)
    for device in trace.step_stats.dev_stats
    for node in device.node_stats
  ]
  origin = min((node.all_start_micros for _, node in nodes), default=0)
  reader = _Reader(trace, graph, origin)
  for device, node in sorted(nodes, key=lambda each: _end(each[1], origin)):
    reader.add(device, node)
  return Timeline(reader.found, reader.by_name, reader.steps)


def op_devices(trace: config_pb2.RunMetadata) -> Dict[str, str]:
  """The device that each op ran on, by the op's name."""
  return {
    node.node_name: device.device
    for device in trace.step_stats.dev_stats
    for node in device.node_stats
  }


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

  def __init__(
    self, trace: config_pb2.RunMetadata, graph: Optional[Graph], origin: int
  ) -> None:
    self.found: List[Buffer] = []
    self.by_name: Dict[str, Optional[Buffer]] = {}
    self.steps: Dict[str, Step] = {}
    self._graph, self._origin = graph, origin
    self._definitions = {
      node.name: node
      for partition in trace.partition_graphs
      for node in partition.node
    }
    self._nodes: Dict[str, step_stats_pb2.NodeExecStats] = {}
    self._by_address: Dict[Tuple[str, int], Buffer] = {}

  def add(self, device: str, node: step_stats_pb2.NodeExecStats) -> None:
    kind, names = _parse(node)
    definition = self._definitions.get(node.node_name)
    if definition is not None:
      names = list(definition.input)
    for name in names:
      self._receive(name, device, node.node_name)
    inputs = [self.by_name.get(x if ":" in x else x + ":0") for x in names]
    parents = [self.steps.get(x.lstrip("^").partition(":")[0]) for x in names]
    step = Step(node.node_name, kind, _end(node, self._origin), inputs, parents)
    if definition is not None and kind in ENTERS:
      step.loops = (*step.loops[:-1], definition.attr["parallel_iterations"].i)
    self.steps[step.name], self._nodes[step.name] = step, node
    for buffer in step.inputs:
      buffer.readers.append(step)
      if buffer.is_received:
        buffer.end = max(
          buffer.end, math.inf if kind == "_Retval" else step.end
        )
    new = _allocated(step, device, node, self._origin)
    self.found += new
    unclaimed = sorted(new, key=lambda buffer: -buffer.end)
    for output in node.output:
      block = output.tensor_description.allocation_description
      size = max(block.requested_bytes, block.allocated_bytes)
      address = (device, block.ptr)
      known = self._by_address.get(address) if block.ptr else None
      fits = [b for b in unclaimed if block.requested_bytes <= b.size <= size]
      if fits and fits[0].end >= int(step.end):
        known = fits[0]
        known.size = block.requested_bytes
        unclaimed.remove(known)
      elif kind == "ReadVariableOp" and step.inputs:
        known = step.inputs[0]
        known.size = max(known.size, block.requested_bytes)
      elif _holds_its_own(step):
        known = self._lasting(step, device, block.requested_bytes)
      elif known not in step.inputs:
        known = _received_behind(output, step.inputs) or known
      if known is not None and block.ptr:
        self._by_address[address] = known
      self.by_name[f"{node.node_name}:{output.slot}"] = known
      step.outputs.append(known)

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

  def _receive(self, name: str, device: str, reader: str) -> None:
    """Adds the copy that `device` gets, if another device sends this input.

    Two CPUs of one process share the memory, and it counts on both.
    """
    is_control, name = name.startswith("^"), name.lstrip("^")
    match = None if name in self._nodes else _RECEIVED.fullmatch(name)
    sender = self.steps.get(match[1]) if match else None
    if sender is None:
      return
    if name in self.steps and self.steps[name].parents == [sender]:
      return  # An earlier reader got it.
    sent = None if is_control else self._sent(sender.name, reader)
    source = sent and self.by_name.get(f"{sender.name}:{sent.slot}")
    step = Step(name, RECEIVE, sender.end, [source], [sender])
    self.steps[name] = step
    for buffer in step.inputs:
      buffer.readers.append(step)
    if sent is not None:
      copy = Buffer(step, device, _bytes_of(sent), step.end)
      copy.end = step.end  # Each reader extends it.
      self.by_name[name + ":0"] = copy
      step.outputs.append(copy)
      self.found.append(copy)

  def _sent(
    self, sender: str, reader: str
  ) -> Optional[step_stats_pb2.NodeOutput]:
    """The output that the graph has `reader` take, or else the largest."""
    outputs = list(self._nodes[sender].output)
    if outputs[1:] and self._graph is not None:
      with contextlib.suppress(KeyError, ValueError):  # Grappler has made it.
        taken = {
          x.name for x in self._graph.get_operation_by_name(reader).inputs
        }
        outputs = [
          x for x in outputs if f"{sender}:{x.slot}" in taken
        ] or outputs
    return max(outputs, key=_bytes_of, default=None)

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


def _end(node: step_stats_pb2.NodeExecStats, origin: int) -> float:
  return (node.all_start_nanos + node.op_end_rel_nanos - 1000 * origin) / 1000


def _bytes_of(output: step_stats_pb2.NodeOutput) -> int:
  """The size of the tensor itself, which may be a slice of its buffer."""
  tensor = output.tensor_description
  whole = tensor.allocation_description.requested_bytes
  if not whole:  # It is empty, or of a branch that was not taken.
    return 0
  size = dtypes.as_dtype(tensor.dtype).size
  for dim in tensor.shape.dim:
    size *= dim.size
  return min(size, whole)


def _received_behind(
  output: step_stats_pb2.NodeOutput, inputs: Sequence[Buffer]
) -> Optional[Buffer]:
  """The received input that an output with no allocation of its own lies in."""
  copies = [b for b in inputs if b.is_received and b.size >= _bytes_of(output)]
  return min(copies, key=lambda buffer: buffer.size, default=None)


def _allocated(
  step: Step, device: str, node: step_stats_pb2.NodeExecStats, origin: int
) -> List[Buffer]:
  made: List[Buffer] = []
  for memory in node.memory:
    owner = _owner(device, memory.allocator_name)
    live = collections.defaultdict(list)
    for record in memory.allocation_records:
      time, size = record.alloc_micros - origin, record.alloc_bytes
      if size > 0:
        made.append(Buffer(step, owner, size, time))
        live[size].append(made[-1])
      elif live[-size]:
        live[-size].pop().end = time
  return made


def pooled_devices(trace: config_pb2.RunMetadata) -> Set[str]:
  """The devices whose memory is a BFC allocator's pool, as a GPU's is."""
  return {
    device.device
    for device in trace.step_stats.dev_stats
    for node in device.node_stats
    for memory in node.memory
    if "bfc" in memory.allocator_name.lower()
    and _owner(device.device, memory.allocator_name) == device.device
  }


def _owner(device: str, allocator: str) -> str:
  """The device whose memory it is: an accelerator's ops use the host's too."""
  on_host = "cpu" in allocator.lower() or "host" in allocator.lower()
  if not on_host or "CPU:" in device:
    return device
  return device.partition("/device:")[0] + "/device:CPU:0"
