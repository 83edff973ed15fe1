"""The buffers that ops would allocate, from their shapes and with no run."""

import re
from typing import Callable, Dict, List, Mapping, Optional, Sequence

from tensorflow.python.framework import dtypes

from ..base import tf_graphs
from ..base.aliases import Operation, Tensor
from ..graph import ancestry, writes
from . import residents, traces

# The microseconds that an op is taken to last: next to none, beside a trace's.
TICK = 2.0**-10

# Each output is the buffer of the first input.
_VIEWS = re.compile(
  r"(Ref)?(Bitcast|EnsureShape|Enter|Exit|ExpandDims|Identity|Inplace.*|Merge"
  r"|NextIteration|PlaceholderWithDefault|PreventGradient|Reshape|Squeeze"
  r"|StopGradient|Switch)"
)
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
      times[p] if p in times else earliest(p) for p in ancestry.parents(op)
    )
    times[op] = max([earliest(op), *above]) + TICK
  return times


def buffers(
  times: Mapping[Operation, float],
  size_of: Callable[[Tensor], int],
  devices: List[str],
  given: Mapping[str, Optional[traces.Buffer]],
  kind: Optional[str] = None,
) -> traces.Timeline:
  """The new buffers of a schedule.

  Args:
    times: When each op runs, parents first.
    size_of: The bytes of a tensor.
    devices: Those of the session.
    given: The buffers of some inputs, by tensor name. They last till used.
    kind: The type of each step, if not that of its op.
  """
  held: Dict[str, Optional[traces.Buffer]] = dict(given)
  found = []
  for op, time in times.items():
    if op.type in ancestry.SHAPE_READERS:  # They run as soon as they can.
      continue
    inputs = [held.get(x.name) for x in op.inputs]
    step = traces.Step(
      op.name, kind or op.type, time, list(filter(None, inputs))
    )
    device = residents.placed(op.device, devices)
    sizes = [_scratch(op, devices)]
    for tensor in op.outputs:
      source = _source(tensor)
      if source is not None:
        held[tensor.name] = inputs[source]
      elif op.type not in _RESIDENT and not writes.is_reference(tensor):
        sizes.append(size_of(tensor))
        held[tensor.name] = _new(step, device, sizes[-1])
        found.append(held[tensor.name])
    found.append(_new(step, device, sizes[0]))
    if op.type == "AssignVariableOp" and inputs[1] is not None:
      # Nothing need wait for it, so the next ops may come first.
      inputs[1].adopted = min(inputs[1].adopted, time + 2 * TICK)
    for buffer in step.inputs:
      fits = any(0.99 * buffer.size <= n <= buffer.size for n in sizes[1:])
      in_place = fits and not _NEVER_IN_PLACE.search(op.type)
      buffer.end = max(buffer.end, time if in_place else time + TICK / 2)
      buffer.readers.append(step)
  return traces.Timeline(list(filter(None, found)), held)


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
  return 0 if is_idle_cast or _VIEWS.fullmatch(op.type) else None


def _scratch(op: Operation, devices: List[str]) -> int:
  """The most that a branch of `op` holds, if it is an `If`."""
  peaks = [0]
  for branch in tf_graphs.branches(op):
    order = ancestry.in_order(set(branch.get_operations()))
    each = buffers(at_once(order, lambda _: 0), static_size, devices, {})
    _, held = traces.held_at_peak(each.found, until_adopted=True)
    peaks.append(sum(buffer.size for buffer in held))
  return max(peaks)
