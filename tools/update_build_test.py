"""Tests tools/update_build on a toy project, and the names that must stay."""

import os
import pathlib
import shutil
import subprocess
import sys
import tempfile
import unittest

from fork import starlark

_RELEASED = """
accumulating_optimizer accumulating_optimizer_test adaptive_clipping
adaptive_clipping_test batch_norm batch_norm_test clipping clipping_test
clipping_window_test conformance_test dynamic_embedding_test eager_test
estimator_test exactness_test finiteness_test functional_if_test horovod_test
kill_test loss_scale loss_scale_optimizer loss_scale_optimizer_test
loss_scale_test loss_scaling_gradient_tape loss_scaling_gradient_tape_test
master_weights master_weights_test microbatch microbatch_test mixed_precision
mixed_precision_global_state mixed_precision_global_state_test
mixed_precision_test multi_worker_test packing packing_test
parameter_server_test peak_memory peak_memory_test precision_config
precision_config_test recompute recompute_plan_test recompute_rewire_test
recompute_test recomputing_optimizer refusal_test replicas_test saver saver_test
status_hook status_hook_test step_count_test tf_headroom window_test
""".split()
_TOOLS = pathlib.Path(os.path.abspath(__file__)).parent
_LIBRARY = "tensorflow/python/training/experimental"
_HERE = f"//{_LIBRARY}:"
_LOAD = 'load("//tensorflow:tensorflow.bzl", "py_library")\n'
_FILES = {
  "BUILD": _LOAD + 'py_library(name = "tf_headroom", srcs = ["__init__.py"])\n',
  "__init__.py": "from .front import Front\n",
  "front.py": "import os, numpy.random\nfrom ._src.high.engine import Engine\n",
  "front_test.py": "from absl.testing import absltest\nfrom . import front\n",
  "_src/high/engine.py": (
    "from tensorflow.python.ops import math_ops\n"
    "def late():\n  from ..low import base\n"
  ),
  "_src/low/__init__.py": "",
  "_src/low/base.py": "",
  "_src/low/unused.py": "",
  "_src/testing/helper.py": "from ... import front\n",
  "integration/whole_test.py": "from .._src.testing import helper\n",
}
_BY_HAND = """
# Why it is slow.
cuda_py_test(
    name = "whole_test",
    size = "large",  # A remark, with a ) in it.
    srcs = ["%s"],
    data = glob(["golden/**"]),
    # Another.
    shard_count = 2,
    tags = ["clients"],
    visibility = ["//tools:__pkg__"],
    deps = ["%s"],
)
"""


class UpdateBuildTest(unittest.TestCase):
  def setUp(self):
    self.root = pathlib.Path(tempfile.mkdtemp())
    self.addCleanup(shutil.rmtree, self.root)
    self.library = self.root / _LIBRARY
    shutil.copytree(_TOOLS / "fork", self.root / "tools/fork")
    for name in "update_build", "build_files.py":
      shutil.copy(_TOOLS / name, self.root / "tools")
    for package in "benchmarks", "examples", "tests", "tools":
      self._write({f"{package}/BUILD": _LOAD}, self.root)
    self._write(_FILES)

  def _write(self, files, folder=None):
    for name, text in files.items():
      path = (folder or self.library) / name
      path.parent.mkdir(parents=True, exist_ok=True)
      with path.open("a") as file:
        file.write(text)

  def _run(self, *options, code=0):
    run = subprocess.run(
      [sys.executable, str(self.root / "tools/update_build"), *options],
      stdout=subprocess.PIPE,
      stderr=subprocess.STDOUT,
      text=True,
    )
    self.assertNotIn("Traceback", run.stdout)
    self.assertEqual(run.returncode, code, run.stdout)
    return run.stdout

  def _build(self, package=_LIBRARY):
    return starlark.BuildFile(self.root / package / "BUILD")

  def _each(self, attribute, package=_LIBRARY):
    targets = self._build(package).targets.values()
    values = {target.name: target.literal(attribute) for target in targets}
    return {name: value for name, value in values.items() if value}

  def _assert_fails(self, reason, *options):
    before = self._build().text
    self.assertRegex(self._run(*options, code=1), reason)
    self.assertEqual(self._build().text, before)

  def test_the_librarys_targets(self):
    self._run()
    self.assertEqual(
      self._each("deps"),
      {
        "tf_headroom": [":base", ":engine", ":front", ":unused"],
        "engine": [":base", "//tensorflow:tensorflow_py"],
        "front": [":engine", "//third_party/py/numpy"],
        "front_test": [":front", "@absl_py//absl/testing:absltest"],
        "helper": [":front"],
        "whole_test": [":helper"],
      },
    )
    self.assertEqual(self._each("srcs")["base"], ["_src/low/base.py"])
    self.assertEqual(
      self._each("visibility"), {"front": ["//visibility:public"]}
    )
    self.assertEqual(self._build().targets["whole_test"].macro, "cuda_py_test")
    self.assertEqual(set(self._build().loads), {"cuda_py_test", "py_library"})

  def test_scripts_depend_on_the_library_and_each_other(self):
    files = {
      "examples/model.py": "import tf_headroom as hr\n",
      "benchmarks/base.py": "from tf_headroom import Front\n",
      "benchmarks/speed.py": (
        "import base, model\nfrom tf_headroom._src.testing import helper\n"
      ),
      "tests/deep/a_test.py": "from tf_headroom import front\nimport model\n",
    }
    self._write(files, self.root)
    self._run()
    whole = [_HERE + "tf_headroom"]
    self.assertEqual(self._each("deps", "examples"), {"model": whole})
    self.assertEqual(
      self._each("deps", "benchmarks"),
      {"base": whole, "speed": [":base", "//examples:model", _HERE + "helper"]},
    )
    self.assertEqual(self._each("deps", "tests"), {"a_test": [_HERE + "front"]})
    self.assertIn(":sources", self._each("deps", "tools")["build_files"])

  def test_what_was_set_by_hand_stays(self):
    suite = (
      '\ntest_suite(\n    name = "old",\n    tests = [":whole_test"],\n)\n'
    )
    self._write({"BUILD": _BY_HAND % ("whole_test.py", ":gone") + suite})
    self._run()
    text = self._build().text
    self.assertIn(_BY_HAND % ("integration/whole_test.py", ":helper"), text)
    self.assertIn(suite, text)
    self.assertEqual(self._run("--check"), "")

  def test_a_call_in_another_layout(self):
    self._write({"BUILD": 'py_test(deps=[":x"], name="front_test", flaky=1)\n'})
    self._run()
    self.assertEqual(self._each("flaky"), {"front_test": 1})
    self.assertEqual(self._each("srcs")["front_test"], ["front_test.py"])
    self.assertEqual(self._each("deps")["front_test"][0], ":front")
    self.assertEqual(self._run("--check"), "")

  def test_files_come_move_and_go(self):
    self._write({"BUILD": _BY_HAND % ("", ""), "inner.py": "import six\n"})
    self._run()
    self.assertIn("inner", self._each("visibility"))
    (self.library / "inner.py").unlink()
    (self.library / "integration/whole_test.py").unlink()
    self._write({"_src/low/inner.py": ""})
    self.assertRegex(self._run(), "remove .*:whole_test, with its data, shard")
    self.assertNotIn("whole_test", self._build().targets)
    self.assertNotIn("shard_count", self._build().text)
    self.assertNotIn("Why it is slow", self._build().text)
    inner = self._build().targets["inner"]
    self.assertEqual(set(inner.attributes), {"name", "srcs"})

  def test_check_finds_a_new_test_and_a_new_import(self):
    self._run()
    self._write({"_src/low/base_test.py": ""})
    self._assert_fails("add .*:base_test", "--check")
    self.assertEqual(self._run(), f"add     {_HERE}base_test\n")
    self._write({"_src/low/base_test.py": "from . import base\n"})
    self._assert_fails("Run tools/update_build", "--check")
    self.assertEqual(self._run(), f"update  {_HERE}base_test\n")
    self.assertEqual(self._run("--check"), "")

  def test_refusals(self):
    for name, text, reason in [
      ("base.py", "", "low/base.py and base.py, .* the target :base. Rename"),
      ("a.py", "from ._src.low import gone", "a.py imports _src.low.gone"),
      ("a.py", "from .. import front", "leaves the package"),
      ("a.py", "def (", "a.py cannot be parsed"),
      ("tf_headroom.py", "", "has a py_library named tf_headroom"),
      ("integration/BUILD", "", "takes its files out of .*:all"),
    ]:
      with self.subTest(reason):
        self._write({name: text})
        self._assert_fails(reason)
      (self.library / name).unlink()

  def test_a_test_cannot_pass_for_a_library(self):
    self._write({"BUILD": 'py_library(name = "front_test")\n'})
    self._assert_fails("makes front_test.py a py_library")


class ReleasedNamesTest(unittest.TestCase):
  def test_every_released_target_is_still_there(self):
    """A renamed module leaves an `alias`, and a test a `test_suite`."""
    build = starlark.BuildFile(_TOOLS.parent / _LIBRARY / "BUILD")
    self.assertEqual(set(_RELEASED) - set(build.targets), set())


if __name__ == "__main__":
  unittest.main()
