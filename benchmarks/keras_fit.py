"""`hr.keras` beside plain `fit`, Keras's own accumulation and `keras.remat`.

Memory is the growth of a fresh process's peak over its first two updates, with
their tracing. Linux only.
"""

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
# The job and its sizes, those of `--quick`, our method and Keras 3's.
WORKS = {
  "micro": ("dense", (131072, 12, 256), (64, 1, 8), "micro", "accumulate"),
  "dense": ("dense", (65536, 36, 256), (64, 7, 8), "recompute", "remat"),
  "mobile_net": ("mobile_net", (64, 224), (2, 32), "recompute", "remat"),
}
flags.DEFINE_list("works", list(WORKS), "What to measure.")
flags.DEFINE_enum("package", "keras", ["keras", "tf_keras"], "Which Keras.")
flags.DEFINE_integer("rounds", 7, "Timed updates of each contender.", 1)
flags.DEFINE_bool("quick", False, "Tiny sizes, to check that all of it runs.")


def in_fresh_process(*job: object) -> Dict[str, float]:
  environment = dict(os.environ, MALLOC_MMAP_THRESHOLD_="131072")
  command = [sys.executable, keras_jobs.__file__, json.dumps(job)]
  output = subprocess.check_output(command, env=environment)
  return json.loads(output.splitlines()[-1])


def rows_of(name: str) -> List[List[str]]:
  work, sizes, tiny, ours, theirs = WORKS[name]
  has_theirs = hasattr(__import__(FLAGS.package), "remat")
  jobs = {
    method: (FLAGS.package, method, work, *(tiny if FLAGS.quick else sizes))
    for method in ["plain", ours, *[theirs] * has_theirs]
  }
  fresh = {method: in_fresh_process(*job) for method, job in jobs.items()}
  seconds = timing.interleave(
    {method: keras_jobs.update_of(*job) for method, job in jobs.items()},
    1 if FLAGS.quick else FLAGS.rounds,
    warm_up=1,
  )
  return [
    [
      name,
      method,
      f"{found['growth']:,.0f}",
      f"{fresh['plain']['growth'] / max(found['growth'], 1):.1f}×",
      f"{np.median(seconds[method]):.2f}",
      timing.ratio(seconds[method], seconds["plain"]),
      f"{found['first']:.1f} ({found['first'] / fresh['plain']['first']:.2f}×)",
    ]
    for method, found in fresh.items()
  ]


def main(_: List[str]) -> None:
  header = ["work", "method", "growth, MiB", "less", "update, s", "× plain"]
  rows = [row for name in FLAGS.works for row in rows_of(name)]
  timing.print_table([*header, "first update, s"], rows)


if __name__ == "__main__":
  flags.register_validator(
    "works", set(WORKS).issuperset, f"Choose from {list(WORKS)}."
  )
  app.run(main)
