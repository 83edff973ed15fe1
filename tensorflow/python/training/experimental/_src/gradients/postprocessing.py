"""Finds the ops that were applied to gradients after the backward pass.

Clipping, noise and weight decay are examples. They matter because an op that is
not linear commutes neither with a loss scale nor with a sum over micro-batches.
"""

from typing import Callable, Iterable, List, Optional, Set

from ..compat import tf_graphs
from ..compat.type_aliases import Gradient, Operation
from ..graph import name_scopes, op_types, traversal
from . import gradient_ops

# Tells whether an op's output depends on the values of interest.
DependencyTest = Callable[[Operation], bool]


def is_backward_op(op: Operation) -> bool:
  """Whether `tf.gradients` or a tape made `op`, to judge by its name."""
  name = op.name
  # The user's own scope may be named `gradients` too.
  scope = op.graph.get_name_scope() or ""
  if name.startswith(scope + "/"):
    name = name[len(scope) :]
  return bool(name_scopes.BACKWARD_PATTERN.search(name))


def ops_after_backward_pass(
  gradients: Iterable[Optional[Gradient]],
) -> Set[Operation]:
  """Returns the ops by which values get from a backward pass to `gradients`."""

  def float_producers(op: Operation) -> List[Operation]:
    if is_backward_op(op):
      return []
    return [x.op for x in traversal.float_tensors(op.inputs)]

  values = [gradient_ops.values(g) for g in gradients if g is not None]
  roots = [x.op for x in values if tf_graphs.is_symbolic(x)]
  upstream = set(traversal.walk(roots, float_producers))
  raw_gradients = [
    x for op in upstream if is_backward_op(op) for x in op.outputs
  ]
  return traversal.float_descendants(
    raw_gradients, lambda op: op in upstream and not is_backward_op(op)
  )


def find_nonlinear_op(later_ops: Set[Operation]) -> Optional[Operation]:
  """Returns the first op that is not linear, of `ops_after_backward_pass`."""

  def depends_on_gradient(op: Operation) -> bool:
    return op in later_ops or is_backward_op(op)

  found = (op for op in later_ops if is_nonlinear(op, depends_on_gradient))
  return min(found, key=tf_graphs.op_id, default=None)


def find_noise(later_ops: Set[Operation]) -> Optional[Operation]:
  """Like `find_nonlinear_op`, for an op that adds random numbers."""

  def list_other_terms(op: Operation) -> List[Operation]:
    if op.type not in op_types.BLENDS | op_types.VIEW:
      return []
    sources = [x.op for x in traversal.float_tensors(op.inputs)]
    return [x for x in sources if not (x in later_ops or is_backward_op(x))]

  found = (
    op
    for op in later_ops
    if op.type in op_types.ADD_OR_SUBTRACT
    and any(
      op_types.is_random(x.type) for x in traversal.walk([op], list_other_terms)
    )
  )
  return min(found, key=tf_graphs.op_id, default=None)


def is_nonlinear(op: Operation, varies: DependencyTest) -> bool:
  """Whether `op` is known not to be affine in the inputs that vary."""
  if op.type in op_types.NONLINEAR:
    return True
  is_product = op.type in op_types.PRODUCT
  if is_product:
    return all(varies(x.op) for x in op.inputs)
  return "Div" in op.type and varies(op.inputs[1].op)


def adds_offset(op: Operation, varies: DependencyTest) -> bool:
  """Whether `op` adds a term that does not vary to the inputs that do."""
  return op.type in op_types.ADD_OR_SUBTRACT and not all(
    varies(x.op) for x in op.inputs
  )
