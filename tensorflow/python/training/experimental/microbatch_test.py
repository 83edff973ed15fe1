"""`microbatch_gradients` against the whole batch."""

from absl.testing import parameterized
import numpy as np
import tensorflow.compat.v1 as tf
from tensorflow.python.eager import context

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

  @parameterized.parameters((12, 4), (9, None), (3, 3))
  def test_micro_batches_of_a_known_batch_have_a_static_size(self, size, want):
    def loss_fn(part):
      self.assertEqual(part["x"].shape.as_list(), [want, 3])
      return lib.mean_loss((part["x"], *part["rest"]), model)

    with lib.graph():
      model = lib.weights(partitioner=tf.fixed_size_partitioner(2))
      x, *rest = batch = lib.examples(size)
      result = microbatch_gradients(loss_fn, {"x": x, "rest": rest}, 4)
      self.check(result, lib.mean_loss(batch, model))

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

  @in_all_modes
  def test_update_ops_run_once_per_micro_batch(self, *mode):
    def loss_fn(x):
      y = lib.stock_layers().batch_normalization(x, momentum=0.5, training=True)
      return tf.reduce_mean(tf.sin(y))

    with lib.graph(*mode):
      x = tf.constant([[0.0], [2], [3], [5], [8]])
      loss, _, _ = microbatch_gradients(loss_fn, x, 2)
      self.assertEmpty(tf.get_collection(tf.GraphKeys.UPDATE_OPS))
      (mean,) = tf.global_variables(".*moving_mean")
      with lib.start() as session:
        session.run(loss)
        self.assertEqual(session.run(mean), [1 / 8 + 4 / 4 + 8 / 2])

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

  @parameterized.named_parameters(lib.MAIN_MODES)
  def test_calls_that_differ_are_refused(self, *mode):
    def penalty_once(x):
      if not tf.get_variable_scope().reuse:
        tf.losses.add_loss(w * w)
      tf.losses.add_loss(tf.reduce_mean(w * x))
      return tf.losses.get_total_loss()

    def remembering(x):
      kept.append(tf.reduce_mean(w * x))
      return tf.add_n(kept)

    def another_frozen_variable(x):
      return tf.reduce_mean(w * x * frozen.pop())

    for loss_fn in penalty_once, remembering, another_frozen_variable:
      with lib.graph(*mode), self.assertRaisesRegex(ValueError, "built twice"):
        w, kept = tf.Variable(1.0), []
        frozen = [tf.Variable(2.0, trainable=False) for _ in range(2)]
        microbatch_gradients(loss_fn, tf.ones([4]), 2)

  @parameterized.parameters(
    (mode[1:], place) for mode in lib.MODES for place in ("cached", "remote")
  )
  def test_each_micro_batch_sees_the_last_ones_updates(self, mode, place):
    def loss_fn(x):
      options = {"caching_device": lib.CPUS[0]} if place == "cached" else {}
      with tf.device(lib.CPUS[1]):
        mean = tf.Variable(0.0, False, name="mean", **options)
        w = tf.Variable(1.0, name="w", **options)
      with tf.device(lib.CPUS[0]):
        moved = (mean + tf.reduce_mean(x)) / 2
      tf.add_to_collection(tf.GraphKeys.UPDATE_OPS, mean.assign(moved))
      return tf.reduce_mean(w * x)

    with lib.graph(*mode):
      x = tf.constant([0.0, 2, 3, 5, 8])
      _, [(gradient, _)], _ = microbatch_gradients(loss_fn, x, 2)
      (mean,) = tf.global_variables("mean")
      after = mean + 0
      with lib.start() as session:
        self.assertAllClose(session.run(gradient), 3.6)
        self.assertEqual(session.run(after), 1 / 8 + 4 / 4 + 8 / 2)

  def test_keras_updates_run_if_they_are_collected(self):
    def loss_fn(x):
      earlier = len(layer.updates)
      y = layer(x, training=True)
      for update in layer.updates[earlier:]:
        tf.add_to_collection(tf.GraphKeys.UPDATE_OPS, update)
      return tf.reduce_mean(tf.sin(y))

    if not hasattr(tf.keras.layers.Layer, "updates"):
      self.skipTest("Keras 3 layers have no `updates`.")
    with lib.graph():
      layer = tf.keras.layers.BatchNormalization(momentum=0.5)
      x = tf.constant([[0.0], [2], [3], [5], [8]])
      loss, _, _ = microbatch_gradients(loss_fn, x, 2)
      with lib.start() as session:
        session.run(loss)
        self.assertEqual(session.run(layer.moving_mean), 1 / 8 + 4 / 4 + 8 / 2)

  def test_summaries_are_dropped_with_a_warning(self):
    def loss_fn(x):
      tf.summary.scalar("largest", tf.reduce_max(x))
      return tf.reduce_mean(w * x)

    with lib.graph(), self.assertLogs("absl", "WARNING") as logs:
      w = tf.Variable(1.0)
      microbatch_gradients(loss_fn, tf.ones([4]), 2)
      self.assertIsNone(tf.summary.merge_all())
    self.assertRegex(logs.output[0], "Summaries made in `loss_fn`")

  @parameterized.named_parameters(lib.MAIN_MODES)
  def test_aux_and_a_fed_size(self, *mode):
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
        loss_fn, (x, mask), size, has_aux=True
      )
      with lib.start() as session:
        weight, (twice, sizes, rows, pairs) = session.run(
          [weight, aux], {size: 2}
        )
        with self.assertRaisesRegex(tf.errors.OpError, "of at least 1"):
          session.run(aux, {size: 0})
    self.assertAllClose([weight, twice, sizes], [3, 22 / 3, 5 / 3])
    self.assertAllEqual(rows["ids"], np.int32(x))
    self.assertEqual(rows["text"].tolist()[1:3], [b"true", b"false"])
    self.assertAllEqual(pairs, np.outer(x, [1, 2]))

  def test_bad_aux(self):
    with lib.graph():
      w, x = tf.Variable(1.0), tf.ones([4])
      for message, more in [
        ("must return .loss, aux.", ()),
        ("nest of dense tensors", (None,)),
        ("one row for each example", (tf.ones([3]),)),
        ("is a string", ("text",)),
      ]:
        with self.assertRaisesRegex(ValueError, message):
          microbatch_gradients(
            lambda x, more=more: (tf.reduce_mean(w * x), *more),
            x,
            2,
            has_aux=True,
          )

  def test_complex_gradients_are_refused(self):
    with lib.graph(), self.assertRaisesRegex(ValueError, "Complex.*two var"):
      z = tf.Variable(1 + 2j)
      microbatch_gradients(
        lambda x: tf.reduce_mean(tf.abs(z) * x), np.ones(4), 2
      )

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
        ("must return a scalar mean loss", (lambda part: w * part, x, 2)),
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
