"""GPT-2 and its tokenizer, from a model's files. It has no dropout."""

import math
import re
from typing import Dict, NamedTuple, Sequence

import numpy as np
import tensorflow.compat.v1 as tf

from examples.shared import pretrained

IGNORED = -1  # The label of padding.

_REQUIRED_SETTINGS = {
  "model_type": "gpt2",
  "activation_function": "gelu_new",
  "scale_attn_weights": True,
  "scale_attn_by_inverse_layer_idx": False,
  "tie_word_embeddings": True,
}


class Config(NamedTuple):
  """The model's sizes, under their names in config.json."""

  vocab_size: int
  n_embd: int
  n_layer: int
  n_head: int
  n_positions: int
  layer_norm_epsilon: float = 1e-5


class Pretrained:
  """A model's files, checked."""

  def __init__(self, model: str) -> None:
    files = pretrained.Files(model)
    self.name = files.name
    self.config = files.config(Config, _REQUIRED_SETTINGS)
    if self.config.n_embd % self.config.n_head:
      raise pretrained.ModelError(
        "config.json has an n_head that does not divide n_embd."
      )
    self.weights = pretrained.Weights(
      files, lambda key: re.sub(r"^transformer\.", "", key)
    )
    self._encoder = files.tokenizer()

  def rows(self, lines: Sequence[str], length: int) -> np.ndarray:
    """The text in rows of `length + 1` ids, each going on from the last."""
    ids = [i for line in lines for i in self._encoder.encode(line + "\n").ids]
    if max(ids) >= self.config.vocab_size:
      raise pretrained.ModelError(
        f"tokenizer.json gives the id {max(ids)}, but config.json has a "
        f"vocab_size of {self.config.vocab_size}."
      )
    starts = range(0, len(ids) - 1, length)
    ids += [IGNORED] * length
    return np.array([ids[i : i + length + 1] for i in starts], np.int32)


class Gpt2:
  """The variables, in the default graph.

  Attributes:
    table: The embedding of the words, which also gives the logits.
  """

  def __init__(self, model: Pretrained) -> None:
    self._config, self._weights = model.config, model.weights
    self._variables: Dict[str, tf.Variable] = {}
    shape = self._config.vocab_size, self._config.n_embd
    # A variable that is gathered from is copied at each read, but no tensor is.
    self.table = tf.convert_to_tensor(self._variable("wte.weight", *shape))

  def hidden(self, ids: tf.Tensor) -> tf.Tensor:
    """The last layer's outputs, a row for each of the [rows, length] ids."""
    config, length = self._config, int(ids.shape[1])
    places = self._variable("wpe.weight", config.n_positions, config.n_embd)
    x = tf.gather(self.table, tf.maximum(ids, 0)) + places[:length]
    x = tf.reshape(x, [-1, config.n_embd])
    steps = tf.range(length)
    future = -1e9 * tf.cast(steps[:, None] < steps, tf.float32)
    for layer in range(config.n_layer):
      name = f"h.{layer}"
      with tf.name_scope(f"layer_{layer}"):
        x += self._attend(f"{name}.attn", self._norm(f"{name}.ln_1", x), future)
        h = self._norm(f"{name}.ln_2", x)
        h = _gelu(self._dense(f"{name}.mlp.c_fc", h, 4 * config.n_embd))
        x += self._dense(f"{name}.mlp.c_proj", h, config.n_embd)
    return self._norm("ln_f", x)

  def _variable(self, name: str, *shape: int) -> tf.Variable:
    if name not in self._variables:
      with tf.name_scope(None):
        self._variables[name] = self._weights.variable(name, shape)
    return self._variables[name]

  def _dense(self, name: str, x: tf.Tensor, width: int) -> tf.Tensor:
    kernel = self._variable(f"{name}.weight", int(x.shape[1]), width)
    return tf.nn.bias_add(x @ kernel, self._variable(f"{name}.bias", width))

  def _norm(self, name: str, x: tf.Tensor) -> tf.Tensor:
    x -= tf.reduce_mean(x, 1, keepdims=True)
    variance = tf.reduce_mean(tf.square(x), 1, keepdims=True)
    x *= tf.rsqrt(variance + self._config.layer_norm_epsilon)
    gain, shift = (
      self._variable(f"{name}.{part}", self._config.n_embd)
      for part in ("weight", "bias")
    )
    return tf.nn.bias_add(x * gain, shift)

  def _attend(self, name: str, x: tf.Tensor, future: tf.Tensor) -> tf.Tensor:
    width, heads = self._config.n_embd, self._config.n_head
    shape = [-1, int(future.shape[0]), heads, width // heads]
    queries, keys, values = (
      tf.transpose(tf.reshape(part, shape), [0, 2, 1, 3])
      for part in tf.split(self._dense(f"{name}.c_attn", x, 3 * width), 3, 1)
    )
    queries /= math.sqrt(width // heads)
    scores = tf.matmul(queries, keys, transpose_b=True) + future
    mixed = tf.transpose(tf.nn.softmax(scores) @ values, [0, 2, 1, 3])
    return self._dense(f"{name}.c_proj", tf.reshape(mixed, [-1, width]), width)


def _gelu(x: tf.Tensor) -> tf.Tensor:
  """GPT-2's form, with its tanh written as a sigmoid."""
  return x * tf.sigmoid(
    math.sqrt(8 / math.pi) * x * (1 + 0.044715 * tf.square(x))
  )
