"""Arithmetic that treats dense and sparse gradients alike.

A sparse gradient is an `IndexedSlices`: some rows of a table, with their ids.
An embedding lookup gives one, and an id may occur in it more than once.
"""

from typing import (
  TYPE_CHECKING,
  Any,
  Callable,
  Dict,
  List,
  Optional,
  Sequence,
  TypeVar,
)

import numpy as np
from tensorflow.python.framework import constant_op, dtypes, ops
from tensorflow.python.ops import array_ops, gen_math_ops, math_ops

from ..compat import tf_graphs
from ..compat.type_aliases import DType, Gradient, IndexedSlices, Tensor
from ..graph import op_types, placement, traversal

if TYPE_CHECKING:
  from typing_extensions import TypeIs

# A function from `G` to `G` keeps a gradient dense, sparse or None.
G = TypeVar("G", bound=Optional[Gradient])


def is_sparse(gradient: object) -> "TypeIs[IndexedSlices]":
  return isinstance(gradient, IndexedSlices)


def values(gradient: Gradient) -> Tensor:
  """Returns a dense gradient itself, or the rows of a sparse one."""
  return gradient.values if is_sparse(gradient) else gradient


def component_tensors(gradient: Gradient) -> List[Tensor]:
  """Returns a gradient's values and, if it is sparse, their indices."""
  if is_sparse(gradient):
    return [gradient.values, gradient.indices]
  return [gradient]


def map_values(fn: Callable[[Tensor], Tensor], gradient: G) -> G:
  """Applies `fn` to a gradient's values, on their device; None stays None."""
  if gradient is None:
    return gradient
  with placement.on_device_of(values(gradient)):
    result: Any = fn(values(gradient))
  if is_sparse(gradient):
    result = IndexedSlices(result, gradient.indices, gradient.dense_shape)
  return result


def with_values(gradient: Gradient, new_values: Tensor) -> Gradient:
  """Replaces a gradient's values, and keeps its indices if it is sparse."""
  return map_values(lambda _: new_values, gradient)


def capture_locally(gradient: Gradient) -> Gradient:
  """Brings a gradient from an outer graph into the branch being built.

  `tf.custom_gradient` refuses a mixture of inner and outer tensors, and Keras's
  optimizers use it to sum gradients over replicas.
  """

  def capture(x: Any) -> Any:
    if not tf_graphs.is_symbolic(x) or x.graph is ops.get_default_graph():
      return x
    with placement.on_device_of(x):
      return array_ops.identity(x)

  if not is_sparse(gradient):
    return capture(gradient)
  parts = gradient.values, gradient.indices, gradient.dense_shape
  return IndexedSlices(*map(capture, parts))


def accumulation_dtype(dtype: DType) -> DType:
  """Returns the type to compute in: float64 for float64, or else float32."""
  if dtype.is_complex:  # A cast would drop the imaginary part.
    raise ValueError(
      f"Complex values are not supported, got {dtype.base_dtype.name}. Keep "
      "the real and imaginary parts in two variables, joined by `tf.complex`."
    )
  is_float64 = dtype.base_dtype == dtypes.float64
  return dtypes.float64 if is_float64 else dtypes.float32


def smallest_normal(dtype: DType) -> float:
  """Returns the smallest positive normal number of float32 or float64."""
  return float(np.finfo(dtype.base_dtype.name).tiny)


class AllAxes:
  """Shares one constant per rank among the reductions over all axes."""

  def __init__(self) -> None:
    self._constants: Dict[int, Tensor] = {}

  def of(self, x: Tensor) -> Optional[Tensor]:
    """Returns a vector of all the axes of `x`; None if its rank is unknown."""
    rank = x.shape.ndims
    if rank is not None and rank not in self._constants:
      self._constants[rank] = constant_op.constant(np.arange(rank, dtype="i"))
    return self._constants.get(rank)


def cast(gradient: G, dtype: DType) -> G:
  """Like `tf.cast`, for a gradient that may be sparse or None."""
  return map_values(lambda x: math_ops.cast(x, dtype.base_dtype), gradient)


def upcast(gradient: G) -> G:
  """Casts to float32 or wider, in a way that no graph rewrite can undo."""
  return map_values(_upcast_tensor, gradient)


def _upcast_tensor(x: Tensor) -> Tensor:
  # The mixed precision rewrite spreads a half type from a matmul to the
  # elementwise ops after it, but not across a Cast. So even a float32 tensor
  # gets a Cast, which a later pass of Grappler removes.
  if tf_graphs.is_symbolic(x) and x.dtype.base_dtype == dtypes.float32:
    stays_float32 = x.op.type in op_types.STOPS_PRECISION_REWRITE
    return x if stays_float32 else gen_math_ops.cast(x, dtypes.float32)
  return cast(x, accumulation_dtype(x.dtype))


def add(a: Gradient, b: Gradient) -> Gradient:
  """Adds two gradients in float32 or wider. The sum is sparse if both are."""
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
  """Appends `count` rows that are filled with `value`."""
  # On a GPU, TensorFlow 1.15 cannot `tf.pad` int64.
  shape = [count, *rows.shape.as_list()[1:]]
  padding = array_ops.fill(
    shape, constant_op.constant(np.array(value, rows.dtype.as_numpy_dtype))
  )
  return array_ops.concat([rows, padding], 0)


def to_indexed_slices(gradient: Gradient) -> IndexedSlices:
  """Converts a gradient to `IndexedSlices`, with int64 indices."""
  if is_sparse(gradient):
    ids = math_ops.cast(gradient.indices, dtypes.int64)
    return IndexedSlices(gradient.values, ids, gradient.dense_shape)
  shape = array_ops.shape(gradient, out_type=dtypes.int64)
  return IndexedSlices(gradient, math_ops.range(shape[0]), shape)


def was_float16(gradient: Gradient) -> bool:
  """Whether the graph shows that a gradient was upcast from float16."""

  def summands(x: Tensor) -> Sequence[Tensor]:
    is_sum = x.op.type == "AddN" or x.op.type in op_types.IDENTITY
    return x.op.inputs if is_sum else ()

  return tf_graphs.is_symbolic(values(gradient)) and any(
    x.op.type == "Cast" and x.op.inputs[0].dtype == dtypes.float16
    for x in traversal.walk([values(gradient)], summands, key=id)
  )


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
