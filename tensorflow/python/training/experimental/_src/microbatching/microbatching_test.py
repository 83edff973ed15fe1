"""Cutting a batch, and the loop over its micro-batches, against NumPy."""

from absl.testing import parameterized
import numpy as np
import tensorflow.compat.v1 as tf

from ..testing import training_testlib as lib
from . import batches, isolation, one_pass


class SplittingTest(lib.TestCase):
  @parameterized.product(size=[1, 6, 7], known=[True, False])
  def test_the_micro_batches_make_up_the_batch(self, size, known):
    self.enter(lib.graph())
    x = tf.placeholder(tf.int32, [size if known else None])
    batch = batches.Batch({"x": x}, 3)
    session, feed = self.enter(lib.start()), {x: range(size)}
    count = session.run(tf.identity(batch.count), feed)
    got = session.run([batch.get(i) for i in range(count)], feed)
    want = [list(range(i, min(i + 3, size))) for i in range(0, size, 3)]
    self.assertEqual([part["x"].tolist() for part, _ in got], want)
    self.assertEqual([length for _, length in got], list(map(len, want)))

  @parameterized.named_parameters(lib.MAIN_MODES)
  def test_means_over_uneven_micro_batches(self, *mode):
    self.enter(lib.graph(*mode))
    ids, x = np.int32([2, 0, 2, 2, 0]), np.float32([1, 2, 4, 8, 16])
    w, table, unused = (tf.Variable(v) for v in (3.0, [1.0, 1.0, 5.0], 0.0))
    (loss, weight, _), pairs = one_pass.gradients(
      lambda part: tf.reduce_mean(w * tf.gather(table, part[0]) * part[1]),
      batches.Batch((ids, x), 2),
      [w, unused, table],
      None,
    )
    self.assertIsNone(pairs[1][0])
    got = self.enter(lib.start()).run([loss, weight, pairs[0][0], pairs[2][0]])
    slope = np.mean(np.float32([1, 1, 5])[ids] * x)
    self.assertAllClose(got[:3], [3 * slope, 5, slope])
    self.assertAllEqual(got[3].indices, [2, 0])
    self.assertAllClose(got[3].values, [3 * 13 / 5, 3 * 18 / 5])

  def test_what_one_call_collects_is_taken_back(self):
    self.enter(lib.graph())
    x, earlier = tf.placeholder(tf.float32, [2]), tf.constant(1.0)
    tf.losses.add_loss(earlier)
    with isolation.kept_out_of_collections(x) as taken:
      loss = tf.reduce_sum(x * tf.Variable(1.0))
      tf.losses.add_loss(loss)
    self.assertEqual(taken, {tf.GraphKeys.LOSSES: [loss]})
    self.assertEqual(tf.losses.get_losses(), [earlier])
    self.assertLen(tf.global_variables(), 1)


if __name__ == "__main__":
  tf.test.main()
