"""`microbatch_gradients` against the whole batch."""

from unittest import mock

from absl.testing import parameterized
import numpy as np
import tensorflow.compat.v1 as tf
from tensorflow.python.eager import context

from ._src.analysis import rules
from ._src.testing import splitting_testlib
from ._src.testing import training_testlib as lib
from .accumulating_optimizer import AccumulatingOptimizer
from .loss_scale_optimizer import MixedPrecisionLossScaleOptimizer
from .microbatch import microbatch_gradients
from .recomputing_optimizer import RecomputingOptimizer

lib.use_two_cpus()

in_all_modes = parameterized.named_parameters(lib.MODES)


class MicrobatchTest(lib.TestCase):
  def check(self, result, whole_loss, feeds=(None,)):
    loss, pairs, _ = result
    want = tf.gradients(whole_loss, [v for _, v in pairs])
    got = [g for g, _ in pairs]
    self.assertEqual(list(map(type, got)), list(map(type, want)))
    got, want = (
      [first] + [tf.convert_to_tensor(g) for g in rest if g is not None]
      for first, rest in ((loss, got), (whole_loss, want))
    )
    with lib.start() as session:
      for feed in feeds:
        for pair in zip(*session.run([got, want], feed)):
          self.assertAllClose(*pair, rtol=1e-5, atol=1e-5)

  @in_all_modes
  def test_any_batch_size_dense_sparse_and_unused(self, *mode):
    with lib.graph(*mode):
      batch, model = lib.placeholders(), lib.weights()
      tf.Variable(1.0, name="unused")
      result = microbatch_gradients(lambda b: lib.mean_loss(b, model), batch, 4)
      feeds = [{batch: lib.examples(size)} for size in (12, 9, 4, 1)]
      self.check(result, lib.mean_loss(batch, model), feeds)
      with lib.start() as session:
        self.assertEqual(session.run(result[2], feeds[1]), 9)
        empty = session.run(result[::2], {batch: lib.examples(0)})
        self.assertEqual(empty, (0, 0))

  def test_weights_with_a_micro_batch_that_has_none(self):
    def loss_fn(part):
      x, mask = part
      count = tf.reduce_sum(mask)
      return tf.reduce_sum(tf.sin(w * x) * mask) / count, count

    with lib.graph():
      w = tf.Variable(0.5)
      batch = tf.range(6.0), tf.constant([1.0, 1, 0, 0, 0, 1])
      self.check(microbatch_gradients(loss_fn, batch, 2), loss_fn(batch)[0])

  @in_all_modes
  def test_variables_losses_and_tensors_from_outside(self, *mode):
    def loss_fn(x):
      with tf.variable_scope(None, "layer"):
        kernel = tf.get_variable("kernel", [3], regularizer=tf.nn.l2_loss)
      bias = tf.Variable(0.3, name="bias")
      tf.losses.add_loss(tf.reduce_mean(tf.sin(x * kernel * outside + bias)))
      return tf.losses.get_total_loss()

    with lib.graph(*mode):
      outside = tf.exp(tf.Variable(0.2))
      x = lib.examples(7)[0]
      result = microbatch_gradients(loss_fn, x, 2)
      _, kernel, bias = tf.trainable_variables()
      self.assertEmpty(tf.losses.get_losses())
      with tf.variable_scope(None, "layer") as scope:
        self.assertEqual(scope.name, "layer_1")
      whole = tf.reduce_mean(tf.sin(x * kernel * outside + bias))
      self.check(result, whole + tf.nn.l2_loss(kernel))

  @parameterized.named_parameters(lib.MAIN_MODES)
  def test_inside_a_window_with_scaling_and_recomputation(self, *mode):
    batches = [lib.examples(12, seed) for seed in range(2)]
    with lib.graph(*mode):
      want = lib.train(lambda: lib.SGD(0.1), batches)
    with lib.graph(*mode):
      batch, model = lib.placeholders(), lib.weights()
      opt = AccumulatingOptimizer(
        RecomputingOptimizer(lib.SGD(0.1)), 2, loss_scale="dynamic"
      )
      _, pairs, weight = microbatch_gradients(
        lambda part: lib.mean_loss(part, model), batch, 2, optimizer=opt
      )
      step = tf.train.get_or_create_global_step()
      train_op = opt.apply_gradients(pairs, step, weight=weight)
      with lib.start() as session:
        for part in [p for each in batches for p in lib.cut(each, [5, 7])]:
          session.run(train_op, {batch: part})
        self.assertSameValues(lib.values(session), want)

  def test_the_scale_reaches_each_micro_batch(self):
    def loss_fn(x):
      return tf.cast(tf.cast(w * x[0], tf.float16), tf.float32) * 2.0**-30

    with lib.graph():
      w = tf.Variable(1.0)
      opt = MixedPrecisionLossScaleOptimizer(lib.SGD(1.0), 2.0**20)
      found = [
        microbatch_gradients(loss_fn, tf.ones([2]), 1, [w], optimizer=each)[1]
        for each in (None, opt)
      ]
      with lib.start() as session:
        self.assertEqual(session.run([p[0][0] for p in found]), [0, 2.0**-30])

  @parameterized.named_parameters(lib.MAIN_MODES)
  def test_a_penalty_that_each_call_collects_counts_once(self, *mode):
    def loss_fn(x):
      tf.add_to_collection(tf.GraphKeys.REGULARIZATION_LOSSES, w * w)
      tf.losses.add_loss(tf.reduce_mean(w * x))
      return tf.losses.get_total_loss()

    with lib.graph(*mode):
      w = tf.Variable(1.0)
      self.check(microbatch_gradients(loss_fn, tf.ones([4]), 2), w * w + w)

  def test_summaries_are_dropped_with_a_warning(self):
    def loss_fn(x):
      tf.summary.scalar("largest", tf.reduce_max(x))
      return tf.reduce_mean(w * x)

    with lib.graph(), self.assertLogs("absl", "WARNING") as logs:
      w = tf.Variable(1.0)
      microbatch_gradients(loss_fn, tf.ones([4]), 2)
      self.assertIsNone(tf.summary.merge_all())
    self.assertRegex(logs.output[0], "Summaries made in `loss_fn`")

  @parameterized.named_parameters(
    (f"{name}_exact_{exact}", exact, *mode)
    for name, *mode in lib.MAIN_MODES
    for exact in (True, False)
  )
  def test_aux_and_a_fed_size(self, exact, *mode):
    def loss_fn(part):
      x, mask = part
      count = tf.reduce_sum(mask)
      mean = tf.reduce_sum(w * x * mask) / count
      rows = {"ids": tf.cast(x, tf.int32), "text": tf.as_string(mask > 0)}
      return (mean, count), (
        mean * 2,
        tf.size(x),
        rows,
        x[:, None] * [1.0, 2.0],
      )

    with lib.graph(*mode):
      w, size = tf.Variable(1.0), tf.placeholder(tf.int32, [])
      x, mask = np.float32([[1, 2, 3, 4, 8], [1, 1, 0, 0, 1]])
      *_, weight, aux = microbatch_gradients(
        loss_fn, (x, mask), size, has_aux=True, exact=exact
      )
      with lib.start() as session:
        weight, (twice, sizes, rows, pairs) = session.run(
          [weight, aux], {size: 2}
        )
        with self.assertRaisesRegex(tf.errors.OpError, "of at least 1"):
          session.run(aux, {size: 0})
    # With `exact=False`, `tf.size` sees a micro-batch, and is then averaged.
    want_size = 5 if exact else 5 / 3
    self.assertAllClose([weight, twice, sizes], [3, 22 / 3, want_size])
    self.assertAllEqual(rows["ids"], np.int32(x))
    self.assertEqual(rows["text"].tolist()[1:3], [b"true", b"false"])
    self.assertAllEqual(pairs, np.outer(x, [1, 2]))

  @parameterized.named_parameters(lib.MAIN_MODES)
  def test_sums_masked_means_and_coupled_losses(self, *mode):
    def masked_mean(y, mask):
      return tf.reduce_sum(y * mask) / tf.reduce_sum(mask)

    def contrastive(y, mask):
      scores = tf.nn.log_softmax(y[:, None] * y)
      return -tf.reduce_mean(tf.linalg.diag_part(scores))

    batch = tuple(np.float32([[4, 0, 1, 2], [1, 0, 1, 1]]))
    for loss_fn, want in [
      (lambda y, _: tf.reduce_sum(y), 7),
      (masked_mean, 7 / 3),
      (lambda y, mask: masked_mean(y, mask) + tf.reduce_mean(y), 7 / 3 + 7 / 4),
      (lambda y, _: tf.math.reduce_variance(y), 2 * batch[0].var()),
      (contrastive, None),
    ]:
      with lib.graph(*mode):
        w = tf.Variable(1.0)

        def compute(part, w=w, loss_fn=loss_fn):
          return loss_fn(w * part[0], part[1])

        result = microbatch_gradients(compute, batch, 2)
        self.check(result, compute(batch))
        if want is not None:
          self.assertAllClose(
            self.enter(lib.start()).run(result[1][0][0]), want
          )

  def test_a_batch_of_weight_0_adds_nothing(self):
    def loss_fn(mask):
      count = tf.reduce_sum(mask)
      return tf.reduce_sum(w * mask) / count, count

    with lib.graph():
      w = tf.Variable(1.0)
      loss, [(gradient, _)], weight = microbatch_gradients(
        loss_fn, tf.zeros([4]), 2
      )
      self.assertEqual(
        self.enter(lib.start()).run([loss, gradient, weight]), [0, 0, 0]
      )

  @parameterized.product(
    mode=[m[1:] for m in lib.MODES], is_cached=[False, True]
  )
  def test_updates_run_once_and_after_the_reads_before_them(
    self, mode, is_cached
  ):
    def loss_fn(x):
      options = {"caching_device": lib.CPUS[0]} if is_cached else {}
      mean = tf.Variable(1.0, False, name="mean", **options)
      y = tf.Variable(1.0, name="w") * x * mean
      loss = tf.sqrt(tf.reduce_sum(y))
      tf.add_to_collection(
        tf.GraphKeys.UPDATE_OPS, mean.assign(tf.reduce_max(x))
      )
      return loss

    with lib.graph(*mode):
      _, [(gradient, _)], _ = microbatch_gradients(
        loss_fn, np.float32([1, 4, 4]), 2
      )
      self.assertEmpty(tf.get_collection(tf.GraphKeys.UPDATE_OPS))
      with lib.start() as session:
        self.assertAllClose([session.run(gradient) for _ in "ab"], [1.5, 3])

  @in_all_modes
  def test_a_use_that_waits_for_a_write_sees_it(self, *mode):
    def loss_fn(x):
      with tf.control_dependencies([center.assign(tf.reduce_mean(x))]):
        return tf.reduce_mean(w * x) / center

    with lib.graph(*mode):
      w, center = tf.Variable(1.0), tf.Variable(1.0, False)
      _, [(gradient, _)], _ = microbatch_gradients(
        loss_fn, np.float32([1, 2, 6]), 2
      )
      self.assertAllClose(self.enter(lib.start()).run(gradient), 1)

  def test_an_earlier_op_that_the_function_waits_for_runs(self):
    def loss_fn(x):
      with tf.control_dependencies([increment]):
        return tf.reduce_mean(w * x * count.read_value())

    with lib.graph():
      w, count = tf.Variable(1.0), tf.Variable(1.0, False)
      increment = count.assign_add(1.0)
      loss, _, _ = microbatch_gradients(loss_fn, tf.ones([4]), 2)
      with lib.start() as session:
        self.assertEqual([session.run(loss) for _ in "ab"], [2, 3])

  @in_all_modes
  def test_a_write_and_an_assertion_in_a_cond_run(self, *mode):
    def loss_fn(x):
      loss = tf.reduce_mean(w * x)
      update = tf.cond(
        loss > 0, lambda: tf.identity(count.assign_add(1)), lambda: 0
      )
      tf.add_to_collection(tf.GraphKeys.UPDATE_OPS, update)
      with tf.control_dependencies(
        [tf.assert_less(loss, 2.0, message="planted")]
      ):
        return tf.identity(loss)

    if mode == (False, True):
      self.skipTest("Control flow v2 cannot write a reference variable.")
    with lib.graph(*mode):
      w, count = tf.Variable(1.0), tf.Variable(0, False)
      x = tf.placeholder(tf.float32, [None])
      _, [(gradient, _)], _ = microbatch_gradients(loss_fn, x, 2)
      with lib.start() as session:
        session.run(gradient, {x: [1, 1, 1]})
        self.assertEqual(session.run(count), 1)
        with self.assertRaisesRegex(tf.errors.InvalidArgumentError, "planted"):
          session.run(gradient, {x: [9, 1, 1]})

  def test_a_metric_that_nothing_updates_gets_a_warning(self):
    def loss_fn(x):
      tf.metrics.mean(x, updates_collections=["mine"])
      return tf.reduce_mean(w * x)

    with lib.graph(), lib.warnings() as messages:
      w = tf.Variable(1.0)
      microbatch_gradients(loss_fn, tf.ones([4]), 2)
    self.assertIn("nothing runs it", " ".join(messages))

  def test_a_static_batch_of_no_examples(self):
    with lib.graph():
      w = tf.Variable(1.0)
      loss, [(gradient, _)], _ = microbatch_gradients(
        lambda x: tf.reduce_sum(w * x), tf.zeros([0]), 3
      )
      self.assertEqual(self.enter(lib.start()).run([loss, gradient]), [0, 0])

  def test_a_placeholder_that_the_function_makes_can_be_fed(self):
    def loss_fn(x):
      rate = tf.placeholder_with_default(1.0, [], "rate")
      return tf.reduce_mean(w * x * rate)

    with lib.graph():
      w = tf.Variable(1.0)
      loss, _, _ = microbatch_gradients(loss_fn, tf.ones([4]), 2)
      self.assertEqual(self.enter(lib.start()).run(loss, {"rate:0": 3}), 3)

  @parameterized.named_parameters(lib.MAIN_MODES)
  def test_batch_norm_is_refused_with_a_remedy_that_works(self, *mode):
    def loss_fn(x):
      for _ in range(3):
        x = lib.stock_layers().dense(x, 4)
        x = lib.stock_layers().batch_normalization(x, training=True)
      return tf.reduce_mean(tf.sin(x))

    message = "batch_normalization/moments/mean` .Mean. combines.*exact=False"
    with lib.graph(*mode), self.assertRaisesRegex(ValueError, message):
      microbatch_gradients(loss_fn, lib.examples(8)[0], 4)
    with lib.graph(*mode):
      loss, _, _ = microbatch_gradients(
        loss_fn, lib.examples(8)[0], 4, exact=False
      )
      self.assertBetween(self.enter(lib.start()).run(loss), -1, 1)

  def test_an_op_with_no_rule_is_not_trusted_unless_it_is_listed(self):
    def loss_fn(x):
      for kernel in kernels:
        x = tf.tanh(tf.matmul(x, kernel))
      return tf.reduce_mean(x)

    self.enter(mock.patch.dict(rules.RULES))
    del rules.RULES["Tanh"], rules.RULES["TanhGrad"]
    with lib.graph():
      kernels = [tf.Variable(lib.examples(3, seed)[0]) for seed in range(5)]
      x = lib.examples(7)[0]
      with self.assertRaisesRegex(ValueError, r'assume_per_example=\["Tanh"\]'):
        microbatch_gradients(loss_fn, x, 2)
      with splitting_testlib.plans() as plans:
        result = microbatch_gradients(
          loss_fn, x, 2, assume_per_example=["Tanh"]
        )
      self.assertEqual(splitting_testlib.count_passes(plans[0]), 1)
      self.check(result, loss_fn(x))
      for bad in "Tanh", [tf.tanh], ["EagerPyFunc"]:
        with self.assertRaisesRegex(ValueError, "`assume_per_example`"):
          microbatch_gradients(loss_fn, x, 2, assume_per_example=bad)

  def test_the_log_says_once_how_many_passes_there_are_and_why(self):
    def loss_fn(x):
      return tf.sqrt(tf.reduce_sum(tf.exp(w * x), name="total"))

    with lib.graph(), self.assertLogs("tensorflow", "INFO") as logs:
      w, x = tf.Variable(np.ones(64, "f")), tf.ones([4, 64])
      microbatch_gradients(loss_fn, x, 2)
      for _ in range(2):
        microbatch_gradients(lambda x: tf.reduce_mean(w * x), x, 2)
    self.assertLen(logs.output, 2)
    self.assertRegex(logs.output[0], "two passes, since the op `total` .Sum.")
    self.assertIn("one pass", logs.output[1])

  def test_a_trained_v1_loop_outside_is_refused(self):
    with lib.graph(False, False):
      w = tf.Variable(1.0)
      _, batch = tf.while_loop(
        lambda i, _: i < 2, lambda i, h: (i + 1, h * w), (0, tf.ones([4]))
      )
      with self.assertRaisesRegex(
        ValueError, "outside `loss_fn`.* Build it in"
      ):
        microbatch_gradients(tf.reduce_mean, batch, 2)

  def test_bad_input(self):
    with lib.graph():
      w, x = tf.Variable(1.0), tf.ones([4])

      def loss_fn(part):
        return tf.reduce_mean(w * tf.nest.flatten(part)[0])

      sparse = tf.SparseTensor([[0]], [1.0], [4])
      for message, arguments in [
        (
          r"share their first dimension, got \[4, 3\]",
          (loss_fn, (x, x[1:]), 2),
        ),
        ("holds a scalar", (loss_fn, (x, 1.0), 2)),
        ("nest of dense tensors", (loss_fn, sparse, 2)),
        ("at least one tensor", (loss_fn, {}, 2)),
        ("`micro_batch_size`", (loss_fn, x, 0)),
        ("`micro_batch_size`", (loss_fn, x, tf.constant(2.0))),
        ("`loss_fn` must be a function", (x, x, 2)),
        ("must return a scalar loss", (lambda part: w * part, x, 2)),
        ("No gradients provided", (tf.reduce_mean, x, 2)),
      ]:
        with self.assertRaisesRegex(ValueError, message):
          microbatch_gradients(*arguments)
      unknown = tf.placeholder(tf.float32, [None])
      loss, _, _ = microbatch_gradients(loss_fn, (x, unknown), 2)
      with lib.start() as session:
        with self.assertRaisesRegex(tf.errors.OpError, r"first dim.*\[4 1\]"):
          session.run(loss, {unknown: np.ones(1)})
    with context.eager_mode(), self.assertRaisesRegex(ValueError, "a Session"):
      microbatch_gradients(loss_fn, [1.0], 1)


if __name__ == "__main__":
  tf.test.main()
