"""Weighted terms, their means and their norms, against NumPy."""

from absl.testing import parameterized
import numpy as np
import tensorflow.compat.v1 as tf

from ..testing import training_testlib as lib
from . import gradient_ops, norms, weighting

ROWS = np.float16([[1, -2], [3, 5], [0.5, 8]])


def sparse(rows):
  return tf.IndexedSlices(
    tf.constant(rows), tf.constant([2, 0, 2]), tf.constant([3, 2])
  )


class WeightingTest(lib.TestCase):
  def setUp(self):
    super().setUp()
    self.enter(lib.graph())
    self.run_now = self.enter(tf.Session()).run

  @parameterized.product(weight=[None, 3.0], scale=[None, 2.0**20])
  def test_a_term_is_wide_weighed_and_unscaled(self, weight, scale):
    checked = None if weight is None else weighting.validate_weight(weight)
    weigh = weighting.Weighting(checked, scale).weigh
    dense, rows = self.run_now([weigh(tf.constant(ROWS)), weigh(sparse(ROWS))])
    want = np.float32(ROWS) * np.float32((weight or 1) / (scale or 1))
    for got in dense, rows.values:
      self.assertEqual(got.dtype, np.float32)
      self.assertAllEqual(got, want)

  def test_weight_0_leaves_no_nan_and_no_row(self):
    weigh = weighting.Weighting(weighting.validate_weight(0)).weigh
    bad = ROWS * np.nan
    dense, rows = self.run_now([weigh(tf.constant(bad)), weigh(sparse(bad))])
    self.assertAllEqual(dense, np.zeros([3, 2]))
    self.assertEmpty(rows.indices)

  def test_a_factor_that_underflows_is_not_taken_for_0(self):
    weigh = weighting.Weighting(weighting.validate_weight(1e-30), 1e30).weigh
    self.assertTrue(np.isnan(self.run_now(weigh(tf.constant(ROWS)))).all())

  def test_the_mean_of_merged_rows(self):
    total = gradient_ops.merge_duplicate_rows(
      gradient_ops.add(sparse(ROWS), sparse(ROWS))
    )
    mean = self.run_now(weighting.make_divider(tf.constant(4.0))(total))
    self.assertAllEqual(mean.indices, [2, 0])
    self.assertAllEqual(mean.values, [[0.75, 3], [1.5, 2.5]])

  @parameterized.parameters(1e-30, 1.0, 1e30)
  def test_a_norm_neither_overflows_nor_underflows(self, size):
    parts = [tf.constant([3 * size]), tf.constant([[-4 * size]])]
    peak, root = self.run_now(norms.norm_factors(parts, None))
    self.assertAllClose(float(peak) * root / size, 5)

  def test_totals_come_back_from_their_list(self):
    first = weighting.Totals([1, 2], [3], 4)
    self.assertEqual(first.flat(), [1, 2, 3, 4])
    self.assertEqual(first.with_flat([5, 6, 7, 8]), ([5, 6], [7], 8))


if __name__ == "__main__":
  tf.test.main()
