"""Tests of the clipping transforms inside an `AccumulatingOptimizer`."""

from absl.testing import parameterized
import numpy as np
import tensorflow.compat.v1 as tf

from .. import accumulating_optimizer, adaptive_clipping, clipping
from .._src.testing import clipping_testlib as lib

# Each transform, with what it does to the gradients of a table and a kernel.
_CLIPS = {
  "global": (
    clipping.clip_by_global_norm(0.5),
    lambda gs, _: lib.by_global_norm(gs, 0.5),
  ),
  "norm": (
    clipping.clip_by_norm(0.5),
    lambda gs, _: [lib.by_norm(g, 0.5) for g in gs],
  ),
  "value": (
    clipping.clip_by_value(0.2),
    lambda gs, _: [np.clip(g, -0.2, 0.2) for g in gs],
  ),
  "adaptive": (
    adaptive_clipping.adaptive_clip(
      0.3, axes=lambda v: 1 if "table" in v.name else None
    ),
    lambda gs, ws: [
      lib.adaptive(gs[0], ws[0], 0.3, axes=(1,)),
      lib.adaptive(gs[1], ws[1], 0.3),
    ],
  ),
}


def _window(transform, steps, loss_scale):
  return accumulating_optimizer.AccumulatingOptimizer(
    tf.train.GradientDescentOptimizer(1.0),
    steps,
    loss_scale=loss_scale,
    transform=transform,
  )


class ClippingInWindowTest(lib.GraphTestCase, parameterized.TestCase):
  @parameterized.parameters(
    ("value", "reference"),
    ("global", "reference"),
    ("global", "mirrored"),
    ("norm", "partitioned"),
    ("adaptive", "reference"),
    ("adaptive", "partitioned"),
    ("adaptive", "mirrored"),
  )
  def test_equals_clipping_the_whole_batch(self, kind, layout):
    transform, reference = _CLIPS[kind]
    weights = [self.random.normal(size=shape) for shape in ((9, 3), (3, 2))]
    batch = self.random.randint(7, size=(3, 2, 2))  # Runs, replicas, examples.
    ids = tf.placeholder(tf.int32, [2, 2])
    mirrored, made = layout == "mirrored", []

    def step():
      with tf.variable_scope("", use_resource=layout != "reference"):
        if layout == "partitioned":
          table, kernel = (
            lib.partitioned(name, w, 2, axis=0)
            for name, w in zip(("table", "kernel"), weights)
          )
        else:
          table = tf.get_variable("table", initializer=np.float32(weights[0]))
          kernel = tf.get_variable("kernel", initializer=np.float32(weights[1]))
      made.append((table, kernel))
      replica = tf.distribute.get_replica_context().replica_id_in_sync_group
      own = ids[replica] if mirrored else tf.reshape(ids, [-1])
      rows = tf.nn.embedding_lookup(table, own, partition_strategy="div")
      loss = tf.reduce_sum(tf.square(tf.matmul(rows, kernel))) / 8
      return _window(transform, 3, 1024).minimize(loss)

    if mirrored:
      strategy = tf.distribute.MirroredStrategy(["/cpu:0", "/cpu:1"])
      with strategy.scope():
        train = strategy.experimental_local_results(
          strategy.extended.call_for_each_replica(step)
        )
    else:
      train = step()
    with tf.Session(config=tf.ConfigProto(device_count={"CPU": 2})) as session:
      session.run(tf.global_variables_initializer())
      for micro_batch in batch:
        session.run(train, {ids: micro_batch})
      trained = session.run([tf.convert_to_tensor(v) for v in made[0]])

    table, kernel = weights
    rows = table[batch.ravel()]
    errors = rows @ kernel / batch.size
    gradients = [np.zeros_like(table), rows.T @ errors]
    np.add.at(gradients[0], batch.ravel(), errors @ kernel.T)
    clipped = reference(gradients, weights)
    self.assertNotAllClose(clipped[1], gradients[1])
    for actual, weight, update in zip(trained, weights, clipped):
      self.assertAllClose(actual, weight - update, rtol=0, atol=1e-6)

  def _update(self, transform, start, gradient, loss_scale, dtype=tf.float32):
    weight = tf.Variable(start, dtype=dtype, use_resource=True)
    loss = tf.reduce_sum(tf.cast(weight, tf.float32) * gradient)
    train = _window(transform, 2, loss_scale).minimize(loss, var_list=[weight])
    with tf.Session() as session:
      session.run(tf.global_variables_initializer())
      session.run(train)
      session.run(train)
      return session.run(weight)

  def test_the_loss_scale_does_not_cause_clipping(self):
    clip = adaptive_clipping.adaptive_clip(0.01)
    for scale in (1, 1024):
      weight = self._update(clip, [3.0, 4.0], [0.003, 0.004], scale)
      self.assertAllEqual(weight, np.float32([3, 4]) - np.float32([3e-3, 4e-3]))

  def test_gradients_whose_squares_overflow(self):
    for make in (clipping.clip_by_global_norm, clipping.clip_by_norm):
      weight = self._update(make(5), [0.0, 0.0], [3e20, 4e20], None)
      self.assertClose(weight, [-3, -4])
      weight = self._update(make(5), [0.0, 0.0], [3e3, 4e3], None, tf.float16)
      self.assertClose(weight, [-3, -4])


if __name__ == "__main__":
  tf.test.main()
