"""The TensorFlow symbols whose place or form differs between versions.

Only the modules of this folder test TensorFlow's version or use its private
names. So to support a new version, read this folder and run the tests.
"""

import contextlib
import functools
import importlib
from typing import TYPE_CHECKING, Any, Callable, Optional, Tuple

from tensorflow.python.framework import config, ops, versions
from tensorflow.python.platform import tf_logging

NEWEST_TESTED_TENSORFLOW = (2, 22)


def import_first(*paths: str) -> Any:
  """Imports the first of the paths that this version of TensorFlow has.

  A path is `module` or `module:name`, relative to `tensorflow.python`.
  """
  for path in paths:
    module_name, _, name = path.partition(":")
    try:
      module = importlib.import_module("tensorflow.python." + module_name)
      return getattr(module, name) if name else module
    except (ImportError, AttributeError):
      continue
  raise ImportError(
    f"This TensorFlow has none of {paths}. Upgrade tf-headroom, or use "
    "TensorFlow {}.{} or earlier.".format(*NEWEST_TESTED_TENSORFLOW)
  )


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
  DType = import_first("framework.dtypes:DType")
  Graph = import_first("framework.ops:Graph")
  IndexedSlices = import_first("framework.indexed_slices:IndexedSlices")
  Operation = import_first("framework.ops:Operation")
  Tensor = import_first("framework.tensor:Tensor", "framework.ops:Tensor")
  TensorShape = import_first("framework.tensor_shape:TensorShape")
  Variable = import_first("ops.variables:Variable")
Trackable: Any = import_first(
  "trackable.base:Trackable", "training.tracking.base:Trackable"
)
TrackableReference: Any = import_first(
  "trackable.base:TrackableReference",
  "training.tracking.base:TrackableReference",
)
VariableV1: Any = import_first(
  "ops.variable_v1:VariableV1", "ops.variables:VariableV1"
)
cond = import_first("ops.cond:cond", "ops.control_flow_ops:cond")
while_loop = import_first(
  "ops.while_loop:while_loop", "ops.control_flow_ops:while_loop"
)
stack = import_first("ops.array_ops_stack:stack", "ops.array_ops:stack")
# The module that has `get_strategy`, `has_strategy`, `get_replica_context` and
# `in_cross_replica_context`.
distribute = import_first(
  "distribute.distribution_strategy_context", "distribute.distribute_lib"
)
# The module that has `optional_from_value`, `optional_get_value` and
# `optional_none`.
optionals = import_first("ops.gen_optional_ops", "ops.gen_dataset_ops")
# The gradient tape's module that has `could_possibly_record` and
# `stop_recording`.
recording = import_first("eager.record", "eager.tape")
# A decorator for the library's entry points, so that AutoGraph does not rewrite
# the library's source when a `tf.function` calls it.
no_autograph = import_first("autograph.impl.api:do_not_convert")
# Unlike `tf.Assert`, this builds no `cond` around the op.
assert_op = import_first("ops.gen_logging_ops:_assert")
# `subtract_scaled(handle, alpha, delta)` subtracts `alpha * delta` from a
# variable, in place and in one pass over its memory.
subtract_scaled = import_first(
  "ops.gen_training_ops:resource_apply_gradient_descent",
  "training.gen_training_ops:resource_apply_gradient_descent",
)
resource_variables_enabled = import_first(
  "ops.resource_variables_toggle:resource_variables_enabled",
  "ops.variable_scope:resource_variables_enabled",
)


def tensorflow_version() -> Tuple[int, ...]:
  """Returns the major and the minor version of the installed TensorFlow."""
  return tuple(map(int, versions.VERSION.split(".")[:2]))


@functools.lru_cache(maxsize=None)
def warn_of_missing_name(package: str, name: str, purpose: str) -> None:
  """Logs, once in a process, that a safety check cannot work on this version.

  Args:
    package: "TensorFlow" or "Keras", which is newer than any that was tested.
    name: The private name that the check relies on.
    purpose: What the check does, to complete "cannot ...".
  """
  tf_logging.warning(
    f"This {package} is newer than any that tf-headroom was tested with, and "
    f"has no `{name}`. So tf-headroom cannot {purpose}. Upgrade tf-headroom, "
    f"or use an earlier {package}."
  )


def stock_module(name: str) -> Any:
  """Imports TensorFlow's own module that one of this library's replaces.

  In a fork that holds this library, the two are the same module.
  """
  return import_first("training.experimental." + name)


def is_instance_by_name(value: object, class_name: str) -> bool:
  """Like `isinstance`, for a class whose package should not be imported."""
  return any(cls.__name__ == class_name for cls in type(value).__mro__)


def release_tape(tape: Any) -> None:
  """Frees a persistent tape, which then acts as a used non-persistent one."""
  tape._watched_variables = tape.watched_variables()
  tape._tape = None


def end_recording(tape: Any) -> None:
  """Stops a gradient tape, if its `with` block is still open."""
  if tape._recording:
    tape._pop_tape()


def tape_has_record(tape: Any) -> bool:
  """Whether a gradient tape has recorded, and has not been used up."""
  return tape._tape is not None


def convert_tape_target(tape: Any, target: Tensor) -> Tensor:
  """Returns a form of `target` that a stopped tape can differentiate.

  Before TensorFlow 2.10, `tape.gradient` has to record a read of each variable
  among its targets, and ignores the variable if it cannot. This makes the read.
  """
  if tensorflow_version() >= (2, 10) or not isinstance(target, Variable):
    return target
  with contextlib.nullcontext() if tape._recording else tape:
    return ops.convert_to_tensor(target)


def onednn_is_on() -> bool:
  """Whether this process uses oneDNN. TensorFlow 1.15 cannot be asked."""
  port = importlib.import_module("tensorflow.python.util._pywrap_util_port")
  return port.IsMklEnabled()


def compute_capability(gpu: object) -> Optional[Tuple[int, int]]:
  """Returns a physical GPU's CUDA compute capability, if it can be known."""
  if not hasattr(config, "get_device_details"):  # TensorFlow 1.15.
    return None
  return config.get_device_details(gpu).get("compute_capability")


def scan_dataset(
  dataset: Any, initial_state: object, step: Callable[..., object]
) -> Any:
  """Calls `Dataset.scan`, which TensorFlow 1.15 has as a transformation."""
  if hasattr(dataset, "scan"):
    return dataset.scan(initial_state, step)
  scan = import_first("data.experimental.ops.scan_ops:scan")
  return dataset.apply(scan(initial_state, step))


def import_hlo_protos() -> Any:
  """Returns XLA's `hlo_pb2`, which only TensorFlow 2 has."""
  return importlib.import_module("tensorflow.compiler.xla.service.hlo_pb2")
