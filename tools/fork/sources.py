"""Reads a folder's Python files, their imports, and their Bazel targets."""

import ast
import pathlib
from typing import Dict, Iterable, Iterator, List, Optional, Set, Tuple

from . import trees

_PRIVATE_FOLDER = "_src"
_TEST_ONLY_FOLDERS = {"integration", "testing"}


class Source:
  """One Python file.

  Attributes:
    path: The path below the scanned folder, such as `_src/a/b.py`.
    folders: The folder names in that path, such as `("_src", "a")`.
    stem: The file's name without `.py`.
    dotted: The module name below the scanned folder, such as `_src.a.b`.
    is_test: Whether the file is a test.
    is_test_only: Whether the file is a test or a test helper.
    in_folder_library: Whether the file shares one Bazel library with the rest
      of its `_src` folder. Every other file has a target to itself.
    target: The name of the Bazel target that holds the file.
    relative_imports: The names that the file imports relatively, as dotted
      names below the scanned folder.
    absolute_imports: The file's other imports. Each import is a tuple of
      alternative dotted names, because the library's `first_found` function
      tries several modules. An `import` statement has one alternative.
  """

  def __init__(self, folder: pathlib.Path, file: pathlib.Path) -> None:
    below = file.relative_to(folder)
    self.path, self.stem = below.as_posix(), file.stem
    self.folders = below.parent.parts
    self.dotted = ".".join((*self.folders, self.stem))
    self.text, self.syntax = trees.read_text(file), parse_file(file)
    self.is_test = self.stem.endswith("_test")
    self.is_test_only = self.stem.endswith(("_test", "_testlib")) or bool(
      _TEST_ONLY_FOLDERS.intersection(self.folders)
    )
    self.in_folder_library = (
      len(self.folders) > 1
      and self.folders[0] == _PRIVATE_FOLDER
      and not self.is_test_only
    )
    self.target = self._name_target()
    self.relative_imports: Set[str] = set()
    self.absolute_imports: Set[Tuple[str, ...]] = set()
    for node in _walk_run_time_nodes(self.syntax):
      self._record_imports(node)

  def _name_target(self) -> str:
    if self.in_folder_library:
      parts = list(self.folders[:2])
    else:
      parts = [*self.folders, self.stem]
    if parts[0] == _PRIVATE_FOLDER:
      parts[0] = "src"
    return "_".join(parts)

  def _record_imports(self, node: ast.AST) -> None:
    if isinstance(node, ast.Import):
      self.absolute_imports.update((alias.name,) for alias in node.names)
    elif isinstance(node, ast.ImportFrom) and node.level:
      start = self.resolve_relative_import(node.level, node.module)
      for alias in node.names:
        self.relative_imports.add(".".join((*start, alias.name)))
    elif isinstance(node, ast.ImportFrom):
      for alias in node.names:
        self.absolute_imports.add((f"{node.module}.{alias.name}",))
    elif is_call_to(node, "first_found") and all(map(is_literal, node.args)):
      # Each argument reads "module.below.tensorflow.python:attribute".
      names = [ast.literal_eval(arg).partition(":")[0] for arg in node.args]
      self.absolute_imports.add(tuple(f"tensorflow.python.{n}" for n in names))

  def resolve_relative_import(
    self, dots: int, module: Optional[str]
  ) -> Tuple[str, ...]:
    """Returns the parts of the dotted name in `from <dots><module> import`."""
    depth = len(self.folders) + 1 - dots
    if depth < 0:
      raise trees.Refusal(
        f"{self.path} has a relative import that leaves the package. Remove a "
        "dot from the import."
      )
    return (*self.folders[:depth], *(module.split(".") if module else ()))


class Folder:
  """The Python files in a folder and in all of its subfolders.

  Attributes:
    modules: Every file except the `__init__.py` files, by dotted name.
    packages: The `__init__.py` of each subfolder, by the folder's dotted name.
  """

  def __init__(self, path: pathlib.Path) -> None:
    self.path = path
    self.modules: Dict[str, Source] = {}
    self.packages: Dict[str, Source] = {}
    for file in sorted(path.rglob("[!.]*.py")):
      source = Source(path, file)
      if source.stem != "__init__":
        self.modules[source.dotted] = source
      elif source.folders:
        self.packages[".".join(source.folders)] = source

  def find_module(self, dotted: str) -> Optional[Source]:
    """Returns the module that has this dotted name, or that defines it."""
    while dotted and dotted not in self.modules:
      dotted = dotted.rpartition(".")[0]
    return self.modules.get(dotted)

  def resolve_imports(
    self, importer: Source, names: Iterable[str]
  ) -> List[Source]:
    """Returns the modules behind dotted names, and refuses an unknown name."""
    found = []
    for name in sorted(names):
      module = self.find_module(name)
      if module:
        found.append(module)
      elif name not in self.packages:
        raise trees.Refusal(
          f"{importer.path} imports {name}, which no file in {self.path} "
          "provides. Correct the import."
        )
    return found


def group_by_target(modules: Iterable[Source]) -> Dict[str, List[Source]]:
  """Returns the files of each Bazel target, sorted by the target's name."""
  targets: Dict[str, List[Source]] = {}
  for module in sorted(modules, key=lambda m: (m.target, m.path)):
    files = targets.setdefault(module.target, [])
    if files and not (files[0].in_folder_library and module.in_folder_library):
      raise trees.Refusal(
        f"{files[0].path} and {module.path} would both get a target named "
        f":{module.target}. Rename one of the files."
      )
    files.append(module)
  return targets


def _walk_run_time_nodes(node: ast.AST) -> Iterator[ast.AST]:
  """Yields every syntax node that is outside `if TYPE_CHECKING:` blocks."""
  yield node
  condition = getattr(node, "test", None)
  if getattr(condition, "id", "") == "TYPE_CHECKING":
    children = node.orelse
  else:
    children = ast.iter_child_nodes(node)
  for child in children:
    yield from _walk_run_time_nodes(child)


def parse_file(path: pathlib.Path) -> ast.Module:
  try:
    return ast.parse(trees.read_text(path))
  except SyntaxError as error:
    raise trees.Refusal(
      f"{path} cannot be parsed: {error}. Correct it, or use a newer Python."
    ) from None


def is_call_to(node: ast.AST, name: str) -> bool:
  """Returns whether the node calls a function or a method with this name."""
  function = node.func if isinstance(node, ast.Call) else None
  return name in (getattr(function, "id", ""), getattr(function, "attr", ""))


def is_literal(node: ast.AST) -> bool:
  try:
    ast.literal_eval(node)
  except ValueError:
    return False
  return True
