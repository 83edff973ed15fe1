"""Pairs the summaries and signatures of the standard library's functions.

The texts are by Python's contributors, under the Python Software Foundation
License. They are read from the running Python's own source files, so the pairs
differ a little between versions of Python.
"""

import ast
import collections
import pathlib
import random
import re
import sysconfig
from typing import Iterator, List, NamedTuple, Tuple

_SKIPPED_FOLDERS = {"site-packages", "dist-packages", "test", "tests"}
_MIN_WORDS = 3


class Pair(NamedTuple):
  summary: str  # The first sentence of the docstring.
  signature: str  # Such as "shutil.copyfile(src, dst, follow_symlinks)".


def load(held_out_count: int) -> Tuple[List[Pair], List[Pair]]:
  """Returns shuffled pairs to train on, and held-out pairs of other modules."""
  modules = read_modules(pathlib.Path(sysconfig.get_path("stdlib")))
  shuffle = random.Random(0).shuffle
  shuffle(modules)
  training: List[Pair] = []
  held_out: List[Pair] = []
  for pairs in modules:
    (held_out if len(held_out) < held_out_count else training).extend(pairs)
  shuffle(training)
  return training, held_out[:held_out_count]


def read_modules(root: pathlib.Path) -> List[List[Pair]]:
  """Returns the pairs of each top-level module or package in a folder."""
  modules = collections.defaultdict(list)
  for path in sorted(root.rglob("*.py")):
    parts = path.relative_to(root).with_suffix("").parts
    if _SKIPPED_FOLDERS.isdisjoint(parts):
      name = ".".join(part for part in parts if part != "__init__")
      modules[parts[0]] += _find_pairs(ast.parse(path.read_bytes()), name)
  # A text that occurs twice would have no single right answer.
  counts = collections.Counter(
    text for pairs in modules.values() for pair in pairs for text in pair
  )
  return [
    [pair for pair in pairs if all(counts[text] == 1 for text in pair)]
    for pairs in modules.values()
  ]


def _find_pairs(scope: ast.AST, prefix: str) -> Iterator[Pair]:
  for node in ast.iter_child_nodes(scope):
    if isinstance(node, ast.ClassDef):
      yield from _find_pairs(node, f"{prefix}.{node.name}")
    elif isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef)):
      docstring = ast.get_docstring(node) or ""
      words = re.split(r"\n\n|(?<=\.)\s", docstring)[0].split()
      if len(words) >= _MIN_WORDS:
        names = [x.arg for x in ast.walk(node.args) if isinstance(x, ast.arg)]
        arguments = ", ".join(x for x in names if x not in ("self", "cls"))
        yield Pair(" ".join(words), f"{prefix}.{node.name}({arguments})")
