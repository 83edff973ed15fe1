"""Runs a session with tracing, and reads the trace as a `Timeline`."""

import collections
import contextlib
import math
import re
from typing import Dict, List, Optional, Sequence, Set, Tuple

from tensorflow.core.framework.node_def_pb2 import NodeDef
from tensorflow.core.framework.step_stats_pb2 import NodeExecStats, NodeOutput
from tensorflow.core.protobuf import config_pb2
from tensorflow.python.framework import dtypes

from ...compat.type_aliases import FeedDict, Graph, Session
from ...graph import name_scopes, op_types, tensor_sizes
from .. import heap_trimmer
from . import devices, timeline
from .timeline import Buffer, OpRun, Timeline

# A trace labels an op as "name = Type(input, input)".
_LABEL = re.compile(r" = (\w+)\((.*)")
# A trace leaves out the ops that receive a tensor from another device. But
# their readers name them, by the sender's name and a number.
_RECEIVED_NAME = re.compile(r"(.+?)(/_\d+|_[SG]\d+)+")


def make_run_options() -> config_pb2.RunOptions:
  """Returns options that trace a run, and do not start NVIDIA's profiler."""
  return config_pb2.RunOptions(trace_level=config_pb2.RunOptions.SOFTWARE_TRACE)


def run(
  session: Session,
  fetches: object,
  feed_dict: Optional[FeedDict],
  with_graphs: bool = False,
) -> Tuple[object, config_pb2.RunMetadata]:
  """Runs `fetches` once, and returns the results and the trace.

  `with_graphs` adds the graphs that the devices ran, constants included. Only
  those show the control inputs of the ops that oneDNN has replaced.
  """
  options = make_run_options()
  options.output_partition_graphs = with_graphs
  trace = config_pb2.RunMetadata()
  with contextlib.closing(heap_trimmer.HeapTrimmer()):
    results = session.run(
      fetches, feed_dict=feed_dict, options=options, run_metadata=trace
    )
  return results, trace


def ran_xla(trace: config_pb2.RunMetadata, graph: Optional[Graph]) -> bool:
  """Whether a trace lacks buffers, since XLA does not report its own."""
  compiled_calls = {
    op.name
    for op in (graph.get_operations() if graph else ())
    if op.type in op_types.RUNS_FUNCTION and is_marked_for_xla(op.node_def)
  }
  return any(
    _parse_label(node)[0] in op_types.RUNS_XLA
    or node.node_name in compiled_calls
    for _, node in _list_nodes(trace)
  )


def has_xla_clusters(trace: config_pb2.RunMetadata) -> bool:
  """Whether XLA ran, or will once it has seen the same shapes again."""
  types = {_parse_label(node)[0] for _, node in _list_nodes(trace)}
  return not types.isdisjoint({*op_types.RUNS_XLA, "_XlaCompile"})


def is_marked_for_xla(node: NodeDef) -> bool:
  marks = "_XlaCompile", "_XlaMustCompile"
  return any(mark in node.attr and node.attr[mark].b for mark in marks)


def find_op_devices(trace: config_pb2.RunMetadata) -> Dict[str, str]:
  """Returns the device that each op ran on, by the op's name."""
  return {node.node_name: device for device, node in _list_nodes(trace)}


def find_bfc_devices(trace: config_pb2.RunMetadata) -> Set[str]:
  """Returns the devices whose memory is a BFC allocator's, as a GPU's is."""
  return {
    device
    for device, node in _list_nodes(trace)
    for memory in node.memory
    if "bfc" in memory.allocator_name.lower()
    and _find_memory_owner(device, memory.allocator_name) == device
  }


def read_timeline(
  trace: config_pb2.RunMetadata, graph: Optional[Graph]
) -> Timeline:
  """Returns the buffers of a traced run of `graph`."""
  nodes = _list_nodes(trace)
  origin = min((node.all_start_micros for _, node in nodes), default=0)
  reader = _TraceReader(trace, graph, origin)
  for device, node in sorted(nodes, key=lambda x: _end_time(x[1], origin)):
    reader.add_node(device, node)
  return Timeline(reader.buffers, reader.by_tensor, reader.op_runs)


class _TraceReader:
  """Follows buffers from op to op, by a tensor's name or by its address.

  The public attributes are the fields of a `Timeline`.
  """

  def __init__(
    self, trace: config_pb2.RunMetadata, graph: Optional[Graph], origin: int
  ) -> None:
    self.buffers: List[Buffer] = []
    self.by_tensor: Dict[str, Optional[Buffer]] = {}
    self.op_runs: Dict[str, OpRun] = {}
    self._graph, self._origin = graph, origin
    self._node_defs = {
      node.name: node
      for partition in trace.partition_graphs
      for node in partition.node
    }
    self._nodes: Dict[str, NodeExecStats] = {}
    self._by_address: Dict[Tuple[str, int], Buffer] = {}

  def add_node(self, device: str, node: NodeExecStats) -> None:
    """Records one execution of an op. Call it in the order of their ends."""
    op_run, inputs = self._add_op_run(device, node)
    allocated = _read_allocations(op_run, device, node, self._origin)
    self.buffers += allocated
    non_outputs = sorted(allocated, key=lambda buffer: -buffer.end)
    for output in node.output:
      buffer = self._find_output_buffer(op_run, device, output, non_outputs)
      self.by_tensor[f"{op_run.name}:{output.slot}"] = buffer
      op_run.outputs.append(buffer)
    for buffer in non_outputs:
      buffer.is_scratch = buffer.end <= op_run.end

    if op_run.type == "AssignVariableOp":
      assigned = [*inputs[1:2], *allocated]
    elif op_run.type == "Assign":
      assigned = list(allocated)
    elif op_run.type.startswith(("Assign", "Resource")):  # They copy on write.
      assigned = list(non_outputs)
    else:
      assigned = []
    # A stand-in has no buffer of its own, which the new one would replace.
    for buffer in [] if name_scopes.is_stand_in(op_run.name) else assigned:
      if buffer is not None and buffer.is_temporary:
        buffer.assigned_at = min(buffer.assigned_at, op_run.end)

  def _add_op_run(
    self, device: str, node: NodeExecStats
  ) -> Tuple[OpRun, List[Optional[Buffer]]]:
    """Returns the new op run, and the buffer of each of its inputs, if any."""
    op_type, input_names = _parse_label(node)
    node_def = self._node_defs.get(node.node_name)
    if node_def is not None:
      input_names = list(node_def.input)
    inputs, parents = [], []
    for name in input_names:
      self._add_transfer(name, device, node.node_name)
      inputs.append(self.by_tensor.get(name if ":" in name else name + ":0"))
      parents.append(self.op_runs.get(name.lstrip("^").partition(":")[0]))
    end = _end_time(node, self._origin)
    op_run = OpRun(node.node_name, op_type, end, inputs, parents)
    if node_def is not None and op_type in op_types.ENTER:
      parallel_iterations = node_def.attr["parallel_iterations"].i
      op_run.loops = (*op_run.loops[:-1], parallel_iterations)
    self.op_runs[op_run.name], self._nodes[op_run.name] = op_run, node
    for buffer in op_run.inputs:
      buffer.readers.append(op_run)
      if buffer.is_received:
        buffer.end = max(buffer.end, math.inf if op_type == "_Retval" else end)
    return op_run, inputs

  def _find_output_buffer(
    self,
    op_run: OpRun,
    device: str,
    output: NodeOutput,
    unclaimed: List[Buffer],
  ) -> Optional[Buffer]:
    """Returns the buffer that an output lies in, if it is known.

    Args:
      op_run: The op that yielded the output.
      device: The device that the op ran on.
      output: The trace's description of the output.
      unclaimed: The op's allocations that are not known to be outputs, the
        longest-lived first. If one is this output, it is removed.
    """
    block = output.tensor_description.allocation_description
    requested = block.requested_bytes
    granted = max(requested, block.allocated_bytes)
    address = (device, block.ptr)
    buffer = self._by_address.get(address) if block.ptr else None
    candidates = [x for x in unclaimed if requested <= x.size <= granted]
    if candidates and candidates[0].end >= int(op_run.end):
      buffer = candidates[0]
      buffer.size = requested
      unclaimed.remove(buffer)
    elif op_run.type == "ReadVariableOp" and op_run.inputs:
      buffer = op_run.inputs[0]
      buffer.size = max(buffer.size, requested)
    elif _yields_persistent_buffer(op_run):
      buffer = self._add_persistent_buffer(op_run, device, requested)
    elif buffer not in op_run.inputs:
      buffer = _find_received_input(output, op_run.inputs) or buffer
    if buffer is not None and block.ptr:
      self._by_address[address] = buffer
    return buffer

  def _add_transfer(self, input_name: str, device: str, reader: str) -> None:
    """Adds the copy that `device` gets, if another device sends this input.

    Two CPUs of one process share the memory, and it counts on both.
    """
    is_control, name = input_name.startswith("^"), input_name.lstrip("^")
    match = None if name in self._nodes else _RECEIVED_NAME.fullmatch(name)
    sender = self.op_runs.get(match[1]) if match else None
    if sender is None:
      return
    if name in self.op_runs and self.op_runs[name].parents == [sender]:
      return  # An earlier reader has received it.
    sent = None if is_control else self._find_sent_output(sender.name, reader)
    source = sent and self.by_tensor.get(f"{sender.name}:{sent.slot}")
    receive = OpRun(name, timeline.RECEIVE, sender.end, [source], [sender])
    self.op_runs[name] = receive
    for buffer in receive.inputs:
      buffer.readers.append(receive)
    if sent is not None:
      copy = Buffer(receive, device, _tensor_bytes(sent), receive.end)
      copy.end = receive.end  # Each reader extends it.
      self.by_tensor[name + ":0"] = copy
      receive.outputs.append(copy)
      self.buffers.append(copy)

  def _find_sent_output(self, sender: str, reader: str) -> Optional[NodeOutput]:
    """Returns the output of `sender` that `reader` takes, or the largest."""
    outputs = list(self._nodes[sender].output)
    if len(outputs) > 1 and self._graph is not None:
      # The graph lacks a reader that Grappler has made.
      with contextlib.suppress(KeyError, ValueError):
        inputs = self._graph.get_operation_by_name(reader).inputs
        input_names = {tensor.name for tensor in inputs}
        taken = [x for x in outputs if f"{sender}:{x.slot}" in input_names]
        outputs = taken or outputs
    return max(outputs, key=_tensor_bytes, default=None)

  def _add_persistent_buffer(
    self, op_run: OpRun, device: str, size: int
  ) -> Buffer:
    """Returns the buffer of a variable, a constant or a fed value."""
    earlier = self.by_tensor.get(op_run.name + ":0")
    if earlier is not None and (earlier.device, earlier.size) == (device, size):
      return earlier  # A loop has run the op again.
    # A resource variable gets its size from the first op that reads it.
    buffer = Buffer(op_run, device, 0 if op_run.type == "VarHandleOp" else size)
    self.buffers.append(buffer)
    return buffer


def _list_nodes(
  trace: config_pb2.RunMetadata,
) -> List[Tuple[str, NodeExecStats]]:
  """Returns a (device, record) pair for each execution of an op."""
  return [
    (stats.device, node)
    for stats in trace.step_stats.dev_stats
    for node in stats.node_stats
  ]


def _yields_persistent_buffer(op_run: OpRun) -> bool:
  return (
    op_run.is_feed
    or op_run.type in op_types.CONSTANT
    or op_run.type in op_types.VARIABLE
  )


def _parse_label(node: NodeExecStats) -> Tuple[str, List[str]]:
  """Returns the op's type, and the names of its inputs."""
  match = _LABEL.search(node.timeline_label)
  return (match[1], match[2].rstrip(")").split(", ")) if match else ("", [])


def _end_time(node: NodeExecStats, origin: int) -> float:
  return (node.all_start_nanos + node.op_end_rel_nanos - 1000 * origin) / 1000


def _tensor_bytes(output: NodeOutput) -> int:
  """Returns the size of the tensor itself, which may be a slice of a buffer."""
  tensor = output.tensor_description
  buffer_bytes = tensor.allocation_description.requested_bytes
  if not buffer_bytes:  # It is empty, or of a branch that was not taken.
    return 0
  num_elements = 1
  for dim in tensor.shape.dim:
    num_elements *= dim.size
  dtype = dtypes.as_dtype(tensor.dtype)
  return min(tensor_sizes.num_bytes(num_elements, dtype), buffer_bytes)


def _find_received_input(
  output: NodeOutput, inputs: Sequence[Buffer]
) -> Optional[Buffer]:
  """Returns the received input that an output with no allocation lies in."""
  copies = [
    x for x in inputs if x.is_received and x.size >= _tensor_bytes(output)
  ]
  return min(copies, key=lambda buffer: buffer.size, default=None)


def _read_allocations(
  op_run: OpRun, device: str, node: NodeExecStats, origin: int
) -> List[Buffer]:
  """Returns the buffers that an op allocated, with their times."""
  buffers: List[Buffer] = []
  for memory in node.memory:
    owner = _find_memory_owner(device, memory.allocator_name)
    # A release is recorded as a negative size, with no address.
    live_by_size = collections.defaultdict(list)
    for record in memory.allocation_records:
      time, size = record.alloc_micros - origin, record.alloc_bytes
      if size > 0:
        buffers.append(Buffer(op_run, owner, size, time))
        live_by_size[size].append(buffers[-1])
      elif live_by_size[-size]:
        live_by_size[-size].pop().end = time
  return buffers


def _find_memory_owner(device: str, allocator: str) -> str:
  """Returns the allocator's device: a GPU's ops use the host's memory too."""
  is_on_host = "cpu" in allocator.lower() or "host" in allocator.lower()
  if not is_on_host or devices.is_cpu(device):
    return device
  return device.partition("/device:")[0] + "/device:CPU:0"
