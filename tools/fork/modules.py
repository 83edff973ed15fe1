"""Our Python files: what they import, and their text inside a fork."""

import ast
import pathlib
import re
from typing import Dict, Iterator, List, Set, Tuple

from . import trees

_ABSOLUTE = trees.PACKAGE.replace("/", ".")
_RELATIVE_IMPORT = re.compile(
  r"^([ \t]*from )\.(\w*)(?= import )", re.MULTILINE
)


class Module:
  """One file of the library.

  Attributes:
    siblings: The names that it imports from its own folder.
    imports: Its other imports, as dotted names. Each is a tuple of which any
      one will do, since `tf_compat._find` takes alternatives.
  """

  def __init__(self, path: pathlib.Path) -> None:
    self.name, self.text = path.stem, trees.read(path)
    self.is_test = self.name.endswith("_test")
    self.is_test_only = self.name.endswith(("_test", "_testlib"))
    self.siblings: Set[str] = set()
    self.imports: Set[Tuple[str, ...]] = set()
    self._syntax = _parse(path)
    for node in ast.walk(self._syntax):
      if isinstance(node, ast.Import):
        self.imports.update((alias.name,) for alias in node.names)
      elif isinstance(node, ast.ImportFrom):
        names = [alias.name for alias in node.names]
        if node.level:
          self.siblings.update([node.module] if node.module else names)
        else:
          self.imports.update((f"{node.module}.{name}",) for name in names)
      elif _calls(node, "_find") and all(map(_is_literal, node.args)):
        paths = [ast.literal_eval(arg).partition(":")[0] for arg in node.args]
        self.imports.add(tuple("tensorflow.python." + path for path in paths))

  def in_fork(self, replaced: pathlib.Path) -> str:
    """The text to write at `replaced`, where a file may be already."""
    if self.is_test:  # TensorFlow runs its tests as scripts.
      return trees.stamped(_RELATIVE_IMPORT.sub(_make_absolute, self.text))
    if not replaced.exists():
      return trees.stamped(self.text)
    theirs = _parse(replaced)
    exports = dict(_exports(theirs))
    needed = set(exports)
    if not trees.has_stamp(trees.read(replaced)):
      needed.update(name for name in _defined(theirs) if name[0] != "_")
    missing = needed - set(_defined(self._syntax))
    if missing:
      raise trees.Refusal(
        f"{replaced} defines {', '.join(sorted(missing))}, which the module "
        "that replaces it lacks. Move that to a file of its own."
      )
    return trees.stamped(self.text + _export_lines(exports))


def load(library: pathlib.Path) -> Tuple[Dict[str, Module], List[str]]:
  """Returns the modules for a fork, and the tests that cannot run in one."""
  paths = sorted(library.glob("*.py"))
  modules = {p.stem: Module(p) for p in paths if p.stem != "__init__"}
  left_out: List[str] = []

  def needs_the_package(module: Module) -> bool:
    tops = {names[0].partition(".")[0] for names in module.imports}
    return "tf_headroom" in tops or not module.siblings <= modules.keys()

  while True:
    tests = [m for m in modules.values() if m.is_test_only]
    unfit = [test.name for test in tests if needs_the_package(test)]
    if not unfit:
      return modules, left_out
    left_out += [modules.pop(name).name for name in unfit]


def _parse(path: pathlib.Path) -> ast.Module:
  try:
    return ast.parse(trees.read(path))
  except SyntaxError as error:
    raise trees.Refusal(
      f"{path} cannot be parsed: {error}. Correct it, or use a newer Python."
    ) from None


def _make_absolute(match: "re.Match[str]") -> str:
  return match[1] + ".".join(filter(None, (_ABSOLUTE, match[2])))


def _calls(node: ast.AST, name: str) -> bool:
  function = node.func if isinstance(node, ast.Call) else None
  return name in (getattr(function, "id", ""), getattr(function, "attr", ""))


def _is_literal(node: ast.AST) -> bool:
  try:
    ast.literal_eval(node)
  except ValueError:
    return False
  return True


def _defined(syntax: ast.Module) -> List[str]:
  kinds = ast.FunctionDef, ast.ClassDef
  return [node.name for node in syntax.body if isinstance(node, kinds)]


def _exports(syntax: ast.Module) -> Iterator[Tuple[str, ast.Call]]:
  """Yields each exported name with its `tf_export(...)`, in either form."""
  for node in syntax.body:
    for decorator in getattr(node, "decorator_list", []):
      if _calls(decorator, "tf_export"):
        yield node.name, decorator
    call = node.value if isinstance(node, ast.Expr) else None
    if isinstance(call, ast.Call) and _calls(call.func, "tf_export"):
      yield call.args[0].id, call.func


def _export_lines(exports: Dict[str, ast.Call]) -> str:
  """Repeats the tree's own exports, as literals: its API generator parses."""
  if not exports:
    return ""
  lines = ["", "", "from tensorflow.python.util.tf_export import tf_export", ""]
  for name, call in exports.items():
    if not all(map(_is_literal, call.args + [k.value for k in call.keywords])):
      raise trees.Refusal(
        f"The tf_export of {name} has computed arguments. Write them out."
      )
    listed = [repr(ast.literal_eval(arg)) for arg in call.args]
    listed += [f"{k.arg}={ast.literal_eval(k.value)!r}" for k in call.keywords]
    lines.append(f"tf_export({', '.join(listed)})({name})")
  return "\n".join(lines) + "\n"
