"""Fine-tunes MiniLM with in-batch negatives, at a large batch in little memory.

    python -m examples.retrieval.code_search

Given a sentence that says what a function of Python's standard library does,
the model must find that function's signature among those of held-out modules.

The loss compares each sentence with every signature in its batch, so gradient
accumulation would train with fewer negatives. `enable_microbatching` keeps them
all. At the end, the example runs plain `fit` in a second process, which exceeds
the same cap and is killed. See docs/coupled.md.
"""

import os
import signal
import subprocess
import sys
from typing import Sequence, Tuple

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ.setdefault("KERAS_BACKEND", "tensorflow")

from absl import app, flags, logging
import keras
from keras import ops
import numpy as np

from examples.bert import bert_model, wordpiece
from examples.retrieval import docstring_pairs, sentence_encoder
from examples.shared import memory_cap, pretrained
import tf_headroom as hr

FLAGS = flags.FLAGS
flags.DEFINE_string(
  "model",
  "sentence-transformers/all-MiniLM-L6-v2",
  "A BERT-like sentence encoder: its name on Hugging Face, or a folder.",
)
flags.DEFINE_integer("batch_size", 256, "Pairs per update.", 2)
flags.DEFINE_integer("micro_batch_size", 16, "Pairs in memory at once.", 1)
flags.DEFINE_integer("updates", 6, "The number of updates.", 1)
flags.DEFINE_integer("held_out", 1000, "Pairs to measure recall on.", 1, 3000)
flags.DEFINE_integer("max_length", 24, "Texts are cut to this many tokens.", 3)
flags.DEFINE_float("rate", 1e-4, "Adam's first learning rate.", 0)
flags.DEFINE_integer(
  "memory_cap", 2000, "The process is killed above this many MiB. 0: no cap.", 0
)
flags.DEFINE_bool("plain", False, "Train with plain `fit` instead.")

TEMPERATURE = 0.05
TokenIds = Tuple[np.ndarray, np.ndarray]  # Of summaries, and of signatures.


class Retriever(keras.Model):
  """Encodes summaries and signatures with one encoder, and scores all pairs."""

  def __init__(self, encoder: keras.Model) -> None:
    super().__init__()
    self.encoder = encoder

  def call(self, ids: Sequence[keras.KerasTensor]) -> keras.KerasTensor:
    summaries, signatures = map(self.encoder, ids)
    return ops.matmul(summaries, ops.transpose(signatures)) / TEMPERATURE

  def compute_loss(
    self,
    x: object,
    y: None,
    y_pred: keras.KerasTensor,
    sample_weight: None = None,
    training: bool = True,
  ) -> keras.KerasTensor:
    """Each summary must pick its own signature from those of the batch."""
    return -ops.mean(ops.diagonal(ops.log_softmax(y_pred)))


def load_model() -> Tuple[keras.Model, wordpiece.Tokenizer]:
  files = pretrained.Files(FLAGS.model)
  config = bert_model.read_config(files)
  bert_model.check_max_length(config, FLAGS.max_length)
  encoder = sentence_encoder.load(
    config, bert_model.read_weights(files), FLAGS.max_length
  )
  return encoder, wordpiece.Tokenizer(files, config.vocab_size)


def tokenize(
  tokenizer: wordpiece.Tokenizer, pairs: Sequence[docstring_pairs.Pair]
) -> TokenIds:
  summaries, signatures = zip(*pairs)
  return (
    tokenizer.encode_batch(summaries, FLAGS.max_length),
    tokenizer.encode_batch(signatures, FLAGS.max_length),
  )


def print_recall(label: str, encoder: keras.Model, ids: TokenIds) -> None:
  """Prints how often the right signature comes first, and in the top 10."""
  summaries, signatures = (encoder.predict(x, 50, verbose=0) for x in ids)
  scores = summaries @ signatures.T
  # A tie, or a score that is not a number, counts against the model.
  ranks = np.sum(~(scores < np.diag(scores)[:, None]), axis=1)
  print(
    f"Held-out recall {label}: {np.mean(ranks <= 1):.1%} at 1, "
    f"{np.mean(ranks <= 10):.1%} at 10",
    flush=True,
  )


def train(encoder: keras.Model, ids: TokenIds) -> Retriever:
  model = Retriever(encoder)
  rate = keras.optimizers.schedules.CosineDecay(FLAGS.rate, FLAGS.updates)
  model.compile(keras.optimizers.Adam(rate))
  if not FLAGS.plain:
    hr.keras.enable_microbatching(model, FLAGS.micro_batch_size)
  # The pairs repeat if there are too few for all the updates.
  rows = np.arange(FLAGS.updates * FLAGS.batch_size) % len(ids[0])
  model.fit([x[rows] for x in ids], batch_size=FLAGS.batch_size, shuffle=False)
  return model


def fine_tune() -> None:
  keras.utils.set_random_seed(0)
  encoder, tokenizer = load_model()
  training, held_out = docstring_pairs.load(FLAGS.held_out)
  if len(training) < FLAGS.batch_size:
    sys.exit(
      f"This Python's source files give only {len(training):,} pairs to train "
      "on. Lower --batch_size or --held_out."
    )
  print(f"{len(training):,} pairs to train on, and {len(held_out):,} held out.")
  held_out_ids = tokenize(tokenizer, held_out)
  print_recall("before", encoder, held_out_ids)
  train(encoder, tokenize(tokenizer, training))
  print_recall("after", encoder, held_out_ids)


def try_plain_fit() -> str:
  """Makes one plain update in a new process, and says whether it was killed."""
  names = "model", "batch_size", "max_length", "memory_cap"
  arguments = [f"--{name}={FLAGS[name].value}" for name in names]
  arguments += ["--plain", "--updates=1", "--held_out=1"]
  process = subprocess.run(
    [sys.executable, os.path.abspath(__file__), *arguments],
    env=dict(os.environ, PYTHONPATH=os.pathsep.join(sys.path)),
    capture_output=True,
    text=True,
  )
  if process.returncode == -signal.SIGKILL and "over its cap" in process.stderr:
    return "Plain fit exceeds the same cap, and is killed."
  if process.returncode:
    sys.exit(f"Plain fit failed, but not at the cap:\n{process.stderr}")
  return "Plain fit also stays under the cap at this batch size."


def main(argv: Sequence[str] = ()) -> None:
  if argv[1:]:
    raise app.UsageError(f"Only flags are taken, got {argv[1:]}. See --help.")
  logging.set_verbosity(logging.WARNING)  # The hub's client logs each request.
  advice = "Drop --plain." if FLAGS.plain else "Lower --micro_batch_size."
  try:
    with memory_cap.enforce(FLAGS.memory_cap, advice):
      fine_tune()
  except pretrained.ModelError as error:
    sys.exit(f"Cannot use --model={FLAGS.model}: {error}")
  peak = memory_cap.peak_mib()
  if peak is not None:
    cap = f", under a cap of {FLAGS.memory_cap:,}" if FLAGS.memory_cap else ""
    print(f"Peak memory of the process: {peak:,.0f} MiB{cap}", flush=True)
  if FLAGS.memory_cap and not FLAGS.plain:
    print(try_plain_fit())


if __name__ == "__main__":
  app.run(main)
