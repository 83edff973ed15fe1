"""The chunked loss in whole models, with other features, and at large sizes."""

from unittest import mock

from absl.testing import parameterized
import numpy as np
import tensorflow.compat.v1 as tf

from .. import (
  accumulating_optimizer,
  accumulation_check,
  loss_scale,
  loss_scaling_gradient_tape,
  microbatch,
  peak_memory,
  precision_config,
  recompute,
)
from .._src.microbatching import accumulators
from .._src.testing import (
  chunked_loss_testlib,
  recompute_testlib,
  training_testlib,
)
from .._src.testing.chunked_loss_testlib import (
  VOCAB_SIZE,
  WIDTH,
  ids,
  normal,
  plain,
  variable,
)
from ..chunked_loss import chunked_softmax_cross_entropy as chunked

RELEASE = tuple(map(int, tf.__version__.split(".")[:2]))


def few_blocks():
  """Shrinks graphs. The table keeps a full, a short and an empty block."""
  return mock.patch.object(accumulators, "_NUM_BLOCKS", 3)


def tied(loss_fn, table, kernel, tokens, labels, **options):
  """A model that looks its inputs up in the table of its logits."""
  hidden = tf.gather(table, tokens)
  for _ in range(4):
    hidden = tf.tanh(tf.tensordot(hidden, kernel, 1))
  return loss_fn(hidden, table, labels, labels >= 0, **options)


def dense(gradients):
  return [tf.convert_to_tensor(g) for g in gradients]


class TiedModelTest(chunked_loss_testlib.TestCase):
  def setUp(self):
    super().setUp()
    self.enter(few_blocks())

  def tied_model(self):
    self.xs = [
      variable(normal(VOCAB_SIZE, WIDTH), tf.float64),
      variable(normal(WIDTH, WIDTH, seed=1), tf.float64),
    ]
    labels = np.where(ids(6, 7, seed=2) < 4, -100, ids(6, 7, seed=1))
    self.batch = tf.constant(ids(6, 7)), tf.constant(labels)
    loss, weight = tied(plain, *self.xs, *self.batch)
    return [loss, *dense(tf.gradients(loss, self.xs)), weight]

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
        for w in (None, weight, tf.size(batch[0]))
      ]
    self.assertEqual(verdicts, [True, True, False])

  @parameterized.parameters("sum", "none")
  def test_other_reductions_in_micro_batches_and_in_a_window(self, reduction):
    self.tied_model()
    options = dict(reduction=reduction, logit_softcap=2.0, z_loss=0.1)

    def loss_of(loss_fn, batch):
      loss, _ = tied(loss_fn, *self.xs, *batch, **options)
      if reduction == "sum":
        return loss
      return tf.reduce_mean(tf.nn.softplus(tf.reduce_sum(loss, 1) - 9))

    want = dense(tf.gradients(loss_of(plain, self.batch), self.xs))
    _, pairs, _ = microbatch.microbatch_gradients(
      lambda batch: loss_of(chunked, batch), self.batch, 2, var_list=self.xs
    )
    self.assertAlike(dense(g for g, _ in pairs), want)
    batch = [tf.placeholder(tf.int64, [None, 7]) for _ in range(2)]
    loss = loss_of(chunked, batch)
    with training_testlib.start() as session:
      report = accumulation_check.check_accumulation(
        session,
        loss,
        zip(tf.gradients(loss, self.xs), self.xs),
        dict(zip(batch, session.run(self.batch))),
        reduction="sum" if reduction == "sum" else "auto",
      )
    self.assertStartsWith(str(report), "Exact: the graph shows")

  def test_a_second_derivative_fails_the_run(self):
    self.tied_model()
    loss, _ = tied(chunked, *self.xs, *self.batch)
    penalty = tf.nn.l2_loss(tf.gradients(loss, self.xs[1])[0])
    second = tf.gradients(penalty, self.xs[1])
    with training_testlib.start() as session:
      with self.assertRaisesOpError("no second derivative"):
        session.run(second)


class StaticSizeTest(chunked_loss_testlib.TestCase):
  @parameterized.parameters(3, 8, WIDTH)
  def test_a_batch_as_long_as_an_axis_of_the_tables_sum(self, size):
    """Micro-batches must not share the buffer to which they add in place."""
    self.enter(few_blocks())
    table = variable(normal(VOCAB_SIZE, WIDTH))
    batch = tf.constant(normal(size, 2, WIDTH)), tf.constant(ids(size, 2))
    _, [(got, _)], _ = microbatch.microbatch_gradients(
      lambda part: chunked(part[0], table, part[1])[0], batch, 2
    )
    want = tf.gradients(plain(batch[0], table, batch[1])[0], table)[0]
    self.assertAlike(got, want)


class LargeVocabularyTest(chunked_loss_testlib.TestCase):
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
      want = session.run(want)[1][VOCAB_SIZE:]
    config = precision_config.mixed_precision_config(device="CPU")
    with tf.Session(config=config) as session:
      session.run(tf.global_variables_initializer())
      error = (
        np.abs(session.run(got)[1][VOCAB_SIZE:] - want).max()
        / np.abs(want).max()
      )
    self.assertBetween(error, 1e-5, 2e-3)

  def test_the_logits_never_exist_whole(self):
    xs = [variable(x, tf.float32) for x in (normal(2048, 16), normal(4096, 16))]
    gradients = tf.gradients(chunked(*xs, ids(2048), chunk_size=64)[0], xs)
    with training_testlib.start() as session:
      report = peak_memory.measure_peak_memory(session, gradients)
    self.assertLess(sum(report.peak_bytes.values()), 2048 * 4096 * 4 / 12)

  @parameterized.product(v2=[False, True], in_function=[False, True])
  def test_a_frozen_table_has_no_buffer(self, v2, in_function):
    if in_function and training_testlib.IS_TF1:
      self.skipTest("1.15 prunes no loop in a function.")
    self.enter(training_testlib.graph(True, v2))
    hidden, table = (tf.Variable(tf.ones([n, 512])) for n in (32, 4096))

    def differentiate():
      loss, _ = chunked(hidden, table, ids(32), chunk_size=16)
      return tf.gradients(loss, hidden)

    gradients = (tf.function(differentiate) if in_function else differentiate)()
    with training_testlib.start() as session:
      report = peak_memory.measure_peak_memory(session, gradients)
    self.assertBetween(sum(report.peak_bytes.values()), 2**18, 2**20)


class TapeTest(training_testlib.TestCase):
  def setUp(self):
    super().setUp()
    if not tf.executing_eagerly():
      self.skipTest("It needs eager execution, which 1.15 has off.")
    self.enter(few_blocks())
    self.xs = [variable(normal(n, WIDTH)) for n in (VOCAB_SIZE, WIDTH)]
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

  def test_eager_code_makes_no_gradient_for_a_frozen_table(self):
    table = tf.Variable(self.xs[0], trainable=False)

    def loss(loss_fn):
      hidden = tf.gather(self.xs[0], self.tokens) @ self.xs[1]
      return loss_fn(hidden, table, self.tokens)[0]

    with mock.patch.object(accumulators, "MatmulSum", None):
      got = self.step(lambda: loss(chunked))
    for a, b in zip(got, self.step(lambda: loss(plain))):
      self.assertAllClose(a, b, rtol=0, atol=1e-10)

  @parameterized.parameters(
    {"extra": {}},
    {"extra": dict(label_smoothing=0.1)},
    {"extra": dict(logit_softcap=2.0, z_loss=0.1, reduction="none")},
  )
  def test_under_xla(self, extra):
    if RELEASE < (2, 8):
      self.skipTest("`jit_compile` needs TensorFlow 2.8.")

    @tf.function(jit_compile=True)
    def step(labels, weights):
      def loss():
        hidden = tf.gather(self.xs[0], self.tokens) @ self.xs[1]
        return loss_fn(hidden, self.xs[0], labels, weights, **options)[0]

      return self.step(loss)

    good = self.labels, self.labels >= 0
    loss_fn, options = plain, dict(extra)
    want = step.python_function(*good)
    loss_fn, options["chunk_size"] = chunked, 4
    for a, b in zip(step(*good), want):
      self.assertAllClose(a, b, rtol=0, atol=1e-10)
    for value in step(self.labels, self.labels > -2):
      self.assertTrue(np.isnan(value).any())


if __name__ == "__main__":
  tf.test.main()
