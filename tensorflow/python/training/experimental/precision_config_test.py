"""Tests of `mixed_precision_config`, on the graphs that really ran."""

import unittest
from unittest import mock

import numpy as np
import tensorflow.compat.v1 as tf
from tensorflow.python.framework import config as device_config
from tensorflow.python.platform import tf_logging

from . import loss_scale_optimizer, precision_config
from . import mixed_precision_global_state as flags
from ._src.testing import precision_testlib as lib

make_config = precision_config.mixed_precision_config
_needs_cpu_rewrite = unittest.skipIf(lib.ON_1_15, "1.15 has no CPU rewrite.")


class MixedPrecisionConfigTest(tf.test.TestCase):
  @_needs_cpu_rewrite
  def test_a_mixed_graph_and_then_a_plain_one(self):
    options = tf.config.optimizer.get_experimental_options()
    results = []
    for config in (make_config(device="CPU"), None):
      with tf.Graph().as_default(), tf.device("/cpu:0"):
        outputs, _, feed = lib.model()
        values, half_types = lib.run(outputs, feed, config)
      results.append((values[0, 0], half_types))
    self.assertEqual(results, [(1, {"float16"}), (1 + 2**-14, set())])
    self.assertFalse(flags.is_mixed_precision_graph_rewrite_enabled())
    self.assertEqual(tf.config.optimizer.get_experimental_options(), options)

  @_needs_cpu_rewrite
  def test_gradients_underflow_unless_the_loss_is_scaled(self):
    for scale, expected in ((1, 0), (2**15, 2**-30)):
      with tf.Graph().as_default(), tf.device("/cpu:0"):
        outputs, weights, feed = lib.model()
        opt = loss_scale_optimizer.MixedPrecisionLossScaleOptimizer(
          tf.train.GradientDescentOptimizer(1), scale
        )
        loss = tf.reduce_sum(outputs) * 2.0**-30
        [(gradient, _)] = opt.compute_gradients(loss, [weights])
        config = make_config(dtype=tf.float16, device="cpu")
        actual, _ = lib.run(gradient, feed, config)
      self.assertAllEqual(actual, np.full([2, 2], expected))

  @unittest.skipUnless(lib.ON_1_15, "Later versions have CPU rewrites.")
  def test_cpu_rewrites_are_refused_on_1_15(self):
    for dtype in ("float16", "bfloat16"):
      with self.assertRaisesRegex(ValueError, f"no {dtype} graph rewrite for"):
        make_config(dtype=dtype, device="CPU")

  def test_the_gpu_rewrite_runs_or_warns(self):
    with mock.patch.object(tf_logging, "warn") as warn:
      config = make_config()
    with tf.Graph().as_default():
      outputs, _, feed = lib.model()
      _, half_types = lib.run(outputs, feed, config)
    self.assertTrue(warn.called or half_types == {"float16"})

  def test_the_graph_for_a_gpu_is_rewritten(self):
    self.assertEqual(lib.matmul_type_for_a_gpu(make_config()), tf.float16)
    self.assertEqual(lib.matmul_type_for_a_gpu(), tf.float32)

  def test_the_warning_says_why(self):
    for capabilities, reason in (
      ([], "sees no GPU"),
      ([(6, 1)], "compute capability 7.0"),
      ([(6, 1), (7, 0)], None),
      ([None], None),
    ):
      gpus = mock.patch.object(
        device_config, "get_visible_devices", return_value=capabilities
      )
      details = mock.patch.object(
        device_config,
        "get_device_details",
        lambda gpu: {"compute_capability": gpu} if gpu else {},
        create=True,  # 1.15 has none.
      )
      with gpus, details, mock.patch.object(tf_logging, "warn") as warn:
        make_config()
      self.assertEqual(warn.called, reason is not None)
      if reason:
        self.assertIn(reason, warn.call_args[0][1])

  def test_the_given_config_is_copied(self):
    given = tf.ConfigProto(inter_op_parallelism_threads=3)
    result = make_config(given)
    self.assertEqual(given, tf.ConfigProto(inter_op_parallelism_threads=3))
    self.assertEqual(result.inter_op_parallelism_threads, 3)
    rewrites = result.graph_options.rewrite_options
    self.assertEqual(rewrites.auto_mixed_precision, rewrites.ON)

  @_needs_cpu_rewrite
  def test_a_device_takes_one_half_type(self):
    given = make_config()
    rewrites = given.graph_options.rewrite_options
    rewrites.auto_mixed_precision_onednn_bfloat16 = rewrites.ON
    rewrites = make_config(given, device="CPU").graph_options.rewrite_options
    self.assertFalse(rewrites.auto_mixed_precision_onednn_bfloat16)
    self.assertTrue(rewrites.auto_mixed_precision)

  def test_its_own_list_of_passes_is_no_obstacle(self):
    if lib.ON_1_15:
      self.skipTest("TensorFlow 1.15 has no rewrite for the CPU.")
    both = make_config(make_config(device="CPU"))
    self.assertEqual(both, make_config(make_config(), device="CPU"))
    self.assertEqual(
      both.graph_options.rewrite_options.optimizers[-2:],
      ["auto_mixed_precision_cpu", "auto_mixed_precision"],
    )

  def test_settings_that_stop_the_rewrite_are_refused(self):
    for name, options in (
      ("place_pruned_graph", {"place_pruned_graph": True}),
      ("disable_meta", {"rewrite_options": {"disable_meta_optimizer": True}}),
      ("optimizers", {"rewrite_options": {"optimizers": ["constfold"]}}),
    ):
      config = tf.ConfigProto(graph_options=options)
      with self.assertRaisesRegex(ValueError, name):
        make_config(config)
      if not lib.ON_1_15:  # They do stop it.
        rewrites = config.graph_options.rewrite_options
        rewrites.auto_mixed_precision_cpu = rewrites.ON
        rewrites.min_graph_nodes = -1
        with tf.Graph().as_default(), tf.device("/cpu:0"):
          outputs, _, feed = lib.model()
          self.assertEmpty(lib.run(outputs, feed, config)[1])

  def test_bad_arguments_are_refused(self):
    with self.assertRaisesRegex(TypeError, "`config` must be"):
      make_config("float16")
    for dtype in ("float32", "fp16", None):
      with self.assertRaisesRegex(ValueError, "`dtype` must be"):
        make_config(dtype=dtype)
    for device in ("TPU", "/gpu:0", None):
      with self.assertRaisesRegex(ValueError, "`device` must be"):
        make_config(device=device)
    with self.assertRaisesRegex(ValueError, "no bfloat16 .* for the GPU"):
      make_config(dtype="bfloat16")


if __name__ == "__main__":
  tf.test.main()
