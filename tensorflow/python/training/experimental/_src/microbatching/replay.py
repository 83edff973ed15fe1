"""Makes a second pass over a micro-batch repeat the first pass exactly.

The gradients of `two_passes` are right only if both passes compute the same
outputs. So they must draw the same random numbers, and see the same variables.

Keeping the random numbers would take several times the memory of the outputs.
So each common random op is replaced, as it is built, by its stateless form. The
seed is made of a key that is new in each run, the micro-batch's index, the op's
position in the model, and the iteration of any loop around the op. The results
of the rare ops with no stateless form are recorded in the first pass, and read
back in the second.

Variables that the first pass writes are saved before it, and restored after it.
"""

import itertools
from typing import (
  Callable,
  ContextManager,
  Dict,
  Hashable,
  Iterable,
  List,
  Optional,
  Sequence,
  Tuple,
)

from tensorflow.core.framework.node_def_pb2 import NodeDef
from tensorflow.python.framework import dtypes, ops
from tensorflow.python.ops import (
  array_ops,
  gen_array_ops,
  gen_parsing_ops,
  gen_random_ops,
  gen_resource_variable_ops,
  math_ops,
  random_ops,
  sort_ops,
  state_ops,
)
from tensorflow.python.ops import gen_stateless_random_ops as stateless

from ..compat import tf_compat, tf_graphs, tf_tracing
from ..compat.type_aliases import Graph, MaybeOp, Operation, Tensor
from ..graph import op_types, placement, traversal, variable_access

# Seeds are int32, which a GPU keeps on the host. This limit leaves room to add.
_SEED_LIMIT = 2**30

# Maps a stateful random op and a seed to the output of its stateless form.
_StatelessForm = Callable[[Operation, Tensor], Tensor]


def _fill_shape_by(draw: Callable[..., Tensor]) -> _StatelessForm:
  return lambda op, seed: draw(op.inputs[0], seed, op.outputs[0].dtype)


def _shuffle(op: Operation, seed: Tensor) -> Tensor:
  items = op.inputs[0]
  sort_keys = stateless.stateless_random_uniform(
    array_ops.shape(items)[:1], seed, dtypes.float64
  )
  return array_ops.gather(items, sort_ops.argsort(sort_keys))


_STATELESS_FORMS: Dict[str, _StatelessForm] = {
  "Multinomial": lambda op, seed: stateless.stateless_multinomial(
    *op.inputs, seed, op.outputs[0].dtype
  ),
  "RandomShuffle": _shuffle,
  "RandomStandardNormal": _fill_shape_by(stateless.stateless_random_normal),
  "RandomUniform": _fill_shape_by(stateless.stateless_random_uniform),
  "RandomUniformInt": lambda op, seed: stateless.stateless_random_uniform_int(
    op.inputs[0], seed, op.inputs[1], op.inputs[2]
  ),
  "TruncatedNormal": _fill_shape_by(stateless.stateless_truncated_normal),
}


def make_random_key() -> Tensor:
  """Returns a key that is new in each run, and follows `tf.set_random_seed`."""
  with placement.on_host():
    return random_ops.random_uniform([2], 0, _SEED_LIMIT, dtypes.int32)


def needs_recording(op: Operation) -> bool:
  """Whether the op can be repeated only by keeping its results."""
  is_python = op.type == "PyFunc"
  return is_python or op_types.is_random_without_stateless_form(op.type)


class RandomStream:
  """The random numbers of one micro-batch in one pass."""

  def __init__(
    self, key: Tensor, index: Tensor, recording: Optional[Tensor] = None
  ) -> None:
    """Starts the stream, in the body of the loop over micro-batches.

    Args:
      key: The result of `make_random_key`, which both passes share.
      index: The index of the micro-batch.
      recording: In the second pass, the first pass's row from `serialize`.
    """
    self._key = key
    self._index = index
    self._recording = recording
    self._positions = itertools.count()
    self._position_by_seed: Dict[Hashable, int] = {}
    self._loop_counters = tf_tracing.LoopCounters()
    self._recorded_outputs: List[Tensor] = []

  def building(self) -> ContextManager[None]:
    """Returns the scope in which to call the model."""
    return tf_tracing.replace_op_outputs(self._replace_outputs)

  def serialize(self) -> Tensor:
    """Returns one row of strings, with the results of the recorded ops."""
    with placement.on_host():
      strings = map(gen_parsing_ops.serialize_tensor, self._recorded_outputs)
      return tf_compat.stack([*strings, ""])[None]

  def _replace_outputs(self, op: Operation) -> Optional[List[Tensor]]:
    """Returns the tensors to use for a new op's outputs; None keeps them."""
    if op.type not in _STATELESS_FORMS and not needs_recording(op):
      return None
    iterations = self._loop_counters.current_iterations()
    if iterations is None:
      # The op is in another function's trace, which may outlive this call.
      return None
    if op.type in _STATELESS_FORMS:
      seed = self._make_seed(self._next_position(op), iterations)
      output = _STATELESS_FORMS[op.type](op, seed)
      output.set_shape(op.outputs[0].shape)
      return [output]
    if not self._loop_counters.in_initial_scope():
      if op.type != "PyFunc":  # Most Python functions give the same each time.
        raise _unrepeatable_error(op.type, "a `cond` or a loop")
      return None
    start = len(self._recorded_outputs)
    self._recorded_outputs += op.outputs
    if self._recording is None:
      return None
    with placement.on_host():
      strings = [self._recording[start + i] for i in range(len(op.outputs))]
    return list(map(_parse_recorded, op.outputs, strings))

  def _next_position(self, op: Operation) -> int:
    """Numbers a random op. Ops with the same explicit seed get one number.

    Such ops must draw alike, as when an image and its mask are flipped.
    """
    position = next(self._positions)
    seeds = op.get_attr("seed"), op.get_attr("seed2")
    if not any(seeds):
      return position
    return self._position_by_seed.setdefault((op.graph, *seeds), position)

  def _make_seed(self, position: int, iterations: Sequence[Tensor]) -> Tensor:
    with placement.on_host():
      seed = self._key + tf_compat.stack([self._index, position])
      for iteration in iterations:
        seed = stateless.stateless_random_uniform_int([2], seed, 0, _SEED_LIMIT)
        seed += math_ops.cast(iteration, dtypes.int32)
      return seed


def _parse_recorded(output: Tensor, serialized: Tensor) -> Tensor:
  """Returns the first pass's value of `output`, with the same gradient."""
  with placement.on_host():
    value = gen_parsing_ops.parse_tensor(serialized, output.dtype)
  value.set_shape(output.shape)
  if output.op.type != "RandomGamma":
    return value
  # Of the recorded ops only this one has a gradient, for its second input.
  alpha = output.op.inputs[1]
  fixed_alpha = array_ops.stop_gradient(alpha)
  derivative = array_ops.stop_gradient(
    gen_random_ops.random_gamma_grad(fixed_alpha, value)
  )
  return value + (alpha - fixed_alpha) * derivative


def check_no_hidden_random_ops(operations: Iterable[Operation]) -> None:
  """Refuses a random op in a `tf.function` that one of these ops calls.

  Such a function is traced only once, so its ops cannot be replaced. Branches
  and loop bodies are traced anew in each pass, and may have random ops.
  """

  # An item of the search is a function's graph and name, and whether it is
  # reached through a call of a `tf.function`.
  def list_callees(
    graph: Graph, nodes: Iterable[NodeDef], is_hidden: bool
  ) -> List[Tuple[Graph, str, bool]]:
    return [
      (graph, name, is_hidden or node.op in op_types.CALL)
      for node in nodes
      for name in traversal.called_function_names(node)
    ]

  def list_nodes(graph: Graph, name: str) -> Iterable[NodeDef]:
    return tf_graphs.function_definition(graph, name).node_def

  def expand(item: Tuple[Graph, str, bool]) -> List[Tuple[Graph, str, bool]]:
    graph, name, is_hidden = item
    return list_callees(graph, list_nodes(graph, name), is_hidden)

  roots = [
    item
    for op in operations
    for item in list_callees(op.graph, [op.node_def], False)
  ]
  for graph, name, is_hidden in traversal.walk(roots, expand):
    if not is_hidden:
      continue
    for node in list_nodes(graph, name):
      if (
        node.op in _STATELESS_FORMS
        or op_types.is_random_without_stateless_form(node.op)
      ):
        raise _unrepeatable_error(
          node.op, "a tf.function or a SavedModel that it calls"
        )


def _unrepeatable_error(op_type: str, location: str) -> ValueError:
  return ValueError(
    f"`encode_fn` has a {op_type} op inside {location}, where the second pass "
    "cannot be given the same numbers. Draw them outside it, use a stateless "
    "op with seeds from the batch, or remove the inner `tf.function` decorator."
  )


def save_variable(handle: Tensor) -> Tensor:
  """Returns the present value of a variable, which later writes leave alone."""
  with ops.device(handle.device):
    if variable_access.is_reference(handle):  # It is written in place.
      return gen_array_ops.deep_copy(handle)
    dtype = tf_tracing.handle_dtype(handle)
    return gen_resource_variable_ops.read_variable_op(handle, dtype)


def restore_variable(handle: Tensor, value: Tensor) -> MaybeOp:
  """Returns an op that assigns the result of `save_variable` back."""
  with ops.device(handle.device):
    if variable_access.is_reference(handle):
      return state_ops.assign(handle, value)
    return gen_resource_variable_ops.assign_variable_op(handle, value)
