"""Times an 8-step window with dynamic loss scaling against its floor.

The floor is the work that no accumulator avoids, as separate ops with no
`cond`: eight backward passes, seven `assign_add`s per variable and one bare
Adam update.

The floor's backward pass is that of `tf.gradients`, which gates nothing, and so
is Keras's. The others have the optimizers' default, `gate_gradients=GATE_OP`,
except where a name says "ungated".

"If" is the path of resource variables on one CPU, with control flow v2.
"Switch" is that of all else, GPUs included. "flush" is `steps=None`.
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
flags.DEFINE_integer("builds", 4, "Times to build all anew.", lower_bound=1)
flags.DEFINE_bool("quick", False, "Tiny models, to check that all of it runs.")
flags.DEFINE_list("only", [], "The contenders to run, besides the floor.")

STEPS, BATCH = 8, 16
MODELS = {"wide": (6, 1024), "deep": (40, 64)}
Window = Callable[[], None]
UNGATED, GATED = tf.train.Optimizer.GATE_NONE, tf.train.Optimizer.GATE_OP


def first_weights(depth: int, width: int) -> List[np.ndarray]:
  random = np.random.RandomState(0)
  shapes = [(width, width), (width,)] * depth
  return [np.float32(random.normal(0, 0.1 / width**0.5, s)) for s in shapes]


def loss_of(x: Any, weights: List[Any]) -> tf.Tensor:
  for kernel, bias in zip(weights[::2], weights[1::2]):
    x += tf.tanh(tf.nn.bias_add(tf.matmul(x, kernel), bias))
  return tf.reduce_mean(tf.square(x))


def adam() -> tf.train.Optimizer:
  return tf.train.AdamOptimizer(1e-5)


def floor(loss: Any, weights: List[Any], gate: int = UNGATED) -> List[Any]:
  gradients = tf.gradients(loss, weights, gate_gradients=gate == GATED)
  sums = [tf.Variable(tf.zeros(w.shape), trainable=False) for w in weights]
  add = tf.group([s.assign_add(g) for s, g in zip(sums, gradients)])
  return [add] * (STEPS - 1) + [adam().apply_gradients(zip(gradients, weights))]


def ours(
  loss: Any, weights: List[Any], gate: int = GATED, weight: Any = None
) -> List[Any]:
  opt = hr.AccumulatingOptimizer(adam(), STEPS, loss_scale="dynamic")
  return [opt.minimize(loss, gate_gradients=gate, weight=weight)] * STEPS


def ours_weighted(loss: Any, weights: List[Any]) -> List[Any]:
  return ours(loss, weights, weight=tf.placeholder_with_default(BATCH, []))


def ours_flushed(loss: Any, weights: List[Any]) -> List[Any]:
  opt = hr.AccumulatingOptimizer(adam(), None, loss_scale="dynamic")
  return [opt.minimize(loss)] * STEPS + [opt.flush()]


def usual(loss: Any, weights: List[Any], gate: int = GATED) -> List[Any]:
  """Stock loss scaling, and sums that a `cond` applies and clears."""
  opt = stock.MixedPrecisionLossScaleOptimizer(adam(), "dynamic")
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
    due = tf.equal(count.assign_add(1) % STEPS, 0)
  return [tf.group(tf.cond(due, update, tf.no_op))] * STEPS


def in_session(
  build: Any, v2: bool, initial: List[np.ndarray], batch: np.ndarray
) -> Window:
  (tf.enable_control_flow_v2 if v2 else tf.disable_control_flow_v2)()
  with tf.Graph().as_default():
    x = tf.placeholder(tf.float32, batch.shape)
    # From placeholders, so that the graph does not hold the weights.
    values = [tf.placeholder(tf.float32, w.shape) for w in initial]
    weights = [tf.Variable(value) for value in values]
    runs = build(loss_of(x, weights), weights)
    session = tf.Session()
    session.run(tf.global_variables_initializer(), dict(zip(values, initial)))
  return lambda: [session.run(op, {x: batch}) for op in runs] and None


def keras_3(initial: List[np.ndarray], batch: np.ndarray) -> Window:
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
      loss = opt.scale_loss(loss_of(x, weights))
    opt.apply(tape.gradient(loss, weights), weights)

  def window() -> None:
    for _ in range(STEPS):
      step(batch)

  return window


def contenders(shape: Tuple[int, int]) -> Dict[str, Window]:
  initial = first_weights(*shape)
  batch = np.float32(np.random.RandomState(1).normal(size=(BATCH, shape[1])))
  builds = {
    "floor": (floor, True),
    "floor again": (floor, True),
    "gated floor": (functools.partial(floor, gate=GATED), True),
    "flush: ours": (ours_flushed, False),
  }
  for path, v2 in ("If", True), ("Switch", False):
    for name, build in ("ours", ours), ("stock and usual", usual):
      builds[f"{path}: {name}"] = build, v2
      ungated = functools.partial(build, gate=UNGATED)
      builds[f"{path}: ungated {name}"] = ungated, v2
    builds[f"{path}: ours with weight"] = ours_weighted, v2
  found = {
    name: in_session(*how, initial, batch)
    for name, how in builds.items()
    if name in ["floor", *(FLAGS.only or builds)]
  }
  has_keras_3 = getattr(tf.keras.optimizers, "LossScaleOptimizer", None)
  if has_keras_3 and "Keras 3" in (FLAGS.only or ["Keras 3"]):
    found["Keras 3"] = keras_3(initial, batch)
  return found


def measure(
  shape: Tuple[int, int], builds: int, rounds: int
) -> Dict[str, np.ndarray]:
  """Seconds per round. Where a session's buffers land moves it by about 2%."""
  parts = [timing.interleave(contenders(shape), rounds) for _ in range(builds)]
  return {name: np.concatenate([p[name] for p in parts]) for name in parts[0]}


def main(_: List[str]) -> None:
  tf.logging.set_verbosity(tf.logging.ERROR)
  tf.enable_resource_variables()
  columns = []
  for shape in MODELS.values():
    seconds = (
      measure((2, 8), 1, 1)
      if FLAGS.quick
      else measure(shape, FLAGS.builds, FLAGS.rounds)
    )
    base = seconds.pop("floor")
    ratios = [timing.ratio(each, base) for each in seconds.values()]
    columns.append([f"{np.median(base) * 1e3:.1f} ms", *ratios])
  print(f"TensorFlow {tf.__version__}: times the floor, median (quartiles)")
  timing.print_table(["", *MODELS], list(zip(["floor", *seconds], *columns)))


if __name__ == "__main__":
  app.run(main)
