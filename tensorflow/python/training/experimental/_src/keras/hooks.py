"""Patches Keras while a step is traced, so that a listener can change the step.

A model's `train_step` may be any user code. To split it into micro-batches, the
library intercepts the calls that depend on the batch as a whole: losses, masks,
`Mean` and `Sum` metrics, batch norm, the tape's gradient and the update. This
module turns those calls of Keras 2 and Keras 3 into the methods of `Listener`.

Each handler takes the listener, the original function, and then the arguments
of that function.
"""

import contextlib
import functools
from types import ModuleType
from typing import Any, Iterator, List, NamedTuple, Optional, Tuple

from tensorflow.python.eager import backprop
from tensorflow.python.framework import dtypes, ops
from tensorflow.python.ops import array_ops, math_ops
from tensorflow.python.util import nest

from ..compat import tf_graphs, tf_tracing
from ..compat.type_aliases import Protocol, Scalar, Tensor
from . import compat, patches
from .compat import Layer, Metric, Model, OriginalFn

# The owner of a method, the method's name, and its handler.
Hook = Tuple[object, str, OriginalFn]


class BatchNormCall(NamedTuple):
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


class Differentiator(Protocol):
  """An object that takes over `GradientTape.gradient`."""

  def on_gradient(
    self,
    original: OriginalFn,
    tape: backprop.GradientTape,
    target: Tensor,
    sources: object,
    output_gradients: Optional[Tensor] = None,
    *args: object,
    **kwargs: object,
  ) -> object: ...


class Listener(Differentiator, Protocol):
  """An object that follows one trace of a model's step, and may change it.

  Attributes:
    skips_update: Whether the optimizer's update is left out of this trace.
  """

  skips_update: bool

  def in_step_graph(self) -> bool:
    """Whether new ops go into the step's own graph, and not an inner one."""

  def on_loss(self, loss: Tensor, is_total: bool = False) -> Tensor:
    """Returns the value to use in place of a loss."""

  def on_mask(self, mask: Tensor) -> Tensor:
    """Returns the weight of each unmasked item, in a mean over all items."""

  def on_mean(
    self, values: Tensor, weight: Optional[Scalar], is_static_size: bool
  ) -> Tuple[Tensor, Optional[Scalar]]:
    """Returns the values and the weight to give a `Mean` metric instead.

    Args:
      values: The values that the step gives the metric.
      weight: Their scalar weight, or None.
      is_static_size: Whether Keras took the static batch size for the weight.
    """

  def on_batch_norm(
    self, call: BatchNormCall, inputs: Tensor, outputs: Tensor
  ) -> None:
    """Receives the moments of a layer, which has not moved its statistics."""

  def on_update(self, arguments: List[object]) -> None:
    """Receives the arguments of an optimizer's update that was skipped."""


@contextlib.contextmanager
def intercept_gradients(differentiator: Differentiator) -> Iterator[None]:
  """In the block, this thread's tapes leave their work to `differentiator`."""
  with patches.patch_method(backprop.GradientTape, "gradient", _on_gradient):
    with patches.direct_calls_to(differentiator):
      yield


@contextlib.contextmanager
def intercept_step(model: Model, listener: Listener) -> Iterator[None]:
  """In the block, `listener` follows what this thread does with `model`."""
  with contextlib.ExitStack() as scopes:
    for owner, name, handler in list_hooks(model):
      guarded_handler = functools.partial(_call_if_listening, handler)
      scopes.enter_context(patches.patch_method(owner, name, guarded_handler))
    scopes.enter_context(intercept_gradients(listener))
    yield


def list_hooks(model: Model) -> List[Hook]:
  """Returns the methods that `intercept_step` patches, beside the tape's."""
  keras = compat.package_of(model)
  hooks: List[Hook] = [
    (keras.losses.Loss, "__call__", _on_loss),
    (model, "compute_loss", _on_total_loss),
    (keras.metrics.Mean, "update_state", functools.partial(_on_mean, model)),
  ]
  if compat.is_keras_3(keras):
    hooks += _list_keras_3_hooks(keras)
  else:
    hooks += _list_keras_2_hooks(keras, model)
  for optimizer in _find_optimizers(model):
    for name in ("apply_gradients", "apply"):
      if hasattr(optimizer, name):
        hooks.append((optimizer, name, _on_update))
  return hooks


def _list_keras_3_hooks(keras: ModuleType) -> List[Hook]:
  losses = compat.import_private(keras, "losses.loss")
  compat.require_name(losses, "apply_mask")
  compat.require_name(losses, "reduce_weighted_values")
  return [
    (keras.metrics.Sum, "update_state", _on_sum),
    (losses, "apply_mask", _on_keras_3_mask),
    (losses, "reduce_weighted_values", _on_keras_3_reduce),
    (keras.layers.BatchNormalization, "call", _on_batch_norm),
  ]


def _list_keras_2_hooks(keras: ModuleType, model: Model) -> List[Hook]:
  losses = compat.import_private(keras, "utils.losses_utils")
  compat.require_name(losses, "apply_valid_mask")
  metrics_utils = compat.import_private(keras, "utils.metrics_utils")
  distribute = metrics_utils.tf.__internal__.distribute
  hooks: List[Hook] = [
    (losses, "apply_valid_mask", _on_keras_2_mask),
    (keras.layers.BatchNormalization.__base__, "call", _on_batch_norm),
    (distribute, "strategy_supports_no_merge_call", _stay_in_replica),
    (distribute, "variable_sync_on_read_context", _read_locally),
  ]
  # Keras 2 binds a metric's methods when the metric is made, so a patch of the
  # class does not reach the metrics that exist already.
  for metric in compat.list_metrics(model):
    if type(metric) is keras.metrics.Mean:
      hooks.append((metric, "update_state", _on_bound_mean))
    elif type(metric) is keras.metrics.Sum:
      handler = functools.partial(_on_bound_sum, metric)
      hooks.append((metric, "update_state", handler))
  return hooks


def _find_optimizers(model: Model) -> List[compat.Optimizer]:
  """Returns the optimizers among the model's attributes, also in containers."""
  candidates = [model.optimizer]
  for name, value in vars(model).items():
    if not name.startswith("_") or compat.is_optimizer(value):
      is_dict = isinstance(value, dict)
      candidates.append(list(value.values()) if is_dict else value)
  return list(filter(compat.is_optimizer, nest.flatten(candidates)))


def _call_if_listening(
  handler: OriginalFn,
  target: object,
  original: OriginalFn,
  *args: object,
  **kwargs: object,
) -> object:
  # While one thread splits a batch, another may only recompute. The target of
  # that thread is a `Differentiator`, and no `Listener`.
  if not hasattr(target, "on_loss"):
    return original(*args, **kwargs)
  return handler(target, original, *args, **kwargs)


# Gradients and updates.


def _on_gradient(target: Differentiator, *args: Any, **kwargs: Any) -> object:
  return target.on_gradient(*args, **kwargs)


def _on_update(
  listener: Listener, original: OriginalFn, *args: object, **kwargs: object
) -> object:
  if not listener.skips_update:
    with patches.direct_calls_to(None):
      return original(*args, **kwargs)
  arguments = [*args, *kwargs.values()]
  listener.on_update(
    [list(x) if isinstance(x, Iterator) else x for x in arguments]
  )
  return None


# Losses and masks.


def _on_loss(
  listener: Listener,
  original: OriginalFn,
  loss_object: object,
  *args: object,
  **kwargs: object,
) -> Tensor:
  function: Any = getattr(loss_object, "fn", None)
  overrides = {}
  if hasattr(function, "python_function"):
    # The analysis of the loss could not read the ops of a `tf.function`.
    overrides["fn"] = tf_tracing.inline_function(function)
  with patches.override_attributes(loss_object, **overrides):
    loss = original(loss_object, *args, **kwargs)
  return listener.on_loss(loss) if listener.in_step_graph() else loss


def _on_total_loss(
  listener: Listener, original: OriginalFn, *args: object, **kwargs: object
) -> Tensor:
  loss = tf_tracing.inline_function(original)(*args, **kwargs)
  if not listener.in_step_graph():
    return loss
  return listener.on_loss(loss, is_total=True)


def _on_keras_3_reduce(
  listener: Listener,
  original: OriginalFn,
  values: Tensor,
  sample_weight: Optional[Tensor] = None,
  mask: Optional[Tensor] = None,
  reduction: str = "sum_over_batch_size",
  **kwargs: object,
) -> Tensor:
  if _mask_has_no_effect(values, sample_weight, reduction):
    mask = None
  return original(values, sample_weight, mask, reduction, **kwargs)


def _on_keras_3_mask(
  listener: Listener,
  original: OriginalFn,
  sample_weight: Optional[Tensor],
  mask: Optional[Tensor],
  dtype: str,
  reduction: str,
) -> Optional[Tensor]:
  is_mean = reduction in ("mean", "sum_over_batch_size")
  if mask is None or not is_mean or not listener.in_step_graph():
    return original(sample_weight, mask, dtype, reduction)
  # For a sum, Keras applies the mask without dividing by its count.
  weights = original(sample_weight, mask, dtype, "sum")
  return weights * math_ops.cast(listener.on_mask(mask), weights.dtype)


def _on_keras_2_mask(
  listener: Listener,
  original: OriginalFn,
  losses: Tensor,
  sw: Optional[Tensor],  # The sample weight, under Keras's name for it.
  mask: Optional[Tensor],
  reduction: str,
) -> Optional[Tensor]:
  # The losses of `compile` get the mask as their sample weight too.
  weight_is_mask = tf_graphs.is_symbolic(sw) and (
    sw is mask or (sw.op.type == "Cast" and sw.op.inputs[0] is mask)
  )
  if _mask_has_no_effect(losses, None if weight_is_mask else sw, reduction):
    return None
  is_mean = reduction in ("auto", "sum_over_batch_size")
  if mask is None or not is_mean or not listener.in_step_graph():
    return original(losses, sw, mask, reduction)
  weights = original(losses, sw, mask, "sum")
  return weights * math_ops.cast(listener.on_mask(mask), weights.dtype)


def _mask_has_no_effect(
  losses: Tensor, sample_weight: object, reduction: str
) -> bool:
  """Whether the loss is one scalar, which weights that average to 1 keep."""
  is_mean = reduction in ("auto", "mean", "sum_over_batch_size")
  is_scalar = tf_graphs.is_symbolic(losses) and losses.shape.ndims == 0
  return is_mean and is_scalar and sample_weight is None


# Metrics. A "bound" handler gets a method that is bound to its metric.


def _on_mean(
  model: Model,
  listener: Listener,
  original: OriginalFn,
  metric: Metric,
  values: Tensor,
  sample_weight: Optional[Scalar] = None,
) -> object:
  # Keras 3 weighs an output's loss by the static batch size, or else by 1.
  is_static_size = any(
    metric is other for other in compat.list_output_loss_metrics(model)
  )
  if (
    compat.is_keras_3(compat.package_of(metric))
    and (is_static_size or sample_weight is not None)
    and _is_scalar_or_none(sample_weight)
    and tf_graphs.is_symbolic(values)
    and values.shape.ndims != 0
  ):
    # Keras 3's `Mean` averages such values before it applies a scalar weight.
    values = math_ops.reduce_mean(values)
  update = functools.partial(original, metric)
  return _on_bound_mean(listener, update, values, sample_weight, is_static_size)


def _on_bound_mean(
  listener: Listener,
  original: OriginalFn,
  values: Tensor,
  sample_weight: Optional[Scalar] = None,
  is_static_size: bool = False,
) -> object:
  if (
    _is_scalar_or_none(sample_weight)
    and tf_graphs.is_symbolic(values)
    and listener.in_step_graph()
  ):
    values, sample_weight = listener.on_mean(
      values, sample_weight, is_static_size
    )
  with patches.direct_calls_to(None):
    return original(values, sample_weight=sample_weight)


def _on_sum(
  listener: Listener,
  original: OriginalFn,
  metric: Metric,
  *args: Any,
  **kwargs: Any,
) -> object:
  update = functools.partial(original, metric)
  return _on_bound_sum(metric, listener, update, *args, **kwargs)


def _on_bound_sum(
  metric: Metric,
  listener: Listener,
  original: OriginalFn,
  values: Tensor,
  sample_weight: Optional[Scalar] = None,
) -> object:
  """Weights a whole-batch value by this micro-batch's share, and adds it."""
  if "float" not in str(metric.dtype) or not listener.in_step_graph():
    return original(values, sample_weight=sample_weight)
  values = math_ops.cast(values, metric.dtype)
  return _on_bound_mean(listener, original, values, sample_weight)


def _is_scalar_or_none(weight: Optional[Scalar]) -> bool:
  return weight is None or ops.convert_to_tensor(weight).shape.ndims == 0


def _stay_in_replica(listener: Listener, original: OriginalFn) -> bool:
  """Keeps Keras 2's `Metric.result` from leaving the replica in a loop."""
  return listener.skips_update or original()


def _read_locally(listener: Listener, original: OriginalFn) -> object:
  """Keeps Keras 2's `Metric.result` from summing over replicas in a loop."""
  return contextlib.nullcontext() if listener.skips_update else original()


# Batch norm.


def _on_batch_norm(
  listener: Listener,
  original: OriginalFn,
  layer: Layer,
  inputs: Tensor,
  training: Optional[bool] = None,
  mask: Optional[Tensor] = None,
) -> Tensor:
  """Calls the layer, and reports its moments in place of assigning them."""
  if getattr(layer, "renorm", False) and training and layer.trainable:
    # Such a layer uses the statistics that it assigns.
    raise unpoolable_error(layer, "has `renorm`")
  with _capture_moments(layer, training) as moments:
    outputs = original(layer, inputs, training=training, mask=mask)
  if moments:
    is_fused = bool(getattr(layer, "fused", False))
    if mask is None or is_fused:
      size = array_ops.size(inputs, out_type=dtypes.int64)
      num_values = (
        size // compat.unwrap_variable(layer.moving_mean).shape.num_elements()
      )
    else:
      num_values = math_ops.count_nonzero(mask)
    call = BatchNormCall(layer, num_values, moments[0], moments[1], is_fused)
    listener.on_batch_norm(call, inputs, outputs)
  return outputs


@contextlib.contextmanager
def _capture_moments(layer: Layer, training: object) -> Iterator[List[Tensor]]:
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
      if layer.trainable and training is not False:
        for name in (*writers, "fused"):
          compat.require_name(layer, name)
      scopes.enter_context(patches.override_attributes(layer, **writers))
    yield moments


def find_unpoolable_option(layer: Layer, num_replicas: int) -> Optional[str]:
  """Names an option of a batch norm layer that keeps moments from pooling."""
  if getattr(layer, "virtual_batch_size", None):
    return "virtual_batch_size"
  if num_replicas > 1 and getattr(layer, "synchronized", None):
    return "synchronized"
  return None


def unpoolable_error(layer: Layer, cause: str) -> ValueError:
  return ValueError(
    f"The statistics of `{layer.name}` cannot be pooled over micro-batches, "
    f"since it {cause}. Do without that, freeze the layer, or use "
    "`hr.keras.enable_recomputation` alone."
  )
