"""The models of the memory benchmarks, which save no memory by themselves."""

from typing import Callable, NamedTuple, Optional, Tuple

import numpy as np
import tensorflow.compat.v1 as tf

Layer = Callable[[tf.Tensor], tf.Tensor]
# A wrapper around a layer: `block(layer, x)` returns `layer(x)`, and may mark
# the layer for recomputation.
Block = Callable[[Layer, tf.Tensor], tf.Tensor]


class Model(NamedTuple):
  """A model and its input.

  Attributes:
    title: The model's name in tables.
    make_batch: Returns an input batch.
    loss: Takes a batch and a `Block`, and returns the mean loss. It calls each
      of the model's repeated layers through the `Block`, except in the
      retrieval and BERT models, which ignore it.
    encode: For a contrastive loss, the encoder that maps each example to its
      embedding. None for other models.
  """

  title: str
  make_batch: Callable[[], np.ndarray]
  loss: Callable[[tf.Tensor, Block], tf.Tensor]
  encode: Optional[Layer] = None


def _get_kernel(name: str, *shape: int) -> tf.Variable:
  deviation = 0.5 / np.sqrt(np.prod(shape[:-1]))
  initializer = tf.random_normal_initializer(stddev=deviation, seed=1)
  return tf.get_variable(name, shape, initializer=initializer)


def _get_vector(name: str, length: int, value: float = 0.0) -> tf.Variable:
  initializer = tf.constant_initializer(value)
  return tf.get_variable(name, [length], initializer=initializer)


def _dense(name: str, x: tf.Tensor, width: int) -> tf.Tensor:
  product = tf.matmul(x, _get_kernel(name, int(x.shape[-1]), width))
  return tf.nn.bias_add(product, _get_vector(name + "_bias", width))


def _make_normal_batch_fn(*shape: int) -> Callable[[], np.ndarray]:
  return lambda: np.random.RandomState(0).randn(*shape).astype(np.float32)


def _dropout(
  x: tf.Tensor, rate: float, dynamic_training_flag: bool
) -> tf.Tensor:
  """Applies dropout, inside a `tf.cond` on the training flag if requested."""
  if not dynamic_training_flag:
    return tf.nn.dropout(x, rate=rate)
  return tf.cond(
    _get_training_flag(), lambda: tf.nn.dropout(x, rate=rate), lambda: x
  )


def _get_training_flag() -> tf.Tensor:
  """Returns the graph's training flag, a tensor that is True unless fed."""
  if not tf.get_collection("training"):
    is_on = tf.Variable(True, trainable=False, use_resource=True)
    tf.add_to_collection("training", tf.placeholder_with_default(is_on, []))
  return tf.get_collection("training")[0]


def _make_stack_loss(
  layer: Layer, depth: int
) -> Callable[[tf.Tensor, Block], tf.Tensor]:
  """Returns the loss function of `depth` layers, each with its own weights."""

  def loss(x: tf.Tensor, block: Block) -> tf.Tensor:
    for index in range(depth):
      with tf.variable_scope(f"block_{index}"):
        x = block(layer, x)
    return tf.reduce_mean(tf.square(x))

  return loss


def build_dense(
  depth: int = 48,
  batch: int = 2048,
  width: int = 256,
  rate: float = 0.1,
  dynamic_training_flag: bool = False,
) -> Model:
  """Builds residual blocks of two dense layers, with dropout at `rate`."""

  def layer(x: tf.Tensor) -> tf.Tensor:
    hidden = tf.nn.relu(_dense("in", x, width))
    if rate:
      hidden = _dropout(hidden, rate, dynamic_training_flag)
    return x + _dense("out", hidden, width) / depth

  title = f"{depth} dense residual blocks" + (", dropout" if rate else "")
  return Model(
    title, _make_normal_batch_fn(batch, width), _make_stack_loss(layer, depth)
  )


def in_batch_softmax(vectors: tf.Tensor) -> tf.Tensor:
  """Returns the contrastive loss between the two halves of each vector."""
  queries, keys = tf.split(vectors, 2, axis=1)
  scores = tf.matmul(queries, keys, transpose_b=True)
  return -tf.reduce_mean(tf.linalg.diag_part(tf.nn.log_softmax(scores)))


def build_retrieval(
  depth: int = 12,
  batch: int = 512,
  length: int = 64,
  width: int = 128,
  rate: float = 0.1,
) -> Model:
  """Builds a sequence encoder with a contrastive loss."""

  def encode(tokens: tf.Tensor) -> tf.Tensor:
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
    _make_normal_batch_fn(batch, length, width),
    lambda tokens, _: in_batch_softmax(encode(tokens)),
    encode,
  )


def _layer_norm(name: str, x: tf.Tensor) -> tf.Tensor:
  width = int(x.shape[-1])
  mean, variance = tf.nn.moments(x, [1], keep_dims=True)
  scaled = (x - mean) * tf.rsqrt(variance + 1e-5)
  return scaled * _get_vector(name, width, 1.0) + _get_vector(
    name + "_shift", width
  )


def build_transformer(
  depth: int = 16,
  batch: int = 8,
  length: int = 128,
  width: int = 256,
  heads: int = 4,
  dynamic_training_flag: bool = False,
) -> Model:
  """Builds a pre-norm transformer encoder with dropout."""

  def drop(x: tf.Tensor) -> tf.Tensor:
    return _dropout(x, 0.1, dynamic_training_flag)

  def split_heads(x: tf.Tensor) -> tf.Tensor:
    x = tf.reshape(x, [-1, length, heads, width // heads])
    return tf.transpose(x, [0, 2, 1, 3])

  def layer(x: tf.Tensor) -> tf.Tensor:
    h = _layer_norm("norm_1", x)
    q, k, v = (split_heads(_dense(name, h, width)) for name in "qkv")
    scores = tf.matmul(q, k, transpose_b=True) * (width // heads) ** -0.5
    h = tf.matmul(drop(tf.nn.softmax(scores)), v)
    h = tf.reshape(tf.transpose(h, [0, 2, 1, 3]), [-1, width])
    x += drop(_dense("mix", h, width))
    h = tf.nn.relu(_dense("up", _layer_norm("norm_2", x), 4 * width))
    return x + drop(_dense("down", h, width))

  title = f"{depth}-layer transformer"
  return Model(
    title,
    _make_normal_batch_fn(batch * length, width),
    _make_stack_loss(layer, depth),
  )


def build_convolutional(
  depth: int = 36,
  batch: int = 64,
  side: int = 32,
  channels: int = 16,
  dynamic_training_flag: bool = False,
) -> Model:
  """Builds residual blocks of batch norm, ReLU and a convolution."""

  def layer(x: tf.Tensor) -> tf.Tensor:
    inputs = (
      x,
      _get_vector("gamma", channels, 1.0),
      _get_vector("beta", channels),
    )
    averages = [
      tf.get_variable(name, [channels], trainable=False)
      for name in ("mean", "variance")
    ]

    def training() -> Tuple[tf.Tensor, ...]:
      return tf.nn.fused_batch_norm(*inputs)

    def inference() -> Tuple[tf.Tensor, ...]:
      return tf.nn.fused_batch_norm(*inputs, *averages, is_training=False)

    h, *moments = (
      tf.cond(_get_training_flag(), training, inference)
      if dynamic_training_flag
      else training()
    )
    for moving, value in zip(averages, moments):
      update = moving.assign_sub(0.01 * (moving - value), read_value=False)
      tf.add_to_collection(tf.GraphKeys.UPDATE_OPS, update)
    kernel = _get_kernel("kernel", 3, 3, channels, channels)
    return x + tf.nn.conv2d(tf.nn.relu(h), kernel, [1, 1, 1, 1], "SAME")

  title = f"{depth} convolutional blocks, batch norm"
  inputs = _make_normal_batch_fn(batch, side, side, channels)
  return Model(title, inputs, _make_stack_loss(layer, depth))


def build_noisy(depth: int = 16, batch: int = 64, width: int = 512) -> Model:
  """Builds dense layers whose weights get new stateless noise at each step."""

  def layer(x: tf.Tensor) -> tf.Tensor:
    step = tf.train.get_or_create_global_step()
    # The number of variables gives each layer a different seed.
    seed = tf.stack([step, len(tf.trainable_variables())])
    noise = 0.01 * tf.random.stateless_normal([width, width], seed)
    return tf.tanh(tf.matmul(x, _get_kernel("kernel", width, width) + noise))

  title = f"{depth} dense layers with noise on the weights"
  return Model(
    title, _make_normal_batch_fn(batch, width), _make_stack_loss(layer, depth)
  )


def build_language_model(
  depth: int = 12,
  batch: int = 1,
  length: int = 512,
  width: int = 128,
  heads: int = 4,
) -> Model:
  """Builds a causal transformer whose sequence length may be dynamic."""

  def layer(x: tf.Tensor) -> tf.Tensor:
    size, steps = tf.shape(x)[0], tf.shape(x)[1]

    def linear(name: str, h: tf.Tensor, units: int) -> tf.Tensor:
      rows = _dense(name, tf.reshape(h, [-1, int(h.shape[-1])]), units)
      return tf.reshape(rows, [size, steps, units])

    def split_heads(h: tf.Tensor) -> tf.Tensor:
      h = tf.reshape(h, [size, steps, heads, width // heads])
      return tf.transpose(h, [0, 2, 1, 3])

    q, k, v = (split_heads(linear(name, x, width)) for name in "qkv")
    is_future = 1 - tf.linalg.band_part(tf.ones([steps, steps]), -1, 0)
    scores = tf.matmul(q, k, transpose_b=True) * (width // heads) ** -0.5
    h = tf.matmul(tf.nn.softmax(scores - 1e4 * is_future), v)
    h = tf.reshape(tf.transpose(h, [0, 2, 1, 3]), [size, steps, width])
    x += linear("mix", h, width)
    return x + linear("down", tf.nn.relu(linear("up", x, 4 * width)), width)

  def loss(ids: tf.Tensor, block: Block) -> tf.Tensor:
    return _make_stack_loss(layer, depth)(
      tf.gather(_get_kernel("table", 256, width), ids), block
    )

  def make_ids() -> np.ndarray:
    return np.random.RandomState(0).randint(256, size=[batch, length])

  return Model(f"{depth}-layer language model, {length} tokens", make_ids, loss)


def build_bert(
  depth: int = 12, batch: int = 8, length: int = 128, width: int = 256
) -> Model:
  """Builds Google's unmodified `bert-tensorflow`, which needs TF 1.15."""
  from bert import modeling

  def loss(ids: tf.Tensor, block: Block) -> tf.Tensor:
    del block  # The package offers no way to wrap a layer.
    config = modeling.BertConfig(
      vocab_size=1000,
      hidden_size=width,
      num_hidden_layers=depth,
      num_attention_heads=4,
      intermediate_size=4 * width,
    )
    model = modeling.BertModel(config, is_training=True, input_ids=ids)
    return tf.reduce_mean(tf.square(model.get_pooled_output() - 0.5))

  def make_ids() -> np.ndarray:
    return np.random.RandomState(0).randint(
      1000, size=[batch, length], dtype="i"
    )

  return Model(f"BERT, {depth} layers of width {width}", make_ids, loss)
