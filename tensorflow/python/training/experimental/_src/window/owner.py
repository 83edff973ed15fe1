"""The base of a front end that a `tf.train.Checkpoint` can hold."""

from typing import Dict

from ..base import tf_graphs, tf_restores
from . import restoring, state


class Owner(tf_restores.Watched):
  """Has its children `window` and `loss_scale` survive restores and saves."""

  def _before_restore(self, stored: tf_restores.Stored) -> None:
    self.__dict__.pop("_stand_ins", None)
    built = tf_restores.child_of(self, "window")
    if isinstance(built, state.State):
      its_window = stored.children().get("window")
      built.window.before_object_restore(its_window, stored)

  def _more_to_save(self) -> Dict[str, object]:
    """What was restored, and waits for the first step to build its owner."""
    if tf_graphs.outer_graph() is not None:
      return {}
    made = self.__dict__.setdefault("_stand_ins", {})
    for name in "window", "loss_scale":
      stored = tf_restores.waiting_for(self, name)
      if stored is None:
        made.pop(name, None)
      elif name not in made:
        made[name] = restoring.stand_in(stored)
    return dict(made)
