"""Tests that recomputed gradients are the plain ones."""

from absl.testing import parameterized
import numpy as np
import tensorflow.compat.v1 as tf

from . import recompute
from ._src.recompute import recomputation
from ._src.testing import recompute_testlib, training_testlib
from ._src.testing.recompute_testlib import (
  chain,
  copies,
  dense,
  nested_cond,
  normal,
  sine_loop,
  steep_sine,
  weight,
)
from .recomputing_optimizer import RecomputingOptimizer


def _input(rows=6, columns=4):
  value = normal(rows, columns, seed=99)
  return tf.placeholder_with_default(value, value.shape)


def _loss(x):
  return tf.reduce_sum(tf.sin(x))


class GradientTest(recompute_testlib.TestCase):
  @parameterized.parameters("auto", "list", "scope")
  def test_ways_to_choose(self, way):
    x, keep = _input(), []
    for _ in range(4):
      if way == "scope":
        with recompute.recompute_scope():
          x = chain(x, 3)
      else:
        x = chain(x, 3)
      keep.append(x)
    self.assert_plain_gradients(
      _loss(x), checkpoints=keep if way == "list" else "auto"
    )
    if way == "list":
      self.assertLen(copies("Tanh"), 8)
      self.assertNoCommonElements(copies(), [t.op.name for t in keep])

  def test_a_scope_recomputes_just_its_tensors(self):
    x = chain(_input(), 5)
    with recompute.recompute_scope():
      first = dense(x)
      with recompute.recompute_scope():
        second = dense(first)
    self.assertEqual(second.op.name, "Tanh_6")
    self.assert_plain_gradients(_loss(chain(second, 5)))
    self.assertEqual(copies("Tanh"), [first.op.name, second.op.name])

  def test_a_scope_ends_on_an_error(self):
    with self.assertRaises(KeyError), recompute.recompute_scope():
      x = dense(_input())
      raise KeyError
    self.assert_plain_gradients(_loss(chain(x, 3)))
    self.assertEqual(copies("Tanh"), [x.op.name])

  def test_a_second_derivative_by_an_activation(self):
    mixed = 0.3 * dense(_input()) + 0.5
    y = _loss(chain(mixed, 9))
    firsts = recompute.recompute_gradients(y, mixed), tf.gradients(y, mixed)
    self.assertNotEmpty(copies())
    seconds = [tf.gradients(tf.nn.l2_loss(g), mixed) for (g,) in firsts]
    self.assert_same(self.start(), *seconds)

  def test_a_padding_mask_needs_no_more_feeds_than_before(self):
    lengths = tf.placeholder(tf.int32, [8])
    h = chain(tf.placeholder(tf.float32, [8, 4]), 3)
    with recompute.recompute_scope():
      mask = tf.cast(tf.sequence_mask(lengths, 4), tf.float32)
      loss = _loss(chain(h * mask, 3))
    recompute.recompute_gradients(loss, tf.trainable_variables())
    self.assertNotEmpty(copies("Cast"))
    self.assertEqual(self.start().run(mask, {lengths: [2] * 8}).sum(), 16)

  def test_dropout_keeps_its_mask(self):
    x = tf.placeholder_with_default(tf.ones([200]), [200])
    with recompute.recompute_scope():
      y = tf.nn.dropout(x, rate=0.5)
    # The second loss needs the output itself, and its gradient is 2 * y.
    fetches = [
      y,
      recompute.recompute_gradients(tf.reduce_sum(y), x)[0],
      recompute.recompute_gradients(tf.nn.l2_loss(y), x)[0] / 2,
    ]
    session = self.start()
    first, second = session.run(fetches), session.run(fetches)
    self.assertAllEqual(first, [first[0]] * 3)
    self.assertAllEqual(second, [second[0]] * 3)
    self.assertNotEqual(list(first[0]), list(second[0]))

  @parameterized.parameters(True, False)
  def test_batch_norm_moves_once(self, resource):
    x = tf.placeholder_with_default(tf.reshape([0.0, 2.0], [2, 1, 1, 1]), None)
    x.set_shape([2, 1, 1, 1])
    moving = tf.Variable([0.0], trainable=False, use_resource=resource)
    gamma = tf.Variable([1.5], use_resource=resource)
    with recompute.recompute_scope():
      y, mean, _ = tf.nn.fused_batch_norm(x, gamma, [0.5])
      with tf.control_dependencies([moving.assign_sub(0.1 * (moving - mean))]):
        y = tf.square(y)
    ours = recompute.recompute_gradients(_loss(y), [gamma])
    self.assertLen(copies("FusedBatchNormV3"), 1)
    session = self.start()
    self.assert_same(session, ours, tf.gradients(_loss(y), [gamma]))
    self.assertAllClose(session.run(moving), [0.1])

  def test_stateful_and_random_ops_run_once(self):
    calls = []

    def record(value):
      calls.append(1)
      return value

    x = dense(_input(8, 8))
    for stateful in (True, False):
      seen = tf.py_func(record, [x], tf.float32, stateful=stateful)
      x = dense(x * tf.reshape(seen, [8, 8]) + tf.random_normal([8, 8]))
    pooled = tf.nn.fractional_max_pool(
      tf.reshape(x, [1, 8, 8, 1]), [1, 1.5, 1.5, 1]
    )[0]
    self.assert_plain_gradients(_loss(tf.tanh(pooled)), checkpoints=[])
    self.assertLen(calls, 2)
    self.assertEmpty(copies("FractionalMaxPool"))

  @parameterized.parameters(1, 2)
  def test_fed_flag_cond_and_while_loop(self, version):
    self.enter(training_testlib.control_flow(v2=version == 2))
    flag = tf.placeholder(tf.bool, [])
    x = _input()
    for _ in range(3):
      with recompute.recompute_scope():
        h = chain(x, 2)
        x = x + dense(sine_loop(dense(nested_cond(flag, dense(h), h))))
    self.assert_plain_gradients(_loss(x), feeds=[{flag: True}, {flag: False}])

  def test_custom_gradients_and_stop_gradient(self):
    x = steep_sine(chain(_input(), 2))
    x = dense(x * tf.stop_gradient(dense(x)))
    with tf.get_default_graph().gradient_override_map({"Round": "Identity"}):
      x = tf.round(4 * x)
    self.assert_plain_gradients(_loss(dense(x)), checkpoints=[])

  @parameterized.parameters(True, False)
  def test_sparse_gradients_stay_sparse(self, resource):
    table = weight(9, 4, resource)
    loss = _loss(chain(tf.nn.embedding_lookup(table, [1, 1, 7]), 9, resource))
    xs = [*tf.trainable_variables(), weight(1, 1, resource)]
    ours = recompute.recompute_gradients(loss, xs)
    self.assertNotEmpty(copies())
    self.assertIsInstance(ours[0], tf.IndexedSlices)
    self.assertIsNone(ours[-1])
    self.assert_same(self.start(), ours, tf.gradients(loss, xs))

  def test_several_ys_with_grad_ys_by_an_intermediate(self):
    x = _input()
    middle = chain(x, 6)
    ys, xs = [chain(middle, 6), dense(middle)], (x, middle)
    grad_ys = [tf.constant(normal(6, 4)), None]
    ours = recompute.recompute_gradients(ys, xs, grad_ys)
    self.assertNotEmpty(copies())
    self.assert_same(self.start(), ours, tf.gradients(ys, list(xs), grad_ys))

  @parameterized.parameters(tf.float16, tf.bfloat16, tf.float64)
  def test_other_float_types(self, dtype):
    x = h = tf.cast(_input(), dtype)
    for _ in range(9):
      h = h * h * 0.25 + x * 0.25
    ours, plain = recompute.recompute_gradients(h, x), tf.gradients(h, x)
    self.assertNotEmpty(copies())
    ours, plain = ([tf.cast(g[0], tf.float64)] for g in (ours, plain))
    # Equal to the bit, unless Grappler reorders the two sums differently.
    config = tf.ConfigProto()
    rewrites = config.graph_options.rewrite_options
    rewrites.arithmetic_optimization = rewrites.OFF
    self.assert_same(self.start(config), ours, plain, tolerance=0)

  def test_an_empty_batch_and_an_infinite_gradient(self):
    x = tf.placeholder(tf.float32, [None, 4])
    scale = tf.placeholder(tf.float32, [])
    loss = scale * _loss(chain(x, 9))
    xs = tf.trainable_variables()
    both = [recompute.recompute_gradients(loss, xs), tf.gradients(loss, xs)]
    session = self.start()
    for rows, factor in [(0, 1), (3, np.inf), (3, np.nan)]:
      ours, plain = session.run(both, {x: normal(rows, 4), scale: factor})
      np.testing.assert_array_equal(ours, plain)

  @parameterized.parameters(tf.gradients, recompute.recompute_gradients)
  def test_differentiating_twice(self, again):
    w = tf.Variable(2.0)
    with recompute.recompute_scope():
      h = tf.square(w)
    (first,) = recompute.recompute_gradients(tf.square(h), w)
    self.assertEqual(copies("Square"), [h.op.name])
    self.assertEqual(self.start().run([first, *again(first, w)]), [32, 48])

  def test_gradient_penalty(self):
    x = _input()
    y, xs = chain(x, 9), tf.trainable_variables()
    ours, plain = (
      differentiate(tf.nn.l2_loss(differentiate(y, x)[0]), xs)
      for differentiate in (recompute.recompute_gradients, tf.gradients)
    )
    self.assert_same(self.start(), ours, plain)


class OptimizerTest(recompute_testlib.TestCase):
  def test_the_gradients_are_those_of_the_inner_optimizer(self):
    loss, xs = _loss(chain(_input(), 6)), tf.trainable_variables()
    opt = RecomputingOptimizer(training_testlib.SGD(1.0))
    gradients = [gradient for gradient, _ in opt.compute_gradients(loss)]
    self.assertNotEmpty(copies())
    self.assert_same(self.start(), gradients, tf.gradients(loss, xs))
    with self.assertRaisesRegex(ValueError, "`loss` must be a tensor"):
      opt.compute_gradients(lambda: loss)

  def test_an_imported_graph_refuses_what_would_bypass_a_copy(self):
    x = _input()
    hidden = dense(x)
    opt = RecomputingOptimizer(training_testlib.SGD(1.0), checkpoints=[])
    (gradient, _), _ = opt.compute_gradients(_loss(dense(hidden)))
    exported = tf.train.export_meta_graph()
    with tf.Graph().as_default() as graph:
      tf.train.import_meta_graph(exported)
      gradient, hidden = map(
        graph.as_graph_element, (gradient.name, hidden.name)
      )
      with self.assertRaisesRegex(ValueError, "may not be fed"):
        self.start().run(gradient, {hidden: normal(6, 4)})
      with self.assertRaisesRegex(ValueError, "tensor in `checkpoints`"):
        tf.gradients(gradient, hidden)


class ErrorTest(recompute_testlib.TestCase):
  def test_bad_options(self):
    x = _input()
    version = tf.get_default_graph().version
    for value in ("memory", None, 3, x, ["Tanh:0"], [x.op], np.ones(2)):
      with self.assertRaisesRegex(ValueError, '`checkpoints` must be "auto"'):
        recompute.recompute_gradients(x, x, checkpoints=value)
    for value in (0, -1, 2.5, True, "1GB", x):
      with self.assertRaisesRegex(ValueError, "`memory_budget`.*bytes"):
        recompute.recompute_gradients(x, x, memory_budget=value)
    recomputation.check_options((x,), np.int64(4))
    self.assertEqual(tf.get_default_graph().version, version)

  def test_checkpoints_of_another_loss(self):
    x = _input()
    with tf.Graph().as_default():
      foreign = _input()
    for other in (foreign, dense(x)):
      with self.assertRaisesRegex(ValueError, "depends on none of"):
        recompute.recompute_gradients(dense(x), x, checkpoints=[other])


class EagerTest(tf.test.TestCase):
  def test_is_refused(self):
    if not tf.executing_eagerly():
      self.skipTest("TensorFlow 1.15 builds graphs by default.")
    x = tf.constant(1.0)
    with self.assertRaisesRegex(RuntimeError, "tf.Graph or in a tf.function"):
      recompute.recompute_gradients(x, x)
    with self.assertRaisesRegex(RuntimeError, "tf.Graph or in a tf.function"):
      with recompute.recompute_scope():
        pass


class UnsafeCopyTest(recompute_testlib.TestCase):
  def test_a_glimpse_keeps_its_noise(self):
    images = tf.placeholder_with_default(normal(4, 8, 8, 1), [4, 8, 8, 1])
    with recompute.recompute_scope():
      noisy = tf.image.extract_glimpse(images, [8, 8], tf.ones([4, 2]) * 0.9)
      y = recompute_testlib.chain(tf.reshape(noisy, [4, 64]), 2)
    self.assert_plain_gradients(tf.reduce_sum(tf.sin(y)))

  def test_no_copy_reads_a_reference_variable_of_another_optimizer(self):
    x = tf.placeholder_with_default(normal(6, 4), [6, 4])
    with recompute.recompute_scope():
      y = recompute_testlib.chain(x, 4, resource=False)
    ours = tf.trainable_variables()[:2]
    recompute.recompute_gradients(tf.reduce_sum(tf.sin(y)), ours)
    self.assertCountEqual(
      recompute_testlib.copies("MatMul"), ["MatMul", "MatMul_1"]
    )


if __name__ == "__main__":
  tf.test.main()
