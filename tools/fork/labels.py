"""Finds the Bazel label that provides a Python module in a TensorFlow tree."""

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
# Each of these `visibility` entries makes a target visible to tf-headroom.
_VISIBLE_TO_LIBRARY = {
  "//visibility:public",
  "//tensorflow:internal",
  "//tensorflow:__subpackages__",
  "//tensorflow/python:__subpackages__",
  "//tensorflow/python/training:__subpackages__",
  f"//{trees.PACKAGE}:__subpackages__",
  f"//{trees.PACKAGE}:__pkg__",
}


def is_tensorflow_internal(module: str) -> bool:
  """Returns whether a dotted name is one of TensorFlow's source modules."""
  return module.startswith(("tensorflow.python.", "tensorflow.core."))


def find_installed_label(module: str) -> Optional[str]:
  """Returns the label for a name in an installed package, if it has one."""
  if module.partition(".")[0] == "tensorflow":
    return "//tensorflow:tensorflow_py"
  while module and module not in _THIRD_PARTY:
    module = module.rpartition(".")[0]
  return _THIRD_PARTY.get(module)


def find_reachable(
  start: str, deps_of: Callable[[str], Iterable[str]]
) -> Set[str]:
  """Returns `start` and every target that it depends on, even indirectly."""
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

  def read_package(self, name: str) -> starlark.BuildFile:
    if name not in self._files:
      self._files[name] = starlark.BuildFile(self._tree.root / name / "BUILD")
    return self._files[name]

  def find_package_of(self, path: str) -> str:
    """Returns the Bazel package that contains this file."""
    folder = posixpath.dirname(path)
    while folder and not (self._tree.root / folder / "BUILD").is_file():
      folder = posixpath.dirname(folder)
    return folder

  def list_deps(self, label: str) -> List[str]:
    """Returns a target's direct dependencies, each as //package:name.

    Only targets under tensorflow/python can depend on tf-headroom, so any other
    target counts as having no dependencies.
    """
    if label not in self._deps:
      package, _, name = label[2:].partition(":")
      listed = []
      if label.startswith("//tensorflow/python"):
        target = self.read_package(package).targets.get(name)
        if target:
          listed = target.get_strings("deps") + target.get_strings("actual")
      self._deps[label] = [_make_absolute(dep, package) for dep in listed]
    return self._deps[label]

  def find_label(self, module: str) -> Optional[str]:
    """Returns a target that provides `module` to tf-headroom, if any does."""
    if not is_tensorflow_internal(module):
      return find_installed_label(module)
    if module.startswith("tensorflow.core.") and module.endswith("_pb2"):
      return "//tensorflow/core:protos_all_py"
    path = module.replace(".", "/") + ".py"
    package = self.find_package_of(path)
    source = posixpath.relpath(path, package)
    targets = self.read_package(package).targets
    libraries = [t for t in targets.values() if "library" in t.macro]
    stem = module.rpartition(".")[2]
    if (self._tree.root / path).is_file():
      providers = [t for t in libraries if t.has_source(source)]
    else:
      # With no source file, this may be a generated op wrapper: the target
      # x_ops_gen produces gen_x_ops.py.
      stem = stem[len("gen_") :] if stem.startswith("gen_") else ""
      providers = [t for t in targets.values() if t.name == stem + "_gen"]
    for target in sorted(providers, key=lambda t: t.name != stem):
      if self._is_usable(target, package):
        return f"//{package}:{target.name}"
    if not providers:
      return None
    return self._find_usable_dependent(providers[0], package, stem)

  def _find_usable_dependent(
    self, private: starlark.Target, package: str, stem: str
  ) -> Optional[str]:
    """Returns a usable library that depends on a private target, if any does.

    The library named `stem` is preferred, and then the one with fewest `deps`.
    """
    label = f"//{package}:{private.name}"
    visible_packages = [
      entry[2:].partition(":")[0]
      for entry in private.get_strings("visibility")
      if entry.startswith("//tensorflow/python")
    ]
    ranked_dependents = [
      (target.name != stem, len(self.list_deps(user)), user)
      for user_package in {package, *visible_packages}
      for target in self.read_package(user_package).targets.values()
      for user in [f"//{user_package}:{target.name}"]
      if "library" in target.macro
      and label in self.list_deps(user)
      and self._is_usable(target, user_package)
    ]
    return min(ranked_dependents)[-1] if ranked_dependents else None

  def _is_usable(self, target: starlark.Target, package: str) -> bool:
    """Returns whether tf-headroom's targets may depend on this target."""
    visibility = target.get_strings("visibility")
    if not visibility and "private" not in target.macro:
      visibility = self.read_package(package).default_visibility
    is_visible = any(
      _make_absolute(v, package) in _VISIBLE_TO_LIBRARY for v in visibility
    )
    return is_visible and not target.get_literal("testonly")


def _make_absolute(label: str, package: str) -> str:
  if not label.startswith(("//", "@")):
    return f"//{package}:{label.lstrip(':')}"
  return label if ":" in label else f"{label}:{posixpath.basename(label)}"
