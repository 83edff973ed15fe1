"""Which of our Python files a fork gets, and their text inside it."""

import ast
import pathlib
import re
from typing import Dict, Iterator, List, Tuple

from . import sources, trees

_RELATIVE_IMPORT = re.compile(
  r"^([ \t]*from )(\.+)([\w.]*)(?= import )", re.MULTILINE
)


class Library:
  """The part of the library that can stand in a fork.

  Attributes:
    modules: Its modules, by stem.
    packages: The `__init__.py` of each subfolder that holds one of them.
    own_imports: The stems of the modules that each module imports.
    left_out: The tests that cannot run in a fork.
  """

  def __init__(self, path: pathlib.Path) -> None:
    folder = sources.Folder(path)
    self.modules = dict(folder.modules)
    self.own_imports = {
      name: folder.providers(module, module.relative)
      for name, module in self.modules.items()
    }
    self.left_out: List[str] = []
    while True:
      unfit = [name for name in self.modules if self._needs_the_package(name)]
      if not unfit:
        break
      self.left_out += [self.modules.pop(name).name for name in unfit]
    self.packages = [
      package
      for dotted, package in folder.packages.items()
      if any(m.dotted.startswith(dotted + ".") for m in self.modules.values())
    ]

  def _needs_the_package(self, name: str) -> bool:
    module = self.modules[name]
    tops = {choices[0].partition(".")[0] for choices in module.imports}
    return module.is_test_only and (
      "tf_headroom" in tops or not self.own_imports[name] <= self.modules.keys()
    )


def text_in_fork(module: sources.Source, replaced: pathlib.Path) -> str:
  """The text to write at `replaced`, where a file may be already."""
  if module.is_test:  # TensorFlow runs its tests as scripts.
    return trees.stamped(_with_absolute_imports(module))
  if not replaced.exists():
    return trees.stamped(module.text)
  theirs = sources.parse(replaced)
  exports = dict(_exports(theirs))
  needed = set(exports)
  if not trees.has_stamp(trees.read(replaced)):
    needed.update(name for name in _defined(theirs) if name[0] != "_")
  missing = needed - set(_defined(module.syntax))
  if missing:
    raise trees.Refusal(
      f"{replaced} defines {', '.join(sorted(missing))}, which the module "
      "that replaces it lacks. Move that to a file of its own."
    )
  return trees.stamped(module.text + _export_lines(exports))


def _with_absolute_imports(module: sources.Source) -> str:
  def absolute(match: "re.Match[str]") -> str:
    below = module.absolute(len(match[2]), match[3])
    return match[1] + ".".join((*trees.PACKAGE.split("/"), *below))

  return _RELATIVE_IMPORT.sub(absolute, module.text)


def _defined(syntax: ast.Module) -> List[str]:
  kinds = ast.FunctionDef, ast.ClassDef
  return [node.name for node in syntax.body if isinstance(node, kinds)]


def _exports(syntax: ast.Module) -> Iterator[Tuple[str, ast.Call]]:
  """Yields each exported name with its `tf_export(...)`, in either form."""
  for node in syntax.body:
    for decorator in getattr(node, "decorator_list", []):
      if sources.calls(decorator, "tf_export"):
        yield node.name, decorator
    call = node.value if isinstance(node, ast.Expr) else None
    if isinstance(call, ast.Call) and sources.calls(call.func, "tf_export"):
      yield call.args[0].id, call.func


def _export_lines(exports: Dict[str, ast.Call]) -> str:
  """Repeats the tree's own exports, as literals: its API generator parses."""
  if not exports:
    return ""
  lines = ["", "", "from tensorflow.python.util.tf_export import tf_export", ""]
  for name, call in exports.items():
    arguments = call.args + [keyword.value for keyword in call.keywords]
    if not all(map(sources.is_literal, arguments)):
      raise trees.Refusal(
        f"The tf_export of {name} has computed arguments. Write them out."
      )
    listed = [repr(ast.literal_eval(arg)) for arg in call.args]
    listed += [f"{k.arg}={ast.literal_eval(k.value)!r}" for k in call.keywords]
    lines.append(f"tf_export({', '.join(listed)})({name})")
  return "\n".join(lines) + "\n"
