"""Enabling and disabling, recomputation, batch norm, float16 and files."""

import importlib
import threading
import zipfile

import numpy as np
import tensorflow as tf

from ... import keras_api
from ..testing import keras_testlib as lib
from ..testing import training_testlib
from . import hooks

training_testlib.use_two_cpus()
X, Y = lib.normal(7, 3), lib.normal(7, 2, seed=1)


def split(model):
  return keras_api.enable_microbatching(model, 3)


def compiled(model, keras, **options):
  model.compile(keras.optimizers.SGD(0.1), "mse", **options)
  return model


def deep(keras, *extra):
  layers = [keras.layers.Dense(8, activation="tanh") for _ in range(6)]
  return compiled(lib.dense(keras, *layers[:3], *extra, *layers[3:]), keras)


def step_graph(model, size=7):
  specs = tuple(tf.TensorSpec([size, width]) for width in (3, 2))
  return tf.function(model.train_step).get_concrete_function(specs).graph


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


def recomputed(graph):
  """How many products are made again, outside the loop and in it."""
  proto = graph.as_graph_def()
  groups = [proto.node, [n for f in proto.library.function for n in f.node_def]]
  return [
    sum(n.op == "MatMul" and "recompute" in n.name for n in nodes)
    for nodes in groups
  ]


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
      return compiled(keras.Model(inputs, keras.layers.Dense(2)(x)), keras)

    data = lib.normal(14, 3), lib.normal(14, 2)
    enable = keras_api.enable_recomputation
    got, _ = self.assertFitsAlike(keras, make, enable, *data, tolerance=1e-6)
    self.assertGreater(recomputed(step_graph(got))[0], 0)

  @lib.each_keras
  def test_it_composes_with_micro_batches_under_a_strategy(self, keras):
    def make():
      with lib.strategy().scope():
        return deep(keras)

    def both(model):
      return split(keras_api.enable_recomputation(model))

    data = lib.normal(14, 3), lib.normal(14, 2)
    self.assertFitsAlike(keras, make, both, *data, batch_size=14)
    self.assertGreater(min(recomputed(step_graph(both(deep(keras))))), 0)

  @lib.each_keras
  def test_a_budget(self, keras):
    def count(budget, size=7):
      model = keras_api.enable_recomputation(deep(keras), memory_budget=budget)
      return recomputed(step_graph(model, size))[0]

    self.assertEqual(count(10**6), 0)
    with self.assertRaisesRegex(ValueError, "do not fit in a `memory_budget`"):
      count(10)
    with lib.warnings() as given:
      self.assertGreater(count(10**6, None), 0)
    self.assertIn("`memory_budget` cannot be checked", " ".join(given))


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
      return compiled(keras.Model([images, ids], output), keras)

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

  @lib.each_keras
  def test_each_micro_batch_is_normalised_by_itself(self, keras):
    def make():
      keras.utils.set_random_seed(1)
      return compiled(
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


class StepsTest(lib.TestCase):
  @lib.each_keras
  def test_at_any_time_and_in_any_order(self, keras):
    sizes = set()

    class Spy(keras.layers.Layer):
      def call(self, x):
        sizes.add(x.shape[0])
        return x

    def largest(call):
      sizes.clear()
      call(X, Y)
      return max(sizes - {None})

    model = lib.dense(keras, Spy())
    self.assertIs(split(model), model)
    compiled(model, keras)
    self.assertEqual(largest(model.train_on_batch), 3)
    self.assertEqual(largest(model.test_on_batch), 3)
    keras_api.enable_microbatching(keras_api.enable_recomputation(model), 2)
    self.assertEqual(largest(model.train_on_batch), 2)
    self.assertIs(keras_api.disable(keras_api.disable(model)), model)
    self.assertEqual(largest(model.train_on_batch), 7)
    self.assertEqual(largest(model.test_on_batch), 7)
    self.assertNoCommonElements(vars(model), ["train_step", "test_step"])

  @lib.each_keras
  def test_a_saved_model_is_a_stock_one(self, keras):
    model = keras_api.enable_recomputation(split(deep(keras)))
    model.train_on_batch(X, Y)
    path = self.path("model.keras")
    model.save(path)
    with zipfile.ZipFile(path) as saved:
      self.assertNotIn(b"headroom", b"".join(map(saved.read, saved.namelist())))
    loaded = keras.models.load_model(path)
    self.assertNotIn("train_step", vars(loaded))
    self.assertAllClose(loaded.train_on_batch(X, Y), model.train_on_batch(X, Y))
    self.assertSameWeights(loaded, model)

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


class HooksTest(lib.TestCase):
  @lib.each_keras
  def test_keras_still_calls_each_hook(self, keras):
    """Names the hook that a new Keras has moved, or no longer calls."""
    with lib.strategy().scope():
      ids = keras.Input([2], dtype="int32")
      rows = keras.layers.Embedding(3, 2, mask_zero=True)(ids)
      model = keras.Model(ids, keras.layers.BatchNormalization()(rows))
      compiled(model, keras, metrics=["mae"])
    keras_api.enable_microbatching(model, 1, batch_norm="per_micro_batch")
    called, listed = set(), hooks.hooks_for(model)

    def spying(name, handler):
      return lambda *a, **k: (called.add(name), handler(*a, **k))[1]

    spies = [(owner, n, spying(n, handler)) for owner, n, handler in listed]
    self.enter(
      tf.compat.v1.test.mock.patch.object(hooks, "hooks_for", lambda _: spies)
    )
    model.fit(np.arange(8).reshape(4, 2) % 3, lib.normal(4, 2, 2), verbose=0)
    # Only a custom step calls `apply` before `apply_gradients`.
    self.assertEqual(
      {name for _, name, _ in listed} - called - {"apply"}, set()
    )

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
      found = [vars(owner).get(n) for owner, n, _ in hooks.hooks_for(model)]
      return [*found, tf.GradientTape.gradient]

    model = split(lib.dense(keras))
    model.compile("sgd", loss)
    before = state()
    with self.assertRaisesRegex(ValueError, "in the trace"):
      step_graph(model)
    self.assertEqual(seen, [4.0])
    self.assertEqual(state(), before)


class CompiledMemoryTest(lib.TestCase):
  @lib.each_keras
  def test_micro_batches_of_images_make_no_copy_of_the_batch(self, keras):
    images, labels = tf.zeros([64, 64, 64, 3]), tf.zeros([64, 2])

    def planned(enable):
      layers = [keras.Input(images.shape[1:])]
      layers += [keras.layers.Conv2D(8, 3, activation="relu") for _ in "ab"]
      layers += [keras.layers.GlobalAveragePooling2D(), keras.layers.Dense(2)]
      model = compiled(keras.Sequential(layers), keras)
      return compiled_bytes(enable(model), (images, labels))

    batch = images.numpy().nbytes
    plain = planned(lambda model: model) - batch
    split = planned(lambda m: keras_api.enable_microbatching(m, 8)) - batch
    self.assertGreater(plain, 4 * batch)
    # The loop and the last micro-batch each have buffers of their own.
    self.assertLess(split, 2.5 * plain / 8)


if __name__ == "__main__":
  tf.test.main()
