"""Saves a checkpoint when training ends.

The stock `CheckpointSaverHook` does not save if the global step has stood
still. So it would lose the micro-batches since the last update.
"""

import os

from tensorflow.python.framework import ops
from tensorflow.python.training import saver as saver_lib

from ...compat import tf_checkpoints
from ...compat.type_aliases import Session


class FinalCheckpoint:
  """Saves to `directory`. Create it before the default graph is finalized."""

  def __init__(self, directory: str) -> None:
    self._directory = directory
    self._graph = ops.get_default_graph()
    # The Scaffold may yet add a saver to the graph, and that one is preferred.
    self._fallback_saver = None
    if not self._graph.get_collection(ops.GraphKeys.SAVERS):
      self._fallback_saver = saver_lib.Saver(sharded=True, max_to_keep=None)

  def save(self, session: Session, global_step: int) -> None:
    savers = self._graph.get_collection(ops.GraphKeys.SAVERS)
    saver = (savers or [self._fallback_saver])[0]
    # A saver that has not saved yet would drop the others' from the list.
    state = tf_checkpoints.get_checkpoint_state(self._directory)
    if state and not saver.last_checkpoints:
      saver.recover_last_checkpoints(state.all_model_checkpoint_paths)
    path = os.path.join(self._directory, "model.ckpt")
    saver.save(session, path, global_step=global_step)
