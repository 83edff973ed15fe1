"""The Python files of a folder, and what each imports."""

import ast
import pathlib
from typing import Dict, Iterable, Iterator, Optional, Set, Tuple

from . import trees


class Source:
  """One Python file.

  Attributes:
    path: Its path below the folder, such as `_src/base/arguments.py`.
    name: Its stem, which names its target.
    dotted: Its module name below the folder, such as `_src.base.arguments`.
    relative: What it imports relatively, as dotted names below the folder.
    imports: Its other imports, as dotted names. Each is a tuple of which any
      one will do, since `first_found` takes alternatives.
  """

  def __init__(self, folder: pathlib.Path, file: pathlib.Path) -> None:
    below = file.relative_to(folder)
    self.path, self.name = below.as_posix(), file.stem
    self.folders = below.parent.parts
    self.dotted = ".".join((*self.folders, self.name))
    self.text, self.syntax = trees.read(file), parse(file)
    self.is_test = self.name.endswith("_test")
    self.is_test_only = self.name.endswith(("_test", "_testlib")) or bool(
      {"testing", "integration"}.intersection(self.folders)
    )
    self.relative: Set[str] = set()
    self.imports: Set[Tuple[str, ...]] = set()
    for node in _run_time_nodes(self.syntax):
      if isinstance(node, ast.Import):
        self.imports.update((alias.name,) for alias in node.names)
      elif isinstance(node, ast.ImportFrom) and node.level:
        start = self.absolute(node.level, node.module)
        self.relative.update(".".join((*start, a.name)) for a in node.names)
      elif isinstance(node, ast.ImportFrom):
        self.imports.update((f"{node.module}.{a.name}",) for a in node.names)
      elif calls(node, "first_found") and all(map(is_literal, node.args)):
        paths = [ast.literal_eval(arg).partition(":")[0] for arg in node.args]
        self.imports.add(tuple("tensorflow.python." + path for path in paths))

  def absolute(self, dots: int, module: Optional[str]) -> Tuple[str, ...]:
    """The names below the folder that `from <dots><module>` stands for."""
    depth = len(self.folders) + 1 - dots
    if depth < 0:
      raise trees.Refusal(
        f"{self.path} has a relative import that leaves the package. Take a "
        "dot away."
      )
    return (*self.folders[:depth], *(module.split(".") if module else ()))


class Folder:
  """The Python files in a folder and below it.

  Attributes:
    modules: All but the `__init__.py` files, by stem.
    packages: The `__init__.py` of each subfolder, by the folder's dotted name.
  """

  def __init__(self, path: pathlib.Path) -> None:
    self.path = path
    self.modules: Dict[str, Source] = {}
    self.packages: Dict[str, Source] = {}
    for file in sorted(path.rglob("[!.]*.py")):
      source = Source(path, file)
      if source.name == "__init__":
        if source.folders:
          self.packages[".".join(source.folders)] = source
      elif self.modules.setdefault(source.name, source) is not source:
        raise trees.Refusal(
          f"{self.modules[source.name].path} and {source.path}, in {path}, "
          f"would both be the target :{source.name}. Rename one."
        )
    self._by_dotted = {m.dotted: m for m in self.modules.values()}

  def provider(self, dotted: str) -> Optional[Source]:
    """The module that is, or that holds, this name below the folder."""
    while dotted and dotted not in self._by_dotted:
      dotted = dotted.rpartition(".")[0]
    return self._by_dotted.get(dotted)

  def providers(self, importer: Source, names: Iterable[str]) -> Set[str]:
    """The stems of the modules behind `names`, all of which must exist."""
    stems = set()
    for name in sorted(names):
      provider = self.provider(name)
      if provider:
        stems.add(provider.name)
      elif name not in self.packages:
        raise trees.Refusal(
          f"{importer.path} imports {name}, which no file in {self.path} "
          "provides. Correct the import."
        )
    return stems


def _run_time_nodes(node: ast.AST) -> Iterator[ast.AST]:
  """All nodes but those that only a type checker reads."""
  yield node
  is_hint = getattr(getattr(node, "test", None), "id", "") == "TYPE_CHECKING"
  for child in node.orelse if is_hint else ast.iter_child_nodes(node):
    yield from _run_time_nodes(child)


def parse(path: pathlib.Path) -> ast.Module:
  try:
    return ast.parse(trees.read(path))
  except SyntaxError as error:
    raise trees.Refusal(
      f"{path} cannot be parsed: {error}. Correct it, or use a newer Python."
    ) from None


def calls(node: ast.AST, name: str) -> bool:
  function = node.func if isinstance(node, ast.Call) else None
  return name in (getattr(function, "id", ""), getattr(function, "attr", ""))


def is_literal(node: ast.AST) -> bool:
  try:
    ast.literal_eval(node)
  except ValueError:
    return False
  return True
