"""Values per graph, checks of arguments, and warnings that are logged once."""

import copy
import gc
from unittest import mock
import weakref

from absl.testing import parameterized
import numpy as np
import tensorflow.compat.v1 as tf
from tensorflow.python.eager import context
from tensorflow.python.platform import tf_logging

from . import arguments, per_graph, warn


class PerGraphTest(parameterized.TestCase):
  def setUp(self):
    super().setUp()
    self.values = per_graph.PerGraph(lambda: [tf.constant(1)])

  def serve(self):
    with tf.Graph().as_default() as graph:
      return graph, self.values.current()

  def test_each_graph_has_its_own(self):
    (first, a), (_, b) = self.serve(), self.serve()
    self.assertIs(self.values.find(), b)
    with first.as_default():
      self.assertIs(self.values.current(), a)
      self.assertNotIn("tf_headroom", str(tf.train.export_meta_graph()))
    with tf.Graph().as_default():
      self.assertIsNone(self.values.find())

  def test_a_function_shares_the_eager_one(self):
    seen = []
    with context.eager_mode():
      made = self.values.current()
      tf.function(lambda: seen.append(self.values.current()), autograph=False)()
    self.assertIs(seen[0], made)

  def test_a_dropped_graph_is_freed(self):
    _, kept = self.serve()
    dropped = weakref.ref(self.serve()[0])
    gc.collect()
    self.assertIsNone(dropped())
    self.assertIs(self.values.find(), kept)

  def test_a_copy_starts_empty(self):
    graph, _ = self.serve()
    with graph.as_default():
      self.assertIsNone(copy.deepcopy(self.values).find())


class ArgumentsTest(parameterized.TestCase):
  def test_numpy_numbers_become_pythons(self):
    self.assertIs(type(arguments.check_positive_int("n", np.int8(3))), int)
    self.assertIs(
      type(arguments.check_positive_number("x", np.float32(2))), float
    )

  @parameterized.parameters(0, -1, True, "1", None, np.nan, np.inf)
  def test_the_message_names_the_argument(self, value):
    for check in arguments.check_positive_int, arguments.check_positive_number:
      with self.assertRaisesRegex(ValueError, "`size` must be"):
        check("size", value)

  def test_a_choice_in_any_case(self):
    self.assertEqual(
      arguments.check_choice("device", "gpu", "CPU", "GPU"), "GPU"
    )
    with self.assertRaisesRegex(ValueError, '"CPU" or "GPU", got 1'):
      arguments.check_choice("device", 1, "CPU", "GPU")


class WarnTest(parameterized.TestCase):
  def test_each_graph_gets_each_message_once(self):
    with mock.patch.object(tf_logging, "warning") as log:
      for _ in range(2):
        with tf.Graph().as_default():
          for message in "100% a", "b", "100% a":
            warn.once(message)
    logged = [call[0][0] % call[0][1:] for call in log.call_args_list]
    self.assertEqual(logged, ["100% a", "b"] * 2)


if __name__ == "__main__":
  tf.test.main()
