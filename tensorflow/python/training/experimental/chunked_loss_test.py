"""The chunked loss, against NumPy and the loss of the whole logits."""

from absl.testing import parameterized
import numpy as np
import tensorflow.compat.v1 as tf

from ._src.testing import chunked_loss_testlib, training_testlib
from ._src.testing.chunked_loss_testlib import (
  VOCAB_SIZE,
  WIDTH,
  ids,
  normal,
  plain,
  variable,
)
from .chunked_loss import chunked_softmax_cross_entropy as chunked


class ChunkedLossTest(chunked_loss_testlib.TestCase):
  def test_the_loss_is_numpys(self):
    hidden, table, labels = normal(9, WIDTH), normal(VOCAB_SIZE, WIDTH), ids(9)
    logits = hidden @ table.T
    losses = np.log(np.exp(logits).sum(1)) - logits[np.arange(9), labels]
    want = tf.constant(losses.mean()), tf.constant(9.0)
    self.assertAlike(chunked(hidden, table, labels, chunk_size=4), want)

  @parameterized.parameters(
    ([], 3, True, {}),
    ([7], 1, True, {}),
    ([7], 100, True, dict(label_smoothing=0.1)),
    ([3, 4], 4, False, {}),
    ([3, 4], 5, True, dict(label_smoothing=1.0)),
    ([2, 3, 5], 7, False, dict(label_smoothing=0.2)),
    ([7], 3, True, dict(logit_softcap=2)),
    ([7], 3, True, dict(z_loss=0.3, reduction="sum")),
    ([3, 4], 5, True, dict(reduction="none")),
    (
      [3, 4],
      5,
      False,
      dict(
        logit_softcap=1.5, z_loss=0.1, label_smoothing=0.2, reduction="none"
      ),
    ),
  )
  def test_loss_and_gradients(self, leading, chunk_size, training, options):
    hidden, table, weights, bias = xs = [
      variable(normal(*shape, seed=seed))
      for seed, shape in enumerate(
        [[*leading, WIDTH], [VOCAB_SIZE, WIDTH], leading, [VOCAB_SIZE]]
      )
    ]
    labels = tf.placeholder(tf.int32, [None] * len(leading))
    unsized = tf.placeholder_with_default(hidden, [*labels.shape, WIDTH])
    inputs = unsized, table, labels, tf.exp(weights)
    options = dict(options, bias=bias)
    ours = chunked(*inputs, chunk_size=chunk_size, training=training, **options)
    both = [
      [loss, total, *tf.gradients(3 * tf.sin(loss) + total, xs)]
      for loss, total in (ours, plain(*inputs, **options))
    ]
    self.assertAlike(*both, {labels: ids(*leading)})

  def test_a_z_loss_with_a_word_that_the_bias_rules_out(self):
    random = np.random.RandomState(0)
    hidden, table = (tf.constant(random.randn(n, 3)) for n in (4, 6))
    bias = tf.constant([-np.inf, 0, 0, 0, 0, 0], tf.float64)
    labels = np.array([1, -100, 3, 5])
    losses = [
      chunked(
        hidden, table[n:], labels - n, labels > 0, bias=bias[n:], z_loss=0.1
      )[0]
      for n in (0, 1)
    ]
    with tf.Session() as session:
      self.assertAllClose(
        *session.run([[x, *tf.gradients(x, [hidden, table])] for x in losses])
      )

  def test_weights_that_cancel_have_a_sum_and_no_mean(self):
    table = variable(np.zeros([2, 1]))
    inputs = np.ones([2, 1]), table, [0, 1], [1, -1]
    total, mean = (chunked(*inputs, reduction=x)[0] for x in ("sum", "mean"))
    with training_testlib.start() as session:
      self.assertAllClose(
        session.run(tf.gradients(total, table)), [[[-1], [1]]]
      )
      for fetch in mean, tf.gradients(mean, table):
        with self.assertRaisesOpError("cancel.*`reduction` to sum"):
          session.run(fetch)

  def test_two_losses_and_two_runs_share_no_sum(self):
    table = variable(normal(VOCAB_SIZE, WIDTH))
    hidden = tf.constant(normal(9, WIDTH, seed=1))
    ours, theirs = (
      [tf.gradients(f(hidden, table, ids(9, seed=s))[0], table) for s in (0, 1)]
      for f in (chunked, plain)
    )
    with training_testlib.start() as session:
      for _ in range(2):
        self.assertAllClose(*session.run([ours, theirs]), atol=1e-12)

  @parameterized.parameters(0, 3)
  def test_no_weight_gives_zeros(self, tokens):
    xs = variable(normal(tokens, WIDTH)), variable(normal(VOCAB_SIZE, WIDTH))
    loss, weight = chunked(*xs, np.full(tokens, -1), 0)
    fetches = [loss, weight, *tf.gradients(loss, xs)]
    with training_testlib.start() as session:
      for value in session.run(fetches):
        self.assertAllEqual(value, np.zeros_like(value))

  @parameterized.parameters((-100, 0.0), (VOCAB_SIZE, 0.0), (VOCAB_SIZE, 0.1))
  def test_a_label_out_of_range_fails_the_run(self, label, smoothing):
    table = variable(normal(VOCAB_SIZE, WIDTH))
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
    loss, _ = chunked(normal(2, 3, WIDTH), normal(VOCAB_SIZE, WIDTH), labels)
    with tf.Session() as session, self.assertRaisesOpError("its last axis"):
      session.run(loss, {labels: ids(3, 2)})

  @parameterized.parameters(
    (dict(table=normal(WIDTH, VOCAB_SIZE)), "Transpose a dense"),
    (dict(table=normal(WIDTH)), "`table` must be floating, and of rank 2"),
    (dict(hidden=ids(3, 3, WIDTH)), "`hidden` must be floating"),
    (dict(labels=normal(3, 3)), "integer ids"),
    (dict(labels=ids(3, 3, 1)), "without its last axis"),
    (dict(weights=[1, 0, 1]), "of the rank of `labels`"),
    (dict(bias=normal(WIDTH)), "`bias` must be of the shape"),
    (dict(label_smoothing=1.5), "from 0 to 1"),
    (dict(logit_softcap=0), "above 0"),
    (dict(z_loss=-1), "of at least 0"),
    (dict(reduction="max"), "`reduction` must be"),
    (dict(chunk_size=0), "`chunk_size` must be"),
    (dict(training="yes"), "True or False"),
  )
  def test_bad_arguments(self, bad, message):
    good = dict(
      hidden=normal(3, 3, WIDTH),
      table=normal(VOCAB_SIZE, WIDTH),
      labels=ids(3, 3),
    )
    with self.assertRaisesRegex(ValueError, message):
      chunked(**{**good, **bad})


if __name__ == "__main__":
  tf.test.main()
