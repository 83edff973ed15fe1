"""Compares `hr.keras` with plain `fit` and Keras's own ways to save memory.

    python benchmarks/keras_fit.py

The memory figure is how much a fresh process's peak grows during its first two
updates, which include tracing. The benchmark needs Linux.

The workload `hub_gpt2` is there for its first update, which is mostly tracing.
It needs KerasHub, which `tools/setup models` installs.
"""

import importlib.util
import json
import os
import subprocess
import sys
from typing import Dict, List

from absl import app, flags
import keras_jobs
import numpy as np
import timing

FLAGS = flags.FLAGS
# Each workload is (a model in keras_jobs.py, its sizes, its sizes under
# --quick, tf-headroom's method, the comparable method of Keras 3). Keras's
# accumulation is compared only where it gives the whole batch's weights.
WORKLOADS = {
  "micro": ("dense", (131072, 12, 256), (64, 1, 8), "micro", "accumulate"),
  "dense": ("dense", (65536, 36, 256), (64, 7, 8), "recompute", "remat"),
  "mobile_net": ("mobile_net", (64, 224), (2, 32), "recompute", "remat"),
  "masked_mean": ("tagger", (256, 64, 4, 128), (32, 8, 1, 8), "micro", None),
  "negatives": ("retriever", (256, 32, 6, 128), (32, 8, 1, 8), "micro", None),
  "dice": ("u_net", (64, 128, 4, 16), (32, 8, 1, 2), "micro", None),
  "hub_gpt2": ("hub_gpt2", (32, 32, 12, 128), (32, 8, 1, 8), "micro", None),
}
flags.DEFINE_list("works", list(WORKLOADS), "The workloads to measure.")
flags.DEFINE_enum(
  "package", "keras", ["keras", "tf_keras"], "The Keras package to use."
)
flags.DEFINE_integer("rounds", 7, "Timed updates of each method, or 0.", 0)
flags.DEFINE_bool("onednn", False, "Measure the memory with oneDNN on.")
flags.DEFINE_bool("quick", False, "Tiny sizes, to check that all of it runs.")


def measure_in_new_process(*job: object) -> Dict[str, float]:
  """Returns the result of `keras_jobs.measure(*job)` from a new process."""
  environment = dict(os.environ, TF_ENABLE_ONEDNN_OPTS=str(int(FLAGS.onednn)))
  command = [sys.executable, keras_jobs.__file__, json.dumps(job)]
  output = subprocess.check_output(command, env=environment)
  return json.loads(output.splitlines()[-1])


def measure_workload(name: str) -> List[List[str]]:
  """Returns a table row for each method of training the named workload."""
  model, sizes, quick_sizes, headroom_method, keras_method = WORKLOADS[name]
  methods = ["plain", headroom_method]
  is_keras_3 = hasattr(importlib.import_module(FLAGS.package), "remat")
  if keras_method and is_keras_3:
    methods.append(keras_method)
  jobs = {
    method: (
      FLAGS.package,
      method,
      model,
      *(quick_sizes if FLAGS.quick else sizes),
    )
    for method in methods
  }
  results = {
    method: measure_in_new_process(*job) for method, job in jobs.items()
  }
  plain = results["plain"]
  times = dict.fromkeys(jobs, ["", ""])
  if FLAGS.rounds:
    seconds = timing.time_interleaved(
      {method: keras_jobs.make_update_fn(*job) for method, job in jobs.items()},
      1 if FLAGS.quick else FLAGS.rounds,
      warm_up=1,
    )
    times = {
      method: [f"{np.median(x):.2f}", timing.format_ratio(x, seconds["plain"])]
      for method, x in seconds.items()
    }
  return [
    [
      name,
      method,
      f"{result['growth']:,.0f}",
      f"{plain['growth'] / max(result['growth'], 1):.1f}×",
      *times[method],
      f"{result['first']:.1f} ({result['first'] / plain['first']:.2f}×)",
    ]
    for method, result in results.items()
  ]


def main(_: List[str]) -> None:
  works = list(FLAGS.works)
  has_hub = FLAGS.package == "keras" and importlib.util.find_spec("keras_hub")
  if "hub_gpt2" in works and not has_hub:
    works.remove("hub_gpt2")
    print("Skipping hub_gpt2, which needs keras_hub and --package=keras.\n")
  header = ["work", "method", "growth, MiB", "less", "update, s", "× plain"]
  rows = [row for name in works for row in measure_workload(name)]
  timing.print_table([*header, "first update, s"], rows)


if __name__ == "__main__":
  flags.register_validator(
    "works", set(WORKLOADS).issuperset, f"Choose from {list(WORKLOADS)}."
  )
  app.run(main)
