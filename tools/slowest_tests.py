"""Prints the test targets that took longest, from Bazel's build event files.

python tools/slowest_tests.py FOLDER

The folder holds one `--build_event_json_file` for each environment.
"""

import collections
import json
import pathlib
import sys
from typing import Counter, List

_SHOWN = 8


def format_slowest(folder: pathlib.Path) -> List[str]:
  """Returns a line for each of the slowest targets, with its shards summed."""
  seconds: Counter[str] = collections.Counter()
  for path in folder.iterdir():
    for event in map(json.loads, path.read_text("utf-8").splitlines()):
      if "testResult" in event:
        name = f"{event['id']['testResult']['label']} on {path.name}"
        milliseconds = event["testResult"].get("testAttemptDurationMillis", 0)
        seconds[name] += int(milliseconds) // 1000
  return [f"{time:6} s  {name}" for name, time in seconds.most_common(_SHOWN)]


if __name__ == "__main__":
  slowest = format_slowest(pathlib.Path(sys.argv[1]))
  print("== The slowest targets", *slowest, sep="\n")
