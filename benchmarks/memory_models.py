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


def _dropout(x, rate, fed_flag):
  if not fed_flag:
    return tf.nn.dropout(x, rate=rate)
  return tf.cond(_flag(), lambda: tf.nn.dropout(x, rate=rate), lambda: x)


def _flag():
  """The graph's training flag, as a tensor that is True unless it is fed."""
  if not tf.get_collection("training"):
    is_on = tf.Variable(True, trainable=False, use_resource=True)
    tf.add_to_collection("training", tf.placeholder_with_default(is_on, []))
  return tf.get_collection("training")[0]


def _stacked(layer, depth):
  def loss(x, block):
    for index in range(depth):
      with tf.variable_scope(f"block_{index}"):
        x = block(layer, x)
    return tf.reduce_mean(tf.square(x))

  return loss


def dense(depth=48, batch=2048, width=256, rate=0.1, fed_flag=False):
  def layer(x):
    hidden = tf.nn.relu(_dense("in", x, width))
    if rate:
      hidden = _dropout(hidden, rate, fed_flag)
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


def transformer(
  depth=16, batch=8, length=128, width=256, heads=4, fed_flag=False
):
  def drop(x):
    return _dropout(x, 0.1, fed_flag)

  def split(x):
    x = tf.reshape(x, [-1, length, heads, width // heads])
    return tf.transpose(x, [0, 2, 1, 3])

  def layer(x):
    h = _layer_norm("norm_1", x)
    q, k, v = (split(_dense(name, h, width)) for name in "qkv")
    scores = tf.matmul(q, k, transpose_b=True) * (width // heads) ** -0.5
    h = tf.matmul(drop(tf.nn.softmax(scores)), v)
    h = tf.reshape(tf.transpose(h, [0, 2, 1, 3]), [-1, width])
    x += drop(_dense("mix", h, width))
    h = tf.nn.relu(_dense("up", _layer_norm("norm_2", x), 4 * width))
    return x + drop(_dense("down", h, width))

  title = f"{depth}-layer transformer"
  return Model(title, _normal(batch * length, width), _stacked(layer, depth))


def convolutional(depth=36, batch=64, side=32, channels=16, fed_flag=False):
  def layer(x):
    inputs = x, _vector("gamma", channels, 1.0), _vector("beta", channels)
    averages = [
      tf.get_variable(name, [channels], trainable=False)
      for name in ("mean", "variance")
    ]

    def training():
      return tf.nn.fused_batch_norm(*inputs)

    def inference():
      return tf.nn.fused_batch_norm(*inputs, *averages, is_training=False)

    h, *moments = (
      tf.cond(_flag(), training, inference) if fed_flag else training()
    )
    for moving, value in zip(averages, moments):
      update = moving.assign_sub(0.01 * (moving - value), read_value=False)
      tf.add_to_collection(tf.GraphKeys.UPDATE_OPS, update)
    kernel = _weight("kernel", 3, 3, channels, channels)
    return x + tf.nn.conv2d(tf.nn.relu(h), kernel, [1, 1, 1, 1], "SAME")

  title = f"{depth} convolutional blocks, batch norm"
  inputs = _normal(batch, side, side, channels)
  return Model(title, inputs, _stacked(layer, depth))


def noisy(depth=16, batch=64, width=512):
  """Each weight gets new noise in each step, from a stateless op."""

  def layer(x):
    step = tf.train.get_or_create_global_step()
    seed = tf.stack([step, len(tf.trainable_variables())])
    noise = 0.01 * tf.random.stateless_normal([width, width], seed)
    return tf.tanh(tf.matmul(x, _weight("kernel", width, width) + noise))

  title = f"{depth} dense layers with noise on the weights"
  return Model(title, _normal(batch, width), _stacked(layer, depth))


def language(depth=12, batch=1, length=512, width=128, heads=4):
  """A transformer that reads its length from its input, which is ids."""

  def layer(x):
    size, steps = tf.shape(x)[0], tf.shape(x)[1]

    def linear(name, h, units):
      rows = _dense(name, tf.reshape(h, [-1, int(h.shape[-1])]), units)
      return tf.reshape(rows, [size, steps, units])

    def split(h):
      h = tf.reshape(h, [size, steps, heads, width // heads])
      return tf.transpose(h, [0, 2, 1, 3])

    q, k, v = (split(linear(name, x, width)) for name in "qkv")
    later = 1 - tf.linalg.band_part(tf.ones([steps, steps]), -1, 0)
    scores = tf.matmul(q, k, transpose_b=True) * (width // heads) ** -0.5
    h = tf.matmul(tf.nn.softmax(scores - 1e4 * later), v)
    h = tf.reshape(tf.transpose(h, [0, 2, 1, 3]), [size, steps, width])
    x += linear("mix", h, width)
    return x + linear("down", tf.nn.relu(linear("up", x, 4 * width)), width)

  def loss(ids, block):
    return _stacked(layer, depth)(
      tf.gather(_weight("table", 256, width), ids), block
    )

  def ids():
    return np.random.RandomState(0).randint(256, size=[batch, length])

  return Model(f"{depth}-layer language model, {length} tokens", ids, loss)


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
