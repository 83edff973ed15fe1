"""Recomputation on masks, flags, noise, unknown lengths and loops."""

import functools
import random

from absl.testing import parameterized
import tensorflow.compat.v1 as tf

from .. import microbatch, recompute
from .._src.testing import recompute_testlib, training_testlib
from .._src.testing.recompute_testlib import (
  chain,
  dense,
  nested_cond,
  normal,
  sine_loop,
  steep_sine,
  weight,
)
from ..recomputing_optimizer import RecomputingOptimizer

ROWS, WIDTH = 1024, 32
MODES = training_testlib.MAIN_MODES


def dropout(x, flag=True):
  def drop():
    return tf.nn.dropout(x, rate=0.2, seed=len(tf.trainable_variables()))

  return drop() if flag is True else tf.cond(flag, drop, lambda: x)


def batch_norm(x, flag=True):
  gain, shift = (tf.Variable(normal(WIDTH, seed=s)) for s in (1, 2))
  # Nothing writes the moving mean and variance, so all layers share them.
  moving = tf.get_collection_ref("moving_statistics")
  while len(moving) < 2:
    moving.append(tf.Variable(tf.ones([WIDTH]), trainable=False))
  inputs = tf.reshape(x, [-1, 1, 1, WIDTH]), gain, shift

  def training():
    return tf.nn.fused_batch_norm(*inputs)[0]

  def inference():
    return tf.nn.fused_batch_norm(*inputs, *moving, is_training=False)[0]

  y = training() if flag is True else tf.cond(flag, training, inference)
  return tf.reshape(y, [-1, WIDTH])


def residual(x, depth, layer, *options):
  resource = tf.resource_variables_enabled()
  for _ in range(depth):
    hidden = layer(dense(x, resource=resource), *options)
    x += tf.matmul(hidden, weight(WIDTH, WIDTH, resource)) / depth
  return tf.reduce_sum(tf.sin(x))


def attention(x):
  for _ in range(10):
    length = tf.shape(x)[0]
    later = 1 - tf.linalg.band_part(tf.ones([length, length]), -1, 0)
    scores = tf.matmul(dense(x), dense(x), transpose_b=True) - 1e4 * later
    x += dense(tf.nn.softmax(scores) @ x)
  return tf.reduce_sum(tf.sin(x))


def train(wrap, layer, is_fed, resource, v2):
  """Returns the weights after three steps, the second with the flag off."""
  with training_testlib.graph(resource, v2):
    tf.set_random_seed(1)
    x = tf.placeholder(tf.float32, [None, WIDTH])
    flag = tf.placeholder(tf.bool, [])
    loss = residual(x, 5, layer, flag if is_fed else True)
    train_op = wrap(training_testlib.SGD(1e-3)).minimize(loss)
    with training_testlib.start() as session:
      for i, is_on in enumerate([True, False, True]):
        session.run(train_op, {x: normal(37, WIDTH, seed=i), flag: is_on})
      return training_testlib.values(session)


@functools.lru_cache(maxsize=None)
def train_plainly(layer, is_fed, v2):
  return train(lambda opt: opt, layer, is_fed, False, v2)


class GraphsTest(recompute_testlib.TestCase):
  # For each layer, the peak of `residual` with a constant flag.
  constant_flag_peaks = {}

  def peak(self, build, shape=(ROWS, WIDTH), rows=ROWS, flag=None, ours=True):
    """Measures gradients of `build(x)` or `build(x, flag)`, in a new graph."""
    with tf.Graph().as_default():
      x = tf.placeholder(tf.float32, shape)
      feed = {x: normal(rows, WIDTH)}
      if flag is not None:
        feed[tf.placeholder(tf.bool, [])] = flag
      loss = build(*feed)
      differentiate = recompute.recompute_gradients if ours else tf.gradients
      gradients = differentiate(loss, tf.trainable_variables())
      config = tf.ConfigProto(inter_op_parallelism_threads=1)
      return self.peaks([[g.op for g in gradients]], feed, config)[0]

  @parameterized.named_parameters(
    (f"{layer.__name__}_{name}_{flag}", layer, resource, v2, flag)
    for layer in (dropout, batch_norm)
    for name, resource, v2 in training_testlib.MODES
    for flag in ("fed", "constant")
  )
  def test_training_gives_the_plain_weights(self, layer, resource, v2, flag):
    """The masks are seeded, so they must be those of the plain graph."""
    is_fed = flag == "fed"
    got = train(RecomputingOptimizer, layer, is_fed, resource, v2)
    # Without a `cond`, the version of control flow makes no difference.
    self.assertSameValues(got, train_plainly(layer, is_fed, v2 and is_fed))

  @parameterized.named_parameters(MODES)
  def test_a_flag_inside_micro_batches(self, resource, v2):
    ends = []
    for wrap in (lambda opt: opt), RecomputingOptimizer:
      with training_testlib.graph(resource, v2):
        flag, kernel = (
          tf.placeholder(tf.bool, []),
          weight(WIDTH, WIDTH, resource),
        )

        def loss_fn(x, flag=flag, kernel=kernel):
          for i in range(8):
            h = tf.tanh(x @ kernel)
            x += tf.cond(
              flag,
              lambda h=h, i=i: tf.nn.dropout(h, rate=0.3, seed=i),
              lambda h=h: -h,
            )
          return tf.reduce_mean(tf.sin(x))

        opt = wrap(training_testlib.SGD(0.1))
        _, pairs, _ = microbatch.microbatch_gradients(
          loss_fn, normal(50, WIDTH), 16, optimizer=opt
        )
        with training_testlib.start() as session:
          ends.append(
            [session.run(pairs[0][0], {flag: f}) for f in (True, False)]
          )
    self.assertAllClose(*ends, atol=1e-4)

  @parameterized.named_parameters(MODES)
  def test_a_second_derivative_through_a_flag(self, resource, v2):
    if v2 and training_testlib.IS_TF1:
      self.skipTest("There, an `If` with dropout has no second derivative.")
    self.enter(training_testlib.graph(resource, v2))
    x, flag = tf.constant(normal(600, WIDTH)), tf.placeholder(tf.bool, [])
    loss, xs = residual(x, 4, dropout, flag), tf.trainable_variables()
    seconds = [
      tf.gradients(tf.nn.l2_loss(differentiate(loss, xs)[0]), xs)
      for differentiate in (tf.gradients, recompute.recompute_gradients)
    ]
    session = self.start()
    for value in True, False:
      self.assert_same(session, *seconds, {flag: value})

  @parameterized.named_parameters(
    (f"{layer.__name__}_{name}", layer, resource, v2)
    for layer in (dropout, batch_norm)
    for name, resource, v2 in MODES
  )
  def test_a_fed_flag_saves_as_a_constant_does(self, layer, resource, v2):
    self.enter(training_testlib.graph(resource, v2))

    def build(x, flag=True):
      return residual(x, 24, layer, flag)

    if layer not in self.constant_flag_peaks:
      with training_testlib.graph():
        self.constant_flag_peaks[layer] = self.peak(build)
    self.assertLess(
      self.peak(build, flag=True), 1.3 * self.constant_flag_peaks[layer]
    )

  def test_a_flag_after_a_session_has_run(self):
    self.enter(training_testlib.graph())
    x, flag = tf.constant(normal(600, WIDTH)), tf.placeholder(tf.bool, [])
    loss, xs = residual(x, 4, dropout, flag), tf.trainable_variables()
    plain, session = tf.gradients(loss, xs), self.start()
    session.run(plain, {flag: True})
    ours = recompute.recompute_gradients(loss, xs)
    self.assert_same(session, ours, plain, {flag: True})

  def test_dropout_adds_little(self):
    plain = self.peak(lambda x: residual(x, 48, tf.identity))
    self.assertLess(self.peak(lambda x: residual(x, 48, dropout)), 1.2 * plain)

  def test_an_unknown_length_costs_little(self):
    known, unknown = (
      self.peak(attention, [rows, WIDTH], 256) for rows in (256, None)
    )
    self.assertLess(unknown, 1.2 * known)

  @parameterized.parameters(True, False)
  def test_stateless_noise_is_drawn_again(self, resource):
    def build(x):
      step = tf.Variable(3, trainable=False, use_resource=resource)
      x = dense(x, 256)
      for i in range(16):
        with recompute.recompute_scope():
          noise = tf.random.stateless_normal([256, 256], tf.stack([step, i]))
          x = tf.tanh(x @ (weight(256, 256, resource) + noise / 100))
      return tf.reduce_sum(tf.sin(x))

    ours, plain = (
      self.peak(build, [8, WIDTH], 8, ours=o) for o in (True, False)
    )
    self.assertLess(ours, plain / 2.5)
    self.assert_plain_gradients(build(tf.constant(normal(8, WIDTH))))

  def test_a_generators_noise_needs_no_more_feeds(self):
    real = tf.placeholder(tf.float32, [ROWS, WIDTH])
    features = chain(real, 8)
    fake = chain(tf.random_normal([ROWS, WIDTH]) * 2, 2)
    loss = tf.reduce_sum(chain(features + fake, 8))
    recompute.recompute_gradients(loss, tf.trainable_variables())
    self.assertEqual(self.start().run(fake).shape, (ROWS, WIDTH))

  @parameterized.parameters(range(12))
  def test_random_graphs(self, seed):
    rng = random.Random(seed)
    self.enter(training_testlib.control_flow(v2=seed % 2 == 1))
    resource = seed % 4 != 0
    flag = tf.placeholder(tf.bool, [])
    x = tf.placeholder(tf.float32, [rng.choice([6, None]), 4])
    shared = weight(4, 4, resource)
    steps = [
      lambda a, b: dense(a, resource=resource),
      lambda a, b: tf.matmul(a, shared),
      lambda a, b: a + b,
      lambda a, b: tf.tanh(a * b),
      lambda a, b: a / (1 + tf.square(b)),
      lambda a, b: tf.nn.dropout(a, rate=0.2),
      lambda a, b: a + 0.1 * tf.random_normal(tf.shape(b)),
      lambda a, b: tf.sin(a) + tf.stop_gradient(b),
      lambda a, b: steep_sine(a),
      lambda a, b: tf.concat([tf.split(a, 2, 1)[1], b[:, :2]], 1),
      lambda a, b: tf.reshape(tf.nn.softmax(tf.reshape(a, [-1, 2])), [-1, 4]),
      lambda a, b: a - tf.reduce_mean(b, 0),
      lambda a, b: tf.gather(a, [0, 0, 5, 3, 2, 1]) + b,
      lambda a, b: tf.where(a > b, a, tf.sin(b)),
      lambda a, b: nested_cond(flag, a, b) if rng.random() < 0.5 else a,
      lambda a, b: sine_loop(a) if rng.random() < 0.3 else a,
    ]
    tensors = [tf.sin(tf.tanh(tf.matmul(x, shared)))]
    way = seed % 3
    for _ in range(6):
      scoped = way == 1 and (len(tensors) == 1 or rng.random() < 0.7)
      with recompute.recompute_scope() if scoped else tf.name_scope(None):
        tensors.append(tf.sin(dense(tensors[-1], resource=resource)))
        for _ in range(4):
          tensors.append(rng.choice(steps)(tensors[-1], rng.choice(tensors)))
    loss = tf.add_n(
      [tf.reduce_sum(tf.sin(t)) for t in [tensors[-1], *rng.sample(tensors, 2)]]
    )
    self.assert_plain_gradients(
      loss,
      [x, *tf.trainable_variables()],
      [{x: normal(6, 4), flag: value} for value in (True, False)],
      checkpoints=rng.sample(tensors, 4) if way == 2 else "auto",
    )


def rnn(x):
  kernel = weight(WIDTH, WIDTH)
  steps = tf.reshape(dense(x), [64, -1, WIDTH])
  return tf.scan(lambda h, y: tf.tanh(tf.sin(h @ kernel) + y), steps)


def called(x):
  kernel = weight(WIDTH, WIDTH)
  return tf.function(lambda h: tf.sin(tf.sin(tf.sin(h @ kernel))))(x)


def noisy(x):
  for _ in range(12):
    x *= tf.random_normal([ROWS, WIDTH])
  return x * weight(1, 1) * tf.Variable(1.0)


def scoped_elsewhere(x):
  with recompute.recompute_scope():
    tf.ones([1])
  return chain(x, 12)


class WarningTest(recompute_testlib.TestCase):
  def warnings(self, model, **options):
    x = tf.placeholder(tf.float32, [ROWS, WIDTH])
    loss = tf.reduce_sum(model(x))
    with training_testlib.warnings() as found:
      for _ in range(2):
        recompute.recompute_gradients(
          loss, [x, *tf.trainable_variables()], **options
        )
    return found

  @parameterized.parameters(
    (rnn, False, "`while_loop`"),
    (rnn, True, "`while_loop`"),
    (called, True, "inner `tf.function`"),
    (noisy, True, "cannot run twice"),
    (lambda x: dense(dense(x), 4096), True, "large logits"),
    (scoped_elsewhere, True, "`recompute_scope`"),
  )
  def test_a_small_saving_gets_its_cause(self, model, v2, cause):
    self.enter(training_testlib.graph(True, v2))
    (message,) = self.warnings(model)
    self.assertRegex(message, f"saves under 10%.*{cause}")

  def test_empty_checkpoints_get_a_warning(self):
    (message,) = self.warnings(lambda x: chain(x, 12), checkpoints=[])
    self.assertIn("`checkpoints`", message)

  def test_a_real_saving_or_a_budget_gets_none(self):
    self.assertEmpty(self.warnings(lambda x: chain(x, 12)))
    self.assertEmpty(self.warnings(dense, memory_budget=2**30))


if __name__ == "__main__":
  tf.test.main()
