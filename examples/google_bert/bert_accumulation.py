"""Accumulates gradients for the unmodified `bert-tensorflow` package.

    python -m examples.google_bert.bert_accumulation

`create_optimizer` is the part to copy: it takes the place of
`bert.optimization.create_optimizer`. The rest trains a tiny BERT to fill in
masked tokens, as 1 x 32 and as 4 x 8, and compares the weights. It needs
TensorFlow 1.15, as the package does. See docs/bert.md.
"""

import sys

import numpy as np
import tensorflow.compat.v1 as tf

import tf_headroom as hr

try:
  from bert import modeling, optimization
except ImportError:
  modeling = optimization = None

IS_RUNNABLE = modeling is not None and tf.__version__.startswith("1.")
NEEDS = "This needs TensorFlow 1.15 and the package bert-tensorflow."
VOCABULARY, LENGTH, MASK = 24, 12, 0


def adam_weight_decay(init_lr, num_train_steps, num_warmup_steps):
  """BERT's optimizer, with a linear warm-up and then a linear decay."""
  step = tf.cast(tf.train.get_or_create_global_step(), tf.float32)
  rising = step / max(num_warmup_steps, 1)
  falling = tf.maximum(1 - step / num_train_steps, 0.0)
  return optimization.AdamWeightDecayOptimizer(
    init_lr * tf.where(step < num_warmup_steps, rising, falling),
    weight_decay_rate=0.01,
    exclude_from_weight_decay=["LayerNorm", "layer_norm", "bias"],
  )


def create_optimizer(
  loss, init_lr, num_train_steps, num_warmup_steps, accumulate, weight=None
):
  """Returns the train op and the optimizer. Both step counts are of updates."""
  optimizer = hr.AccumulatingOptimizer(
    adam_weight_decay(init_lr, num_train_steps, num_warmup_steps),
    steps=accumulate,
    transform=hr.clip_by_global_norm(1.0),  # In place of BERT's own clip.
  )
  # This also moves the global step, so BERT's `global_step.assign` goes.
  step = tf.train.get_or_create_global_step()
  return optimizer.minimize(loss, step, weight=weight), optimizer


def tiny_config():
  return modeling.BertConfig(
    VOCABULARY,
    hidden_size=16,
    num_hidden_layers=1,
    num_attention_heads=2,
    intermediate_size=32,
    max_position_embeddings=LENGTH,
    hidden_dropout_prob=0.0,  # Two runs would draw different dropout masks.
    attention_probs_dropout_prob=0.0,
  )


def masked_language_model():
  """Returns two placeholders, the mean loss, and how many tokens it is over."""
  ids = tf.placeholder(tf.int32, [None, LENGTH])
  is_masked = tf.placeholder(tf.bool, [None, LENGTH])
  inputs = tf.where(is_masked, tf.fill(tf.shape(ids), MASK), ids)
  model = modeling.BertModel(tiny_config(), is_training=True, input_ids=inputs)
  logits = tf.layers.dense(model.get_sequence_output(), VOCABULARY)
  weights = tf.cast(is_masked, tf.float32)
  loss = tf.losses.sparse_softmax_cross_entropy(ids, logits, weights)
  return (ids, is_masked), loss, tf.reduce_sum(weights)


def pretraining_terms(batch):
  """Per example: its masked tokens' loss and count, and its pair's loss."""
  ids, is_masked, is_next = batch
  inputs = tf.where(is_masked, tf.fill(tf.shape(ids), MASK), ids)
  model = modeling.BertModel(tiny_config(), is_training=True, input_ids=inputs)
  weights = tf.cast(is_masked, tf.float32)
  of_tokens = tf.nn.sparse_softmax_cross_entropy_with_logits(
    labels=ids, logits=tf.layers.dense(model.get_sequence_output(), VOCABULARY)
  )
  of_pairs = tf.nn.sparse_softmax_cross_entropy_with_logits(
    labels=is_next, logits=tf.layers.dense(model.get_pooled_output(), 2)
  )
  return (
    tf.reduce_sum(of_tokens * weights, 1),
    tf.reduce_sum(weights, 1),
    of_pairs,
  )


def pretraining_loss(terms):
  """Two means, each with a divisor of its own, for `hr.two_pass_gradients`."""
  of_tokens, counts, of_pairs = terms
  by_token = tf.reduce_sum(of_tokens) / (tf.reduce_sum(counts) + 1e-5)
  return by_token + tf.reduce_mean(of_pairs)


def examples(count):
  """Runs of consecutive tokens, and which of them to mask."""
  random = np.random.RandomState(0)
  starts = random.randint(VOCABULARY, size=[count, 1])
  ids = 1 + (starts + np.arange(LENGTH)) % (VOCABULARY - 1)
  return ids, random.uniform(size=ids.shape) < 0.3


def train(data, batch_size, accumulate):
  """Makes one pass over `data`, and returns the weights."""
  with tf.Graph().as_default(), tf.Session() as session:
    tf.set_random_seed(0)
    inputs, loss, masked = masked_language_model()
    updates = -(-len(data[0]) // (batch_size * accumulate))
    train_op, optimizer = create_optimizer(
      loss, 1e-3, updates, 1, accumulate, weight=masked
    )
    flush = optimizer.flush()
    session.run(tf.global_variables_initializer())
    for i in range(0, len(data[0]), batch_size):
      session.run(train_op, {inputs: [x[i : i + batch_size] for x in data]})
    session.run(flush)  # The last examples may not fill a window.
    step = session.run(tf.train.get_global_step())
    print(f"{accumulate} x {batch_size}: {step} updates")
    return session.run(tf.trainable_variables())


def main():
  if not IS_RUNNABLE:
    sys.exit(NEEDS)
  tf.logging.set_verbosity(tf.logging.ERROR)
  data = examples(10 * 32 + 16)
  pairs = zip(train(data, 32, accumulate=1), train(data, 8, accumulate=4))
  difference = max(np.abs(whole - parts).max() for whole, parts in pairs)
  print(f"Largest difference in a weight: {difference:.1e}")


if __name__ == "__main__":
  main()
