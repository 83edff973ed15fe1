"""Arithmetic that treats dense and sparse gradients alike."""

from typing import TYPE_CHECKING, Any, Callable, Dict, List, Optional, TypeVar

import numpy as np
from tensorflow.python.framework import constant_op, dtypes, ops
from tensorflow.python.ops import array_ops, gen_math_ops, math_ops

from ..compat import tf_graphs
from ..compat.type_aliases import DType, Gradient, IndexedSlices, Tensor
from ..graph import placement

if TYPE_CHECKING:
  from typing_extensions import TypeIs

# A function of this type gives None for None, and keeps a gradient's kind.
G = TypeVar("G", bound=Optional[Gradient])


def is_sparse(gradient: object) -> "TypeIs[IndexedSlices]":
  return isinstance(gradient, IndexedSlices)


def values(gradient: Gradient) -> Tensor:
  """The numbers that a gradient holds."""
  return gradient.values if is_sparse(gradient) else gradient


def component_tensors(gradient: Gradient) -> List[Tensor]:
  """A gradient's numbers and, if it is sparse, their indices."""
  return (
    [gradient.values, gradient.indices] if is_sparse(gradient) else [gradient]
  )


def map_values(fn: Callable[[Tensor], Tensor], gradient: G) -> G:
  """Applies `fn` to a gradient's numbers, where they are; None stays None."""
  if gradient is None:
    return gradient
  with placement.on_device_of(values(gradient)):
    result: Any = fn(values(gradient))
  if is_sparse(gradient):
    result = IndexedSlices(result, gradient.indices, gradient.dense_shape)
  return result


def capture_locally(gradient: Gradient) -> Gradient:
  """`gradient` as tensors of the branch being built, not of a graph around it.

  `tf.custom_gradient` refuses a mixture of both, and Keras's optimizers use it
  to sum gradients over replicas.
  """

  def own(x: Any) -> Any:
    if not tf_graphs.is_symbolic(x) or x.graph is ops.get_default_graph():
      return x
    with placement.on_device_of(x):
      return array_ops.identity(x)

  if not is_sparse(gradient):
    return own(gradient)
  parts = gradient.values, gradient.indices, gradient.dense_shape
  return IndexedSlices(*map(own, parts))


def accumulation_dtype(dtype: DType) -> DType:
  """The type to compute in: float32, or float64 for float64."""
  if dtype.is_complex:  # A cast would drop the imaginary part.
    raise ValueError(
      f"Complex values are not supported, got {dtype.base_dtype.name}. Keep "
      "the real and imaginary parts in two variables, joined by `tf.complex`."
    )
  is_double = dtype.base_dtype == dtypes.float64
  return dtypes.float64 if is_double else dtypes.float32


def smallest_normal(dtype: DType) -> float:
  """The smallest positive normal number of float32 or float64."""
  return float(np.finfo(dtype.base_dtype.name).tiny)


class AllAxes:
  """Gives reductions their axes, from one constant per rank and not per op."""

  def __init__(self) -> None:
    self._constants: Dict[int, Tensor] = {}

  def of(self, x: Tensor) -> Optional[Tensor]:
    rank = x.shape.ndims
    if rank is not None and rank not in self._constants:
      self._constants[rank] = constant_op.constant(np.arange(rank, dtype="i"))
    return self._constants.get(rank)


def cast(gradient: G, dtype: DType) -> G:
  return map_values(lambda x: math_ops.cast(x, dtype.base_dtype), gradient)


def upcast(gradient: G) -> G:
  """To float32 or wider, where our arithmetic stays under any graph rewrite."""
  return map_values(_widened, gradient)


def _widened(x: Tensor) -> Tensor:
  # A rewrite spreads a half type from a product to the elementwise ops after
  # it, but not across a Cast. A later pass removes one that changes nothing.
  if tf_graphs.is_symbolic(x) and x.dtype.base_dtype == dtypes.float32:
    is_safe = x.op.type in ("Cast", "ReadVariableOp")
    return x if is_safe else gen_math_ops.cast(x, dtypes.float32)
  return cast(x, accumulation_dtype(x.dtype))


def add(a: Gradient, b: Gradient) -> Gradient:
  """The sum of two gradients, widened, and sparse if both are."""
  a, b = upcast(a), upcast(b)
  with placement.on_device_of(values(a)):
    if is_sparse(a) and is_sparse(b):
      if a.indices.dtype != b.indices.dtype:
        a, b = to_indexed_slices(a), to_indexed_slices(b)
      return IndexedSlices(
        array_ops.concat([a.values, b.values], 0),
        array_ops.concat([a.indices, b.indices], 0),
        a.dense_shape,
      )
    return ops.convert_to_tensor(a) + ops.convert_to_tensor(b)


def pad_rows(rows: Tensor, count: Tensor, value: int = 0) -> Tensor:
  """`rows`, then `count` more. On a GPU, TensorFlow 1.15 cannot `pad` int64."""
  shape = [count, *rows.shape.as_list()[1:]]
  more = array_ops.fill(
    shape, constant_op.constant(np.array(value, rows.dtype.as_numpy_dtype))
  )
  return array_ops.concat([rows, more], 0)


def to_indexed_slices(gradient: Gradient) -> IndexedSlices:
  """A gradient as `IndexedSlices`, with int64 indices."""
  if is_sparse(gradient):
    ids = math_ops.cast(gradient.indices, dtypes.int64)
    return IndexedSlices(gradient.values, ids, gradient.dense_shape)
  shape = array_ops.shape(gradient, out_type=dtypes.int64)
  return IndexedSlices(gradient, math_ops.range(shape[0]), shape)


def was_float16(gradient: Gradient) -> bool:
  """Whether a graph shows that a gradient was widened from float16."""
  x = values(gradient)
  if not tf_graphs.is_symbolic(x):
    return False
  if x.op.type in ("AddN", "Identity"):
    return any(map(was_float16, x.op.inputs))
  return x.op.type == "Cast" and x.op.inputs[0].dtype == dtypes.float16


def merge_duplicate_rows(gradient: Gradient) -> Gradient:
  """Adds up the duplicate rows of a sparse gradient; a dense one is kept."""
  if not is_sparse(gradient):
    return gradient
  with placement.on_device_of(gradient.values):
    ids, positions = array_ops.unique(gradient.indices)
    rows = math_ops.unsorted_segment_sum(
      gradient.values, positions, array_ops.size(ids)
    )
  return IndexedSlices(rows, ids, gradient.dense_shape)
