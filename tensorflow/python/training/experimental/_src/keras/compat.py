"""Treats the models, variables and optimizers of Keras 2 and Keras 3 alike.

Only this module and `batch_norm` test Keras's version or use its private names.
`keras`, `tf_keras` and `tf.keras` may be three different packages, so each
function takes Keras from the object that it is given.
"""

import importlib
import inspect
import sys
from types import ModuleType
from typing import (
  Any,
  Callable,
  ContextManager,
  List,
  Mapping,
  NamedTuple,
  Optional,
  Sequence,
  Tuple,
)

import numpy as np
from tensorflow.python.framework import ops, sparse_tensor, tensor_util
from tensorflow.python.ops import sparse_ops
from tensorflow.python.util import nest

from ..compat import call_stack, patches, tf_compat, tf_graphs
from ..compat.type_aliases import Protocol, Variable

PACKAGES = ("keras", "tf_keras")
# The newest tested release of each major version.
NEWEST_TESTED_KERAS = {2: (2, 22), 3: (3, 16)}
# Keras 3.0 cannot checkpoint an optimizer with TensorFlow. On 3.1, the pooled
# statistics of batch norm are not those of plain `fit`.
_OLDEST_KERAS_3 = (3, 2)
# The attributes that a `LossScaleOptimizer` sets on its inner optimizer, in
# Keras 3 and in Keras 2.
SET_BY_SCALING = ("loss_scale_factor", "_is_wrapped_by_loss_scale_optimizer")

_FIT = call_stack.Caller(
  ["Model.fit"],
  [],
  ["callbacks"],
  "tell that a callback has replaced the weights",
)

# An original function of Keras or TensorFlow that the library wraps or patches.
OriginalFn = Callable[..., Any]


class Model(Protocol):
  """A model of any Keras, which has no annotations and is never imported."""

  def __getattr__(self, name: str) -> Any: ...


Layer = Model
Optimizer = Model


class PrivateName(NamedTuple):
  """A name that the library relies on, and that Keras may change at any time.

  Attributes:
    major_version: The Keras that has it, 2 or 3.
    owner: Its place below Keras's `src`, as "module", "module:Class" or
      "module:Class.method".
    name: A member of that module or class, or an attribute that a method uses.
    purpose: What the library needs it for, to complete "cannot ...".
  """

  major_version: int
  owner: str
  name: str
  purpose: str


_NAME_LAYER = "name the layer that keeps a batch whole"
_RETRACE = "change the step of a model that has already been run"
_REFUSE_SCALE = "refuse a `LossScaleOptimizer` around an AccumulatingOptimizer"
_POOL_STATISTICS = "pool batch norm's statistics over micro-batches"
_BUILD_OPTIMIZER = "make an inner optimizer's variables exactly once"
_OFFLOAD = "offload an optimizer that was made under a strategy"
_OPTIMIZER_3 = "backend.tensorflow.optimizer:TFOptimizer"
_MODEL_3 = "models.model:Model"
_SCALING_3 = "optimizers.loss_scale_optimizer:LossScaleOptimizer.__init__"
_MODEL_2 = "engine.training:Model"
_SCALING_2 = (
  "mixed_precision.loss_scale_optimizer:LossScaleOptimizerV3.__init__"
)
_BATCH_NORM_2 = (
  "layers.normalization.batch_normalization:BatchNormalizationBase"
)

# A Keras that is newer than the tested one gets a warning for each name that it
# lacks. Where the lack would give wrong weights, `require_name` raises too.
PRIVATE_NAMES = [
  PrivateName(*row)
  for row in [
    (3, _MODEL_3, "train_function", _RETRACE),
    (3, _MODEL_3, "test_function", _RETRACE),
    (3, "layers.layer:Layer", "_flatten_layers", _NAME_LAYER),
    (3, _SCALING_3, SET_BY_SCALING[0], _REFUSE_SCALE),
    (3, _OPTIMIZER_3, "_distribution_strategy", _OFFLOAD),
    (2, _MODEL_2, "train_function", _RETRACE),
    (2, _MODEL_2, "train_tf_function", _RETRACE),
    (2, _MODEL_2, "test_function", _RETRACE),
    (2, _MODEL_2, "_steps_per_execution", "choose a size for each batch"),
    (2, "engine.base_layer:Layer", "_flatten_layers", _NAME_LAYER),
    (2, _BATCH_NORM_2, "_assign_moving_average", _POOL_STATISTICS),
    (2, _BATCH_NORM_2, "_assign_new_value", _POOL_STATISTICS),
    (2, _BATCH_NORM_2, "fused", _POOL_STATISTICS),
    (2, _SCALING_2, SET_BY_SCALING[1], _REFUSE_SCALE),
    (2, "optimizers.optimizer:Optimizer", "_distribution_strategy", _OFFLOAD),
    (2, "optimizers.optimizer:_BaseOptimizer", "_built", _BUILD_OPTIMIZER),
    (
      2,
      "optimizers.legacy.optimizer_v2:OptimizerV2",
      "_create_all_weights",
      _BUILD_OPTIMIZER,
    ),
  ]
]


# Packages and versions.


def package_of(instance: object) -> Any:
  """Returns the Keras package that an object's class comes from, or None."""
  for cls in type(instance).__mro__:
    root = cls.__module__.partition(".")[0]
    if root in PACKAGES:
      return sys.modules[root]
  return None


def calling_package() -> ModuleType:
  """Returns the Keras that is calling, or else an imported one."""
  roots = list(call_stack.calling_packages())
  roots += [name for name in reversed(PACKAGES) if name in sys.modules]
  return sys.modules[next(root for root in roots if root in PACKAGES)]


def keras_of(instance: object, name: str, kind: str) -> ModuleType:
  """Returns the Keras of a user's argument, after checking that it can be used.

  Args:
    instance: The value of the argument.
    name: The name of the argument.
    kind: What it must be, "model" or "optimizer".
  """
  keras = package_of(instance)
  if kind == "model":
    is_right_kind = tf_compat.is_instance_by_name(instance, "Model")
  else:
    is_right_kind = is_optimizer(instance)
  if keras is None or not is_right_kind:
    raise ValueError(
      f"`{name}` must be a Keras {kind}, of Keras 3, `tf_keras` or "
      f"Keras 2.15, got {instance!r}. Pass the object, not its name."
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
  _warn_of_missing_names(keras)
  return keras


def is_supported(keras: ModuleType) -> bool:
  return _unsupported_error(keras) is None


def is_keras_3(keras: ModuleType) -> bool:
  return _version(keras) >= (3,)


def _unsupported_error(keras: ModuleType) -> Optional[ValueError]:
  if _version(keras) < (2, 15):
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
  if (3,) <= _version(keras) < _OLDEST_KERAS_3:
    return ValueError(
      f"`hr.keras` does not work with Keras {keras.__version__}. The least "
      f"version of Keras 3 is {_OLDEST_KERAS_3[0]}.{_OLDEST_KERAS_3[1]}, so "
      "upgrade it."
    )
  return None


def _version(keras: ModuleType) -> Tuple[int, ...]:
  return tuple(map(int, getattr(keras, "__version__", "0").split(".")[:2]))


def _major_version(keras: ModuleType) -> int:
  return 3 if is_keras_3(keras) else 2


# Private names.


def import_private(keras: ModuleType, path: str) -> ModuleType:
  """Imports a module below the `src` package of this Keras."""
  return importlib.import_module(f"{keras.__name__}.src.{path}")


def find_missing_names(keras: ModuleType) -> List[PrivateName]:
  """Returns the entries of `PRIVATE_NAMES` that this Keras lacks."""
  return [
    entry
    for entry in PRIVATE_NAMES
    if entry.major_version == _major_version(keras)
    and not _is_defined(keras, entry)
  ]


def require_name(owner: object, name: str) -> None:
  """Raises unless `owner` has this one of `PRIVATE_NAMES`, on any version."""
  if not hasattr(owner, name):
    purpose = next(x.purpose for x in PRIVATE_NAMES if x.name == name)
    raise RuntimeError(
      f"This Keras has no `{name}`, so tf-headroom cannot {purpose}, and "
      "micro-batches would train wrong weights. Upgrade tf-headroom, use an "
      "earlier Keras, or use `hr.keras.enable_recomputation` alone."
    )


def _warn_of_missing_names(keras: ModuleType) -> None:
  if _version(keras) > NEWEST_TESTED_KERAS[_major_version(keras)]:
    for entry in find_missing_names(keras):
      tf_compat.warn_of_missing_name("Keras", entry.name, entry.purpose)


def _is_defined(keras: ModuleType, entry: PrivateName) -> bool:
  """Whether the owner has the name, or its methods use such an attribute.

  This reads the methods' code, because making an instance would change the
  names and the seeds that Keras gives to the user's layers.
  """
  module_name, _, path = entry.owner.partition(":")
  try:
    owner: Any = import_private(keras, module_name)
    for part in filter(None, path.split(".")):
      owner = getattr(owner, part)
  except (ImportError, AttributeError):
    return False
  members = [owner]
  if isinstance(owner, type):
    members = [x for cls in owner.__mro__ for x in vars(cls).values()]
  methods = map(inspect.unwrap, filter(inspect.isfunction, members))
  return hasattr(owner, entry.name) or any(
    inspect.isfunction(method) and entry.name in method.__code__.co_names
    for method in methods
  )


# Variables.


def unwrap_variable(variable: Any) -> Variable:
  """Returns the `tf.Variable` behind a variable of any Keras."""
  return variable.value if is_keras_3_variable(variable) else variable


def is_variable(value: object) -> bool:
  return isinstance(value, Variable) or is_keras_3_variable(value)


def is_keras_3_variable(value: object) -> bool:
  """Whether `value` is Keras 3's wrapper around a `tf.Variable`."""
  return tf_compat.is_instance_by_name(value, "Variable") and not isinstance(
    value, Variable
  )


# Models.


def clear_traces(model: Model) -> None:
  """Makes `fit` and `evaluate` trace the model's steps again."""
  for name in ("train_function", "test_function", "train_tf_function"):
    if name in vars(model):
      vars(model)[name] = None


def steps_per_execution(model: Model) -> int:
  """Returns how many batches the next call of the model's function must run."""
  counter = vars(model).get("_steps_per_execution")  # Keras 2 has a variable.
  return int(
    model.steps_per_execution or 1 if counter is None else counter.numpy()
  )


def make_single_step(model: Model, name: str, make: OriginalFn) -> Any:
  """Has Keras make the function `name` for one batch, and leaves no trace."""
  changes = {"_steps_per_execution": None, "steps_per_execution": 1, name: None}
  with _replace_attributes(model, changes):
    make(force=True)
    return getattr(model, name)


def _replace_attributes(
  owner: object, changes: Mapping[str, object]
) -> ContextManager[None]:
  """In the block, those of the attributes that `owner` has take new values."""
  present = {key: x for key, x in changes.items() if key in vars(owner)}
  return patches.override_attributes(owner, **present)


def convert_input(value: Any) -> Any:
  """Returns a tensor for one of a batch's items, or None for a missing one."""
  if value is None or tf_compat.is_instance_by_name(value, "Optional"):
    return None
  return value if tensor_util.is_tensor(value) else ops.convert_to_tensor(value)


def convert_arrays(data: Any, keras: Any) -> Any:
  """Casts NumPy's floats to Keras's default type, as `fit` does."""

  def convert(x: Any) -> Any:
    is_float = isinstance(x, np.ndarray) and x.dtype.kind == "f"
    return convert_input(x.astype(keras.backend.floatx()) if is_float else x)

  return nest.map_structure(convert, data)


def list_first_dimensions(data: Any) -> List[int]:
  leaves = nest.flatten(data)
  return [x.shape[0] for x in leaves if x is not None and x.shape.ndims]


def take_rows(data: Any, count: int) -> Any:
  """Returns the first examples of a batch."""

  def take(x: Any) -> Any:
    if x is None or not x.shape.ndims or x.shape[0] == count:
      return x
    if isinstance(x, sparse_tensor.SparseTensor):
      return sparse_ops.sparse_slice(
        x, [0] * x.shape.ndims, [count, *x.shape[1:]]
      )
    return x[:count]

  return nest.map_structure(take, data)


def list_fit_callbacks(option: str) -> List[Any]:
  """Returns the running `fit`'s callbacks that have this option turned on."""
  fit = call_stack.find_locals(_FIT) or {}
  callbacks = getattr(fit.get("callbacks"), "callbacks", ())
  return [x for x in callbacks if getattr(x, option, False)]


def list_layers(model: Model) -> List[Layer]:
  """Returns a model's layers, also those inside other layers."""
  return list(getattr(model, "_flatten_layers", lambda: model.layers)())


def batch_norm_class(keras: ModuleType) -> type:
  """Returns the class that defines `call` for the batch norm layers."""
  layer_class = keras.layers.BatchNormalization
  return layer_class if is_keras_3(keras) else layer_class.__base__


# Optimizers.


def is_optimizer(value: object) -> bool:
  names = ("BaseOptimizer", "_BaseOptimizer", "OptimizerV2", "TFOptimizer")
  return any(tf_compat.is_instance_by_name(value, name) for name in names)


def build_optimizer(
  optimizer: Optimizer, variables: Sequence[Variable]
) -> None:
  """Makes an optimizer's state, unless the state exists already."""
  if tf_compat.is_instance_by_name(optimizer, "OptimizerV2"):
    optimizer._create_all_weights(list(variables))
  elif not any(getattr(optimizer, x, False) for x in ("built", "_built")):
    optimizer.build(list(variables))


def run_on_one_device(optimizer: Optimizer) -> ContextManager[None]:
  """Has an optimizer forget the strategy that it was made in, and use no XLA.

  Keras 2 compiles each variable's update if the machine has a GPU.
  """
  changes = {
    "_distribution_strategy": tf_compat.distribute.get_strategy(),
    "jit_compile": False,
  }
  return _replace_attributes(optimizer, changes)


def optimizer_variables(optimizer: Optimizer) -> List[Variable]:
  """Returns `optimizer.variables`, which is a method in a legacy optimizer."""
  variables = optimizer.variables
  return list(variables() if callable(variables) else variables)


def list_own_state(optimizer: Optimizer) -> List[Variable]:
  """Returns the `tf.Variable`s that an optimizer has made for itself.

  Keras 3 also lists any variable that is kept in an attribute, such as a
  model's weight. Those from `add_variable` have the optimizer's name as the
  last scope of their path.
  """
  return [
    unwrap_variable(v)
    for v in optimizer_variables(optimizer)
    if not is_keras_3_variable(v)
    or v.path.split("/")[-2:-1] == [optimizer.name]
  ]


def optimizer_bases(keras: ModuleType) -> Tuple[type, ...]:
  """Returns base classes that keep `compile` from adding a loss scale."""
  scaling_class = keras.mixed_precision.LossScaleOptimizer
  if is_keras_3(keras):
    return (scaling_class,)
  return keras.optimizers.Optimizer, scaling_class


def init_optimizer(optimizer: object, keras: ModuleType, name: str) -> None:
  """Runs the constructor of Keras's plain optimizer, and not a wrapper's."""
  options = {"learning_rate": 0.0} if is_keras_3(keras) else {}
  keras.optimizers.Optimizer.__init__(optimizer, name=name, **options)


def without_loss_scale(
  optimizer: Optimizer,
) -> Tuple[Optimizer, Optional[float], Optional[int]]:
  """Takes a `LossScaleOptimizer` apart.

  Returns:
    The inner optimizer, the initial scale, and the steps between increases of a
    dynamic scale. Any other optimizer is returned as it is, with two Nones.
  """
  if not hasattr(optimizer, "inner_optimizer"):
    return optimizer, None, None
  growth_steps = optimizer.dynamic_growth_steps
  return optimizer.inner_optimizer, optimizer.initial_scale, growth_steps
