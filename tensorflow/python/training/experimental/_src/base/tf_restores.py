"""Like `tf_compat`, for the private parts of TensorFlow's savers.

None tells an object what else is being restored, and a window must know.
"""

from typing import Any, Callable, Dict, List, NamedTuple, Optional, Set, Tuple

from tensorflow.python.ops import resource_variable_ops, variables
from tensorflow.python.training import checkpoint_utils, saver
from tensorflow.python.util import nest

from . import call_stack, tf_compat, tf_variables
from .aliases import Operation, Variable

# By name: `tf.train.Saver` and `tf.train.warm_start`.


class Listing(NamedTuple):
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


class ListedVariable(resource_variable_ops.ResourceVariable):
  """Calls `on_listed` when a Saver or a warm start takes it."""

  on_listed: Optional[Callable[[Listing], None]] = None
  _slice: object = None

  @property
  def _save_slice_info(self) -> object:
    if self.on_listed and call_stack.locals_of("op_list_to_dict", within=2):
      listing = _listing()
      if listing is not None:
        self.on_listed(listing)
    return self._slice

  @_save_slice_info.setter
  def _save_slice_info(self, value: object) -> None:
    self._slice = value


def _listing() -> Optional[Listing]:
  grouping = call_stack.locals_of("_get_grouped_variables")
  start = grouping and call_stack.locals_of("warm_start")
  if grouping and start:
    return Listing(
      _names(grouping["list_of_vars"]),
      path=start["ckpt_to_initialize_from"],
      renamed=start["var_name_to_prev_var_name"],
    )
  building = next(call_stack.owners(saver.Saver), None)
  return None if building is None else Listing(names_in(building), building)


def names_in(built: Any) -> Set[str]:
  """The names of the variables that a Saver restores."""
  return _names(built._var_list)


def _names(listed: Any) -> Set[str]:
  flat = nest.flatten(list(listed) if isinstance(listed, set) else listed)
  is_whole = variables.PartitionedVariable
  parts = (list(x) if isinstance(x, is_whole) else [x] for x in flat)
  return {getattr(part, "name", "") for each in parts for part in each}


# By object: `tf.train.Checkpoint`.


class Stored:
  """An object of a checkpoint that is being restored, or waits to be."""

  def __init__(self, restore: Any, node: int) -> None:
    self._restore = restore
    self._node = restore.object_graph_proto.nodes[node]

  def children(self) -> Dict[str, "Stored"]:
    return {
      child.local_name: Stored(self._restore, child.node_id)
      for child in self._node.children
    }

  def slots(self) -> List[Tuple[Variable, str, "Stored"]]:
    """(variable, name, slot) for those whose variable this program has."""
    known = self._objects()
    return [
      (
        tf_variables.raw_variable(known[slot.original_variable_node_id]),
        slot.slot_name,
        Stored(self._restore, slot.slot_variable_node_id),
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
          match = child_of(found[node], child.local_name)
          if match is not None:
            found[child.node_id] = match
            pending.append(child.node_id)
    return found


def child_of(owner: Any, name: str) -> Any:
  """What `owner` tracks under `name`, or None."""
  owner._maybe_initialize_trackable()
  found = owner._lookup_dependency(name)
  is_ours = isinstance(owner, Watched)  # Its children may be in the making.
  if found is None and not is_ours and hasattr(owner, "_trackable_children"):
    return owner._trackable_children().get(name)
  return found


def waiting_for(owner: Any, name: str) -> Optional[Stored]:
  """What the last restore holds for a child that `owner` has yet to track."""
  owner._maybe_initialize_trackable()
  positions = owner._deferred_dependencies.get(name)
  if not positions:
    return None
  last = max(positions, key=lambda each: each.checkpoint.restore_uid)
  return Stored(last.checkpoint, last._proto_id)


class Watched(tf_compat.Trackable):
  """A first base for an object that must know of its restores and saves."""

  def _before_restore(self, stored: Stored) -> None:
    """Called before any child of this object is restored."""

  def _more_to_save(self) -> Dict[str, object]:
    """Children that only a save is to see."""
    return {}

  def _maybe_initialize_trackable(self) -> None:
    super()._maybe_initialize_trackable()
    caller = call_stack.locals_of(
      "_single_restore",
      "_single_restoration_from_checkpoint_position",
      within=2,
    )
    if caller is not None:
      position = caller.get("checkpoint_position", caller["self"])
      self._before_restore(Stored(position.checkpoint, position._proto_id))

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
    caller = call_stack.locals_of("save") or {}
    is_saving = type(caller.get("self")).__name__ == "TrackableSaver"
    return self._more_to_save() if is_saving else {}
