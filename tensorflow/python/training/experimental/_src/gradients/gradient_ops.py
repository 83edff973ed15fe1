"""Arithmetic that treats dense and sparse gradients alike."""

from typing import Any, Callable, List, Tuple

from tensorflow.python.framework import dtypes, ops
from tensorflow.python.ops import array_ops, math_ops

from ..base import tf_compat

Gradient = Any  # A Tensor or an IndexedSlices.
Pairs = List[Tuple[Gradient, Any]]  # (gradient, variable)


def is_sparse(gradient: Gradient) -> bool:
  return isinstance(gradient, tf_compat.IndexedSlices)


def values(gradient: Gradient) -> tf_compat.Tensor:
  """The numbers that a gradient holds."""
  return gradient.values if is_sparse(gradient) else gradient


def map_values(fn: Callable[[Any], Any], gradient: Gradient) -> Gradient:
  """Applies `fn` to a gradient's numbers; None stays None."""
  if gradient is None:
    return None
  if is_sparse(gradient):
    return tf_compat.IndexedSlices(
      fn(gradient.values), gradient.indices, gradient.dense_shape
    )
  return fn(gradient)


def wide_dtype(dtype: dtypes.DType) -> dtypes.DType:
  """The type to compute in: float32, or float64 for float64."""
  if dtype.is_complex:  # A cast would drop the imaginary part.
    raise ValueError(
      f"Complex values are not supported, got {dtype.base_dtype.name}. Keep "
      "the real and imaginary parts in two variables, joined by `tf.complex`."
    )
  is_double = dtype.base_dtype == dtypes.float64
  return dtypes.float64 if is_double else dtypes.float32


def cast(gradient: Gradient, dtype: dtypes.DType) -> Gradient:
  return map_values(lambda x: math_ops.cast(x, dtype.base_dtype), gradient)


def widen(gradient: Gradient) -> Gradient:
  return map_values(lambda x: cast(x, wide_dtype(x.dtype)), gradient)


def add(a: Gradient, b: Gradient) -> Gradient:
  """The sum of two gradients, widened, and sparse if both are."""
  a, b = widen(a), widen(b)
  if is_sparse(a) and is_sparse(b):
    return tf_compat.IndexedSlices(
      array_ops.concat([a.values, b.values], 0),
      array_ops.concat([a.indices, b.indices], 0),
      a.dense_shape,
    )
  return ops.convert_to_tensor(a) + ops.convert_to_tensor(b)


def merge_rows(gradient: Gradient) -> Gradient:
  """Adds up the duplicate rows of a sparse gradient; a dense one is kept."""
  if not is_sparse(gradient):
    return gradient
  ids, positions = array_ops.unique(gradient.indices)
  rows = math_ops.unsorted_segment_sum(
    gradient.values, positions, array_ops.size(ids)
  )
  return tf_compat.IndexedSlices(rows, ids, gradient.dense_shape)
