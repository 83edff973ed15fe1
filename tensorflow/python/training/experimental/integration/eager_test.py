"""The window in eager calls and in `tf.function`."""

import copy
import functools

from absl.testing import parameterized
import tensorflow.compat.v1 as tf
from tensorflow.python.eager import context

from .._src.testing import training_testlib as lib
from ..accumulating_optimizer import AccumulatingOptimizer
from ..loss_scale import DynamicLossScale
from ..loss_scale_optimizer import MixedPrecisionLossScaleOptimizer

lib.use_two_cpus()
both_ways = parameterized.named_parameters(
  ("eager", lambda fn: fn), ("function", tf.function)
)


@functools.lru_cache(None)
def one_strategy():
  """Two strategies in one eager process would share their collective keys."""
  return lib.mirrored()


def call(decorate, fn):
  """Runs `fn`, whose op a tf.function could not return."""

  def without_result():
    fn()

  decorate(without_result)()


def variable(value):
  return tf.Variable(value, use_resource=True)


class EagerTest(lib.TestCase):
  def setUp(self):
    super().setUp()
    self.enter(context.eager_mode())

  @both_ways
  def test_calls_and_retraces_share_the_window(self, decorate):
    w, updates = variable(0.0), variable(0)
    opt = AccumulatingOptimizer(
      lib.SGD(1.0),
      2,
      loss_scale="dynamic",
      on_update=lambda: updates.assign_add(1),
    )

    @decorate
    def train(g, weight):  # Python arguments, so each call is traced anew.
      opt.minimize(lambda: w * g, var_list=[w], weight=weight)
      return opt.status

    runs = [(4.0, 1), (0.0, 3), (float("inf"), 1), (1.0, 1), (5.0, 2)]
    got = [train(*run) for run in runs]
    self.assertEqual([bool(s.applied) for s in got], [0, 1, 0, 0, 0])
    self.assertEqual([bool(s.skipped) for s in got], [0, 0, 0, 1, 0])
    for _ in range(2):
      call(decorate, opt.flush)
      self.assertEqual((w.numpy(), updates.numpy()), (-6, 2))
    self.assertEqual([x.numpy() for x in opt.counters], [0, 2, 1, 2**14])

  @both_ways
  def test_a_checkpoint_restored_before_the_first_call(self, decorate):
    def build(order):
      weights = {"a": variable([0.0, 0.0]), "b": variable([0.0, 0.0])}
      weights["table"] = variable([0.0, 0.0])
      opt = AccumulatingOptimizer(
        tf.train.MomentumOptimizer(1.0, 0.5), 2, loss_scale="dynamic"
      )

      def train(g):
        def loss():
          dense = tf.reduce_sum(weights["a"] + 2 * weights["b"])
          return g * (dense + tf.gather(weights["table"], 1))

        opt.minimize(loss, var_list=[weights[name] for name in order])

      return decorate(train), weights, tf.train.Checkpoint(opt=opt, **weights)

    train, _, checkpoint = build(["a", "b", "table"])
    for g in 1.0, 3.0, 5.0:
      train(tf.constant(g))
    path = checkpoint.save(self.path())
    train, weights, checkpoint = build(["table", "b", "a"])
    restored = checkpoint.restore(path)
    train(tf.constant(7.0))
    restored.assert_consumed()
    self.assertEqual(
      {name: list(w.numpy()) for name, w in weights.items()},
      {"a": [-9, -9], "b": [-18, -18], "table": [0, -9]},
    )

  @both_ways
  def test_two_replicas(self, decorate):
    strategy = one_strategy()
    run = getattr(strategy, "run", None) or strategy.experimental_run_v2
    with strategy.scope():
      w, table = variable(0.0), variable([0.0, 0.0, 0.0])
      opt = AccumulatingOptimizer(lib.SGD(1.0), 2, loss_scale="dynamic")

      def on_replica(g):
        own = tf.distribute.get_replica_context().replica_id_in_sync_group
        factor = g * tf.cast(1 + own, tf.float32)
        opt.minimize(
          lambda: (w + tf.gather(table, own)) * factor,
          var_list=[w, table],
          weight=1 + 2 * own,
        )

      train = decorate(lambda g: run(on_replica, args=(g,)))
      for g in 4.0, 12.0, 4.0:
        train(tf.constant(g))
      call(decorate, opt.flush)
    self.assertEqual([copy.numpy() for copy in w.values], [-21, -21])
    self.assertAllEqual(table.values[1].numpy(), [-3, -18, 0])

  def test_later_calls_must_bring_the_same_variables(self):
    a, b = variable(0.0), variable(0.0)
    opt = AccumulatingOptimizer(lib.SGD(1.0), 2)
    opt.apply_gradients([(1.0, a), (2.0, b)])
    with self.assertRaisesRegex(ValueError, "Pass zeros in place of None"):
      opt.apply_gradients([(9.0, a), (None, b)])
    opt.apply_gradients([(4.0, b), (3.0, a)])
    self.assertEqual((a.numpy(), b.numpy()), (-2, -3))

  def test_status_does_not_leak_from_a_function(self):
    w = variable(0.0)
    opt = AccumulatingOptimizer(lib.SGD(1.0), 2)
    call(tf.function, lambda: opt.apply_gradients([(1.0, w)]))
    with self.assertRaisesRegex(ValueError, "Return it from that function"):
      _ = opt.status

  def test_too_many_skips(self):
    w = variable(0.0)
    opt = AccumulatingOptimizer(lib.SGD(1.0), 1, max_consecutive_skips=1)
    with self.assertRaisesRegex(tf.errors.InvalidArgumentError, "in a row"):
      opt.apply_gradients([(float("nan"), w)])

  @parameterized.parameters(
    ("window", lambda step: step),
    ("window", tf.function),
    ("scale outside", lambda step: step),
  )
  def test_too_many_skips_under_xla(self, stack, around):
    if lib.IS_TF1:
      self.skipTest("TensorFlow 1.15 has no jit_compile.")
    w = variable(0.0)
    opt = AccumulatingOptimizer(lib.SGD(1.0), 2, max_consecutive_skips=2)
    if stack == "scale outside":
      opt = MixedPrecisionLossScaleOptimizer(opt, DynamicLossScale(1.0))

    @tf.function(jit_compile=True)
    def step(gradient):
      opt.minimize(lambda: w * gradient, var_list=[w])

    good, bad = tf.constant(3.0), tf.constant(float("nan"))
    step(good)
    train = around(lambda gradient: step(gradient))
    for gradient in good, bad, bad, bad:
      train(gradient)
    with self.assertRaisesRegex(tf.errors.InvalidArgumentError, "are intact"):
      train(bad)
    self.assertEqual(w.numpy(), -3)
    for _ in range(2):
      train(good)
    self.assertEqual(w.numpy(), -6)

  def test_a_sparse_window_is_refused_by_jit_compile(self):
    if lib.IS_TF1:
      self.skipTest("TensorFlow 1.15 has no jit_compile.")
    table = variable([0.0, 0.0])
    opt = AccumulatingOptimizer(lib.SGD(1.0), 2)
    train = tf.function(
      lambda: opt.minimize(lambda: tf.gather(table, [1])), jit_compile=True
    )
    with self.assertRaisesRegex(ValueError, "which XLA cannot compile"):
      train()


class CopyTest(lib.TestCase):
  def test_a_copy_of_a_used_optimizer_is_refused(self):
    self.enter(context.eager_mode())
    w = tf.Variable(0.0)
    opt = AccumulatingOptimizer(tf.train.MomentumOptimizer(1, 0.5), 2)
    opt.apply_gradients([(1.0, w)])
    copied_w, copied_opt = copy.deepcopy((w, opt))
    with self.assertRaisesRegex(ValueError, "gradients for the same variables"):
      copied_opt.apply_gradients([(3.0, copied_w)])
    opt.apply_gradients([(3.0, w)])
    self.assertEqual((w.numpy(), copied_w.numpy()), (-2, 0))


if __name__ == "__main__":
  tf.test.main()
