"""`begin` and `finish` around a tape's backward pass, and their parts."""

from absl.testing import parameterized
import numpy as np
import tensorflow.compat.v1 as tf
from tensorflow.python.eager import context

from ..diagnostics.memory import report
from ..testing import recompute_testlib
from ..testing import training_testlib as lib
from . import masks, recomputation

DEPTH = 36
X = np.random.RandomState(0).randn(2048, 16).astype(np.float32)


def make_weights():
  random = np.random.RandomState(1)
  return [
    tf.Variable(np.float32(random.randn(16, 16) / 3), use_resource=True)
    for _ in range(DEPTH)
  ]


def gradients(x, weights, recompute, **options):
  with tf.GradientTape() as tape:
    for w in weights:
      x = tf.tanh(tf.matmul(x, w))
    loss = tf.reduce_sum(tf.sin(x))
  if not recompute:
    return tape.gradient(loss, weights)
  backward = recomputation.begin(loss, **options)
  return backward.finish(tape.gradient(loss, weights), weights)


def count(graph, op_type):
  return sum(op.type == op_type for op in graph.get_operations())


class TapeTest(lib.TestCase):
  def assert_same(self, got, want):
    for a, b in zip(got, want):
      self.assertAllClose(a, b, rtol=0, atol=1e-5 * np.abs(b).max())

  def test_the_same_gradients_in_less_memory(self):
    self.enter(lib.graph())
    x, weights = tf.placeholder(tf.float32, X.shape), make_weights()
    both = [gradients(x, weights, recompute) for recompute in (True, False)]
    session = self.enter(lib.start())
    self.assert_same(*session.run(both, {x: X}))
    ours, plain = (
      sum(
        report.build_report(
          lib.trace(session, each, {x: X}), None
        ).peak_bytes.values()
      )
      for each in both
    )
    self.assertLess(ours, plain / 2)

  @parameterized.parameters((None, 28), (20 * X.nbytes, 16))
  def test_in_a_function(self, budget, copies):
    with context.eager_mode():
      weights = make_weights()
      step = tf.function(
        lambda x: gradients(x, weights, True, memory_budget=budget),
        autograph=False,
      ).get_concrete_function(tf.TensorSpec(X.shape))
      x = tf.constant(X)
      self.assert_same(
        [g.numpy() for g in step(x)],
        [g.numpy() for g in gradients(x, weights, False)],
      )
    self.assertEqual(count(step.graph, "Tanh"), DEPTH + copies)

  def test_eagerly_it_is_refused(self):
    with context.eager_mode(), self.assertRaisesRegex(RuntimeError, "graph"):
      gradients(tf.constant(X), make_weights(), True)


class MaskTest(recompute_testlib.TestCase):
  @parameterized.parameters(([],), ([0, 3],), ([1],), ([64],), ([7, 9, 11],))
  def test_a_packed_mask_comes_back(self, shape):
    value = np.random.RandomState(0).random_sample(shape) < 0.5
    given = [tf.placeholder(tf.bool, known) for known in (shape, None)]
    packed = list(map(masks.pack, given))
    fetches = [(bits, masks.unpack(bits, dims)) for bits, dims in packed]
    for bits, mask in self.start().run(fetches, dict.fromkeys(given, value)):
      self.assertAllEqual(mask, value)
      self.assertLess(bits.nbytes, np.size(value) / 8 + 8)

  @parameterized.named_parameters(lib.MAIN_MODES)
  def test_dropout_under_a_fed_flag_is_restored_from_bits(self, resource, v2):
    graph = self.enter(lib.graph(resource, v2))
    x, flag = tf.placeholder(tf.float32, [None, 4]), tf.placeholder(tf.bool, [])
    hidden = x
    for _ in range(4):
      h = recompute_testlib.dense(hidden, resource=resource)
      hidden = tf.cond(
        flag, lambda h=h: tf.nn.dropout(h, rate=0.3), lambda h=h: h
      )
    loss, weights = tf.reduce_sum(tf.sin(hidden)), tf.trainable_variables()
    backward = recomputation.begin(loss)
    got = backward.finish(tf.gradients(loss, weights), weights)
    self.assertIn(b"RightShift", graph.as_graph_def().SerializeToString())
    want, session = tf.gradients(loss, weights), self.start()
    for value in True, False:
      self.assert_same(session, got, want, {x: X[:9, :4], flag: value})


if __name__ == "__main__":
  tf.test.main()
