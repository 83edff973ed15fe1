"""`hr.keras.AccumulatingOptimizer`, against known values and bare ones."""

import os
import pickle
import subprocess
import sys
from unittest import mock

import numpy as np
import tensorflow as tf

from ... import clipping, keras_api, loss_scale
from ..testing import keras_testlib as lib
from ..testing import training_testlib

training_testlib.use_two_cpus()
Accumulating = keras_api.AccumulatingOptimizer


def identity_loss(y, predicted):
  return predicted


def one_weight(keras, optimizer, cls=None, **options):
  """A model whose weight starts at 0, and has its input for a gradient."""
  x = keras.Input([1])
  layer = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
  model = (cls or keras.Model)(x, layer(x))
  model.compile(optimizer, identity_loss, **options)
  return model


def fit(model, inputs, batch_size=1, **options):
  x = np.float32(inputs)[:, None]
  model.fit(x, x, batch_size, verbose=0, shuffle=False, **options)
  return model.get_weights()[0].item()


def recommender(keras, make_optimizer, **options):
  """Has a dense gradient and a sparse one."""
  keras.backend.clear_session()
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


def train(model, batch_size, rows=slice(None)):
  model.fit(IDS[rows], TARGETS[rows], batch_size, verbose=0, shuffle=False)
  return model


def scaled_adam(keras):
  scale = loss_scale.DynamicLossScale(4.0, increment_period=2)
  return Accumulating(keras.optimizers.Adam(0.1), 3, loss_scale=scale)


class KnownValuesTest(lib.TestCase):
  @lib.each_keras
  def test_a_schedule_counts_updates(self, keras):
    rate = keras.optimizers.schedules.PiecewiseConstantDecay([0], [1.0, 0.5])
    opt = Accumulating(keras.optimizers.SGD(rate), 2, loss_scale="dynamic")
    self.assertEqual(fit(one_weight(keras, opt), [1, 3, 4, 8]), -5)
    self.assertEqual(int(opt.iterations.numpy()), 2)
    self.assertEqual([float(x) for x in opt.counters], [0, 2, 0, 2**15])

  @lib.each_keras
  def test_a_callback_sets_the_rate(self, keras):
    opt = Accumulating(keras.optimizers.SGD(9.0), 2)
    rates = keras.callbacks.LearningRateScheduler(lambda i: [1.0, 0.5][i])
    model = one_weight(keras, opt)
    self.assertEqual(fit(model, [1, 3], epochs=2, callbacks=[rates]), -3)
    self.assertEqual(opt.learning_rate.numpy(), 0.5)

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
  def test_the_inner_settings_can_be_read_and_set(self, keras):
    opt = Accumulating(keras.optimizers.SGD(1.0, momentum=0.9), 2)
    opt.momentum = 0.5
    self.assertEqual(fit(one_weight(keras, opt), [1, 3, 4, 8]), -2 - 7)
    self.assertEqual((opt.momentum, opt.nesterov), (0.5, False))

  @lib.each_keras
  def test_an_average_that_has_seen_no_update_is_not_used(self, keras):
    opt = Accumulating(keras.optimizers.SGD(1.0, use_ema=True), 4)
    model = one_weight(keras, opt)
    model.set_weights([np.ones([1, 1])])
    self.assertEqual(fit(model, [1, 3]), 1)

  @lib.each_keras
  def test_a_train_step_must_scale_its_loss(self, keras):
    class Model(keras.Model):
      scales = True

      def train_step(self, data):
        with tf.GradientTape() as tape:
          loss = tf.reduce_mean(self(data[0]))
          if self.scales:
            loss = self.optimizer.scale_loss(loss)
        gradients = tape.gradient(loss, self.weights)
        self.optimizer.apply_gradients(zip(gradients, self.weights))
        return {}

    opt = Accumulating(keras.optimizers.SGD(1.0), 2, loss_scale=1024)
    model = one_weight(keras, opt, Model)
    self.assertEqual(fit(model, [1, 3]), -2)
    model.scales, model.train_function = False, None
    with self.assertRaisesRegex(ValueError, r"those of `scale_loss\(loss\)`"):
      fit(model, [1, 3])

  @lib.each_keras
  def test_weight_transform_and_flush_in_a_loop(self, keras):
    for wrap in (lambda f: f), tf.function, tf.function(jit_compile=True):
      w = tf.Variable(0.0)
      clip = clipping.clip_by_global_norm(3.0)
      sgd = keras.optimizers.SGD(1.0)
      opt = Accumulating(sgd, 2, loss_scale=8, transform=clip)
      opt.flush()

      @wrap
      def step(x, opt=opt, w=w):
        opt.minimize(lambda: tf.reduce_mean(w * x), [w], weight=tf.size(x))

      trail = []
      for batch in [4.0], [1.0, 1.0, 2.0], [9.0]:
        step(tf.constant(batch))
        trail.append(float(w))
      self.assertEqual(opt.counters.micro_step, 1)
      opt.flush()
      self.assertAllClose([*trail, float(w)], [0, -2, -2, -5])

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

    want, half = train(make(), 4), train(make(), 4, slice(16))
    whole, weights = self.path("m.keras"), self.path("m.weights.h5")
    half.save(whole)
    half.save_weights(weights)
    prefix = tf.train.Checkpoint(model=half, opt=half.optimizer).save(
      self.path()
    )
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
  def test_the_golden_file_opens_in_a_new_program(self, keras):
    """It holds a window of 2 after the inputs 1, 3 and 5, with momentum 0.5."""
    name = "keras_3.keras" if lib.is_3(keras) else "keras_2.keras"
    path = os.path.join(os.path.dirname(__file__), "testdata", name)
    program = f"""
import numpy as np, tf_headroom.keras_api, {keras.__name__} as keras
loss = lambda y, predicted: predicted
model = keras.models.load_model({path!r}, dict(identity_loss=loss))
model.train_on_batch(np.float32([[7]]), np.float32([[0]]))
print(model.get_weights()[0].item(), *map(float, model.optimizer.counters))"""
    printed = subprocess.check_output(
      [sys.executable, "-c", program], text=True
    )
    self.assertEqual(printed.split(), "-9.0 0.0 2.0 0.0 16.0".split())

  @lib.each_keras
  def test_two_replicas_resume_on_one_device(self, keras):
    path = self.path("m.weights.h5")
    with lib.strategy().scope():
      both = one_weight(keras, Accumulating(keras.optimizers.SGD(1.0), 2))
    fit(both, [1, 3], 2)
    both.save_weights(path)
    single = one_weight(keras, Accumulating(keras.optimizers.SGD(1.0), 2))
    with lib.strategy().scope():
      again = one_weight(keras, Accumulating(keras.optimizers.SGD(1.0), 2))
    for model in single, again:
      model.load_weights(path)
      self.assertEqual(fit(model, [5, 7], 2), -4)

  @lib.each_keras
  def test_before_the_first_step_after_a_restore(self, keras):
    def make():
      return one_weight(keras, Accumulating(keras.optimizers.SGD(1.0), 3))

    saved, loaded, restored = make(), make(), make()
    fit(saved, [1, 3])
    weights = self.path("model.weights.h5")
    saved.save_weights(weights)
    loaded.load_weights(weights)
    path = tf.train.Checkpoint(opt=saved.optimizer).save(self.path())
    tf.train.Checkpoint(opt=restored.optimizer).restore(path).expect_partial()
    for model in loaded, restored:
      self.assertEqual(int(model.optimizer.counters.micro_step), 2)
      with self.assertRaisesRegex(ValueError, "not yet in place"):
        model.optimizer.flush()
    loaded.optimizer.learning_rate = 0.25  # It must outlast the file's.
    copy = pickle.loads(pickle.dumps(loaded.optimizer))
    self.assertEqual(int(copy.counters.micro_step), 2)
    loaded.optimizer.build(loaded.trainable_weights)
    loaded.optimizer.flush()
    self.assertEqual(loaded.get_weights()[0].item(), -0.5)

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
    fit(model, [-5])
    model.save(path)
    loaded = keras.models.load_model(path, {"identity_loss": identity_loss})
    with self.assertRaisesRegex(ValueError, "loaded without its `transform`"):
      fit(loaded, [1])
    loaded.compile(make().optimizer, identity_loss)
    loaded.load_weights(path)
    self.assertAllClose(fit(loaded, [1]), 1)


class MisuseTest(lib.TestCase):
  @lib.each_keras
  def test_a_loss_scale_optimizer_inside_hands_over_its_settings(self, keras):
    sgd = keras.optimizers.SGD(1.0)
    stock = keras.mixed_precision.LossScaleOptimizer(
      sgd, initial_scale=4.0, dynamic_growth_steps=1
    )
    opt = Accumulating(stock, 2)
    self.assertIs(opt.inner_optimizer, sgd)
    self.assertEqual(fit(one_weight(keras, opt), [1, 3]), -2)
    self.assertEqual(opt.counters.loss_scale, 8)
    with self.assertRaisesRegex(ValueError, "cannot work with a second"):
      Accumulating(stock, 2, loss_scale=2)
    with self.assertRaisesRegex(ValueError, "cannot work with a second"):
      keras.mixed_precision.LossScaleOptimizer(opt)

  @lib.each_keras
  def test_refusals(self, keras):
    sgd = keras.optimizers.SGD
    opt = Accumulating(sgd(), 2, loss_scale=2)
    w, other = tf.Variable(0.0), tf.Variable(0.0)
    opt.minimize(lambda: w * 1.0, [w])
    refused = [
      ("must be a Keras optimizer", lambda: Accumulating("sgd", 2)),
      ("`steps` must be", lambda: Accumulating(sgd(), 0)),
      ("accumulates gradients itself", lambda: Accumulating(opt, 2)),
      ("unscales by itself", lambda: opt.get_unscaled_gradients([1.0])),
      ("unscales by itself", lambda: opt.compute_gradients(w.value, [w])),
      ("it was not called", lambda: opt.apply([1.0], [w])),
      ("2 gradients for 1 variables", lambda: opt.apply([1.0, 2.0])),
      ("needs the `tape`", lambda: opt.minimize(w * 1.0, [w])),
      ("other variables", lambda: opt.minimize(lambda: other * 1.0, [other])),
    ]
    if lib.is_3(keras):
      own, scaled = sgd(gradient_accumulation_steps=2), sgd(loss_scale_factor=2)
      refused += [
        ("accumulates gradients itself", lambda: Accumulating(own, 2)),
        ("cannot work with a second", lambda: Accumulating(scaled, 2)),
      ]
    for message, call in refused:
      with self.assertRaisesRegex(ValueError, message):
        call()
    self.assertEqual(opt.counters.micro_step, 1)

  @lib.each_keras
  def test_an_unsupported_keras_is_named(self, keras):
    sgd = keras.optimizers.SGD()
    for patch, message in [
      (mock.patch.object(keras, "__version__", "3.0.5"), "least version"),
      (mock.patch.object(keras, "__version__", "2.14.0"), "2.15 or later"),
      (mock.patch.object(keras.backend, "backend", lambda: "jax"), '"jax"'),
    ]:
      with patch, self.assertRaisesRegex(ValueError, message):
        Accumulating(sgd, 2)

  @lib.each_keras
  def test_float16_with_no_scale_is_warned_of(self, keras):
    opt = Accumulating(keras.optimizers.SGD(1.0), 2)
    with lib.policy(keras, "mixed_float16"), lib.warnings() as given:
      fit(one_weight(keras, opt), [1, 3])
    self.assertIn("has no loss scale", " ".join(given))


if __name__ == "__main__":
  tf.test.main()
