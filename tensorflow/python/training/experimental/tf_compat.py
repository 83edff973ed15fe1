"""Every difference between TensorFlow versions, and every private name used.

No other module tests a version or touches an underscored TensorFlow name, so
porting to another TensorFlow means reading this file and running its test.
"""

import contextlib
import copy
import importlib
from typing import Any, Callable, Dict, Iterator, List, Optional

from tensorflow.core.framework import attr_value_pb2
from tensorflow.python.eager import context
from tensorflow.python.framework import ops
from tensorflow.python.ops import control_flow_util, variable_scope
from tensorflow.python.training import optimizer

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
VariableV1: Any = _find(
  "ops.variable_v1:VariableV1", "ops.variables:VariableV1"
)
cond = _find("ops.cond:cond", "ops.control_flow_ops:cond")
while_loop = _find(
  "ops.while_loop:while_loop", "ops.control_flow_ops:while_loop"
)
stack = _find("ops.array_ops_stack:stack", "ops.array_ops:stack")
# get_strategy, has_strategy, get_replica_context, in_cross_replica_context.
distribute = _find(
  "distribute.distribution_strategy_context", "distribute.distribute_lib"
)
# Marks an entry point, so that a tf.function does not rewrite our source.
no_autograph = _find("autograph.impl.api:do_not_convert")
# Unlike tf.Assert, this builds no `cond` around itself.
assert_op = _find("ops.gen_logging_ops:_assert")
# handle -= alpha * delta, in place and in one pass.
subtract_scaled = _find(
  "ops.gen_training_ops:resource_apply_gradient_descent",
  "training.gen_training_ops:resource_apply_gradient_descent",
)
resource_variables_enabled = _find(
  "ops.resource_variables_toggle:resource_variables_enabled",
  "ops.variable_scope:resource_variables_enabled",
)


def stock(module: str) -> Any:
  """TensorFlow's own module of this name; inside a fork, that is ours."""
  return _find("training.experimental." + module)


# Graphs and control flow.


def outer_graph() -> Optional[ops.Graph]:
  """The graph that new variables go to; None if they would be eager."""
  with ops.init_scope():
    return None if context.executing_eagerly() else ops.get_default_graph()


def control_flow_scope() -> Any:
  """The `cond` or loop being built, of either version, or None."""
  if context.executing_eagerly():
    return None
  graph = ops.get_default_graph()
  if type(graph).__name__.startswith(("CondBranch", "WhileBody", "WhileCond")):
    return graph
  scope = graph._get_control_flow_context()
  return None if scope is None or scope.IsXLAContext() else scope


def in_session_graph() -> bool:
  """Whether ops are built for a Session: not eagerly, not in `tf.function`."""
  if context.executing_eagerly():
    return False
  graph = ops.get_default_graph()
  while type(graph).__name__.startswith(("CondBranch", "WhileBody")):
    graph = graph.outer_graph
  return not graph.building_function


def in_xla_function() -> bool:
  """Whether XLA must compile every op that is built now."""
  return control_flow_util.GraphOrParentsInXlaContext(ops.get_default_graph())


@contextlib.contextmanager
def outside_xla() -> Iterator[None]:
  """Keeps new ops out of the clusters that XLA picks or a `jit_scope` marks."""
  never = {"_XlaCompile": attr_value_pb2.AttrValue(b=False)}
  with ops.get_default_graph()._attr_scope(never):
    yield


@contextlib.contextmanager
def control_flow_v1() -> Iterator[None]:
  """Builds Switch and Merge ops, whatever the program's setting."""
  setting = control_flow_util.ENABLE_CONTROL_FLOW_V2
  control_flow_util.ENABLE_CONTROL_FLOW_V2 = False
  try:
    yield
  finally:
    control_flow_util.ENABLE_CONTROL_FLOW_V2 = setting


def keep_functional(if_op: ops.Operation) -> None:
  """Stops an `If` op from being lowered to Switch and Merge, or compiled."""
  if_op._set_attr("_XlaCompile", attr_value_pb2.AttrValue(b=False))
  if_op._clear_attr("_lower_using_switch_merge")


def made_before(op: ops.Operation, marker: ops.Operation) -> bool:
  """Whether `op` is older than `marker`, or from another graph."""
  return op.graph is not marker.graph or op._id < marker._id


def outer_control_inputs() -> List[Any]:
  """Ops outside the control flow v2 branch being built that it waits for."""
  graph = ops.get_default_graph()
  if hasattr(graph, "function_captures"):
    return list(graph.function_captures.control)
  return list(getattr(graph, "control_captures", []))


def estimator_loss_divisor() -> int:
  """What the last `compute_gradients` divided its loss by, for Estimator."""
  divided = ops.get_default_graph()._is_loss_scaled_by_optimizer
  return distribute.get_strategy().num_replicas_in_sync if divided else 1


# Variables and optimizers.


def components(variable: Any) -> List[Any]:
  """A distributed variable's local copies, or the variable itself."""
  return list(getattr(variable, "_values", [variable]))


def belongs_to(variable: Any, graph: Optional[ops.Graph]) -> bool:
  """Whether `variable` was made in `graph`; None stands for eagerly."""
  first = components(variable)[0]
  return (first.graph if first._in_graph_mode else None) is graph


def scope_counts() -> Dict[str, int]:
  """The live table by which variable scopes number their default names."""
  return variable_scope.get_variable_scope_store().variable_scopes_count


def slice_info(variable: Any) -> Any:
  """Where a part lies in its partitioned variable; None for a whole one."""
  return getattr(variable, "_save_slice_info", None)


def set_slice_info(variable: Any, info: Any) -> None:
  variable._set_save_slice_info(info)


def set_saveable(variable: Any, factory: Callable[..., Any]) -> None:
  """Has a distributed variable saved by `factory(name)`, a SaveableObject."""
  variable._gather_saveables_for_checkpoint = lambda: {
    "VARIABLE_VALUE": factory
  }


def get_checkpoint_state(folder: str) -> Any:
  return _find(
    "checkpoint.checkpoint_management", "training.checkpoint_management"
  ).get_checkpoint_state(folder)


def wrap_bulk_restore(saver: Any, wrap: Callable[..., List[Any]]) -> None:
  """Has an unbuilt Saver read through `wrap(read, saveables)`."""
  default = _find("training.saver:BulkSaverBuilder")
  builder = saver._builder or default(saver._write_version)

  def bulk_restore(filename: Any, saveables: Any, *args: Any) -> List[Any]:
    def read(some: Any) -> Any:
      return builder.bulk_restore(filename, some, *args)

    return wrap(read, saveables)

  saver._builder = copy.copy(builder)
  saver._builder.bulk_restore = bulk_restore


def track(owner: Any, child: Any, name: str) -> None:
  """Makes `child` part of `owner` for `tf.train.Checkpoint`."""
  with ops.init_scope():  # A restore that was waiting for it runs now.
    owner._track_trackable(child, name, overwrite=True)


def uses_locking(opt: optimizer.Optimizer) -> bool:
  return getattr(opt, "_use_locking", False)


def scale_weights(loss_scale: Any) -> List[Any]:
  """The variables of a LossScale, ours or stock."""
  return list(loss_scale._weights.values())


def scale_optimizer_parts(opt: optimizer.Optimizer) -> Any:
  """(inner optimizer, LossScale) of a loss-scale optimizer, ours or stock."""
  return opt._optimizer, opt._loss_scale


def lists_slots_to_save(function_name: str) -> bool:
  """Whether this is the function in which a Checkpoint collects slots."""
  return function_name.lstrip("_") == "serialize_slot_variables"


class SlotKeeper(optimizer.Optimizer):
  """Has `tf.train.Checkpoint` key variables by the variable they belong to."""

  def __init__(self) -> None:
    super().__init__(False, "SlotKeeper")

  def keep(self, owner: Any, name: str, slot: Any) -> None:
    self._slot_dict(name)[optimizer._var_key(owner)] = slot
    with ops.init_scope():
      self._restore_slot_variable(name, owner, slot)

  def _get_or_make_slot(self, *args: Any, **kwargs: Any) -> None:
    """Makes nothing, so that an early restore waits for `keep`."""

  _get_or_make_slot_with_initializer = _get_or_make_slot
