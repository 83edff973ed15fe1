"""Works out buffers from the graph alone, where no trace shows them.

`simulate` gives the temporaries of ops that must not run, or not yet.
`add_persistent_buffers` gives the memory that a Session holds between runs.
"""

import math
from typing import (
  Callable,
  Dict,
  Hashable,
  List,
  Mapping,
  Optional,
  Sequence,
  Tuple,
)

from tensorflow.python.framework import dtypes, tensor_shape

from ...compat import tf_graphs
from ...compat.type_aliases import Graph, Operation, Tensor
from ...graph import (
  fills,
  name_scopes,
  op_types,
  tensor_sizes,
  traversal,
  variable_access,
)
from . import devices, schedules, timeline
from .timeline import Buffer, OpRun, Timeline

# The microseconds that a simulated op lasts: next to none, beside a real op's.
OP_DURATION = 2.0**-10


def static_bytes(tensor: Tensor) -> int:
  """Returns the bytes of `tensor`, or 0 if only a run can tell."""
  return tensor_sizes.static_bytes(tensor.shape, tensor.dtype)


def schedule_earliest(
  order: Sequence[Operation], not_before: Callable[[Operation], float]
) -> Dict[Operation, float]:
  """Returns when each op runs if all run as soon as they can.

  This schedule keeps the most buffers alive at once.

  Args:
    order: The ops, parents first.
    not_before: Maps each op, and each parent of one, to its earliest time.
  """
  times: Dict[Operation, float] = {}
  for op in order:
    parent_times = (
      times[parent] if parent in times else not_before(parent)
      for parent in traversal.parents(op)
    )
    times[op] = max([not_before(op), *parent_times]) + OP_DURATION
  return times


def simulate(
  times: Mapping[Operation, float],
  bytes_of: Callable[[Tensor], int],
  placer: devices.Placer,
  earlier: Optional[Timeline] = None,
  op_type: Optional[str] = None,
) -> Timeline:
  """Returns the temporaries that ops would allocate under a schedule.

  Args:
    times: When each op runs, parents first.
    bytes_of: Maps a tensor to its size.
    placer: Tells each op's device.
    earlier: The buffers of some inputs, and the op runs of some parents. Those
      buffers are changed to last until their readers here have run.
    op_type: The type to give every `OpRun`, instead of its op's.
  """
  simulator = _Simulator(bytes_of, placer, earlier or Timeline([], {}, {}))
  for op, time in times.items():
    simulator.run_op(op, op_type or op.type, time)
  return Timeline(simulator.buffers, simulator.by_tensor, simulator.op_runs)


class _Simulator:
  """Builds the fields of a `Timeline`, one op at a time."""

  def __init__(
    self,
    bytes_of: Callable[[Tensor], int],
    placer: devices.Placer,
    earlier: Timeline,
  ) -> None:
    self.buffers: List[Buffer] = []
    self.by_tensor = dict(earlier.by_tensor)
    self.op_runs = dict(earlier.op_runs)
    self._bytes_of, self._placer = bytes_of, placer
    self._received: Dict[Tuple[Buffer, str], Buffer] = {}

  def run_op(self, op: Operation, op_type: str, time: float) -> None:
    parents = [self.op_runs.get(x.name) for x in traversal.parents(op)]
    if op.type in op_types.SHAPE_OPS:  # They run at once, and hold no input.
      self.op_runs[op.name] = OpRun(op.name, op_type, time, [], parents)
      return
    device = self._placer.device_of(op)
    inputs = [self._bring_to_device(x, device, time) for x in op.inputs]
    parents += [x.producer for x in inputs if x is not None and x.is_received]
    op_run = OpRun(op.name, op_type, time, inputs, parents)
    self.op_runs[op.name] = op_run

    outputs = []
    for tensor in op.outputs:
      aliased_index = _find_aliased_input(tensor)
      if aliased_index is not None:
        self.by_tensor[tensor.name] = inputs[aliased_index]
      elif not _is_persistent(tensor):
        output = self._allocate(op_run, device, self._bytes_of(tensor))
        self.by_tensor[tensor.name] = output
        if output is not None:
          outputs.append(output)
    for size in _estimate_branch_temporaries(op, self._placer):
      self._allocate(op_run, device, size)

    is_kept = not name_scopes.is_stand_in(op.name)
    if op.type == "AssignVariableOp" and inputs[1] is not None and is_kept:
      # Nothing need wait for the assignment, so the next ops may come first.
      inputs[1].assigned_at = min(inputs[1].assigned_at, time + 2 * OP_DURATION)
    for buffer in op_run.inputs:
      buffer.readers.append(op_run)
      output = _find_in_place_output(op, buffer, outputs)
      if output is None:
        buffer.end = max(buffer.end, time + OP_DURATION / 2)
      else:
        output.overwrites = buffer
        buffer.end = max(buffer.end, time)

  def _allocate(
    self, producer: OpRun, device: str, size: int
  ) -> Optional[Buffer]:
    if not size:
      return None
    buffer = Buffer(producer, device, size, producer.end)
    buffer.end = producer.end + OP_DURATION / 2
    self.buffers.append(buffer)
    return buffer

  def _bring_to_device(
    self, tensor: Tensor, device: str, time: float
  ) -> Optional[Buffer]:
    """Returns the tensor's buffer, or the copy of it that `device` receives."""
    buffer = self.by_tensor.get(tensor.name)
    if buffer is None or buffer.device == device:
      return buffer
    if (buffer, device) not in self._received:
      name = tensor.op.name
      sender = self.op_runs.get(name, buffer.producer)
      receive = OpRun(name, timeline.RECEIVE, time, [buffer], [sender])
      buffer.end = max(buffer.end, time + OP_DURATION / 2)
      buffer.readers.append(receive)
      copy = Buffer(receive, device, buffer.size, time)
      copy.end = time  # Each reader extends it.
      self._received[buffer, device] = copy
      self.buffers.append(copy)
    return self._received[buffer, device]


def _is_persistent(tensor: Tensor) -> bool:
  is_reference = variable_access.is_reference(tensor)
  return is_reference or tensor.op.type in op_types.PERSISTENT_OUTPUT


def _find_aliased_input(tensor: Tensor) -> Optional[int]:
  """Returns the index of the input whose buffer `tensor` shares, if any."""
  op = tensor.op
  if op.type in op_types.FORWARDS_EACH_INPUT:
    return tensor.value_index
  is_idle_cast = op.type == "Cast" and op.inputs[0].dtype == tensor.dtype
  return 0 if is_idle_cast or op.type in op_types.ALIASES_FIRST_INPUT else None


def _find_in_place_output(
  op: Operation, input_buffer: Buffer, outputs: Sequence[Buffer]
) -> Optional[Buffer]:
  """Returns the output that takes over the input, if `op` reads that last."""
  if op_types.may_overwrite_input(op.type):
    for output in outputs:
      if 0.99 * input_buffer.size <= output.size <= input_buffer.size:
        return output
  return None


def _estimate_branch_temporaries(
  op: Operation, placer: devices.Placer
) -> List[int]:
  """Returns the buffer sizes at the peak of an `If`'s fullest branch."""
  peaks = []
  for branch in tf_graphs.branch_graphs(op):
    order = traversal.topological_order(set(branch.get_operations()))
    times = schedule_earliest(order, lambda _: 0)
    buffers = simulate(times, static_bytes, placer.for_branches_of(op)).buffers
    peaks.append([x.size for x in schedules.Schedules(buffers).worst_peak()])
  return max(peaks, key=sum, default=[])


def add_persistent_buffers(
  buffers: List[Buffer], graph: Graph, placer: devices.Placer
) -> List[Buffer]:
  """Returns `buffers`, with the untouched variables and the initial values.

  An initial value that is a constant, as a stock optimizer's slots have, stays
  in the Session that has run the initializer.

  Args:
    buffers: The buffers of a run. Those of variables are given their static
      size. A variable that has none counts as large as the run read it.
    graph: The graph that ran.
    placer: Tells the devices of the variables that the run did not touch.
  """
  touched = {
    buffer.producer.name: buffer
    for buffer in buffers
    if buffer.producer.type in op_types.VARIABLE
  }
  untouched = []
  initial_values: Dict[Hashable, Buffer] = {}
  for op in graph.get_operations():
    if op.type not in op_types.VARIABLE:
      continue
    buffer = touched.get(op.name)
    if name_scopes.is_stand_in(op.name):  # Its values count as temporaries.
      if buffer is not None:
        buffer.size = 0
      continue
    if buffer is None:
      producer = OpRun(op.name, op.type, -math.inf)
      buffer = Buffer(producer, placer.device_of(op), 0)
      untouched.append(buffer)
    buffer.size = max(buffer.size, _variable_bytes(op))
    key = _identify_initial_constant(op)
    if key is not None:
      producer = OpRun(op.name, timeline.INITIAL_VALUE, -math.inf)
      initial_values[key] = Buffer(producer, buffer.device, buffer.size)
  return [*untouched, *initial_values.values(), *buffers]


def _identify_initial_constant(variable_op: Operation) -> Optional[Hashable]:
  """Returns a key for the variable's initial value, if that is a constant.

  Constants that Grappler merges into one have the same key.
  """
  for op in variable_op.outputs[0].consumers():
    if op.name == variable_op.name + "/Assign":
      value = op.inputs[1]
      fill_value = fills.uniform_value(value)
      if fill_value is not None:
        placement = value.device, *value.op.colocation_groups()
        return fill_value, value.dtype, str(value.shape), placement
      is_large = tensor_sizes.is_large(value.shape, value.dtype)
      if value.op.type == "Const" and is_large:
        return value.name
  return None


def _variable_bytes(variable_op: Operation) -> int:
  """Returns the bytes of a variable, or 0 if it has no static size."""
  dtype = dtypes.as_dtype(variable_op.get_attr("dtype"))
  if dtype == dtypes.string:
    return 0
  shape = tensor_shape.TensorShape(variable_op.get_attr("shape"))
  return tensor_sizes.static_bytes(shape, dtype)
