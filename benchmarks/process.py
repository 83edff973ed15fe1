"""Measures a whole training process's peak memory and startup time.

    python benchmarks/process.py [--parts=update,start]

Every job runs in a fresh process with a default `ConfigProto`. In the tables, W
is the size of the model's weights, and a "window" is the micro-batches of one
update. "ours" is tf-headroom, and "stock" is TensorFlow alone. The benchmark
needs Linux.
"""

import importlib.util
import json
import os
import subprocess
import sys
from typing import Dict, List

from absl import app, flags
import timing

FLAGS = flags.FLAGS
flags.DEFINE_bool("quick", False, "Tiny sizes, to check that all of it runs.")
flags.DEFINE_string(
  "bert_checkpoint", None, "A checkpoint of BERT-base. Default: random weights."
)

_JOBS_SCRIPT = os.path.join(os.path.dirname(__file__), "process_jobs.py")
_THRESHOLD = "MALLOC_MMAP_THRESHOLD_"
_JOB_TITLES = {
  "adam": "Adam in a window, with a loss scale and a global clip",
  "stock_adam": "stock: Adam and a global clip",
  "hand_written": "a hand-written Adam in a window, with `weight` and a clip",
  "stock_hand": "stock: a hand-written Adam and a global clip",
  "microbatch": "`microbatch_gradients` and bare Adam",
  "microbatch_wrapped": "the same, with Adam in a `RecomputingOptimizer`",
}
Measurements = Dict[str, float]


def run_job(
  *job: object, set_mmap_threshold: bool = True, trace_memory: bool = False
) -> Measurements:
  """Runs `process_jobs.measure` in a new process, and returns its result.

  Args:
    *job: A key of `process_jobs.JOBS`, followed by that function's arguments.
    set_mmap_threshold: Whether to make glibc return freed tensors' memory to
      the system at once.
    trace_memory: Whether to call `hr.measure_peak_memory` after training.
  """
  environment = {k: v for k, v in os.environ.items() if k != _THRESHOLD}
  environment["TF_CPP_MIN_LOG_LEVEL"] = "2"
  if set_mmap_threshold:
    environment[_THRESHOLD] = "131072"
  command = [sys.executable, _JOBS_SCRIPT, json.dumps([trace_memory, *job])]
  output = subprocess.check_output(command, env=environment)
  result = json.loads(output.splitlines()[-1])
  return dict(result, growth=result["peak"] - result["tensorflow"])


def run_dense_job(kind: str, **options: bool) -> Measurements:
  sizes = (2, 256) if FLAGS.quick else (32, 1536)
  return run_job("dense", kind, *sizes, **options)


def report_update() -> None:
  """Reports how much training a 288 MiB model grows the process."""
  rows = []
  for kind in ["hand_written"] if FLAGS.quick else _JOB_TITLES:
    result = run_dense_job(kind, trace_memory=True)
    growth = result["growth"]
    ratios = growth / result["weights"], result["meter"] / growth
    rows.append([_JOB_TITLES[kind], *(f"{ratio:.2f}" for ratio in ratios)])
  timing.print_table(["work", "growth, W", "`total_bytes` over that"], rows)


def report_allocator() -> None:
  """Reports memory and time with and without MALLOC_MMAP_THRESHOLD_=131072."""
  rows = []
  for kind in "adam", "hand_written", "stock_hand":
    for set_mmap_threshold in True, False:
      runs = [
        run_dense_job(kind, set_mmap_threshold=set_mmap_threshold)
        for _ in range(3)
      ]
      growth = sorted(result["growth"] / result["weights"] for result in runs)
      seconds = min(result["update"] for result in runs)
      spread = f"{growth[0]:.1f} to {growth[-1]:.1f}"
      rows.append(
        [_JOB_TITLES[kind], set_mmap_threshold, spread, f"{seconds:.2f}"]
      )
  timing.print_table(["work", "set", "growth, W", "an update, s"], rows)


def report_meter() -> None:
  """Reports how much `hr.measure_peak_memory` raises the process's peak.

  The model is a recomputed transformer of GPT-2's size, and glibc has its
  default settings.
  """
  sizes = (1, 32, 24) if FLAGS.quick else (12, 1024, 768)
  result = run_job(
    "recomputed", *sizes, set_mmap_threshold=False, trace_memory=True
  )
  before, after = result["peak"], result["metered_peak"]
  timing.print_table(
    ["process, MiB", "after measuring", "ratio"],
    [[f"{before:,.0f}", f"{after:,.0f}", f"{after / before:.2f}"]],
  )


def report_bert() -> None:
  """Reports the peak and startup time of Google's BERT-base on 128 tokens."""
  if importlib.util.find_spec("bert") is None:
    print("This part needs `bert-tensorflow` and TensorFlow 1.15.\n")
    return
  rows = []
  for size, set_mmap_threshold in (4, True), (1, True), (4, False):
    for stock in False, True:
      layers = 1 if FLAGS.quick else 12
      job = "bert", size, stock, layers, FLAGS.bert_checkpoint
      result = run_job(*job, set_mmap_threshold=set_mmap_threshold)
      figures = [f"{result[key]:.1f}" for key in ("build", "first_run")]
      label = "stock" if stock else "ours"
      rows.append(
        [label, size, set_mmap_threshold, f"{result['peak']:,.0f}", *figures]
      )
  header = ["", "micro-batch", "variable set", "peak, MiB"]
  timing.print_table([*header, "build, CPU-s", "first run, CPU-s"], rows)


def report_start() -> None:
  """Reports the CPU time to build and first run a many-variable train op."""
  rows = []
  for count in [2] if FLAGS.quick else [250, 500, 1000]:
    headroom, stock = (
      run_job("dense", x, count, 8) for x in ("adam", "stock_adam")
    )
    cells = [
      f"{headroom[key]:.1f} ({headroom[key] / stock[key]:.2f}×)"
      for key in ("build", "first_run")
    ]
    rows.append([count, *cells])
  timing.print_table(["variables", "build (× stock)", "first run"], rows)


PARTS = {
  "update": report_update,
  "allocator": report_allocator,
  "meter": report_meter,
  "bert": report_bert,
  "start": report_start,
}
flags.DEFINE_list("parts", list(PARTS), "The measurements to run.")


def main(_: List[str]) -> None:
  for part in FLAGS.parts:
    summary = PARTS[part].__doc__.splitlines()[0]
    print(f"{part}: {summary}", flush=True)
    PARTS[part]()


if __name__ == "__main__":
  flags.register_validator(
    "parts", set(PARTS).issuperset, f"Choose from {list(PARTS)}."
  )
  app.run(main)
