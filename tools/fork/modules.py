"""Selects the Python files that a fork gets, and adapts their text to it."""

import ast
import pathlib
import re
from typing import Dict, Iterator, List, Tuple

from . import sources, trees

_RELATIVE_IMPORT = re.compile(
  r"^([ \t]*from )(\.+)([\w.]*)(?= import )", re.MULTILINE
)


class Library:
  """The part of the library that works inside a fork.

  A fork has no package named `tf_headroom`. So the tests and test helpers that
  import that name are left out, as are the ones that import such a helper.

  Attributes:
    modules: The files that the fork gets, by dotted name.
    targets: The same files, grouped by the name of their Bazel target.
    packages: The `__init__.py` of each subfolder that holds one of the files.
    imports_of: The files that each file imports relatively, by dotted name.
    left_out: The paths of the tests and test helpers that are left out.
  """

  def __init__(self, path: pathlib.Path) -> None:
    folder = sources.Folder(path)
    self.modules = dict(folder.modules)
    self.imports_of = {
      name: folder.resolve_imports(module, module.relative_imports)
      for name, module in self.modules.items()
    }
    self.left_out: List[str] = []
    while True:
      unfit = list(filter(self._must_be_left_out, self.modules.values()))
      if not unfit:
        break
      for module in unfit:
        del self.modules[module.dotted]
        self.left_out.append(module.path)
    self.targets = sources.group_by_target(self.modules.values())
    self.packages = [
      package
      for dotted, package in folder.packages.items()
      if any(name.startswith(dotted + ".") for name in self.modules)
    ]

  def _must_be_left_out(self, module: sources.Source) -> bool:
    if not module.is_test_only:
      return False
    packages = {names[0].partition(".")[0] for names in module.absolute_imports}
    return trees.WHOLE_LIBRARY in packages or any(
      other.dotted not in self.modules
      for other in self.imports_of[module.dotted]
    )


def adapt_to_fork(module: sources.Source, destination: pathlib.Path) -> str:
  """Returns the text that a file of the library has in the fork.

  If the file replaces a module at `destination`, it takes over that module's
  `tf_export` names, so that TensorFlow's public API stays the same.
  """
  if module.is_test:  # TensorFlow runs its tests as scripts.
    return trees.add_stamp(_make_imports_absolute(module))
  if not destination.exists():
    return trees.add_stamp(module.text)
  old_syntax = sources.parse_file(destination)
  exports = dict(_find_exports(old_syntax))
  needed = set(exports)
  if not trees.has_stamp(trees.read_text(destination)):
    needed.update(n for n in _list_definitions(old_syntax) if n[0] != "_")
  missing = needed - set(_list_definitions(module.syntax))
  if missing:
    raise trees.Refusal(
      f"{destination} defines {', '.join(sorted(missing))}, which the module "
      "that replaces it lacks. Move that code to a file of its own."
    )
  return trees.add_stamp(module.text + _format_exports(exports))


def _make_imports_absolute(module: sources.Source) -> str:
  def rewrite_import(match: "re.Match[str]") -> str:
    below = module.resolve_relative_import(len(match[2]), match[3])
    return match[1] + ".".join((*trees.PACKAGE.split("/"), *below))

  return _RELATIVE_IMPORT.sub(rewrite_import, module.text)


def _list_definitions(syntax: ast.Module) -> List[str]:
  """Returns the names of a module's top-level functions and classes."""
  kinds = ast.FunctionDef, ast.ClassDef
  return [node.name for node in syntax.body if isinstance(node, kinds)]


def _find_exports(syntax: ast.Module) -> Iterator[Tuple[str, ast.Call]]:
  """Yields each exported name with its `tf_export(...)` call.

  A stock module uses a decorator. An imported one has `tf_export(...)(name)`.
  """
  for node in syntax.body:
    for decorator in getattr(node, "decorator_list", []):
      if sources.is_call_to(decorator, "tf_export"):
        yield node.name, decorator
    call = node.value if isinstance(node, ast.Expr) else None
    if isinstance(call, ast.Call) and sources.is_call_to(
      call.func, "tf_export"
    ):
      yield call.args[0].id, call.func


def _format_exports(exports: Dict[str, ast.Call]) -> str:
  """Returns the source lines that repeat the replaced module's exports.

  The arguments must be literals, because TensorFlow's API generator parses the
  module instead of running it.
  """
  if not exports:
    return ""
  lines = ["", "", "from tensorflow.python.util.tf_export import tf_export", ""]
  for name, call in exports.items():
    arguments = call.args + [keyword.value for keyword in call.keywords]
    if not all(map(sources.is_literal, arguments)):
      raise trees.Refusal(
        f"The tf_export of {name} has computed arguments. Use literals."
      )
    listed = [repr(ast.literal_eval(arg)) for arg in call.args]
    listed += [f"{k.arg}={ast.literal_eval(k.value)!r}" for k in call.keywords]
    lines.append(f"tf_export({', '.join(listed)})({name})")
  return "\n".join(lines) + "\n"
