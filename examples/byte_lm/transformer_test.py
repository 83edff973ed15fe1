"""Tests that a packed transformer trains as the padded one does."""

import numpy as np
import tensorflow.compat.v1 as tf

from examples.byte_lm import transformer
import tf_headroom as hr

LENGTH = 16
LINES = [
  "To be,",
  "or",
  "not to be: that is the question.",
  "é",
  "Whether",
  "x",
]


def _run_one_update(packed, rows, weights=None):
  """Makes one update on all of `LINES`, in two micro-batches if `packed`.

  Returns the mean loss, each micro-batch's token count, and the weights before
  and after the update.
  """
  with tf.Graph().as_default(), tf.Session() as session:
    data, feed = transformer.make_dataset(LINES, LENGTH)
    data = transformer.batch_sequences(data, LENGTH, rows, packed)
    iterator = tf.data.make_initializable_iterator(data)
    loss, tokens = transformer.compute_loss(iterator.get_next(), 64, 2)
    variables = tf.trainable_variables()
    optimizer = tf.train.GradientDescentOptimizer(1.0)
    if packed:
      optimizer = hr.AccumulatingOptimizer(optimizer, steps=2)
      train_op = optimizer.minimize(loss)
    else:
      # The bare optimizer must not move a weight that is still being read.
      train_op = optimizer.minimize(loss, gate_gradients=optimizer.GATE_GRAPH)
    session.run(tf.global_variables_initializer())
    if weights:
      session.run([v.assign(w) for v, w in zip(variables, weights)])
    before = session.run(variables)
    session.run(iterator.initializer, feed)
    steps = 2 if packed else 1
    runs = [session.run([loss, tokens, train_op]) for _ in range(steps)]
    losses, counts, _ = zip(*runs)
    mean = np.average(losses, weights=counts)
    return mean, counts, before, session.run(variables)


class TransformerTest(tf.test.TestCase):
  def test_packed_micro_batches_give_the_padded_loss_and_gradients(self):
    loss, (count,), start, expected = _run_one_update(packed=False, rows=8)
    self.assertEqual(count, len("".join(LINES).encode()) + len(LINES))
    packed_loss, counts, _, actual = _run_one_update(
      packed=True, rows=2, weights=start
    )
    self.assertEqual(sum(counts), count)
    self.assertNotEqual(*counts)
    self.assertAllClose(packed_loss, loss, rtol=1e-6)
    for first, got, wanted in zip(start, actual, expected):
      self.assertAllClose(first - got, first - wanted, rtol=1e-4, atol=1e-6)
    self.assertGreater(np.abs(start[0] - expected[0]).max(), 1e-2)

  def test_labels_are_the_next_bytes(self):
    with tf.Graph().as_default(), tf.Session() as session:
      data, feed = transformer.make_dataset(["abcd", "e"], 3)
      iterator = tf.data.make_initializable_iterator(data)
      element = iterator.get_next()
      session.run(iterator.initializer, feed)
      for tokens, labels in (
        (b"\nab", b"abc"),
        (b"cd", b"d\n"),
        (b"\ne", b"e\n"),
      ):
        got = session.run(element)
        self.assertAllEqual(got["tokens"], list(tokens))
        self.assertAllEqual(got["labels"], list(labels))


if __name__ == "__main__":
  tf.test.main()
