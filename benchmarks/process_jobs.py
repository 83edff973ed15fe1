"""The jobs of benchmarks/process.py. Each needs a process of its own."""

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
  """A graph's runs: two updates of `steps` runs each, and any flush."""

  train_op: Any
  feed: Feed
  steps: int = 1
  flush: Optional[Callable[[], Any]] = None


class HandWrittenAdam(tf.train.Optimizer):
  """Adam with weight decay from elementwise ops, as BERT and its heirs have."""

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


def residual_loss(x: tf.Tensor, layers: int) -> tf.Tensor:
  width = int(x.shape[1])
  for i in range(layers):
    x += tf.tanh(tf.matmul(x, tf.get_variable(f"w{i}", [width, width])))
  return tf.reduce_mean(tf.square(x))


def windowed(opt: Any, loss: Any, feed: Feed, steps: int, **extra: Any) -> Job:
  train_op = opt.minimize(loss, tf.train.get_or_create_global_step(), **extra)
  return Job(train_op, feed, steps, opt.flush)


def stock_clipped(opt: Any, loss: tf.Tensor, feed: Feed) -> Job:
  weights = tf.trainable_variables()
  clipped, _ = tf.clip_by_global_norm(tf.gradients(loss, weights), 1.0)
  return Job(opt.apply_gradients(list(zip(clipped, weights))), feed)


def dense(kind: str, layers: int, width: int) -> Job:
  """Residual layers on a batch so small that activations do not count."""
  x = tf.placeholder(tf.float32, [None, width])
  feed = {x: np.random.RandomState(0).randn(8, width)}
  clip = hr.clip_by_global_norm(1.0)
  if kind.startswith("microbatch"):
    _, pairs, _ = hr.microbatch_gradients(
      lambda part: residual_loss(part, layers), x, 2
    )
    opt = tf.train.AdamOptimizer()
    if kind == "microbatch_wrapped":
      opt = hr.RecomputingOptimizer(opt)
    return Job(opt.apply_gradients(pairs), feed)
  loss = residual_loss(x, layers)
  if kind == "adam":
    opt = hr.AccumulatingOptimizer(
      tf.train.AdamOptimizer(), 2, loss_scale="dynamic", transform=clip
    )
    return windowed(opt, loss, feed, 2)
  if kind == "hand_written":
    opt = hr.AccumulatingOptimizer(HandWrittenAdam(), 2, transform=clip)
    return windowed(opt, loss, feed, 2, weight=tf.shape(x)[0])
  bare = {"stock_adam": tf.train.AdamOptimizer, "stock_hand": HandWrittenAdam}
  return stock_clipped(bare[kind](), loss, feed)


def bert(
  batch: int, stock: bool, layers: int, checkpoint: Optional[str]
) -> Job:
  """Google's model and optimizer, unmodified, as a classifier of 128 tokens."""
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
    return stock_clipped(opt, loss, feed)
  opt = hr.AccumulatingOptimizer(opt, 2, transform=hr.clip_by_global_norm(1.0))
  return windowed(opt, loss, feed, 2, weight=batch)


def recomputed(depth: int, length: int, width: int) -> Job:
  model = memory_models.transformer(depth, 1, length, width, heads=12)
  x = tf.placeholder(tf.float32, [length, width])
  loss = model.loss(x, lambda layer, x: layer(x))
  opt = hr.RecomputingOptimizer(tf.train.AdamOptimizer())
  return Job(opt.minimize(loss), {x: model.batch()})


def resident_mib(field: str) -> float:
  """`VmRSS` is the resident memory now, and `VmHWM` its peak. Linux only."""
  with open("/proc/self/status") as status:
    return next(int(x.split()[1]) for x in status if x.startswith(field)) / 1024


def resident_growth(work: Callable[[], object]) -> float:
  """The MiB by which `work` raises the resident memory, at its peak."""
  with open("/proc/self/clear_refs", "w") as file:
    file.write("5")  # Lowers the kernel's record of the peak to the present.
  before = resident_mib("VmRSS")
  work()
  return resident_mib("VmHWM") - before


def measure(build: Callable[[], Job], meter: bool) -> Dict[str, float]:
  """Runs a job. Memory is in MiB. Times are CPU time, but for `update`."""
  tf.logging.set_verbosity(tf.logging.ERROR)
  with tf.Graph().as_default(), tf.Session() as session:
    # Starts TensorFlow's own threads and pools.
    session.run(tf.matmul(tf.random.normal([64, 64]), tf.ones([64, 64])))
  found = {"tensorflow": resident_mib("VmRSS")}
  with tf.Graph().as_default(), tf.Session() as session:
    start = time.process_time()
    job = build()
    found["build"] = time.process_time() - start
    flush = job.flush and job.flush()
    sizes = [v.shape.num_elements() for v in tf.trainable_variables()]
    found["weights"] = 4 * sum(sizes) / MIB
    session.run(tf.global_variables_initializer())
    start = time.process_time()
    session.run(job.train_op, job.feed)
    found["first_run"] = time.process_time() - start
    for _ in range(job.steps - 1):
      session.run(job.train_op, job.feed)
    start = time.perf_counter()
    for _ in range(job.steps):
      session.run(job.train_op, job.feed)
    found["update"] = time.perf_counter() - start
    if flush is not None:
      session.run(job.train_op, job.feed)
      session.run(flush)
    found["peak"] = resident_mib("VmHWM")
    if meter:
      reports = [
        hr.measure_peak_memory(session, job.train_op, job.feed)
        for _ in range(job.steps)
      ]
      found["meter"] = max(sum(r.total_bytes.values()) for r in reports) / MIB
      found["metered_peak"] = resident_mib("VmHWM")
  return found


if __name__ == "__main__":
  with_meter, name, *arguments = json.loads(sys.argv[1])
  print(json.dumps(measure(lambda: globals()[name](*arguments), with_meter)))
