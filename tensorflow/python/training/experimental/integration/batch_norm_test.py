"""Batch norm against the stock layer, and with train ops of other forms."""

from absl.testing import parameterized
import numpy as np
import tensorflow.compat.v1 as tf

from .. import recompute
from .._src.testing import training_testlib as lib
from ..accumulating_optimizer import AccumulatingOptimizer
from ..batch_norm import batch_normalization
from ..saver import Saver


def statistics(session):
  return np.array(session.run(tf.global_variables(".*moving_(mean|variance):")))


def rows(count):
  return np.float32(np.random.RandomState(0).normal(size=(count, 3)))


def stock_layer(x, optimizer, **options):
  return lib.stock_layers().batch_normalization(x, fused=False, **options)


class StockTest(lib.TestCase):
  def build(self, layer, x, training=True, **options):
    """Two layers; returns the output, the input's gradient and a train op."""
    opt = lib.SGD(0.1)
    if layer is batch_normalization:
      opt = AccumulatingOptimizer(opt, 1)
    y = x = tf.get_variable("x", initializer=x)
    for _ in range(2):
      y = tf.sin(layer(y, opt, training=training, **options) + 1)
    loss = tf.reduce_mean(y * y)
    train_op = tf.group(
      opt.minimize(loss), tf.get_collection(tf.GraphKeys.UPDATE_OPS)
    )
    return y, tf.gradients(loss, x)[0], train_op

  @parameterized.parameters(
    ((6, 3), {}),
    ((4, 3, 5), {"axis": 1, "momentum": 0.5}),
    ((2, 3, 4, 5), {"axis": -3, "center": False, "epsilon": 0.1}),
    ((2, 3, 2, 3, 4), {"scale": False}),
    ((3, 6), {"axis": 0}),
    ((6, 3), {"training": False}),
  )
  def test_one_step_is_the_stock_layer(self, shape, options):
    x = np.float32(np.random.RandomState(0).normal(1, 2, shape))

    def run(layer):
      with lib.graph():
        y, gradient, train_op = self.build(layer, x, **options)
        with lib.start() as session:
          session.run(train_op), session.run(train_op)
          found = session.run({"y": y, "gradient": gradient})
          return {**found, **lib.values(session)}

    self.assertSameValues(run(batch_normalization), run(stock_layer))

  def test_a_frozen_layer_moves_nothing(self):
    with lib.graph():
      *_, train_op = self.build(batch_normalization, rows(4), trainable=False)
      self.assertLen(tf.trainable_variables(), 1)
      with lib.start() as session:
        session.run(train_op)
        self.assertAllEqual(statistics(session), [[0] * 3, [1] * 3] * 2)

  def test_swapping_it_into_a_trained_model(self):
    def run(layer, path):
      with lib.graph():
        training = tf.placeholder_with_default(True, [])
        y, _, train_op = self.build(layer, rows(8), training, momentum=0.5)
        with lib.start() as session:
          if path:
            Saver().restore(session, path)
          before = session.run(y, {training: False})
          session.run(train_op)
          after = session.run(y, {training: False})
          return [before, after], tf.train.Saver().save(session, self.path())

    _, path = run(stock_layer, None)
    want, _ = run(stock_layer, path)
    got, _ = run(batch_normalization, path)
    self.assertAllClose(got, want, atol=1e-5)
    self.assertNotAllClose(*got)

  def test_a_layer_that_is_recomputed_whole(self):
    with lib.graph():
      opt = AccumulatingOptimizer(lib.SGD(0.1), 1)
      x = tf.placeholder(tf.float32, [None, 1])
      with recompute.recompute_scope():
        y = tf.square(batch_normalization(x, opt, training=True, momentum=0.0))
      xs = tf.trainable_variables()
      gradients = recompute.recompute_gradients(tf.reduce_sum(y), xs)
      train_op = opt.apply_gradients(zip(gradients, xs))
      with lib.start() as session:
        session.run(train_op, {x: [[4], [8]]})
        self.assertAllClose(statistics(session), [[6], [4]])


class TrainOpTest(lib.TestCase):
  @parameterized.product(
    mode=[lib.MODES[0][1:], *(mode[1:] for mode in lib.MODES[2:])],
    by_hand=[False, True],
  )
  def test_a_train_op_in_a_cond(self, mode, by_hand):
    with lib.graph(*mode):
      opt = AccumulatingOptimizer(lib.SGD(0.1), 2)
      x, flag = tf.placeholder(tf.float32, [None, 1]), tf.placeholder(bool, [])
      y = batch_normalization(x, opt, training=True, momentum=0.0)
      weights = tf.trainable_variables()
      gradients = tf.gradients(tf.reduce_mean(y * y), weights)

      def train():
        if by_hand:
          op = opt.apply_gradients(zip([2 * g for g in gradients], weights))
        else:
          op = opt.minimize(tf.reduce_mean(y * y), var_list=weights)
        with tf.control_dependencies([op]):
          return tf.constant(True)

      trained = tf.cond(flag, train, lambda: False)
      with lib.start() as session:
        for row, trains in (4, True), (99, False), (6, True):
          session.run(trained, {x: [[row]], flag: trains})
        self.assertAllEqual(statistics(session), [[5], [1]])

  def test_a_train_op_in_a_function(self):
    with lib.graph():
      opt = AccumulatingOptimizer(lib.SGD(0.1), 2)
      x = tf.placeholder(tf.float32, [None, 1])
      y = batch_normalization(x, opt, training=True, momentum=0.0)
      weights = tf.trainable_variables()

      @tf.function
      def train():
        op = opt.minimize(tf.reduce_mean(y * y), var_list=weights)
        with tf.control_dependencies([op]):
          return tf.constant(True)

      trained = train()
      with lib.start() as session:
        for row in 4, 6:
          session.run(trained, {x: [[row]]})
        self.assertAllEqual(statistics(session), [[5], [1]])

  @parameterized.named_parameters(lib.MAIN_MODES)
  def test_training_by_another_optimizer_alone_is_refused(self, *mode):
    with lib.graph(*mode):
      opt = AccumulatingOptimizer(lib.SGD(0.1), 1)
      x = tf.placeholder(tf.float32, [None, 1])
      y = batch_normalization(x, opt, training=True, momentum=0.0)
      loss, feed = tf.reduce_mean(y * y), {x: [[4], [6]]}
      window = AccumulatingOptimizer(lib.SGD(0.1), 1)
      others = [lib.SGD(0.1).minimize(loss), window.minimize(loss)]
      with lib.start() as session:
        before = lib.values(session)
        for fetch in [*others, window.status]:
          with self.assertRaisesRegex(ValueError, "mean:0 would never be"):
            session.run(fetch, feed)
        session.run([loss, tf.gradients(loss, x)], feed)  # They train nothing.
        self.assertSameValues(lib.values(session), before, 0)

      # As in a GAN, whose generator trains through the discriminator's layers.
      own = opt.minimize(loss)
      with lib.start() as session:
        for train_op in [*others, own]:
          session.run(train_op, feed)
        self.assertAllEqual(statistics(session), [[5], [1]])


if __name__ == "__main__":
  tf.test.main()
