"""BERT (Devlin et al., 2019) in graph mode, on pretrained weights."""

import math
import re
from typing import Dict, NamedTuple, Optional

import tensorflow.compat.v1 as tf

from examples.shared import pretrained

_WORD_EMBEDDINGS = "embeddings.word_embeddings.weight"
_REQUIRED_SETTINGS = {
  "model_type": "bert",
  "hidden_act": "gelu",
  "position_embedding_type": "absolute",
  "is_decoder": False,
}


class Config(NamedTuple):
  """The model's sizes, under their names in config.json."""

  vocab_size: int
  hidden_size: int
  num_hidden_layers: int
  num_attention_heads: int
  intermediate_size: int
  max_position_embeddings: int
  type_vocab_size: int
  layer_norm_eps: float = 1e-12


def read_config(files: pretrained.Files) -> Config:
  """Reads config.json, and refuses a model that this module does not build."""
  config = files.read_config(Config, _REQUIRED_SETTINGS)
  if config.hidden_size % config.num_attention_heads:
    raise pretrained.ModelError(
      "config.json has a num_attention_heads that does not divide hidden_size."
    )
  return config


def check_max_length(config: Config, max_length: int) -> None:
  if max_length > config.max_position_embeddings:
    raise pretrained.ModelError(
      f"it has {config.max_position_embeddings} positions, fewer than "
      f"--max_length={max_length}."
    )


def read_weights(files: pretrained.Files) -> pretrained.Weights:
  """Opens the weights, and normalizes the names that BERT checkpoints use."""

  def rename(key: str) -> str:
    key = re.sub(r"^bert\.", "", key)
    return key.replace(".gamma", ".weight").replace(".beta", ".bias")

  return pretrained.Weights(files, rename)


class Dropout:
  """Stateless dropout, whose masks depend only on `key` and the call's order.

  `key` is an int64 scalar, like a JAX PRNG key. A checkpoint does not hold the
  random state of `tf.nn.dropout`, so with that op a resumed run would draw
  different masks from an uninterrupted run.
  """

  def __init__(self, rate: float, key: tf.Tensor) -> None:
    self._rate, self._key, self._calls = rate, key, 0

  def __call__(self, x: tf.Tensor) -> tf.Tensor:
    if not self._rate:
      return x
    self._calls += 1
    seed = tf.stack([self._key, tf.constant(self._calls, tf.int64)])
    keep = tf.random.stateless_uniform(tf.shape(x), seed) >= self._rate
    return tf.where_v2(keep, x * (1 / (1 - self._rate)), 0.0)


class Bert:
  """Builds BERT in the default graph, and creates variables on first use.

  The methods take `ids` of the shape [examples, length], with one sentence per
  row. Padding has negative ids.
  """

  def __init__(
    self,
    config: Config,
    weights: pretrained.Weights,
    dropout: Optional[Dropout] = None,
  ) -> None:
    self._config, self._weights = config, weights
    self._dropout = dropout or (lambda x: x)
    self._variables: Dict[str, tf.Variable] = {}

  def compute_class_logits(self, ids: tf.Tensor, classes: int) -> tf.Tensor:
    """Returns logits of [examples, classes], from a new layer on the pooler."""
    width = self._config.hidden_size
    cls_state = tf.reshape(self._encode(ids), [-1, tf.shape(ids)[1], width])[
      :, 0
    ]
    pooled = self._dropout(
      tf.tanh(self._dense("pooler.dense", cls_state, width))
    )
    with tf.variable_scope("classifier", use_resource=True):
      normal = tf.truncated_normal_initializer(stddev=0.02, seed=1)
      kernel = tf.get_variable("weight", [classes, width], initializer=normal)
      bias = tf.get_variable("bias", initializer=tf.zeros([classes]))
    return tf.nn.bias_add(tf.matmul(pooled, kernel, transpose_b=True), bias)

  def compute_masked_lm_logits(self, ids: tf.Tensor) -> tf.Tensor:
    """Returns logits of [examples * length, vocab_size] from the MLM head."""
    size, width = self._config.vocab_size, self._config.hidden_size
    head = "cls.predictions"
    x = _gelu(self._dense(f"{head}.transform.dense", self._encode(ids), width))
    x = self._layer_norm(f"{head}.transform.LayerNorm", x)
    x = tf.matmul(
      x, self._get_variable(_WORD_EMBEDDINGS, size, width), transpose_b=True
    )
    return tf.nn.bias_add(x, self._get_variable(f"{head}.bias", size))

  def _encode(self, ids: tf.Tensor) -> tf.Tensor:
    """Returns the last layer's hidden states, as [examples * length, width]."""
    x = self._embed(tf.maximum(ids, 0))
    # This bias gives padding an attention weight of exactly 0.
    bias = -1e4 * tf.cast(ids < 0, tf.float32)[:, None, None]
    for layer in range(self._config.num_hidden_layers):
      name = f"encoder.layer.{layer}"
      with tf.name_scope(f"layer_{layer}"):
        context = self._self_attention(f"{name}.attention.self", x, bias)
        x = self._add_residual(f"{name}.attention.output", x, context)
        width = self._config.intermediate_size
        hidden = _gelu(self._dense(f"{name}.intermediate.dense", x, width))
        x = self._add_residual(f"{name}.output", x, hidden)
    return x

  def _embed(self, ids: tf.Tensor) -> tf.Tensor:
    config, width = self._config, self._config.hidden_size
    words = self._get_variable(_WORD_EMBEDDINGS, config.vocab_size, width)
    positions = self._get_variable(
      "embeddings.position_embeddings.weight",
      config.max_position_embeddings,
      width,
    )
    types = self._get_variable(
      "embeddings.token_type_embeddings.weight", config.type_vocab_size, width
    )
    x = tf.gather(words, ids) + positions[: tf.shape(ids)[1]] + types[0]
    x = tf.reshape(x, [-1, width])
    return self._dropout(self._layer_norm("embeddings.LayerNorm", x))

  def _self_attention(
    self, name: str, x: tf.Tensor, bias: tf.Tensor
  ) -> tf.Tensor:
    width, count = self._config.hidden_size, self._config.num_attention_heads
    shape = [-1, tf.shape(bias)[-1], count, width // count]

    def project_heads(part: str) -> tf.Tensor:
      projected = self._dense(f"{name}.{part}", x, width)
      return tf.transpose(tf.reshape(projected, shape), [0, 2, 1, 3])

    queries = project_heads("query") * (width // count) ** -0.5
    scores = tf.matmul(queries, project_heads("key"), transpose_b=True) + bias
    context = tf.matmul(
      self._dropout(tf.nn.softmax(scores)), project_heads("value")
    )
    return tf.reshape(tf.transpose(context, [0, 2, 1, 3]), [-1, width])

  def _add_residual(
    self, name: str, x: tf.Tensor, branch: tf.Tensor
  ) -> tf.Tensor:
    """Projects a branch, adds it to the residual stream, and normalizes."""
    branch = self._dense(f"{name}.dense", branch, self._config.hidden_size)
    return self._layer_norm(f"{name}.LayerNorm", x + self._dropout(branch))

  def _dense(self, name: str, x: tf.Tensor, width: int) -> tf.Tensor:
    kernel = self._get_variable(f"{name}.weight", width, int(x.shape[-1]))
    bias = self._get_variable(f"{name}.bias", width)
    return tf.nn.bias_add(tf.matmul(x, kernel, transpose_b=True), bias)

  def _layer_norm(self, name: str, x: tf.Tensor) -> tf.Tensor:
    gain = self._get_variable(f"{name}.weight", self._config.hidden_size)
    bias = self._get_variable(f"{name}.bias", self._config.hidden_size)
    x -= tf.reduce_mean(x, -1, keepdims=True)
    variance = tf.reduce_mean(tf.square(x), -1, keepdims=True)
    x *= tf.rsqrt(variance + self._config.layer_norm_eps)
    return tf.nn.bias_add(x * gain, bias)

  def _get_variable(self, name: str, *shape: int) -> tf.Variable:
    if name not in self._variables:
      with tf.get_default_graph().name_scope(None):
        self._variables[name] = self._weights.create_variable(name, shape)
    return self._variables[name]


def _gelu(x: tf.Tensor) -> tf.Tensor:
  return x * (0.5 + 0.5 * tf.math.erf(x * math.sqrt(0.5)))
