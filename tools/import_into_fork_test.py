"""Tests the import into a copy of the installed TensorFlow."""

import ast
import importlib.util
import os
import pathlib
import re
import shutil
import subprocess
import sys
import tempfile
import unittest

import fork_testlib as lib

_LIBRARY = lib.TOOLS.parent / "tensorflow/python/training/experimental"
# A program that runs in the fork. Its arguments are the fork's folder and the
# names of the modules that must have been imported there.
_USE_THE_FORK = """
import importlib
import sys
import tensorflow
import tensorflow.compat.v1 as tf
from tensorflow.python.training import experimental

def load_imported(name):
  module = importlib.import_module(experimental.__name__ + "." + name)
  assert module.__file__.startswith(sys.argv[1]), module.__file__
  assert "Imported from tf-headroom" in open(module.__file__).read(), name
  return module

for name in sys.argv[2:]:
  load_imported(name)
for name in load_imported("headroom").__all__:
  value = getattr(load_imported("headroom"), name)
  home = getattr(value, "__module__", None) or value.__name__
  assert home.startswith(experimental.__name__), (name, home)
  print("public", name)
assert "tf_headroom" not in sys.modules

for name in ("LossScale", "FixedLossScale", "DynamicLossScale"):
  public = getattr(tf.train.experimental, name)
  assert public is getattr(load_imported("loss_scale"), name)
scaling = load_imported("loss_scale_optimizer").MixedPrecisionLossScaleOptimizer
assert tf.train.experimental.MixedPrecisionLossScaleOptimizer is scaling
on_1_15 = tf.__version__.startswith("1.")
api = tf.train.experimental if on_1_15 else tf.mixed_precision
assert api.DynamicLossScale is load_imported("loss_scale").DynamicLossScale
assert api.DynamicLossScale._tf_api_names_v1

with tf.Graph().as_default():
  tf.Session().close()
  flags = load_imported("mixed_precision_global_state")
  assert flags.non_mixed_precision_session_created()
  opt = load_imported("headroom").AccumulatingOptimizer(
    tf.train.GradientDescentOptimizer(1.0), steps=2
  )
  opt = api.enable_mixed_precision_graph_rewrite(opt)
  weight, gradient = tf.Variable(0.0), tf.placeholder(tf.float32, [])
  train = opt.minimize(weight * gradient)
  with tf.Session() as session:
    assert session._config.graph_options.rewrite_options.auto_mixed_precision
    session.run(tf.global_variables_initializer())
    for value in (1, 4, 2, 7):
      session.run(train, {gradient: value})
    print("weight", session.run(weight), session.run(opt.counters.loss_scale))

tensorflow.keras.layers.Dense(2)
has_keras_3 = importlib.util.find_spec("tf_keras") is not None
keras = importlib.import_module("tf_keras") if has_keras_3 else tensorflow.keras
sgd = (keras.optimizers if on_1_15 else keras.optimizers.legacy).SGD()
print("keras", type(api.enable_mixed_precision_graph_rewrite(sgd)).__name__)
api.disable_mixed_precision_graph_rewrite()
if on_1_15:
  keras.mixed_precision.experimental.set_policy("infer_float32_vars")
else:
  keras.mixed_precision.set_global_policy("mixed_float16")
try:
  api.enable_mixed_precision_graph_rewrite(tf.train.AdamOptimizer())
except ValueError as error:
  print(error)
"""


def _mirror_with_links(original, copy, real):
  """Fills `copy` with links to the entries of `original`.

  The folder `real` and its parents are made as real folders instead, so that
  the importer can write there without changing the installed TensorFlow.
  """
  copy.mkdir()
  for entry in original.iterdir():
    if entry == real or entry in real.parents:
      _mirror_with_links(entry, copy / entry.name, real)
    elif (original, entry.name) != (real, "__pycache__"):
      (copy / entry.name).symlink_to(entry)


def _list_files(folder):
  return {path.relative_to(folder) for path in folder.rglob("*.py")}


def _read_public_names():
  text = (_LIBRARY / "headroom.py").read_text("utf-8")
  return ast.literal_eval(re.search(r"__all__ = (\[.*?\])", text, re.S)[1])


class InstalledCopyTest(unittest.TestCase):
  def setUp(self):
    self.root = pathlib.Path(tempfile.mkdtemp())
    self.addCleanup(shutil.rmtree, self.root)
    origin = importlib.util.find_spec("tensorflow").origin
    site = pathlib.Path(origin).parents[1]
    packages = [site / "tensorflow", *site.glob("tensorflow_core")]
    self.original = packages[-1] / "python/training/experimental"
    self.folder = self.root / self.original.relative_to(site)
    for package in packages:
      _mirror_with_links(package, self.root / package.name, self.original)

  def _run_python(self, *arguments):
    environment = dict(os.environ)
    paths = filter(None, [str(self.root), os.environ.get("PYTHONPATH")])
    environment["PYTHONPATH"] = os.pathsep.join(paths)
    environment["PYTHONDONTWRITEBYTECODE"] = "1"  # Most caches are links.
    run = subprocess.run(
      [sys.executable, *map(str, arguments)],
      cwd=self.root,
      env=environment,
      capture_output=True,
      text=True,
    )
    self.assertEqual(run.returncode, 0, run.stderr)
    return run.stdout

  def test_tensorflow_and_keras_work_with_the_imported_modules(self):
    installed = lib.read_files(self.original)
    printed = lib.run_tool(self.root)
    self.assertIn("no git history, so local edits", printed)
    self.assertEqual(lib.read_files(self.original), installed)
    self.assertEqual((self.folder / "__init__.py").read_text(), "")
    self.assertFalse((self.folder / "BUILD").exists())

    note = "".join(re.findall("stay out:.*", printed))
    left_out = set(map(pathlib.Path, re.findall(r"[\w/]+\.py", note)))
    files = _list_files(_LIBRARY) - left_out
    files = {path for path in files if path.stem != "__init__"}
    files |= {above / "__init__.py" for path in files for above in path.parents}
    self.assertEqual(files - _list_files(self.folder), set())
    modules = [
      ".".join(path.with_suffix("").parts)
      for path in sorted(files)
      if not path.stem.endswith(("_test", "_testlib", "__init__"))
    ]
    self.assertTrue(any(name.startswith("_src.") for name in modules))

    printed = self._run_python("-c", _USE_THE_FORK, self.root, *modules)
    self.assertEqual(
      re.findall("^public (.*)", printed, re.M), _read_public_names()
    )
    self.assertIn("weight -7.0 32768.0", printed)
    self.assertIn("keras LossScaleOptimizer", printed)
    self.assertIn("graph rewrite cannot be enabled", printed)
    self._run_python(self.folder / "mixed_precision_test.py")
    nested_tests = sorted(self.folder.glob("_src/**/*_test.py"))
    self._run_python(min(nested_tests, key=os.path.getsize))  # To be quick.
    self.assertIn("Already up to date", lib.run_tool(self.root))


if __name__ == "__main__":
  unittest.main()
