"""Micro-batched `fit` ends on the weights and the history of plain `fit`.

Each case returns a function that makes a compiled model, and `fit`'s arguments.
"""

import numpy as np
import tensorflow as tf

from ... import chunked_loss, keras_api
from ..testing import keras_testlib as lib
from ..testing import training_testlib

training_testlib.use_two_cpus()


def split(model):
  return keras_api.enable_microbatching(model, 3)


def compiled(model, keras, loss="mse", optimizer=None, **options):
  model.compile(optimizer or keras.optimizers.SGD(0.1), loss, **options)
  return model


def tokens():
  """Sentences and their tags, padded with 0. One micro-batch is all padding."""
  random = np.random.RandomState(0)
  lengths = random.randint(1, 6, 17)
  lengths[3:6] = 0
  valid = np.arange(5) < lengths[:, None]
  x, y = (random.randint(1, n, [17, 5]) * valid for n in (9, 4))
  return x.astype(np.int32), y.astype(np.int32)


def tagger(keras, *middle, mask_zero=False):
  return keras.Sequential(
    [
      keras.Input([5], dtype="int32"),
      keras.layers.Embedding(9, 4, mask_zero=mask_zero),
      *middle,
      keras.layers.Dense(4),
    ]
  )


def entropy(keras, **options):
  return keras.losses.SparseCategoricalCrossentropy(from_logits=True, **options)


def adam_with_a_schedule_an_average_and_clipping(keras):
  def make():
    rate = keras.optimizers.schedules.ExponentialDecay(0.05, 1, 0.7)
    adam = keras.optimizers.Adam(rate, use_ema=True, global_clipnorm=0.3)
    return compiled(lib.dense(keras), keras, optimizer=adam, metrics=["mae"])

  return make, dict(validation_data=(lib.normal(8, 3), lib.normal(8, 2)))


def adamw_with_constraints_and_regularisers(keras):
  def make():
    layer = keras.layers.Dense(
      3,
      kernel_constraint=keras.constraints.MaxNorm(0.5),
      kernel_regularizer=keras.regularizers.L2(0.1),
      activity_regularizer=keras.regularizers.L1(0.1),
    )
    adamw = keras.optimizers.AdamW(0.05, 0.1, clipnorm=0.2)
    return compiled(lib.dense(keras, layer), keras, optimizer=adamw)

  return make, dict(sample_weight=np.abs(lib.normal(17)))


def class_weights_in_a_model_that_is_not_built(keras):
  def make():
    layers = [keras.layers.Dense(4, activation="tanh"), keras.layers.Dense(3)]
    accuracy = [keras.metrics.SparseCategoricalAccuracy()]
    model = keras.Sequential(layers)
    return compiled(model, keras, entropy(keras), weighted_metrics=accuracy)

  weights = {0: 1.0, 1: 5.0, 2: 0.3}
  return make, dict(
    x=lib.normal(17, 3), y=np.arange(17) % 3, class_weight=weights
  )


def masks_with_an_rnn(keras):
  def make():
    rnn = keras.layers.GRU(3, return_sequences=True)
    model = tagger(keras, rnn, mask_zero=True)
    return compiled(model, keras, entropy(keras), metrics=["accuracy"])

  x, y = tokens()
  return make, dict(x=x, y=y, sample_weight=np.abs(lib.normal(17, 5)))


def ignore_class_with_adam_on_duplicate_rows(keras):
  def make():
    adam = keras.optimizers.Adam(0.05, clipnorm=0.1)
    return compiled(tagger(keras), keras, entropy(keras, ignore_class=0), adam)

  x, y = tokens()
  return make, dict(x=x, y=y, validation_data=(x[::-1], y[::-1]))


def outputs_with_divisors_of_their_own_and_dict_inputs(keras):
  def make():
    inputs = {"ids": keras.Input([5], dtype="int32"), "x": keras.Input([3])}
    rows = keras.layers.Embedding(9, 4)(inputs["ids"])
    hidden = lib.dense(keras, width=4)(inputs["x"])
    outputs = [
      keras.layers.Dense(4, name="tags")(rows),
      keras.layers.Dense(2, name="mean")(hidden),
      keras.layers.Dense(2, name="sum")(hidden),
    ]
    summed = keras.losses.MeanAbsoluteError(reduction="sum")
    losses = [entropy(keras, ignore_class=0), "mse", summed]
    model = keras.Model(inputs, outputs)
    return compiled(model, keras, losses, loss_weights=[1.0, 0.5, 0.1])

  ids, tags = tokens()
  y = tags, lib.normal(17, 2), lib.normal(17, 2, seed=2)
  return make, dict(x={"ids": ids, "x": lib.normal(17, 3)}, y=y)


def a_masked_mean_written_by_hand(keras):
  def loss(y, logits):
    y = tf.cast(y, tf.int32)
    mask = tf.cast(y > 0, tf.float32)
    each = tf.nn.sparse_softmax_cross_entropy_with_logits(y, logits)
    return tf.reduce_sum(each * mask) / tf.reduce_sum(mask)

  x, y = tokens()
  return lambda: compiled(tagger(keras), keras, loss), dict(x=x, y=y)


def a_mean_of_selected_items(keras):
  def loss(y, predicted):
    return tf.reduce_mean(tf.boolean_mask(tf.square(y - predicted), y > 0.2))

  return lambda: compiled(lib.dense(keras), keras, loss), {}


def a_loss_as_a_metric(keras):
  def make():
    metric = keras.losses.MeanAbsoluteError()
    return compiled(lib.dense(keras), keras, metrics=[metric])

  return make, {}


def a_subclass_with_its_own_compute_loss(keras):
  class Model(keras.Model):
    def __init__(self):
      super().__init__()
      self.body = tagger(keras)
      self.masked = entropy(keras, ignore_class=0)
      self.tracker = keras.metrics.Mean(name="tracked")

    def call(self, x):
      logits = self.body(x)
      self.add_loss(0.01 * tf.reduce_sum(tf.square(logits)))
      return logits

    def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
      size = tf.cast(tf.shape(x)[0], tf.float32)
      valid = tf.maximum(tf.reduce_sum(tf.cast(x > 2, tf.float32)), 1.0)
      total = tf.reduce_sum(tf.abs(y_pred))
      loss = (
        self.masked(y, y_pred) + total / size + total / valid + self.losses[0]
      )
      self.tracker.update_state(loss, valid)
      return loss

  x, y = tokens()
  return lambda: compiled(Model(), keras, None), dict(x=x, y=y)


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

  return lambda: compiled(lib.dense(keras, cls=Model), keras, None), {}


def a_train_step_with_two_optimizers_and_an_inner_tape(keras):
  class Model(keras.Model):
    def train_step(self, data):
      x, y = data
      with tf.GradientTape() as inner:
        inner.watch(x)
        clean = tf.reduce_mean(tf.square(self(x) - y))
      harder = x + 3 * inner.gradient(clean, x)
      with tf.GradientTape() as tape:
        loss = tf.reduce_mean(tf.square(self(harder) - y))
      variables = self.trainable_variables
      pairs = list(zip(tape.gradient(loss, variables), variables))
      self.optimizer.apply_gradients(pairs[:2])
      self.second.apply_gradients(pairs[2:])
      return {"loss": loss, "clean": clean}

  def make():
    model = compiled(lib.dense(keras, cls=Model), keras, None)
    model.second = keras.optimizers.SGD(0.05, momentum=0.5)
    return model

  return make, {}


def a_guarded_masked_mean_beside_a_masking_embedding(keras):
  def loss(y, logits):
    y = tf.cast(y, tf.int32)
    each = tf.nn.sparse_softmax_cross_entropy_with_logits(y, logits)
    count = tf.cast(tf.math.count_nonzero(y), tf.float32)
    total = tf.reduce_sum(each * tf.cast(y > 0, tf.float32))
    return tf.where(count > 0, total / count, 0.0)

  x, y = tokens()
  make = lambda: compiled(tagger(keras, mask_zero=True), keras, loss)  # noqa: E731
  return make, dict(x=x, y=y)


def sums_of_steps_of_means_and_of_integers(keras):
  class Model(keras.Model):
    def train_step(self, data):
      x, y = data
      with tf.GradientTape() as tape:
        loss = tf.reduce_mean(tf.square(self(x) - y))
      variables = self.trainable_variables
      self.optimizer.apply_gradients(
        zip(tape.gradient(loss, variables), variables)
      )
      values = 1.0, loss, tf.math.count_nonzero(y > 0), y
      for metric, value in zip(self.sums, values):
        metric.update_state(value)
      self.mean.update_state(loss)
      return {m.name: m.result() for m in (self.mean, *self.sums)}

  def make():
    model = lib.dense(keras, cls=Model)
    model.mean = keras.metrics.Mean(name="loss")
    model.sums = [keras.metrics.Sum(name=f"sum_{i}") for i in range(4)]
    return compiled(model, keras, None)

  return make, {}


def a_loss_with_no_reduction(keras):
  loss = keras.losses.MeanSquaredError(reduction="none")
  sgd = lambda: keras.optimizers.SGD(0.02)  # noqa: E731
  return lambda: compiled(lib.dense(keras), keras, loss, sgd()), {}


def layer_norm_attention_and_frozen_batch_norm(keras):
  def make():
    ids = keras.Input([None], dtype="int32")
    x = keras.layers.Embedding(9, 4, mask_zero=True)(ids)
    x = keras.layers.MultiHeadAttention(2, 2)(x, x, use_causal_mask=True)
    x = keras.layers.LayerNormalization()(x)
    x = keras.layers.BatchNormalization(trainable=False)(x)
    return compiled(keras.Model(ids, x), keras, entropy(keras))

  data = tf.data.Dataset.from_tensor_slices(tuple(t[6:] for t in tokens()))
  spec = tf.TensorSpec([None, None], tf.int32)
  batches = list(data.batch(7))
  unknown = tf.data.Dataset.from_generator(
    lambda: batches, output_signature=(spec, spec)
  )
  return make, dict(x=unknown.apply(tf.data.experimental.assert_cardinality(2)))


def xla_with_masks_and_sparse_gradients(keras):
  def make():
    model = tagger(keras, mask_zero=True)
    return compiled(model, keras, entropy(keras), jit_compile=True)

  x, y = tokens()
  return make, dict(x=x[:16], y=y[:16])  # The last batch is no micro-batch.


def steps_per_execution(keras):
  return lambda: compiled(lib.dense(keras), keras, steps_per_execution=2), {}


def two_replicas(keras):
  def make():
    with lib.strategy().scope():
      model = tagger(keras, mask_zero=True)
      sgd = keras.optimizers.SGD(0.1, momentum=0.5)
      return compiled(model, keras, entropy(keras), sgd, metrics=["accuracy"])

  x, y = (np.concatenate([t[6:], t, t[::-1]]) for t in tokens())
  return make, dict(
    x=x[:36], y=y[:36], batch_size=16, validation_data=(x[:10], y[:10])
  )


CASES = [
  adam_with_a_schedule_an_average_and_clipping,
  adamw_with_constraints_and_regularisers,
  class_weights_in_a_model_that_is_not_built,
  masks_with_an_rnn,
  ignore_class_with_adam_on_duplicate_rows,
  outputs_with_divisors_of_their_own_and_dict_inputs,
  a_masked_mean_written_by_hand,
  a_mean_of_selected_items,
  a_loss_as_a_metric,
  a_subclass_with_its_own_compute_loss,
  a_train_step_that_clips_and_logs,
  a_train_step_with_two_optimizers_and_an_inner_tape,
  a_guarded_masked_mean_beside_a_masking_embedding,
  sums_of_steps_of_means_and_of_integers,
  a_loss_with_no_reduction,
  layer_norm_attention_and_frozen_batch_norm,
  xla_with_masks_and_sparse_gradients,
  steps_per_execution,
  two_replicas,
]


class SplitStepTest(lib.TestCase):
  @lib.each_keras_and(CASES)
  def test_equals_plain_fit(self, keras, case):
    make, arguments = case(keras)
    self.assertFitsAlike(keras, make, split, **arguments)


class ChunkedLossTest(lib.TestCase):
  @lib.each_keras
  def test_it_is_weighed_by_its_tokens(self, keras):
    class Model(keras.Model):
      def compute_loss(self, x=None, y=None, y_pred=None, *_, **__):
        table = self.layers[1].embeddings
        loss, tokens = chunked_loss.chunked_softmax_cross_entropy(
          y_pred, table, y, y >= 0, chunk_size=4
        )
        self.tracked.update_state(loss, tokens)
        return loss

    def make():
      ids = keras.Input([5], dtype="int32")
      rows = keras.layers.Embedding(9, 4)(ids)
      model = Model(ids, keras.layers.Dense(4, activation="tanh")(rows))
      model.tracked = keras.metrics.Mean(name="tracked")
      model.compile(keras.optimizers.SGD(1.0))
      return model

    x, y = np.random.RandomState(0).randint(9, size=[2, 17, 5])
    self.assertFitsAlike(
      keras, make, lambda m: keras_api.enable_microbatching(m, 2), x, y - 3
    )


if __name__ == "__main__":
  tf.test.main()
