"""A smoke test of the packing benchmark."""

import os
import re
import subprocess
import sys

from absl.testing import absltest


class PackingBenchmarkTest(absltest.TestCase):
  def test_prints_both_tables(self):
    script = os.path.join(os.path.dirname(__file__), "packing.py")
    output = subprocess.check_output(
      [sys.executable, script, "--quick"], universal_newlines=True, timeout=300
    )
    fills = re.findall(r"([\d.]+)% \| ([\d.]+)%", output)
    self.assertLen(fills, 6)
    for padded, packed in fills:
      self.assertLess(float(padded), float(packed))
    self.assertRegex(output, r"\| 128( \| [\d,]+){3}( \| [\d.]+ \(\S+\)){2} \|")


if __name__ == "__main__":
  absltest.main()
