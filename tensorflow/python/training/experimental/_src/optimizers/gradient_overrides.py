"""Keeps the loss scale out of the extra work of a `compute_gradients` override.

A wrapped optimizer gets the scaled loss. If its `compute_gradients` also clips
the gradients or adds weight decay to them, it would do that to scaled values,
and unscaling afterwards would give a wrong result. This module finds such ops
in the graph, and unscales the gradients before them.
"""

from typing import Callable, List, Optional, Sequence, Set

from ..compat import tf_graphs
from ..compat.type_aliases import Gradient, Operation, Tensor
from ..gradients import gradient_ops, postprocessing
from ..graph import traversal


def unscale_before_nonlinear_ops(
  scaled_loss: Tensor,
  gradients: Sequence[Optional[Gradient]],
  class_name: str,
  unscale: Callable[[Tensor], Tensor],
) -> List[bool]:
  """Unscales the raw gradients, if the override's work is not linear in them.

  Linear work, such as an all-reduce in float16, is better off with scaled
  gradients, and is left as it is.

  Args:
    scaled_loss: The product of the loss and the scale.
    gradients: The gradients that the override returned for that loss.
    class_name: The name of the class with the override.
    unscale: Divides a tensor by the scale.

  Returns:
    For each gradient, whether it is still scaled.

  Raises:
    ValueError: If the override changes the loss in a way that is not linear.
  """
  is_backward_op = postprocessing.is_backward_op
  result_ops = [
    None if g is None else gradient_ops.values(g).op for g in gradients
  ]
  needed_ops = traversal.ancestors(op for op in result_ops if op is not None)
  scale = scaled_loss.op.inputs[1]
  scaled_ops = traversal.float_descendants([scale])

  def breaks_scaling(op: Operation) -> bool:
    tests = postprocessing.is_nonlinear, postprocessing.adds_offset
    return any(test(op, scaled_ops.__contains__) for test in tests)

  ops_on_loss = traversal.float_descendants(
    [scaled_loss], lambda op: not is_backward_op(op)
  )
  used_ops = needed_ops | set(map(tf_graphs.original_op, needed_ops))
  if any(
    breaks_scaling(op) and not _only_reports(op, used_ops) for op in ops_on_loss
  ):
    raise ValueError(
      f"{class_name}.compute_gradients changes the loss, which is scaled by "
      "then. Make that change, such as adding a penalty, before the loss is "
      "given to the optimizer."
    )

  extra_ops = [op for op in scaled_ops & needed_ops if not is_backward_op(op)]
  if not any(map(breaks_scaling, extra_ops)):
    return [
      op is None
      or op in scaled_ops
      or not scaled_ops.isdisjoint(traversal.ancestors([op]))
      for op in result_ops
    ]
  for op in sorted(extra_ops, key=tf_graphs.op_id):
    for i, x in enumerate(op.inputs):
      if x.dtype.is_floating and x.op in scaled_ops and is_backward_op(x.op):
        tf_graphs.replace_input(op, i, gradient_ops.cast(unscale(x), x.dtype))
  return [op is None or is_backward_op(op) for op in result_ops]


def _only_reports(op: Operation, used_ops: Set[Operation]) -> bool:
  """Whether `op` leads only to such ops as a summary or an assertion."""
  downstream = {op} | traversal.float_descendants(op.outputs)
  has_unread_float = any(
    x.dtype.is_floating and not x.consumers()
    for later_op in downstream
    for x in later_op.outputs
  )
  return used_ops.isdisjoint(downstream) and not has_unread_float
