"""Both sides of each size at which the library builds other ops.

No threshold is lowered here: the models have the real sizes, and go through
every front end.
"""

from absl.testing import parameterized
import numpy as np
import tensorflow.compat.v1 as tf
from tensorflow.python.eager import context

from .. import headroom as hr
from .._src.gradients import finiteness
from .._src.graph import ordering, tensor_sizes
from .._src.recompute import masks, plan
from .._src.testing import keras_testlib
from .._src.testing import training_testlib as lib

lib.use_two_cpus()
BATCH, ROWS, RATE = 16, 300, 0.1
# The widths of each model's layers.
MODELS = {
  # Kernels of 4,096 numbers and just above, of 64 KiB and just below.
  "small_and_large": [64, 64, 65, 252, 128, 128, 2],
  # The table and the large kernels make up 8 MiB exactly.
  "one_full_group": [8, 1024, 1024, 1024, 2],
  "several_groups": [64, 1024, 1024, 1024, 1023, 2],
  "larger_than_a_group": [8, 2048, 1025, 2],
}
each_model = parameterized.named_parameters(MODELS.items())


def initial_weights(widths):
  """A table, then a kernel and a bias for each layer."""
  found = [keras_testlib.normal(ROWS, widths[0])]
  for i, shape in enumerate(zip(widths, widths[1:])):
    found.append(keras_testlib.normal(*shape, seed=i) / shape[0] ** 0.5)
    found.append(0.1 * keras_testlib.normal(shape[1], seed=i))
  return [np.float32(x) for x in found]


IDS = np.random.RandomState(0).randint(0, ROWS, BATCH).astype(np.int32)
TARGETS = keras_testlib.normal(BATCH, 2)
HALVES = [(IDS[:8], TARGETS[:8]), (IDS[8:], TARGETS[8:])]


def predict(weights, ids):
  """Its masks have 16,384 units in a layer 1,024 wide, and fewer in others."""
  h = tf.gather(weights[0], tf.cast(ids, tf.int32))
  for kernel, bias in zip(weights[1::2], weights[2::2]):
    h = tf.matmul(h, kernel) + bias
    h = tf.where(h > 0, h, tf.sin(h))
  return h


def loss_of(weights, ids, targets):
  return tf.reduce_mean(tf.square(predict(weights, ids) - targets))


def double_the_biases(pairs):
  """A transform that leaves some gradients as they are."""
  return [(2 * g if len(v.shape) == 1 else g, v) for g, v in pairs]


def expected(start, transform=None):
  """The weights after one step of SGD on the whole batch, by hand."""
  with tf.Graph().as_default(), tf.Session() as session:
    weights = [tf.placeholder(tf.float32, x.shape) for x in start]
    gradients = tf.gradients(loss_of(weights, IDS, TARGETS), weights)
    gradients = session.run(
      list(map(tf.convert_to_tensor, gradients)), dict(zip(weights, start))
    )
  pairs = (transform or list)(list(zip(gradients, start)))
  return [weight - RATE * gradient for gradient, weight in pairs]


class TestCase(lib.TestCase):
  def assertTrained(self, got, start, transform=None):
    for one, want, before in zip(got, expected(start, transform), start):
      change = np.abs(want - before).max()
      self.assertGreater(change, 1e-5)
      self.assertLess(np.abs(one - want).max(), 1e-3 * change + 3e-7)


class SizesTest(lib.TestCase):
  def test_the_models_lie_on_both_sides_of_each_threshold(self):
    def group_sizes(name):
      shapes = [tf.TensorSpec(x.shape) for x in initial_weights(MODELS[name])]
      return list(map(len, ordering.group_large_tensors(shapes)))

    counts = [x.size for x in initial_weights(MODELS["small_and_large"])]
    large = tensor_sizes._LARGE_BYTES // 4
    sides = [
      finiteness._MAX_STACKED_ELEMENTS,
      finiteness._MAX_STACKED_ELEMENTS + 64,
      large - 4,
      large,
    ]
    self.assertContainsSubset(sides, counts)
    self.assertEqual(2 * 4 * 1024**2, ordering._GROUP_BYTES)
    self.assertEqual(group_sizes("one_full_group"), [])
    self.assertEqual(group_sizes("several_groups"), [3, 2])
    self.assertEqual(group_sizes("larger_than_a_group"), [1, 1])
    self.assertEqual(BATCH * 1024, masks._MIN_ELEMENTS)


def many_scalars():
  """More variables than are tested for finiteness at once, and gradients."""
  count = finiteness._MAX_GROUP_SIZE + 2
  return np.zeros(count, np.float32), keras_testlib.normal(count)


class SessionTest(TestCase):
  def train(self, start, build, batches, mode=lib.MODES[3]):
    with lib.graph(*mode[1:]):
      fed = [tf.placeholder(tf.float32, x.shape) for x in start]
      weights = list(map(tf.Variable, fed))
      batch = tuple(tf.placeholder(x.dtype, x.shape) for x in batches[0])
      train_op = build(weights, batch)
      with tf.Session() as session:
        session.run(tf.global_variables_initializer(), dict(zip(fed, start)))
        for each in batches:
          session.run(train_op, {batch: each})
        return session.run(weights)

  @each_model
  def test_a_window(self, widths):
    start = initial_weights(widths)
    for mode, transform in zip(lib.MODES, [None, double_the_biases] * 2):
      opt = hr.AccumulatingOptimizer(lib.SGD(RATE), 2, transform=transform)
      got = self.train(
        start, lambda w, b, opt=opt: opt.minimize(loss_of(w, *b)), HALVES, mode
      )
      self.assertTrained(got, start, transform)

  @each_model
  def test_micro_batches_and_recomputation(self, widths):
    start, opt = initial_weights(widths), hr.RecomputingOptimizer(lib.SGD(RATE))

    def recomputed(weights, batch):
      return opt.minimize(loss_of(weights, *batch))

    def split(weights, batch):
      _, pairs, _ = hr.microbatch_gradients(
        lambda part: loss_of(weights, *part), batch, 5, optimizer=opt
      )
      return opt.apply_gradients(pairs)

    for build in recomputed, split:
      self.assertTrained(self.train(start, build, [(IDS, TARGETS)]), start)

  def test_more_small_variables_than_are_tested_at_once(self):
    start, gradients = many_scalars()
    opt = hr.AccumulatingOptimizer(lib.SGD(1.0), 1)

    def build(weights, batch):
      return opt.apply_gradients(zip(tf.unstack(batch[0]), weights))

    spoiled = np.append(gradients[:-1], np.float32("nan"))
    got = self.train(start, build, [(spoiled,), (gradients,)])
    self.assertAllEqual(got, -gradients)

  def test_recomputation_with_more_layers_than_places_to_cut(self):
    with lib.graph(), tf.Session() as session:
      h = x = tf.placeholder_with_default(TARGETS, TARGETS.shape)
      for _ in range(plan._MAX_CUTS + 9):
        h = tf.sin(h)
      got, want = session.run(
        [hr.recompute_gradients(h, x), tf.gradients(h, x)]
      )
    self.assertAllClose(got, want, atol=0)

  @parameterized.parameters(255, 257, 1025)
  def test_the_check_on_either_side_of_a_sketch(self, width):
    """It folds a gradient of over 2**16 numbers, and a tensor of over 251."""
    for reduce, is_exact in (tf.reduce_mean, True), (tf.reduce_max, False):
      with lib.graph():
        x = tf.placeholder(tf.float32, [None, 256])
        h = tf.matmul(x, tf.get_variable("kernel", [256, width]))
        loss = reduce(tf.reduce_mean(tf.square(h), 1))
        pairs = lib.SGD(RATE).compute_gradients(loss)
        with lib.start() as session:
          sample = {x: keras_testlib.normal(8, 256)}
          report = hr.check_accumulation(session, loss, pairs, sample)
      self.assertEqual(report.exact, is_exact)


class FunctionTest(TestCase):
  @each_model
  def test_a_window(self, widths):
    self.enter(context.eager_mode())
    start = initial_weights(widths)
    for wrap in (lambda step: step), tf.function:
      weights = list(map(tf.Variable, start))
      opt = hr.AccumulatingOptimizer(lib.SGD(RATE), 2)

      @wrap
      def step(*batch, opt=opt, weights=weights):
        opt.minimize(lambda: loss_of(weights, *batch), var_list=weights)

      for batch in HALVES:
        step(*map(tf.constant, batch))
      self.assertTrained([x.numpy() for x in weights], start)


def keras_model(keras, start, optimizer, **options):
  class Network(keras.Model):
    def __init__(self):
      super().__init__()
      self.held = [
        self.add_weight(name=f"w{i}", shape=x.shape, initializer="zeros")
        for i, x in enumerate(start)
      ]

    def call(self, ids):
      is_3 = keras_testlib.is_3(keras)
      return predict([w.value if is_3 else w for w in self.held], ids)

  model = Network()
  model.built = True
  model.set_weights(start)
  model.compile(optimizer, "mse", **options)
  return model


def each_keras_and_model(test):
  def case(name):
    def widths():
      return MODELS[name]

    widths.__name__ = name
    return widths

  return keras_testlib.each_keras_and(list(map(case, MODELS)))(test)


class KerasTest(TestCase):
  def assertFits(self, model, batch_size, start, transform=None):
    model.fit(IDS, TARGETS, batch_size, shuffle=False, verbose=0)
    self.assertTrained(model.get_weights(), start, transform)

  @each_keras_and_model
  def test_the_optimizer(self, keras, widths):
    start = initial_weights(widths())
    opt = hr.keras.AccumulatingOptimizer(keras.optimizers.SGD(RATE), 2)
    self.assertFits(keras_model(keras, start, opt), BATCH // 2, start)

  @keras_testlib.each_keras
  def test_the_optimizer_with_a_transform_and_under_xla(self, keras):
    start = initial_weights(MODELS["larger_than_a_group"])
    for compiled in False, True:
      opt = hr.keras.AccumulatingOptimizer(
        keras.optimizers.SGD(RATE), 2, transform=double_the_biases
      )
      model = keras_model(keras, start, opt, jit_compile=compiled)
      self.assertFits(model, BATCH // 2, start, double_the_biases)

  @keras_testlib.each_keras
  def test_more_small_variables_than_are_tested_at_once(self, keras):
    start, gradients = many_scalars()
    weights = list(map(tf.Variable, start))
    opt = hr.keras.AccumulatingOptimizer(keras.optimizers.SGD(1.0), 1)
    for each in np.append(gradients[:-1], np.float32("nan")), gradients:
      opt.apply(tf.unstack(each), weights)
    self.assertAllEqual([x.numpy() for x in weights], -gradients)

  @keras_testlib.each_keras
  def test_the_optimizer_on_two_replicas(self, keras):
    start = initial_weights(MODELS["several_groups"])
    with keras_testlib.strategy().scope():
      opt = hr.keras.AccumulatingOptimizer(keras.optimizers.SGD(RATE), 2)
      model = keras_model(keras, start, opt)
    self.assertFits(model, BATCH // 2, start)

  @each_keras_and_model
  def test_micro_batches_and_recomputation(self, keras, widths):
    start = initial_weights(widths())
    model = keras_model(keras, start, keras.optimizers.SGD(RATE))
    hr.keras.enable_recomputation(model)
    self.assertFits(hr.keras.enable_microbatching(model, 5), BATCH, start)


if __name__ == "__main__":
  tf.test.main()
