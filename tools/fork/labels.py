"""Finds the label under which a source tree offers a Python module."""

import posixpath
from typing import Callable, Dict, Iterable, List, Optional, Set

from . import starlark, trees

_THIRD_PARTY = {
  "absl.app": "@absl_py//absl:app",
  "absl.flags": "@absl_py//absl/flags",
  "absl.logging": "@absl_py//absl/logging",
  "absl.testing.absltest": "@absl_py//absl/testing:absltest",
  "absl.testing.flagsaver": "@absl_py//absl/testing:flagsaver",
  "absl.testing.parameterized": "@absl_py//absl/testing:parameterized",
  "numpy": "//third_party/py/numpy",
  "six": "@six_archive//:six",
}
# The entries of a `visibility` that let the library's package in.
_ADMITTING = {
  "//visibility:public",
  "//tensorflow:internal",
  "//tensorflow:__subpackages__",
  "//tensorflow/python:__subpackages__",
  "//tensorflow/python/training:__subpackages__",
  f"//{trees.PACKAGE}:__subpackages__",
  f"//{trees.PACKAGE}:__pkg__",
}


def is_inner(module: str) -> bool:
  """Whether this dotted name is one of TensorFlow's own source modules."""
  return module.startswith(("tensorflow.python.", "tensorflow.core."))


def installed(module: str) -> Optional[str]:
  """The label for an installed package's module, or a name in it, if any."""
  if module.partition(".")[0] == "tensorflow":
    return "//tensorflow:tensorflow_py"
  while module and module not in _THIRD_PARTY:
    module = module.rpartition(".")[0]
  return _THIRD_PARTY.get(module)


def reachable(start: str, deps_of: Callable[[str], Iterable[str]]) -> Set[str]:
  """`start` and all that it depends on."""
  found, waiting = {start}, [start]
  while waiting:
    new = set(deps_of(waiting.pop())) - found
    found |= new
    waiting += new
  return found


class Index:
  """The BUILD files of a source tree, read as they are needed."""

  def __init__(self, tree: trees.Tree) -> None:
    self._tree = tree
    self._files: Dict[str, starlark.BuildFile] = {}
    self._deps: Dict[str, List[str]] = {}

  def package(self, name: str) -> starlark.BuildFile:
    if name not in self._files:
      self._files[name] = starlark.BuildFile(self._tree.root / name / "BUILD")
    return self._files[name]

  def owner(self, path: str) -> str:
    """The package that this file lies in."""
    folder = posixpath.dirname(path)
    while folder and not (self._tree.root / folder / "BUILD").is_file():
      folder = posixpath.dirname(folder)
    return folder

  def deps(self, label: str) -> List[str]:
    """A target's direct dependencies, as //package:name.

    Only those under tensorflow/python can lead back to the library.
    """
    if label not in self._deps:
      package, _, name = label[2:].partition(":")
      is_near = label.startswith("//tensorflow/python")
      target = self.package(package).targets.get(name) if is_near else None
      listed = (
        target.strings("deps") + target.strings("actual") if target else []
      )
      self._deps[label] = [_absolute(dep, package) for dep in listed]
    return self._deps[label]

  def label_of(self, module: str) -> Optional[str]:
    """A target that the library may depend on to get `module`, if any."""
    if not is_inner(module):
      return installed(module)
    if module.startswith("tensorflow.core.") and module.endswith("_pb2"):
      return "//tensorflow/core:protos_all_py"
    path = module.replace(".", "/") + ".py"
    package = self.owner(path)
    source = posixpath.relpath(path, package)
    targets = self.package(package).targets
    libraries = [t for t in targets.values() if "library" in t.macro]
    stem = module.rpartition(".")[2]
    if (self._tree.root / path).is_file():
      holders = [t for t in libraries if t.holds(source)]
    else:  # An op wrapper, gen_x_ops, is made by the target x_ops_gen.
      stem = stem[len("gen_") :] if stem.startswith("gen_") else ""
      holders = [t for t in targets.values() if t.name == stem + "_gen"]
    for target in sorted(holders, key=lambda t: t.name != stem):
      if self._is_usable(target, package):
        return f"//{package}:{target.name}"
    return self._user_of(holders[0], package, stem) if holders else None

  def _user_of(
    self, private: starlark.Target, package: str, stem: str
  ) -> Optional[str]:
    """A usable library that depends on a private one, and so brings it."""
    label = f"//{package}:{private.name}"
    friends = [
      entry[2:].partition(":")[0]
      for entry in private.strings("visibility")
      if entry.startswith("//tensorflow/python")
    ]
    users = [
      (target.name != stem, len(self.deps(user)), user)
      for friend in {package, *friends}
      for target in self.package(friend).targets.values()
      for user in [f"//{friend}:{target.name}"]
      if "library" in target.macro
      and label in self.deps(user)
      and self._is_usable(target, friend)
    ]
    return min(users)[-1] if users else None

  def _is_usable(self, target: starlark.Target, package: str) -> bool:
    visibility = target.strings("visibility")
    if not visibility and "private" not in target.macro:
      visibility = self.package(package).default_visibility
    admits = any(_absolute(v, package) in _ADMITTING for v in visibility)
    return admits and not target.literal("testonly")


def _absolute(label: str, package: str) -> str:
  if not label.startswith(("//", "@")):
    return f"//{package}:{label.lstrip(':')}"
  return label if ":" in label else f"{label}:{posixpath.basename(label)}"
