"""Tests of the process-wide rewrite, against the installed stock functions."""

import importlib
import types
from unittest import mock

from absl.testing import parameterized
import numpy as np
import tensorflow.compat.v1 as tf
from tensorflow.python.platform import tf_logging

from . import (
  accumulating_optimizer,
  loss_scale,
  loss_scale_optimizer,
  mixed_precision,
)
from . import mixed_precision_global_state as flags
from ._src.compat import tf_compat
from ._src.testing import precision_testlib as lib

Accumulating = accumulating_optimizer.AccumulatingOptimizer
Scaling = loss_scale_optimizer.MixedPrecisionLossScaleOptimizer
enable = mixed_precision.enable_mixed_precision_graph_rewrite
disable = mixed_precision.disable_mixed_precision_graph_rewrite
_BOTH = (
  ("ours", mixed_precision),
  ("stock", tf_compat.stock_module("mixed_precision")),
)


def _sgd():
  return tf.train.GradientDescentOptimizer(1.0)


def _keras(name):
  return importlib.import_module("tensorflow.python.keras." + name)


class MixedPrecisionTest(tf.test.TestCase, parameterized.TestCase):
  def setUp(self):
    super().setUp()
    scope = tf.Graph().as_default()
    scope.__enter__()
    self.addCleanup(scope.__exit__, None, None, None)
    flags.set_non_mixed_precision_session_created(False)
    self.addCleanup(flags.set_using_mixed_precision_policy, False)
    self.addCleanup(disable)

  def _warnings(self, fn, *args):
    with mock.patch.object(tf_logging, "warn") as warn:
      fn(*args)
    return " ".join(call[0][0] for call in warn.call_args_list)

  @parameterized.named_parameters(*_BOTH)
  def test_new_sessions_and_functions_follow(self, module):
    def state():
      options = tf.config.optimizer.get_experimental_options()
      with tf.Session(config=tf.ConfigProto()) as session:
        rewrites = session._config.graph_options.rewrite_options
      is_on = rewrites.auto_mixed_precision == rewrites.ON
      return is_on, options["auto_mixed_precision"]

    module.enable_mixed_precision_graph_rewrite_v1(_sgd())
    self.assertEqual(state(), (True, True))
    module.disable_mixed_precision_graph_rewrite_v1()
    self.assertEqual(state(), (False, False))

  def test_the_graph_for_a_gpu_is_rewritten(self):
    self.assertEqual(lib.matmul_type_for_a_gpu(), tf.float32)
    enable(_sgd())
    self.assertEqual(lib.matmul_type_for_a_gpu(), tf.float16)
    disable()
    self.assertEqual(lib.matmul_type_for_a_gpu(), tf.float32)

  @parameterized.named_parameters(*_BOTH)
  def test_warnings(self, module):
    on = module.enable_mixed_precision_graph_rewrite_v1
    off = module.disable_mixed_precision_graph_rewrite_v1
    existing = "You already have existing Sessions that do not use mixed"
    self.assertNotIn(existing, self._warnings(on, _sgd()))
    tf.Session().close()
    self.assertNotIn(existing, self._warnings(on, _sgd()))
    self.assertEqual(self._warnings(off), "")
    self.assertIn("is already disabled", self._warnings(off))
    tf.Session().close()
    self.assertIn(existing, self._warnings(on, _sgd()))

  def test_warns_without_a_gpu(self):
    if tf.config.experimental.get_visible_devices("GPU"):
      self.skipTest("This machine has a GPU.")
    self.assertIn("No GPU of this process", self._warnings(enable, _sgd()))

  @parameterized.named_parameters(*_BOTH)
  def test_errors_leave_the_rewrite_off(self, module):
    on = module.enable_mixed_precision_graph_rewrite_v1
    with self.assertRaisesRegex(ValueError, "tf.train.Optimizer or a .*got: 1"):
      on(1)
    with self.assertRaisesRegex(
      ValueError, "not already be an instance of a MixedPrecisionLossScale"
    ):
      on(tf.train.experimental.MixedPrecisionLossScaleOptimizer(_sgd(), 2))
    with self.assertRaisesRegex(ValueError, "Could not interpret loss scale"):
      on(_sgd(), "static")
    flags.set_using_mixed_precision_policy(True)
    with self.assertRaisesRegex(ValueError, "cannot be enabled.*Policy"):
      on(_sgd())
    self.assertFalse(flags.is_mixed_precision_graph_rewrite_enabled())

  def test_a_second_scale_or_none_is_refused(self):
    for opt in (
      Scaling(_sgd(), 2),
      Accumulating(_sgd(), 2, loss_scale=2),
      Accumulating(Scaling(_sgd(), 2), 2),
    ):
      with self.assertRaisesRegex(ValueError, '"opt" must not already'):
        enable(opt)
    with self.assertRaisesRegex(ValueError, "cannot be None"):
      enable(Accumulating(_sgd(), 2), None)

  def test_a_plain_optimizer_is_wrapped(self):
    inner = _sgd()
    opt = enable(inner, 123)
    self.assertIsInstance(opt, Scaling)
    self.assertIs(opt.inner_optimizer, inner)
    self.assertEqual(repr(opt.loss_scale), "FixedLossScale(123.0)")
    self.assertEqual(enable(inner).loss_scale.initial_loss_scale, 2**15)

  def test_an_accumulating_optimizer_scales_whole_windows(self):
    opt = enable(Accumulating(_sgd(), steps=2))
    self.assertIsInstance(opt, Accumulating)
    weight, g = tf.Variable(0.0), tf.placeholder(tf.float32, [])
    through_half = tf.cast(tf.cast(weight, tf.float16), tf.float32)
    train = opt.minimize(through_half * g)
    with tf.Session() as session:
      session.run(tf.global_variables_initializer())
      # The first window is lost whole; the second would underflow unscaled.
      for value in (np.inf, 1, 2**-30, 3 * 2**-30):
        session.run(train, {g: value})
      self.assertEqual(session.run(weight), -(2**-29))
      self.assertEqual(session.run(opt.counters.loss_scale), 2**14)

  def test_keras_optimizers_and_policy(self):
    is_early = not hasattr(_keras("mixed_precision"), "policy")
    folder = "mixed_precision." + ("experimental." if is_early else "")
    scaler = _keras(folder + "loss_scale_optimizer").LossScaleOptimizer
    opt = enable(_keras("optimizer_v2.gradient_descent").SGD(), 8)
    self.assertIsInstance(opt, scaler)
    with self.assertRaisesRegex(ValueError, "instance of a LossScaleOptimizer"):
      enable(opt)
    with self.assertRaisesRegex(ValueError, "graph rewrite has already been"):
      _keras(
        folder + "policy"
      )._check_if_mixed_precision_graph_rewrite_is_enabled(
        *([] if lib.ON_1_15 else [mock.Mock()])
      )

  def test_a_keras_optimizer_takes_our_policies(self):
    sgd = _keras("optimizer_v2.gradient_descent").SGD
    weight = tf.Variable(0.0, use_resource=True)
    g = tf.placeholder(tf.float32, [])
    for policy, expected in [
      (loss_scale.FixedLossScale(8), [8, 8, 8]),
      (loss_scale.DynamicLossScale(8, 2), [8, 16, 16]),
    ]:
      opt = enable(sgd(1.0), policy)
      train = opt.minimize(lambda: weight * g, [weight])
      scale = opt.loss_scale() if callable(opt.loss_scale) else opt.loss_scale
      with tf.Session() as session:
        session.run(tf.global_variables_initializer())
        for value in expected:
          session.run(train, {g: 1})
          self.assertEqual(session.run(scale), value)
          if callable(opt.loss_scale):  # From 2.4 on, Keras only copies it.
            self.assertEqual(session.run(policy()), value)
        self.assertEqual(session.run(weight), -3)

  def test_a_keras_optimizer_drops_no_limit_in_silence(self):
    if mixed_precision.__name__.startswith("tensorflow"):
      self.skipTest("Inside a fork, Keras is given the policy itself.")
    sgd = _keras("optimizer_v2.gradient_descent").SGD()
    with self.assertRaisesRegex(ValueError, "loss_scale|loss scale"):
      enable(sgd, loss_scale.DynamicLossScale(8, max_loss_scale=8))

  @parameterized.named_parameters(("up_to_2_8", False), ("later", True))
  def test_each_form_of_tensorflows_registry(self, holds_pairs):
    class Family:
      pass

    class Scaled:
      def __init__(self, *args):
        self.args = args

    entry = (lambda *args: Scaled(*args), Scaled) if holds_pairs else Scaled
    module = types.SimpleNamespace(
      _REGISTERED_WRAPPER_OPTIMIZER_CLS={Family: entry}
    )
    opt, stock = Family(), tf_compat.stock_module
    with mock.patch.object(
      tf_compat,
      "stock_module",
      lambda name: module if name == "mixed_precision" else stock(name),
    ):
      self.assertIsInstance(enable(_sgd()), Scaling)
      self.assertEqual(enable(opt, 4).args, (opt, 4))
      with self.assertRaisesRegex(ValueError, "instance of a Scaled"):
        enable(Scaled())

  def test_a_registered_wrapper(self):
    class Family:
      pass

    class Scaled(tuple):
      pass

    opt = Family()
    mixed_precision.register_loss_scale_wrapper(
      Family, lambda *args: Scaled(args), Scaled
    )
    self.assertEqual(enable(opt, 4), (opt, 4))
    with self.assertRaisesRegex(ValueError, "instance of a Scaled"):
      enable(Scaled())


if __name__ == "__main__":
  tf.test.main()
