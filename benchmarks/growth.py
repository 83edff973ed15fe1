"""How cost grows with variables, table rows, window length and time."""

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
PARTS = ["variables", "table", "length", "rows", "state", "soak"]
flags.DEFINE_list("parts", PARTS, "What to measure.")
flags.DEFINE_bool("quick", False, "Tiny sizes, to check that all of it runs.")
MIB = 2**20


def sized(size: int) -> int:
  return max(size // 200, 2) if FLAGS.quick else size


def start() -> tf.Session:
  session = tf.Session()
  session.run(tf.global_variables_initializer())
  return session


def sgd() -> tf.train.Optimizer:
  return tf.train.GradientDescentOptimizer(1e-3)


def state_mib(session: tf.Session, opt: Any) -> float:
  with session.graph.as_default():
    return sum(x.nbytes for x in session.run(opt.variables())) / MIB


def set_up_cost(count: int, ours: bool) -> List[float]:
  """Seconds to build, MiB of graph, seconds of the first run and first 8."""
  tf.logging.set_verbosity(tf.logging.ERROR)
  with tf.Graph().as_default() as graph:
    x = tf.placeholder_with_default(1.0, [])
    weights = [tf.Variable(tf.ones([8])) for _ in range(count)]
    loss = tf.add_n([tf.reduce_sum(tf.tanh(w * x)) for w in weights])
    begun = time.perf_counter()
    opt = tf.train.AdamOptimizer()
    if ours:
      opt = hr.AccumulatingOptimizer(opt, 8, loss_scale="dynamic")
    else:
      opt = stock.MixedPrecisionLossScaleOptimizer(opt, "dynamic")
    train_op = opt.minimize(loss)
    built = time.perf_counter() - begun
    with start() as session:
      begun = time.perf_counter()
      session.run(train_op)
      first = time.perf_counter() - begun
      begun = time.perf_counter()
      for _ in range(7):
        session.run(train_op)
      window = first + time.perf_counter() - begun
  return [built, graph.as_graph_def().ByteSize() / MIB, first, window]


def variables() -> None:
  """Build time, graph size and first runs of the train op, with Adam."""
  rows = []
  for count in sized(200), sized(2000):
    # A process each, since an earlier graph slows the garbage collector.
    with multiprocessing.get_context("spawn").Pool(
      1, maxtasksperchild=1
    ) as pool:
      theirs, ours = (
        pool.apply(set_up_cost, (count, o)) for o in (False, True)
      )
    rows.append(
      [count] + [f"{a:.1f} ({a / b:.2f}×)" for a, b in zip(ours, theirs)]
    )
  header = [
    "variables",
    "build, s (× stock)",
    "graph, MiB",
    "first run, s",
    "first 8, s",
  ]
  timing.print_table(header, rows)


def lookup(
  rows: int, span: int, steps: int, dense: bool
) -> Tuple[Any, Any, Any]:
  """A session, its optimizer, and a train op on 512 ids below `span`."""
  with tf.Graph().as_default():
    weights = tf.Variable(tf.ones([rows, 16]))
    ids = tf.random.uniform([512], 0, span, tf.int32, seed=0)
    opt = hr.AccumulatingOptimizer(sgd(), steps)
    pairs = opt.compute_gradients(
      tf.reduce_sum(tf.tanh(tf.gather(weights, ids)))
    )
    if dense:
      pairs = [(tf.convert_to_tensor(g), v) for g, v in pairs]
    train_op = opt.apply_gradients(pairs)
    return start(), opt, train_op


def runs(session: Any, op: Any, count: int) -> Callable[[], Any]:
  return lambda: [session.run(op) for _ in range(count)]


def table() -> None:
  """An 8-step window on the same ids in two tables."""
  sizes = sized(10**6), sized(10**7)
  jobs = {
    (n, dense): lookup(n, sizes[0], 8, dense) for n in sizes for dense in (0, 1)
  }
  seconds = timing.interleave(
    {k: runs(s, op, 8) for k, (s, _, op) in jobs.items()}, 5
  )
  rows = []
  for size in sizes:
    session, opt, train_op = jobs[size, 0]
    runs(session, train_op, 7)()
    rows.append(
      [
        f"{size:,}",
        f"{np.median(seconds[size, 0]) * 1e3:.1f}",
        f"{state_mib(session, opt):.2f}",
        timing.ratio(seconds[size, 1], seconds[size, 0]),
      ]
    )
  timing.print_table(
    ["rows", "ms per window", "state, MiB", "dense × ours"], rows
  )


def length() -> None:
  """Time per micro-step, and the state just before the update."""
  longest = sized(1024)
  kinds = {
    "dense, 10,000 rows": (10**4, True),
    "sparse, 10,000 rows": (10**4, False),
    "sparse, 1,000,000 rows": (10**6, False),
  }
  rows = []
  for kind, (size, dense) in kinds.items():
    jobs = {
      n: lookup(sized(size), sized(size), n, dense) for n in (16, longest)
    }
    seconds = timing.interleave(
      {n: runs(s, op, longest) for n, (s, _, op) in jobs.items()}, 7, warm_up=1
    )
    held = []
    for steps, (session, opt, train_op) in jobs.items():
      runs(session, train_op, steps - 1)()
      held.append(f"{state_mib(session, opt):.2f}")
    each = f"{np.median(seconds[16]) / longest * 1e6:.0f}"
    rows.append(
      [kind, each, timing.ratio(seconds[longest], seconds[16]), *held]
    )
  header = ["sum", "µs per step at 16", f"at {longest:,}, × that"]
  timing.print_table([*header, "MiB at 16", f"MiB at {longest:,}"], rows)


def distinct_rows(count: int, in_loop: bool) -> Callable[[], Any]:
  """One update of `count` micro-batches, each of 256 ids that are new."""
  with tf.Graph().as_default():
    weights = tf.Variable(tf.ones([sized(400) * 256, 64]))
    ids = tf.placeholder(tf.int32, [None])

    def loss(part: tf.Tensor) -> tf.Tensor:
      return tf.reduce_mean(tf.tanh(tf.gather(weights, part)))

    if in_loop:
      train_op = sgd().apply_gradients(
        hr.microbatch_gradients(loss, ids, 256)[1]
      )
    else:
      train_op = hr.AccumulatingOptimizer(sgd(), count).minimize(loss(ids))
    session = start()
  parts = np.split(np.arange(count * 256), 1 if in_loop else count)
  return lambda: [session.run(train_op, {ids: part}) for part in parts]


def rows() -> None:
  """The time of a sparse update of ten times the micro-batches."""
  short, long, found = sized(40), sized(400), []
  for name in "AccumulatingOptimizer", "microbatch_gradients":
    seconds = timing.interleave(
      {n: distinct_rows(n, name.islower()) for n in (short, long)}, 9
    )
    each = f"{np.median(seconds[short]) * 1e3:.1f}"
    found.append([name, each, timing.ratio(seconds[long], seconds[short])])
  timing.print_table(["sum", f"ms for {short}", f"for {long}, × that"], found)


def state() -> None:
  """Memory in copies of the weights; a peak has them and the state too."""
  rows = []
  for count in 4, 40:
    with tf.Graph().as_default():
      x = tf.random.normal([sized(2**18)])
      weights = [tf.Variable(tf.ones(x.shape)) for _ in range(count)]
      opt = hr.AccumulatingOptimizer(sgd(), 2, loss_scale="dynamic")
      loss = tf.add_n(
        [tf.reduce_sum(w * x) * i for i, w in enumerate(weights, 1)]
      )
      train_op, flush = opt.minimize(loss), opt.flush()
      copy = count * x.shape.num_elements() * 4
      with start() as session:
        peaks = [
          max(hr.measure_peak_memory(session, op).total_bytes.values()) / copy
          for op in (train_op, train_op, train_op, flush)
        ]
        held = state_mib(session, opt) * MIB / copy
    rows.append([count, *(f"{n:.2f}" for n in (held, *peaks[:2], peaks[3]))])
  header = [
    "variables",
    "state",
    "a micro-step's peak",
    "an updating run's",
    "a flush's",
  ]
  timing.print_table(header, rows)


def soak() -> None:
  """Many micro-steps, with an overflow in about one window of 25."""
  total, steps = sized(100000), 4
  bad = np.random.RandomState(0).rand(total) < 0.01
  with tf.Graph().as_default():
    dense, weights = (
      tf.Variable(tf.ones([256])),
      tf.Variable(tf.ones([1000, 16])),
    )
    g = tf.placeholder(tf.float32, [])
    ids = tf.random.uniform([32], 0, 1000, tf.int32)
    loss = g * (tf.reduce_sum(dense) + tf.reduce_sum(tf.gather(weights, ids)))
    opt = hr.AccumulatingOptimizer(sgd(), steps, loss_scale="dynamic")
    train_op = opt.minimize(loss)
    with start() as session:
      resident = []
      for part in np.split(bad, 10):
        for overflows in part:
          session.run(train_op, {g: np.inf if overflows else 1})
        with open("/proc/self/statm") as file:
          pages = int(file.read().split()[1])
        resident.append(pages * os.sysconf("SC_PAGE_SIZE") / MIB)
      counters = session.run(opt.counters)
  skips = bad.reshape(-1, steps).any(1).sum()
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


def main(_: List[str]) -> None:
  tf.logging.set_verbosity(tf.logging.ERROR)
  for part in FLAGS.parts:
    print(f"{part}: {globals()[part].__doc__}")
    globals()[part]()


if __name__ == "__main__":
  flags.register_validator(
    "parts", set(PARTS).issuperset, f"Choose from {PARTS}."
  )
  app.run(main)
