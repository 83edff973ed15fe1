"""A small causal transformer over bytes, with its input pipeline.

A batch has rows of a fixed length. A padded row holds one sequence. A packed
row holds several, which `segment_ids` tells apart; padding has the segment 0.
"""

from typing import Dict, Sequence, Tuple

import numpy as np
import tensorflow.compat.v1 as tf

import tf_headroom as hr

VOCAB_SIZE = 256
HEAD_WIDTH = 32

Features = Dict[str, tf.Tensor]


def make_dataset(
  lines: Sequence[str], max_length: int, shuffle: bool = False
) -> Tuple[tf.data.Dataset, Dict[tf.Tensor, np.ndarray]]:
  """Returns a dataset of `tokens` and `labels`, and its iterator's feed dict.

  The labels are a line's UTF-8 bytes and its newline. The tokens are the same
  bytes shifted by one. A long line is cut into chunks of `max_length`. With
  `shuffle`, the dataset also repeats forever.
  """
  text = np.frombuffer("\n".join(["", *lines, ""]).encode(), np.uint8)
  newlines = np.flatnonzero(text == ord("\n"))
  spans = [
    (start, min(start + max_length, end))
    for first, end in zip(newlines, newlines[1:])
    for start in range(first, end, max_length)
  ]
  # The text is fed, because a constant would be copied into every saved graph.
  text_in = tf.placeholder(tf.uint8, [None])
  spans_in = tf.placeholder(tf.int64, [None, 2])

  def slice_sequence(span: tf.Tensor) -> Features:
    chunk = tf.cast(text_in[span[0] : span[1] + 1], tf.int32)
    return {"tokens": chunk[:-1], "labels": chunk[1:]}

  data = tf.data.Dataset.from_tensor_slices(spans_in)
  if shuffle:
    data = data.shuffle(len(spans), seed=0).repeat()
  return data.map(slice_sequence), {text_in: text, spans_in: np.array(spans)}


def batch_sequences(
  data: tf.data.Dataset, max_length: int, rows: int, packed: bool
) -> tf.data.Dataset:
  """Batches `rows` rows of `max_length`, packed or with one sequence each."""
  if packed:
    return data.apply(hr.pack_sequences(max_length)).batch(rows)

  def add_segment_fields(fields: Features) -> Features:
    ones = tf.ones_like(fields["tokens"])
    return dict(fields, positions=tf.range(tf.size(ones)), segment_ids=ones)

  data = data.map(add_segment_fields)
  shapes = {key: [max_length] for key in data.element_spec}
  return data.padded_batch(rows, shapes)


def compute_loss(
  batch: Features, width: int, layers: int
) -> Tuple[tf.Tensor, tf.Tensor]:
  """Returns the mean loss in nats, and the number of non-padding tokens."""
  length = int(batch["tokens"].shape[1])
  initializer = tf.random_normal_initializer(stddev=0.05)
  with tf.variable_scope("model", initializer=initializer, use_resource=True):
    x = _embed("tokens", batch["tokens"], VOCAB_SIZE, width)
    x += _embed("positions", batch["positions"], length, width)
    allowed = hr.packed_attention_mask(batch["segment_ids"])
    # -1e4 fits in float16, and gives masked positions a weight of exactly 0.
    bias = -1e4 * tf.cast(~allowed, tf.float32)[:, None]
    for layer in range(layers):
      with tf.variable_scope(f"layer_{layer}"):
        x += _self_attention(_rms_norm("attention_norm", x), bias, length)
        hidden = _dense("expand", _rms_norm("dense_norm", x), 4 * width)
        x += _dense("contract", tf.nn.relu(hidden), width)
    logits = _dense("logits", _rms_norm("final_norm", x), VOCAB_SIZE)
  losses = tf.nn.sparse_softmax_cross_entropy_with_logits(
    labels=tf.reshape(batch["labels"], [-1]), logits=logits
  )
  is_real = tf.cast(tf.reshape(batch["segment_ids"], [-1]) > 0, tf.float32)
  tokens = tf.reduce_sum(is_real)
  return tf.reduce_sum(losses * is_real) / tokens, tokens


def _embed(name: str, ids: tf.Tensor, size: int, width: int) -> tf.Tensor:
  table = tf.get_variable(name, [size, width])
  return tf.nn.embedding_lookup(table, tf.reshape(ids, [-1]))


def _dense(name: str, x: tf.Tensor, width: int) -> tf.Tensor:
  kernel = tf.get_variable(f"{name}/kernel", [x.shape[-1], width])
  bias = tf.get_variable(f"{name}/bias", initializer=tf.zeros([width]))
  return tf.nn.bias_add(tf.matmul(x, kernel), bias)


def _rms_norm(name: str, x: tf.Tensor) -> tf.Tensor:
  gain = tf.get_variable(name, initializer=tf.ones([x.shape[-1]]))
  return gain * x * tf.rsqrt(tf.reduce_mean(x * x, -1, keepdims=True) + 1e-5)


def _self_attention(x: tf.Tensor, bias: tf.Tensor, length: int) -> tf.Tensor:
  width = int(x.shape[-1])

  def project_heads(name: str) -> tf.Tensor:
    shape = [-1, length, width // HEAD_WIDTH, HEAD_WIDTH]
    return tf.transpose(tf.reshape(_dense(name, x, width), shape), [0, 2, 1, 3])

  queries = project_heads("query") * HEAD_WIDTH**-0.5
  scores = tf.matmul(queries, project_heads("key"), transpose_b=True)
  context = tf.matmul(tf.nn.softmax(scores + bias), project_heads("value"))
  context = tf.reshape(tf.transpose(context, [0, 2, 1, 3]), [-1, width])
  return _dense("output", context, width)
