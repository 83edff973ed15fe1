"""Finds the ops that a run has to execute."""

from typing import Iterable, Set

from ..base.aliases import Operation


def ancestors(roots: Iterable[Operation]) -> Set[Operation]:
  """`roots` and all that they wait for, by data or control edges."""
  found: Set[Operation] = set(roots)
  pending = list(found)
  while pending:
    op = pending.pop()
    for source in [*(tensor.op for tensor in op.inputs), *op.control_inputs]:
      if source not in found:
        found.add(source)
        pending.append(source)
  return found
