"""Builds and measures the training jobs of benchmarks/keras_fit.py.

Run as a script, it measures the one job that its JSON argument describes, so
that each job has a process, and a memory peak, of its own.
"""

import importlib
import json
import sys
import time
from typing import Any, Callable, Dict, NamedTuple, Optional, Tuple

import numpy as np
import process_jobs
import tensorflow as tf

import tf_headroom as hr

Wrap = Callable[[Any], Any]  # Wraps a block of layers, as for `keras.remat`.
MICRO_BATCHES = 16
WORDS = 4096  # The size of the token models' vocabulary.


class Workload(NamedTuple):
  model: Any
  inputs: Any  # An array, or a tuple or a dict of arrays.
  labels: np.ndarray
  loss: Optional[Callable] = None  # By default, the cross-entropy of logits.


def build_dense(
  keras: Any, wrap: Wrap, batch: int, layers: int, width: int
) -> Workload:
  """Builds a stack of dense layers, and wraps each block of six layers.

  Six is the square root of the benchmark's 36 layers, which is the block size
  at which recomputation needs the least memory.
  """
  x = inputs = keras.Input([32])
  for first in range(0, layers, 6):
    group = [
      keras.layers.Dense(width, activation="tanh")
      for _ in range(min(6, layers - first))
    ]
    x = wrap(keras.Sequential(group))(x)
  model = keras.Model(inputs, keras.layers.Dense(10)(x))
  return Workload(model, *_make_examples(batch, 32))


def build_mobile_net(keras: Any, wrap: Wrap, batch: int, side: int) -> Workload:
  """Builds MobileNetV2, and wraps blocks that end at a residual addition."""
  model = keras.applications.MobileNetV2(
    (side, side, 3), weights=None, classes=10, classifier_activation=None
  )
  ends = [x.output for x in model.layers if x.name.endswith("_add")][1::2]
  blocks = zip([model.input, *ends], [*ends, model.output])
  x = inputs = keras.Input([side, side, 3])
  for start, end in blocks:
    x = wrap(keras.Model(start, end))(x)
  return Workload(keras.Model(inputs, x), *_make_examples(batch, side, side, 3))


def build_tagger(
  keras: Any, _: Wrap, batch: int, length: int, layers: int, width: int
) -> Workload:
  """Builds a transformer whose loss is a mean that leaves out padding."""
  ids = keras.Input([length], dtype="int32")
  x = _encode_tokens(keras, ids, layers, width)
  model = keras.Model(ids, keras.layers.Dense(10)(x))
  tokens = _make_tokens(batch, length)
  return Workload(model, tokens, tokens % 10)


def build_retriever(
  keras: Any, _: Wrap, batch: int, length: int, layers: int, width: int
) -> Workload:
  """Builds one encoder for queries and documents, with in-batch negatives."""
  ids = keras.Input([length], dtype="int32")
  x = _encode_tokens(keras, ids, layers, width)
  x = keras.layers.UnitNormalization()(keras.layers.GlobalAveragePooling1D()(x))
  encoder = keras.Model(ids, keras.layers.Reshape([1, width])(x))
  texts = [keras.Input([length], dtype="int32") for _ in range(2)]
  vectors = keras.layers.Concatenate(axis=1)([encoder(x) for x in texts])

  def in_batch_softmax(_: tf.Tensor, vectors: tf.Tensor) -> tf.Tensor:
    scores = 20 * tf.matmul(vectors[:, 0], vectors[:, 1], transpose_b=True)
    return -tf.linalg.diag_part(tf.nn.log_softmax(scores))

  pairs = tuple(np.split(_make_tokens(2 * batch, length), 2))
  unused_labels = np.zeros(batch, np.float32)
  model = keras.Model(texts, vectors)
  return Workload(model, pairs, unused_labels, in_batch_softmax)


def build_u_net(
  keras: Any, _: Wrap, batch: int, side: int, levels: int, width: int
) -> Workload:
  """Builds a U-Net without batch norm, whose loss is the whole batch's Dice."""

  def convolve_twice(x: Any, channels: int) -> Any:
    for _ in range(2):
      x = keras.layers.Conv2D(channels, 3, padding="same", activation="relu")(x)
    return x

  x = inputs = keras.Input([side, side, 3])
  skips = []
  for level in range(levels):
    skips.append(convolve_twice(x, width * 2**level))
    x = keras.layers.MaxPooling2D()(skips[-1])
  x = convolve_twice(x, width * 2**levels)
  for skip in reversed(skips):
    x = keras.layers.Conv2DTranspose(skip.shape[-1], 2, 2)(x)
    x = convolve_twice(keras.layers.Concatenate()([skip, x]), skip.shape[-1])
  outputs = keras.layers.Conv2D(1, 1, activation="sigmoid")(x)

  def dice(masks: tf.Tensor, predictions: tf.Tensor) -> tf.Tensor:
    # This is `keras.losses.Dice`, which Keras 2 does not have.
    overlap = tf.reduce_sum(masks * predictions)
    total = tf.reduce_sum(masks) + tf.reduce_sum(predictions)
    return 1 - 2 * overlap / (total + 1e-7)

  images = _make_examples(batch, side, side, 3)[0]
  masks = (images[..., :1] > 0.8).astype(np.float32)
  return Workload(keras.Model(inputs, outputs), images, masks, dice)


def build_hub_gpt2(
  _keras: Any, _wrap: Wrap, batch: int, length: int, layers: int, width: int
) -> Workload:
  """Builds KerasHub's GPT-2 with random weights."""
  models = importlib.import_module("keras_hub").models
  backbone = models.GPT2Backbone(
    WORDS, layers, 4, width, 4 * width, max_sequence_length=length
  )
  tokens = _make_tokens(batch, length)
  inputs = {"token_ids": tokens, "padding_mask": tokens > 0}
  return Workload(models.GPT2CausalLM(backbone), inputs, np.roll(tokens, -1, 1))


def _encode_tokens(keras: Any, ids: Any, layers: int, width: int) -> Any:
  """Returns the states of a transformer's last layer, with Keras's own mask."""
  x = keras.layers.Embedding(WORDS, width, mask_zero=True)(ids)
  for _ in range(layers):
    branch = keras.layers.MultiHeadAttention(4, width // 4)(x, x)
    x = keras.layers.LayerNormalization()(keras.layers.Add()([x, branch]))
    hidden = keras.layers.Dense(4 * width, activation="gelu")(x)
    branch = keras.layers.Dense(width)(hidden)
    x = keras.layers.LayerNormalization()(keras.layers.Add()([x, branch]))
  return x


def _make_tokens(batch: int, length: int) -> np.ndarray:
  """Returns rows of random ids, of which up to three quarters are padding."""
  random = np.random.default_rng(0)
  lengths = random.integers(length // 4, length + 1, [batch, 1])
  ids = random.integers(1, WORDS, [batch, length], np.int32)
  return ids * (np.arange(length) < lengths)


def _make_examples(*shape: int) -> Tuple[np.ndarray, np.ndarray]:
  random = np.random.default_rng(0)
  return random.random(shape, np.float32), random.integers(10, size=shape[0])


def _make_remat_wrapper(keras: Any) -> Wrap:
  """Returns a layer class that calls a block through `keras.remat`."""

  class Remat(keras.layers.Layer):
    def __init__(self, block: Any) -> None:
      super().__init__()
      self.block = block

    def call(self, x: tf.Tensor, training: bool = False) -> tf.Tensor:
      return keras.remat(lambda x: self.block(x, training=training))(x)

    def build(self, shape: Any) -> None:
      if not self.block.built:
        self.block.build(shape)

    def compute_output_shape(self, shape: Any) -> Any:
      return self.block.compute_output_shape(shape)

  return Remat


MODELS = {
  "dense": build_dense,
  "mobile_net": build_mobile_net,
  "tagger": build_tagger,
  "retriever": build_retriever,
  "u_net": build_u_net,
  "hub_gpt2": build_hub_gpt2,
}


def make_update_fn(
  package: str, method: str, model_name: str, *sizes: int
) -> Callable:
  """Returns a function that calls `fit` for one update.

  Args:
    package: "keras" or "tf_keras".
    method: "plain"; tf-headroom's "micro" or "recompute"; or Keras's
      "accumulate" or "remat".
    model_name: A key of `MODELS`.
    *sizes: The batch size and the other sizes that the model's builder takes.
  """
  keras = importlib.import_module(package)
  wrap = (
    _make_remat_wrapper(keras) if method == "remat" else lambda block: block
  )
  model, x, y, loss = MODELS[model_name](keras, wrap, *sizes)
  batch, options = len(y), {}
  if method == "micro":
    hr.keras.enable_microbatching(model, batch // MICRO_BATCHES)
  elif method == "recompute":
    hr.keras.enable_recomputation(model)
  elif method == "accumulate":
    batch //= MICRO_BATCHES
    options = {"gradient_accumulation_steps": MICRO_BATCHES}
  loss = loss or keras.losses.SparseCategoricalCrossentropy(from_logits=True)
  model.compile(keras.optimizers.Adam(**options), loss)
  data = tf.data.Dataset.from_tensor_slices((x, y))
  data = data.batch(batch, drop_remainder=True).cache()
  data_options = tf.data.Options()
  # The autotuner's thread can delay the end of `fit` by a second.
  data_options.autotune.enabled = False
  data = data.with_options(data_options)
  for _ in data:  # Fills the cache before memory is measured.
    pass
  return lambda: model.fit(data, shuffle=False, verbose=0)


def measure(*job: Any) -> Dict[str, float]:
  """Returns the first update's seconds and two updates' peak growth in MiB."""
  # A tiny update starts TensorFlow's threads and memory pools.
  make_update_fn(job[0], "plain", "dense", 16, 1, 8)()
  update = make_update_fn(*job)
  seconds = []

  def run_two_updates() -> None:
    for _ in range(2):
      start = time.perf_counter()
      update()
      seconds.append(time.perf_counter() - start)

  growth = process_jobs.measure_resident_growth(run_two_updates)
  return {"first": seconds[0], "growth": growth}


if __name__ == "__main__":
  print(json.dumps(measure(*json.loads(sys.argv[1]))))
