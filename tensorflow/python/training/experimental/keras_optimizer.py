"""Gradient accumulation as a Keras optimizer."""

import functools
import importlib
import sys
from types import ModuleType
from typing import Any, Dict, Iterable, List, Optional, Sequence, Union

import numpy as np
from tensorflow.python.eager import backprop

from . import loss_scale as loss_scale_lib
from ._src.accumulation import settings, status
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

_POLICIES = {
  cls.__name__: cls
  for cls in (loss_scale_lib.DynamicLossScale, loss_scale_lib.FixedLossScale)
}
# Options that callbacks and users read and set, and the inner optimizer heeds.
_FORWARDED = (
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
# Keras saves and loads every object that it finds by `dir`.
_UNLISTED = ("inner_optimizer", "_inner", "_accumulator")


class AccumulatingOptimizer:
  """A Keras optimizer that sums `steps` micro-batches, then updates once.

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
    opt: The Keras optimizer that makes the updates. A `LossScaleOptimizer`
      hands over its settings as `loss_scale`.
    steps: Micro-batches per window. With None, only `flush` ends a window.
    loss_scale: A number, "dynamic" or a `LossScale`. None is "dynamic" if the
      global policy is `mixed_float16`, and else no scale.
    transform: A function from (gradient, variable) pairs to such pairs, or a
      list of them. It sees the whole window's unscaled, finite gradient.
    reduction: "mean", or "sum" to divide by nothing.
    max_consecutive_skips: The step fails at this many skipped windows in a row.
      None is no limit.
    name: The optimizer's name.
  """

  def __new__(cls, opt: Any = None, *args: object, **kwargs: object) -> Any:
    if not hasattr(cls, "_keras"):
      cls = _joined(cls, compat.keras_of(opt, "opt", "optimizer"))  # type: ignore[arg-type]
    return object.__new__(cls)

  def __init__(
    self,
    opt: compat.Optimizer,
    steps: Optional[int],
    *,
    loss_scale: Optional[LossScaleSpec] = None,
    transform: settings.Transforms = None,
    reduction: str = "mean",
    max_consecutive_skips: Optional[int] = 100,
    name: Optional[str] = None,
  ) -> None:
    keras = compat.keras_of(opt, "opt", "optimizer")
    options = settings.make_settings(
      steps,
      transform=transform,
      reduction=reduction,
      max_consecutive_skips=max_consecutive_skips,
      name=name,
    )
    _check_bare(opt)
    inner, scale, period = compat.without_loss_scale(opt)
    _check_bare(inner)
    if scale is not None and loss_scale is not None:
      raise _two_scales_error()
    if scale is not None:
      dynamic = loss_scale_lib.DynamicLossScale
      loss_scale = scale if period is None else dynamic(scale, period)
    is_half = keras.mixed_precision.global_policy().name == "mixed_float16"
    if loss_scale is None and is_half:
      loss_scale = "dynamic"
    policy = loss_scale_lib.get(loss_scale)
    compat.init_optimizer(self, keras, options.name)
    core = accumulator.Accumulator(inner, options, policy)
    self._inner, self._accumulator = inner, core
    self._options, self._policy = options, policy
    self._lost: List[str] = []
    tf_checkpoints.track(self, inner, "inner_optimizer")
    tf_checkpoints.track(self, core, "accumulator")

  @property
  def inner_optimizer(self) -> compat.Optimizer:
    """The optimizer that makes the updates, and counts them in `iterations`."""
    return self._inner

  @property
  def counters(self) -> status.Counters:
    """`micro_step`, `updates`, `skipped_updates`, `loss_scale`; only reads."""
    return self._accumulator.counters()

  @tf_tracing.skip_autograph
  def build(self, var_list: Sequence[Variable]) -> None:
    """Makes the inner optimizer's state. The first `apply` does so too."""
    self._accumulator.build(list(var_list))
    self.built = True

  @tf_tracing.skip_autograph
  def scale_loss(self, loss: Tensor) -> Tensor:
    """The loss to differentiate. Call it inside the tape."""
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
      trainable_variables: Theirs; by default those that `build` was given.
      weight: How many items the loss is the mean of; a scalar of at least 0.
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
    """`apply`, for (gradient, variable) pairs."""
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
    """Scales a loss, or a function's result, differentiates it and applies."""
    if tape is None and not callable(loss):
      raise ValueError("`minimize` needs the `tape` that recorded the loss.")
    tape = tape or backprop.GradientTape()
    with tape:
      scaled = self.scale_loss(loss() if callable(loss) else loss)
    self.apply(tape.gradient(scaled, var_list), var_list, weight=weight)

  @tf_tracing.skip_autograph
  def flush(self) -> None:
    """Updates by a short window, and does nothing to an empty one."""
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
    for key, value in self._accumulator.arrays().items():
      store[key] = value

  def load_own_variables(self, store: Dict[str, np.ndarray]) -> None:
    self._accumulator.load({key: np.array(store[key]) for key in store.keys()})

  def get_config(self) -> Dict[str, object]:
    keras = compat.package_of(self._inner)
    options, kind = self._options, type(self._policy).__name__
    scale, lost = None, list(self._lost)
    if self._policy is not None and kind in _POLICIES:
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
    scale: Union[LossScalePolicy, None] = None
    described = dict(config.pop("loss_scale") or {})
    if described:
      scale = _POLICIES[described.pop("kind")](**described)
    lost = config.pop("lost")
    made = cls(inner, loss_scale=scale, **config)
    made._lost = list(lost)
    return made

  def __reduce__(self) -> Any:
    # Its class has no name by which pickle could find it.
    base, keras = type(self).__bases__[0], compat.package_of(self._inner)
    stored = self.get_config(), self._accumulator.arrays()
    return _unpickled, (base, keras.__name__, *stored)

  def __getattr__(self, name: str) -> Any:
    """The inner optimizer's own settings, such as `momentum`."""
    if name.startswith("_") or "_inner" not in vars(self):
      raise AttributeError(name)
    return getattr(self._inner, name)

  def __getattribute__(self, name: str) -> Any:
    state = object.__getattribute__(self, "__dict__")
    if name in _FORWARDED and "_inner" in state:
      return getattr(state["_inner"], name)
    return object.__getattribute__(self, name)

  def __setattr__(self, name: str, value: object) -> None:
    if name in ("_inner", "_accumulator", "_options", "_policy", "_lost"):
      vars(self)[name] = value  # Past Keras's tracking.
    elif "_inner" not in vars(self):
      super().__setattr__(name, value)
    elif name in compat.SET_BY_SCALING:
      raise _two_scales_error()
    elif name in _FORWARDED or (
      not name.startswith("_")
      and hasattr(self._inner, name)
      and name not in super().__dir__()
    ):
      setattr(self._inner, name, value)
    else:
      super().__setattr__(name, value)

  def __dir__(self) -> List[str]:
    return [name for name in super().__dir__() if name not in _UNLISTED]


@functools.lru_cache(maxsize=None)
def _joined(cls: type, keras: ModuleType) -> type:
  """`cls` as an optimizer of one Keras."""
  bases = compat.optimizer_bases(keras)
  members = {"_keras": keras, "__module__": cls.__module__}
  joined = type(bases[0])(cls.__name__, (cls, *bases), members)
  if cls is AccumulatingOptimizer:
    keras.saving.register_keras_serializable("tf_headroom")(joined)
  return joined


def _unpickled(
  cls: type, package: str, config: Dict[str, object], arrays: accumulator.Arrays
) -> AccumulatingOptimizer:
  joined: Any = _joined(cls, importlib.import_module(package))
  made = joined.from_config(config)
  made.load_own_variables(arrays)
  return made


def _check_bare(opt: compat.Optimizer) -> None:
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
    _joined(AccumulatingOptimizer, _package)
