"""A Saver that opens checkpoints made with other wrappers, or with none."""

import functools
from typing import Any, Optional

from tensorflow.python.framework import ops
from tensorflow.python.training import saver as saver_lib

from ._src.checkpoint import by_name, restoring
from ._src.compat import tf_checkpoints
from ._src.compat.type_aliases import Session


class Saver(saver_lib.Saver, by_name.WindowAwareSaver):
  """A `tf.train.Saver` that also opens checkpoints without wrapper state.

  It takes the same arguments. If a checkpoint lacks the window (the sums of the
  micro-batches since the last update), the counters or the loss scale, they
  start fresh, and that is logged. Any other missing variable is an error. If
  only part of a window is restored, or only the model's weights, the window is
  emptied.

  >>> import tempfile
  >>> w = tf.Variable(3.0, name="w")
  >>> plain = tf.train.Saver()
  >>> sgd = tf.train.GradientDescentOptimizer(0.1)
  >>> train_op = hr.AccumulatingOptimizer(sgd, steps=4).minimize(w * w)
  >>> with tempfile.TemporaryDirectory() as folder, tf.Session() as session:
  ...   session.run(w.initializer)
  ...   hr.Saver().restore(session, plain.save(session, folder + "/model"))
  ...   session.run(tf.report_uninitialized_variables()).size
  0
  """

  # This stays None if the Saver is given a `saver_def`, or runs eagerly.
  _reader: Optional[by_name.SaverReader] = None

  def build(self) -> None:
    if self.saver_def is None:
      self._reader = by_name.SaverReader(ops.get_default_graph())
      tf_checkpoints.wrap_bulk_restore(self, self._reader.build_reads)
    super().build()

  @functools.wraps(saver_lib.Saver.save)
  def save(self, sess: Session, *args: object, **kwargs: object) -> Any:
    path = super().save(sess, *args, **kwargs)
    if path and self._reader is not None:
      for window in restoring.windows_in_graph(sess.graph):
        window.record_weights_file(sess, path)
    return path

  def restore(self, sess: Session, save_path: str) -> None:
    """Restores the variables, and initializes wrapper state that is absent.

    It also finds Adam's powers if another wrapper has changed their names.
    """
    if self._reader is None:
      super().restore(sess, save_path)
    else:
      names = tf_checkpoints.saver_variable_names(self)
      self._reader.restore(sess, save_path, super().restore, names)
