"""The peak memory of a whole process, and the time that it takes to start.

Every job runs in a fresh process with a default `ConfigProto`. Linux only.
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
PARTS = ["update", "allocator", "meter", "bert", "start"]
flags.DEFINE_list("parts", PARTS, "What to measure.")
flags.DEFINE_bool("quick", False, "Tiny sizes, to check that all of it runs.")
flags.DEFINE_string(
  "bert_checkpoint", None, "BERT-base's weights. Default: random ones."
)

_JOBS = os.path.join(os.path.dirname(__file__), "process_jobs.py")
_THRESHOLD = "MALLOC_MMAP_THRESHOLD_"
_WORK = {
  "adam": "Adam in a window, with a loss scale and a global clip",
  "stock_adam": "stock: Adam and a global clip",
  "hand_written": "a hand-written Adam in a window, with `weight` and a clip",
  "stock_hand": "stock: a hand-written Adam and a global clip",
  "microbatch": "`microbatch_gradients` and bare Adam",
  "microbatch_wrapped": "the same, with Adam in a `RecomputingOptimizer`",
}
Figures = Dict[str, float]


def run(*job: object, mapped: bool = True, meter: bool = False) -> Figures:
  """`process_jobs.measure` of a job, given as its function and arguments."""
  environment = {k: v for k, v in os.environ.items() if k != _THRESHOLD}
  environment["TF_CPP_MIN_LOG_LEVEL"] = "2"
  if mapped:
    environment[_THRESHOLD] = "131072"
  command = [sys.executable, _JOBS, json.dumps([meter, *job])]
  output = subprocess.check_output(command, env=environment)
  found = json.loads(output.splitlines()[-1])
  return dict(found, growth=found["peak"] - found["tensorflow"])


def dense(kind: str, **options: bool) -> Figures:
  sizes = (2, 256) if FLAGS.quick else (32, 1536)
  return run("dense", kind, *sizes, **options)


def update() -> None:
  """Growth of the process with a 288 MiB model, in copies of its weights."""
  rows = []
  for kind in ["hand_written"] if FLAGS.quick else _WORK:
    found = dense(kind, meter=True)
    growth = found["growth"]
    ratios = growth / found["weights"], found["meter"] / growth
    rows.append([_WORK[kind], *(f"{ratio:.2f}" for ratio in ratios)])
  timing.print_table(["work", "growth, W", "`total_bytes` over that"], rows)


def allocator() -> None:
  """What MALLOC_MMAP_THRESHOLD_=131072 saves and costs; three runs of each."""
  rows = []
  for kind in "adam", "hand_written", "stock_hand":
    for mapped in True, False:
      runs = [dense(kind, mapped=mapped) for _ in range(3)]
      growth = sorted(found["growth"] / found["weights"] for found in runs)
      seconds = min(found["update"] for found in runs)
      spread = f"{growth[0]:.1f} to {growth[-1]:.1f}"
      rows.append([_WORK[kind], mapped, spread, f"{seconds:.2f}"])
  timing.print_table(["work", "set", "growth, W", "an update, s"], rows)


def meter() -> None:
  """The peak of a recomputed transformer of GPT-2's size; glibc's defaults."""
  sizes = (1, 32, 24) if FLAGS.quick else (12, 1024, 768)
  found = run("recomputed", *sizes, mapped=False, meter=True)
  before, after = found["peak"], found["metered_peak"]
  timing.print_table(
    ["process, MiB", "after measuring", "ratio"],
    [[f"{before:,.0f}", f"{after:,.0f}", f"{after / before:.2f}"]],
  )


def bert() -> None:
  """Google's BERT-base and its optimizer on 128 tokens; the whole process."""
  if importlib.util.find_spec("bert") is None:
    print("It needs `bert-tensorflow`, and so TensorFlow 1.15.\n")
    return
  rows = []
  for size, mapped in (4, True), (1, True), (4, False):
    for stock in False, True:
      layers = 1 if FLAGS.quick else 12
      job = "bert", size, stock, layers, FLAGS.bert_checkpoint
      found = run(*job, mapped=mapped)
      figures = [f"{found[key]:.1f}" for key in ("build", "first_run")]
      who = "stock" if stock else "ours"
      rows.append([who, size, mapped, f"{found['peak']:,.0f}", *figures])
  header = ["", "micro-batch", "variable set", "peak, MiB"]
  timing.print_table([*header, "build, CPU-s", "first run, CPU-s"], rows)


def start() -> None:
  """CPU-seconds to build and first run a train op with many variables."""
  rows = []
  for count in [2] if FLAGS.quick else [250, 500, 1000]:
    ours, stock = (run("dense", x, count, 8) for x in ("adam", "stock_adam"))
    cells = [
      f"{ours[key]:.1f} ({ours[key] / stock[key]:.2f}×)"
      for key in ("build", "first_run")
    ]
    rows.append([count, *cells])
  timing.print_table(["variables", "build (× stock)", "first run"], rows)


def main(_: List[str]) -> None:
  for part in FLAGS.parts:
    print(f"{part}: {globals()[part].__doc__}", flush=True)
    globals()[part]()


if __name__ == "__main__":
  flags.register_validator(
    "parts", set(PARTS).issuperset, f"Choose from {PARTS}."
  )
  app.run(main)
