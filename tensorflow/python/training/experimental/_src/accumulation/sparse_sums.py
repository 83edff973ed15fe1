"""The running sum of a sparse gradient, which stays sparse."""

import contextlib
import functools
from typing import (
  Iterator,
  List,
  Optional,
  Sequence,
)

from tensorflow.python.framework import dtypes, ops
from tensorflow.python.ops import (
  array_ops,
  gen_array_ops,
  math_ops,
  resource_variable_ops,
)

from ..checkpoint import format_1
from ..checkpoint.window_variables import WindowVariables
from ..compat import tf_graphs, tf_variables
from ..compat.type_aliases import (
  DType,
  Gradient,
  IndexedSlices,
  MaybeOp,
  Tensor,
  TensorShape,
  Variable,
)
from ..gradients import dead_branches, gradient_ops
from ..gradients.weighting import Weighting
from ..graph import control_deps, control_flow, placement
from . import dynamic_embedding


class SparseSum:
  """A running sum of a table's rows on each local replica.

  Rows are appended to a buffer, of which the first `used` are valid. A full
  buffer has its duplicates merged and is given as much room again. So a
  micro-batch costs only its own rows on average, however large the table or
  long the window. XLA cannot resize a variable, so these ops stay outside its
  clusters.
  """

  def __init__(
    self,
    variables: WindowVariables,
    owner: Variable,
    scope: str,
    table_shape: Sequence[Optional[int]],
    id_dtype: DType,
  ) -> None:
    """For a hash table, the first entry of `table_shape` is None."""
    self._row_shape = table_shape[1:]
    self._dtype = gradient_ops.accumulation_dtype(owner.dtype)
    self._id_dtype = id_dtype
    self._table_shape = None if table_shape[0] is None else table_shape
    create = functools.partial(
      variables.create_per_replica,
      owner,
      device=tf_variables.device_of(owner),
      scope=scope,
    )

    def read_all() -> List[IndexedSlices]:
      return [self.read(replica) for replica in range(len(self._used))]

    def dynamic_zero() -> Tensor:
      return array_ops.placeholder_with_default(0, [])

    self._used: List[Variable] = create(
      format_1.SPARSE_USED,
      lambda: array_ops.zeros([], dtypes.int64),
      TensorShape([]),
      lambda: math_ops.add_n([used.read_value() for used in self._used]),
    )
    self._ids = create(
      format_1.SPARSE_IDS,
      lambda: self._zero_ids(dynamic_zero()),
      TensorShape([None]),
      lambda: array_ops.concat([x.indices for x in read_all()], 0),
    )
    self._rows = create(
      format_1.SPARSE_ROWS,
      lambda: self._zero_rows(dynamic_zero()),
      TensorShape([None, *self._row_shape]),
      lambda: array_ops.concat([x.values for x in read_all()], 0),
    )

  def used_rows(self, replica: int) -> Tensor:
    """Returns the number of valid rows in the buffer."""
    with placement.on_device_of(self._used[replica]):
      return self._used[replica].read_value()

  def add(
    self, replica: int, gradient: Gradient, weighting: Weighting, used: Tensor
  ) -> MaybeOp:
    """Appends weighted rows. `used` is the result of `used_rows`, as int32."""
    with tf_graphs.outside_xla(), placement.on_device_of(gradient.values):
      new_rows = weighting.weigh(dead_branches.drop_dead_branch_rows(gradient))
    with self._placement(replica):
      return self._append(replica, new_rows, used)

  def _append(self, replica: int, new_rows: Gradient, used: Tensor) -> MaybeOp:
    ids, rows = self._ids[replica], self._rows[replica]
    num_new = array_ops.size(new_rows.indices)

    @tf_graphs.outside_xla()
    def merge_and_grow() -> Tensor:
      merged = gradient_ops.merge_duplicate_rows(self._read_rows(replica, used))
      num_distinct = array_ops.size(merged.indices)
      new_capacity = num_distinct + 2 * num_new
      with control_deps.wait_for([merged.values]):
        resized = [
          ids.assign(gradient_ops.pad_rows(merged.indices, new_capacity)),
          rows.assign(gradient_ops.pad_rows(merged.values, new_capacity)),
        ]
      return control_deps.identity_after(resized, num_distinct)

    capacity = resource_variable_ops.variable_shape(ids.handle)[0]
    start = control_flow.cond(
      used + num_new > capacity,
      merge_and_grow,
      lambda: array_ops.identity(used),
    )
    end = start + num_new
    return control_deps.group(
      [
        # TensorFlow 1.15 cannot scatter int64 on a GPU.
        gen_array_ops.resource_strided_slice_assign(
          ids.handle, [start], [end], [1], new_rows.indices
        ),
        resource_variable_ops.resource_scatter_update(
          rows.handle, math_ops.range(start, end), new_rows.values
        ),
        self._used[replica].assign(
          math_ops.cast(end, dtypes.int64), read_value=False
        ),
      ]
    )

  def read(self, replica: int) -> IndexedSlices:
    """Returns the rows so far, in which ids may repeat."""
    with self._placement(replica):
      return self._read_rows(replica, self._used_rows_int32(replica))

  def _read_rows(self, replica: int, count: Tensor) -> IndexedSlices:
    """Returns the first `count` rows of the buffer."""
    dense_shape: Optional[Tensor] = None
    if self._table_shape is not None:
      dense_shape = ops.convert_to_tensor(self._table_shape, dtypes.int64)
    return IndexedSlices(
      self._rows[replica].read_value()[:count],
      self._ids[replica].read_value()[:count],
      dense_shape,
    )

  def clear(self, replica: int) -> MaybeOp:
    with self._placement(replica):
      # With a constant 0 here, Grappler folds the buffers' size to 0 for good.
      zero = math_ops.minimum(self._used_rows_int32(replica), 0)
      return control_deps.group(
        [
          self._ids[replica].assign(self._zero_ids(zero)),
          self._rows[replica].assign(self._zero_rows(zero)),
          self._used[replica].assign(math_ops.cast(zero, dtypes.int64)),
        ]
      )

  @contextlib.contextmanager
  def _placement(self, replica: int) -> Iterator[None]:
    """Places new ops beside the replica's buffer, and outside XLA."""
    with tf_graphs.outside_xla(), placement.on_device_of(self._rows[replica]):
      yield

  def _used_rows_int32(self, replica: int) -> Tensor:
    return math_ops.cast(self.used_rows(replica), dtypes.int32)

  def _zero_ids(self, count: Tensor) -> Tensor:
    return array_ops.zeros([count], self._id_dtype)

  def _zero_rows(self, count: Tensor) -> Tensor:
    return array_ops.zeros([count, *self._row_shape], self._dtype)


def create_sparse_sum(variables: WindowVariables, owner: Variable) -> SparseSum:
  """Returns a sum for the rows of a variable, or of a dynamic embedding."""
  if tf_graphs.in_xla_function():
    raise ValueError(
      f"The gradient of {owner.name} is sparse, and its sum changes size, "
      "which XLA cannot compile. Compile only the loss and its gradients, or "
      "make the gradient dense with `tf.convert_to_tensor`."
    )
  table = dynamic_embedding.find_table(owner)
  if table is not None:
    id_dtype = dynamic_embedding.id_dtype(owner)
    return SparseSum(variables, owner, table.name, [None, table.dim], id_dtype)
  scope = format_1.sparse_sum_scope(owner)
  return SparseSum(variables, owner, scope, owner.shape.as_list(), dtypes.int64)
