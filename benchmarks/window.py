"""Times an accumulated, loss-scaled update against a lower bound.

    python benchmarks/window.py

A "window" is the 8 micro-batches that make one update. The lower bound, called
the "floor", is the work that every accumulator must do: eight backward passes,
seven `assign_add` ops per variable and one plain Adam update, with no `cond`.

The labels of the table's rows mean the following.

Implementations:
  ours: `hr.AccumulatingOptimizer`.
  stock and usual: TensorFlow's loss scale optimizer, with the usual
    hand-written accumulation.
  Keras 3: Keras's `LossScaleOptimizer` and `gradient_accumulation_steps`.

Variants:
  If: Control flow v2, which the library uses for resource variables on one CPU.
  Switch: Control flow v1, which the library uses elsewhere, including on GPUs.
  flush: `steps=None`, with an explicit `flush()` after the last micro-batch.
  of any size: The batch size is None, so the library reads a weight.
  gated, ungated: Whether `gate_gradients` is `GATE_OP`, as the optimizers have
    by default, or `GATE_NONE`. The floor and Keras 3 are ungated, and the other
    rows are gated, unless the label says otherwise.
"""

import functools
from typing import Any, Callable, Dict, List, Tuple

from absl import app, flags
import numpy as np
import tensorflow.compat.v1 as tf
from tensorflow.python.training.experimental import (
  loss_scale_optimizer as stock,
)
import timing

import tf_headroom as hr

FLAGS = flags.FLAGS
flags.DEFINE_integer(
  "rounds", 20, "Interleaved rounds per build.", lower_bound=1
)
flags.DEFINE_integer(
  "builds", 4, "How many times to rebuild every graph.", lower_bound=1
)
flags.DEFINE_bool("quick", False, "Tiny models, to check that all of it runs.")
flags.DEFINE_list(
  "only", [], "The labels of the rows to run, besides the floor."
)

STEPS, BATCH = 8, 16
# Each model's (depth, width).
MODELS = {"wide": (6, 1024), "deep": (40, 64)}
RunWindow = Callable[[], None]
UNGATED, GATED = tf.train.Optimizer.GATE_NONE, tf.train.Optimizer.GATE_OP


def make_initial_weights(depth: int, width: int) -> List[np.ndarray]:
  """Returns a kernel and a bias for each layer, in one flat list."""
  random = np.random.RandomState(0)
  shapes = [(width, width), (width,)] * depth
  return [np.float32(random.normal(0, 0.1 / width**0.5, s)) for s in shapes]


def compute_loss(x: Any, weights: List[Any]) -> tf.Tensor:
  for kernel, bias in zip(weights[::2], weights[1::2]):
    x += tf.tanh(tf.nn.bias_add(tf.matmul(x, kernel), bias))
  return tf.reduce_mean(tf.square(x))


def make_adam() -> tf.train.Optimizer:
  return tf.train.AdamOptimizer(1e-5)


def build_floor(
  loss: Any, weights: List[Any], gate: int = UNGATED
) -> List[Any]:
  """Returns the ops to run for one window of the lower bound."""
  gradients = tf.gradients(loss, weights, gate_gradients=gate == GATED)
  sums = [tf.Variable(tf.zeros(w.shape), trainable=False) for w in weights]
  add = tf.group([s.assign_add(g) for s, g in zip(sums, gradients)])
  return [add] * (STEPS - 1) + [
    make_adam().apply_gradients(zip(gradients, weights))
  ]


def build_headroom(
  loss: Any, weights: List[Any], gate: int = GATED, weight: Any = None
) -> List[Any]:
  """Returns the ops to run for one window of `hr.AccumulatingOptimizer`."""
  opt = hr.AccumulatingOptimizer(make_adam(), STEPS, loss_scale="dynamic")
  return [opt.minimize(loss, gate_gradients=gate, weight=weight)] * STEPS


def build_headroom_with_weight(loss: Any, weights: List[Any]) -> List[Any]:
  return build_headroom(
    loss, weights, weight=tf.placeholder_with_default(BATCH, [])
  )


def build_headroom_with_flush(loss: Any, weights: List[Any]) -> List[Any]:
  opt = hr.AccumulatingOptimizer(make_adam(), None, loss_scale="dynamic")
  return [opt.minimize(loss)] * STEPS + [opt.flush()]


def build_hand_written(
  loss: Any, weights: List[Any], gate: int = GATED
) -> List[Any]:
  """Returns the ops for one window of hand-written gradient accumulation.

  It uses TensorFlow's loss scale optimizer. A `cond` applies and clears the
  gradient sums on the last micro-batch.
  """
  opt = stock.MixedPrecisionLossScaleOptimizer(make_adam(), "dynamic")
  sums = [tf.Variable(tf.zeros(w.shape), trainable=False) for w in weights]
  count = tf.Variable(0, trainable=False)

  def update() -> Any:
    means = [s.read_value() / STEPS for s in sums]
    with tf.control_dependencies([opt.apply_gradients(zip(means, weights))]):
      return tf.group([s.assign(tf.zeros(s.shape)) for s in sums])

  pairs = opt.compute_gradients(loss, weights, gate)
  with tf.control_dependencies(
    [s.assign_add(g) for s, (g, _) in zip(sums, pairs)]
  ):
    is_last_step = tf.equal(count.assign_add(1) % STEPS, 0)
  return [tf.group(tf.cond(is_last_step, update, tf.no_op))] * STEPS


def make_session_window(
  build: Any,
  control_flow_v2: bool,
  initial: List[np.ndarray],
  batch: np.ndarray,
  has_static_size: bool = True,
) -> RunWindow:
  """Builds a graph with `build`, and returns a function that runs a window."""
  if control_flow_v2:
    tf.enable_control_flow_v2()
  else:
    tf.disable_control_flow_v2()
  with tf.Graph().as_default():
    size = len(batch) if has_static_size else None
    x = tf.placeholder(tf.float32, [size, batch.shape[1]])
    # Feed the initial weights, so that the graph does not hold them as
    # constants.
    values = [tf.placeholder(tf.float32, w.shape) for w in initial]
    weights = [tf.Variable(value) for value in values]
    runs = build(compute_loss(x, weights), weights)
    session = tf.Session()
    session.run(tf.global_variables_initializer(), dict(zip(values, initial)))

  def run_window() -> None:
    for op in runs:
      session.run(op, {x: batch})

  return run_window


def make_keras_3_window(
  initial: List[np.ndarray], batch: np.ndarray
) -> RunWindow:
  """Returns a function that runs a window with Keras 3's own optimizers."""
  import keras

  tf.enable_control_flow_v2()
  weights = [keras.Variable(w) for w in initial]
  opt = keras.optimizers.LossScaleOptimizer(
    keras.optimizers.Adam(1e-5, gradient_accumulation_steps=STEPS)
  )
  opt.build(weights)

  @tf.function
  def step(x: Any) -> None:
    with tf.GradientTape() as tape:
      loss = opt.scale_loss(compute_loss(x, weights))
    opt.apply(tape.gradient(loss, weights), weights)

  def run_window() -> None:
    for _ in range(STEPS):
      step(batch)

  return run_window


def make_windows(shape: Tuple[int, int]) -> Dict[str, RunWindow]:
  """Maps the label of each selected row to a function that runs a window."""
  initial = make_initial_weights(*shape)
  batch = np.float32(np.random.RandomState(1).normal(size=(BATCH, shape[1])))
  builds = {
    "floor": (build_floor, True),
    "floor again": (build_floor, True),
    "gated floor": (functools.partial(build_floor, gate=GATED), True),
    "flush: ours": (build_headroom_with_flush, False),
  }
  for path, control_flow_v2 in ("If", True), ("Switch", False):
    for name, build in (
      ("ours", build_headroom),
      ("stock and usual", build_hand_written),
    ):
      builds[f"{path}: {name}"] = build, control_flow_v2
      ungated = functools.partial(build, gate=UNGATED)
      builds[f"{path}: ungated {name}"] = ungated, control_flow_v2
    builds[f"{path}: ours with weight"] = (
      build_headroom_with_weight,
      control_flow_v2,
    )
    builds[f"{path}: ours of any size"] = build_headroom, control_flow_v2
  builds["floor of any size"] = build_floor, True
  windows = {
    name: make_session_window(
      *arguments, initial, batch, "any size" not in name
    )
    for name, arguments in builds.items()
    if name in ["floor", *(FLAGS.only or builds)]
  }
  has_keras_3 = getattr(tf.keras.optimizers, "LossScaleOptimizer", None)
  if has_keras_3 and "Keras 3" in (FLAGS.only or ["Keras 3"]):
    windows["Keras 3"] = make_keras_3_window(initial, batch)
  return windows


def time_windows(
  shape: Tuple[int, int], builds: int, rounds: int
) -> Dict[str, np.ndarray]:
  """Returns the seconds of every round, by label.

  Each graph is built several times, because the placement of a session's
  buffers in memory changes its time by about 2%.
  """
  parts = [
    timing.time_interleaved(make_windows(shape), rounds) for _ in range(builds)
  ]
  return {name: np.concatenate([p[name] for p in parts]) for name in parts[0]}


def main(_: List[str]) -> None:
  tf.logging.set_verbosity(tf.logging.ERROR)
  tf.enable_resource_variables()
  columns = []
  models, builds, rounds = MODELS, FLAGS.builds, FLAGS.rounds
  if FLAGS.quick:
    models, builds, rounds = {"tiny": (1, 8)}, 1, 1
  for shape in models.values():
    seconds = time_windows(shape, builds, rounds)
    floor_seconds = seconds.pop("floor")
    ratios = [
      timing.format_ratio(each, floor_seconds) for each in seconds.values()
    ]
    columns.append([f"{np.median(floor_seconds) * 1e3:.1f} ms", *ratios])
  print(f"TensorFlow {tf.__version__}: time / floor, median (quartiles)")
  timing.print_table(["", *models], list(zip(["floor", *seconds], *columns)))


if __name__ == "__main__":
  app.run(main)
