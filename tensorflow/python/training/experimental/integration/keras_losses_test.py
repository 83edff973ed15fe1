"""Losses, metrics and steps that couple examples, against plain `fit`.

The batch has 11 examples, and a micro-batch 4.
"""

import numpy as np
import tensorflow as tf

from .. import keras_api
from .._src.testing import keras_testlib as lib
from .._src.testing import splitting_testlib, training_testlib

training_testlib.use_two_cpus()
X, Y = lib.normal(11, 3), lib.normal(11, 2, seed=1)


def in_batch_negatives(y, predicted):
  scores = tf.matmul(predicted, tf.sin(predicted) + y, transpose_b=True)
  return -tf.linalg.diag_part(tf.nn.log_softmax(scores))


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


def a_softmax_over_the_batch(y, predicted):
  return -y * tf.nn.log_softmax(predicted, axis=0)


def a_running_sum_over_the_batch(y, predicted):
  return tf.math.log(tf.cumsum(tf.exp(predicted))) - predicted


def the_hardest_examples(y, predicted):
  errors = tf.reduce_sum(tf.square(y - predicted), 1)
  return tf.reduce_mean(tf.math.top_k(errors, 2).values)


def the_next_example_as_a_negative(y, predicted):
  return tf.nn.softplus(predicted * (tf.roll(y, 1, 0) - y))


def a_sorted_partner(y, predicted):
  order = tf.argsort(y[:, 0])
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
  errors = tf.tile(y - predicted, [1, tf.size(tf.unique([1, 1]).y)])
  return tf.square(errors - tf.reduce_mean(errors, 0) / 2)


def a_stack_of_losses(y, predicted):
  errors = y - predicted
  return tf.stack([errors[:, 0] ** 2, tf.abs(errors[:, 1]), errors[:, 1] ** 2])


def a_time_major_sum(y, predicted):
  errors = tf.transpose(tf.square(y - predicted))
  return tf.reduce_sum(errors) / tf.cast(tf.shape(errors)[1], tf.float32)


def r_squared(y, predicted):
  spread = tf.reduce_sum(tf.square(y - tf.reduce_mean(y)))
  return tf.reduce_sum(tf.square(y - predicted)) / spread


def the_harder_half(y, predicted):
  errors = tf.reduce_sum(tf.square(y - predicted), 1)
  return tf.reduce_mean(tf.math.top_k(errors, tf.size(errors) // 2).values)


def a_broadcast_to_all_pairs(y, predicted):
  return tf.reduce_mean(tf.square(predicted[:, 0] - predicted[:, 1:] - y[:, 0]))


def weighed_by_unique_counts(y, predicted):
  _, classes, counts = tf.unique_with_counts(tf.argmax(y, 1))
  weights = 1 / tf.cast(tf.gather(counts, classes), tf.float32)
  return tf.square(y - predicted) * weights[:, None]


def cut_to_the_longest_row(y, predicted):
  lengths = 1 + tf.cast(y[:, 0] > 1.5, tf.int32)
  return tf.reduce_mean(tf.square(y - predicted)[:, : tf.reduce_max(lengths)])


def a_sum_in_a_function(y, predicted):
  return tf.function(lambda e: tf.reduce_sum(tf.square(e)))(y - predicted)


def centred_in_a_function(y, predicted):
  centre = tf.function(lambda h: h - tf.reduce_mean(h, 0))
  return tf.square(centre(predicted) - y)


def a_cond_around_a_masked_mean(y, predicted):
  mask = tf.cast(y > 0, tf.float32)
  return tf.cond(
    tf.reduce_any(y > 0),
    lambda: (
      tf.reduce_sum(tf.square(y - predicted) * mask) / tf.reduce_sum(mask)
    ),
    lambda: 0.0,
  )


def a_gradient_that_counts_the_batch(y, predicted):
  @tf.custom_gradient
  def identity(h):
    return tf.identity(h), lambda g: g + 1 / tf.cast(tf.shape(g)[0], tf.float32)

  return tf.square(identity(predicted) - y)


def a_gradient_of_a_mean_as_a_penalty(y, predicted):
  mean = tf.reduce_mean(tf.square(y - predicted))
  return mean + tf.reduce_sum(tf.square(tf.gradients(mean, predicted)[0]))


def a_sum_by_einsum(y, predicted):
  return tf.einsum("bi,bi->", y - predicted, y - predicted)


def pairs_folded_into_the_batch(y, predicted):
  h = tf.reshape(predicted, [-1])
  return tf.square(h[0::2] - h[1::2] - y[:, 0])


def expert_balancing(y, predicted):
  gates = tf.nn.softmax(predicted)
  load = tf.reduce_mean(tf.one_hot(tf.argmax(gates, 1), 2), 0)
  balance = tf.reduce_sum(load * tf.reduce_mean(gates, 0))
  return tf.reduce_mean(tf.square(y - predicted)) + balance


def a_running_average_of_30_losses(y, predicted):
  average = 0.0
  for i in range(30):
    average += 0.1 * (
      tf.reduce_mean(tf.square(y - predicted * i / 30)) - average
    )
  return average


def a_mean_of_selected_items(y, predicted):
  return tf.reduce_mean(tf.boolean_mask(tf.square(y - predicted), y > 0.2))


# No example's gradient needs the outputs for another.
ONE_PASS = [
  a_gradient_that_counts_the_batch,
  a_gradient_of_a_mean_as_a_penalty,
  a_mean_of_selected_items,
  a_running_average_of_30_losses,
  a_sorted_partner,
  a_stack_of_losses,
  a_sum_by_einsum,
  a_sum_in_a_function,
  a_time_major_sum,
  balanced_by_the_batch,
  cut_to_the_longest_row,
  divided_before_the_sum,
  mixed_with_the_reverse,
  pairs_folded_into_the_batch,
  r_squared,
  the_next_example_as_a_negative,
  weighed_by_a_count,
  weighed_by_the_classes_counts,
  weighed_by_unique_counts,
]
COUPLED = [
  a_broadcast_to_all_pairs,
  a_cond_around_a_masked_mean,
  a_running_sum_over_the_batch,
  a_softmax_over_the_batch,
  centred,
  centred_in_a_function,
  centred_with_unknown_lengths,
  dice,
  expert_balancing,
  in_batch_negatives,
  pairwise_ranking,
  root_of_a_mean,
  the_harder_half,
  the_hardest_examples,
  the_worst_example,
]


def deep_model(keras, cls=None):
  """Returns a model whose loss is small beside its layers, as in real use."""
  layers = [keras.layers.Dense(256, activation="tanh") for _ in range(2)]
  return lib.dense(keras, *layers, cls=cls)


class TestCase(lib.TestCase):
  def run_step(self, make, is_split, data, is_static, options):
    model = make()
    if is_split:
      keras_api.enable_microbatching(model, 4, **options)
    specs = tf.nest.map_structure(
      lambda x: tf.TensorSpec(
        [len(x) if is_static else None, *x.shape[1:]], x.dtype
      ),
      data,
    )
    step = tf.function(
      model.train_step,
      input_signature=[specs],
      jit_compile=model.jit_compile is True,
    )
    logs = [tf.nest.map_structure(np.asarray, step(data)) for _ in range(2)]
    return logs, model.get_weights()

  def assertStepsAlike(
    self, keras, make, data=(X, Y), is_static=True, **options
  ):
    """Compares two steps' logs and weights; returns the number of passes."""
    found = []
    for is_split in False, True:
      keras.backend.clear_session(
        **({"free_memory": False} if lib.is_3(keras) else {})
      )
      keras.utils.set_random_seed(1)
      with splitting_testlib.plans() as plans, lib.without_grappler():
        found.append(self.run_step(make, is_split, data, is_static, options))
    self.assertAllClose(found[1], found[0], 2e-5, 2e-5)
    self.assertNotAllClose(*found[0][0], rtol=1e-7, atol=1e-7)
    return splitting_testlib.count_passes(plans[-1])


def compiled(keras, model, loss="mse", rate=0.002, **options):
  options.setdefault("jit_compile", False)
  return lib.compiled(model, keras, loss, keras.optimizers.SGD(rate), **options)


class LossesTest(TestCase):
  @lib.main_keras_and(ONE_PASS + COUPLED)
  def test_equals_the_plain_step(self, keras, loss):
    for is_static in True, False:
      passes = self.assertStepsAlike(
        keras,
        lambda: compiled(keras, deep_model(keras), loss),
        is_static=is_static,
      )
      self.assertEqual(passes, 1 if loss in ONE_PASS else 2)

  @lib.main_keras_and([dice, in_batch_negatives, the_harder_half, r_squared])
  def test_under_xla(self, keras, loss):
    for is_static in True, False:
      self.assertStepsAlike(
        keras,
        lambda: compiled(keras, lib.dense(keras), loss, jit_compile=True),
        is_static=is_static,
      )

  @lib.each_keras
  def test_two_passes_under_fit_with_replicas_float16_and_recomputation(
    self, keras
  ):
    def make():
      with lib.strategy().scope():
        model = lib.tagger(
          keras, keras.layers.Flatten(), keras.layers.Dense(8, "tanh")
        )
        adam = keras.optimizers.Adam(
          0.01, global_clipnorm=0.1 * lib.is_3(keras) or None
        )
        return lib.compiled(model, keras, in_batch_negatives, adam)

    def enable(model):
      return keras_api.enable_microbatching(
        keras_api.enable_recomputation(model), 2
      )

    ids = np.random.RandomState(0).randint(9, size=[17, 5])
    self.assertFitsAlike(
      keras, make, enable, ids, lib.normal(17, 4), batch_size=10, tolerance=1e-4
    )
    with lib.policy(keras, "mixed_float16"):
      make = lambda: lib.compiled(lib.dense(keras), keras, dice_in_float32)  # noqa: E731
      self.assertFitsAlike(
        keras, make, enable, X, np.abs(Y) + 1, tolerance=2e-3
      )

  @lib.each_keras
  def test_a_masked_model_with_its_weights_in_a_list(self, keras):
    def make():
      return compiled(
        keras, lib.tagger(keras, mask_zero=True), lib.entropy(keras), 0.1
      )

    x, y = (t[:11] for t in lib.tokens())
    weights = [np.abs(lib.normal(11, 5))]
    self.assertEqual(self.assertStepsAlike(keras, make, (x, y, weights)), 1)

  @lib.each_keras
  def test_a_sum_of_500_losses(self, keras):
    def loss(y, predicted):
      return sum(tf.reduce_mean(predicted * (i / 500)) for i in range(500))

    if lib.is_3(keras):
      self.assertEqual(
        self.assertStepsAlike(
          keras, lambda: compiled(keras, lib.dense(keras), loss)
        ),
        1,
      )
    else:
      self.skipTest("The graph is the same as with Keras 3.")

  @lib.each_keras
  def test_code_that_needs_the_static_batch_size(self, keras):
    class Flat(keras.Model):
      def __init__(self):
        super().__init__()
        self.dense = keras.layers.Dense(1)

      def call(self, x):
        size = keras.ops.shape(x)[0] if lib.is_3(keras) else x.shape[0]
        return self.dense(tf.reshape(x, (size, -1)))

    def loss(y, predicted):
      return tf.square(tf.squeeze(y) - tf.squeeze(predicted))

    data = lib.normal(11, 2, 3), Y[:, :1]
    self.assertEqual(
      self.assertStepsAlike(keras, lambda: compiled(keras, Flat(), loss), data),
      1,
    )

  @lib.each_keras
  def test_text_that_is_padded_to_the_longest_row(self, keras):
    def make():
      layers = [
        keras.Input([], dtype="string"),
        keras.layers.TextVectorization(vocabulary=list("abc")),
        keras.layers.Embedding(5, 8),
        keras.layers.GlobalAveragePooling1D(),
        keras.layers.Dense(2),
      ]
      return compiled(keras, keras.Sequential(layers), rate=0.1)

    text = tf.constant([" ".join(("abc" * 4)[i:]) for i in range(11)])
    for is_static in True, False:
      self.assertEqual(
        self.assertStepsAlike(keras, make, (text, Y), is_static), 1
      )

  @lib.each_keras
  def test_sparse_inputs(self, keras):
    def make():
      x = keras.Input([3], sparse=True)
      hidden = keras.layers.Dense(8, "tanh")(keras.layers.Dense(2)(x))
      return lib.compiled(keras.Model(x, keras.layers.Dense(2)(hidden)), keras)

    rows = tf.data.Dataset.from_tensor_slices((tf.sparse.from_dense(X), Y))
    enable = lambda model: keras_api.enable_microbatching(model, 4)  # noqa: E731
    self.assertFitsAlike(keras, make, enable, rows.batch(9))


def dice_in_float32(y, predicted):
  return dice(
    tf.cast(y, tf.float32), tf.sigmoid(tf.cast(predicted, tf.float32))
  )


def with_step(keras, finish):
  """A model whose step ends with `finish(model, tape, loss, x)`."""

  class Model(keras.Model):
    def train_step(self, data):
      x, y = data[:2]
      with tf.GradientTape(persistent=True) as tape:
        loss = tf.reduce_mean(tf.square(self(x) - y))
      return {"loss": loss, **(finish(self, tape, loss, x) or {})}

  model = compiled(keras, lib.dense(keras, cls=Model), None, 0.1)
  model.optimizer.build(model.trainable_weights)
  return model


def update(model, gradients):
  model.optimizer.apply_gradients(zip(gradients, model.trainable_weights))


def one_gradient_applied_twice(model, tape, loss, x):
  for _ in range(2):
    update(model, tape.gradient(loss, model.weights))


def gradients_divided_by_the_inputs(model, tape, loss, x):
  update(
    model,
    [g / tf.reduce_sum(x * x) for g in tape.gradient(loss, model.weights)],
  )


def an_update_in_a_cond(model, tape, loss, x):
  gradients = tape.gradient(loss, model.weights)
  tf.cond(loss < 9, lambda: (update(model, gradients), 0)[1], lambda: 0)


def output_gradients_from_the_inputs(model, tape, loss, x):
  update(model, tape.gradient(loss, model.weights, tf.reduce_mean(x * x)))


def logs_of_rows_and_of_a_later_pass(model, tape, loss, x):
  update(model, tape.gradient(loss, model.weights))
  return {"rows": model(x), "spread": tf.math.reduce_std(model(x))}


def an_average_of_the_weights_after_the_update(model, tape, loss, x):
  update(model, tape.gradient(loss, model.weights))
  first, second = model.weights[1], model.weights[3]
  second.assign(0.9 * second + 0.1 * tf.reduce_mean(first))


class StepsTest(TestCase):
  @lib.main_keras_and(
    [
      one_gradient_applied_twice,
      gradients_divided_by_the_inputs,
      an_update_in_a_cond,
      output_gradients_from_the_inputs,
      logs_of_rows_and_of_a_later_pass,
      an_average_of_the_weights_after_the_update,
    ]
  )
  def test_equals_the_plain_step(self, keras, finish):
    self.assertStepsAlike(keras, lambda: with_step(keras, finish))

  @lib.each_keras
  def test_a_gan_with_a_gradient_penalty(self, keras):
    class Gan(keras.Model):
      def __init__(self):
        super().__init__()
        self.generator, self.critic = (
          lib.dense(keras, width=3),
          lib.dense(keras, width=1),
        )
        self.optimizers = [
          keras.optimizers.Adam(0.05),
          keras.optimizers.SGD(0.1),
        ]

      def train_step(self, data):
        real, noise = data
        with tf.GradientTape() as tape:
          fake = self.generator(noise)
          with tf.GradientTape() as inner:
            inner.watch(fake)
            scores = self.critic(fake)
          slopes = tf.norm(inner.gradient(scores, fake), axis=1)
          gap = tf.reduce_mean(scores) - tf.reduce_mean(
            tf.sin(self.critic(real))
          )
          critic_loss = gap + tf.reduce_mean(tf.square(slopes - 1))
        self.apply(0, tape, critic_loss, self.critic)
        with tf.GradientTape() as tape:
          loss = -tf.reduce_mean(self.critic(self.generator(noise)))
        self.apply(1, tape, loss, self.generator)
        return {"critic": critic_loss, "generator": loss}

      def apply(self, index, tape, loss, part):
        gradients = tape.gradient(loss, part.weights)
        self.optimizers[index].apply_gradients(zip(gradients, part.weights))

    def make():
      model = compiled(keras, Gan(), None)
      model.get_weights = lambda: (
        model.generator.get_weights() + model.critic.get_weights()
      )
      return model

    for is_static in True, False:
      self.assertEqual(
        self.assertStepsAlike(keras, make, (X, X[::-1] ** 2), is_static), 2
      )

  @lib.each_keras
  def test_a_baseline_that_is_updated_and_then_read(self, keras):
    def make():
      baseline = keras.metrics.Mean()

      def loss(y, predicted):
        errors = tf.square(y - predicted)
        baseline.update_state(errors)
        return errors * (errors - tf.stop_gradient(baseline.result()))

      return compiled(keras, lib.dense(keras), loss)

    self.assertStepsAlike(keras, make)

  @lib.each_keras
  def test_a_metric_whose_weights_depend_on_the_batch(self, keras):
    class Weighted(keras.metrics.Mean):
      def update_state(self, y, predicted, sample_weight=None):
        return super().update_state(y[:, 0], y[:, 0] / tf.reduce_mean(y))

    model = compiled(
      keras, lib.dense(keras, width=1), metrics=[Weighted(name="w")]
    )
    keras_api.enable_microbatching(model, 2)
    logs = model.train_on_batch(
      X[:4], np.float32([[1], [1], [9], [9]]), return_dict=True
    )
    self.assertAllClose(logs["w"], 8.2)

    def make():
      return compiled(
        keras, deep_model(keras), metrics=[root_of_a_mean, centred]
      )

    self.assertEqual(self.assertStepsAlike(keras, make), 1)

  @lib.each_keras
  def test_layers_with_state(self, keras):
    def make():
      x = keras.Input([2, 3], batch_size=11)
      hidden = keras.layers.SimpleRNN(4, stateful=True)(x)
      layer = keras.layers.Dense(2)
      if lib.is_3(keras):  # That of `tf_keras` cannot be built beside Keras 3.
        layer = keras.layers.SpectralNormalization(layer)
      return compiled(keras, keras.Model(x, layer(hidden)), rate=0.1)

    self.assertStepsAlike(keras, make, (lib.normal(11, 2, 3), Y))

  @lib.each_keras
  def test_batch_norm_in_a_small_head(self, keras):
    def make():
      layers = [keras.layers.Dense(256, "tanh") for _ in range(3)]
      layers += [keras.layers.Dense(3), keras.layers.BatchNormalization()]
      return compiled(keras, lib.dense(keras, *layers))

    self.assertEqual(self.assertStepsAlike(keras, make), 2)


if __name__ == "__main__":
  tf.test.main()
