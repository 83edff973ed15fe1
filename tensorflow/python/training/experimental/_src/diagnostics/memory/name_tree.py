"""Sums bytes by name scope, in a few rows that explain all of them."""

import collections
import re
from typing import Dict, Iterable, List, Set, Tuple

_Path = Tuple[str, ...]

_ROWS = 10
# What Grappler adds to the name of an op that it has inlined.
_INLINED = re.compile(r"_tfg_.*")
# The backward pass and the copies repeat the scopes of the forward pass.
_PASS = re.compile(r"^(.*/)?(gradients|gradient_tape|recompute)(_\d+)?/")
_NUMBER = re.compile(r"\d+$")


def rows(sizes: Iterable[Tuple[str, int]]) -> List[Tuple[str, int]]:
  """Up to ten (scope, bytes) pairs, largest first, from (op name, bytes) pairs.

  Numbered scopes, as of layers, count together under a name with a `*`. The
  largest scope is split for as long as there are rows to spare.
  """
  leaves: Dict[_Path, int] = collections.Counter()
  for name, size in sizes:
    leaves[_path(name)] += size
  least = sum(leaves.values()) / 50
  shown = _children((), leaves)
  whole: Set[_Path] = set()
  while True:
    ranked = sorted(shown, key=lambda path: (-shown[path], path))
    large = [path for path in ranked if shown[path] >= least]
    scope = next((path for path in large if path not in whole), None)
    if scope is None:
      return [("/".join(path), shown[path]) for path in large[:_ROWS]]
    below = _children(scope, leaves)
    parts = [size for size in below.values() if size >= least]
    explains = sum(parts) >= shown[scope] - least
    if explains and scope not in below and len(large + parts) - 1 <= _ROWS:
      del shown[scope]
      shown.update(below)
    else:
      whole.add(scope)


def _path(name: str) -> _Path:
  plain = _PASS.sub("", _INLINED.sub("", name))
  return tuple(
    _NUMBER.sub("*", re.sub("_grad$", "", part)) for part in plain.split("/")
  )


def _children(scope: _Path, leaves: Dict[_Path, int]) -> Dict[_Path, int]:
  found: Dict[_Path, int] = collections.defaultdict(int)
  for path, size in leaves.items():
    if path[: len(scope)] == scope:
      found[path[: len(scope) + 1]] += size
  return found
