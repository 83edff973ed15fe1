"""Pins the public names and signatures, and runs their docstrings' examples.

A line in api.txt is a promise. Add lines; change one only by adding arguments
that have defaults.
"""

import doctest
import importlib
import inspect
import os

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

  @parameterized.parameters(sorted(NAMES))
  def test_docstring_example(self, name):
    scope = {"tf": tf, "hr": hr, "np": np}
    test = doctest.DocTestParser().get_doctest(
      NAMES[name].__doc__, scope, name, name, 0
    )
    self.assertNotEmpty(test.examples)
    report = []
    with tf.Graph().as_default():
      failed, _ = doctest.DocTestRunner().run(test, out=report.append)
    self.assertEqual(failed, 0, "".join(report))


if __name__ == "__main__":
  absltest.main()
