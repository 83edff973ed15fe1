"""Sums of gradients that a loop in the graph carries along."""

from typing import Optional, Tuple, Union

from tensorflow.python.framework import ops
from tensorflow.python.ops import array_ops
from tensorflow.python.util import nest

from ..base.aliases import Gradient, IndexedSlices, Tensor, TensorShape
from ..gradients import gradient_ops
from ..graph import fills
from ..memory import purposes

# A dense sum, or the (rows, ids) of a sparse one.
Sum = Union[Tensor, Tuple[Tensor, Tensor]]


def zero(gradient: Gradient, shape: TensorShape) -> Sum:
  """An empty sum for gradients like this one, of a variable of this shape."""
  dtype = gradient_ops.wide_dtype(gradient.dtype)
  if not gradient_ops.is_sparse(gradient):
    with ops.name_scope(purposes.RUNNING_SUM):
      return fills.full(shape, dtype)
  # With a constant 0 here, Grappler may fold the sum's size to 0 for good.
  none = array_ops.placeholder_with_default(0, [])
  return (
    array_ops.zeros([none, *shape.as_list()[1:]], dtype),
    array_ops.zeros([none], gradient.indices.dtype),
  )


def add(total: Sum, term: Gradient) -> Sum:
  """The new sum, with the static shapes of the old. Rows are merged."""
  with ops.name_scope(purposes.RUNNING_SUM):
    added = gradient_ops.merge_rows(gradient_ops.add(as_gradient(total), term))
  result: Sum = (
    (added.values, added.indices) if gradient_ops.is_sparse(added) else added
  )
  nest.map_structure(lambda new, old: new.set_shape(old.shape), result, total)
  return result


def as_gradient(total: Sum, shape: Optional[TensorShape] = None) -> Gradient:
  """A tensor, or `IndexedSlices`, which get `shape` as their dense shape."""
  if not isinstance(total, tuple):
    return total
  rows, ids = total
  if shape is None:
    return IndexedSlices(rows, ids)
  return IndexedSlices(rows, ids, ops.convert_to_tensor(shape, ids.dtype))
