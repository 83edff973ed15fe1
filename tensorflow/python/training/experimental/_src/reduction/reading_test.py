"""What is read from a gradient's graph.

`integration/window_losses_test.py` compares the weights that are read with the
whole batch's gradient, for many losses.
"""

from absl.testing import parameterized
import tensorflow.compat.v1 as tf

from ..testing import training_testlib as lib
from . import reading
from .reading import Form


def read(loss_fn, shape=(None,)):
  x, w = tf.placeholder(tf.float32, shape, "x"), tf.Variable(1.0)
  return x, reading.read(tf.gradients(loss_fn(w, x), w), may_be_sum=False)


def mean(w, x):
  return tf.reduce_mean(w * x)


class ReadingTest(lib.TestCase):
  def setUp(self):
    super().setUp()
    self.enter(lib.graph())

  @parameterized.parameters(
    (lambda w, x: w * x, [], Form.ONE_EXAMPLE),
    (lambda w, x: mean(w, tf.random.normal([4])), [], Form.NO_BATCH),
    (lambda w, x: tf.reduce_sum(w * x) / 2, [None], Form.SUM),
    (lambda w, x: mean(w, x) * 8, [8], Form.STATIC_MEAN),
    (lambda w, x: mean(w, x) * tf.cast(tf.size(x), "float"), [None], Form.SUM),
    (lambda w, x: tf.reduce_sum(w * x) / 3, [8], Form.SUM),
    (lambda w, x: tf.reduce_sum(w * x) / 8, [8], Form.STATIC_MEAN),
    (lambda w, x: tf.reduce_mean(tf.square(w * x)), [2], Form.STATIC_MEAN),
    (mean, [None], Form.MEAN),
    (lambda w, x: tf.exp(mean(w, x)), [None], Form.OTHER),
  )
  def test_the_form(self, loss_fn, shape, form):
    self.assertIs(read(loss_fn, shape)[1].form, form)

  def test_reading_adds_no_op(self):
    x, w = tf.placeholder(tf.float32, [None]), tf.Variable(1.0)
    gradients = tf.gradients(tf.function(mean)(w, x), w)
    version = tf.get_default_graph().version
    self.assertIs(reading.read(gradients, False).form, Form.MEAN)
    self.assertEqual(tf.get_default_graph().version, version)

  def test_the_divisor_counts_every_item(self):
    x, found = read(mean, [None, None])
    weight = found.divisor.build().value
    with lib.start() as session:
      self.assertEqual(session.run(weight, {x: [[1, 2, 3], [4, 5, 6]]}), 6)

  def test_a_micro_batch_that_is_cut_from_the_input(self):
    start = tf.placeholder(tf.int32, [])
    x, found = read(lambda w, x: mean(w, x[start : start + 3]))
    weight = found.divisor.build().value
    self.assertIsNone(found.unknown)
    with lib.start() as session:
      self.assertEqual(session.run(weight, {x: [1, 2, 3, 4, 5], start: 3}), 2)

  def test_a_deep_graph_needs_no_recursion(self):
    def deep(w, x):
      for _ in range(1200):
        x = -x
      return tf.reduce_sum(w * x) / tf.reduce_sum(x)

    self.assertIs(read(deep)[1].form, Form.MEAN)


if __name__ == "__main__":
  tf.test.main()
