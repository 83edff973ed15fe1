"""Rewrites a `GraphDef` so that its random ops give constants.

`check_accumulation` compares the gradients of several runs, so every run must
see the same random values.
"""

from typing import Any, Iterable, List, Mapping

from tensorflow.core.framework import function_pb2, graph_pb2, types_pb2
from tensorflow.core.framework.node_def_pb2 import NodeDef
from tensorflow.python.framework import tensor_util

from ...graph import op_types, traversal

Functions = Mapping[str, function_pb2.FunctionDef]

# With every uniform draw at 0.7, dropout with a lower rate keeps every unit,
# and stochastic depth keeps each layer with a higher survival probability.
_UNIFORM_VALUE = 0.7
# Normal draws are not 0, so that a term that noise scales has a gradient.
_NORMAL_VALUE = 0.5
_FIXED_SAMPLER = "AllCandidateSampler"


def freeze(graph_def: graph_pb2.GraphDef) -> None:
  """Replaces uniform and normal draws by `Fill` ops, in functions too.

  A draw of integers becomes its `minval`. A categorical draw gives the
  likeliest classes, and a sampler of negatives gives the first ones.
  """
  _freeze_nodes(graph_def.node, in_function=False)
  for function in graph_def.library.function:
    _freeze_nodes(function.node_def, in_function=True)


def find_unfrozen(nodes: Iterable[NodeDef], functions: Functions) -> List[str]:
  """Returns the names of the remaining random ops, and of mutable tables."""
  return [
    node.name
    for node in traversal.nodes_with_callees(nodes, functions)
    if (op_types.is_random(node.op) and node.op != _FIXED_SAMPLER)
    or op_types.is_mutable_table(node.op)
  ]


def _freeze_nodes(nodes: Any, in_function: bool) -> None:
  for node in list(nodes):
    if "RandomUniformInt" in node.op or op_types.is_random_float(node.op):
      _replace_by_fill(node, nodes, in_function)
    elif node.op.endswith("Multinomial"):
      _replace_by_top_k(node, nodes, in_function)
    elif node.op.endswith("CandidateSampler"):
      _replace_by_first_classes(node, nodes, in_function)


def _replace_by_first_classes(
  node: NodeDef, nodes: Any, in_function: bool
) -> None:
  # The new op takes only labels among the classes that it gives.
  zeros = nodes.add(name=node.name + "/frozen_labels", op="ZerosLike")
  zeros.input.append(node.input[0])
  zeros.attr["T"].type = types_pb2.DT_INT64
  node.op = _FIXED_SAMPLER
  node.input[0] = zeros.name + (":y:0" if in_function else "")
  for name in set(node.attr) - {"num_true", "num_sampled", "unique"}:
    del node.attr[name]


def _replace_by_top_k(node: NodeDef, nodes: Any, in_function: bool) -> None:
  top = nodes.add(name=node.name + "/frozen_classes", op="TopKV2")
  top.input[:] = [*node.input[:2], *(x for x in node.input if x[0] == "^")]
  top.attr["T"].type = node.attr["T"].type
  top.attr["sorted"].b = True
  # A function leaves out an attribute that has its default value.
  dtype = node.attr["output_dtype"].type or types_pb2.DT_INT64
  cast = nodes.add(name=node.name + "/frozen_cast", op="Cast")
  cast.input.append(top.name + (":indices:0" if in_function else ":1"))
  cast.attr["SrcT"].type, cast.attr["DstT"].type = types_pb2.DT_INT32, dtype
  node.op = "Identity"
  node.input[:] = [cast.name + (":y:0" if in_function else "")]
  node.attr.clear()
  node.attr["T"].type = dtype


def _replace_by_fill(node: NodeDef, nodes: Any, in_function: bool) -> None:
  draws_integers = "RandomUniformInt" in node.op
  shape, *arguments = (x for x in node.input if not x.startswith("^"))
  control_inputs = [x for x in node.input if x.startswith("^")]
  dtype = node.attr["dtype" if "dtype" in node.attr else "Tout"].type
  index_type = node.attr["Tshape" if "Tshape" in node.attr else "T"].type
  if draws_integers:
    value = arguments[-2]  # This is `minval`.
  else:
    number = _UNIFORM_VALUE if "Uniform" in node.op else _NORMAL_VALUE
    constant = nodes.add(name=node.name + "/frozen_value", op="Const")
    constant.attr["dtype"].type = dtype
    proto = tensor_util.make_tensor_proto(number, dtype)
    constant.attr["value"].tensor.CopyFrom(proto)
    if in_function:
      value = constant.name + ":output:0"
    else:
      value = constant.name
      # This edge puts the constant into the same v1 loop as the op.
      constant.input.append("^" + shape.partition(":")[0])
  node.op = "Fill"
  node.input[:] = [shape, value, *control_inputs]
  node.attr.clear()
  node.attr["T"].type, node.attr["index_type"].type = dtype, index_type
