"""Batch norm against NumPy and the stock layer."""

from absl.testing import parameterized
import numpy as np
import tensorflow.compat.v1 as tf

from . import mixed_precision, recompute
from ._src.testing import training_testlib as lib
from .accumulating_optimizer import AccumulatingOptimizer
from .batch_norm import batch_normalization
from .loss_scale_optimizer import MixedPrecisionLossScaleOptimizer
from .recomputing_optimizer import RecomputingOptimizer
from .saver import Saver

lib.use_two_cpus()


def statistics(session):
  return np.array(session.run(tf.global_variables(".*moving_(mean|variance):")))


def moved(x, momentum=0.5):
  """The statistics after one update from (0, 1), for rows `x`."""
  x = np.float64(x)
  return (1 - momentum) * np.array([x.mean(0), x.var(0)]) + [[0], [momentum]]


def stock_layer(x, optimizer, **options):
  return lib.stock_layers().batch_normalization(x, fused=False, **options)


class Net:
  """One layer on fed rows; `poison` spoils the gradient and not the input."""

  def __init__(self, steps, channels=1, dtype=tf.float32, wrap=None, **options):
    self.window = AccumulatingOptimizer(lib.SGD(0.1), steps)
    opt = wrap(self.window) if wrap else self.window
    self.x = tf.placeholder(dtype, [None, channels])
    self.poison = tf.placeholder_with_default(1.0, [])
    self.weight = tf.placeholder_with_default(1.0, [])
    options = {"training": True, "momentum": 0.5, **options}
    self.y = batch_normalization(self.x, opt, **options)
    loss = tf.reduce_sum(tf.sin(tf.cast(self.y, tf.float32) + 1)) * self.poison
    self.train_op = opt.minimize(loss, weight=self.weight)

  def run(self, session, *batches):
    for batch in batches:
      session.run(self.train_op, {self.x: batch})


def rows(*sizes, mean=0.0):
  random = np.random.RandomState(0)
  return [
    np.float32(random.normal(mean + i, 1 + i, (size, 3)))
    for i, size in enumerate(sizes)
  ]


class WindowTest(lib.TestCase):
  @parameterized.named_parameters(lib.MODES)
  def test_one_update_by_the_pooled_statistics(self, *mode):
    with lib.graph(*mode):
      net = Net(2)
      self.assertEmpty(tf.get_collection(tf.GraphKeys.UPDATE_OPS))
      with lib.start() as session:
        net.run(session, [[0], [0]])
        self.assertAllEqual(statistics(session), [[0], [1]])
        net.run(session, [[2], [2]])
        self.assertAllEqual(statistics(session), [[0.5], [1]])

  @parameterized.parameters(
    (None,),
    (RecomputingOptimizer,),
    (lambda opt: MixedPrecisionLossScaleOptimizer(opt, 8),),
    (lambda opt: MixedPrecisionLossScaleOptimizer(opt, "dynamic"),),
  )
  def test_micro_batches_count_by_size(self, wrap):
    batches = rows(1, 9, 0, 4)
    with lib.graph():
      net = Net(4, 3, wrap=wrap)
      with lib.start() as session:
        net.run(session, *batches)
        self.assertAllClose(statistics(session), moved(np.concatenate(batches)))

  def test_skips_evaluation_and_weight_zero_leave_them_and_a_flush_moves(self):
    a, b, c = rows(4, 5, 6)
    with lib.graph():
      net = Net(3, 3)
      flush = net.window.flush()
      with lib.start() as session:
        net.run(session, a, a)
        session.run(net.train_op, {net.x: a, net.poison: np.nan})
        session.run(net.y, {net.x: b})
        session.run(net.train_op, {net.x: b * np.nan, net.weight: 0})
        self.assertAllEqual(statistics(session), [[0] * 3, [1] * 3])
        net.run(session, c)
        session.run(flush)
        self.assertAllClose(statistics(session), moved(c))

  def test_the_rewrite_may_be_enabled_after_the_layer_is_built(self):
    (x,) = rows(4)
    with lib.graph():
      opt = AccumulatingOptimizer(lib.SGD(0.1), 1)
      y = batch_normalization(x, opt, training=True, momentum=0.5)
      opt = mixed_precision.enable_mixed_precision_graph_rewrite(opt)
      mixed_precision.disable_mixed_precision_graph_rewrite()
      train_op = opt.minimize(tf.reduce_mean(y))
      with lib.start() as session:
        session.run(train_op)
        self.assertAllClose(statistics(session), moved(x))

  def test_resuming_in_mid_window(self):
    a, b = rows(3, 8)
    with lib.graph():
      net = Net(2, 3)
      with lib.start() as session:
        net.run(session, a)
        path = tf.train.Saver().save(session, self.path())
      with tf.Session() as session:
        tf.train.Saver().restore(session, path)
        net.run(session, b)
        self.assertAllClose(statistics(session), moved(np.concatenate([a, b])))

  def test_pooling_is_stable_far_from_zero(self):
    batches = rows(5000, 300, 7, mean=1e4)
    with lib.graph():
      net = Net(3, 3, momentum=0)
      with lib.start() as session:
        net.run(session, *batches)
        want = moved(np.concatenate(batches), 0)
        self.assertAllClose(statistics(session), want, rtol=1e-5)

  def test_one_value_per_channel(self):
    with lib.graph():
      net = Net(1)
      with lib.start() as session:
        net.run(session, [[4]])
        self.assertAllEqual(statistics(session), [[2], [0.5]])

  @parameterized.parameters(tf.float16, tf.bfloat16)
  def test_half_types_have_float32_statistics(self, dtype):
    with lib.graph():
      net = Net(1, dtype=dtype)
      with lib.start() as session:
        y, _ = session.run([net.y, net.train_op], {net.x: [[-300], [300]]})
        self.assertEqual(net.y.dtype, dtype)
        self.assertAllEqual(np.float32(y), [[-1], [1]])
        self.assertAllEqual(statistics(session), [[0], [45000.5]])

  def test_training_as_a_tensor(self):
    a, b = rows(4, 6)
    with lib.graph():
      training = tf.placeholder(tf.bool)
      net = Net(2, 3, training=training, center=False)
      with lib.start() as session:
        for batch, flag in (b, False), (b, False), (b, False), (a, True):
          session.run(net.train_op, {net.x: batch, training: flag})
        mean, variance = statistics(session)
        self.assertAllClose([mean, variance], moved(a))
        gamma = session.run(tf.trainable_variables()[0])
        self.assertAllClose(
          session.run(net.y, {net.x: b, training: False}),
          gamma * (b - mean) / np.sqrt(variance + 1e-3),
        )

  def test_shared_layers_pool_and_an_evaluation_tower_stays_out(self):
    a, b = rows(4, 6)
    with lib.graph():
      opt = AccumulatingOptimizer(lib.SGD(0.1), 1)
      unfed = tf.placeholder(tf.float32, [None, 3])
      towers = [
        batch_normalization(x, opt, training=True, momentum=0.5, reuse=i > 0)
        for i, x in enumerate([a, b, unfed])
      ]
      train_op = opt.minimize(tf.reduce_sum(tf.concat(towers[:2], 0)))
      batch_normalization(unfed, None, training=False, reuse=True)
      with lib.start() as session:
        session.run(train_op)
        self.assertAllClose(statistics(session), moved(np.concatenate([a, b])))

  def test_replicas_pool(self):
    batches = rows(2, 9, 5, 1)
    with lib.graph():
      opt = AccumulatingOptimizer(lib.SGD(0.1), 2)
      inputs = [tf.placeholder(tf.float32, [None, 3]) for _ in range(2)]

      def train(i):
        y = batch_normalization(inputs[i], opt, training=True, momentum=0.5)
        return opt.minimize(tf.reduce_sum(tf.sin(y)))

      train_op = lib.on_replicas(lib.mirrored(), train)
      with lib.start() as session:
        for pair in batches[:2], batches[2:]:
          session.run(train_op, dict(zip(inputs, pair)))
        for i in range(2):
          copies = [
            v.values[i] for v in tf.global_variables(".*/moving_[a-z]*:")
          ]
          self.assertAllClose(
            session.run(copies), moved(np.concatenate(batches))
          )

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
          with self.assertRaisesRegex(ValueError, "mean:0 would never move"):
            session.run(fetch, feed)
        session.run([loss, tf.gradients(loss, x)], feed)  # They train nothing.
        self.assertSameValues(lib.values(session), before, 0)

      # As in a GAN, whose generator trains through the discriminator's layers.
      own = opt.minimize(loss)
      with lib.start() as session:
        for train_op in [*others, own]:
          session.run(train_op, feed)
        self.assertAllEqual(statistics(session), [[5], [1]])

  def test_fed_gradients_are_refused_and_an_unused_layer_may_decay(self):
    for is_fed in False, True:
      with lib.graph():
        opt = AccumulatingOptimizer(lib.SGD(0.1), 1)
        batch_normalization(tf.ones([2, 1]), opt, training=True)
        gamma, fed = tf.trainable_variables()[0], tf.placeholder("float", [1])
        if is_fed:
          with self.assertRaisesRegex(ValueError, "gamma:0 is fed"):
            opt.apply_gradients([(fed, gamma)])
          continue
        train_op = opt.minimize(fed * tf.nn.l2_loss(gamma), var_list=[gamma])
        with lib.start() as session:
          session.run(train_op, {fed: [2]})
          self.assertAllClose(session.run(gamma), [0.8])

  def test_bad_input(self):
    with lib.graph():
      opt = AccumulatingOptimizer(lib.SGD(0.1), 2)
      x = tf.ones([2, 3])
      for message, inputs, options in [
        ("`inputs` must be floating", tf.ones([3]), {}),
        ("known size on axis", tf.placeholder(tf.float32, [2, None]), {}),
        ("`axis`", x, {"axis": 2}),
        ("`momentum`", x, {"momentum": 1.5}),
        ("`epsilon`", x, {"epsilon": 0}),
        ("`training`", x, {"training": None}),
      ]:
        with self.assertRaisesRegex(ValueError, message):
          batch_normalization(inputs, opt, **{"training": True, **options})
      with self.assertRaisesRegex(ValueError, "`optimizer` must be"):
        batch_normalization(x, lib.SGD(0.1), training=True)
      opt.minimize(tf.reduce_sum(batch_normalization(x, opt, training=True)))
      with self.assertRaisesRegex(ValueError, "before `minimize`"):
        batch_normalization(x, opt, training=True)
      with self.assertRaisesRegex(ValueError, "pass `training` a tensor"):
        tf.cond(
          tf.constant(True),
          lambda: batch_normalization(x, opt, training=True),
          lambda: x,
        )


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
      *_, train_op = self.build(
        batch_normalization, rows(4)[0], trainable=False
      )
      self.assertLen(tf.trainable_variables(), 1)
      with lib.start() as session:
        session.run(train_op)
        self.assertAllEqual(statistics(session), [[0] * 3, [1] * 3] * 2)

  def test_swapping_it_into_a_trained_model(self):
    def run(layer, path):
      with lib.graph():
        training = tf.placeholder_with_default(True, [])
        y, _, train_op = self.build(layer, rows(8)[0], training, momentum=0.5)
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


if __name__ == "__main__":
  tf.test.main()
