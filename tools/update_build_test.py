"""Tests tools/update_build on a toy project."""

import os
import pathlib
import shutil
import subprocess
import sys
import tempfile
import unittest

from fork import starlark

_TOOLS = pathlib.Path(os.path.abspath(__file__)).parent
_LIBRARY = "tensorflow/python/training/experimental"
_LABEL_PREFIX = f"//{_LIBRARY}:"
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
  "_src/low/deep/unused.py": "import six\nfrom .. import base\n",
  "_src/testing/helper.py": "from ... import front\n",
  "integration/whole_test.py": "from .._src.testing import helper\n",
}
# A target with hand-set attributes. Its blanks are the name, srcs and deps.
_BY_HAND = """
# Why it is slow.
cuda_py_test(
    name = "%s",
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
    """Appends each text to its file, by default in the library's folder."""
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

  def _read_build(self, package=_LIBRARY):
    return starlark.BuildFile(self.root / package / "BUILD")

  def _read_attribute(self, attribute, package=_LIBRARY):
    """Returns the attribute's value for each target that has it."""
    targets = self._read_build(package).targets.values()
    values = {target.name: target.get_literal(attribute) for target in targets}
    return {name: value for name, value in values.items() if value}

  def _assert_fails(self, reason, *options):
    before = self._read_build().text
    self.assertRegex(self._run(*options, code=1), reason)
    self.assertEqual(self._read_build().text, before)

  def test_each_src_folder_is_one_library(self):
    self._write(
      {
        "_src/low/base_testlib.py": "",
        "_src/keras/layers.py": "from keras import layers\n",
        "_src/high/engine.py": "import keras.layers\n",
      }
    )
    self._run()
    self.assertEqual(
      self._read_attribute("deps"),
      {
        "tf_headroom": [":front", ":src_high", ":src_keras", ":src_low"],
        "front": [":src_high", "//third_party/py/numpy"],
        "front_test": [":front", "@absl_py//absl/testing:absltest"],
        "integration_whole_test": [":src_testing_helper"],
        "src_high": [":src_low", "//tensorflow:tensorflow_py"],
        "src_low": ["@six_archive//:six"],
        "src_testing_helper": [":front"],
      },
    )
    self.assertEqual(
      self._read_attribute("srcs")["src_low"],
      ["_src/low/base.py", "_src/low/deep/unused.py"],
    )
    self.assertEqual(
      self._read_attribute("visibility"), {"front": ["//visibility:public"]}
    )
    build = self._read_build()
    self.assertEqual(
      build.targets["integration_whole_test"].macro, "cuda_py_test"
    )
    self.assertEqual(set(build.loads), {"cuda_py_test", "py_library"})

  def test_files_in_different_folders_may_share_a_stem(self):
    tests = {
      "front_test": "front_test.py",
      "integration_front_test": "integration/front_test.py",
      "src_low_front_test": "_src/low/front_test.py",
      "src_low_deep_front_test": "_src/low/deep/front_test.py",
    }
    self._write(dict.fromkeys([*tests.values(), "_src/high/front.py"], ""))
    self._run()
    srcs = self._read_attribute("srcs")
    for name, path in tests.items():
      self.assertEqual(srcs[name], [path])
    self.assertEqual(srcs["front"], ["front.py"])
    self.assertIn("_src/high/front.py", srcs["src_high"])

  def test_scripts_depend_on_the_library_and_each_other(self):
    files = {
      "examples/shared/data.py": "import tf_headroom as hr\n",
      "examples/one/model.py": "from examples.shared import data\n",
      "examples/one/train.py": "import model, examples.shared.data\n",
      "examples/two/model.py": "from examples.one import model\n",
      "examples/two/train.py": "import keras\nfrom model import Model\n",
      "examples/keras/fit.py": "import keras\n",
      "benchmarks/base.py": "from tf_headroom import Front\n",
      "benchmarks/speed.py": (
        "import base, examples.two.model\n"
        "from examples.shared.data import load\n"
        "from tf_headroom._src.testing import helper\n"
      ),
      "tests/deep/a_test.py": "from tf_headroom import front\nimport model\n",
    }
    self._write(files, self.root)
    self._run()
    whole = [_LABEL_PREFIX + "tf_headroom"]
    self.assertEqual(
      self._read_attribute("deps", "examples"),
      {
        "shared_data": whole,
        "one_model": [":shared_data"],
        "one_train": [":one_model", ":shared_data"],
        "two_model": [":one_model"],
        "two_train": [":two_model"],
      },
    )
    self.assertEqual(
      self._read_attribute("deps", "benchmarks"),
      {
        "base": whole,
        "speed": [
          ":base",
          "//examples:shared_data",
          "//examples:two_model",
          _LABEL_PREFIX + "src_testing_helper",
        ],
      },
    )
    self.assertEqual(
      self._read_attribute("deps", "tests"),
      {"deep_a_test": [_LABEL_PREFIX + "front"]},
    )
    tools = self._read_attribute("deps", "tools")
    self.assertIn(":fork_sources", tools["build_files"])

  def test_an_ambiguous_move_is_refused_until_srcs_names_the_new_path(self):
    old = _BY_HAND % ("src_old_a_test", "_src/old/a_test.py", "")
    self._write(
      {"BUILD": old, "_src/high/a_test.py": "", "_src/low/a_test.py": ""}
    )
    self._assert_fails("moved to _src/high/a_test.py or _src/low/a_test.py")
    build = self.library / "BUILD"
    build.write_text(build.read_text().replace("_src/old/", "_src/low/"))
    self.assertRegex(self._run(), "rename .*:src_old_a_test to :src_low_a_test")
    self.assertEqual(self._read_attribute("size"), {"src_low_a_test": "large"})

  def test_hand_set_attributes_follow_a_moved_file(self):
    suite = '\ntest_suite(\n    name = "slow",\n    tags = ["clients"],\n)\n'
    old = _BY_HAND % ("whole_test", "whole_test.py", ":gone")
    self._write({"BUILD": old + suite})
    self._run()
    text = self._read_build().text
    new = "integration_whole_test", "integration/whole_test.py"
    self.assertIn(_BY_HAND % (*new, ":src_testing_helper"), text)
    self.assertIn(suite, text)
    self.assertEqual(self._run("--check"), "")

  def test_a_call_that_is_written_on_one_line(self):
    self._write({"BUILD": 'py_test(deps=[":x"], name="front_test", flaky=1)\n'})
    self._run()
    self.assertEqual(self._read_attribute("flaky"), {"front_test": 1})
    self.assertEqual(
      self._read_attribute("srcs")["front_test"], ["front_test.py"]
    )
    self.assertEqual(self._read_attribute("deps")["front_test"][0], ":front")
    self.assertEqual(self._run("--check"), "")

  def test_files_come_move_and_go(self):
    by_hand = _BY_HAND % ("integration_whole_test", "", "")
    self._write({"BUILD": by_hand, "inner.py": "import six\n"})
    self._run()
    self.assertIn("inner", self._read_attribute("visibility"))
    (self.library / "inner.py").unlink()
    (self.library / "integration/whole_test.py").unlink()
    self._write({"_src/inner.py": ""})
    self.assertRegex(self._run(), "remove .*whole_test, with its data, shard")
    self.assertNotIn("integration_whole_test", self._read_build().targets)
    self.assertNotIn("shard_count", self._read_build().text)
    self.assertNotIn("Why it is slow", self._read_build().text)
    inner = self._read_build().targets["src_inner"]
    self.assertEqual(set(inner.attributes), {"name", "srcs"})

  def test_check_finds_a_new_test_and_a_new_import(self):
    self._run()
    self._write({"_src/low/base_test.py": ""})
    self._assert_fails("add .*:src_low_base_test", "--check")
    self.assertEqual(self._run(), f"add     {_LABEL_PREFIX}src_low_base_test\n")
    self._write({"_src/low/base_test.py": "from . import base\n"})
    self._assert_fails("Run tools/update_build", "--check")
    self.assertEqual(self._run(), f"update  {_LABEL_PREFIX}src_low_base_test\n")
    self.assertEqual(self._run("--check"), "")

  def test_refusals(self):
    for name, text, reason in [
      ("src_low.py", "", "base.py and src_low.py .* named :src_low. Rename"),
      (
        "_src/low/a.py",
        "from ..high import engine",
        "(?s)cycle.*_src/low/a.py imports _src/high/engine.py",
      ),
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


if __name__ == "__main__":
  unittest.main()
