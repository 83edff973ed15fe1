"""Under `fit`, the optimizer's default is plain `fit` at the large batch."""

import numpy as np
import tensorflow as tf

from .. import keras_api
from .._src.testing import keras_testlib as lib
from .._src.testing import training_testlib, window_testlib
from .._src.testing.keras_accumulation_testlib import (
  fit,
  identity_loss,
  one_weight,
)

training_testlib.use_two_cpus()
Accumulating = keras_api.AccumulatingOptimizer
DATA = window_testlib.make_arrays([5, 4, 5, 3, 1, 2, 1, 1, 3, 5, 2])
IDS, X, Y = DATA["ids"], DATA["x"], DATA["y"][:, None]


def tagger(keras, *layers):
  embedding = keras.layers.Embedding(7, 4, mask_zero=True)
  head = keras.layers.Dense(7, "softmax", kernel_regularizer="l2")
  ids = keras.Input([5], dtype="int32")
  return keras.Sequential([ids, embedding, *layers, head])


def regressor(keras, *layers, **options):
  first = keras.layers.Dense(4, "tanh", **options)
  return keras.Sequential(
    [keras.Input([3]), first, *layers, keras.layers.Dense(1)]
  )


# Each case returns a model, its loss, and the arguments of `fit`.


def masked_text(keras):
  model = tagger(keras, keras.layers.LSTM(3, return_sequences=True))
  return model, "sparse_categorical_crossentropy", dict(x=IDS, y=IDS)


def masked_text_with_sample_weights(keras):
  weights = DATA["mask"] * DATA["shares"][:, None]
  data = dict(x=IDS, y=IDS, sample_weight=weights)
  return tagger(keras), "sparse_categorical_crossentropy", data


def an_ignored_class(keras):
  model = keras.Sequential([keras.layers.Embedding(7, 7)])
  loss = keras.losses.SparseCategoricalCrossentropy(True, ignore_class=0)
  return model, loss, dict(x=IDS, y=IDS)


def sample_weights_and_penalties(keras):
  model = regressor(keras, kernel_regularizer="l2", activity_regularizer="l2")
  return model, "mse", dict(x=X, y=Y, sample_weight=DATA["shares"])


def class_weights(keras):
  data = dict(x=X, y=np.int32(Y > 0), class_weight={0: 1.0, 1: 3.0})
  return regressor(keras), keras.losses.BinaryCrossentropy(True), data


def two_outputs_and_frozen_batch_norm(keras):
  x = keras.Input([3])
  h = keras.layers.BatchNormalization(trainable=False)(keras.layers.Dense(4)(x))
  model = keras.Model(x, [keras.layers.Dense(1)(h), keras.layers.Dense(3)(h)])
  return model, ["mae", "huber"], dict(x=X, y=[Y, X])


def batch_norm(keras):
  return (
    regressor(keras, keras.layers.BatchNormalization()),
    "mse",
    dict(x=X, y=Y),
  )


def a_summed_loss(keras):
  return regressor(keras), keras.losses.MeanSquaredError("sum"), dict(x=X, y=Y)


def tokens_and_examples(keras):
  ids = keras.Input([5], dtype="int32")
  h = keras.layers.Embedding(7, 7, mask_zero=True)(ids)
  pooled = keras.layers.Dense(1)(keras.layers.GlobalAveragePooling1D()(h))
  losses = [keras.losses.SparseCategoricalCrossentropy(True), "mse"]
  return keras.Model(ids, [h, pooled]), losses, dict(x=IDS, y=[IDS, Y])


def train(
  keras, case, steps, batch_size, prepare=lambda model: None, **options
):
  keras.utils.set_random_seed(1)
  model, loss, data = case(keras)
  sgd = keras.optimizers.SGD(0.5)
  model.compile(Accumulating(sgd, steps) if steps else sgd, loss, **options)
  prepare(model)
  model.fit(**data, batch_size=batch_size, verbose=0, shuffle=False)
  return model


class KnownValuesTest(lib.TestCase):
  @lib.each_keras
  def test_a_short_batch_and_the_last_window(self, keras):
    model = one_weight(keras, Accumulating(keras.optimizers.SGD(1.0), 2))
    self.assertEqual(fit(model, [0, 0, 0, 4], 3), -1)
    self.assertEqual(fit(model, [1, 3, 10]), -1 - 12)

  @lib.each_keras
  def test_replicas_with_a_short_batch(self, keras):
    with lib.strategy().scope():
      model = one_weight(keras, Accumulating(keras.optimizers.SGD(1.0), 2))
    self.assertAllClose(fit(model, [1, 2, 3, 4, 5, 6, 14], 4), -5)

  @lib.each_keras
  def test_restored_best_weights_stay(self, keras):
    model = one_weight(keras, Accumulating(keras.optimizers.SGD(1.0), 2))
    stop = keras.callbacks.EarlyStopping(
      "loss", mode="max", restore_best_weights=True
    )
    self.assertEqual(fit(model, [1] * 3, epochs=9, callbacks=[stop]), -1)
    self.assertEqual(model.optimizer.counters.micro_step, 0)
    stop = keras.callbacks.EarlyStopping("loss", restore_best_weights=True)
    self.assertEqual(fit(model, [1, 3, 10], callbacks=[stop]), -1 - 12)

  @lib.each_keras
  def test_an_average_that_is_swapped_in_at_each_epochs_end(self, keras):
    if not lib.is_3(keras):
      self.skipTest("Keras 2 has no SwapEMAWeights.")
    inner = keras.optimizers.SGD(1.0, use_ema=True, ema_momentum=0.0)
    model = one_weight(keras, Accumulating(inner, 2))

    def fit_with_swap(values):
      swap = keras.callbacks.SwapEMAWeights(swap_on_epoch=True)
      return fit(model, values, callbacks=[swap])

    with self.assertRaisesRegex(ValueError, "a multiple of `steps`"):
      fit_with_swap([1, 3, 10])
    model.compile(model.optimizer, identity_loss)
    self.assertEqual(fit_with_swap([1, 3]), -2)
    with self.assertRaisesRegex(ValueError, "a multiple of `steps`"):
      fit_with_swap([1, 3, 10])  # The step is not traced again.

  @lib.each_keras
  def test_freezing_a_layer_and_compiling_again(self, keras):
    def train_twice(wrap, batch_size):
      keras.utils.set_random_seed(1)
      model, opt = regressor(keras), wrap(keras.optimizers.Adam(0.1))
      for trainable in True, False, True:
        model.layers[0].trainable = trainable
        model.compile(opt, "mse")
        model.fit(X, Y, batch_size, verbose=0, shuffle=False)
      return model

    got = train_twice(lambda opt: Accumulating(opt, 2), 3)
    self.assertSameWeights(got, train_twice(lambda opt: opt, 6))
    self.assertEqual(got.optimizer.counters.updates, 6)

  @lib.each_keras
  def test_eager_code_is_told_once_that_batches_count_equally(self, keras):
    opt = Accumulating(keras.optimizers.SGD(1.0), 2)
    with training_testlib.warnings() as warnings:
      weight = fit(one_weight(keras, opt, run_eagerly=True), [0, 0, 0, 4], 3)
    self.assertEqual(weight, -2)
    self.assertLen(warnings, 1)
    self.assertIn("count equally", warnings[0])

  @lib.each_keras
  def test_the_config_keeps_exact(self, keras):
    opt = Accumulating(keras.optimizers.SGD(1.0), 2, exact=False)
    model = one_weight(keras, type(opt).from_config(opt.get_config()))
    self.assertIs(model.loss, identity_loss)
    self.assertEqual(fit(model, [0, 0, 0, 4], 3), -2)


class OracleTest(lib.TestCase):
  @lib.main_keras_and(
    [
      masked_text,
      masked_text_with_sample_weights,
      an_ignored_class,
      sample_weights_and_penalties,
      class_weights,
      two_outputs_and_frozen_batch_norm,
    ]
  )
  def test_one_epoch(self, keras, case):
    with training_testlib.warnings() as warnings:
      got = train(keras, case, 2, 3)
    self.assertSameWeights(got, train(keras, case, None, 6))
    self.assertEmpty(warnings)

  @lib.each_keras
  def test_with_xla_recomputation_and_micro_batches(self, keras):
    case = masked_text_with_sample_weights
    want = train(keras, case, None, 8)
    for options in [
      dict(jit_compile=True),
      dict(prepare=keras_api.enable_recomputation),
      dict(prepare=lambda model: keras_api.enable_microbatching(model, 3)),
    ]:
      with self.subTest(str(options)):
        self.assertSameWeights(train(keras, case, 2, 4, **options), want)

  @lib.each_keras
  def test_refusals(self, keras):
    for case, message in [
      (batch_norm, "batch_norm.*enable_recomputation.*exact=False"),
      (a_summed_loss, 'reduction="sum"'),
      (tokens_and_examples, "count.*enable_microbatching"),
    ]:
      with self.subTest(case.__name__):
        with self.assertRaisesRegex(ValueError, message):
          train(keras, case, 2, 4)


if __name__ == "__main__":
  tf.test.main()
