"""Tests that the flags are those that TensorFlow itself reads and sets."""

import tensorflow.compat.v1 as tf

from . import mixed_precision_global_state as flags


def _session_rewrites():
  with tf.Session(graph=tf.Graph()) as session:
    rewrites = session._config.graph_options.rewrite_options
  return rewrites.auto_mixed_precision == rewrites.ON


class GlobalStateTest(tf.test.TestCase):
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


if __name__ == "__main__":
  tf.test.main()
