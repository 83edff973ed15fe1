"""Finds the ops that a run has to execute."""

from typing import Iterable, Optional, Sequence, Set

from ..base import tf_compat
from ..base.aliases import Operation, Variable

# These read only the shape of their input.
OF_SHAPE = (
  "OnesLike",
  "Rank",
  "Shape",
  "ShapeN",
  "Size",
  "VariableShape",
  "ZerosLike",
)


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


def variable_behind(
  tensor: object, variables: Sequence[Variable]
) -> Optional[Variable]:
  """One of `variables` whose value, and not only its shape, `tensor` needs."""
  if not tf_compat.is_symbolic(tensor):
    return None
  graph = tensor.graph
  captures = {
    id(inner): outer for outer, inner in getattr(graph, "captures", ())
  }
  sources = {
    id(copy.handle if hasattr(copy, "handle") else copy.op.outputs[0]): variable
    for variable in variables
    for copy in tf_compat.components(variable)
  }
  seen: Set[Operation] = set()
  pending = [tensor]
  while pending:
    x = pending.pop()
    found = sources.get(id(captures.get(id(x), x)))
    if found is not None:
      return found
    if x.op not in seen and x.op.type not in OF_SHAPE:
      seen.add(x.op)
      pending += x.op.inputs
  return None
