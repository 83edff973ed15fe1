"""Finds the ops that a run has to execute."""

from typing import Any, Iterable, Set

from tensorflow.python.framework import ops


def ancestors(roots: Iterable[ops.Operation]) -> Set[ops.Operation]:
  """`roots` and all that they wait for, by data or control edges."""
  found: Set[Any] = set(roots)
  pending = list(found)
  while pending:
    op = pending.pop()
    for source in [*(tensor.op for tensor in op.inputs), *op.control_inputs]:
      if source not in found:
        found.add(source)
        pending.append(source)
  return found
