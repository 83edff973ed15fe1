"""The rules of docs/architecture.md, checked on the library's source."""

import ast
import pathlib
import re

from absl.testing import absltest

import tf_headroom as hr

SOURCES = {
  path.stem: path.read_text("utf-8")
  for path in pathlib.Path(hr.__file__).parent.glob("*.py")
  if not path.stem.endswith(("_test", "_testlib", "__init__"))
}
TREES = {name: ast.parse(source) for name, source in SOURCES.items()}
PAGE = pathlib.Path(__file__).parents[1] / "docs" / "architecture.md"
# It is loaded so early in a fork that it cannot import tf_compat.
MAY_KNOW_VERSIONS = {"tf_compat", "mixed_precision_global_state"}


def nodes(name, kind):
  return [node for node in ast.walk(TREES[name]) if isinstance(node, kind)]


def own_imports(name):
  for node in nodes(name, ast.ImportFrom):
    if node.level:
      yield from [node.module] if node.module else [a.name for a in node.names]


class StructureTest(absltest.TestCase):
  def test_every_module_has_a_layer_and_imports_none_above_it(self):
    rows = re.findall(r"^\| (\d) .*?\|(.*?)\|", PAGE.read_text("utf-8"), re.M)
    layers = {m: int(n) for n, row in rows for m in re.findall(r"`(\w+)`", row)}
    self.assertCountEqual(layers, SOURCES)
    for name in SOURCES:
      for other in own_imports(name):
        self.assertLessEqual(layers[other], layers[name], f"{name} -> {other}")

  def test_private_tensorflow_names_stand_in_one_module(self):
    ours = {"_asdict", "_replace"}
    for name in set(SOURCES) - MAY_KNOW_VERSIONS:
      ours.update(node.name for node in nodes(name, ast.FunctionDef))
      for node in nodes(name, ast.Attribute):
        if (
          isinstance(node.ctx, ast.Store)
          and getattr(node.value, "id", "") == "self"
        ):
          ours.add(node.attr)
    for name in set(SOURCES) - MAY_KNOW_VERSIONS:
      used = {node.attr for node in nodes(name, ast.Attribute)}
      private = {attr for attr in used if re.match(r"_[a-z]", attr)}
      self.assertEmpty(private - ours, name)
      self.assertNotRegex(SOURCES[name], r"VERSION|__version__", name)

  def test_no_module_imports_the_tensorflow_package_itself(self):
    for name in SOURCES:
      for alias in [a for node in nodes(name, ast.Import) for a in node.names]:
        self.assertNotStartsWith(alias.name, "tensorflow", name)


if __name__ == "__main__":
  absltest.main()
