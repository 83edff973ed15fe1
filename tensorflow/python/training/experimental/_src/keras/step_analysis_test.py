"""What micro-batching refuses or warns of, and what it must not."""

import numpy as np
import tensorflow as tf

from ... import keras_api
from ..testing import keras_testlib as lib

X, Y = lib.normal(7, 3), lib.normal(7, 2, seed=1)


def in_batch_negatives(y, predicted):
  scores = tf.matmul(predicted, y, transpose_b=True)
  return tf.reduce_logsumexp(scores, 1) - tf.reduce_sum(predicted * y, 1)


def pairwise_ranking(y, predicted):
  gaps = predicted[:, :1] - tf.transpose(predicted[:, :1])
  return tf.reduce_mean(tf.nn.softplus(gaps), 1)


def root_of_a_mean(y, predicted):
  return tf.sqrt(tf.reduce_mean(tf.square(y - predicted)))


def dice(y, predicted):
  return 1 - tf.reduce_sum(y * predicted) / tf.reduce_sum(y + predicted)


def centred(y, predicted):
  return tf.square(predicted - tf.reduce_mean(predicted, 0) - y)


def balanced_by_the_batch(y, predicted):
  return tf.square(y - predicted) / tf.reduce_mean(tf.abs(y))


def the_worst_example(y, predicted):
  return tf.reduce_max(tf.square(y - predicted))


def a_random_mask(y, predicted):
  mask = tf.cast(tf.random.uniform(tf.shape(y)) < 0.5, tf.float32)
  return tf.reduce_sum(mask * tf.square(y - predicted)) / tf.reduce_sum(mask)


def a_softmax_over_the_batch(y, predicted):
  return -y * tf.nn.log_softmax(predicted, axis=0)


def a_running_sum_over_the_batch(y, predicted):
  return tf.math.log(tf.cumsum(tf.exp(predicted))) - predicted


def the_hardest_examples(y, predicted):
  errors = tf.reduce_sum(tf.square(y - predicted), 1)
  return tf.reduce_mean(tf.math.top_k(errors, 2).values)


def the_next_example_as_a_negative(y, predicted):
  return tf.nn.softplus(predicted * (tf.roll(y, 1, 0) - y))


def a_random_partner(y, predicted):
  order = tf.random.shuffle(tf.range(tf.shape(y)[0]))
  return tf.square(predicted - (y + tf.gather(y, order)) / 2)


def divided_before_the_sum(y, predicted):
  count = tf.cast(tf.shape(y)[0], tf.float32)
  return tf.reduce_sum(tf.square(y - predicted) / count)


def weighed_by_a_count(y, predicted):
  positives = tf.cast(tf.math.count_nonzero(y > 0) + 1, tf.float32)
  return tf.square(y - predicted) / positives


def weighed_by_the_classes_counts(y, predicted):
  classes = tf.argmax(y, 1, tf.int32)
  counts = tf.cast(tf.math.bincount(classes), tf.float32)
  return tf.square(y - predicted)[:, 0] / tf.gather(counts, classes)


def mixed_with_the_reverse(y, predicted):
  return tf.square(predicted - (y + y[::-1]) / 2)


def centred_with_unknown_lengths(y, predicted):
  errors = tf.tile(y - predicted, [1, tf.random.uniform([], 1, 2, tf.int32)])
  return tf.square(errors - tf.reduce_mean(errors, 0) / 2)


MIXING = [
  divided_before_the_sum,
  weighed_by_a_count,
  weighed_by_the_classes_counts,
  mixed_with_the_reverse,
  centred_with_unknown_lengths,
  tf.function(in_batch_negatives),
  the_next_example_as_a_negative,
  a_random_partner,
  in_batch_negatives,
  pairwise_ranking,
  root_of_a_mean,
  dice,
  centred,
  balanced_by_the_batch,
  the_worst_example,
  a_random_mask,
  a_softmax_over_the_batch,
  a_running_sum_over_the_batch,
  the_hardest_examples,
]


def with_step(keras, finish):
  """A model whose step ends with `finish(model, tape, loss, x)`."""

  class Model(keras.Model):
    def train_step(self, data):
      x, y = data[:2]
      with tf.GradientTape(persistent=True) as tape:
        loss = tf.reduce_mean(tf.square(self(x) - y))
      return finish(self, tape, loss, x) or {}

  return lib.dense(keras, cls=Model)


def update(model, gradients):
  model.optimizer.apply_gradients(zip(gradients, model.weights))


class StepAnalysisTest(lib.TestCase):
  def train(self, model, loss="mse", x=X, batch_norm="refuse", **options):
    model.compile("sgd", loss, **options)
    keras_api.enable_microbatching(model, 3, batch_norm=batch_norm)
    return model.train_on_batch(x, Y)

  def trace(self, model, loss="mse", **options):
    """Only builds the step, which is when the warnings are logged."""
    model.compile("sgd", loss, **options)
    lib.step_graph(keras_api.enable_microbatching(model, 3), size=3)

  def assertRefused(self, message, model, *args, **kwargs):
    before = model.get_weights()
    with self.assertRaisesRegex((ValueError, RuntimeError), message):
      self.train(model, *args, **kwargs)
    self.assertAllClose(model.get_weights(), before, 0, 0)

  @lib.each_keras
  def test_a_loss_that_mixes_examples(self, keras):
    for loss in MIXING:
      with self.subTest(loss.__name__):
        self.assertRefused("mixes examples, at the op", lib.dense(keras), loss)

  @lib.each_keras
  def test_evaluation_of_such_a_loss(self, keras):
    model = keras_api.enable_microbatching(lib.dense(keras), 3)
    model.compile("sgd", root_of_a_mean)
    with self.assertRaisesRegex(ValueError, "mixes examples"):
      model.test_on_batch(X, Y)

  @lib.each_keras
  def test_batch_norm(self, keras):
    norm = keras.layers.BatchNormalization
    nested = keras.Sequential([norm(name="inner")])
    self.assertRefused(
      '`inner` is in training.*batch_norm="per_micro_batch"',
      lib.dense(keras, nested),
    )
    model = lib.dense(keras, norm(renorm=True))
    self.assertRefused("has `renorm`", model, batch_norm="per_micro_batch")
    if not lib.is_3(keras):
      model = lib.dense(keras, norm(virtual_batch_size=1))
      self.assertRefused("virtual_batch", model, batch_norm="per_micro_batch")

  @lib.each_keras
  def test_batch_norm_after_the_gradient(self, keras):
    norm = keras.layers.BatchNormalization()
    norm.build((None, 3))

    def finish(model, tape, loss, x):
      update(model, tape.gradient(loss, model.weights))
      norm(x, training=True)

    self.assertRefused(
      "for no gradient", with_step(keras, finish), batch_norm="per_micro_batch"
    )

  @lib.each_keras
  def test_a_layer_that_writes_a_variable(self, keras):
    class Tracker(keras.layers.Layer):
      def build(self, shape):
        self.top = self.add_weight(name="top", shape=[], trainable=False)

      def call(self, x):
        self.top.assign(tf.reduce_max(x))
        return x

    self.assertRefused("writes the variable.*top", lib.dense(keras, Tracker()))

  @lib.each_keras
  def test_steps_that_cannot_be_split(self, keras):
    count, loose = tf.Variable(0, name="count"), keras.optimizers.SGD()

    def twice(model, tape, loss, x):
      for _ in range(2):
        update(model, tape.gradient(loss, model.weights))

    def divided(model, tape, loss, x):
      gradients = tape.gradient(loss, model.weights)
      update(model, [g / tf.reduce_sum(x) for g in gradients])

    def with_no_tape(model, tape, loss, x):
      update(model, [tf.ones(w.shape) * loss for w in model.weights])

    def if_finite(model, tape, loss, x):
      gradients = tape.gradient(loss, model.weights)
      tf.cond(loss < 9, lambda: update(model, gradients), lambda: None)

    def counting(model, tape, loss, x):
      update(model, tape.gradient(loss, model.weights))
      count.assign_add(1)

    def by_a_stranger(model, tape, loss, x):
      loose.apply_gradients(
        zip(tape.gradient(loss, model.weights), model.weights)
      )

    def logging_inputs(model, tape, loss, x):
      update(model, tape.gradient(loss, model.weights))
      return {"x": x}

    def scaled_by_the_inputs(model, tape, loss, x):
      update(model, tape.gradient(loss, model.weights, tf.reduce_sum(x)))

    for finish, message in [
      (scaled_by_the_inputs, "`output_gradients` from the batch"),
      (twice, "more than one gradient"),
      (divided, "something from the batch"),
      (with_no_tape, "does not follow a `tf.GradientTape`"),
      (if_finite, "outside any `tf.cond`"),
      (counting, "writes the variable `count"),
      (by_a_stranger, "attribute of the model"),
      (logging_inputs, "a log, `x`"),
    ]:
      with self.subTest(finish.__name__):
        self.assertRefused(message, with_step(keras, finish))

  @lib.each_keras
  def test_inputs_and_modes_that_cannot_be_split(self, keras):
    self.assertRefused("run_eagerly=False", lib.dense(keras), run_eagerly=True)
    x = keras.Input([3], sparse=True)
    model = keras.Model(x, keras.layers.Dense(2)(x))
    self.assertRefused("Pad sparse", model, x=tf.sparse.from_dense(X))

  @lib.each_keras
  def test_warnings(self, keras):
    class Penalty(keras.layers.Layer):
      def call(self, x):
        self.add_loss(tf.reduce_mean(tf.square(x)))
        return x

    def warned(*layers, **options):
      with lib.warnings() as given:
        self.trace(lib.dense(keras, *layers), **options)
      return " ".join(text for text in given if "retracing" not in text)

    hidden = tf.function(lambda y, p: tf.reduce_mean(tf.square(y - p)))
    l2 = keras.regularizers.L2(0.1)
    stock = keras.layers.Dense(2, activity_regularizer=l2, bias_regularizer=l2)
    self.assertEmpty(warned(stock, keras.layers.Dropout(0.5, seed=1)))
    self.assertIn("An `add_loss` depends on the inputs", warned(Penalty()))
    self.assertIn("is hidden in", warned(loss=lambda y, p: hidden(y, p)))
    for metric in root_of_a_mean, balanced_by_the_batch:
      self.assertIn("The logged value", warned(metrics=[metric]))

  @lib.each_keras
  def test_warnings_of_a_late_pass_and_of_ragged_padding(self, keras):
    def late(model, tape, loss, x):
      update(model, tape.gradient(loss, model.weights))
      return {"after": tf.reduce_mean(model(x))}

    def padded(y, predicted):
      rows = tf.RaggedTensor.from_tensor(y, tf.argmax(y, 1) + 1).to_tensor()
      return tf.reduce_mean(rows, 1) * predicted[:, 0]

    with lib.warnings() as given:
      self.trace(with_step(keras, late))
      self.trace(lib.dense(keras), padded)
    self.assertRegex(" ".join(given), "after its update.*own longest row")

  @lib.each_keras
  def test_the_static_batch_size_is_named(self, keras):
    self.assertRefused(
      "need the static batch size",
      lib.dense(keras),
      lambda y, p: tf.reduce_sum(tf.square(y - p)) / y.shape[0],
    )

  @lib.each_keras
  def test_each_micro_batch_draws_its_own_dropout_mask(self, keras):
    keras.utils.set_random_seed(1)
    x = keras.Input([64])
    layer = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
    model = keras.Model(x, layer(keras.layers.Dropout(0.5)(x)))
    model.compile(keras.optimizers.SGD(-2.0), lambda y, predicted: predicted)
    keras_api.enable_microbatching(model, 1)
    model.train_on_batch(np.ones([4, 64]), np.ones([4, 1]))
    # How often each input was kept. Equal masks in the loop would never give 2.
    self.assertContainsSubset([1, 2, 3], model.get_weights()[0].ravel())
    # The loop's first mask, and that of the micro-batch outside the loop.
    model.set_weights([np.zeros([64, 1])])
    model.train_on_batch(np.ones([2, 64]), np.ones([2, 1]))
    self.assertEqual(set(model.get_weights()[0].ravel()), {0, 2, 4})


if __name__ == "__main__":
  tf.test.main()
