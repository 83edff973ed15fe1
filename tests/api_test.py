"""Pins the public names and signatures, and runs their docstrings' examples.

api.txt makes a change of the public surface show in review. One that breaks a
program needs an upgrade step in CHANGELOG.md.
"""

import doctest
import importlib
import inspect
import os
import subprocess
import sys

from absl.testing import absltest, parameterized
import numpy as np
import tensorflow.compat.v1 as tf

import tf_headroom as hr

MODULES = [
  "accumulating_optimizer",
  "loss_scale",
  "loss_scale_optimizer",
  "loss_scaling_gradient_tape",
  "mixed_precision",
  "mixed_precision_global_state",
]
NAMES = {name: getattr(hr, name) for name in hr.__all__ if name not in MODULES}
NAMES["loss_scale.get"] = hr.loss_scale.get
KERAS = NAMES.pop("keras").__all__


def is_ours(value):
  value = inspect.unwrap(getattr(value, "fget", value))
  return str(getattr(value, "__module__", "")).startswith("tf_headroom")


def describe(name, value):
  """Lines for a function, or for a class and the members that we define."""
  if isinstance(value, property):
    yield name
  elif inspect.isclass(value):
    for key, member in inspect.getmembers(value):
      if (key[0] != "_" or key in ("__init__", "__call__")) and is_ours(member):
        yield from describe(f"{name}.{key}", member)
  else:
    parameters = inspect.signature(value).parameters.values()
    bare = [p.replace(annotation=p.empty) for p in parameters]
    yield f"{name}{inspect.Signature(bare)}"


def surface():
  found = {name: getattr(hr, name) for name in NAMES if "." not in name}
  found.update((f"keras.{name}", getattr(hr.keras, name)) for name in KERAS)
  for module in MODULES:
    for name, value in vars(
      importlib.import_module("tf_headroom." + module)
    ).items():
      is_inner = "._src." in str(getattr(value, "__module__", ""))
      if name[0] != "_" and callable(value) and is_ours(value) and not is_inner:
        found[name if name in found else f"{module}.{name}"] = value
  return sorted(line for item in found.items() for line in describe(*item))


class ApiTest(parameterized.TestCase):
  def test_the_public_surface(self):
    with open(os.path.join(os.path.dirname(__file__), "api.txt")) as pinned:
      self.assertSequenceEqual(surface(), pinned.read().splitlines())

  def test_our_saver_has_the_stock_signature(self):
    self.assertIs(hr.Saver.__init__, tf.train.Saver.__init__)

  def assertExampleRuns(self, name, value, **scope):
    test = doctest.DocTestParser().get_doctest(
      value.__doc__, dict(scope, hr=hr, np=np), name, name, 0
    )
    self.assertNotEmpty(test.examples)
    report = []
    failed, _ = doctest.DocTestRunner().run(test, out=report.append)
    self.assertEqual(failed, 0, "".join(report))

  @parameterized.parameters(sorted(NAMES))
  def test_docstring_example(self, name):
    with tf.Graph().as_default():
      self.assertExampleRuns(name, NAMES[name], tf=tf)

  @parameterized.parameters(KERAS)
  def test_keras_docstring_example(self, name):
    if tuple(map(int, tf.__version__.split(".")[:2])) < (2, 15):
      self.skipTest("hr.keras needs Keras 2.15 or later.")
    keras = importlib.import_module("keras")
    self.assertExampleRuns(name, getattr(hr.keras, name), tf=tf, keras=keras)

  def test_importing_us_imports_no_keras(self):
    program = """
import sys, tensorflow
before = set(sys.modules)
import tf_headroom as hr
from tf_headroom.keras import enable_microbatching
assert enable_microbatching is hr.keras.enable_microbatching
added = {name.split(".")[0] for name in set(sys.modules) - before}
print(sorted(added & {"keras", "tf_keras", "tf_headroom"}))"""
    printed = subprocess.check_output(
      [sys.executable, "-c", program], text=True
    )
    self.assertEqual(printed.strip(), "['tf_headroom']")


if __name__ == "__main__":
  absltest.main()
