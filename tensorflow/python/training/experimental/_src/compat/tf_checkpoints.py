"""The private parts of TensorFlow's Savers and Checkpoints that we rely on.

The sums and the count of accumulated gradients must be restored together, and
no public API tells a variable or an object what else is being restored.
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
from tensorflow.python.ops import resource_variable_ops, variables
from tensorflow.python.training import checkpoint_utils, optimizer
from tensorflow.python.training import saver as saver_lib
from tensorflow.python.util import nest

from . import call_stack, tf_compat, tf_variables
from .type_aliases import Operation, Tensor, Variable

# By name: `tf.train.Saver` and `tf.train.warm_start`.


class RestoreRequest(NamedTuple):
  """The variables that a new Saver or a warm start is going to restore.

  Attributes:
    names: The variables' names.
    saver: The Saver that is being built, or None in a warm start.
    path: The checkpoint of a warm start.
    renamed: A warm start's map from names to different keys in the checkpoint.
  """

  names: Set[str]
  saver: Optional[object] = None
  path: str = ""
  renamed: Optional[Dict[str, str]] = None


class RestoreAwareVariable(resource_variable_ops.ResourceVariable):
  """Calls `on_restore_request` when a Saver or a warm start takes the variable.

  Both read `_save_slice_info` while they list their variables by name.
  """

  on_restore_request: Optional[Callable[[RestoreRequest], None]] = None
  _slice_info: object = None

  @property
  def _save_slice_info(self) -> object:
    if (
      self.on_restore_request
      and call_stack.find_locals(call_stack.LIST_VARIABLES_BY_NAME) is not None
    ):
      request = _find_restore_request()
      if request is not None:
        self.on_restore_request(request)
    return self._slice_info

  @_save_slice_info.setter
  def _save_slice_info(self, value: object) -> None:
    self._slice_info = value


def _find_restore_request() -> Optional[RestoreRequest]:
  """Describes the warm start or the Saver that is on the call stack, if any."""
  grouping = call_stack.find_locals(call_stack.WARM_START_GROUPING)
  warm_start = grouping and call_stack.find_locals(call_stack.WARM_START)
  if grouping and warm_start:
    return RestoreRequest(
      _variable_names(grouping["list_of_vars"]),
      path=warm_start["ckpt_to_initialize_from"],
      renamed=warm_start["var_name_to_prev_var_name"],
    )
  new_saver = next(call_stack.running_instances(saver_lib.Saver), None)
  if new_saver is None:
    return None
  return RestoreRequest(saver_variable_names(new_saver), new_saver)


def saver_variable_names(saver: Any) -> Set[str]:
  """Returns the names of the variables that a Saver restores."""
  return _variable_names(saver._var_list)


def _variable_names(var_list: Any) -> Set[str]:
  """Returns the names in a set or nest of variables, with each partition's."""
  if isinstance(var_list, set):
    var_list = list(var_list)
  names: Set[str] = set()
  for item in nest.flatten(var_list):
    is_partitioned = isinstance(item, variables.PartitionedVariable)
    parts = list(item) if is_partitioned else [item]
    names.update(getattr(part, "name", "") for part in parts)
  return names


def wrap_bulk_restore(saver: Any, wrapper: Callable[..., List[Any]]) -> None:
  """Makes an unbuilt Saver build its reads with `wrapper(read, saveables)`."""
  builder = saver._builder or saver_lib.BulkSaverBuilder(saver._write_version)

  def bulk_restore(
    filename: Tensor, saveables: Sequence[object], *args: object
  ) -> List[Any]:
    def read(subset: Sequence[object]) -> Any:
      return builder.bulk_restore(filename, subset, *args)

    return wrapper(read, saveables)

  saver._builder = copy.copy(builder)
  saver._builder.bulk_restore = bulk_restore


def get_checkpoint_state(folder: str) -> Any:
  """Calls `tf.train.get_checkpoint_state`, whose module has moved."""
  return tf_compat.import_first(
    "checkpoint.checkpoint_management", "training.checkpoint_management"
  ).get_checkpoint_state(folder)


def is_object_based(reader: Any) -> bool:
  """Whether a `tf.train.Checkpoint` wrote the file that `reader` reads."""
  return reader.has_tensor("_CHECKPOINTABLE_OBJECT_GRAPH")


# By object: `tf.train.Checkpoint`.


class StoredObject:
  """An object of a checkpoint that is being restored, or waits to be."""

  def __init__(self, restore: Any, node_id: int) -> None:
    self._restore = restore
    self._node = restore.object_graph_proto.nodes[node_id]

  def children(self) -> Dict[str, "StoredObject"]:
    return {
      child.local_name: StoredObject(self._restore, child.node_id)
      for child in self._node.children
    }

  def slots(self) -> List[Tuple[Variable, str, "StoredObject"]]:
    """Returns (variable, name, slot) for the variables in this program."""
    objects = self._match_objects()
    return [
      (
        tf_variables.unwrap_variable(objects[slot.original_variable_node_id]),
        slot.slot_name,
        StoredObject(self._restore, slot.slot_variable_node_id),
      )
      for slot in self._node.slot_variables
      if slot.original_variable_node_id in objects
    ]

  def value(self) -> Any:
    """Returns the stored array, or None if the object is no variable."""
    for attribute in self._node.attributes:
      if attribute.name == "VARIABLE_VALUE":
        path = self._restore.save_path_string
        reader = checkpoint_utils.load_checkpoint(path)
        return reader.get_tensor(attribute.checkpoint_key)
    return None

  def skip_variable(self, variable: Any) -> None:
    """Makes the restore leave `variable` alone, as if it were restored."""
    variable._maybe_initialize_trackable()
    variable._update_uid = self._restore.restore_uid

  def add_restore_ops(self, restore_ops: List[Operation]) -> None:
    """Adds ops for the restore to run in a Session."""
    self._restore.new_restore_ops(restore_ops)

  def _match_objects(self) -> Dict[int, Any]:
    """Maps node ids to the objects that the restore has matched, or will."""
    nodes = self._restore.object_graph_proto.nodes
    objects = dict(self._restore.object_by_proto_id)
    pending = list(objects)
    for node_id in pending:
      for child in nodes[node_id].children:
        if child.node_id not in objects:
          match = tracked_child(objects[node_id], child.local_name)
          if match is not None:
            objects[child.node_id] = match
            pending.append(child.node_id)
    return objects


def tracked_child(owner: Any, name: str) -> Any:
  """Returns the object that `owner` tracks under `name`, or None."""
  owner._maybe_initialize_trackable()
  child = owner._lookup_dependency(name)
  # A `RestoreAwareTrackable` may be in the middle of making its children.
  if child is not None or isinstance(owner, RestoreAwareTrackable):
    return child
  if hasattr(owner, "_trackable_children"):
    return owner._trackable_children().get(name)
  return None


def pending_restore(owner: Any, name: str) -> Optional[StoredObject]:
  """Returns the last restore's object for a child that is not yet tracked."""
  owner._maybe_initialize_trackable()
  positions = owner._deferred_dependencies.get(name)
  if not positions:
    return None
  last = max(positions, key=lambda x: x.checkpoint.restore_uid)
  return StoredObject(last.checkpoint, last._proto_id)


class RestoreAwareTrackable(tf_compat.Trackable):
  """Tells an object of its restores and saves. List this base class first."""

  def _before_restore(self, stored: StoredObject) -> None:
    """Runs before any child of this object is restored."""

  def _extra_children_to_save(self) -> Dict[str, object]:
    """Returns extra children that are visible only while saving."""
    return {}

  def _maybe_initialize_trackable(self) -> None:
    super()._maybe_initialize_trackable()
    # This is the first method that a restore calls on the object.
    caller = call_stack.find_locals(call_stack.RESTORE_ONE_OBJECT)
    if caller is not None:
      position = caller.get("checkpoint_position", caller["self"])
      self._before_restore(
        StoredObject(position.checkpoint, position._proto_id)
      )

  def _trackable_children(self, *args: object, **kwargs: object) -> object:
    children = super()._trackable_children(*args, **kwargs)
    return {**children, **self._extra_children()}

  @property
  def _checkpoint_dependencies(self) -> List[object]:
    dependencies = list(super()._checkpoint_dependencies)
    if hasattr(tf_compat.Trackable, "_trackable_children"):
      return dependencies  # This version asks that method for the children.
    return dependencies + [
      tf_compat.TrackableReference(name, child)
      for name, child in self._extra_children().items()
    ]

  def _extra_children(self) -> Dict[str, object]:
    caller = call_stack.find_locals(call_stack.CHECKPOINT_SAVE) or {}
    is_saving = type(caller.get("self")).__name__ == "TrackableSaver"
    return self._extra_children_to_save() if is_saving else {}


def set_saveable(variable: Any, factory: Callable[..., object]) -> None:
  """Makes a distributed variable save the SaveableObject `factory(name)`."""
  variable._gather_saveables_for_checkpoint = lambda: {
    "VARIABLE_VALUE": factory
  }


def track(owner: Any, child: object, name: str) -> None:
  """Makes `child` part of `owner` for `tf.train.Checkpoint`."""
  with ops.init_scope():  # A restore that was waiting for it runs now.
    owner._track_trackable(child, name, overwrite=True)


class SlotKeeper(optimizer.Optimizer):
  """Holds variables that each belong to a model's variable, as slots do.

  `tf.train.Checkpoint` keys a slot by the path to its model variable, and does
  so only for optimizers. This class is an optimizer for that purpose alone.
  """

  def __init__(self) -> None:
    super().__init__(False, "SlotKeeper")

  def add_slot(self, owner: Variable, name: str, slot: Variable) -> None:
    """Tracks `slot`, and restores it if a restore waits for it."""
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
    """Creates nothing, so that an early restore waits for `add_slot`."""

  _get_or_make_slot_with_initializer = _get_or_make_slot
