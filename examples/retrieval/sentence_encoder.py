"""A pretrained sentence encoder, built from Keras's own layers.

It is BERT (Devlin et al., 2019) with the mean pooling of Sentence-BERT (Reimers
and Gurevych, 2019). It has no dropout, so runs can be compared exactly.
"""

import keras
from keras import layers, ops
import numpy as np

from examples.bert import bert_model
from examples.shared import pretrained


def load(
  config: bert_model.Config, weights: pretrained.Weights, length: int
) -> keras.Model:
  """Returns a model that maps each row of token ids to a unit vector.

  Args:
    config: The model's sizes.
    weights: Its pretrained weights.
    length: The number of ids in a row. Padding has negative ids.
  """
  ids = keras.Input([length], dtype="int32")
  is_token = ids >= 0
  x = _Embeddings(config, weights, length)(ops.maximum(ids, 0))
  x = _normalize(config, weights, "embeddings", x)
  for index in range(config.num_hidden_layers):
    name = f"encoder.layer.{index}"
    branch = _attend(config, weights, f"{name}.attention", x, is_token)
    x = _normalize(config, weights, f"{name}.attention.output", x + branch)
    hidden = _project(
      weights, f"{name}.intermediate.dense", x, config.intermediate_size
    )
    branch = _project(
      weights,
      f"{name}.output.dense",
      ops.gelu(hidden, False),
      config.hidden_size,
    )
    x = _normalize(config, weights, f"{name}.output", x + branch)
  mean = layers.GlobalAveragePooling1D()(x, mask=is_token)
  return keras.Model(ids, layers.UnitNormalization()(mean))


class _Embeddings(layers.Layer):
  """Adds the embedding of each position to that of its token."""

  def __init__(
    self, config: bert_model.Config, weights: pretrained.Weights, length: int
  ) -> None:
    super().__init__()

    def read(kind: str, rows: int) -> np.ndarray:
      name = f"embeddings.{kind}_embeddings.weight"
      return weights.read_array(name, [rows, config.hidden_size])

    words = read("word", config.vocab_size)
    self.words = layers.Embedding(*words.shape, weights=[words])
    # Every token is of the first type, so the positions can hold its embedding.
    positions = read("position", config.max_position_embeddings)[:length]
    positions = positions + read("token_type", config.type_vocab_size)[0]
    self.positions = self.add_weight(shape=positions.shape)
    self.positions.assign(positions)

  def call(self, ids: keras.KerasTensor) -> keras.KerasTensor:
    return self.words(ids) + self.positions


def _attend(
  config: bert_model.Config,
  weights: pretrained.Weights,
  name: str,
  x: keras.KerasTensor,
  is_token: keras.KerasTensor,
) -> keras.KerasTensor:
  """Applies self-attention, with `Dense` layers as its projections.

  Those of `MultiHeadAttention` make a small product for each text, which takes
  several times as long on a CPU.
  """
  length, width = x.shape[1:]
  split_heads = layers.Reshape([length, config.num_attention_heads, -1])
  queries, keys, values = (
    split_heads(_project(weights, f"{name}.self.{part}", x, width))
    for part in ("query", "key", "value")
  )
  context = ops.dot_product_attention(
    queries, keys, values, mask=is_token[:, None, None]
  )
  context = layers.Reshape([length, width])(context)
  return _project(weights, f"{name}.output.dense", context, width)


def _project(
  weights: pretrained.Weights, name: str, x: keras.KerasTensor, width: int
) -> keras.KerasTensor:
  layer = layers.Dense(width)
  output = layer(x)
  kernel = weights.read_array(f"{name}.weight", [width, x.shape[-1]])
  bias = weights.read_array(f"{name}.bias", [width])
  layer.set_weights([kernel.T, bias])
  return output


def _normalize(
  config: bert_model.Config,
  weights: pretrained.Weights,
  name: str,
  x: keras.KerasTensor,
) -> keras.KerasTensor:
  layer = layers.LayerNormalization(epsilon=config.layer_norm_eps)
  output = layer(x)
  names = f"{name}.LayerNorm.weight", f"{name}.LayerNorm.bias"
  layer.set_weights([weights.read_array(n, [x.shape[-1]]) for n in names])
  return output
