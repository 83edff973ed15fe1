"""Tests the meter on graphs whose peak is known by arithmetic."""

import numpy as np
import tensorflow.compat.v1 as tf

from . import peak_memory
from ._src.memory import traces

MIB = 2**20
CPU = "/job:localhost/replica:0/task:0/device:CPU:"


def _session():
  config = tf.ConfigProto(device_count={"CPU": 2, "GPU": 0})
  config.graph_options.rewrite_options.disable_meta_optimizer = True
  return tf.Session(config=config)


def _input():
  """A placeholder of 1 MiB, and its feed."""
  x = tf.placeholder(tf.float32, [512, 512])
  return x, {x: np.ones([512, 512], np.float32)}


class PeakMemoryTest(tf.test.TestCase):
  def test_peak_is_what_is_held_at_once(self):
    with tf.Graph().as_default(), _session() as session:
      x, feed = _input()
      a = tf.tile(x, [2, 1], name="a")
      b = tf.tile(a, [2, 1], name="b")
      c = tf.tile(b, [2, 1], name="c")
      report = peak_memory.measure_peak_memory(session, {"c": c}, feed)
      self.assertEqual(report.peak_bytes, {CPU + "0": 12 * MIB})
      self.assertEqual(
        report.largest, {CPU + "0": [("c", 8 * MIB), ("b", 4 * MIB)]}
      )
      self.assertAllEqual(report.results["c"], np.ones([4096, 512]))
      self.assertTrue(report.complete)
      self.assertEqual(
        str(report).splitlines(),
        [
          f"  12.0 MiB  peak on {CPU}0",
          "   8.0 MiB   67%  c",
          "   4.0 MiB   33%  b",
        ],
      )
      report = peak_memory.measure_peak_memory(session, [a, c], feed)
      self.assertEqual(report.peak_bytes, {CPU + "0": 14 * MIB})

  def test_devices_are_apart_and_a_trace_gives_the_same(self):
    with tf.Graph().as_default(), _session() as session:
      x, feed = _input()
      fetches = []
      for index, copies in enumerate([2, 3]):
        with tf.device(f"/cpu:{index}"):
          fetches.append(tf.tile(x, [copies, 1]))
      expected = {CPU + "0": 2 * MIB, CPU + "1": 3 * MIB}
      report = peak_memory.measure_peak_memory(session, fetches, feed)
      self.assertEqual(report.peak_bytes, expected)
      trace = tf.RunMetadata()
      options = tf.RunOptions(trace_level=tf.RunOptions.FULL_TRACE)
      session.run(fetches, feed, options, trace)
      self.assertEqual(traces.peaks(trace), expected)

  def test_a_loop_counts_one_iteration(self):
    with tf.Graph().as_default(), _session() as session:
      x, feed = _input()
      _, y = tf.while_loop(
        lambda i, _: i < 9,
        lambda i, y: (i + 1, tf.reverse(y, [0])),
        (0, x),
        parallel_iterations=1,
      )
      report = peak_memory.measure_peak_memory(session, y, feed)
      self.assertBetween(report.peak_bytes[CPU + "0"], 2 * MIB, 2 * MIB + 1024)

  def test_a_long_table_sums_the_rest(self):
    with tf.Graph().as_default(), _session() as session:
      x, feed = _input()
      fetches = [tf.tile(x, [n, 1]) for n in range(2, 14)]
      report = peak_memory.measure_peak_memory(session, fetches, feed)
      sizes = [size // MIB for _, size in report.largest[CPU + "0"]]
      self.assertEqual(sizes, list(range(13, 3, -1)))
      self.assertEndsWith(str(report), "5.0 MiB    6%  (other ops)")

  def test_runs_once_in_a_monitored_session(self):
    with tf.Graph().as_default():
      count = tf.Variable(0)
      step = count.assign_add(1)
      with tf.train.MonitoredSession() as session:
        report = peak_memory.measure_peak_memory(session, step)
        self.assertEqual((report.results, session.run(count)), (1, 1))

  def test_a_run_that_allocates_nothing(self):
    with tf.Graph().as_default(), _session() as session:
      report = peak_memory.measure_peak_memory(session, tf.no_op())
      self.assertEqual(report.peak_bytes, {})
      self.assertEqual(str(report), "The run allocated nothing.")

  def test_says_when_xla_hides_buffers(self):
    with tf.Graph().as_default(), _session() as session:
      x, feed = _input()
      with tf.xla.experimental.jit_scope():
        y = tf.tanh(tf.exp(x) + x) * x
      report = peak_memory.measure_peak_memory(session, y, feed)
      self.assertFalse(report.complete)
      self.assertIn("XLA", str(report))

  def test_refuses_what_is_not_a_session(self):
    with self.assertRaisesRegex(TypeError, "`session` must be a Session"):
      peak_memory.measure_peak_memory(None, [])


if __name__ == "__main__":
  tf.test.main()
