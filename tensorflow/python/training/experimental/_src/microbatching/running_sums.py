"""Sums of gradients that a loop in the graph carries along."""

from typing import Any, NamedTuple, Optional, Union

from tensorflow.python.framework import ops
from tensorflow.python.ops import array_ops, gen_array_ops, math_ops
from tensorflow.python.util import nest

from ..compat import tf_compat
from ..compat.type_aliases import Gradient, IndexedSlices, Tensor, TensorShape
from ..gradients import gradient_ops
from ..graph import fills, name_scopes


class Rows(NamedTuple):
  """A sparse sum: buffers of which the first `used` rows count.

  A full buffer has its duplicates merged and is given as much room again, so a
  micro-batch costs its own rows on average, and not all that came before.
  """

  values: Tensor
  ids: Tensor
  used: Tensor


Sum = Union[Tensor, Rows]


def zero(gradient: Gradient, shape: TensorShape) -> Sum:
  """An empty sum for gradients like this one, of a variable of this shape."""
  dtype = gradient_ops.accumulation_dtype(gradient.dtype)
  if not gradient_ops.is_sparse(gradient):
    with ops.name_scope(name_scopes.RUNNING_SUM):
      return fills.full(shape, dtype)
  # With a constant 0 here, Grappler may fold the sum's size to 0 for good.
  none = array_ops.placeholder_with_default(0, [])
  return Rows(
    array_ops.zeros([none, *shape.as_list()[1:]], dtype),
    array_ops.zeros([none], gradient.indices.dtype),
    none,
  )


def add(total: Sum, term: Gradient) -> Sum:
  """The new sum, with the static shapes of the old."""
  result: Any
  with ops.name_scope(name_scopes.RUNNING_SUM):
    if isinstance(total, Rows):
      result = _append(total, term)
    else:
      result = gradient_ops.add(total, term)
  nest.map_structure(lambda new, old: new.set_shape(old.shape), result, total)
  return result


def _append(total: Rows, term: Any) -> Rows:
  count = array_ops.size(term.indices)

  def with_room() -> Rows:
    held = as_gradient(total)
    distinct = array_ops.size(held.indices)
    room = distinct + 2 * count
    values, ids = (
      gradient_ops.pad_rows(x, room) for x in (held.values, held.indices)
    )
    return Rows(values, ids, distinct)

  is_full = total.used + count > array_ops.size(total.ids)
  values, ids, used = tf_compat.cond(is_full, with_room, lambda: total)
  places = math_ops.range(used, used + count)
  # A scatter would copy the buffer, to which the loop still refers.
  write = gen_array_ops.inplace_update
  return Rows(
    write(values, places, term.values),
    write(ids, places, term.indices),
    used + count,
  )


def as_gradient(total: Sum, shape: Optional[TensorShape] = None) -> Any:
  """A tensor, or merged `IndexedSlices`, with `shape` as their dense shape."""
  if not isinstance(total, Rows):
    return total
  values, ids, used = total
  dense = None if shape is None else ops.convert_to_tensor(shape, ids.dtype)
  return gradient_ops.merge_duplicate_rows(
    IndexedSlices(values[:used], ids[:used], dense)
  )
