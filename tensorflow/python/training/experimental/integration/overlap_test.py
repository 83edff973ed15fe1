"""Runs, flushes and reads that could overtake one another."""

from concurrent import futures
import threading

from absl.testing import parameterized
import numpy as np
import tensorflow.compat.v1 as tf

from .._src.testing import training_testlib as lib
from ..accumulating_optimizer import AccumulatingOptimizer
from ..loss_scale_optimizer import MixedPrecisionLossScaleOptimizer


@parameterized.named_parameters(lib.MAIN_MODES)
class OverlapTest(lib.TestCase):
  def test_timeouts_do_not_open_the_lock(self, *mode):
    held, go = threading.Event(), threading.Event()
    self.addCleanup(go.set)

    def wait(g):
      held.set()
      go.wait()
      return g

    def slowly(pairs):
      return [
        (tf.reshape(tf.py_func(wait, [g], g.dtype), []), v) for g, v in pairs
      ]

    with lib.graph(*mode):
      r = lib.Rig(AccumulatingOptimizer(lib.SGD(1.0), 2, transform=slowly))
      session = lib.start(session_inter_op_thread_pool=[{"num_threads": 8}])
    r.run(session, 1)
    with futures.ThreadPoolExecutor() as pool:
      runs = [pool.submit(r.run, session, 3)]
      held.wait()
      for _ in range(3):
        with self.assertRaises(tf.errors.DeadlineExceededError):
          session.run(r.train_op, {r.g: 7}, tf.RunOptions(timeout_in_ms=200))
      runs.append(pool.submit(r.run, session, 10))
      futures.wait(runs, 0.3)
      go.set()
      for run in runs:
        run.result()
    self.assertEqual(r.run(session, 30), [-22])

  def test_a_flush_in_a_cond_comes_last_or_fails(self, *mode):
    for scale in None, "dynamic":
      with lib.graph(*mode):
        opt = AccumulatingOptimizer(lib.SGD(1.0), 3)
        r = lib.Rig(
          MixedPrecisionLossScaleOptimizer(opt, scale) if scale else opt
        )
        last = tf.placeholder(tf.bool, [])
        beside = tf.cond(last, opt.flush, tf.no_op)
        with tf.control_dependencies([r.train_op]):
          behind = tf.cond(last, opt.flush, tf.no_op)
        with lib.start() as session:
          session.run([r.train_op, beside], {r.g: 1, last: False})
          session.run(behind, {r.g: 3, last: True})
          r.run(session, 5)
          session.run(beside, {last: True})
          self.assertEqual(session.run(r.w), -7)
          r.run(session, 1)
          try:
            session.run([r.train_op, beside], {r.g: 3, last: True})
          except tf.errors.OpError as error:
            self.assertIn("under a control dependency", error.message)
          else:
            self.assertEqual(session.run(r.w), -9)

  def test_on_update_reads_past_a_caching_device(self, *mode):
    with lib.graph(*mode), tf.variable_scope("a", caching_device="/cpu:1"):
      average = tf.train.ExponentialMovingAverage(0.5)
      r = lib.Rig(
        AccumulatingOptimizer(
          lib.SGD(1.0),
          1,
          on_update=lambda: average.apply(tf.trainable_variables()),
        )
      )
      with lib.start() as session:
        r.run(session, 4)
        self.assertEqual(session.run(average.average(r.w)), -2)

  def test_a_branch_not_taken_looks_up_no_rows(self, *mode):
    with lib.graph(*mode):
      table = tf.get_variable("table", initializer=tf.zeros([3, 1]))
      ids = tf.placeholder(tf.int32, [None])
      loss = tf.cond(
        tf.size(ids) > 0,
        lambda: tf.reduce_sum(
          tf.gather(table, ids) * tf.cast(ids < 2, "float")[:, None]
        ),
        lambda: 0.0,
      )
      momentum = tf.train.MomentumOptimizer(1.0, 0.5)
      opt = AccumulatingOptimizer(momentum, 2, reduction="sum")
      train_op = opt.minimize(loss)
      with lib.start() as session:
        for each in [0], [0], [1], []:
          session.run(train_op, {ids: np.int32(each)})
        self.assertAllEqual(session.run(table)[:, 0], [-2, -1, 0])
        for each in [], [0, 1, 2]:  # A lookup of every row is no filler.
          session.run(train_op, {ids: np.int32(each)})
        self.assertAllEqual(session.run(table)[:, 0], [-4, -2.5, 0])


if __name__ == "__main__":
  tf.test.main()
