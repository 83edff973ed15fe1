"""Weighted sums of gradients, dense and sparse, in float32 or wider."""

import contextlib
from typing import Callable, Iterator, List, Optional, Sequence

from tensorflow.python.framework import dtypes, ops
from tensorflow.python.ops import (
  array_ops,
  gen_array_ops,
  math_ops,
  resource_variable_ops,
  variables,
)

from ..checkpoint import restoring, window_variables
from ..compat import tf_compat, tf_graphs, tf_variables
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
from ..gradients import weighting as weighting_lib
from ..graph import control_deps, control_flow, fills, placement


class DenseSum:
  """A running sum of tensors on each local replica."""

  def __init__(
    self,
    store: window_variables.State,
    owner: Optional[Variable],
    name: str,
    shape: TensorShape,
    dtype: DType,
    device: str,
  ) -> None:
    self._copies: List[Variable] = store.per_replica(
      owner,
      name,
      lambda: fills.full(shape, dtype),
      shape,
      lambda: math_ops.add_n([copy.read_value() for copy in self._copies]),
      device,
      "" if owner is None else restoring.plain_name(owner),
    )
    part = None if owner is None else tf_variables.slice_info(owner)
    if part and store.saved:
      # Saved as one tensor, like a slot, so that the partitioning may change.
      whole = variables.Variable.SaveSliceInfo(
        f"{store.prefix}/{part.full_name}/{name}",
        part.full_shape,
        part.var_offset,
        part.var_shape,
      )
      tf_variables.set_slice_info(self._copies[0], whole)

  def add(
    self, replica: int, gradient: Gradient, weighting: weighting_lib.Weighting
  ) -> MaybeOp:
    copy = self._copies[replica]
    gradient = gradient_ops.cast(gradient, copy.dtype)
    if weighting.weight is not None:
      gradient = weighting.weigh(gradient)
    with placement.on_device_of(copy):
      if weighting.is_plain or weighting.weight is not None:
        return copy.assign_add(gradient, read_value=False)
      return tf_compat.subtract_scaled(
        copy.handle, weighting.factor(copy.dtype, -1), gradient
      )

  def variable(self, replica: int) -> Variable:
    return self._copies[replica]

  def read(self, replica: int) -> Tensor:
    with placement.on_device_of(self._copies[replica]):
      return self._copies[replica].read_value()

  def clear(self, replica: int, filler: fills.Filler) -> MaybeOp:
    copy = self._copies[replica]
    with placement.on_device_of(copy):
      return copy.assign(filler.full(copy.shape, copy.dtype), read_value=False)


class SparseSum:
  """A running sum of table rows on each local replica.

  Rows are appended to a buffer, of which the first `used` count. A full buffer
  has its duplicates merged and is given as much room again, so a micro-batch
  costs its own rows on average, however large the table or long the window.
  XLA cannot resize a variable, so these ops stay outside its clusters.
  """

  def __init__(
    self,
    store: window_variables.State,
    owner: Variable,
    owner_name: str,
    table_shape: Sequence[Optional[int]],
    id_dtype: DType,
  ) -> None:
    """A hash table's `table_shape` has None for its rows."""
    self._row_shape = table_shape[1:]
    self._dtype = gradient_ops.accumulation_dtype(owner.dtype)
    self._id_dtype = id_dtype
    self._table_shape = None if table_shape[0] is None else table_shape
    device = tf_variables.device_of(owner)

    def make(
      name: str,
      empty: Callable[[], Tensor],
      shape: Sequence[Optional[int]],
      pool: Callable[[], Tensor],
    ) -> List[Variable]:
      return store.per_replica(
        owner, name, empty, TensorShape(shape), pool, device, owner_name
      )

    def pooled(field: str) -> Tensor:
      each = [getattr(self.read(i), field) for i in range(len(self._used))]
      return array_ops.concat(each, 0)

    def unknown_zero() -> Tensor:
      return array_ops.placeholder_with_default(0, [])

    self._used: List[Variable] = make(
      "used",
      lambda: array_ops.zeros([], dtypes.int64),
      [],
      lambda: math_ops.add_n([used.read_value() for used in self._used]),
    )
    self._ids = make(
      "ids",
      lambda: self._no_ids(unknown_zero()),
      [None],
      lambda: pooled("indices"),
    )
    self._rows = make(
      "rows",
      lambda: self._no_rows(unknown_zero()),
      [None, *self._row_shape],
      lambda: pooled("values"),
    )

  def used(self, replica: int) -> Tensor:
    """How many rows of the buffer count."""
    with placement.on_device_of(self._used[replica]):
      return self._used[replica].read_value()

  def add(
    self,
    replica: int,
    gradient: Gradient,
    weighting: weighting_lib.Weighting,
    used: Tensor,
  ) -> MaybeOp:
    """`used` is the value of that method, as int32."""
    with tf_graphs.outside_xla(), placement.on_device_of(gradient.values):
      term = weighting.weigh(dead_branches.drop_dead_branch_rows(gradient))
    with self._placed(replica):
      return self._append(replica, term, used)

  def _append(self, replica: int, term: Gradient, used: Tensor) -> MaybeOp:
    ids, rows = self._ids[replica], self._rows[replica]
    count = array_ops.size(term.indices)

    @tf_graphs.outside_xla()
    def make_room() -> Tensor:
      held = gradient_ops.merge_duplicate_rows(self._first(replica, used))
      distinct = array_ops.size(held.indices)
      room = distinct + 2 * count
      with control_deps.wait_for([held.values]):
        grown = [
          ids.assign(gradient_ops.pad_rows(held.indices, room)),
          rows.assign(gradient_ops.pad_rows(held.values, room)),
        ]
      return control_deps.identity_after(grown, distinct)

    capacity = resource_variable_ops.variable_shape(ids.handle)[0]
    start = control_flow.cond(
      used + count > capacity, make_room, lambda: array_ops.identity(used)
    )
    end = start + count
    return control_deps.group(
      [
        # TensorFlow 1.15 cannot scatter int64 on a GPU.
        gen_array_ops.resource_strided_slice_assign(
          ids.handle, [start], [end], [1], term.indices
        ),
        resource_variable_ops.resource_scatter_update(
          rows.handle, math_ops.range(start, end), term.values
        ),
        self._used[replica].assign(
          math_ops.cast(end, dtypes.int64), read_value=False
        ),
      ]
    )

  def read(self, replica: int) -> IndexedSlices:
    """The rows so far, with duplicates."""
    with self._placed(replica):
      return self._first(replica, self._count(replica))

  def _first(self, replica: int, count: Tensor) -> IndexedSlices:
    dense_shape: Optional[Tensor] = None
    if self._table_shape is not None:
      dense_shape = ops.convert_to_tensor(self._table_shape, dtypes.int64)
    return IndexedSlices(
      self._rows[replica].read_value()[:count],
      self._ids[replica].read_value()[:count],
      dense_shape,
    )

  def clear(self, replica: int) -> MaybeOp:
    with self._placed(replica):
      # With a constant 0 here, Grappler folds the buffers' size to 0 for good.
      zero = math_ops.minimum(self._count(replica), 0)
      return control_deps.group(
        [
          self._ids[replica].assign(self._no_ids(zero)),
          self._rows[replica].assign(self._no_rows(zero)),
          self._used[replica].assign(math_ops.cast(zero, dtypes.int64)),
        ]
      )

  @contextlib.contextmanager
  def _placed(self, replica: int) -> Iterator[None]:
    with tf_graphs.outside_xla(), placement.on_device_of(self._rows[replica]):
      yield

  def _count(self, replica: int) -> Tensor:
    return math_ops.cast(self.used(replica), dtypes.int32)

  def _no_ids(self, count: Tensor) -> Tensor:
    return array_ops.zeros([count], self._id_dtype)

  def _no_rows(self, count: Tensor) -> Tensor:
    return array_ops.zeros([count, *self._row_shape], self._dtype)
