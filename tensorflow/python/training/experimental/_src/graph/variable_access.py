"""Finds which ops read and write which variables.

The functions work in a Session's graph and in a `tf.function` alike. A function
knows a variable only by its handle, and no collection lists some variables,
such as a random generator's. So a variable is often identified by its *handle*:
the resource tensor outside all functions or, for a reference variable, the
output of its op.
"""

from typing import (
  Callable,
  ContextManager,
  Dict,
  Iterable,
  Iterator,
  List,
  Optional,
  Sequence,
  Tuple,
)

from tensorflow.core.framework import node_def_pb2
from tensorflow.python.eager import context
from tensorflow.python.framework import dtypes, ops

from ..compat import tf_functions, tf_graphs, tf_tracing, tf_variables
from ..compat.type_aliases import DType, Graph, Operation, Tensor, Variable
from . import op_types, placement, traversal


def is_reference(value: object) -> bool:
  """Whether `value` is a reference variable, or the tensor of one."""
  dtype = getattr(value, "dtype", None)
  return isinstance(dtype, DType) and dtype != dtype.base_dtype


def is_handle(tensor: Tensor) -> bool:
  """Whether a tensor refers to a resource, or to a reference variable."""
  return tensor.dtype == dtypes.resource or is_reference(tensor)


def find_root_handle(tensor: Tensor) -> Tensor:
  """Like `find_outermost_handles`, also for the result of an assignment."""
  while is_reference(tensor) and tensor.op.inputs:
    tensor = tensor.op.inputs[0]
  return find_outermost_handles([tensor])[0]


def compute_on(device: str) -> ContextManager[None]:
  """Places new ops on `device`, except those that take another's variable.

  A plain `tf.device` would pull a variable that names no device along.
  """

  def choose(op: Operation) -> str:
    # A strategy asks for the current device with an op that has no inputs.
    handles = filter(is_handle, getattr(op, "inputs", ()))
    homes = [find_root_handle(x).device for x in handles]
    return op.device or next(iter(homes), device)

  return placement.on_device(device if context.executing_eagerly() else choose)


def writers_since(start: Operation, variable: Variable) -> List[Operation]:
  """Returns the ops made after `start` that may write `variable`."""
  uses = _find_uses_since(start, variable)
  return [op for op, handle in uses if _may_write(op, handle, lambda _: True)]


def users_since(start: Operation, variable: Variable) -> List[Operation]:
  """Returns the ops made after `start` that read or write `variable`."""
  return [op for op, _ in _find_uses_since(start, variable)]


def handles_needed_by(tensors: Iterable[Tensor]) -> List[Tensor]:
  """Returns the handles that computing `tensors` uses, oldest first."""
  needed = traversal.ancestors(tensor.op for tensor in tensors)
  owners = [
    op
    for op in needed
    if op.type in op_types.VARIABLE or op.type == "Placeholder"
  ]
  return find_outermost_handles(
    x
    for op in sorted(owners, key=tf_graphs.op_id)
    for x in op.outputs
    if is_handle(x)
  )


def handles_written_by(writers: Iterable[Operation]) -> List[Tensor]:
  """Returns the handles of the variables that the given ops may write."""
  return find_outermost_handles(
    x
    for op in writers
    if op.type not in op_types.FORWARDS_HANDLE
    for x in op.inputs
    if _may_write(op, x, op_types.takes_variable_handle)
  )


def handles_written_since(start: Operation) -> List[Tensor]:
  """Like `handles_written_by`, for the ops after `start` but initializers."""
  initializers = {
    getattr(variable, "initializer", None)
    for variable in _list_variables_by_handle().values()
  }
  new_ops = traversal.ops_created_since(start)
  return handles_written_by(op for op in new_ops if op not in initializers)


def trainable_variables(handles: Iterable[Tensor]) -> List[Variable]:
  """Returns the trainable variables that have these handles, each once."""
  by_handle = _list_variables_by_handle()
  copies = [by_handle[id(x)] for x in handles if id(x) in by_handle]
  variables = [
    tf_variables.distributed_container(copy)
    for copy in copies
    if copy.trainable
  ]
  return list({id(variable): variable for variable in variables}.values())


def find_source_variable(
  tensor: object, variables: Sequence[Variable]
) -> Optional[Variable]:
  """Returns one of `variables` whose value `tensor` depends on, if any.

  Depending on only the shape of a variable does not count.
  """
  if not tf_graphs.is_symbolic(tensor):
    return None
  outer_tensors = traversal.map_captures(tensor.graph)
  by_handle = _index_by_handle(variables)

  def value_inputs(x: Tensor) -> Sequence[Tensor]:
    return () if x.op.type in op_types.READS_ONLY_SHAPE else x.op.inputs

  for x in traversal.walk([tensor], value_inputs, key=id):
    variable = by_handle.get(id(outer_tensors.get(id(x), x)))
    if variable is not None:
      return variable
  return None


def find_variable_outside_function(
  tensors: Iterable[Tensor], variables: Sequence[Variable]
) -> Optional[Variable]:
  """Returns one of `variables` that `tensors` need by way of an outer tensor.

  `tf.gradients` follows an eager variable only from where the innermost
  function reads it. It silently drops a path that leaves the function through
  a captured value, so the gradient of such a variable would be incomplete.
  """
  by_handle = _index_by_handle(variables)

  # A node is a tensor, and whether the path to it has left the function.
  def differentiable_inputs(
    node: Tuple[Tensor, bool],
  ) -> List[Tuple[Tensor, bool]]:
    x, has_left = node
    if not tf_graphs.is_symbolic(x):
      return []
    outer = traversal.captured_tensor(x)
    if outer is not None:
      return [(outer, has_left or x.dtype != dtypes.resource)]
    if not _has_gradient(x):
      return []
    return [(source, has_left) for source in x.op.inputs]

  for x, has_left in traversal.walk(
    [(x, False) for x in tensors],
    differentiable_inputs,
    key=lambda node: (id(node[0]), node[1]),
  ):
    if has_left and id(x) in by_handle:
      return by_handle[id(x)]
  return None


def _has_gradient(x: Tensor) -> bool:
  if x.op.type in op_types.READS_ONLY_SHAPE or x.op.type == "StopGradient":
    return False
  return not (x.dtype.is_integer or x.dtype in (dtypes.bool, dtypes.string))


def _find_uses_since(
  start: Operation, variable: Variable
) -> Iterator[Tuple[Operation, Tensor]]:
  """Yields each later op that takes the variable, with the tensor it takes."""
  graph = start.graph
  if not is_reference(variable):
    handles = tf_graphs.find_captures(graph, variable.handle)
  elif graph.building_function:
    return  # A function gets only the value of a reference variable.
  else:
    handles = [variable.op.outputs[0]]

  def forwarded_handles(handle: Tensor) -> List[Tensor]:
    return [
      x
      for op in handle.consumers()
      if op.type in op_types.FORWARDS_HANDLE
      for x in op.outputs
    ]

  initializer = getattr(variable, "initializer", None)
  for handle in traversal.walk(handles, forwarded_handles, key=id):
    for op in handle.consumers():
      if (
        op.type not in op_types.FORWARDS_HANDLE
        and op is not initializer
        and tf_graphs.op_id(op) > tf_graphs.op_id(start)
      ):
        yield op, handle


def _may_write(
  op: Operation, tensor: Tensor, may_be_writer: Callable[[str], bool]
) -> bool:
  """Whether `op` may write the variable that its input `tensor` refers to.

  An op that takes a resource is assumed to write it, if `may_be_writer` accepts
  its type and it is not known to only read.
  """
  if is_reference(tensor):
    takes_reference = any(arg.is_ref for arg in op.op_def.input_arg)
    return takes_reference and op.type not in op_types.READS_VARIABLE
  if tensor.dtype != dtypes.resource:
    return False  # This is the value of a reference variable.
  marks = [x is tensor for x in op.inputs]
  return _node_may_write(op.graph, op.node_def, marks, may_be_writer)


def _node_may_write(
  graph: Graph,
  node: node_def_pb2.NodeDef,
  is_marked: List[bool],
  may_be_writer: Callable[[str], bool],
) -> bool:
  """Whether a node, or a function that it calls, may write a marked input."""
  if (
    not any(is_marked)
    or node.op in op_types.READS_VARIABLE
    or node.op in op_types.FORWARDS_HANDLE
  ):
    return False
  function_names = traversal.called_function_names(node)
  if not function_names:
    return may_be_writer(node.op)
  for name in function_names:
    function = tf_functions.function_definition(graph, name)
    # Pair them from the end, since a `cond` does not pass its predicate on.
    arguments = zip(reversed(function.signature.input_arg), reversed(is_marked))
    handles = {argument.name for argument, mark in arguments if mark}
    for inner in function.node_def:
      marks = [x in handles for x in inner.input if not x.startswith("^")]
      if _node_may_write(graph, inner, marks, may_be_writer):
        return True
  return False


def _list_variables_by_handle() -> Dict[int, Variable]:
  """Maps a handle's id to its variable, or to one replica's copy of it."""
  variables = tf_variables.all_variables()
  variables += tf_tracing.watched_variables(ops.get_default_graph())
  copies = (copy for variable in variables for copy in _local_copies(variable))
  return {id(handle_of(copy)): copy for copy in copies}


def _index_by_handle(variables: Iterable[Variable]) -> Dict[int, Variable]:
  """Maps the id of each replica's handle to the whole variable."""
  return {
    id(handle_of(copy)): variable
    for variable in variables
    for copy in _local_copies(variable)
  }


def _local_copies(variable: Variable) -> List[Variable]:
  return tf_variables.components(tf_variables.unwrap_variable(variable))


def handle_of(variable: Variable) -> Tensor:
  if hasattr(variable, "handle"):
    return variable.handle
  return variable.op.outputs[0]


def find_outermost_handles(tensors: Iterable[Tensor]) -> List[Tensor]:
  """Follows handles out of branches, loops and functions; lists each once."""
  handles = {}
  for x in tensors:
    while tf_graphs.is_symbolic(x):
      is_forwarded = x.op.type in op_types.FORWARDS_HANDLE
      outer = x.op.inputs[0] if is_forwarded else traversal.captured_tensor(x)
      if outer is None:
        break
      x = outer
    handles[id(x)] = x
  return list(handles.values())
