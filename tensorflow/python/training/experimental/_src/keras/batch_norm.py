"""Lets Keras's batch norm normalize each micro-batch by itself, on request.

The layer's forward and backward ops are declared as a block, which the analysis
takes to be per-example. The moving statistics still move once per batch, by the
pooled moments of all its micro-batches.
"""

import contextlib
import functools
from typing import Any, Iterator, List, NamedTuple, Optional, Sequence, Tuple

from tensorflow.python.framework import dtypes, ops
from tensorflow.python.ops import (
  array_ops,
  custom_gradient,
  gradients_impl,
  math_ops,
)

from ..analysis import declarations
from ..compat import patches
from ..compat.type_aliases import Tensor
from ..distribute import replicas
from ..gradients import moments as moments_lib
from . import compat
from .compat import Layer, OriginalFn


class _Moments(NamedTuple):
  """The moments that one call of a batch norm layer has computed.

  Attributes:
    layer: The layer.
    num_values: The number of values in each channel.
    mean: The mean of each channel.
    variance: The variance of each channel.
    is_unbiased: Whether the variance has Bessel's correction.
  """

  layer: Layer
  num_values: Tensor
  mean: Tensor
  variance: Tensor
  is_unbiased: bool


@contextlib.contextmanager
def per_micro_batch(model: compat.Model) -> Iterator[None]:
  """In the block, this thread's batch norm layers build such blocks."""
  owner = compat.batch_norm_class(compat.package_of(model))
  with patches.intercept(owner, "call", _call_layer):
    yield


def _call_layer(
  original: OriginalFn,
  layer: Layer,
  inputs: Tensor,
  training: Optional[bool] = None,
  mask: Optional[Tensor] = None,
) -> Tensor:
  if isinstance(training, Tensor) or not (training and layer.trainable):
    return original(layer, inputs, training=training, mask=mask)
  _check_poolable(layer)
  block, pooled = declarations.Block(), []

  def normalize(x: Tensor) -> Tuple[Tensor, Any]:
    with block.building([x] if mask is None else [x, mask]) as rows:
      outputs, call = _call_without_update(original, layer, *rows)
      sums = _to_sums(call)
    pooled.append((call, block.declare_sum(sums)))

    def backpropagate(
      output_grads: Tensor, variables: Sequence[Tensor] = ()
    ) -> Any:
      with block.building([output_grads]) as own_grads:
        grads = gradients_impl.gradients(
          outputs, [rows[0], *variables], own_grads
        )
      input_grads = block.declare_rows(grads[0])
      if not variables:
        return input_grads
      return input_grads, list(map(block.declare_sum, grads[1:]))

    return block.declare_rows(outputs), backpropagate

  outputs = custom_gradient.custom_gradient(normalize)(inputs)
  _update_statistics(*pooled[0])
  return outputs


def _call_without_update(
  original: OriginalFn,
  layer: Layer,
  inputs: Tensor,
  mask: Optional[Tensor] = None,
) -> Tuple[Tensor, _Moments]:
  with _capture_moments(layer) as moments:
    outputs = original(layer, inputs, training=True, mask=mask)
  is_fused = bool(getattr(layer, "fused", False))
  if mask is None or is_fused:
    num_channels = compat.unwrap_variable(
      layer.moving_mean
    ).shape.num_elements()
    num_values = array_ops.size(inputs, out_type=dtypes.int64) // num_channels
  else:
    num_values = math_ops.count_nonzero(mask)
  return outputs, _Moments(layer, num_values, moments[0], moments[1], is_fused)


def _check_poolable(layer: Layer) -> None:
  options = ["renorm", "virtual_batch_size"]
  if replicas.num_replicas_in_sync() > 1:
    options.append("synchronized")
  for option in options:
    if getattr(layer, option, None):
      raise ValueError(
        f"The statistics of `{layer.name}` cannot be pooled over "
        f"micro-batches, since it has `{option}`. Do without that, freeze the "
        "layer, or use `hr.keras.enable_recomputation` alone."
      )


@contextlib.contextmanager
def _capture_moments(layer: Layer) -> Iterator[List[Tensor]]:
  """Yields a list that receives the mean and the variance of a training call.

  With a momentum of 0, the values that the layer assigns to its moving
  statistics are the batch's own moments. Nothing is really assigned.
  """
  moments: List[Tensor] = []

  def capture(variable: object, value: Tensor, *unused: object) -> None:
    moments.append(value)

  with contextlib.ExitStack() as scopes:
    scopes.enter_context(patches.override_attributes(layer, momentum=0.0))
    if compat.is_keras_3_variable(layer.moving_mean):
      for variable in (layer.moving_mean, layer.moving_variance):
        assign = functools.partial(capture, variable)
        scopes.enter_context(
          patches.override_attributes(variable, assign=assign)
        )
    else:
      writers = dict(_assign_moving_average=capture, _assign_new_value=capture)
      for name in (*writers, "fused"):
        compat.require_name(layer, name)
      scopes.enter_context(patches.override_attributes(layer, **writers))
    yield moments


def _to_sums(call: _Moments) -> Tensor:
  """Returns the moments of one call as rows that add up over micro-batches."""
  count = math_ops.cast(call.num_values, dtypes.float64)
  variance = math_ops.cast(call.variance, dtypes.float64)
  if call.is_unbiased:
    variance *= math_ops.div_no_nan(count - 1, count)
  return moments_lib.to_sums(count, call.mean, variance)


def _update_statistics(call: _Moments, sums: Tensor) -> None:
  """Moves the layer's statistics, as this call on the whole batch would have.

  Args:
    call: The call.
    sums: The sum of `_to_sums` for that call over all micro-batches.
  """
  layer = call.layer
  count, mean, variance = moments_lib.from_sums(sums)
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
