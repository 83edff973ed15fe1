"""Tests that the flags are those that TensorFlow itself reads and sets."""

import importlib.util
import sys
import types
from unittest import mock

from absl.testing import parameterized
import tensorflow.compat.v1 as tf

from . import mixed_precision_global_state as flags


def _session_rewrites():
  with tf.Session(graph=tf.Graph()) as session:
    rewrites = session._config.graph_options.rewrite_options
  return rewrites.auto_mixed_precision == rewrites.ON


class GlobalStateTest(tf.test.TestCase, parameterized.TestCase):
  def tearDown(self):
    flags.set_mixed_precision_graph_rewrite_enabled(False)
    flags.set_using_mixed_precision_policy(False)
    super().tearDown()

  def test_session_reads_and_sets_the_flags(self):
    flags.set_non_mixed_precision_session_created(False)
    for enabled in (True, False):
      flags.set_mixed_precision_graph_rewrite_enabled(enabled)
      self.assertIs(flags.is_mixed_precision_graph_rewrite_enabled(), enabled)
      self.assertIs(_session_rewrites(), enabled)
      self.assertIs(flags.non_mixed_precision_session_created(), not enabled)

  def test_the_attributes_of_1_15_are_the_same_flags(self):
    for value in (True, False):
      flags.mixed_precision_graph_rewrite_is_enabled = value
      flags.using_default_mixed_precision_policy = not value
      flags.non_mixed_precision_session_created = value
      self.assertIs(flags.mixed_precision_graph_rewrite_is_enabled, value)
      self.assertIs(flags.using_default_mixed_precision_policy, not value)
      self.assertIs(flags.is_using_mixed_precision_policy(), value)
      self.assertIs(flags.non_mixed_precision_session_created(), value)
      self.assertIs(_session_rewrites(), value)

  def test_the_attribute_of_2_3_is_the_same_flag(self):
    for value in (True, False):
      flags.using_mixed_precision_policy = value
      self.assertIs(flags.using_mixed_precision_policy, value)
      self.assertIs(flags.is_using_mixed_precision_policy(), value)

  @parameterized.named_parameters(
    ("of_1_15", "using_default_mixed_precision_policy", True),
    ("of_2_3_and_2_5", "using_mixed_precision_policy", False),
  )
  def test_beside_a_module_of_attributes(self, policy_flag, at_first):
    start = {
      "mixed_precision_graph_rewrite_is_enabled": False,
      "non_mixed_precision_session_created": False,
      policy_flag: at_first,
    }
    stock = types.SimpleNamespace(**start)
    spec = importlib.util.spec_from_file_location("beside", flags.__file__)
    ours = importlib.util.module_from_spec(spec)
    with mock.patch.dict(sys.modules, {flags._STOCK: stock, "beside": ours}):
      spec.loader.exec_module(ours)
    accessors = [
      (
        ours.is_mixed_precision_graph_rewrite_enabled,
        ours.set_mixed_precision_graph_rewrite_enabled,
      ),
      (
        ours.non_mixed_precision_session_created,
        ours.set_non_mixed_precision_session_created,
      ),
      (
        ours.is_using_mixed_precision_policy,
        ours.set_using_mixed_precision_policy,
      ),
    ]
    for name, (read, write) in zip(start, accessors):
      self.assertIs(read(), False)
      write(True)
      self.assertIs(read(), True)
      self.assertEqual(vars(stock), {**start, name: not start[name]})
      vars(stock).update(start)
      self.assertIs(read(), False)


if __name__ == "__main__":
  tf.test.main()
