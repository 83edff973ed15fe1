"""Checks a user's sample of inputs, which stands in for the input pipeline."""

from typing import (
  Dict,
  Iterable,
  List,
  Mapping,
  NamedTuple,
  Optional,
  Sequence,
  Set,
)

import numpy as np

from ..compat.type_aliases import FeedDict, Graph, Operation, Tensor
from ..graph import op_types, traversal


class Sample(NamedTuple):
  """The inputs that a user has given.

  Attributes:
    arrays: The inputs that have a row for each example.
    other_feeds: The other inputs, such as a dropout rate.
    size: The number of examples.
    is_fixed: Whether the graph takes only batches of that size.
  """

  arrays: Dict[Tensor, np.ndarray]
  other_feeds: Dict[Tensor, object]
  size: int
  is_fixed: bool

  def make_feeds(self, indices: np.ndarray) -> Dict[Tensor, object]:
    """Returns the `feed_dict` for a batch of the examples at `indices`."""
    batch = {tensor: array[indices] for tensor, array in self.arrays.items()}
    return {**self.other_feeds, **batch}


def check_sample(
  graph: Graph, sample: FeedDict, feed_dict: Optional[FeedDict]
) -> Sample:
  """Validates the user's `sample` and `feed_dict`, and combines them."""
  if not isinstance(sample, Mapping) or not sample:
    raise ValueError(
      f"`sample` must map each per-example tensor to an array, got {sample!r}. "
      "Put other inputs in `feed_dict`."
    )
  arrays = {
    tensor: np.asarray(value)
    for tensor, value in _key_by_tensor(graph, sample).items()
  }
  sizes = {len(array) if array.ndim else 0 for array in arrays.values()}
  static_sizes = {x.shape.as_list()[0] for x in arrays if x.shape.ndims}
  static_sizes.discard(None)
  if len(sizes | static_sizes) > 1 or 0 in sizes:
    shapes = {x.name: (str(x.shape), arrays[x].shape) for x in arrays}
    raise ValueError(
      "The arrays of `sample` must have one row for each example, as many as "
      f"their tensors take, got {shapes}. Put other inputs in `feed_dict`."
    )
  size = sizes.pop()

  other_feeds = _key_by_tensor(graph, feed_dict or {})
  for tensor, value in other_feeds.items():
    takes_any_size = tensor.shape.ndims and tensor.shape.as_list()[0] is None
    if tensor in arrays or (
      takes_any_size and np.asarray(value).shape[:1] == (size,)
    ):
      raise ValueError(
        f"{tensor.name} seems to have a row for each example, so it belongs in "
        "`sample` alone. If it has not, use a sample of another size."
      )
  return Sample(arrays, other_feeds, size, bool(static_sizes))


def _key_by_tensor(graph: Graph, feeds: FeedDict) -> Dict[Tensor, object]:
  """Returns `feeds` with names, and tuples of tensors, turned into tensors."""
  by_tensor: Dict[Tensor, object] = {}
  for key, value in feeds.items():
    if isinstance(key, tuple):
      nested = dict(zip(key, value))  # type: ignore[call-overload]
      by_tensor.update(_key_by_tensor(graph, nested))
    elif isinstance(key, (str, Tensor)):
      by_tensor[graph.as_graph_element(key, allow_operation=False)] = value
    else:
      raise ValueError(
        f"Only dense tensors can be fed from a sample, got {key!r}. Feed what "
        "it is made from, such as serialized examples or padded ids."
      )
  return by_tensor


def find_needed_ops(
  roots: Iterable[Operation], fed: Iterable[Tensor]
) -> Set[Operation]:
  """Returns the ops that a Session runs for `roots`, if `fed` are fed."""
  fed_names = {tensor.name for tensor in fed}

  def is_fed_placeholder(op: Operation) -> bool:
    return op.type.startswith("Placeholder") and op.outputs[0].name in fed_names

  def unfed_parents(op: Operation) -> List[Operation]:
    producers = [x.op for x in op.inputs if x.name not in fed_names]
    awaited = [x for x in op.control_inputs if not is_fed_placeholder(x)]
    return producers + awaited

  return set(traversal.walk(roots, unfed_parents))


def check_self_contained(
  needed: Sequence[Operation], fed: Iterable[Tensor]
) -> None:
  """Refuses ops that would take input, or wait for another process."""
  unfed_names = {x.name for op in needed for x in op.inputs}
  unfed_names -= {tensor.name for tensor in fed}
  for op in reversed(needed):
    if op.type == "Placeholder" or op_types.consumes_input(op.type):
      names = (x.name for x in op.outputs if x.name in unfed_names)
      raise ValueError(
        f"The gradients need the input {next(names, op.name)}. Put it in "
        "`sample` if it has a row for each example, and else in `feed_dict`."
      )
    if op_types.waits_for_other_replicas(op.type):
      raise ValueError(
        f"The gradients need {op.name}, which waits for other replicas. Use "
        "the model as it is built for one device."
      )
