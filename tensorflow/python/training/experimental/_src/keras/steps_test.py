"""Enabling and disabling, the memory budget, and batch norm."""

import copy
import functools
import threading
from unittest import mock

import tensorflow as tf

from ... import keras_api
from ..microbatching import splitting
from ..testing import keras_testlib as lib

X, Y = lib.normal(7, 3), lib.normal(7, 2, seed=1)


def split(model):
  return keras_api.enable_microbatching(model, 3)


class RecomputationTest(lib.TestCase):
  @lib.each_keras
  def test_a_budget(self, keras):
    def count(budget, size=7):
      model = keras_api.enable_recomputation(
        lib.deep(keras), memory_budget=budget
      )
      return lib.recomputed(lib.step_graph(model, size))[0]

    self.assertEqual(count(10**6), 0)
    with self.assertRaisesRegex(ValueError, "do not fit in a `memory_budget`"):
      count(10)
    with lib.warnings() as given:
      self.assertGreater(count(10**6, None), 0)
    self.assertIn("`memory_budget` cannot be checked", " ".join(given))


class BatchNormTest(lib.TestCase):
  @lib.each_keras
  def test_each_micro_batch_is_normalised_by_itself(self, keras):
    def make():
      keras.utils.set_random_seed(1)
      return lib.compiled(
        lib.dense(keras, keras.layers.BatchNormalization()), keras
      )

    want = make()
    with tf.GradientTape() as tape:
      parts = [want(X[i : i + 4], training=True) for i in (0, 4)]
      loss = tf.reduce_mean(tf.square(tf.concat(parts, 0) - Y))
    gradients = tape.gradient(loss, want.trainable_weights)
    got = keras_api.enable_microbatching(
      make(), 4, batch_norm="per_micro_batch"
    )
    self.assertAllClose(got.train_on_batch(X, Y), loss)
    for w, before, g in zip(
      got.trainable_weights, want.trainable_weights, gradients
    ):
      self.assertAllClose(w.numpy(), before.numpy() - 0.1 * g)


class StepsTest(lib.TestCase):
  @lib.each_keras
  def test_at_any_time_and_in_any_order(self, keras):
    def largest(call):
      """Returns the size of the micro-batches of a newly traced step."""
      with mock.patch.object(splitting, "run", wraps=splitting.run) as spy:
        call(X, Y)
      return spy.call_args[0][2].micro_size if spy.called else len(X)

    model = lib.dense(keras)
    self.assertIs(split(model), model)
    lib.compiled(model, keras)
    self.assertEqual(largest(model.train_on_batch), 3)
    self.assertEqual(largest(model.test_on_batch), 3)
    keras_api.enable_microbatching(keras_api.enable_recomputation(model), 2)
    self.assertEqual(largest(model.train_on_batch), 2)
    self.assertIs(keras_api.disable(keras_api.disable(model)), model)
    self.assertEqual(largest(model.train_on_batch), 7)
    self.assertEqual(largest(model.test_on_batch), 7)
    self.assertNoCommonElements(vars(model), ["train_step", "test_step"])

  @lib.each_keras
  def test_a_users_wrapper_around_the_step_stays(self, keras):
    model = split(lib.compiled(lib.dense(keras), keras))
    inner = model.train_step
    model.train_step = functools.wraps(inner)(
      lambda data: inner((data[0], data[1] + 5))
    )
    want = model.test_on_batch(X, Y + 5)
    keras_api.enable_recomputation(model).reset_metrics()
    self.assertAllClose(model.train_on_batch(X, Y), want)

  @lib.each_keras
  def test_a_deep_copy_does_not_train_the_original(self, keras):
    layer = keras.layers.Dense(2, kernel_initializer="zeros")
    original = split(keras.Sequential([layer]))
    twin = lib.compiled(copy.deepcopy(original), keras)
    lib.compiled(original, keras)(X)
    twin.train_on_batch(X, Y)
    self.assertFalse(original.get_weights()[0].any())
    self.assertAllClose(twin.get_weights()[0], 0.1 * X.T @ Y / len(X))
    self.assertIsNotNone(twin.train_function)

  @lib.each_keras
  def test_bad_arguments(self, keras):
    model = lib.dense(keras)
    for message, call in [
      ("must be a Keras model", lambda: split(keras.layers.Dense(1))),
      ("must be a Keras model", lambda: keras_api.disable(None)),
      (
        "`micro_batch_size` must",
        lambda: keras_api.enable_microbatching(model, 0),
      ),
      (
        "`batch_norm` must",
        lambda: keras_api.enable_microbatching(model, 1, batch_norm=True),
      ),
      (
        "`memory_budget` must",
        lambda: keras_api.enable_recomputation(model, memory_budget="1G"),
      ),
    ]:
      with self.assertRaisesRegex(ValueError, message):
        call()
    with tf.Graph().as_default():
      with self.assertRaisesRegex(ValueError, "needs eager execution"):
        split(model)
    self.assertNotIn("train_step", vars(model))


class PatchesTest(lib.TestCase):
  @lib.each_keras
  def test_no_patch_outlives_a_trace_or_reaches_another_thread(self, keras):
    mse, seen = keras.losses.MeanSquaredError(), []

    def other_thread():
      w = tf.Variable(2.0)
      with tf.GradientTape() as tape:
        loss = mse([[0.0]], [[w * 1]])
      seen.append(float(tape.gradient(loss, w)))

    def loss(y, predicted):
      thread = threading.Thread(target=other_thread)
      thread.start()
      thread.join()
      raise ValueError("in the trace")

    def state():
      return [keras.layers.BatchNormalization.call, tf.GradientTape.gradient]

    model = keras_api.enable_recomputation(lib.dense(keras))
    keras_api.enable_microbatching(model, 3, batch_norm="per_micro_batch")
    model.compile("sgd", loss)
    before = state()
    with self.assertRaisesRegex(ValueError, "in the trace"):
      lib.step_graph(model)
    self.assertEqual(seen, [4.0])
    self.assertEqual(state(), before)


if __name__ == "__main__":
  tf.test.main()
