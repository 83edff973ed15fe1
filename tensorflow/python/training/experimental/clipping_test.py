"""Tests of clipping by norm and by value."""

from absl.testing import parameterized
import numpy as np
import tensorflow.compat.v1 as tf

from . import clipping
from ._src.testing import clipping_testlib as lib

# Each maker, with what it does to a list of gradients.
_KINDS = (
  ("global", clipping.clip_by_global_norm, lib.by_global_norm),
  (
    "norm",
    clipping.clip_by_norm,
    lambda gs, c: [lib.by_norm(g, c) for g in gs],
  ),
  (
    "value",
    clipping.clip_by_value,
    lambda gs, c: [np.clip(np.float64(g), -c, c) for g in gs],
  ),
)


def _pairs(arrays, dtype=tf.float32):
  gradients = [tf.cast(np.float64(x), dtype) for x in arrays]
  return [(g, tf.Variable(tf.zeros(g.shape))) for g in gradients]


class ClippingTest(lib.GraphTestCase, parameterized.TestCase):
  @parameterized.named_parameters(*_KINDS)
  def test_every_rank_matches_numpy(self, make, reference):
    shapes = [(2, 3, 2, 2, 3, 2, 2)[:rank] for rank in range(8)]
    arrays = [self.random.normal(size=shape) for shape in shapes]
    for bound in (0.1, 3.0):
      results = lib.run(make(bound)(_pairs(arrays)))
      for actual, expected in zip(results, reference(arrays, bound)):
        self.assertClose(actual, expected)

  @parameterized.named_parameters(*_KINDS)
  def test_within_the_bound_no_bit_changes(self, make, _):
    arrays = [np.float32([0.1, -0.7, 1e-30]), np.zeros(2), np.zeros((0, 3))]
    for actual, array in zip(lib.run(make(1.0)(_pairs(arrays))), arrays):
      self.assertAllEqual(actual, array)

  @parameterized.named_parameters(*_KINDS)
  def test_half_types_do_not_overflow(self, make, reference):
    arrays = [[4992.0, -4992.0, 3.0], [49152.0, 49152.0]]  # Exact in both.
    for dtype, rtol in ((tf.float16, 2**-10), (tf.bfloat16, 2**-7)):
      pairs = make(100.0)(_pairs(arrays, dtype))
      self.assertEqual([g.dtype for g, _ in pairs], [dtype, dtype])
      wide = [(tf.cast(g, tf.float32), v) for g, v in pairs]
      for actual, expected in zip(lib.run(wide), reference(arrays, 100.0)):
        self.assertClose(actual, expected, rtol)

  @parameterized.parameters(
    (tf.float32, 1e20, 5.0),  # The squares overflow.
    (tf.float32, 8e37, 5e-6),  # The norm overflows, and the ratio underflows.
    (tf.float32, 1e-25, 5e-30),  # The squares underflow.
    (tf.float64, 1e200, 5.0),
  )
  def test_extreme_magnitudes(self, dtype, unit, bound):
    fed = tf.placeholder(dtype, [2])
    pair = (fed, tf.Variable([0.0, 0.0]))
    for make in (clipping.clip_by_global_norm, clipping.clip_by_norm):
      [actual] = lib.run(make(bound)([pair]), {fed: [3 * unit, 4 * unit]})
      self.assertClose(actual, [0.6 * bound, 0.8 * bound])

  def test_global_norm_of_mixed_types(self):
    dtypes = [tf.float16, tf.float32, tf.float64]
    arrays = [[3.0], [4.0], [12.0]]
    pairs = [_pairs([x], dtype)[0] for x, dtype in zip(arrays, dtypes)]
    clipped = clipping.clip_by_global_norm(6.5)(pairs)
    self.assertEqual([g.dtype for g, _ in clipped], dtypes)
    self.assertClose(np.concatenate(lib.run(clipped)), [1.5, 2, 6], 1e-15)

  @parameterized.named_parameters(*_KINDS)
  def test_duplicate_rows_add_up_first_and_stay_sparse(self, make, reference):
    # The sum of the rows numbered 1 is beyond float16.
    rows = [[40000.0, 1.0], [-8.0, 300.0], [40000.0, 2.0]]
    table = tf.Variable(tf.zeros([9, 2], tf.float16))
    gradient = lib.sparse(rows, [1, 7, 1], 9, tf.float16)
    [actual] = lib.run(make(200.0)([(gradient, table)]))
    whole = np.zeros((9, 2))
    whole[1], whole[7] = [80000, 3], [-8, 300]
    self.assertCountEqual(actual.indices, [1, 7])
    self.assertClose(actual, reference([whole], 200.0)[0], 2**-10)

  @parameterized.named_parameters(*_KINDS)
  def test_sparse_gradient_without_rows(self, make, reference):
    empty = (lib.sparse(np.zeros((0, 2)), [], 9), tf.Variable(tf.zeros([9, 2])))
    nothing, other = lib.run(make(1.0)([empty] + _pairs([[3.0, 4.0]])))
    self.assertEqual(nothing.values.shape, (0, 2))
    self.assertClose(other, reference([[3.0, 4.0]], 1.0)[0])

  @parameterized.named_parameters(*_KINDS)
  def test_partitioned_as_whole(self, make, reference):
    arrays = self.random.normal(size=(2, 5, 4))
    tables = [lib.partitioned(f"t{i}", arrays[i], 3, axis=i) for i in (0, 1)]
    loss = sum(tf.reduce_sum(tf.square(t.as_tensor())) / 2 for t in tables)
    shards = tf.trainable_variables()
    results = lib.run(make(0.5)(zip(tf.gradients(loss, shards), shards)))
    expected = reference(arrays, 0.5)
    self.assertClose(np.concatenate(results[:3], 0), expected[0])
    self.assertClose(np.concatenate(results[3:], 1), expected[1])

  @parameterized.named_parameters(*_KINDS)
  def test_none_and_order_are_kept(self, make, _):
    pairs = _pairs([[3.0], [4.0]])
    pairs.insert(1, (None, tf.Variable(0.0)))
    clipped = make(1.0)(iter(pairs))
    self.assertEqual([id(v) for _, v in clipped], [id(v) for _, v in pairs])
    self.assertEqual([g is None for g, _ in clipped], [False, True, False])
    self.assertEqual(make(1.0)([]), [])

  @parameterized.named_parameters(*_KINDS)
  def test_an_overflow_is_not_hidden(self, make, _):
    for bad in (np.inf, -np.inf, np.nan):
      [actual] = lib.run(make(1.0)(_pairs([[bad, 2.0]])))
      self.assertFalse(np.isfinite(actual[0]))

  @parameterized.named_parameters(*_KINDS)
  def test_bad_input_is_refused(self, make, _):
    for bound in (0, -1.0, np.nan, np.inf, "1", None, True):
      with self.assertRaisesRegex(ValueError, "`clip_(norm|value)` must be"):
        make(bound)
    with self.assertRaisesRegex(ValueError, "Variable:0 is complex64"):
      make(np.float32(1))(_pairs([[1.0]], tf.complex64))


if __name__ == "__main__":
  tf.test.main()
