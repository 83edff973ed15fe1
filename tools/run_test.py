"""Runs a test file with the library importable as `tf_headroom`.

    python tools/run_test.py PATH_TO_TEST [TestClass.test_name ...]

Under Bazel the library's folder holds only the files that the target declares,
so a missing `deps` entry is an ImportError, in child processes too.
"""

import os
import pathlib
import runpy
import sys
import tempfile

_LIBRARY = "tensorflow/python/training/experimental"


def _link_package(library: pathlib.Path, package: pathlib.Path) -> None:
  """Makes the folder `package`, with links to the library's files."""
  package.mkdir()
  for source in library.glob("*"):
    (package / source.name).symlink_to(source)
  if not (package / "__init__.py").exists():
    (package / "__init__.py").touch()


def _require_gpu() -> None:
  import tensorflow as tf

  if not tf.config.experimental.list_physical_devices("GPU"):
    sys.exit("This is a GPU test, and TensorFlow finds no GPU.")


def main() -> None:
  # Path.resolve() would follow Bazel's links back to the whole checkout.
  tools = pathlib.Path(os.path.abspath(__file__)).parent
  library = tools.parent / _LIBRARY
  quick_start = tools / "quick_start.py"
  runpy.run_path(str(quick_start))
  test = pathlib.Path(os.path.abspath(sys.argv.pop(1)))
  os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
  if os.environ.get("TF_HEADROOM_REQUIRE_GPU"):
    _require_gpu()
  with tempfile.TemporaryDirectory() as path:
    _link_package(library, pathlib.Path(path, "tf_headroom"))
    pathlib.Path(path, "sitecustomize.py").symlink_to(quick_start)
    pathlib.Path(path, "examples").symlink_to(tools.parent / "examples")
    sys.path[0] = path
    paths = filter(None, [path, os.environ.get("PYTHONPATH")])
    os.environ["PYTHONPATH"] = os.pathsep.join(paths)
    if library in test.parents:
      below = test.relative_to(library).with_suffix("")
      name = ".".join(("tf_headroom", *below.parts))
      runpy.run_module(name, run_name="__main__", alter_sys=True)
    else:
      sys.path.insert(1, str(test.parent))
      runpy.run_path(str(test), run_name="__main__")


if __name__ == "__main__":
  main()
