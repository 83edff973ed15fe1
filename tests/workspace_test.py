"""Builds the workspace of docs/bazel.md, with Bazel and without downloads."""

import os
import pathlib
import re
import shutil
import subprocess
import sys
import tempfile

from absl.testing import absltest

# resolve() follows Bazel's links to the whole checkout.
CHECKOUT = pathlib.Path(__file__).resolve().parents[1]
PACKAGE = "tensorflow/python/training/experimental"
LIBRARY = f"@tf_headroom//{PACKAGE}"
# A folder of _src that the public module `clipping` imports from.
PRIVATE_FOLDER = re.search(
  r"^from \._src\.(\w+)",
  (CHECKOUT / PACKAGE / "clipping.py").read_text("utf-8"),
  re.M,
)[1]
# The test adds these files to the workspace that the page shows.
MORE_FILES = {
  "more/BUILD": f"""
load("@tf_headroom//tensorflow:tensorflow.bzl", "py_library", "py_test")
load(":plain.bzl", "plain_test")
WHOLE = "{LIBRARY}:tf_headroom"
py_library(name = "model", srcs = ["model.py"], deps = [WHOLE])
py_test(name = "model_test", srcs = ["model_test.py"], deps = [":model"])
py_library(name = "internal", deps = ["{LIBRARY}:src_{PRIVATE_FOLDER}"])
plain_test(name = "part_test", src = "part.py", dep = "{LIBRARY}:clipping")
plain_test(name = "whole_test", src = "model.py", dep = ":model")
""",
  # This rule stands in for Bazel's own py_test, which needs downloads. It uses
  # only the runfiles and PyInfo, and none of this project's tools.
  "more/plain.bzl": """
load("@host_python//:defs.bzl", "PYTHON")
def _impl(ctx):
    imports = ctx.attr.dep[PyInfo].imports.to_list()
    ctx.actions.write(ctx.outputs.executable, "PYTHONPATH=%s exec '%s' %s" % (
        ":".join(["$TEST_SRCDIR/" + folder for folder in imports]),
        PYTHON,
        ctx.file.src.short_path,
    ))
    inherited = ctx.attr.dep[DefaultInfo].default_runfiles
    return DefaultInfo(runfiles = ctx.runfiles([ctx.file.src]).merge(inherited))
plain_test = rule(_impl, test = True, attrs = {
    "src": attr.label(allow_single_file = True),
    "dep": attr.label(providers = [PyInfo]),
})
""",
  "more/model.py": """
import sys
import tf_headroom as hr
assert not hr.__file__.startswith(sys.prefix), "This is an installed copy."
assert hr.Saver.__module__ == "tf_headroom.saver"
""",
  "more/model_test.py": """
from more import model
assert "Saver" in model.hr.__all__
""",
  "more/part.py": f"""
from importlib.util import find_spec
assert find_spec("tf_headroom.clipping")
assert find_spec("tf_headroom._src.{PRIVATE_FOLDER}")
assert not find_spec("tf_headroom.saver")
""",
}


class WorkspaceTest(absltest.TestCase):
  @classmethod
  def setUpClass(cls):
    super().setUpClass()
    cls.folder = pathlib.Path(tempfile.mkdtemp())
    cls.root = cls.folder / "consumer"
    (cls.folder / "tf-headroom").symlink_to(CHECKOUT)
    page = (CHECKOUT / "docs/bazel.md").read_text("utf-8")
    shown = re.findall(r"^`([\w.]+)`:\n\n```\w+\n(.*?)^```", page, re.S | re.M)
    for name, text in [*shown, *MORE_FILES.items()]:
      (cls.root / name).parent.mkdir(parents=True, exist_ok=True)
      (cls.root / name).write_text(text)

  @classmethod
  def tearDownClass(cls):
    cls.run_bazel("clean", "--expunge")  # This also stops the Bazel server.
    shutil.rmtree(cls.folder)
    super().tearDownClass()

  @classmethod
  def run_bazel(cls, command, *arguments):
    installed = CHECKOUT / ".tools/bin/bazel"
    return subprocess.run(
      [
        str(installed) if installed.exists() else "bazel",
        f"--output_user_root={cls.folder / 'outputs'}",
        "--host_jvm_args=-XX:TieredStopAtLevel=1",  # For a faster start.
        "--max_idle_secs=60",
        "--nohome_rc",
        command,
        "--experimental_repository_disable_download",
        *arguments,
      ],
      cwd=cls.root,
      env={
        "HOME": str(cls.folder),
        "PATH": os.environ["PATH"],
        "PYTHON_BIN_PATH": sys.executable,
      },
      stdout=subprocess.PIPE,
      stderr=subprocess.STDOUT,
      text=True,
      timeout=280,
    )

  def assert_passes(self, *targets):
    # The sandbox hides the real /tmp, where this Python may be installed.
    options = ["--test_output=errors", "--sandbox_add_mount_pair=/tmp"]
    if "MPLCONFIGDIR" in os.environ:  # See .bazelrc.
      options.append(f"--test_env=MPLCONFIGDIR={os.environ['MPLCONFIGDIR']}")
    run = self.run_bazel("test", *options, *targets)
    self.assertEqual(run.returncode, 0, run.stdout)
    for target in targets:
      self.assertRegex(run.stdout, f"{target} +PASSED")

  def test_the_manuals_workspace_trains(self):
    self.assert_passes("//:train_test")

  def test_a_users_library_gets_the_whole_package(self):
    self.assert_passes("//more:model_test")

  def test_another_rule_needs_only_py_info(self):
    self.assert_passes("//more:part_test", "//more:whole_test")

  def test_the_internals_are_not_visible(self):
    run = self.run_bazel("build", "//more:internal")
    self.assertNotEqual(run.returncode, 0)
    self.assertRegex(run.stdout, f":src_{PRIVATE_FOLDER}' is not visible")


if __name__ == "__main__":
  absltest.main()
