"""A window with `steps=None`, which only a flush ends."""

from absl.testing import parameterized
import numpy as np
import tensorflow.compat.v1 as tf
from tensorflow.python.eager import context

from .._src.graph import traversal
from .._src.testing import cluster_testlib as job
from .._src.testing import training_testlib as lib
from ..accumulating_optimizer import AccumulatingOptimizer
from ..loss_scale_optimizer import MixedPrecisionLossScaleOptimizer
from ..status_hook import StatusHook

lib.use_two_cpus()
# Uneven windows, of which the second overflows.
WINDOWS = [job.RUNS[i : i + 2] for i in range(0, len(job.RUNS), 2)]


class OpenEndedTest(lib.TestCase):
  @parameterized.named_parameters(lib.MODES)
  def test_the_train_op_holds_no_cond(self, *mode):
    with lib.graph(*mode):
      opt = AccumulatingOptimizer(job.inner(), None, loss_scale="dynamic")
      r = lib.Rig(opt)
      types = {op.type for op in traversal.ancestors([r.train_op])}
    self.assertEmpty([t for t in types if t.endswith(("If", "Switch"))])

  @parameterized.product(mode=lib.MAIN_MODES, by_object=[False, True])
  def test_whole_batches_with_a_skip_and_a_restart_before_each_flush(
    self, mode, by_object
  ):
    with lib.graph(*mode[1:]) as graph:
      batch, opt = lib.placeholders(), job.optimizer(None)
      train_op = opt.minimize(
        job.loss(batch, lib.weights()),
        tf.train.get_or_create_global_step(),
        weight=tf.size(batch[2]),
      )
      # Made before any call of `flush`, and yet they hold the slots.
      saver, tracked = tf.train.Saver(), lib.tracking(opt)
      session = lib.start()
      for runs in WINDOWS:
        parts = [part for run in runs for part in run]
        for part in parts:
          status = session.run([train_op, opt.status], {batch: part})[1]
          self.assertFalse(status.applied or status.skipped)
        self.assertEqual(status.micro_step, len(parts))
        if by_object:
          path, session = tracked.save(self.path(), session), tf.Session()
          tracked.restore(path).assert_consumed().run_restore_ops(session)
        else:
          path = saver.save(session, self.path(), write_meta_graph=False)
          session = tf.Session()
          saver.restore(session, path)
        session.run(opt.flush())
      graph.finalize()
      session.run(opt.flush())  # Of an empty window.
      got = lib.values(session)
      self.assertEqual(session.run(opt.counters)._asdict(), job.LAST_COUNTERS)
    got.pop("save_counter", None)
    self.assertSameValues(got, job.whole_batches())

  def test_two_replicas(self):
    with lib.graph():
      strategy, opt = lib.mirrored(), job.optimizer(None)
      with strategy.scope():
        model, step = lib.weights(), tf.train.get_or_create_global_step()
      batches = [lib.placeholders() for _ in range(2)]
      train_op = lib.on_replicas(
        strategy,
        lambda i: opt.minimize(
          job.loss(batches[i], model), step, weight=tf.size(batches[i][2])
        ),
      )
      with lib.start() as session:
        for runs in WINDOWS:
          for parts in runs:
            session.run(train_op, dict(zip(batches, parts)))
          session.run(opt.flush())
        self.assertEqual(session.run(opt.counters)._asdict(), job.LAST_COUNTERS)
        self.assertSameValues(lib.values(session), job.whole_batches())

  @parameterized.parameters(False, True)
  def test_eagerly_and_in_functions(self, traced):
    with context.eager_mode():
      w = tf.Variable(0.0, use_resource=True)
      opt = AccumulatingOptimizer(tf.train.MomentumOptimizer(1.0, 0.5), None)

      def add(g, weight):
        opt.apply_gradients([(g, w)], weight=weight)

      def flush():
        opt.flush()

      if traced:
        add, flush = (tf.function(f, autograph=False) for f in (add, flush))
      trail = []
      for window in [(4.0, 1), (0.0, 3)], [(np.inf, 1)], [(2.0, 5)] * 7:
        for each in window:
          add(*map(tf.constant, each))
        flush()
        trail.append(float(w.numpy()))
    self.assertEqual(trail, [-1, -1, -3.5])

  @parameterized.named_parameters(lib.MAIN_MODES)
  def test_under_a_loss_scale_optimizer_and_a_hook(self, *mode):
    with lib.graph(*mode):
      inner = AccumulatingOptimizer(tf.train.MomentumOptimizer(1.0, 0.5), None)
      r = lib.Rig(MixedPrecisionLossScaleOptimizer(inner, "dynamic"))
      folder = self.path()
      hook = StatusHook(r.opt, output_dir=folder, log_peak_memory=True)
      with tf.train.MonitoredSession(hooks=[hook]) as session:
        self.assertEqual(r.run(session, 1, np.inf, 5), [0, 0, 0])
    self.assertEqual(tf.train.load_variable(folder, "w"), -3)

  @parameterized.product(
    mode=[(True, False), (True, True)],
    around=[
      lambda fn, g: tf.xla.experimental.compile(fn, [g]),
      lambda fn, g: tf.function(fn, autograph=False)(g),
      lambda fn, g: tf.cond(g > 0, lambda: fn(g), lambda: g),
    ],
  )
  def test_inside_a_block_it_makes_the_slots_and_no_update(self, mode, around):
    with lib.graph(*mode):
      w, g = tf.Variable(0.0), tf.placeholder(tf.float32, [])
      opt = AccumulatingOptimizer(tf.train.MomentumOptimizer(1.0, 0.5), None)

      def train(x):
        with tf.control_dependencies([opt.apply_gradients([(x, w)])]):
          return tf.identity(x)

      train_op = around(train, g)
      with lib.start() as session:
        for gradient in 1, 2, 6:
          session.run(train_op, {g: gradient})
          self.assertEqual(session.run(w), 0)
        session.run(opt.flush())
        self.assertEqual(session.run(w), -3)

  def test_a_checkpoint_serves_a_fixed_window_too(self):
    path = self.path()
    with lib.graph():
      r = lib.Rig(AccumulatingOptimizer(lib.SGD(1.0), None))
      with lib.start() as session:
        r.run(session, 1, 2)
        tf.train.Saver().save(session, path)
    with lib.graph(), tf.Session() as session:
      r = lib.Rig(AccumulatingOptimizer(lib.SGD(1.0), 3))
      tf.train.Saver().restore(session, path)
      self.assertEqual(r.run(session, 6), [-3])


if __name__ == "__main__":
  tf.test.main()
