"""Trains a byte-level transformer on a text file, one sequence per line.

    python -m examples.byte_lm.language_model --text=book.txt --accumulate=4

With a budget in MiB, it fine-tunes the pretrained GPT-2 on the text instead:

    python -m examples.byte_lm.language_model --text=book.txt --memory_budget=3400

Ctrl-C saves, and the same command resumes. See docs/recipes.md.
"""

import contextlib
import math
import os
import sys
import tempfile
import zlib

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

from absl import flags, logging
import tensorflow.compat.v1 as tf

from examples.byte_lm import transformer
from examples.gpt2 import gpt2_model, gpt2_tuning
from examples.shared import pretrained, text_corpus, training_loop
import tf_headroom as hr

FLAGS = flags.FLAGS
flags.DEFINE_string(
  "text", None, "A text file. Default: Python's language reference."
)
flags.DEFINE_string("encoding", None, "The file's encoding, if not UTF-8.")
flags.DEFINE_string(
  "output_dir",
  os.path.join(tempfile.gettempdir(), "tf_headroom", "language_model"),
  "Where checkpoints and summaries go. A run that is there is resumed. With "
  "--memory_budget, the default ends in _pretrained.",
)
flags.DEFINE_bool("packed", True, "Pack lines into rows instead of padding.")
flags.DEFINE_bool("compile", False, "Compile the model with XLA.")
flags.DEFINE_bool("recompute", False, "Recompute activations to save memory.")
flags.DEFINE_bool(
  "log_peak_memory_stats", False, "Log peak memory, and list what holds it."
)
flags.DEFINE_enum(
  "precision",
  "float32",
  ["float32", "float16", "bfloat16"],
  "The type to compute in. Weights stay float32.",
)
flags.DEFINE_integer("accumulate", 4, "Micro-batches per update.", 1)
flags.DEFINE_integer("rows", 2, "Rows per micro-batch.", 1)
flags.DEFINE_integer("max_length", 256, "Bytes per row, or tokens.", 1)
flags.DEFINE_integer("updates", 1200, "Updates to train for.", 1)
flags.DEFINE_integer("layers", 2, "Transformer layers.", 1)
flags.DEFINE_integer("width", 128, "The model's width.", 1)
flags.register_validator(
  "width",
  lambda width: width % transformer.HEAD_WIDTH == 0,
  f"must be a multiple of {transformer.HEAD_WIDTH}",
)
flags.DEFINE_integer(
  "memory_budget",
  None,
  "MiB for the whole process, on Linux. If given, --model is fine-tuned, by "
  "default for 10 updates, on rows of as many tokens as it has positions.",
  1,
)
flags.DEFINE_string(
  "model", "openai-community/gpt2", "A folder, or a name on huggingface.co."
)
flags.DEFINE_integer("batch_size", 4, "Rows per update of --model.", 1)
flags.DEFINE_float("learning_rate", 1e-4, "Adam's first rate for --model.")
flags.register_validator(
  "learning_rate", lambda rate: 0 < rate < math.inf, "must be positive"
)
flags.DEFINE_bool("compare", True, "Measure stock TensorFlow on --model too.")

OF_BYTES = "packed compile recompute log_peak_memory_stats precision".split()
OF_BYTES += "accumulate rows layers width".split()
OF_PRETRAINED = "model batch_size learning_rate compare".split()


def uncompiled(getter, *args, **kwargs):
  """Makes variables outside XLA: on 1.15 they would never seem initialized."""
  with tf.xla.experimental.jit_scope(False):
    return getter(*args, **kwargs)


def build(lines, training):
  """Returns the input, its mean loss per token, and its count of tokens."""
  data, feed = transformer.sequences(lines, FLAGS.max_length, shuffle=training)
  data = transformer.batches(data, FLAGS.max_length, FLAGS.rows, FLAGS.packed)
  source = training_loop.Input(data, feed)
  with contextlib.ExitStack() as scopes:
    if training and FLAGS.compile:
      scopes.enter_context(tf.xla.experimental.jit_scope())
      scopes.enter_context(tf.variable_scope("", custom_getter=uncompiled))
    loss, tokens = transformer.loss_and_tokens(
      source.batch, FLAGS.width, FLAGS.layers
    )
  return source, loss, tokens


def session_config():
  if FLAGS.precision == "float32":
    return None
  has_gpu = tf.config.experimental.list_physical_devices("GPU")
  device = "GPU" if has_gpu and FLAGS.precision == "float16" else "CPU"
  try:
    return hr.mixed_precision_config(dtype=FLAGS.precision, device=device)
  except ValueError as error:
    sys.exit(f"Cannot use --precision={FLAGS.precision}. {error}")


def train(lines, config):
  tf.set_random_seed(0)
  source, loss, tokens = build(lines, training=True)
  step = tf.train.get_or_create_global_step()  # Counts updates.
  warm_up = tf.minimum(tf.cast(step + 1, tf.float32) / 20, 1.0)
  rate = warm_up * tf.train.cosine_decay(3e-3, step, FLAGS.updates, alpha=0.05)

  optimizer = tf.train.AdamOptimizer(rate, beta2=0.99)
  if FLAGS.recompute:
    optimizer = hr.RecomputingOptimizer(optimizer)
  optimizer = hr.AccumulatingOptimizer(
    optimizer,
    steps=FLAGS.accumulate,
    loss_scale="dynamic" if FLAGS.precision == "float16" else None,
    transform=hr.clip_by_global_norm(1.0),
  )
  optimizer.minimize(loss, step, weight=tokens)
  return training_loop.train(
    optimizer,
    source,
    loss,
    tokens,
    steps=FLAGS.accumulate,
    updates=FLAGS.updates,
    directory=FLAGS.output_dir,
    config=config,
    log_peak_memory=FLAGS.log_peak_memory_stats,
  )


def evaluate(lines):
  """Returns the last checkpoint's loss per byte, in float32."""
  source, loss, tokens = build(lines, training=False)
  total = count = 0.0
  with tf.Session() as session:
    checkpoint = tf.train.latest_checkpoint(FLAGS.output_dir)
    tf.train.Saver().restore(session, checkpoint)
    source.start(session)
    with contextlib.suppress(tf.errors.OutOfRangeError):
      while True:
        mean, size = map(float, session.run([loss, tokens]))
        total, count = total + mean * size, count + size
  return total / count


def given(name, otherwise=None):
  return otherwise if FLAGS[name].using_default_value else FLAGS[name].value


def fine_tune(checksum, lines, held_out):
  logging.set_verbosity(logging.WARNING)  # The hub's client logs each request.
  model = gpt2_model.Pretrained(FLAGS.model)
  positions = model.config.n_positions
  job = gpt2_tuning.Job(
    model,
    given("max_length", positions),
    FLAGS.batch_size,
    given("updates", 10),
    FLAGS.learning_rate,
    FLAGS.memory_budget,
    given("output_dir", FLAGS.output_dir + "_pretrained"),
  )
  if job.length > positions:
    raise pretrained.ModelError(
      f"it has {positions} positions, fewer than --max_length={job.length}."
    )
  training_loop.claim(
    job.folder,
    text=checksum,
    model=model.name,
    max_length=job.length,
    batch_size=job.batch_size,
    updates=job.updates,
    learning_rate=job.learning_rate,
  )
  print(f"Checkpoints go to {job.folder}")
  gpt2_tuning.fine_tune(job, lines, held_out, FLAGS.compare)


def main():
  is_tuning = FLAGS.memory_budget is not None
  for name in OF_BYTES if is_tuning else OF_PRETRAINED:
    if given(name) is not None:
      need = "has no effect with" if is_tuning else "needs"
      sys.exit(f"--{name} {need} --memory_budget.")
  config = session_config()
  try:
    if FLAGS.text is None:
      lines = text_corpus.default_lines()
    else:
      lines = text_corpus.read_lines(FLAGS.text, FLAGS.encoding)
    train_lines, held_out = text_corpus.hold_out(lines)
  except text_corpus.TextError as error:
    sys.exit(str(error))
  checksum = "checksum %08x" % zlib.crc32("\n".join(lines).encode())
  if is_tuning:
    try:
      return fine_tune(checksum, train_lines, held_out)
    except pretrained.ModelError as error:
      sys.exit(f"Cannot use --model={FLAGS.model}: {error}")
  fixed = ["packed", "accumulate", "rows", "max_length", "layers", "width"]
  training_loop.claim(
    FLAGS.output_dir,
    text=checksum,
    **{name: FLAGS[name].value for name in fixed},
  )
  print(f"{len(train_lines)} lines to train on, {len(held_out)} held out.")
  with tf.Graph().as_default():
    report = train(train_lines, config)
  with tf.Graph().as_default():
    loss = evaluate(held_out)
  training_loop.write_summary(FLAGS.output_dir, "held_out_loss", loss)

  print(f"Held-out loss: {loss:.4f} nats per byte")
  if report.items_per_second:
    print(f"Tokens per second: {report.items_per_second:.0f}")
  if report.memory is None:
    print("This run had already ended. For a new one, change --output_dir.")
    return
  peak = max(report.memory.peak_bytes.values()) / 2**20
  note = "" if report.memory.complete else ", not counting XLA's buffers"
  print(f"Peak memory: {peak:.1f} MiB{note}")
  if FLAGS.log_peak_memory_stats:
    print(report.memory)


if __name__ == "__main__":
  training_loop.run(main)
