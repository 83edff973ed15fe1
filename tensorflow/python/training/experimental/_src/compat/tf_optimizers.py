"""The private parts of TensorFlow's optimizers and loss scales."""

import importlib
from typing import Any, Dict, List, Optional, Tuple

from tensorflow.python.training import optimizer

from . import tf_compat
from .type_aliases import Variable

STOCK_SCALE_OPTIMIZER = "MixedPrecisionLossScaleOptimizer"


def uses_locking(opt: optimizer.Optimizer) -> bool:
  """Returns the `use_locking` that the optimizer was constructed with."""
  return getattr(opt, "_use_locking", False)


def reduces_gradients_itself(opt: optimizer.Optimizer) -> bool:
  """Whether `opt` is a synchronous optimizer of the Recommenders Addons."""
  return getattr(opt, "_custom_sync", False)


def is_loss_scale(value: object, own_class: type) -> bool:
  """Whether `value` is an `own_class`, or TensorFlow's own `LossScale`."""
  stock_class = tf_compat.stock_module("loss_scale").LossScale
  return isinstance(value, (own_class, stock_class))


def loss_scale_variables(loss_scale: Any) -> List[Variable]:
  """Returns the variables of a `LossScale`, of this library or TensorFlow."""
  return list(getattr(loss_scale, "_weights", {}).values())


def loss_scale_variables_by_name(loss_scale: Any) -> Dict[str, Variable]:
  """Like `loss_scale_variables`, for a `LossScale` that serves one graph."""
  weights = getattr(loss_scale, "_weights", {})
  return {name: variable for (name, _), variable in weights.items()}


def unwrap_stock_scale_optimizer(
  opt: object,
) -> Optional[Tuple[optimizer.Optimizer, Any]]:
  """Returns the inner optimizer and the `LossScale` of a loss-scale optimizer.

  That covers TensorFlow's class, its subclasses, and a vendor's copy of it. For
  any other object the result is None.
  """
  fields = getattr(opt, "__dict__", {})
  if not tf_compat.is_instance_by_name(opt, STOCK_SCALE_OPTIMIZER):
    return None
  if "_optimizer" not in fields or "_loss_scale" not in fields:
    return None
  return fields["_optimizer"], fields["_loss_scale"]


def stock_scale_wrappers() -> Dict[type, Tuple[Any, type]]:
  """Lists the optimizer classes that TensorFlow can give a loss scale.

  Returns:
    For each base class, the function that wraps an instance in a loss-scale
    optimizer, and the class of that wrapper.
  """
  module = tf_compat.stock_module("mixed_precision")
  registry = getattr(module, "_REGISTERED_WRAPPER_OPTIMIZER_CLS", None)
  if registry is not None:
    # The registry of TensorFlow 2.3 to 2.8 holds only the wrapper's class.
    return {
      base: entry if isinstance(entry, tuple) else (entry, entry)
      for base, entry in registry.items()
    }
  if tf_compat.tensorflow_version() >= (2, 3):
    return {}  # This is a fork, in which Keras registers with this library.
  # Earlier versions have no registry. Their Keras imports this library in a
  # fork, so it cannot be imported at the top of the file.
  keras = "tensorflow.python.keras."
  optimizers = importlib.import_module(keras + "optimizer_v2.optimizer_v2")
  wrapper = importlib.import_module(
    keras + "mixed_precision.experimental.loss_scale_optimizer"
  ).LossScaleOptimizer
  return {optimizers.OptimizerV2: (wrapper, wrapper)}
