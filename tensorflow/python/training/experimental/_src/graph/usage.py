"""Which variables some ops use, in a Session's graph and in a function alike.

A function knows a variable only by its handle, and some variables, such as a
random generator's, are listed nowhere. So each goes by its source: the handle
outside all functions, or a reference variable's own tensor.
"""

from typing import Dict, Iterable, List, Optional, Sequence, Set, Tuple

from tensorflow.python.framework import dtypes, ops

from ..base import tf_graphs, tf_tracing, tf_variables
from ..base.aliases import Operation, Tensor, Variable
from . import ancestry, writes

_HOLDERS = ("Placeholder", "VarHandleOp", "VariableV2")


def ops_since(start: Operation) -> List[Operation]:
  """The ops made after `start`, in its graph."""
  every = start.graph.get_operations()
  return [op for op in every if tf_graphs.op_id(op) > tf_graphs.op_id(start)]


def needed_by(tensors: Iterable[Tensor]) -> List[Tensor]:
  """The sources of what must be read or written for `tensors`, oldest first."""
  needed = ancestry.ancestors(tensor.op for tensor in tensors)
  holders = [op for op in needed if op.type in _HOLDERS]
  return _sources(
    x
    for op in sorted(holders, key=tf_graphs.op_id)
    for x in op.outputs
    if x.dtype == dtypes.resource or writes.is_reference(x)
  )


def written_since(start: Operation) -> List[Tensor]:
  """The sources of the variables that ops made after `start` may write."""
  initializers = {
    getattr(part, "initializer", None) for part in _known().values()
  }
  return written_by(op for op in ops_since(start) if op not in initializers)


def written_by(each: Iterable[Operation]) -> List[Tensor]:
  """The sources of the variables that these ops may write."""
  return _sources(
    x for op in each for x in op.inputs if writes.writes_variable(op, x)
  )


def name_of(source: Tensor) -> str:
  variable = _known().get(id(source))
  return "a variable" if variable is None else variable.name


def trainable(sources: Iterable[Tensor]) -> List[Variable]:
  """The trainable variables that have these sources."""
  known = _known()
  parts = [known[id(x)] for x in sources if id(x) in known]
  found = [tf_variables.container_of(part) for part in parts if part.trainable]
  return list({id(variable): variable for variable in found}.values())


def trained_outside(
  tensors: Iterable[Tensor], variables: Sequence[Variable]
) -> Optional[Variable]:
  """One of `variables` whose gradient would have to leave this function.

  `tf.gradients` follows an eager variable only from where the innermost
  function reads it, and drops the other paths without a word.
  """
  owners = {id(_source_of(p)): v for v in variables for p in _parts(v)}
  pending = [(x, False) for x in tensors]
  seen: Set[Tuple[int, bool]] = set()
  while pending:
    x, has_left = pending.pop()
    if has_left and id(x) in owners:
      return owners[id(x)]
    if (id(x), has_left) in seen or not tf_graphs.is_symbolic(x):
      continue
    seen.add((id(x), has_left))
    outer = _outer(x)
    if outer is not None:
      pending.append((outer, has_left or x.dtype != dtypes.resource))
    elif _has_gradient(x):
      pending += [(each, has_left) for each in x.op.inputs]
  return None


def _has_gradient(x: Tensor) -> bool:
  is_cut = x.op.type in (*ancestry.OF_SHAPE, "StopGradient")
  is_discrete = x.dtype.is_integer or x.dtype in (dtypes.bool, dtypes.string)
  return not (is_cut or is_discrete)


def _known() -> Dict[int, Variable]:
  """Each copy of each variable that is listed somewhere, by its source's id."""
  listed = tf_variables.all_variables()
  listed += tf_tracing.variables_read(ops.get_default_graph())
  return {id(_source_of(p)): p for whole in listed for p in _parts(whole)}


def _parts(variable: Variable) -> List[Variable]:
  return tf_variables.components(tf_variables.raw_variable(variable))


def _source_of(part: Variable) -> Tensor:
  return part.handle if hasattr(part, "handle") else part.op.outputs[0]


def _sources(tensors: Iterable[Tensor]) -> List[Tensor]:
  found = {}
  for x in tensors:
    while tf_graphs.is_symbolic(x):
      outer = x.op.inputs[0] if writes.is_carrier(x.op) else _outer(x)
      if outer is None:
        break
      x = outer
    found[id(x)] = x
  return list(found.values())


def _outer(x: Tensor) -> Optional[Tensor]:
  """What `x` stands for in the graph around its own, if it is a capture."""
  if x.op.type != "Placeholder":
    return None
  captures = getattr(x.graph, "captures", ())
  return next((outer for outer, inner in captures if inner is x), None)
