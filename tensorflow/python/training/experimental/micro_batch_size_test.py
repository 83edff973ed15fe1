"""Tests the search on small models. See `integration/budget_test.py` too."""

import contextlib
from unittest import mock

from absl.testing import parameterized
import numpy as np
import tensorflow.compat.v1 as tf

from ._src.testing import budget_testlib
from ._src.testing import recompute_testlib as models
from ._src.testing.budget_testlib import (
  MIB,
  Adam,
  applied,
  computed_last,
  dense,
  window,
)
from .micro_batch_size import find_micro_batch_size
from .peak_memory import measure_peak_memory


class FindTest(budget_testlib.TestCase):
  @parameterized.parameters("/gpu:0", "/cpu:7", "/cpu:1")
  def test_the_budget_is_for_the_device_where_the_ops_land(self, device):
    with tf.device(device):
      x = tf.placeholder(tf.float32, [None, 256])
      loss = tf.reduce_mean(tf.tanh(x * models.weight(1, 256)))
      pairs, train_op = applied(Adam(), loss)
      step = computed_last(loss, train_op)
    session = self.start(allow_soft_placement=True)
    plan = find_micro_batch_size(
      session, pairs, {x: models.normal(1, 256)}, MIB, max_size=16384
    )
    self.assertIn("device:CPU:" + "01"[device == "/cpu:1"], str(plan))
    feed = {x: models.normal(plan.size, 256)}
    self.assertFills(MIB, plan, [session], step, feed)

  def test_a_probe_that_runs_out_of_memory_is_followed_by_smaller_ones(self):
    def check(size):
      if size > 100:
        raise MemoryError  # TensorFlow makes it a ResourceExhaustedError.

    x = tf.placeholder(tf.float32, [None, 16])
    with tf.control_dependencies([tf.py_func(check, [tf.shape(x)[0]], [])]):
      pairs, _ = applied(Adam(), dense(tf.identity(x)))
    plan = find_micro_batch_size(
      self.start(), pairs, {x: models.normal(1, 16)}, MIB
    )
    self.assertBetween(plan.size, 80, 100)

  def test_a_session_that_does_not_show_its_graphs(self):
    experimental = tf.ConfigProto.Experimental
    if "disable_output_partition_graphs" not in dir(experimental()):
      self.skipTest("This version of TensorFlow always shows them.")
    x = tf.placeholder(tf.float32, [None, 16])
    pairs, _ = applied(Adam(), dense(x))
    hidden = experimental(disable_output_partition_graphs=True)
    plan = find_micro_batch_size(
      self.start(experimental=hidden), pairs, {x: np.ones([1, 16])}, MIB
    )
    self.assertBetween(plan.peak_bytes / MIB, 0.85, 1)

  def test_one_example_that_fits_only_in_some_orders_is_refused(self):
    x = tf.placeholder(tf.float32, [None, 512, 512])
    h = x * tf.Variable(1.0)
    # Eight branches of 1 MiB. One thread ends each before it begins the next.
    branches = [tf.reduce_sum(tf.roll(x, n, 1)) for n in range(1, 9)]
    loss = tf.reduce_mean(h) * tf.add_n(branches)
    pairs, _ = applied(Adam(), loss)
    plan = find_micro_batch_size(
      self.start(), pairs, {x: np.ones([1, 512, 512])}, 8 * MIB
    )
    self.assertEqual(plan.size, 0)
    self.assertGreater(plan.peak_bytes, 9 * MIB)
    self.assertLess(plan.usual_peak_bytes, 8 * MIB)
    self.assertIn("is sure to fit", str(plan))

  @parameterized.parameters(1, 3, 101)
  def test_no_size_above_max_size_is_run(self, most):
    x = tf.placeholder(tf.float32, [None, 128])
    sizes = []
    with tf.control_dependencies(
      [tf.py_func(sizes.append, [tf.shape(x)[0]], [])]
    ):
      seen = tf.identity(x)
    pairs, _ = applied(Adam(), dense(seen))
    sample = {x: models.normal(3, 128)}
    plan = find_micro_batch_size(
      self.start(), pairs, sample, 2**30, max_size=most
    )
    self.assertEqual((plan.size, max(sizes)), (most, most))

  def test_nothing_moves(self):
    data = tf.data.Dataset.range(100).map(
      lambda i: tf.fill([4, 16], tf.cast(i, tf.float32))
    )
    x = tf.data.make_one_shot_iterator(data.unbatch().batch(4)).get_next()
    seen = [
      tf.Variable(5.0, False, use_resource=kind) for kind in (False, True)
    ]
    with tf.control_dependencies([v.assign_add(1.0) for v in seen]):
      loss = dense(tf.identity(x))
    pairs, _ = applied(window(loss_scale="dynamic"), loss)
    hook = tf.train.SessionRunHook()
    hook.before_run = mock.Mock(return_value=None)
    with tf.train.MonitoredTrainingSession(hooks=[hook]) as session:
      before = session.run(tf.global_variables())
      plan = find_micro_batch_size(session, pairs, {x: np.ones([1, 16])}, MIB)
      self.assertEqual(hook.before_run.call_count, 1)
      for old, new in zip(before, session.run(tf.global_variables())):
        self.assertAllEqual(old, new)
      self.assertEqual(session.run(x).max(), 0)
    self.assertGreater(plan.size, 100)

  @parameterized.parameters(
    (1, "The variables alone"),
    (3, "fewer slots"),
    (12, "RecomputingOptimizer"),
    (12, "chunked_softmax_cross_entropy"),
  )
  def test_if_one_example_does_not_fit_it_is_not_run(self, mib, remedy):
    x = tf.placeholder(tf.float32, [None, None, 128])
    hidden = models.chain(tf.reshape(x, [-1, 128]), 12)
    loss = tf.nn.sparse_softmax_cross_entropy_with_logits(
      logits=models.dense(hidden, 1024),
      labels=tf.zeros(tf.shape(hidden)[:1], tf.int32),
    )
    pairs, _ = applied(Adam(), tf.reduce_mean(loss))
    sample = {x: models.normal(1, 8 if mib < 4 else 1024, 128)}
    plan = find_micro_batch_size(self.start(), pairs, sample, mib * MIB)
    self.assertEqual((plan.size, len(self.probes)), (0, 0))
    self.assertGreater(plan.peak_bytes, mib * MIB)
    self.assertRegex(str(plan), f"(?s)Not even one.*would help.*{remedy}")

  @parameterized.parameters("scope", "function", "clusters")
  def test_under_xla_the_compiler_is_asked(self, way):
    if tuple(map(int, tf.__version__.split(".")[:2])) < (2, 15):
      self.skipTest("This TensorFlow does not hand out XLA's buffers.")
    x = tf.placeholder(tf.float32, [None, 64])
    kernels = [models.weight(64, 64) for _ in range(6)]

    def compute_loss(h):
      for kernel in kernels:
        h = tf.tanh(tf.matmul(h, kernel))
      return tf.reduce_mean(h)

    if way == "function":
      compute_loss = tf.function(compute_loss, jit_compile=True)
    with (
      tf.xla.experimental.jit_scope()
      if way == "scope"
      else contextlib.ExitStack()
    ):
      loss = compute_loss(x)
    pairs, train_op = applied(Adam(), loss)
    options = tf.GraphOptions()
    if way == "clusters":
      options.optimizer_options.global_jit_level = 1
      options.optimizer_options.cpu_global_jit = True
    session = self.start(graph_options=options)
    sample = {x: models.normal(1, 64)}
    plan = find_micro_batch_size(session, pairs, sample, 16 * MIB)
    # The input and six activations must be kept, and a gradient or two.
    self.assertBetween(16 * MIB / plan.size / (64 * 4), 8, 16)
    self.assertIn("XLA", str(plan))
    reports = [measure_peak_memory(session, train_op, sample) for _ in range(2)]
    self.assertFalse(all(report.complete for report in reports))

  def test_bad_input(self):
    x, fixed, other = (
      tf.placeholder(tf.float32, [n, 8]) for n in (None, 2, None)
    )
    pairs, _ = applied(Adam(), dense(x))
    untrained = Adam().compute_gradients(dense(x), tf.trainable_variables()[8:])
    with tf.xla.experimental.jit_scope():
      factor = tf.reshape(tf.py_func(float, [], tf.float64), [])
      compiled, _ = applied(Adam(), dense(x * tf.cast(factor, tf.float32)))
    session, rows = tf.Session(), np.ones([2, 8])
    for message, arguments, options in [
      ("Build the train op first", (untrained, {x: rows}, MIB), {}),
      ("compiler cannot tell", (compiled, {x: rows}, MIB), {}),
      ("fixed batch size", (pairs, {fixed: rows}, MIB), {}),
      ("need the input", (pairs, {other: rows}, MIB), {}),
      ("`memory_budget` must be", (pairs, {x: rows}, "1G"), {}),
      ("no gradient other than None", ([], {x: rows}, MIB), {}),
      ("must be tensors", (pairs, {x: rows}, MIB), {"micro_batch_size": 4}),
      (
        "do not depend on",
        (pairs, {x: rows}, MIB),
        {"micro_batch_size": other},
      ),
    ]:
      with self.assertRaisesRegex(ValueError, message):
        find_micro_batch_size(session, *arguments, **options)


if __name__ == "__main__":
  tf.test.main()
