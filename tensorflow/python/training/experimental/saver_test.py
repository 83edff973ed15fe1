"""`hr.Saver` opens checkpoints that were made with other settings."""

import contextlib
import os

from absl.testing import parameterized
import tensorflow.compat.v1 as tf
from tensorflow.python.training.experimental import (
  loss_scale_optimizer as stock,
)

from ._src.testing import training_testlib as lib
from .accumulating_optimizer import AccumulatingOptimizer
from .saver import Saver


def adam():
  return tf.train.AdamOptimizer(0.05, epsilon=0.1)


def stock_wrapper():
  return stock.MixedPrecisionLossScaleOptimizer(adam(), "dynamic")


def rig(steps, **options):
  return lib.Rig(AccumulatingOptimizer(lib.SGD(1.0), steps, **options))


class SaverTest(lib.TestCase):
  def saved(self, r, *gradients):
    with lib.start() as session:
      r.run(session, *gradients)
      return tf.train.Saver().save(session, self.path(), write_meta_graph=False)

  def restored(self, path, saver=Saver):
    session = self.enter(contextlib.closing(tf.Session()))
    saver().restore(session, path)
    self.assertEmpty(session.run(tf.report_uninitialized_variables()))
    return session

  def test_it_logs_what_starts_fresh(self):
    with lib.graph():
      path = self.saved(lib.Rig(lib.SGD(1.0)), 3)
    with lib.graph(), self.assertLogs("absl", "WARNING") as logs:
      r = rig(2, loss_scale="dynamic")
      session = self.restored(path, lambda: Saver(sharded=True))
      self.assertEqual(tuple(session.run(r.opt.counters)), (0, 0, 0, 2**15))
      self.assertEqual(r.run(session, 1, 3), [-3, -5])
    self.assertRegex(logs.output[0], "fresh: current_loss_scale.*/w/sum")

  def test_a_missing_weight_is_still_an_error(self):
    with lib.graph():
      path = self.saved(lib.Rig(lib.SGD(1.0)), 3)
    with lib.graph():
      rig(2), tf.Variable(1.0, name="new_layer")
      with self.assertRaisesRegex(tf.errors.NotFoundError, "new_layer"):
        self.restored(path)
      with self.assertRaisesRegex(ValueError, "not a valid checkpoint"):
        self.restored(path + "-nothing")

  @parameterized.parameters(Saver, tf.train.Saver)
  def test_fewer_steps_close_the_longer_window(self, saver):
    with lib.graph():
      path = self.saved(rig(4), 1, 2, 3)
    with lib.graph():
      self.assertEqual(rig(2).run(self.restored(path, saver), 10), [-4])

  @parameterized.parameters(("dynamic", None), (None, "dynamic"), (8, 1024))
  def test_the_scale_may_change_in_mid_window(self, before, after):
    with lib.graph():
      path = self.saved(rig(2, loss_scale=before), 1)
    with lib.graph():
      self.assertEqual(
        rig(2, loss_scale=after).run(self.restored(path), 1), [-1]
      )

  def test_a_window_that_does_not_fit_is_dropped_whole(self):
    with lib.graph():
      v = tf.get_variable("v", initializer=0.0)
      path = self.saved(rig(2), 100)
    with lib.graph(), self.assertLogs("absl", "WARNING") as logs:
      v, w = (tf.get_variable(name, initializer=0.0) for name in "vw")
      opt = AccumulatingOptimizer(lib.SGD(1.0), 2)
      train_op = opt.minimize(v + 2 * w)
      session = self.restored(path)
      session.run(train_op), session.run(train_op)
      self.assertEqual(session.run([v, w]), [-1, -2])
    self.assertIn("dropped together", logs.output[-1])

  @parameterized.parameters({"steps": 1}, {"steps": 2, "all_reduce": list})
  def test_a_set_up_without_a_saved_window_drops_it(self, **options):
    with lib.graph():
      path = self.saved(rig(2), 100)
    with lib.graph():
      r = rig(**options)
      with lib.start() as session, self.assertLogs("absl", "WARNING") as logs:
        r.run(session, 50)
        Saver().restore(session, path)
        self.assertEqual(r.run(session, *[3] * options["steps"])[-1], -3)
    self.assertIn("dropped together", logs.output[-1])

  def test_with_a_saver_def_it_is_the_stock_saver(self):
    with lib.graph():
      r = rig(2)
      path = self.saved(r, 1)
      saver_def = tf.train.Saver().as_saver_def()
      session = self.restored(path, lambda: Saver(saver_def=saver_def))
      self.assertEqual(r.run(session, 3), [-2])

  def test_in_a_scaffold(self):
    with lib.graph():
      path = self.saved(lib.Rig(lib.SGD(1.0)), 3)
    with lib.graph():
      r = rig(2, loss_scale="dynamic")
      creator = tf.train.ChiefSessionCreator(
        tf.train.Scaffold(saver=Saver(defer_build=True)),
        checkpoint_dir=os.path.dirname(path),
      )
      with tf.train.MonitoredSession(creator) as session:
        self.assertEqual(r.run(session, 1, 3), [-3, -5])

  def test_ambiguous_adam_powers_are_not_guessed(self):
    with lib.graph(False, False):
      lib.Rig(stock_wrapper(), name="a")
      path = self.saved(lib.Rig(adam(), name="b"), 1)
    with lib.graph(False, False):
      lib.Rig(adam(), name="a"), lib.Rig(adam(), name="b")
      with self.assertRaisesRegex(tf.errors.NotFoundError, "power_1"):
        self.restored(path)


if __name__ == "__main__":
  tf.test.main()
