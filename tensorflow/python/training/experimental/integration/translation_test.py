"""A sequence-to-sequence model in a window, with no `weight`.

Each micro-batch is padded to its own longest sentence, as an input pipeline
pads it.
"""

import importlib
import unittest

from absl.testing import parameterized
import numpy as np
import tensorflow.compat.v1 as tf

from .._src.testing import training_testlib as lib
from .._src.testing import window_testlib
from ..accumulating_optimizer import AccumulatingOptimizer

SOURCES = window_testlib.make_arrays([5, 2, 3, 4, 1, 5, 2, 2, 3])["ids"]
TARGETS = window_testlib.make_arrays([2, 5, 3, 1, 4, 2, 4, 1, 3])["ids"]


def import_seq2seq():
  return importlib.import_module("tensorflow.contrib.seq2seq")


def embed(ids, name):
  return tf.gather(tf.get_variable(name, [7, 4]), ids)


def count_tokens(ids):
  return tf.count_nonzero(ids, 1, dtype=tf.int32)


def run_lstm(ids, name, state=None):
  cell = tf.nn.rnn_cell.LSTMCell(4, name=name)
  return tf.nn.dynamic_rnn(
    cell, embed(ids, name), count_tokens(ids), state, tf.float32
  )


def mean_over_tokens(source, target):
  outputs, _ = run_lstm(target, "decoder", run_lstm(source, "encoder")[1])
  mask = tf.cast(target > 0, tf.float32)
  return import_seq2seq().sequence_loss(
    tf.layers.dense(outputs, 7), target, mask
  )


def attention_and_a_mean_over_sentences(source, target):
  seq2seq, size = import_seq2seq(), tf.shape(source)[0]
  memory, _ = run_lstm(source, "encoder")
  attention = seq2seq.LuongAttention(4, memory, count_tokens(source))
  cell = seq2seq.AttentionWrapper(tf.nn.rnn_cell.GRUCell(4), attention)
  helper = seq2seq.TrainingHelper(embed(target, "target"), count_tokens(target))
  decoder = seq2seq.BasicDecoder(
    cell, helper, cell.zero_state(size, tf.float32)
  )
  logits = tf.layers.dense(seq2seq.dynamic_decode(decoder)[0].rnn_output, 7)
  losses = tf.nn.sparse_softmax_cross_entropy_with_logits(
    labels=target, logits=logits
  )
  total = tf.reduce_sum(losses * tf.cast(target > 0, tf.float32))
  return total / tf.cast(size, tf.float32)


def train(model, opt, sizes):
  """Returns the weights before and after two passes over the sentences."""
  with lib.graph(False, False):
    tf.set_random_seed(0)
    inputs = [tf.placeholder(tf.int32, [None, None]) for _ in range(2)]
    train_op = opt.minimize(model(*inputs), gate_gradients=opt.GATE_GRAPH)
    with window_testlib.start() as session:
      start = session.run(tf.trainable_variables())
      for rows in np.split(np.arange(9), np.cumsum(sizes)[:-1]) * 2:
        batch = [x[rows][:, x[rows].any(0)] for x in (SOURCES, TARGETS)]
        session.run(train_op, dict(zip(inputs, batch)))
      return start, session.run(tf.trainable_variables())


@unittest.skipUnless(lib.IS_TF1, "contrib's seq2seq ends with 1.15.")
class TranslationTest(lib.TestCase):
  @parameterized.parameters(
    mean_over_tokens, attention_and_a_mean_over_sentences
  )
  def test_uneven_micro_batches_give_the_large_batchs_weights(self, model):
    start, want = train(model, lib.SGD(1.0), [9])
    _, got = train(model, AccumulatingOptimizer(lib.SGD(1.0), 3), [4, 2, 3])
    self.assertGreater(
      max(np.abs(a - b).max() for a, b in zip(start, want)), 0.1
    )
    self.assertAllClose(got, want, 0, 1e-5)


if __name__ == "__main__":
  tf.test.main()
