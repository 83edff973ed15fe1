"""Offloading under `fit`, against the same training without it.

The second logical CPU stands for the accelerator.
"""

import numpy as np
import tensorflow as tf

from .. import keras_api
from .._src.testing import keras_testlib as lib
from .._src.testing import training_testlib

Accumulating = keras_api.AccumulatingOptimizer
IDS, TAGS = lib.tokens()

# Each case takes Keras and the model, and returns the inner optimizer.


def adamw_with_exclusions_and_a_clip(keras, model):
  opt = keras.optimizers.AdamW(0.1, 0.5, global_clipnorm=0.1)
  opt.exclude_from_weight_decay([model.layers[1].kernel], ["bias"])
  return opt


def sgd_with_an_average(keras, model):
  return keras.optimizers.SGD(
    0.5, use_ema=True, ema_momentum=0.5, ema_overwrite_frequency=2
  )


def plain_sgd(keras, model):
  return keras.optimizers.SGD(0.5)


def nadam_with_a_schedule(keras, model):
  schedule = keras.optimizers.schedules.ExponentialDecay(0.1, 2, 0.5)
  return keras.optimizers.Nadam(schedule)


def adafactor_that_is_built(keras, model):
  opt = keras.optimizers.Adafactor(0.1)
  opt.build(model.trainable_weights)
  return opt


def adam(keras, model):
  return keras.optimizers.Adam(0.1)


def legacy_adam(keras, model):
  return keras.optimizers.legacy.Adam(0.1)


def build(keras, inner, steps=2, jit_compile=False, **options):
  keras.utils.set_random_seed(1)
  limit = keras.constraints.MaxNorm(1.0)
  model = lib.tagger(
    keras, keras.layers.Dense(4, "tanh", kernel_constraint=limit)
  )
  opt = Accumulating(inner(keras, model), steps, **options)
  model.compile(opt, lib.entropy(keras), jit_compile=jit_compile)
  return model


def as_it_is(opt, model):
  return opt


def built_already(opt, model):
  opt.build(model.trainable_weights)
  return opt


def build_pruned(keras, ready, offload):
  """Returns a model whose mask and bias are also kept by its optimizer."""

  class Pruned(keras.layers.Layer):
    def build(self, _):
      ones = keras.initializers.Constant([1.0, 0.0, 1.0, 1.0])
      self.mask = self.add_weight(shape=[4], initializer=ones, trainable=False)

    def call(self, x):
      return x * tf.reduce_sum(self.mask)

  class MaskedSGD(keras.optimizers.SGD):
    def __init__(self, mask, slow):
      super().__init__(0.1, momentum=0.5)
      self.mask, self.slow = mask, slow

    def update_step(self, gradient, variable, *args):
      if variable.shape == self.slow[0].shape:
        gradient = 0.5 * gradient * self.mask
      super().update_step(gradient, variable, *args)

  keras.utils.set_random_seed(1)
  model = lib.tagger(keras, Pruned())
  inner = MaskedSGD(model.layers[1].mask, [model.layers[2].bias])
  opt = Accumulating(ready(inner, model), 2, offload=offload)
  model.compile(opt, lib.entropy(keras), jit_compile=False)
  return model


def fit(model):
  model.fit(IDS, TAGS, 4, verbose=0, shuffle=False)
  return model


def list_state(model):
  state = model.optimizer.variables
  return list(state() if callable(state) else state)


def list_slot_devices(model):
  slots = [x for x in list_state(model) if len(x.shape)]
  return {x.handle.device[-5:] for x in slots}


@training_testlib.cpu_only("The bits are the same only between CPUs.")
class OffloadTest(lib.TestCase):
  def assertSameBits(self, got, want):
    self.assertSameWeights(got, want, tolerance=0)
    for a, b in zip(list_state(got), list_state(want)):
      self.assertAllEqual(a.numpy(), b.numpy())

  @lib.main_keras_and(
    [
      adamw_with_exclusions_and_a_clip,
      sgd_with_an_average,
      plain_sgd,
      nadam_with_a_schedule,
      adafactor_that_is_built,
    ]
  )
  def test_weights_and_slots_have_the_same_bits(self, keras, inner):
    with tf.device("CPU:1"):
      want = fit(build(keras, inner))
      for offload in "slots", "all":
        got = fit(build(keras, inner, offload=offload))
        self.assertSameBits(got, want)
        self.assertContainsSubset(list_slot_devices(got), ["CPU:0"])

  @lib.main_keras_and([adamw_with_exclusions_and_a_clip])
  def test_weights_that_take_turns_are_rounded_alike(self, keras, inner):
    def train(offload):
      keras.utils.set_random_seed(1)
      layers = [keras.layers.Dense(1100, "tanh") for _ in range(4)]
      model = keras.Sequential([keras.Input([1100]), *layers])
      opt = Accumulating(inner(keras, model), 2, offload=offload)
      x = lib.normal(8, 1100)
      lib.compiled(model, keras, optimizer=opt).fit(x, x, 2, verbose=0)
      return model

    with tf.device("CPU:1"):
      self.assertSameBits(train("slots"), train(None))

  @lib.each_keras
  def test_float16_and_micro_batches(self, keras):
    inner = adam if lib.is_3(keras) else legacy_adam
    with tf.device("CPU:1"), lib.policy(keras, "mixed_float16"):
      got, want = (
        fit(
          keras_api.enable_microbatching(build(keras, inner, 1, offload=x), 2)
        )
        for x in ("slots", None)
      )
    self.assertSameBits(got, want)
    self.assertGreater(got.optimizer.counters.updates, 1)
    self.assertEqual(list_slot_devices(got), {"CPU:0"})

  @lib.each_keras
  def test_replicas_share_one_copy_of_the_slots(self, keras):
    strategy = lib.strategy()
    with strategy.scope(), lib.policy(keras, "mixed_bfloat16"):
      want, got = (build(keras, adam, offload=x) for x in (None, "all"))
    self.assertSameBits(fit(got), fit(want))
    kernel, slot = got.layers[1].kernel, list_state(got)[-1]
    kernels, slots = (
      strategy.experimental_local_results(x.value if lib.is_3(keras) else x)
      for x in (kernel, slot)
    )
    self.assertAllEqual(*(x.numpy() for x in kernels))
    self.assertLen(slots, 1)

  @lib.each_keras
  def test_the_rule_for_one_weight_is_given_a_replicas_copy(self, keras):
    class Recording(keras.optimizers.SGD):
      def update_step(self, gradient, variable, *args):
        given.append(variable)
        super().update_step(gradient, variable, *args)

    strategy = lib.strategy()
    for offload in None, "slots":
      given = []
      with strategy.scope():
        model = build(keras, lambda *_: Recording(0.1), offload=offload)
      kernel = fit(model).layers[1].kernel
      mirrored = kernel.value if lib.is_3(keras) else kernel
      first = strategy.experimental_local_results(mirrored)[0]
      self.assertIn(id(first), list(map(id, given)))
      self.assertNotIn(id(mirrored), list(map(id, given)))

  @lib.each_keras_and([as_it_is, built_already])
  def test_variables_that_the_optimizer_only_refers_to_stay(self, keras, ready):
    """Keras 3 lists them among the optimizer's variables."""
    with tf.device("CPU:1"):
      want, got = (
        fit(build_pruned(keras, ready, offload)) for offload in (None, "slots")
      )
    self.assertSameBits(got, want)
    self.assertEqual({x.handle.device[-5:] for x in got.weights}, {"CPU:1"})
    momentums = got.optimizer.inner_optimizer.momentums
    self.assertEqual({x.handle.device[-5:] for x in momentums}, {"CPU:0"})

  @lib.each_keras
  def test_the_optimizer_may_refer_to_mirrored_variables(self, keras):
    with lib.strategy().scope():
      want, got = (build_pruned(keras, as_it_is, x) for x in (None, "slots"))
    self.assertSameBits(fit(got), fit(want))

  @lib.each_keras
  def test_a_rule_that_writes_a_mirrored_variable_is_refused(self, keras):
    class Counting(keras.optimizers.SGD):
      def update_step(self, gradient, variable, *args):
        calls.assign_add(1.0)
        super().update_step(gradient, variable, *args)

    with lib.strategy().scope():
      calls = tf.Variable(0.0)
      model = build(keras, lambda *_: Counting(0.1), offload="slots")
    with self.assertRaisesRegex(ValueError, "runs once for all replicas"):
      fit(model)

  @lib.each_keras
  def test_a_slot_that_the_step_has_read_is_not_moved_under_it(self, keras):
    def train(offload):
      w, inner = tf.Variable([1.0, 2.0]), keras.optimizers.SGD(0.1, 0.5)
      inner.build([w])
      opt = Accumulating(inner, 1, offload=offload)

      def step():
        speed = tf.reduce_sum(inner.momentums[0])
        opt.apply_gradients([(w + speed, w)])

      if offload:
        with self.assertRaisesRegex(ValueError, "has used it already"):
          tf.function(step)()
        opt.build([w])
      traced = tf.function(step)
      for _ in range(3):
        traced()
      return w.numpy()

    with tf.device("CPU:1"):
      self.assertAllEqual(train("slots"), train(None))

  @lib.each_keras
  def test_a_file_in_mid_window_opens_either_way(self, keras):
    with tf.device("CPU:1"):
      want, got = build(keras, adam), build(keras, adam, offload="all")
      for rows in np.split(np.arange(12), 3):
        want.train_on_batch(IDS[rows], TAGS[rows])
      plain_file, own_file = self.path("a.weights.h5"), self.path("b.keras")
      want.save_weights(plain_file)
      got.optimizer.build(got.trainable_weights)
      got.load_weights(plain_file)
      got.save(own_file)
      got = keras.saving.load_model(own_file)
      self.assertSameBits(fit(got), fit(want))
    self.assertEqual(list_slot_devices(got), {"CPU:0"})

  @lib.each_keras
  def test_xla_is_refused_only_if_something_is_offloaded(self, keras):
    with tf.device("CPU:1"):
      model = build(keras, plain_sgd, jit_compile=True, offload="slots")
      with self.assertRaisesRegex(ValueError, "Pass `jit_compile=False`"):
        fit(model)
    got = fit(build(keras, plain_sgd, jit_compile=True, offload="slots"))
    self.assertSameWeights(got, fit(build(keras, plain_sgd)))

  @lib.each_keras
  def test_the_meter_and_the_search_count_it(self, keras):
    weights, x = 2**23, lib.normal(4, 1024)

    def make(offload):
      layers = [keras.layers.Dense(1024, use_bias=False) for _ in range(2)]
      model = keras.Sequential([keras.Input([1024]), *layers])
      opt = Accumulating(keras.optimizers.Adam(), 2, offload=offload)
      return lib.compiled(model, keras, optimizer=opt)

    def count_held(model):
      before = model.get_weights()
      report = keras_api.measure_peak_memory(model, x, x)
      self.assertAllEqual(model.get_weights()[0], before[0])
      ((device, total),) = report.total_bytes.items()
      self.assertEndsWith(device, "CPU:1")
      return round((total - report.peak_bytes[device]) / weights)

    with tf.device("CPU:1"):
      self.assertEqual([count_held(make(x)) for x in ("slots", "all")], [2, 1])
      model = keras_api.enable_microbatching(
        make(None), "auto", memory_budget=3 * weights
      )
      with self.assertRaisesRegex(ValueError, 'offload="all"'):
        model.fit(x, x, verbose=0)


if __name__ == "__main__":
  training_testlib.use_two_cpus()
  tf.test.main()
