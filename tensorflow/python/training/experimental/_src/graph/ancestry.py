"""Finds the ops that a run has to execute."""

from typing import Dict, Iterable, List, Optional, Sequence, Set

from ..base import tf_graphs, tf_variables
from ..base.aliases import Operation, Variable

SHAPE_READERS = ("Rank", "Shape", "ShapeN", "Size")
# These read only the shape of their input.
OF_SHAPE = (*SHAPE_READERS, "OnesLike", "VariableShape", "ZerosLike")
BACK_EDGES = ("NextIteration", "RefNextIteration")


def parents(op: Operation) -> List[Operation]:
  return [tensor.op for tensor in op.inputs] + list(op.control_inputs)


def in_order(unordered: Set[Operation]) -> List[Operation]:
  """The order of creation, mended where an op was given a younger input."""
  order: List[Operation] = []
  seen = set()
  newest_first = sorted(unordered, key=tf_graphs.op_id, reverse=True)
  stack = [(op, False) for op in newest_first]
  while stack:
    op, parents_done = stack.pop()
    if parents_done:
      order.append(op)
    elif op not in seen:
      seen.add(op)
      stack.append((op, True))
      above = (p for p in parents(op) if p in unordered)
      stack += [(p, False) for p in above if p.type not in BACK_EDGES]
  return order


def depths(order: Sequence[Operation]) -> Dict[Operation, int]:
  """The longest chain of these ops that ends at each. Parents come first."""
  found: Dict[Operation, int] = {}
  for op in order:
    found[op] = 1 + max((found.get(p, 0) for p in parents(op)), default=0)
  return found


def ancestors(roots: Iterable[Operation]) -> Set[Operation]:
  """`roots` and all that they wait for, by data or control edges."""
  found: Set[Operation] = set(roots)
  pending = list(found)
  while pending:
    op = pending.pop()
    for source in parents(op):
      if source not in found:
        found.add(source)
        pending.append(source)
  return found


def ancestors_across_captures(roots: Iterable[Operation]) -> Set[Operation]:
  """`ancestors`, also in the graphs around a branch, loop body or function."""
  found: Set[Operation] = set()
  pending = set(roots)
  while pending:
    found |= ancestors(pending)
    pending = {
      outer.op
      for graph in {op.graph for op in found}
      for outer, inner in getattr(graph, "captures", ())
      if inner.op in found and tf_graphs.is_symbolic(outer)
    } - found
  return found


def variable_behind(
  tensor: object, variables: Sequence[Variable]
) -> Optional[Variable]:
  """One of `variables` whose value, and not only its shape, `tensor` needs."""
  if not tf_graphs.is_symbolic(tensor):
    return None
  graph = tensor.graph
  captures = {
    id(inner): outer for outer, inner in getattr(graph, "captures", ())
  }
  sources = {
    id(copy.handle if hasattr(copy, "handle") else copy.op.outputs[0]): variable
    for variable in variables
    for copy in tf_variables.components(variable)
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
