"""Rewrites a `GraphDef` so that its random ops give constants."""

import re
from typing import Any, Iterable, List, Mapping

from tensorflow.core.framework import function_pb2, graph_pb2
from tensorflow.core.framework.node_def_pb2 import NodeDef
from tensorflow.python.framework import tensor_util

from ...graph import traversal

Functions = Mapping[str, function_pb2.FunctionDef]

# At 0.7, dropout of a lower rate keeps every unit, and so does a layer that is
# kept with a higher probability.
_VALUES = {"RandomUniform": 0.7, "RandomNormal": 0.5, "TruncatedNormal": 0.5}
_INTEGERS = "RandomUniformInt"
_RESTLESS = re.compile(
  r"Random(?!Get|GammaGrad)|Sampler|Multinomial|Shuffle|SampleDistorted"
  r"|Stateful(?!Partitioned)|Mutable\w*HashTable|TFRA"
)


def hold_still(graph_def: graph_pb2.GraphDef) -> None:
  _fill(graph_def.node, False)
  for function in graph_def.library.function:
    _fill(function.node_def, True)


def _fill(nodes: Any, in_function: bool) -> None:
  for node in list(nodes):
    kind = re.sub("^Stateless|Standard|V2$", "", node.op)
    if kind not in _VALUES and kind != _INTEGERS:
      continue
    shape, *others = (x for x in node.input if not x.startswith("^"))
    controls = [x for x in node.input if x.startswith("^")]
    dtype, index_type = (
      node.attr[first if first in node.attr else second].type
      for first, second in (("dtype", "Tout"), ("Tshape", "T"))
    )
    if kind == _INTEGERS:
      value = others[-2]  # The least.
    else:
      constant = nodes.add(name=node.name + "/held_still", op="Const")
      constant.attr["dtype"].type = dtype
      proto = tensor_util.make_tensor_proto(_VALUES[kind], dtype)
      constant.attr["value"].tensor.CopyFrom(proto)
      if not in_function:  # This puts it into the same loop.
        constant.input.append("^" + shape.partition(":")[0])
      value = constant.name + (":output:0" if in_function else "")
    node.op = "Fill"
    node.input[:] = [shape, value, *controls]
    node.attr.clear()
    node.attr["T"].type, node.attr["index_type"].type = dtype, index_type


def restless(nodes: Iterable[NodeDef], functions: Functions) -> List[str]:
  """The names of the random ops that are left, and of mutable tables."""
  every = traversal.nodes_with_callees(nodes, functions)
  return [node.name for node in every if _RESTLESS.search(node.op)]
