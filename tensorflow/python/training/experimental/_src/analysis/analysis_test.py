"""What depends on the batch, where examples mix, and how a loss is weighed."""

import numpy as np
import tensorflow.compat.v1 as tf

from ..testing import training_testlib as lib
from . import dependence, mixing, reweighing

On = dependence.On


def masked_mean(x):
  mask = tf.cast(x > 0, x.dtype)
  return tf.reduce_sum(x * mask) / tf.reduce_sum(mask)


class AnalysisTest(lib.TestCase):
  def setUp(self):
    super().setUp()
    graph = self.enter(lib.graph())
    self.x = tf.placeholder(tf.float64, [None, 2])
    self.dependence = dependence.Dependence(graph, [self.x])
    self.finder = mixing.Finder(self.dependence)

  def test_what_a_tensor_depends_on(self):
    x, w = self.x, tf.Variable(np.ones(2))
    for tensor, want in [
      (tf.constant(1.0), On.NOTHING),
      (tf.shape(x), On.SIZE),
      (x * w, On.BATCH | On.WEIGHTS),
      (tf.stop_gradient(x * w), On.BATCH),
      (tf.random.uniform([]), On.CHANCE),
      (tf.where(x > 0), On.BATCH | On.SELECTION),
    ]:
      self.assertEqual(self.dependence.of(tensor), want, tensor)

  def test_the_batch_axis_is_followed(self):
    self.assertTrue(self.dependence.leads(tf.tanh(self.x)))
    self.assertFalse(self.dependence.leads(tf.transpose(self.x)))

  def test_the_op_in_which_examples_mix_is_found(self):
    x = self.x
    for tensor, op_type in [
      (x - tf.reduce_mean(x, 0), "Mean"),
      (tf.matmul(x, x, transpose_b=True), "MatMul"),
      (tf.cumsum(x), "Cumsum"),
      (x + x[::-1], "StridedSlice"),
    ]:
      self.assertEqual(self.finder.meeting(tensor).type, op_type)
    per_example = tf.nn.softmax(x - tf.reduce_mean(x, 1, keepdims=True))
    self.assertIsNone(self.finder.meeting(per_example))

  def test_rewritten_losses_average_to_the_loss_of_the_batch(self):
    if lib.IS_TF1:
      self.skipTest("Only `hr.keras` rewrites losses, and it needs 2.15.")
    batch = np.random.RandomState(0).normal(size=[7, 2])
    session = self.enter(lib.start())
    for loss_fn in tf.reduce_mean, tf.reduce_sum, masked_mean:
      reader, loss = reweighing.Reader(self.finder), loss_fn(self.x)
      rewrite = reader.read(loss)
      counts = [count.tensor for count in reader.counts]
      want, counts = session.run([loss, counts], {self.x: batch})
      total = 0
      for part in np.split(batch, [2]):
        share = tf.constant(len(part) / len(batch), tf.float64)
        whole = reweighing.Whole(share, counts)
        part_loss = loss_fn(tf.constant(part))
        total += share * reweighing.apply(rewrite, part_loss, whole)
      self.assertAllClose(session.run(total), want, rtol=0, atol=1e-12)

  def test_a_loss_that_is_no_mean_or_sum_is_refused(self):
    loss = tf.sqrt(tf.reduce_mean(tf.square(self.x)))
    with self.assertRaisesRegex(reweighing.MixingError, r"\(Sqrt\)"):
      reweighing.Reader(self.finder).read(loss)


if __name__ == "__main__":
  tf.test.main()
