"""TensorFlow's private means for variables, optimizers and loss scales."""

import contextlib
import copy
from typing import (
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

from tensorflow.python.framework import ops
from tensorflow.python.ops import variable_scope
from tensorflow.python.training import optimizer

from . import heap, tf_compat
from .aliases import Graph, Tensor, Variable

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
    getattr(variable, "handle", None), "_distributed_container", None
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
  every = heap.live_objects()
  if every is None:
    raise ValueError(
      "After `gc.freeze()`, the weights of frozen Keras layers cannot be told "
      "from the others. Pass `var_list`, such as `model.trainable_variables`."
    )
  # TensorFlow's wrappers of tuples and dicts have the second name too.
  names = {"add_weight", "non_trainable_weights"}
  kinds = {
    kind
    for kind in set(map(type, every))
    if any(names.issubset(vars(base)) for base in kind.__mro__)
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
  return tf_compat.first_found(
    "checkpoint.checkpoint_management", "training.checkpoint_management"
  ).get_checkpoint_state(folder)


def is_object_based(reader: Any) -> bool:
  """Whether a `tf.train.Checkpoint` wrote what `reader` reads."""
  return reader.has_tensor("_CHECKPOINTABLE_OBJECT_GRAPH")


def wrap_bulk_restore(saver: Any, wrap: Callable[..., List[Any]]) -> None:
  """Has an unbuilt Saver read through `wrap(read, saveables)`."""
  default = tf_compat.first_found("training.saver:BulkSaverBuilder")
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
  return isinstance(value, (ours, tf_compat.stock("loss_scale").LossScale))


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
  if not (has_parts and tf_compat.is_a(opt, STOCK_SCALE_OPTIMIZER)):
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
