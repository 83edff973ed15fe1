"""Has two copies of a model draw the same random numbers, with no change to it.

Keeping the numbers would take several times the memory of the outputs. So each
common random op is swapped, as it is built, for its stateless twin. The seed is
made of a key that is new in each run, the micro-batch's index, the op's place
in the model, and the turn of any loop around it. The results of the rare ops
with no twin are recorded in the first pass, and read back in the second.
"""

import itertools
import re
from typing import (
  Callable,
  ContextManager,
  Dict,
  Hashable,
  Iterable,
  List,
  Optional,
  Sequence,
)

from tensorflow.core.framework import node_def_pb2
from tensorflow.python.framework import dtypes
from tensorflow.python.ops import (
  array_ops,
  gen_parsing_ops,
  gen_random_ops,
  math_ops,
  random_ops,
  sort_ops,
)
from tensorflow.python.ops import gen_stateless_random_ops as stateless

from ..compat import tf_compat, tf_graphs, tf_tracing
from ..compat.type_aliases import Graph, Operation, Tensor
from ..graph import placement

# Seeds are int32, which a GPU keeps on the host. This leaves room to add.
_SEED_LIMIT = 2**30


def _of_shape(draw: Callable[..., Tensor]) -> Callable[..., Tensor]:
  return lambda op, seed: draw(op.inputs[0], seed, op.outputs[0].dtype)


def _shuffled(op: Operation, seed: Tensor) -> Tensor:
  items = op.inputs[0]
  ranks = stateless.stateless_random_uniform(
    array_ops.shape(items)[:1], seed, dtypes.float64
  )
  return array_ops.gather(items, sort_ops.argsort(ranks))


_TWINS: Dict[str, Callable[[Operation, Tensor], Tensor]] = {
  "Multinomial": lambda op, seed: stateless.stateless_multinomial(
    *op.inputs, seed, op.outputs[0].dtype
  ),
  "RandomShuffle": _shuffled,
  "RandomStandardNormal": _of_shape(stateless.stateless_random_normal),
  "RandomUniform": _of_shape(stateless.stateless_random_uniform),
  "RandomUniformInt": lambda op, seed: stateless.stateless_random_uniform_int(
    op.inputs[0], seed, op.inputs[1], op.inputs[2]
  ),
  "TruncatedNormal": _of_shape(stateless.stateless_truncated_normal),
}
_WITHOUT_TWIN = re.compile(
  r"RandomGamma|RandomPoisson(V2)?|ParameterizedTruncatedNormal"
  r"|\w+CandidateSampler|SampleDistortedBoundingBox(V2)?"
)


def new_key() -> Tensor:
  """It follows `tf.set_random_seed`."""
  with placement.on_host():
    return random_ops.random_uniform([2], 0, _SEED_LIMIT, dtypes.int32)


def is_recorded(op: Operation) -> bool:
  return op.type == "PyFunc" or bool(_WITHOUT_TWIN.fullmatch(op.type))


class Draws:
  """The random numbers of one micro-batch in one pass."""

  def __init__(
    self, key: Tensor, index: Tensor, record: Optional[Tensor] = None
  ) -> None:
    """In the second pass, `record` is what the first's `record()` gave."""
    self._key = key
    self._index = index
    self._earlier = record
    self._places = itertools.count()
    self._seeded: Dict[Hashable, int] = {}
    self._loops = tf_tracing.LoopCounters()
    self._results: List[Tensor] = []

  def building(self) -> ContextManager[None]:
    """The scope to call the model in."""
    return tf_tracing.replace_op_outputs(self._replace)

  def record(self) -> Tensor:
    """A row of strings, which hold what the ops with no twin have given."""
    with placement.on_host():
      texts = list(map(gen_parsing_ops.serialize_tensor, self._results))
      return tf_compat.stack([*texts, ""])[None]

  def _replace(self, op: Operation) -> Optional[List[Tensor]]:
    if op.type not in _TWINS and not is_recorded(op):
      return None
    turns = self._loops.around()
    if turns is None:  # Another function's trace, which may outlive this call.
      return None
    if op.type in _TWINS:
      drawn = _TWINS[op.type](op, self._seed(self._place(op), turns))
      drawn.set_shape(op.outputs[0].shape)
      return [drawn]
    if not self._loops.is_home():
      if op.type != "PyFunc":  # Most of those give the same each time.
        raise _unrepeatable(op.type, "a `cond` or a loop")
      return None
    place = len(self._results)
    self._results += op.outputs
    if self._earlier is None:
      return None
    with placement.on_host():
      texts = [self._earlier[i] for i in range(place, len(self._results))]
    return list(map(_read_back, op.outputs, texts))

  def _place(self, op: Operation) -> int:
    """Ops with one seed draw alike, as the flips of an image and its mask."""
    place, seeds = (
      next(self._places),
      (op.get_attr("seed"), op.get_attr("seed2")),
    )
    if not any(seeds):
      return place
    return self._seeded.setdefault((op.graph, *seeds), place)

  def _seed(self, place: int, turns: Sequence[Tensor]) -> Tensor:
    with placement.on_host():
      seed = self._key + tf_compat.stack([self._index, place])
      for turn in turns:
        seed = stateless.stateless_random_uniform_int([2], seed, 0, _SEED_LIMIT)
        seed += math_ops.cast(turn, dtypes.int32)
      return seed


def _read_back(output: Tensor, text: Tensor) -> Tensor:
  with placement.on_host():
    value = gen_parsing_ops.parse_tensor(text, output.dtype)
  value.set_shape(output.shape)
  if output.op.type != "RandomGamma":
    return value
  # Of all these ops, only this one has a gradient: by its second input.
  alpha = output.op.inputs[1]
  fixed = array_ops.stop_gradient(alpha)
  slope = array_ops.stop_gradient(
    gen_random_ops.random_gamma_grad(fixed, value)
  )
  return value + (alpha - fixed) * slope


def reseed(made: Iterable[Operation]) -> None:
  """Gives these seeded random ops other numbers than their twins elsewhere."""
  for op in made:
    if tf_graphs.is_stateful(op) and "seed2" in op.node_def.attr:
      if op.get_attr("seed") or op.get_attr("seed2"):
        tf_graphs.set_int_attr(op, "seed2", op.get_attr("seed2") + 2**32)


def check_in_reach(made: Iterable[Operation]) -> None:
  """Refuses a random op in a function that these ops call."""
  for op in made:
    found = _random_below(op.graph, op.node_def, False)
    if found is not None:
      raise _unrepeatable(found, "a tf.function or a SavedModel that it calls")


def _random_below(
  graph: Graph, node: node_def_pb2.NodeDef, is_called: bool
) -> Optional[str]:
  if is_called and (node.op in _TWINS or _WITHOUT_TWIN.fullmatch(node.op)):
    return node.op
  is_called = is_called or node.op.endswith("PartitionedCall")
  called = [f.name for a in node.attr.values() for f in (a.func, *a.list.func)]
  for name in filter(None, called):
    for inner in tf_graphs.function_definition(graph, name).node_def:
      found = _random_below(graph, inner, is_called)
      if found is not None:
        return found
  return None


def _unrepeatable(kind: str, where: str) -> ValueError:
  return ValueError(
    f"`encode_fn` has a {kind} op inside {where}, where the second pass cannot "
    "be given the same numbers. Draw them outside it, use a stateless op with "
    "seeds from the batch, or remove the inner `tf.function` decorator."
  )
