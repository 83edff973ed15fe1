"""Keras's packages, models, variables and optimizers, alike in Keras 2 and 3.

Only this module and `hooks` test Keras's version or touch its private names.
`keras`, `tf_keras` and `tf.keras` may be three packages, so each function takes
Keras from the object that it is given.
"""

import importlib
import sys
from types import ModuleType
from typing import (
  Any,
  Callable,
  List,
  Optional,
  Sequence,
  Tuple,
)

from ..compat import call_stack, tf_compat, tf_graphs
from ..compat.type_aliases import Protocol, Variable

PACKAGES = ("keras", "tf_keras")
# What the `LossScaleOptimizer` of Keras 3 and of Keras 2 sets on its inner one.
SET_BY_SCALING = ("loss_scale_factor", "_is_wrapped_by_loss_scale_optimizer")
# Keras 3.0 cannot checkpoint an optimizer with TensorFlow. On 3.1, the pooled
# statistics of batch norm are not those of plain `fit`.
_LEAST_KERAS_3 = (3, 2)

# Keras has no type annotations, and is not imported.
Stock = Callable[..., Any]


class Model(Protocol):
  """A model of any Keras."""

  def __getattr__(self, name: str) -> Any: ...


Layer = Model
Metric = Model
Optimizer = Model


def package_of(instance: object) -> Any:
  """The Keras that an object's class comes from, if any."""
  for cls in type(instance).__mro__:
    root = cls.__module__.partition(".")[0]
    if root in PACKAGES:
      return sys.modules[root]
  return None


def calling_package() -> ModuleType:
  """The Keras that called, or else `tf_keras` or `keras`, as imported."""
  roots = list(call_stack.calling_packages())
  roots += filter(sys.modules.__contains__, reversed(PACKAGES))
  return sys.modules[next(root for root in roots if root in PACKAGES)]


def keras_of(instance: object, name: str, kind: str) -> ModuleType:
  """The Keras of the argument `name`, a `kind` of "model" or "optimizer"."""
  keras = package_of(instance)
  is_model = tf_compat.is_instance_by_name(instance, "Model")
  if keras is None or not (
    is_model if kind == "model" else is_optimizer(instance)
  ):
    raise ValueError(
      f"`{name}` must be a Keras {kind}, of Keras 3, `tf_keras` or "
      f"Keras 2.15, got {instance!r}."
    )
  error = _unsupported_error(keras)
  if error is not None:
    raise error
  if tf_graphs.outermost_graph() is not None:
    raise ValueError(
      "`hr.keras` needs eager execution to be enabled, since Keras calls no "
      "`train_step` without. In a Session, use the `tf.compat.v1.train` "
      "wrappers."
    )
  return keras


def is_supported(keras: ModuleType) -> bool:
  return _unsupported_error(keras) is None


def _unsupported_error(keras: ModuleType) -> Optional[ValueError]:
  if _release(keras) < (2, 15):
    return ValueError(
      "`hr.keras` needs Keras 2.15 or later. With an older one, use its layers "
      "with the `tf.compat.v1.train` wrappers."
    )
  if keras.backend.backend() != "tensorflow":
    return ValueError(
      f'`hr.keras` needs the TensorFlow backend, and Keras runs on "'
      f'{keras.backend.backend()}". Set KERAS_BACKEND=tensorflow before Keras '
      "is imported."
    )
  if (3,) <= _release(keras) < _LEAST_KERAS_3:
    return ValueError(
      f"`hr.keras` does not work with Keras {keras.__version__}. The least "
      f"version of Keras 3 is {_LEAST_KERAS_3[0]}.{_LEAST_KERAS_3[1]}, so "
      "upgrade it."
    )
  return None


def is_keras_3(keras: ModuleType) -> bool:
  return _release(keras) >= (3,)


def _release(keras: ModuleType) -> Tuple[int, ...]:
  return tuple(map(int, getattr(keras, "__version__", "0").split(".")[:2]))


def inside(keras: ModuleType, path: str) -> ModuleType:
  return importlib.import_module(f"{keras.__name__}.src.{path}")


def raw(variable: Any) -> Variable:
  """The `tf.Variable` behind a Keras variable."""
  return variable.value if is_wrapped(variable) else variable


def is_variable(value: object) -> bool:
  return isinstance(value, Variable) or is_wrapped(value)


def is_wrapped(value: object) -> bool:
  return tf_compat.is_instance_by_name(value, "Variable") and not isinstance(
    value, Variable
  )


def forget_traces(model: Model) -> None:
  """Makes `fit` and `evaluate` look the model's steps up again."""
  for name in ("train_function", "test_function", "train_tf_function"):
    if name in vars(model):
      vars(model)[name] = None


def metrics_of(model: Model) -> List[Metric]:
  """Every metric of a model, also those that its `metrics` leaves out."""
  found = list(model.metrics)
  is_keras_2 = not is_keras_3(package_of(model))
  if is_keras_2 and model.compiled_loss:  # It lists this one only once used.
    found.append(model.compiled_loss._total_loss_mean)
  for layer in model._flatten_layers():
    found += layer._metrics
  return list({id(metric): metric for metric in found}.values())


def metric_variables(model: Model) -> List[Variable]:
  """Without what Keras 2 wraps them in under a mixed policy."""
  found = (raw(v) for metric in metrics_of(model) for v in metric.variables)
  return [getattr(v, "_variable", v) for v in found]


def is_random_state(variable_name: str) -> bool:
  return "seed_generator" in variable_name or "StateVar" in variable_name


def is_optimizer(value: object) -> bool:
  kinds = ("BaseOptimizer", "_BaseOptimizer", "OptimizerV2", "TFOptimizer")
  return any(tf_compat.is_instance_by_name(value, kind) for kind in kinds)


def build_optimizer(
  optimizer: Optimizer, variables: Sequence[Variable]
) -> None:
  """Makes an optimizer's state, unless it has."""
  if tf_compat.is_instance_by_name(optimizer, "OptimizerV2"):
    optimizer._create_all_weights(list(variables))
  elif not any(getattr(optimizer, x, False) for x in ("built", "_built")):
    optimizer.build(list(variables))


def optimizer_variables(optimizer: Optimizer) -> List[Variable]:
  found = optimizer.variables
  return list(found() if callable(found) else found)


def optimizer_bases(keras: ModuleType) -> Tuple[type, ...]:
  """Those of an optimizer that `compile` wraps in no loss-scale optimizer."""
  scaling = keras.mixed_precision.LossScaleOptimizer
  return (
    (scaling,) if is_keras_3(keras) else (keras.optimizers.Optimizer, scaling)
  )


def init_optimizer(optimizer: object, keras: ModuleType, name: str) -> None:
  """Runs the constructor of Keras's plain optimizer, and of no wrapper."""
  more = {"learning_rate": 0.0} if is_keras_3(keras) else {}
  keras.optimizers.Optimizer.__init__(optimizer, name=name, **more)


def without_loss_scale(
  optimizer: Optimizer,
) -> Tuple[Optimizer, Optional[float], Optional[int]]:
  """The bare optimizer, its scale, and the period of a dynamic one."""
  if not hasattr(optimizer, "inner_optimizer"):
    return optimizer, None, None
  period = optimizer.dynamic_growth_steps
  return optimizer.inner_optimizer, optimizer.initial_scale, period
