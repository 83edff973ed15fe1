"""Cuts a batch into pieces, and sets the scopes that each is built in."""

import contextlib
from typing import Any, Dict, Iterator, List, Sequence, Tuple

from tensorflow.python.framework import ops
from tensorflow.python.ops import array_ops, math_ops
from tensorflow.python.util import nest

from ..base import tf_compat
from ..graph import ancestry, branching, writes

_DISAGREE = "The tensors of `batch` must share their first dimension, got"


class Pieces:
  """A nest of tensors, cut along the first dimension.

  Attributes:
    count: The number of pieces.
  """

  def __init__(self, batch: Any, piece_size: int) -> None:
    self._structure = batch
    self._tensors = [_checked(tensor) for tensor in nest.flatten(batch)]
    if not self._tensors:
      raise ValueError("`batch` must hold at least one tensor.")
    known = [t.shape.as_list()[0] if t.shape else None for t in self._tensors]
    if len(set(known) - {None}) > 1:
      raise ValueError(f"{_DISAGREE} {known}.")
    self._piece_size = piece_size
    self._static_size = None
    size: Any = known[0]
    if None in known:
      sizes = tf_compat.stack([array_ops.shape(t)[0] for t in self._tensors])
      agree = math_ops.reduce_all(math_ops.equal(sizes, sizes[0]))
      check = tf_compat.assert_op(agree, [_DISAGREE, sizes], summarize=20)
      size = branching.after([check], sizes[0])
    elif size <= piece_size or size % piece_size == 0:
      self._static_size = min(size, piece_size)
    self._size = size
    self.count = (size + piece_size - 1) // piece_size

  def get(self, index: Any) -> Tuple[Any, tf_compat.Tensor]:
    """A piece, and the number of examples in it."""
    start = ops.convert_to_tensor(index) * self._piece_size
    end = math_ops.minimum(start + self._piece_size, self._size)
    parts = []
    for tensor in self._tensors:
      # Of unknown size until told, even where `index` is a constant.
      part = tensor[start : array_ops.placeholder_with_default(end, [])]
      if tensor.shape:
        part.set_shape([self._static_size, *tensor.shape.as_list()[1:]])
      parts.append(part)
    return nest.pack_sequence_as(self._structure, parts), end - start


@contextlib.contextmanager
def kept_out_of_collections(piece: Any) -> Iterator[Dict[str, List[Any]]]:
  """Takes back the losses, updates and summaries that the block collects.

  Otherwise `tf.losses.get_total_loss` would count them twice. A variable's
  regularizer stays, since it is made only once.

  Yields:
    A dict, which afterwards holds what was taken from each collection.
  """
  graph = ops.get_default_graph()
  before = {key: len(graph.get_collection(key)) for key in graph.collections}
  inputs = {tensor.op for tensor in nest.flatten(piece)}
  taken: Dict[str, List[Any]] = {}
  yield taken

  def is_for_piece(key: Any, item: Any) -> bool:
    if key in (ops.GraphKeys.UPDATE_OPS, ops.GraphKeys.SUMMARIES):
      return True
    is_tensor = isinstance(item, tf_compat.Tensor)
    if not is_tensor and not isinstance(item, ops.Operation):
      return False
    if is_tensor and item.dtype.is_floating and "/Regularizer" not in item.name:
      return True
    return not inputs.isdisjoint(
      ancestry.ancestors([getattr(item, "op", item)])
    )

  for key in graph.collections:
    items = graph.get_collection_ref(key)
    added = items[before.get(key, 0) :]
    del items[before.get(key, 0) :]
    for item in added:
      (taken.setdefault(key, []) if is_for_piece(key, item) else items).append(
        item
      )


def snapshots_outdated_since(start: ops.Operation) -> List[Any]:
  """The variables with a snapshot that an op made after `start` may write."""
  known = tf_compat.all_variables()
  parts = [part for whole in known for part in tf_compat.components(whole)]
  return [
    v for v in parts if tf_compat.has_snapshot(v) and writes.since(start, v)
  ]


@contextlib.contextmanager
def seeing_earlier_writes(written: Sequence[Any], turn: Any) -> Iterator[None]:
  """Has the block read `written` only once the tensor `turn` has its value.

  A parameter server or a `caching_device` would give every piece the value from
  before the loop, and moving averages would go wrong.
  """
  with contextlib.ExitStack() as scopes:
    with ops.control_dependencies([turn]):
      scopes.enter_context(tf_compat.reading_afresh(written))
    yield


def _checked(value: Any) -> tf_compat.Tensor:
  try:
    tensor = ops.convert_to_tensor(value)
  except (TypeError, ValueError) as error:
    raise ValueError(
      f"`batch` must be a nest of dense tensors, got {value!r}. Pad sparse and "
      "ragged tensors first."
    ) from error
  if tensor.shape.ndims == 0:
    raise ValueError(
      f"`batch` holds a scalar, {value!r}, which cannot be cut. Let `loss_fn` "
      "use it directly."
    )
  return tensor
