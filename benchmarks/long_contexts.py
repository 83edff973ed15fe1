"""Measures the chunked cross-entropy and the search for a micro-batch size.

    python benchmarks/long_contexts.py

The first table compares `hr.chunked_softmax_cross_entropy` with the plain loss.
The second shows how much of a memory budget is used at the size that
`hr.find_micro_batch_size` picks. Memory comes from `hr.measure_peak_memory`.
Time is a ratio to the plain loss, from interleaved rounds.
"""

import functools
import time
from typing import Any, Callable, List, Sequence, Tuple

from absl import app, flags
import memory_models as models
import numpy as np
import tensorflow.compat.v1 as tf
import timing

import tf_headroom as hr

MIB = 2**20

FLAGS = flags.FLAGS
flags.DEFINE_bool("quick", False, "Tiny sizes, as a smoke test.")


def compute_plain_loss(
  hidden: tf.Tensor, table: tf.Tensor, labels: tf.Tensor
) -> Tuple[tf.Tensor, tf.Tensor]:
  """Returns the mean loss and the token count, from the full logits."""
  losses = tf.nn.sparse_softmax_cross_entropy_with_logits(
    labels=labels, logits=tf.matmul(hidden, table, transpose_b=True)
  )
  return tf.reduce_mean(losses), tf.size(losses)


def measure_chunked_loss(
  tokens: int, vocab_size: int, rounds: int, width: int = 256
) -> List[Any]:
  """Returns a table row with both losses' peak memory and their time ratio."""
  initializer = tf.random_normal_initializer(stddev=0.1)
  variables = [
    tf.Variable(initializer([rows, width])) for rows in (tokens, vocab_size)
  ]
  labels = tf.placeholder(tf.int32, [tokens])
  feed = {labels: np.random.RandomState(0).randint(vocab_size, size=tokens)}
  fetches = {
    name: tf.gradients(loss(*variables, labels)[0], variables)
    for name, loss in [
      ("plain", compute_plain_loss),
      ("chunked", hr.chunked_softmax_cross_entropy),
    ]
  }
  with tf.Session() as session:
    session.run(tf.global_variables_initializer())
    plain, chunked = (
      max(hr.measure_peak_memory(session, x, feed).peak_bytes.values()) / MIB
      for x in fetches.values()
    )
    runs = {
      k: functools.partial(session.run, x, feed) for k, x in fetches.items()
    }
    seconds = timing.time_interleaved(runs, rounds, 0)
  ratio = timing.format_ratio(seconds["chunked"], seconds["plain"])
  return [
    f"{tokens:,}",
    f"{plain:.0f}",
    f"{chunked:.0f}",
    f"{plain / chunked:.1f}",
    ratio,
  ]


def measure_budget_use(
  model: models.Model,
  example_shape: List[int],
  recompute: bool,
  budget_mib: int,
) -> List[Any]:
  """Returns a table row with the chosen size and its share of the budget."""
  x = tf.placeholder(tf.float32, [None, *example_shape])
  inputs = (
    tf.reshape(x, [-1, example_shape[-1]]) if len(example_shape) == 2 else x
  )
  loss = model.loss(inputs, lambda layer, h: layer(h))
  opt = tf.train.AdamOptimizer(1e-4)
  opt = hr.RecomputingOptimizer(opt) if recompute else opt
  # The convolutional model has batch norm, which an exact window refuses.
  opt = hr.AccumulatingOptimizer(
    opt, 2, transform=hr.clip_by_global_norm(1.0), exact=False
  )
  train_op, pairs = opt.minimize(loss), opt.compute_gradients(loss)
  with tf.Session() as session:
    session.run(tf.global_variables_initializer())
    start = time.perf_counter()
    sample = {x: np.random.randn(1, *example_shape)}
    plan = hr.find_micro_batch_size(session, pairs, sample, budget_mib * MIB)
    seconds = time.perf_counter() - start
    feed = {x: np.random.randn(plan.size, *example_shape)}
    reports = [
      hr.measure_peak_memory(session, train_op, feed) for _ in range(4)
    ]
  peak = max(max(report.total_bytes.values()) for report in reports)
  shares = [
    f"{size / (budget_mib * MIB):.0%}" for size in (plan.peak_bytes, peak)
  ]
  title = f"{model.title}, recomputed" if recompute else model.title
  return [title, budget_mib, plan.size, *shares, f"{seconds:.0f}"]


def print_cases(
  header: Sequence[str],
  make_row: Callable[..., List[Any]],
  cases: Sequence[Tuple],
) -> None:
  """Prints a table with one row per case, each measured in a new graph."""
  rows = []
  for case in cases:
    with tf.Graph().as_default():
      rows.append(make_row(*case))
  timing.print_table(header, rows)


def main(_: List[str]) -> None:
  tf.logging.set_verbosity(tf.logging.ERROR)
  print(f"TensorFlow {tf.__version__}\n", flush=True)
  print_cases(
    ["Tokens", "Plain MiB", "Chunked MiB", "Times less", "Time (quartiles)"],
    measure_chunked_loss,
    [(512, 100, 1)] if FLAGS.quick else [(2048, 32000, 9), (16384, 32000, 2)],
  )
  cases = [
    (models.build_dense(12), [256], False, 400),
    (models.build_convolutional(12), [32, 32, 16], False, 600),
    (models.build_transformer(6), [128, 256], False, 400),
    (models.build_transformer(6), [128, 256], True, 200),
  ]
  print_cases(
    ["Model", "Budget MiB", "Size", "Predicted", "True peak", "Seconds"],
    measure_budget_use,
    [(models.build_dense(1), [256], False, 10)] if FLAGS.quick else cases,
  )


if __name__ == "__main__":
  app.run(main)
