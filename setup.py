"""Leaves the tests, which sit beside the sources, out of the wheel."""

from setuptools import setup
from setuptools.command.build_py import build_py


class BuildPy(build_py):
  def find_package_modules(self, package, package_dir):
    found = super().find_package_modules(package, package_dir)
    return [m for m in found if not m[1].endswith(("_test", "_testlib"))]


setup(
  cmdclass={"build_py": BuildPy},
  # The default, build/, is the file BUILD where names ignore case.
  options={"build": {"build_base": ".build"}},
)
