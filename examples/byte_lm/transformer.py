"""A small causal transformer over bytes, and its padded or packed rows."""

import numpy as np
import tensorflow.compat.v1 as tf

import tf_headroom as hr

VOCABULARY = 256
HEAD_WIDTH = 32


def sequences(lines, max_length, shuffle=False):
  """Returns a dataset of `tokens` and `labels`, and its initializer's feed.

  The labels are a line's UTF-8 bytes and its newline, and each token is the
  byte before. A long line is cut into chunks of `max_length`.
  """
  text = np.frombuffer("\n".join(["", *lines, ""]).encode(), np.uint8)
  newlines = np.flatnonzero(text == ord("\n"))
  spans = [
    (start, min(start + max_length, end))
    for first, end in zip(newlines, newlines[1:])
    for start in range(first, end, max_length)
  ]
  # Fed, since a constant would be copied into every saved graph.
  text_in = tf.placeholder(tf.uint8, [None])
  spans_in = tf.placeholder(tf.int64, [None, 2])

  def cut(span):
    chunk = tf.cast(text_in[span[0] : span[1] + 1], tf.int32)
    return {"tokens": chunk[:-1], "labels": chunk[1:]}

  data = tf.data.Dataset.from_tensor_slices(spans_in)
  if shuffle:
    data = data.shuffle(len(spans), seed=0).repeat()
  return data.map(cut), {text_in: text, spans_in: np.array(spans)}


def batches(data, max_length, rows, packed):
  """Batches `rows` rows of `max_length`, packed or with one sequence each."""
  if packed:
    return data.apply(hr.pack_sequences(max_length)).batch(rows)

  def one_segment(fields):
    ones = tf.ones_like(fields["tokens"])
    return dict(fields, positions=tf.range(tf.size(ones)), segment_ids=ones)

  data = data.map(one_segment)
  shapes = {key: [max_length] for key in data.element_spec}
  return data.padded_batch(rows, shapes)


def loss_and_tokens(batch, width, layers):
  """Returns the mean loss per real token, in nats, and the count of those."""
  length = int(batch["tokens"].shape[1])
  initializer = tf.random_normal_initializer(stddev=0.05)
  with tf.variable_scope("model", initializer=initializer, use_resource=True):
    x = _embed("tokens", batch["tokens"], VOCABULARY, width)
    x += _embed("positions", batch["positions"], length, width)
    allowed = hr.packed_attention_mask(batch["segment_ids"])
    # float16 can hold this bias, and its exponential is exactly 0.
    bias = -1e4 * tf.cast(~allowed, tf.float32)[:, None]
    for layer in range(layers):
      with tf.variable_scope(f"layer_{layer}"):
        x += _attend(_normalize("attention_norm", x), bias, length)
        hidden = _dense("expand", _normalize("dense_norm", x), 4 * width)
        x += _dense("contract", tf.nn.relu(hidden), width)
    logits = _dense("logits", _normalize("final_norm", x), VOCABULARY)
  losses = tf.nn.sparse_softmax_cross_entropy_with_logits(
    labels=tf.reshape(batch["labels"], [-1]), logits=logits
  )
  is_real = tf.cast(tf.reshape(batch["segment_ids"], [-1]) > 0, tf.float32)
  tokens = tf.reduce_sum(is_real)
  return tf.reduce_sum(losses * is_real) / tokens, tokens


def _embed(name, ids, size, width):
  table = tf.get_variable(name, [size, width])
  return tf.nn.embedding_lookup(table, tf.reshape(ids, [-1]))


def _dense(name, x, width):
  kernel = tf.get_variable(f"{name}/kernel", [x.shape[-1], width])
  bias = tf.get_variable(f"{name}/bias", initializer=tf.zeros([width]))
  return tf.nn.bias_add(tf.matmul(x, kernel), bias)


def _normalize(name, x):
  gain = tf.get_variable(name, initializer=tf.ones([x.shape[-1]]))
  return gain * x * tf.rsqrt(tf.reduce_mean(x * x, -1, keepdims=True) + 1e-5)


def _attend(x, bias, length):
  width = int(x.shape[-1])

  def heads(name):
    shape = [-1, length, width // HEAD_WIDTH, HEAD_WIDTH]
    return tf.transpose(tf.reshape(_dense(name, x, width), shape), [0, 2, 1, 3])

  queries = heads("query") * HEAD_WIDTH**-0.5
  scores = tf.matmul(queries, heads("key"), transpose_b=True)
  mixed = tf.matmul(tf.nn.softmax(scores + bias), heads("value"))
  mixed = tf.reshape(tf.transpose(mixed, [0, 2, 1, 3]), [-1, width])
  return _dense("output", mixed, width)
