"""Keeps a loss scale out of what another's `compute_gradients` does itself."""

from typing import Callable, List, Optional, Sequence, Set

from ..compat import tf_graphs
from ..compat.type_aliases import Gradient, Operation, Tensor
from ..gradients import gradient_ops, postprocessing
from ..graph import traversal


def unscale_before_nonlinear_ops(
  loss: Tensor,
  gradients: Sequence[Optional[Gradient]],
  owner: str,
  unscale: Callable[[Tensor], Tensor],
) -> List[bool]:
  """Has work that does not commute with the scale see unscaled gradients.

  Other work, such as an all-reduce in float16, is better off with scaled ones.

  Args:
    loss: The product of the loss and the scale.
    gradients: What the override made of it.
    owner: The name of its class.
    unscale: Divides by the scale.

  Returns:
    For each gradient, whether it still holds the scale.
  """
  makers = [None if g is None else gradient_ops.values(g).op for g in gradients]
  needed = traversal.ancestors(filter(None, makers))
  scaled = traversal.float_descendants([loss.op.inputs[1]], lambda op: True)

  def breaks(op: Operation) -> bool:
    tests = postprocessing.is_nonlinear, postprocessing.adds_offset
    return any(test(op, scaled.__contains__) for test in tests)

  before = traversal.float_descendants(
    [loss], lambda op: not postprocessing.is_backward_op(op)
  )
  used = needed | set(map(tf_graphs.original_op, needed))
  if any(breaks(op) and not _only_reports(op, used) for op in before):
    raise ValueError(
      f"{owner}.compute_gradients changes the loss, which is scaled by then. "
      "Make that change before the loss is given to the optimizer."
    )
  work = [op for op in scaled & needed if not postprocessing.is_backward_op(op)]
  if not any(map(breaks, work)):
    return [
      op is None or op in scaled or bool(traversal.ancestors([op]) & scaled)
      for op in makers
    ]
  for op in sorted(work, key=tf_graphs.op_id):
    for i, x in enumerate(op.inputs):
      if (
        x.dtype.is_floating
        and x.op in scaled
        and postprocessing.is_backward_op(x.op)
      ):
        tf_graphs.replace_input(op, i, gradient_ops.cast(unscale(x), x.dtype))
  return [op is None or postprocessing.is_backward_op(op) for op in makers]


def _only_reports(op: Operation, used: Set[Operation]) -> bool:
  """Whether all that `op` leads to is such as a summary or an assertion."""
  later = {op} | traversal.float_descendants(op.outputs, lambda op: True)
  ends = [x for each in later for x in each.outputs if not x.consumers()]
  return used.isdisjoint(later) and not any(x.dtype.is_floating for x in ends)
