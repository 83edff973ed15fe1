"""Converts sizes and positions between the whole batch and a micro-batch."""

from typing import Any, List, Optional, Sequence, Tuple

import numpy as np
from tensorflow.python.ops import array_ops, math_ops

from ..analysis import dims
from ..analysis.facts import Fact, Pointer
from ..analysis.steps import SizeArgument
from ..compat import tf_compat, tf_graphs
from ..compat.type_aliases import Tensor
from ..gradients import gradient_ops
from ..graph import control_deps, placement
from . import copying
from .copying import Size
from .slicing import Span

_STRAY_INDEX = (
  "An index that is computed from `tf.range(batch_size)` points into another "
  "example, which a micro-batch may not hold. Keep each position between 0 and "
  "the sequence's length. The op is"
)


def rescale(
  sizes: Tensor, indices: Sequence[int], old: Size, new: Size
) -> Tensor:
  """Changes some items from a multiple of `old` to that multiple of `new`."""
  mask = _make_mask(sizes, indices)
  divisor = math_ops.cast(copying.at_least_one(old), sizes.dtype)
  factor = math_ops.cast(new, sizes.dtype)
  return sizes // (divisor * mask + (1 - mask)) * (factor * mask + (1 - mask))


def forget_sizes(sizes: Tensor, indices: Sequence[int]) -> Tensor:
  """Sets some items to -1, which stands for an unknown size."""
  mask = _make_mask(sizes, indices)
  return sizes * (1 - mask) - mask


def _make_mask(sizes: Tensor, indices: Sequence[int]) -> np.ndarray:
  mask = np.zeros([x or 0 for x in sizes.shape.as_list()], sizes.dtype.name)
  mask.flat[list(indices)] = 1
  return mask


def scale_down(
  sizes: Tensor, fact: Fact, argument: SizeArgument, span: Span
) -> Tensor:
  """Like `rescale` to a micro-batch, in a form that keeps static shapes."""
  assert argument.batch
  total = argument.batch.size
  numbers: List[Any] = [
    dims.as_int(dims.divide(x, total) if i in argument.indices else x)
    for i, x in enumerate(fact.items or ())
  ]
  if None in numbers:
    return rescale(sizes, argument.indices, span.total, span.size)
  for i in argument.indices:
    numbers[i] = span.size if numbers[i] == 1 else numbers[i] * span.size
  return copying.pack_sizes(numbers, sizes.shape.as_list(), sizes.dtype)


def weigh_mean(mean: Tensor, span: Span) -> Tensor:
  """Returns a micro-batch's term of the whole batch's mean."""
  wide = gradient_ops.upcast(mean)
  size, total = (math_ops.cast(x, wide.dtype) for x in (span.size, span.total))
  # A micro-batch may have none of the rows that a mask selects.
  return math_ops.cast(math_ops.mul_no_nan(wide, size / total), mean.dtype)


def shift_indices(
  indices: Tensor, pointer: Pointer, length: Size, span: Span, op_name: str
) -> Tuple[Tensor, Optional[Tensor]]:
  """Makes positions in the batch positions in the micro-batch.

  Args:
    indices: The positions.
    pointer: What is known of them.
    length: The size of the micro-batch's axis that they point into.
    span: The micro-batch.
    op_name: The op that takes them.

  Returns:
    The new positions, which fail the run if one is out of range. XLA would drop
    that check, so there the second item tells whether one is.
  """
  start, size, length = (
    math_ops.cast(x, indices.dtype) for x in (span.start, span.size, length)
  )
  offset = length // math_ops.maximum(size, 1) * start
  if pointer.column is not None:
    width = copying.read_size(indices, -1)
    offset *= array_ops.one_hot(pointer.column, width, dtype=indices.dtype)
  positions = shifted = indices - offset
  if pointer.is_proved:
    return shifted, None
  if pointer.column is not None:
    positions = shifted[..., pointer.column]
  is_stray = math_ops.reduce_any((positions < 0) | (positions >= length))
  if tf_graphs.in_xla_function():
    return shifted, is_stray
  with placement.on_host():
    check = tf_compat.assert_op(~is_stray, [_STRAY_INDEX, op_name])
  return control_deps.identity_after([check], shifted), None


def replace_by_nan_if(is_stray: Tensor, output: Tensor, op_name: str) -> Tensor:
  if not output.dtype.is_floating:
    raise ValueError(
      f"Under XLA, nothing can check that `{op_name}` gathers integers from "
      "each example's own rows. Use `tf.gather` with `batch_dims`."
    )
  nan = math_ops.cast(np.nan, output.dtype)
  return array_ops.where_v2(is_stray, nan, output)
