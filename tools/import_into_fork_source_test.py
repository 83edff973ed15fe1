"""Tests the import of a toy library into toy source trees of each layout."""

import hashlib
import os
import pathlib
import shutil
import subprocess
import tempfile
import unittest

import fork_testlib as lib

_FOLDER = "tensorflow/python/training/experimental"
_LABEL_PREFIX = f"//{_FOLDER}:"
_WHEEL = "tensorflow/tools/pip_package/BUILD"
_VISIBLE_PACKAGE = 'package(default_visibility = ["//tensorflow:internal"])\n'

_LIBRARY = {
  "__init__.py": "from . import loss_scale\n",
  "loss_scale.py": (
    "import six\nfrom tensorflow.python.training import optimizer\n"
    "from ._src.low import shims\nclass LossScale: pass\n"
  ),
  "_src/__init__.py": "",
  "_src/low/__init__.py": "",
  "_src/low/shims.py": (
    "if TYPE_CHECKING:\n  from tensorflow import Tensor\nelse:\n"
    '  cond = first_found("ops.cond:cond", "framework.ops:cond")\n'
    "from tensorflow.python.ops import gen_logging_ops\n"
  ),
  "window.py": "from tensorflow.python.training import optimizer\n",
  "loss_scale_test.py": (
    "import tensorflow.compat.v1 as tf\nfrom . import loss_scale\n"
    "from tensorflow.python.training.experimental import loss_scale as stock\n"
  ),
  "mixed_precision_test.py": "import numpy\n",
  "window_test.py": "from .window import X\n",
  "package_test.py": "import tf_headroom\n",
  "_src/low/shims_test.py": (
    "from . import shims\nfrom ..testing.helper import X\n"
    "from ... import window\n"
  ),
  "_src/testing/__init__.py": "",
  "_src/testing/helper.py": "from ... import window\n",
  "_src/testing/package_testlib.py": "import tf_headroom\n",
  "integration/__init__.py": "",
  "integration/whole_test.py": "from .._src.testing import package_testlib\n",
  "BUILD": (
    'cuda_py_test(name = "window_test", shard_count = 2, tags = ["a"])'
  ),
}
_SOURCES = {
  "tensorflow/python/framework/ops.py": "",
  "tensorflow/python/ops/logging_ops.py": "",
  "tensorflow/python/training/optimizer.py": "",
  "tensorflow/python/util/tf_export.py": "",
  f"{_FOLDER}/loss_scale.py": (
    "@tf_export('new.Name', v1=['old.Name'])\nclass LossScale: pass\n"
  ),
  f"{_FOLDER}/loss_scale_test.py": "",
  f"{_FOLDER}/mixed_precision_test.py": "",
}
# As in 2.15 and later: a package per folder, and a target per file.
_LAYOUT_2_X = {
  "tensorflow/python/BUILD": "",
  "tensorflow/python/framework/BUILD": (
    "visibility = tf_python_framework_friends()\n"
    'py_library(name = "ops", srcs = ["ops.py"], visibility = visibility)\n'
  ),
  "tensorflow/python/ops/cond.py": "",
  "tensorflow/python/ops/BUILD": _VISIBLE_PACKAGE
  + 'py_library(name = "cond", srcs = ["cond.py"])\n'
  'tf_gen_op_strict_wrapper_private_py(name = "logging_ops_gen")\n'
  'py_library(name = "logging_ops", deps = [":logging_ops_gen"])\n',
  "tensorflow/python/training/BUILD": _VISIBLE_PACKAGE
  + 'py_library(name = "optimizer", srcs = ["optimizer.py"])\n',
  "tensorflow/python/util/BUILD": _VISIBLE_PACKAGE
  + 'py_library(name = "tf_export", srcs = ["tf_export.py"])\n',
  f"{_FOLDER}/BUILD": """load("//tensorflow:strict.bzl", "lib", "test", "gpu")

lib(
    name = "loss_scale",
    srcs = ["loss_scale.py"],
    visibility = ["//visibility:public"],
)

# The fork's own.
lib(name = "offload", srcs = ["offload.py"])
lib(name = "scale_lib", srcs = ["loss_scale.py"])
test(name = "loss_scale_test", srcs = ["loss_scale_test.py"])
gpu(name = "mixed_precision_test", srcs = ["mixed_precision_test.py"])
""",
  _WHEEL: f'DEPS = [\r\n    "{_LABEL_PREFIX}loss_scale",\r\n]\r\n',
}
# As in 1.15: one package, where the optimizers depend on the stock modules.
_LAYOUT_1_15 = {
  "tensorflow/python/BUILD": _VISIBLE_PACKAGE
  + """load("//tensorflow:tensorflow.bzl", "cuda_py_test", "py_test", "other")
py_library(name = "framework_ops", srcs = ["framework/ops.py"])
py_library(name = "util", srcs = glob(["util/*.py"], exclude = ["**/*test*"]))
tf_gen_op_wrapper_private_py(name = "logging_ops_gen")
py_library(name = "logging_ops", deps = [":logging_ops_gen"])
py_library(
    name = "training_lib",
    srcs = glob(["training/**/*.py"]),
    deps = [":loss_scale"],
)
py_library(
    name = "loss_scale",
    srcs = ["training/experimental/loss_scale.py"],
    srcs_version = "PY2AND3",
)
py_test(
    name = "loss_scale_test",
    srcs = ["training/experimental/loss_scale_test.py"],
)
cuda_py_test(
    name = "mixed_precision_test",
    srcs = ["training/experimental/mixed_precision_test.py"],
    additional_deps = [":loss_scale"],
)
""",
  _WHEEL: 'DEPS = [\n    "//tensorflow/python:loss_scale",\n]\n',
}
# The BUILD section of an import by release 0.1.0, which had a target per file.
_OLD_SECTION = """\
# From here to the checksum, import_into_fork writes the targets.

lib(name = "ledger", srcs = ["_src/old/ledger.py"])
lib(name = "loss_scale", srcs = ["loss_scale.py"], deps = [":shims"])
test(name = "loss_scale_test", srcs = ["loss_scale_test.py"])
gpu(name = "mixed_precision_test", srcs = ["mixed_precision_test.py"])
lib(name = "shims", srcs = ["_src/low/shims.py"])
test(name = "shims_test", srcs = ["_src/low/shims_test.py"])
lib(name = "tf_headroom", deps = [":ledger", ":loss_scale", ":shims"])
"""
_OLD_FILES = [
  "_src/old/__init__.py",
  "_src/old/ledger.py",
  "_src/low/shims.py",
  "_src/low/shims_test.py",
  "flat.py",
]


def _add_stamp(text):
  """Marks a text as imported, in the way that release 0.1.0 did."""
  checksum = hashlib.sha256(text.encode()).hexdigest()[:16]
  stamp = "# Imported from tf-headroom; make changes there. Checksum: "
  return f"{text}{stamp}{checksum}\n"


def _write(root, files):
  """Appends each text to its file below `root`."""
  for name, text in files.items():
    (root / name).parent.mkdir(parents=True, exist_ok=True)
    with open(root / name, "ab") as file:
      file.write(text.encode())


class _EvaluatedBuild(dict):
  """Evaluates a BUILD file, and keeps each target's macro and attributes."""

  def __init__(self, path):
    self.targets = {}
    exec(path.read_text(), {}, self)

  def __missing__(self, macro):
    def call(*_, name=None, **attributes):
      if name:
        assert name not in self.targets, name
        self.targets[name] = {"macro": macro, **attributes}

    return call


class SourceTreeTest(unittest.TestCase):
  def setUp(self):
    temporary = pathlib.Path(tempfile.mkdtemp())
    self.addCleanup(shutil.rmtree, temporary)
    self.root, self.tools = temporary / "a fork", temporary / "project/tools"
    self.folder, self.library = self.root / _FOLDER, self.tools.parent / _FOLDER
    shutil.copytree(lib.TOOLS / "fork", self.tools / "fork")
    shutil.copy(lib.TOOLS / "import_into_fork", self.tools)
    _write(self.library, _LIBRARY)

  def _make_fork(self, layout, **more):
    _write(self.root, {**_SOURCES, **layout})
    _write(self.folder, {f"{name}.py": text for name, text in more.items()})
    self._run_git("init")
    self._commit()

  def _run_git(self, *arguments):
    identity = "-c", "user.name=Test", "-c", "user.email=test@example.com"
    environment = {"PATH": os.environ["PATH"], "HOME": str(self.root)}
    subprocess.run(
      ["git", *identity, *arguments],
      cwd=self.root,
      env=environment,
      capture_output=True,
      check=True,
    )

  def _commit(self):
    self._run_git("add", ".")
    self._run_git("commit", "-m", "Change")

  def _import(self, *options):
    return lib.run_tool(self.root, *options, tools=self.tools)

  def _list_files(self):
    paths = lib.read_files(self.folder)
    return {path.relative_to(self.folder).as_posix() for path in paths}

  def _assert_refused(self, reason):
    before = lib.read_files(self.root)
    printed = lib.run_tool(self.root, tools=self.tools, succeeds=False)
    self.assertRegex(printed, reason)
    self.assertEqual(lib.read_files(self.root), before)

  def test_a_tree_with_a_package_per_folder(self):
    self._make_fork(_LAYOUT_2_X)
    self.assertIn(
      "stay out: _src/testing/package_testlib.py, package_test.py, "
      "integration/whole_test.py.",
      self._import(),
    )
    targets = _EvaluatedBuild(self.folder / "BUILD").targets
    self.assertEqual(
      targets["loss_scale"],
      {
        "macro": "lib",
        "srcs": ["loss_scale.py"],
        "visibility": ["//visibility:public"],
        "deps": [
          ":src_low",
          "//tensorflow/python/training:optimizer",
          "//tensorflow/python/util:tf_export",
          "@six_archive//:six",
        ],
      },
    )
    self.assertEqual(
      targets["src_low"]["deps"],
      [
        "//tensorflow/python/framework:ops",
        "//tensorflow/python/ops:cond",
        "//tensorflow/python/ops:logging_ops",
      ],
    )
    self.assertEqual(targets["loss_scale_test"]["macro"], "test")
    self.assertIn(
      "//tensorflow:tensorflow_py", targets["loss_scale_test"]["deps"]
    )
    gpu_test = targets["window_test"]
    self.assertEqual(
      [gpu_test[key] for key in ("macro", "shard_count", "tags", "deps")],
      ["gpu", 2, ["a"], [":window"]],
    )
    self.assertEqual(
      targets["offload"], {"macro": "lib", "srcs": ["offload.py"]}
    )
    self.assertEqual(
      targets["scale_lib"]["actual"], _LABEL_PREFIX + "loss_scale"
    )
    self.assertEqual(
      targets["tf_headroom"]["deps"], [":loss_scale", ":src_low", ":window"]
    )
    self.assertEqual(
      targets["tf_headroom"]["srcs"],
      ["_src/__init__.py", "_src/low/__init__.py"],
    )
    self.assertEqual(
      targets["src_low_shims_test"],
      {
        "macro": "test",
        "srcs": ["_src/low/shims_test.py"],
        "deps": [":src_low", ":src_testing_helper", ":window"],
      },
    )
    self.assertTrue(targets["src_testing_helper"]["testonly"])
    self.assertIn(b':tf_headroom",\r\n', (self.root / _WHEEL).read_bytes())

  def test_a_tree_with_one_package(self):
    self._make_fork(_LAYOUT_1_15)
    self._import()
    outer = _EvaluatedBuild(self.root / "tensorflow/python/BUILD").targets
    self.assertEqual(
      outer["loss_scale"],
      {"macro": "alias", "actual": _LABEL_PREFIX + "loss_scale"},
    )
    self.assertEqual(outer["training_lib"]["deps"], [":loss_scale"])
    self.assertNotIn("loss_scale_test", outer)
    build = (self.folder / "BUILD").read_text()
    self.assertIn('load("//tensorflow:tensorflow.bzl", "cuda_py_test")', build)
    targets = _EvaluatedBuild(self.folder / "BUILD").targets
    self.assertEqual(  # Not training_lib, which would be a cycle.
      targets["loss_scale"]["deps"],
      [":src_low", "//tensorflow/python:util", "@six_archive//:six"],
    )
    self.assertEqual(
      targets["window"]["deps"], ["//tensorflow/python:training_lib"]
    )
    self.assertEqual(targets["window"]["srcs_version"], "PY2AND3")
    self.assertEqual(targets["window_test"]["additional_deps"], [":window"])
    self.assertIn(
      _LABEL_PREFIX + "tf_headroom", (self.root / _WHEEL).read_text()
    )
    self.assertIn("Already up to date", self._import())

  def test_copies_files_with_exports_and_absolute_test_imports(self):
    self._make_fork(_LAYOUT_2_X)
    self._import()
    self.assertEqual(
      set(_LIBRARY) - self._list_files(),
      {
        "__init__.py",
        "package_test.py",
        "_src/testing/package_testlib.py",
        "integration/__init__.py",
        "integration/whole_test.py",
      },
    )
    texts = {path.stem: path.read_text() for path in self.folder.rglob("*.py")}
    self.assertTrue(texts["loss_scale"].startswith(_LIBRARY["loss_scale.py"]))
    self.assertIn(
      "\ntf_export('new.Name', v1=['old.Name'])(LossScale)\n",
      texts["loss_scale"],
    )
    package = _FOLDER.replace("/", ".")
    self.assertIn(f"from {package} import loss_scale", texts["loss_scale_test"])
    self.assertIn(f"from {package}.window import X", texts["window_test"])
    self.assertIn(
      f"from {package}._src.low import shims\n"
      f"from {package}._src.testing.helper import X\n"
      f"from {package} import window\n",
      texts["shims_test"],
    )

  def test_an_update_removes_the_files_and_targets_of_the_last_release(self):
    for layout in _LAYOUT_2_X, _LAYOUT_1_15:
      shutil.rmtree(self.root, ignore_errors=True)
      _write(self.root, {**_SOURCES, **layout})
      _write(self.folder, dict.fromkeys(_OLD_FILES, _add_stamp("")))
      (self.folder / "BUILD").write_text(
        'lib(name = "offload")\n' + _add_stamp(_OLD_SECTION)
      )
      self._import()
      self.assertLess(self._list_files(), set(_LIBRARY))
      self.assertFalse((self.folder / "_src/old").exists())
      targets = _EvaluatedBuild(self.folder / "BUILD").targets
      self.assertFalse(targets.keys() & {"ledger", "shims", "shims_test"})
      self.assertLess({"offload", "src_low_shims_test"}, targets.keys())
      self.assertEqual(targets["src_low"]["srcs"], ["_src/low/shims.py"])
      self.assertIn("Already up to date", self._import())

  def test_a_folders_library_makes_no_cycle_with_tensorflow(self):
    # The optimizers depend on :loss_scale, which needs one file of _src/low.
    # Another file of that folder, which only user.py needs, imports them.
    files = {
      "_src/low/deep/shims.py": (
        "from tensorflow.python.training import optimizer\n"
      ),
      "user.py": "from ._src.low.deep import shims\n",
    }
    _write(self.library, files)
    training = _VISIBLE_PACKAGE + (
      'py_library(name = "optimizer", srcs = ["optimizer.py"], '
      f'deps = ["{_LABEL_PREFIX}loss_scale"])\n'
    )
    layout_2_x = {**_LAYOUT_2_X, "tensorflow/python/training/BUILD": training}
    for layout, optimizers in [
      (layout_2_x, "//tensorflow/python/training:optimizer"),
      (_LAYOUT_1_15, "//tensorflow/python:training_lib"),
    ]:
      shutil.rmtree(self.root, ignore_errors=True)
      _write(self.root, {**_SOURCES, **layout})
      self._import()
      build = self.folder / "BUILD"
      targets = _EvaluatedBuild(build).targets
      self.assertEqual(
        targets["src_low"]["srcs"],
        ["_src/low/deep/shims.py", "_src/low/shims.py"],
      )
      self.assertNotIn(optimizers, targets["src_low"]["deps"])
      self.assertNotIn(optimizers, targets["loss_scale"]["deps"])
      self.assertIn(f"# {optimizers} is omitted", build.read_text())
      self.assertEqual(targets["user"]["deps"], [":src_low", optimizers])
      self.assertIn("Already up to date", self._import())

  def test_dry_run_and_second_run_change_nothing(self):
    self._make_fork(_LAYOUT_2_X)
    before = lib.read_files(self.root)
    planned = self._import("--dry-run").splitlines()
    self.assertEqual(lib.read_files(self.root), before)
    self.assertEqual(self._import().splitlines()[:-1], planned[:-1])
    after = lib.read_files(self.root)
    self.assertIn("Already up to date", self._import())
    self.assertEqual(lib.read_files(self.root), after)

  def test_an_update_keeps_exports_and_later_targets(self):
    self._make_fork(_LAYOUT_1_15)
    _write(self.library, {"old.py": "", "_src/gone/older.py": ""})
    self._import()
    _write(self.folder, {"BUILD": 'py_library(name = "later")\n'})
    _write(self.library, {"loss_scale.py": "NEW = 1\n"})
    (self.library / "old.py").unlink()
    shutil.rmtree(self.library / "_src/gone")
    self._import()
    self.assertFalse((self.folder / "old.py").exists())
    self.assertFalse((self.folder / "_src/gone").exists())
    self.assertRegex(
      (self.folder / "loss_scale.py").read_text(), r"(?s)NEW = 1.*old\.Name"
    )
    targets = _EvaluatedBuild(self.folder / "BUILD").targets
    self.assertEqual(("later" in targets, "old" in targets), (True, False))

  def test_uncommitted_edits_are_refused(self):
    self._make_fork(_LAYOUT_1_15)
    for name in (f"{_FOLDER}/loss_scale.py", "tensorflow/python/BUILD", _WHEEL):
      _write(self.root, {name: "# Edited.\n"})
      self._assert_refused(f"uncommitted edits: {name}")
      self._commit()
    _write(self.root, {"tensorflow/python/framework/ops.py": "# Unrelated.\n"})
    self._import()

  def test_edits_to_an_import_are_refused_even_if_committed(self):
    self._make_fork(_LAYOUT_2_X)
    self._import()
    build = self.folder / "BUILD"
    build.write_text(build.read_text().replace(":src_low", ":other"))
    for name in "window.py", "_src/low/shims.py":
      _write(self.folder, {name: "# Edited.\n"})
    self._commit()
    self._assert_refused(
      "edited after the last import: .*shims.py, .*window.py, .*BUILD"
    )

  def test_the_forks_own_subfolders_are_not_lost(self):
    self._make_fork(_LAYOUT_1_15)
    for name, reason in [
      ("_src", "_src stands where a folder must go"),
      ("_src/low/shims.py", "shims.py is the fork's own"),
      ("_src/BUILD", "_src is a package of the fork's own"),
      ("theirs/offload.py", "offload.py would drop out of the build"),
    ]:
      _write(self.folder, {name: ""})
      self._assert_refused(reason)
      (self.folder / name).unlink()
    _write(self.folder, {"theirs/offload.py": "", "theirs/BUILD": ""})
    self._import()
    self.assertIn("theirs/offload.py", self._list_files())

  def test_the_forks_own_work_is_not_lost(self):
    self._make_fork(_LAYOUT_1_15, window="")
    self._assert_refused("window.py is the fork's own")
    (self.folder / "window.py").rename(self.folder / "offload.py")
    self._assert_refused("offload.py would drop out of the build")
    (self.folder / "offload.py").unlink()
    _write(self.folder, {"loss_scale.py": "def extra(): pass\n"})
    self._commit()
    self._assert_refused("defines extra, which")

  def test_a_target_name_that_is_taken_is_refused(self):
    self._make_fork(_LAYOUT_2_X)
    _write(self.folder, {"BUILD": 'lib(name = "window")\n'})
    self._assert_refused("a target of its own named window")

  def test_unsupported_trees_are_refused(self):
    self._assert_refused("is not TensorFlow")
    self._make_fork(_LAYOUT_2_X)
    self.assertIn(
      "is not TensorFlow", lib.run_tool(self.tools.parent, succeeds=False)
    )
    (self.folder / "BUILD").write_text("")
    self._assert_refused("lacks one of the targets")
    (self.folder / "BUILD").write_text("lib(")
    self._assert_refused("BUILD cannot be parsed")
    (self.root / "tensorflow/python/training/optimizer.py").unlink()
    self._assert_refused("needs tensorflow.python.training.optimizer")

  def test_a_link_to_another_tree_is_not_followed(self):
    self._make_fork(_LAYOUT_2_X)
    self.folder.rename(self.root.parent / "elsewhere")
    self.folder.symlink_to(self.root.parent / "elsewhere")
    self._assert_refused("leads out of")

  def test_a_subfolder_that_is_a_link_is_not_followed(self):
    self._make_fork(_LAYOUT_2_X)
    (self.folder / "_src").symlink_to(self.tools)
    self._assert_refused("_src leads out of")

  def test_notes_a_missing_history_and_wheel_target(self):
    _write(self.root, {**_SOURCES, **_LAYOUT_2_X, _WHEEL: ""})
    printed = self._import()
    self.assertIn("no git history", printed)
    self.assertIn("To put the whole library into the wheel", printed)


if __name__ == "__main__":
  unittest.main()
