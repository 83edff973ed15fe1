"""Every difference between TensorFlow versions, and every private name used.

Only this module and the other `tf_` ones beside it test a version or touch an
underscored TensorFlow name, so a port means reading them and running the tests.
"""

import contextlib
import copy
import gc
import importlib
from typing import (
  TYPE_CHECKING,
  Any,
  Callable,
  ContextManager,
  Dict,
  Iterable,
  Iterator,
  List,
  Optional,
  Sequence,
  Tuple,
)

from tensorflow.core.framework import attr_value_pb2
from tensorflow.python.eager import context
from tensorflow.python.framework import config, ops, versions
from tensorflow.python.ops import control_flow_util, variable_scope
from tensorflow.python.training import optimizer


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
  from typing_extensions import TypeGuard
else:
  DType = _find("framework.dtypes:DType")
  Graph = _find("framework.ops:Graph")
  IndexedSlices = _find("framework.indexed_slices:IndexedSlices")
  Operation = _find("framework.ops:Operation")
  Tensor = _find("framework.tensor:Tensor", "framework.ops:Tensor")
  TensorShape = _find("framework.tensor_shape:TensorShape")
  Variable = _find("ops.variables:Variable")
Trackable: Any = _find(
  "trackable.base:Trackable", "training.tracking.base:Trackable"
)
TrackableReference: Any = _find(
  "trackable.base:TrackableReference",
  "training.tracking.base:TrackableReference",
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
# optional_from_value, optional_get_value, optional_none.
optionals = _find("ops.gen_optional_ops", "ops.gen_dataset_ops")
# could_possibly_record, stop_recording.
recording = _find("eager.record", "eager.tape")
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


def is_a(value: object, class_name: str) -> bool:
  """Knows another library's class by name, so that it need not be imported."""
  return any(cls.__name__ == class_name for cls in type(value).__mro__)


# Graphs and control flow.


def outer_graph() -> Optional[Graph]:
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


def in_loop() -> bool:
  """Whether a new op stands in a `while_loop`, of either version."""
  graph = ops.get_default_graph()
  while type(graph).__name__.startswith("CondBranch"):
    graph = graph.outer_graph
  scope = graph._get_control_flow_context()
  in_v1_loop = scope is not None and scope.GetWhileContext() is not None
  return in_v1_loop or type(graph).__name__.startswith("While")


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
  """Builds Switch and Merge ops, whatever the program's setting.

  No argument of `cond` or `while_loop` chooses the version, and only these ops
  can write reference variables.
  """
  setting = control_flow_util.ENABLE_CONTROL_FLOW_V2
  control_flow_util.ENABLE_CONTROL_FLOW_V2 = False
  try:
    yield
  finally:
    control_flow_util.ENABLE_CONTROL_FLOW_V2 = setting


@contextlib.contextmanager
def without_switches(device: str) -> Iterator[None]:
  """In the v1 branch being built, takes tensors of `device` with no Switch.

  An op that uses one waits for the branch's pivot instead, as an op with no
  inputs does, and so runs only if the branch is taken. A Switch for each slot
  and weight doubles the time of a Session's first run. Tensors of other devices
  keep theirs, which stops them from being sent in vain, or too early.
  """
  branch = ops.get_default_graph()._get_control_flow_context()
  add = branch._AddOpInternal

  def add_directly(op: Operation) -> None:
    outer = {t.name for t in op.inputs if t.device == device} - branch._values
    if not outer or op.type.endswith("Merge"):  # A Merge ignores the pivot.
      add(op)
      return
    branch._values.update(outer)
    add(op)
    branch._values.difference_update(outer)
    if branch.pivot.op not in op.control_inputs:
      op._add_control_input(branch.pivot.op)

  if branch.GetWhileContext() is None:  # A loop needs its Enter ops.
    branch._AddOpInternal = add_directly
  try:
    yield
  finally:
    vars(branch).pop("_AddOpInternal", None)


@contextlib.contextmanager
def without_control_inputs() -> Iterator[None]:
  """`tf.control_dependencies(None)`, but it stays in any `cond` or loop."""
  graph = ops.get_default_graph()
  scope = graph._get_control_flow_context()
  with ops.control_dependencies(None):
    graph._set_control_flow_context(scope)
    yield


def keep_functional(if_op: Operation) -> None:
  """Stops an `If` op from being lowered to Switch and Merge, or compiled."""
  if_op._set_attr("_XlaCompile", attr_value_pb2.AttrValue(b=False))
  if_op._clear_attr("_lower_using_switch_merge")


def set_int_attr(op: Operation, name: str, value: int) -> None:
  op._set_attr(name, attr_value_pb2.AttrValue(i=value))


def captured(graph: Any, tensor: Tensor) -> List[Tensor]:
  """What stands for `tensor` in a branch that uses it; elsewhere, itself."""
  if not graph.building_function or (
    is_symbolic(tensor) and tensor.graph is graph
  ):
    return [tensor]
  return [inner for outer, inner in graph.captures if outer is tensor]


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


def is_symbolic(value: object) -> "TypeGuard[Tensor]":
  """Whether `value` is a tensor of a graph."""
  return isinstance(value, Tensor) and not isinstance(value, ops.EagerTensor)


def op_id(op: Operation) -> int:
  """A number that rises with each op made in a graph."""
  return op._id


def flow_context(op: Operation) -> Any:
  """The v1 `cond` branch or `while_loop` that holds `op`, or None."""
  return op._get_control_flow_context()


def is_stateful(op: Operation) -> bool:
  return op._is_stateful


def function_definition(graph: Graph, name: str) -> Any:
  """The `FunctionDef` of a branch, loop body or function that `graph` calls."""
  function = graph._get_function(name)
  return getattr(function, "cached_definition", None) or function.definition


def has_session(graph: Graph) -> bool:
  """Whether a Session is open on `graph`, which itself keeps no record."""
  session = _find("client.session:BaseSession")
  return any(
    issubclass(type(x), session) and x.graph is graph and not x._closed
    for x in gc.get_objects()
  )


def is_if(op: Operation) -> bool:
  return op.type in ("If", "StatelessIf")


def branches(op: Any) -> List[Graph]:
  """The graphs of an `If` op's branches; for any other op, none."""
  if not is_if(op):
    return []
  # On 1.15 they are imported anew at each call, which is slow.
  name, graphs = getattr(op, "headroom_branches", ("", []))
  if name != op.get_attr("then_branch").name:
    graphs = list(_find("ops.cond_v2:get_func_graphs")(op))
    op.headroom_branches = op.get_attr("then_branch").name, graphs
  return graphs


def set_origin(op: Any, original: Operation) -> None:
  op._original_op = original


def origin(op: Any) -> Operation:
  """The op that `op` is a copy of, or differentiates; else `op` itself."""
  return op._original_op or op


def replace_input(op: Operation, index: int, tensor: Any) -> None:
  op._update_input(index, tensor)


def control_outputs(op: Operation) -> List[Operation]:
  return op._control_outputs


def add_control_input(op: Operation, before: Operation) -> None:
  op._add_control_input(before)


# Variables and optimizers.

STOCK_SCALE_OPTIMIZER = "MixedPrecisionLossScaleOptimizer"


def all_variables() -> List[Variable]:
  """The default graph's global and local variables."""
  keys = ops.GraphKeys.GLOBAL_VARIABLES, ops.GraphKeys.LOCAL_VARIABLES
  return [variable for key in keys for variable in ops.get_collection(key)]


def components(variable: Variable) -> List[Variable]:
  """A distributed variable's local copies, or the variable itself."""
  return list(getattr(variable, "_values", [variable]))


def container_of(variable: Variable) -> Variable:
  """The distributed variable that this is a part of, or else itself."""
  container = getattr(variable, "_distributed_container", None) or getattr(
    variable.handle, "_distributed_container", None
  )
  return variable if container is None else container()


def device_of(variable: Variable) -> str:
  """The device of a variable, or of its first local copy."""
  return components(variable)[0].device


def belongs_to(variable: Variable, graph: Optional[Graph]) -> bool:
  """Whether `variable` was made in `graph`; None stands for eagerly."""
  first = components(variable)[0]
  return (first.graph if first._in_graph_mode else None) is graph


def raw_variable(variable: Any) -> Any:
  """The variable that one of Keras 3 wraps; anything else is unchanged."""
  inner = (
    None
    if isinstance(variable, Variable)
    else getattr(variable, "_value", None)
  )
  return inner if isinstance(inner, Variable) else variable


def without_frozen(variables: Sequence[Variable]) -> List[Variable]:
  """Leaves out the weights of frozen Keras layers.

  Freezing a layer does not change its variables, which do not know their layer.
  """
  every = gc.get_objects()
  kinds = {
    kind
    for kind in set(map(type, every))
    if any("non_trainable_weights" in vars(base) for base in kind.__mro__)
  }
  frozen = {
    id(part.handle)
    for layer in every
    if type(layer) in kinds
    and vars(layer).get("_trainable") is False
    and layer.built
    for weight in layer.non_trainable_weights
    for part in components(raw_variable(weight))
  }
  return [
    v
    for v in variables
    if id(getattr(components(v)[0], "handle", v)) not in frozen
  ]


def is_cached(variable: Variable) -> bool:
  """Whether `variable` has a `caching_device`."""
  fields = "_caching_device", "_cached_value"
  return any(getattr(variable, name, None) is not None for name in fields)


def has_snapshot(variable: Variable) -> bool:
  """Whether `variable` converts to one tensor, which was read beforehand."""
  cached = getattr(variable, "_cached_value", None)
  return hasattr(variable, "_snapshot") or cached is not None


@contextlib.contextmanager
def reading_afresh(variables: Iterable[Variable]) -> Iterator[None]:
  """In the block, these are read anew, not through an earlier snapshot."""
  with contextlib.ExitStack() as undo:
    for variable in variables:
      field, fresh = "_cached_value", None
      if hasattr(variable, "_snapshot"):  # A reference variable.
        with ops.colocate_with(variable.op):
          field, fresh = "_snapshot", variable.read_value()
      undo.callback(setattr, variable, field, getattr(variable, field))
      setattr(variable, field, fresh)
    yield


def creating_variables(
  graph: Graph, creator: Callable[..., Variable]
) -> ContextManager[None]:
  """`tf.variable_creator_scope`, for a graph that need not be the default."""
  return graph._variable_creator_scope(creator)


def scope_counts() -> Dict[str, int]:
  """The live table by which variable scopes number their default names."""
  return variable_scope.get_variable_scope_store().variable_scopes_count


def slice_info(variable: Variable) -> Any:
  """Where a part lies in its partitioned variable; None for a whole one."""
  return getattr(variable, "_save_slice_info", None)


def set_slice_info(variable: Variable, info: object) -> None:
  variable._set_save_slice_info(info)


def set_saveable(variable: Any, factory: Callable[..., object]) -> None:
  """Has a distributed variable saved by `factory(name)`, a SaveableObject."""
  variable._gather_saveables_for_checkpoint = lambda: {
    "VARIABLE_VALUE": factory
  }


def get_checkpoint_state(folder: str) -> Any:
  return _find(
    "checkpoint.checkpoint_management", "training.checkpoint_management"
  ).get_checkpoint_state(folder)


def is_object_based(reader: Any) -> bool:
  """Whether a `tf.train.Checkpoint` wrote what `reader` reads."""
  return reader.has_tensor("_CHECKPOINTABLE_OBJECT_GRAPH")


def wrap_bulk_restore(saver: Any, wrap: Callable[..., List[Any]]) -> None:
  """Has an unbuilt Saver read through `wrap(read, saveables)`."""
  default = _find("training.saver:BulkSaverBuilder")
  builder = saver._builder or default(saver._write_version)

  def bulk_restore(
    filename: Tensor, saveables: Sequence[object], *args: object
  ) -> List[Any]:
    def read(some: Sequence[object]) -> Any:
      return builder.bulk_restore(filename, some, *args)

    return wrap(read, saveables)

  saver._builder = copy.copy(builder)
  saver._builder.bulk_restore = bulk_restore


def track(owner: Any, child: object, name: str) -> None:
  """Makes `child` part of `owner` for `tf.train.Checkpoint`."""
  with ops.init_scope():  # A restore that was waiting for it runs now.
    owner._track_trackable(child, name, overwrite=True)


def uses_locking(opt: optimizer.Optimizer) -> bool:
  return getattr(opt, "_use_locking", False)


def syncs_by_itself(opt: optimizer.Optimizer) -> bool:
  """Whether it is a synchronous optimizer of the Recommenders Addons."""
  return getattr(opt, "_custom_sync", False)


def is_policy(value: object, ours: type) -> bool:
  """Whether `value` is a LossScale, ours or stock."""
  return isinstance(value, (ours, stock("loss_scale").LossScale))


def scale_weights(loss_scale: Any) -> List[Variable]:
  """The variables of a LossScale, ours or stock."""
  return list(getattr(loss_scale, "_weights", {}).values())


def scale_names(loss_scale: Any) -> Dict[str, Variable]:
  """`scale_weights` by name, for a policy that serves only one graph."""
  return {key[0]: v for key, v in getattr(loss_scale, "_weights", {}).items()}


def stock_scale_parts(opt: object) -> Optional[Tuple[optimizer.Optimizer, Any]]:
  """(inner optimizer, LossScale) if `opt` is the stock loss-scale optimizer.

  So is a subclass, or a copy of it, such as a vendor's.
  """
  fields = getattr(opt, "__dict__", {})
  has_parts = {"_optimizer", "_loss_scale"} <= fields.keys()
  if not (has_parts and is_a(opt, STOCK_SCALE_OPTIMIZER)):
    return None
  return fields["_optimizer"], fields["_loss_scale"]


def lists_slots_to_save(function_name: str) -> bool:
  """Whether this is the function in which a Checkpoint collects slots."""
  return function_name.lstrip("_") == "serialize_slot_variables"


class SlotKeeper(optimizer.Optimizer):
  """Has `tf.train.Checkpoint` key variables by the variable they belong to."""

  def __init__(self) -> None:
    super().__init__(False, "SlotKeeper")

  def keep(self, owner: Variable, name: str, slot: Variable) -> None:
    self._slot_dict(name)[optimizer._var_key(owner)] = slot
    with ops.init_scope():
      self._restore_slot_variable(name, owner, slot)

  def get_slot(self, var: Variable, name: str) -> Any:
    # TensorFlow 1.15 would return only one replica's copy.
    return self._slot_dict(name).get(optimizer._var_key(raw_variable(var)))

  def _create_or_restore_slot_variable(
    self, variable: Variable, **kwargs: object
  ) -> Any:
    create = super()._create_or_restore_slot_variable
    return create(variable=raw_variable(variable), **kwargs)

  def _get_or_make_slot(self, *args: object, **kwargs: object) -> None:
    """Makes nothing, so that an early restore waits for `keep`."""

  _get_or_make_slot_with_initializer = _get_or_make_slot


# Tapes, mixed precision and data.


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
    _find("data.experimental.ops.scan_ops:scan")(initial_state, step)
  )
