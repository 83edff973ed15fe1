"""The window's rules, on one device."""

from concurrent import futures
import time

from absl.testing import parameterized
import numpy as np
import tensorflow.compat.v1 as tf
from tensorflow.python.eager import context

from . import loss_scale
from ._src.testing import training_testlib as lib
from .accumulating_optimizer import AccumulatingOptimizer
from .loss_scale_optimizer import MixedPrecisionLossScaleOptimizer

INF, NAN = float("inf"), float("nan")
in_main_modes = parameterized.named_parameters(lib.MAIN_MODES)


def rig(steps, weighted=False, dtype=tf.float32, opt=None, name="w", **options):
  opt = AccumulatingOptimizer(opt or lib.SGD(1.0), steps, **options)
  return lib.Rig(opt, weighted, dtype, name)


def times(factor):
  return lambda pairs: [(g * factor, v) for g, v in pairs]


class OwnUpdate(tf.train.Optimizer):
  """Like BERT's: makes variables in its override, and ignores the step."""

  def __init__(self):
    super().__init__(False, "Own")

  def apply_gradients(self, grads_and_vars, global_step=None, name=None):
    calls = tf.get_variable("calls", [], initializer=tf.zeros_initializer())
    moves = [v.assign(v - g) for g, v in grads_and_vars]
    return tf.group(moves, calls.assign_add(1), name=name)


class WindowTest(lib.TestCase):
  @in_main_modes
  def test_nothing_moves_between_updates(self, *mode):
    with lib.graph(*mode):
      r = rig(2, opt=tf.train.MomentumOptimizer(1.0, 0.9))
      with lib.start() as session:
        self.assertAllClose(r.run(session, 1, 1), [0, -1])
        before = lib.values(session)
        r.run(session, 1)
        self.assertSameValues(lib.values(session), before, tolerance=0)
        self.assertAllClose(r.run(session, 1), [-2.9])

  @parameterized.parameters(
    ("mean", [(4, 1), (0, 3)], -1),
    ("MEAN", [(NAN, 0), (3, 2)], -3),
    ("mean", [(3, 0.25), (INF, 0)], -3),
    ("sum", [(4, 2), (1, 3)], -11),
  )
  def test_weight(self, reduction, runs, want):
    for scale in (None, "dynamic"):
      with lib.graph():
        r = rig(np.int64(2), True, reduction=reduction, loss_scale=scale)
        with lib.start() as session:
          self.assertEqual(r.run(session, *runs), [0, want])

  @parameterized.parameters(1, 2)
  def test_window_of_weight_zero_is_neither_applied_nor_skipped(self, steps):
    with lib.graph():
      r = rig(steps, True, loss_scale=loss_scale.DynamicLossScale(8, 1))
      with lib.start() as session:
        for _ in range(steps):
          status = session.run(r.opt.status, {r.g: NAN, r.weight: 0})
        self.assertEqual(tuple(status), (False, False, 0, 0, 0, 8, 0, 0))
        self.assertEqual(r.run(session, *[(2, 3)] * steps)[-1], -2)

  def test_weight_stays_out_of_the_float16_backward_pass(self):
    with lib.graph():
      r = rig(2, True, tf.float16, loss_scale=1024)
      with lib.start() as session:
        self.assertEqual(r.run(session, (3, 1e6), (7, 3e6)), [0, -6])

  @in_main_modes
  def test_flush(self, *mode):
    with lib.graph(*mode):
      r = rig(4)
      flush = r.opt.flush()
      self.assertIs(r.opt.flush(), flush)
      with lib.start() as session:
        r.run(session, *[1] * 6)
        for _ in range(2):
          session.run(flush)
          self.assertEqual(session.run([r.w, r.step]), [-2, 2])
        self.assertEqual(r.run(session, 1, 2, 3, 6), [-2, -2, -2, -5])

  @in_main_modes
  def test_flush_chained_to_the_train_op(self, *mode):
    with lib.graph(*mode):
      r = rig(4)
      plain = r.opt.flush()
      with tf.control_dependencies([r.train_op]):
        last = r.opt.flush()
      with lib.start() as session:
        r.run(session, 1)
        session.run(last, {r.g: 5})
        self.assertEqual(session.run(r.w), -3)
        with self.assertRaisesRegex(tf.errors.OpError, "do not fetch flush"):
          session.run([r.train_op, plain], {r.g: 1})

  @in_main_modes
  def test_override_runs_and_the_step_counts_updates(self, *mode):
    with lib.graph(*mode):
      with tf.variable_scope("tower"):
        r = rig(2, opt=OwnUpdate())
      flush = r.opt.flush()
      (calls,) = tf.global_variables(".*calls")
      with lib.start() as session:
        r.run(session, 1, 3, 5, 7, 9)
        session.run(flush)
        self.assertEqual(session.run([r.w, calls, r.step]), [-17, 3, 3])

  @in_main_modes
  def test_on_update_keeps_a_moving_average(self, *mode):
    with lib.graph(*mode):
      average = tf.train.ExponentialMovingAverage(0.5)
      r = rig(2, on_update=lambda: average.apply(tf.trainable_variables()))
      flush = r.opt.flush()
      with lib.start() as session:
        r.run(session, 1, 1, 1, 1, INF, 1)
        self.assertEqual(session.run([r.w, average.average(r.w)]), [-2, -1.25])
        r.run(session, 1)
        session.run(flush)
        self.assertEqual(session.run(average.average(r.w)), -2.125)

  @in_main_modes
  def test_flush_shares_the_variables_that_on_update_makes(self, *mode):
    def count():
      with tf.variable_scope(None, "numbered"):
        named = tf.get_variable("n", initializer=tf.zeros([]), trainable=False)
      return [named.assign_add(1), tf.Variable(0.0, False).assign_add(1)]

    with lib.graph(*mode):
      r = rig(2, on_update=count)
      made = len(tf.global_variables())
      flush = r.opt.flush()
      self.assertLen(tf.global_variables(), made)
      with lib.start() as session:
        r.run(session, 1, 1, 1)
        session.run(flush)
        self.assertEqual(session.run(tf.global_variables()[-2:]), [2, 2])

  @in_main_modes
  def test_schedule(self, *mode):
    with lib.graph(*mode):
      r = rig(tf.train.get_or_create_global_step() + 1)
      with lib.start() as session:
        self.assertEqual(
          r.run(session, 1, 1, 3, 1, 2, 6), [-1, -1, -3, -3, -3, -6]
        )

  @in_main_modes
  def test_sparse_windows_move_only_their_rows(self, *mode):
    with lib.graph(*mode):
      table = tf.get_variable("table", initializer=tf.zeros([10]))
      ids = tf.placeholder(tf.int32, [None])
      weight = tf.placeholder_with_default(1, [])
      seen = []
      opt = AccumulatingOptimizer(
        tf.train.MomentumOptimizer(1.0, 0.9),
        2,
        transform=lambda pairs: seen.extend(pairs) or pairs,
        reduction="mean",
      )
      loss = tf.reduce_sum(tf.gather(table, ids))
      train_op = opt.minimize(loss, weight=weight)
      self.assertIsInstance(seen[0][0], tf.IndexedSlices)
      want = np.zeros(10)
      with lib.start() as session:
        for rows in [1, 1, 7], [7, 9]:
          session.run(train_op, {ids: rows})
        want[[1, 7, 9]] = -1, -1, -0.5
        self.assertAllEqual(session.run(table), want)
        session.run(train_op, {ids: [7], weight: 0})
        session.run(train_op, {ids: [2]})
        want[2] = -1
        self.assertAllEqual(session.run(table), want)

  def test_sparse_state_is_bounded_by_the_distinct_rows(self):
    with lib.graph():
      table = tf.get_variable("table", initializer=tf.zeros([100000, 2]))
      ids = tf.placeholder(tf.int32, [None])
      opt = AccumulatingOptimizer(lib.SGD(1.0), 256, reduction="sum")
      train_op = opt.minimize(tf.reduce_sum(tf.gather(table, ids)))
      drawn = np.random.RandomState(0).randint(0, 30, (256, 8)) * 1000
      with lib.start() as session:
        for rows in drawn:
          session.run(train_op, {ids: rows})
          held = sum(np.size(x) for x in session.run(opt.variables()))
          self.assertLessEqual(held, 3 * 2 * (30 + 8) + 10)
        want = -np.bincount(drawn.ravel(), minlength=100000)
        self.assertAllEqual(session.run(table)[:, 1], want)

  def test_repeated_and_unused_variables(self):
    with lib.graph():
      w, unused = tf.Variable([0.0, 0.0]), tf.Variable(5.0)
      rows = tf.IndexedSlices(tf.constant([4.0]), tf.constant([1]))
      opt = AccumulatingOptimizer(tf.train.MomentumOptimizer(1.0, 0.5), 2)
      train_op = opt.apply_gradients(
        iter([([1.0, 2.0], w), (None, unused), (rows, w)])
      )
      with lib.start() as session:
        session.run(train_op), session.run(train_op)
        self.assertAllEqual(session.run(w), [-1, -6])
        self.assertEqual(session.run(unused), 5)
      self.assertIsNone(opt.get_slot(unused, "momentum"))

  @in_main_modes
  def test_the_end_of_the_input_adds_nothing(self, *mode):
    with lib.graph(*mode):
      data = tf.data.Dataset.from_tensor_slices([1.0, 2.0, 6.0])
      x = tf.data.make_one_shot_iterator(data).get_next()
      w, decayed = tf.Variable(0.0), tf.Variable(0.0)
      opt = AccumulatingOptimizer(lib.SGD(1.0), 8)
      train_op, flush = opt.minimize(w * x + decayed), opt.flush()
      with lib.start() as session:
        for _ in range(3):
          session.run(train_op)
        for _ in range(20):
          with self.assertRaises(tf.errors.OutOfRangeError):
            session.run(train_op)
        session.run(flush)
        self.assertEqual(session.run([w, decayed]), [-3, -1])

  @in_main_modes
  def test_a_failure_in_the_backward_pass_skips_the_window(self, *mode):
    def check(g):
      if np.isnan(g):
        time.sleep(1)  # So that the other gradient is added first.
        raise RuntimeError("in the backward pass")
      return g

    @tf.custom_gradient
    def fragile(x):
      return tf.identity(x), lambda g: tf.py_func(check, [g], g.dtype)

    with lib.graph(*mode):
      early, late = tf.Variable(0.0), tf.Variable(0.0)
      g = tf.placeholder(tf.float32, [])
      opt = AccumulatingOptimizer(lib.SGD(1.0), 2, loss_scale="dynamic")
      train_op = opt.minimize(early + fragile(late + 0) * g)
      pools = [{"num_threads": 4}]
      with lib.start(session_inter_op_thread_pool=pools) as session:
        with self.assertRaisesRegex(tf.errors.OpError, "backward"):
          session.run(train_op, {g: NAN})
        for _ in range(4):
          session.run(train_op, {g: 3})
        self.assertEqual(session.run([early, late]), [-1, -3])
        self.assertEqual(tuple(session.run(opt.counters)), (0, 1, 1, 2**15))

  @in_main_modes
  def test_an_update_that_fails_is_not_applied_twice(self, *mode):
    with lib.graph(*mode):
      fine = tf.placeholder_with_default(True, [])
      r = rig(2, on_update=lambda: tf.Assert(fine, ["in on_update"]))
      flush = r.opt.flush()
      with lib.start() as session:
        r.run(session, 1)
        with self.assertRaisesRegex(tf.errors.OpError, "in on_update"):
          session.run(r.train_op, {r.g: 1, fine: False})
        session.run(flush)
        self.assertEqual(r.run(session, 3, 3), [-1, -4])

  @in_main_modes
  def test_threads_take_turns(self, *mode):
    def slowly(pairs):  # So that other runs arrive during the update.
      pause = tf.py_func(lambda: time.sleep(0.002), [], [])
      with tf.control_dependencies([pause]):
        return times(1.0)(pairs)

    with lib.graph(*mode):
      r = rig(4, transform=slowly)
      session = lib.start(session_inter_op_thread_pool=[{"num_threads": 8}])
      with session, futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: session.run(r.train_op, {r.g: 1}), range(400)))
        self.assertEqual(session.run([r.w, r.step]), [-100, 100])

  @parameterized.parameters((False, "cond/"), (True, ""))
  def test_all_reduce_names_ops_by_window_and_variables_not(self, v2, prefix):
    def all_reduce(tensors):
      kept.append(tf.Variable(lambda: tf.zeros([]), False, name="residue"))
      names.append(tf.identity(tensors[0]).name)
      return tensors

    kept, names = [], []
    with lib.graph(v2, v2):
      for name in "ab":
        opt = AccumulatingOptimizer(lib.SGD(1.0), 2, all_reduce=all_reduce)
        lib.Rig(opt, name=name)
    self.assertNotEqual(*names)
    self.assertEqual(kept[0].op.name, prefix + "residue")

  @parameterized.parameters((1, "cond_3"), (4, "cond_1"))
  def test_a_later_cond_keeps_its_stored_name(self, steps, want):
    def make():
      return tf.identity(tf.Variable(lambda: 0.0, name="mine"))

    with lib.graph(False, False):
      r = lib.Rig(AccumulatingOptimizer(lib.SGD(1.0), steps))
      tf.cond(r.g > 0, make, lambda: 0.0)
      self.assertEqual(tf.global_variables()[-1].op.name, want + "/mine")

  def test_minimize_gives_a_subclass_its_unscaled_gradients(self):
    class Capped(AccumulatingOptimizer):
      def apply_gradients(self, pairs, *args, **kwargs):
        pairs = [(tf.minimum(g, 5.0), v) for g, v in pairs]
        return super().apply_gradients(pairs, *args, **kwargs)

    with lib.graph():
      opt = Capped(lib.SGD(1.0), 2, loss_scale="dynamic", exact=False)
      r = lib.Rig(opt, weighted=True)
      with lib.start() as session:
        self.assertEqual(r.run(session, (1, 3), (9, 1)), [0, -2])

  def test_a_gradient_may_have_another_type_than_its_variable(self):
    with lib.graph():
      w = tf.Variable(0.0)
      opt = AccumulatingOptimizer(lib.SGD(1.0), 2)
      train_op = opt.apply_gradients([(tf.constant(3, tf.float64), w)])
      with lib.start() as session:
        session.run(train_op), session.run(train_op)
        self.assertEqual(session.run(w), -3)

  def test_names_do_not_depend_on_other_ops(self):
    with lib.graph():
      tf.no_op("AccumulatingOptimizer")
      first, second = rig(2, name="a"), rig(2, name="b")
      self.assertIn(
        "AccumulatingOptimizer/a/sum:0", first.opt.variables()[0].name
      )
      self.assertIn(
        "AccumulatingOptimizer_1/b/sum:0", second.opt.variables()[0].name
      )

  def test_transforms_run_in_order_on_the_unscaled_mean(self):
    def plus_one(pairs):
      return [(g + 1, v) for g, v in pairs]

    with lib.graph():
      r = rig(2, loss_scale=64, transform=[plus_one, times(10)])
      with lib.start() as session:
        self.assertEqual(r.run(session, 1, 3), [0, -30])

  def test_a_summary_in_a_transform_is_dropped_with_a_warning(self):
    def summarise(pairs):
      tf.summary.scalar("gradient", pairs[0][0])
      return pairs

    with lib.graph(), self.assertLogs("absl", "WARNING") as logs:
      rig(2, transform=summarise)
      self.assertIsNone(tf.summary.merge_all())
    self.assertIn("cannot be fetched", logs.output[0])

  def test_one_step_allocates_no_buffers(self):
    with lib.graph():
      r = rig(1)
      self.assertEqual({v.dtype for v in r.opt.variables()}, {tf.int64})
      with lib.start() as session:
        self.assertEqual(r.run(session, 2, INF, 1), [-2, -2, -3])
        session.run(r.opt.flush())
        self.assertEqual(tuple(session.run(r.opt.counters)), (0, 2, 1, 1))

  @in_main_modes
  def test_all_reduce_runs_once_per_window_before_the_test(self, *mode):
    calls = []

    def add_a_process(tensors):
      def other(total, count):  # It holds g = 5 at weight 2, and then Inf.
        calls.append(count)
        return list(
          np.float32([total + (10 if len(calls) == 1 else INF), count + 2])
        )

      return tf.py_func(other, tensors, [tf.float32] * 2)

    with lib.graph(*mode):
      r = rig(2, True, all_reduce=add_a_process)
      self.assertEmpty(tf.global_variables(".*(sum|micro_step)"))
      with lib.start() as session:
        trail = r.run(session, (1, 1), (3, 1), (1, 2), (1, 1))
        self.assertEqual(trail, [0, -3.5, -3.5, -3.5])
        self.assertEqual(calls, [2, 3])
        self.assertEqual(session.run(r.opt.counters).skipped_updates, 1)


class FinitenessTest(lib.TestCase):
  @parameterized.parameters(
    (INF, None), (NAN, None), (-INF, 8), (NAN, "dynamic")
  )
  def test_a_bad_window_is_skipped_and_cleared(self, bad, scale):
    with lib.graph():
      r = rig(2, loss_scale=scale)
      with lib.start() as session:
        self.assertEqual(r.run(session, bad, 1, 1, 3), [0, 0, 0, -2])
        counters = session.run(r.opt.counters)
        self.assertEqual((counters.updates, counters.skipped_updates), (1, 1))
        self.assertEqual(session.run(r.step), 1)

  def test_large_finite_values_are_not_mistaken(self):
    with lib.graph():
      w = tf.Variable(tf.zeros([4]))
      opt = AccumulatingOptimizer(lib.SGD(1.0), 1)
      train_op = opt.apply_gradients([(tf.fill([4], 3e38), w)])
      with lib.start() as session:
        session.run(train_op)
        self.assertAllClose(session.run(w), [-3e38] * 4)

  @in_main_modes
  def test_overflow_in_the_cast_skips(self, *mode):
    with lib.graph(*mode):
      r = rig(3, dtype=tf.float16, reduction="sum")
      with lib.start() as session:
        self.assertEqual(r.run(session, *[48000] * 3, 1, 2, 3)[2::3], [0, -6])
        self.assertEqual(session.run(r.opt.counters).skipped_updates, 1)

  @in_main_modes
  def test_overflow_in_a_transform_skips_and_keeps_the_scale(self, *mode):
    with lib.graph(*mode):
      r = rig(1, transform=times(1e30), loss_scale="dynamic")
      with lib.start() as session:
        status = session.run(r.opt.status, {r.g: 1e20})
        self.assertEqual(status[:6], (False, True, 0, 0, 1, 2**15))
        self.assertEqual(session.run(r.w), 0)

  def test_bfloat16_is_summed_in_float32(self):
    with lib.graph():
      r = rig(512, dtype=tf.bfloat16, opt=OwnUpdate())
      with lib.start() as session:
        self.assertEqual(r.run(session, *[1] * 512)[-1], -1)

  @in_main_modes
  def test_nan_for_ever_raises_and_names_the_variable(self, *mode):
    with lib.graph(*mode):
      good, bad = tf.Variable(1.0, name="good"), tf.Variable(2.0, name="bad")
      g = tf.placeholder_with_default(NAN, [])
      opt = AccumulatingOptimizer(
        lib.SGD(1.0), 2, loss_scale="dynamic", max_consecutive_skips=20
      )
      train_op = opt.minimize(good + bad * g)
      with lib.start() as session:
        for value in [NAN] * 38 + [0, 0] + [NAN] * 39:
          session.run(train_op, {g: value})
        with self.assertRaisesRegex(
          tf.errors.InvalidArgumentError,
          r"20 windows in a row.*Check the input.*at fault:\] \[bad:0\]",
        ):
          session.run(train_op)
        self.assertEqual(session.run([good, bad]), [0, 2])
        self.assertEqual(tuple(session.run(opt.counters)), (0, 1, 39, 1))

  def test_no_limit_on_skips(self):
    with lib.graph():
      r = rig(1, max_consecutive_skips=None)
      with lib.start() as session:
        self.assertEqual(r.run(session, *[NAN] * 150, 2)[-2:], [0, -2])


class ScaleTest(lib.TestCase):
  def test_the_scale_moves_once_per_window(self):
    with lib.graph():
      r = rig(2, loss_scale=loss_scale.DynamicLossScale(8, 2))
      with lib.start() as session:
        trail = [
          session.run(r.opt.status, {r.g: g}).loss_scale
          for g in (INF, INF, 1, 1, 1, 1)
        ]
      self.assertEqual(trail, [8, 4, 4, 4, 4, 8])

  def test_the_scale_can_fall_below_one(self):
    with lib.graph():
      w = tf.Variable(0.0)
      loss = tf.cast(tf.cast(w, tf.float16), tf.float32) * 1e5
      scale = loss_scale.DynamicLossScale(4, min_loss_scale=1 / 16)
      opt = AccumulatingOptimizer(lib.SGD(1e-5), 2, loss_scale=scale)
      opt.minimize(loss)
      with lib.start() as session:
        status = [session.run(opt.status) for _ in range(8)][-1]
        self.assertEqual(status[:6], (True, False, 0, 1, 3, 0.5))
        self.assertAllClose(session.run(w), -1, rtol=1e-3)

  @in_main_modes
  def test_two_optimizers_share_a_scale(self, *mode):
    with lib.graph(*mode):
      scale = loss_scale.DynamicLossScale()
      a, b = (rig(2, loss_scale=scale, name=name) for name in "ab")
      with lib.start() as session:
        b.run(session, 1), a.run(session, INF, 1), b.run(session, 1)
        self.assertEqual(session.run([a.w, b.w, scale()]), [0, -1, 2**14])

  def test_a_scale_too_high_to_undo_skips_and_loses_no_gradient(self):
    with lib.graph():
      r = rig(2, loss_scale=loss_scale.DynamicLossScale(2.0**127))
      with lib.start() as session:
        self.assertEqual(r.run(session, *[0.25] * 4), [0, 0, 0, -0.25])
        self.assertEqual(session.run(r.opt.counters).skipped_updates, 1)

  def test_a_custom_policy_sees_the_window_and_can_refuse_it(self):
    class Picky(loss_scale.FixedLossScale):
      def update(self, grads):
        return tf.no_op(), grads[0] < 5

    with lib.graph():
      r = rig(2, loss_scale=Picky(4))
      with lib.start() as session:
        self.assertEqual(r.run(session, 1, 7, 4, 8), [0, -4, -4, -4])
        self.assertEqual(session.run(r.opt.counters).skipped_updates, 1)

  def test_returned_gradients_are_unscaled_and_can_be_fed(self):
    with lib.graph():
      w = tf.Variable(0.0)
      opt = AccumulatingOptimizer(lib.SGD(1.0), 2, loss_scale="dynamic")
      ((gradient, _),) = pairs = opt.compute_gradients(3 * w)
      train_op = opt.apply_gradients(pairs)
      with lib.start() as session:
        self.assertEqual(session.run([gradient, train_op])[0], 3)
        session.run(train_op, {gradient: 7})
        self.assertEqual(session.run(w), -5)


class ReportTest(lib.TestCase):
  @in_main_modes
  def test_status_describes_the_run_that_it_makes(self, *mode):
    with lib.graph(*mode):
      r = rig(2)
      with lib.start() as session:
        got = [session.run(r.opt.status, {r.g: g}) for g in (1, 1, NAN, 1)]
    self.assertEqual([s.applied for s in got], [False, True, False, False])
    self.assertEqual([s.skipped for s in got], [False, False, False, True])
    self.assertEqual([s.micro_step for s in got], [1, 0, 1, 0])
    self.assertEqual([s.updates for s in got], [0, 1, 1, 1])
    self.assertEqual([s.skipped_updates for s in got], [0, 0, 0, 1])

  def test_summaries_of_counters_train_nothing(self):
    with lib.graph():
      a, b = rig(2, name="a"), rig(2, name="b")
      for r in a, b:
        for name, value in r.opt.counters._asdict().items():
          tf.summary.scalar(name, value)
      with lib.start() as session:
        for _ in range(3):
          session.run([a.train_op, tf.summary.merge_all()], {a.g: 1, b.g: 1})
        self.assertEqual(session.run([a.w, b.w]), [-1, 0])
        self.assertEqual(tuple(session.run(b.opt.counters)), (0, 0, 0, 1))

  def test_one_optimizer_serves_several_graphs(self):
    with lib.graph() as empty:
      opt = AccumulatingOptimizer(lib.SGD(1.0), 2, loss_scale="dynamic")
    self.assertEmpty(empty.get_operations())
    for g in 1, 5:
      with lib.graph():
        r = lib.Rig(opt)
        session = lib.start()
      with session:
        self.assertEqual(r.run(session, g, g, g), [0, -g, -g])
      self.assertIs(opt.counters.updates.graph, r.w.graph)
      self.assertIs(opt.flush().graph, r.w.graph)


class SubclassTest(lib.TestCase):
  """`minimize` passes metadata in its lists, which no override may notice."""

  @parameterized.product(
    method=["compute_gradients", "apply_gradients"], in_place=[False, True]
  )
  def test_an_override_sees_and_changes_unscaled_gradients(
    self, method, in_place
  ):
    def plus_one(pairs):
      changed = [(g + 1, v) for g, v in pairs]
      if not in_place:
        return changed
      pairs[:] = changed
      return pairs

    class Computing(AccumulatingOptimizer):
      def compute_gradients(self, *args, **kwargs):
        return plus_one(super().compute_gradients(*args, **kwargs))

    class Applying(AccumulatingOptimizer):
      def apply_gradients(self, pairs, *args, **kwargs):
        return super().apply_gradients(plus_one(pairs), *args, **kwargs)

    kind = Computing if method == "compute_gradients" else Applying
    self.enter(lib.graph())
    r = lib.Rig(kind(lib.SGD(1.0), 2, loss_scale=64))
    self.assertEqual(r.run(self.enter(lib.start()), 1, 3), [0, -3])

  def test_gradients_that_an_override_has_kept_can_be_fed(self):
    kept = []

    class Keeping(AccumulatingOptimizer):
      def apply_gradients(self, pairs, *args, **kwargs):
        kept.extend(pairs)
        return super().apply_gradients(pairs, *args, **kwargs)

    self.enter(lib.graph())
    r = lib.Rig(Keeping(lib.SGD(1.0), 2, loss_scale=8))
    session = self.enter(lib.start())
    for g in 1, 3:
      session.run(r.train_op, {kept[0][0]: g, r.g: 100})
    self.assertEqual(session.run(r.w), -2)

  def test_a_fixed_scale_of_a_subclass_is_as_fixed(self):
    self.enter(lib.graph())
    policy = type("Named", (loss_scale.FixedLossScale,), {})(8)
    opt = MixedPrecisionLossScaleOptimizer(lib.SGD(1.0), policy)
    self.assertEqual(lib.Rig(opt).train_op.name, "GradientDescent")

  def test_a_policy_that_judges_other_gradients(self):
    class Wary(loss_scale.DynamicLossScale):
      def update(self, grads):
        grads[0] = tf.exp(grads[0])
        return super().update(grads)

    self.enter(lib.graph())
    r = lib.Rig(AccumulatingOptimizer(lib.SGD(1.0), 1, loss_scale=Wary()))
    self.assertEqual(r.run(self.enter(lib.start()), 2, 500, 3), [-2, -2, -5])


class StatusTest(lib.TestCase):
  @parameterized.product(mode=[m[1:] for m in lib.MAIN_MODES], steps=[1, 2])
  def test_the_weight_and_the_norm_of_the_window_that_closes(self, mode, steps):
    with lib.graph(*mode):
      batch, model = lib.placeholders(), lib.weights()
      loss = lib.mean_loss(batch, model)
      whole = map(
        tf.convert_to_tensor, tf.gradients(loss, tf.trainable_variables())
      )
      norm = tf.linalg.global_norm(list(whole))
      opt = AccumulatingOptimizer(
        lib.SGD(1.0), steps, loss_scale=512, transform=lambda p: p[:1]
      )
      opt.minimize(loss, weight=tf.size(batch[2]))
      fetches = opt.status.weight, opt.status.gradient_norm
      with lib.start() as session:
        want = session.run(norm, {batch: lib.examples(9)})
        parts = lib.cut(lib.examples(9), [2, 7] if steps == 2 else [9])
        got = [session.run(fetches, {batch: part}) for part in parts]
        empty = [session.run(fetches, {batch: lib.examples(0)}) for _ in parts]
    self.assertAllClose(got, [(0, 0)] * (steps - 1) + [(9, want)])
    self.assertEqual(empty, [(0, 0)] * steps)

  def test_a_fetched_status_has_all_eight_fields(self):
    with lib.graph():
      r = rig(1, weighted=True)
      session = self.enter(lib.start())
      status = session.run(r.opt.status, {r.g: 3, r.weight: 5})
    self.assertEqual(status, (True, False, 0, 1, 0, 1, 5, 3))
    self.assertEqual((status.weight, status.gradient_norm), (5, 3))
    self.assertEqual(status._fields[-2:], ("weight", "gradient_norm"))

  def test_a_status_returned_from_a_function_has_them_too(self):
    self.enter(context.eager_mode())
    w = tf.Variable(0.0, use_resource=True)
    opt = AccumulatingOptimizer(lib.SGD(1.0), 2)

    @tf.function(autograph=False)
    def train(gradient):
      opt.apply_gradients([(gradient, w)], weight=5)
      return opt.status

    statuses = [train(tf.constant(gradient)) for gradient in (1.0, 5.0)]
    self.assertEqual(
      [(float(s.weight), float(s.gradient_norm)) for s in statuses],
      [(0, 0), (10, 3)],
    )


if __name__ == "__main__":
  tf.test.main()
