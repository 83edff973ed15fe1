"""A window with default arguments: the weight that it reads, and its refusals.

The weight starts at 0, and SGD has the rate 1. So after an update the weight is
minus the mean of the examples' gradients, which are the items of `x`.
"""

from unittest import mock

from absl.testing import parameterized
import numpy as np
import tensorflow.compat.v1 as tf

from .. import batch_norm, chunked_loss, microbatch
from .._src.graph import traversal
from .._src.testing import fuzz_testlib, window_testlib
from .._src.testing import training_testlib as lib
from .._src.utils import warn
from ..accumulating_optimizer import AccumulatingOptimizer as Acc
from ..loss_scale_optimizer import MixedPrecisionLossScaleOptimizer as Scaling
from ..recomputing_optimizer import RecomputingOptimizer as Recomputing

lib.use_two_cpus()
in_main_modes = parameterized.named_parameters(lib.MAIN_MODES)


def mean(w, x):
  return tf.reduce_mean(w * x)


def total(w, x):
  return tf.reduce_sum(w * x)


def mask_of(x):
  """A negative item is padding."""
  return tf.cast(x >= 0, tf.float32)


def masked_mean(w, x):
  return total(w, x * mask_of(x)) / tf.reduce_sum(mask_of(x))


def stock_masked_mean(w, x):
  return tf.losses.compute_weighted_loss(w * x, mask_of(x))


def masked_mean_in_a_cond(w, x):
  both = total(w, x * mask_of(x)), tf.reduce_sum(mask_of(x))
  return tf.cond(both[1] > 0, lambda: tf.divide(*both), lambda: 0.0)


def minimize(opt, loss, w):
  return opt.minimize(loss)


def in_two_calls(opt, loss, w):
  return opt.apply_gradients(opt.compute_gradients(loss))


def from_tf_gradients(opt, loss, w):
  return opt.apply_gradients(zip(tf.gradients(loss, [w]), [w]))


class TestCase(lib.TestCase):
  def start(self, *mode, size=None):
    self.enter(lib.graph(*mode))
    self.warnings = self.enter(lib.warnings())
    self.w, self.x = tf.Variable(0.0), tf.placeholder(tf.float32, [size])

  def train(self, train_op, *batches):
    with lib.start() as session:
      for batch in batches:
        session.run(train_op, {self.x: batch})
      return session.run(self.w)


class WeightTest(TestCase):
  @parameterized.product(
    mode=[x[1:] for x in lib.MAIN_MODES],
    case=[
      (mean, minimize, [[4], [0, 0, 0]]),
      (masked_mean, in_two_calls, [[4, -1, -1], [0, 0, 0]]),
      (stock_masked_mean, from_tf_gradients, [[4, -1, -1], [0, 0, 0]]),
    ],
  )
  def test_it_is_the_divisor(self, mode, case):
    loss_fn, make_train_op, batches = case
    self.start(*mode)
    opt, loss = Acc(lib.SGD(1.0), 2), loss_fn(self.w, self.x)
    with mock.patch.object(warn, "tf_logging") as logger:
      train_op = make_train_op(opt, loss, self.w)
    self.assertEqual(self.train(train_op, *batches), -1)
    ((level, (_, line), _),) = logger.method_calls
    self.assertEqual(level, "info")
    self.assertStartsWith(line, "Each micro-batch is weighed by")

  @parameterized.parameters(
    lambda opt: Acc(opt, 2, loss_scale="dynamic"),
    lambda opt: Scaling(Acc(opt, 2), 3),
    lambda opt: Acc(Recomputing(opt), 2),
    lambda opt: Recomputing(Acc(opt, 2, loss_scale=8)),
  )
  def test_in_a_stack(self, wrap):
    self.start(size=3)
    train_op = wrap(lib.SGD(1.0)).minimize(masked_mean(self.w, self.x))
    self.assertAllClose(self.train(train_op, [4, -1, -1], [0, 0, 0]), -1)

  def test_a_fixed_scale_is_not_taken_for_the_size(self):
    self.start(size=4)
    with self.assertRaisesRegex(ValueError, "summed"):
      in_two_calls(
        Acc(lib.SGD(1.0), 2, loss_scale=4), total(self.w, self.x), None
      )
    train_op = Acc(lib.SGD(1.0), 2, loss_scale=4).minimize(mean(self.w, self.x))
    self.assertEqual(self.train(train_op, [8, 0, 0, 0], [0] * 4), -1)

  def test_a_static_mean_has_the_graph_of_a_window_that_reads_nothing(self):
    types = []
    for exact in True, False:
      self.start(size=3)
      Acc(lib.SGD(1.0), 2, exact=exact).minimize(mean(self.w, self.x))
      types.append([op.type for op in tf.get_default_graph().get_operations()])
    self.assertEqual(*types)

  @parameterized.parameters(mean, masked_mean)
  def test_one_op_weighs_a_gradient_and_adds_it(self, loss_fn):
    self.start()
    w = tf.Variable(np.zeros(77, np.float32))
    loss = loss_fn(tf.reduce_sum(tf.sin(w)), self.x)
    (gradient,) = tf.gradients(loss, w)
    train_op = Acc(lib.SGD(1.0), None).apply_gradients([(gradient, w)])
    after = traversal.descendants(
      [gradient.op], among=traversal.ancestors([train_op])
    )
    passes = [
      op
      for op in after
      if op.type not in ("Identity", "Switch")
      and any(x.shape.as_list() == [77] for x in op.outputs if x.shape.ndims)
    ]
    self.assertEqual(passes, [gradient.op])

  @parameterized.product(
    mode=[x[1:] for x in lib.MAIN_MODES],
    loss_fn=[masked_mean, stock_masked_mean, masked_mean_in_a_cond],
  )
  def test_a_micro_batch_without_tokens_adds_nothing(self, mode, loss_fn):
    self.start(*mode)
    train_op = Acc(lib.SGD(1.0), 3).minimize(loss_fn(self.w, self.x))
    self.assertEqual(self.train(train_op, [-1, -1], [4], [0, 0, 0]), -1)

  def test_an_empty_micro_batch_adds_nothing(self):
    self.start()
    train_op = Acc(lib.SGD(1.0), 3).minimize(mean(self.w, self.x))
    self.assertEqual(self.train(train_op, [4], [], [0, 0, 0]), -1)

  @parameterized.product(
    mode=[x[1:] for x in lib.MAIN_MODES],
    divide=[
      lambda each, n: tf.reduce_sum(each) / tf.maximum(n, 1),
      lambda each, n: tf.div_no_nan(2 * tf.reduce_sum(each / 2), n),
      lambda each, n: tf.reduce_sum(each) * (1 / tf.maximum(n, 1)),
      lambda each, n: tf.reduce_sum(each / tf.maximum(n, 1)),
      lambda each, n: tf.where(
        n > 0, tf.div_no_nan(tf.reduce_sum(each), n), tf.reduce_sum(each)
      ),
      lambda each, n: tf.cond(
        n > 0, lambda: tf.reduce_sum(each) / n, lambda: tf.reduce_sum(each)
      ),
    ],
  )
  def test_a_sum_without_its_count_fails_the_run(self, mode, divide):
    self.start(*mode)
    loss = divide((self.w + 1) * self.x, tf.reduce_sum(mask_of(self.x)))
    train_op = Acc(lib.SGD(1.0), 2).minimize(loss)
    with lib.start() as session:
      session.run(train_op, {self.x: [5, -1]})
      with self.assertRaisesRegex(tf.errors.OpError, "microbatch_gradients"):
        session.run(train_op, {self.x: [-1, -2]})
      session.run(train_op, {self.x: [0, 0, 0]})
      self.assertEqual(session.run(self.w), -1)

  def test_a_count_below_its_threshold_fails_the_run(self):
    self.start()
    quotient = total(self.w, self.x**2) / tf.reduce_sum(self.x)
    loss = tf.where(tf.reduce_sum(self.x) >= 1, quotient, 0.0)
    train_op = Acc(lib.SGD(1.0), 2).minimize(loss)
    self.assertEqual(self.train(train_op, [1], [3]), -10 / 4)
    with self.assertRaisesRegex(tf.errors.OpError, "microbatch_gradients"):
      self.train(train_op, [0.5])

  def test_an_explicit_weight_is_obeyed(self):
    self.start()
    loss, weight = mean(self.w, self.x), self.x[0] + 1
    train_op = Acc(lib.SGD(1.0), 2).minimize(loss, weight=weight)
    self.assertAllClose(self.train(train_op, [4], [0, 0, 0]), -4 * 5 / 6)

  def test_a_sum_over_a_stated_size_counts_equally(self):
    self.start()
    loss = tf.div_no_nan(
      total(self.w, self.x), tf.cast(tf.constant(4), tf.float32)
    )
    train_op = Acc(lib.SGD(1.0), 2).minimize(loss)
    self.assertEqual(self.train(train_op, [8], [0, 0, 0]), -1)

  def test_towers_that_split_the_input(self):
    self.start()
    gradients = [
      tf.gradients(mean(self.w, x), self.w)[0] for x in tf.split(self.x, 2)
    ]
    pairs = [(tf.add_n(gradients) / 2, self.w)]
    train_op = Acc(lib.SGD(1.0), 2).apply_gradients(pairs)
    self.assertEqual(self.train(train_op, [6, 0], [0] * 4), -1)

  def test_gradients_that_are_divided_afterwards(self):
    self.start()
    (gradient,) = tf.gradients(total(self.w, self.x * mask_of(self.x)), self.w)
    pairs = [(gradient / tf.reduce_sum(mask_of(self.x)), self.w)]
    train_op = Acc(lib.SGD(1.0), 2).apply_gradients(pairs)
    self.assertEqual(self.train(train_op, [4, -1], [0, 0, 0]), -1)

  def test_a_fed_size(self):
    self.start()
    size = tf.placeholder(tf.int32, [])
    loss = total(self.w, self.x) / tf.cast(size, tf.float32)
    train_op = Acc(lib.SGD(1.0), 2).minimize(loss)
    with lib.start() as session:
      for batch in [4], [0, 0, 0]:
        session.run(train_op, {self.x: batch, size: len(batch)})
      self.assertEqual(session.run(self.w), -1)

  def test_inputs_of_unknown_rank(self):
    self.start()
    rate = tf.placeholder_with_default(0.0, None)
    loss = tf.reduce_mean(tf.nn.dropout(self.w * self.x, rate=rate))
    train_op = Acc(lib.SGD(1.0), 2).minimize(loss)
    self.assertEqual(self.train(train_op, [4], [0, 0, 0]), -1)
    self.assertEmpty(self.warnings)
    for loss_fn in mean, masked_mean:
      self.start()
      self.x = tf.placeholder(tf.float32)
      train_op = Acc(lib.SGD(1.0), 2).minimize(loss_fn(self.w, self.x))
      self.assertEqual(self.train(train_op, [4], [0, 0, 0]), -1)
      self.assertLen(self.warnings, 1)

  def test_a_time_major_input(self):
    self.start()
    self.x, kernel = tf.placeholder(tf.float32, [None, None]), self.w + 0.5
    states = tf.scan(lambda h, x: h * kernel + x, self.x)
    loss = tf.reduce_sum(states) / tf.cast(tf.shape(self.x)[1], tf.float32)
    train_op = Acc(lib.SGD(1.0), 2).minimize(loss)
    got = self.train(train_op, [[4], [9]], [[0, 0, 0], [1, 2, 3]])
    self.assertEqual(got, -1)

  @in_main_modes
  def test_across_replicas(self, *mode):
    self.start(*mode)
    opt, weights = Acc(lib.SGD(1.0), 2), []
    inputs = self.x, tf.placeholder(tf.float32, [None])

    def train(i):
      weights.append(tf.get_variable("w", initializer=0.0))
      return opt.minimize(masked_mean(weights[-1], inputs[i]) / 2)

    train_op = lib.on_replicas(lib.mirrored(), train)
    with lib.start() as session:
      for pair in ([8, -1], [0, 0, 0]), ([-1], [2, 2]):
        session.run(train_op, dict(zip(inputs, pair)))
      self.assertAllClose(session.run(weights[0]), -2)

  @in_main_modes
  def test_the_loop_of_micro_batches_in_a_window(self, *mode):
    for exact in True, False:
      self.start(*mode)
      _, pairs, _ = microbatch.microbatch_gradients(
        lambda x: masked_mean(self.w, x) if exact else mean(self.w, x),  # noqa: B023
        self.x,
        2,
        exact=exact,
      )
      train_op = Acc(lib.SGD(1.0), 2).apply_gradients(pairs)
      got = self.train(train_op, [5], [0, 0, 0, 0] + [-1] * exact)
      self.assertAllClose(got, -1)

  def test_the_chunked_loss(self):
    with lib.graph(), lib.warnings() as warnings:
      table = tf.Variable(np.float32(np.random.RandomState(0).randn(7, 4)))
      ids = tf.placeholder(tf.int32, [None, 5])
      loss, _ = chunked_loss.chunked_softmax_cross_entropy(
        tf.tanh(tf.gather(table, ids)), table, ids, ids > 0, chunk_size=4
      )
      after = table - tf.gradients(loss, table)[0]
      train_op, data = (
        Acc(lib.SGD(1.0), 2).minimize(loss),
        window_testlib.make_arrays()["ids"],
      )
      with lib.start() as session:
        want = session.run(after, {ids: data})
        for part in data[:3], data[3:]:
          session.run(train_op, {ids: part})
        self.assertAllClose(session.run(table), want)
    self.assertEmpty(warnings)

  def test_random_graphs(self):
    outcomes = [x for i in range(30) for x in fuzz_testlib.compare_in_window(i)]
    self.assertContainsSubset(["exact", "refused"], outcomes)


class RefusalTest(TestCase):
  def test_a_sum_needs_a_reduction(self):
    for reduction, want in ("sum", -7), ("mean", -3.5):
      self.start()
      loss = total(self.w, self.x)
      with self.assertRaisesRegex(
        ValueError, r'`Sum` \(Sum\).*reduction="sum"'
      ):
        Acc(lib.SGD(1.0), 2).minimize(loss)
      train_op = Acc(lib.SGD(1.0), 2, reduction=reduction).minimize(loss)
      self.assertEqual(self.train(train_op, [4, 0], [1, 2]), want)

  @parameterized.parameters(
    total,
    lambda w, x: total(w, x) / 4,
    lambda w, x: total(w, x) / tf.placeholder(tf.float32, []),
    lambda w, x: mean(w, x[1:] - x[:-1]),
    lambda w, x: mean(w, x) + masked_mean(w, x),
    lambda w, x: tf.math.reduce_variance(w * x),
    lambda w, x: tf.reduce_mean(
      lib.stock_layers().batch_normalization((w * x)[:, None], training=True)
      ** 3
    ),
  )
  def test_only_an_exact_window_refuses(self, loss_fn):
    self.start()
    loss = loss_fn(self.w, self.x)
    with self.assertRaisesRegex(ValueError, "the op `"):
      Acc(lib.SGD(1.0), 2).minimize(loss)
    Acc(lib.SGD(1.0), 2, exact=False).minimize(loss)
    Acc(lib.SGD(1.0), 1).minimize(loss)
    self.assertEmpty(self.warnings)

  def test_a_weight_does_not_excuse_coupled_examples(self):
    self.start()
    loss = tf.math.reduce_variance(self.w * self.x)
    with self.assertRaisesRegex(ValueError, "microbatch_gradients"):
      Acc(lib.SGD(1.0), 2).minimize(loss, weight=tf.size(self.x))

  def test_our_batch_norm_needs_no_flag(self):
    self.start()
    opt = Acc(lib.SGD(1.0), 2)
    h = batch_norm.batch_normalization(self.x[:, None], opt, training=True)
    train_op = opt.minimize(tf.reduce_mean(h[:, 0] * 0 + self.w * self.x))
    self.assertEqual(self.train(train_op, [4], [0, 0, 0]), -1)
    self.assertEmpty(self.warnings)

  def test_an_unknown_op_gets_one_warning(self):
    self.start()
    x = self.x
    for _ in range(2):
      x = tf.ensure_shape(
        tf.numpy_function(lambda x: np.abs(x), [x], tf.float32), [None]
      )
    train_op = Acc(lib.SGD(1.0), 2).minimize(mean(self.w, x))
    self.assertEqual(self.train(train_op, [4], [0, 0, 0]), -1)
    self.assertLen(self.warnings, 1)
    self.assertIn("`PyFunc` (PyFunc) has no rule", self.warnings[0])

  def test_parts_of_an_input_that_meet_are_no_towers(self):
    self.start()
    Acc(lib.SGD(1.0), 2).minimize(
      mean(self.w, tf.subtract(*tf.split(self.x, 2)))
    )
    self.assertIn("(Split) is not proved", self.warnings[0])

  def test_fed_gradients_count_equally_with_one_warning(self):
    self.start(size=1)
    train_op = Acc(lib.SGD(1.0), 2).apply_gradients([(self.x[0], self.w)])
    self.assertEqual(self.train(train_op, [4], [0]), -2)
    self.assertLen(self.warnings, 1)

  @parameterized.product(
    mode=[x[1:] for x in lib.MAIN_MODES], place=["after", "beside", "before"]
  )
  def test_a_moving_average_around_the_train_op(self, mode, place):
    self.start(*mode)
    average = tf.train.ExponentialMovingAverage(0.5)
    moved = average.apply([self.w]) if place == "before" else None
    with tf.control_dependencies([moved] if moved else []):
      train_op = Acc(lib.SGD(1.0), 2).minimize(mean(self.w, self.x))
    with tf.control_dependencies([train_op] if place == "after" else []):
      moved = moved or average.apply([self.w])
    fetches = {"after": moved, "beside": [train_op, moved], "before": train_op}
    with self.assertRaisesRegex(
      ValueError, "an average of Variable:0.*on_update"
    ):
      self.train(fetches[place], [1])
    if place == "beside":  # A loop may run it by itself, after each update.
      self.assertEqual(self.train(moved, [1]), 0)
      self.assertEqual(self.train(train_op, [1], [3]), -2)

  def test_a_moving_average_in_a_function(self):
    if lib.IS_TF1:
      self.skipTest("1.15 has no hook at the end of a trace.")
    self.start()
    opt, shadow = Acc(lib.SGD(1.0), 2), tf.Variable(0.0)

    def step(x):
      opt.minimize(lambda: mean(self.w, x), var_list=[self.w])
      shadow.assign(0.5 * shadow + 0.5 * self.w)

    with self.assertRaisesRegex(ValueError, "an average of"):
      tf.function(step, autograph=False)(self.x)

  @in_main_modes
  def test_an_average_that_waits_for_an_update_is_taken(self, *mode):
    self.start(*mode)
    opt, shadow = Acc(lib.SGD(1.0), 2), tf.Variable(0.0, False)
    opt.minimize(mean(self.w, self.x))
    moved = tf.cond(
      opt.status.applied, lambda: shadow.assign_add(self.w), lambda: 0.0
    )
    self.assertEqual(self.train(moved, [1], [3]), -2)

  @in_main_modes
  def test_a_weight_that_is_decayed_with_each_micro_batch(self, *mode):
    self.start(*mode)
    train_op = Acc(lib.SGD(1.0), 2).minimize(mean(self.w, self.x))
    with tf.control_dependencies([train_op]):
      decayed = self.w.assign(0.9 * self.w)
    with self.assertRaisesRegex(ValueError, "changes Variable:0 with every"):
      self.train(decayed, [1])

  @parameterized.product(
    mode=[x[1:] for x in lib.MAIN_MODES],
    make_step=[tf.train.create_global_step, lambda: tf.Variable(0, False)],
  )
  def test_a_schedule_that_counts_micro_batches(self, mode, make_step):
    self.start(*mode)
    step = make_step()
    rate = tf.train.polynomial_decay(1.0, step, 10)
    train_op = Acc(lib.SGD(rate), 2).minimize(mean(self.w, self.x))
    with self.assertRaisesRegex(ValueError, "schedule that reads it"):
      self.train(tf.group(train_op, step.assign(step + 1)), [1])

  @in_main_modes
  def test_state_that_the_loss_advances(self, *mode):
    self.start(*mode)
    baseline = tf.Variable(0.0, False).assign_add(0.1, name="advance")
    with self.assertRaisesRegex(ValueError, "`advance`.*on_update"):
      Acc(lib.SGD(1.0), 2).minimize(mean(self.w, self.x - baseline))

  @parameterized.product(
    mode=[x[1:] for x in lib.MAIN_MODES], is_awaited=[False, True]
  )
  def test_the_centers_of_a_center_loss(self, mode, is_awaited):
    self.start(*mode)
    centers, labels = tf.Variable([1.0, 2.0], False), tf.to_int32(self.x > 0)
    offsets = tf.gather(centers, labels) - self.w * self.x
    moved = tf.scatter_sub(centers, labels, offsets / 2, name="move")
    with self.assertRaisesRegex(ValueError, "`move`.*on_update"):
      with tf.control_dependencies([moved] if is_awaited else []):
        train_op = Acc(lib.SGD(1.0), 2).minimize(tf.reduce_mean(offsets**2))
      self.train([train_op, moved], [1])

  @in_main_modes
  def test_a_queue_of_earlier_examples(self, *mode):
    self.start(*mode)
    queue = tf.Variable(tf.ones([4, 1]), False)
    train_op = Acc(lib.SGD(1.0), 2).minimize(mean(self.w, self.x * queue[0, 0]))
    rows = tf.concat([self.x[:, None], queue], 0)[:4]
    with self.assertRaisesRegex(ValueError, "`enqueue`.*on_update"):
      self.train([train_op, queue.assign(rows, name="enqueue")], [1])

  @in_main_modes
  def test_state_of_one_row_is_taken_only_if_the_example_gives_it(self, *mode):
    self.start(*mode, size=1)
    state = tf.Variable([[1.0]], False)
    loss = mean(self.w, self.x * state[0])
    train_op = Acc(lib.SGD(1.0), 2).minimize(loss)
    with tf.control_dependencies([train_op]):
      carried = state.assign(state + self.x)
      iterated = state.assign(tf.tanh(state), name="iterate")
    self.assertEqual(self.train(carried, [2], [4]), -(2 * 1 + 4 * 3) / 2)
    with self.assertRaisesRegex(ValueError, "`iterate`.*on_update"):
      self.train(iterated, [1])

  def test_a_step_that_is_only_a_seed_may_count_micro_batches(self):
    self.start()
    step = tf.Variable(0, False)
    noise = tf.random.stateless_uniform([], [step, 0])
    loss = mean(self.w, self.x * tf.sign(noise + 1))
    train_op = Acc(lib.SGD(1.0), 2).minimize(loss)
    self.assertEqual(self.train([train_op, step.assign_add(1)], [1], [3]), -2)

  @in_main_modes
  def test_a_callable_rate_that_counts_micro_batches(self, *mode):
    self.start(*mode)
    step = tf.Variable(0, False)
    inner = lib.SGD(lambda: 0.5 ** tf.to_float(step))
    train_op = Acc(inner, 2).minimize(mean(self.w, self.x))
    with self.assertRaisesRegex(ValueError, "schedule that reads it"):
      self.train([train_op, step.assign_add(1)], [1])

  def test_a_callable_rate_in_a_function_of_eager_variables(self):
    if lib.IS_TF1:
      self.skipTest("1.15 has no hook at the end of a trace.")
    w, step = tf.Variable(0.0), tf.Variable(0)
    opt = Acc(lib.SGD(tf.train.exponential_decay(1.0, step, 1, 0.5)), 2)

    def train(x):
      opt.minimize(lambda: mean(w, x), var_list=[w])
      step.assign_add(1)

    with self.assertRaisesRegex(ValueError, "schedule that reads it"):
      tf.function(train, autograph=False)(tf.ones([2]))

  def test_state_that_an_inner_function_advances(self):
    self.start()
    baseline, seen = tf.Variable(0.0, False), tf.Variable(0.0, False)

    def train_with(variable):
      @tf.function(autograph=False)
      def center(x):
        centered = x - baseline
        variable.assign_add(tf.reduce_sum(x), name="advance")
        return centered

      loss = mean(self.w, center(self.x))
      return self.train(Acc(lib.SGD(1.0), 2).minimize(loss), [1], [3])

    self.assertEqual(train_with(seen), -2)
    with self.assertRaisesRegex(ValueError, "`advance`.*on_update"):
      train_with(baseline)

  @in_main_modes
  def test_writes_that_leave_the_update_exact_are_taken(self, *mode):
    self.start(*mode, size=2)
    logged, rate = tf.Variable(0.0, False), tf.Variable(1.0, False)
    table, cursor = tf.Variable([0.0, 1.0], False), tf.Variable(0, False)
    rnn_state = tf.Variable(tf.ones([3, 2, 1]), False)
    factors = tf.ones([9, 1])[cursor] * table[1]
    loss = mean(self.w, self.x * factors * rnn_state[0, :, 0])
    opt = Acc(lib.SGD(rate), 2, on_update=lambda: logged.assign(0.0))
    with tf.control_dependencies([opt.minimize(loss)]):
      writes = [
        logged.assign_add(loss),
        rate.assign(tf.placeholder_with_default(1.0, None)),
        table[0].assign(0.0),
        cursor.assign_add(2),
        rnn_state.assign(rnn_state + 0 * self.x[:, None]),
      ]
    self.assertEqual(self.train(writes, [1, 1], [3, 3]), -2)

  def test_noise_on_the_gradients(self):
    self.start()
    (gradient,) = tf.gradients(mean(self.w, self.x), self.w)
    pairs = [(gradient + tf.random.normal([], stddev=0.1), self.w)]
    with self.assertRaisesRegex(ValueError, "adds noise.*`transform`"):
      Acc(lib.SGD(1.0), 2).apply_gradients(pairs)


if __name__ == "__main__":
  tf.test.main()
