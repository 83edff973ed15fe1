"""Recomputation among the ops that oneDNN's layout pass fuses."""

import os

os.environ["TF_ENABLE_ONEDNN_OPTS"] = "1"

from unittest import mock

from absl.testing import parameterized
import numpy as np
import tensorflow.compat.v1 as tf

import tf_headroom as hr
from tf_headroom._src.graph import fusions
from tf_headroom._src.testing import keras_testlib
from tf_headroom._src.testing import training_testlib as lib

IMAGES = keras_testlib.normal(8, 16, 16, 8)
GATES = [getattr(lib.SGD, "GATE_" + name) for name in ("NONE", "OP", "GRAPH")]


def variable(*shape):
  seed = len(tf.global_variables())
  scale = (2 / np.prod(shape[:-1])) ** 0.5 if len(shape) > 1 else 0.1
  return tf.Variable(
    np.float32(scale) * keras_testlib.normal(*shape, seed=seed)
  )


def noise(like):
  seed = len(tf.global_variables())
  return tf.random.normal(like.shape, 1.0, 0.1, seed=seed)


def convolved(h):
  y = tf.nn.conv2d(h, variable(3, 3, 8, 8), 1, "SAME")
  return tf.nn.bias_add(y, variable(8))


def plain(h):
  return tf.nn.relu(convolved(h))


def pooled(h):
  return tf.nn.lrn(tf.nn.max_pool2d(plain(h), 2, 1, "SAME"))


def dropped_out(h):
  return tf.nn.dropout(plain(h), rate=0.1, seed=len(tf.global_variables()))


def branched(h):
  """Two kernels read an activation that is cheap to make again."""
  h = 2 * tf.tanh(convolved(h))
  return tf.tanh(convolved(h) + convolved(h)) * 2


def residual(h):
  """With an unknown batch size, the gradient of `+` has ops that do nothing."""
  kernels = [variable(3, 3, 8, 8) for _ in range(2)]
  a, b = (
    tf.nn.conv2d(x, k, 1, "SAME") for x, k in zip((h, tf.tanh(h)), kernels)
  )
  return tf.tanh(tf.nn.bias_add(a + b, variable(8)))


def skip_connections(h):
  """As in WaveNet, one gradient reaches the biases of all depths."""
  total = 0.0
  for _ in range(4):
    h = tf.tanh(convolved(h))
    total += convolved(h)
  return tf.tanh(total / 4)


def noisy_bias(h):
  y, bias = tf.nn.conv2d(h, variable(3, 3, 8, 8), 1, "SAME"), variable(8)
  return tf.tanh(tf.nn.bias_add(y, bias * noise(bias)))


def noisy_kernel(h):
  h = tf.pad(h, [[0, 0], [1, 1], [1, 1], [0, 0]])
  kernel = variable(3, 3, 8, 8)
  return tf.tanh(tf.nn.conv2d(h, kernel * noise(kernel), 1, "VALID"))


def loss_of(block, x, depth=9):
  for _ in range(depth):
    x = block(x)
  return tf.reduce_mean(tf.square(x - 1))


def recomputing():
  return hr.RecomputingOptimizer(lib.SGD(0.01))


def changes(opt, block, depth=9, config=None, fed=True, size=8, **options):
  """How far one update moves each variable, and the types of the ops it ran."""
  with lib.graph():
    shape = [size, *IMAGES.shape[1:]]
    x = tf.placeholder(tf.float32, shape) if fed else tf.constant(IMAGES)
    train_op = opt.minimize(loss_of(block, x, depth), **options)
    with lib.start(**(config or {})) as session:
      before = lib.values(session)
      ran = lib.trace(session, train_op, {x: IMAGES} if fed else None)
      after = lib.values(session)
  types = {node.op for each in ran.partition_graphs for node in each.node}
  return {name: after[name] - before[name] for name in before}, types


class FusionTest(keras_testlib.TestCase):
  def assertTrainsAsPlain(self, *args, **options):
    want, _ = changes(lib.SGD(0.01), *args, **options)
    got, _ = changes(recomputing(), *args, **options)
    for name, change in want.items():
      self.assertTrue(change.any(), name)
      self.assertAllClose(got[name], change, 1e-3, 2e-7, name)

  def test_onednn_fuses_the_gradients_unless_they_are_recomputed(self):
    for opt, fuses in (lib.SGD(0.01), True), (recomputing(), False):
      _, types = changes(opt, plain, gate_gradients=GATES[0])
      self.assertEqual(any("FilterWithBias" in x for x in types), fuses)

  @parameterized.parameters(GATES)
  def test_a_deep_convnet(self, gate):
    self.assertTrainsAsPlain(plain, 25, gate_gradients=gate)

  @parameterized.product(block=[residual, skip_connections], gate=GATES)
  def test_an_unknown_batch_size(self, block, gate):
    self.assertTrainsAsPlain(block, 3, size=None, gate_gradients=gate)

  @parameterized.named_parameters(
    (f"{block.__name__}_{gate}", block, gate)
    for block in (pooled, dropped_out, branched)
    for gate in GATES
  )
  def test_a_bias_beside_its_kernel(self, block, gate):
    self.assertTrainsAsPlain(block, gate_gradients=gate)

  @parameterized.parameters(noisy_bias, noisy_kernel)
  def test_a_delayed_draw_that_a_fused_chain_reads(self, block):
    self.assertTrainsAsPlain(block)

  def test_a_constant_input_without_grappler(self):
    config = tf.ConfigProto()
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    config = {"graph_options": config.graph_options}
    self.assertTrainsAsPlain(plain, config=config, fed=False)

  @keras_testlib.each_keras
  def test_under_fit(self, keras):
    def make():
      layers = [keras.Input(IMAGES.shape[1:])]
      for _ in range(3):
        layers.append(keras.layers.Conv2D(8, 3, 1, "same", activation="relu"))
      model = keras.Sequential(layers)
      model.compile("sgd", "mse")
      return model

    self.assertFitsAlike(
      keras,
      make,
      hr.keras.enable_recomputation,
      IMAGES,
      IMAGES[::-1],
    )


def wrapped(x):
  return recomputing().minimize(loss_of(plain, x))


def in_a_window(x):
  return hr.AccumulatingOptimizer(recomputing(), 2).minimize(loss_of(plain, x))


def _reusable_loss():
  kernels = [(variable(3, 3, 8, 8), variable(8)) for _ in range(9)]

  def loss(h):
    for kernel, bias in kernels:
      h = tf.tanh(tf.nn.bias_add(tf.nn.conv2d(h, kernel, 1, "SAME"), bias))
    return tf.reduce_mean(tf.square(h))

  return loss


def in_micro_batches(x):
  opt = recomputing()
  _, pairs, _ = hr.microbatch_gradients(_reusable_loss(), x, 4, optimizer=opt)
  return opt.apply_gradients(pairs)


def in_a_cond(x):
  loss, variables = _reusable_loss(), tf.trainable_variables()

  def train():
    train_op = recomputing().minimize(loss(x), var_list=variables)
    with tf.control_dependencies([train_op]):
      return tf.constant(True)

  flag = tf.placeholder_with_default(True, [])
  return tf.cond(flag, train, lambda: False).op


def by_hand(x):
  loss, variables = loss_of(plain, x), tf.trainable_variables()
  pairs = zip(hr.recompute_gradients(loss, variables), variables)
  return tf.group(lib.SGD(0.1).apply_gradients(pairs), tf.no_op())


class GuardTest(lib.TestCase):
  @parameterized.parameters(
    wrapped, in_a_window, by_hand, in_micro_batches, in_a_cond
  )
  def test_a_cycle_from_an_unknown_fusion_fails_the_run(self, train):
    with lib.graph(), mock.patch.object(fusions, "keep_bias_gradients_apart"):
      x = tf.placeholder(tf.float32, IMAGES.shape)
      train_op = train(x)
      with tf.train.MonitoredSession() as session:
        with self.assertRaisesRegex(tf.errors.OpError, "does not have value"):
          session.run(train_op, {x: IMAGES})

  def test_a_guarded_run_is_like_any_other(self):
    with lib.graph() as graph:
      x, flag = tf.placeholder(tf.float32, IMAGES.shape), tf.placeholder(bool)
      pairs = recomputing().compute_gradients(loss_of(plain, x))
      gradient, weight = pairs[0]
      apply_op = lib.SGD(1.0).apply_gradients([pairs[0]])
      taken_branch = tf.raw_ops.Switch(data=gradient, pred=flag)[1]
      idle_op = tf.group(tf.identity(taken_branch))
      with tf.train.MonitoredSession() as session:
        before = session.run(weight)
        ones = np.ones_like(before)
        self.assertEqual(session.run([apply_op], {gradient: ones}), [None])
        self.assertAllClose(session.run(weight), before - 1)
        self.assertIsNone(session.run(idle_op, {x: IMAGES, flag: False}))
        size = graph.version
        session.run(apply_op, {x: IMAGES})
        self.assertTrue(graph.finalized)
        self.assertEqual(graph.version, size)


if __name__ == "__main__":
  tf.test.main()
