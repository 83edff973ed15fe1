"""Measures how well `enable_microbatching(model, "auto")` fills a budget.

    python benchmarks/keras_budget.py [--models=dense] [--modes=plain,xla]

Each job trains for three steps in a fresh process, with the allocators' default
settings. Its growth is its peak, less that of a process which trains the same
model at a tiny size. That takes off TensorFlow itself, and the tracing.
"""

import json
import os
import subprocess
import sys
import time
from typing import Any, Dict, Tuple
from unittest import mock

from absl import app, flags
import numpy as np
import process_jobs
import tensorflow.compat.v1 as tf
import timing

import tf_headroom as hr
from tf_headroom._src.keras import sizing

FLAGS = flags.FLAGS
flags.DEFINE_bool("quick", False, "Tiny sizes, to check that all of it runs.")
flags.DEFINE_list("models", ["dense", "convolutional", "attention"], "Models.")
flags.DEFINE_list("modes", ["plain", "onednn", "xla"], "How they run.")
flags.DEFINE_integer("budget", 256, "The budget, in MiB.")
flags.DEFINE_string("job", None, "Internal: the job of a child process.")


def make_dense(keras: Any, width: int) -> Tuple[Any, np.ndarray]:
  layers = [keras.layers.Dense(2 * width, "gelu") for _ in range(8)]
  model = keras.Sequential([*layers, keras.layers.Dense(1)])
  return model, np.ones([64 * width, 16], np.float32)


def make_convolutional(keras: Any, width: int) -> Tuple[Any, np.ndarray]:
  layers = [
    keras.layers.Conv2D(4, 3, padding="same", activation="relu")
    for _ in range(6)
  ]
  head = [keras.layers.GlobalAveragePooling2D(), keras.layers.Dense(1)]
  shape = [width // 2, width // 2, width // 2, 1]
  return keras.Sequential(layers + head), np.ones(shape, np.float32)


def make_attention(keras: Any, width: int) -> Tuple[Any, np.ndarray]:
  layers, ids = keras.layers, keras.Input([width], dtype="int32")
  h = layers.Embedding(1000, width // 4)(ids)
  for _ in range(2):
    attended = layers.MultiHeadAttention(4, width // 16, dropout=0.1)(h, h)
    h = layers.LayerNormalization()(h + attended)
    inner = layers.Dense(width, "gelu")(h)
    h = layers.LayerNormalization()(h + layers.Dense(width // 4)(inner))
  output = layers.Dense(1)(layers.GlobalAveragePooling1D()(h))
  return keras.Model(ids, output), np.ones([width // 4, width], np.int32)


def train(name: str, width: int, compiles: bool, mib: int) -> Dict[str, Any]:
  """Trains in this process, and returns its peak and the search's result."""
  import keras

  tf.logging.set_verbosity(tf.logging.ERROR)
  model, x = globals()["make_" + name](keras, width)
  model.compile("adam", "mse", jit_compile=compiles)
  hr.keras.enable_microbatching(model, "auto", memory_budget=mib * 2**20)
  result: Dict[str, Any] = {}
  choose = sizing.choose

  def choose_and_time(*arguments: Any) -> Any:
    start = time.perf_counter()
    choice = choose(*arguments)
    result.update(seconds=time.perf_counter() - start, size=choice.setting.size)
    result["search_peak"] = process_jobs.read_resident_mib("VmHWM")
    return choice

  with mock.patch.object(sizing, "choose", choose_and_time):
    for _ in range(1 if compiles else 3):  # XLA takes one block in each step.
      model.train_on_batch(x, np.ones([len(x), 1], np.float32))
  return dict(
    result, peak=process_jobs.read_resident_mib("VmHWM"), batch=len(x)
  )


def run_job(name: str, width: int, mode: str) -> Dict[str, Any]:
  environment = dict(
    os.environ,
    TF_CPP_MIN_LOG_LEVEL="2",
    TF_ENABLE_ONEDNN_OPTS=str(int(mode == "onednn")),
  )
  job = json.dumps([name, width, mode == "xla", FLAGS.budget])
  command = [sys.executable, __file__, "--job=" + job]
  return json.loads(
    subprocess.check_output(command, env=environment).splitlines()[-1]
  )


def main(_: object) -> None:
  if FLAGS.job:
    print(json.dumps(train(*json.loads(FLAGS.job))))
    return
  rows = []
  for name in FLAGS.models[: 1 if FLAGS.quick else None]:
    for mode in FLAGS.modes[: 1 if FLAGS.quick else None]:
      tiny = run_job(name, 16, mode)
      real = tiny if FLAGS.quick else run_job(name, 256, mode)
      shares = [
        f"{(real[key] - tiny['peak']) / FLAGS.budget:.0%}"
        for key in ("search_peak", "peak")
      ]
      size = f"{real['size'] or real['batch']} of {real['batch']}"
      rows.append([name, mode, size, f"{real['seconds']:.1f}", *shares])
  header = [
    "model",
    "mode",
    "size",
    "search, s",
    "growth in the search",
    "growth",
  ]
  timing.print_table(header, rows)


if __name__ == "__main__":
  app.run(main)
