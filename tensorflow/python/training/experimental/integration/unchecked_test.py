"""`microbatch_gradients` with `exact=False`, which calls `loss_fn` twice."""

import functools
import importlib.util
import unittest

from absl.testing import parameterized
import numpy as np
import tensorflow.compat.v1 as tf

from .. import precision_config
from .._src.testing import training_testlib as lib
from ..accumulating_optimizer import AccumulatingOptimizer
from ..batch_norm import batch_normalization
from ..master_weights import float32_master_getter
from ..microbatch import microbatch_gradients

if lib.IS_TF1:
  import tf_slim as slim
  from tf_slim.nets import resnet_v1

lib.use_two_cpus()
unchecked_gradients = functools.partial(microbatch_gradients, exact=False)
in_all_modes = parameterized.named_parameters(lib.MODES)
with_slim = unittest.skipUnless(
  lib.IS_TF1, "tf-slim cannot load its layers from 2.15 on."
)
in_main_modes = parameterized.named_parameters(lib.MAIN_MODES)
IMAGES = np.random.RandomState(0).randn(4, 8, 8, 3).astype(np.float32)


def resnet_loss(images):
  blocks = [resnet_v1.resnet_v1_block("block", 2, num_units=1, stride=2)]
  logits, _ = resnet_v1.resnet_v1(images, blocks, 2, True, scope="net")
  tf.losses.add_loss(tf.reduce_mean(tf.square(logits - 1)))
  return tf.losses.get_total_loss()


def set_weights(session):
  random = np.random.RandomState(0)
  for variable in tf.trainable_variables():
    variable.load(random.randn(*variable.shape.as_list()) / 2, session)


class UncheckedTest(lib.TestCase):
  @in_main_modes
  def test_a_list_that_grows_is_refused_by_name(self, *mode):
    def loss_fn(x):
      penalties.append(tf.square(w, "penalty"))
      return tf.reduce_mean(w * x) + tf.add_n(penalties)

    with lib.graph(*mode), self.assertRaisesRegex(ValueError, "call's penalty"):
      w, penalties = tf.Variable(3.0), []
      unchecked_gradients(loss_fn, tf.ones([4]), 2)

  @in_main_modes
  def test_a_tensor_may_be_cached(self, *mode):
    def loss_fn(x):
      if not cache:
        cache.append(tf.square(w))
      return tf.reduce_mean(w * x) + cache[0]

    with lib.graph(*mode):
      w, cache = tf.Variable(3.0), []
      _, [(gradient, _)], _ = unchecked_gradients(loss_fn, tf.ones([4]), 2)
      with lib.start() as session:
        self.assertEqual(session.run(gradient), 7)

  @parameterized.product(mode=[(False, False), (True, True)], fed=[False, True])
  def test_a_keras_batch_norm_moves(self, mode, fed):
    apart = importlib.util.find_spec("tf_keras")
    keras = importlib.import_module("tf_keras") if apart else tf.keras
    with lib.graph(*mode), lib.warnings() as logged:
      layer = keras.layers.BatchNormalization(momentum=0.5)
      training = tf.placeholder_with_default(True, []) if fed else True
      loss, _, _ = unchecked_gradients(
        lambda x: tf.reduce_mean(layer(x, training=training) * x),
        tf.constant([[4.0], [6.0], [4.0], [6.0]]),
        2,
      )
      with lib.start() as session:
        session.run(loss)
        self.assertEqual(session.run(layer.moving_mean), [3.75])
    self.assertEmpty(logged)

  def test_other_writes_and_a_trained_weight_get_warnings(self):
    def loss_fn(x):
      count.assign_add(1)
      return tf.reduce_mean(w * x), tf.reduce_mean(tf.cast(w * x > 0, "float"))

    with lib.graph(), lib.warnings() as logged:
      w, count = tf.Variable(1.0, name="w"), tf.Variable(0, False, name="count")
      unchecked_gradients(loss_fn, tf.ones([4]), 2)
    self.assertRegex(" ".join(logged), "writes count:0.*depends on w:0")

  @in_main_modes
  @with_slim
  def test_the_resnet_of_slim(self, *mode):
    results = []
    for split in False, True:
      with lib.graph(*mode), slim.arg_scope(resnet_v1.resnet_arg_scope(0.1)):
        sgd = lib.SGD(0.1)
        # Equal halves have the whole batch's statistics.
        images = tf.constant(np.concatenate([IMAGES, IMAGES[::-1]]))
        if split:
          pairs = unchecked_gradients(resnet_loss, images, 4)[1]
        else:
          pairs = sgd.compute_gradients(resnet_loss(images))
        train_op = sgd.apply_gradients(pairs)
        with lib.start() as session:
          set_weights(session)
          session.run(train_op)
          results.append(lib.values(session, tf.trainable_variables()))
          means = session.run(tf.global_variables(".*moving_mean"))
    self.assertSameValues(*results, 1e-4)
    self.assertTrue(all(mean.any() for mean in means))

  @with_slim
  def test_our_batch_norm_as_the_normalizer_of_slim(self):
    results = []
    for ours in False, True:
      with lib.graph():
        opt = AccumulatingOptimizer(lib.SGD(0.1), 1)
        if ours:
          normalizer = batch_normalization
          options = dict(
            optimizer=opt, training=True, name="BatchNorm", momentum=0.5
          )
        else:
          normalizer = slim.batch_norm
          options = dict(decay=0.5, scale=True, fused=False)
        with slim.arg_scope(
          [slim.conv2d], normalizer_fn=normalizer, normalizer_params=options
        ):
          loss = tf.reduce_mean(slim.repeat(IMAGES, 2, slim.conv2d, 2, 3))
        runs = [opt.minimize(loss), tf.get_collection(tf.GraphKeys.UPDATE_OPS)]
        with lib.start() as session:
          set_weights(session)
          session.run(runs[1]), session.run(runs[0])
          results.append(lib.values(session))
    self.assertSameValues(*results)

  @parameterized.named_parameters(lib.MODES)
  @unittest.skipIf(lib.IS_TF1, "1.15 has no float16 rewrite for the CPU.")
  def test_under_the_float16_rewrite(self, *mode):
    config = precision_config.mixed_precision_config(device="CPU")
    with lib.graph(*mode):
      batch, model = lib.placeholders(), lib.weights()
      _, pairs, _ = microbatch_gradients(
        lambda b: lib.mean_loss(b, model), batch, 4
      )
      want = tf.gradients(lib.mean_loss(batch, model), model["kernel"])[0]
      feed = {batch: lib.examples(12)}
      with lib.start(graph_options=config.graph_options) as session:
        got = session.run(pairs[0][0], feed)
      with lib.start() as session:
        want = session.run(want, feed)
    self.assertBetween(np.abs(got - want).max(), 1e-6, 1e-2)

  @in_main_modes
  def test_a_list_of_the_variables_themselves_is_refused(self, *mode):
    def loss_fn(x):
      listed.append(w)
      return tf.reduce_mean(w * x) + tf.reduce_sum(tf.square(tf.stack(listed)))

    with lib.graph(*mode), self.assertRaisesRegex(ValueError, "had 2 inputs"):
      w, listed = tf.Variable(3.0), []
      unchecked_gradients(loss_fn, tf.ones([4]), 2)

  @parameterized.parameters((False, False, 7), (True, True, 1))
  def test_a_float16_layer(self, resource, v2, want):
    def loss_fn(x):
      with tf.variable_scope("model", custom_getter=float32_master_getter):
        y = lib.stock_layers().dense(
          x,
          1,
          use_bias=False,
          kernel_initializer=tf.constant_initializer(3),
          kernel_regularizer=None if v2 else lambda k: tf.reduce_sum(k * k),
        )
      penalty = tf.cast(tf.losses.get_regularization_loss(), tf.float32)
      return tf.reduce_mean(tf.cast(y, tf.float32)) + penalty

    with lib.graph(resource, v2):
      _, pairs, _ = unchecked_gradients(loss_fn, tf.ones([4, 1], "half"), 2)
      with lib.start() as session:
        self.assertEqual(session.run(pairs[0][0]), want)

  @in_all_modes
  def test_update_ops_run_once_per_micro_batch(self, *mode):
    def loss_fn(x):
      y = lib.stock_layers().batch_normalization(x, momentum=0.5, training=True)
      return tf.reduce_mean(tf.sin(y))

    with lib.graph(*mode):
      x = tf.constant([[0.0], [2], [3], [5], [8]])
      loss, _, _ = unchecked_gradients(loss_fn, x, 2)
      self.assertEmpty(tf.get_collection(tf.GraphKeys.UPDATE_OPS))
      (mean,) = tf.global_variables(".*moving_mean")
      with lib.start() as session:
        session.run(loss)
        self.assertEqual(session.run(mean), [1 / 8 + 4 / 4 + 8 / 2])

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
        unchecked_gradients(loss_fn, tf.ones([4]), 2)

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
      _, [(gradient, _)], _ = unchecked_gradients(loss_fn, x, 2)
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
      loss, _, _ = unchecked_gradients(loss_fn, x, 2)
      with lib.start() as session:
        session.run(loss)
        self.assertEqual(session.run(layer.moving_mean), 1 / 8 + 4 / 4 + 8 / 2)

  @parameterized.parameters((12, 4), (9, None), (3, 3))
  def test_micro_batches_of_a_known_batch_have_a_static_size(self, size, want):
    def loss_fn(part):
      self.assertEqual(part["x"].shape.as_list(), [want, 3])
      return lib.mean_loss((part["x"], *part["rest"]), model)

    with lib.graph():
      model = lib.weights(partitioner=tf.fixed_size_partitioner(2))
      x, *rest = batch = lib.examples(size)
      result = unchecked_gradients(loss_fn, {"x": x, "rest": rest}, 4)
      got, want = result[0], lib.mean_loss(batch, model)
      self.assertAllClose(*self.enter(lib.start()).run([got, want]))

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
          unchecked_gradients(
            lambda x, more=more: (tf.reduce_mean(w * x), *more),
            x,
            2,
            has_aux=True,
          )

  def test_complex_gradients_are_refused(self):
    with lib.graph(), self.assertRaisesRegex(ValueError, "Complex.*two var"):
      z = tf.Variable(1 + 2j)
      unchecked_gradients(
        lambda x: tf.reduce_mean(tf.abs(z) * x), np.ones(4), 2
      )


if __name__ == "__main__":
  tf.test.main()
