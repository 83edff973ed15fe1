"""Tests of unit-wise adaptive clipping."""

import itertools

from absl.testing import parameterized
import numpy as np
import tensorflow.compat.v1 as tf

from . import adaptive_clipping
from ._src.testing import clipping_testlib as lib

adaptive_clip = adaptive_clipping.adaptive_clip


def _pair(gradient, weight, name=None, dtype=tf.float32, resource=True):
  variable = tf.Variable(weight, dtype=dtype, name=name, use_resource=resource)
  return tf.constant(gradient, dtype), variable


class AdaptiveClipTest(lib.GraphTestCase, parameterized.TestCase):
  def _normal(self, *shape):
    return self.random.normal(size=(2,) + shape)

  @parameterized.parameters(True, False)
  def test_default_axes_at_every_rank(self, resource):
    arrays = [self._normal(*(3, 2, 2, 3, 2, 2, 4)[i:]) for i in range(8)]
    pairs = [_pair(g, w, resource=resource) for g, w in arrays]
    for factor in (0.01, 1.0):  # All units are clipped; about half are.
      for actual, (g, w) in zip(lib.run(adaptive_clip(factor)(pairs)), arrays):
        self.assertClose(actual, lib.adaptive(g, w, factor))

  @parameterized.parameters(
    (1, (1,)), (-1, (3,)), ([0, 1], (0, 1)), ((2, -4), (0, 2)), ([], ())
  )
  def test_given_axes(self, axes, spanned):
    g, w = self._normal(3, 3, 4, 2)
    [actual] = lib.run(adaptive_clip(0.9, axes=axes)([_pair(g, w)]))
    self.assertClose(actual, lib.adaptive(g, w, 0.9, axes=spanned))

  def test_axes_for_each_variable(self):
    g, w = self._normal(5, 3)
    clip = adaptive_clip(axes=lambda v: 1 if "table" in v.name else None)
    table, kernel = lib.run(clip([_pair(g, w, "table"), _pair(g, w, "kernel")]))
    self.assertClose(table, lib.adaptive(g, w, 0.01, axes=(1,)))
    self.assertClose(kernel, lib.adaptive(g, w, 0.01, axes=(0,)))

  def test_small_gradient_is_untouched(self):
    [actual] = lib.run(adaptive_clip()([_pair([0.003, 0.004], [3.0, 4.0])]))
    self.assertAllEqual(actual, np.float32([0.003, 0.004]))

  @parameterized.parameters(
    ([5000.0, 5000.0], [300.0, 400.0], tf.float16, 2**-10),
    ([3.0, 4.0], [0.0, 0.0], tf.float32, 2e-6),
    ([0.0, 0.0], [0.0, 0.0], tf.float32, 0),
    ([3e30, 4e30], [3e20, 4e20], tf.float32, 2e-6),
    ([3.0, 4.1], [0.3, 0.7], tf.float64, 1e-14),
  )
  def test_extremes(self, g, w, dtype, rtol):
    [actual] = lib.run(adaptive_clip(0.1, 0.02)([_pair(g, w, dtype=dtype)]))
    self.assertEqual(actual.dtype, dtype.as_numpy_dtype)
    self.assertClose(actual, lib.adaptive(g, w, 0.1, 0.02), rtol)

  @parameterized.parameters(
    itertools.product((None, (1,), (0, 1)), (True, False))
  )
  def test_sparse_with_duplicate_rows(self, axes, resource):
    weight, rows = self._normal(9, 3)[0], self._normal(4, 3)[0]
    table = tf.Variable(np.float32(weight), use_resource=resource)
    gradient = lib.sparse(rows, [7, 1, 7, 2], 9)
    [actual] = lib.run(adaptive_clip(0.3, axes=axes)([(gradient, table)]))
    whole = np.zeros((9, 3))
    np.add.at(whole, [7, 1, 7, 2], rows)
    self.assertCountEqual(actual.indices, [1, 2, 7])
    self.assertClose(actual, lib.adaptive(whole, weight, 0.3, axes=axes), 1e-5)

  def test_row_units_read_only_the_touched_rows(self):
    table = tf.Variable(tf.ones([1000, 2]), use_resource=True)
    before = len(table.graph.get_operations())
    adaptive_clip(axes=1)([(lib.sparse([[1.0, 2.0]], [5], 1000), table)])
    added = table.graph.get_operations()[before:]
    readers = [op for op in added if any(x is table.handle for x in op.inputs)]
    self.assertEqual([op.type for op in readers], ["ResourceGather"])

  @parameterized.parameters(
    itertools.product((0, 1), (None, (1,), (0, 1)), (False, True))
  )
  def test_partitioned_as_whole(self, split_axis, axes, sparse):
    whole, weight = self._normal(7, 5)
    shards = list(lib.partitioned("table", weight, 3, split_axis))
    parts = np.array_split(whole, 3, split_axis)  # Views of `whole`.
    gradients = [tf.constant(part, tf.float32) for part in parts]
    if sparse:  # Two shards touch different rows, and one is dense.
      for i, ids in enumerate(([2, 0], [1])):
        gradients[i] = lib.sparse(parts[i][ids], ids, len(parts[i]))
        parts[i][np.setdiff1d(range(len(parts[i])), ids)] = 0
    results = lib.run(adaptive_clip(0.5, axes=axes)(zip(gradients, shards)))
    if sparse:
      self.assertEqual([list(r.indices) for r in results[:2]], [[2, 0], [1]])
    actual = np.concatenate([lib.dense(r) for r in results], split_axis)
    self.assertClose(actual, lib.adaptive(whole, weight, 0.5, axes=axes))

  def test_part_of_a_unit_is_refused(self):
    first, _ = lib.partitioned("kernel", np.ones((4, 3)), 2, axis=0)
    with self.assertRaisesRegex(ValueError, "kernel span its shards"):
      adaptive_clip()([(tf.ones([2, 3]), first)])

  def test_exclude(self):
    g, w = self._normal(4, 3)
    body, head = _pair(g, w, "body"), _pair(g, w, "head")
    split = lib.partitioned("head_parts", w, 2, axis=0)
    pairs = [body, head] + [(tf.ones([2, 3]), shard) for shard in split]
    for exclude in ([head[1], split], lambda v: v.name.startswith("head")):
      clipped = adaptive_clip(exclude=exclude)(pairs)
      self.assertClose(lib.run(clipped)[0], lib.adaptive(g, w, 0.01))
      for (new, _), (old, _) in zip(clipped[1:], pairs[1:]):
        self.assertIs(new, old)

  def test_bad_arguments_are_refused(self):
    for name in ("clip_factor", "eps"):
      for bound in (0, -1.0, np.nan):
        with self.assertRaisesRegex(ValueError, f"`{name}` must be"):
          adaptive_clip(**{name: bound})
    for axes in ("0", 1.0, [True]):
      with self.assertRaisesRegex(ValueError, "`axes` must be"):
        adaptive_clip(axes=axes)
    for exclude in ("head", ["head"], [tf.ones(2)]):
      with self.assertRaisesRegex(ValueError, "`exclude` must be"):
        adaptive_clip(exclude=exclude)
    bias = _pair([1.0], [1.0], "bias")
    for axes in (1, -2, [0, -1]):
      with self.assertRaisesRegex(ValueError, "axes of bias:0.*a function"):
        adaptive_clip(axes=axes)([bias])
    shapeless = tf.Variable(1.0, shape=tf.TensorShape(None), use_resource=True)
    with self.assertRaisesRegex(ValueError, "rank is unknown"):
      adaptive_clip()([(tf.ones([]), shapeless)])


if __name__ == "__main__":
  tf.test.main()
