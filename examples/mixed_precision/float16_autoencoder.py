"""Trains one MNIST autoencoder in float32 and in real float16, on the CPU.

    python -m examples.mixed_precision.float16_autoencoder --plot=loss.png

The loss is a mean over millions of pixels, so each pixel's gradient is close to
the smallest float16 number, 6e-8. Without loss scaling, most gradients
underflow to zero and training stalls. With a dynamic loss scale, the float16
run matches the float32 run.

Use the newest TensorFlow: on 2.15 and 1.15, float16 on the CPU is very slow.
"""

from typing import Dict, List, NamedTuple, Tuple

from absl import app, flags
import numpy as np
import tensorflow.compat.v1 as tf

from examples.shared import mnist
import tf_headroom as hr

# Maps a run's label to (dtype, micro-batches per update, use loss scaling).
RUNS = {
  "float32": (tf.float32, 1, False),
  "float16, 2 micro-batches": (tf.float16, 2, False),
  "float16, 2 micro-batches, dynamic scale": (tf.float16, 2, True),
}


class History(NamedTuple):
  errors: List[float]  # On the held-out images, after each update.
  scales: List[float]  # The loss scale, after each update.
  zero_fraction: float  # The share of logit gradients that are 0 at the end.
  skipped_updates: int


def build_autoencoder(
  images: tf.Tensor, dtype: tf.DType
) -> Tuple[tf.Tensor, tf.Tensor]:
  """Returns the mean squared error and the logits. Variables stay float32."""
  random = np.random.RandomState(0)

  def dense(x: tf.Tensor, name: str, units: int) -> tf.Tensor:
    shape = (int(x.shape[1]), units)
    initial = random.normal(scale=shape[0] ** -0.5, size=shape)
    kernel = tf.get_variable(
      name, shape, dtype, tf.constant_initializer(initial)
    )
    bias = tf.get_variable(
      f"{name}_bias", [units], dtype, tf.zeros_initializer()
    )
    return tf.matmul(x, kernel) + bias

  with tf.variable_scope("model", custom_getter=hr.float32_master_getter):
    latent = tf.tanh(dense(tf.cast(images, dtype), "encoder", 32))
    logits = dense(latent, "decoder", int(images.shape[1]))
  # Compute the loss in float32, because the scaled loss could overflow float16.
  pixels = tf.cast(tf.sigmoid(logits), tf.float32)
  return tf.reduce_mean(tf.square(pixels - images)), logits


def train(
  images: np.ndarray,
  held_out: np.ndarray,
  dtype: tf.DType,
  steps: int,
  use_loss_scale: bool,
  updates: int,
  loss_weight: float = 0.5,
) -> History:
  """Minimizes `loss_weight` times the error, with `images` as one batch."""
  with tf.Graph().as_default(), tf.Session() as session:
    batch = tf.placeholder(tf.float32, [None, images.shape[1]])
    error, logits = build_autoencoder(batch, dtype)
    loss = loss_weight * error
    # The scale grows every 3 updates, so that it reaches its limit even in a
    # short run.
    scale = hr.DynamicLossScale(increment_period=3) if use_loss_scale else None
    opt = hr.AccumulatingOptimizer(
      tf.train.AdamOptimizer(0.02), steps, loss_scale=scale
    )
    opt.minimize(loss)
    [gradient] = tf.gradients(loss * opt.counters.loss_scale, logits)
    session.run(tf.global_variables_initializer())
    errors, scales = [], []
    while len(errors) < updates:
      for micro_batch in np.split(images, steps):
        status = session.run(opt.status, {batch: micro_batch})
      if status.applied:
        errors.append(session.run(error, {batch: held_out}))
        scales.append(status.loss_scale)
    zero_fraction = np.mean(session.run(gradient, {batch: micro_batch}) == 0)
  return History(errors, scales, zero_fraction, status.skipped_updates)


def plot_histories(histories: Dict[str, History], path: str) -> None:
  from matplotlib.figure import Figure  # An optional dependency.

  figure = Figure(figsize=(8, 3), constrained_layout=True)
  left, right = figure.subplots(1, 2)
  for (label, history), style in zip(histories.items(), ("-", "-", "--")):
    updates = np.arange(len(history.errors)) + 1
    left.plot(updates, history.errors, style, label=label)
    right.semilogy(updates, history.scales, style, base=2)
  left.set(xlabel="update", ylabel="held-out squared error", ylim=(0, None))
  right.set(xlabel="update", ylabel="loss scale")
  left.legend(frameon=False, fontsize="small")
  figure.savefig(path, dpi=90)


def main(argv: List[str]) -> None:
  if argv[1:]:
    raise app.UsageError(f"Only flags are taken, got {argv[1:]}. See --help.")
  images, _, held_out, _ = mnist.load()
  shifted = np.roll(images, 1, axis=1)  # One pixel to the right.
  images = np.concatenate([images, shifted])
  print("| Run | Squared error | Zero gradients | Skipped updates |")
  print("|---|---|---|---|")
  histories = {}
  for label, settings in RUNS.items():
    run = train(images, held_out, *settings, flags.FLAGS.updates)
    histories[label] = run
    print(
      f"| {label} | {run.errors[-1]:.4f} | "
      f"{run.zero_fraction:.0%} | {run.skipped_updates} |"
    )
  if flags.FLAGS.plot:
    plot_histories(histories, flags.FLAGS.plot)


if __name__ == "__main__":
  flags.DEFINE_integer("updates", 100, "Updates per run.", lower_bound=1)
  flags.DEFINE_string(
    "plot", None, "A PNG file for the plot of loss and scale."
  )
  tf.disable_eager_execution()
  tf.logging.set_verbosity(tf.logging.ERROR)
  app.run(main)
