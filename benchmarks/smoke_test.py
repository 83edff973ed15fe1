"""Runs the benchmarks that have no test of their own, at tiny sizes."""

import importlib.util
import os
import subprocess
import sys

from absl.testing import absltest, parameterized


class SmokeTest(parameterized.TestCase):
  @parameterized.parameters(
    ("window.py", 1, "| tiny |"),
    ("growth.py", 6, "| 500 |"),
    ("exchange.py", 1, "| 16 | every micro-batch |"),
    ("keras_fit.py", 1, "| dense | recompute |", "--works=dense"),
    ("keras_budget.py", 1, "| dense | plain |"),
    ("offload.py", 1, "| Session, Adam | all |"),
    ("long_contexts.py", 2, "| 512 |"),
    ("process.py", 2, "| a hand-written Adam in a", "--parts=update,meter"),
  )
  def test_prints_its_tables(self, script, tables, row, *flags):
    if script.startswith("keras") and not importlib.util.find_spec("tf_keras"):
      self.skipTest(
        "This benchmark is tested only where tf_keras is installed."
      )
    path = os.path.join(os.path.dirname(os.path.abspath(__file__)), script)
    output = subprocess.check_output(
      [sys.executable, path, "--quick", *flags], text=True
    )
    self.assertEqual(output.count("\n| --- |"), tables)
    self.assertIn(row, output)


if __name__ == "__main__":
  absltest.main()
