"""Like `tf_compat`, for the private parts of TensorFlow's savers.

None tells an object what else is being restored, and a window must know.
"""

import copy
from typing import (
  Any,
  Callable,
  Dict,
  List,
  NamedTuple,
  Optional,
  Sequence,
  Set,
  Tuple,
)

from tensorflow.python.framework import ops
from tensorflow.python.ops import (
  resource_variable_ops,
  variables,
)
from tensorflow.python.training import checkpoint_utils, optimizer, saver
from tensorflow.python.util import nest

from . import call_stack, tf_compat, tf_variables
from .type_aliases import Operation, Tensor, Variable

# By name: `tf.train.Saver` and `tf.train.warm_start`.


class RestoreList(NamedTuple):
  """Variables that are being listed to be restored by name.

  Attributes:
    names: Their names.
    saver: The Saver that is being built of them; None in a warm start.
    path: In a warm start, the checkpoint.
    renamed: In a warm start, the keys of those that have another there.
  """

  names: Set[str]
  saver: Optional[object] = None
  path: str = ""
  renamed: Optional[Dict[str, str]] = None


class RestoreAwareVariable(resource_variable_ops.ResourceVariable):
  """Calls `on_listed` when a Saver or a warm start takes it."""

  on_listed: Optional[Callable[[RestoreList], None]] = None
  _slice: object = None

  @property
  def _save_slice_info(self) -> object:
    if (
      self.on_listed
      and call_stack.find_locals(call_stack.LIST_VARIABLES_BY_NAME) is not None
    ):
      listing = _listing()
      if listing is not None:
        self.on_listed(listing)
    return self._slice

  @_save_slice_info.setter
  def _save_slice_info(self, value: object) -> None:
    self._slice = value


def _listing() -> Optional[RestoreList]:
  grouping = call_stack.find_locals(call_stack.WARM_START_GROUPING)
  start = grouping and call_stack.find_locals(call_stack.WARM_START)
  if grouping and start:
    return RestoreList(
      _names(grouping["list_of_vars"]),
      path=start["ckpt_to_initialize_from"],
      renamed=start["var_name_to_prev_var_name"],
    )
  building = next(call_stack.running_instances(saver.Saver), None)
  return (
    None
    if building is None
    else RestoreList(saver_variable_names(building), building)
  )


def saver_variable_names(built: Any) -> Set[str]:
  """The names of the variables that a Saver restores."""
  return _names(built._var_list)


def _names(listed: Any) -> Set[str]:
  flat = nest.flatten(list(listed) if isinstance(listed, set) else listed)
  is_whole = variables.PartitionedVariable
  parts = (list(x) if isinstance(x, is_whole) else [x] for x in flat)
  return {getattr(part, "name", "") for each in parts for part in each}


# By object: `tf.train.Checkpoint`.


class StoredObject:
  """An object of a checkpoint that is being restored, or waits to be."""

  def __init__(self, restore: Any, node: int) -> None:
    self._restore = restore
    self._node = restore.object_graph_proto.nodes[node]

  def children(self) -> Dict[str, "StoredObject"]:
    return {
      child.local_name: StoredObject(self._restore, child.node_id)
      for child in self._node.children
    }

  def slots(self) -> List[Tuple[Variable, str, "StoredObject"]]:
    """(variable, name, slot) for those whose variable this program has."""
    known = self._objects()
    return [
      (
        tf_variables.unwrap_variable(known[slot.original_variable_node_id]),
        slot.slot_name,
        StoredObject(self._restore, slot.slot_variable_node_id),
      )
      for slot in self._node.slot_variables
      if slot.original_variable_node_id in known
    ]

  def value(self) -> Any:
    """The array, if this is a variable; otherwise None."""
    for attribute in self._node.attributes:
      if attribute.name == "VARIABLE_VALUE":
        path = self._restore.save_path_string
        reader = checkpoint_utils.load_checkpoint(path)
        return reader.get_tensor(attribute.checkpoint_key)
    return None

  def leave_out(self, variable: Any) -> None:
    """Has `variable` count as restored already."""
    variable._maybe_initialize_trackable()
    variable._update_uid = self._restore.restore_uid

  def also_run(self, ops: List[Operation]) -> None:
    """Adds ops of a Session's graph to the restore."""
    self._restore.new_restore_ops(ops)

  def _objects(self) -> Dict[int, Any]:
    """The objects that the restore has matched, and those that it will."""
    nodes = self._restore.object_graph_proto.nodes
    found = dict(self._restore.object_by_proto_id)
    pending = list(found)
    for node in pending:
      for child in nodes[node].children:
        if child.node_id not in found:
          match = tracked_child(found[node], child.local_name)
          if match is not None:
            found[child.node_id] = match
            pending.append(child.node_id)
    return found


def tracked_child(owner: Any, name: str) -> Any:
  """What `owner` tracks under `name`, or None."""
  owner._maybe_initialize_trackable()
  found = owner._lookup_dependency(name)
  is_ours = isinstance(
    owner, RestoreAwareTrackable
  )  # Its children may be in the making.
  if found is None and not is_ours and hasattr(owner, "_trackable_children"):
    return owner._trackable_children().get(name)
  return found


def pending_restore(owner: Any, name: str) -> Optional[StoredObject]:
  """What the last restore holds for a child that `owner` has yet to track."""
  owner._maybe_initialize_trackable()
  positions = owner._deferred_dependencies.get(name)
  if not positions:
    return None
  last = max(positions, key=lambda each: each.checkpoint.restore_uid)
  return StoredObject(last.checkpoint, last._proto_id)


class RestoreAwareTrackable(tf_compat.Trackable):
  """A first base for an object that must know of its restores and saves."""

  def _before_restore(self, stored: StoredObject) -> None:
    """Called before any child of this object is restored."""

  def _more_to_save(self) -> Dict[str, object]:
    """Children that only a save is to see."""
    return {}

  def _maybe_initialize_trackable(self) -> None:
    super()._maybe_initialize_trackable()
    caller = call_stack.find_locals(call_stack.RESTORE_ONE_OBJECT)
    if caller is not None:
      position = caller.get("checkpoint_position", caller["self"])
      self._before_restore(
        StoredObject(position.checkpoint, position._proto_id)
      )

  def _trackable_children(self, *args: object, **kwargs: object) -> object:
    return {**super()._trackable_children(*args, **kwargs), **self._extra()}

  @property
  def _checkpoint_dependencies(self) -> List[object]:
    listed = list(super()._checkpoint_dependencies)
    if hasattr(tf_compat.Trackable, "_trackable_children"):
      return listed
    reference = tf_compat.TrackableReference
    return listed + [reference(*item) for item in self._extra().items()]

  def _extra(self) -> Dict[str, object]:
    caller = call_stack.find_locals(call_stack.CHECKPOINT_SAVE) or {}
    is_saving = type(caller.get("self")).__name__ == "TrackableSaver"
    return self._more_to_save() if is_saving else {}


def set_saveable(variable: Any, factory: Callable[..., object]) -> None:
  """Has a distributed variable saved by `factory(name)`, a SaveableObject."""
  variable._gather_saveables_for_checkpoint = lambda: {
    "VARIABLE_VALUE": factory
  }


def get_checkpoint_state(folder: str) -> Any:
  return tf_compat.import_first(
    "checkpoint.checkpoint_management", "training.checkpoint_management"
  ).get_checkpoint_state(folder)


def is_object_based(reader: Any) -> bool:
  """Whether a `tf.train.Checkpoint` wrote what `reader` reads."""
  return reader.has_tensor("_CHECKPOINTABLE_OBJECT_GRAPH")


def wrap_bulk_restore(saver: Any, wrap: Callable[..., List[Any]]) -> None:
  """Has an unbuilt Saver read through `wrap(read, saveables)`."""
  default = tf_compat.import_first("training.saver:BulkSaverBuilder")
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
    return self._slot_dict(name).get(
      optimizer._var_key(tf_variables.unwrap_variable(var))
    )

  def _create_or_restore_slot_variable(
    self, variable: Variable, **kwargs: object
  ) -> Any:
    create = super()._create_or_restore_slot_variable
    return create(variable=tf_variables.unwrap_variable(variable), **kwargs)

  def _get_or_make_slot(self, *args: object, **kwargs: object) -> None:
    """Makes nothing, so that an early restore waits for `keep`."""

  _get_or_make_slot_with_initializer = _get_or_make_slot
