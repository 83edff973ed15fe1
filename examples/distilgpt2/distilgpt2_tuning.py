"""Fine-tunes DistilGPT2 with Keras's `fit`, given a text file and a budget.

    python -m examples.distilgpt2.distilgpt2_tuning --text=book.txt

The model is KerasHub's own. `enable_microbatching` chooses the micro-batch that
fits the budget, and the chunked loss does without the logits. At the end, a
second process measures two updates by plain `fit`. See docs/language_models.md.
"""

import os
import subprocess
import sys
from typing import Dict, Sequence, Tuple

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ.setdefault("KERAS_BACKEND", "tensorflow")

from absl import app, flags, logging
import keras
import keras_hub
import numpy as np
import tensorflow as tf

from examples.shared import memory_cap, pretrained, text_corpus
import tf_headroom as hr

FLAGS = flags.FLAGS
flags.DEFINE_string(
  "text", None, "A text file. Default: Python's language reference."
)
flags.DEFINE_string("encoding", None, "The file's encoding, if not UTF-8.")
flags.DEFINE_integer(
  "memory_budget", 2500, "MiB for the tensors, with the weights and slots.", 1
)
flags.DEFINE_string(
  "model", "distilbert/distilgpt2", "A GPT-2: its name on the hub, or a folder."
)
flags.DEFINE_integer("lora_rank", 0, "The rank of LoRA; 0 trains all.", 0)
flags.DEFINE_integer("batch_size", 16, "Rows per update.", 1)
flags.DEFINE_integer("max_length", 256, "Tokens per row.", 1)
flags.DEFINE_integer("updates", 6, "The number of updates.", 1)
flags.DEFINE_float("rate", 2e-4, "Adam's first learning rate.", 0)
flags.DEFINE_string("output_dir", None, "Where to save the model as a preset.")
flags.DEFINE_bool("compare", True, "Afterwards, measure plain `fit`'s peak.")
flags.DEFINE_bool(
  "plain", False, "Only train with plain `fit`; print the peak."
)

Inputs = Dict[str, np.ndarray]
Batch = Tuple[Inputs, np.ndarray, np.ndarray]  # With labels and their weights.


class ChunkedTrainer(keras.Model):
  """Trains the backbone of a KerasHub `CausalLM`, and makes no logits."""

  def __init__(self, causal_lm: keras_hub.models.CausalLM) -> None:
    super().__init__()
    self.backbone = causal_lm.backbone

  def call(self, inputs: Inputs) -> tf.Tensor:
    return self.backbone(inputs)

  def compute_loss(
    self,
    x: Inputs,
    y: tf.Tensor,
    y_pred: tf.Tensor,
    sample_weight: tf.Tensor,
    training: bool = True,
  ) -> tf.Tensor:
    """Returns the mean loss of the tokens that are not padding."""
    table = self.backbone.token_embedding.embeddings
    return hr.chunked_softmax_cross_entropy(
      y_pred, table, y, sample_weight, training=training
    )[0]


def load_model(files: pretrained.Files) -> keras_hub.models.CausalLM:
  settings = files.read_json("config.json")
  if settings.get("model_type") != "gpt2":
    raise pretrained.ModelError("config.json does not describe a GPT-2.")
  if FLAGS.max_length > settings["n_positions"]:
    raise pretrained.ModelError(
      f"it has {settings['n_positions']} positions. Lower --max_length."
    )
  folder = os.path.dirname(files.path("model.safetensors"))
  backbone = keras_hub.models.GPT2Backbone.from_preset(folder)
  if FLAGS.lora_rank:
    backbone.enable_lora(FLAGS.lora_rank)
  return keras_hub.models.GPT2CausalLM(backbone)


def make_batch(rows: np.ndarray) -> Batch:
  ids, is_token = np.maximum(rows, 0), rows != pretrained.PADDING
  inputs = dict(token_ids=ids[:, :-1], padding_mask=np.int32(is_token[:, :-1]))
  return inputs, ids[:, 1:], np.float32(is_token[:, 1:])


def print_perplexity(
  label: str, model: keras_hub.models.CausalLM, rows: np.ndarray
) -> None:
  evaluator = ChunkedTrainer(model)
  evaluator.compile()
  batches = [make_batch(row[None]) for row in rows]
  losses = [
    evaluator.evaluate(x, y, sample_weight=weights, verbose=0)
    for x, y, weights in batches
  ]
  loss = np.average(losses, weights=[batch[2].sum() for batch in batches])
  print(f"Held-out perplexity {label}: {np.exp(loss):.2f}", flush=True)


def train(model: keras_hub.models.CausalLM, rows: np.ndarray) -> None:
  rate = keras.optimizers.schedules.CosineDecay(FLAGS.rate, FLAGS.updates)
  if FLAGS.plain:
    loss = keras.losses.SparseCategoricalCrossentropy(
      from_logits=True, reduction="mean_with_sample_weight"
    )
    model.compile(keras.optimizers.Adam(rate), loss, weighted_metrics=None)
  else:
    model = ChunkedTrainer(model)
    model.compile(keras.optimizers.Adam(rate))
    hr.keras.enable_microbatching(
      model, "auto", memory_budget=FLAGS.memory_budget * 2**20
    )
  # The rows repeat if there are too few for all the updates.
  order = np.random.RandomState(0).permutation(len(rows))
  order = np.resize(order, FLAGS.updates * FLAGS.batch_size)
  inputs, labels, weights = make_batch(rows[order])
  model.fit(
    inputs, labels, FLAGS.batch_size, sample_weight=weights, shuffle=False
  )


def fine_tune() -> None:
  keras.utils.set_random_seed(0)
  corpus = text_corpus.load(FLAGS.text, FLAGS.encoding)
  files = pretrained.Files(FLAGS.model)
  model, tokenizer = load_model(files), files.load_tokenizer()
  rows, held_out = (
    pretrained.encode_rows(
      tokenizer, model.backbone.vocabulary_size, lines, FLAGS.max_length
    )
    for lines in (corpus.train, corpus.held_out)
  )
  if not (len(rows) and len(held_out)):
    sys.exit("The text has too few tokens. Give a longer one.")
  if FLAGS.plain:
    train(model, rows)
    return
  print(f"{len(rows)} rows to train on, and {len(held_out)} held out.")
  print_perplexity("before", model, held_out)
  train(model, rows)
  print_perplexity("after", model, held_out)
  if FLAGS.output_dir:
    model.save_to_preset(FLAGS.output_dir)


def measure_plain_fit() -> str:
  """Makes two plain updates in a new process, and returns its last line."""
  names = "text", "encoding", "model", "lora_rank", "batch_size", "max_length"
  process = subprocess.run(
    [sys.executable, os.path.abspath(__file__), "--plain", "--updates=2"]
    + [f"--{x}={FLAGS[x].value}" for x in names if FLAGS[x].value is not None],
    env=dict(os.environ, PYTHONPATH=os.pathsep.join(sys.path)),
    stdout=subprocess.PIPE,
    text=True,
  )
  if process.returncode:
    return f"Plain fit failed with the status {process.returncode}."
  return process.stdout.splitlines()[-1]


def main(argv: Sequence[str] = ()) -> None:
  if argv[1:]:
    raise app.UsageError(f"Only flags are taken, got {argv[1:]}. See --help.")
  logging.set_verbosity(logging.WARNING)  # The hub's client logs each request.
  tf.get_logger().setLevel("INFO")  # This shows the size that is chosen.
  tf.get_logger().propagate = False
  try:
    fine_tune()
  except text_corpus.TextError as error:
    sys.exit(str(error))
  except pretrained.ModelError as error:
    sys.exit(f"Cannot use --model={FLAGS.model}: {error}")
  peak = memory_cap.peak_mib()
  if peak is not None:
    way = "plain fit" if FLAGS.plain else "tf-headroom"
    print(f"Peak memory of the process with {way}: {peak:,.0f} MiB", flush=True)
    if FLAGS.compare and not FLAGS.plain:
      print(measure_plain_fit())


if __name__ == "__main__":
  app.run(main)
