"""Everything that an open window holds, on every local replica."""

from typing import Callable, List, Optional, Sequence, TypeVar, Union

import numpy as np
from tensorflow.python.framework import dtypes, ops, tensor_shape
from tensorflow.python.ops import array_ops

from ..checkpoint import format_1, restoring, window_variables
from ..compat import tf_graphs, tf_variables
from ..compat.type_aliases import Gradient, MaybeOp, Tensor, Variable
from ..distribute import replicas
from ..gradients import gradient_ops, weighting
from ..gradients.weighting import Totals
from ..graph import fills, ordering
from . import dynamic_embedding, layout, micro_batch, readback, sums

T = TypeVar("T")
_Sum = Union[sums.DenseSum, sums.SparseSum]


class Buffers:
  """One running sum for each gradient and statistic, and one for the weight."""

  def __init__(
    self,
    store: window_variables.State,
    where: replicas.Replicas,
    summed: layout.Layout,
  ) -> None:
    self._replicas = where
    # Unweighted replicas add up, so together they count as one.
    self._unit = (format_1.UNIT if store.saved else 1) / where.count
    self._gradients: List[_Sum] = [
      _sparse_sum(store, v) if summed.is_sparse(v) else _dense_sum(store, v)
      for v in summed.variables
    ]
    self._statistics = [
      sums.DenseSum(
        store,
        owner,
        "tally",  # A key of checkpoint format 1.
        value.shape,
        value.dtype,
        tf_variables.device_of(owner),
      )
      for owner, value, *_ in summed.statistics
    ]
    scalar = tensor_shape.TensorShape([])
    self._weight = sums.DenseSum(
      store, None, "weight", scalar, dtypes.float64, summed.home()
    )

  def rows_used(self) -> List[List[Tensor]]:
    """For each local replica, how many rows each sparse sum holds."""
    sparse = [s for s in self._gradients if isinstance(s, sums.SparseSum)]
    return self._on_each(lambda i: [total.used(i) for total in sparse])

  def add(
    self, batches: Sequence[micro_batch.MicroBatch], known: readback.Readback
  ) -> List[List[MaybeOp]]:
    """The ops that add each local replica's micro-batch."""

    def add(i: int) -> List[MaybeOp]:
      weight, used = batches[i].weight, iter(known.used[i])
      if weight is not None and known.admitted is not None:
        weight = array_ops.where_v2(known.admitted, weight, np.float64(0))
      terms = batches[i].terms(self._unit, weight, known.counted[i])
      gradients = zip(self._gradients, terms.values.gradients)
      statistics = zip(self._statistics, terms.values.statistics)
      return [
        *(
          total.add(i, g, terms.of_gradients, next(used))
          if isinstance(total, sums.SparseSum)
          else total.add(i, g, terms.of_gradients)
          for total, g in gradients
        ),
        *(total.add(i, s, terms.of_statistics) for total, s in statistics),
        self._weight.add(i, terms.values.weight, weighting.Weighting()),
      ]

    return self._on_each(add)

  def fill(self, gradients: Sequence[Gradient], weight: Tensor) -> None:
    """Eagerly gives the first replica's empty sums these values."""
    as_is = weighting.Weighting()
    for total, gradient in zip(self._gradients, gradients):
      if isinstance(total, sums.DenseSum):
        total.add(0, ops.convert_to_tensor(gradient), as_is)
      else:
        first = ops.convert_to_tensor(0)
        total.add(0, gradient_ops.to_indexed_slices(gradient), as_is, first)
    self._weight.add(0, weight, as_is)

  def first_weight(self) -> Tensor:
    """The first replica's total weight, to which a restore gives all."""
    return self._weight.read(0)

  def read(self) -> List[Totals]:
    """The sums of each local replica."""
    return self._on_each(
      lambda i: Totals(
        gradients=[total.read(i) for total in self._gradients],
        statistics=[total.read(i) for total in self._statistics],
        weight=self._weight.read(i),
      )
    )

  def clear(self) -> List[List[MaybeOp]]:
    every: List[_Sum] = [*self._gradients, *self._statistics, self._weight]
    dense = [total for total in every if isinstance(total, sums.DenseSum)]
    sparse = [total for total in every if isinstance(total, sums.SparseSum)]

    def clear(i: int) -> List[MaybeOp]:
      held, filler = [total.variable(i) for total in dense], fills.Filler()
      cleared = ordering.build_in_groups(
        held, lambda k: dense[k].clear(i, filler)
      )
      return cleared + [total.clear(i) for total in sparse]

    return self._on_each(clear)

  def holders(self) -> List[Optional[Variable]]:
    """The first replica's variable for each gradient; None if it is sparse."""
    return [
      total.variable(0) if isinstance(total, sums.DenseSum) else None
      for total in self._gradients
    ]

  def _on_each(self, fn: Callable[[int], T]) -> List[T]:
    results = []
    for i in range(len(self._replicas.devices)):
      with self._replicas.on(i):
        results.append(fn(i))
    return results


def _dense_sum(
  store: window_variables.State, variable: Variable
) -> sums.DenseSum:
  dtype = gradient_ops.accumulation_dtype(variable.dtype)
  device = tf_variables.device_of(variable)
  return sums.DenseSum(store, variable, "sum", variable.shape, dtype, device)


def _sparse_sum(
  store: window_variables.State, variable: Variable
) -> sums.SparseSum:
  if tf_graphs.in_xla_function():
    raise ValueError(
      f"The gradient of {variable.name} is sparse, and its sum changes size, "
      "which XLA cannot compile. Compile only the loss and its gradients, or "
      "make the gradient dense with `tf.convert_to_tensor`."
    )
  table = dynamic_embedding.table_of(variable)
  if table is not None:
    id_dtype = dynamic_embedding.id_dtype(variable)
    return sums.SparseSum(
      store, variable, table.name, [None, table.dim], id_dtype
    )
  name, part = restoring.plain_name(variable), tf_variables.slice_info(variable)
  if part:
    # Ids count from the part's start, so they suit this partitioning alone.
    bounds = "_".join(map(str, [*part.var_offset, *part.var_shape]))
    name = f"{part.full_name}/slice_{bounds}"
  shape = variable.shape.as_list()
  return sums.SparseSum(store, variable, name, shape, dtypes.int64)
