"""Measures how the time and memory of gradient accumulation scale.

    python benchmarks/growth.py [--parts=table,soak]

The parts vary the number of variables, the size of an embedding table, the
length of a window and the length of the run. A "window" is the micro-batches of
one update, and a "micro-step" is the run of one micro-batch. In the tables,
"ours" is tf-headroom and "stock" is TensorFlow's own loss scale optimizer.
"""

import multiprocessing
import os
import time
from typing import Any, Callable, List, Tuple

from absl import app, flags
import numpy as np
import tensorflow.compat.v1 as tf
from tensorflow.python.training.experimental import (
  loss_scale_optimizer as stock,
)
import timing

import tf_headroom as hr

FLAGS = flags.FLAGS
flags.DEFINE_bool("quick", False, "Tiny sizes, to check that all of it runs.")
MIB = 2**20


def scale_size(size: int) -> int:
  """Returns `size`, or a far smaller size under --quick."""
  return max(size // 200, 2) if FLAGS.quick else size


def start_session() -> tf.Session:
  session = tf.Session()
  session.run(tf.global_variables_initializer())
  return session


def make_sgd() -> tf.train.Optimizer:
  return tf.train.GradientDescentOptimizer(1e-3)


def measure_state_mib(session: tf.Session, opt: Any) -> float:
  with session.graph.as_default():
    return sum(x.nbytes for x in session.run(opt.variables())) / MIB


def measure_startup(count: int, use_headroom: bool) -> List[float]:
  """Measures the startup cost of a train op with `count` variables.

  Returns the seconds to build the op, the graph's size in MiB, the seconds of
  the first run, and the seconds of the first 8 runs together.
  """
  tf.logging.set_verbosity(tf.logging.ERROR)
  with tf.Graph().as_default() as graph:
    x = tf.placeholder_with_default(1.0, [])
    weights = [tf.Variable(tf.ones([8])) for _ in range(count)]
    loss = tf.add_n([tf.reduce_sum(tf.tanh(w * x)) for w in weights])
    start = time.perf_counter()
    opt = tf.train.AdamOptimizer()
    if use_headroom:
      opt = hr.AccumulatingOptimizer(opt, 8, loss_scale="dynamic")
    else:
      opt = stock.MixedPrecisionLossScaleOptimizer(opt, "dynamic")
    train_op = opt.minimize(loss)
    build_seconds = time.perf_counter() - start
    with start_session() as session:
      start = time.perf_counter()
      session.run(train_op)
      first_run_seconds = time.perf_counter() - start
      start = time.perf_counter()
      for _ in range(7):
        session.run(train_op)
      window_seconds = first_run_seconds + time.perf_counter() - start
  return [
    build_seconds,
    graph.as_graph_def().ByteSize() / MIB,
    first_run_seconds,
    window_seconds,
  ]


def measure_startup_in_new_process(
  count: int, use_headroom: bool
) -> List[float]:
  """Runs `measure_startup` where no earlier graph slows garbage collection."""
  with multiprocessing.get_context("spawn").Pool(1) as pool:
    return pool.apply(measure_startup, (count, use_headroom))


def report_variables() -> None:
  """Reports the build time, graph size and first runs of Adam's train op."""
  rows = []
  for count in [2] if FLAGS.quick else [200, 2000]:
    baseline = measure_startup_in_new_process(count, use_headroom=False)
    headroom = measure_startup_in_new_process(count, use_headroom=True)
    rows.append(
      [count] + [f"{a:.1f} ({a / b:.2f}×)" for a, b in zip(headroom, baseline)]
    )
  header = [
    "variables",
    "build, s (× stock)",
    "graph, MiB",
    "first run, s",
    "first 8, s",
  ]
  timing.print_table(header, rows)


def build_embedding_job(
  rows: int, span: int, steps: int, dense: bool
) -> Tuple[Any, Any, Any]:
  """Builds a train op that looks up 512 random ids below `span` in a table.

  Returns the session, the optimizer and the train op. If `dense` is true, the
  sparse gradient is converted to a dense one before it is accumulated.
  """
  with tf.Graph().as_default():
    weights = tf.Variable(tf.ones([rows, 16]))
    ids = tf.random.uniform([512], 0, span, tf.int32, seed=0)
    opt = hr.AccumulatingOptimizer(make_sgd(), steps)
    pairs = opt.compute_gradients(
      tf.reduce_sum(tf.tanh(tf.gather(weights, ids)))
    )
    if dense:
      pairs = [(tf.convert_to_tensor(g), v) for g, v in pairs]
    train_op = opt.apply_gradients(pairs)
    return start_session(), opt, train_op


def make_runner(session: Any, op: Any, count: int) -> Callable[[], Any]:
  """Returns a function that runs `op` `count` times."""
  return lambda: [session.run(op) for _ in range(count)]


def report_table() -> None:
  """Reports an 8-step window's cost for the same ids in two table sizes."""
  sizes = scale_size(10**6), scale_size(10**7)
  jobs = {
    (n, dense): build_embedding_job(n, sizes[0], 8, dense)
    for n in sizes
    for dense in (False, True)
  }
  seconds = timing.time_interleaved(
    {k: make_runner(s, op, 8) for k, (s, _, op) in jobs.items()}, 5
  )
  rows = []
  for size in sizes:
    session, opt, train_op = jobs[size, False]
    make_runner(session, train_op, 7)()
    rows.append(
      [
        f"{size:,}",
        f"{np.median(seconds[size, False]) * 1e3:.1f}",
        f"{measure_state_mib(session, opt):.2f}",
        timing.format_ratio(seconds[size, True], seconds[size, False]),
      ]
    )
  timing.print_table(
    ["rows", "ms per window", "state, MiB", "dense × ours"], rows
  )


def report_length() -> None:
  """Reports time per micro-step and state size for two window lengths."""
  longest = scale_size(1024)
  kinds = {
    "dense, 10,000 rows": (10**4, True),
    "sparse, 10,000 rows": (10**4, False),
    "sparse, 1,000,000 rows": (10**6, False),
  }
  rows = []
  for kind, (size, dense) in kinds.items():
    jobs = {
      n: build_embedding_job(scale_size(size), scale_size(size), n, dense)
      for n in (16, longest)
    }
    seconds = timing.time_interleaved(
      {n: make_runner(s, op, longest) for n, (s, _, op) in jobs.items()},
      7,
      warm_up=1,
    )
    state_size = []
    for steps, (session, opt, train_op) in jobs.items():
      make_runner(session, train_op, steps - 1)()
      state_size.append(f"{measure_state_mib(session, opt):.2f}")
    time_cell = f"{np.median(seconds[16]) / longest * 1e6:.0f}"
    rows.append(
      [
        kind,
        time_cell,
        timing.format_ratio(seconds[longest], seconds[16]),
        *state_size,
      ]
    )
  header = ["sum", "µs per step at 16", f"at {longest:,}, × that"]
  timing.print_table([*header, "MiB at 16", f"MiB at {longest:,}"], rows)


def make_sparse_update(count: int, in_loop: bool) -> Callable[[], Any]:
  """Returns a function that makes one update from `count` micro-batches.

  Each micro-batch looks up 256 ids that no other micro-batch uses. If `in_loop`
  is true, `hr.microbatch_gradients` runs them all in one `session.run`.
  """
  with tf.Graph().as_default():
    weights = tf.Variable(tf.ones([scale_size(400) * 256, 64]))
    ids = tf.placeholder(tf.int32, [None])

    def loss(part: tf.Tensor) -> tf.Tensor:
      return tf.reduce_mean(tf.tanh(tf.gather(weights, part)))

    if in_loop:
      train_op = make_sgd().apply_gradients(
        hr.microbatch_gradients(loss, ids, 256)[1]
      )
    else:
      train_op = hr.AccumulatingOptimizer(make_sgd(), count).minimize(loss(ids))
    session = start_session()
  parts = np.split(np.arange(count * 256), 1 if in_loop else count)
  return lambda: [session.run(train_op, {ids: part}) for part in parts]


def report_rows() -> None:
  """Reports how a sparse update slows with ten times the micro-batches."""
  short, long, rows = scale_size(40), scale_size(400), []
  for name, in_loop in [
    ("AccumulatingOptimizer", False),
    ("microbatch_gradients", True),
  ]:
    seconds = timing.time_interleaved(
      {n: make_sparse_update(n, in_loop) for n in (short, long)}, 9
    )
    time_cell = f"{np.median(seconds[short]) * 1e3:.1f}"
    rows.append(
      [name, time_cell, timing.format_ratio(seconds[long], seconds[short])]
    )
  timing.print_table(["sum", f"ms for {short}", f"for {long}, × that"], rows)


def report_state() -> None:
  """Reports memory in multiples of the weights' size.

  The peaks include the weights and the optimizer's state.
  """
  rows = []
  for count in 4, 40:
    with tf.Graph().as_default():
      x = tf.random.normal([scale_size(2**18)])
      weights = [tf.Variable(tf.ones(x.shape)) for _ in range(count)]
      opt = hr.AccumulatingOptimizer(make_sgd(), 2, loss_scale="dynamic")
      loss = tf.add_n(
        [tf.reduce_sum(w * x) * i for i, w in enumerate(weights, 1)]
      )
      train_op, flush = opt.minimize(loss), opt.flush()
      weight_bytes = count * x.shape.num_elements() * 4
      with start_session() as session:
        peaks = [
          max(hr.measure_peak_memory(session, op).total_bytes.values())
          / weight_bytes
          for op in (train_op, train_op, train_op, flush)
        ]
        state_size = measure_state_mib(session, opt) * MIB / weight_bytes
    rows.append(
      [count, *(f"{n:.2f}" for n in (state_size, *peaks[:2], peaks[3]))]
    )
  header = [
    "variables",
    "state",
    "a micro-step's peak",
    "an updating run's",
    "a flush's",
  ]
  timing.print_table(header, rows)


def report_soak() -> None:
  """Checks counters and memory in a long run where 4% of windows overflow."""
  total, steps = scale_size(100000), 4
  is_overflow = np.random.RandomState(0).rand(total) < 0.01
  with tf.Graph().as_default():
    dense, weights = (
      tf.Variable(tf.ones([256])),
      tf.Variable(tf.ones([1000, 16])),
    )
    loss_factor = tf.placeholder(tf.float32, [])
    ids = tf.random.uniform([32], 0, 1000, tf.int32)
    loss = loss_factor * (
      tf.reduce_sum(dense) + tf.reduce_sum(tf.gather(weights, ids))
    )
    opt = hr.AccumulatingOptimizer(make_sgd(), steps, loss_scale="dynamic")
    train_op = opt.minimize(loss)
    with start_session() as session:
      resident = []
      for part in np.split(is_overflow, 10):
        for overflows in part:
          session.run(train_op, {loss_factor: np.inf if overflows else 1})
        with open("/proc/self/statm") as file:
          pages = int(file.read().split()[1])
        resident.append(pages * os.sysconf("SC_PAGE_SIZE") / MIB)
      counters = session.run(opt.counters)
  skips = is_overflow.reshape(-1, steps).any(1).sum()
  got = counters.updates, counters.skipped_updates
  if got != (total // steps - skips, skips):
    raise SystemExit(f"Wrong counters: {counters}; expected {skips} skips.")
  header = [
    "micro-steps",
    "updates",
    "skips",
    "resident MiB gained after the first tenth",
  ]
  timing.print_table(
    header, [[total, *got, f"{resident[-1] - resident[0]:.1f}"]]
  )


PARTS = {
  "variables": report_variables,
  "table": report_table,
  "length": report_length,
  "rows": report_rows,
  "state": report_state,
  "soak": report_soak,
}
flags.DEFINE_list("parts", list(PARTS), "The measurements to run.")


def main(_: List[str]) -> None:
  tf.logging.set_verbosity(tf.logging.ERROR)
  for part in FLAGS.parts:
    summary = PARTS[part].__doc__.splitlines()[0]
    print(f"{part}: {summary}")
    PARTS[part]()


if __name__ == "__main__":
  flags.register_validator(
    "parts", set(PARTS).issuperset, f"Choose from {list(PARTS)}."
  )
  app.run(main)
