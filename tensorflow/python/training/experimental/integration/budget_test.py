"""The memory tools against real training, and under real allocators."""

import concurrent.futures
import ctypes
import multiprocessing
import os
import platform
import unittest
from unittest import mock

from absl.testing import parameterized
import numpy as np
import tensorflow.compat.v1 as tf

from .. import microbatch, peak_memory
from .._src.diagnostics.memory import traces
from .._src.testing import budget_testlib, training_testlib
from .._src.testing import recompute_testlib as models
from .._src.testing.budget_testlib import (
  MIB,
  Adam,
  applied,
  computed_last,
  dense,
  true_peak,
  window,
)
from ..accumulating_optimizer import AccumulatingOptimizer
from ..clipping import clip_by_global_norm
from ..micro_batch_size import find_micro_batch_size
from ..recomputing_optimizer import RecomputingOptimizer
from ..status_hook import StatusHook

M_MMAP_THRESHOLD = -3


def wide(x):
  """Its weights' gradients hide the activations at small sizes."""
  return dense(models.dense(x, 256))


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


def minimized(opt, loss):
  train_op = opt.minimize(loss)
  return opt.compute_gradients(loss), train_op


def clipped(opt, loss):
  pairs = opt.compute_gradients(loss)
  gradients, variables = zip(*pairs)
  gradients, _ = tf.clip_by_global_norm(gradients, 1.0)
  return pairs, opt.apply_gradients(list(zip(gradients, variables)))


class FindTest(budget_testlib.TestCase):
  """The size that is found, against the meter on the real train op."""

  def find_and_check(self, model, width, optimizer, train, mib, num_sessions=1):
    x = tf.placeholder(tf.float32, [None, width])
    loss = model(x)
    pairs, train_op = train(optimizer(), loss)
    step = computed_last(loss, train_op)
    sessions = [self.start() for _ in range(num_sessions)]
    sample = {x: models.normal(3, width)}
    plan = find_micro_batch_size(sessions[0], pairs, sample, mib * MIB)
    self.assertIn(
      f"A micro-batch of {plan.size} fits in {mib}.0 MiB", str(plan)
    )
    self.assertIn("optimizer slots", str(plan))
    feed = {x: models.normal(plan.size, width)}
    self.assertFills(mib * MIB, plan, sessions, step, feed)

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
    ("wide", wide, 8, window, applied, 16),
    (
      "scaled",
      wide,
      8,
      lambda: window(loss_scale="dynamic", transform=clip_by_global_norm(1.0)),
      minimized,
      16,
    ),
    ("gradients_that_wait", top_heavy, 128, Adam, clipped, 130),
  )
  def test_it_fills_the_budget(self, *case):
    self.find_and_check(*case)

  @parameterized.parameters(clipped, minimized)
  def test_a_hand_written_update_fills_it_over_several_orders(self, train):
    # Each session orders anew the 16 ops that wait for no gradient, and those
    # that run early hold 1% of the budget each. The size must fit each order.
    self.find_and_check(wide, 8, HandWrittenAdam, train, 25, num_sessions=6)

  def test_a_fetched_loss_keeps_the_backward_pass_from_working_in_place(self):
    x = tf.placeholder(tf.float32, [None, 64])
    scores = tf.matmul(models.dense(x), models.dense(x), transpose_b=True)
    logs = tf.nn.log_softmax(scores)
    loss = -tf.reduce_mean(tf.linalg.diag_part(logs))
    pairs, train_op = applied(
      AccumulatingOptimizer(Adam(), None, exact=False), loss
    )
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
  def test_a_loop_whose_iterations_overlap_fits(self, v2):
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
    # Ten of the twelve iterations may overlap, and in most runs few do.
    self.assertBetween(peak, 2 * MIB, 8 * MIB)

  @parameterized.parameters(None, 48)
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
    session, batch = self.start(), {x: models.normal(48, 32, 128)}

    def find(mib):
      return find_micro_batch_size(
        session, pairs, batch, mib * MIB, micro_batch_size=size
      )

    plan = find(8)
    self.assertFills(
      8 * MIB, plan, [session], train_op, {**batch, size: plan.size}
    )
    self.assertEqual(find(100).size, 48)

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

  def test_a_window_that_only_a_flush_closes(self):
    x = tf.placeholder(tf.float32, [None, 8])
    opt = AccumulatingOptimizer(HandWrittenAdam(), None, exact=False)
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


def call_with_log(log_path, function, *args):
  with open(log_path, "w") as log:
    os.dup2(log.fileno(), 2)
  with training_testlib.graph():
    return function(*args)


class ChildProcessTest(training_testlib.TestCase):
  def run_in_child(self, function, *args):
    """Returns the result and the log of a call in a new process.

    A process chooses its allocator once. The children are forks of one server,
    which has imported TensorFlow but has made no tensor.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__spec__.name])
    environment = {
      name: value
      for name, value in os.environ.items()
      if not name.startswith(("MALLOC_", "GLIBC_TUNABLES"))
    }
    environment["TF_CPP_MIN_LOG_LEVEL"] = "1"  # No memory is just a warning.
    environment["TF_ENABLE_ONEDNN_OPTS"] = "0"  # It has a pool of its own.
    log_path = self.path("log")
    with mock.patch.dict(os.environ, environment, clear=True):
      with concurrent.futures.ProcessPoolExecutor(1, context) as pool:
        result = pool.submit(call_with_log, log_path, function, *args).result()
    with open(log_path) as log:
      return result, log.read()


def find_and_train(name, mib, pool_mib):
  """Returns the size that is found and its peak, once it has trained."""
  os.environ["TF_CPU_ALLOCATOR_USE_BFC"] = "true"
  os.environ["TF_CPU_BFC_MEM_LIMIT_IN_MB"] = str(pool_mib)
  x = tf.placeholder(tf.float32, [None, 128])
  optimizer = tf.train.AdamOptimizer()
  if name == "in_batch":
    h = models.dense(x)
    h = tf.nn.log_softmax(tf.matmul(h, h, transpose_b=True))
  elif name == "window":  # Its update moves the sums around in the pool.
    h = models.chain(models.dense(x, 512), 8)
    optimizer = AccumulatingOptimizer(optimizer, 2)
  else:
    h = models.chain(x, 8)
  loss = tf.reduce_mean(h)
  pairs = optimizer.compute_gradients(loss)
  train_op = optimizer.apply_gradients(pairs)
  with training_testlib.start() as session:
    sample = {x: np.ones([1, 128])}
    plan = find_micro_batch_size(session, pairs, sample, mib * MIB)
    for _ in range(8):
      session.run([train_op, loss], {x: models.normal(plan.size, 128)})
    _, trace = traces.run(session, loss, sample)
  assert traces.find_bfc_devices(trace)
  return plan.size, plan.peak_bytes


@training_testlib.cpu_only("It gives the CPU a GPU's allocator.")
class RealPoolTest(ChildProcessTest):
  def share_used(self, name, budget_mib, pool_mib):
    (size, peak), log = self.run_in_child(
      find_and_train, name, budget_mib, pool_mib
    )
    self.assertNotIn("ran out of memory", log)  # Nor in a probe.
    self.assertGreater(size, 0)
    return peak / (budget_mib * MIB)

  @parameterized.parameters(("dense", 100), ("in_batch", 64), ("window", 72))
  def test_it_trains_in_a_pool_as_large_as_the_budget(self, name, mib):
    self.assertBetween(self.share_used(name, mib, mib), 0.65, 1)

  def test_a_larger_pool_costs_none_of_the_budget(self):
    self.assertBetween(self.share_used("dense", 20, 1000), 0.95, 1)


class MallInfo(ctypes.Structure):
  _fields_ = (
    ("before", ctypes.c_int * 3),
    ("mapped_blocks", ctypes.c_int),
    ("after", ctypes.c_int * 6),
  )


def is_mapped(mib):
  """Allocates and frees a block, and tells whether glibc mapped it alone."""
  libc = ctypes.CDLL(None)
  libc.mallinfo.restype, libc.malloc.restype = MallInfo, ctypes.c_void_p
  before = libc.mallinfo().mapped_blocks
  block = libc.malloc(ctypes.c_size_t(mib * MIB))
  after = libc.mallinfo().mapped_blocks
  libc.free(ctypes.c_void_p(block))
  return after > before


def measure_and_allocate(tool, threshold_mib):
  """Runs a tool, and then tells which of three blocks are mapped."""
  if threshold_mib:
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, threshold_mib * MIB)
  x = tf.placeholder(tf.float32, [None, 4])
  opt = AccumulatingOptimizer(training_testlib.SGD(0.1), 2)
  pairs, train_op = applied(opt, tf.reduce_mean(models.dense(x)))
  hook = StatusHook(opt, log_peak_memory=tool == "hook")
  feed = {x: np.ones([1, 4])}
  with tf.train.MonitoredSession(hooks=[hook]) as session:
    for _ in range(4):  # The hook traces the second update.
      session.run(train_op, feed)
    if tool == "meter":
      peak_memory.measure_peak_memory(session, train_op, feed)
    elif tool == "finder":
      find_micro_batch_size(session, pairs, feed, MIB, max_size=2)
    return [is_mapped(mib) for mib in (31, 31, 8)]


def resident_bytes(field):
  with open("/proc/self/status") as status:
    return next(int(x.split()[1]) for x in status if x.startswith(field)) * 1024


def find_and_measure_growth(budget):
  """Returns the bytes by which the search raises the process's peak."""
  x = h = tf.placeholder(tf.float32, [None, 16])
  for _ in range(16):
    h += tf.nn.dropout(models.dense(h), rate=0.1)
  pairs, _ = applied(RecomputingOptimizer(Adam()), tf.reduce_mean(h))
  with training_testlib.start() as session:
    sample = {x: np.ones([1, 16], np.float32)}
    # The budget does not cover the graph, or TensorFlow's code and threads.
    find_micro_batch_size(session, pairs, sample, budget, max_size=1)
    before = resident_bytes("VmRSS")
    find_micro_batch_size(session, pairs, sample, budget)
  return resident_bytes("VmHWM") - before


@training_testlib.cpu_only("It watches the memory of the host.")
@unittest.skipUnless(platform.libc_ver()[0] == "glibc", "It needs glibc.")
class GlibcTest(ChildProcessTest):
  @parameterized.parameters("meter", "finder", "hook")
  def test_a_users_threshold_still_holds(self, tool):
    mapped, _ = self.run_in_child(measure_and_allocate, tool, 16)
    self.assertEqual(mapped, [True, True, False])

  @parameterized.parameters("meter", "finder", "hook")
  def test_the_threshold_still_adapts(self, tool):
    # Freeing the first block raises the threshold above its size.
    mapped, _ = self.run_in_child(measure_and_allocate, tool, None)
    self.assertEqual(mapped, [True, False, False])

  def test_the_search_grows_the_process_by_less_than_the_budget(self):
    growth, _ = self.run_in_child(find_and_measure_growth, 200 * MIB)
    self.assertLess(growth, 200 * MIB)


if __name__ == "__main__":
  tf.test.main()
