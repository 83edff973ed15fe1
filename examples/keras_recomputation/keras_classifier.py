"""Trains MobileNet on MNIST with `fit`, at a batch that does not fit.

    python -m examples.keras_recomputation.keras_classifier
    python -m examples.keras_recomputation.keras_classifier --norecompute

First, at a batch that fits either way, it compares the weights with plain
`fit`'s. The model has batch norm, which must see the whole batch, so it is
recomputed and not split. See docs/keras.md.
"""

import os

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
flags.DEFINE_integer("images", 4000, "How many to train on.", 1, 4000)
flags.DEFINE_integer("side", 64, "The digits are enlarged to this size.", 32)
flags.DEFINE_integer(
  "memory_cap", 2600, "In MiB, for the process; 0 is none.", 0
)
flags.DEFINE_bool("recompute", True, "Without it, this is plain `fit`.")

SMALL_BATCH, COMPARED_UPDATES = 16, 3


def make_model(recompute):
  keras.backend.clear_session()
  keras.utils.set_random_seed(0)
  side = FLAGS.side
  net = keras.applications.MobileNet(
    (side, side, 1), weights=None, classes=10, classifier_activation=None
  )
  for layer in net.layers:
    if isinstance(layer, keras.layers.BatchNormalization):
      layer.momentum = 0.8  # The stock 0.99 suits far longer runs.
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
    jit_compile=False,  # On a GPU Keras 3 would turn it on; it saves less.
  )
  return hr.keras.enable_recomputation(model) if recompute else model


def compare(images, labels):
  """Prints how far ours ends from plain `fit`, and how far that has come."""
  # This rewrite orders each graph's sums in its own way, and a deep net with
  # batch norm amplifies the last bit a hundredfold and more at each update.
  tf.config.optimizer.set_experimental_options(
    {"arithmetic_optimization": False}
  )
  count, found = SMALL_BATCH * COMPARED_UPDATES, []
  for recompute in False, True:
    model = make_model(recompute)
    start = model.get_weights()
    model.fit(
      images[:count], labels[:count], SMALL_BATCH, shuffle=False, verbose=0
    )
    found.append(model.get_weights())
  tf.config.optimizer.set_experimental_options(
    {"arithmetic_optimization": True}
  )
  print(
    f"In {COMPARED_UPDATES} updates at batch {SMALL_BATCH}, the weights and "
    f"statistics move by up to {distance(found[0], start):.3g}, and differ "
    f"from plain fit's by at most {distance(*found):.3g}.",
    flush=True,
  )


def distance(these, those):
  return max(np.abs(a - b).max() for a, b in zip(these, those))


def main(argv=()):
  if argv[1:]:
    raise app.UsageError(f"Only flags are taken, got {argv[1:]}. See --help.")
  memory_cap.return_freed_blocks()
  images, labels, *held_out = mnist.load()
  advice = "Pass --recompute, or lower --batch_size."
  with memory_cap.enforced(FLAGS.memory_cap, advice):
    compare(images, labels)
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
