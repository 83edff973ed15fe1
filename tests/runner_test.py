"""What the Bazel rules promise. This target declares `arguments` alone."""

import importlib
import os
import subprocess
import sys
import unittest

from absl.testing import absltest

RUNNER = os.path.join(os.path.dirname(__file__), "..", "tools", "run_test.py")


class RunnerTest(absltest.TestCase):
  @unittest.skipUnless("TEST_TARGET" in os.environ, "Only Bazel reads `deps`.")
  def test_an_undeclared_module_cannot_be_imported(self):
    importlib.import_module("tf_headroom.arguments")
    with self.assertRaisesRegex(ImportError, "tf_headroom.loss_scale"):
      importlib.import_module("tf_headroom.loss_scale")

  def test_a_gpu_test_fails_without_a_gpu(self):
    result = subprocess.run(
      [sys.executable, RUNNER, self.create_tempfile("empty_test.py").full_path],
      env=dict(
        os.environ, TF_HEADROOM_REQUIRE_GPU="1", CUDA_VISIBLE_DEVICES=""
      ),
      capture_output=True,
      text=True,
    )
    self.assertEqual(result.returncode, 1)
    self.assertIn("finds no GPU", result.stderr)


if __name__ == "__main__":
  absltest.main()
