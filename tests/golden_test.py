"""Checkpoints of every released format still open, whole, and resume.

The files in golden/ are never rewritten. A new format gets a new folder, made
by `write`, and a line in `FORMATS`.
"""

import os

from absl.testing import parameterized
import numpy as np
import tensorflow.compat.v1 as tf

import tf_headroom as hr

GOLDEN = os.path.join(os.path.dirname(__file__), "golden")
FORMATS = ["format_1"]
SAVED_AFTER = 8  # One update, one skip, and two micro-batches of the third.


class Job:
  """Has each kind of state: dense, sparse, partitioned, batch norm, scale."""

  def __init__(self, partitioned):
    def weight(name, shape):
      return tf.get_variable(
        name,
        shape,
        initializer=tf.constant_initializer(0.5),
        partitioner=tf.fixed_size_partitioner(2) if partitioned else None,
        use_resource=True,
      )

    self.x = tf.placeholder(tf.float32, [None, 2])
    self.ids = tf.placeholder(tf.int32, [None])
    self.opt = hr.AccumulatingOptimizer(
      tf.train.AdamOptimizer(0.1, epsilon=0.1),
      3,
      loss_scale=hr.DynamicLossScale(64, 2, hysteresis=2),
    )
    rows = tf.nn.embedding_lookup(weight("table", [6, 2]), self.ids)
    with tf.variable_scope("norm", use_resource=True):
      y = hr.batch_normalization(self.x + rows, self.opt, training=True)
    loss = tf.reduce_mean(tf.sin(y * weight("kernel", [2]) + rows))
    self.train_op = self.opt.minimize(loss, weight=tf.size(self.ids))
    self.model = tf.global_variables("table(/part_.)?:|kernel(/part_.)?:")
    self.model += tf.global_variables("norm/[a-z_]*/[a-z_]*:")
    self.everything = tf.global_variables()

  def tracked(self):
    names = {v.op.name.replace("/", "_"): v for v in self.model}
    return tf.train.Checkpoint(opt=self.opt, **names)

  def train(self, session, runs):
    for run in runs:
      random = np.random.RandomState(run)
      x = random.normal(size=(3 + run % 3, 2)) * (np.nan if run == 4 else 1)
      ids = random.randint(0, 6, len(x))
      session.run(self.train_op, {self.x: x, self.ids: ids})


def write(folder):
  for by_name in True, False:
    with tf.Graph().as_default(), tf.Session() as session:
      job = Job(partitioned=by_name)
      session.run(tf.global_variables_initializer())
      job.train(session, range(SAVED_AFTER))
      if by_name:
        tf.train.Saver().save(
          session,
          folder + "/by_name",
          write_meta_graph=False,
          write_state=False,
        )
      else:
        job.tracked().write(folder + "/by_object", session)


def one_weight():
  """Returns a weight, its examples' gradients, a train op and a Checkpoint."""
  w, x = tf.Variable(0.0, use_resource=True), tf.placeholder(tf.float32, [None])
  opt = hr.AccumulatingOptimizer(tf.train.GradientDescentOptimizer(1.0), 3)
  train_op = opt.minimize(tf.reduce_mean(w * x))
  return w, x, train_op, tf.train.Checkpoint(opt=opt, w=w)


class GoldenTest(tf.test.TestCase, parameterized.TestCase):
  @parameterized.product(version=FORMATS, kind=["by_name", "by_object"])
  def test_it_resumes_like_a_run_that_never_stopped(self, version, kind):
    path = os.path.join(GOLDEN, version, kind)
    with tf.Graph().as_default():
      job = Job(partitioned=kind == "by_name")
      with tf.Session() as session:
        session.run(tf.global_variables_initializer())
        job.train(session, range(12))
        want = session.run(job.everything)
      with tf.Session() as session:
        if kind == "by_name":
          tf.train.Saver().restore(session, path)
        else:
          restored = job.tracked().restore(path)
          restored.run_restore_ops(session)
        self.assertEqual(tuple(session.run(job.opt.counters)), (2, 1, 1, 64))
        job.train(session, range(SAVED_AFTER, 12))
        for pair in zip(session.run(job.everything), want):
          self.assertAllClose(*pair, rtol=1e-5, atol=1e-5)

  @parameterized.parameters("by_name", "by_object")
  def test_a_window_without_weights_ends_as_it_was_begun(self, kind):
    """A release that read no weights stored the gradients (4) and (0, 0, 0)."""
    path = os.path.join(GOLDEN, "format_1", "unweighted_" + kind)
    with tf.Graph().as_default(), tf.Session() as session:
      w, x, train_op, checkpoint = one_weight()
      if kind == "by_name":
        tf.train.Saver().restore(session, path)
      else:
        checkpoint.restore(path).run_restore_ops(session)
      session.run(train_op, {x: [8, 8]})
      self.assertEqual(session.run(w), -(4 + 0 + 8) / 3)
      for batch in [4], [0, 0, 0], [0, 0, 0, 0]:
        session.run(train_op, {x: batch})
      self.assertEqual(session.run(w), -4 - 4 / 8)

  def test_today_writes_the_newest_format(self):
    write(self.get_temp_dir())
    for kind in "by_name", "by_object":
      today, golden = (
        tf.train.load_checkpoint(os.path.join(folder, kind))
        for folder in (self.get_temp_dir(), os.path.join(GOLDEN, FORMATS[-1]))
      )
      self.assertEqual(
        today.get_variable_to_dtype_map(), golden.get_variable_to_dtype_map()
      )


if __name__ == "__main__":
  tf.test.main()
