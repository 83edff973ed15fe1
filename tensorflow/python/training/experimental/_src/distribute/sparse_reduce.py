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
  local: Gradient, all_gather: Callable[[IndexedSlices], Gradient]
) -> IndexedSlices:
  """Returns the rows of all workers.

  Args:
    local: This worker's `IndexedSlices`, with int64 indices.
    all_gather: Concatenates the `IndexedSlices` of all workers, which must
      have one shape.
  """
  row_shape = local.values.shape[1:]
  vocab_size = int(tensor_util.constant_value(local.dense_shape)[0])
  chunk_rows = _CHUNK_VALUES // max(1, row_shape.num_elements())
  chunk_rows = max(1, min(chunk_rows, vocab_size))
  num_rows = array_ops.size(local.indices, out_type=dtypes.int64)

  def exchange(ids: Tensor, rows: Tensor, length: int) -> Gradient:
    """Pads the rows to `length` with the id -1, and gathers them."""
    ids = gradient_ops.pad_rows(ids, length - array_ops.size(ids), -1)
    rows = gradient_ops.pad_rows(rows, length - array_ops.shape(rows)[0])
    ids.set_shape([length])
    rows.set_shape([length, *row_shape.as_list()])
    return all_gather(IndexedSlices(rows, ids, local.dense_shape))

  # Each worker's count travels as the id of one row.
  row_counts = exchange(num_rows[None], local.values[:0], 1).indices
  max_rows = math_ops.reduce_max(row_counts)
  num_chunks = math_ops.maximum(
    (math_ops.cast(max_rows, dtypes.int32) - 1) // chunk_rows + 1, 1
  )

  def exchange_chunk(
    i: Tensor,
    ids: tensor_array_ops.TensorArray,
    rows: tensor_array_ops.TensorArray,
  ) -> Any:
    part = slice(i * chunk_rows, (i + 1) * chunk_rows)
    gathered = exchange(local.indices[part], local.values[part], chunk_rows)
    return i + 1, ids.write(i, gathered.indices), rows.write(i, gathered.values)

  arrays = [
    tensor_array_ops.TensorArray(part.dtype, num_chunks)
    for part in (local.indices, local.values)
  ]
  _, ids, rows = tf_compat.while_loop(
    lambda i, *_: i < num_chunks,
    exchange_chunk,
    (0, *arrays),
    parallel_iterations=1,
  )
  ids = array_ops.reshape(ids.stack(), [-1])
  rows = array_ops.reshape(rows.stack(), [-1, *row_shape.as_list()])
  is_real = ids >= 0
  return IndexedSlices(
    array_ops.boolean_mask(rows, is_real),
    array_ops.boolean_mask(ids, is_real),
    local.dense_shape,
  )
