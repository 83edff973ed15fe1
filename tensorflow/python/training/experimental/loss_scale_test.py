"""The scale policies, beside the installed stock classes."""

import inspect

from absl.testing import parameterized
import numpy as np
import tensorflow.compat.v1 as tf
from tensorflow.python.eager import context
from tensorflow.python.training.experimental import loss_scale as stock

from . import loss_scale
from ._src.testing import training_testlib as lib

lib.use_two_cpus()


def trail(make, gradients, mode=()):
  """(scale, whether to apply) after each gradient."""
  with lib.graph(*mode):
    scale = make()
    g = tf.placeholder(tf.float32, [])
    update, good = scale.update({"a": [g, None], "b": tf.ones([2])})
    value, good = scale(), tf.identity(good)
    found = []
    with lib.start() as session:
      for each in gradients:
        verdict = session.run([update, good], {g: each})[1]
        found.append((session.run(value), verdict))
    return found


class StockTest(lib.TestCase):
  def test_the_modules_differ(self):
    if loss_scale.__name__.startswith("tensorflow"):
      self.skipTest("Inside a fork, the stock module is ours.")
    self.assertIsNot(stock.DynamicLossScale, loss_scale.DynamicLossScale)

  @parameterized.product(
    mode=[(False, False), (True, True)],
    args=[(), (8, 2), (3, 1, 1.5), (16, 3.0, 1), (2.0**125, 1)],
  )
  def test_dynamic_scale_moves_as_stock(self, mode, args):
    gradients = np.random.RandomState(0).choice(
      [1, np.inf, np.nan], 40, p=[0.7, 0.2, 0.1]
    )
    gradients = [1] * 6 + list(gradients) + [np.inf] * 18
    self.assertEqual(
      trail(lambda: loss_scale.DynamicLossScale(*args), gradients, mode),
      trail(lambda: stock.DynamicLossScale(*args), gradients, mode),
    )

  def test_fixed_scale_is_as_stock(self):
    self.assertEqual(
      trail(lambda: loss_scale.FixedLossScale(3), [1, np.inf]),
      trail(lambda: stock.FixedLossScale(3), [1, np.inf]),
    )

  @parameterized.product(
    identifier=[3, 2.5, "dynamic"], mode=[lib.graph, context.eager_mode]
  )
  def test_repr_config_and_variables(self, identifier, mode):
    def describe(module):
      with mode():
        scale = module.get(identifier)
        self.assertIs(module.get(scale), scale)
        copy = type(scale).from_config(scale.get_config())
        weights = [
          (v.name, v.dtype, v.trainable) for v in copy._weights.values()
        ]
        return repr(scale), copy.get_config(), weights

    self.assertEqual(describe(loss_scale), describe(stock))

  def test_signatures_begin_as_stock(self):
    for name in "FixedLossScale", "DynamicLossScale":
      ours, theirs = (
        inspect.getfullargspec(inspect.unwrap(getattr(module, name).__init__))
        for module in (loss_scale, stock)
      )
      self.assertEqual(
        (ours.args, ours.defaults), (theirs.args, theirs.defaults)
      )

  @parameterized.parameters(
    ("FixedLossScale", "8", "must be a Python int or float"),
    ("FixedLossScale", 0.5, "must be at least 1"),
    ("get", "auto", "Could not interpret loss scale identifier: auto"),
  )
  def test_errors_as_stock(self, name, argument, message):
    for module in loss_scale, stock:
      with self.assertRaisesRegex(ValueError, message):
        getattr(module, name)(argument)

  def test_what_tensorflow_reads(self):
    with lib.graph():
      self.assertEqual(loss_scale.FixedLossScale(2)._loss_scale_value, 2.0)
      scale = loss_scale.DynamicLossScale(4, 5, 6)
      self.assertEqual(
        (scale.initial_loss_scale, scale.increment_period, scale.multiplier),
        (4, 5, 6),
      )
      self.assertIs(
        loss_scale.get_loss_scale_weights(scale)[1], scale._num_good_steps
      )
      with self.assertRaisesRegex(RuntimeError, "Duplicate variables"):
        scale._add_weight("good_steps", 0)
    self.assertIsNone(loss_scale.get(None))
    with self.assertRaisesRegex(TypeError, "abstract"):
      loss_scale.LossScale()


class DynamicTest(lib.TestCase):
  def scales(self, gradients, *args, **options):
    found = trail(
      lambda: loss_scale.DynamicLossScale(*args, **options), gradients
    )
    self.assertEqual([good for _, good in found], list(np.isfinite(gradients)))
    return [scale for scale, _ in found]

  def test_limits(self):
    self.assertEqual(
      self.scales(
        [1, 1, 1] + [np.inf] * 5, 1, 1, min_loss_scale=0.25, max_loss_scale=3
      ),
      [2, 3, 3, 1.5, 0.75, 0.375, 0.25, 0.25],
    )

  def test_hysteresis(self):
    inf = np.inf
    self.assertEqual(
      self.scales([inf, 1, inf, inf, inf, 1, inf], 16, hysteresis=2),
      [16, 16, 16, 8, 4, 4, 4],
    )

  def test_config_keeps_the_extra_arguments(self):
    options = {"min_loss_scale": 0.5, "max_loss_scale": 8.0, "hysteresis": 3}
    with lib.graph():
      config = loss_scale.DynamicLossScale(2, **options).get_config()
      copy = loss_scale.DynamicLossScale.from_config(config)
      self.assertDictContainsSubset(options, copy.get_config())
      self.assertIn("hysteresis=3", repr(copy))

  @parameterized.parameters(
    ("initial_loss_scale", 0),
    ("initial_loss_scale", np.nan),
    ("initial_loss_scale", 1e39),
    ("initial_loss_scale", 0.5),
    ("increment_period", 0),
    ("increment_period", 0.5),
    ("increment_period", np.inf),
    ("increment_period", True),
    ("multiplier", 0.5),
    ("min_loss_scale", 0),
    ("max_loss_scale", 4),
    ("hysteresis", 0),
  )
  def test_senseless_arguments(self, name, value):
    with lib.graph() as graph, self.assertRaisesRegex(ValueError, name):
      loss_scale.DynamicLossScale(**{name: value})
    self.assertEmpty(graph.get_operations())

  @parameterized.parameters(np.nan, np.inf, True)
  def test_senseless_fixed_scale(self, value):
    with self.assertRaisesRegex(ValueError, "loss_scale_value"):
      loss_scale.FixedLossScale(value)

  def test_the_period_survives_a_restore(self):
    path = self.path()
    with lib.graph():
      scale = loss_scale.DynamicLossScale(8, 4)
      update, _ = scale.update([])
      with lib.start() as session:
        for _ in range(3):
          session.run(update)
        tf.train.Saver().save(session, path)
      with lib.start() as session:
        tf.train.Saver().restore(session, path)
        session.run(update)
        self.assertEqual(session.run(scale()), 16)

  @parameterized.parameters(
    (2**15, {"max_loss_scale": 64}, [64, 64, 32, 32, 64]),
    (2, {"min_loss_scale": 16}, [16, 16, 16, 16, 32]),
    (0.25, {}, [1, 1, 1, 1, 2]),
  )
  def test_limits_hold_for_a_restored_scale(self, saved, limits, expected):
    for by_name in True, False:
      with lib.graph():
        scale = loss_scale.DynamicLossScale(saved, min_loss_scale=0.25)
        saver = tf.train.Saver() if by_name else tf.train.Checkpoint(s=scale)
        with lib.start() as session:
          path = saver.save(*[session] * by_name, self.path())
      with lib.graph():
        scale = loss_scale.DynamicLossScale(32, 2, **limits)
        g = tf.placeholder(tf.float32, [])
        update, _ = scale.update([g])
        with lib.start() as session:
          if by_name:
            tf.train.Saver().restore(session, path)
          else:
            tf.train.Checkpoint(s=scale).restore(path).run_restore_ops()
          found = [session.run(scale())]
          for each in 1, np.inf, 1, 1:
            session.run(update, {g: each})
            found.append(session.run(scale()))
      self.assertEqual(found, expected)

  def test_repr_shows_the_scale_in_use(self):
    with context.eager_mode():
      scale = loss_scale.DynamicLossScale(8, max_loss_scale=64)
      scale._current_loss_scale.assign(1024)
      self.assertIn("current_loss_scale=64.0,", repr(scale))

  @parameterized.named_parameters(*lib.MODES)
  def test_the_update_serves_as_a_tensor_and_as_an_op(self, *mode):
    with lib.graph(*mode):
      scale = loss_scale.DynamicLossScale(1, 1)
      g = tf.placeholder(tf.float32, [])
      update, _ = scale.update([g])
      with tf.control_dependencies([update]):
        waiting = tf.no_op()
      maybe = tf.cond(g > 0, lambda: scale.update([g])[0], tf.no_op)
      uses = [tf.identity(update), tf.group(update), waiting, maybe]
      with lib.start() as session:
        for count, use in enumerate(uses, 1):
          session.run(use, {g: 1})
          self.assertEqual(session.run(scale()), 2**count)
        self.assertIsNone(update.run({g: np.inf}))
        update.run(feed_dict={g: np.inf}, session=session)
        self.assertEqual(session.run(scale()), 4)

  def test_sparse_and_half_gradients_eagerly(self):
    with context.eager_mode():
      scale = loss_scale.DynamicLossScale(8)
      for dtype in tf.float16, tf.bfloat16, tf.float64:
        rows = tf.IndexedSlices(tf.cast([np.inf], dtype), tf.constant([3]))
        self.assertFalse(scale.update([rows])[1])
      self.assertEqual(scale().numpy(), 1)

  def test_overflow_on_one_replica_counts_on_all(self):
    with lib.graph():
      strategy = lib.mirrored()
      with strategy.scope():
        scale = loss_scale.DynamicLossScale(8, 1)
        g = tf.placeholder(tf.float32, [2])
        parts = iter(tf.unstack(g))
        each = strategy.extended.call_for_each_replica(lambda: next(parts))
        update, good = scale.update([each])
        with self.assertRaisesRegex(ValueError, "cross-replica context"):
          strategy.extended.call_for_each_replica(lambda: scale.update([]))
      copies = list(scale._current_loss_scale.values)
      with lib.start() as session:
        self.assertFalse(session.run([update, good], {g: [1, np.inf]})[1])
        self.assertEqual(session.run(copies), [4, 4])
        self.assertTrue(session.run([update, good], {g: [1, 2]})[1])
        self.assertEqual(session.run(copies), [8, 8])


if __name__ == "__main__":
  tf.test.main()
