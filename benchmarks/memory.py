"""Measures the peak memory and time of recomputation and micro-batching.

    python benchmarks/memory.py
    python benchmarks/memory.py --parts=depth,graphs,planning,xla
    python benchmarks/memory.py --parts=budgets --plot=docs/memory.png

A step is one run of an SGD train op. Memory is the higher of two traced
steps. Time is a ratio to plain gradients, from interleaved rounds.
"""

import contextlib
import os
import subprocess
import sys
import time
from typing import Any, Callable, Dict, List, Optional, Sequence, Tuple

from absl import app, flags
import memory_models as models
import numpy as np
import process_jobs
import tensorflow.compat.v1 as tf
import timing

import tf_headroom as hr

MIB = 2**20
TINY = {"depth": 1, "batch": 16}
PLAIN, RECOMPUTE = "plain", "RecomputingOptimizer"
TF_RECOMPUTE, GRAPPLER = "tf.recompute_grad", "Grappler's memory optimizer"
SCOPED = "recompute_scope"
HEADER = ["Work", "Method", "Peak MiB", "Times less", "Time (quartiles)"]

FLAGS = flags.FLAGS
flags.DEFINE_bool("quick", False, "Tiny models, as a smoke test.")
flags.DEFINE_integer("rounds", 5, "Timed steps of each method.")
flags.DEFINE_list(
  "parts",
  "models,micro_batches,two_passes",
  "The measurements to run. The others are depth, graphs, planning, xla and "
  "budgets.",
)
flags.DEFINE_string("plot", None, "A PNG file for the plot of --parts=budgets.")


def build_model(
  make: Callable[..., models.Model], **sizes: Any
) -> models.Model:
  """Builds a model with the given sizes, or a tiny one under --quick."""
  return make(**(TINY if FLAGS.quick else sizes))


def call_with_recompute_grad(layer: models.Layer, x: tf.Tensor) -> tf.Tensor:
  scope = tf.get_variable_scope()

  def call_layer(x: tf.Tensor) -> tf.Tensor:
    with tf.variable_scope(scope, reuse=tf.AUTO_REUSE, use_resource=True):
      return layer(x)

  return tf.recompute_grad(call_layer)(x)


def call_in_recompute_scope(layer: models.Layer, x: tf.Tensor) -> tf.Tensor:
  with hr.recompute_scope():
    return layer(x)


BLOCKS = {
  TF_RECOMPUTE: call_with_recompute_grad,
  SCOPED: call_in_recompute_scope,
}


class Step:
  """A callable training step, with a graph and a session of its own.

  Args:
    model: The model to train.
    method: The way to save memory: one of the method names above.
    budget: The `memory_budget` of `hr.RecomputingOptimizer`, in bytes.
    micro_batches: How many micro-batches to split the batch into, if any.
    xla: How to turn XLA on: "global_jit_level" or "jit_scope". None is off.
    runs: How many times a call runs the train op.
    shape: The input placeholder's shape. None is the batch's static shape.
  """

  def __init__(
    self,
    model: models.Model,
    method: str = PLAIN,
    budget: Optional[int] = None,
    micro_batches: Optional[int] = None,
    xla: Optional[str] = None,
    runs: int = 1,
    shape: Optional[Sequence[Optional[int]]] = None,
  ) -> None:
    self.runs = runs
    config = tf.ConfigProto()
    options = config.graph_options
    if method == GRAPPLER:
      rewrites = options.rewrite_options
      rewrites.memory_optimization = rewrites.HEURISTICS
    if xla == "global_jit_level":
      options.optimizer_options.global_jit_level = tf.OptimizerOptions.ON_1
    opt = tf.train.GradientDescentOptimizer(1e-4)
    if method in (RECOMPUTE, SCOPED):
      opt = hr.RecomputingOptimizer(opt, memory_budget=budget)

    def loss(x: tf.Tensor) -> tf.Tensor:
      with contextlib.ExitStack() as stack:
        if xla:  # XLA compiles no reference variables.
          stack.enter_context(tf.variable_scope("model", use_resource=True))
        if xla == "jit_scope":
          stack.enter_context(tf.xla.experimental.jit_scope())
        block = BLOCKS.get(method, lambda layer, x: layer(x))
        return model.loss(x, block)

    with tf.Graph().as_default():
      batch = model.make_batch()
      x = tf.placeholder(batch.dtype, shape or batch.shape)
      self.feed = {x: batch}
      if micro_batches:
        size = len(batch) // micro_batches
        if model.encode:
          pairs = hr.two_pass_gradients(
            model.encode, models.in_batch_softmax, x, size, optimizer=opt
          )[1]
        else:
          pairs = hr.microbatch_gradients(loss, x, size, optimizer=opt)[1]
        self.op = opt.apply_gradients(pairs)
      else:
        value = loss(x)
        updates = tf.get_collection(tf.GraphKeys.UPDATE_OPS)
        self.op = tf.group(opt.minimize(value), *updates)
      self.session = tf.Session(config=config)
      self.session.run(tf.global_variables_initializer())

  def __call__(self) -> None:
    for _ in range(self.runs):
      self.session.run(self.op, self.feed)

  def measure_peak_mib(self) -> float:
    reports = [
      hr.measure_peak_memory(self.session, self.op, self.feed) for _ in range(2)
    ]
    return max(sum(r.peak_bytes.values()) for r in reports) / MIB


def compare_steps(
  model: models.Model, steps: Dict[str, Step]
) -> Tuple[List[List[str]], Dict[str, Tuple[float, float]]]:
  """Returns table rows, and each method's (peak MiB, time ratio to plain)."""
  # Measuring memory also warms the steps up for the timing.
  peaks = {name: step.measure_peak_mib() for name, step in steps.items()}
  seconds = timing.time_interleaved(
    steps, 1 if FLAGS.quick else FLAGS.rounds, 0
  )
  rows, points = [], {}
  for name, mib in peaks.items():
    reduction = f"{peaks[PLAIN] / max(mib, 1e-3):.1f}"
    ratio = timing.format_ratio(seconds[name], seconds[PLAIN])
    rows.append([model.title, name, f"{mib:.0f}", reduction, ratio])
    points[name] = (mib, np.median(seconds[name] / seconds[PLAIN]))
  return rows, points


def report_models() -> None:
  """Compares the ways to recompute activations on several architectures."""
  rows = []
  for make in (
    models.build_dense,
    models.build_transformer,
    models.build_convolutional,
  ):
    model = build_model(make)
    steps = {
      m: Step(model, m) for m in (PLAIN, RECOMPUTE, TF_RECOMPUTE, GRAPPLER)
    }
    rows += compare_steps(model, steps)[0]
  if tf.__version__.startswith("1."):
    model = build_model(models.build_bert)
    steps = {m: Step(model, m) for m in (PLAIN, RECOMPUTE, GRAPPLER)}
    rows += compare_steps(model, steps)[0]
  timing.print_table(HEADER, rows)


def report_micro_batches() -> None:
  """Compares 16 micro-batches with the whole batch, at three batch sizes.

  TensorFlow's thread pool has a fixed cost per op, so splitting a small batch
  costs relatively more. The last row of each size shows that cost alone,
  without a loop or gradient sums.
  """
  rows = []
  for batch in [16] if FLAGS.quick else [16384, 32768, 65536]:
    model, part = (
      models.build_dense(1 if FLAGS.quick else 12, size, width=128)
      for size in (batch, batch // 16)
    )
    steps = {
      PLAIN: Step(model),
      "microbatch_gradients, 16 micro-batches": Step(model, micro_batches=16),
      "16 micro-batches, each recomputed": Step(
        model, RECOMPUTE, micro_batches=16
      ),
      "16 plain runs on a micro-batch": Step(part, runs=16),
    }
    rows += compare_steps(model._replace(title=f"batch of {batch:,}"), steps)[0]
  timing.print_table(HEADER, rows)


def report_two_passes() -> None:
  """Compares `hr.two_pass_gradients` with a whole-batch contrastive loss."""
  rows = []
  for rate in 0, 0.1:
    model = build_model(models.build_retrieval, rate=rate)
    steps = {
      PLAIN: Step(model),
      "two_pass_gradients, 16 micro-batches": Step(model, micro_batches=16),
    }
    rows += compare_steps(model, steps)[0]
  timing.print_table(HEADER, rows)


def report_depth() -> None:
  """Fits the exponent with which peak memory grows with the model's depth."""
  depths = [1, 2] if FLAGS.quick else [16, 48, 160]
  peaks = np.array(
    [
      [
        Step(models.build_dense(d, 4096, 32, rate), m).measure_peak_mib()
        for d in depths
      ]
      for rate, m in [(0, PLAIN), (0, RECOMPUTE), (0.1, RECOMPUTE)]
    ]
  )
  names = [PLAIN, RECOMPUTE, RECOMPUTE + ", with dropout"]
  powers = np.polyfit(np.log(depths), np.log(peaks.T), 1)[0]
  timing.print_table(
    ["Peak MiB", *(f"{depth} blocks" for depth in depths), "Power of depth"],
    [
      [name, *(f"{mib:.1f}" for mib in row), f"{power:.2f}"]
      for name, row, power in zip(names, peaks, powers)
    ],
  )


def report_graphs() -> None:
  """Measures recomputation on graphs that are hard to plan.

  A dynamic sequence length is compared with a static one, a dynamic training
  flag with a constant one, and recomputed weight noise with plain gradients.
  """
  language, noisy = (
    build_model(models.build_language_model),
    build_model(models.build_noisy),
  )
  unknown_length_shape = [len(language.make_batch()), None]
  pairs = {
    "an unknown length": [
      Step(language, RECOMPUTE, shape=s) for s in (unknown_length_shape, None)
    ],
    "stateless noise, in scopes; against plain gradients": [
      Step(noisy, method) for method in (SCOPED, PLAIN)
    ],
  }
  for make in (
    models.build_dense,
    models.build_transformer,
    models.build_convolutional,
  ):
    both = [
      make(dynamic_training_flag=is_dynamic, **(TINY if FLAGS.quick else {}))
      for is_dynamic in (True, False)
    ]
    pairs[f"a flag that is a tensor; {both[0].title}"] = [
      Step(m, RECOMPUTE) for m in both
    ]
  rows = []
  for name, steps in pairs.items():
    peak, reference_peak = (step.measure_peak_mib() for step in steps)
    rows.append(
      [
        name,
        f"{peak:.1f}",
        f"{reference_peak:.1f}",
        f"{peak / reference_peak:.2f}",
      ]
    )
  timing.print_table(["Graph", "Peak MiB", "Against", "Ratio"], rows)


def report_planning() -> None:
  """Times how long it takes to build the gradients of a very large graph."""
  with tf.Graph().as_default() as graph:
    x = h = tf.placeholder(tf.float32, [64, 64])
    for _ in range(10 if FLAGS.quick else 5000):
      h = tf.nn.relu(tf.matmul(tf.nn.relu(tf.matmul(h, x)), x))
    count = len(graph.get_operations())
    seconds = []
    for differentiate in (tf.gradients, hr.recompute_gradients):
      start = time.process_time()
      differentiate(h, x)
      seconds.append(f"{time.process_time() - start:.1f}")
  header = ["Forward ops", "tf.gradients, CPU s", "recompute_gradients, CPU s"]
  timing.print_table(header, [[count, *seconds]])


def report_xla() -> None:
  """Measures recomputation under XLA, by the process's resident memory."""
  # A trace misses XLA's buffers. Resident memory includes them, but is accurate
  # only if glibc returns each large block at once. The rows without XLA check
  # that. These settings are read at startup, so they need a new process.
  required_environment = {
    "MALLOC_MMAP_THRESHOLD_": "65536",
    "TF_XLA_FLAGS": "--tf_xla_cpu_global_jit",
  }
  if any(
    os.environ.get(name) != value
    for name, value in required_environment.items()
  ):
    command = [
      sys.executable,
      __file__,
      f"--quick={FLAGS.quick}",
      "--parts=xla",
    ]
    subprocess.run(
      command, env={**os.environ, **required_environment}, check=True
    )
    return
  model, rows = build_model(models.build_dense, batch=4096, width=64), []
  for xla in (None, "global_jit_level", "jit_scope"):
    resident = {}
    for method in (PLAIN, RECOMPUTE):
      step = Step(model, method, xla=xla)
      step()  # Compiles.
      report = hr.measure_peak_memory(step.session, step.op, step.feed)
      traced = sum(report.peak_bytes.values()) / MIB
      mib = resident[method] = process_jobs.measure_resident_growth(step)
      reduction = resident[PLAIN] / max(mib, 1e-3)
      figures = [f"{traced:.0f}", f"{mib:.0f}", f"{reduction:.1f}"]
      rows.append([xla or "none", method, not report.complete, *figures])
  header = ["XLA", "Method", "XLA ran", "Traced MiB", "Resident MiB"]
  timing.print_table([*header, "Times less"], rows)


def report_budgets() -> None:
  """Shows how a memory budget trades peak memory against time."""
  model = build_model(models.build_dense, width=128)
  steps = {
    m: Step(model, m) for m in (PLAIN, RECOMPUTE, TF_RECOMPUTE, GRAPPLER)
  }
  for mib in [110, 60]:
    steps[f"budget {mib} MiB"] = Step(model, RECOMPUTE, budget=mib * MIB)
  steps["16 micro-batches"] = Step(model, micro_batches=16)
  rows, points = compare_steps(model, steps)
  timing.print_table(HEADER, rows)
  if FLAGS.plot:
    plot_tradeoff(model.title, points)


def plot_tradeoff(title: str, points: Dict[str, Tuple[float, float]]) -> None:
  from matplotlib import figure

  canvas = figure.Figure(figsize=(7, 4), dpi=90, constrained_layout=True)
  axes = canvas.subplots()
  budgets = [name for name in points if name.startswith("budget")]
  series = [
    ("plain gradients", [PLAIN], "ks"),
    (RECOMPUTE, [*budgets, RECOMPUTE], "C0o-"),
    ("microbatch_gradients, 16 micro-batches", ["16 micro-batches"], "C2D"),
    (TF_RECOMPUTE, [TF_RECOMPUTE], "C1^"),
    (GRAPPLER, [GRAPPLER], "C3x"),
  ]
  for label, names, style in series:
    axes.plot(*zip(*(points[name] for name in names)), style, label=label)
  for name in [*budgets, RECOMPUTE]:
    text = "no budget" if name == RECOMPUTE else name
    axes.annotate(
      text, points[name], (4, 6), textcoords="offset points", fontsize=8
    )
  axes.set_title(f"{title} (TensorFlow {tf.__version__}, CPU)", fontsize=11)
  axes.set(xlabel="Peak memory of a step, MiB", ylabel="Time, against plain")
  axes.set_xlim(left=0)
  axes.margins(y=0.15)
  axes.grid(alpha=0.3)
  axes.legend(loc="upper right", fontsize=8)
  canvas.savefig(FLAGS.plot)


PARTS = {
  "models": report_models,
  "micro_batches": report_micro_batches,
  "two_passes": report_two_passes,
  "depth": report_depth,
  "graphs": report_graphs,
  "planning": report_planning,
  "xla": report_xla,
  "budgets": report_budgets,
}


def main(_: List[str]) -> None:
  if not set(FLAGS.parts) <= set(PARTS):
    raise app.UsageError(f"--parts takes some of: {', '.join(PARTS)}.")
  if FLAGS.plot and "budgets" not in FLAGS.parts:
    raise app.UsageError("--plot needs --parts=budgets.")
  tf.logging.set_verbosity(tf.logging.ERROR)
  print(f"TensorFlow {tf.__version__}\n", flush=True)
  for part in FLAGS.parts:
    PARTS[part]()


if __name__ == "__main__":
  app.run(main)
