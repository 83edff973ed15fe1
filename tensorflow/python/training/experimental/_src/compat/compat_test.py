"""TensorFlow's private names are where the library expects them."""

import gc
import subprocess
import sys
from unittest import mock

from absl.testing import parameterized
import tensorflow.compat.v1 as tf
from tensorflow.python.platform import tf_logging

from . import call_stack, tf_compat, tf_graphs, tf_sessions

CALLERS = {
  name: value
  for name, value in vars(call_stack).items()
  if isinstance(value, call_stack.Caller)
}
MOVED = call_stack.SESSION_RUN._replace(names=["BaseSession._renamed"])


class CallStackTest(parameterized.TestCase):
  @parameterized.named_parameters(CALLERS.items())
  def test_tensorflow_still_has(self, caller):
    self.assertIn(caller, call_stack.ALL_CALLERS)
    self.assertTrue(call_stack.is_defined(caller))

  @parameterized.parameters(
    dict(names=["BaseSession._renamed"]),
    dict(names=["Renamed._run"]),
    dict(modules=["tensorflow.python.client.renamed"]),
    dict(variables=["fetches", "renamed"]),
  )
  def test_any_move_is_noticed(self, **changes):
    moved = call_stack.SESSION_RUN._replace(**changes)
    self.assertFalse(call_stack.is_defined(moved))

  def test_a_caller_is_found_only_within_its_depth(self):
    def outer(size, depth):
      return middle(call_stack.Caller(["outer"], [], ["size"], "", depth))

    def middle(caller):
      return guard(caller)

    def guard(caller):
      return call_stack.find_locals(caller)

    self.assertEqual(outer(7, None)["size"], 7)
    self.assertEqual(outer(8, 2)["size"], 8)
    self.assertIsNone(outer(9, 1))

  def test_running_instances_come_innermost_first(self):
    class Layer:
      def call(self, inner):
        if inner is None:
          return list(call_stack.running_instances(Layer))
        return inner.call(None)

    outer, inner = Layer(), Layer()
    self.assertEqual(outer.call(inner), [inner, outer])
    self.assertEmpty(list(call_stack.running_instances(Layer)))

  def test_a_subclass_of_estimator_is_recognized(self):
    class Estimator:
      pass

    class Classifier(Estimator):
      def train(self):
        return call_stack.in_estimator()

    self.assertTrue(Classifier().train())
    self.assertFalse(call_stack.in_estimator())


class NewerTensorFlowTest(parameterized.TestCase):
  def collect_warnings(self, version, callers):
    """The warnings from two uses of a guard on a made-up TensorFlow."""
    caches = call_stack._warn_of_missing_callers, tf_compat.warn_of_missing_name
    for cache in caches:
      cache.cache_clear()
      self.addCleanup(cache.cache_clear)
    with mock.patch.object(tf_compat, "tensorflow_version", lambda: version):
      with mock.patch.object(call_stack, "ALL_CALLERS", callers):
        with mock.patch.object(tf_logging, "warning") as log:
          for _ in range(2):
            call_stack.find_locals(call_stack.SESSION_RUN)
    return [call[0][0] for call in log.call_args_list]

  def test_a_missing_name_is_logged_once(self):
    (message,) = self.collect_warnings((2, 99), [*CALLERS.values(), MOVED])
    self.assertRegex(
      message, "no `BaseSession._renamed`.*cannot refuse a feed.*Upgrade"
    )

  def test_nothing_is_logged_while_every_name_is_there(self):
    self.assertEmpty(self.collect_warnings((2, 99), list(CALLERS.values())))

  def test_a_tested_version_is_not_examined(self):
    newest = tf_compat.NEWEST_TESTED_TENSORFLOW
    self.assertEmpty(self.collect_warnings(newest, [MOVED]))

  def test_this_version_counts_as_tested(self):
    self.assertLessEqual(
      tf_compat.tensorflow_version(), tf_compat.NEWEST_TESTED_TENSORFLOW
    )

  def test_a_missing_import_names_the_remedy(self):
    with self.assertRaisesRegex(ImportError, "ops.gone:x.*Upgrade tf-headroom"):
      tf_compat.import_first("ops.gone:x", "ops.math_ops:gone")


class SessionsTest(parameterized.TestCase):
  def test_only_an_open_session_of_the_graph_counts(self):
    graph, other = tf.Graph(), tf.Graph()
    self.assertFalse(tf_sessions.may_have_session(graph))
    session = tf.Session(graph=graph)
    self.assertTrue(tf_sessions.may_have_session(graph))
    self.assertFalse(tf_sessions.may_have_session(other))
    session.close()
    self.assertFalse(tf_sessions.may_have_session(graph))

  def test_a_dropped_session_is_not_kept_alive(self):
    graph = tf.Graph()
    tf.Session(graph=graph)
    gc.collect()
    self.assertFalse(tf_sessions.may_have_session(graph))

  def test_a_session_from_before_the_import_is_on_an_old_graph(self):
    program = f"""
import tensorflow.compat.v1 as tf
session = tf.Session(graph=tf.Graph())
from {tf_sessions.__name__} import may_have_session
print(may_have_session(session.graph), may_have_session(tf.Graph()))"""
    printed = subprocess.check_output([sys.executable, "-c", program])
    self.assertEqual(printed.split(), [b"True", b"False"])


class GraphsTest(parameterized.TestCase):
  def test_the_version_of_control_flow_is_put_back(self):
    was_v2 = tf.control_flow_v2_enabled()
    with tf.Graph().as_default() as graph, self.assertRaises(KeyError):
      with tf_graphs.control_flow_v1():
        tf.cond(tf.placeholder(tf.bool, []), lambda: 1, lambda: 2)
        raise KeyError
    self.assertIn("Switch", [op.type for op in graph.get_operations()])
    self.assertEqual(tf.control_flow_v2_enabled(), was_v2)

  def test_a_finalized_graph_takes_ops_and_stays_finalized(self):
    graph = tf.Graph()
    with graph.as_default(), tf.name_scope("model"), tf.device("/cpu:3"):
      graph.finalize()
      with tf_graphs.add_ops_to(graph):
        op = tf.no_op("added")
    self.assertEqual((op.name, op.device, graph.finalized), ("added", "", True))


if __name__ == "__main__":
  tf.test.main()
