"""Puts every subpackage into the wheel, and none of the tests beside them."""

from typing import List, Tuple

from setuptools import find_packages, setup
from setuptools.command.build_py import build_py

_SUBPACKAGES = find_packages(
  "tensorflow/python/training/experimental",
  exclude=["_src.testing", "_src.testing.*", "integration", "integration.*"],
)


class BuildPy(build_py):
  def find_package_modules(
    self, package: str, package_dir: str
  ) -> List[Tuple[str, str, str]]:
    found = super().find_package_modules(package, package_dir)
    return [m for m in found if not m[1].endswith(("_test", "_testlib"))]


setup(
  packages=["tf_headroom", *(f"tf_headroom.{name}" for name in _SUBPACKAGES)],
  cmdclass={"build_py": BuildPy},
  # The default, build/, is the file BUILD where names ignore case.
  options={"build": {"build_base": ".build"}},
)
