"""The running sums of a window's gradients, in float32 or wider.

A window is the group of micro-batches that add up to one update. `Layout` lists
what a window sums. `WindowSums` holds a `DenseSum` or a `SparseSum` for each
entry of that list, and each of those has a copy on every local replica.
"""

import contextlib
import functools
from typing import (
  Callable,
  Iterator,
  List,
  Optional,
  Sequence,
  Tuple,
  TypeVar,
  Union,
)

import numpy as np
from tensorflow.python.framework import dtypes, ops
from tensorflow.python.ops import (
  array_ops,
  gen_array_ops,
  math_ops,
  resource_variable_ops,
)

from ..checkpoint import format_1
from ..checkpoint.window_variables import WindowVariables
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
from ..distribute import replicas as replicas_lib
from ..gradients import dead_branches, gradient_ops
from ..gradients.weighting import Totals, Weighting
from ..graph import control_deps, control_flow, fills, ordering, placement
from . import dynamic_embedding, layer_statistics, micro_batch

T = TypeVar("T")


class Layout:
  """The variables and layers of one window, in the order of their sums.

  Attributes:
    variables: The variables that are trained.
    statistics: One statistic for each layer that sums over the window.
  """

  def __init__(
    self,
    variables: Sequence[Variable],
    sparse: Sequence[Variable],
    statistics: Sequence[layer_statistics.Statistic],
  ) -> None:
    """`sparse` is the subset of `variables` whose gradients are sparse."""
    self.variables = list(variables)
    self.statistics = list(statistics)
    self._sparse_ids = set(map(id, sparse))
    # The ids are taken only now. So a deep copy of a window keeps the original
    # variables' ids, and refuses the gradients of their copies.
    self._entries = {
      (id(v), f"{v.name} ({'sparse' if self.is_sparse(v) else 'dense'})")
      for v in variables
    }
    self._entries.update((id(s.owner), s.owner.name) for s in statistics)

  def is_sparse(self, variable: Variable) -> bool:
    return id(variable) in self._sparse_ids

  def owners(self) -> Sequence[Variable]:
    """Returns the variable of each gradient, and then of each statistic."""
    return self.variables + [statistic.owner for statistic in self.statistics]

  def scalar_device(self) -> str:
    """Returns the device for the window's scalars: the first variable's."""
    return tf_variables.device_of(self.variables[0])

  def check_same(self, other: "Layout") -> None:
    """Refuses a layout that differs from this one by more than its order."""
    differing = sorted(label for _, label in self._entries ^ other._entries)
    if differing:
      raise ValueError(
        "Every call and replica must give one optimizer gradients for the same "
        f"variables, but these differ: {differing}. Pass zeros in place of "
        "None, or make a second optimizer."
      )


class WindowSums:
  """One running sum for each gradient and statistic, and one for the weight.

  Attributes:
    device: The device of all gradients' sums, if they are offloaded.
  """

  def __init__(
    self,
    variables: WindowVariables,
    replicas: replicas_lib.Replicas,
    layout: Layout,
    device: Optional[str],
  ) -> None:
    self._replicas, self.device = replicas, device
    # The gradients of unweighted replicas add up, so together they weigh 1.
    unit = format_1.UNWEIGHTED_UNIT if variables.is_saved else 1
    self._default_weight = unit / replicas.count
    with variables.place_copies(device):
      self._gradients: List[Union[DenseSum, SparseSum]] = [
        _create_sparse_sum(variables, v)
        if layout.is_sparse(v)
        else _create_dense_sum(variables, v)
        for v in layout.variables
      ]
    self._statistics = [
      DenseSum(
        variables,
        statistic.owner,
        format_1.STATISTIC_SUM,
        statistic.value.shape,
        statistic.value.dtype,
        tf_variables.device_of(statistic.owner),
      )
      for statistic in layout.statistics
    ]
    self._weight = DenseSum(
      variables,
      None,
      format_1.TOTAL_WEIGHT,
      TensorShape([]),
      dtypes.float64,
      layout.scalar_device(),
    )

  def used_rows(self) -> List[List[Tensor]]:
    """Returns the number of rows in each sparse sum, for each local replica."""
    sparse = [x for x in self._gradients if isinstance(x, SparseSum)]
    return self._map_replicas(lambda i: [x.used_rows(i) for x in sparse])

  def add(
    self,
    batches: Sequence[micro_batch.MicroBatch],
    checks: micro_batch.RunChecks,
  ) -> List[List[MaybeOp]]:
    """Returns the ops that add each local replica's micro-batch."""
    return self._map_replicas(lambda i: self._add_batch(i, batches[i], checks))

  def _add_batch(
    self,
    replica: int,
    batch: micro_batch.MicroBatch,
    checks: micro_batch.RunChecks,
  ) -> List[MaybeOp]:
    def zero_if_invalid(weight: Tensor) -> Tensor:
      if checks.weights_valid is None:
        return weight
      return array_ops.where_v2(checks.weights_valid, weight, np.float64(0))

    weight = None if batch.weight is None else zero_if_invalid(batch.weight)
    scale = batch.find_scale(self._replicas.count)
    pairs = list(zip(self._gradients, batch.gradients()))
    dense = [(x, g) for x, g in pairs if isinstance(x, DenseSum)]
    sparse = [(x, g) for x, g in pairs if isinstance(x, SparseSum)]

    def add_dense(masks_nan: bool = False) -> List[MaybeOp]:
      weighting = Weighting(weight, scale, masks_nan=masks_nan)
      return [x.add(replica, g, weighting) for x, g in dense]

    if batch.may_hold_nan and dense and _can_skip_adds():
      # A `cond` of another name would renumber the user's; see `format_1`.
      with ops.name_scope("add_unless_weightless"):
        added: List[MaybeOp] = [
          control_flow.run_if(
            math_ops.not_equal(weight, 0),
            lambda: control_deps.group(add_dense()),
            large=True,
            is_lowered=True,
          )
        ]
    else:
      added = add_dense(batch.may_hold_nan)
    weighting = Weighting(weight, scale, checks.has_nonzero_weight[replica])
    for (rows, gradient), used in zip(sparse, checks.used_rows[replica]):
      added.append(rows.add(replica, gradient, weighting, used))
    if batch.statistics:
      weighting = micro_batch.weigh_statistics(weight)
      for total, statistic in zip(self._statistics, batch.statistics):
        added.append(total.add(replica, statistic.value, weighting))
    if batch.stored_weight is not None:
      weight = zero_if_invalid(batch.stored_weight)
    elif weight is None:
      weight = ops.convert_to_tensor(self._default_weight, dtypes.float64)
    return [*added, self._weight.add(replica, weight, Weighting())]

  def fill(self, gradients: Sequence[Gradient], weight: Tensor) -> None:
    """Eagerly gives the first replica's empty sums these values."""
    unweighted = Weighting()
    for total, gradient in zip(self._gradients, gradients):
      if isinstance(total, DenseSum):
        total.add(0, ops.convert_to_tensor(gradient), unweighted)
      else:
        rows = gradient_ops.to_indexed_slices(gradient)
        total.add(0, rows, unweighted, used=ops.convert_to_tensor(0))
    self._weight.add(0, weight, unweighted)

  def first_replica_weight(self) -> Tensor:
    """Returns the first replica's weight, where a restore puts all weight."""
    return self._weight.read(0)

  def read(self) -> List[Totals]:
    """Returns the sums of each local replica."""
    return self._map_replicas(
      lambda replica: Totals(
        gradients=[total.read(replica) for total in self._gradients],
        statistics=[total.read(replica) for total in self._statistics],
        weight=self._weight.read(replica),
      )
    )

  def read_merged(self) -> Tuple[List[Gradient], Tensor]:
    """Returns the gradient sums and the weight, added over local replicas."""
    per_replica = self.read()
    gradients = [
      functools.reduce(gradient_ops.add, parts)
      for parts in zip(*(totals.gradients for totals in per_replica))
    ]
    return gradients, math_ops.add_n([totals.weight for totals in per_replica])

  def clear(self, empty: Sequence[Variable] = ()) -> List[List[MaybeOp]]:
    """Returns the ops that empty each replica's sums, but those in `empty`."""
    empty_ids = set(map(id, empty))
    dense = [x for x in self._gradients if isinstance(x, DenseSum)]
    dense += [*self._statistics, self._weight]
    sparse = [x for x in self._gradients if isinstance(x, SparseSum)]

    def clear_replica(replica: int) -> List[MaybeOp]:
      filler = fills.Filler()
      full = [x for x in dense if id(x.variable(replica)) not in empty_ids]
      cleared = ordering.build_in_groups(
        [total.variable(replica) for total in full],
        lambda index: full[index].clear(replica, filler),
      )
      return cleared + [total.clear(replica) for total in sparse]

    return self._map_replicas(clear_replica)

  def dense_variables(self) -> List[Optional[Variable]]:
    """Returns each gradient's sum on the first replica; None if it's sparse."""
    return [
      total.variable(0) if isinstance(total, DenseSum) else None
      for total in self._gradients
    ]

  def _map_replicas(self, fn: Callable[[int], T]) -> List[T]:
    """Calls `fn(replica)` on the device of each local replica."""
    results = []
    for replica in range(len(self._replicas.devices)):
      with self._replicas.on_device(replica):
        results.append(fn(replica))
    return results


class DenseSum:
  """A running sum of tensors on each local replica."""

  def __init__(
    self,
    variables: WindowVariables,
    owner: Optional[Variable],
    name: str,
    shape: TensorShape,
    dtype: DType,
    device: str,
  ) -> None:
    """`owner` is the model's variable that the sum belongs to, if any."""
    self._copies: List[Variable] = variables.create_per_replica(
      owner,
      name,
      make_empty=lambda: fills.full(shape, dtype),
      shape=shape,
      merge_replicas=lambda: math_ops.add_n(
        [copy.read_value() for copy in self._copies]
      ),
      device=device,
      scope="" if owner is None else format_1.variable_name(owner),
    )
    if owner is not None and variables.is_saved:
      format_1.match_partitioning(
        self._copies[0], owner, variables.prefix, name
      )

  def add(self, replica: int, value: Gradient, weighting: Weighting) -> MaybeOp:
    """Adds `value`, times its weight and divided by its loss scale."""
    copy = self._copies[replica]
    value = gradient_ops.cast(value, copy.dtype)
    if weighting.masks_nan:
      value = weighting.weigh(value)
    with placement.on_device_of(copy):
      if weighting.is_plain or weighting.masks_nan:
        return copy.assign_add(value, read_value=False)
      # One op weighs, unscales and adds.
      return tf_compat.subtract_scaled(
        copy.handle, weighting.factor(copy.dtype, -1), value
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


def _can_skip_adds() -> bool:
  """Whether a `cond` around the adds is cheaper than a mask on each gradient.

  XLA fuses the mask with the add. A GPU's host would have to wait for the
  weight, and all gradients would stay in memory until then.
  """
  return not tf_graphs.in_xla_function() and placement.has_only_cpus()


def _create_dense_sum(variables: WindowVariables, owner: Variable) -> DenseSum:
  return DenseSum(
    variables,
    owner,
    format_1.DENSE_SUM,
    owner.shape,
    gradient_ops.accumulation_dtype(owner.dtype),
    tf_variables.device_of(owner),
  )


def _create_sparse_sum(
  variables: WindowVariables, owner: Variable
) -> SparseSum:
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
