"""Tests the memory cap on small child processes."""

import os
import signal
import subprocess
import sys

from absl.testing import absltest
import tensorflow.compat.v1 as tf

from examples.shared import memory_cap
import tf_headroom as hr

PROGRAM = """
import sys, time
from examples.shared import memory_cap
cap, size, seconds = map(int, sys.argv[1:])
with memory_cap.enforce(cap, "Use less."):
  len(b"x" * (size << 20))  # Freed at once.
  time.sleep(seconds)
print(memory_cap.peak_mib())
"""

LARGE_TENSOR = """
import tensorflow.compat.v1 as tf
from examples.shared import memory_cap
memory_cap.return_freed_blocks()
with tf.Graph().as_default(), tf.Session() as session:
  length = tf.placeholder(tf.int32, [])
  total = tf.reduce_sum(tf.fill([length], 1.0))
  session.run(total, {length: 1})
  before = memory_cap.resident_mib()
  session.run(total, {length: 200 << 18})  # 200 MiB
  print(memory_cap.peak_mib() - before, memory_cap.resident_mib() - before)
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

  def test_freed_blocks_are_still_returned_after_a_traced_run(self):
    memory_cap.return_freed_blocks()
    with tf.Graph().as_default(), tf.Session() as session:
      hr.measure_peak_memory(session, tf.random_normal([8]))
    block = b"x" * (24 << 20)
    with_block = memory_cap.resident_mib()
    del block
    self.assertGreater(with_block - memory_cap.resident_mib(), 20)

  def test_a_freed_tensor_is_returned_with_onednn_on(self):
    environment = dict(os.environ, TF_ENABLE_ONEDNN_OPTS="1")
    environment.pop("TF_ONEDNN_USE_SYSTEM_ALLOCATOR", None)
    printed = subprocess.check_output(
      [sys.executable, "-c", LARGE_TENSOR],
      env=environment,
    )
    at_the_peak, afterwards = map(float, printed.split())
    self.assertGreater(at_the_peak, 190)
    self.assertLess(afterwards, 20)


if __name__ == "__main__":
  absltest.main()
