"""The rules of docs/architecture.md, checked on the library's source."""

import ast
import os
import pathlib
import re

from absl.testing import absltest
import source_testlib
from source_testlib import MODULES, nodes
import tensorflow.compat.v1 as tf

import tf_headroom as hr
from tf_headroom import headroom

PAGE = (
  pathlib.Path(os.path.abspath(__file__)).parents[1] / "docs/architecture.md"
)
MAY_KNOW_VERSIONS = {
  "__init__",  # It refuses those that `tf_compat` could not be imported on.
  *(name for name in MODULES if name.startswith("_src.compat.")),
  "_src.keras.compat",
  "_src.keras.batch_norm",
  # It is loaded so early in a fork that it cannot import those.
  "mixed_precision_global_state",
}
# `compat` lies below the graph toolkit, and so cannot use it.
TOOLKIT_USERS = {m for m in MODULES if not m.startswith("_src.compat.")}
TOP = ""


def folder_of(module):
  parts = module.split(".")
  return parts[1] if parts[0] == "_src" and parts[1] != "__init__" else TOP


def own_imports(module):
  """The dotted names that a module imports from this library."""
  for node in nodes(module, ast.ImportFrom):
    if node.level:
      base = module.split(".")[: -node.level] + [node.module] * bool(
        node.module
      )
      yield from (".".join([*base, alias.name]) for alias in node.names)


def is_private(name):
  return bool(re.match(r"_[A-Za-z]", name)) and name != "_src"


def names_in(tree):
  return {
    node.id if isinstance(node, ast.Name) else node.attr
    for node in ast.walk(tree)
    if isinstance(node, (ast.Name, ast.Attribute))
  }


def kinds_of_any():
  """`Any`, and every name that is defined in terms of it or declared as it."""
  found, size = {"Any"}, 0
  while size != len(found):
    size = len(found)
    for module in MODULES:
      for node in source_testlib.TREES[module].body:
        if isinstance(node, ast.Assign) and names_in(node.value) & found:
          found |= names_in(node.targets[0])
        if (
          isinstance(node, ast.AnnAssign) and names_in(node.annotation) & found
        ):
          found |= names_in(node.target)
  return found


def is_worklist_loop(loop):
  """Whether a loop runs over a list to which its own body adds."""
  source = loop.test if isinstance(loop, ast.While) else loop.iter
  if not isinstance(source, ast.Name):
    return False
  for node in ast.walk(loop):
    if isinstance(node, ast.AugAssign) and isinstance(node.op, ast.Add):
      grown = node.target
    elif isinstance(node, ast.Attribute) and node.attr in ("append", "extend"):
      grown = node.value
    else:
      continue
    if getattr(grown, "id", None) == source.id:
      return True
  return False


def count_op_types(literal):
  """Counts the op types in a list, set or tuple, or in one string."""
  items = getattr(literal, "elts", [literal])
  texts = [getattr(item, "value", getattr(item, "s", None)) for item in items]
  words = [
    word for x in texts if isinstance(x, str) for word in re.split("[ |]", x)
  ]
  count = sum(word in vars(tf.raw_ops) and word[0] != "_" for word in words)
  return count if 2 * count >= len(words) else 0


class StructureTest(absltest.TestCase):
  def test_a_folder_imports_only_from_those_after_it(self):
    listed = re.findall(r"^\| `_src/(\w+)/`", PAGE.read_text("utf-8"), re.M)
    order = [TOP, *(name for name in listed if name != "testing")]
    self.assertCountEqual(order, set(map(folder_of, MODULES)))
    edges = [(m, other) for m in MODULES for other in own_imports(m)]
    self.assertGreater(len(edges), 200)
    for module, other in edges:
      self.assertIn(folder_of(other), order[order.index(folder_of(module)) :])
    used = {folder_of(b) for a, b in edges if folder_of(a) != folder_of(b)}
    self.assertCountEqual(used, order[1:])

  def test_the_page_names_only_files_that_exist(self):
    named = re.findall(r"`([\w/]+)\.py`", PAGE.read_text("utf-8"))
    paths = [name for name in named if name.startswith("_src/")]
    self.assertGreater(len(paths), 10)
    self.assertContainsSubset([p.replace("/", ".") for p in paths], MODULES)

  def test_a_subpackage_imports_nothing_by_itself(self):
    inner = [name for name in MODULES if name.endswith(".__init__")]
    self.assertGreater(len(inner), 5)
    for module in inner:
      self.assertEmpty(nodes(module, (ast.Import, ast.ImportFrom)), module)

  def test_each_subpackage_has_tests_of_its_own(self):
    tested = {
      path.relative_to(source_testlib.CHECKOUT).parts[1]
      for path in source_testlib.CHECKOUT.glob("_src/**/*_test.py")
    }
    self.assertContainsSubset(set(map(folder_of, MODULES)) - {TOP}, tested)

  def test_no_file_at_the_top_hides_another_package(self):
    self.assertNoCommonElements(MODULES, ["keras", "types"])

  def test_no_module_uses_anothers_private_names(self):
    checked = 0
    for module in MODULES:
      for other in own_imports(module):
        self.assertFalse(any(map(is_private, other.split("."))), module)
      if module in MAY_KNOW_VERSIONS:
        continue
      own = {"_asdict", "_replace"}  # Of named tuples, and public.
      own.update(node.name for node in nodes(module, ast.FunctionDef))
      attributes = nodes(module, ast.Attribute)
      own.update(
        node.attr
        for node in attributes
        if isinstance(node.ctx, ast.Store)
        and getattr(node.value, "id", "") == "self"
      )
      private = {node.attr for node in attributes if is_private(node.attr)}
      checked += len(private)
      self.assertEmpty(private - own, module)
    self.assertGreater(checked, 100)

  def test_one_module_knows_tensorflows_versions(self):
    for module in set(MODULES) - MAY_KNOW_VERSIONS:
      self.assertNoCommonElements(
        names_in(source_testlib.TREES[module]), ["VERSION", "__version__"]
      )

  def test_graph_searches_use_the_toolkit(self):
    searching = {
      module
      for module in TOOLKIT_USERS
      if any(map(is_worklist_loop, nodes(module, (ast.For, ast.While))))
    }
    # The antichain's search finds augmenting paths in a flow that it changes.
    self.assertCountEqual(
      searching, ["_src.graph.traversal", "_src.diagnostics.memory.antichain"]
    )

  def test_one_module_lists_op_types(self):
    kinds = ast.Constant, ast.List, ast.Set, ast.Str, ast.Tuple
    listing = {
      module
      for module in TOOLKIT_USERS
      if any(count_op_types(node) > 1 for node in nodes(module, kinds))
    }
    # Each rule of the analysis is registered for its op types.
    others = {x for x in listing if not x.endswith("_rules")}
    self.assertCountEqual(others, ["_src.graph.op_types"])

  def test_one_module_reads_stack_frames(self):
    names = {"_getframe", "currentframe", "f_back", "f_locals", "walk_stack"}
    reading = [m for m in MODULES if names & names_in(source_testlib.TREES[m])]
    self.assertEqual(reading, ["_src.compat.call_stack"])

  def test_no_module_imports_the_tensorflow_package_itself(self):
    for module in MODULES:
      for node in nodes(module, ast.Import):
        for alias in node.names:
          self.assertNotStartsWith(alias.name, "tensorflow", module)
      for node in source_testlib.TREES[module].body:  # Not in TYPE_CHECKING.
        self.assertNotEqual(getattr(node, "module", ""), "tensorflow", module)

  def test_under_a_tenth_of_the_parameters_mention_any(self):
    vague = kinds_of_any()
    parameters = [
      node.annotation
      for module in MODULES
      for node in nodes(module, ast.arg)
      if node.annotation
    ]
    self.assertGreater(len(parameters), 500)
    count = sum(bool(names_in(each) & vague) for each in parameters)
    self.assertLess(count / len(parameters), 0.1)

  def test_a_fork_gets_every_name(self):
    for name in hr.__all__:
      self.assertIs(getattr(headroom, name), getattr(hr, name))
    self.assertGreater(len(hr.__all__), 20)


if __name__ == "__main__":
  absltest.main()
