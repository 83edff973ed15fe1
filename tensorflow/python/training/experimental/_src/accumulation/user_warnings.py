"""Warns of work per micro-batch that the user may have meant per update.

With accumulation, the train op runs once per micro-batch, and so does whatever
is built around it, such as clipping, a moving average or a step counter.
"""

from typing import Iterable, Optional, Sequence

from tensorflow.python.framework import ops
from tensorflow.python.training import moving_averages, training_util

from ..compat import call_stack, tf_graphs, tf_variables
from ..compat.type_aliases import Gradient, Operation, Variable
from ..gradients import postprocessing
from ..graph import op_types, traversal, variable_access
from ..utils import warn


def warn_if_gradients_clipped(gradients: Iterable[Optional[Gradient]]) -> None:
  """Warns if a nonlinear op lies between the backward pass and the window."""
  later_ops = postprocessing.ops_after_backward_pass(gradients)

  def depends_on_gradient(op: Operation) -> bool:
    return op in later_ops or postprocessing.is_backward_op(op)

  if any(
    postprocessing.is_nonlinear(op, depends_on_gradient) for op in later_ops
  ):
    warn.once(
      "Each micro-batch's gradient is clipped, or changed in another way that "
      "is not linear, so the update is not the large batch's. To do that once "
      "per update, pass it as `transform=`."
    )


def warn_if_wrapper_averages(opt: object) -> None:
  """Warns if `opt`, which wraps the accumulating optimizer, has an average."""
  average = moving_averages.ExponentialMovingAverage
  if any(isinstance(field, average) for field in vars(opt).values()):
    _warn_of_moving_average()


def warn_if_global_step_missing() -> None:
  """Warns under Estimator that the optimizer was given no `global_step`."""
  if call_stack.in_estimator() and training_util.get_global_step() is not None:
    _warn_of_global_step()


def warn_about_chained_ops(train_op: Operation) -> None:
  """Warns if a finished graph has an average or a count after `train_op`."""
  chained_ops = traversal.descendants(
    [train_op], among=traversal.ops_created_since(train_op)
  )

  def is_written_in_every_run(variables: Sequence[Variable]) -> bool:
    return any(
      op in chained_ops
      and tf_graphs.control_flow_context(op) is None
      and op.type not in op_types.IF
      for variable in variables
      for op in variable_access.writers_since(
        train_op, tf_variables.components(variable)[0]
      )
    )

  averages = [
    variable
    for variable in ops.get_collection(ops.GraphKeys.GLOBAL_VARIABLES)
    if "ExponentialMovingAverage" in variable.name
  ]
  if is_written_in_every_run(averages):
    _warn_of_moving_average()
  step = training_util.get_global_step()
  if hasattr(step, "assign") and is_written_in_every_run([step]):
    _warn_of_global_step()


def warn_if_never_flushed(
  train_op: Operation, flushes: Sequence[Operation]
) -> None:
  """Warns under Estimator if no flush follows a train op with `steps=None`."""
  if not call_stack.in_estimator():
    return
  in_branch = any(op.graph is not train_op.graph for op in flushes)
  if not in_branch and train_op not in traversal.ancestors(flushes):
    warn.once(
      "With `steps=None`, Estimator makes no update until its input ends, and "
      "never reaches `max_steps`. Under a control dependency on the train op, "
      "build `tf.cond(due, opt.flush, tf.no_op)`, and give Estimator that."
    )


def _warn_of_moving_average() -> None:
  warn.once(
    "A moving average around the train op moves with every micro-batch, and "
    "not once per update. Put the averaging optimizer inside the "
    "AccumulatingOptimizer, or pass `on_update=lambda: "
    "average.apply(variables)`."
  )


def _warn_of_global_step() -> None:
  warn.once(
    "`global_step` is not left to the AccumulatingOptimizer to increment. If "
    "every run increments it, it counts micro-batches and not updates, and so "
    "do `max_steps` and schedules. Pass it to `minimize` and increment it "
    "nowhere else, or multiply those lengths by `steps`."
  )
