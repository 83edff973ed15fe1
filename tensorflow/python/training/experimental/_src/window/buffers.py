"""Everything that an open window holds, on every local replica."""

from typing import Any, List, Sequence

from tensorflow.python.framework import dtypes, ops, tensor_shape

from ..base import tf_compat
from ..distribute import replicas
from ..gradients import gradient_ops
from . import dynamic_embedding, state, sums
from . import micro_batch as intake


def terms(batch: intake.MicroBatch, replica_count: int) -> List[Any]:
  """(value, weighting) for each sum: the gradients, tallies, then weight."""
  plain = sums.Weighting()
  weighting = sums.Weighting(batch.weight, batch.scale)
  found = [(gradient, weighting) for gradient, _ in batch.pairs]
  if batch.weight is None:
    # Unweighted replicas add up, so together they count as one.
    counts = plain
    weight = ops.convert_to_tensor(1 / replica_count, dtypes.float64)
  else:
    counts = sums.Weighting(sums.is_counted(batch.weight, dtypes.float64))
    weight = batch.weight
  found += [(tally.value, counts) for tally in batch.tallies]
  return [*found, (weight, plain)]


class Buffers:
  """One running sum for each of a micro-batch's `terms`."""

  def __init__(
    self, store: state.State, where: replicas.Replicas, like: intake.MicroBatch
  ) -> None:
    self._replicas = where
    self._sums = [_gradient_sum(store, *pair) for pair in like.pairs]
    for owner, value, _ in like.tallies:
      self._sums.append(
        sums.DenseSum(
          store, owner, "tally", value.shape, value.dtype, device_of(owner)
        )
      )
    scalar = tensor_shape.TensorShape([])
    home = device_of(like.pairs[0][1])
    self._sums.append(
      sums.DenseSum(store, None, "weight", scalar, dtypes.float64, home)
    )

  def add(self, batches: Sequence[intake.MicroBatch]) -> List[Any]:
    """The ops that add each local replica's micro-batch."""
    added = []
    for i, batch in enumerate(batches):
      with self._replicas.on(i):
        for total, term in zip(self._sums, terms(batch, self._replicas.count)):
          added.append(total.add(i, *term))
    return added

  def read(self) -> List[List[Any]]:
    """The sums of each local replica."""
    return self._on_each(lambda total, i: total.read(i))

  def clear(self) -> List[List[Any]]:
    return self._on_each(lambda total, i: total.clear(i))

  def _on_each(self, fn: Any) -> List[List[Any]]:
    results = []
    for i in range(len(self._replicas.devices)):
      with self._replicas.on(i):
        results.append([fn(total, i) for total in self._sums])
    return results


def device_of(variable: Any) -> str:
  return tf_compat.components(variable)[0].device


def _gradient_sum(store: state.State, gradient: Any, variable: Any) -> Any:
  device = device_of(variable)
  if not gradient_ops.is_sparse(gradient):
    dtype = gradient_ops.wide_dtype(variable.dtype)
    return sums.DenseSum(store, variable, "sum", variable.shape, dtype, device)
  if tf_compat.in_xla_function():
    raise ValueError(
      f"The gradient of {variable.name} is sparse, and its sum changes size, "
      "which XLA cannot compile. Compile only the loss and its gradients, or "
      "make the gradient dense with `tf.convert_to_tensor`."
    )
  table = dynamic_embedding.table_of(variable)
  part = tf_compat.slice_info(variable)
  if table is not None:
    name = table.name
  elif part:
    # Ids count from the part's start, so they suit this partitioning alone.
    bounds = "_".join(map(str, [*part.var_offset, *part.var_shape]))
    name = f"{part.full_name}/slice_{bounds}"
  else:
    name = state.plain_name(variable)
  return sums.SparseSum(store, variable, name, gradient, device)
