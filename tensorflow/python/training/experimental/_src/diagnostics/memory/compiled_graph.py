"""Asks XLA how much memory a part of a Session's graph needs. Nothing runs.

A Session shows neither its XLA clusters nor their buffers. So the whole part is
compiled anew, as one function.
"""

from typing import List, Sequence

import numpy as np
from tensorflow.core.framework import graph_pb2
from tensorflow.python.eager import context, def_function
from tensorflow.python.framework import dtypes, errors, importer, ops
from tensorflow.python.ops import gen_array_ops, resource_variable_ops

from ...compat import tf_tracing
from ...compat.type_aliases import FeedDict, Operation, Tensor
from ...graph import op_types, tensor_sizes
from . import compiled

_CANNOT_COMPILE = (
  "The gradients use XLA, whose buffers no trace shows, and the compiler "
  "cannot tell their memory: {}. Find the size without XLA, and leave some of "
  "the budget spare."
)


def count_temporaries(
  needed: Sequence[Operation],
  feeds: FeedDict,
  results: Sequence[Tensor],
  device: str,
) -> int:
  """Returns the bytes of the results and the temporaries.

  Args:
    needed: The ops that the results need.
    feeds: The values that are fed to those ops.
    results: The tensors to compute.
    device: The device to compile for.

  Raises:
    ValueError: If the ops cannot be compiled together.
  """
  handles = [op.outputs[0] for op in needed if op.type in op_types.VARIABLE]
  graph_def = _extract_graph(needed, [*handles, *feeds])
  arrays = [np.asarray(v, x.dtype.as_numpy_dtype) for x, v in feeds.items()]
  with context.eager_mode(), ops.device(device):
    # On a CPU these take no memory, since nothing writes to them.
    variables = [
      resource_variable_ops.ResourceVariable(
        gen_array_ops.empty(
          [size.size for size in x.op.get_attr("shape").dim],
          x.op.get_attr("dtype"),
        )
      )
      for x in handles
    ]

    def compute(*fed: Tensor) -> List[Tensor]:
      inputs = [
        ops.get_default_graph().capture(variable.handle)
        if x.dtype == dtypes.resource
        else variable.read_value()
        for x, variable in zip(handles, variables)
      ]
      input_map = {_name_input(i): x for i, x in enumerate([*inputs, *fed])}
      names = [x.name for x in results]
      return importer.import_graph_def(graph_def, input_map, names)

    try:
      function = def_function.function(
        tf_tracing.skip_autograph(compute), jit_compile=True
      )
      total = compiled.count_bytes(
        function, *map(ops.convert_to_tensor, arrays)
      )
    except (errors.OpError, ImportError, TypeError, ValueError) as error:
      raise ValueError(_CANNOT_COMPILE.format(error)) from error
  held = sum(tensor_sizes.static_bytes(x.shape, x.dtype) for x in variables)
  return max(total - held - sum(x.nbytes for x in arrays), 0)


def _name_input(index: int) -> str:
  return f"tf_headroom_input_{index}"


def _extract_graph(
  needed: Sequence[Operation], inputs: Sequence[Tensor]
) -> graph_pb2.GraphDef:
  """Returns the ops without devices, and with a placeholder for each input."""
  graph = needed[0].graph
  graph_def = graph_pb2.GraphDef(versions=graph.graph_def_versions)
  graph_def.library.CopyFrom(graph.as_graph_def().library)
  new_names = {x.name: _name_input(i) for i, x in enumerate(inputs)}
  for tensor in inputs:
    node = graph_def.node.add(name=new_names[tensor.name], op="Placeholder")
    node.attr["dtype"].type = tensor.dtype.base_dtype.as_datatype_enum
  kept = {op for op in needed if op.type not in op_types.VARIABLE}
  for op in filter(kept.__contains__, needed):
    node = graph_def.node.add(name=op.name, op=op.type)
    node.input.extend(new_names.get(x.name, x.name) for x in op.inputs)
    node.input.extend("^" + x.name for x in op.control_inputs if x in kept)
    for name, value in op.node_def.attr.items():
      if not name.startswith("_"):
        node.attr[name].CopyFrom(value)
  return graph_def
