"""Builds and measures the training jobs of benchmarks/keras_fit.py.

Run as a script, it measures the one job that its JSON argument describes, so
that each job has a process, and a memory peak, of its own.
"""

import importlib
import json
import sys
import time
from typing import Any, Callable, Dict, Tuple

import numpy as np
import process_jobs
import tensorflow as tf

import tf_headroom as hr

Workload = Tuple[Any, np.ndarray, np.ndarray]  # A model, inputs and labels.
Wrap = Callable[[Any], Any]  # Wraps a block of layers, as for `keras.remat`.
MICRO_BATCHES = 16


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
  return (model, *_make_examples(batch, 32))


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
  return (keras.Model(inputs, x), *_make_examples(batch, side, side, 3))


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


MODELS = {"dense": build_dense, "mobile_net": build_mobile_net}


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
  model, x, y = MODELS[model_name](keras, wrap, *sizes)
  batch, options = len(x), {}
  if method == "micro":
    hr.keras.enable_microbatching(model, batch // MICRO_BATCHES)
  elif method == "recompute":
    hr.keras.enable_recomputation(model)
  elif method == "accumulate":
    batch //= MICRO_BATCHES
    options = {"gradient_accumulation_steps": MICRO_BATCHES}
  loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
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
