"""Runs the memory benchmark on tiny models."""

import importlib.util
import os
import subprocess
import sys

import tensorflow.compat.v1 as tf

_SCRIPT = os.path.join(os.path.dirname(os.path.abspath(__file__)), "memory.py")


def _run(*flags):
  command = [sys.executable, _SCRIPT, "--quick", *flags]
  return subprocess.check_output(command, universal_newlines=True)


class MemoryBenchmarkTest(tf.test.TestCase):
  def test_prints_every_table(self):
    parts = ["models", "micro_batches", "two_passes", "depth", "graphs"]
    parts += ["planning", "budgets"]
    plot = os.path.join(self.get_temp_dir(), "memory.png")
    can_plot = importlib.util.find_spec("matplotlib") is not None
    if sys.platform == "linux":  # The XLA measurement reads /proc.
      parts.append("xla")
    flags = ["--parts=" + ",".join(parts)]
    if can_plot:
      flags.append("--plot=" + plot)
    output = _run(*flags)
    self.assertEqual(output.count("\n| --- |"), len(parts))
    for method in (
      "RecomputingOptimizer",
      "tf.recompute_grad",
      "16 micro-batches",
    ):
      self.assertIn(method, output)
    self.assertEqual("BERT" in output, tf.__version__.startswith("1."))
    self.assertEqual(os.path.exists(plot), can_plot)
    if "xla" in parts:
      self.assertIn("| jit_scope | RecomputingOptimizer | True |", output)


if __name__ == "__main__":
  tf.test.main()
