"""The buffers that ops would allocate, from their shapes and with no run."""

import re
from typing import Callable, Dict, List, Mapping, Optional, Sequence, Tuple

from tensorflow.python.framework import dtypes

from ...compat import tf_graphs
from ...compat.type_aliases import Operation, Tensor
from ...graph import op_types, traversal, variable_access
from . import devices, in_place, schedules, traces

# The microseconds that an op is taken to last: next to none, beside a trace's.
TICK = 2.0**-10

_RESIDENT = ("Const", "Placeholder", "ReadVariableOp", *traces.VARIABLE_OPS)
# Other ops take over an input of about their output's size, if they are last.
_NEVER_IN_PLACE = re.compile(
  r"MatMul|Conv|Einsum|Transpose|Concat|Gather|Segment|Tile|Pad|Cast|Like"
)


def static_size(tensor: Tensor) -> int:
  """The bytes of `tensor`, or 0 if only a run can tell."""
  has_numbers = tensor.dtype not in (dtypes.variant, dtypes.resource)
  return has_numbers * (tensor.shape.num_elements() or 0) * tensor.dtype.size


def at_once(
  order: Sequence[Operation], earliest: Callable[[Operation], float]
) -> Dict[Operation, float]:
  """When each op runs, if all do as soon as they can: the fullest schedule.

  Args:
    order: The ops, parents first.
    earliest: For these and their parents, a time before which none runs.
  """
  times: Dict[Operation, float] = {}
  for op in order:
    above = (
      times[p] if p in times else earliest(p) for p in traversal.parents(op)
    )
    times[op] = max([earliest(op), *above]) + TICK
  return times


def buffers(
  times: Mapping[Operation, float],
  size_of: Callable[[Tensor], int],
  placer: devices.Placer,
  given: Optional[traces.Timeline] = None,
  kind: Optional[str] = None,
) -> traces.Timeline:
  """The new buffers of a schedule.

  Args:
    times: When each op runs, parents first.
    size_of: The bytes of a tensor.
    placer: Tells each op's device.
    given: The buffers of some inputs, which last till used, and the steps of
      some parents.
    kind: The type of each step, if not that of its op.
  """
  held = dict(given.by_name) if given else {}
  steps = dict(given.steps) if given else {}
  copies: Dict[Tuple[traces.Buffer, str], traces.Buffer] = {}
  found: List[Optional[traces.Buffer]] = []

  def on(device: str, x: Tensor, time: float) -> Optional[traces.Buffer]:
    buffer = held.get(x.name)
    if buffer is None or buffer.device == device:
      return buffer
    if (buffer, device) not in copies:
      sender = steps.get(x.op.name, buffer.maker)
      step = traces.Step(x.op.name, traces.RECEIVE, time, [buffer], [sender])
      copy = traces.Buffer(step, device, buffer.size, time)
      copy.end, copies[buffer, device] = time, copy
      buffer.end = max(buffer.end, time + TICK / 2)
      buffer.readers.append(step)
      found.append(copy)
    return copies[buffer, device]

  for op, time in times.items():
    parents = [steps.get(parent.name) for parent in traversal.parents(op)]
    if op.type in op_types.SHAPE_OPS:  # They run as soon as they can.
      steps[op.name] = traces.Step(op.name, kind or op.type, time, [], parents)
      continue
    device = placer.device_of(op)
    inputs = [on(device, x, time) for x in op.inputs]
    parents += [b.maker for b in inputs if b is not None and b.is_received]
    step = traces.Step(op.name, kind or op.type, time, inputs, parents)
    steps[op.name] = step
    outputs = []
    for tensor in op.outputs:
      source = _source(tensor)
      if source is not None:
        held[tensor.name] = inputs[source]
      elif op.type not in _RESIDENT and not variable_access.is_reference(
        tensor
      ):
        held[tensor.name] = _new(step, device, size_of(tensor))
        outputs.append(held[tensor.name])
    found += outputs
    found += [_new(step, device, size) for size in _scratch(op, placer)]
    if op.type == "AssignVariableOp" and inputs[1] is not None:
      # Nothing need wait for it, so the next ops may come first.
      inputs[1].adopted = min(inputs[1].adopted, time + 2 * TICK)
    for buffer in step.inputs:
      heir = None if _NEVER_IN_PLACE.search(op.type) else _heir(buffer, outputs)
      if heir is not None:
        heir.reuses = buffer
      buffer.end = max(buffer.end, time if heir else time + TICK / 2)
      buffer.readers.append(step)
  return traces.Timeline(list(filter(None, found)), held, steps)


def _heir(
  buffer: traces.Buffer, outputs: Sequence[Optional[traces.Buffer]]
) -> Optional[traces.Buffer]:
  """The output that can take the place of this input, if any."""
  for output in filter(None, outputs):
    if 0.99 * buffer.size <= output.size <= buffer.size:
      return output
  return None


def _new(step: traces.Step, device: str, size: int) -> Optional[traces.Buffer]:
  if not size:
    return None
  buffer = traces.Buffer(step, device, size, step.end)
  buffer.end = step.end + TICK / 2
  return buffer


def _source(tensor: Tensor) -> Optional[int]:
  """The index of the input whose buffer `tensor` is, if any."""
  op = tensor.op
  if op.type in ("IdentityN", "StatelessWhile", "While"):
    return tensor.value_index
  is_idle_cast = op.type == "Cast" and op.inputs[0].dtype == tensor.dtype
  return 0 if is_idle_cast or in_place.VIEWS.fullmatch(op.type) else None


def _scratch(op: Operation, placer: devices.Placer) -> List[int]:
  """The sizes of the most that a branch of `op` holds, if it is an `If`."""
  peaks: List[List[int]] = [[]]
  for branch in tf_graphs.branch_graphs(op):
    order = traversal.topological_order(set(branch.get_operations()))
    each = buffers(at_once(order, lambda _: 0), static_size, placer.only(op))
    peaks.append(
      [buffer.size for buffer in schedules.Orders(each.found).worst()]
    )
  return max(peaks, key=sum)
