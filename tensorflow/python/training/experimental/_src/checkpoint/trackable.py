"""The base of a front end that a `tf.train.Checkpoint` can hold."""

from typing import Dict

from ..compat import tf_checkpoints, tf_graphs
from . import restoring, window_variables


class WindowTrackable(tf_checkpoints.RestoreAwareTrackable):
  """Has its children `window` and `loss_scale` survive restores and saves."""

  def _before_restore(self, stored: tf_checkpoints.StoredObject) -> None:
    self.__dict__.pop("_stand_ins", None)
    built = tf_checkpoints.tracked_child(self, "window")
    if isinstance(built, window_variables.State):
      its_window = stored.children().get("window")
      built.window.before_object_restore(its_window, stored)

  def _more_to_save(self) -> Dict[str, object]:
    """What was restored, and waits for the first step to build its owner."""
    if tf_graphs.outermost_graph() is not None:
      return {}
    made = self.__dict__.setdefault("_stand_ins", {})
    for name in "window", "loss_scale":
      stored = tf_checkpoints.pending_restore(self, name)
      if stored is None:
        made.pop(name, None)
      elif name not in made:
        made[name] = restoring.stand_in(stored)
    return dict(made)
