"""Tensors with a row for each example, which a user's function returns."""

from typing import Optional, Sequence

from tensorflow.python.framework import ops
from tensorflow.python.ops import array_ops, math_ops
from tensorflow.python.util import nest

from ..compat import tf_compat, tf_graphs
from ..compat.type_aliases import MaybeOp, Nest, Tensor, TensorLike
from ..graph import placement
from . import batches

_ROWS = (
  "What is joined over micro-batches must have one row for each example. "
  "Return a vector for each, and reduce them afterwards. The examples and the "
  "rows number"
)


def tensors(value: Nest, what: str) -> Nest:
  """`value` as a nest of dense tensors, each of a known rank."""

  def converted(leaf: TensorLike) -> Tensor:
    try:
      tensor = ops.convert_to_tensor(leaf)
    except (TypeError, ValueError):
      tensor = None
    if tensor is None or tensor.shape.ndims is None:
      raise ValueError(
        f"{what} must be a nest of dense tensors whose rank is known, got "
        f"{leaf!r}. Pad it, or call its `set_shape`."
      )
    return tensor

  return nest.map_structure(converted, value)


def check_static(outputs: Sequence[Tensor], batch: batches.Batch) -> None:
  for x in outputs:
    dims = x.shape.as_list()
    if not dims or not x.shape[:1].is_compatible_with([batch.static_size]):
      raise ValueError(f"{_ROWS} {batch.static_size} and {dims[:1]} in {x}.")


def check(outputs: Sequence[Tensor], size: Tensor) -> Optional[MaybeOp]:
  """An op that fails the run unless each of `outputs` has `size` rows."""
  if not outputs or tf_graphs.in_xla_function():
    return None
  rows = tf_compat.stack([array_ops.shape(x)[0] for x in outputs])
  with placement.on_host():
    agree = math_ops.reduce_all(math_ops.equal(rows, size))
    return tf_compat.assert_op(agree, [_ROWS, size, rows], summarize=20)
