"""Makes each pass over a micro-batch draw the same random numbers.

Keeping the numbers would take much memory. So a stateful random op is replaced
by its stateless form. The seed is made of a key that is new in each run, the
op's position in the model, the micro-batch's index, and the iteration of any
loop around the op. A random op with no such form runs once, on the whole batch.
"""

from typing import (
  Callable,
  Dict,
  Hashable,
  Iterable,
  List,
  Optional,
  Sequence,
  Tuple,
  Union,
)

from tensorflow.python.framework import dtypes, random_seed
from tensorflow.python.ops import array_ops, gen_random_ops, math_ops, sort_ops
from tensorflow.python.ops import gen_stateless_random_ops as stateless

from ..analysis.program import Node
from ..compat import tf_compat, tf_graphs
from ..compat.type_aliases import DType, Tensor
from ..graph import op_types, placement, traversal

# Seeds are int32, which a GPU keeps on the host. This limit leaves room to add.
_SEED_LIMIT = 2**30
# Multiples of this number, the golden ratio of 2**32, are spread evenly.
_SEED_STRIDE = 1640531527

# Maps the inputs of a stateful op, a seed and the output's dtype to the output.
_StatelessForm = Callable[[Sequence[Tensor], Tensor, DType], Tensor]


def _fill_shape_by(draw: Callable[..., Tensor]) -> _StatelessForm:
  return lambda inputs, seed, dtype: draw(inputs[0], seed, dtype)


def _shuffle(inputs: Sequence[Tensor], seed: Tensor, dtype: DType) -> Tensor:
  sort_keys = stateless.stateless_random_uniform(
    array_ops.shape(inputs[0])[:1], seed, dtypes.float64
  )
  return array_ops.gather(inputs[0], sort_ops.argsort(sort_keys))


_STATELESS_FORMS: Dict[str, _StatelessForm] = {
  "Multinomial": lambda inputs, seed, dtype: stateless.stateless_multinomial(
    *inputs, seed, dtype
  ),
  "RandomShuffle": _shuffle,
  "RandomStandardNormal": _fill_shape_by(stateless.stateless_random_normal),
  "RandomUniform": _fill_shape_by(stateless.stateless_random_uniform),
  "RandomUniformInt": lambda inputs, seed, _: (
    stateless.stateless_random_uniform_int(inputs[0], seed, *inputs[1:])
  ),
  "TruncatedNormal": _fill_shape_by(stateless.stateless_truncated_normal),
}


class RandomStream:
  """The random numbers of all the loops of one step.

  Attributes:
    keys: Two keys, of two integers each, that are new in each run. The second
      is for the ops that have a seed, and is the same in each process.
  """

  def __init__(self, nodes: Iterable[Node]) -> None:
    """Takes the nodes that draw numbers, themselves or in their bodies."""
    every_node = list_with_inner_nodes(nodes)
    seeds = next(filter(any, map(read_seeds, every_node)), (0, 0))
    # Keras 3's dropout has its seed in a variable, and none in its ops.
    default_seeds = [x or 0 for x in random_seed.get_seed(None)]
    with placement.on_host():
      keys = [
        gen_random_ops.random_uniform_int([2], 0, _SEED_LIMIT, *x)
        for x in [default_seeds, seeds]
      ]
      self.keys = tf_compat.stack(keys)
    self._positions: Dict[Hashable, int] = {}
    self._first_sizes: Dict[Tuple[int, ...], Optional[int]] = {}

  def draw(
    self,
    node: Node,
    inputs: Sequence[Tensor],
    keys: Tensor,
    index: Union[int, Tensor],
    iterations: Sequence[Tensor],
  ) -> Tensor:
    """Returns the output of a stateful random op.

    Args:
      node: The op.
      inputs: Its inputs.
      keys: `self.keys`, in a form that the current place can use.
      index: A number for the micro-batch. It is the same in all of them if they
        share the op's numbers.
      iterations: The counters of the loops around the op.
    """
    with placement.on_host():
      key = keys[int(any(read_seeds(node)))]
      seed = key + tf_compat.stack([index, self._find_position(node)])
      for iteration in iterations:
        seed = stateless.stateless_random_uniform_int([2], seed, 0, _SEED_LIMIT)
        seed += iteration
    if node.is_seed_access:
      shape = node.outputs[0].tensor.shape
      state = stateless.stateless_random_uniform_int(
        shape, seed, 0, _SEED_LIMIT
      )
      return math_ops.cast(state, node.outputs[0].dtype)
    return _STATELESS_FORMS[node.type](inputs, seed, node.outputs[0].dtype)

  def _find_position(self, node: Node) -> int:
    """Numbers a random op. Ops that would draw alike get one number.

    Those have one seed, and as many numbers for each example, as when an image
    and its mask are flipped. Ops of two inner functions may have one seed by
    chance, and drift apart if their sizes differ. XLA ignores the seeds.
    """
    seeds = read_seeds(node)
    identity: Hashable = node
    if any(seeds) and not tf_graphs.in_xla_function():
      size = node.outputs[0].tensor.shape[1:].num_elements()
      first_size = self._first_sizes.setdefault(seeds, size)
      is_alike = size == first_size or None in (size, first_size)
      identity = seeds if is_alike else (seeds, size)
    return self._positions.setdefault(identity, len(self._positions))


def list_with_inner_nodes(nodes: Iterable[Node]) -> List[Node]:
  """Returns some nodes, and those of their branches and loops."""
  return list(
    traversal.walk(
      nodes, lambda node: [x for body in node.bodies for x in body.nodes]
    )
  )


def read_seeds(node: Node) -> Tuple[int, ...]:
  """Returns an op's two seeds, which are 0 if it and its graph have none."""
  return tuple(node.attrs[x].i for x in ("seed", "seed2") if x in node.attrs)


def vary_seed(node: Node, inputs: List[Tensor], index: Tensor) -> None:
  """Changes the seed among a stateless op's inputs by the micro-batch's index.

  Otherwise all micro-batches would get the same dropout mask. Two ops that have
  one seed, as in `tf.recompute_grad`, still draw alike.
  """
  position = op_types.find_seed_inputs(node.type)[0]
  seed = inputs[position]
  dtype = dtypes.int64 if seed.dtype == dtypes.uint64 else seed.dtype
  offset = math_ops.cast(index * _SEED_STRIDE, dtype)
  if dtype == seed.dtype:
    inputs[position] = seed + offset
  else:
    varied = array_ops.bitcast(seed, dtype) + offset
    inputs[position] = array_ops.bitcast(varied, seed.dtype)
