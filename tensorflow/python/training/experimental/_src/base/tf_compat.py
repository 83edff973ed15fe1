"""Every difference between TensorFlow versions, and every private name used.

Only this module and the other `tf_` ones beside it test a version or touch an
underscored TensorFlow name, so a port means reading them and running the tests.
"""

import contextlib
import importlib
from typing import (
  TYPE_CHECKING,
  Any,
  Callable,
  Dict,
  Optional,
  Tuple,
)

from tensorflow.python.framework import config, ops, versions


def first_found(*paths: str) -> Any:
  """Returns the first of these `module:name` paths that this version has."""
  for path in paths:
    module, _, name = path.partition(":")
    try:
      found = importlib.import_module("tensorflow.python." + module)
      return getattr(found, name) if name else found
    except (ImportError, AttributeError):
      continue
  raise ImportError(f"This TensorFlow has none of {paths}.")


if TYPE_CHECKING:
  from tensorflow import (
    DType,
    Graph,
    IndexedSlices,
    Operation,
    Tensor,
    TensorShape,
    Variable,
  )
else:
  DType = first_found("framework.dtypes:DType")
  Graph = first_found("framework.ops:Graph")
  IndexedSlices = first_found("framework.indexed_slices:IndexedSlices")
  Operation = first_found("framework.ops:Operation")
  Tensor = first_found("framework.tensor:Tensor", "framework.ops:Tensor")
  TensorShape = first_found("framework.tensor_shape:TensorShape")
  Variable = first_found("ops.variables:Variable")
Trackable: Any = first_found(
  "trackable.base:Trackable", "training.tracking.base:Trackable"
)
TrackableReference: Any = first_found(
  "trackable.base:TrackableReference",
  "training.tracking.base:TrackableReference",
)
VariableV1: Any = first_found(
  "ops.variable_v1:VariableV1", "ops.variables:VariableV1"
)
cond = first_found("ops.cond:cond", "ops.control_flow_ops:cond")
while_loop = first_found(
  "ops.while_loop:while_loop", "ops.control_flow_ops:while_loop"
)
stack = first_found("ops.array_ops_stack:stack", "ops.array_ops:stack")
# get_strategy, has_strategy, get_replica_context, in_cross_replica_context.
distribute = first_found(
  "distribute.distribution_strategy_context", "distribute.distribute_lib"
)
# optional_from_value, optional_get_value, optional_none.
optionals = first_found("ops.gen_optional_ops", "ops.gen_dataset_ops")
# could_possibly_record, stop_recording.
recording = first_found("eager.record", "eager.tape")
# Marks an entry point, so that a tf.function does not rewrite our source.
no_autograph = first_found("autograph.impl.api:do_not_convert")
# Unlike tf.Assert, this builds no `cond` around itself.
assert_op = first_found("ops.gen_logging_ops:_assert")
# handle -= alpha * delta, in place and in one pass.
subtract_scaled = first_found(
  "ops.gen_training_ops:resource_apply_gradient_descent",
  "training.gen_training_ops:resource_apply_gradient_descent",
)
resource_variables_enabled = first_found(
  "ops.resource_variables_toggle:resource_variables_enabled",
  "ops.variable_scope:resource_variables_enabled",
)


def stock(module: str) -> Any:
  """TensorFlow's own module of this name; inside a fork, that is ours."""
  return first_found("training.experimental." + module)


def is_a(value: object, class_name: str) -> bool:
  """Knows another library's class by name, so that it need not be imported."""
  return any(cls.__name__ == class_name for cls in type(value).__mro__)


def _release() -> Tuple[int, ...]:
  return tuple(map(int, versions.VERSION.split(".")[:2]))


def release_tape(tape: Any) -> None:
  """Frees a persistent tape, after which it acts as a used-up plain one."""
  tape._watched_variables = tape.watched_variables()
  tape._tape = None


def end_recording(tape: Any) -> None:
  """Stops a tape, if its `with` block is still open."""
  if tape._recording:
    tape._pop_tape()


def holds_record(tape: Any) -> bool:
  """Whether a tape has been opened, and is not used up."""
  return tape._tape is not None


def as_target(tape: Any, value: Tensor) -> Tensor:
  """What to differentiate for `value` while recording is off.

  Before 2.10, `gradient` has to record a read of each variable among its
  targets, and ignores the variable if it cannot. That read is made here.
  """
  if _release() >= (2, 10) or not isinstance(value, Variable):
    return value
  with contextlib.nullcontext() if tape._recording else tape:
    return ops.convert_to_tensor(value)


def stock_scale_wrappers() -> Dict[type, Tuple[Any, type]]:
  """Maps each optimizer class that TensorFlow can scale to (maker, class)."""
  module = stock("mixed_precision")
  registry = getattr(module, "_REGISTERED_WRAPPER_OPTIMIZER_CLS", None)
  if registry is not None:
    # An early registry, such as that of 2.3 to 2.8, holds the class alone.
    return {
      family: entry if isinstance(entry, tuple) else (entry, entry)
      for family, entry in registry.items()
    }
  if _release() >= (2, 3):
    return {}  # In a fork, Keras registers with our module.
  # There is no registry yet. Keras imports this folder, hence the late import.
  base, scaler = (
    importlib.import_module("tensorflow.python.keras." + name)
    for name in (
      "optimizer_v2.optimizer_v2",
      "mixed_precision.experimental.loss_scale_optimizer",
    )
  )
  return {base.OptimizerV2: (scaler.LossScaleOptimizer,) * 2}


def onednn_is_on() -> bool:
  """Whether this process uses oneDNN; for TensorFlow 2 only."""
  port = importlib.import_module("tensorflow.python.util._pywrap_util_port")
  return port.IsMklEnabled()


def compute_capability(gpu: object) -> Optional[Tuple[int, int]]:
  """That of a physical NVIDIA GPU; None for others, and on 1.15."""
  if not hasattr(config, "get_device_details"):
    return None
  return config.get_device_details(gpu).get("compute_capability")


def scan(
  dataset: Any, initial_state: object, step: Callable[..., object]
) -> Any:
  """`Dataset.scan`, which 1.15 has only as a transformation."""
  if hasattr(dataset, "scan"):
    return dataset.scan(initial_state, step)
  return dataset.apply(
    first_found("data.experimental.ops.scan_ops:scan")(initial_state, step)
  )
