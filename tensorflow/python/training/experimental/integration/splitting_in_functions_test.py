"""`microbatch_gradients` and `two_pass_gradients` in a `tf.function`."""

import functools
import gc

from absl.testing import parameterized
import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context

from .._src.testing import keras_testlib as lib
from .._src.testing import training_testlib
from ..microbatch import microbatch_gradients, two_pass_gradients
from ..recomputing_optimizer import RecomputingOptimizer

training_testlib.use_two_cpus()
X = lib.normal(7, 3)


def contrastive(rows):
  scores = tf.matmul(rows, rows, transpose_b=True)
  return -tf.reduce_mean(tf.linalg.diag_part(tf.nn.log_softmax(scores)))


def mean_square(rows):
  return tf.reduce_mean(tf.square(rows))


def by_one_pass(encode, x, *args, **kwargs):
  loss_fn = lambda part: mean_square(encode(part))  # noqa: E731
  return microbatch_gradients(loss_fn, x, 3, *args, **kwargs)[1]


def by_two_passes(encode, x, *args, **kwargs):
  return two_pass_gradients(encode, contrastive, x, 3, *args, **kwargs)[1]


WAYS = [(by_one_pass, mean_square), (by_two_passes, contrastive)]


def whole(encode, loss_fn, x, variables):
  with tf.GradientTape() as tape:
    loss = loss_fn(encode(tf.constant(x)))
  return list(map(tf.convert_to_tensor, tape.gradient(loss, variables)))


class PlainVariablesTest(lib.TestCase):
  def setUp(self):
    super().setUp()
    self.enter(context.eager_mode())

  @parameterized.parameters(WAYS)
  def test_python_control_flow_writes_and_the_default_variables(
    self, way, loss
  ):
    first, second = tf.Variable(0.5), tf.Variable([1.0, 2.0, -1.0])
    count = tf.Variable(0, trainable=False)

    def encode(x):
      count.assign_add(1)
      y = tf.sin(first * x)
      if tf.reduce_all(x < 99):
        y *= second
      return y

    @tf.function
    def step(x):
      pairs = way(encode, x)
      listed[:] = [variable for _, variable in pairs]
      return [gradient for gradient, _ in pairs]

    listed = []
    got = step(X)
    self.assertEqual(int(count.numpy()), 1)
    self.assertEqual(list(map(id, listed)), [id(first), id(second)])
    for pair in zip(got, whole(encode, loss, X, listed)):
      self.assertAllClose(*pair, 1e-5, 1e-5)

  @parameterized.parameters(by_one_pass, by_two_passes)
  def test_a_gradient_that_would_be_lost_is_refused(self, way):
    w = tf.Variable(0.5, name="w")

    def step(x, cut):
      outside = cut(tf.exp(w))
      return way(lambda part: w * part * outside, x)[0][0]

    with self.assertRaisesRegex(ValueError, "is computed from w:0"):
      tf.function(step)(X, tf.identity)
    self.assertNotEqual(float(tf.function(step)(X, tf.stop_gradient)), 0)

  def test_a_cond_around_a_layer_under_xla(self):
    if not lib.PACKAGES:
      self.skipTest("Older versions cannot compile a cond of an unknown size.")
    w = tf.Variable(lib.normal(3, 3))

    def encode(x):
      h = tf.matmul(x, w)
      return tf.cond(
        w[0, 0] > 0, lambda: h + tf.tanh(tf.matmul(h, w)), lambda: h
      )

    def compile_step(size):
      return tf.function(
        lambda x: dense(by_one_pass(encode, x, [w])),
        input_signature=[tf.TensorSpec([size, 3])],
        jit_compile=True,
      )

    self.assertAllClose(
      compile_step(7)(X), whole(encode, mean_square, X, [w]), 1e-5, 1e-5
    )
    with self.assertRaisesRegex(ValueError, "save little memory.*`cond`"):
      compile_step(None)(X)

  def test_noise_for_the_weights_in_a_loop_is_shared(self):
    w = tf.Variable(np.ones([6, 6], "f"))

    def loss_fn(x):
      def iterate(h, _):
        noise = tf.cond(
          w[0, 0] > 0, lambda: tf.random.uniform([6]), lambda: w[0]
        )
        return tf.matmul(h, tf.nn.dropout(w, rate=0.5)) * noise

      rows = tf.foldl(iterate, tf.zeros([2]), x * w[0])
      return tf.reduce_sum(rows), rows

    step = tf.function(
      lambda: microbatch_gradients(loss_fn, tf.ones([6, 6]), 2, has_aux=True)[3]
    )
    rows = step().numpy()
    self.assertAllClose(rows, [rows[0]] * 6)

  def test_aux_and_a_size_that_is_a_tensor(self):
    w = tf.Variable(2.0)

    @tf.function
    def step(x, size):
      loss_fn = lambda part: (tf.reduce_mean(w * part), w * part)  # noqa: E731
      return microbatch_gradients(loss_fn, x, size, has_aux=True)[3]

    self.assertAllClose(step(X, tf.constant(4)), 2 * X)


class KerasLayersTest(lib.TestCase):
  @lib.each_keras
  def test_layers_that_are_built_inside(self, keras):
    ids, listed = np.random.RandomState(0).randint(0, 9, [7, 4]), []
    for way, loss in WAYS:
      layers = keras.layers
      model = keras.Sequential([layers.Embedding(9, 3), layers.GRU(2)])

      def step(way=way, model=model):
        pairs = way(model, ids)
        listed[:] = [variable for _, variable in pairs]
        return dense(pairs)

      got = tf.function(step)()
      self.assertLen(listed, 4)
      for pair in zip(got, whole(model, loss, ids, listed)):
        self.assertAllClose(*pair, 1e-5, 1e-5)

  @lib.each_keras
  def test_a_frozen_layer_gets_no_gradient(self, keras):
    model = lib.dense(keras)
    model.layers[1].trainable = False
    for way, _ in WAYS:
      gradients = tf.function(lambda way=way: [g for g, _ in way(model, X)])()
      self.assertEqual([g.shape for g in gradients], [(4, 2), (2,)])

  @lib.each_keras
  def test_a_layer_that_gc_freeze_hides_is_never_trained(self, keras):
    model = lib.dense(keras)
    model.layers[1].trainable = False
    gc.freeze()
    self.addCleanup(gc.unfreeze)
    for way, _ in WAYS:

      def gradients(var_list, way=way):
        return tf.function(lambda: [g for g, _ in way(model, X, var_list)])()

      with self.assertRaisesRegex(ValueError, "Pass `var_list`"):
        gradients(None)
      listed = gradients(model.trainable_variables)
      self.assertEqual([g.shape for g in listed], [(4, 2), (2,)])

  @lib.each_keras
  def test_an_update_by_a_keras_optimizer_with_recomputation(self, keras):
    for way, loss in WAYS:
      model = lib.dense(
        keras, *(keras.layers.Dense(4, "tanh") for _ in range(8))
      )
      variables, opt = model.trainable_weights, keras.optimizers.SGD(1.0)
      gradients = whole(model, loss, X, variables)
      want = [v.numpy() - g for v, g in zip(variables, gradients)]
      lean = RecomputingOptimizer(training_testlib.SGD(1.0))

      def step(way=way, model=model, opt=opt, lean=lean):
        pairs = way(model, X, model.trainable_weights, optimizer=lean)
        self.assertIs(pairs[0][1], model.trainable_weights[0])
        opt.apply_gradients(pairs)

      tf.function(step)()
      for pair in zip(model.get_weights(), want):
        self.assertAllClose(*pair, 1e-5, 1e-5)

  @lib.each_keras
  def test_both_passes_have_the_same_dropout(self, keras):
    for jit_compile in False, True:
      w, seen = (
        tf.Variable(np.ones(64, "f")),
        tf.Variable(np.zeros([3, 64], "f")),
      )
      dropout = keras.layers.Dropout(0.5)

      def step(w=w, seen=seen, dropout=dropout):
        def loss_fn(rows):
          seen.assign(rows)
          return tf.square(tf.reduce_sum(rows))

        encode = lambda x: dropout(w * x, training=True)  # noqa: E731
        return two_pass_gradients(encode, loss_fn, tf.ones([3, 64]), 1, [w])[1][
          0
        ][0]

      run = tf.function(step, jit_compile=jit_compile)
      (gradient, y), (_, later) = ([run().numpy(), seen.numpy()] for _ in "ab")
      self.assertAllClose(gradient, 2 * y.sum() * y.sum(0))
      self.assertLen({row.tobytes() for row in [*y, *later]}, 6)

  @lib.each_keras
  def test_dropout_in_a_loop_is_new_in_each_iteration(self, keras):
    w, seen = tf.Variable(np.ones(64, "f")), tf.Variable(np.zeros([3, 64], "f"))
    dropout = keras.layers.Dropout(0.5)

    def encode(x):
      add_noise = lambda h, factor: h + factor * dropout(w * x, training=True)  # noqa: E731
      return tf.foldl(add_noise, tf.constant([1.0, 4.0]), tf.zeros_like(x))

    def loss_fn(rows):
      seen.assign(rows)
      return tf.square(tf.reduce_sum(rows))

    @tf.function
    def step():
      return two_pass_gradients(encode, loss_fn, tf.ones([3, 64]), 1, [w])[1][
        0
      ][0]

    (gradient, y), (_, later) = ([step().numpy(), seen.numpy()] for _ in "ab")
    self.assertAllClose(gradient, 2 * y.sum() * y.sum(0))
    self.assertLen({row.tobytes() for row in [*y, *later]}, 6)
    self.assertEqual(set(y.ravel()), {0, 2, 8, 10})

  @lib.each_keras
  def test_float16_with_a_scaled_loss(self, keras):
    with lib.policy(keras, "mixed_float16"):
      model = lib.dense(keras)

    def tiny(rows, scale=1.0):
      return contrastive(tf.cast(rows, tf.float32)) * 2.0**-30 * scale

    @tf.function
    def step(scale):
      loss_fn = lambda rows: tiny(rows, scale)  # noqa: E731
      return dense(
        two_pass_gradients(model, loss_fn, X, 3, model.trainable_weights)[1]
      )

    want = whole(model, lambda y: tiny(y, 2.0**30), X, model.trainable_weights)
    self.assertFalse(step(tf.constant(1.0))[0].numpy().any())
    for pair in zip(step(tf.constant(2.0**30)), want):
      self.assertAllClose(*pair, 1e-2, 2e-3)

  @lib.each_keras
  def test_replicas_that_gather_their_outputs_see_the_global_batch(self, keras):
    strategy = lib.strategy()
    with strategy.scope():
      model = lib.dense(keras)

    def loss_fn(rows):
      replica = tf.distribute.get_replica_context()
      return contrastive(replica.all_gather(rows, 0)) / 2

    def step(x):
      return dense(two_pass_gradients(model, loss_fn, x, 2)[1])

    parts = strategy.experimental_distribute_values_from_function(
      lambda place: tf.constant(
        np.split(X, [4])[place.replica_id_in_sync_group]
      )
    )
    got = tf.function(lambda: strategy.run(step, (parts,)))()
    want = whole(model, contrastive, X, model.trainable_weights)
    for each, wanted in zip(got, want):
      self.assertAllClose(
        strategy.reduce("sum", each, None), wanted, 1e-5, 1e-5
      )

  @lib.each_keras
  def test_under_xla(self, keras):
    model = lib.dense(keras)
    inner = tf.function(model, jit_compile=True)

    def step(way, x):
      return dense(way(model, x, model.trainable_weights))

    compiled = tf.function(step, jit_compile=True)
    for way, loss in WAYS:
      for x, got in [
        (X[:6], compiled(way, X[:6])),
        (X, compiled(way, X)),
        (X, tf.function(lambda way=way: dense(way(inner, X)))()),
      ]:
        for pair in zip(got, whole(model, loss, x, model.trainable_weights)):
          self.assertAllClose(*pair, 1e-5, 1e-5)
    unchecked = functools.partial(by_one_pass, exact=False)
    compiled(unchecked, X[:6])
    with self.assertRaisesRegex(ValueError, "of one size only"):
      compiled(unchecked, X)


def dense(pairs):
  return [tf.convert_to_tensor(gradient) for gradient, _ in pairs]


if __name__ == "__main__":
  tf.test.main()
