"""Pooled moments against NumPy's moments of all the values."""

import numpy as np
import tensorflow.compat.v1 as tf

from ..testing import training_testlib as lib
from . import moments


class MomentsTest(lib.TestCase):
  def setUp(self):
    super().setUp()
    self.enter(lib.graph())
    self.session = self.enter(lib.start())

  def test_the_rows_are_count_sum_and_sum_of_squares(self):
    x = np.float32([[1, -2], [3, 6]])
    sums = self.session.run(moments.to_sums(2, x.mean(0), x.var(0)))
    self.assertEqual(sums.dtype, np.float64)
    self.assertAllEqual(sums, [[2, 2], [4, 4], [10, 40]])

  def test_the_error_of_a_rounded_mean_is_corrected(self):
    values = np.random.RandomState(0).normal(1e4, 1, [100, 2])
    rows = []
    for part in np.split(values, [7, 60]):
      mean = np.float32(part.mean(0))
      centered = np.float32(part - mean)
      variance, error = np.square(centered).mean(0), centered.mean(0)
      rows.append(moments.to_sums(len(part), mean, variance, error))
    count, mean, variance = self.session.run(moments.from_sums(tf.add_n(rows)))
    self.assertAllEqual(count, [100, 100])
    self.assertAllClose(mean, values.mean(0), rtol=0, atol=1e-6)
    self.assertAllClose(variance, values.var(0), rtol=0, atol=1e-6)

  def test_an_empty_part_adds_nothing_and_has_moments_of_zero(self):
    sums = moments.to_sums(0, [np.nan], [np.nan])
    got = self.session.run([sums, moments.from_sums(sums)])
    self.assertAllEqual(got, np.zeros([2, 3, 1]))

  def test_the_variance_is_never_negative(self):
    sums = tf.constant([[1.0], [3.0], [9 - 1e-12]], tf.float64)
    self.assertAllEqual(self.session.run(moments.from_sums(sums))[2], [0])


if __name__ == "__main__":
  tf.test.main()
