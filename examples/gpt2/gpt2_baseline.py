"""Measures the memory that stock TensorFlow needs for one update of GPT-2.

    python -m examples.gpt2.gpt2_baseline MODEL TOKENS_PER_ROW

This program makes one Adam update on a single row, without tf-headroom, and
prints the peak memory of its process in MiB. `gpt2_tuning.py` runs it in a
separate process, so that each program has a peak of its own.
"""

import sys

import numpy as np
import tensorflow.compat.v1 as tf

from examples.gpt2 import gpt2_model
from examples.shared import memory_cap


def run_update(model: gpt2_model.Pretrained, length: int) -> None:
  """Makes one clipped Adam update on one row of `length` tokens."""
  ids = tf.placeholder(tf.int32, [1, length])
  gpt2 = gpt2_model.Gpt2(model)
  losses = tf.nn.sparse_softmax_cross_entropy_with_logits(
    labels=ids[0],
    logits=tf.matmul(
      gpt2.compute_hidden_states(ids), gpt2.token_embeddings, transpose_b=True
    ),
  )
  optimizer = tf.train.AdamOptimizer()
  gradients, variables = zip(
    *optimizer.compute_gradients(tf.reduce_mean(losses))
  )
  gradients, _ = tf.clip_by_global_norm(gradients, 1.0)
  train_op = optimizer.apply_gradients(zip(gradients, variables))
  with tf.Session() as session:
    session.run(tf.global_variables_initializer())
    session.run(train_op, {ids: [np.arange(length) % model.config.vocab_size]})


if __name__ == "__main__":
  if len(sys.argv) != 3:
    sys.exit(__doc__)
  tf.logging.set_verbosity(tf.logging.ERROR)
  with tf.Graph().as_default():
    run_update(gpt2_model.Pretrained(sys.argv[1]), int(sys.argv[2]))
  print(memory_cap.peak_mib())
