"""Moves batch norm's statistics once, by the moments of the whole batch."""

from typing import Sequence

from tensorflow.python.framework import dtypes, ops
from tensorflow.python.ops import array_ops, math_ops

from ..compat import tf_compat
from ..compat.type_aliases import Tensor
from ..distribute import replicas
from . import compat, hooks


def check(moments: hooks.Moments, mode: str, is_nested: bool) -> None:
  """Raises ValueError unless this use of a layer can be pooled, and may be."""
  layer = moments.layer
  if mode == "refuse":
    raise ValueError(
      f"The batch norm layer `{layer.name}` is in training mode, so it would "
      "normalise each micro-batch by its own statistics, and train other "
      "weights than the whole batch. For the same weights, use "
      "`hr.keras.enable_recomputation` alone, or freeze the layer. To accept "
      'it, pass batch_norm="per_micro_batch".'
    )
  option = hooks.unpoolable_option(layer, replicas.num_replicas_in_sync())
  if option or is_nested:
    cause = f"has `{option}`" if option else "is in a `tf.function` or a loop"
    raise hooks.unpoolable_error(layer, cause)


def as_sums(moments: hooks.Moments) -> Tensor:
  """[count, sum, sum of squares] by channel, in float64."""
  count, mean, variance = (
    math_ops.cast(x, dtypes.float64)
    for x in (moments.count, moments.mean, moments.variance)
  )
  if moments.is_unbiased:
    variance *= math_ops.div_no_nan(count - 1, count)
  powers = [array_ops.ones_like(mean), mean, variance + mean * mean]
  return math_ops.mul_no_nan(tf_compat.stack(powers), count)


def move(calls: Sequence[hooks.Moments], sums: Sequence[Tensor]) -> None:
  """Moves a layer's statistics once for each call, as the layer would have."""
  for moments, total in zip(calls, sums):
    layer, count = moments.layer, total[0]
    mean = math_ops.div_no_nan(total[1], count)
    variance = math_ops.div_no_nan(total[2], count) - mean * mean
    variance = math_ops.maximum(variance, 0)
    if moments.is_unbiased:
      variance *= count / math_ops.maximum(count - 1, 1)
    rate = math_ops.minimum(count, 1) * (
      1 - math_ops.cast(_as_float64(layer.momentum), dtypes.float64)
    )
    for moving, new in [
      (layer.moving_mean, mean),
      (layer.moving_variance, variance),
    ]:
      old = ops.convert_to_tensor(compat.raw(moving))
      wide = math_ops.cast(old, dtypes.float64)
      step = array_ops.reshape(rate, old.shape) * (
        array_ops.reshape(new, old.shape) - wide
      )
      moving.assign(math_ops.cast(wide + step, old.dtype))


def _as_float64(value: object) -> Tensor:
  return ops.convert_to_tensor(value, dtype_hint=dtypes.float64)
