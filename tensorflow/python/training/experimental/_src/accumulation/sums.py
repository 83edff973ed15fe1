"""The running sums of a window's gradients, in float32 or wider.

A window is the group of micro-batches that add up to one update. `WindowSums`
holds a `DenseSum` or a `SparseSum` for each entry of the `Layout`, and each of
those has a copy on every local replica.
"""

import functools
from typing import (
  Callable,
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
  math_ops,
)

from ..checkpoint import format_1
from ..checkpoint.window_variables import WindowVariables
from ..compat import tf_compat, tf_graphs, tf_variables
from ..compat.type_aliases import (
  DType,
  Gradient,
  MaybeOp,
  Tensor,
  TensorShape,
  Variable,
)
from ..distribute import replicas as replicas_lib
from ..gradients import gradient_ops
from ..gradients.weighting import Totals, Weighting
from ..graph import control_deps, control_flow, fills, ordering, placement
from . import micro_batch, sparse_sums
from .layout import Layout
from .sparse_sums import SparseSum

T = TypeVar("T")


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
        sparse_sums.create_sparse_sum(variables, v)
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
            force_lowering=True,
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
