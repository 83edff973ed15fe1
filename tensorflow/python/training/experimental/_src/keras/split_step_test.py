"""Micro-batched `fit` ends on the weights and the history of plain `fit`.

Each case returns a function that makes a compiled model, and `fit`'s arguments.
integration/keras_fit_test.py has many more cases.
"""

import numpy as np
import tensorflow as tf

from ... import keras_api
from ..testing import keras_testlib as lib


def a_masked_mean_written_by_hand(keras):
  def loss(y, logits):
    y = tf.cast(y, tf.int32)
    mask = tf.cast(y > 0, tf.float32)
    each = tf.nn.sparse_softmax_cross_entropy_with_logits(y, logits)
    return tf.reduce_sum(each * mask) / tf.reduce_sum(mask)

  x, y = lib.tokens()
  return lambda: lib.compiled(lib.tagger(keras), keras, loss), dict(x=x, y=y)


def a_train_step_that_clips_and_logs(keras):
  class Model(keras.Model):
    def __init__(self, *args, **kwargs):
      super().__init__(*args, **kwargs)
      self.tracker = keras.metrics.Mean(name="tracked")

    @tf.function
    def train_step(self, data):
      x, y = data
      with tf.GradientTape() as tape:
        errors = tf.reduce_sum(tf.square(self(x, training=True) - y), 1)
        loss = tf.nn.compute_average_loss(errors, global_batch_size=7)
        loss += 0.1 * tf.nn.l2_loss(self.trainable_variables[0])
      gradients = tape.gradient(loss, self.trainable_variables)
      gradients, norm = tf.clip_by_global_norm(gradients, 0.5)
      self.optimizer.apply_gradients(zip(gradients, self.trainable_variables))
      self.tracker.update_state(loss)
      return {"loss": loss, "norm": norm, "tracked": self.tracker.result()}

  return lambda: lib.compiled(lib.dense(keras, cls=Model), keras, None), {}


class SplitStepTest(lib.TestCase):
  @lib.each_keras_and(
    [a_masked_mean_written_by_hand, a_train_step_that_clips_and_logs]
  )
  def test_equals_plain_fit(self, keras, case):
    def split(model):
      return keras_api.enable_microbatching(model, 3)

    make, arguments = case(keras)
    self.assertFitsAlike(keras, make, split, **arguments)

  @lib.each_keras
  def test_each_micro_batch_draws_its_own_dropout_mask(self, keras):
    keras.utils.set_random_seed(1)
    x = keras.Input([64])
    layer = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
    model = keras.Model(x, layer(keras.layers.Dropout(0.5)(x)))
    model.compile(keras.optimizers.SGD(-2.0), lambda y, predicted: predicted)
    keras_api.enable_microbatching(model, 1)
    model.train_on_batch(np.ones([4, 64]), np.ones([4, 1]))
    # How often each input was kept. Equal masks would give only 0 and 4.
    self.assertContainsSubset([1, 2, 3], model.get_weights()[0].ravel())


class RefusalTest(lib.TestCase):
  def assertRefused(self, message, model, compile_options=(), **options):
    model.compile("sgd", "mse", **dict(compile_options))
    keras_api.enable_microbatching(model, 3, **options)
    before = model.get_weights()
    with self.assertRaisesRegex((ValueError, RuntimeError), message):
      model.train_on_batch(lib.normal(7, 3), lib.normal(7, 2))
    self.assertAllClose(model.get_weights(), before, 0, 0)

  @lib.each_keras
  def test_batch_norm(self, keras):
    norm = keras.layers.BatchNormalization
    nested = keras.Sequential([norm(name="inner")])
    self.assertRefused(
      'op `.*` .Mean. in the layer `inner` .*batch_norm="per_micro_batch"',
      lib.dense(keras, nested),
    )
    if not lib.is_3(keras):
      for option in {"renorm": True}, {"virtual_batch_size": 1}:
        model = lib.dense(keras, norm(**option))
        self.assertRefused(
          f"has `{[*option][0]}`", model, batch_norm="per_micro_batch"
        )

  @lib.each_keras
  def test_an_eager_step(self, keras):
    self.assertRefused(
      "run_eagerly=False", lib.dense(keras), {"run_eagerly": True}
    )


if __name__ == "__main__":
  tf.test.main()
