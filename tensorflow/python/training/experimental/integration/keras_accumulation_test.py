"""`hr.keras.AccumulatingOptimizer` with replicas, XLA and Keras's files."""

import numpy as np
import tensorflow as tf

from .. import clipping, keras_api, loss_scale
from .._src.testing import keras_testlib as lib
from .._src.testing import training_testlib
from .._src.testing.keras_accumulation_testlib import (
  after_epoch,
  fit,
  identity_loss,
  one_weight,
  train_on_each,
)

training_testlib.use_two_cpus()
Accumulating = keras_api.AccumulatingOptimizer


def recommender(keras, make_optimizer, **options):
  """Returns a model that has a dense gradient and a sparse one."""
  keras.utils.set_random_seed(1)
  constraint = keras.constraints.MaxNorm(0.7)
  model = keras.Sequential(
    [
      keras.Input([1], dtype="int32"),
      keras.layers.Embedding(40, 3),
      keras.layers.Flatten(),
      keras.layers.Dense(2, kernel_constraint=constraint),
    ]
  )
  model.compile(make_optimizer(), "mse", **options)
  return model


IDS = np.random.RandomState(0).permutation(40)[:36, None].astype(np.int32)
TARGETS = lib.normal(36, 2)


def train(model, batch_size, rows=slice(None), **options):
  x, y = IDS[rows], TARGETS[rows]
  model.fit(x, y, batch_size, verbose=0, shuffle=False, **options)
  return model


def scaled_adam(keras):
  scale = loss_scale.DynamicLossScale(4.0, increment_period=2)
  return Accumulating(keras.optimizers.Adam(0.1), 3, loss_scale=scale)


class KnownValuesTest(lib.TestCase):
  @lib.each_keras
  def test_two_replicas_in_float16_skip_a_window_together(self, keras):
    with lib.policy(keras, "mixed_float16"), lib.strategy().scope():
      default = Accumulating(keras.optimizers.SGD(1.0), 2)
      scale = loss_scale.DynamicLossScale(1024)
      opt = Accumulating(keras.optimizers.SGD(1.0), 2, loss_scale=scale)
      model = one_weight(keras, opt)
    self.assertEqual(default.counters.loss_scale, 2**15)
    self.assertIs(model.optimizer, opt)
    copies = lib.strategy().experimental_local_results(
      getattr(model.weights[0], "_value", model.weights[0])
    )
    for inputs, expected in ([1, 3, 5, np.inf], 0), ([1, 3, 5, 7], -4):
      fit(model, inputs, 2)
      self.assertEqual([v.numpy().item() for v in copies], [expected] * 2)
    self.assertEqual([float(x) for x in opt.counters], [0, 1, 1, 512])

  @lib.each_keras
  def test_too_many_skips_stop_fit_under_xla(self, keras):
    for per_call, skips in (1, 3), (20, 10):
      opt = Accumulating(keras.optimizers.SGD(1.0), 2, max_consecutive_skips=3)
      model = one_weight(
        keras, opt, jit_compile=True, steps_per_execution=per_call
      )
      with self.assertRaisesRegex(tf.errors.OpError, "3 windows in a row"):
        fit(model, [np.nan] * 20)
      self.assertEqual(opt.counters.skipped_updates, skips)
      self.assertEqual(fit(model, [1, 3]), -2)

  @lib.each_keras
  def test_replicas_are_weighed_and_summed_once_a_window(self, keras):
    strategy = lib.strategy()
    with strategy.scope():
      w = tf.Variable(0.0)
      opt = Accumulating(keras.optimizers.SGD(1.0), 2)

    def step(x, count):
      loss = lambda: w * x / 2  # noqa: E731
      opt.minimize(loss, [w], weight=count)

    @tf.function
    def run(xs, counts):
      each = strategy.experimental_distribute_values_from_function
      pick = lambda values: each(  # noqa: E731
        lambda context: values[context.replica_id_in_sync_group]
      )
      strategy.run(step, (pick(xs), pick(counts)))

    arguments = tf.constant([1.0, 3.0]), tf.constant([1.0, 3.0])
    run(*arguments)
    run(tf.constant([5.0, 7.0]), tf.constant([4.0, 0.0]))
    self.assertAllClose(w.numpy(), -(1 + 9 + 20) / 8)
    # Outside the branch that updates, no op takes both replicas' gradients.
    graph = run.get_concrete_function(*arguments).graph
    types = [op.type for op in graph.get_operations()]
    self.assertIn("If", types)
    self.assertNoCommonElements(types, ["AddN", "CollectiveReduceV2"])


class OracleTest(lib.TestCase):
  @lib.each_keras
  def test_fit_equals_the_bare_optimizer_on_whole_windows(self, keras):
    def adamw():
      rate = keras.optimizers.schedules.ExponentialDecay(0.1, 1, 0.5)
      return keras.optimizers.AdamW(
        rate, 0.1, use_ema=True, global_clipnorm=0.3
      )

    def sgd():
      return keras.optimizers.SGD(0.5, momentum=0.5)

    for make, options in (adamw, {}), (sgd, {"jit_compile": True}):
      want = train(recommender(keras, make), 12)
      model = recommender(keras, lambda m=make: Accumulating(m(), 3), **options)
      self.assertSameWeights(train(model, 4), want)

  @lib.each_keras
  def test_two_replicas_equal_the_bare_optimizer(self, keras):
    def make():
      return keras.optimizers.AdamW(0.1, 0.1, clipvalue=9.0, use_ema=True)

    def build(make_optimizer):
      keras.utils.set_random_seed(1)
      with lib.strategy().scope():
        model = lib.dense(keras)
        model.compile(make_optimizer(), "mse")
      return model

    x, y = lib.normal(24, 3), lib.normal(24, 2)
    want, got = build(make), build(lambda: Accumulating(make(), 3))
    want.fit(x, y, 12, verbose=0, shuffle=False)
    got.fit(x, y, 4, verbose=0, shuffle=False)
    self.assertSameWeights(got, want)

  @lib.each_keras
  def test_it_composes_with_micro_batches(self, keras):
    sgd = lambda: keras.optimizers.SGD(0.5)  # noqa: E731
    want = train(recommender(keras, sgd), 18)
    model = recommender(keras, lambda: Accumulating(sgd(), 2, loss_scale=8))
    keras_api.enable_microbatching(model, 4)
    self.assertSameWeights(train(model, 9), want)


class ResumeTest(lib.TestCase):
  def assertResumes(self, keras, model, want):
    train(model, 4, slice(16, None))
    self.assertSameWeights(model, want, 1e-6)
    self.assertAllEqual(model.optimizer.counters, want.optimizer.counters)
    self.assertEqual(model.optimizer.iterations.numpy(), 3)

  @lib.each_keras
  def test_in_mid_window(self, keras):
    def make(**options):
      return recommender(keras, lambda: scaled_adam(keras), **options)

    def save():
      half.save(whole)
      half.save_weights(weights)
      tf.train.Checkpoint(model=half, opt=half.optimizer).write(prefix)

    want, half = train(make(), 4), make()
    whole, weights, prefix = map(self.path, ["m.keras", "m.weights.h5", "m"])
    train(half, 4, slice(16), **after_epoch(keras, save))
    with self.subTest("a .keras file, saved again before any step"):
      keras.models.load_model(whole).save(whole)
      loaded = keras.models.load_model(whole)
      self.assertEqual(loaded.optimizer.counters.micro_step, 1)
      self.assertResumes(keras, loaded, want)
    with self.subTest("weights, into an optimizer that has trained"):
      loaded.load_weights(weights)
      self.assertResumes(keras, loaded, want)
    with self.subTest("weights, into a new optimizer, with dense sums"):
      fresh = make(jit_compile=True)
      fresh.load_weights(weights)
      self.assertResumes(keras, fresh, want)
    with self.subTest("a tf.train.Checkpoint"):
      fresh = make()
      tf.train.Checkpoint(model=fresh, opt=fresh.optimizer).restore(prefix)
      self.assertResumes(keras, fresh, want)

  @lib.each_keras
  def test_two_replicas_resume_on_one_device(self, keras):
    path = self.path("m.weights.h5")
    with lib.strategy().scope():
      both = one_weight(keras, Accumulating(keras.optimizers.SGD(1.0), 2))
    fit(both, [1, 3], 2, **after_epoch(keras, lambda: both.save_weights(path)))
    single = one_weight(keras, Accumulating(keras.optimizers.SGD(1.0), 2))
    with lib.strategy().scope():
      again = one_weight(keras, Accumulating(keras.optimizers.SGD(1.0), 2))
    for model in single, again:
      model.load_weights(path)
      self.assertEqual(fit(model, [5, 7], 2), -4)

  @lib.each_keras
  def test_it_takes_over_from_the_bare_optimizer(self, keras):
    adam, path = lambda: keras.optimizers.Adam(0.1), self.path("m.weights.h5")
    bare = train(recommender(keras, adam), 12, slice(12))
    bare.save_weights(path)
    model = recommender(keras, lambda: Accumulating(adam(), 3))
    model.load_weights(path)
    rest = slice(12, None)
    self.assertSameWeights(train(model, 4, rest), train(bare, 12, rest))
    other = recommender(keras, lambda: Accumulating(keras.optimizers.SGD(), 3))
    with self.assertRaisesRegex(ValueError, "another kind of optimizer"):
      other.load_weights(path)
      train(other, 4)

  @lib.each_keras
  def test_a_loaded_optimizer_never_trains_without_its_transform(self, keras):
    def make():
      clip = clipping.clip_by_global_norm(1.0)
      sgd = keras.optimizers.SGD(1.0)
      return one_weight(keras, Accumulating(sgd, 2, transform=clip))

    model, path = make(), self.path("m.keras")
    train_on_each(model, [-5])
    model.save(path)
    loaded = keras.models.load_model(path, {"identity_loss": identity_loss})
    with self.assertRaisesRegex(ValueError, "loaded without its `transform`"):
      fit(loaded, [1])
    loaded.compile(make().optimizer, identity_loss)
    loaded.load_weights(path)
    self.assertAllClose(fit(loaded, [1]), 1)


if __name__ == "__main__":
  tf.test.main()
