"""Every difference between TensorFlow versions, and every private name used.

No other module tests a version or touches an underscored TensorFlow name, so
porting to another TensorFlow means reading this file and running its test.
"""

import importlib
from typing import Any, Callable

from tensorflow.python.framework import ops
from tensorflow.python.util import tf_export as tf_export_lib

# True when this folder is part of TensorFlow, false in `tf_headroom`.
IN_FORK = __name__.startswith("tensorflow")


def _find(*paths: str) -> Any:
  """Returns the first of these `module:name` paths that this version has."""
  for path in paths:
    module, _, name = path.partition(":")
    try:
      found = importlib.import_module("tensorflow.python." + module)
      return getattr(found, name) if name else found
    except (ImportError, AttributeError):
      continue
  raise ImportError(f"This TensorFlow has none of {paths}.")


Tensor: Any = _find("framework.tensor:Tensor", "framework.ops:Tensor")
IndexedSlices: Any = _find("framework.indexed_slices:IndexedSlices")
Trackable: Any = _find(
  "trackable.base:Trackable", "training.tracking.base:Trackable"
)
VariableV1: Any = _find("ops.variable_v1:VariableV1", "ops.variables:VariableV1")
cond = _find("ops.cond:cond", "ops.control_flow_ops:cond")
while_loop = _find("ops.while_loop:while_loop", "ops.control_flow_ops:while_loop")
stack = _find("ops.array_ops_stack:stack", "ops.array_ops:stack")
# get_strategy, has_strategy, get_replica_context, in_cross_replica_context.
distribute = _find(
  "distribute.distribution_strategy_context", "distribute.distribute_lib"
)
# Unlike tf.Assert, this builds no `cond` around itself.
assert_op = _find("ops.gen_logging_ops:_assert")


def tf_export(*args: Any, **kwargs: Any) -> Callable[[Any], Any]:
  """Declares API names only when this folder is part of TensorFlow."""
  if IN_FORK:
    return tf_export_lib.tf_export(*args, **kwargs)
  return lambda symbol: symbol
