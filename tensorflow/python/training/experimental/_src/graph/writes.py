"""Finds the ops by which a user's function may write a variable."""

import re
from typing import Iterator, List, Tuple

from tensorflow.core.framework import node_def_pb2
from tensorflow.python.framework import dtypes

from ..base import tf_graphs
from ..base.aliases import DType, Graph, Operation, Tensor, Variable

_CARRIERS = ("Switch", "Enter", "Identity")
_OF_VARIABLES = "Assign|Resource|Rng|Stateful"
_READS = (
  "ReadVariableOp",
  "ResourceGather",
  "ResourceGatherNd",
  "VariableShape",
  "VarIsInitializedOp",
  "IsVariableInitialized",
)


def is_reference(value: object) -> bool:
  """Whether `value` is a reference variable, or the tensor of one."""
  dtype = getattr(value, "dtype", None)
  return isinstance(dtype, DType) and dtype != dtype.base_dtype


def since(start: Operation, variable: Variable) -> List[Operation]:
  """The ops made after `start`, in its graph, that may write `variable`."""
  return [op for op, t in _uses_since(start, variable) if _may_write(op, t)]


def users_since(start: Operation, variable: Variable) -> List[Operation]:
  """The ops made after `start`, in its graph, that read or write `variable`."""
  return [op for op, _ in _uses_since(start, variable)]


def is_carrier(op: Operation) -> bool:
  """Whether `op` only hands its first input on, as into a `cond` or a loop."""
  return op.type.replace("Ref", "") in _CARRIERS


def writes_variable(op: Operation, tensor: Tensor) -> bool:
  """Whether `op` writes its input `tensor`, which is no table or the like."""
  return not is_carrier(op) and _may_write(op, tensor, _OF_VARIABLES)


def _uses_since(
  start: Operation, variable: Variable
) -> Iterator[Tuple[Operation, Tensor]]:
  """Yields each op with the tensor by which it gets the variable."""
  graph = start.graph
  if not is_reference(variable):
    pending = tf_graphs.captured(graph, variable.handle)
  elif graph.building_function:
    return  # A function gets only its value.
  else:
    pending = [variable.op.outputs[0]]
  while pending:
    tensor = pending.pop()
    for op in tensor.consumers():
      if is_carrier(op):
        pending += op.outputs
      elif tf_graphs.op_id(op) > tf_graphs.op_id(start):
        if op is not getattr(variable, "initializer", None):
          yield op, tensor


def _may_write(op: Operation, tensor: Tensor, types: str = "") -> bool:
  if is_reference(tensor):
    takes_one = any(argument.is_ref for argument in op.op_def.input_arg)
    return takes_one and op.type not in _READS
  if tensor.dtype != dtypes.resource:
    return False  # A reference variable's value.
  inputs = [each is tensor for each in op.inputs]
  return _writes_handle(op.graph, op.node_def, inputs, types)


def _writes_handle(
  graph: Graph, node: node_def_pb2.NodeDef, inputs: List[bool], types: str
) -> bool:
  """Whether a `NodeDef`, or what it calls, writes the inputs marked True.

  Only ops whose type starts with the pattern `types` count.
  """
  if not any(inputs) or node.op in _READS + _CARRIERS:
    return False
  called = [f.name for a in node.attr.values() for f in (a.func, *a.list.func)]
  for name in filter(None, called):
    function = tf_graphs.function_definition(graph, name)
    # From the end, since a `cond` does not pass its predicate on.
    arguments = zip(reversed(function.signature.input_arg), reversed(inputs))
    handles = {argument.name for argument, marked in arguments if marked}
    for inner in function.node_def:
      marks = [x in handles for x in inner.input if not x.startswith("^")]
      if _writes_handle(graph, inner, marks, types):
        return True
  return not any(called) and bool(re.match(types, node.op))
