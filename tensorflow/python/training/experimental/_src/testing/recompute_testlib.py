"""What the tests of recomputation share."""

import contextlib

import numpy as np
import tensorflow.compat.v1 as tf

from ... import peak_memory, recompute
from . import training_testlib


def normal(*shape, seed=0):
  return np.random.RandomState(seed).randn(*shape).astype(np.float32)


def weight(rows, columns, resource=True, **kwargs):
  seed = len(tf.global_variables())
  value = normal(rows, columns, seed=seed) / rows**0.5
  return tf.Variable(value, use_resource=resource, **kwargs)


def dense(x, width=None, resource=True):
  rows = int(x.shape[-1])
  return tf.tanh(tf.matmul(x, weight(rows, width or rows, resource)))


def chain(x, depth, resource=True):
  for _ in range(depth):
    x = dense(x, resource=resource)
  return x


@tf.custom_gradient
def steep_sine(x):
  inner = tf.cos(x)
  return tf.sin(x), lambda gradient: 3 * gradient * inner


def sine_loop(x):
  return tf.while_loop(
    lambda i, _: i < 12, lambda i, h: (i + 1, tf.sin(h) + 0.1 * x), (0, x)
  )[1]


def nested_cond(flag, x, y):
  def noisy():
    inner = tf.reduce_sum(y) > 0
    return tf.nn.dropout(tf.cond(inner, lambda: x * y, lambda: -x), rate=0.3)

  return tf.cond(flag, noisy, lambda: tf.tanh(x))


def copies(op_type=None):
  """The recomputing ops of the default graph, by their originals' names."""
  graph = tf.get_default_graph()
  types = {op.name: op.type for op in graph.get_operations()}
  found = [name.partition("recompute/")[2] for name in types]
  return [
    name
    for name in found
    if types.get(name) == types.get("recompute/" + name, "")
    and op_type in (None, types[name])
  ]


class TestCase(training_testlib.TestCase):
  """Runs each test in a graph of its own."""

  def setUp(self):
    super().setUp()
    self.enter(tf.Graph().as_default())

  def start(self, config=None):
    """A session with Grappler's defaults, which `self.session` would change."""
    config = config or tf.ConfigProto()
    config.operation_timeout_in_ms = 120000  # A cycle fails, and does not hang.
    session = self.enter(contextlib.closing(tf.Session(config=config)))
    session.run(tf.global_variables_initializer())
    return session

  def assert_same(self, session, ours, plain, feed=None, tolerance=1e-5):
    """Compares two lists of gradients in one run."""
    self.assertEqual([type(g) for g in ours], [type(g) for g in plain])
    pairs = [
      (tf.convert_to_tensor(a), tf.convert_to_tensor(b))
      for a, b in zip(ours, plain)
      if b is not None
    ]
    values = session.run(pairs, feed)
    self.assertTrue(any(np.any(b) for _, b in values))
    for a, b in values:
      self.assertTrue(np.isfinite(b).all())
      self.assertAllClose(a, b, rtol=0, atol=tolerance * np.abs(b).max())

  def assert_plain_gradients(self, loss, xs=None, feeds=(None,), **options):
    xs = xs or tf.trainable_variables()
    ours = recompute.recompute_gradients(loss, xs, **options)
    self.assertNotEmpty(copies())
    plain = tf.gradients(loss, xs)
    ours = [g if g is None else tf.convert_to_tensor(g) for g in ours]
    plain = [g if g is None else tf.convert_to_tensor(g) for g in plain]
    session = self.start()
    for feed in feeds:
      self.assert_same(session, ours, plain, feed)

  def peaks(self, gradient_lists, feed, config=None):
    """The peak bytes of each list of gradients."""
    session = self.start(config)
    reports = [
      peak_memory.measure_peak_memory(session, gradients, feed)
      for gradients in gradient_lists
    ]
    return [sum(report.peak_bytes.values()) for report in reports]
