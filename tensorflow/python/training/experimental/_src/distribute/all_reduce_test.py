"""Sums over replicas and processes, with no window around them."""

from unittest import mock

from absl.testing import parameterized
import numpy as np
import tensorflow.compat.v1 as tf

from ..gradients import gradient_ops
from ..gradients.weighting import Totals
from ..testing import training_testlib as lib
from . import all_reduce, replicas, sparse_reduce

lib.use_two_cpus()


def rows(ids, values):
  return tf.IndexedSlices(
    tf.constant(values, tf.float32, [len(ids), 1]),
    tf.constant(ids, tf.int64),
    tf.constant([9, 1], tf.int64),
  )


def totals(k):
  return Totals(
    gradients=[tf.constant([1.0, -2.0]) * k, rows([k, 0, k], [1, 10, 100])],
    statistics=[tf.constant(5.0 * k, tf.float64)],
    weight=tf.constant(k, tf.float64),
  )


class ReducerTest(lib.TestCase):
  def evaluate_totals(self, summed):
    dense = [tf.convert_to_tensor(x) for x in summed.flatten()]
    with lib.start() as session:
      return [np.ravel(x).tolist() for x in session.run(dense)]

  def test_two_replicas(self):
    with lib.graph(), lib.mirrored().scope():
      reducer = all_reduce.Reducer(replicas.Replicas([""]), None, False)
      got = self.evaluate_totals(
        reducer.sum([totals(1), totals(3)], "a", False)
      )
    self.assertEqual(got, [[4, -8], [20, 101, 0, 101, *[0] * 5], [20], [4]])

  def test_a_users_function_gets_merged_rows_and_the_weight_last(self):
    seen = []

    def twice(tensors):
      seen.extend(tensors)
      return [gradient_ops.map_values(lambda x: 2 * x, t) for t in tensors]

    with lib.graph():
      reducer = all_reduce.Reducer(replicas.Replicas([""]), twice, False)
      got = self.evaluate_totals(reducer.sum([totals(1)], "a", False))
      with lib.start() as session:
        self.assertAllEqual(session.run(seen[1].indices), [1, 0])
    self.assertEqual(got, [[2, -4], [20, 202, *[0] * 7], [10], [2]])
    self.assertEqual(seen[-1].dtype, tf.float32)

  def test_a_users_function_must_return_one_sum_of_each_kind(self):
    for function, message in [
      (lambda tensors: tensors[1:], "was given a list of 4"),
      (lambda tensors: [tensors[0]] * 4, "IndexedSlices for IndexedSlices"),
    ]:
      with lib.graph(), self.assertRaisesRegex(ValueError, message):
        reducer = all_reduce.Reducer(replicas.Replicas([""]), function, False)
        reducer.sum([totals(1)], "a", False)

  def test_a_users_function_is_refused_where_it_would_sum_wrongly(self):
    with lib.graph():
      with self.assertRaisesRegex(ValueError, "parameter servers"):
        all_reduce.Reducer(replicas.Replicas(["/job:ps/task:0"]), list, False)
      with self.assertRaisesRegex(ValueError, "dynamic embeddings"):
        all_reduce.Reducer(replicas.Replicas([""]), list, True)

  def test_gradients_that_are_summed_are_not_summed_again(self):
    with lib.graph(), lib.mirrored().scope() as strategy:
      w, sgd = tf.Variable(0.0), lib.SGD(1.0)
      op = replicas.Replicas([""]).apply_once(
        lambda: sgd.apply_gradients([(tf.constant(3.0), w)])
      )
      with lib.start() as session:
        session.run(op)
        self.assertEqual(session.run(list(w.values)), [-3, -3])
    self.assertNotIn("batch_reduce_to", vars(strategy.extended))

  @parameterized.parameters(0, 2, 5)
  def test_rows_travel_in_chunks_of_one_shape(self, count):
    shapes = []

    def gather_two_equal_workers(chunk):
      shapes.append(chunk.values.shape.as_list())
      return gradient_ops.add(chunk, chunk)

    with lib.graph(), mock.patch.object(sparse_reduce, "_CHUNK_VALUES", 2):
      own = rows(list(range(count)), list(range(1, count + 1)))
      joined = sparse_reduce.gather(own, gather_two_equal_workers)
      with lib.start() as session:
        got = session.run(joined)
    self.assertCountEqual(
      zip(got.indices, got.values[:, 0]), [(i, i + 1) for i in range(count)] * 2
    )
    self.assertEqual(shapes, [[1, 1], [2, 1]])


if __name__ == "__main__":
  tf.test.main()
