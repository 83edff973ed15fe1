"""Fine-tunes GPT-2 within a budget for the memory of the whole process.

`language_model.py --memory_budget` calls this. Run by itself, it makes one
update with stock TensorFlow, on one row, and prints the process's peak.
"""

import gc
import json
import math
import os
import subprocess
import sys
from typing import Any, List, NamedTuple, Optional, Tuple

import gpt2_model
import memory_cap
import numpy as np
import tensorflow.compat.v1 as tf
import training_loop

import tf_headroom as hr

MIB = 2**20
# For what a session adds at the train op's first run, beside its tensors.
_RESERVE_MIB = 150


class Job(NamedTuple):
  model: gpt2_model.Pretrained
  length: int
  batch_size: int
  updates: int
  learning_rate: float
  budget_mib: int
  folder: str


def loss_and_tokens(
  job: Job, rows: tf.Tensor, training: bool
) -> Tuple[tf.Tensor, tf.Tensor]:
  model = gpt2_model.Gpt2(job.model)
  labels = tf.reshape(rows[:, 1:], [-1])
  return hr.chunked_softmax_cross_entropy(
    model.hidden(rows[:, :-1]),
    model.table,
    labels,
    tf.not_equal(labels, gpt2_model.IGNORED),
    training=training,
  )


def minimize(
  job: Job, rows: tf.Tensor, steps: int
) -> Tuple[Any, tf.Tensor, tf.Tensor]:
  """Returns the optimizer, a micro-batch's loss and its tokens."""
  loss, tokens = loss_and_tokens(job, rows, training=True)
  step = tf.train.get_or_create_global_step()  # Counts updates.
  rate = tf.train.polynomial_decay(job.learning_rate, step, job.updates, 0)
  optimizer = hr.AccumulatingOptimizer(
    hr.RecomputingOptimizer(tf.train.AdamOptimizer(rate, epsilon=1e-6)),
    steps,
    transform=hr.clip_by_global_norm(1.0),
  )
  optimizer.minimize(loss, step, weight=tokens)
  return optimizer, loss, tokens


def find_size(job: Job, sample: np.ndarray) -> int:
  """The rows in a micro-batch. A resumed run keeps the size that it had."""
  path = os.path.join(job.folder, "micro_batch_size.json")
  if tf.train.latest_checkpoint(job.folder):
    with open(path) as file:
      return json.load(file)
  rows = tf.placeholder(tf.int32, [None, job.length + 1])
  optimizer, loss, _ = minimize(job, rows, steps=2)
  pairs = optimizer.compute_gradients(loss)
  beside = math.ceil(memory_cap.resident_mib() or 0) + _RESERVE_MIB
  print(f"{beside:,} MiB of the budget go to TensorFlow and the graph.")
  held = sum(v.shape.num_elements() or 0 for v in tf.global_variables()) * 4
  for_tensors = (job.budget_mib - beside) * MIB
  with tf.Session() as session:
    if held < for_tensors:  # Or else the plan says so, and runs nothing.
      session.run(tf.global_variables_initializer())
    plan = hr.find_micro_batch_size(
      session, pairs, {rows: sample[:1]}, max(for_tensors, 1)
    )
  print(plan, flush=True)
  if not plan.size:
    least = beside + math.ceil(plan.peak_bytes / MIB)
    sys.exit(f"Raise --memory_budget to about {least}, or lower --max_length.")
  size = min(plan.size, job.batch_size)
  with open(path, "w") as file:
    json.dump(size, file)
  return size


def train(job: Job, rows: np.ndarray, size: int) -> training_loop.Report:
  rows_in = tf.placeholder(tf.int32, [None, job.length + 1])
  data = tf.data.Dataset.from_tensor_slices(rows_in).shuffle(len(rows), seed=1)
  data = data.repeat().batch(job.batch_size)
  data = data.flat_map(
    lambda x: tf.data.Dataset.from_tensor_slices(x).batch(size)
  )
  source = training_loop.Input(data, {rows_in: rows})
  steps = math.ceil(job.batch_size / size)
  optimizer, loss, tokens = minimize(job, source.batch, steps)
  return training_loop.train(
    optimizer,
    source,
    loss,
    tokens,
    steps=steps,
    updates=job.updates,
    directory=job.folder,
    large=True,
  )


def perplexity(job: Job, rows: np.ndarray, checkpoint: Optional[str]) -> float:
  """By the checkpoint, or else by the pretrained weights."""
  row_in = tf.placeholder(tf.int32, [1, job.length + 1])
  fetches = loss_and_tokens(job, row_in, training=False)
  with tf.Session() as session:
    if checkpoint:
      tf.train.Saver().restore(session, checkpoint)
    else:
      session.run(tf.global_variables_initializer())
    losses, tokens = zip(*(session.run(fetches, {row_in: [x]}) for x in rows))
  return math.exp(np.average(losses, weights=tokens))


def in_a_graph(function: Any, *arguments: object) -> Any:
  """Calls `function` in a graph of its own, whose memory is then freed."""
  with tf.Graph().as_default():
    result = function(*arguments)
  gc.collect()
  return result


def stock_peak(job: Job) -> str:
  """What a process of stock TensorFlow needs for an update on a single row."""
  command = [sys.executable, __file__, job.model.name, str(job.length)]
  child = subprocess.run(command, stdout=subprocess.PIPE, text=True)
  if child.returncode:
    return f"failed with the status {child.returncode}"
  return f"needs {float(child.stdout):,.0f} MiB"


def fine_tune(
  job: Job, lines: List[str], held_out: List[str], compare: bool
) -> None:
  rows, test_rows = (job.model.rows(x, job.length) for x in (lines, held_out))
  if not (len(rows) and len(test_rows)):
    sys.exit("The text has too few tokens. Give a longer one.")
  print(f"{len(rows)} rows of {job.length} tokens, {len(test_rows)} held out.")
  memory_cap.return_freed_blocks()
  with memory_cap.enforced(job.budget_mib, "Raise --memory_budget."):
    size = in_a_graph(find_size, job, rows)
    before = in_a_graph(perplexity, job, test_rows, None)
    print(f"Held-out perplexity before: {before:.2f}", flush=True)
    report = in_a_graph(train, job, rows, size)
    checkpoint = tf.train.latest_checkpoint(job.folder)
    after = in_a_graph(perplexity, job, test_rows, checkpoint)
  training_loop.write_summary(job.folder, "held_out_perplexity", after)
  print(f"Held-out perplexity after: {after:.2f}")
  if report.items_per_second:
    print(f"Tokens per second: {report.items_per_second:.0f}")
  print(
    f"Peak memory of the process: {memory_cap.peak_mib():,.0f} MiB, of a "
    f"budget of {job.budget_mib:,}, at {job.batch_size} rows per update",
    flush=True,
  )
  if compare:
    print(f"Stock TensorFlow, at 1 row per update, {stock_peak(job)}")


def stock_update(model: gpt2_model.Pretrained, length: int) -> None:
  ids = tf.placeholder(tf.int32, [1, length])
  gpt2 = gpt2_model.Gpt2(model)
  losses = tf.nn.sparse_softmax_cross_entropy_with_logits(
    labels=ids[0],
    logits=tf.matmul(gpt2.hidden(ids), gpt2.table, transpose_b=True),
  )
  optimizer = tf.train.AdamOptimizer()
  gradients, variables = zip(
    *optimizer.compute_gradients(tf.reduce_mean(losses))
  )
  gradients, _ = tf.clip_by_global_norm(gradients, 1.0)
  train_op = optimizer.apply_gradients(zip(gradients, variables))
  with tf.Session() as session:
    session.run(tf.global_variables_initializer())
    session.run(train_op, {ids: [np.arange(length) % model.config.vocab_size]})


if __name__ == "__main__":
  tf.logging.set_verbosity(tf.logging.ERROR)
  memory_cap.return_freed_blocks()
  in_a_graph(stock_update, gpt2_model.Pretrained(sys.argv[1]), int(sys.argv[2]))
  print(memory_cap.peak_mib())
