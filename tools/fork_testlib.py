"""Helpers for the tests of tools/import_into_fork."""

import os
import pathlib
import subprocess
import sys

TOOLS = pathlib.Path(os.path.abspath(__file__)).parent


def run_tool(*arguments, tools=TOOLS, succeeds=True):
  """Runs the importer, checks its exit code, and returns its output."""
  run = subprocess.run(
    [sys.executable, str(tools / "import_into_fork"), *map(str, arguments)],
    stdout=subprocess.PIPE,
    stderr=subprocess.STDOUT,
    text=True,
  )
  if (run.returncode == 0) != succeeds or "Traceback" in run.stdout:
    raise AssertionError(f"Exit code {run.returncode}:\n{run.stdout}")
  return run.stdout


def read_files(folder):
  """Returns the bytes of each file under `folder`, except Python's caches."""
  return {
    path: path.read_bytes()
    for path in folder.rglob("*")
    if path.is_file() and "__pycache__" not in path.parts
  }
