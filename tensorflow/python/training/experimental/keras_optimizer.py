"""Gradient accumulation as a Keras optimizer.

This module implements Keras's optimizer interface, and `Accumulator` does the
work. The micro-batches that add up to one update are called a window.
"""

import functools
import importlib
import sys
from types import ModuleType
from typing import Any, Dict, Iterable, List, Optional, Sequence

import numpy as np
from tensorflow.python.eager import backprop

from . import loss_scale as loss_scale_lib
from ._src.accumulation import settings, status
from ._src.checkpoint import keras_files
from ._src.compat import tf_checkpoints, tf_tracing
from ._src.compat.type_aliases import (
  Gradient,
  Loss,
  LossScalePolicy,
  LossScaleSpec,
  MaybeGradAndVar,
  Scalar,
  Tensor,
  Variable,
)
from ._src.keras import accumulator, compat

_LOSS_SCALE_CLASSES = {
  cls.__name__: cls
  for cls in (loss_scale_lib.DynamicLossScale, loss_scale_lib.FixedLossScale)
}
# Callbacks and users read and set these, but the inner optimizer must get them.
_FORWARDED_ATTRIBUTES = (
  "clipnorm",
  "clipvalue",
  "ema_momentum",
  "ema_overwrite_frequency",
  "exclude_from_weight_decay",
  "global_clipnorm",
  "iterations",
  "learning_rate",
  "lr",
  "set_weights",
  "use_ema",
  "variables",
  "weight_decay",
)
# Keras saves and loads every object that it finds by `dir`. These objects are
# saved by `save_own_variables` instead.
_HIDDEN_FROM_DIR = ("inner_optimizer", "_inner", "_accumulator")
# These are set directly, since Keras would otherwise track their values.
_UNTRACKED = ("_inner", "_accumulator", "_options", "_policy", "_lost")


class AccumulatingOptimizer:
  """A Keras optimizer that sums `steps` micro-batches, then updates once.

  The micro-batches of one update are called a window. The update is the large
  batch's: each micro-batch is weighed by the divisor of its loss, which is read
  from the graph. The end of `fit` applies the last window. If a window's
  gradient is not finite, its update is skipped.

  >>> w = tf.Variable(0.0)
  >>> opt = hr.keras.AccumulatingOptimizer(keras.optimizers.SGD(1.0), steps=2)
  >>> for batch in [4.0], [1.0, 1.0, 2.0]:
  ...   with tf.GradientTape() as tape:
  ...     loss = opt.scale_loss(tf.reduce_mean(w * batch))
  ...   opt.apply(tape.gradient(loss, [w]), [w], weight=len(batch))
  ...   print(int(opt.iterations), float(w))
  0 0.0
  1 -2.0

  Args:
    opt: The Keras optimizer that makes the updates. A `LossScaleOptimizer` is
      unwrapped, and its settings become `loss_scale`.
    steps: The number of micro-batches in a window. With None, only `flush` ends
      a window.
    loss_scale: A number, "dynamic" or a `LossScale`. None means "dynamic" if
      the global policy is `mixed_float16`, and otherwise no scaling.
    transform: A function from (gradient, variable) pairs to such pairs, or a
      list of them. It sees the whole window's unscaled, finite gradient.
    reduction: "mean" divides the summed gradients by the window's total weight.
      "sum" does not divide them. "auto" is "mean", but refuses a loss that is
      summed over the batch.
    exact: Whether to read the gradients' graph, and to refuse what would not
      give the large batch's weights. With False, each micro-batch is taken as
      it is, and counts equally unless it has a `weight`.
    offload: "slots" keeps the inner optimizer's state, and runs its update, on
      the host's CPU. "all" keeps the gradient sums there too. The weights come
      out the same.
    max_consecutive_skips: The step fails at this many skipped windows in a row.
      None means no limit.
    name: The optimizer's name.
  """

  def __new__(cls, opt: Any = None, *args: object, **kwargs: object) -> Any:
    if not hasattr(cls, "_keras"):
      # The base class must come from the same Keras as `opt`.
      keras = compat.keras_of(opt, "opt", "optimizer")
      cls = _make_keras_subclass(cls, keras)  # type: ignore[arg-type]
    return object.__new__(cls)

  def __init__(
    self,
    opt: compat.Optimizer,
    steps: Optional[int],
    *,
    loss_scale: Optional[LossScaleSpec] = None,
    transform: settings.Transforms = None,
    reduction: str = "auto",
    exact: bool = True,
    offload: Optional[str] = None,
    max_consecutive_skips: Optional[int] = 100,
    name: Optional[str] = None,
  ) -> None:
    keras = compat.keras_of(opt, "opt", "optimizer")
    options = settings.make_settings(
      steps,
      transform=transform,
      reduction=reduction,
      exact=exact,
      offload=offload,
      max_consecutive_skips=max_consecutive_skips,
      name=name,
    )
    _check_plain_optimizer(opt)
    inner, inner_scale, growth_period = compat.without_loss_scale(opt)
    _check_plain_optimizer(inner)
    if inner_scale is not None:
      if loss_scale is not None:
        raise _two_scales_error()
      loss_scale = inner_scale
      if growth_period is not None:
        loss_scale = loss_scale_lib.DynamicLossScale(inner_scale, growth_period)
    is_float16 = keras.mixed_precision.global_policy().name == "mixed_float16"
    if loss_scale is None and is_float16:
      loss_scale = "dynamic"
    policy = loss_scale_lib.get(loss_scale)
    compat.init_optimizer(self, keras, options.name)
    self._accumulator = accumulator.Accumulator(inner, options, policy)
    self._inner = inner
    self._options = options
    self._policy = policy
    # The arguments that were code, and so were lost when this was loaded.
    self._lost: List[str] = []
    tf_checkpoints.track(self, inner, "inner_optimizer")
    tf_checkpoints.track(self, self._accumulator, "accumulator")

  @property
  def inner_optimizer(self) -> compat.Optimizer:
    """The optimizer that makes the updates, and counts them in `iterations`."""
    return self._inner

  @property
  def counters(self) -> status.Counters:
    """The progress of training, as a named tuple.

    It has `micro_step`, `updates`, `skipped_updates` and `loss_scale`.
    """
    return self._accumulator.counters()

  @tf_tracing.skip_autograph
  def build(self, var_list: Sequence[Variable]) -> None:
    """Creates the inner optimizer's state, as the first `apply` would."""
    self._accumulator.build(list(var_list))
    self.built = True

  @tf_tracing.skip_autograph
  def scale_loss(self, loss: Tensor) -> Tensor:
    """Returns the loss to differentiate. Call this inside the tape."""
    return self._accumulator.scale_loss(loss)

  @tf_tracing.skip_autograph
  def apply(
    self,
    grads: Sequence[Optional[Gradient]],
    trainable_variables: Optional[Sequence[Variable]] = None,
    *,
    weight: Optional[Scalar] = None,
  ) -> None:
    """Adds a micro-batch to the window, and updates if the window is full.

    Args:
      grads: The gradients of `scale_loss(loss)`, still scaled.
      trainable_variables: The variable of each gradient. The default is the
        list that `build` was given.
      weight: The number of items that the loss is the mean of, as a scalar of
        at least 0. By default it is read from the graph. Eager code has no
        graph, so there micro-batches count equally.
    """
    if self._lost:
      raise ValueError(
        f"This optimizer was loaded without its `{self._lost[0]}`, which is "
        "code. Compile with a new one, then call `model.load_weights(path)`."
      )
    self._accumulator.add(list(grads), trainable_variables, weight)
    self.built = True

  @tf_tracing.skip_autograph
  def apply_gradients(
    self,
    grads_and_vars: Iterable[MaybeGradAndVar],
    *,
    weight: Optional[Scalar] = None,
  ) -> None:
    """Like `apply`, but takes (gradient, variable) pairs."""
    pairs = list(grads_and_vars)
    self.apply([g for g, _ in pairs], [v for _, v in pairs], weight=weight)

  @tf_tracing.skip_autograph
  def minimize(
    self,
    loss: Loss,
    var_list: Sequence[Variable],
    tape: Optional[backprop.GradientTape] = None,
    *,
    weight: Optional[Scalar] = None,
  ) -> None:
    """Scales and differentiates a loss or loss function, and calls `apply`."""
    if tape is None and not callable(loss):
      raise ValueError("`minimize` needs the `tape` that recorded the loss.")
    tape = tape or backprop.GradientTape()
    with tape:
      scaled = self.scale_loss(loss() if callable(loss) else loss)
    self.apply(tape.gradient(scaled, var_list), var_list, weight=weight)

  @tf_tracing.skip_autograph
  def flush(self) -> None:
    """Ends the open window early and updates by it, unless it is empty."""
    self._accumulator.flush()

  def get_scaled_loss(self, loss: Tensor) -> Tensor:
    return self.scale_loss(loss)

  def get_unscaled_gradients(self, grads: object) -> None:
    raise _unscaling_error()

  def compute_gradients(self, *args: object, **kwargs: object) -> object:
    if self._policy is not None:
      raise _unscaling_error()
    return self._inner.compute_gradients(*args, **kwargs)

  def finalize_variable_values(self, var_list: Sequence[Variable]) -> None:
    self._accumulator.end_fit()
    # Before the first update, Keras 3's average of the weights is all zeros.
    if hasattr(self._inner, "finalize_variable_values") and self._has_updated():
      self._inner.finalize_variable_values(var_list)

  def _has_updated(self) -> bool:
    return bool(self._inner.iterations.numpy())

  def save_own_variables(self, store: Dict[str, np.ndarray]) -> None:
    for key, value in self._accumulator.save().items():
      store[key] = value

  def load_own_variables(self, store: Dict[str, np.ndarray]) -> None:
    self._accumulator.load({key: np.array(store[key]) for key in store.keys()})

  def get_config(self) -> Dict[str, object]:
    keras = compat.package_of(self._inner)
    options = self._options
    lost = list(self._lost)
    kind = type(self._policy).__name__
    scale = None
    if self._policy is not None and kind in _LOSS_SCALE_CLASSES:
      scale = {"kind": kind, **self._policy.get_config()}
    elif self._policy is not None:
      lost.append("loss_scale")
    if options.transform:
      lost.append("transform")
    if not isinstance(options.steps, (int, type(None))):
      lost.append("steps")
    return {
      "opt": keras.saving.serialize_keras_object(self._inner),
      "steps": None if "steps" in lost else options.steps,
      "loss_scale": scale,
      "reduction": options.reduction,
      "exact": options.exact,
      "offload": options.offload,
      "max_consecutive_skips": options.max_consecutive_skips,
      "name": options.name,
      "lost": lost,
    }

  @classmethod
  def from_config(
    cls,
    config: Dict[str, Any],
    custom_objects: Optional[Dict[str, object]] = None,
  ) -> "AccumulatingOptimizer":
    config = dict(config)
    keras = getattr(cls, "_keras", None) or compat.calling_package()
    inner = keras.saving.deserialize_keras_object(
      config.pop("opt"), custom_objects=custom_objects
    )
    scale: Optional[LossScalePolicy] = None
    scale_config = dict(config.pop("loss_scale") or {})
    if scale_config:
      scale = _LOSS_SCALE_CLASSES[scale_config.pop("kind")](**scale_config)
    lost = config.pop("lost")
    optimizer = cls(inner, loss_scale=scale, **config)
    optimizer._lost = list(lost)
    return optimizer

  def __reduce__(self) -> Any:
    # The class is made at run time, so pickle cannot find it by its name.
    base, keras = type(self).__bases__[0], compat.package_of(self._inner)
    config, arrays = self.get_config(), self._accumulator.save()
    return _unpickled, (base, keras.__name__, config, arrays)

  def __getattr__(self, name: str) -> Any:
    """Returns the inner optimizer's own settings, such as `momentum`."""
    if name.startswith("_") or "_inner" not in vars(self):
      raise AttributeError(name)
    return getattr(self._inner, name)

  def __getattribute__(self, name: str) -> Any:
    state = object.__getattribute__(self, "__dict__")
    if name in _FORWARDED_ATTRIBUTES and "_inner" in state:
      return getattr(state["_inner"], name)
    return object.__getattribute__(self, name)

  def __setattr__(self, name: str, value: object) -> None:
    if name in _UNTRACKED:
      vars(self)[name] = value
    elif "_inner" not in vars(self):
      super().__setattr__(name, value)
    elif name in compat.SET_BY_SCALING:
      raise _two_scales_error()
    elif name in _FORWARDED_ATTRIBUTES or (
      not name.startswith("_")
      and hasattr(self._inner, name)
      and name not in super().__dir__()
    ):
      setattr(self._inner, name, value)
    else:
      super().__setattr__(name, value)

  def __dir__(self) -> List[str]:
    return [name for name in super().__dir__() if name not in _HIDDEN_FROM_DIR]


@functools.lru_cache(maxsize=None)
def _make_keras_subclass(cls: type, keras: ModuleType) -> type:
  """Returns a subclass of `cls` that is also an optimizer of this Keras."""
  bases = compat.optimizer_bases(keras)
  members = {"_keras": keras, "__module__": cls.__module__}
  subclass = type(bases[0])(cls.__name__, (cls, *bases), members)
  if cls is AccumulatingOptimizer:
    keras.saving.register_keras_serializable("tf_headroom")(subclass)
  return subclass


# Pickles from earlier releases refer to this function by its module and name.
# So it must stay importable here, and take the same arguments.
def _unpickled(
  cls: type, package: str, config: Dict[str, object], arrays: keras_files.Arrays
) -> AccumulatingOptimizer:
  """Rebuilds an optimizer from the result of `__reduce__`."""
  subclass: Any = _make_keras_subclass(cls, importlib.import_module(package))
  optimizer = subclass.from_config(config)
  optimizer.load_own_variables(arrays)
  return optimizer


def _check_plain_optimizer(opt: compat.Optimizer) -> None:
  """Refuses an optimizer that accumulates or scales the loss by itself."""
  if isinstance(opt, AccumulatingOptimizer) or getattr(
    opt, "gradient_accumulation_steps", None
  ):
    raise ValueError(
      "`opt` accumulates gradients itself. Remove that, and multiply `steps`."
    )
  if getattr(opt, "loss_scale_factor", None):
    raise _two_scales_error()


def _two_scales_error() -> ValueError:
  return ValueError(
    "An AccumulatingOptimizer keeps one loss scale per window, and cannot work "
    "with a second. Remove the `LossScaleOptimizer` or `loss_scale_factor`, "
    "and pass `loss_scale=`."
  )


def _unscaling_error() -> ValueError:
  return ValueError(
    "This optimizer unscales by itself, once it has the whole window. Give "
    "`apply` the gradients of `scale_loss(loss)`, and clip in `transform`."
  )


# Keras 3 loads only registered classes. Keras 2 imports this module by itself.
for _package in filter(None, map(sys.modules.get, compat.PACKAGES)):
  if compat.is_supported(_package):
    _make_keras_subclass(AccumulatingOptimizer, _package)
