"""`StatusHook`, alone and among the stock hooks."""

import glob
import os
import threading
from unittest import mock

from absl.testing import parameterized
import numpy as np
import tensorflow.compat.v1 as tf
from tensorflow.python.platform import tf_logging

from ._src.diagnostics.monitoring import progress
from ._src.testing import training_testlib as lib
from .accumulating_optimizer import AccumulatingOptimizer
from .loss_scale_optimizer import MixedPrecisionLossScaleOptimizer
from .status_hook import StatusHook

lib.use_two_cpus()


def rig(steps, **options):
  return lib.Rig(AccumulatingOptimizer(lib.SGD(1.0), steps, **options))


def summaries(folder):
  """{tag: {step: value}} of the hook's summaries."""
  found = {}
  for path in glob.glob(os.path.join(folder, "events.*")):
    for event in tf.train.summary_iterator(path):
      for value in event.summary.value:
        tag = value.tag.partition("AccumulatingOptimizer/")[2]
        found.setdefault(tag, {})[event.step] = value.simple_value
  return found


class StatusHookTest(lib.TestCase):
  @parameterized.named_parameters(lib.MAIN_MODES)
  def test_logs_summaries_flush_and_last_checkpoint(self, *mode):
    folder = self.path()
    with lib.graph(*mode), self.assertLogs("absl", "INFO") as logs:
      r = rig(2, loss_scale="dynamic")
      hook = StatusHook(r.opt, every_n_updates=2, output_dir=folder)
      with tf.train.MonitoredTrainingSession(
        checkpoint_dir=folder, hooks=[hook], log_step_count_steps=None
      ) as session:
        # `run` also fetches the weight alone, which must not train.
        r.run(session, 1, 1, np.inf, 1, *[1] * 6, 10)
    found = summaries(folder)
    self.assertEqual(found["updates"], {2: 2, 4: 4, 5: 5})
    self.assertEqual(found["skipped_updates"][2], 1)
    self.assertEqual(found["loss_scale"][5], 2**14)
    self.assertIn(
      "updates = 5, skipped_updates = 1, loss_scale = 16384", logs.output[-1]
    )
    self.assertEqual(tf.train.load_variable(folder, "w"), -14)
    kept = tf.train.get_checkpoint_state(folder).all_model_checkpoint_paths
    self.assertEqual([path[-1] for path in kept], ["0", "5"])

  @parameterized.named_parameters(lib.MAIN_MODES)
  def test_the_loss_norm_and_throughput_of_each_window(self, *mode):
    folder, seconds = self.path(), iter([10.0, 12.0, 13.0, 17.0])
    with lib.graph(*mode), self.assertLogs("absl", "INFO") as logs:
      opt = AccumulatingOptimizer(lib.SGD(1.0), 2, loss_scale=8)
      r = lib.Rig(opt, weighted=True)
      hook = StatusHook(opt, every_n_updates=1, output_dir=folder)
      with mock.patch.object(progress, "time") as clock:
        clock.perf_counter = lambda: next(seconds)
        with tf.train.MonitoredSession(hooks=[hook]) as session:
          # The hook flushes the last one.
          r.run(
            session, 1, 3, (10, 3), (30, 1), (np.nan, 0), (np.inf, 1), (2, 7)
          )
    found = summaries(folder)
    self.assertEqual(found["loss"], {1: 0, 2: -2 * 15, 3: -17 * 2})
    self.assertAllClose(found["gradient_norm"], {1: 2, 2: 15, 3: 2})
    self.assertEqual(found["weight_per_second"], {1: 1, 2: 4, 3: 2})
    self.assertIn(
      "loss = -30.0, gradient_norm = 15.0, weight_per", logs.output[1]
    )

  @parameterized.parameters("alone", "chained", "in_a_cond")
  def test_a_given_loss_a_sum_and_the_users_flush(self, how):
    folder = self.path()
    with lib.graph():
      w, g = tf.Variable(1.0), tf.placeholder(tf.float32, [])
      opt = AccumulatingOptimizer(lib.SGD(1.0), None, reduction="sum")
      add = opt.apply_gradients([(g, w)])
      with tf.control_dependencies([] if how == "alone" else [add]):
        flush = (
          tf.cond(g > 2, opt.flush, tf.no_op)
          if how == "in_a_cond"
          else opt.flush()
        )
      hook = StatusHook(opt, every_n_updates=1, output_dir=folder, loss=10 * g)
      with tf.train.MonitoredSession(hooks=[hook]) as session:
        for last in 3, 5:
          session.run(flush if how == "in_a_cond" else add, {g: 1})
          if how == "alone":
            session.run(add, {g: last})
          session.run(flush, {g: last})
    found = summaries(folder)
    self.assertEqual(found["loss"], {1: 40, 2: 60})
    norms = None if how == "in_a_cond" else {1: 4, 2: 6}
    self.assertEqual(found.get("gradient_norm"), norms)

  @parameterized.parameters(
    (True, False, 1), (True, True, 1), (False, False, 4)
  )
  def test_the_loss_of_all_replicas(self, weighted, is_given, want):
    folder, hooks = self.path(), []
    with lib.graph():
      opt = AccumulatingOptimizer(lib.SGD(1.0), 2)

      def step(i):
        x = tf.constant([[4.0], [0.0, 0.0, 0.0]][i])
        loss = tf.reduce_mean(tf.get_variable("w", initializer=1.0) * x)
        more = {"weight": tf.size(x)} if weighted else {}
        given = loss if is_given else None
        hooks.append(StatusHook(opt, output_dir=folder, loss=given))
        if is_given:
          return opt.apply_gradients(opt.compute_gradients(loss), **more)
        return opt.minimize(loss, **more)

      train_op = lib.on_replicas(lib.mirrored(), step)
      config = tf.ConfigProto(device_count={"CPU": 2})
      creator = tf.train.ChiefSessionCreator(config=config)
      with tf.train.MonitoredSession(creator, hooks[:1]) as session:
        for _ in range(2):
          session.run(train_op)
    found = summaries(folder)
    self.assertEqual([found["loss"], found["gradient_norm"]], [{1: want}] * 2)

  def test_no_loss_is_reported_if_none_is_known(self):
    with lib.graph(), self.assertLogs("absl", "INFO") as logs:
      opt = AccumulatingOptimizer(lib.SGD(1.0), 2)
      train_op = opt.apply_gradients([(tf.constant(3.0), tf.Variable(1.0))])
      with tf.train.MonitoredSession(hooks=[StatusHook(opt)]) as session:
        session.run(train_op)
    self.assertIn("gradient_norm = 3.0", logs.output[-1])
    self.assertNotIn("loss =", logs.output[-1])

  def test_saves_beside_a_scaffolds_own_saver(self):
    folder = self.path()
    with lib.graph():
      rate = tf.placeholder(tf.float32, [])
      r = lib.Rig(AccumulatingOptimizer(lib.SGD(rate), 2))
      with tf.train.MonitoredTrainingSession(
        checkpoint_dir=folder,
        scaffold=tf.train.Scaffold(saver=tf.train.Saver()),
        hooks=[StatusHook(r.opt, output_dir=folder)],
      ) as session:
        session.run(r.train_op, {r.g: 3, rate: 2})
    self.assertEqual(tf.train.load_variable(folder, "w"), -6)
    self.assertLen(
      tf.train.get_checkpoint_state(folder).all_model_checkpoint_paths, 2
    )

  def test_without_a_flush_the_checkpoint_holds_the_open_window(self):
    folder = self.path()
    for gradient, want in (1, 0), (3, -2):
      with lib.graph():
        r = rig(2)
        hook = StatusHook(r.opt, output_dir=folder, flush_at_end=False)
        with tf.train.MonitoredTrainingSession(
          checkpoint_dir=folder, hooks=[hook]
        ) as session:
          r.run(session, gradient)
      self.assertEqual(tf.train.load_variable(folder, "w"), want)

  def test_an_ordinary_step_is_one_session_run(self):
    with lib.graph():
      r = rig(2)
      hook = StatusHook(r.opt, every_n_updates=1, output_dir=self.path())
      with tf.train.MonitoredSession(hooks=[hook]) as session:
        with mock.patch.object(
          tf.Session, "run", autospec=True, side_effect=tf.Session.run
        ) as run:
          for _ in range(6):
            session.run(r.train_op, {r.g: 1})
    self.assertEqual(run.call_count, 6)

  @parameterized.parameters((3, 1), (20, 0))
  def test_frequent_skips_get_a_warning(self, period, warnings):
    with lib.graph(), self.assertLogs("absl", "INFO") as logs:
      r = rig(1)
      with tf.train.MonitoredSession(hooks=[StatusHook(r.opt)]) as session:
        for i in range(12 * period):
          session.run(r.train_op, {r.g: 1 if i % period else np.nan})
    self.assertLen([x for x in logs.output if "were skipped" in x], warnings)

  def test_peak_memory_of_the_second_update_and_before_each_report(self):
    folder = self.path()
    with lib.graph(), self.assertLogs("absl", "INFO") as logs:
      w, mib = tf.Variable(1.0), tf.placeholder(tf.int32, [])
      opt = AccumulatingOptimizer(lib.SGD(1.0), 2)
      noise = tf.random.normal([mib * 2**18])
      train_op = opt.minimize(w * tf.reduce_max(noise))
      hook = StatusHook(
        opt, every_n_updates=3, output_dir=folder, log_peak_memory=True
      )
      with tf.train.MonitoredSession(hooks=[hook]) as session:
        # No run with a 9 is traced.
        for size in [9, 9, 9, 4, 9, 1, 9, 9, 9, 9, 9, 2]:
          session.run(train_op, {mib: size})
    (peaks,) = [v for tag, v in summaries(folder).items() if "peak" in tag]
    self.assertAllClose(peaks, {3: 4, 6: 2}, atol=0.1)
    self.assertRegex(logs.output[0], r"updates = 3.*peak_memory_mib.* = 4\.0")
    self.assertRegex(logs.output[0], r"total_memory_mib.* = 4\.0")
    self.assertIn("at the peak on", logs.output[0])

  def test_peak_memory_of_a_window_that_a_flush_ends(self):
    folder = self.path()
    with lib.graph():
      opt = AccumulatingOptimizer(
        lib.SGD(1.0),
        None,
        on_update=lambda: tf.assert_less(tf.random.normal([2**20]), 99.0),
      )
      r = lib.Rig(opt)
      hook = StatusHook(
        opt, every_n_updates=3, output_dir=folder, log_peak_memory=True
      )
      with tf.train.MonitoredSession(hooks=[hook]) as session:
        for _ in range(3):
          r.run(session, 1, 2)
          session.run(opt.flush())
    (peaks,) = [v for tag, v in summaries(folder).items() if "peak" in tag]
    self.assertBetween(peaks[3], 4, 10)

  def test_an_idle_variable_of_an_absent_device_counts_where_it_is(self):
    with lib.graph(), self.assertLogs("absl", "INFO") as logs:
      with tf.device("/cpu:7"):
        tf.get_variable("idle", [3, 512, 512], trainable=False)
      r = rig(1)
      hook = StatusHook(r.opt, every_n_updates=2, log_peak_memory=True)
      config = tf.ConfigProto(
        allow_soft_placement=True, device_count={"GPU": 0}
      )
      creator = tf.train.ChiefSessionCreator(config=config)
      with tf.train.MonitoredSession(creator, [hook]) as session:
        r.run(session, 1, 1)
    self.assertRegex(logs.output[0], r"total_memory_mib\S*CPU:0 = 3\.0")
    self.assertNotIn("CPU:7", logs.output[0])

  def test_a_traced_run_that_fails_leaves_no_thread_behind(self):
    with lib.graph():
      r = rig(1)
      hook = StatusHook(r.opt, log_peak_memory=True)
      with self.assertRaisesRegex(tf.errors.OpError, "must feed"):
        with tf.train.MonitoredSession(hooks=[hook]) as session:
          r.run(session, 1)
          session.run(r.train_op)
    for thread in threading.enumerate():
      if thread.name == "heap_trimmer":
        thread.join(timeout=60)
    self.assertNotIn("heap_trimmer", [x.name for x in threading.enumerate()])

  def test_peak_memory_under_xla_warns_once(self):
    with lib.graph(), self.assertLogs("absl", "WARNING") as logs:
      w, x = tf.Variable(1.0), tf.placeholder(tf.float32, [8])
      with tf.xla.experimental.jit_scope():
        loss = tf.reduce_mean(tf.sin(w * x))
      opt = AccumulatingOptimizer(lib.SGD(1.0), 2)
      train_op = opt.minimize(loss)
      hook = StatusHook(opt, log_peak_memory=True)
      with tf.train.MonitoredSession(hooks=[hook]) as session:
        for _ in range(4):
          session.run(train_op, {x: np.ones(8)})
    self.assertLen([line for line in logs.output if "XLA ran" in line], 1)

  @parameterized.parameters("dynamic", 2**15)
  def test_around_a_loss_scale_optimizer(self, scale):
    with lib.graph(), self.assertLogs("absl", "INFO") as logs:
      inner = AccumulatingOptimizer(lib.SGD(1.0), 2)
      r = lib.Rig(MixedPrecisionLossScaleOptimizer(inner, scale))
      with tf.train.MonitoredSession(hooks=[StatusHook(r.opt)]) as session:
        self.assertEqual(r.run(session, 1, 3, 5), [0, -2, -2])
    self.assertRegex(logs.output[-1], "updates = 2.*loss_scale = 32768")

  def test_a_flush_that_cannot_run_loses_nothing(self):
    folder = self.path()
    with lib.graph():
      rate = tf.placeholder(tf.float32, [])
      r = lib.Rig(AccumulatingOptimizer(lib.SGD(rate), 2))
      hooks = [
        tf.train.FeedFnHook(lambda: {rate: 1}),
        StatusHook(r.opt, output_dir=folder),
      ]
      with tf.train.MonitoredSession(hooks=hooks) as session:
        r.run(session, 1, 1)  # The window is empty, so no flush is tried.
      with self.assertRaisesRegex(tf.errors.OpError, "must feed"):
        with tf.train.MonitoredSession(hooks=hooks) as session:
          r.run(session, 3)
    self.assertEqual(
      tf.train.load_variable(folder, "AccumulatingOptimizer/w/sum"), 3
    )

  def test_stock_hooks_stop_on_updates_with_no_false_alarm(self):
    with lib.graph(), mock.patch.object(tf_logging, "log_first_n") as alarm:
      r = rig(8)
      runs = 0
      with tf.train.MonitoredTrainingSession(
        checkpoint_dir=self.path(),
        hooks=[tf.train.StopAtStepHook(last_step=5), StatusHook(r.opt)],
        save_checkpoint_steps=2,
        log_step_count_steps=None,
      ) as session:
        while not session.should_stop():
          session.run(r.train_op, {r.g: 1})
          runs += 1
    self.assertEqual(runs, 40)
    self.assertNotIn("global step", str(alarm.call_args_list))

  def test_bad_arguments(self):
    with self.assertRaisesRegex(ValueError, "`optimizer` must be an Accum"):
      StatusHook(lib.SGD(1.0))
    with self.assertRaisesRegex(ValueError, "`every_n_updates`"):
      StatusHook(AccumulatingOptimizer(lib.SGD(1.0), 2), every_n_updates=0)
    with self.assertRaisesRegex(ValueError, "`loss` must be a floating tensor"):
      StatusHook(AccumulatingOptimizer(lib.SGD(1.0), 2), loss=1.0)


if __name__ == "__main__":
  tf.test.main()
