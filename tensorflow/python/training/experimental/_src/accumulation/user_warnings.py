"""Warns of work per micro-batch that the user may have meant per update."""

from typing import Iterable, Optional, Sequence

from tensorflow.python.framework import ops
from tensorflow.python.training import moving_averages, training_util

from ..compat import call_stack, tf_graphs, tf_variables
from ..compat.type_aliases import Gradient, Operation, Variable
from ..gradients import postprocessing
from ..graph import traversal, variable_access
from ..utils import warn


def warn_if_gradients_clipped(gradients: Iterable[Optional[Gradient]]) -> None:
  work = postprocessing.ops_after_backward_pass(gradients)

  def varies(op: Operation) -> bool:
    return op in work or postprocessing.is_backward_op(op)

  if any(postprocessing.is_nonlinear(op, varies) for op in work):
    warn.once(
      "Each micro-batch's gradient is clipped, or changed in another way that "
      "is not linear, so the update is not the large batch's. To do that once "
      "per update, pass it as `transform=`."
    )


def warn_if_wrapper_averages(opt: object) -> None:
  """For an optimizer that wraps the window's."""
  average = moving_averages.ExponentialMovingAverage
  if any(isinstance(field, average) for field in vars(opt).values()):
    _warn_of_average()


def warn_if_global_step_missing() -> None:
  """For a window that was given no `global_step`."""
  if call_stack.in_estimator() and training_util.get_global_step() is not None:
    _warn_of_step()


def warn_about_chained_ops(train_op: Operation) -> None:
  """For a finished graph, in which ops may have been chained to `train_op`."""
  first = tf_graphs.op_id(train_op)
  later = {train_op}
  for op in train_op.graph.get_operations():
    if tf_graphs.op_id(op) > first:
      parents = [x.op for x in op.inputs] + op.control_inputs
      later.update([] if later.isdisjoint(parents) else [op])

  def always_written(variables: Sequence[Variable]) -> bool:
    return any(
      op in later
      and tf_graphs.control_flow_context(op) is None
      and "If" not in op.type
      for variable in variables
      for op in variable_access.writers_since(
        train_op, tf_variables.components(variable)[0]
      )
    )

  every = ops.get_collection(ops.GraphKeys.GLOBAL_VARIABLES)
  if always_written([v for v in every if "ExponentialMovingAverage" in v.name]):
    _warn_of_average()
  step = training_util.get_global_step()
  if hasattr(step, "assign") and always_written([step]):
    _warn_of_step()


def warn_if_never_flushed(
  train_op: Operation, flushes: Sequence[Operation]
) -> None:
  """For a finished graph, whose window only a flush ends."""
  if not call_stack.in_estimator():
    return
  in_branch = any(op.graph is not train_op.graph for op in flushes)
  if not in_branch and train_op not in traversal.ancestors(flushes):
    warn.once(
      "With `steps=None`, Estimator makes no update until its input ends, and "
      "never reaches `max_steps`. Under a control dependency on the train op, "
      "build `tf.cond(due, opt.flush, tf.no_op)`, and give Estimator that."
    )


def _warn_of_average() -> None:
  warn.once(
    "A moving average around the train op moves with every micro-batch. For "
    "the large batch's, put its optimizer inside the AccumulatingOptimizer, or "
    "pass `on_update=lambda: average.apply(variables)`."
  )


def _warn_of_step() -> None:
  warn.once(
    "`global_step` is not raised by the AccumulatingOptimizer alone. Raised in "
    "every run, it counts micro-batches, and so do `max_steps` and schedules. "
    "Leave it to `minimize`, or else multiply those by `steps`."
  )
