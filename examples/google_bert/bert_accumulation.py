"""Accumulates gradients for the unmodified `bert-tensorflow` package.

    python -m examples.google_bert.bert_accumulation

`create_optimizer` is the part to copy: it replaces
`bert.optimization.create_optimizer`. The rest of this file trains a tiny masked
language model twice, on batches of 32 and on 4 micro-batches of 8, and compares
the weights. Like the package, it needs TensorFlow 1.15. See docs/bert.md.
"""

import math
import sys
from typing import List, Sequence, Tuple

import numpy as np
import tensorflow.compat.v1 as tf

import tf_headroom as hr

try:
  from bert import modeling, optimization
except ImportError:
  modeling = optimization = None

IS_RUNNABLE = modeling is not None and tf.__version__.startswith("1.")
REQUIREMENTS = (
  "This example needs TensorFlow 1.15 and the package bert-tensorflow."
)
VOCAB_SIZE, LENGTH, MASK_ID = 24, 12, 0


def create_adam_weight_decay(
  init_lr: float, num_train_steps: int, num_warmup_steps: int
) -> tf.train.Optimizer:
  """Creates BERT's optimizer, with a linear warm-up and a linear decay."""
  step = tf.cast(tf.train.get_or_create_global_step(), tf.float32)
  warmup = step / max(num_warmup_steps, 1)
  decay = tf.maximum(1 - step / num_train_steps, 0.0)
  return optimization.AdamWeightDecayOptimizer(
    init_lr * tf.where(step < num_warmup_steps, warmup, decay),
    weight_decay_rate=0.01,
    exclude_from_weight_decay=["LayerNorm", "layer_norm", "bias"],
  )


def create_optimizer(
  loss: tf.Tensor,
  init_lr: float,
  num_train_steps: int,
  num_warmup_steps: int,
  accumulate: int,
) -> Tuple[tf.Operation, hr.AccumulatingOptimizer]:
  """Returns the train op and the accumulating optimizer.

  Args:
    loss: The mean loss of a micro-batch.
    init_lr: The learning rate, before warm-up and decay are applied.
    num_train_steps: The total number of updates, not of micro-batches.
    num_warmup_steps: The number of updates in the warm-up.
    accumulate: The number of micro-batches per update.
  """
  optimizer = hr.AccumulatingOptimizer(
    create_adam_weight_decay(init_lr, num_train_steps, num_warmup_steps),
    steps=accumulate,
    transform=hr.clip_by_global_norm(1.0),  # In place of BERT's own clip.
  )
  # `minimize` increments the global step, so BERT's own `global_step.assign` is
  # not needed.
  step = tf.train.get_or_create_global_step()
  return optimizer.minimize(loss, step), optimizer


def make_tiny_config() -> "modeling.BertConfig":
  return modeling.BertConfig(
    VOCAB_SIZE,
    hidden_size=16,
    num_hidden_layers=1,
    num_attention_heads=2,
    intermediate_size=32,
    max_position_embeddings=LENGTH,
    hidden_dropout_prob=0.0,  # Two runs would draw different dropout masks.
    attention_probs_dropout_prob=0.0,
  )


def build_masked_lm() -> Tuple[Tuple[tf.Tensor, tf.Tensor], tf.Tensor]:
  """Returns the placeholders, and the mean loss of the masked tokens."""
  ids = tf.placeholder(tf.int32, [None, LENGTH])
  is_masked = tf.placeholder(tf.bool, [None, LENGTH])
  inputs = tf.where(is_masked, tf.fill(tf.shape(ids), MASK_ID), ids)
  model = modeling.BertModel(
    make_tiny_config(), is_training=True, input_ids=inputs
  )
  logits = tf.layers.dense(model.get_sequence_output(), VOCAB_SIZE)
  weights = tf.cast(is_masked, tf.float32)
  loss = tf.losses.sparse_softmax_cross_entropy(ids, logits, weights)
  return (ids, is_masked), loss


def pretraining_terms(batch: Sequence[tf.Tensor]) -> Tuple[tf.Tensor, ...]:
  """Returns the per-example terms of BERT's pretraining loss.

  The terms are the summed loss of the masked tokens, the number of masked
  tokens, and the loss of next-sentence prediction.
  """
  ids, is_masked, is_next = batch
  inputs = tf.where(is_masked, tf.fill(tf.shape(ids), MASK_ID), ids)
  model = modeling.BertModel(
    make_tiny_config(), is_training=True, input_ids=inputs
  )
  weights = tf.cast(is_masked, tf.float32)
  token_losses = tf.nn.sparse_softmax_cross_entropy_with_logits(
    labels=ids, logits=tf.layers.dense(model.get_sequence_output(), VOCAB_SIZE)
  )
  next_sentence_losses = tf.nn.sparse_softmax_cross_entropy_with_logits(
    labels=is_next, logits=tf.layers.dense(model.get_pooled_output(), 2)
  )
  return (
    tf.reduce_sum(token_losses * weights, 1),
    tf.reduce_sum(weights, 1),
    next_sentence_losses,
  )


def pretraining_loss(terms: Sequence[tf.Tensor]) -> tf.Tensor:
  """Reduces `pretraining_terms` to the loss of the whole batch.

  The loss adds a mean over tokens to a mean over examples. A window has one
  divisor and refuses that, so this loss needs `hr.microbatch_gradients`.
  """
  token_losses, counts, next_sentence_losses = terms
  masked_lm_loss = tf.reduce_sum(token_losses) / (tf.reduce_sum(counts) + 1e-5)
  return masked_lm_loss + tf.reduce_mean(next_sentence_losses)


def make_examples(count: int) -> Tuple[np.ndarray, np.ndarray]:
  """Returns rows of consecutive token ids, and which positions to mask."""
  random = np.random.RandomState(0)
  starts = random.randint(VOCAB_SIZE, size=[count, 1])
  ids = 1 + (starts + np.arange(LENGTH)) % (VOCAB_SIZE - 1)
  return ids, random.uniform(size=ids.shape) < 0.3


def train(
  data: Sequence[np.ndarray], batch_size: int, accumulate: int
) -> List[np.ndarray]:
  """Makes one pass over `data`, and returns the weights."""
  with tf.Graph().as_default(), tf.Session() as session:
    tf.set_random_seed(0)
    inputs, loss = build_masked_lm()
    updates = math.ceil(len(data[0]) / (batch_size * accumulate))
    train_op, optimizer = create_optimizer(loss, 1e-3, updates, 1, accumulate)
    flush = optimizer.flush()
    session.run(tf.global_variables_initializer())
    for i in range(0, len(data[0]), batch_size):
      session.run(train_op, {inputs: [x[i : i + batch_size] for x in data]})
    session.run(flush)  # Applies the last batch, which may be incomplete.
    step = session.run(tf.train.get_global_step())
    print(f"{accumulate} x {batch_size}: {step} updates")
    return session.run(tf.trainable_variables())


def main() -> None:
  if not IS_RUNNABLE:
    sys.exit(REQUIREMENTS)
  tf.logging.set_verbosity(tf.logging.ERROR)
  data = make_examples(10 * 32 + 16)
  pairs = zip(train(data, 32, accumulate=1), train(data, 8, accumulate=4))
  difference = max(np.abs(whole - parts).max() for whole, parts in pairs)
  print(f"Largest difference in a weight: {difference:.1e}")


if __name__ == "__main__":
  main()
