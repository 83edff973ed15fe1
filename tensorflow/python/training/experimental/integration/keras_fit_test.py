"""`fit` with micro-batches or recomputation, against plain `fit`.

Each of `CASES` returns a function that makes a compiled model, and the
arguments of `fit`.
"""

import importlib
import zipfile

import numpy as np
import tensorflow as tf

from .. import chunked_loss, keras_api
from .._src.testing import keras_testlib as lib
from .._src.testing import training_testlib

training_testlib.use_two_cpus()
X, Y = lib.normal(7, 3), lib.normal(7, 2, seed=1)


def split(model):
  return keras_api.enable_microbatching(model, 3)


def adam_with_a_schedule_an_average_and_clipping(keras):
  def make():
    rate = keras.optimizers.schedules.ExponentialDecay(0.05, 1, 0.7)
    adam = keras.optimizers.Adam(rate, use_ema=True, global_clipnorm=0.3)
    return lib.compiled(
      lib.dense(keras), keras, optimizer=adam, metrics=["mae"]
    )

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
    return lib.compiled(lib.dense(keras, layer), keras, optimizer=adamw)

  return make, dict(sample_weight=np.abs(lib.normal(17)))


def class_weights_in_a_model_that_is_not_built(keras):
  def make():
    layers = [keras.layers.Dense(4, activation="tanh"), keras.layers.Dense(3)]
    accuracy = [keras.metrics.SparseCategoricalAccuracy()]
    model = keras.Sequential(layers)
    return lib.compiled(
      model, keras, lib.entropy(keras), weighted_metrics=accuracy
    )

  weights = {0: 1.0, 1: 5.0, 2: 0.3}
  return make, dict(
    x=lib.normal(17, 3), y=np.arange(17) % 3, class_weight=weights
  )


def masks_with_an_rnn(keras):
  def make():
    rnn = keras.layers.GRU(3, return_sequences=True)
    model = lib.tagger(keras, rnn, mask_zero=True)
    return lib.compiled(model, keras, lib.entropy(keras), metrics=["accuracy"])

  x, y = lib.tokens()
  return make, dict(x=x, y=y, sample_weight=np.abs(lib.normal(17, 5)))


def ignore_class_with_adam_on_duplicate_rows(keras):
  def make():
    adam = keras.optimizers.Adam(0.05, clipnorm=0.1)
    return lib.compiled(
      lib.tagger(keras), keras, lib.entropy(keras, ignore_class=0), adam
    )

  x, y = lib.tokens()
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
    losses = [lib.entropy(keras, ignore_class=0), "mse", summed]
    model = keras.Model(inputs, outputs)
    return lib.compiled(model, keras, losses, loss_weights=[1.0, 0.5, 0.1])

  ids, tags = lib.tokens()
  y = tags, lib.normal(17, 2), lib.normal(17, 2, seed=2)
  return make, dict(x={"ids": ids, "x": lib.normal(17, 3)}, y=y)


def a_mean_of_selected_items(keras):
  def loss(y, predicted):
    return tf.reduce_mean(tf.boolean_mask(tf.square(y - predicted), y > 0.2))

  return lambda: lib.compiled(lib.dense(keras), keras, loss), {}


def a_loss_as_a_metric(keras):
  def make():
    metric = keras.losses.MeanAbsoluteError()
    return lib.compiled(lib.dense(keras), keras, metrics=[metric])

  return make, {}


def a_subclass_with_its_own_compute_loss(keras):
  class Model(keras.Model):
    def __init__(self):
      super().__init__()
      self.body = lib.tagger(keras)
      self.masked = lib.entropy(keras, ignore_class=0)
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

  x, y = lib.tokens()
  return lambda: lib.compiled(Model(), keras, None), dict(x=x, y=y)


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
    model = lib.compiled(lib.dense(keras, cls=Model), keras, None)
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

  x, y = lib.tokens()
  make = lambda: lib.compiled(lib.tagger(keras, mask_zero=True), keras, loss)  # noqa: E731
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
    return lib.compiled(model, keras, None)

  return make, {}


def a_loss_with_no_reduction(keras):
  loss = keras.losses.MeanSquaredError(reduction="none")
  sgd = lambda: keras.optimizers.SGD(0.02)  # noqa: E731
  return lambda: lib.compiled(lib.dense(keras), keras, loss, sgd()), {}


def layer_norm_attention_and_frozen_batch_norm(keras):
  def make():
    ids = keras.Input([None], dtype="int32")
    x = keras.layers.Embedding(9, 4, mask_zero=True)(ids)
    x = keras.layers.MultiHeadAttention(2, 2)(x, x, use_causal_mask=True)
    x = keras.layers.LayerNormalization()(x)
    x = keras.layers.BatchNormalization(trainable=False)(x)
    return lib.compiled(keras.Model(ids, x), keras, lib.entropy(keras))

  data = tf.data.Dataset.from_tensor_slices(tuple(t[6:] for t in lib.tokens()))
  spec = tf.TensorSpec([None, None], tf.int32)
  batches = list(data.batch(7))
  unknown = tf.data.Dataset.from_generator(
    lambda: batches, output_signature=(spec, spec)
  )
  return make, dict(x=unknown.apply(tf.data.experimental.assert_cardinality(2)))


def xla_with_masks_and_sparse_gradients(keras):
  def make():
    model = lib.tagger(keras, mask_zero=True)
    return lib.compiled(model, keras, lib.entropy(keras), jit_compile=True)

  x, y = lib.tokens()
  return make, dict(x=x[:16], y=y[:16])  # The last batch is no micro-batch.


def steps_per_execution(keras):
  return lambda: lib.compiled(
    lib.dense(keras), keras, steps_per_execution=2
  ), {}


def two_replicas(keras):
  def make():
    with lib.strategy().scope():
      model = lib.tagger(keras, mask_zero=True)
      sgd = keras.optimizers.SGD(0.1, momentum=0.5)
      return lib.compiled(
        model,
        keras,
        lib.entropy(keras),
        sgd,
        metrics=["accuracy"],
        # Keras 3's own loop over steps fails under a strategy.
        steps_per_execution=1 if lib.is_3(keras) else 2,
      )

  x, y = (np.concatenate([t[6:], t, t[::-1]]) for t in lib.tokens())
  return make, dict(
    x=x[:36], y=y[:36], batch_size=16, validation_data=(x[:10], y[:10])
  )


CASES = [
  adam_with_a_schedule_an_average_and_clipping,
  adamw_with_constraints_and_regularisers,
  class_weights_in_a_model_that_is_not_built,
  masks_with_an_rnn,
  outputs_with_divisors_of_their_own_and_dict_inputs,
  ignore_class_with_adam_on_duplicate_rows,
  a_mean_of_selected_items,
  a_loss_as_a_metric,
  a_subclass_with_its_own_compute_loss,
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
  @lib.main_keras_and(CASES)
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
      keras,
      make,
      lambda m: keras_api.enable_microbatching(m, 2),
      x,
      y - 3,
      batch_size=8,
    )


def compiled_bytes(model, data):
  """The buffers that XLA plans for a step: arguments, results, temporaries."""
  model.optimizer.build(model.trainable_variables)
  model.test_on_batch(*(x[:1] for x in data))  # It makes the metrics.
  step = tf.function(model.train_step, jit_compile=True)
  ir = step.experimental_get_compiler_ir(data)
  hlo = importlib.import_module("tensorflow.compiler.xla.service.hlo_pb2")
  plan = hlo.HloProto.FromString(ir(stage="optimized_hlo_proto_serialized"))
  buffers = plan.buffer_assignment.buffer_allocations
  return sum(each.size for each in buffers if not each.is_thread_local)


class RecomputationTest(lib.TestCase):
  @lib.each_keras
  def test_nested_with_batch_norm_dropout_and_keywords(self, keras):
    class Block(keras.Model):
      def __init__(self):
        super().__init__()
        self.dense = keras.layers.Dense(8)
        self.norm = keras.layers.BatchNormalization(momentum=0.6)
        self.drop = keras.layers.Dropout(0.3, seed=3)

      def call(self, x, gain=1.0, training=None):
        x = self.norm(self.dense(x), training=training)
        return self.drop(tf.tanh(x), training=training) * gain

    def make():
      x = inputs = keras.Input([3])
      for _ in range(4):
        x = Block()(x, gain=0.9)
      return lib.compiled(keras.Model(inputs, keras.layers.Dense(2)(x)), keras)

    data = lib.normal(14, 3), lib.normal(14, 2)
    enable = keras_api.enable_recomputation
    got, _ = self.assertFitsAlike(keras, make, enable, *data, tolerance=1e-6)
    self.assertGreater(lib.recomputed(lib.step_graph(got))[0], 0)

  @lib.each_keras
  def test_it_composes_with_micro_batches_under_a_strategy(self, keras):
    def make():
      with lib.strategy().scope():
        return lib.deep(keras)

    def both(model):
      return split(keras_api.enable_recomputation(model))

    data = lib.normal(14, 3), lib.normal(14, 2)
    self.assertFitsAlike(keras, make, both, *data, batch_size=14)
    _, in_loop = lib.recomputed(lib.step_graph(both(lib.deep(keras))))
    self.assertGreater(in_loop, 0)

  @lib.each_keras
  def test_it_composes_with_micro_batches_of_an_rnn(self, keras):
    def make():
      layers = [keras.Input([2, 2]), keras.layers.SimpleRNN(2)]
      return lib.compiled(keras.Sequential(layers), keras)

    def both(model):
      return split(keras_api.enable_recomputation(model))

    self.assertFitsAlike(keras, make, both, lib.normal(7, 2, 2), Y)


class RandomnessTest(lib.TestCase):
  @lib.each_keras
  def test_inner_functions_that_share_a_seed_by_chance(self, keras):
    """With a global seed, each function's ops are numbered from the start."""

    def compare_masks(x, copies):
      first, second = (
        tf.function(lambda x: tf.nn.dropout(x, 0.5))(tf.tile(x, [1, count]))
        for count in (1, copies)
      )
      return first - second[:, :64]

    def find_loss(copies, jit_compile):
      class Model(keras.Model):
        def call(self, x):
          return compare_masks(x * self.scale, copies)

      keras.utils.set_random_seed(1)
      model, x = Model(), np.ones([8, 64], np.float32)
      model.scale = model.add_weight(shape=[64], initializer="ones")
      lib.compiled(model, keras, jit_compile=jit_compile)
      return keras_api.enable_microbatching(model, 1).train_on_batch(x, 0 * x)

    # Independent masks differ by 2 in half of their items.
    self.assertNear(find_loss(1, True), 2, 0.4)
    self.assertNear(find_loss(2, False), 2, 0.4)

  @lib.each_keras
  def test_a_seeded_run_with_dropout_in_a_loop_repeats(self, keras):
    class Cell(keras.layers.Layer):
      state_size = 4

      def __init__(self):
        super().__init__()
        self.drop = keras.layers.Dropout(0.5)

      def call(self, x, states):
        h = self.drop(x + states[0], training=True)
        return h, [h]

    def train():
      keras.utils.set_random_seed(1)
      layers = [keras.layers.Dense(4), keras.layers.RNN(Cell())]
      model = keras.Sequential([keras.Input([2, 2]), *layers])
      split(lib.compiled(model, keras))
      model.train_on_batch(lib.normal(7, 2, 2), lib.normal(7, 4))
      return model

    self.assertSameWeights(train(), train())


class BatchNormTest(lib.TestCase):
  @lib.each_keras
  def test_statistics_move_once_a_call_by_the_whole_batch(self, keras):
    """The layers come first, so their inputs do not depend on the weights."""

    def make():
      images, ids = keras.Input([2, 2, 3]), keras.Input([4], dtype="int32")
      shared = keras.layers.BatchNormalization(momentum=0.7)
      rows = keras.layers.Embedding(5, 2, mask_zero=True, trainable=False)(ids)
      rows = keras.layers.BatchNormalization(momentum=0.5)(rows)
      pixels = keras.layers.Flatten()(shared(images) + shared(images * 2.0))
      pooled = keras.layers.GlobalAveragePooling1D()(rows)
      output = keras.layers.Dense(2)(pixels) + pooled
      return lib.compiled(keras.Model([images, ids], output), keras)

    def enable(model):
      return keras_api.enable_microbatching(
        model, 3, batch_norm="per_micro_batch"
      )

    x = [lib.normal(7, 2, 2, 3) + 5, np.arange(28).reshape(7, 4) % 5]
    (want, _), (got, _) = (
      self.fit(keras, make, f, x, Y) for f in (lambda m: m, enable)
    )
    moving = [
      {i: w.numpy() for i, w in enumerate(model.non_trainable_weights)}
      for model in (got, want)
    ]
    self.assertSameValues(*moving)
    self.assertIn(0.7, [getattr(layer, "momentum", 0) for layer in got.layers])


class Float16Test(lib.TestCase):
  @lib.each_keras
  def test_the_same_skips_and_the_same_scale(self, keras):
    """At 2^15, only the sum of 8 gradients overflows; later, a single one."""

    def trail(enable):
      with lib.policy(keras, "mixed_float16"):
        x = keras.Input([1])
        layer = keras.layers.Dense(
          1, use_bias=False, kernel_initializer="zeros"
        )
        model = enable(keras.Model(x, layer(x)))
        model.compile(keras.optimizers.SGD(0.5), lambda y, predicted: predicted)
      found = []
      for batch in [3] * 8, [3] * 8, [1] * 7 + [9], [1] * 7 + [99], range(8):
        model.train_on_batch(np.float32(batch)[:, None], np.zeros([8, 1]))
        opt = model.optimizer
        scale = opt.dynamic_scale if lib.is_3(keras) else opt.loss_scale
        found.append((model.get_weights()[0].item(), float(scale.numpy())))
      return found

    want = trail(lambda model: model)
    self.assertEqual(want[:2], [(0, 2**14), (-1.5, 2**14)])
    self.assertEqual(
      trail(lambda m: keras_api.enable_microbatching(m, 2)), want
    )


class SavingTest(lib.TestCase):
  @lib.each_keras
  def test_a_saved_model_is_a_stock_one(self, keras):
    model = keras_api.enable_recomputation(split(lib.deep(keras)))
    model.train_on_batch(X, Y)
    path = self.path("model.keras")
    model.save(path)
    with zipfile.ZipFile(path) as saved:
      self.assertNotIn(b"headroom", b"".join(map(saved.read, saved.namelist())))
    loaded = keras.models.load_model(path)
    self.assertNotIn("train_step", vars(loaded))
    self.assertAllClose(loaded.train_on_batch(X, Y), model.train_on_batch(X, Y))
    self.assertSameWeights(loaded, model)


class CompiledMemoryTest(lib.TestCase):
  @lib.each_keras
  def test_micro_batches_of_images_make_no_copy_of_the_batch(self, keras):
    images, labels = tf.zeros([64, 64, 64, 3]), tf.zeros([64, 2])

    def planned(enable):
      layers = [keras.Input(images.shape[1:])]
      layers += [keras.layers.Conv2D(8, 3, activation="relu") for _ in "ab"]
      layers += [keras.layers.GlobalAveragePooling2D(), keras.layers.Dense(2)]
      model = lib.compiled(keras.Sequential(layers), keras)
      return compiled_bytes(enable(model), (images, labels))

    batch = images.numpy().nbytes
    plain = planned(lambda model: model) - batch
    split = planned(lambda m: keras_api.enable_microbatching(m, 8)) - batch
    self.assertGreater(plain, 4 * batch)
    # The loop and the last micro-batch each have buffers of their own.
    self.assertLess(split, 2.5 * plain / 8)


if __name__ == "__main__":
  tf.test.main()
