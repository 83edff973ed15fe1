"""`enable_microbatching(model, "auto")` and the meter, against plain `fit`.

`benchmarks/keras_budget.py` shows how well a size fills its budget.
"""

import pathlib
import re
from unittest import mock

import numpy as np
import tensorflow as tf
from tensorflow.python.platform import tf_logging

from .. import keras_api
from .._src.diagnostics.memory import gauges
from .._src.keras import meter, sizing
from .._src.testing import keras_testlib as lib
from .._src.testing import training_testlib

training_testlib.use_two_cpus()
MIB = 2**20
# An example's activations take about 1.5 MiB for each 1,024 positions.
X, Y = lib.normal(64, 1024, 3), lib.normal(64, 2, seed=1)


def make_model(keras, *middle, depth=3, cls=None):
  h = x = keras.Input([None, 3])
  for _ in range(depth):
    h = keras.layers.Dense(64, "tanh")(h)
    for make_layer in middle:
      h = make_layer()(h)
  pooled = keras.layers.GlobalAveragePooling1D()(h)
  return (cls or keras.Model)(x, keras.layers.Dense(2)(pooled))


def in_batch_softmax(y, predicted):
  scores = tf.matmul(predicted, y, transpose_b=True)
  return -tf.linalg.diag_part(tf.nn.log_softmax(scores))


def read_state(model):
  variables = [*model.variables, *model.optimizer.variables]
  variables += [v for metric in model.metrics for v in metric.variables]
  return [np.array(v) for v in variables]


class TestCase(lib.TestCase):
  def train(
    self, keras, budget, build=make_model, data=None, loss="mse", **options
  ):
    """Asserts the weights of plain `fit`, and returns the logged choices."""
    data = data or dict(x=X, y=Y, batch_size=64, epochs=2)
    models = []
    with mock.patch.object(tf_logging, "info") as log:
      for is_plain in True, False:
        keras.utils.set_random_seed(1)
        models.append(lib.compiled(build(keras), keras, loss, **options))
        if not is_plain:
          keras_api.enable_microbatching(
            models[-1], "auto", memory_budget=budget
          )
        models[-1].fit(**data, shuffle=False, verbose=0)
    self.assertSameWeights(*models)
    self.assertAllClose(*(x.history.history for x in models), 1e-4, 1e-5)
    lines = [call.args[-1] for call in log.call_args_list]
    return [x for x in lines if str(x).startswith("A batch of")]

  def find_size(self, choice):
    return int(re.search(r"in micro-batches of (\d+)", choice).group(1))


class AutoTest(TestCase):
  @lib.each_keras
  def test_a_longer_batch_gets_a_size_of_its_own(self, keras):
    def generate():
      for length in 1024, 500, 2048, 1024:
        yield np.tile(X, [1, 2, 1])[:, :length], Y

    specs = tf.TensorSpec([64, None, 3]), tf.TensorSpec([64, 2])
    batches = tf.data.Dataset.from_generator(generate, output_signature=specs)
    batches = batches.apply(tf.data.experimental.assert_cardinality(4))
    data = dict(x=batches, validation_data=batches.take(2))
    short, long = self.train(keras, 48 * MIB, data=data, steps_per_execution=2)
    self.assertIn("activations, gradients and other temporaries", short)
    self.assertBetween(self.find_size(long), 1, self.find_size(short) - 1)

  @lib.each_keras
  def test_a_batch_that_fits_in_what_is_free_is_not_split(self, keras):
    data = dict(x=X[:, :8], y=Y, batch_size=24)
    (choice,) = self.train(keras, None, data=data)
    self.assertStartsWith(choice, "A batch of 24 runs whole to fit")

  @lib.each_keras
  def test_two_passes_under_xla(self, keras):
    (choice,) = self.train(
      keras, 32 * MIB, loss=in_batch_softmax, jit_compile=True
    )
    self.assertLess(self.find_size(choice), 64)

  @lib.each_keras
  def test_two_replicas(self, keras):
    with lib.strategy().scope():
      (choice,) = self.train(keras, 24 * MIB)
    self.assertStartsWith(choice, "A batch of 32 runs in micro-batches")

  @lib.main_keras_and([make_model])
  def test_batch_norm_turns_recomputation_on(self, keras, make):
    def build(keras):
      return make(keras, keras.layers.BatchNormalization, depth=9)

    def measure(self, setting, size):
      return self.count_held() + size * (MIB if setting.recomputes else 9 * MIB)

    data = dict(x=X[:, :16], y=Y, batch_size=64)
    with mock.patch.object(meter.Meter, "measure", measure):
      (choice,) = self.train(keras, 100 * MIB, build, data)
    self.assertStartsWith(
      choice, "A batch of 64 runs whole, with recomputation"
    )

  @lib.main_keras_and([make_model])
  def test_a_step_that_reads_the_static_size(self, keras, make):
    def loss(y, predicted):
      return tf.reduce_sum((y - predicted) ** 2) / y.shape[0]

    batches = tf.data.Dataset.from_tensors((X, Y))
    (choice,) = self.train(keras, 48 * MIB, make, dict(x=batches), loss)
    self.assertLess(self.find_size(choice), 64)

  @lib.main_keras_and([make_model])
  def test_a_step_with_a_constant_of_the_batchs_size(self, keras, make):
    def loss(y, predicted):
      scores = tf.matmul(predicted, y, transpose_b=True)
      return tf.nn.softmax_cross_entropy_with_logits(tf.eye(64), scores)

    data = dict(x=tf.data.Dataset.from_tensors((X[:, :8], Y)))
    self.assertLen(self.train(keras, None, make, data, loss), 1)

  @lib.each_keras
  def test_the_search_leaves_a_generator_and_a_shared_input(self, keras):
    class Noisy(keras.Model):
      def __init__(self):
        super().__init__()
        self.dense = keras.layers.Dense(2)
        self.generator = tf.random.Generator.from_seed(1)

      def call(self, x):
        return self.dense(x["rows"] * x["factors"] + self.generator.normal([3]))

    x = dict(factors=lib.normal(3), rows=X[:, 0])
    data = dict(x=tf.data.Dataset.from_tensors((x, Y)), epochs=2)
    self.assertLen(self.train(keras, None, lambda _: Noisy(), data), 1)

  @lib.each_keras
  def test_a_step_whose_trial_would_take_data_is_refused(self, keras):
    iterator = iter(tf.data.Dataset.range(9, output_type=tf.float32))

    def read(y, predicted):
      return (y - predicted) ** 2 * next(iterator)

    def call_python(y, predicted):
      factor = tf.py_function(lambda: next(iterator), [], tf.float32)
      return (y - predicted) ** 2 * tf.reshape(factor, [])

    for loss, op in (read, "IteratorGetNext"), (call_python, "EagerPyFunc"):
      model = lib.compiled(make_model(keras), keras, loss)
      keras_api.enable_microbatching(model, "auto")
      with self.assertRaisesRegex(ValueError, op + ".*a number as the size"):
        model.fit(X[:, :8], Y, verbose=0)
    self.assertEqual(next(iterator).numpy(), 0)

  @lib.each_keras
  def test_compiling_again_starts_a_new_search(self, keras):
    model = keras_api.enable_microbatching(make_model(keras), "auto")
    with mock.patch.object(sizing, "choose", wraps=sizing.choose) as choose:
      for count in 1, 2:
        lib.compiled(model, keras, "mse")
        for _ in range(2):
          model.train_on_batch(X[:4, :8], Y[:4])
        self.assertEqual(choose.call_count, count)

  @lib.each_keras
  def test_what_does_not_fit_is_refused_before_anything_moves(self, keras):
    model = lib.compiled(make_model(keras), keras)
    keras_api.enable_microbatching(model, "auto", memory_budget=MIB)
    before = model.get_weights()
    with self.assertRaisesRegex(ValueError, "does not fit in 1.0 MiB.*smaller"):
      model.fit(X, Y, 64, verbose=0)
    self.assertAllClose(model.get_weights(), before, 0, 0)
    with self.assertRaisesRegex(ValueError, "pass a number as the size"):
      tf.function(model.train_step)((X, Y))
    with self.assertRaisesRegex(ValueError, 'needs the size "auto"'):
      keras_api.enable_microbatching(model, 4, memory_budget=MIB)
    keras_api.disable(model).fit(X[:, :2], Y, 64, verbose=0)


class MeterTest(TestCase):
  def measure(self, model, *data):
    return sum(keras_api.measure_peak_memory(model, *data).peak_bytes.values())

  @lib.each_keras
  def test_it_changes_nothing(self, keras):
    layers = keras.layers.BatchNormalization, lambda: keras.layers.Dropout(0.1)
    opt = keras_api.AccumulatingOptimizer(
      keras.optimizers.Adam(), 1, loss_scale="dynamic"
    )
    model = lib.compiled(
      make_model(keras, *layers, depth=1), keras, optimizer=opt, metrics=["mae"]
    )
    model.train_on_batch(X[:, :8], Y)
    before = read_state(model)
    report = keras_api.measure_peak_memory(model, X[:, :8], Y)
    self.assertAllClose(read_state(model), before, 0, 0)
    self.assertEqual([int(x) for x in opt.counters], [0, 1, 0, 2**15])
    self.assertIn("optimizer slots", str(report))

  @lib.main_keras_and([make_model])
  def test_it_sees_what_micro_batches_save(self, keras, make):
    for compiles in False, True:
      model = lib.compiled(make(keras), keras, jit_compile=compiles)
      whole = self.measure(model, X, Y)
      keras_api.enable_microbatching(model, 8)
      # Each of three layers keeps 16 MiB.
      self.assertBetween(whole / MIB, 40, 160)
      self.assertLess(self.measure(model, X, Y), whole / 2)

  @lib.main_keras_and([lib.compiled])
  def test_it_points_to_the_chunked_loss(self, keras, compiled):
    layers = [keras.layers.Embedding(4096, 8), keras.layers.Dense(4096)]
    loss = keras.losses.SparseCategoricalCrossentropy(True)
    model, ids = (
      compiled(keras.Sequential(layers), keras, loss),
      np.ones([32, 64], "i"),
    )
    report = keras_api.measure_peak_memory(model, ids, ids)
    self.assertIn("chunked_softmax_cross_entropy", str(report))

  def test_a_container_limits_what_is_free(self):
    if not lib.PACKAGES:
      self.skipTest("Only `hr.keras` asks, and it needs Keras 2.15 or later.")
    root = pathlib.Path(self.path()).parent
    (root / "memory.current").write_text("700\n")
    (root / "memory.stat").write_text("anon 600\ninactive_file 50\n")
    with mock.patch.object(gauges, "_CGROUP_ROOT", root):
      (root / "memory.max").write_text("1000\n")
      self.assertEqual(gauges.find_free_bytes("CPU:0"), 350)
      (root / "memory.max").write_text("max\n")
      self.assertGreater(gauges.find_free_bytes("CPU:0"), MIB)


if __name__ == "__main__":
  tf.test.main()
