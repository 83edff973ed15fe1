"""Tests that recomputation saves memory, and keeps to a budget."""

import re

from absl.testing import parameterized
import tensorflow.compat.v1 as tf

from .. import recompute
from .._src.testing import recompute_testlib, training_testlib
from .._src.testing.recompute_testlib import (
  chain,
  copies,
  dense,
  normal,
  weight,
)

ROWS, WIDTH = 2048, 16
UNIT = ROWS * WIDTH * 4  # The bytes of one activation.


def _residual(x):
  for _ in range(32):
    x += dense(tf.nn.dropout(dense(x), rate=0.1)) / 8
  return x


def _attention(x):
  for _ in range(12):
    q, k, v = (tf.reshape(dense(x), [-1, 64, WIDTH]) for _ in range(3))
    mixed = tf.matmul(tf.nn.softmax(tf.matmul(q, k, transpose_b=True)), v)
    x += dense(dense(tf.reshape(mixed, [-1, WIDTH]), 4 * WIDTH), WIDTH)
  return x


def _u_net(x):
  skips = []
  for _ in range(3):
    skips.append(chain(x, 12))
    x = dense(tf.reshape(skips[-1], [-1, 2 * WIDTH]), WIDTH)
  for skip in reversed(skips):
    x = tf.reshape(dense(x, 2 * WIDTH), [-1, WIDTH])
    x = chain(dense(tf.concat([x, skip], 1), WIDTH), 12)
  return x


def _penalised(x):
  """Each layer has a loss whose gradient could run as the backward starts."""
  penalty = 0
  for _ in range(64):
    x = dense(x)
    penalty += tf.reduce_mean(tf.square(x))
    # The forward pass's order is the model's to fix; see docs/memory.md.
    with tf.control_dependencies([penalty]):
      x = tf.identity(x)
  return x + penalty


def _batch_norm(x):
  x = tf.reshape(x, [-1, 4, 4, WIDTH])
  for _ in range(48):
    scale = tf.Variable(tf.ones([WIDTH]), use_resource=False)
    moving = tf.Variable(tf.ones([WIDTH]), trainable=False, use_resource=False)
    # Keras passes the moving averages even in training, except on 1.15.
    unused = [] if tf.__version__.startswith("1.") else moving
    x = tf.tanh(
      tf.raw_ops.FusedBatchNormV3(
        x=x, scale=scale, offset=scale, mean=unused, variance=unused
      )[0]
    )
  return x


class MemoryTest(recompute_testlib.TestCase):
  def build(self, model, rows=ROWS):
    x = tf.placeholder(tf.float32, [rows, WIDTH])
    self.feed = {x: normal(ROWS, WIDTH)}
    self.loss = tf.reduce_sum(tf.sin(model(x)))
    self.xs = tf.trainable_variables()

  def ours(self, **options):
    return recompute.recompute_gradients(self.loss, self.xs, **options)

  def plain(self):
    return tf.gradients(self.loss, self.xs)

  def least(self, **options):
    with self.assertRaisesRegex(ValueError, "do not fit") as caught:
      self.ours(memory_budget=1, **options)
    return int(re.search(r"reached is (\d+)", str(caught.exception)).group(1))

  @parameterized.parameters(
    (_residual, ROWS),
    (_attention, ROWS),
    (_attention, None),
    (_u_net, None),
    (_penalised, ROWS),
    (_batch_norm, ROWS),
  )
  def test_auto_saves_memory_under_grappler(self, model, rows):
    self.build(model, rows)
    ours, plain = self.peaks([self.ours(), self.plain()], self.feed)
    self.assertLess(ours, plain / 2.5)

  @parameterized.parameters(_residual, _attention, _batch_norm)
  def test_auto_beats_checkpoints_at_every_even_spacing(self, model):
    self.build(model)
    graph = tf.get_default_graph()
    kind = "Tanh" if model is _batch_norm else "Add"
    ends = [
      op.outputs[0]
      for op in graph.get_operations()
      if op.type.startswith(kind) and op.outputs[0].shape.ndims
    ]
    by_hand = [self.least(checkpoints=ends[k - 1 :: k]) for k in range(1, 9)]
    least = self.least()
    self.assertLessEqual(least, min(by_hand))
    # What a run needs is what was planned, and the tensors in flight.
    (measured,) = self.peaks([self.ours()], self.feed)
    self.assertLess(measured, least + 16 * UNIT)

  def test_saves_memory_with_one_thread(self):
    self.build(lambda x: chain(x, 64))
    config = tf.ConfigProto(
      inter_op_parallelism_threads=1, use_per_session_threads=True
    )
    (ours,) = self.peaks([self.ours()], self.feed, config)
    self.assertLess(ours, 64 * UNIT / 2.5)

  def test_scopes_save_memory(self):
    def model(x):
      for _ in range(8):
        with recompute.recompute_scope():
          x = chain(x, 8)
      return x

    self.build(model)
    (ours,) = self.peaks([self.ours()], self.feed)
    self.assertLess(ours, 64 * UNIT / 2.5)
    self.assertEqual(self.least(), (7 + 8) * UNIT)

  def test_auto_keeps_the_narrow_tensors(self):
    def model(x):
      for _ in range(12):
        x = dense(dense(dense(x, 8 * WIDTH)), WIDTH)
      return x

    self.build(model)
    # The two wide tensors of one block, and a narrow one of each at most.
    self.assertLessEqual(self.least(), (2 * 8 + 12) * UNIT)

  @parameterized.parameters((15, 5), (55, 10), (210, 20))
  def test_the_least_grows_as_the_square_root(self, depth, units):
    # With n units, segments of n, n - 1, ... 1 layers fit: n (n + 1) / 2.
    self.build(lambda x: chain(x, depth))
    self.assertEqual(self.least(), units * UNIT)

  @parameterized.parameters((10, 45), (20, 35), (40, 15), (55, 0))
  def test_a_budget_recomputes_no_more_than_it_must(self, units, layers):
    # Each layer that is dropped frees one unit.
    self.build(lambda x: chain(x, 55))
    gradients = self.ours(memory_budget=units * UNIT)
    self.assertLen(copies("Tanh"), layers)
    # The gradients in flight, and an op's output, come on top of the budget.
    self.assertLess(self.peaks([gradients], self.feed)[0], (units + 9) * UNIT)

  def test_a_budget_prefers_cheap_ops(self):
    def model(x):
      for _ in range(12):
        x = tf.tanh(tf.sin(tf.sin(tf.matmul(x, weight(WIDTH, WIDTH)))))
      return x

    self.build(model)
    self.ours(memory_budget=20 * UNIT)
    self.assertNotEmpty(copies("Sin"))
    self.assertEmpty(copies("MatMul"))

  @parameterized.parameters(_residual, _attention, _batch_norm)
  def test_the_least_is_reachable_and_nothing_less(self, model):
    self.build(model)
    least = self.least()
    with self.assertRaisesRegex(ValueError, f"reached is {least} bytes"):
      self.ours(memory_budget=least - 1)
    self.ours(memory_budget=least)
    self.assertNotEmpty(copies())

  def test_a_budget_with_listed_checkpoints(self):
    keep = []

    def model(x):
      for _ in range(4):
        x = chain(x, 5)
        keep.append(x)
      return x

    self.build(model)
    self.assertEqual(self.least(checkpoints=keep), (3 + 4) * UNIT)
    self.ours(checkpoints=keep, memory_budget=12 * UNIT)
    self.assertLen(copies("Tanh"), 8)

  def test_a_budget_needs_static_shapes(self):
    self.build(lambda x: chain(x, 15), rows=None)
    least = 5 * 32 * WIDTH * 4
    with self.assertRaisesRegex(
      ValueError, f"do not tell.*Tanh.*about {least}"
    ):
      self.ours(memory_budget=2**30)

  @parameterized.parameters(1, 2)
  def test_a_budget_cannot_count_a_loop(self, version):
    self.enter(training_testlib.control_flow(v2=version == 2))
    self.build(
      lambda x: tf.while_loop(
        lambda h: h[0, 0] < 9, lambda h: tf.exp(h), [dense(x)]
      )
    )
    with self.assertRaisesRegex(ValueError, "do not tell"):
      self.ours(memory_budget=2**30)

  def test_a_path_longer_than_the_recursion_limit(self):
    x = h = tf.placeholder(tf.float32, [4])
    for _ in range(1200):
      h = tf.nn.relu(h)
    ours = recompute.recompute_gradients(h, x)
    self.assertGreater(len(copies("Relu")), 1000)
    self.assertAllEqual(
      self.start().run(ours, {x: [-1, 2, 3, -4]}), [[0, 1, 1, 0]]
    )


if __name__ == "__main__":
  tf.test.main()
