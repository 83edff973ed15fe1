"""Peak memory and time of recomputation and of micro-batching.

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

from absl import app, flags
import memory_models as models
import numpy as np
import process_jobs
import tensorflow.compat.v1 as tf
import timing

import tf_headroom as hr

MIB = 2**20
TINY = {"depth": 1, "batch": 16}
PLAIN, OURS = "plain", "RecomputingOptimizer"
STOCK, GRAPPLER = "tf.recompute_grad", "Grappler's memory optimizer"
SCOPED = "recompute_scope"
HEADER = ["Work", "Method", "Peak MiB", "Times less", "Time (quartiles)"]

FLAGS = flags.FLAGS
flags.DEFINE_bool("quick", False, "Tiny models, as a smoke test.")
flags.DEFINE_integer("rounds", 5, "Timed steps of each method.")
flags.DEFINE_list(
  "parts",
  "models,micro_batches,two_passes",
  "Or depth,graphs,planning,xla,budgets.",
)
flags.DEFINE_string("plot", None, "A PNG file for the part `budgets`.")


def sized(make, **sizes):
  return make(**(TINY if FLAGS.quick else sizes))


def stock_block(layer, x):
  scope = tf.get_variable_scope()

  def again(x):
    with tf.variable_scope(scope, reuse=tf.AUTO_REUSE, use_resource=True):
      return layer(x)

  return tf.recompute_grad(again)(x)


def scoped_block(layer, x):
  with hr.recompute_scope():
    return layer(x)


BLOCKS = {STOCK: stock_block, SCOPED: scoped_block}


class Step:
  """One way to train a model, in a graph and a session of its own."""

  def __init__(
    self,
    model,
    method=PLAIN,
    budget=None,
    parts=None,
    xla=None,
    runs=1,
    shape=None,
  ):
    self.runs = runs
    config = tf.ConfigProto()
    options = config.graph_options
    if method == GRAPPLER:
      rewrites = options.rewrite_options
      rewrites.memory_optimization = rewrites.HEURISTICS
    if xla == "global_jit_level":
      options.optimizer_options.global_jit_level = tf.OptimizerOptions.ON_1
    opt = tf.train.GradientDescentOptimizer(1e-4)
    if method in (OURS, SCOPED):
      opt = hr.RecomputingOptimizer(opt, memory_budget=budget)

    def loss(x):
      with contextlib.ExitStack() as stack:
        if xla:  # XLA compiles no reference variables.
          stack.enter_context(tf.variable_scope("model", use_resource=True))
        if xla == "jit_scope":
          stack.enter_context(tf.xla.experimental.jit_scope())
        block = BLOCKS.get(method, lambda layer, x: layer(x))
        return model.loss(x, block)

    with tf.Graph().as_default():
      batch = model.batch()
      x = tf.placeholder(batch.dtype, shape or batch.shape)
      self.feed = {x: batch}
      if parts:
        size = len(batch) // parts
        split, functions = hr.microbatch_gradients, [loss]
        if model.encode:
          split = hr.two_pass_gradients
          functions = [model.encode, models.in_batch_softmax]
        pairs = split(*functions, x, size, optimizer=opt)[1]
        self.op = opt.apply_gradients(pairs)
      else:
        value = loss(x)
        updates = tf.get_collection(tf.GraphKeys.UPDATE_OPS)
        self.op = tf.group(opt.minimize(value), *updates)
      self.session = tf.Session(config=config)
      self.session.run(tf.global_variables_initializer())

  def __call__(self):
    for _ in range(self.runs):
      self.session.run(self.op, self.feed)

  def peak(self):
    reports = [
      hr.measure_peak_memory(self.session, self.op, self.feed) for _ in range(2)
    ]
    return max(sum(r.peak_bytes.values()) for r in reports) / MIB


def compare(model, steps):
  """Returns table rows, and each method's (peak, time ratio)."""
  peaks = {name: step.peak() for name, step in steps.items()}  # Warms up too.
  seconds = timing.interleave(steps, 1 if FLAGS.quick else FLAGS.rounds, 0)
  rows, points = [], {}
  for name, mib in peaks.items():
    less = f"{peaks[PLAIN] / max(mib, 1e-3):.1f}"
    ratio = timing.ratio(seconds[name], seconds[PLAIN])
    rows.append([model.title, name, f"{mib:.0f}", less, ratio])
    points[name] = (mib, np.median(seconds[name] / seconds[PLAIN]))
  return rows, points


def part_models():
  rows = []
  for make in (models.dense, models.transformer, models.convolutional):
    model = sized(make)
    steps = {m: Step(model, m) for m in (PLAIN, OURS, STOCK, GRAPPLER)}
    rows += compare(model, steps)[0]
  if tf.__version__.startswith("1."):
    model = sized(models.bert)
    steps = {m: Step(model, m) for m in (PLAIN, OURS, GRAPPLER)}
    rows += compare(model, steps)[0]
  timing.print_table(HEADER, rows)


def part_micro_batches():
  # TensorFlow's threads pay per op, so the cost depends on the size.
  # The last row of each size shows that cost with no loop and no sums.
  rows = []
  for batch in [16] if FLAGS.quick else [16384, 32768, 65536]:
    model, part = (
      models.dense(1 if FLAGS.quick else 12, size, width=128)
      for size in (batch, batch // 16)
    )
    steps = {
      PLAIN: Step(model),
      "microbatch_gradients, 16 micro-batches": Step(model, parts=16),
      "16 micro-batches, each recomputed": Step(model, OURS, parts=16),
      "16 plain runs on a micro-batch": Step(part, runs=16),
    }
    rows += compare(model._replace(title=f"batch of {batch:,}"), steps)[0]
  timing.print_table(HEADER, rows)


def part_two_passes():
  rows = []
  for rate in 0, 0.1:
    model = sized(models.retrieval, rate=rate)
    steps = {
      PLAIN: Step(model),
      "two_pass_gradients, 16 micro-batches": Step(model, parts=16),
    }
    rows += compare(model, steps)[0]
  timing.print_table(HEADER, rows)


def part_depth():
  depths = [1, 2] if FLAGS.quick else [16, 48, 160]
  peaks = np.array(
    [
      [Step(models.dense(d, 4096, 32, rate), m).peak() for d in depths]
      for rate, m in [(0, PLAIN), (0, OURS), (0.1, OURS)]
    ]
  )
  names = [PLAIN, OURS, OURS + ", with dropout"]
  powers = np.polyfit(np.log(depths), np.log(peaks.T), 1)[0]
  timing.print_table(
    ["Peak MiB", *(f"{depth} blocks" for depth in depths), "Power of depth"],
    [
      [name, *(f"{mib:.1f}" for mib in row), f"{power:.2f}"]
      for name, row, power in zip(names, peaks, powers)
    ],
  )


def part_graphs():
  """Recomputed peaks, against those with a known length or a constant flag."""
  language, noisy = sized(models.language), sized(models.noisy)
  open_length = [len(language.batch()), None]
  pairs = {
    "an unknown length": [
      Step(language, OURS, shape=s) for s in (open_length, None)
    ],
    "stateless noise, in scopes; against plain gradients": [
      Step(noisy, method) for method in (SCOPED, PLAIN)
    ],
  }
  for make in models.dense, models.transformer, models.convolutional:
    both = [
      make(fed_flag=fed, **(TINY if FLAGS.quick else {}))
      for fed in (True, False)
    ]
    pairs[f"a flag that is a tensor; {both[0].title}"] = [
      Step(m, OURS) for m in both
    ]
  rows = []
  for name, steps in pairs.items():
    ours, other = (step.peak() for step in steps)
    rows.append([name, f"{ours:.1f}", f"{other:.1f}", f"{ours / other:.2f}"])
  timing.print_table(["Graph", "Peak MiB", "Against", "Ratio"], rows)


def part_planning():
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


def part_xla():
  # The trace misses XLA's buffers. The resident set shows them, if glibc gives
  # each large block back at once; the rows without XLA check that it does.
  needed = {
    "MALLOC_MMAP_THRESHOLD_": "65536",
    "TF_XLA_FLAGS": "--tf_xla_cpu_global_jit",
  }
  if any(os.environ.get(name) != value for name, value in needed.items()):
    command = [
      sys.executable,
      __file__,
      f"--quick={FLAGS.quick}",
      "--parts=xla",
    ]
    subprocess.run(command, env={**os.environ, **needed}, check=True)
    return
  model, rows = sized(models.dense, batch=4096, width=64), []
  for xla in (None, "global_jit_level", "jit_scope"):
    resident = {}
    for method in (PLAIN, OURS):
      step = Step(model, method, xla=xla)
      step()  # Compiles.
      report = hr.measure_peak_memory(step.session, step.op, step.feed)
      traced = sum(report.peak_bytes.values()) / MIB
      mib = resident[method] = process_jobs.resident_growth(step)
      less = resident[PLAIN] / max(mib, 1e-3)
      figures = [f"{traced:.0f}", f"{mib:.0f}", f"{less:.1f}"]
      rows.append([xla or "none", method, not report.complete, *figures])
  header = ["XLA", "Method", "XLA ran", "Traced MiB", "Resident MiB"]
  timing.print_table([*header, "Times less"], rows)


def part_budgets():
  model = sized(models.dense, width=128)
  steps = {m: Step(model, m) for m in (PLAIN, OURS, STOCK, GRAPPLER)}
  for mib in [110, 60]:
    steps[f"budget {mib} MiB"] = Step(model, OURS, budget=mib * MIB)
  steps["16 micro-batches"] = Step(model, parts=16)
  rows, points = compare(model, steps)
  timing.print_table(HEADER, rows)
  if FLAGS.plot:
    plot(model.title, points)


def plot(title, points):
  from matplotlib import figure

  canvas = figure.Figure(figsize=(7, 4), dpi=90, constrained_layout=True)
  axes = canvas.subplots()
  budgets = [name for name in points if name.startswith("budget")]
  series = [
    ("plain gradients", [PLAIN], "ks"),
    (OURS, [*budgets, OURS], "C0o-"),
    ("microbatch_gradients, 16 micro-batches", ["16 micro-batches"], "C2D"),
    (STOCK, [STOCK], "C1^"),
    (GRAPPLER, [GRAPPLER], "C3x"),
  ]
  for label, names, style in series:
    axes.plot(*zip(*(points[name] for name in names)), style, label=label)
  for name in [*budgets, OURS]:
    text = "no budget" if name == OURS else name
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
  "models": part_models,
  "micro_batches": part_micro_batches,
  "two_passes": part_two_passes,
  "depth": part_depth,
  "graphs": part_graphs,
  "planning": part_planning,
  "xla": part_xla,
  "budgets": part_budgets,
}


def main(_):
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
