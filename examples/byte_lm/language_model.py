"""Trains a byte-level transformer on a text file, one sequence per line.

    python -m examples.byte_lm.language_model --text=book.txt --accumulate=4

The example shows gradient accumulation weighted by token count, with flags for
sequence packing, mixed precision, recomputation and XLA. Ctrl-C saves a
checkpoint, and the same command resumes training. See docs/recipes.md.
"""

import contextlib
import os
import sys
import tempfile
from typing import Any, Callable, List, Optional, Tuple

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

from absl import flags
import tensorflow.compat.v1 as tf

from examples.byte_lm import transformer
from examples.shared import text_corpus, training_loop
import tf_headroom as hr

FLAGS = flags.FLAGS
flags.DEFINE_string(
  "text", None, "A text file. Default: Python's language reference."
)
flags.DEFINE_string("encoding", None, "The file's encoding, if not UTF-8.")
flags.DEFINE_string(
  "output_dir",
  os.path.join(tempfile.gettempdir(), "tf_headroom", "language_model"),
  "Where checkpoints and summaries go. A run that is there is resumed.",
)
flags.DEFINE_bool("packed", True, "Pack lines into rows instead of padding.")
flags.DEFINE_bool("compile", False, "Compile the model with XLA.")
flags.DEFINE_bool("recompute", False, "Recompute activations to save memory.")
flags.DEFINE_bool(
  "log_peak_memory_stats", False, "Log peak memory and the largest tensors."
)
flags.DEFINE_enum(
  "precision",
  "float32",
  ["float32", "float16", "bfloat16"],
  "The type to compute in. Weights stay float32.",
)
flags.DEFINE_integer("accumulate", 4, "Micro-batches per update.", 1)
flags.DEFINE_integer("rows", 2, "Rows per micro-batch.", 1)
flags.DEFINE_integer("max_length", 256, "Bytes per row.", 1)
flags.DEFINE_integer("updates", 1200, "Updates to train for.", 1)
flags.DEFINE_integer("layers", 2, "Transformer layers.", 1)
flags.DEFINE_integer("width", 128, "The model's width.", 1)
flags.register_validator(
  "width",
  lambda width: width % transformer.HEAD_WIDTH == 0,
  f"must be a multiple of {transformer.HEAD_WIDTH}",
)


def create_variable_outside_xla(
  getter: Callable[..., tf.Variable], *args: Any, **kwargs: Any
) -> tf.Variable:
  """A custom getter that keeps variables out of the XLA scope.

  On TensorFlow 1.15, a variable that is created inside the scope is always
  reported as uninitialized.
  """
  with tf.xla.experimental.jit_scope(False):
    return getter(*args, **kwargs)


def build_model(
  lines: List[str], training: bool
) -> Tuple[training_loop.Input, tf.Tensor, tf.Tensor]:
  """Returns the input pipeline, and a batch's mean loss and token count."""
  data, feed = transformer.make_dataset(
    lines, FLAGS.max_length, shuffle=training
  )
  data = transformer.batch_sequences(
    data, FLAGS.max_length, FLAGS.rows, FLAGS.packed
  )
  source = training_loop.Input(data, feed)
  with contextlib.ExitStack() as scopes:
    if training and FLAGS.compile:
      scopes.enter_context(tf.xla.experimental.jit_scope())
      scopes.enter_context(
        tf.variable_scope("", custom_getter=create_variable_outside_xla)
      )
    loss, tokens = transformer.compute_loss(
      source.batch, FLAGS.width, FLAGS.layers
    )
  return source, loss, tokens


def make_session_config() -> Optional[tf.ConfigProto]:
  """Returns a config that turns on mixed precision, or None for float32."""
  if FLAGS.precision == "float32":
    return None
  has_gpu = tf.config.experimental.list_physical_devices("GPU")
  device = "GPU" if has_gpu and FLAGS.precision == "float16" else "CPU"
  try:
    return hr.mixed_precision_config(dtype=FLAGS.precision, device=device)
  except ValueError as error:
    sys.exit(f"Cannot use --precision={FLAGS.precision}. {error}")


def train(
  lines: List[str], config: Optional[tf.ConfigProto]
) -> training_loop.Report:
  """Builds the optimizer, and trains or resumes training."""
  tf.set_random_seed(0)
  source, loss, tokens = build_model(lines, training=True)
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
  optimizer.minimize(loss, step)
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


def evaluate(lines: List[str]) -> float:
  """Returns the last checkpoint's loss per byte, in float32."""
  source, loss, tokens = build_model(lines, training=False)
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


def main() -> None:
  config = make_session_config()
  try:
    corpus = text_corpus.load(FLAGS.text, FLAGS.encoding)
  except text_corpus.TextError as error:
    sys.exit(str(error))
  flags_fixed_on_resume = [
    "packed",
    "accumulate",
    "rows",
    "max_length",
    "layers",
    "width",
  ]
  training_loop.prepare_output_dir(
    FLAGS.output_dir,
    text=corpus.checksum,
    **{name: FLAGS[name].value for name in flags_fixed_on_resume},
  )
  print(
    f"{len(corpus.train)} lines to train on, {len(corpus.held_out)} held out."
  )
  with tf.Graph().as_default():
    report = train(corpus.train, config)
  with tf.Graph().as_default():
    loss = evaluate(corpus.held_out)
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
