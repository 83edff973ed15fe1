"""Weighted sums of gradients, dense and sparse, in float32 or wider."""

from typing import Any, Dict, List, Optional, Sequence

import numpy as np
from tensorflow.python.framework import dtypes, ops, tensor_shape
from tensorflow.python.ops import (
  array_ops,
  math_ops,
  resource_variable_ops,
  variables,
)

from ..base import tf_compat
from ..gradients import gradient_ops
from ..graph import branching
from . import state


class Weighting:
  """How much one micro-batch counts: its `weight` over its loss `scale`."""

  def __init__(self, weight: Any = None, scale: Any = None) -> None:
    self.weight = weight
    self._scale = scale
    self.is_plain = weight is None and scale is None
    self._factors: Dict[Any, tf_compat.Tensor] = {}

  def factor(self, dtype: dtypes.DType, sign: int = 1) -> tf_compat.Tensor:
    """What to multiply gradients by, built once per type."""
    if (dtype, sign) not in self._factors:
      self._factors[dtype, sign] = self._make_factor(dtype, sign)
    return self._factors[dtype, sign]

  def _make_factor(self, dtype: dtypes.DType, sign: int) -> tf_compat.Tensor:
    # A factor that underflows would drop gradients unseen, so it becomes NaN.
    scale = math_ops.cast(1 if self._scale is None else self._scale, dtype)
    if self.weight is None:
      value = sign / scale
      return value * (value / value)
    value = math_ops.cast(self.weight, dtype) / scale
    lost = value < np.finfo(dtype.as_numpy_dtype).tiny
    lost &= math_ops.not_equal(self.weight, 0)
    return array_ops.where_v2(
      lost, ops.convert_to_tensor(np.nan, dtype), sign * value
    )

  def weigh(self, gradient: gradient_ops.Gradient) -> gradient_ops.Gradient:
    """A gradient's term in the sum. At weight 0 it has no NaN and no rows."""
    gradient = gradient_ops.widen(gradient)
    if self.is_plain:
      return gradient
    factor = self.factor(gradient.dtype)
    if self.weight is None:
      return gradient_ops.map_values(lambda x: x * factor, gradient)
    if not gradient_ops.is_sparse(gradient):
      return math_ops.mul_no_nan(gradient, factor)
    kept = array_ops.size(gradient.indices)
    kept *= is_counted(self.weight, dtypes.int32)
    return tf_compat.IndexedSlices(
      gradient.values[:kept] * factor,
      gradient.indices[:kept],
      gradient.dense_shape,
    )


def is_counted(weight: Any, dtype: dtypes.DType) -> tf_compat.Tensor:
  """0 for a weight of 0, and otherwise 1."""
  return math_ops.cast(math_ops.not_equal(weight, 0), dtype)


def divide(totals: Sequence[gradient_ops.Gradient], weight: Any) -> List[Any]:
  """The means of weighted sums."""
  types = (dtypes.float32, dtypes.float64)
  divisors = {dtype: math_ops.cast(weight, dtype) for dtype in types}
  return [
    gradient_ops.map_values(lambda x: x / divisors[x.dtype], total)
    for total in totals
  ]


class DenseSum:
  """A running sum of tensors on each local replica."""

  def __init__(
    self,
    store: state.State,
    owner: Any,
    name: str,
    shape: tensor_shape.TensorShape,
    dtype: dtypes.DType,
    device: str,
  ) -> None:
    self._empty = lambda: array_ops.zeros(shape, dtype)
    self._copies: List[Any] = store.per_replica(
      owner,
      name,
      self._empty,
      shape,
      lambda: math_ops.add_n([copy.read_value() for copy in self._copies]),
      device,
      "" if owner is None else state.plain_name(owner),
    )
    part = tf_compat.slice_info(owner)
    if part and store.saved:
      # Saved as one tensor, like a slot, so that the partitioning may change.
      whole = variables.Variable.SaveSliceInfo(
        f"{store.prefix}/{part.full_name}/{name}",
        part.full_shape,
        part.var_offset,
        part.var_shape,
      )
      tf_compat.set_slice_info(self._copies[0], whole)

  def add(self, replica: int, gradient: Any, weighting: Weighting) -> Any:
    copy = self._copies[replica]
    if weighting.weight is not None or weighting.is_plain:
      return copy.assign_add(weighting.weigh(gradient), read_value=False)
    return tf_compat.subtract_scaled(
      copy.handle,
      weighting.factor(copy.dtype, -1),
      gradient_ops.widen(gradient),
    )

  def read(self, replica: int) -> tf_compat.Tensor:
    return self._copies[replica].read_value()

  def clear(self, replica: int) -> Any:
    return self._copies[replica].assign(self._empty(), read_value=False)


class SparseSum:
  """A running sum of table rows on each local replica.

  Rows are appended to a buffer, of which the first `used` count. A full buffer
  has its duplicates merged and is given as much room again, so a micro-batch
  costs its own rows on average, however large the table or long the window.
  XLA cannot resize a variable, so these ops stay outside its clusters.
  """

  def __init__(
    self,
    store: state.State,
    owner: Any,
    owner_name: str,
    like: Any,
    device: str,
  ) -> None:
    """`like` is a gradient, with static row shape, such as will be added."""
    self._row_shape = like.values.shape.as_list()[1:]
    self._dtype = gradient_ops.wide_dtype(like.dtype)
    self._id_dtype = like.indices.dtype
    self._table_shape = None if like.dense_shape is None else owner.shape

    def make(name: str, empty: Any, shape: Any, pool: Any) -> List[Any]:
      shape = tensor_shape.TensorShape(shape)
      return store.per_replica(
        owner, name, empty, shape, pool, device, owner_name
      )

    def pooled(field: str) -> tf_compat.Tensor:
      each = [getattr(self.read(i), field) for i in range(len(self._used))]
      return array_ops.concat(each, 0)

    def unknown_zero() -> tf_compat.Tensor:
      return array_ops.placeholder_with_default(0, [])

    self._used: List[Any] = make(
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

  @tf_compat.outside_xla()
  def add(self, replica: int, gradient: Any, weighting: Weighting) -> Any:
    term = weighting.weigh(gradient)
    ids, rows = self._ids[replica], self._rows[replica]
    count = array_ops.size(term.indices)
    used = self._count(replica)

    @tf_compat.outside_xla()
    def make_room() -> tf_compat.Tensor:
      held = gradient_ops.merge_rows(self.read(replica))
      distinct = array_ops.size(held.indices)
      room = distinct + 2 * count
      with branching.following([held.values]):
        grown = [
          ids.assign(array_ops.concat([held.indices, self._no_ids(room)], 0)),
          rows.assign(array_ops.concat([held.values, self._no_rows(room)], 0)),
        ]
      return branching.after(grown, distinct)

    capacity = resource_variable_ops.variable_shape(ids.handle)[0]
    start = branching.cond(
      used + count > capacity, make_room, lambda: array_ops.identity(used)
    )
    places = math_ops.range(start, start + count)
    write = resource_variable_ops.resource_scatter_update
    return branching.group(
      [
        write(ids.handle, places, term.indices),
        write(rows.handle, places, term.values),
        self._used[replica].assign(math_ops.cast(start + count, dtypes.int64)),
      ]
    )

  @tf_compat.outside_xla()
  def read(self, replica: int) -> tf_compat.IndexedSlices:
    """The rows so far, with duplicates."""
    used = self._count(replica)
    dense_shape: Optional[tf_compat.Tensor] = None
    if self._table_shape is not None:
      dense_shape = ops.convert_to_tensor(self._table_shape, dtypes.int64)
    return tf_compat.IndexedSlices(
      self._rows[replica].read_value()[:used],
      self._ids[replica].read_value()[:used],
      dense_shape,
    )

  @tf_compat.outside_xla()
  def clear(self, replica: int) -> Any:
    # With a constant 0 here, Grappler folds the buffers' size to 0 for good.
    zero = math_ops.minimum(self._count(replica), 0)
    return branching.group(
      [
        self._ids[replica].assign(self._no_ids(zero)),
        self._rows[replica].assign(self._no_rows(zero)),
        self._used[replica].assign(math_ops.cast(zero, dtypes.int64)),
      ]
    )

  def _count(self, replica: int) -> tf_compat.Tensor:
    return math_ops.cast(self._used[replica].read_value(), dtypes.int32)

  def _no_ids(self, count: Any) -> tf_compat.Tensor:
    return array_ops.zeros([count], self._id_dtype)

  def _no_rows(self, count: Any) -> tf_compat.Tensor:
    return array_ops.zeros([count, *self._row_shape], self._dtype)
