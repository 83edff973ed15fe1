"""The chunked loss, against NumPy and the loss of the whole logits."""

from absl.testing import parameterized
import numpy as np
import tensorflow.compat.v1 as tf

from . import (
  accumulating_optimizer,
  accumulation_check,
  loss_scale,
  loss_scaling_gradient_tape,
  microbatch,
  peak_memory,
  precision_config,
  recompute,
)
from ._src.testing import recompute_testlib, training_testlib
from .chunked_loss import chunked_softmax_cross_entropy as chunked

WORDS, WIDTH = 11, 5
RELEASE = tuple(map(int, tf.__version__.split(".")[:2]))


def normal(*shape, seed=0):
  return np.random.RandomState(seed).normal(size=shape)


def ids(*shape, words=WORDS, seed=0):
  return np.random.RandomState(seed).randint(words, size=shape)


def plain(hidden, table, labels, weights=1.0, bias=0.0, label_smoothing=0.0):
  logits = tf.tensordot(hidden, table, [[-1], [1]]) + bias
  words = int(table.shape[0])
  targets = tf.one_hot(labels, words, dtype=logits.dtype)
  targets = targets * (1 - label_smoothing) + label_smoothing / words
  losses = -tf.reduce_sum(targets * tf.nn.log_softmax(logits), -1)
  weights = tf.cast(weights, logits.dtype) * tf.ones_like(losses)
  total = tf.reduce_sum(weights)
  return tf.reduce_sum(losses * weights) / total, total


def variable(value, dtype=tf.float64):
  return tf.Variable(value, dtype=dtype)


def dense(gradients):
  return [tf.convert_to_tensor(g) for g in gradients]


def tied(loss_fn, table, kernel, tokens, labels, **options):
  """A model that looks its inputs up in the table of its logits."""
  hidden = tf.gather(table, tokens)
  for _ in range(4):
    hidden = tf.tanh(tf.tensordot(hidden, kernel, 1))
  return loss_fn(hidden, table, labels, labels >= 0, **options)


class ChunkedLossTest(training_testlib.TestCase):
  def setUp(self):
    super().setUp()
    self.enter(training_testlib.graph())

  def assertAlike(self, ours, theirs, feed=None, tolerance=1e-10, **config):
    with training_testlib.start(**config) as session:
      got, want = session.run([ours, theirs], feed)
    for a, b in zip(tf.nest.flatten(got), tf.nest.flatten(want)):
      self.assertGreater(np.abs(b).max(), 0)
      self.assertAllClose(a, b, rtol=0, atol=tolerance * np.abs(b).max())

  def tied_model(self):
    self.xs = [
      variable(normal(WORDS, WIDTH), tf.float64),
      variable(normal(WIDTH, WIDTH, seed=1), tf.float64),
    ]
    labels = np.where(ids(6, 7, seed=2) < 4, -100, ids(6, 7, seed=1))
    self.batch = tf.constant(ids(6, 7)), tf.constant(labels)
    loss, weight = tied(plain, *self.xs, *self.batch)
    return [loss, *dense(tf.gradients(loss, self.xs)), weight]

  def test_the_loss_is_numpys(self):
    hidden, table, labels = normal(9, WIDTH), normal(WORDS, WIDTH), ids(9)
    logits = hidden @ table.T
    losses = np.log(np.exp(logits).sum(1)) - logits[np.arange(9), labels]
    want = tf.constant(losses.mean()), tf.constant(9.0)
    self.assertAlike(chunked(hidden, table, labels, chunk_size=4), want)

  @parameterized.parameters(
    ([], 3, 0.0, True),
    ([7], 1, 0.0, True),
    ([7], 100, 0.1, True),
    ([3, 4], 4, 0.0, False),
    ([3, 4], 5, 1.0, True),
    ([2, 3, 5], 7, 0.2, False),
  )
  def test_loss_and_gradients(self, leading, chunk_size, smoothing, training):
    hidden, table, weights, bias = xs = [
      variable(normal(*shape, seed=seed))
      for seed, shape in enumerate(
        [[*leading, WIDTH], [WORDS, WIDTH], leading, [WORDS]]
      )
    ]
    labels = tf.placeholder(tf.int32, [None] * len(leading))
    unsized = tf.placeholder_with_default(hidden, [*labels.shape, WIDTH])
    inputs = unsized, table, labels, tf.exp(weights)
    options = dict(bias=bias, label_smoothing=smoothing)
    ours = chunked(*inputs, chunk_size=chunk_size, training=training, **options)
    both = [
      [loss, total, *tf.gradients(3 * loss + total, xs)]
      for loss, total in (ours, plain(*inputs, **options))
    ]
    self.assertAlike(*both, {labels: ids(*leading)})

  @parameterized.named_parameters(training_testlib.MODES)
  def test_a_tied_table_and_ignored_labels(self, resource, v2):
    with training_testlib.graph(resource, v2):
      want, got = self.tied_model(), []
      for training in True, False:
        loss, weight = tied(
          chunked, *self.xs, *self.batch, chunk_size=8, training=training
        )
        got.append([loss, *dense(tf.gradients(loss, self.xs)), weight])
      self.assertAlike(got, [want, want])

  @parameterized.named_parameters(training_testlib.MODES)
  def test_in_micro_batches(self, resource, v2):
    with training_testlib.graph(resource, v2):
      want = self.tied_model()

      def loss_fn(batch):
        return tied(chunked, *self.xs, *batch, chunk_size=8)

      loss, pairs, weight = microbatch.microbatch_gradients(
        loss_fn, self.batch, 4
      )
      self.assertAlike([loss, *dense(g for g, _ in pairs), weight], want)

  @parameterized.named_parameters(training_testlib.MAIN_MODES)
  def test_in_a_cond(self, resource, v2):
    if v2 and training_testlib.IS_TF1:
      self.skipTest("There, a custom gradient can use no tensor of its branch.")
    with training_testlib.graph(resource, v2):
      want = self.tied_model()
      loss, weight = tf.cond(
        tf.placeholder_with_default(True, []),
        lambda: tied(chunked, *self.xs, *self.batch, chunk_size=8),
        lambda: (tf.constant(0.0, tf.float64),) * 2,
      )
      self.assertAlike(
        [loss, *dense(tf.gradients(loss, self.xs)), weight], want
      )

  def test_under_recomputation(self):
    want = self.tied_model()
    loss, weight = tied(chunked, *self.xs, *self.batch, chunk_size=8)
    gradients = recompute.recompute_gradients(loss, self.xs)
    self.assertNotEmpty(recompute_testlib.copies("Tanh"))
    self.assertAlike([loss, *dense(gradients), weight], want)

  def test_two_losses_and_two_runs_share_no_sum(self):
    table = variable(normal(WORDS, WIDTH))
    hidden = tf.constant(normal(9, WIDTH, seed=1))
    ours, theirs = (
      [tf.gradients(f(hidden, table, ids(9, seed=s))[0], table) for s in (0, 1)]
      for f in (chunked, plain)
    )
    with training_testlib.start() as session:
      for _ in range(2):
        self.assertAllClose(*session.run([ours, theirs]), atol=1e-12)

  def test_the_check_finds_its_weight(self):
    self.tied_model()
    batch = [tf.placeholder(tf.int64, [None, 7]) for _ in range(2)]
    loss, weight = tied(chunked, *self.xs, *batch, chunk_size=8)
    pairs = list(zip(tf.gradients(loss, self.xs), self.xs))
    with training_testlib.start() as session:
      sample = dict(zip(batch, session.run(self.batch)))
      verdicts = [
        accumulation_check.check_accumulation(
          session, loss, pairs, sample, weight=w
        ).exact
        for w in (None, weight)
      ]
    self.assertEqual(verdicts, [False, True])

  @parameterized.parameters(0, 3)
  def test_no_weight_gives_zeros(self, tokens):
    xs = variable(normal(tokens, WIDTH)), variable(normal(WORDS, WIDTH))
    loss, weight = chunked(*xs, np.full(tokens, -1), 0)
    fetches = [loss, weight, *tf.gradients(loss, xs)]
    with training_testlib.start() as session:
      for value in session.run(fetches):
        self.assertAllEqual(value, np.zeros_like(value))

  @parameterized.parameters(tf.float16, tf.float32)
  def test_float16_with_a_loss_scale(self, table_type):
    # Rare words' gradients would underflow, and that of the one label overflow.
    start = [30 + normal(600, 8), normal(20000, 8, seed=1) / 1000]
    start = [x.astype(np.float16).astype(np.float32) for x in start]
    labels = np.zeros(600, int)
    xs = [tf.Variable(x) for x in start]
    want = tf.gradients(plain(*xs, labels)[0], xs)
    loss, _ = chunked(
      tf.cast(xs[0], tf.float16), tf.cast(xs[1], table_type), labels
    )
    self.assertEqual(loss.dtype, tf.float32)
    optimizer = accumulating_optimizer.AccumulatingOptimizer(
      training_testlib.SGD(1.0), 1, loss_scale=1024
    )
    got = [g for g, _ in optimizer.compute_gradients(loss, xs)]
    self.assertAlike([got, got[1][1:]], [want, want[1][1:]], tolerance=3e-3)

  @training_testlib.cpu_only("It is the CPU's rewrite.")
  def test_under_the_graph_rewrite(self):
    if RELEASE < (2, 15):
      self.skipTest("The rewrite for CPUs needs TensorFlow 2.15.")
    xs = [
      variable(x, tf.float32) for x in (normal(40, 8), normal(50000, 8) / 100)
    ]
    want = tf.gradients(plain(*xs, ids(40))[0], xs)
    got = tf.gradients(chunked(*xs, ids(40), chunk_size=16)[0], xs)
    with training_testlib.start() as session:
      want = session.run(want)[1][WORDS:]
    config = precision_config.mixed_precision_config(device="CPU")
    with tf.Session(config=config) as session:
      session.run(tf.global_variables_initializer())
      error = (
        np.abs(session.run(got)[1][WORDS:] - want).max() / np.abs(want).max()
      )
    self.assertBetween(error, 1e-5, 2e-3)

  def test_the_logits_never_exist_whole(self):
    xs = [variable(x, tf.float32) for x in (normal(2048, 16), normal(4096, 16))]
    gradients = tf.gradients(chunked(*xs, ids(2048), chunk_size=64)[0], xs)
    with training_testlib.start() as session:
      report = peak_memory.measure_peak_memory(session, gradients)
    self.assertLess(sum(report.peak_bytes.values()), 2048 * 4096 * 4 / 12)

  @parameterized.parameters((-100, 0.0), (WORDS, 0.0), (WORDS, 0.1))
  def test_a_label_out_of_range_fails_the_run(self, label, smoothing):
    table = variable(normal(WORDS, WIDTH))
    loss, _ = chunked(
      normal(3, WIDTH),
      table,
      [1, -7, label],
      [1, 0, 2],
      label_smoothing=smoothing,
    )
    gradients = tf.gradients(loss, table)
    with training_testlib.start() as session:
      for fetch in loss, gradients:
        with self.assertRaisesOpError(rf"no row of `table`.*\[{label}\]"):
          session.run(fetch)

  def test_transposed_labels_fail_the_run(self):
    labels = tf.placeholder(tf.int32, [None, None])
    loss, _ = chunked(normal(2, 3, WIDTH), normal(WORDS, WIDTH), labels)
    with tf.Session() as session, self.assertRaisesOpError("its last axis"):
      session.run(loss, {labels: ids(3, 2)})

  def test_a_second_derivative_fails_the_run(self):
    self.tied_model()
    loss, _ = tied(chunked, *self.xs, *self.batch)
    penalty = tf.nn.l2_loss(tf.gradients(loss, self.xs[1])[0])
    second = tf.gradients(penalty, self.xs[1])
    with training_testlib.start() as session:
      with self.assertRaisesOpError("no second derivative"):
        session.run(second)

  @parameterized.parameters(
    (dict(table=normal(WIDTH, WORDS)), "Transpose a dense"),
    (dict(table=normal(WIDTH)), "`table` must be floating, and of rank 2"),
    (dict(hidden=ids(3, 3, WIDTH)), "`hidden` must be floating"),
    (dict(labels=normal(3, 3)), "integer ids"),
    (dict(labels=ids(3, 3, 1)), "without its last axis"),
    (dict(weights=[1, 0, 1]), "of the rank of `labels`"),
    (dict(bias=normal(WIDTH)), "`bias` must be of the shape"),
    (dict(label_smoothing=1.5), "from 0 to 1"),
    (dict(chunk_size=0), "`chunk_size` must be"),
    (dict(training="yes"), "True or False"),
  )
  def test_bad_arguments(self, bad, message):
    good = dict(
      hidden=normal(3, 3, WIDTH), table=normal(WORDS, WIDTH), labels=ids(3, 3)
    )
    with self.assertRaisesRegex(ValueError, message):
      chunked(**{**good, **bad})


class TapeTest(training_testlib.TestCase):
  def setUp(self):
    super().setUp()
    if not tf.executing_eagerly():
      self.skipTest("It needs eager execution, which 1.15 has off.")
    self.xs = [variable(normal(n, WIDTH)) for n in (WORDS, WIDTH)]
    self.tokens, self.labels = (
      tf.constant(ids(3, 7)),
      tf.constant(ids(3, 7) - 1),
    )

  def loss(self, loss_fn, **options):
    return tied(loss_fn, *self.xs, self.tokens, self.labels, **options)[0]

  def step(self, loss, tape=tf.GradientTape):
    with tape() as recorded:
      value = loss()
    return [value, *dense(recorded.gradient(value, self.xs))]

  @parameterized.parameters(True, False)
  def test_eagerly_and_in_functions(self, training):
    def ours():
      return self.loss(chunked, chunk_size=4, training=training)

    def scaling():
      scale = loss_scale.FixedLossScale(8)
      return loss_scaling_gradient_tape.LossScaleGradientTape(scale)

    want = self.step(lambda: self.loss(plain))
    for got in (
      self.step(ours),
      tf.function(self.step)(ours),
      self.step(tf.function(ours)),
      self.step(tf.function(ours), scaling),
    ):
      for a, b in zip(got, want):
        self.assertAllClose(a, b, rtol=0, atol=1e-10)

  @parameterized.parameters(0.0, 0.1)
  def test_under_xla(self, smoothing):
    if RELEASE < (2, 8):
      self.skipTest("`jit_compile` needs TensorFlow 2.8.")

    @tf.function(jit_compile=True)
    def step(labels, weights):
      def loss():
        hidden = tf.gather(self.xs[0], self.tokens) @ self.xs[1]
        return loss_fn(hidden, self.xs[0], labels, weights, **options)[0]

      return self.step(loss)

    good = self.labels, self.labels >= 0
    loss_fn, options = plain, dict(label_smoothing=smoothing)
    want = step.python_function(*good)
    loss_fn, options["chunk_size"] = chunked, 4
    for a, b in zip(step(*good), want):
      self.assertAllClose(a, b, rtol=0, atol=1e-10)
    for value in step(self.labels, self.labels > -2):
      self.assertTrue(np.isnan(value).any())


if __name__ == "__main__":
  tf.test.main()
