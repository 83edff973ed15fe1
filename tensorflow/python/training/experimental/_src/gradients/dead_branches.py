"""Removes what a sparse gradient gets from a branch that was not taken.

There TensorFlow fills in a zero for every row of the table. Summed with other
micro-batches, they would have a momentum move rows that nobody looked up.
"""

from tensorflow.python.ops import array_ops, math_ops

from ..compat import tf_graphs
from ..compat.type_aliases import Gradient, IndexedSlices, Tensor
from . import gradient_ops

_BRANCHING = ("Merge", "If", "PartitionedCall")
_CARRIERS = ("Cast", "ConcatV2", "Identity", "IdentityN", "Reshape")


def drop_dead_branch_rows(gradient: Gradient) -> Gradient:
  """`gradient`, less each run of zero rows that lists the whole table."""
  if not (
    gradient_ops.is_sparse(gradient)
    and gradient.dense_shape is not None
    and _may_come_from_a_branch(gradient.indices)
  ):
    return gradient
  rows, ids = gradient.values, math_ops.cast(gradient.indices, "int32")
  height = math_ops.cast(gradient.dense_shape[0], "int32")
  count = array_ops.size(ids)
  axes = math_ops.range(1, array_ops.rank(rows))
  is_zero = math_ops.reduce_all(math_ops.equal(rows, 0), axes)
  # Rows of one run agree on where it starts. 0 is for those that are in none.
  start = math_ops.maximum(math_ops.range(1, count + 1) - ids, 0)
  zeros = math_ops.unsorted_segment_sum(
    math_ops.cast(is_zero, "int32"), start, count + 1
  )
  is_real = (array_ops.gather(zeros, start) < height) | math_ops.equal(start, 0)
  kept = array_ops.where_v2(is_real)[:, 0]
  return IndexedSlices(
    array_ops.gather(rows, kept),
    array_ops.gather(gradient.indices, kept),
    gradient.dense_shape,
  )


def _may_come_from_a_branch(ids: Tensor) -> bool:
  pending = [ids] if tf_graphs.is_symbolic(ids) else []
  for tensor in pending:
    if tensor.op.type.endswith(_BRANCHING):
      return True
    if tensor.op.type in _CARRIERS:
      pending += tensor.op.inputs
  return False
