"""Compares batch sizes and batch norm layers on MNIST digits.

    python -m examples.batch_norm.image_classifier

The example pretrains a small convolutional net with TensorFlow's own optimizer
and batch norm layer. From that checkpoint it trains three times, on the same
images and for the same number of updates, and reports each test accuracy:

- large_stock: whole batches, with `tf.layers.batch_normalization`.
- small_stock: accumulated micro-batches, with the same layer.
- small_headroom: accumulated micro-batches, with `hr.batch_normalization`,
  which updates its moving statistics once per update.

Ctrl-C saves a checkpoint, and the same command resumes training. See
docs/recipes.md.
"""

import functools
import importlib.util
import os
import sys
import tempfile
from typing import Any, Callable, Tuple

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
# With Keras 3 installed, `tf.layers` works only through `tf_keras`.
if importlib.util.find_spec("tf_keras"):
  os.environ.setdefault("TF_USE_LEGACY_KERAS", "1")

from absl import flags
import numpy as np
import tensorflow.compat.v1 as tf
import tqdm

from examples.shared import mnist, training_loop
import tf_headroom as hr

FLAGS = flags.FLAGS
flags.DEFINE_string(
  "output_dir",
  os.path.join(tempfile.gettempdir(), "tf_headroom", "image_classifier"),
  "Where checkpoints and summaries go. A run that is there is resumed.",
)
flags.DEFINE_integer("micro_batch", 4, "Images per micro-batch.", 1)
flags.DEFINE_integer("accumulate", 16, "Micro-batches per update.", 1)
flags.DEFINE_integer("pretrain_updates", 10, "Updates of pretraining.", 1)
flags.DEFINE_integer("updates", 300, "Updates of each of the three runs.", 1)
flags.DEFINE_integer("seed", 0, "Seeds the weights and the order of images.", 0)

BatchNorm = Callable[..., tf.Tensor]


def compute_logits(images: tf.Tensor, batch_norm: BatchNorm) -> tf.Tensor:
  """Builds the network with a batch norm function, and returns its logits."""

  def get_kernel(name: str, *shape: int) -> tf.Variable:
    return tf.get_variable(name, shape, use_resource=True)

  x = tf.reshape(images, [-1, 28, 28, 1])
  for i, (inputs, outputs) in enumerate([(1, 16), (16, 32)]):
    x = tf.nn.conv2d(
      x, get_kernel(f"conv_{i}", 5, 5, inputs, outputs), 2, "SAME"
    )
    x = tf.nn.relu(batch_norm(x, momentum=0.9))
  x = tf.reshape(x, [-1, 7 * 7 * 32])
  x = tf.matmul(x, get_kernel("hidden", 7 * 7 * 32, 64))
  x = tf.nn.relu(batch_norm(x, momentum=0.9))
  return tf.matmul(x, get_kernel("logits", 64, 10))


def is_unclipped(variable: tf.Variable) -> bool:
  """Returns whether adaptive gradient clipping should skip the variable.

  It skips the last layer and all vectors. The clip is relative to a variable's
  norm, so batch norm's `beta`, which starts at 0, could hardly move under it.
  """
  return variable.op.name == "logits" or len(variable.shape) == 1


def make_stock_batch_norm(training: bool) -> BatchNorm:
  return functools.partial(tf.layers.batch_normalization, training=training)


def build_input_and_loss(
  images: np.ndarray,
  labels: np.ndarray,
  batch_size: int,
  seed: int,
  batch_norm: BatchNorm,
) -> Tuple[training_loop.Input, tf.Tensor]:
  """Returns the input pipeline, and the mean loss of its next batch."""
  images_in = tf.placeholder(tf.float32, [None, 784])
  labels_in = tf.placeholder(tf.int32, [None])
  order = tf.data.Dataset.range(len(labels)).shuffle(len(labels), seed=seed)
  data = order.repeat().batch(batch_size, drop_remainder=True)
  data = data.map(lambda i: (tf.gather(images_in, i), tf.gather(labels_in, i)))
  source = training_loop.Input(data, {images_in: images, labels_in: labels})
  logits = compute_logits(source.batch[0], batch_norm)
  return source, tf.losses.sparse_softmax_cross_entropy(source.batch[1], logits)


def pretrain(images: np.ndarray, labels: np.ndarray, directory: str) -> None:
  """Writes a checkpoint as a program without tf-headroom would."""
  tf.set_random_seed(FLAGS.seed)
  source, loss = build_input_and_loss(
    images, labels, 64, 1, make_stock_batch_norm(training=True)
  )
  step = tf.train.get_or_create_global_step()
  with tf.control_dependencies(tf.get_collection(tf.GraphKeys.UPDATE_OPS)):
    train_op = tf.train.MomentumOptimizer(0.05, 0.9).minimize(loss, step)
  with tf.Session() as session:
    session.run(tf.global_variables_initializer())
    source.start(session)
    for _ in tqdm.trange(FLAGS.pretrain_updates, desc="pretrained"):
      session.run(train_op)
    tf.train.Saver().save(session, os.path.join(directory, "model.ckpt"), step)


def fine_tune(
  images: np.ndarray,
  labels: np.ndarray,
  directory: str,
  checkpoint: str,
  batch_size: int,
  steps: int,
  use_headroom_layer: bool,
) -> None:
  """Trains from `checkpoint`, on `steps` batches of `batch_size` per update."""
  tf.set_random_seed(FLAGS.seed)
  step = tf.train.get_or_create_global_step()
  end = FLAGS.pretrain_updates + FLAGS.updates
  optimizer = hr.AccumulatingOptimizer(
    tf.train.MomentumOptimizer(tf.train.cosine_decay(0.05, step, end), 0.9),
    steps=steps,
    transform=hr.adaptive_clip(0.1, exclude=is_unclipped),
    exact=use_headroom_layer,  # A window refuses the stock layer by default.
  )
  if use_headroom_layer:
    batch_norm = functools.partial(
      hr.batch_normalization, optimizer=optimizer, training=True
    )
  else:
    batch_norm = make_stock_batch_norm(training=True)
  source, loss = build_input_and_loss(images, labels, batch_size, 2, batch_norm)
  # Only the stock layer has UPDATE_OPS, which run on every micro-batch.
  with tf.control_dependencies(tf.get_collection(tf.GraphKeys.UPDATE_OPS)):
    loss = tf.identity(loss)
  optimizer.minimize(loss, step)
  training_loop.train(
    optimizer,
    source,
    loss,
    tf.constant(batch_size),
    steps=steps,
    updates=FLAGS.updates,
    directory=directory,
    start_from=checkpoint,
  )


def compute_accuracy(
  images: np.ndarray, labels: np.ndarray, directory: str
) -> float:
  """Evaluates the latest checkpoint, always with the stock batch norm layer."""
  images_in = tf.placeholder(tf.float32, [None, 784])
  logits = compute_logits(images_in, make_stock_batch_norm(training=False))
  with tf.Session() as session:
    tf.train.Saver().restore(session, tf.train.latest_checkpoint(directory))
    return np.mean(session.run(logits, {images_in: images}).argmax(1) == labels)


def call_in_new_graph(function: Callable[..., Any], *args: Any) -> Any:
  with tf.Graph().as_default():
    return function(*args)


def main() -> None:
  try:
    make_stock_batch_norm(training=False)
  except (AttributeError, ImportError):
    sys.exit(
      "The stock batch norm layer needs `tf_keras` on this TensorFlow. Install "
      "the version that matches it, and do not set TF_USE_LEGACY_KERAS=0."
    )
  images, labels, *test_set = mnist.load()
  flags_fixed_on_resume = [
    "micro_batch",
    "accumulate",
    "pretrain_updates",
    "seed",
  ]
  training_loop.prepare_output_dir(
    FLAGS.output_dir, **{n: FLAGS[n].value for n in flags_fixed_on_resume}
  )
  micro_batch, steps = FLAGS.micro_batch, FLAGS.accumulate

  directory = os.path.join(FLAGS.output_dir, "pretrained")
  if not tf.train.latest_checkpoint(directory):
    call_in_new_graph(pretrain, images, labels, directory)
  checkpoint = tf.train.latest_checkpoint(directory)
  results = [
    (
      "pretrained",
      "64",
      call_in_new_graph(compute_accuracy, *test_set, directory),
    )
  ]
  for name, batch_size, run_steps, use_headroom_layer in [
    ("large_stock", micro_batch * steps, 1, False),
    ("small_stock", micro_batch, steps, False),
    ("small_headroom", micro_batch, steps, True),
  ]:
    directory = os.path.join(FLAGS.output_dir, name)
    call_in_new_graph(
      fine_tune,
      images,
      labels,
      directory,
      checkpoint,
      batch_size,
      run_steps,
      use_headroom_layer,
    )
    score = call_in_new_graph(compute_accuracy, *test_set, directory)
    training_loop.write_summary(directory, "test_accuracy", score)
    results.append((name, f"{run_steps} x {batch_size}", score))

  print("| Run | Images per update | Test accuracy |\n| --- | --- | --- |")
  for name, batch, score in results:
    print(f"| {name} | {batch} | {score:.1%} |")


if __name__ == "__main__":
  training_loop.run(main)
