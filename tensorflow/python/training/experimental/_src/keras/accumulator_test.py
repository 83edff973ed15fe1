"""`hr.keras.AccumulatingOptimizer`, against known values."""

import os
import pickle
import subprocess
import sys
from unittest import mock

import numpy as np
import tensorflow as tf

from ... import clipping, keras_api, loss_scale
from ..testing import keras_testlib as lib
from ..testing.keras_accumulation_testlib import fit, one_weight, train_on_each

Accumulating = keras_api.AccumulatingOptimizer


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
    self.assertEqual(fit(model, [1, np.inf]), 1)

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


class FilesTest(lib.TestCase):
  @lib.each_keras
  def test_the_golden_file_opens_in_a_new_program(self, keras):
    """It holds a window of 2 after the inputs 1, 3 and 5, with momentum 0.5.

    That window has no weights. It ends without them, and the next has some.
    """
    name = "keras_3.keras" if lib.is_3(keras) else "keras_2.keras"
    path = os.path.join(os.path.dirname(__file__), "testdata", name)
    program = f"""
import numpy as np, tf_headroom.keras_api, {keras.__name__} as keras
loss = lambda y, predicted: predicted
model = keras.models.load_model({path!r}, dict(identity_loss=loss))
model.train_on_batch(np.float32([[6], [8]]), np.float32([[0], [0]]))
print(model.get_weights()[0].item(), *map(float, model.optimizer.counters))
x = np.float32([[0], [0], [0], [4]])
model.fit(x, x, 3, verbose=0, shuffle=False)
print(model.get_weights()[0].item())"""
    printed = subprocess.check_output(
      [sys.executable, "-c", program], text=True
    )
    self.assertEqual(printed.split(), "-9.0 0.0 2.0 0.0 16.0 -13.5".split())

  @lib.each_keras
  def test_before_the_first_step_after_a_restore(self, keras):
    def make():
      return one_weight(keras, Accumulating(keras.optimizers.SGD(1.0), 3))

    saved, loaded, restored = make(), make(), make()
    train_on_each(saved, [1, 3])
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
  def test_a_pickle_of_an_earlier_release_opens(self, keras):
    """Such a pickle calls `_unpickled` by name, with these arguments."""
    sgd = keras.optimizers.SGD(1.0)
    config = {
      "opt": keras.saving.serialize_keras_object(sgd),
      "steps": 2,
      "loss_scale": None,
      "reduction": "mean",
      "max_consecutive_skips": 100,
      "name": "AccumulatingOptimizer",
      "lost": [],
    }
    arrays = {
      "window_begun": np.int64(1),
      "window_micro_step": np.int64(1),
      "window_weight": np.float64(1 + 2**-36),
      "sum_0": np.float32(3),
    }
    arguments = pickle.dumps((Accumulating, keras.__name__, config, arrays), 0)
    function = f"c{Accumulating.__module__}\n_unpickled\n".encode()
    self.assertEndsWith(Accumulating.__module__, ".keras_optimizer")
    opt = pickle.loads(function + arguments[:-1] + pickle.REDUCE + pickle.STOP)
    w = tf.Variable(0.0)
    opt.apply([tf.constant(5.0)], [w])
    self.assertEqual(float(w), -4)

  @lib.each_keras
  def test_the_config_names_the_arguments_that_it_loses(self, keras):
    class CustomScale(loss_scale.FixedLossScale):
      pass

    opt = Accumulating(
      keras.optimizers.SGD(), tf.Variable(2), loss_scale=CustomScale(8)
    )
    self.assertEqual(opt.get_config()["lost"], ["loss_scale", "steps"])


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
  def test_a_sparse_sum_is_refused_under_xla(self, keras):
    table, opt = (
      tf.Variable([0.0, 0.0]),
      Accumulating(keras.optimizers.SGD(), 2),
    )

    def step():
      opt.minimize(lambda: tf.gather(table, 1), [table])

    step()
    with self.assertRaisesRegex(ValueError, "was made sparse, without XLA"):
      tf.function(step, jit_compile=True, autograph=False)()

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
