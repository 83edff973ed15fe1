"""Runs tools/import_into_fork, and looks at what it did."""

import os
import pathlib
import subprocess
import sys

TOOLS = pathlib.Path(os.path.abspath(__file__)).parent


def run_tool(*arguments, tools=TOOLS, succeeds=True):
  """Returns what the tool printed; it must end as `succeeds` says."""
  run = subprocess.run(
    [sys.executable, str(tools / "import_into_fork"), *map(str, arguments)],
    stdout=subprocess.PIPE,
    stderr=subprocess.STDOUT,
    text=True,
  )
  if (run.returncode == 0) != succeeds or "Traceback" in run.stdout:
    raise AssertionError(f"Exit code {run.returncode}:\n{run.stdout}")
  return run.stdout


def snapshot(folder):
  """The bytes of each file under `folder`, but for Python's caches."""
  return {
    path: path.read_bytes()
    for path in folder.rglob("*")
    if path.is_file() and "__pycache__" not in path.parts
  }
