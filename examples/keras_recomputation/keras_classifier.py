"""Trains MobileNet with Keras's `fit`, at a large batch under a memory cap.

    python -m examples.keras_recomputation.keras_classifier

The model has batch norm, which must see the whole batch. So the example saves
memory by recomputing activations (gradient checkpointing), not by splitting the
batch. With --norecompute, the process exceeds its memory cap and is killed.

Before training on MNIST, the example checks at a small batch size that
recomputation gives the same weights as plain `fit`. See docs/keras.md.
"""

import os
from typing import Sequence

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ.setdefault("KERAS_BACKEND", "tensorflow")

from absl import app, flags
import keras
import numpy as np
import tensorflow as tf

from examples.shared import memory_cap, mnist
import tf_headroom as hr

FLAGS = flags.FLAGS
flags.DEFINE_integer("batch_size", 500, "Images per update.", 1)
flags.DEFINE_integer("epochs", 10, "Passes over the images.", 1)
flags.DEFINE_integer("images", 4000, "The number of training images.", 1, 4000)
flags.DEFINE_integer("side", 64, "The digits are enlarged to this size.", 32)
flags.DEFINE_integer(
  "memory_cap", 2600, "The process is killed above this many MiB. 0: no cap.", 0
)
flags.DEFINE_bool("recompute", True, "Recompute activations to save memory.")

SMALL_BATCH, COMPARED_UPDATES = 16, 3


def make_model(recompute: bool) -> keras.Model:
  """Builds and compiles MobileNet, always with the same initial weights."""
  keras.backend.clear_session()
  keras.utils.set_random_seed(0)
  side = FLAGS.side
  net = keras.applications.MobileNet(
    (side, side, 1), weights=None, classes=10, classifier_activation=None
  )
  for layer in net.layers:
    if isinstance(layer, keras.layers.BatchNormalization):
      layer.momentum = 0.8  # The default, 0.99, suits far longer runs.
  model = keras.Sequential(
    [
      keras.Input([784]),
      keras.layers.Reshape([28, 28, 1]),
      keras.layers.Resizing(side, side),
      net,
    ]
  )
  model.compile(
    keras.optimizers.SGD(0.05, momentum=0.9),
    keras.losses.SparseCategoricalCrossentropy(from_logits=True),
    metrics=["accuracy"],
    # Keras 3 turns XLA on for a GPU, but recomputation saves less under XLA.
    jit_compile=False,
  )
  return hr.keras.enable_recomputation(model) if recompute else model


def compare_with_plain_fit(images: np.ndarray, labels: np.ndarray) -> None:
  """Prints how far the weights move, and how much recomputing changes them."""
  # Grappler's arithmetic optimizer orders the sums of the two graphs
  # differently. A deep net with batch norm amplifies that rounding difference a
  # hundredfold or more at each update, so turn the optimizer off.
  tf.config.optimizer.set_experimental_options(
    {"arithmetic_optimization": False}
  )
  count, final_weights = SMALL_BATCH * COMPARED_UPDATES, []
  for recompute in False, True:
    model = make_model(recompute)
    start = model.get_weights()
    model.fit(
      images[:count], labels[:count], SMALL_BATCH, shuffle=False, verbose=0
    )
    final_weights.append(model.get_weights())
  tf.config.optimizer.set_experimental_options(
    {"arithmetic_optimization": True}
  )
  plain, recomputed = final_weights
  movement = max_difference(plain, start)
  difference = max_difference(plain, recomputed)
  print(
    f"In {COMPARED_UPDATES} updates at batch {SMALL_BATCH}, the weights and "
    f"statistics move by up to {movement:.3g}, and differ from plain fit's by "
    f"at most {difference:.3g}.",
    flush=True,
  )


def max_difference(
  weights: Sequence[np.ndarray], other_weights: Sequence[np.ndarray]
) -> float:
  return max(np.abs(a - b).max() for a, b in zip(weights, other_weights))


def main(argv: Sequence[str] = ()) -> None:
  if argv[1:]:
    raise app.UsageError(f"Only flags are taken, got {argv[1:]}. See --help.")
  images, labels, *held_out = mnist.load()
  advice = "Pass --recompute, or lower --batch_size."
  with memory_cap.enforce(FLAGS.memory_cap, advice):
    compare_with_plain_fit(images, labels)
    model, used = make_model(FLAGS.recompute), slice(FLAGS.images)
    model.fit(
      images[used], labels[used], FLAGS.batch_size, FLAGS.epochs, verbose=2
    )
    _, accuracy = model.evaluate(*held_out, batch_size=50, verbose=0)
  print(f"Held-out accuracy: {accuracy:.1%}")
  if memory_cap.peak_mib():
    print(f"Peak memory of the process: {memory_cap.peak_mib():,.0f} MiB")


if __name__ == "__main__":
  app.run(main)
