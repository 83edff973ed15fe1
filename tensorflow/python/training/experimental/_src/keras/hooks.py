"""What is patched into Keras while a step is traced, and who is told of it."""

import contextlib
import functools
from typing import (
  Any,
  Iterator,
  List,
  NamedTuple,
  Optional,
  Tuple,
)

from tensorflow.python.eager import backprop
from tensorflow.python.framework import dtypes, ops
from tensorflow.python.ops import array_ops, math_ops
from tensorflow.python.util import nest

from ..compat import tf_graphs, tf_tracing
from ..compat.type_aliases import Protocol, Scalar, Tensor
from . import compat, patches
from .compat import Layer, Metric, Model, Stock


class Moments(NamedTuple):
  """What a batch norm layer would have moved its statistics towards.

  Attributes:
    layer: The layer.
    count: How many values each channel had.
    mean: Their mean.
    variance: Their variance.
    is_unbiased: Whether that has Bessel's correction.
  """

  layer: Layer
  count: Tensor  # type: ignore[assignment]
  mean: Tensor
  variance: Tensor
  is_unbiased: bool


class Differentiator(Protocol):
  """What takes over `GradientTape.gradient`."""

  def on_gradient(
    self,
    stock: Stock,
    tape: backprop.GradientTape,
    target: Tensor,
    sources: object,
    output_gradients: Optional[Tensor] = None,
    *args: object,
    **kwargs: object,
  ) -> object: ...


class Listener(Differentiator, Protocol):
  """What is told of one run of a model's step on a micro-batch."""

  holds_update: bool

  def is_here(self) -> bool:
    """Whether new ops go into the step's own graph."""

  def on_loss(self, loss: Tensor, is_total: bool = False) -> Tensor:
    """The value to use in place of a loss."""

  def on_mask(self, mask: Tensor) -> Tensor:
    """The weight of each valid item, in a mean over all items."""

  def on_mean(
    self, values: Tensor, weight: Optional[Scalar], is_static_size: bool
  ) -> Tuple[Tensor, Optional[Scalar]]:
    """What a `Mean` metric gets in place of `values` and a scalar `weight`.

    `is_static_size` says that the weight is the static batch size, or None.
    """

  def on_batch_norm(self, moments: Moments, x: Tensor, y: Tensor) -> None: ...

  def on_update(self, arguments: List[object]) -> None:
    """Is told of an update that was held back."""


@contextlib.contextmanager
def differentiating(target: Differentiator) -> Iterator[None]:
  """In the block, this thread's tapes leave their work to `target`."""
  with patches.patched(backprop.GradientTape, "gradient", _gradient):
    with patches.directed_to(target):
      yield


@contextlib.contextmanager
def listening(model: Model, listener: Listener) -> Iterator[None]:
  """In the block, `listener` hears what this thread does with `model`."""
  with contextlib.ExitStack() as scopes:
    for owner, name, handler in hooks_for(model):
      guarded = functools.partial(_if_listening, handler)
      scopes.enter_context(patches.patched(owner, name, guarded))
    scopes.enter_context(differentiating(listener))
    yield


def hooks_for(model: Model) -> List[Tuple[object, str, Stock]]:
  """Each method that `listening` replaces, with its owner and its handler."""
  keras = compat.package_of(model)
  norm = keras.layers.BatchNormalization
  hooks: List[Tuple[object, str, Stock]] = [
    (keras.losses.Loss, "__call__", _loss),
    (model, "compute_loss", _total_loss),
  ]
  hooks.append(
    (keras.metrics.Mean, "update_state", functools.partial(_mean_update, model))
  )
  if compat.is_keras_3(keras):
    hooks += [
      (keras.metrics.Sum, "update_state", _sum_update),
      (compat.inside(keras, "losses.loss"), "apply_mask", _mask_3),
      (
        compat.inside(keras, "losses.loss"),
        "reduce_weighted_values",
        _reduce_3,
      ),
      (norm, "call", _batch_norm),
    ]
  else:
    distribute = compat.inside(
      keras, "utils.metrics_utils"
    ).tf.__internal__.distribute
    hooks += [
      (compat.inside(keras, "utils.losses_utils"), "apply_valid_mask", _mask_2),
      (norm.__base__, "call", _batch_norm),
      (distribute, "strategy_supports_no_merge_call", _stays_in_replica),
      (distribute, "variable_sync_on_read_context", _reads_locally),
    ]
    # Keras 2 binds a metric's methods when it is made.
    means = [
      m for m in compat.metrics_of(model) if type(m) is keras.metrics.Mean
    ]
    hooks += [(metric, "update_state", _bound_mean_update) for metric in means]
    hooks += [
      (metric, "update_state", functools.partial(_bound_sum_update, metric))
      for metric in compat.metrics_of(model)
      if type(metric) is keras.metrics.Sum
    ]
  held = nest.flatten([model.optimizer, *_attributes(model)])
  for optimizer in filter(compat.is_optimizer, held):
    names = [n for n in ("apply_gradients", "apply") if hasattr(optimizer, n)]
    hooks += [(optimizer, name, _update) for name in names]
  return hooks


def _attributes(model: Model) -> Iterator[object]:
  for name, value in vars(model).items():
    if not name.startswith("_") or compat.is_optimizer(value):
      is_dict = isinstance(value, dict)
      yield list(value.values()) if is_dict else value


def _if_listening(
  handler: Stock, target: object, stock: Stock, *args: object, **kwargs: object
) -> object:
  # This thread may only recompute, while another splits a batch.
  if not hasattr(target, "on_loss"):
    return stock(*args, **kwargs)
  return handler(target, stock, *args, **kwargs)


def _gradient(target: Differentiator, *args: Any, **kwargs: Any) -> object:
  return target.on_gradient(*args, **kwargs)


def _loss(
  to: Listener, stock: Stock, owner: object, *args: object, **kwargs: object
) -> Tensor:
  function: Any = getattr(owner, "fn", None)
  opened = {}  # The ops of a `tf.function` could not be read.
  if hasattr(function, "python_function"):
    opened["fn"] = tf_tracing.inline_function(function)
  with patches.shadowed(owner, **opened):
    loss = stock(owner, *args, **kwargs)
  return to.on_loss(loss) if to.is_here() else loss


def _total_loss(
  to: Listener, stock: Stock, *args: object, **kwargs: object
) -> Tensor:
  loss = tf_tracing.inline_function(stock)(*args, **kwargs)
  return to.on_loss(loss, is_total=True) if to.is_here() else loss


def _reduce_3(
  to: Listener,
  stock: Stock,
  values: Tensor,
  sample_weight: Optional[Tensor] = None,
  mask: Optional[Tensor] = None,
  reduction: str = "sum_over_batch_size",
  **kwargs: object,
) -> Tensor:
  if _ignores_mask(values, sample_weight, reduction):
    mask = None
  return stock(values, sample_weight, mask, reduction, **kwargs)


def _ignores_mask(losses: Tensor, weights: object, reduction: str) -> bool:
  """A mask's weights average to 1, so they leave one scalar loss as it is."""
  is_mean = reduction in ("auto", "mean", "sum_over_batch_size")
  is_scalar = tf_graphs.is_symbolic(losses) and losses.shape.ndims == 0
  return is_mean and is_scalar and weights is None


def _mask_3(
  to: Listener,
  stock: Stock,
  sample_weight: Optional[Tensor],
  mask: Optional[Tensor],
  dtype: str,
  reduction: str,
) -> Optional[Tensor]:
  is_mean = reduction in ("mean", "sum_over_batch_size")
  if mask is None or not is_mean or not to.is_here():
    return stock(sample_weight, mask, dtype, reduction)
  weights = stock(sample_weight, mask, dtype, "sum")
  return weights * math_ops.cast(to.on_mask(mask), weights.dtype)


def _mask_2(
  to: Listener,
  stock: Stock,
  losses: Tensor,
  sw: Optional[Tensor],
  mask: Optional[Tensor],
  reduction: str,
) -> Optional[Tensor]:
  # `compile`'s losses get the mask as their weight too.
  is_mask = tf_graphs.is_symbolic(sw) and any(
    x is mask for x in (sw, *(sw.op.inputs if sw.op.type == "Cast" else ()))
  )
  if _ignores_mask(losses, None if is_mask else sw, reduction):
    return None
  is_mean = reduction in ("auto", "sum_over_batch_size")
  if mask is None or not is_mean or not to.is_here():
    return stock(losses, sw, mask, reduction)
  weights = stock(losses, sw, mask, "sum")
  return weights * math_ops.cast(to.on_mask(mask), weights.dtype)


def _mean_update(
  model: Model,
  to: Listener,
  stock: Stock,
  metric: Metric,
  values: Tensor,
  sample_weight: Optional[Scalar] = None,
) -> object:
  # Keras 3 weighs an output's loss by the static batch size, or else by 1.
  of_outputs = getattr(getattr(model, "_compile_loss", None), "metrics", ())
  is_static_size = any(metric is each for each in of_outputs)
  has_weight = is_static_size or sample_weight is not None
  if (
    compat.is_keras_3(compat.package_of(metric))
    and has_weight
    and _is_scalar(sample_weight)
  ):
    values = math_ops.reduce_mean(values) if _is_batch(values) else values
  bound = functools.partial(stock, metric)
  return _bound_mean_update(to, bound, values, sample_weight, is_static_size)


def _bound_mean_update(
  to: Listener,
  stock: Stock,
  values: Tensor,
  sample_weight: Optional[Scalar] = None,
  is_static_size: bool = False,
) -> object:
  if (
    _is_scalar(sample_weight) and tf_graphs.is_symbolic(values) and to.is_here()
  ):
    values, sample_weight = to.on_mean(values, sample_weight, is_static_size)
  with patches.directed_to(None):
    return stock(values, sample_weight=sample_weight)


def _sum_update(
  to: Listener, stock: Stock, metric: Metric, *args: Any, **kwargs: Any
) -> object:
  bound = functools.partial(stock, metric)
  return _bound_sum_update(metric, to, bound, *args, **kwargs)


def _bound_sum_update(
  metric: Metric,
  to: Listener,
  stock: Stock,
  values: Tensor,
  sample_weight: Optional[Scalar] = None,
) -> object:
  """A value that stands for the batch is added in shares, as a mean's is."""
  if "float" not in str(metric.dtype) or not to.is_here():
    return stock(values, sample_weight=sample_weight)
  values = math_ops.cast(values, metric.dtype)
  return _bound_mean_update(to, stock, values, sample_weight)


def _is_scalar(weight: Optional[Scalar]) -> bool:
  return weight is None or ops.convert_to_tensor(weight).shape.ndims == 0


def _is_batch(values: Tensor) -> bool:
  """Keras 3's `Mean` averages such values before a scalar weight applies."""
  return tf_graphs.is_symbolic(values) and values.shape.ndims != 0


def _stays_in_replica(to: Listener, stock: Stock) -> bool:
  """Keras 2's `Metric.result` leaves the replica, which no loop may do."""
  return to.holds_update or stock()


def _reads_locally(to: Listener, stock: Stock) -> object:
  return contextlib.nullcontext() if to.holds_update else stock()


def _update(
  to: Listener, stock: Stock, *args: object, **kwargs: object
) -> object:
  if to.holds_update:
    given = [*args, *kwargs.values()]
    to.on_update([list(x) if isinstance(x, Iterator) else x for x in given])
    return None
  with patches.directed_to(None):
    return stock(*args, **kwargs)


def _batch_norm(
  to: Listener,
  stock: Stock,
  layer: Layer,
  inputs: Tensor,
  training: Optional[bool] = None,
  mask: Optional[Tensor] = None,
) -> Tensor:
  """With a momentum of 0, what the layer assigns are the batch's moments."""
  assigned: List[Tensor] = []

  def keep(variable: object, value: Tensor, *unused: object) -> None:
    assigned.append(value)

  if getattr(layer, "renorm", False) and training and layer.trainable:
    raise unpoolable_error(layer, "has `renorm`")  # It uses what it assigns.
  with contextlib.ExitStack() as scopes:
    scopes.enter_context(patches.shadowed(layer, momentum=0.0))
    if compat.is_wrapped(layer.moving_mean):
      for moving in (layer.moving_mean, layer.moving_variance):
        assign = functools.partial(keep, moving)
        scopes.enter_context(patches.shadowed(moving, assign=assign))
    else:
      writers = dict(_assign_moving_average=keep, _assign_new_value=keep)
      scopes.enter_context(patches.shadowed(layer, **writers))
    outputs = stock(layer, inputs, training=training, mask=mask)
  if assigned:
    is_fused = bool(getattr(layer, "fused", False))
    if mask is None or is_fused:
      size = array_ops.size(inputs, out_type=dtypes.int64)
      count = size // compat.raw(layer.moving_mean).shape.num_elements()
    else:
      count = math_ops.count_nonzero(mask)
    moments = Moments(layer, count, assigned[0], assigned[1], is_fused)
    to.on_batch_norm(moments, inputs, outputs)
  return outputs


def unpoolable_option(layer: Layer, replicas: int) -> Optional[str]:
  """An option of a batch norm layer with which moments cannot be pooled."""
  names = ["virtual_batch_size", *["synchronized"] * (replicas > 1)]
  return next((name for name in names if getattr(layer, name, None)), None)


def unpoolable_error(layer: Layer, cause: str) -> ValueError:
  return ValueError(
    f"The statistics of `{layer.name}` cannot be pooled over micro-batches, "
    f"since it {cause}. Do without that, or use "
    "`hr.keras.enable_recomputation` alone."
  )
