"""Keeps a loss scale out of what another's `compute_gradients` does itself."""

from typing import Callable, List, Optional, Sequence, Set

from ..base import tf_graphs
from ..base.aliases import Gradient, Operation, Tensor
from ..gradients import afterwork, gradient_ops
from ..graph import ancestry


def mend(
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
  needed = ancestry.ancestors(filter(None, makers))
  scaled = afterwork.reached([loss.op.inputs[1]], lambda op: True)

  def breaks(op: Operation) -> bool:
    tests = afterwork.is_curved, afterwork.is_offset
    return any(test(op, scaled.__contains__) for test in tests)

  before = afterwork.reached([loss], lambda op: not afterwork.is_backward(op))
  used = needed | set(map(tf_graphs.origin, needed))
  if any(breaks(op) and not _only_reports(op, used) for op in before):
    raise ValueError(
      f"{owner}.compute_gradients changes the loss, which is scaled by then. "
      "Make that change before the loss is given to the optimizer."
    )
  work = [op for op in scaled & needed if not afterwork.is_backward(op)]
  if not any(map(breaks, work)):
    return [
      op is None or op in scaled or bool(ancestry.ancestors([op]) & scaled)
      for op in makers
    ]
  for op in sorted(work, key=tf_graphs.op_id):
    for i, x in enumerate(op.inputs):
      if x.dtype.is_floating and x.op in scaled and afterwork.is_backward(x.op):
        tf_graphs.replace_input(op, i, gradient_ops.cast(unscale(x), x.dtype))
  return [op is None or afterwork.is_backward(op) for op in makers]


def _only_reports(op: Operation, used: Set[Operation]) -> bool:
  """Whether all that `op` leads to is such as a summary or an assertion."""
  later = {op} | afterwork.reached(op.outputs, lambda op: True)
  ends = [x for each in later for x in each.outputs if not x.consumers()]
  return used.isdisjoint(later) and not any(x.dtype.is_floating for x in ends)
