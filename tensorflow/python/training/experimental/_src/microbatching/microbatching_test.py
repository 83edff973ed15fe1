"""Cutting a batch, and the scan with its accumulators, against NumPy."""

from absl.testing import parameterized
import numpy as np
import tensorflow.compat.v1 as tf

from ..graph import name_scopes
from ..testing import training_testlib as lib
from . import (
  accumulators,
  batches,
  function_copies,
  scan,
  side_effects,
  unchecked,
)


class SplittingTest(lib.TestCase):
  @parameterized.product(size=[1, 6, 7], known=[True, False])
  def test_the_micro_batches_make_up_the_batch(self, size, known):
    self.enter(lib.graph())
    x = tf.placeholder(tf.int32, [size if known else None])
    batch = batches.Batch({"x": x}, 3)
    session, feed = self.enter(lib.start()), {x: range(size)}
    count = session.run(tf.identity(batch.num_micro_batches), feed)
    got = session.run([batch.get_micro_batch(i) for i in range(count)], feed)
    want = [list(range(i, min(i + 3, size))) for i in range(0, size, 3)]
    self.assertEqual([part["x"].tolist() for part, _ in got], want)
    self.assertEqual([length for _, length in got], list(map(len, want)))

  @parameterized.named_parameters(lib.MAIN_MODES)
  def test_means_over_uneven_micro_batches(self, *mode):
    self.enter(lib.graph(*mode))
    ids, x = np.int32([2, 0, 2, 2, 0]), np.float32([1, 2, 4, 8, 16])
    w, table, unused = (tf.Variable(v) for v in (3.0, [1.0, 1.0, 5.0], 0.0))
    (loss, weight, _), pairs = unchecked.compute_gradients(
      lambda part: tf.reduce_mean(w * tf.gather(table, part[0]) * part[1]),
      batches.Batch((ids, x), 2),
      [w, unused, table],
      None,
    )
    self.assertIsNone(pairs[1][0])
    got = self.enter(lib.start()).run([loss, weight, pairs[0][0], pairs[2][0]])
    mean_product = np.mean(np.float32([1, 1, 5])[ids] * x)
    self.assertAllClose(got[:3], [3 * mean_product, 5, mean_product])
    self.assertAllEqual(got[3].indices, [2, 0])
    self.assertAllClose(got[3].values, [3 * 13 / 5, 3 * 18 / 5])

  def test_what_one_call_collects_is_taken_back(self):
    self.enter(lib.graph())
    x, earlier = tf.placeholder(tf.float32, [2]), tf.constant(1.0)
    tf.losses.add_loss(earlier)
    with side_effects.divert_collections(x) as taken:
      loss = tf.reduce_sum(x * tf.Variable(1.0))
      tf.losses.add_loss(loss)
    self.assertEqual(taken, {tf.GraphKeys.LOSSES: [loss]})
    self.assertEqual(tf.losses.get_losses(), [earlier])
    self.assertLen(tf.global_variables(), 1)

  def test_a_second_copy_that_differs_from_the_first_is_refused(self):
    def collect_in_loop(x, is_first):
      if not is_first:
        tf.add_to_collection("extra", x)
      return x, [(x, w)]

    self.enter(lib.graph())
    w, batch = tf.Variable([1.0, 1.0]), batches.Batch(tf.ones([4]), 2)
    for build, message in [
      (lambda x, is_first: (x, [(x if is_first else None, w)]), "is None, not"),
      (collect_in_loop, "it added {'extra': 1} to collections"),
      (lambda x, is_first: (x if is_first else x > 0, []), "returned ..bool"),
    ]:
      copies = function_copies.FunctionCopies(
        "loss_fn", batch, lambda x, _, build=build: build(x, True)
      )
      with self.assertRaisesRegex(ValueError, message):
        copies.build_in_loop(0, lambda x, _, build=build: build(x, False))

  @parameterized.named_parameters(lib.MAIN_MODES)
  def test_uncollected_writes_run_if_they_move_statistics(self, *mode):
    def loss_fn(x):
      def move():
        with tf.control_dependencies([moving_mean.assign_add(1.0)]):
          return tf.identity(x)

      other.assign_add(1.0)
      tf.cond(x[0] > 0, move, lambda: x)
      return tf.reduce_mean(w * x)

    self.enter(lib.graph(*mode))
    w, other = tf.Variable(1.0), tf.Variable(0.0, False, name="other")
    moving_mean = tf.Variable(0.0, False, name="moving_mean")
    batch = batches.Batch(np.float32([1, 1]), 1)
    with lib.warnings() as messages:
      result, _ = unchecked.compute_gradients(loss_fn, batch, [w], None)
    self.assertRegex(" ".join(messages), "writes other:0, and nothing runs it")
    session = self.enter(lib.start())
    session.run(result.loss)
    self.assertEqual(session.run([moving_mean, other]), [2, 0])


def normal(*shape):
  return np.random.RandomState(0).normal(size=shape).astype(np.float32)


class ScanTest(lib.TestCase):
  def setUp(self):
    super().setUp()
    self.enter(lib.graph())

  def evaluate_graph(self, fetches, feed=None):
    with lib.start() as session:
      return session.run(fetches, feed)

  @parameterized.named_parameters(lib.MAIN_MODES)
  def test_a_nest_of_accumulators_and_a_fed_count(self, *mode):
    self.enter(lib.graph(*mode))
    count, calls = tf.placeholder(tf.int32, []), tf.Variable(0)
    result = scan.scan(
      count,
      lambda i: {"sums": [i, i * i], "done": [calls.assign_add(1), None]},
      {
        "sums": [accumulators.Sum(tf.constant(x)) for x in (0.5, 0)],
        "done": accumulators.SideEffects(),
      },
    )
    with lib.start() as session:
      self.assertEqual(session.run(result, {count: 0})["sums"], [0.5, 0])
      self.assertEqual(session.run(result, {count: 4})["sums"], [6.5, 14])
      self.assertEqual(session.run(calls), 4)

  def test_a_missing_term_is_refused(self):
    sums = [accumulators.Sum(tf.constant(0))] * 2
    with self.assertRaisesRegex(ValueError, "length"):
      scan.scan(2, lambda i: [i], sums)

  def test_dense_sum_is_upcast_and_in_the_scope_of_running_sums(self):
    terms = np.float16([[60000, 1], [60000, 2], [1, 3]])
    dense_sum = accumulators.make_gradient_sum(
      tf.constant(terms[0]), tf.TensorShape([2])
    )
    total = scan.scan(3, lambda i: tf.gather(terms, i), dense_sum)
    self.assertEqual(total.dtype, tf.float32)
    self.assertAllEqual(self.evaluate_graph(total), [120001, 6])
    updated = dense_sum.update(total, total, 0)
    for x in dense_sum.init(), updated:
      self.assertIn(name_scopes.RUNNING_SUM, x.name)

  @parameterized.named_parameters(lib.MAIN_MODES)
  def test_merged_sparse_sum_through_many_full_buffers(self, *mode):
    self.enter(lib.graph(*mode))
    ids = np.random.RandomState(0).randint(9, size=[20, 3])
    rows, count = normal(20, 3, 2), tf.placeholder(tf.int32, [])

    def get_term(i):
      return tf.IndexedSlices(tf.gather(rows, i), tf.gather(ids, i))

    shape = tf.TensorShape([12, 2])
    sparse_sum = accumulators.make_gradient_sum(get_term(0), shape)
    total = scan.scan(count, get_term, sparse_sum)
    for n in 0, 1, 20:
      got, want = self.evaluate_graph(total, {count: n}), np.zeros([12, 2])
      np.add.at(want, ids[:n], rows[:n])
      self.assertCountEqual(got.indices, np.unique(ids[:n]))
      self.assertAllClose(got.values, want[got.indices], atol=1e-5)
      self.assertAllEqual(got.dense_shape, [12, 2])

  @parameterized.parameters((5, True), (128, True), (150, False))
  def test_matmul_sum_adds_in_place(self, num_rows, is_static):
    a, b = normal(3, 4, num_rows), normal(3, 4, 2)
    like = tf.placeholder_with_default(
      tf.zeros([num_rows, 2]), [num_rows if is_static else None, 2]
    )
    total = scan.scan(
      3,
      lambda i: (tf.gather(a, i), tf.gather(b, i)),
      accumulators.MatmulSum(like, tf.float32, tf.constant(3)),
    )
    with lib.start() as session:
      for _ in range(2):  # The second run must not add to the first's buffer.
        got = session.run(total)
        want = np.einsum("nki,nkj->ij", a, b)
        self.assertAllClose(got[:num_rows], want, atol=1e-5)
        self.assertFalse(got[num_rows:].any())
    self.assertIn("InplaceAdd", str(total.graph.as_graph_def()))

  @parameterized.parameters(np.int32, np.float16)
  def test_concat_of_terms_that_vary_in_size(self, dtype):
    values = tf.constant(np.arange(6, dtype=dtype).reshape(3, 2))
    concat = accumulators.Concat(values.shape, values.dtype)
    rows = scan.scan(3, lambda i: values[:i], concat)
    self.assertEqual((rows.dtype, rows.shape.as_list()), (dtype, [None, 2]))
    self.assertAllEqual(self.evaluate_graph(rows), [[0, 1], [0, 1], [2, 3]])

  def test_fixed_size_concat(self):
    terms = normal(3, 2, 4)
    concat = accumulators.FixedSizeConcat([tf.constant(2), 4], tf.float32, 3)
    rows = scan.scan(3, lambda i: tf.gather(terms, i), concat)
    self.assertAllEqual(self.evaluate_graph(rows), np.concatenate(terms))


if __name__ == "__main__":
  tf.test.main()
