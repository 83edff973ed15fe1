"""Tests recomputation among updates, feeds, loops, replicas and XLA."""

import os

from absl.testing import parameterized
import numpy as np
import tensorflow.compat.v1 as tf

from .. import recompute
from .._src.graph import traversal
from .._src.recompute import recomputation
from .._src.testing import recompute_testlib, training_testlib
from .._src.testing.recompute_testlib import (
  chain,
  copies,
  dense,
  normal,
  weight,
)
from ..recomputing_optimizer import RecomputingOptimizer

# TensorFlow reads this when its first session starts.
os.environ["TF_XLA_FLAGS"] = "--tf_xla_cpu_global_jit"


def _input():
  return tf.placeholder_with_default(normal(6, 4, seed=99), [6, 4])


def _loss(x):
  return tf.reduce_sum(tf.sin(x))


def _recomputed(differentiate, loss):
  backward = recomputation.begin(loss)
  gradients, xs = zip(*differentiate())
  return list(zip(backward.finish(gradients, xs), xs))


def _layers(x, weights):
  for w in weights:
    x = tf.tanh(tf.matmul(x, w))
  return _loss(x)


def _copy_count(graph):
  names = [op.name for op in graph.get_operations() if op.type == "Tanh"]
  return sum("recompute" in name for name in names)


class UpdateTest(recompute_testlib.TestCase):
  @parameterized.parameters(True, False)
  def test_a_callable_and_a_session_that_takes_no_new_ops(self, is_static):
    loss = _loss(chain(_input(), 9))
    first = tf.trainable_variables()[0]
    (gradient,) = tf.gradients(loss, first)
    opt = RecomputingOptimizer(tf.train.GradientDescentOptimizer(1.0))
    train_op, want = opt.minimize(loss), first - gradient
    config = tf.ConfigProto()
    config.experimental.optimize_for_static_graph = is_static
    session = self.start(config)
    for train in session.make_callable(train_op), lambda: session.run(train_op):
      expected = session.run(want)
      train()
      self.assertAllClose(session.run(first), expected)

  @parameterized.parameters(True, False)
  def test_training_gives_the_plain_weights(self, resource):
    opt = tf.train.GradientDescentOptimizer(0.05)
    results, steps = [], []
    for recomputes in (True, False):
      x, xs = _input(), []
      for layer in range(12):
        # The last bias has a gradient before anything is recomputed.
        w, b = (
          tf.Variable(normal(*shape, seed=layer) / 2, use_resource=resource)
          for shape in ([4, 4], [4])
        )
        x, xs = tf.tanh(tf.matmul(x, w) + b), xs + [w, b]
      loss = _loss(x + xs[1])

      def differentiate(loss=loss, xs=xs):
        return opt.compute_gradients(loss, xs)

      pairs = (
        _recomputed(differentiate, loss) if recomputes else differentiate()
      )
      self.assertEqual([id(v) for _, v in pairs], [id(v) for v in xs])
      steps.append(opt.apply_gradients(pairs))
      results.append(xs)
    self.assertNotEmpty(copies())
    session = self.start()
    for _ in range(3):
      session.run(steps)
    self.assertAllClose(*session.run(results), atol=1e-5)

  @parameterized.parameters("pairs", "optimizer", "function")
  def test_a_reference_variable_is_updated_after_its_readers(self, form):
    # The bias's gradient needs no activation, and the weight's needs one that
    # is recomputed from the bias.
    w, b = weight(4, 4, resource=False), weight(6, 4, resource=False)
    with recompute.recompute_scope():
      h = tf.square(b)
    loss = tf.reduce_sum(tf.matmul(tf.stop_gradient(h), w) + b)
    if form == "pairs":
      pairs = _recomputed(lambda: zip(tf.gradients(loss, [w, b]), [w, b]), loss)
      gradient = pairs[1][0]
    elif form == "optimizer":
      opt = RecomputingOptimizer(tf.train.GradientDescentOptimizer(0.1))
      gradient = opt.compute_gradients(loss, [w, b])[1][0]
    else:
      gradient = recompute.recompute_gradients(loss, [w, b])[1]
    before = {op.name for op in traversal.ancestors([gradient.op])}
    self.assertIn("recompute/" + h.op.name, before)
    self.assertAllEqual(self.start().run(gradient), np.ones([6, 4]))

  @parameterized.parameters(
    ("later", False, False),
    ("later", False, True),
    ("forward", True, False),
    ("forward", True, True),
    ("update_ops", True, False),
  )
  def test_state_that_changes_after_it_is_read(self, when, trainable, resource):
    w = tf.Variable([3.0], use_resource=resource)
    state = tf.Variable([[2.0]], trainable=trainable, use_resource=resource)
    with recompute.recompute_scope():
      h = w * (tf.reshape(state, [1]) * 1.0)

    def write():
      with tf.control_dependencies([h]):
        return state.assign_add([[100.0]])

    done = [write()] if when != "later" else []
    if when == "update_ops":
      tf.add_to_collection(tf.GraphKeys.UPDATE_OPS, done[0])
    with tf.control_dependencies(done if when == "forward" else []):
      loss = tf.reduce_sum(tf.square(h) + w)
    (gradient,) = recompute.recompute_gradients(loss, w)
    self.assertEqual(h.op.name in copies(), resource)
    if resource:
      self.assertAllEqual(
        self.start().run([gradient, done or write()])[0], [25]
      )


class SessionTest(recompute_testlib.TestCase):
  def test_after_a_session_has_run(self):
    x = _input()
    for _ in range(9):
      x = dense(x) * tf.cast(tf.random_uniform([6, 4]) > 0.2, tf.float32)
    loss, xs = _loss(x), tf.trainable_variables()
    plain = tf.gradients(loss, xs)
    session = self.start()
    session.run(plain)
    for _ in range(2):
      self.assert_same(session, recompute.recompute_gradients(loss, xs), plain)
    self.assertNotEmpty(copies("Cast"))

  def test_feeding_a_tensor_that_is_kept(self):
    state = tf.zeros([6, 4]) + tf.ones([4])
    default = tf.placeholder_with_default(chain(_input(), 3), [6, 4])
    listed = chain(default + state, 3)
    feeds = [{t: normal(6, 4)} for t in (state, default, listed)]
    self.assert_plain_gradients(
      _loss(chain(listed, 3)), feeds=[None, *feeds], checkpoints=[listed]
    )

  def test_feeding_a_recomputed_tensor_is_refused(self):
    h = chain(_input(), 2)
    ours = recompute.recompute_gradients(
      _loss(dense(h)), tf.trainable_variables(), checkpoints=[]
    )
    with self.assertRaisesRegex(ValueError, "may not be fed"):
      self.start().run(ours, {h: normal(6, 4)})
    exported = tf.train.export_meta_graph()
    with tf.Graph().as_default():
      tf.train.import_meta_graph(exported, import_scope="in")
      with self.assertRaisesRegex(ValueError, "may not be fed"):
        self.start().run("in/" + ours[0].name, {"in/" + h.name: normal(6, 4)})
      self.assertAllEqual(
        self.start().run("in/" + h.name, {"in/" + h.name: np.ones([6, 4])}),
        np.ones([6, 4]),
      )
      self.assertNotEmpty(tf.train.export_meta_graph().collection_def)

  def test_differentiating_a_gradient_by_a_recomputed_tensor(self):
    listed = chain(_input(), 2)
    h = chain(listed, 2)
    loss, xs = _loss(dense(h)), tf.trainable_variables()
    plain, ours = (
      tf.global_norm(gradients)
      for gradients in (
        tf.gradients(loss, xs),
        recompute.recompute_gradients(loss, xs, checkpoints=[listed, loss]),
      )
    )
    with self.assertRaisesRegex(ValueError, "tensor in `checkpoints`"):
      tf.gradients(ours, h)
    found = [tf.gradients(y, listed) for y in (plain, ours)]
    first_order = tf.gradients(loss, h)
    self.assertAllClose(*self.start().run([*found, first_order])[:2])

  def test_survives_a_meta_graph(self):
    loss = _loss(chain(_input(), 9, resource=False))
    xs = tf.trainable_variables()
    names = [g.name for g in recompute.recompute_gradients(loss, xs)]
    expected = self.start().run(tf.gradients(loss, xs))
    exported = tf.train.export_meta_graph()
    with tf.Graph().as_default():
      tf.train.import_meta_graph(exported)
      self.assertAllClose(self.start().run(names), expected)

  def test_copies_stay_on_their_devices(self):
    x = _input()
    for device in ("/cpu:0", "/cpu:1"):
      with tf.device(device):
        x = chain(x, 6)
    loss, xs = _loss(x), tf.trainable_variables()
    with tf.device("/cpu:0"):
      ours = recompute.recompute_gradients(loss, xs, checkpoints=[])
    find = tf.get_default_graph().get_operation_by_name
    self.assertLen(copies("Tanh"), 12)
    for name in copies():
      self.assertEqual(find("recompute/" + name).device, find(name).device)
    session = self.start(tf.ConfigProto(device_count={"CPU": 2}))
    self.assert_same(session, ours, tf.gradients(loss, xs))

  def test_outside_the_graphs_own_block(self):
    with tf.Graph().as_default() as graph:
      x = _input()
      loss = _loss(chain(x, 9))
    ours = recompute.recompute_gradients(loss, x)
    with graph.as_default():
      self.assertNotEmpty(copies())
      self.assert_same(self.start(), ours, tf.gradients(loss, [x]))


class ContextTest(recompute_testlib.TestCase):
  @parameterized.parameters((1, True), (1, False), (2, True), (2, False))
  def test_inside_a_loop_body(self, version, resource):
    self.enter(training_testlib.control_flow(v2=version == 2))
    xs = [weight(4, 4, resource) for _ in range(36)]
    parts = tf.placeholder(tf.float32, [3, 4096, 4])
    counts = []

    def summed(differentiate):
      def body(i, sums):
        reads = [tf.identity(w) for w in xs]
        x = tf.cond(i > 0, lambda: parts[i], lambda: -parts[i])
        gradients = differentiate(_layers(x, reads), reads)
        counts.append(_copy_count(x.graph))
        return i + 1, [a + b for a, b in zip(sums, gradients)]

      start = (0, [tf.zeros([4, 4]) for _ in xs])
      return tf.while_loop(
        lambda i, _: i < 3, body, start, parallel_iterations=1
      )[1]

    ours, plain = summed(recompute.recompute_gradients), summed(tf.gradients)
    self.assertGreater(counts[0], 20)
    feed = {parts: normal(3, 4096, 4)}
    self.assert_same(self.start(), ours, plain, feed)
    ours, plain = self.peaks([ours, plain], feed)
    self.assertLess(ours, plain / 2)

  @parameterized.parameters(1, 2)
  def test_inside_a_cond(self, version):
    self.enter(training_testlib.control_flow(v2=version == 2))
    xs = [weight(4, 4) for _ in range(9)]
    flag, x = tf.placeholder(tf.bool, []), dense(_input())

    def branch():
      ours = recompute.recompute_gradients(_layers(x, xs), xs)
      self.assertGreater(_copy_count(tf.get_default_graph()), 0)
      return ours

    ours = tf.cond(flag, branch, lambda: [tf.ones([4, 4]) for _ in xs])
    session = self.start()
    self.assert_same(session, ours, tf.gradients(_layers(x, xs), xs), {flag: 1})
    self.assertAllEqual(session.run(ours, {flag: False}), np.ones([9, 4, 4]))

  def test_inside_a_function(self):
    xs, x = [weight(4, 4) for _ in range(9)], _input()

    @tf.function(autograph=False)
    def gradients(x):
      ours = recompute.recompute_gradients(_layers(x, xs), xs)
      self.assertGreater(_copy_count(x.graph), 0)
      return ours

    ours, plain = gradients(x), tf.gradients(_layers(x, xs), xs)
    self.assert_same(self.start(), ours, plain)

  def test_inside_replicas(self):
    strategy = tf.distribute.MirroredStrategy(["/cpu:0", "/cpu:1"])
    opt = tf.train.GradientDescentOptimizer(1.0)

    def replica():
      context = tf.distribute.get_replica_context()
      scale = 1 + tf.cast(context.replica_id_in_sync_group, tf.float32)
      loss = _layers(scale * normal(6, 4), xs)

      def differentiate():
        pairs = opt.compute_gradients(loss, xs)
        context.merge_call(lambda _: None)  # The other replica builds now.
        return pairs

      ours = [g for g, _ in _recomputed(differentiate, loss)]
      both.append((ours, [g for g, _ in opt.compute_gradients(loss, xs)]))

    both = []
    with strategy.scope():
      xs = [weight(4, 4) for _ in range(9)]
      strategy.extended.call_for_each_replica(replica)
    self.assertGreaterEqual(_copy_count(tf.get_default_graph()), 10)
    session = self.start(tf.ConfigProto(device_count={"CPU": 2}))
    self.assertLen(both, 2)
    for ours, plain in both:
      self.assert_same(session, ours, plain)

  @parameterized.parameters("global", "scope", "scope_around_gradients")
  def test_under_xla(self, how):
    def model():
      x = _input()
      for _ in range(6):
        x += dense(tf.nn.dropout(dense(x), rate=0.2))
      return _loss(x)

    config = tf.ConfigProto()
    jit_scope = tf.xla.experimental.jit_scope
    if how == "global":
      level = tf.OptimizerOptions.ON_1
      config.graph_options.optimizer_options.global_jit_level = level
    with jit_scope() if how != "global" else tf.name_scope(None):
      loss, xs = model(), tf.trainable_variables()
      if how == "scope_around_gradients":
        ours = recompute.recompute_gradients(loss, xs)
    if how != "scope_around_gradients":
      ours = recompute.recompute_gradients(loss, xs)
    self.assertNotEmpty(copies())
    session, trace = self.start(config), tf.RunMetadata()
    self.assert_same(session, ours, tf.gradients(loss, xs))
    options = tf.RunOptions(trace_level=tf.RunOptions.FULL_TRACE)
    session.run(ours, options=options, run_metadata=trace)
    self.assertIn("_XlaRun", str(trace.step_stats))


class EagerTest(tf.test.TestCase):
  def test_a_function_called_eagerly(self):
    if not tf.executing_eagerly():
      self.skipTest("TensorFlow 1.15 builds graphs by default.")
    xs = [tf.Variable(normal(4, 4, seed=seed) / 2) for seed in range(9)]
    for compiled in (False, True):

      @tf.function(autograph=False, jit_compile=compiled)
      def both(x):
        with recompute.recompute_scope():
          loss = _layers(x, xs)
        ours = recompute.recompute_gradients(loss, xs)
        self.assertEqual(_copy_count(x.graph), 9)
        return ours, tf.gradients(loss, xs)

      self.assertAllClose(*both(tf.constant(normal(6, 4))), atol=1e-5)


if __name__ == "__main__":
  tf.test.main()
