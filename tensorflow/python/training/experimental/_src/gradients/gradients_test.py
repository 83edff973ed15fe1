"""The arithmetic on dense and sparse gradients, against NumPy."""

from absl.testing import parameterized
import numpy as np
import tensorflow.compat.v1 as tf

from ..testing import training_testlib as lib
from . import (
  barriers,
  clip_transforms,
  dead_branches,
  finiteness,
  gradient_ops,
  gradient_pairs,
  postprocessing,
  weighting,
)

ROWS = np.float16([[1, -2], [3, 5], [0.5, 8]])


def sparse(rows):
  return tf.IndexedSlices(
    tf.constant(rows), tf.constant([2, 0, 2]), tf.constant([3, 2])
  )


class GraphTestCase(lib.TestCase):
  def setUp(self):
    super().setUp()
    self.enter(lib.graph())
    self.run_now = self.enter(tf.Session()).run


class WeightingTest(GraphTestCase):
  @parameterized.product(weight=[None, 3.0], scale=[None, 2.0**20])
  def test_a_term_is_upcast_weighed_and_unscaled(self, weight, scale):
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
    max_abs, relative_norm = self.run_now(
      clip_transforms.norm_factors(parts, None)
    )
    self.assertAllClose(float(max_abs) * relative_norm / size, 5)

  def test_totals_come_back_from_their_list(self):
    first = weighting.Totals([1, 2], [3], 4)
    self.assertEqual(first.flatten(), [1, 2, 3, 4])
    self.assertEqual(first.unflatten([5, 6, 7, 8]), ([5, 6], [7], 8))


class GradientOpsTest(GraphTestCase):
  def test_a_dense_and_a_sparse_gradient_add_up(self):
    dense = tf.constant(ROWS)
    want = [[4, 3], [3, 5], [2, 14]]
    for other in dense, gradient_ops.to_indexed_slices(dense):
      total = tf.convert_to_tensor(gradient_ops.add(sparse(ROWS), other))
      self.assertAllEqual(self.run_now(total), want)

  def test_an_upcast_from_float16_shows_through_a_sum(self):
    half, single = tf.constant(ROWS), tf.constant(np.float32(ROWS))
    total = tf.identity(tf.add_n([single, gradient_ops.upcast(half)]))
    self.assertTrue(gradient_ops.was_float16(total))
    self.assertFalse(gradient_ops.was_float16(gradient_ops.upcast(single)))

  def test_complex_values_are_refused(self):
    with self.assertRaisesRegex(ValueError, "Complex values"):
      gradient_ops.upcast(tf.constant(1j))

  def test_a_branch_gets_its_own_tensors(self):
    outer = sparse(ROWS)

    @tf.function(autograph=False)
    def inner_graphs_match():
      local = gradient_ops.capture_locally(outer)
      graph = tf.get_default_graph()
      return all(
        x.graph is graph for x in gradient_ops.component_tensors(local)
      )

    self.assertTrue(self.run_now(inner_graphs_match()))

  def test_only_whole_tables_of_zeros_from_a_branch_are_dropped(self):
    ids = tf.constant([0, 1, 0, 1, 2, 2])
    rows = tf.constant([[0.0], [0], [0], [0], [0], [7]])
    from_branch = tf.cond(
      tf.reduce_any(rows > 0), lambda: 2 * ids - ids, lambda: -ids
    )
    plain = tf.IndexedSlices(rows, ids, tf.constant([3, 1]))
    self.assertIs(dead_branches.drop_dead_branch_rows(plain), plain)
    got = self.run_now(
      dead_branches.drop_dead_branch_rows(
        tf.IndexedSlices(rows, tf.reshape(from_branch, [-1]), plain.dense_shape)
      )
    )
    self.assertAllEqual(got.indices, [0, 1, 2])
    self.assertAllEqual(got.values, [[0], [0], [7]])

  def test_bad_pairs_are_refused(self):
    w = tf.Variable(1.0)
    for pairs, error, message in [
      ([w], ValueError, "must hold"),
      ([(w, 1.0)], ValueError, "in that order"),
      ([({}, w)], TypeError, "convertible"),
      ([], ValueError, "is empty"),
      ([(None, w)], ValueError, "No gradients"),
    ]:
      with self.assertRaisesRegex(error, message):
        gradient_pairs.convert_pairs(pairs)

  def test_bad_weights_are_refused(self):
    for weight in "1", [1.0], -1, np.inf, tf.constant(True):
      with self.assertRaisesRegex(ValueError, "must be a finite scalar"):
        weighting.convert_weight(weight)

  def test_postprocessing_is_the_ops_after_the_backward_pass(self):
    x = tf.constant(2.0)
    (gradient,) = tf.gradients(tf.sin(x), x)
    clipped = tf.minimum(gradient, tf.exp(x))
    halved = clipped / 2
    self.assertEqual(
      postprocessing.ops_after_backward_pass([halved, None]),
      {clipped.op, halved.op},
    )

  def test_barriers_stop_or_fail_a_gradient(self):
    x = tf.constant(2.0)
    self.assertEqual(self.run_now(barriers.detach(x)), 2)
    self.assertEqual(tf.gradients(barriers.detach(x), x), [None])
    zero = barriers.forbid_second_derivative([x])
    self.assertEqual(self.run_now([zero, *tf.gradients(0 * zero, x)]), [0, 0])
    with self.assertRaisesOpError("no second derivative"):
      self.run_now(tf.gradients(zero, x))


# More of one shape than a group holds, scalars, empty and large ones, mixed up.
KINDS = [((2, 3), "float32")] * 70 + [((2, 3), "float64"), ((5000,), "float32")]
KINDS += [((), "float32"), ((0,), "float32"), ((2, 3), "float16")] * 2


class FinitenessTest(lib.TestCase):
  @parameterized.named_parameters(lib.MAIN_MODES)
  def test_it_names_exactly_the_gradients_that_are_not_finite(self, *mode):
    random = np.random.RandomState(0)
    kinds = [KINDS[i] for i in random.permutation(len(KINDS))]
    with lib.graph(*mode):
      feeds = [tf.placeholder(dtype, shape) for shape, dtype in kinds]
      rows = tf.placeholder(tf.float32, [None, 3])
      faults = finiteness.compute_stats(
        [*feeds, tf.IndexedSlices(rows, [0, 0])]
      ).is_nonfinite
      with lib.start() as session:
        for trial in range(40):
          arrays = [
            np.array(random.uniform(0.5, 1, shape), dtype)
            for shape, dtype in [*kinds, ((2, 3), "float32")]
          ]
          for array in arrays:
            if trial % 2:  # Finite, but their sums are not.
              array *= np.finfo(array.dtype).max
            if array.size and trial > 3 and random.rand() < 0.08:
              spot = random.randint(array.size)
              array.flat[spot] = random.choice([np.nan, np.inf, -np.inf])
          self.assertAllEqual(
            session.run(faults, dict(zip([*feeds, rows], arrays))),
            [not np.isfinite(array).all() for array in arrays],
          )


if __name__ == "__main__":
  tf.test.main()
