"""Micro-batched `fit` ends on the weights and the history of plain `fit`.

Each case returns a function that makes a compiled model, and `fit`'s arguments.
integration/keras_fit_test.py has many more cases.
"""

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


if __name__ == "__main__":
  tf.test.main()
