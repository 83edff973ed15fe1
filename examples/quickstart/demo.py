"""Trains on MNIST with whole batches, then with micro-batches, and compares.

    python -m examples.quickstart.demo

Gradient accumulation should give the same weights as the whole batch. The
program exits with status 1 if they differ by more than float32 rounding.
"""

import sys
from typing import Any, Dict, List, NamedTuple

from absl import app, flags
import numpy as np
import tensorflow.compat.v1 as tf
import tqdm

from examples.shared import mnist
import tf_headroom as hr

FLAGS = flags.FLAGS
flags.DEFINE_integer("epochs", 30, "Passes over the digits.", lower_bound=1)
flags.DEFINE_integer("batch_size", 256, "Examples per update.", lower_bound=1)
flags.DEFINE_integer(
  "micro_batch_size", 32, "Examples per micro-batch.", lower_bound=1
)
flags.DEFINE_integer("seed", 0, "Seeds the weights and the order of digits.")
flags.register_multi_flags_validator(
  ["batch_size", "micro_batch_size"],
  lambda sizes: sizes["batch_size"] % sizes["micro_batch_size"] == 0,
  "--batch_size must be a multiple of --micro_batch_size.",
)

# Float32 rounding leaves differences of about 1e-7.
TOLERANCE = 1e-5


class Result(NamedTuple):
  accuracy: float
  weights: List[np.ndarray]
  counters: Dict[str, Any]


def compute_logits(x: tf.Tensor) -> tf.Tensor:
  """Builds a three-layer perceptron, and returns its logits.

  The activation is tanh because it is smooth. With ReLU, a rounding error can
  switch a unit on or off, and the two runs would drift apart.
  """
  random = np.random.RandomState(FLAGS.seed)
  for i, shape in enumerate([(784, 256), (256, 64), (64, 10)]):
    initial = random.normal(0, shape[0] ** -0.5, shape).astype(np.float32)
    kernel = tf.get_variable(f"kernel{i}", initializer=initial)
    bias = tf.get_variable(f"bias{i}", initializer=tf.zeros(shape[1]))
    if i > 0:
      x = tf.tanh(x)
    x = tf.matmul(x, kernel) + bias
  return x


def train(data: Any, accumulate: bool) -> Result:
  """Trains on micro-batches if `accumulate` is true, else on whole batches."""
  images, labels, test_images, test_labels = data
  size = FLAGS.micro_batch_size if accumulate else FLAGS.batch_size
  with tf.Graph().as_default():
    x = tf.placeholder(tf.float32, [None, 784])
    y = tf.placeholder(tf.int32, [None])
    logits = compute_logits(x)
    loss = tf.losses.sparse_softmax_cross_entropy(y, logits)
    step = tf.train.get_or_create_global_step()
    opt = tf.train.MomentumOptimizer(0.05, 0.9)
    if accumulate:
      steps = FLAGS.batch_size // size
      opt = hr.AccumulatingOptimizer(opt, steps, loss_scale="dynamic")
      train_op = opt.minimize(loss, step)
      end_epoch, counters = opt.flush(), opt.counters._asdict()
    else:
      train_op = opt.minimize(loss, step)
      end_epoch, counters = tf.no_op(), {"updates": step}

    random = np.random.RandomState(FLAGS.seed)
    with tf.train.MonitoredTrainingSession() as session:
      for _ in tqdm.trange(
        FLAGS.epochs, desc=f"batches of {size}", unit="epoch"
      ):
        order = random.permutation(len(images))
        for start in range(0, len(order), size):
          rows = order[start : start + size]
          session.run(train_op, {x: images[rows], y: labels[rows]})
        # The epoch's last batch is short, so apply its gradients explicitly.
        session.run(end_epoch)
      predictions = session.run(logits, {x: test_images}).argmax(1)
      return Result(
        np.mean(predictions == test_labels),
        *session.run([tf.trainable_variables(), counters]),
      )


def main(_: List[str]) -> None:
  tf.logging.set_verbosity(tf.logging.ERROR)
  data = mnist.load()
  whole, micro = train(data, accumulate=False), train(data, accumulate=True)
  difference = np.max(
    [abs(a - b).max() for a, b in zip(whole.weights, micro.weights)]
  )
  print(
    f"whole batches: accuracy {whole.accuracy:.1%}, "
    f"{whole.counters['updates']} updates\n"
    f"micro-batches: accuracy {micro.accuracy:.1%}, "
    f"{micro.counters['updates']} updates, "
    f"{micro.counters['skipped_updates']} skipped\n"
    f"largest difference between the weights: {difference:.1e}"
  )
  if not difference <= TOLERANCE:
    sys.exit(f"The two runs disagree by more than {TOLERANCE}.")


if __name__ == "__main__":
  app.run(main)
