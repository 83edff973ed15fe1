"""Applies the restore policy to `tf.train.Checkpoint`.

An optimizer builds its window (the sums of the micro-batches since the last
update) in its first step. A restore may come before that step or after it, and
a save may come between a restore and that step.
"""

from typing import Dict, Optional, Set

from tensorflow.python.framework import ops
from tensorflow.python.ops import resource_variable_ops

from ..compat import tf_checkpoints, tf_graphs
from ..compat.type_aliases import Variable
from . import format_1, restoring, window_variables


class WindowTrackable(tf_checkpoints.RestoreAwareTrackable):
  """The base class of an object that has a window and a loss scale to save."""

  def _before_restore(self, stored: tf_checkpoints.StoredObject) -> None:
    self.__dict__.pop("_stand_ins", None)
    child = tf_checkpoints.tracked_child(self, format_1.WINDOW_CHILD)
    if isinstance(child, window_variables.WindowVariables):
      stored_window = stored.children().get(format_1.WINDOW_CHILD)
      _restore_or_drop(child.open_window, stored_window, stored)

  def _extra_children_to_save(self) -> Dict[str, object]:
    """Returns stand-ins for restored children that are not yet built."""
    if tf_graphs.outermost_graph() is not None:
      return {}
    stand_ins = self.__dict__.setdefault("_stand_ins", {})
    for name in format_1.WINDOW_CHILD, format_1.LOSS_SCALE_CHILD:
      stored = tf_checkpoints.pending_restore(self, name)
      if stored is None:
        stand_ins.pop(name, None)
      elif name not in stand_ins:
        stand_ins[name] = _make_stand_in(stored)
    return dict(stand_ins)


def track_window(
  owner: object, variables: window_variables.WindowVariables
) -> None:
  """Makes a new window a child of `owner`, and runs any restore that waits."""
  stored = tf_checkpoints.pending_restore(owner, format_1.WINDOW_CHILD)
  if stored is not None:
    _restore_or_drop(variables.open_window, stored, stored)
  tf_checkpoints.track(owner, variables, format_1.WINDOW_CHILD)


def pending_counters(owner: object) -> Optional[Dict[str, int]]:
  """Returns the counters in a deferred restore of the window, or None."""
  stored = tf_checkpoints.pending_restore(owner, format_1.WINDOW_CHILD)
  if stored is None:
    return None
  values = {
    name: child.value()
    for name, child in stored.children().items()
    if name in format_1.PROGRESS_COUNTERS
  }
  return {name: int(x) for name, x in values.items() if x is not None}


def _restore_or_drop(
  window: restoring.OpenWindow,
  stored_window: Optional[tf_checkpoints.StoredObject],
  restore: tf_checkpoints.StoredObject,
) -> None:
  """Lets a restore go ahead if the policy allows, or makes it drop the window.

  Args:
    window: This program's window.
    stored_window: The checkpoint's window, if it has one.
    restore: Any object of that checkpoint, through which to change the restore.
  """
  scalars = {} if stored_window is None else stored_window.children()
  sums = [] if stored_window is None else stored_window.slots()
  stored_parts: Set[restoring.PartId] = {(None, name) for name in scalars}
  stored_parts.update((id(owner), name) for owner, name, _ in sums)
  micro_steps = total_weight = 0
  if format_1.MICRO_STEP in scalars:
    micro_steps = scalars[format_1.MICRO_STEP].value()
  if micro_steps:
    total_weight = scalars[format_1.TOTAL_WEIGHT].value()
  has_all_parts = stored_parts.issuperset(window.part_ids)
  if window.can_restore(has_all_parts, micro_steps, total_weight):
    return

  if micro_steps:
    restoring.log_dropped_window(
      "The checkpoint", format_1.MICRO_STEP, micro_steps
    )
  for variable in window.variables:
    restore.skip_variable(variable)
  if tf_graphs.outermost_graph() is None:
    window.drop_eagerly()
  else:
    restore.add_restore_ops([v.initializer for v in window.variables])


def _make_stand_in(stored: tf_checkpoints.StoredObject) -> object:
  """Returns an object that saves the same variables and slots as `stored`."""

  def load_variable(source: tf_checkpoints.StoredObject) -> Variable:
    value = source.value()
    return resource_variable_ops.ResourceVariable(value, trainable=False)

  stand_in = tf_checkpoints.SlotKeeper()
  with ops.init_scope(), ops.device("/cpu:0"):
    for name, child in stored.children().items():
      if child.value() is not None:
        tf_checkpoints.track(stand_in, load_variable(child), name)
    for owner, name, slot in stored.slots():
      stand_in.add_slot(owner, name, load_variable(slot))
  return stand_in
