"""Notes on lists, values per graph, and checks of arguments."""

import copy
import gc
import weakref

from absl.testing import parameterized
import numpy as np
import tensorflow.compat.v1 as tf
from tensorflow.python.eager import context

from ..compat import tf_graphs
from ..optimizers import subclassing
from . import arguments, per_graph


class NotesTest(parameterized.TestCase):
  def test_a_note_arrives_with_its_list(self):
    noted = subclassing.attach_metadata(iter([1, 2]), "tested")
    self.assertEqual(noted, [1, 2])
    self.assertEqual(subclassing.find_metadata(noted, str), "tested")
    self.assertIsNone(subclassing.find_metadata(noted, int))

  @parameterized.parameters(
    lambda x: x.append(3) or x,
    lambda x: x.reverse() or x,
    lambda x: x.__setitem__(0, [1]) or x,  # Equal, and yet another item.
    lambda x: x[:],
    lambda x: tf.nest.map_structure(lambda item: item, x),
  )
  def test_any_change_loses_it(self, change):
    self.assertIsNone(
      subclassing.find_metadata(
        change(subclassing.attach_metadata([[1], [2]], "a")), str
      )
    )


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


class CompatTest(parameterized.TestCase):
  def test_the_version_of_control_flow_is_put_back(self):
    was = tf.control_flow_v2_enabled()
    with tf.Graph().as_default() as graph, self.assertRaises(KeyError):
      with tf_graphs.control_flow_v1():
        tf.cond(tf.placeholder(tf.bool, []), lambda: 1, lambda: 2)
        raise KeyError
    self.assertIn("Switch", [op.type for op in graph.get_operations()])
    self.assertEqual(tf.control_flow_v2_enabled(), was)


if __name__ == "__main__":
  tf.test.main()
