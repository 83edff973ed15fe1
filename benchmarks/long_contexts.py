"""The chunked loss against the plain one, and how well a budget is filled.

    python benchmarks/long_contexts.py

Memory is the meter's. Time is a ratio from interleaved rounds.
"""

import functools
import time

from absl import app, flags
import memory_models as models
import numpy as np
import tensorflow.compat.v1 as tf
import timing

import tf_headroom as hr

MIB = 2**20

FLAGS = flags.FLAGS
flags.DEFINE_bool("quick", False, "Tiny sizes, as a smoke test.")


def plain_loss(hidden, table, labels):
  losses = tf.nn.sparse_softmax_cross_entropy_with_logits(
    labels=labels, logits=tf.matmul(hidden, table, transpose_b=True)
  )
  return tf.reduce_mean(losses), tf.size(losses)


def chunked_row(tokens, words, rounds, width=256):
  initializer = tf.random_normal_initializer(stddev=0.1)
  xs = [tf.Variable(initializer([rows, width])) for rows in (tokens, words)]
  labels = tf.placeholder(tf.int32, [tokens])
  feed = {labels: np.random.RandomState(0).randint(words, size=tokens)}
  fetches = {
    name: tf.gradients(loss(*xs, labels)[0], xs)
    for name, loss in [
      ("plain", plain_loss),
      ("ours", hr.chunked_softmax_cross_entropy),
    ]
  }
  with tf.Session() as session:
    session.run(tf.global_variables_initializer())
    plain, ours = (
      max(hr.measure_peak_memory(session, x, feed).peak_bytes.values()) / MIB
      for x in fetches.values()
    )
    runs = {
      k: functools.partial(session.run, x, feed) for k, x in fetches.items()
    }
    seconds = timing.interleave(runs, rounds, 0)
  ratio = timing.ratio(seconds["ours"], seconds["plain"])
  return [
    f"{tokens:,}",
    f"{plain:.0f}",
    f"{ours:.0f}",
    f"{plain / ours:.1f}",
    ratio,
  ]


def budget_row(model, example, recompute, mib):
  x = tf.placeholder(tf.float32, [None, *example])
  inputs = tf.reshape(x, [-1, example[-1]]) if len(example) == 2 else x
  loss = model.loss(inputs, lambda layer, h: layer(h))
  opt = tf.train.AdamOptimizer(1e-4)
  opt = hr.RecomputingOptimizer(opt) if recompute else opt
  opt = hr.AccumulatingOptimizer(opt, 2, transform=hr.clip_by_global_norm(1.0))
  train_op, pairs = opt.minimize(loss), opt.compute_gradients(loss)
  with tf.Session() as session:
    session.run(tf.global_variables_initializer())
    start = time.perf_counter()
    sample = {x: np.random.randn(1, *example)}
    plan = hr.find_micro_batch_size(session, pairs, sample, mib * MIB)
    seconds = time.perf_counter() - start
    feed = {x: np.random.randn(plan.size, *example)}
    reports = [
      hr.measure_peak_memory(session, train_op, feed) for _ in range(4)
    ]
  peak = max(max(report.total_bytes.values()) for report in reports)
  shares = [f"{size / (mib * MIB):.0%}" for size in (plan.peak_bytes, peak)]
  title = model.title + ", recomputed" * recompute
  return [title, mib, plan.size, *shares, f"{seconds:.0f}"]


def table(header, make_row, cases):
  rows = []
  for case in cases:
    with tf.Graph().as_default():
      rows.append(make_row(*case))
  timing.print_table(header, rows)


def main(_):
  tf.logging.set_verbosity(tf.logging.ERROR)
  print(f"TensorFlow {tf.__version__}\n", flush=True)
  table(
    ["Tokens", "Plain MiB", "Chunked MiB", "Times less", "Time (quartiles)"],
    chunked_row,
    [(512, 100, 1)] if FLAGS.quick else [(2048, 32000, 9), (16384, 32000, 2)],
  )
  cases = [
    (models.dense(12), [256], False, 400),
    (models.convolutional(12), [32, 32, 16], False, 600),
    (models.transformer(6), [128, 256], False, 400),
    (models.transformer(6), [128, 256], True, 200),
  ]
  table(
    ["Model", "Budget MiB", "Size", "Predicted", "True peak", "Seconds"],
    budget_row,
    [(models.dense(1), [256], False, 10)] if FLAGS.quick else cases,
  )


if __name__ == "__main__":
  app.run(main)
