"""Fine-tunes GPT-2 on a text file, within a memory budget for the process.

    python -m examples.gpt2.gpt2_tuning --text=book.txt --memory_budget=4200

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
  "memory_budget", 4200, "The process is killed above this many MiB.", 1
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
# An estimate of the memory that sessions hold in addition to tensors. Most of
# it is their copies of the graph.
_SESSION_BYTES, _SESSION_BYTES_PER_OP = 100 * MIB, 16 * 1024
# The rest of the free memory is for the gaps that the allocator leaves.
_USABLE_SHARE = 0.8


class Job(NamedTuple):
  """The model and the settings of one fine-tuning run."""

  model: gpt2_model.Pretrained
  length: int
  batch_size: int
  updates: int
  learning_rate: float
  budget_mib: int
  folder: str


class Trainer:
  """Builds one graph, and uses it to size micro-batches, train and evaluate.

  The micro-batch size is a placeholder, so that it can be chosen after the
  graph is built.
  """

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
    # Pair each micro-batch with the number of micro-batches per update.
    data = data.map(lambda part: (part, (job.batch_size + size - 1) // size))
    self._feed = {rows_in: rows}
    self._source = training_loop.Input(data, self._feed)
    self._rows, steps = self._source.batch

    model = gpt2_model.Gpt2(job.model)
    labels = tf.reshape(self._rows[:, 1:], [-1])
    self._loss, self._tokens = hr.chunked_softmax_cross_entropy(
      model.compute_hidden_states(self._rows[:, :-1]),
      model.token_embeddings,
      labels,
      tf.not_equal(labels, pretrained.PADDING),
    )
    step = tf.train.get_or_create_global_step()  # Counts updates.
    rate = tf.train.polynomial_decay(job.learning_rate, step, job.updates, 0)
    self._optimizer = hr.AccumulatingOptimizer(
      hr.RecomputingOptimizer(tf.train.AdamOptimizer(rate, epsilon=1e-6)),
      steps,
      transform=hr.clip_by_global_norm(1.0),
    )
    self._optimizer.minimize(self._loss, step)
    self._weights = tf.trainable_variables()
    self._saver = tf.train.Saver(self._weights)

  def find_micro_batch_size(self) -> int:
    """Returns the most rows that fit the budget, or a resumed run's size."""
    path = os.path.join(self._job.folder, "micro_batch_size.json")
    if tf.train.latest_checkpoint(self._job.folder):
      with open(path) as file:
        return json.load(file)
    grads_and_vars = self._optimizer.compute_gradients(self._loss)
    op_count = len(self._loss.graph.get_operations())
    session_mib = (_SESSION_BYTES + op_count * _SESSION_BYTES_PER_OP) / MIB
    overhead_mib = math.ceil((memory_cap.resident_mib() or 0) + session_mib)
    print(f"{overhead_mib:,} MiB of the budget go to TensorFlow and the graph.")
    # Training holds the weights, Adam's two moments and the gradient sums.
    held_bytes = 4 * sum(v.shape.num_elements() * 4 for v in self._weights)
    held_mib = overhead_mib + held_bytes / MIB
    if self._job.budget_mib < held_mib:
      _exit_with_required_budget(held_mib, ", plus room for a row.")
    free_bytes = (self._job.budget_mib - held_mib) * MIB
    tensor_budget = held_bytes + int(_USABLE_SHARE * free_bytes)
    with tf.Session() as session:
      # Initialize only the weights. The search counts Adam's moments and the
      # gradient sums, but does not need them allocated.
      session.run(tf.variables_initializer(self._weights))
      plan = hr.find_micro_batch_size(
        session,
        grads_and_vars,
        {self._rows: self._sample},
        tensor_budget,
        max_size=self._job.batch_size,
      )
    print(plan, flush=True)
    if not plan.size:
      row_mib = (plan.peak_bytes - held_bytes) / MIB / _USABLE_SHARE
      _exit_with_required_budget(held_mib + row_mib, ", or lower --max_length.")
    with open(path, "w") as file:
      json.dump(plan.size, file)
    return plan.size

  def train(self, size: int) -> training_loop.Report:
    """Trains, or resumes training, with micro-batches of `size` rows."""
    self._feed[self._size] = size
    return training_loop.train(
      self._optimizer,
      self._source,
      self._loss,
      self._tokens,
      steps=math.ceil(self._job.batch_size / size),
      updates=self._job.updates,
      directory=self._job.folder,
      large_model=True,
    )

  def compute_perplexity(
    self, rows: np.ndarray, checkpoint: Optional[str]
  ) -> float:
    """Evaluates the checkpoint, or the pretrained weights if it is None."""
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


def _exit_with_required_budget(mib: float, ending: str) -> None:
  """Asks for `mib` MiB and 2% more, since resident memory varies among runs."""
  sys.exit(f"Raise --memory_budget to at least {math.ceil(1.02 * mib)}{ending}")


def measure_baseline(job: Job) -> str:
  """Runs `gpt2_baseline`, and returns a phrase that gives its peak memory."""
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
  training_loop.prepare_output_dir(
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
  rows = job.model.encode_rows(corpus.train, job.length)
  test_rows = job.model.encode_rows(corpus.held_out, job.length)
  if not (len(rows) and len(test_rows)):
    sys.exit("The text has too few tokens. Give a longer one.")
  print(f"{len(rows)} rows of {job.length} tokens, {len(test_rows)} held out.")
  initial_checkpoint = tf.train.latest_checkpoint(job.folder)
  with memory_cap.enforce(
    job.budget_mib, "Raise --memory_budget.", "Run this example on Linux."
  ):
    with tf.Graph().as_default():
      trainer = Trainer(job, rows)
      size = trainer.find_micro_batch_size()
      before = trainer.compute_perplexity(test_rows, None)
      print(f"Held-out perplexity before: {before:.2f}", flush=True)
      memory_cap.trim()
      report = trainer.train(size)
      checkpoint = tf.train.latest_checkpoint(job.folder)
      after = trainer.compute_perplexity(test_rows, checkpoint)
  training_loop.write_summary(job.folder, "held_out_perplexity", after)
  print(f"Held-out perplexity after: {after:.2f}")
  if not after < before:
    print("The perplexity did not improve. Try a lower --learning_rate.")
  if checkpoint == initial_checkpoint:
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
    print(f"Stock TensorFlow, at 1 row per update, {measure_baseline(job)}")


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
