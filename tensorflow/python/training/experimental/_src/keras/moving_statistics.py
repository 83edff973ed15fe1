"""Moves a Keras batch norm layer's statistics once, by the whole batch.

Left alone, the layer would move its statistics once for each micro-batch.
`hooks` captures each micro-batch's moments instead, and they are pooled here.
"""

from tensorflow.python.framework import dtypes, ops
from tensorflow.python.ops import array_ops, math_ops

from ..compat.type_aliases import Tensor
from ..distribute import replicas
from ..gradients import moments
from . import compat, hooks


def check_poolable(layer: compat.Layer, mode: str, is_nested: bool) -> None:
  """Refuses a layer in training mode, unless its moments can and may be pooled.

  Args:
    layer: The batch norm layer.
    mode: The user's `batch_norm` argument.
    is_nested: Whether the layer is called in an inner function or a loop.
  """
  if mode == "refuse":
    raise ValueError(
      f"The batch norm layer `{layer.name}` is in training mode, so it would "
      "normalize each micro-batch by its own statistics, and train other "
      "weights than the whole batch. For the same weights, use "
      "`hr.keras.enable_recomputation` alone, or freeze the layer. To accept "
      'it, pass batch_norm="per_micro_batch".'
    )
  option = hooks.find_unpoolable_option(layer, replicas.num_replicas_in_sync())
  if option:
    raise hooks.unpoolable_error(layer, f"has `{option}`")
  if is_nested:
    raise hooks.unpoolable_error(layer, "is in a `tf.function` or a loop")


def to_sums(call: hooks.BatchNormCall) -> Tensor:
  """Returns the moments of one call as rows that add up over micro-batches."""
  count = math_ops.cast(call.num_values, dtypes.float64)
  variance = math_ops.cast(call.variance, dtypes.float64)
  if call.is_unbiased:
    variance *= math_ops.div_no_nan(count - 1, count)
  return moments.to_sums(count, call.mean, variance)


def update_statistics(call: hooks.BatchNormCall, sums: Tensor) -> None:
  """Moves the layer's statistics, as this call on the whole batch would have.

  Args:
    call: The call on any one micro-batch.
    sums: The sum of `to_sums` for that call over all micro-batches.
  """
  layer = call.layer
  count, mean, variance = moments.from_sums(sums)
  if call.is_unbiased:
    variance *= count / math_ops.maximum(count - 1, 1)
  momentum = ops.convert_to_tensor(layer.momentum, dtype_hint=dtypes.float64)
  # An empty batch moves nothing.
  rate = math_ops.minimum(count, 1) * (
    1 - math_ops.cast(momentum, dtypes.float64)
  )
  for variable, target in [
    (layer.moving_mean, mean),
    (layer.moving_variance, variance),
  ]:
    value = ops.convert_to_tensor(compat.unwrap_variable(variable))
    upcast = math_ops.cast(value, dtypes.float64)
    delta = array_ops.reshape(rate, value.shape) * (
      array_ops.reshape(target, value.shape) - upcast
    )
    variable.assign(math_ops.cast(upcast + delta, value.dtype))
