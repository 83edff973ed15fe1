"""Builds and measures the training jobs of benchmarks/process.py.

Run as a script, it measures the one job that its JSON argument describes, so
that each job has a process, and a memory peak, of its own.
"""

import json
import sys
import time
from typing import Any, Callable, Dict, NamedTuple, Optional

import memory_models
import numpy as np
import tensorflow.compat.v1 as tf

import tf_headroom as hr

MIB = 2**20
Feed = Dict[tf.Tensor, np.ndarray]


class Job(NamedTuple):
  """A train op and the way to run it.

  Attributes:
    train_op: The op to run for each micro-batch.
    feed: The feed dict of `train_op`.
    steps: The number of micro-batches per update.
    flush: The accumulating optimizer's `flush` method, if there is one.
  """

  train_op: Any
  feed: Feed
  steps: int = 1
  flush: Optional[Callable[[], Any]] = None


class HandWrittenAdam(tf.train.Optimizer):
  """AdamW written with elementwise ops, like the optimizer in BERT's code."""

  def __init__(self) -> None:
    super().__init__(False, "HandWrittenAdam")

  def apply_gradients(self, pairs: Any, global_step: Any = None) -> Any:
    writes = []
    for g, w in pairs:
      m, v = (
        tf.get_variable(
          f"{w.op.name}/{name}",
          w.shape,
          initializer=tf.zeros_initializer(),
          trainable=False,
        )
        for name in "mv"
      )
      new_m, new_v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * tf.square(g)
      step = new_m / (tf.sqrt(new_v) + 1e-6) + 0.01 * w
      writes += [w.assign(w - 1e-4 * step), m.assign(new_m), v.assign(new_v)]
    return tf.group(writes)


def compute_residual_loss(x: tf.Tensor, layers: int) -> tf.Tensor:
  width = int(x.shape[1])
  for i in range(layers):
    x += tf.tanh(tf.matmul(x, tf.get_variable(f"w{i}", [width, width])))
  return tf.reduce_mean(tf.square(x))


def make_accumulating_job(
  opt: Any, loss: Any, feed: Feed, steps: int, **extra: Any
) -> Job:
  train_op = opt.minimize(loss, tf.train.get_or_create_global_step(), **extra)
  return Job(train_op, feed, steps, opt.flush)


def make_stock_job(opt: Any, loss: tf.Tensor, feed: Feed) -> Job:
  """Returns a job that clips and applies gradients without tf-headroom."""
  weights = tf.trainable_variables()
  clipped, _ = tf.clip_by_global_norm(tf.gradients(loss, weights), 1.0)
  return Job(opt.apply_gradients(list(zip(clipped, weights))), feed)


def build_dense_job(kind: str, layers: int, width: int) -> Job:
  """Builds residual layers on a tiny batch, so that weights dominate memory.

  `kind` selects the optimizer. `_JOB_TITLES` in process.py describes each kind.
  """
  x = tf.placeholder(tf.float32, [None, width])
  feed = {x: np.random.RandomState(0).randn(8, width)}
  clip = hr.clip_by_global_norm(1.0)
  if kind.startswith("microbatch"):
    _, pairs, _ = hr.microbatch_gradients(
      lambda part: compute_residual_loss(part, layers), x, 2
    )
    opt = tf.train.AdamOptimizer()
    if kind == "microbatch_wrapped":
      opt = hr.RecomputingOptimizer(opt)
    return Job(opt.apply_gradients(pairs), feed)
  loss = compute_residual_loss(x, layers)
  if kind == "adam":
    opt = hr.AccumulatingOptimizer(
      tf.train.AdamOptimizer(), 2, loss_scale="dynamic", transform=clip
    )
    return make_accumulating_job(opt, loss, feed, 2)
  if kind == "hand_written":
    opt = hr.AccumulatingOptimizer(HandWrittenAdam(), 2, transform=clip)
    return make_accumulating_job(opt, loss, feed, 2)
  optimizer_classes = {
    "stock_adam": tf.train.AdamOptimizer,
    "stock_hand": HandWrittenAdam,
  }
  return make_stock_job(optimizer_classes[kind](), loss, feed)


def build_bert_job(
  batch: int, stock: bool, layers: int, checkpoint: Optional[str]
) -> Job:
  """Builds a 128-token classifier from Google's BERT model and optimizer."""
  from bert import modeling, optimization

  config = modeling.BertConfig(
    30522, num_hidden_layers=layers, type_vocab_size=2
  )
  ids = tf.placeholder(tf.int32, [batch, 128])
  feed = {ids: np.random.RandomState(0).randint(30522, size=[batch, 128])}
  model = modeling.BertModel(config, is_training=True, input_ids=ids)
  if checkpoint:
    tf.train.init_from_checkpoint(checkpoint, {"bert/": "bert/"})
  logits = tf.layers.dense(model.get_pooled_output(), 2)
  loss = tf.losses.sparse_softmax_cross_entropy(ids[:, 0] % 2, logits)
  opt = optimization.AdamWeightDecayOptimizer(
    2e-5, 0.01, exclude_from_weight_decay=["LayerNorm", "bias"]
  )
  if stock:
    return make_stock_job(opt, loss, feed)
  opt = hr.AccumulatingOptimizer(opt, 2, transform=hr.clip_by_global_norm(1.0))
  return make_accumulating_job(opt, loss, feed, 2)


def build_recomputed_job(depth: int, length: int, width: int) -> Job:
  """Builds a transformer that trains with `hr.RecomputingOptimizer`."""
  model = memory_models.build_transformer(depth, 1, length, width, heads=12)
  x = tf.placeholder(tf.float32, [length, width])
  loss = model.loss(x, lambda layer, x: layer(x))
  opt = hr.RecomputingOptimizer(tf.train.AdamOptimizer())
  return Job(opt.minimize(loss), {x: model.make_batch()})


JOBS = {
  "dense": build_dense_job,
  "bert": build_bert_job,
  "recomputed": build_recomputed_job,
}


def read_resident_mib(field: str) -> float:
  """Reads `VmRSS` (resident memory) or `VmHWM` (its peak) from /proc."""
  with open("/proc/self/status") as status:
    return next(int(x.split()[1]) for x in status if x.startswith(field)) / 1024


def measure_resident_growth(work: Callable[[], object]) -> float:
  """Returns how many MiB `work()` adds to resident memory at its peak."""
  with open("/proc/self/clear_refs", "w") as file:
    file.write("5")  # Resets the recorded peak to the current usage.
  before = read_resident_mib("VmRSS")
  work()
  return read_resident_mib("VmHWM") - before


def measure(build: Callable[[], Job], trace_memory: bool) -> Dict[str, float]:
  """Runs two updates of a job, and measures the process.

  Returns:
    A dict. In MiB: "tensorflow" is the process before the job is built,
      "weights" is the model, and "peak" is the process's peak. In CPU-seconds:
      "build" and "first_run". In wall-clock seconds: "update". With
      `trace_memory`, "meter" is the total that `hr.measure_peak_memory`
      reports, and "metered_peak" is the process's peak after that call.
  """
  tf.logging.set_verbosity(tf.logging.ERROR)
  with tf.Graph().as_default(), tf.Session() as session:
    # Starts TensorFlow's own threads and pools.
    session.run(tf.matmul(tf.random.normal([64, 64]), tf.ones([64, 64])))
  result = {"tensorflow": read_resident_mib("VmRSS")}
  with tf.Graph().as_default(), tf.Session() as session:
    start = time.process_time()
    job = build()
    result["build"] = time.process_time() - start
    flush = job.flush() if job.flush else None
    sizes = [v.shape.num_elements() for v in tf.trainable_variables()]
    result["weights"] = 4 * sum(sizes) / MIB
    session.run(tf.global_variables_initializer())
    start = time.process_time()
    session.run(job.train_op, job.feed)
    result["first_run"] = time.process_time() - start
    for _ in range(job.steps - 1):
      session.run(job.train_op, job.feed)
    start = time.perf_counter()
    for _ in range(job.steps):
      session.run(job.train_op, job.feed)
    result["update"] = time.perf_counter() - start
    if flush is not None:
      session.run(job.train_op, job.feed)
      session.run(flush)
    result["peak"] = read_resident_mib("VmHWM")
    if trace_memory:
      reports = [
        hr.measure_peak_memory(session, job.train_op, job.feed)
        for _ in range(job.steps)
      ]
      result["meter"] = max(sum(r.total_bytes.values()) for r in reports) / MIB
      result["metered_peak"] = read_resident_mib("VmHWM")
  return result


if __name__ == "__main__":
  trace_memory, name, *arguments = json.loads(sys.argv[1])
  print(json.dumps(measure(lambda: JOBS[name](*arguments), trace_memory)))
