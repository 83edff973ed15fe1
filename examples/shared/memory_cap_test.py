"""Tests the memory cap on small child processes."""

import signal
import subprocess
import sys

from absl.testing import absltest

from examples.shared import memory_cap

PROGRAM = f"""
import sys, time
import {memory_cap.__name__} as memory_cap
cap, size, seconds = map(int, sys.argv[1:])
with memory_cap.enforce(cap, "Use less."):
  len(b"x" * (size << 20))  # Freed at once.
  time.sleep(seconds)
print(memory_cap.peak_mib())
"""


def allocate(cap, size, seconds=0):
  """Runs a process that briefly holds `size` MiB under a cap of `cap` MiB."""
  return subprocess.run(
    [sys.executable, "-c", PROGRAM, str(cap), str(size), str(seconds)],
    capture_output=True,
    text=True,
    timeout=60,
  )


class MemoryCapTest(absltest.TestCase):
  def test_a_brief_peak_kills_within_the_block_or_at_its_end(self):
    for seconds in 600, 0:
      result = allocate(cap=80, size=100, seconds=seconds)
      self.assertEqual(result.returncode, -signal.SIGKILL, result.stderr)
      self.assertRegex(result.stderr, r"\d MiB, over its cap of 80 MiB. Use le")
      self.assertEmpty(result.stdout)

  def test_under_the_cap_or_with_none_the_peak_is_reported(self):
    for cap in 200, 0:
      result = allocate(cap, size=100)
      self.assertEqual((result.returncode, result.stderr), (0, ""))
      self.assertBetween(float(result.stdout), 100, 150)


if __name__ == "__main__":
  absltest.main()
