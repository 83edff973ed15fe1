"""Batch norm's moving statistics against NumPy."""

from absl.testing import parameterized
import numpy as np
import tensorflow.compat.v1 as tf

from . import mixed_precision
from ._src.testing import training_testlib as lib
from .accumulating_optimizer import AccumulatingOptimizer
from .batch_norm import batch_normalization
from .loss_scale_optimizer import MixedPrecisionLossScaleOptimizer
from .recomputing_optimizer import RecomputingOptimizer

lib.use_two_cpus()


def statistics(session):
  return np.array(session.run(tf.global_variables(".*moving_(mean|variance):")))


def moved(x, momentum=0.5):
  """The statistics after one update from (0, 1), for rows `x`."""
  x = np.float64(x)
  return (1 - momentum) * np.array([x.mean(0), x.var(0)]) + [[0], [momentum]]


class Net:
  """One layer on fed rows; `poison` spoils the gradient and not the input."""

  def __init__(self, steps, channels=1, dtype=tf.float32, wrap=None, **options):
    self.window = AccumulatingOptimizer(lib.SGD(0.1), steps, reduction="mean")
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
        return opt.minimize(tf.reduce_mean(tf.sin(y)))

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


if __name__ == "__main__":
  tf.test.main()
