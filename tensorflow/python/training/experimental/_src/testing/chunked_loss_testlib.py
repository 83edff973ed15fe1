"""The loss of the whole logits, as the oracle of the chunked loss."""

import numpy as np
import tensorflow.compat.v1 as tf

from . import training_testlib

VOCAB_SIZE, WIDTH = 11, 5


def normal(*shape, seed=0):
  return np.random.RandomState(seed).normal(size=shape)


def ids(*shape, vocab_size=VOCAB_SIZE, seed=0):
  return np.random.RandomState(seed).randint(vocab_size, size=shape)


def plain(
  hidden,
  table,
  labels,
  weights=1.0,
  bias=0.0,
  label_smoothing=0.0,
  logit_softcap=None,
  z_loss=0.0,
  reduction="mean",
):
  logits = tf.tensordot(hidden, table, [[-1], [1]]) + bias
  if logit_softcap:
    logits = logit_softcap * tf.tanh(logits / logit_softcap)
  vocab_size = int(table.shape[0])
  targets = tf.one_hot(labels, vocab_size, dtype=logits.dtype)
  targets = targets * (1 - label_smoothing) + label_smoothing / vocab_size
  losses = -tf.reduce_sum(targets * tf.nn.log_softmax(logits), -1)
  losses += z_loss * tf.reduce_logsumexp(logits, -1) ** 2
  weights = tf.cast(weights, logits.dtype) * tf.ones_like(losses)
  total = tf.reduce_sum(weights)
  if reduction == "none":
    return losses * weights, total
  loss = tf.reduce_sum(losses * weights)
  return loss / total if reduction == "mean" else loss, total


def variable(value, dtype=tf.float64):
  return tf.Variable(value, dtype=dtype)


class TestCase(training_testlib.TestCase):
  def setUp(self):
    super().setUp()
    self.enter(training_testlib.graph())

  def assertAlike(self, ours, theirs, feed=None, tolerance=1e-10, **config):
    with training_testlib.start(**config) as session:
      got, want = session.run([ours, theirs], feed)
    for a, b in zip(tf.nest.flatten(got), tf.nest.flatten(want)):
      self.assertGreater(np.abs(b).max(), 0)
      self.assertAllClose(a, b, rtol=0, atol=tolerance * np.abs(b).max())
