"""The update of large variables: in groups, over their sums, and still exact.

Most tests lower the size at which a variable counts as large, so that each
variable of a small model is a group of its own.
"""

import functools
from unittest import mock

from absl.testing import parameterized
import numpy as np
import tensorflow.compat.v1 as tf
from tensorflow.python.eager import context

from .. import clipping
from .._src.graph import ordering, tensor_sizes
from .._src.testing import training_testlib as lib
from ..accumulating_optimizer import AccumulatingOptimizer
from ..microbatch import microbatch_gradients
from ..peak_memory import measure_peak_memory

lib.use_two_cpus()
MIB = 2**20
BATCHES = [lib.examples(12, seed) for seed in range(3)]
PARTS = [part for batch in BATCHES for part in lib.cut(batch, [1, 7, 4])]


class HandWritten(tf.train.Optimizer):
  """Elementwise Adam, with a rate that depends on all the weights."""

  def __init__(self):
    super().__init__(False, "HandWritten")

  def apply_gradients(self, grads_and_vars, global_step=None, name=None):
    pairs, writes = list(grads_and_vars), []
    rate = 0.1 / tf.add_n([tf.nn.l2_loss(w.read_value()) for _, w in pairs])
    for gradient, w in pairs:
      g, start = tf.convert_to_tensor(gradient), tf.constant_initializer(0.5)
      m, v = (
        tf.get_variable(w.op.name + x, w.shape, None, start, trainable=False)
        for x in ("/m", "/v")
      )
      new_m, new_v = 0.9 * m + 0.1 * g, 0.99 * v + 0.01 * g * g
      new_w = w - rate * (new_m / (tf.sqrt(new_v) + 1e-6) + 0.01 * w)
      writes += [w.assign(new_w), m.assign(new_m), v.assign(new_v)]
    return tf.group(writes)


OPTIMIZERS = {
  "sgd": lambda: lib.SGD(0.1),
  "adam": lambda: tf.train.AdamOptimizer(0.01),
  "adagrad": lambda: tf.train.AdagradOptimizer(0.1, 0.3),
  "hand_written": HandWritten,
}


@functools.lru_cache(maxsize=None)
def whole_batches(make, clip=0.5):
  """Returns the values after the bare optimizer and TensorFlow's clipping."""
  with lib.graph():
    batch = lib.placeholders()
    loss = lib.mean_loss(batch, lib.weights(sparse=False))
    weights = tf.trainable_variables()
    clipped, _ = tf.clip_by_global_norm(tf.gradients(loss, weights), clip)
    train_op = make().apply_gradients(list(zip(clipped, weights)))
    with lib.start() as session:
      for each in BATCHES:
        session.run(train_op, {batch: each})
      return lib.values(session)


def window(make, steps=3):
  clip = clipping.clip_by_global_norm(0.5)
  return AccumulatingOptimizer(
    make(), steps, loss_scale="dynamic", transform=clip
  )


def minimize(opt, model):
  batch = lib.placeholders()
  loss = lib.mean_loss(batch, model)
  return batch, opt.minimize(loss, weight=tf.size(batch[2]))


class GroupsTest(lib.TestCase):
  def setUp(self):
    super().setUp()
    self.enter(mock.patch.object(tensor_sizes, "_LARGE_BYTES", 8))
    self.enter(mock.patch.object(ordering, "_GROUP_BYTES", 8))

  @parameterized.parameters(
    (name, *mode[1:])
    for name in OPTIMIZERS
    for mode in (lib.MODES if name == "hand_written" else lib.MAIN_MODES)
  )
  def test_equals_the_bare_optimizer(self, name, *mode):
    with lib.graph(*mode):
      opt = window(OPTIMIZERS[name])
      batch, train_op = minimize(opt, lib.weights(sparse=False))
      x, ids, y = PARTS[0]
      overflow = [PARTS[1], (x, ids, y + np.inf), PARTS[2]]
      with lib.start() as session:
        for part in PARTS[:3] + overflow + PARTS[3:]:
          session.run(train_op, {batch: part})
        got = lib.values(session)
    self.assertSameValues(got, whole_batches(OPTIMIZERS[name]))

  @parameterized.parameters(
    ("sgd", False, False), ("adam", True, False), ("adam", True, True)
  )
  def test_on_two_replicas(self, name, *mode):
    with lib.graph(*mode):
      strategy, opt = lib.mirrored(), window(OPTIMIZERS[name], 2)
      with strategy.scope():
        model = lib.weights(sparse=False)
      batches = []

      def train(_):
        batch, train_op = minimize(opt, model)
        batches.append(batch)
        return train_op

      train_op = lib.on_replicas(strategy, train)
      with lib.start() as session:
        for batch in BATCHES:
          parts = lib.cut(batch, [1, 7, 0, 4])
          for pair in parts[:2], parts[2:]:
            session.run(train_op, dict(zip(batches, pair)))
        got = lib.values(session)
    self.assertSameValues(got, whole_batches(OPTIMIZERS[name]))

  @parameterized.named_parameters(lib.MAIN_MODES)
  def test_with_variables_on_two_devices_and_a_flush(self, *mode):
    def place(op):
      return lib.CPUS["table" in op.name]

    with lib.graph(*mode):
      with tf.device(place):
        model = lib.weights(sparse=False)
      opt = window(HandWritten, 5)
      batch, train_op = minimize(opt, model)
      flush = opt.flush()
      with lib.start() as session:
        for count, part in enumerate(PARTS, 1):
          session.run(train_op, {batch: part})
          if count % 3 == 0:
            session.run(flush)
        got = lib.values(session)
    self.assertSameValues(got, whole_batches(HandWritten))

  @parameterized.parameters(False, True)
  def test_eagerly_and_in_a_function(self, traced):
    want = whole_batches(OPTIMIZERS["adam"])
    with context.eager_mode():
      model, opt = lib.weights(sparse=False), window(OPTIMIZERS["adam"])
      names = ["kernel", "table", "head"]

      def train(*part):
        opt.minimize(
          lambda: lib.mean_loss(part, model),
          var_list=[model[name] for name in names],
          weight=tf.size(part[2]),
        )

      if traced:
        specs = [tf.TensorSpec((None, *x.shape[1:]), x.dtype) for x in PARTS[0]]
        train = tf.function(train, specs)
      for part in PARTS:
        train(*part)
      for name in names:
        self.assertAllClose(model[name].numpy(), want[name], 1e-5, 1e-5)

  @parameterized.parameters(False, True)
  def test_in_a_function_with_a_hand_written_optimizer(self, clips_itself):
    class Momentum(tf.train.Optimizer):
      def apply_gradients(self, pairs, global_step=None, name=None):
        gradients = [g for g, _ in pairs]
        if clips_itself:
          gradients, _ = tf.clip_by_global_norm(gradients, 0.5)
        writes = []
        for g, w, m in zip(gradients, weights, slots):
          new_m = 0.5 * m + g
          writes += [m.assign(new_m), w.assign(w - new_m)]
        return tf.group(writes)

    fed = np.random.RandomState(0).randn(3, 2, 3, 4).astype(np.float32)
    with context.eager_mode():
      weights, slots = ([tf.Variable(tf.zeros(4)) for _ in "abc"] for _ in "wm")
      opt = AccumulatingOptimizer(Momentum(False, "Momentum"), 2)

      @tf.function
      def train(x):
        opt.apply_gradients(zip(tf.unstack(x), weights))

      want = momentum = np.zeros([3, 4])
      for parts in fed:
        before = weights[2].read_value()
        for part in parts:
          train(part)
        self.assertAllClose(before, want[2])  # Its buffer has not been reused.
        mean = parts.mean(0)
        mean *= 0.5 / np.linalg.norm(mean) if clips_itself else 1
        momentum = 0.5 * momentum + mean
        want = want - momentum
      self.assertAllClose([w.numpy() for w in weights], want)

  @parameterized.parameters(
    (1e-25, 1e-26, 1), (1e25, 5, 1), (1, 5, 1e-3), (1, 1e3, 1e6), (0, 5, 1)
  )
  def test_a_global_clip_at_any_magnitude(self, magnitude, limit, weight):
    with lib.graph():
      weights = [tf.Variable(tf.zeros([4])) for _ in range(2)]
      x = tf.placeholder(tf.float32, [2, 4])
      clip = clipping.clip_by_global_norm(limit)
      opt = AccumulatingOptimizer(lib.SGD(1.0), 2, transform=clip)
      train_op = opt.apply_gradients(zip(tf.unstack(x), weights), weight=weight)
      fed = np.random.RandomState(0).randn(2, 2, 4) * 10 * magnitude
      with lib.start() as session:
        for each in fed:
          session.run(train_op, {x: each})
        mean = fed.mean(0)
        want = -mean * limit / max(np.linalg.norm(mean), limit)
        self.assertAllClose(session.run(weights), want, 1e-5, 0)

  def test_finite_sums_whose_mean_overflows_are_skipped(self):
    with lib.graph():
      weights = [tf.Variable(tf.zeros([4])) for _ in range(2)]
      x = tf.placeholder(tf.float32, [4])
      opt = AccumulatingOptimizer(
        lib.SGD(1.0),
        2,
        all_reduce=lambda totals: [*totals[:-1], totals[-1] * 1e-30],
      )
      opt.apply_gradients([(x, v) for v in weights])
      with lib.start() as session:
        for _ in range(2):
          status = session.run(opt.status, {x: [1e10] * 4})
        self.assertTrue(status.skipped)
        self.assertAllEqual(session.run(weights), np.zeros([2, 4]))

  @parameterized.named_parameters(lib.MAIN_MODES)
  def test_a_transform_may_swap_and_keep_gradients(self, *mode):
    def transform(pairs):
      (f, a), (g, b), (h, c) = pairs
      return [(g, a), (f + h, b), (h, c)]

    with lib.graph(*mode):
      weights = [tf.Variable(tf.zeros([4])) for _ in range(3)]
      x = tf.placeholder(tf.float32, [3, 4])
      opt = AccumulatingOptimizer(
        lib.SGD(1.0), 2, transform=transform, reduction="sum"
      )
      train_op = opt.minimize(tf.reduce_sum(tf.stack(weights) * x))
      fed = np.random.RandomState(0).randn(4, 3, 4)
      with lib.start() as session:
        for each in fed:
          session.run(train_op, {x: each})
        f, g, h = -fed.sum(0)
        self.assertAllClose(session.run(weights), [g, f + h, h])

  @parameterized.named_parameters(lib.MAIN_MODES)
  def test_what_a_failed_update_left_in_the_sums_is_not_applied(self, *mode):
    def transform(pairs):
      large = tf.assert_less(tf.reduce_max(pairs[1][0]), 50.0)
      with tf.control_dependencies([large]):
        return [(2 * g, v) for g, v in pairs]

    with lib.graph(*mode):
      a, b = tf.Variable(tf.zeros([4])), tf.Variable(tf.zeros([4]))
      g = tf.placeholder(tf.float32, [])
      opt = AccumulatingOptimizer(lib.SGD(1.0), 2, transform=transform)
      train_op = opt.minimize(g * tf.reduce_sum(a + 3 * b))
      with lib.start() as session:
        session.run(train_op, {g: 100})
        with self.assertRaises(tf.errors.InvalidArgumentError):
          session.run(train_op, {g: 100})
        self.assertTrue(session.run(opt.status, {g: -200}).skipped)
        for value in 1, 3:
          session.run(train_op, {g: value})
        self.assertAllEqual(session.run([a, b]), [[-4] * 4, [-12] * 4])


def wide_loss(x, layers=32):
  """A model with 4 MiB of weights in each layer."""
  for i in range(layers):
    x += tf.tanh(tf.matmul(x, tf.get_variable(f"w{i}", [1024, 1024])))
  return tf.reduce_mean(tf.square(x))


@parameterized.named_parameters(lib.MAIN_MODES)
class MemoryTest(lib.TestCase):
  def test_a_hand_written_update_needs_under_five_times_the_weights(
    self, *mode
  ):
    with lib.graph(*mode):
      opt = window(HandWritten, 2)
      train_op = opt.minimize(wide_loss(tf.random.normal([4, 1024])), weight=4)
      with lib.start() as session:
        reports = [measure_peak_memory(session, train_op) for _ in range(2)]
        self.assertEqual(session.run(opt.counters.updates), 1)
    for report in reports:
      self.assertBetween(sum(report.total_bytes.values()) / MIB / 128, 4, 5)

  def test_sums_weights_and_slots_stay_in_their_buffers(self, *mode):
    with lib.graph(*mode):
      opt = window(HandWritten, 2)
      train_op = opt.minimize(wide_loss(tf.random.normal([4, 1024]), 6))
      large = [v for v in tf.global_variables() if v.shape == [1024, 1024]]
      reads = [tf.raw_ops.EnsureShape(input=v, shape=v.shape) for v in large]
      names = {x.op.name for x in reads}

      def find_addresses():
        trace = lib.trace(session, [tf.reduce_sum(x) for x in reads])
        return {
          (
            x.node_name,
            x.output[0].tensor_description.allocation_description.ptr,
          )
          for x in lib.executed(trace)
          if x.node_name in names
        }

      with lib.start() as session:
        addresses = []
        for _ in range(2):
          session.run(train_op)
          session.run(train_op)
          addresses.append(find_addresses())
    self.assertLen(addresses[0], 4 * 6)
    # The two sums of the first group are stored, and so may move.
    self.assertLessEqual(len(addresses[0] - addresses[1]), 2)

  def test_no_constant_is_as_large_as_a_weight(self, *mode):
    with lib.graph(*mode):
      w, x = tf.get_variable("w", [256, 256]), tf.random.normal([4, 256])
      opt = window(OPTIMIZERS["adam"], 2)
      _, pairs, _ = microbatch_gradients(
        lambda part: tf.nn.l2_loss(tf.matmul(part, w)), x, 2, optimizer=opt
      )
      runs = [opt.apply_gradients(pairs), opt.flush()]
      with lib.start() as session:
        traces = [
          lib.trace(session, op)
          for op in (tf.global_variables_initializer(), *runs)
        ]
    sizes = [
      np.prod([dim.size for dim in node.attr["value"].tensor.tensor_shape.dim])
      for trace in traces
      for part in trace.partition_graphs
      for nodes in (part.node, *(f.node_def for f in part.library.function))
      for node in nodes
      if node.op == "Const"
    ]
    self.assertBetween(max(sizes), 1, 100)


if __name__ == "__main__":
  tf.test.main()
