"""The private means to read the functions of a graph, and to copy its ops."""

import contextlib
from typing import (
  Any,
  ContextManager,
  Dict,
  Iterator,
  List,
  Optional,
  Sequence,
  Set,
  Tuple,
)

from tensorflow.core.framework import attr_value_pb2
from tensorflow.python.eager import def_function, wrap_function
from tensorflow.python.framework import (
  dtypes,
  function_def_to_graph,
  importer,
  op_def_registry,
  ops,
  tensor_spec,
  type_spec,
)
from tensorflow.python.ops import control_flow_util, resource_variable_ops

from . import tf_compat, tf_graphs
from .type_aliases import DType, Graph, Operation, Tensor

Attributes = Dict[str, attr_value_pb2.AttrValue]

# These build control flow v2, whatever the setting.
cond_v2 = tf_compat.import_first("ops.cond_v2:cond_v2")
case_v2 = tf_compat.import_first("ops.cond_v2:indexed_case")
while_v2 = tf_compat.import_first("ops.while_v2:while_loop")

# It tells a copied handle or list the shapes of the tensors that it holds.
copy_handle_data = tf_compat.import_first(
  "ops.handle_data_util:copy_handle_data",
  "ops.custom_gradient:copy_handle_data",
)


def find_function(graph: Any, name: str) -> Any:
  """Returns a function of `graph` or of a graph around it, or else None."""
  for owner in tf_graphs.walk_outward(graph):
    function = owner._get_function(name)
    if function is not None:
      return function
  return None


def function_definition(graph: Graph, name: str) -> Any:
  """Returns the `FunctionDef` of a branch, a loop's body or a function."""
  function = find_function(graph, name)
  return getattr(function, "cached_definition", None) or function.definition


def function_graph(
  op: Operation, name: str, arguments: Sequence[Tensor]
) -> Any:
  """Returns the graph of a function that `op` runs on these arguments.

  Differentiating a function appends to the outputs of its graph. So the graph
  may have more outputs than `op` takes from it.
  """
  function = find_function(op.graph, name)
  graph = getattr(function, "graph", None)
  dtypes = [x.dtype.base_dtype for x in arguments]
  if graph is not None and [x.dtype for x in graph.inputs] == dtypes:
    return graph
  with op.graph.as_default():
    return function_def_to_graph.function_def_to_graph(
      function_definition(op.graph, name),
      input_shapes=[x.shape for x in arguments],
    )


def add_function(source: Graph, name: str) -> None:
  """Lets the ops of the default graph call a function that `source` has."""
  graph = ops.get_default_graph()
  if not graph._is_function(name):
    function = find_function(source, name)
    if hasattr(function, "add_to_graph"):  # Before TensorFlow 2.13.
      function.add_to_graph(graph)
    else:
      graph._add_function_recursive(function)


def create_op(
  op_type: str,
  inputs: Sequence[Tensor],
  dtypes: Sequence[DType],
  name: str,
  attrs: Attributes,
  device: str,
) -> Operation:
  """Adds an op to the default graph. No gradient tape records it."""
  graph = ops.get_default_graph()
  # A function's graph captures outer tensors in either of these methods.
  create = graph._create_op_internal
  if tf_compat.tensorflow_version() < (2, 0):
    create = graph.create_op
  if not device:
    return create(op_type, list(inputs), list(dtypes), name=name, attrs=attrs)
  with graph.device(device):
    return create(op_type, list(inputs), list(dtypes), name=name, attrs=attrs)


def variable_shape(handle: Tensor) -> Optional[List[Optional[int]]]:
  """Returns the static shape of a handle's variable, if that is known."""
  data = resource_variable_ops.get_eager_safe_handle_data(handle)
  if not (data and data.is_set and data.shape_and_type):
    return None
  shape = data.shape_and_type[0].shape
  if shape.unknown_rank:
    return None
  return [None if dim.size < 0 else dim.size for dim in shape.dim]


def with_attribute(name: str, text: str) -> ContextManager[None]:
  """In the block, each new op of the default graph gets a string attribute."""
  value = attr_value_pb2.AttrValue(s=text.encode())
  return ops.get_default_graph()._attr_scope({name: value})


def compile_with_xla(fn: Any) -> Any:
  """Returns `fn` as a `tf.function` that XLA compiles."""
  is_renamed = tf_compat.tensorflow_version() >= (2, 5)
  option = "jit_compile" if is_renamed else "experimental_compile"
  return def_function.function(fn, autograph=False, **{option: True})


def find_entrances() -> Set[Operation]:
  """Returns the ops that bring tensors into the current v1 branch or loop."""
  entrances: Set[Operation] = set()
  context = ops.get_default_graph()._get_control_flow_context()
  while context is not None:
    entrances.update(x.op for x in context._external_values.values())
    context = context.outer_context
  return entrances


def list_enclosing_contexts() -> List[Any]:
  """Returns the v1 branches and loops that are being built, and then None."""
  contexts = [ops.get_default_graph()._get_control_flow_context()]
  while contexts[-1] is not None:
    contexts.append(contexts[-1].outer_context)
  return contexts


def find_v1_loop(op: Operation) -> Any:
  """Returns the innermost v1 `while_loop` context around `op`, or None."""
  context = op._get_control_flow_context()
  return control_flow_util.GetContainingWhileContext(context)


@contextlib.contextmanager
def without_loop_pivot() -> Iterator[None]:
  """Keeps the v1 loop being built from tying new ops to its own iterations.

  It does that to an op whose inputs are all loop constants, and cannot tell its
  own constants from those of an inner loop that is made of raw ops.
  """
  loops = []
  context = ops.get_default_graph()._get_control_flow_context()
  if hasattr(context, "_MaybeAddControlDependency"):
    loops = [context] * ("_MaybeAddControlDependency" not in vars(context))
  for loop in loops:
    loop._MaybeAddControlDependency = lambda op: None
  try:
    yield
  finally:
    for loop in loops:
      del loop._MaybeAddControlDependency


def list_types(node: Any) -> Tuple[List[int], List[int]]:
  """Returns the enums of the types of a `NodeDef`'s inputs and its outputs."""
  definition = op_def_registry.get(node.op)
  attrs = {x.name: x.default_value for x in definition.attr}
  attrs.update(node.attr)

  def expand(argument: Any) -> List[int]:
    if argument.type_list_attr:
      return list(attrs[argument.type_list_attr].list.type)
    count = attrs[argument.number_attr].i if argument.number_attr else 1
    return [argument.type or attrs[argument.type_attr].type] * count

  inputs = [x for argument in definition.input_arg for x in expand(argument)]
  return inputs, [
    x for argument in definition.output_arg for x in expand(argument)
  ]


def import_function(graph_def: Any, traced: Any) -> Any:
  """Returns a function of all the inputs of `traced`, for its new graph."""
  graph = traced.graph

  def build(*inputs: Tensor) -> List[Tensor]:
    names = [x.name for x in graph.outputs]
    effects = [x.name for x in graph.control_outputs]
    input_map = dict(zip((x.name for x in graph.inputs), inputs))
    found = importer.import_graph_def(graph_def, input_map, names + effects, "")
    ops.get_default_graph().control_outputs += found[len(names) :]
    return found[: len(names)]

  specs = [tensor_spec.TensorSpec(x.shape, x.dtype) for x in graph.inputs]
  return wrap_function.wrap_function(build, specs)


def list_captures_without_keys(traced: Any) -> List[Tensor]:
  """Returns what a call passes beside its arguments, with 0 for instance keys.

  A call draws a new key for each collective op, from a counter that must stay
  equal on all workers. Such a key is an int32 that is captured at call time.
  """
  graph = traced.graph
  deferred = [
    ops.convert_to_tensor(0) if x.dtype == dtypes.int32 else closure()
    for x, closure in zip(
      graph.deferred_internal_captures, graph.deferred_external_captures
    )
  ]
  return [*graph.external_captures, *deferred]


def describe_batch(value: Any, has_any_size: bool) -> Any:
  """Returns the spec of a tensor of examples, perhaps without their number."""
  if value is None:
    return None
  spec = type_spec.type_spec_from_value(value)
  return (
    spec._unbatch()._batch(None) if has_any_size and value.shape.ndims else spec
  )
