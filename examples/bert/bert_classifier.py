"""Fine-tunes BERT-base as a classifier, at batch 32, under a memory cap.

    python -m examples.bert.bert_classifier
    python -m examples.bert.bert_classifier --stock  # Exceeds the cap.

Gradient accumulation splits each batch into micro-batches that fit the cap.
With --stock, plain TensorFlow trains on the whole batch instead. After Ctrl-C
or a kill, the same command resumes training. See docs/fine_tuning.md.
"""

import math
import os
import re
import sys
import tempfile
from typing import List, NamedTuple, Sequence
import zlib

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

from absl import flags, logging
import numpy as np
import tensorflow.compat.v1 as tf

from examples.bert import bert_model, labelled_text, wordpiece
from examples.shared import memory_cap, pretrained, training_loop
import tf_headroom as hr

# Splits --check into the text before, inside and after the brackets.
_CHECK_PATTERN = re.compile(r"([^][]*)\[([^][]+)\]([^][]*)")

FLAGS = flags.FLAGS
flags.DEFINE_string(
  "model",
  "google-bert/bert-base-uncased",
  "A folder, or a name on huggingface.co.",
)
flags.DEFINE_string(
  "check",
  "The capital of France is [Paris].",
  "A sentence with one word in brackets. To check the loaded weights, the "
  "model must predict that word. An empty value skips the check.",
)
flags.DEFINE_string(
  "data",
  None,
  "A CSV file with the columns text and label. Default: movie reviews.",
)
flags.DEFINE_string("encoding", None, "The encoding of --data, if not UTF-8.")
flags.DEFINE_string(
  "output_dir",
  None,
  "Where checkpoints and summaries go. A run that is there is resumed. "
  "Default: under tf_headroom/ in the temporary folder.",
)
flags.DEFINE_bool(
  "stock", False, "Train on whole batches without tf-headroom, as a baseline."
)
flags.DEFINE_integer(
  "memory_cap", 4096, "The process is killed above this many MiB. 0: no cap.", 0
)
flags.DEFINE_integer("batch_size", 32, "Examples per update.", 1)
flags.DEFINE_integer("micro_batch_size", 4, "Examples per micro-batch.", 1)
flags.DEFINE_integer("max_length", 128, "Tokens per example.", 3)
flags.DEFINE_integer("updates", 24, "Updates to train for.", 1)
flags.DEFINE_integer("held_out", 300, "Examples to test on.", 1)
flags.DEFINE_integer("save_seconds", 60, "The time between checkpoints.", 0)
flags.DEFINE_float("learning_rate", 1e-4, "Adam's peak learning rate.")
flags.DEFINE_float("dropout", 0.1, "The dropout rate.")
flags.register_validator(
  "check",
  lambda text: not text or bool(_CHECK_PATTERN.fullmatch(text)),
  "must have one word in [brackets], or be empty",
)
flags.register_validator(
  "learning_rate", lambda rate: 0 < rate < math.inf, "must be positive"
)
flags.register_validator(
  "dropout", lambda rate: 0 <= rate < 1, "must be at least 0 and below 1"
)


class Model(NamedTuple):
  name: str
  config: bert_model.Config
  weights: pretrained.Weights
  tokenizer: wordpiece.Tokenizer


def open_model() -> Model:
  """Opens the config, the weights and the tokenizer of --model."""
  files = pretrained.Files(FLAGS.model)
  config = bert_model.read_config(files)
  bert_model.check_max_length(config, FLAGS.max_length)
  tokenizer = wordpiece.Tokenizer(files, config.vocab_size)
  return Model(files.name, config, bert_model.read_weights(files), tokenizer)


def check_masked_word(model: Model) -> None:
  """Raises unless the word of --check is among the model's five guesses."""
  tokenizer = model.tokenizer
  start, word, end = _CHECK_PATTERN.fullmatch(FLAGS.check).groups()
  before, answer, after = map(tokenizer.encode, (start, word, end))
  ids = tokenizer.add_special_tokens([*before, tokenizer.mask_id, *after])
  remedy = "Give another --check, or --check= for none."
  if len(answer) != 1 or tokenizer.tokens[answer[0]] == "[UNK]":
    raise pretrained.ModelError(f"{word!r} is not one of its tokens. {remedy}")
  if len(ids) > model.config.max_position_embeddings:
    raise pretrained.ModelError(f"--check is too long for it. {remedy}")
  if "cls.predictions.bias" not in model.weights:
    raise pretrained.ModelError(
      "it has no head to guess a masked word with. Pass --check= to train it "
      "unchecked."
    )
  bert = bert_model.Bert(model.config, model.weights)
  logits = bert.compute_masked_lm_logits(tf.constant([ids]))[1 + len(before)]
  with tf.Session() as session:
    session.run(tf.global_variables_initializer())
    probabilities = session.run(tf.nn.softmax(logits))[: len(tokenizer.tokens)]
  if not np.isfinite(probabilities).all():
    raise pretrained.ModelError("its weights give results that are not finite.")
  best = np.argsort(-probabilities)[:5]
  guesses = ", ".join(
    f"{tokenizer.tokens[i]} {probabilities[i]:.1%}" for i in best
  )
  print(f"{start}[MASK]{end} -> {guesses}", flush=True)
  if answer[0] not in best:
    raise pretrained.ModelError(
      f"it did not guess {word!r}, so its weights are untrained, or do not "
      f"match its vocabulary. {remedy}"
    )


def get_micro_batch_size() -> int:
  if FLAGS.stock:
    return FLAGS.batch_size
  return min(FLAGS.micro_batch_size, FLAGS.batch_size)


def make_input(ids: np.ndarray, labels: np.ndarray) -> training_loop.Input:
  """Returns (index, micro-batch) pairs. A batch's last part may be smaller."""
  ids_in = tf.placeholder(tf.int32, [None, FLAGS.max_length])
  labels_in = tf.placeholder(tf.int32, [None])

  def split_batch(*batch: tf.Tensor) -> tf.data.Dataset:
    return tf.data.Dataset.from_tensor_slices(batch).batch(
      get_micro_batch_size()
    )

  data = tf.data.Dataset.from_tensor_slices((ids_in, labels_in))
  data = data.shuffle(len(ids), seed=1).repeat().batch(FLAGS.batch_size)
  feed = {ids_in: ids, labels_in: labels}
  return training_loop.Input(data.flat_map(split_batch).enumerate(), feed)


def compute_learning_rate(step: tf.Variable) -> tf.Tensor:
  """Warms up over a tenth of the updates, and then decays linearly to 0."""
  done, warm_up = tf.cast(step, tf.float32), math.ceil(FLAGS.updates / 10)
  decay = (FLAGS.updates - done) / (FLAGS.updates - warm_up + 1)
  return FLAGS.learning_rate * tf.minimum((done + 1) / warm_up, decay)


def train(
  model: Model, ids: np.ndarray, labels: np.ndarray, classes: int, folder: str
) -> training_loop.Report:
  """Builds the classifier and its optimizer, and trains or resumes training."""
  source = make_input(ids, labels)
  micro_batch_index, (batch_ids, batch_labels) = source.batch
  dropout = bert_model.Dropout(FLAGS.dropout, key=micro_batch_index)
  bert = bert_model.Bert(model.config, model.weights, dropout)
  losses = tf.nn.sparse_softmax_cross_entropy_with_logits(
    labels=batch_labels, logits=bert.compute_class_logits(batch_ids, classes)
  )
  loss, example_count = tf.reduce_mean(losses), tf.size(losses)
  step = tf.train.get_or_create_global_step()  # Counts updates.
  steps = math.ceil(FLAGS.batch_size / get_micro_batch_size())

  optimizer = tf.train.AdamOptimizer(compute_learning_rate(step), epsilon=1e-6)
  if FLAGS.stock:
    gradients, variables = zip(*optimizer.compute_gradients(loss))
    # Make the gradients dense. The norm of a sparse gradient would count each
    # occurrence of a token as a separate row.
    gradients = [tf.convert_to_tensor(gradient) for gradient in gradients]
    gradients, _ = tf.clip_by_global_norm(gradients, 1.0)
    train_op = optimizer.apply_gradients(zip(gradients, variables), step)
    optimizer = training_loop.PlainOptimizer(train_op)
  else:
    optimizer = hr.AccumulatingOptimizer(
      optimizer, steps, transform=hr.clip_by_global_norm(1.0)
    )
    optimizer.minimize(loss, step)
  return training_loop.train(
    optimizer,
    source,
    loss,
    example_count,
    steps=steps,
    updates=FLAGS.updates,
    directory=folder,
    large_model=True,
    save_seconds=FLAGS.save_seconds,
  )


def predict(
  model: Model, ids: np.ndarray, classes: int, folder: str
) -> np.ndarray:
  """Predicts each row's class, with the latest checkpoint if one exists."""
  ids_in = tf.placeholder(tf.int32, [None, None])
  bert = bert_model.Bert(model.config, model.weights)
  logits = bert.compute_class_logits(ids_in, classes)
  lengths = (ids != wordpiece.PADDING).sum(1)
  order, size = np.argsort(lengths), get_micro_batch_size()
  predicted = np.zeros(len(ids), np.int32)
  checkpoint = tf.train.latest_checkpoint(folder)
  with tf.Session() as session:
    if checkpoint:
      tf.train.Saver().restore(session, checkpoint)
    else:
      session.run(tf.global_variables_initializer())
    for start in range(0, len(ids), size):
      # The rows are sorted by length, so a batch needs little padding.
      rows = order[start : start + size]
      feed = {ids_in: ids[rows, : lengths[rows].max()]}
      predicted[rows] = session.run(logits, feed).argmax(1)
  return predicted


def prepare_output_dir(
  model: Model, examples: Sequence[labelled_text.Example]
) -> str:
  """Returns the output folder. Exits if it holds a run with other settings."""
  name = "bert_stock" if FLAGS.stock else f"bert_in_{get_micro_batch_size()}s"
  default = os.path.join(tempfile.gettempdir(), "tf_headroom", name)
  folder = FLAGS.output_dir or default
  text = "\0".join(field for example in examples for field in example)
  flags_fixed_on_resume = ["stock", "batch_size", "max_length", "held_out"]
  flags_fixed_on_resume += ["updates", "learning_rate", "dropout"]
  training_loop.prepare_output_dir(
    folder,
    model=model.name,
    data="checksum %08x" % zlib.crc32(text.encode()),
    **{name: FLAGS[name].value for name in flags_fixed_on_resume},
    micro_batch_size=get_micro_batch_size(),
  )
  return folder


def print_accuracy(
  is_correct: np.ndarray, labels: np.ndarray, names: List[str]
) -> None:
  """Prints the overall accuracy, and the correct predictions per label."""
  counts = np.bincount(labels)
  print(
    f"Held-out accuracy after: {is_correct.mean():.1%} (the most common label "
    f"has {counts.max() / len(labels):.1%})"
  )
  for label in np.flatnonzero(counts):
    print(
      f"  {names[label]}: {is_correct[labels == label].sum()}/{counts[label]}"
    )


def fine_tune() -> None:
  """Loads the data and the model, trains, and reports held-out accuracy."""
  if FLAGS.data is None:
    examples = labelled_text.load_movie_reviews()
  else:
    examples = labelled_text.read_csv(FLAGS.data, FLAGS.encoding)
  train_set, held_out = labelled_text.hold_out(examples, FLAGS.held_out)
  model = open_model()
  if FLAGS.check:
    with tf.Graph().as_default():
      check_masked_word(model)
  folder = prepare_output_dir(model, examples)

  texts, answers = zip(*train_set, *held_out)
  names, labels = np.unique(answers, return_inverse=True)
  ids, split = (
    model.tokenizer.encode_batch(texts, FLAGS.max_length),
    len(train_set),
  )
  print(f"{split} texts to train on, {len(held_out)} held out.")
  print(f"Checkpoints go to {folder}.", flush=True)

  def check_predictions() -> np.ndarray:
    """Returns whether each held-out example is classified correctly."""
    with tf.Graph().as_default():
      return predict(model, ids[split:], len(names), folder) == labels[split:]

  if not tf.train.latest_checkpoint(folder):
    accuracy = check_predictions().mean()
    print(f"Held-out accuracy before: {accuracy:.1%}", flush=True)
  with tf.Graph().as_default():
    report = train(model, ids[:split], labels[:split], len(names), folder)
  is_correct = check_predictions()
  training_loop.write_summary(folder, "held_out_accuracy", is_correct.mean())

  print_accuracy(is_correct, labels[split:], list(names))
  if report.items_per_second:
    seconds = FLAGS.batch_size / report.items_per_second
    print(f"Seconds per update: {seconds:.1f}")


def main() -> None:
  logging.set_verbosity(logging.WARNING)  # The hub's client logs each request.
  remedy = "Leave out --stock" if FLAGS.stock else "Lower --micro_batch_size"
  advice = f"{remedy}, or raise --memory_cap."
  try:
    with memory_cap.enforce(FLAGS.memory_cap, advice):
      fine_tune()
  except labelled_text.DataError as error:
    sys.exit(str(error))
  except pretrained.ModelError as error:
    sys.exit(f"Cannot use --model={FLAGS.model}: {error}")
  peak = memory_cap.peak_mib()
  if peak is not None:
    cap = f", under a cap of {FLAGS.memory_cap:,}" if FLAGS.memory_cap else ""
    print(f"Peak memory of the process: {peak:,.0f} MiB{cap}")


if __name__ == "__main__":
  # Labels may have characters that the terminal's encoding lacks.
  sys.stdout.reconfigure(errors="backslashreplace")
  training_loop.run(main)
