"""NumPy references and a runner for the tests of clipping."""

import numpy as np
import tensorflow.compat.v1 as tf


def norm(x, axes=None):
  x = np.asarray(x, np.float64)
  return np.sqrt(np.sum(x * x, axis=axes, keepdims=axes is not None))


def by_norm(gradient, bound, axes=None):
  length = np.maximum(norm(gradient, axes), 1e-300)
  return np.asarray(gradient, np.float64) * np.minimum(1, bound / length)


def by_global_norm(gradients, bound):
  length = norm([norm(g) for g in gradients])
  return [np.asarray(g, np.float64) * min(1, bound / length) for g in gradients]


def adaptive(gradient, weight, factor, eps=1e-3, axes=None):
  if axes is None and np.ndim(weight) > 1:
    axes = tuple(range(np.ndim(weight) - 1))
  return by_norm(gradient, factor * np.maximum(norm(weight, axes), eps), axes)


def sparse(values, ids, rows, dtype=tf.float32):
  shape = tf.constant((rows,) + np.shape(values)[1:])
  return tf.IndexedSlices(
    tf.constant(values, dtype), tf.constant(ids, tf.int32), shape
  )


def dense(value):
  """A fetched gradient as a float64 array."""
  if not hasattr(value, "indices"):
    return np.asarray(value).astype(np.float64)
  result = np.zeros(value.dense_shape)
  np.add.at(result, value.indices, value.values.astype(np.float64))
  return result


def partitioned(name, value, shards, axis):
  """A float32 variable that holds `value` in `shards` parts."""
  return tf.get_variable(
    name,
    np.shape(value),
    initializer=np.float32(value),
    partitioner=tf.fixed_size_partitioner(shards, axis),
    use_resource=True,
  )


def run(pairs, feed_dict=None):
  """The gradients of `pairs`, with the variables at their initial values."""
  with tf.Session() as session:
    session.run(tf.global_variables_initializer())
    return session.run([gradient for gradient, _ in pairs], feed_dict)


class GraphTestCase(tf.test.TestCase):
  """Runs each test in a graph of its own, with seeded random numbers."""

  def setUp(self):
    super().setUp()
    self.random = np.random.RandomState(0)
    scope = tf.Graph().as_default()
    scope.__enter__()
    self.addCleanup(scope.__exit__, None, None, None)

  def assertClose(self, actual, expected, rtol=2e-6):
    self.assertEqual(dense(actual).shape, np.shape(expected))
    np.testing.assert_allclose(dense(actual), expected, rtol, equal_nan=False)
