"""The models of the memory benchmark, written with no regard for memory.

Each is a `Model`: `batch()` makes its input, and `loss(batch, block)` its mean
loss, with every block built through `block(function, input)`.
"""

from typing import Callable, NamedTuple, Optional

import numpy as np
import tensorflow.compat.v1 as tf


class Model(NamedTuple):
  title: str
  batch: Callable
  loss: Callable
  # If the loss couples examples: the part of it that maps each by itself.
  encode: Optional[Callable] = None


def _weight(name, *shape):
  deviation = 0.5 / np.sqrt(np.prod(shape[:-1]))
  initializer = tf.random_normal_initializer(stddev=deviation, seed=1)
  return tf.get_variable(name, shape, initializer=initializer)


def _vector(name, length, value=0.0):
  initializer = tf.constant_initializer(value)
  return tf.get_variable(name, [length], initializer=initializer)


def _dense(name, x, width):
  product = tf.matmul(x, _weight(name, int(x.shape[-1]), width))
  return tf.nn.bias_add(product, _vector(name + "_bias", width))


def _normal(*shape):
  return lambda: np.random.RandomState(0).randn(*shape).astype(np.float32)


def _stacked(layer, depth):
  def loss(x, block):
    for index in range(depth):
      with tf.variable_scope(f"block_{index}"):
        x = block(layer, x)
    return tf.reduce_mean(tf.square(x))

  return loss


def dense(depth=48, batch=2048, width=256, rate=0.1):
  def layer(x):
    hidden = tf.nn.relu(_dense("in", x, width))
    if rate:
      hidden = tf.nn.dropout(hidden, rate=rate)
    return x + _dense("out", hidden, width) / depth

  title = f"{depth} dense residual blocks" + (", dropout" if rate else "")
  return Model(title, _normal(batch, width), _stacked(layer, depth))


def in_batch_softmax(vectors):
  queries, keys = tf.split(vectors, 2, axis=1)
  scores = tf.matmul(queries, keys, transpose_b=True)
  return -tf.reduce_mean(tf.linalg.diag_part(tf.nn.log_softmax(scores)))


def retrieval(depth=12, batch=512, length=64, width=128, rate=0.1):
  def encode(tokens):
    x = tf.reshape(tokens, [-1, width])
    for index in range(depth):
      with tf.variable_scope(f"block_{index}"):
        hidden = tf.nn.relu(_dense("in", x, width))
        if rate:
          hidden = tf.nn.dropout(hidden, rate=rate)
        x += _dense("out", hidden, width) / depth
    return tf.reduce_mean(tf.reshape(x, [-1, length, width]), 1)

  return Model(
    f"in-batch softmax on {depth} dense residual blocks, dropout {rate}",
    _normal(batch, length, width),
    lambda tokens, _: in_batch_softmax(encode(tokens)),
    encode,
  )


def _layer_norm(name, x):
  width = int(x.shape[-1])
  mean, variance = tf.nn.moments(x, [1], keep_dims=True)
  scaled = (x - mean) * tf.rsqrt(variance + 1e-5)
  return scaled * _vector(name, width, 1.0) + _vector(name + "_shift", width)


def transformer(depth=16, batch=8, length=128, width=256, heads=4):
  def split(x):
    x = tf.reshape(x, [-1, length, heads, width // heads])
    return tf.transpose(x, [0, 2, 1, 3])

  def layer(x):
    h = _layer_norm("norm_1", x)
    q, k, v = (split(_dense(name, h, width)) for name in "qkv")
    scores = tf.matmul(q, k, transpose_b=True) * (width // heads) ** -0.5
    h = tf.matmul(tf.nn.dropout(tf.nn.softmax(scores), rate=0.1), v)
    h = tf.reshape(tf.transpose(h, [0, 2, 1, 3]), [-1, width])
    x += tf.nn.dropout(_dense("mix", h, width), rate=0.1)
    h = tf.nn.relu(_dense("up", _layer_norm("norm_2", x), 4 * width))
    return x + tf.nn.dropout(_dense("down", h, width), rate=0.1)

  title = f"{depth}-layer transformer"
  return Model(title, _normal(batch * length, width), _stacked(layer, depth))


def convolutional(depth=36, batch=64, side=32, channels=16):
  def layer(x):
    h, mean, variance = tf.nn.fused_batch_norm(
      x, _vector("gamma", channels, 1.0), _vector("beta", channels)
    )
    for name, value in [("mean", mean), ("variance", variance)]:
      moving = tf.get_variable(name, [channels], trainable=False)
      update = moving.assign_sub(0.01 * (moving - value), read_value=False)
      tf.add_to_collection(tf.GraphKeys.UPDATE_OPS, update)
    kernel = _weight("kernel", 3, 3, channels, channels)
    return x + tf.nn.conv2d(tf.nn.relu(h), kernel, [1, 1, 1, 1], "SAME")

  title = f"{depth} convolutional blocks, batch norm"
  inputs = _normal(batch, side, side, channels)
  return Model(title, inputs, _stacked(layer, depth))


def bert(depth=12, batch=8, length=128, width=256):
  """Google's `bert-tensorflow`, as released. It needs TensorFlow 1.15."""
  from bert import modeling

  def loss(ids, block):
    del block  # Its code offers no way to wrap a layer.
    config = modeling.BertConfig(
      vocab_size=1000,
      hidden_size=width,
      num_hidden_layers=depth,
      num_attention_heads=4,
      intermediate_size=4 * width,
    )
    model = modeling.BertModel(config, is_training=True, input_ids=ids)
    return tf.reduce_mean(tf.square(model.get_pooled_output() - 0.5))

  def ids():
    return np.random.RandomState(0).randint(
      1000, size=[batch, length], dtype="i"
    )

  return Model(f"BERT, {depth} layers of width {width}", ids, loss)
