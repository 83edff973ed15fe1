"""The size that is found, against the meter on the real train op."""

import contextlib
from unittest import mock

from absl.testing import parameterized
import numpy as np
import tensorflow.compat.v1 as tf

from . import microbatch, peak_memory
from ._src.diagnostics.memory import traces
from ._src.graph import traversal
from ._src.testing import recompute_testlib as models
from ._src.testing import training_testlib
from .accumulating_optimizer import AccumulatingOptimizer
from .clipping import clip_by_global_norm
from .micro_batch_size import find_micro_batch_size
from .recomputing_optimizer import RecomputingOptimizer

MIB = 2**20
Adam = tf.train.AdamOptimizer


def dense(x):
  return tf.reduce_mean(tf.square(models.chain(x, 8)))


def wide(x):
  """Its weights' gradients hide the activations at small sizes."""
  return dense(models.dense(x, 512))


def top_heavy(x):
  """Its largest gradient is made while the activations are all there."""
  return tf.reduce_mean(
    models.dense(models.dense(models.chain(x, 6), 32)[:1], 2**17)
  )


def convolutional(x):
  x = tf.reshape(x, [-1, 16, 16, 8])
  for _ in range(4):
    kernel = tf.reshape(models.weight(72, 8), [3, 3, 8, 8])
    x = tf.nn.relu(tf.nn.conv2d(x, kernel, [1, 1, 1, 1], "SAME"))
  return tf.reduce_mean(x)


def attention(x):
  x = tf.reshape(x, [-1, 32])
  for _ in range(2):
    q, k, v = (tf.reshape(models.dense(x), [-1, 64, 32]) for _ in "qkv")
    weights = tf.nn.softmax(tf.matmul(q, k, transpose_b=True))
    x += tf.reshape(tf.nn.dropout(weights, rate=0.1) @ v, [-1, 32])
  return tf.reduce_mean(tf.square(x))


def in_batch(x):
  """Its memory grows as the square of the size."""
  x = models.dense(x)
  return tf.reduce_mean(tf.nn.log_softmax(tf.matmul(x, x, transpose_b=True)))


class HandWrittenAdam(tf.train.Optimizer):
  """Of elementwise ops, some of which wait for no gradient."""

  def __init__(self):
    super().__init__(False, "HandWritten")

  def apply_gradients(self, grads_and_vars, global_step=None, name=None):
    writes = []
    for g, w in grads_and_vars:
      m, v = (self._zeros_slot(w, key, key) for key in "mv")
      new_m, new_v = 0.9 * m + 0.1 * g, 0.99 * v + 0.01 * tf.square(g)
      step = new_m / (tf.sqrt(new_v) + 1e-6)
      writes += [w.assign(w - 1e-3 * step), m.assign(new_m), v.assign(new_v)]
    return tf.group(writes)


def window(**options):
  return AccumulatingOptimizer(Adam(), 2, **options)


def applied(opt, loss):
  pairs = opt.compute_gradients(loss)
  return pairs, opt.apply_gradients(pairs)


def minimized(opt, loss):
  train_op = opt.minimize(loss)
  return opt.compute_gradients(loss), train_op


def clipped(opt, loss):
  pairs = opt.compute_gradients(loss)
  gradients, variables = zip(*pairs)
  gradients, _ = tf.clip_by_global_norm(gradients, 1.0)
  return pairs, opt.apply_gradients(list(zip(gradients, variables)))


def computed_last(loss, train_op):
  """The loss, in the order in which its last op runs after all the others."""
  assert loss.op.type == "Mean"
  with tf.control_dependencies([train_op]):
    if loss.op in traversal.ancestors([train_op]):  # Then it cannot be late.
      return tf.identity(loss)
    return tf.reduce_mean(loss.op.inputs[0])


def true_peak(session, fetches, feed):
  # The meter counts a copy twice in the first update, which makes it.
  for _ in range(2):
    session.run(fetches, feed)
  reports = [
    peak_memory.measure_peak_memory(session, fetches, feed) for _ in range(2)
  ]
  return max(max(report.total_bytes.values()) for report in reports)


@training_testlib.cpu_only("The budgets are those of the CPU's kernels.")
class FindTest(training_testlib.TestCase):
  def setUp(self):
    super().setUp()
    self.enter(tf.Graph().as_default())
    self.probes = []
    run = traces.run

    def recorded(*arguments):
      results, trace = run(*arguments)
      self.probes.append(trace)
      return results, trace

    self.enter(mock.patch.object(traces, "run", recorded))

  def start(self, **config):
    # With one thread, ops come in the same order in each run of a session.
    session = training_testlib.start(inter_op_parallelism_threads=1, **config)
    return self.enter(contextlib.closing(session))

  def find_and_check(self, model, width, optimizer, train, mib, sessions=1):
    x = tf.placeholder(tf.float32, [None, width])
    loss = model(x)
    pairs, train_op = train(optimizer(), loss)
    step = computed_last(loss, train_op)
    each = [self.start() for _ in range(sessions)]
    sample = {x: models.normal(3, width)}
    plan = find_micro_batch_size(each[0], pairs, sample, mib * MIB)
    self.assertIn(
      f"A micro-batch of {plan.size} fits in {mib}.0 MiB", str(plan)
    )
    self.assertIn("optimizer slots", str(plan))
    feed = {x: models.normal(plan.size, width)}
    self.assertFills(mib * MIB, plan, each, step, feed)

  def assertFills(self, budget, plan, sessions, step, feed):
    for trace in list(self.probes):
      probed = peak_memory.report.of(trace, step.graph).total_bytes
      self.assertLessEqual(max(probed.values()), budget)
    peak = max(true_peak(session, step, feed) for session in sessions)
    self.assertBetween(peak / budget, 0.85, 1)
    self.assertBetween(plan.peak_bytes / budget, 0.85, 1)

  @parameterized.named_parameters(
    ("dense", dense, 128, Adam, applied, 20),
    ("convolutional", convolutional, 2048, Adam, applied, 400),
    ("attention", attention, 2048, window, minimized, 30),
    ("squared", in_batch, 16, Adam, applied, 30),
    (
      "recomputed",
      dense,
      128,
      lambda: RecomputingOptimizer(Adam()),
      applied,
      20,
    ),
    ("wide", wide, 8, window, applied, 64),
    (
      "scaled",
      wide,
      8,
      lambda: window(loss_scale="dynamic", transform=clip_by_global_norm(1.0)),
      minimized,
      64,
    ),
    ("gradients_that_wait", top_heavy, 128, Adam, clipped, 130),
  )
  def test_it_fills_the_budget(self, *case):
    self.find_and_check(*case)

  @parameterized.parameters(clipped, minimized)
  def test_a_hand_written_update_fills_it_over_several_orders(self, train):
    # Each session orders anew the 16 ops that wait for no gradient, and those
    # that run early hold 1% of the budget each. The size must fit each order.
    self.find_and_check(wide, 8, HandWrittenAdam, train, 100, sessions=6)

  def test_a_fetched_loss_keeps_the_backward_pass_from_working_in_place(self):
    x = tf.placeholder(tf.float32, [None, 64])
    scores = tf.matmul(models.dense(x), models.dense(x), transpose_b=True)
    logs = tf.nn.log_softmax(scores)
    loss = -tf.reduce_mean(tf.linalg.diag_part(logs))
    pairs, train_op = applied(AccumulatingOptimizer(Adam(), None), loss)
    with tf.control_dependencies([train_op]):
      late = -tf.reduce_mean(tf.linalg.diag_part(logs))
    sessions, sample = [self.start() for _ in range(3)], models.normal(1, 64)
    plans = [
      find_micro_batch_size(session, pairs, {x: sample}, 8 * MIB)
      for session in sessions
    ]
    self.assertLen({plan.size for plan in plans}, 1)
    feed = {x: models.normal(plans[0].size, 64)}
    self.assertFills(8 * MIB, plans[0], sessions, late, feed)
    for session in sessions:
      self.assertLessEqual(true_peak(session, [train_op, loss], feed), 8 * MIB)

  def test_ungated_gradients_fit_if_those_of_the_weights_come_last(self):
    x = tf.placeholder(tf.float32, [None, 128])
    loss, weights = dense(x), tf.trainable_variables()
    pairs = list(zip(tf.gradients(loss, weights), weights))
    Adam().apply_gradients(pairs)
    # The same products, each of which waits for the end of the backward pass.
    with tf.control_dependencies([pairs[0][0]]):
      late = tf.add_n(
        [tf.matmul(*g.op.inputs, transpose_a=True) for g, _ in pairs[1:]]
      )
    late += computed_last(loss, late.op)
    session = self.start()
    plan = find_micro_batch_size(
      session, pairs, {x: models.normal(1, 128)}, 20 * MIB
    )
    feed = {x: models.normal(plan.size, 128)}
    self.assertFills(20 * MIB, plan, [session], late, feed)

  @parameterized.parameters(False, True)
  def test_a_loop_whose_turns_overlap_fits(self, v2):
    self.enter(training_testlib.control_flow(v2))
    x, kernel = tf.placeholder(tf.float32, [None, 64]), models.weight(64, 64)
    _, h = tf.while_loop(
      lambda i, _: i < 12, lambda i, h: (i + 1, tf.tanh(h @ kernel + x)), (0, x)
    )
    pairs, train_op = applied(Adam(), tf.reduce_mean(h))
    with training_testlib.start(
      inter_op_parallelism_threads=4, use_per_session_threads=True
    ) as session:
      sample = {x: models.normal(1, 64)}
      size = find_micro_batch_size(session, pairs, sample, 8 * MIB).size
      peak = true_peak(session, train_op, {x: models.normal(size, 64)})
    # Ten of the twelve turns may overlap, and in most runs few do.
    self.assertBetween(peak, 2 * MIB, 8 * MIB)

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

  @parameterized.parameters(None, 96)
  def test_the_size_of_a_loops_micro_batches(self, static_size):
    x = tf.placeholder(tf.float32, [static_size, 32, 128])
    size = tf.placeholder(tf.int32, [])
    kernel = models.weight(128, 128)

    def loss_fn(x):
      h = tf.reshape(x, [-1, 128])
      for _ in range(12):
        h = tf.tanh(h @ kernel)
      return tf.reduce_mean(h)

    _, pairs, _ = microbatch.microbatch_gradients(loss_fn, x, size)
    train_op = Adam().apply_gradients(pairs)
    session, batch = self.start(), {x: models.normal(96, 32, 128)}

    def find(mib):
      return find_micro_batch_size(
        session, pairs, batch, mib * MIB, micro_batch_size=size
      )

    plan = find(8)
    self.assertFills(
      8 * MIB, plan, [session], train_op, {**batch, size: plan.size}
    )
    self.assertEqual(find(100).size, 96)

  @parameterized.parameters(1, 2, 8)
  def test_sparse_sums_stay_within_the_budget(self, steps):
    ids = tf.placeholder(tf.int32, [None, 16])
    table = tf.get_variable("table", [40000, 32], use_resource=True)
    opt = AccumulatingOptimizer(training_testlib.SGD(0.1), steps)
    pairs, train_op = applied(
      opt, tf.reduce_mean(tf.tanh(tf.gather(table, ids)))
    )
    session, peaks = self.start(), []
    plan = find_micro_batch_size(session, pairs, {ids: [range(16)]}, 12 * MIB)
    for batch in np.arange(steps * plan.size * 16).reshape([steps, -1, 16]):
      feed = {ids: batch % 40000}
      report = peak_memory.measure_peak_memory(session, train_op, feed)
      peaks += report.total_bytes.values()
    self.assertBetween(max(peaks), 7 * MIB, 12 * MIB)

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

  def test_a_window_that_only_a_flush_closes(self):
    x = tf.placeholder(tf.float32, [None, 8])
    opt = AccumulatingOptimizer(HandWrittenAdam(), None)
    pairs, train_op = applied(opt, top_heavy(x))
    flush, session = opt.flush(), self.start()
    feed = {x: models.normal(1, 8)}
    plan = find_micro_batch_size(session, pairs, feed, MIB)
    for op in train_op, flush, train_op:
      session.run(op, feed)
    report = peak_memory.measure_peak_memory(session, flush)
    self.assertBetween(
      max(report.total_bytes.values()) / plan.peak_bytes, 0.7, 1.01
    )

  def test_bad_input(self):
    x, fixed, other = (
      tf.placeholder(tf.float32, [n, 8]) for n in (None, 2, None)
    )
    pairs, _ = applied(Adam(), dense(x))
    untrained = Adam().compute_gradients(dense(x), tf.trainable_variables()[8:])
    with tf.xla.experimental.jit_scope():
      compiled = Adam().compute_gradients(
        dense(x), tf.trainable_variables()[16:]
      )
    session, rows = tf.Session(), np.ones([2, 8])
    for message, arguments, options in [
      ("Build the train op first", (untrained, {x: rows}, MIB), {}),
      ("compiled with XLA", (compiled, {x: rows}, MIB), {}),
      ("fixed batch size", (pairs, {fixed: rows}, MIB), {}),
      ("need the input", (pairs, {other: rows}, MIB), {}),
      ("`memory_budget` must be", (pairs, {x: rows}, "1G"), {}),
      ("must be tensors", ([], {x: rows}, MIB), {}),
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
