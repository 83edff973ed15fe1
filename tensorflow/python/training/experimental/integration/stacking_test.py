"""Our wrappers with each other, and with optimizers that others wrote."""

import importlib.util
import unittest

from absl.testing import parameterized
import numpy as np
import tensorflow.compat.v1 as tf
from tensorflow.python.eager import context

from .. import clipping, mixed_precision, precision_config
from .._src.testing import precision_testlib
from .._src.testing import training_testlib as lib
from ..accumulating_optimizer import AccumulatingOptimizer as Acc
from ..loss_scale_optimizer import MixedPrecisionLossScaleOptimizer as Scaling
from ..recomputing_optimizer import RecomputingOptimizer as Recomputing
from ..status_hook import StatusHook

in_main_modes = parameterized.named_parameters(lib.MAIN_MODES)
with_contrib = unittest.skipUnless(lib.IS_TF1, "contrib ends with 1.15.")
SCALED = {
  "window": lambda o, **k: Acc(o, 2, loss_scale="dynamic", **k),
  "recomputing": lambda o, **k: Recomputing(
    Acc(o, 2, loss_scale="dynamic", **k)
  ),
  "fixed": lambda o, **k: Scaling(Acc(o, 2, **k), 2**15),
  "outside": lambda o, **k: Scaling(Acc(o, 2, **k), "dynamic"),
  "one_step": lambda o, **k: Acc(Recomputing(o), 1, loss_scale="dynamic", **k),
}
for_each_scaled = parameterized.named_parameters(SCALED.items())


_TRY_BFLOAT16 = f"""
module = importlib.import_module({precision_config.__name__!r})
try:
  config = module.mixed_precision_config(dtype="bfloat16", device="CPU")
except ValueError as error:
  print(error)
else:
  with lib.tf.Graph().as_default(), lib.tf.device("/cpu:0"):
    outputs, _, feed = lib.model()
    print(lib.run(outputs, feed, config)[1])
"""


def contrib():
  return importlib.import_module("tensorflow").contrib


def sgd_with_override(of_gradient=lambda g, w: g, of_loss=lambda loss: loss):
  class Changing(lib.SGD):
    def compute_gradients(self, loss, *args, **kwargs):
      pairs = super().compute_gradients(of_loss(loss), *args, **kwargs)
      return [(of_gradient(g, w), w) for g, w in pairs]

  return Changing(1.0)


class OrderTest(lib.TestCase):
  @parameterized.parameters(
    lambda o: Acc(Recomputing(o), 2),
    lambda o: Recomputing(Acc(o, 2)),
    lambda o: Recomputing(Recomputing(Acc(o, 2))),
  )
  def test_the_rewrite_skips_whole_windows(self, wrap):
    self.addCleanup(mixed_precision.disable_mixed_precision_graph_rewrite)
    enable = mixed_precision.enable_mixed_precision_graph_rewrite
    with lib.graph():
      r = lib.Rig(enable(wrap(lib.SGD(1.0))))
      with lib.start() as session:
        self.assertEqual(r.run(session, 1, np.inf, 3, 5), [0, 0, 0, -4])

  @for_each_scaled
  def test_minimize_computes_the_loss(self, wrap):
    for _, *mode in lib.MAIN_MODES:
      with lib.graph(*mode):
        w, runs = tf.Variable(1.0), tf.Variable(0.0, trainable=False)
        train_op = wrap(lib.SGD(1.0)).minimize(3 * w + runs.assign_add(1.0))
        with lib.start() as session:
          for _ in range(3):
            session.run(train_op)
          self.assertEqual(session.run(runs), 3)

  @in_main_modes
  def test_a_scale_outside_gives_up(self, *mode):
    with lib.graph(*mode):
      inner = Acc(lib.SGD(1.0), 2, max_consecutive_skips=3)
      r = lib.Rig(Scaling(inner, "dynamic"))
      with lib.start() as session:
        # The scale falls 15 times, and then five drops are within the limit.
        self.assertEqual(r.run(session, *[np.nan] * 20, 1, 3)[-1], -2)
        r.run(session, *[np.nan] * 5)
        with self.assertRaisesOpError("at its lowest scale"):
          r.run(session, np.nan)

  def test_a_scale_outside_gives_up_eagerly(self):
    with context.eager_mode():
      w = tf.Variable(0.0, use_resource=True)
      opt = Scaling(Acc(lib.SGD(1.0), 2, max_consecutive_skips=3), "dynamic")
      with self.assertRaisesOpError("at its lowest scale"):
        for _ in range(21):
          opt.minimize(lambda: w * np.nan, var_list=[w])

  def test_a_dynamic_scale_serves_a_later_graph(self):
    with lib.graph():
      opt = Scaling(lib.SGD(1.0), "dynamic")
    for _ in range(2):
      with lib.graph():
        r = lib.Rig(opt)
        with lib.start() as session:
          self.assertEqual(r.run(session, 1, np.inf), [-1, -1])
          self.assertEqual(session.run(opt.loss_scale()), 2**14)


@unittest.skipIf(lib.IS_TF1, "1.15 has no float16 rewrite for the CPU.")
class RewriteTest(lib.TestCase):
  """A gradient of 1e-8 comes from a product, which is rewritten."""

  def trained(self, train, runs=2):
    w, x = tf.Variable([[0.0]]), tf.placeholder(tf.float32, [1, 1])
    train_op = train(tf.reduce_mean(tf.matmul(x, w)) * 1e-8)
    config = precision_config.mixed_precision_config(device="CPU")
    with lib.start(graph_options=config.graph_options) as session:
      for _ in range(runs):
        session.run(train_op, {x: [[1]]})
      return session.run(w)[0, 0]

  @for_each_scaled
  def test_unscaling(self, wrap):
    for split in False, True:
      with lib.graph():
        opt = wrap(lib.SGD(1e8))

        def in_two_calls(loss, opt=opt):
          return opt.apply_gradients(opt.compute_gradients(loss))

        got = self.trained(in_two_calls if split else opt.minimize)
      self.assertNear(got, -2 if wrap is SCALED["one_step"] else -1, 0.01)

  @parameterized.parameters(clipping.clip_by_value, clipping.clip_by_norm)
  def test_clipping_and_weighing(self, clip):
    def clipped(loss):
      sgd = lib.SGD(1e9)
      return sgd.apply_gradients(clip(1e-9)(sgd.compute_gradients(loss * 1e8)))

    def weighed(loss):
      opt = Acc(lib.SGD(1e9), 1, transform=clip(1e-9))
      return opt.minimize(loss * 1e8, weight=1e6)

    for train in clipped, weighed:
      with lib.graph():
        self.assertNear(self.trained(train, 1), -1, 1e-5)

  def test_bfloat16_runs_with_onednn_and_is_refused_without(self):
    printed = precision_testlib.run_python(
      _TRY_BFLOAT16, TF_ENABLE_ONEDNN_OPTS="1"
    )
    self.assertEqual(printed.strip(), "{'bfloat16'}")
    printed = precision_testlib.run_python(
      _TRY_BFLOAT16, TF_ENABLE_ONEDNN_OPTS="0"
    )
    self.assertIn("Set TF_ENABLE_ONEDNN_OPTS=1", printed)


class ForeignTest(lib.TestCase):
  @for_each_scaled
  def test_an_override_sees_unscaled_gradients(self, wrap):
    changes = [
      (lambda g, w: g + 0.5 * w, 0.25),
      (lambda g, w: tf.clip_by_value(g, -0.125, 0.125), 0.875),
      (lambda g, w: tf.where(g > 0.125, 0.125, g), 0.875),
      (lambda g, w: 2 * g, 0.5),
    ]
    for change, want in changes:
      with lib.graph():
        w = tf.Variable(1.0)
        opt = wrap(sgd_with_override(change), exact=False)
        train_op = opt.minimize(0.25 * w)
        with lib.start() as session:
          for _ in range(1 if wrap is SCALED["one_step"] else 2):
            session.run(train_op)
          self.assertEqual(session.run(w), want)

  @in_main_modes
  def test_an_override_with_loops_complex_numbers_and_no_gradient(self, *mode):
    def decay(g, w):
      return 0.5 * w if g is None else g + 0.5 * w

    with lib.graph(*mode), tf.name_scope("gradients"):
      weights = [tf.Variable([1.0]) for _ in range(4)]
      plain, looped, turned, _ = weights
      wave = tf.signal.fft(tf.complex(turned, 0.0))
      parts = plain, tf.map_fn(lambda x: 1 * x, 1 * looped), tf.math.real(wave)
      loss = 0.25 * tf.reduce_sum(tf.add_n(parts))
      train_op = Scaling(sgd_with_override(decay), 1024).minimize(loss)
      with lib.start() as session:
        session.run(train_op)
        self.assertAllClose(session.run(weights), [[0.25]] * 3 + [[0.5]])

  def test_an_override_that_adds_to_the_loss_is_refused(self):
    with lib.graph():
      w = tf.Variable(1.0)
      for harmless in (
        lambda x: x / 2,
        lambda x: (tf.summary.scalar("log", tf.log(x)), x)[1],
      ):
        Scaling(sgd_with_override(of_loss=harmless), 8).minimize(w * w)
      with self.assertRaisesRegex(ValueError, "Changing.* changes the loss"):
        Scaling(sgd_with_override(of_loss=lambda x: x + w), 8).minimize(w * w)

  def test_eagerly_an_override_gets_one_warning(self):
    class Unique(type(sgd_with_override())):
      pass

    with context.eager_mode(), lib.warnings() as logged:
      w = tf.Variable(1.0, use_resource=True)
      for inner in lib.SGD(0.25), Unique(0.25), Unique(0.25):
        Scaling(inner, 8).minimize(lambda: 1.0 * w, var_list=[w])
    self.assertLen(logged, 1)
    self.assertIn("Unique.compute_gradients is given a scaled loss", logged[0])

  @for_each_scaled
  def test_keywords_go_to_the_inner_optimizer(self, wrap):
    class Picky(lib.SGD):
      def compute_gradients(self, loss, var_list=None, times=1):
        return super().compute_gradients(loss * times, var_list)

      def apply_gradients(self, pairs, global_step=None, name=None, only=()):
        return super().apply_gradients([p for p in pairs if p[1] is only])

    with lib.graph():
      a, b = tf.Variable(0.0), tf.Variable(0.0)
      opt = wrap(Picky(1.0))
      train_op = opt.apply_gradients(
        opt.compute_gradients(a + b, times=3), only=b
      )
      with lib.start() as session:
        session.run(train_op)
        session.run(train_op)
        want = -6 if wrap is SCALED["one_step"] else -3
        self.assertEqual(session.run([a, b]), [0, want])
      with self.assertRaisesRegex(TypeError, "weights"):
        wrap(lib.SGD(1.0)).minimize(a + b, weights=2)

  def test_a_class_that_only_has_our_name(self):
    self.addCleanup(mixed_precision.disable_mixed_precision_graph_rewrite)
    with lib.graph():
      own = type("AccumulatingOptimizer", (lib.SGD,), {})(1.0)
      r = lib.Rig(mixed_precision.enable_mixed_precision_graph_rewrite(own))
      with lib.start() as session:
        self.assertEqual(r.run(session, 1, np.inf, 2), [-1, -1, -3])

  @parameterized.parameters(
    tf.clip_by_global_norm, clipping.clip_by_global_norm
  )
  def test_a_clip_that_is_no_transform(self, clip):
    with self.assertRaisesRegex(ValueError, r"hr.clip_by_global_norm\(1.0\)"):
      Acc(lib.SGD(1.0), 2, transform=clip)

  def test_variables_of_keras_3(self):
    keras = importlib.util.find_spec("keras") and importlib.import_module(
      "keras"
    )
    if not hasattr(keras, "Variable"):
      self.skipTest("This TensorFlow comes without Keras 3.")
    for wrap in SCALED["outside"], lambda o: Acc(o, 2):
      with context.eager_mode():
        w, opt = keras.Variable(0.0), wrap(lib.SGD(1.0))
        opt.apply_gradients([(tf.constant(1.0), w)])
        path = tf.train.Checkpoint(w=w, opt=opt).save(self.path())
        resumed = keras.Variable(9.0), wrap(lib.SGD(1.0))
        tf.train.Checkpoint(w=resumed[0], opt=resumed[1]).restore(path)
        for variable, each in (w, opt), resumed:
          each.apply_gradients([(tf.constant(3.0), variable)])
          self.assertEqual(variable.numpy(), -2)

  @with_contrib
  def test_a_moving_scale_of_contrib_is_refused(self):
    scaling = contrib().mixed_precision
    with lib.graph():
      moving = scaling.ExponentialUpdateLossScaleManager(2**15, 2000)
      with self.assertRaisesRegex(ValueError, "hides .* LossScaleOptimizer"):
        Acc(scaling.LossScaleOptimizer(lib.SGD(1.0), moving), 2)
      fixed = scaling.FixedLossScaleManager(128)
      r = lib.Rig(Acc(scaling.LossScaleOptimizer(lib.SGD(1.0), fixed), 2))
      with lib.start() as session:
        self.assertEqual(r.run(session, 1, 3), [0, -2])

  @with_contrib
  def test_weight_decay_of_contrib(self):
    with lib.graph(False, False):
      kernel, bias = tf.Variable(1.0), tf.Variable(1.0)
      opt = Acc(contrib().opt.MomentumWOptimizer(0.5, 0.25, 0.0), 2)
      pairs = opt.compute_gradients(kernel + bias)
      train_op = opt.apply_gradients(pairs, decay_var_list=[kernel])
      with lib.start() as session:
        session.run(train_op)
        session.run(train_op)
        self.assertEqual(session.run([kernel, bias]), [0.25, 0.75])

  @with_contrib
  def test_optimizer_v2_of_contrib(self):
    def adam():
      return contrib().optimizer_v2.AdamOptimizer(0.05, epsilon=0.1)

    batches = [lib.examples(12, seed) for seed in range(3)]
    parts = [part for batch in batches for part in lib.cut(batch, [5, 7])]
    for _, *mode in lib.MAIN_MODES:
      with lib.graph(*mode):
        want = lib.train(adam, batches)
      with lib.graph(*mode):
        got = lib.train(lambda: SCALED["window"](adam()), parts, True)
      self.assertSameValues(got, want)


class WarningTest(lib.TestCase):
  def setUp(self):
    super().setUp()
    self.enter(lib.graph())
    self.logged = self.enter(lib.warnings())
    self.w, self.x = (
      tf.Variable([1.0, 2.0]),
      tf.placeholder(tf.float32, [None, 2]),
    )
    self.y = self.x
    for _ in range(6):  # Or recomputation would warn that it saves nothing.
      self.y = tf.tanh(self.w * self.y)
    self.loss = tf.reduce_mean(tf.square(self.y))

  def assertWarned(self, words):
    self.assertLen(self.logged, 1)
    self.assertIn(words, self.logged[0])

  @parameterized.parameters(
    lambda pairs: [(tf.clip_by_norm(g, 5.0), v) for g, v in pairs],
    lambda pairs: [
      (tf.clip_by_global_norm([g], 5.0)[0][0], v) for g, v in pairs
    ],
    lambda pairs: [(tf.clip_by_value(g, -5.0, 5.0), v) for g, v in pairs],
    clipping.clip_by_global_norm(5.0),
  )
  def test_a_clip_of_each_micro_batch(self, clip):
    def train(name, **options):
      opt = SCALED[name](lib.SGD(1.0), **options)
      opt.apply_gradients(clip(opt.compute_gradients(self.loss)))

    for name in "outside", "window":
      with self.assertRaisesRegex(ValueError, "clips.* as `transform`"):
        train(name)
    train("window", exact=False)
    train("one_step")
    self.assertEmpty(self.logged)

  def test_what_is_exact_gets_no_warning(self):
    step = tf.train.get_or_create_global_step()
    average = tf.train.ExponentialMovingAverage(0.5)
    for wrap in SCALED.values():
      wrap(lib.SGD(1.0)).minimize(self.loss, weight=tf.shape(self.y)[0])
    opt = Acc(lib.SGD(1.0), 2, on_update=lambda: average.apply([self.w]))
    pairs = opt.compute_gradients(self.loss)
    opt.apply_gradients([(g / 2 + tf.square(v), v) for g, v in pairs], step)
    StatusHook(opt).begin()
    self.assertEmpty(self.logged)

  def test_a_weight_that_is_trained(self):
    right = tf.reduce_mean(tf.cast(self.y > 0, tf.float32))
    Acc(lib.SGD(1.0), 2).minimize(self.loss, weight=right)
    self.assertWarned("depends on Variable:0")

  def test_the_hook_sees_a_step_that_is_chained_to_the_train_op(self):
    step, opt = tf.train.get_or_create_global_step(), Acc(lib.SGD(1.0), 2)
    with tf.control_dependencies([opt.minimize(self.loss)]):
      step.assign_add(1)
    StatusHook(opt).begin()
    self.assertWarned("step")

  @with_contrib
  def test_wrappers_and_helpers_of_contrib(self):
    average = contrib().opt.MovingAverageOptimizer(Acc(lib.SGD(1.0), 2), 0.5)
    with self.assertRaisesRegex(ValueError, "its moving average"):
      average.minimize(self.loss)
    step = tf.train.get_or_create_global_step()
    with self.assertRaisesRegex(ValueError, "clips each micro-batch"):
      contrib().layers.optimize_loss(
        self.loss, step, None, Acc(lib.SGD(1.0), 2), clip_gradients=5.0
      )


if __name__ == "__main__":
  tf.test.main()
