"""Takes a micro-batch's slice of a tensor, and joins such slices again.

The examples may be on any axis, and folded with other things; see `Layout`.
"""

from typing import Any, List, NamedTuple

from tensorflow.python.framework import dtypes
from tensorflow.python.ops import array_ops, math_ops

from ..analysis import dims
from ..analysis.dims import MaybeDim
from ..analysis.facts import Layout
from ..compat import tf_graphs
from ..compat.type_aliases import Tensor
from .copying import Size, at_least_one, pack_sizes, read_size


class Span(NamedTuple):
  """Where a micro-batch lies in its batch."""

  start: Size
  size: Size
  total: Size


def take_slice(
  whole: Tensor, layout: Layout, size: MaybeDim, span: Span
) -> Tensor:
  """Returns the part of `whole` that belongs to a micro-batch.

  Args:
    whole: The whole batch's tensor.
    layout: Where its examples are.
    size: The symbolic size of that axis. If this does not show that the axis
      holds the batch, it may also have the size 1, and is then broadcast.
    span: The micro-batch.
  """
  axis, is_folded = layout.axis, layout.outer != dims.ONE
  per_example: Any = dims.as_int(dims.divide(size, layout.batch.size))
  if is_folded:
    whole, axis = _unfold(whole, layout, span.total), axis + 1
    per_example = dims.as_int(layout.inner)
  length = read_size(whole, axis)
  if per_example is None:
    per_example = length // at_least_one(span.total)
  count = span.size * per_example
  if dims.divide(size, layout.batch.size) is None:
    is_broadcast = math_ops.equal(length, 1) & math_ops.greater(span.total, 1)
    count += math_ops.cast(is_broadcast, dtypes.int32)
  rows = slice_axis(whole, axis, span.start * per_example, count)
  return _merge_with_next(rows, axis - 1) if is_folded else rows


def slice_axis(whole: Tensor, axis: int, start: Size, count: Size) -> Tensor:
  """Returns `count` entries of one axis, and keeps the other static sizes."""
  # Each axis gets its length. For a length of -1, or a slice by `[a:b]`, XLA
  # pads the whole batch to twice its size on every axis.
  sizes = _read_shape(whole)
  rank = len(sizes)
  if tf_graphs.in_xla_function() and not isinstance(sizes[axis], int):
    # XLA checks the bounds of a slice even in a loop that never runs.
    edges: List[Size] = [0] * (2 * rank)
    edges[2 * axis + 1] = math_ops.maximum(count - sizes[axis], 0)
    whole = array_ops.pad(whole, pack_sizes(edges, [rank, 2], dtypes.int32))
  sizes[axis] = count
  starts = [start if a == axis else 0 for a in range(rank)]
  rows = array_ops.slice(whole, _to_vector(starts), _to_vector(sizes))
  rows.set_shape([x if isinstance(x, int) else None for x in sizes])
  return rows


def to_rows(part: Tensor, layout: Layout, num_examples: Size) -> Tensor:
  """Rearranges a micro-batch's tensor, so that such tensors join on axis 0."""
  axis = layout.axis
  if layout.outer != dims.ONE:
    part, axis = _unfold(part, layout, num_examples), axis + 1
  others = [a for a in range(part.shape.ndims) if a != axis]
  return array_ops.transpose(part, [axis, *others]) if axis else part


def from_rows(rows: Tensor, layout: Layout) -> Tensor:
  """Undoes `to_rows`, for the joined rows of all micro-batches."""
  is_folded = layout.outer != dims.ONE
  axis, order = layout.axis + is_folded, list(range(1, rows.shape.ndims))
  if axis:
    rows = array_ops.transpose(rows, [*order[:axis], 0, *order[axis:]])
  return _merge_with_next(rows, layout.axis) if is_folded else rows


def _unfold(tensor: Tensor, layout: Layout, num_examples: Size) -> Tensor:
  """Gives the outer factor of the examples' axis an axis of its own."""
  sizes, axis = _read_shape(tensor), layout.axis
  outer: Any = dims.as_int(layout.outer)
  if outer is None:
    rest = num_examples * (dims.as_int(layout.inner) or 0)
    outer = sizes[axis] // at_least_one(rest)
  else:
    rest = sizes[axis] // max(outer, 1)
  sizes[axis : axis + 1] = [outer, rest]
  return array_ops.reshape(tensor, _to_vector(sizes))


def _merge_with_next(tensor: Tensor, axis: int) -> Tensor:
  sizes = _read_shape(tensor)
  sizes[axis : axis + 2] = [sizes[axis] * sizes[axis + 1]]
  return array_ops.reshape(tensor, _to_vector(sizes))


def _read_shape(tensor: Tensor) -> List[Any]:
  return [read_size(tensor, a) for a in range(tensor.shape.ndims)]


def _to_vector(sizes: List[Size]) -> Tensor:
  return pack_sizes(sizes, [len(sizes)], dtypes.int32)
