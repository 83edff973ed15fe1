"""Measures a whole training process's peak memory and startup time.

    python benchmarks/process.py [--parts=update,start]

Every job runs in a fresh process with a default `ConfigProto`, and with the
allocators' defaults unless its row says otherwise. In the tables, W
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
  "hand_written": "a hand-written Adam in a window, with a clip",
  "stock_hand": "stock: a hand-written Adam and a global clip",
  "microbatch": "`microbatch_gradients` and bare Adam",
  "microbatch_wrapped": "the same, with Adam in a `RecomputingOptimizer`",
}
Measurements = Dict[str, float]


def run_job(
  *job: object,
  set_mmap_threshold: bool = False,
  uses_onednn: bool = False,
  trace_memory: bool = False,
) -> Measurements:
  """Runs `process_jobs.measure` in a new process, and returns its result.

  Args:
    *job: A key of `process_jobs.JOBS`, followed by that function's arguments.
    set_mmap_threshold: Whether to make glibc return freed tensors' memory to
      the system at once.
    uses_onednn: Whether to turn oneDNN on. TensorFlow 1.15 ignores that.
    trace_memory: Whether to call `hr.measure_peak_memory` after training.
  """
  environment = {k: v for k, v in os.environ.items() if k != _THRESHOLD}
  environment["TF_CPP_MIN_LOG_LEVEL"] = "2"
  environment["TF_ENABLE_ONEDNN_OPTS"] = str(int(uses_onednn))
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
    results = [run_dense_job(kind, uses_onednn=x) for x in (False, True)]
    ratios = [result["growth"] / result["weights"] for result in results]
    rows.append([_JOB_TITLES[kind], *(f"{ratio:.2f}" for ratio in ratios)])
  timing.print_table(["work", "growth, W", "with oneDNN"], rows)


def report_allocator() -> None:
  """Reports memory and time with and without MALLOC_MMAP_THRESHOLD_=131072."""
  rows = []
  for kind in "adam", "hand_written":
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
  result = run_job("recomputed", *sizes, trace_memory=True)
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
  for size in 4, 1:
    for stock in False, True:
      layers = 1 if FLAGS.quick else 12
      result = run_job("bert", size, stock, layers, FLAGS.bert_checkpoint)
      figures = [f"{result[key]:.1f}" for key in ("build", "first_run")]
      label = "stock" if stock else "ours"
      rows.append([label, size, f"{result['peak']:,.0f}", *figures])
  header = ["", "micro-batch", "peak, MiB", "build, CPU-s", "first run, CPU-s"]
  timing.print_table(header, rows)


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
