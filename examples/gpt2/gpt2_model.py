"""GPT-2 in graph mode, without dropout, on Hugging Face weights."""

import math
import re
from typing import Dict, NamedTuple, Sequence

import numpy as np
import tensorflow.compat.v1 as tf

from examples.shared import pretrained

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
  """A pretrained GPT-2's validated config, its weights and its tokenizer."""

  def __init__(self, model: str) -> None:
    files = pretrained.Files(model)
    self.name = files.name
    self.config = files.read_config(Config, _REQUIRED_SETTINGS)
    if self.config.n_embd % self.config.n_head:
      raise pretrained.ModelError(
        "config.json has an n_head that does not divide n_embd."
      )
    self.weights = pretrained.Weights(
      files, lambda key: re.sub(r"^transformer\.", "", key)
    )
    self._tokenizer = files.load_tokenizer()

  def encode_rows(self, lines: Sequence[str], length: int) -> np.ndarray:
    return pretrained.encode_rows(
      self._tokenizer, self.config.vocab_size, lines, length
    )


class Gpt2:
  """Builds GPT-2 in the default graph.

  Attributes:
    token_embeddings: The input embedding table. It is tied to the output layer,
      so it also projects hidden states to logits.
  """

  def __init__(self, model: Pretrained) -> None:
    self._config, self._weights = model.config, model.weights
    self._variables: Dict[str, tf.Variable] = {}
    shape = self._config.vocab_size, self._config.n_embd
    # TensorFlow copies a variable at each read once `tf.gather` has been used
    # on it. Gathering from a tensor instead avoids those copies.
    self.token_embeddings = tf.convert_to_tensor(
      self._get_variable("wte.weight", *shape)
    )

  def compute_hidden_states(self, ids: tf.Tensor) -> tf.Tensor:
    """Maps ids of [rows, length] to hidden states of [rows * length, width]."""
    config, length = self._config, int(ids.shape[1])
    position_embeddings = self._get_variable(
      "wpe.weight", config.n_positions, config.n_embd
    )
    x = (
      tf.gather(self.token_embeddings, tf.maximum(ids, 0))
      + position_embeddings[:length]
    )
    x = tf.reshape(x, [-1, config.n_embd])
    positions = tf.range(length)
    causal_mask = -1e9 * tf.cast(positions[:, None] < positions, tf.float32)
    for layer in range(config.n_layer):
      name = f"h.{layer}"
      with tf.name_scope(f"layer_{layer}"):
        x += self._self_attention(
          f"{name}.attn", self._layer_norm(f"{name}.ln_1", x), causal_mask
        )
        h = self._layer_norm(f"{name}.ln_2", x)
        h = _gelu(self._dense(f"{name}.mlp.c_fc", h, 4 * config.n_embd))
        x += self._dense(f"{name}.mlp.c_proj", h, config.n_embd)
    return self._layer_norm("ln_f", x)

  def _get_variable(self, name: str, *shape: int) -> tf.Variable:
    if name not in self._variables:
      with tf.name_scope(None):
        self._variables[name] = self._weights.create_variable(name, shape)
    return self._variables[name]

  def _dense(self, name: str, x: tf.Tensor, width: int) -> tf.Tensor:
    kernel = self._get_variable(f"{name}.weight", int(x.shape[1]), width)
    return tf.nn.bias_add(x @ kernel, self._get_variable(f"{name}.bias", width))

  def _layer_norm(self, name: str, x: tf.Tensor) -> tf.Tensor:
    x -= tf.reduce_mean(x, 1, keepdims=True)
    variance = tf.reduce_mean(tf.square(x), 1, keepdims=True)
    x *= tf.rsqrt(variance + self._config.layer_norm_epsilon)
    gain, shift = (
      self._get_variable(f"{name}.{part}", self._config.n_embd)
      for part in ("weight", "bias")
    )
    return tf.nn.bias_add(x * gain, shift)

  def _self_attention(
    self, name: str, x: tf.Tensor, causal_mask: tf.Tensor
  ) -> tf.Tensor:
    width, heads = self._config.n_embd, self._config.n_head
    shape = [-1, int(causal_mask.shape[0]), heads, width // heads]
    queries, keys, values = (
      tf.transpose(tf.reshape(part, shape), [0, 2, 1, 3])
      for part in tf.split(self._dense(f"{name}.c_attn", x, 3 * width), 3, 1)
    )
    queries /= math.sqrt(width // heads)
    scores = tf.matmul(queries, keys, transpose_b=True) + causal_mask
    context = tf.transpose(tf.nn.softmax(scores) @ values, [0, 2, 1, 3])
    return self._dense(
      f"{name}.c_proj", tf.reshape(context, [-1, width]), width
    )


def _gelu(x: tf.Tensor) -> tf.Tensor:
  """Applies the tanh approximation of GELU, rewritten with a sigmoid."""
  return x * tf.sigmoid(
    math.sqrt(8 / math.pi) * x * (1 + 0.044715 * tf.square(x))
  )
