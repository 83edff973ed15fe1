"""Fine-tunes GPT-2 on a text file, within a memory budget for the process.

    python -m examples.gpt2.gpt2_tuning --text=book.txt --memory_budget=3400

The example finds the largest micro-batch that fits the budget, and trains with
gradient accumulation, recomputation and a chunked cross-entropy loss. It needs
Linux. Ctrl-C saves a checkpoint, and the same command resumes training. See
docs/long_contexts.md.
"""

import json
import math
import os
import subprocess
import sys
import tempfile
from typing import NamedTuple, Optional

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

from absl import flags, logging
import numpy as np
import tensorflow.compat.v1 as tf

from examples.gpt2 import gpt2_baseline, gpt2_model
from examples.shared import memory_cap, pretrained, text_corpus, training_loop
import tf_headroom as hr

FLAGS = flags.FLAGS
flags.DEFINE_string(
  "text", None, "A text file. Default: Python's language reference."
)
flags.DEFINE_string("encoding", None, "The file's encoding, if not UTF-8.")
flags.DEFINE_string(
  "model", "openai-community/gpt2", "A folder, or a name on huggingface.co."
)
flags.DEFINE_string(
  "output_dir",
  os.path.join(tempfile.gettempdir(), "tf_headroom", "gpt2_tuning"),
  "Where checkpoints and summaries go. A run that is there is resumed.",
)
flags.DEFINE_integer(
  "memory_budget", 3400, "The process is killed above this many MiB.", 1
)
flags.DEFINE_integer(
  "max_length", None, "Tokens per row. Default: the model's context length.", 1
)
flags.DEFINE_integer("batch_size", 4, "Rows per update.", 1)
flags.DEFINE_integer("updates", 10, "Updates to train for.", 1)
flags.DEFINE_float(
  "learning_rate", 1e-4, "Adam's initial learning rate, which decays to 0."
)
flags.register_validator(
  "learning_rate", lambda rate: 0 < rate < math.inf, "must be positive"
)
flags.DEFINE_bool(
  "compare", True, "After training, measure stock TensorFlow's peak memory."
)

MIB = 2**20
# What sessions hold beside tensors: mostly their copies of the graph.
_SESSION_BYTES, _SESSION_BYTES_PER_OP = 100 * MIB, 16 * 1024


class Job(NamedTuple):
  model: gpt2_model.Pretrained
  length: int
  batch_size: int
  updates: int
  learning_rate: float
  budget_mib: int
  folder: str


class Training:
  """The one graph that is searched, trained and evaluated."""

  def __init__(self, job: Job, rows: np.ndarray) -> None:
    self._job, self._sample = job, rows[:1]
    rows_in = tf.placeholder(tf.int32, [None, job.length + 1])
    self._size = size = tf.placeholder(tf.int64, [])
    data = tf.data.Dataset.from_tensor_slices(rows_in).shuffle(
      len(rows), seed=1
    )
    data = data.repeat().batch(job.batch_size)
    data = data.flat_map(
      lambda batch: tf.data.Dataset.from_tensor_slices(batch).batch(size)
    )
    data = data.map(lambda part: (part, (job.batch_size + size - 1) // size))
    self._feed = {rows_in: rows}
    self._source = training_loop.Input(data, self._feed)
    self._rows, steps = self._source.batch

    model = gpt2_model.Gpt2(job.model)
    labels = tf.reshape(self._rows[:, 1:], [-1])
    self._loss, self._tokens = hr.chunked_softmax_cross_entropy(
      model.hidden(self._rows[:, :-1]),
      model.table,
      labels,
      tf.not_equal(labels, gpt2_model.IGNORED),
    )
    step = tf.train.get_or_create_global_step()  # Counts updates.
    rate = tf.train.polynomial_decay(job.learning_rate, step, job.updates, 0)
    self._optimizer = hr.AccumulatingOptimizer(
      hr.RecomputingOptimizer(tf.train.AdamOptimizer(rate, epsilon=1e-6)),
      steps,
      transform=hr.clip_by_global_norm(1.0),
    )
    self._optimizer.minimize(self._loss, step, weight=self._tokens)
    self._weights = tf.trainable_variables()
    self._saver = tf.train.Saver(self._weights)

  def find_size(self) -> int:
    """The rows in a micro-batch. A resumed run keeps the size that it had."""
    path = os.path.join(self._job.folder, "micro_batch_size.json")
    if tf.train.latest_checkpoint(self._job.folder):
      with open(path) as file:
        return json.load(file)
    pairs = self._optimizer.compute_gradients(self._loss)
    ops = len(self._loss.graph.get_operations())
    reserve = (_SESSION_BYTES + ops * _SESSION_BYTES_PER_OP) / MIB
    beside = math.ceil((memory_cap.resident_mib() or 0) + reserve)
    print(f"{beside:,} MiB of the budget go to TensorFlow and the graph.")
    budget = (self._job.budget_mib - beside) * MIB
    weights = sum(v.shape.num_elements() * 4 for v in self._weights)
    if budget < 4 * weights:  # With Adam's two slots, and the sums.
      _ask_for_more(beside + 4 * weights / MIB, ", plus room for a row.")
    with tf.Session() as session:
      # The gradients need no slots and no sums, but the plan counts them.
      session.run(tf.variables_initializer(self._weights))
      plan = hr.find_micro_batch_size(
        session,
        pairs,
        {self._rows: self._sample},
        budget,
        max_size=self._job.batch_size,
      )
    print(plan, flush=True)
    if not plan.size:
      if plan.usual_peak_bytes > budget:
        needed = beside + plan.usual_peak_bytes / MIB
        _ask_for_more(needed, ", or lower --max_length.")
      # A chance is worth taking here: the cap is enforced, and a run resumes.
      safe = _with_margin(beside + plan.peak_bytes / MIB)
      print(
        "Training goes on with micro-batches of 1 row, which fit in the usual "
        f"order of the ops. Every order fits with --memory_budget={safe}.",
        flush=True,
      )
    size = max(plan.size, 1)
    with open(path, "w") as file:
      json.dump(size, file)
    return size

  def train(self, size: int) -> training_loop.Report:
    self._feed[self._size] = size
    return training_loop.train(
      self._optimizer,
      self._source,
      self._loss,
      self._tokens,
      steps=math.ceil(self._job.batch_size / size),
      updates=self._job.updates,
      directory=self._job.folder,
      large=True,
    )

  def perplexity(self, rows: np.ndarray, checkpoint: Optional[str]) -> float:
    """By the checkpoint, or else by the pretrained weights."""
    with tf.Session() as session:
      if checkpoint:
        self._saver.restore(session, checkpoint)
      else:
        session.run([v.initializer for v in self._weights])
      runs = [
        session.run([self._loss, self._tokens], {self._rows: [row]})
        for row in rows
      ]
    losses, tokens = zip(*runs)
    with np.errstate(over="ignore"):
      return float(np.exp(np.average(losses, weights=tokens)))


def _with_margin(mib: float) -> int:
  """Resident memory varies from run to run."""
  return math.ceil(1.02 * mib)


def _ask_for_more(mib: float, ending: str) -> None:
  sys.exit(f"Raise --memory_budget to at least {_with_margin(mib)}{ending}")


def stock_peak(job: Job) -> str:
  """What a process of stock TensorFlow needs for an update on a single row."""
  command = [
    sys.executable,
    "-m",
    gpt2_baseline.__name__,
    job.model.name,
    str(job.length),
  ]
  child = subprocess.run(command, stdout=subprocess.PIPE, text=True)
  if child.returncode:
    return f"failed with the status {child.returncode}"
  return f"needs {float(child.stdout):,.0f} MiB"


def prepare_job(corpus: text_corpus.Corpus) -> Job:
  """Opens the model, checks the flags, and prepares the output folder."""
  model = gpt2_model.Pretrained(FLAGS.model)
  positions = model.config.n_positions
  length = FLAGS.max_length or positions
  if length > positions:
    raise pretrained.ModelError(
      f"it has {positions} positions, fewer than --max_length={length}."
    )
  training_loop.claim(
    FLAGS.output_dir,
    text=corpus.checksum,
    model=model.name,
    max_length=length,
    batch_size=FLAGS.batch_size,
    updates=FLAGS.updates,
    learning_rate=FLAGS.learning_rate,
  )
  print(f"Checkpoints go to {FLAGS.output_dir}")
  return Job(
    model,
    length,
    FLAGS.batch_size,
    FLAGS.updates,
    FLAGS.learning_rate,
    FLAGS.memory_budget,
    FLAGS.output_dir,
  )


def fine_tune(job: Job, corpus: text_corpus.Corpus) -> None:
  """Trains under the memory cap, and prints perplexity, speed and memory."""
  rows = job.model.rows(corpus.train, job.length)
  test_rows = job.model.rows(corpus.held_out, job.length)
  if not (len(rows) and len(test_rows)):
    sys.exit("The text has too few tokens. Give a longer one.")
  print(f"{len(rows)} rows of {job.length} tokens, {len(test_rows)} held out.")
  memory_cap.return_freed_blocks()
  resumed = tf.train.latest_checkpoint(job.folder)
  with memory_cap.enforced(
    job.budget_mib, "Raise --memory_budget.", "Run this example on Linux."
  ):
    with tf.Graph().as_default():
      training = Training(job, rows)
      size = training.find_size()
      before = training.perplexity(test_rows, None)
      print(f"Held-out perplexity before: {before:.2f}", flush=True)
      memory_cap.trim()
      report = training.train(size)
      checkpoint = tf.train.latest_checkpoint(job.folder)
      after = training.perplexity(test_rows, checkpoint)
  training_loop.write_summary(job.folder, "held_out_perplexity", after)
  print(f"Held-out perplexity after: {after:.2f}")
  if not after < before:
    print("That is no better. Try a lower --learning_rate.")
  if checkpoint == resumed:
    print("This run had already ended. For a new one, change --output_dir.")
    return
  if report.items_per_second:
    print(f"Tokens per second: {report.items_per_second:.0f}")
  print(
    f"Peak memory of the process: {memory_cap.peak_mib():,.0f} MiB, of a "
    f"budget of {job.budget_mib:,}, at {job.batch_size} rows per update",
    flush=True,
  )
  if FLAGS.compare:
    print(f"Stock TensorFlow, at 1 row per update, {stock_peak(job)}")


def main() -> None:
  logging.set_verbosity(logging.WARNING)  # The hub's client logs each request.
  try:
    corpus = text_corpus.load(FLAGS.text, FLAGS.encoding)
    fine_tune(prepare_job(corpus), corpus)
  except text_corpus.TextError as error:
    sys.exit(str(error))
  except pretrained.ModelError as error:
    sys.exit(f"Cannot use --model={FLAGS.model}: {error}")


if __name__ == "__main__":
  training_loop.run(main)
