"""The jobs of benchmarks/keras_fit.py. Each needs a process of its own."""

import importlib
import json
import sys
import time
from typing import Any, Callable, Dict, Tuple

import numpy as np
import process_jobs
import tensorflow as tf

import tf_headroom as hr

Work = Tuple[Any, np.ndarray, np.ndarray]
Wrap = Callable[[Any], Any]
MICRO_BATCHES = 16


def dense(keras: Any, wrap: Wrap, batch: int, layers: int, width: int) -> Work:
  """`wrap` gets groups of six layers, the square root of 36."""
  x = inputs = keras.Input([32])
  for first in range(0, layers, 6):
    group = [
      keras.layers.Dense(width, activation="tanh")
      for _ in range(min(6, layers - first))
    ]
    x = wrap(keras.Sequential(group))(x)
  model = keras.Model(inputs, keras.layers.Dense(10)(x))
  return (model, *_examples(batch, 32))


def mobile_net(keras: Any, wrap: Wrap, batch: int, side: int) -> Work:
  """`wrap` gets the parts between residual sums."""
  model = keras.applications.MobileNetV2(
    (side, side, 3), weights=None, classes=10, classifier_activation=None
  )
  ends = [x.output for x in model.layers if x.name.endswith("_add")][1::2]
  parts = zip([model.input, *ends], [*ends, model.output])
  x = inputs = keras.Input([side, side, 3])
  for start, end in parts:
    x = wrap(keras.Model(start, end))(x)
  return (keras.Model(inputs, x), *_examples(batch, side, side, 3))


def _examples(*shape: int) -> Tuple[np.ndarray, np.ndarray]:
  random = np.random.default_rng(0)
  return random.random(shape, np.float32), random.integers(10, size=shape[0])


def _remat(keras: Any) -> Wrap:
  class Remat(keras.layers.Layer):
    def __init__(self, part: Any) -> None:
      super().__init__()
      self.part = part

    def call(self, x: tf.Tensor, training: bool = False) -> tf.Tensor:
      return keras.remat(lambda x: self.part(x, training=training))(x)

    def build(self, shape: Any) -> None:
      if not self.part.built:
        self.part.build(shape)

    def compute_output_shape(self, shape: Any) -> Any:
      return self.part.compute_output_shape(shape)

  return Remat


def update_of(package: str, method: str, work: str, *sizes: int) -> Callable:
  """A function that calls `fit` for one update."""
  keras = importlib.import_module(package)
  wrap = _remat(keras) if method == "remat" else lambda part: part
  model, x, y = globals()[work](keras, wrap, *sizes)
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
  steady = tf.data.Options()
  steady.autotune.enabled = False  # Its thread can delay `fit`'s end by 1 s.
  data = data.with_options(steady)
  for _ in data:  # So that the inputs are resident before the step.
    pass
  return lambda: model.fit(data, shuffle=False, verbose=0)


def measure(*job: Any) -> Dict[str, float]:
  """The first update's seconds, and the MiB by which two raise the peak."""
  update_of(job[0], "plain", "dense", 16, 1, 8)()  # Starts threads and pools.
  update = update_of(*job)
  seconds = []

  def two_updates() -> None:
    for _ in range(2):
      start = time.perf_counter()
      update()
      seconds.append(time.perf_counter() - start)

  growth = process_jobs.resident_growth(two_updates)
  return {"first": seconds[0], "growth": growth}


if __name__ == "__main__":
  print(json.dumps(measure(*json.loads(sys.argv[1]))))
