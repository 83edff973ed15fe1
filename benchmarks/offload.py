"""Measures what `offload` takes off the accelerator, and what it sends.

    python benchmarks/offload.py

A second logical CPU stands for the accelerator, so nothing here is timed. Sizes
are in copies (W) of the model's weights. A peak is the `total_bytes` of
`hr.measure_peak_memory`, over the two micro-batches of the second window. For
Keras, the traced step is put into a Session's graph, to be measured alike.
"""

from typing import Any, Callable, Dict, List, NamedTuple, Optional

from absl import app, flags
import numpy as np
import process_jobs
import tensorflow.compat.v1 as tf
import timing

import tf_headroom as hr
from tf_headroom._src.testing import keras_testlib, training_testlib

FLAGS = flags.FLAGS
flags.DEFINE_bool("quick", False, "A tiny model, to check that all of it runs.")

ACCELERATOR = "/device:CPU:1"
STEPS, BATCH = 2, 8


class Job(NamedTuple):
  """A training step in a graph of its own."""

  inputs: tf.Tensor
  train_op: Any
  initializer: Any
  initial_values: Dict[tf.Tensor, np.ndarray]
  weights: List[Any]


def compute_loss(x: tf.Tensor, weights: List[Any]) -> tf.Tensor:
  for weight in weights:
    x += tf.tanh(tf.matmul(x, weight))
  return tf.reduce_mean(tf.square(x))


def build_in_session(
  make_optimizer: Callable[[], tf.train.Optimizer],
) -> Callable[[List[np.ndarray], Optional[str]], Job]:
  def build(initial: List[np.ndarray], offload: Optional[str]) -> Job:
    with tf.Graph().as_default(), tf.device(ACCELERATOR):
      x = tf.placeholder(tf.float32, [BATCH, len(initial[0])])
      fed = [tf.placeholder(tf.float32, value.shape) for value in initial]
      weights = [tf.Variable(value) for value in fed]
      opt = hr.AccumulatingOptimizer(make_optimizer(), STEPS, offload=offload)
      train_op = opt.minimize(compute_loss(x, weights))
      initializer = tf.global_variables_initializer()
    return Job(x, train_op, initializer, dict(zip(fed, initial)), weights)

  return build


def build_with_keras(initial: List[np.ndarray], offload: Optional[str]) -> Job:
  keras = keras_testlib.PACKAGES[0]
  with tf.device(ACCELERATOR):
    weights = [keras.Variable(value) for value in initial]
    inner = keras.optimizers.AdamW(weight_decay=0.1)
    opt = hr.keras.AccumulatingOptimizer(inner, STEPS, offload=offload)
    opt.build(weights)

  @tf.function(autograph=False)
  def step(x: tf.Tensor) -> None:
    with tf.device(ACCELERATOR):
      opt.minimize(lambda: compute_loss(x, weights), weights)

  traced = step.get_concrete_function(tf.TensorSpec([BATCH, len(initial[0])]))
  values = {id(v.handle): v.numpy() for v in traced.variables}
  with tf.Graph().as_default():
    (x,), ends, handles = keras_testlib.import_step(traced)
    feeds, fills = {}, []
    for key, value in values.items():
      with tf.device(handles[key].device):
        fed = tf.placeholder(value.dtype, value.shape)
        fills.append(
          tf.raw_ops.AssignVariableOp(resource=handles[key], value=fed)
        )
      feeds[fed] = value
    reads = [
      tf.raw_ops.ReadVariableOp(resource=handles[id(w.handle)], dtype=w.dtype)
      for w in weights
    ]
  return Job(x, ends, fills, feeds, reads)


def measure(job: Job, model_bytes: int) -> Any:
  """Returns the weights after two windows, and the cells of a row."""
  random = np.random.RandomState(0)
  config = tf.ConfigProto(device_count={"CPU": 2})
  with tf.Session(graph=job.inputs.graph, config=config) as session:
    session.run(job.initializer, job.initial_values)
    feeds = [
      {job.inputs: random.normal(size=job.inputs.shape.as_list())}
      for _ in range(2 * STEPS)
    ]
    sent = [
      sum(
        training_testlib.bytes_sent(
          training_testlib.trace(session, job.train_op, x)
        )
      )
      for x in feeds[:STEPS]
    ]
    peaks = [
      hr.measure_peak_memory(session, job.train_op, x).total_bytes
      for x in feeds[STEPS:]
    ]
    weights = session.run(job.weights)

  def find_peak(device: str) -> int:
    sizes = (n for x in peaks for name, n in x.items() if name.endswith(device))
    return max(sizes, default=0)

  sizes = [find_peak("CPU:1"), find_peak("CPU:0"), *sent]
  return weights, [f"{size / model_bytes:.2f}" for size in sizes]


def main(_: List[str]) -> None:
  tf.logging.set_verbosity(tf.logging.ERROR)
  tf.enable_resource_variables()
  training_testlib.use_two_cpus()
  depth, width = (2, 8) if FLAGS.quick else (64, 768)
  random = np.random.RandomState(1)
  initial = list(np.float32(random.normal(0, 0.02, [depth, width, width])))
  builds = {
    "Session, Adam": build_in_session(tf.train.AdamOptimizer),
    "Session, a hand-written Adam": build_in_session(
      process_jobs.HandWrittenAdam
    ),
  }
  if keras_testlib.PACKAGES and keras_testlib.is_3(keras_testlib.PACKAGES[0]):
    builds["Keras 3, AdamW"] = build_with_keras
  rows = []
  for title, build in builds.items():
    plain = None
    for offload in None, "slots", "all":
      with training_testlib.copying_transfers():
        job = build(initial, offload)
      weights, cells = measure(job, sum(x.nbytes for x in initial))
      plain = plain or weights
      difference = max(abs(a - b).max() for a, b in zip(weights, plain))
      rows.append([title, offload, *cells, f"{difference:.0e}"])
  header = ["work", "offload", "accelerator's peak", "host's peak"]
  header += ["sent by a run that adds", "by one that updates", "error"]
  timing.print_table(header, rows)


if __name__ == "__main__":
  app.run(main)
