"""Installs the package outside the checkout, and runs the README's example."""

import os
import pathlib
import re
import shutil
import subprocess
import sys
import zipfile

from absl.testing import absltest

# resolve() follows Bazel's links to the whole checkout.
CHECKOUT = pathlib.Path(__file__).resolve().parents[1]
LIBRARY = "tensorflow/python/training/experimental"
TEST_ONLY_PATH = re.compile(r"^(_src/testing|integration)/|_test(lib)?\.py$")
PIP = [sys.executable, "-m", "pip"]
OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir"]


def list_files(folder):
  return {path.relative_to(folder).as_posix() for path in folder.rglob("*.py")}


class WheelTest(absltest.TestCase):
  def setUp(self):
    super().setUp()
    self.folder = pathlib.Path(self.create_tempdir().full_path)
    self.source, self.target = self.folder / "source", self.folder / "target"
    listing = "git", "ls-files", "--cached", "--others", "--exclude-standard"
    for name in self.run_command(*listing, cwd=CHECKOUT).stdout.splitlines():
      if (CHECKOUT / name).is_file():
        (self.source / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(CHECKOUT / name, self.source / name)

  def run_command(self, *command, cwd=None, succeeds=True):
    result = subprocess.run(
      list(map(str, command)),
      cwd=cwd or self.folder,
      env={**os.environ, "PYTHONPATH": str(self.target)},
      capture_output=True,
      text=True,
      timeout=300,
    )
    self.assertEqual(result.returncode == 0, succeeds, result.stderr[-4000:])
    return result

  def install_and_run(self, requirement):
    self.run_command(
      *PIP, "install", *OFFLINE, "--target", self.target, requirement
    )
    expected = {
      name
      for name in list_files(self.source / LIBRARY)
      if not TEST_ONLY_PATH.search(name)
    }
    self.assertTrue(any(name.startswith("_src/") for name in expected))
    self.assertEqual(list_files(self.target / "tf_headroom"), expected)
    readme = (CHECKOUT / "README.md").read_text("utf-8")
    blocks = re.findall(r"```python\n(.*?)```", readme, re.S)
    (example,) = (code for code in blocks if "tf.Session" in code)
    output = self.run_command(
      sys.executable, "-c", example + "print(hr.__file__)"
    ).stdout
    self.assertIn(str(self.target), output)
    self.assertIn("[2.0, -3.0] 100", output)

  def test_installs_from_a_wheel(self):
    self.run_command(*PIP, "wheel", *OFFLINE, self.source)
    (wheel,) = self.folder.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
      names = archive.namelist()
    self.assertIn("tf_headroom/py.typed", names)
    self.assertTrue(any(name.endswith("/LICENSE") for name in names))
    for name in names:
      self.assertRegex(
        name, r"^tf_headroom((/\w+)+\.(py|typed)$|-.*\.dist-info/)"
      )
      self.assertNotIn("_test", name)
    self.install_and_run(wheel)

    # -S hides site-packages, and so TensorFlow.
    bare = self.run_command(
      sys.executable, "-S", "-c", "import tf_headroom", succeeds=False
    )
    self.assertRegex(
      bare.stderr, r"ImportError.*\[tensorflow\].*\[tensorflow-cpu\]"
    )

  def test_an_old_tensorflow_is_refused_in_either_import_order(self):
    # Like TensorFlow 1.14, this stand-in is a module that has no spec.
    (self.folder / "tensorflow.py").write_text(
      "__version__, __spec__ = '1.14.0', None"
    )
    (self.folder / "tf_headroom").symlink_to(self.source / LIBRARY)
    for names in "tf_headroom", "tensorflow, tf_headroom":
      run = self.run_command(
        sys.executable, "-c", f"import {names}", succeeds=False
      )
      self.assertEqual(run.stderr.count("Traceback"), 1)
      self.assertEndsWith(run.stderr, "1.15.5 or later, and this is 1.14.0.\n")

  def test_installs_from_a_git_url(self):
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for command in ["init"], ["add", "."], ["commit", "-m", "Test"]:
      self.run_command(*git, *command, cwd=self.source)
    self.install_and_run(f"git+{self.source.as_uri()}")


if __name__ == "__main__":
  absltest.main()
