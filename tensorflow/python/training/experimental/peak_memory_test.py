"""Tests the meter on graphs whose peak is known by arithmetic."""

from absl.testing import parameterized
import numpy as np
import tensorflow.compat.v1 as tf

from . import peak_memory
from ._src.testing import training_testlib as lib
from .accumulating_optimizer import AccumulatingOptimizer
from .microbatch import microbatch_gradients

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


def _rows(report):
  """The table's MiB by label."""
  rows = (line.split(None, 3) for line in str(report).splitlines())
  return {
    label: float(size)
    for size, unit, share, label in rows
    if unit == "MiB" and share.endswith("%")
  }


def _layers(x):
  """Four layers, each with 1 MiB of weights."""
  for i in range(4):
    with tf.variable_scope(f"layer_{i}"):
      x = tf.tanh(tf.matmul(x, tf.get_variable("w", [512, 512])))
  return tf.reduce_mean(tf.square(x))


class PeakMemoryTest(lib.TestCase):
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
          f"  13.0 MiB  at the peak on {CPU}0",
          "  12.0 MiB   92%  other temporaries",
          "   1.0 MiB    8%  constants and fed values",
          "  12.0 MiB  of that was made in the run, by name scope",
          "   8.0 MiB   62%  c",
          "   4.0 MiB   31%  b",
        ],
      )
      report = peak_memory.measure_peak_memory(session, [a, c], feed)
      self.assertEqual(report.peak_bytes, {CPU + "0": 14 * MIB})

  def test_devices_are_apart(self):
    with tf.Graph().as_default(), _session() as session:
      x, feed = _input()
      fetches = []
      for index, copies in enumerate([2, 3]):
        with tf.device(f"/cpu:{index}"):
          fetches.append(tf.tile(x, [copies, 1]))
      expected = {CPU + "0": 2 * MIB, CPU + "1": 3 * MIB}
      report = peak_memory.measure_peak_memory(session, fetches, feed)
      self.assertEqual(report.peak_bytes, expected)

  def test_a_feed_counts_on_the_device_that_receives_it(self):
    with tf.Graph().as_default(), _session() as session:
      x = tf.placeholder(tf.float32, [1024, 4096])
      with tf.device("/cpu:1"):
        sums = tf.reduce_sum(x, 0), tf.reduce_max(x, 0)
      feed = {x: np.ones(x.shape)}
      report = peak_memory.measure_peak_memory(session, sums, feed)
    self.assertEqual(report.total_bytes[CPU + "1"] // MIB, 16)
    self.assertEqual(_rows(report)["received from other devices"], 16)

  def test_what_is_received_lasts_until_its_last_reader_and_no_longer(self):
    with tf.Graph().as_default(), _session() as session:
      x, feed = _input()
      first = tf.tile(x, [4, 1])
      with tf.device("/cpu:1"):
        # It reads a view of the copy, and holds 4 + 8 MiB.
        done = tf.reduce_sum(tf.tile(tf.reshape(first, [-1, 256]), [2, 1]))
      with tf.control_dependencies([done]):
        second = tf.tile(x, [11, 1])
      with tf.device("/cpu:1"):
        total = tf.reduce_sum(second)
      report = peak_memory.measure_peak_memory(session, total, feed)
    self.assertEqual(report.total_bytes[CPU + "1"] // MIB, 12)

  def test_only_the_output_that_is_sent_counts(self):
    with tf.Graph().as_default(), _session() as session:
      x, feed = _input()
      _, small = tf.split(tf.tile(x, [8, 1]), [3072, 1024])
      with tf.device("/cpu:1"):
        total = tf.reduce_sum(small)
      report = peak_memory.measure_peak_memory(session, total, feed)
    self.assertEqual(report.total_bytes[CPU + "1"] // MIB, 2)

  @parameterized.named_parameters(lib.MAIN_MODES)
  def test_a_variable_counts_on_the_device_that_reads_it_too(self, *mode):
    with lib.graph(*mode), _session() as session:
      w = tf.convert_to_tensor(tf.get_variable("w", [3, 512, 512]))
      with tf.device("/cpu:1"):
        total = tf.reduce_sum(w)
      session.run(tf.global_variables_initializer())
      report = peak_memory.measure_peak_memory(session, total)
    mib = {name[-1]: size // MIB for name, size in report.total_bytes.items()}
    self.assertEqual(mib, {"0": 3, "1": 3})

  def test_an_idle_variable_of_an_absent_device_counts_where_it_is(self):
    with lib.graph():
      with tf.device("/cpu:7"):
        tf.get_variable("idle", [3, 512, 512])
      with tf.device("/cpu:0"):
        nothing = tf.no_op()
      with lib.start(allow_soft_placement=True) as session:
        report = peak_memory.measure_peak_memory(session, nothing)
    self.assertEqual(report.total_bytes, {CPU + "0": 3 * MIB})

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
      fetches = [tf.tile(x, [n, 1], "t" * n) for n in range(2, 14)]
      report = peak_memory.measure_peak_memory(session, fetches, feed)
      sizes = [size // MIB for _, size in report.largest[CPU + "0"]]
      self.assertEqual(sizes, list(range(13, 3, -1)))
      self.assertEndsWith(str(report), "5.0 MiB    5%  (other scopes)")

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
      self.assertEqual(str(report), "The run held nothing.")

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

  @parameterized.named_parameters(lib.MAIN_MODES)
  def test_the_total_has_variables_that_the_run_leaves_alone(self, *mode):
    with lib.graph(*mode):
      used = tf.get_variable("used", [512, 512])
      with tf.device("/cpu:1"):
        tf.get_variable("idle", [3, 512, 512])
      y = tf.exp(used)
      with lib.start() as session:
        report = peak_memory.measure_peak_memory(session, y)
    mib = {name[-1]: size // MIB for name, size in report.total_bytes.items()}
    self.assertEqual(mib, {"0": 2, "1": 3})

  @parameterized.named_parameters(lib.MAIN_MODES)
  def test_a_window_by_category_and_scope(self, *mode):
    with lib.graph(*mode):
      x = tf.placeholder(tf.float32, [4096, 512])  # 8 MiB, as each activation.
      opt = AccumulatingOptimizer(tf.train.AdamOptimizer(), 2)
      train_op, feed = opt.minimize(_layers(x)), {x: np.ones(x.shape)}
      with lib.start() as session:
        report = peak_memory.measure_peak_memory(session, train_op, feed)
    rows = _rows(report)
    kept = [rows[x] for x in ("variables", "optimizer slots", "gradient sums")]
    self.assertEqual(kept, [4, 8, 4])
    self.assertBetween(rows["saved activations"], 24, 40)
    layers = sum(n for name, n in rows.items() if name.startswith("layer_*"))
    self.assertGreaterEqual(layers, 24)

  @parameterized.named_parameters(lib.MAIN_MODES)
  def test_a_peak_in_the_update(self, *mode):
    with lib.graph(*mode):
      w = tf.get_variable("w", [512, 512])

      def wasteful(pairs):
        return [(tf.reduce_max(tf.stack([g] * 16), 0), v) for g, v in pairs]

      opt = AccumulatingOptimizer(lib.SGD(1.0), 2, transform=wasteful)
      train_op = opt.minimize(tf.nn.l2_loss(w))
      with lib.start() as session:
        adding, updating = (
          _rows(peak_memory.measure_peak_memory(session, train_op))
          for _ in range(2)
        )
    self.assertLess(adding.get("temporaries of the update", 0), 2)
    self.assertBetween(updating["temporaries of the update"], 16, 19)

  @parameterized.named_parameters(lib.MAIN_MODES)
  def test_the_sums_that_a_loop_carries(self, *mode):
    with lib.graph(*mode):
      x = tf.placeholder(tf.float32, [4096, 512])
      _, pairs, _ = microbatch_gradients(_layers, x, 2048)
      train_op = lib.SGD(1.0).apply_gradients(pairs)
      with lib.start() as session:
        feed = {x: np.ones(x.shape)}
        rows = _rows(peak_memory.measure_peak_memory(session, train_op, feed))
    self.assertEqual((rows["variables"], rows["gradient sums"]), (4, 4))

  def test_a_stock_optimizers_initial_slots_count_once_a_shape(self):
    with lib.graph():
      x, feed = _input()
      train_op = tf.train.AdamOptimizer().minimize(_layers(x))
      with lib.start() as session:
        rows = _rows(peak_memory.measure_peak_memory(session, train_op, feed))
    self.assertEqual(rows["optimizer slots"], 8)
    self.assertIn("initial values, unless the variables were restored", rows)


if __name__ == "__main__":
  tf.test.main()
