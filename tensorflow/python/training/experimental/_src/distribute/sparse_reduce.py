"""Gathers sparse rows over workers, through collectives of one fixed shape.

A collective op keeps the shape of its first run, while the number of rows
differs by window and by worker. So rows travel in equal, padded chunks.
"""

from typing import Any, Callable

from tensorflow.python.framework import dtypes, tensor_util
from tensorflow.python.ops import array_ops, math_ops, tensor_array_ops

from ..compat import tf_compat
from ..compat.type_aliases import Gradient, IndexedSlices, Tensor
from ..gradients import gradient_ops

_CHUNK_VALUES = 2**16


def gather(
  own: Gradient, gather_equal: Callable[[IndexedSlices], Gradient]
) -> IndexedSlices:
  """Returns the rows of all workers.

  Args:
    own: This worker's `IndexedSlices`, with int64 indices.
    gather_equal: Joins all workers' `IndexedSlices`, if they have one shape.
  """
  row_shape = own.values.shape[1:]
  table_rows = int(tensor_util.constant_value(own.dense_shape)[0])
  size = _CHUNK_VALUES // max(1, row_shape.num_elements())
  size = max(1, min(size, table_rows))
  count = array_ops.size(own.indices, out_type=dtypes.int64)

  def exchange(ids: Tensor, rows: Tensor, length: int) -> Gradient:
    """Pads to `length` with id -1, and gathers."""
    ids = gradient_ops.pad_rows(ids, length - array_ops.size(ids), -1)
    rows = gradient_ops.pad_rows(rows, length - array_ops.shape(rows)[0])
    ids.set_shape([length])
    rows.set_shape([length, *row_shape.as_list()])
    return gather_equal(IndexedSlices(rows, ids, own.dense_shape))

  # Each worker's count travels as the id of one row.
  most = math_ops.reduce_max(exchange(count[None], own.values[:0], 1).indices)
  chunks = math_ops.maximum(
    (math_ops.cast(most, dtypes.int32) - 1) // size + 1, 1
  )

  def step(
    i: Tensor,
    ids: tensor_array_ops.TensorArray,
    rows: tensor_array_ops.TensorArray,
  ) -> Any:
    part = slice(i * size, (i + 1) * size)
    joined = exchange(own.indices[part], own.values[part], size)
    return i + 1, ids.write(i, joined.indices), rows.write(i, joined.values)

  arrays = [
    tensor_array_ops.TensorArray(part.dtype, chunks)
    for part in (own.indices, own.values)
  ]
  _, ids, rows = tf_compat.while_loop(
    lambda i, *_: i < chunks, step, (0, *arrays), parallel_iterations=1
  )
  ids = array_ops.reshape(ids.stack(), [-1])
  rows = array_ops.reshape(rows.stack(), [-1, *row_shape.as_list()])
  real = ids >= 0
  return IndexedSlices(
    array_ops.boolean_mask(rows, real),
    array_ops.boolean_mask(ids, real),
    own.dense_shape,
  )
