"""Cuts a batch into pieces, and keeps their ops out of the collections."""

import contextlib
from typing import Any, Iterator, List, Tuple

from tensorflow.python.framework import ops
from tensorflow.python.ops import array_ops, math_ops
from tensorflow.python.util import nest

from . import ancestry, branching, tf_compat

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
def kept_out_of_collections(piece: Any) -> Iterator[List[Any]]:
  """Takes back what the block collects for one piece.

  Otherwise `tf.losses.get_total_loss` would count a piece twice. A variable's
  regularizer stays, since it is made only once.

  Yields:
    A list, which afterwards holds the `UPDATE_OPS` that the block added.
  """
  graph = ops.get_default_graph()
  keys = ops.GraphKeys
  before = {key: len(graph.get_collection(key)) for key in graph.collections}
  inputs = {tensor.op for tensor in nest.flatten(piece)}
  update_ops: List[Any] = []
  yield update_ops

  def is_for_piece(key: Any, item: Any) -> bool:
    if key in (keys.UPDATE_OPS, keys.LOSSES, keys.SUMMARIES):
      return True
    if not isinstance(item, (tf_compat.Tensor, ops.Operation)):
      return False
    op = getattr(item, "op", item)
    return not inputs.isdisjoint(ancestry.ancestors([op]))

  for key in graph.collections:
    items = graph.get_collection_ref(key)
    first = before.get(key, 0)
    if key == keys.UPDATE_OPS:
      update_ops.extend(items[first:])
    items[first:] = [x for x in items[first:] if not is_for_piece(key, x)]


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
