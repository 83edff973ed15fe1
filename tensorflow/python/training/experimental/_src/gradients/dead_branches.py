"""Removes the rows that a sparse gradient gets from a branch that is not taken.

If an embedding lookup is in such a branch, TensorFlow fills its gradient with a
row of zeros for every row of the table. Summed with other micro-batches, those
would make a momentum optimizer move rows that no example looked up.
"""

from typing import Sequence

from tensorflow.python.ops import array_ops, math_ops

from ..compat import tf_graphs
from ..compat.type_aliases import Gradient, IndexedSlices, Tensor
from ..graph import op_types, traversal
from . import gradient_ops


def drop_dead_branch_rows(gradient: Gradient) -> Gradient:
  """Removes each run of zero rows whose ids count through the whole table."""
  if not (
    gradient_ops.is_sparse(gradient)
    and gradient.dense_shape is not None
    and _may_come_from_branch(gradient.indices)
  ):
    return gradient
  rows, ids = gradient.values, math_ops.cast(gradient.indices, "int32")
  vocab_size = math_ops.cast(gradient.dense_shape[0], "int32")
  num_rows = array_ops.size(ids)
  row_axes = math_ops.range(1, array_ops.rank(rows))
  is_zero = math_ops.reduce_all(math_ops.equal(rows, 0), row_axes)
  # In a run with the ids 0, 1, 2, ..., position minus id is the same for every
  # row: it is where the run starts, from 1. 0 marks a row that is in no run.
  run_start = math_ops.maximum(math_ops.range(1, num_rows + 1) - ids, 0)
  zeros_per_run = math_ops.unsorted_segment_sum(
    math_ops.cast(is_zero, "int32"), run_start, num_rows + 1
  )
  is_partial_run = array_ops.gather(zeros_per_run, run_start) < vocab_size
  is_real = is_partial_run | math_ops.equal(run_start, 0)
  real_positions = array_ops.where_v2(is_real)[:, 0]
  return IndexedSlices(
    array_ops.gather(rows, real_positions),
    array_ops.gather(gradient.indices, real_positions),
    gradient.dense_shape,
  )


def _may_come_from_branch(ids: Tensor) -> bool:
  def sources(x: Tensor) -> Sequence[Tensor]:
    return x.op.inputs if x.op.type in op_types.MOVES_VALUES else ()

  return tf_graphs.is_symbolic(ids) and any(
    x.op.type in op_types.BRANCH_RESULT
    for x in traversal.walk([ids], sources, key=id)
  )
