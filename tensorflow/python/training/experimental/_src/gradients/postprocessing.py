"""Finds what was done to gradients after the backward pass that made them."""

import re
from typing import Callable, Iterable, List, Optional, Set

from ..compat import tf_graphs
from ..compat.type_aliases import Gradient, Operation, Tensor
from ..graph import traversal
from . import gradient_ops

_BACKWARD = re.compile(r"(^|/)(gradients|gradient_tape)(_\d+)?/")
_CURVED = (
  "Abs",
  "ClipByValue",
  "EuclideanNorm",
  "Greater",
  "GreaterEqual",
  "L2Loss",
  "Less",
  "LessEqual",
  "Log",
  "Maximum",
  "Minimum",
  "Pow",
  "Rsqrt",
  "Sign",
  "Sqrt",
  "Square",
  "Tanh",
)
_SUMS = ("Add", "AddN", "AddV2", "Sub")


def is_backward_op(op: Operation) -> bool:
  # The user's scope may be named `gradients` too.
  scope = op.graph.get_name_scope() or ""
  own = op.name[len(scope) :] if op.name.startswith(scope + "/") else op.name
  return bool(_BACKWARD.search(own))


def ops_after_backward_pass(
  gradients: Iterable[Optional[Gradient]],
) -> Set[Operation]:
  """The ops by which numbers get from a backward pass to `gradients`."""
  values = [gradient_ops.values(g) for g in gradients if g is not None]
  pending = [x.op for x in values if tf_graphs.is_symbolic(x)]
  seen: Set[Operation] = set()
  while pending:
    op = pending.pop()
    if op not in seen:
      seen.add(op)
      pending += (
        [] if is_backward_op(op) else [x.op for x in _floats(op.inputs)]
      )
  sources = [x for op in seen if is_backward_op(op) for x in op.outputs]
  return traversal.float_descendants(
    sources, lambda op: op in seen and not is_backward_op(op)
  )


def is_nonlinear(op: Operation, varying: Callable[[Operation], bool]) -> bool:
  """Whether `op` is known not to be affine in the inputs that vary."""
  marks = [varying(x.op) for x in op.inputs]
  is_product = op.type in ("Mul", "MatMul") and all(marks)
  return op.type in _CURVED or is_product or ("Div" in op.type and marks[1])


def adds_offset(op: Operation, varying: Callable[[Operation], bool]) -> bool:
  """Whether `op` adds something to the inputs that vary."""
  return op.type in _SUMS and not all(varying(x.op) for x in op.inputs)


def _floats(tensors: Iterable[Tensor]) -> List[Tensor]:
  """With what holds floats: complex numbers, and a loop's lists."""
  return [
    x
    for x in tensors
    if x.dtype.is_floating or x.dtype.is_complex or x.dtype.name == "variant"
  ]
