"""What the Bazel rules promise. This target declares `arguments` alone."""

import gc
import importlib
import os
import shutil
import subprocess
import sys
import unittest

from absl.testing import absltest

RUNNER = os.path.join(os.path.dirname(__file__), "..", "tools", "run_test.py")
LIBRARY = "tensorflow/python/training/experimental"
NESTED_TEST = """
import unittest
from ..low import value
class Test(unittest.TestCase):
  def test_chosen(self):
    print(__package__, value.VALUE)
  def test_other(self):
    self.fail()
unittest.main()
"""


class RunnerTest(absltest.TestCase):
  @unittest.skipUnless("TEST_TARGET" in os.environ, "Only Bazel reads `deps`.")
  def test_an_undeclared_module_cannot_be_imported(self):
    from tf_headroom._src.utils import arguments

    self.assertEqual(arguments.__name__, "tf_headroom._src.base.arguments")
    for name in "loss_scale", "_src.base.per_graph", "_src.window":
      with self.assertRaisesRegex(ImportError, f"tf_headroom.{name}"):
        importlib.import_module(f"tf_headroom.{name}")

  def test_runs_one_case_of_a_nested_test(self):
    project = self.create_tempdir()
    tools = project.mkdir("tools").full_path
    shutil.copy(os.path.join(os.path.dirname(RUNNER), "quick_start.py"), tools)
    runner = shutil.copy(RUNNER, tools)
    project.create_file(f"{LIBRARY}/_src/low/value.py", "VALUE = 7")
    test = project.create_file(f"{LIBRARY}/_src/high/a_test.py", NESTED_TEST)
    output = subprocess.check_output(
      [sys.executable, runner, test.full_path, "Test.test_chosen"],
      text=True,
    )
    self.assertEqual(output, "tf_headroom._src.high 7\n")

  def test_child_processes_collect_garbage_as_rarely_as_the_test(self):
    code = "import gc; print(gc.get_threshold()[0])"
    child = subprocess.check_output([sys.executable, "-c", code])
    self.assertEqual(int(child), gc.get_threshold()[0])
    self.assertGreater(int(child), 10_000)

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
