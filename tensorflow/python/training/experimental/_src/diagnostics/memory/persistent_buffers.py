"""What a Session holds between runs, which a trace shows in part at most."""

import math
from typing import Dict, Hashable, List

from tensorflow.python.framework import dtypes, tensor_shape

from ...compat.type_aliases import Graph, Operation
from ...graph import fills, tensor_sizes
from . import devices, traces

# The type of the step behind such a buffer.
INITIAL_VALUE = "initial value"


def with_variables(
  traced: List[traces.Buffer], graph: Graph, placer: devices.Placer
) -> List[traces.Buffer]:
  """`traced`, the variables that the run did not touch, and initial values.

  A variable with no static size counts as large as the run read it. An initial
  value that is a constant, as a stock optimizer's slots have, stays in the
  Session that has run the initializer.

  Args:
    traced: The buffers of a run. Those of variables get their sizes.
    graph: The graph that ran.
    placer: Tells the devices of the other variables.
  """
  seen: Dict[str, traces.Buffer] = {
    buffer.maker.name: buffer
    for buffer in traced
    if buffer.maker.type in traces.VARIABLE_OPS
  }
  untouched = []
  initial: Dict[Hashable, traces.Buffer] = {}
  for op in graph.get_operations():
    if op.type not in traces.VARIABLE_OPS:
      continue
    buffer = seen.get(op.name)
    if buffer is None:
      step = traces.Step(op.name, op.type, -math.inf)
      buffer = traces.Buffer(step, placer.device_of(op), 0)
      untouched.append(buffer)
    buffer.size = max(buffer.size, size_of(op))
    key = _constant_start(op)
    if key is not None:
      step = traces.Step(op.name, INITIAL_VALUE, -math.inf)
      initial[key] = traces.Buffer(step, buffer.device, buffer.size)
  return [*untouched, *initial.values(), *traced]


def _constant_start(variable: Operation) -> Hashable:
  """None, or a key that those share whose constants Grappler merges."""
  for op in variable.outputs[0].consumers():
    if op.name == variable.name + "/Assign":
      value = op.inputs[1]
      number = fills.uniform_value(value)
      if number is not None:
        place = value.device, *value.op.colocation_groups()
        return number, value.dtype, str(value.shape), place
      if value.op.type == "Const" and tensor_sizes.is_large(
        value.shape, value.dtype
      ):
        return value.name
  return None


def size_of(op: Operation) -> int:
  """The bytes of a variable, or 0 if it has no static size."""
  count = tensor_shape.TensorShape(op.get_attr("shape")).num_elements() or 0
  dtype = dtypes.as_dtype(op.get_attr("dtype"))
  is_number = dtype not in (dtypes.string, dtypes.variant, dtypes.resource)
  return count * dtype.size if is_number else 0
