"""Bad input to the window names its cause and remedy, and moves no weight."""

from absl.testing import parameterized
import numpy as np
import tensorflow.compat.v1 as tf
from tensorflow.python.training.experimental import (
  loss_scale_optimizer as stock,
)

from .. import loss_scale
from .._src.optimizers import wrapper
from .._src.testing import training_testlib as lib
from ..accumulating_optimizer import AccumulatingOptimizer
from ..loss_scale_optimizer import MixedPrecisionLossScaleOptimizer

lib.use_two_cpus()
SCALERS = [
  ("ours", MixedPrecisionLossScaleOptimizer),
  ("stock", stock.MixedPrecisionLossScaleOptimizer),
]


def accumulator(steps=2, **options):
  return AccumulatingOptimizer(lib.SGD(1.0), steps, **options)


class Delegating(tf.train.Optimizer):
  def __init__(self, opt):
    super().__init__(False, "Delegating")
    self._opt = opt


class RefusalTest(lib.TestCase):
  def setUp(self):
    super().setUp()
    self.enter(lib.graph())
    self.w = tf.Variable(1.0, name="w")

  def refuses(self, pattern):
    return self.assertRaisesRegex(ValueError, pattern)

  @parameterized.parameters([(x,) for x in (0, -1, 2.5, True, "4")])
  def test_steps(self, steps):
    with self.refuses("`steps` must be an integer of at least 1, None or a"):
      accumulator(steps)

  def test_steps_as_a_tensor(self):
    for steps in tf.constant(2.0), tf.constant([2]), tf.constant(0):
      with self.refuses("`steps` must be an integer"):
        accumulator(steps)

  @parameterized.parameters(
    ("reduction", "avg"),
    ("reduction", None),
    ("transform", 1.0),
    ("transform", [abs, "clip"]),
    ("all_reduce", True),
    ("on_update", "average"),
    ("max_consecutive_skips", 0),
    ("name", "two words"),
    ("loss_scale", "auto"),
  )
  def test_option(self, name, value):
    with self.refuses(f"`{name}` (must|takes)"):
      accumulator(**{name: value})

  def test_keras_optimizer(self):
    with self.refuses('"opt" must be .*hr.keras.AccumulatingOptimizer'):
      AccumulatingOptimizer(tf.keras.optimizers.SGD(), 2)

  @parameterized.parameters(
    [(x,) for x in (-1, np.nan, np.inf, [1, 2], "3", True, np.ones([1]))]
  )
  def test_weight_known_early(self, weight):
    opt = accumulator()
    with self.refuses("`weight` must be a finite scalar of at least 0"):
      opt.minimize(self.w * 2, weight=weight)
    with self.refuses("`weight` must be a finite scalar of at least 0"):
      opt.minimize(self.w * 2, weight=tf.constant(weight))
    opt.minimize(self.w * 2, weight=1)  # The refusals used nothing up.

  @parameterized.named_parameters(lib.MAIN_MODES)
  def test_bad_values_in_a_run_lose_nothing(self, *mode):
    with lib.graph(*mode):
      w = tf.Variable([0.0, 0.0])
      steps = tf.placeholder_with_default(2, [])
      weight = tf.placeholder_with_default(1.0, None)
      g = tf.placeholder_with_default([9.0, 9.0], None)
      train_op = accumulator(steps).apply_gradients([(g, w)], weight=weight)
      with lib.start() as session:
        session.run(train_op, {g: [1, 2]})
        for feed, message in [
          ({weight: -1}, "`weight` must"),
          ({weight: np.nan}, "`weight` must"),
          ({weight: [1, 1]}, "`weight` must"),
          ({steps: 0}, "`steps` must"),
          ({g: [1]}, "not compatible"),
        ]:
          with self.assertRaisesRegex(tf.errors.InvalidArgumentError, message):
            session.run(train_op, feed)
          self.assertAllEqual(session.run(w), [0, 0])
        session.run(train_op, {g: [3, 4]})
        self.assertAllEqual(session.run(w), [-2, -3])

  def test_gradients(self):
    one = tf.constant(1.0)
    shapeless = tf.Variable(1.0, shape=tf.TensorShape(None))
    for pairs, message in [
      ([], "No variables provided"),
      ([(None, self.w)], "No gradients provided for any variable.*w:0"),
      ([(self.w, one)], "in that order"),
      ([one], "must hold .gradient, variable. pairs"),
      ([(tf.ones([2]), self.w)], "gradient of w:0 has shape"),
      ([(1, tf.Variable(1))], "floating type"),
      ([(one, shapeless)], "no static shape"),
    ]:
      with self.refuses(message):
        accumulator().apply_gradients(pairs)
    with self.refuses("No gradients provided"):
      accumulator(loss_scale=8).minimize(one)
    with self.refuses("`global_step` must be a variable"):
      accumulator().minimize(self.w * 2, global_step=3)

  def test_unscaled_gradients_with_a_scale(self):
    pairs = zip(tf.gradients(self.w * 2, self.w), [self.w])
    with self.refuses("never scaled.*in place of `tf.gradients`"):
      accumulator(loss_scale="dynamic").apply_gradients(pairs)

  def test_second_train_op(self):
    opt = accumulator()
    opt.minimize(self.w * 2)
    with self.refuses("Make a second AccumulatingOptimizer"):
      opt.minimize(self.w * 3)

  def test_reports_before_the_train_op(self):
    opt = accumulator()
    for read in lambda: opt.status, lambda: opt.counters, opt.flush:
      with self.refuses("call `minimize` or `apply_gradients` first"):
        read()

  def test_flush_after_finalize(self):
    opt = accumulator()
    opt.minimize(self.w * 2)
    tf.get_default_graph().finalize()
    with self.assertRaisesRegex(RuntimeError, "before the session is made"):
      opt.flush()

  def test_scale_from_another_graph(self):
    with tf.Graph().as_default():
      scale = loss_scale.DynamicLossScale()
    with self.refuses('another graph.*"dynamic"'):
      accumulator(loss_scale=scale).minimize(self.w * 2)

  def test_transform_results(self):
    other = tf.Variable(1.0)
    for transform in (
      lambda pairs: None,
      lambda pairs: [g for g, _ in pairs],
      lambda pairs: [(pairs[0][0], other)],
    ):
      with self.refuses("`transform` must map"):
        accumulator(transform=transform).minimize(self.w * 2)

  @parameterized.named_parameters(lib.MAIN_MODES)
  def test_on_update_results(self, *mode):
    with lib.graph(*mode):
      w = tf.Variable(1.0)
      early = tf.train.ExponentialMovingAverage(0.5).apply([w])
      for on_update in lambda: None, lambda: early, lambda: tf.group(early):
        with self.refuses("`on_update` must build its op when it is called"):
          accumulator(on_update=on_update).minimize(w * 2)

  def test_a_flush_that_would_split_a_variable(self):
    names = iter("ab")
    opt = accumulator(
      on_update=lambda: tf.Variable(0, name=next(names)).assign_add(1)
    )
    opt.minimize(self.w * 2)
    with self.refuses("made different variables named 'b'"):
      opt.flush()

  def test_all_reduce_results(self):
    with self.refuses("`all_reduce` was given a list of 2"):
      accumulator(all_reduce=lambda ts: ts[:1]).minimize(self.w * 2)
    loss = tf.gather(tf.Variable([1.0]), 0)
    opt = accumulator(all_reduce=lambda ts: list(map(tf.convert_to_tensor, ts)))
    with self.refuses("must return IndexedSlices for IndexedSlices"):
      opt.minimize(loss)

  @parameterized.named_parameters(SCALERS)
  def test_stacks_with_a_scale(self, scaler):
    scaled = scaler(lib.SGD(1.0), 8)
    with self.refuses("two loss scales"):
      AccumulatingOptimizer(scaled, 2, loss_scale=8)
    with self.refuses("two loss scales"):
      MixedPrecisionLossScaleOptimizer(scaled, 8)
    with self.refuses("two loss scales"):
      scaler(accumulator(loss_scale=8), 8).minimize(self.w * 2)
    with self.refuses("hides a loss-scale optimizer"):
      AccumulatingOptimizer(Delegating(scaled), 2)
    with self.refuses("`all_reduce` would fall out of step"):
      scaler(accumulator(all_reduce=list), "dynamic").minimize(self.w * 2)

  def test_a_second_scale_from_the_graph_rewrite(self):
    with self.refuses("two loss scales"):
      wrapper.with_loss_scale(accumulator(loss_scale=8), 8)

  def test_a_flush_that_would_take_the_wrong_variable(self):
    counts = iter([2, 1])
    opt = accumulator(
      on_update=lambda: [
        tf.Variable(0).assign_add(1) for _ in range(next(counts))
      ]
    )
    opt.minimize(self.w * 2)
    with self.refuses("made different variables"):
      opt.flush()

  def test_nested_windows(self):
    with self.refuses("product of the two `steps`"):
      AccumulatingOptimizer(Delegating(accumulator()), 2)

  def test_weight_without_a_window(self):
    opt = MixedPrecisionLossScaleOptimizer(lib.SGD(1.0), 8)
    with self.refuses("`weight` weighs micro-batches"):
      opt.minimize(self.w * 2, weight=3)

  def test_sync_replicas_in_either_order(self):
    step = tf.train.get_or_create_global_step()
    with self.refuses("SyncReplicasOptimizer.*`replicas_to_aggregate`"):
      AccumulatingOptimizer(tf.train.SyncReplicasOptimizer(lib.SGD(1.0), 2), 2)
    with self.refuses("SyncReplicasOptimizer.*`replicas_to_aggregate`"):
      tf.train.SyncReplicasOptimizer(accumulator(), 2).minimize(
        self.w * 2, step
      )

  def test_tpu_optimizer(self):
    with self.refuses("not been run on a TPU"):
      AccumulatingOptimizer(tf.tpu.CrossShardOptimizer(lib.SGD(1.0)), 2)

  def test_other_strategies(self):
    # A TPUStrategy cannot be made without a TPU. It meets the same check,
    # which lists the strategies that are allowed.
    strategy = tf.distribute.experimental.CentralStorageStrategy(lib.CPUS)
    with self.refuses("does not support CentralStorageStrategy.*No TPU"):
      lib.on_replicas(strategy, lambda _: accumulator().minimize(self.w * 2))

  def test_cross_replica_context(self):
    with lib.mirrored().scope(), self.refuses("in a replica context"):
      accumulator().apply_gradients([(1.0, tf.Variable(1.0))])


if __name__ == "__main__":
  tf.test.main()
