"""Trains a two-tower retrieval model in three ways, and compares recall.

    python -m examples.retrieval.two_towers --plot=two_towers.png

Given the top half of an MNIST digit, the model must find its bottom half among
1,000 held-out digits. The loss is contrastive, with in-batch negatives. The
three methods use about the same memory:

- A small batch has few negatives.
- Gradient accumulation has a large batch, but each example's negatives still
  come only from its own micro-batch.
- `hr.two_pass_gradients` (as in GradCache) uses the whole batch as negatives.

See docs/coupled.md.
"""

from typing import Dict, List, NamedTuple, Sequence, Tuple

from absl import app, flags
import numpy as np
import tensorflow.compat.v1 as tf

from examples.shared import mnist
import tf_headroom as hr

FLAGS = flags.FLAGS
flags.DEFINE_integer("batch_size", 256, "Examples per update.", 2, 4000)
flags.DEFINE_integer(
  "micro_batch_size", 8, "Examples that fit in memory at once.", 2
)
flags.DEFINE_integer("epochs", 12, "Passes over the images.", 1)
flags.DEFINE_integer("images", 4000, "The number of training images.", 2, 4000)
flags.DEFINE_multi_float(
  "rate",
  [1e-3, 3e-3, 1e-2],
  "Learning rates to try with Adam. Each method's best result is shown.",
)
flags.DEFINE_string("plot", None, "A PNG file for the plot of recall.")

SMALL, ACCUMULATED, TWO_PASSES = "a small batch", "accumulation", "two passes"


class Run(NamedTuple):
  recalls: List[float]  # After each epoch.
  rate: float
  peak_mib: float


def build_tower(halves: tf.Tensor, name: str, dropout: float) -> tf.Tensor:
  """Maps halves of digits to L2-normalized embeddings."""
  x = tf.reshape(halves, [-1, 14, 28, 1])
  with tf.variable_scope(name, reuse=tf.AUTO_REUSE):
    for i, (width, stride) in enumerate([(16, 1), (16, 2), (16, 2)]):
      kernel = tf.get_variable(f"filter_{i}", [3, 3, x.shape[-1], width])
      x = tf.nn.relu(tf.nn.conv2d(x, kernel, stride, "SAME"))
    x = tf.nn.dropout(tf.reshape(x, [-1, 4 * 7 * 16]), rate=dropout)
    x = tf.matmul(x, tf.get_variable("projection", [4 * 7 * 16, 32]))
  return tf.math.l2_normalize(x, 1)


def encode(
  images: tf.Tensor, dropout: float = 0.1
) -> Tuple[tf.Tensor, tf.Tensor]:
  """Returns the embeddings of the top halves and of the bottom halves."""
  top, bottom = tf.split(images, 2, axis=1)
  return build_tower(top, "top", dropout), build_tower(
    bottom, "bottom", dropout
  )


def in_batch_softmax(embeddings: Sequence[tf.Tensor]) -> tf.Tensor:
  """Returns the contrastive (InfoNCE) loss, with in-batch negatives."""
  scores = 20 * tf.matmul(*embeddings, transpose_b=True)
  return -tf.reduce_mean(tf.linalg.diag_part(tf.nn.log_softmax(scores)))


def compute_gradients(
  method: str, images: tf.Tensor
) -> List[Tuple[tf.Tensor, tf.Variable]]:
  """Returns the (gradient, variable) pairs of one of the three methods."""
  size = FLAGS.micro_batch_size
  if method == TWO_PASSES:
    return hr.two_pass_gradients(encode, in_batch_softmax, images, size)[1]
  if method == ACCUMULATED:  # The loss sees one micro-batch at a time.
    return hr.microbatch_gradients(
      lambda part: in_batch_softmax(encode(part)), images, size
    )[1]
  loss, variables = in_batch_softmax(encode(images)), tf.trainable_variables()
  return list(zip(tf.gradients(loss, variables), variables))


def train(
  method: str, rate: float, data: np.ndarray, held_out: np.ndarray
) -> Run:
  """Trains with one method and learning rate; measures recall and memory."""
  size = FLAGS.micro_batch_size if method == SMALL else FLAGS.batch_size
  with tf.Graph().as_default(), tf.Session() as session:
    tf.set_random_seed(0)
    images = tf.placeholder(tf.float32, [None, 784])
    train_op = tf.train.AdamOptimizer(rate).apply_gradients(
      compute_gradients(method, images)
    )
    scores = tf.matmul(*encode(images, dropout=0.0), transpose_b=True)
    session.run(tf.global_variables_initializer())
    random, recalls = np.random.RandomState(0), []
    for _ in range(FLAGS.epochs):
      shuffled = random.permutation(data)
      for start in range(0, len(data), size):
        session.run(train_op, {images: shuffled[start : start + size]})
      retrieved = session.run(scores, {images: held_out}).argmax(1)
      recalls.append(np.mean(retrieved == np.arange(len(retrieved))))
    peak = hr.measure_peak_memory(session, train_op, {images: data[:size]})
  return Run(recalls, rate, sum(peak.total_bytes.values()) / 2**20)


def plot_recall(runs: Dict[str, Run], path: str) -> None:
  from matplotlib.figure import Figure  # An optional dependency.

  figure = Figure(figsize=(5, 3), constrained_layout=True)
  axes = figure.subplots()
  for method, run in runs.items():
    axes.plot(np.arange(len(run.recalls)) + 1, run.recalls, label=method)
  axes.set(xlabel="epoch", ylabel="held-out recall at 1", ylim=(0, None))
  axes.legend(frameon=False)
  figure.savefig(path, dpi=90)


def main(argv: Sequence[str] = ()) -> None:
  if argv[1:]:
    raise app.UsageError(f"Only flags are taken, got {argv[1:]}. See --help.")
  data, _, held_out, _ = mnist.load()
  print("| Method | Best rate | Peak MiB | Recall at 1 |\n|---|---|---|---|")
  runs = {}
  for method in SMALL, ACCUMULATED, TWO_PASSES:
    candidates = [
      train(method, r, data[: FLAGS.images], held_out) for r in FLAGS.rate
    ]
    runs[method] = best = max(candidates, key=lambda run: run.recalls[-1])
    figures = f"{best.rate:g} | {best.peak_mib:.1f} | {best.recalls[-1]:.1%}"
    print(f"| {method} | {figures} |", flush=True)
  if FLAGS.plot:
    plot_recall(runs, FLAGS.plot)


if __name__ == "__main__":
  tf.logging.set_verbosity(tf.logging.ERROR)
  app.run(main)
