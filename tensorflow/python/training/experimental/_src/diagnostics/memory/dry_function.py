"""Copies a traced function without its writes, so that a run changes nothing.

The copy uses the function's own variables, so it needs no second set of the
weights. It still computes each value that would be written.
"""

import itertools
from typing import Any, Callable, Dict, Iterable, List

from tensorflow.core.framework import graph_pb2, types_pb2
from tensorflow.core.framework.node_def_pb2 import NodeDef

from ...compat import tf_functions
from ...compat.type_aliases import Tensor
from ...graph import name_scopes, op_types

_GENERATOR_STATE_SIZE = 3
_serial_numbers = itertools.count()


def remove_writes(traced: Any, num_replicas: int) -> Callable[..., object]:
  """Returns a function of a concrete function's flat inputs.

  It waits for no other worker, so workers need not call it equally often.

  Raises:
    ValueError: If the function needs a result of an op that may change state.
  """
  graph_def = traced.graph.as_graph_def()
  functions = {x.signature.name for x in graph_def.library.function}
  _rewrite_nodes(graph_def.node, functions, num_replicas, ":0")
  for function in graph_def.library.function:
    _rewrite_nodes(function.node_def, functions, num_replicas, ":output:0")
  _rename_functions(graph_def)
  copy = tf_functions.import_function(graph_def, traced)

  def run(*inputs: Tensor) -> object:
    return copy(*inputs, *tf_functions.list_captures_without_keys(traced))

  return run


def _rewrite_nodes(
  nodes: Any, functions: Iterable[str], num_replicas: int, suffix: str
) -> None:
  for node in list(nodes):
    if node.op in functions or node.op in op_types.RUNS_FUNCTION:
      continue
    if name_scopes.is_stand_in(node.name):  # It holds nothing between updates.
      continue
    if op_types.waits_for_other_replicas(node.op):
      _replace_collective(node, nodes, num_replicas, suffix)
      continue
    input_types, output_types = tf_functions.list_types(node)
    may_write = node.op in op_types.RUNS_STATEFUL_PYTHON or (
      types_pb2.DT_RESOURCE in input_types
      and node.op not in op_types.KEEPS_RESOURCE
    )
    if node.op == "RngReadAndSkip":
      _replace_generator(node, nodes, suffix)
    elif op_types.prints_or_logs(node.op) or (may_write and not output_types):
      _replace_by_reader(node, nodes, input_types, suffix)
    elif may_write:
      raise ValueError(
        f"The step's memory cannot be measured, since a trial would run the op "
        f"`{node.name}` ({node.op}), which may advance an iterator or change "
        "other state. Move that op into the input pipeline, or give "
        "`enable_microbatching` a number as the size."
      )


def _replace_generator(node: NodeDef, nodes: Any, suffix: str) -> None:
  """Gives a `tf.random.Generator`'s draws a constant state."""
  state = _add_constant(nodes, node.name + "/state", types_pb2.DT_INT64)
  state.attr["value"].tensor.tensor_shape.dim.add(size=_GENERATOR_STATE_SIZE)
  _replace(node, "Identity", [state.name + suffix])
  node.attr["T"].type = types_pb2.DT_INT64
  _rename_result(node, nodes, "value", suffix)


def _rename_result(
  node: NodeDef, nodes: Any, old_name: str, suffix: str
) -> None:
  """In a function, a result is known by a name that the op's type gives it."""
  for reader in nodes:
    reader.input[:] = [
      node.name + suffix if x == f"{node.name}:{old_name}:0" else x
      for x in reader.input
    ]


def _replace_by_reader(
  node: NodeDef, nodes: Any, input_types: List[int], suffix: str
) -> None:
  """Makes the node an assertion that holds, which no optimizer prunes."""
  kept = [
    x for x in zip(node.input, input_types) if x[1] != types_pb2.DT_RESOURCE
  ]
  true = _add_constant(nodes, node.name + "/holds", types_pb2.DT_BOOL)
  true.attr["value"].tensor.bool_val.append(True)
  kept = kept or [(true.name + suffix, types_pb2.DT_BOOL)]
  _replace(node, "Assert", [true.name + suffix, *(name for name, _ in kept)])
  node.attr["T"].list.type.extend(dtype for _, dtype in kept)
  node.device = ""


def _replace_collective(
  node: NodeDef, nodes: Any, num_replicas: int, suffix: str
) -> None:
  """Takes the replica's own tensor for that of each other replica."""
  if "T" not in node.attr or not node.op.startswith("Collective"):
    return
  dtype, own = node.attr["T"].type, node.input[0]
  count = num_replicas if "Gather" in node.op else 1
  axis = _add_constant(nodes, node.name + "/axis", types_pb2.DT_INT32)
  if count > 1:
    _replace(node, "ConcatV2", [own] * count + [axis.name + suffix])
    node.attr["N"].i = count
  else:
    _replace(node, "Identity", [own])
  node.attr["T"].type = dtype
  _rename_result(node, nodes, "data", suffix)


def _add_constant(nodes: Any, name: str, dtype: int) -> NodeDef:
  node = nodes.add(name=name, op="Const")
  node.attr["dtype"].type = node.attr["value"].tensor.dtype = dtype
  return node


def _replace(node: NodeDef, op_type: str, inputs: List[str]) -> None:
  node.op = op_type
  node.input[:] = inputs + [x for x in node.input if x.startswith("^")]
  node.attr.clear()


def _rename_functions(graph_def: graph_pb2.GraphDef) -> None:
  """TensorFlow holds the originals, and would run those under the old names."""
  suffix = f"_dry_{next(_serial_numbers)}"
  functions = graph_def.library.function
  names: Dict[str, str] = {
    x.signature.name: x.signature.name + suffix for x in functions
  }
  del graph_def.library.gradient[:]
  for function in functions:
    function.signature.name += suffix
    function.attr.pop("forward_function_name", None)
    function.attr.pop("backward_function_name", None)
  for node in itertools.chain(graph_def.node, *(x.node_def for x in functions)):
    node.op = names.get(node.op, node.op)
    for attribute in node.attr.values():
      for callee in (attribute.func, *attribute.list.func):
        if callee.name in names:
          callee.name = names[callee.name]
