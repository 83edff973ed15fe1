"""Sums that come out as one backward pass over the whole batch would give them.

Unlike in `running_sums`, the rows of a sparse gradient are joined and never
merged: Keras clips, and Keras 3's Adam squares, each duplicate row by itself.
And XLA can compile these, since no size depends on a value.
"""

from typing import NamedTuple, Union, cast

import numpy as np
from tensorflow.python.framework import dtypes, ops
from tensorflow.python.ops import array_ops, list_ops, math_ops

from ..compat import tf_graphs
from ..compat.type_aliases import Gradient, IndexedSlices, Tensor, TensorShape
from ..gradients import gradient_ops


class Lists(NamedTuple):
  """A sparse sum: tensor lists, with an item for each micro-batch."""

  values: Tensor
  ids: Tensor


Sum = Union[Tensor, Lists]


def begin(first: Gradient, more: Union[int, Tensor]) -> Sum:
  """A sum that holds `first`, and has room for `more` gradients like it."""
  if not gradient_ops.is_sparse(first):
    return gradient_ops.cast(
      first, gradient_ops.accumulation_dtype(first.dtype)
    )
  # XLA compiles `add` even if it never runs. `end` drops the spare item.
  room = math_ops.maximum(more, int(tf_graphs.in_xla_function()))
  return Lists(
    *(
      list_ops.tensor_list_reserve(_rows(x), room, x.dtype)
      for x in (first.values, first.indices)
    )
  )


def add(total: Sum, term: Gradient, index: Tensor) -> Sum:
  """The sum with the gradient number `index` of those `more`."""
  if isinstance(total, Lists):
    rows = cast(IndexedSlices, term)
    put = list_ops.tensor_list_set_item
    return Lists(
      put(total.values, index, rows.values), put(total.ids, index, rows.indices)
    )
  result = total + math_ops.cast(ops.convert_to_tensor(term), total.dtype)
  result.set_shape(total.shape)
  return result


def end(total: Sum, first: Gradient, more: Union[int, Tensor]) -> Gradient:
  """The gradient of the whole batch."""

  def joined(held: Tensor, x: Tensor) -> Tensor:
    rows = list_ops.tensor_list_concat(held, x.dtype, _rows(x))
    used = array_ops.shape(rows)[0] * math_ops.minimum(more, 1)
    return array_ops.concat([rows[:used], x], 0)

  if gradient_ops.is_sparse(first):
    values, ids = map(joined, total, (first.values, first.indices))
    return IndexedSlices(values, ids, first.dense_shape)
  result = math_ops.cast(total, first.dtype)
  if not gradient_ops.was_float16(first):
    return result
  # One pass would have overflowed here, and the loss scale must hear of it.
  fits = math_ops.is_finite(math_ops.cast(result, dtypes.float16))
  return array_ops.where_v2(fits, result, math_ops.cast(np.inf, result.dtype))


def _rows(x: Tensor) -> TensorShape:
  return TensorShape([None]).concatenate(x.shape[1:])
