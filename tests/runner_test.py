"""Tests tools/run_test.py, and the isolation that the Bazel rules give."""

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
EXAMPLE_TEST = """
from model import A
from examples.shared.data import B
from examples.two.model import C
print(A, B, C)
"""


class RunnerTest(absltest.TestCase):
  def create_project(self):
    """Returns an empty project's folder, and the path of its test runner."""
    project = self.create_tempdir()
    tools = project.mkdir("tools").full_path
    shutil.copy(os.path.join(os.path.dirname(RUNNER), "quick_start.py"), tools)
    return project, shutil.copy(RUNNER, tools)

  @unittest.skipUnless("TEST_TARGET" in os.environ, "Only Bazel reads `deps`.")
  def test_an_undeclared_module_cannot_be_imported(self):
    # This import gives the test its only dependency in the library. The module
    # imports nothing else from the library.
    from tf_headroom import mixed_precision_global_state as declared

    self.assertEqual(
      declared.__name__, "tf_headroom.mixed_precision_global_state"
    )
    for name in "loss_scale", "_src":
      with self.assertRaisesRegex(ImportError, f"tf_headroom.{name}"):
        importlib.import_module(f"tf_headroom.{name}")

  def test_runs_one_case_of_a_nested_test(self):
    project, runner = self.create_project()
    project.create_file(f"{LIBRARY}/_src/low/value.py", "VALUE = 7")
    test = project.create_file(f"{LIBRARY}/_src/high/a_test.py", NESTED_TEST)
    output = subprocess.check_output(
      [sys.executable, runner, test.full_path, "Test.test_chosen"],
      text=True,
    )
    self.assertEqual(output, "tf_headroom._src.high 7\n")

  def test_an_example_imports_from_its_folder_and_other_examples(self):
    project, runner = self.create_project()
    project.create_file("examples/one/model.py", "A = 1")
    project.create_file("examples/shared/data.py", "B = 2")
    project.create_file("examples/two/model.py", "C = 3")
    test = project.create_file("examples/one/a_test.py", EXAMPLE_TEST)
    output = subprocess.check_output(
      [sys.executable, runner, test.full_path], text=True
    )
    self.assertEqual(output, "1 2 3\n")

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
