"""Warns of work per micro-batch that the user may have meant per update."""

from typing import Iterable, Optional, Sequence

from tensorflow.python.framework import ops
from tensorflow.python.training import moving_averages, training_util

from ..base import tf_callers, tf_graphs, tf_variables, warn
from ..base.aliases import Gradient, Operation, Variable
from ..gradients import afterwork
from ..graph import ancestry, writes


def about_gradients(gradients: Iterable[Optional[Gradient]]) -> None:
  work = afterwork.leading_to(gradients)

  def varies(op: Operation) -> bool:
    return op in work or afterwork.is_backward(op)

  if any(afterwork.is_curved(op, varies) for op in work):
    warn.once(
      "Each micro-batch's gradient is clipped, or changed in another way that "
      "is not linear, so the update is not the large batch's. To do that once "
      "per update, pass it as `transform=`."
    )


def about_outer(opt: object) -> None:
  """For an optimizer that wraps the window's."""
  average = moving_averages.ExponentialMovingAverage
  if any(isinstance(field, average) for field in vars(opt).values()):
    _warn_of_average()


def about_missing_step() -> None:
  """For a window that was given no `global_step`."""
  if tf_callers.in_estimator() and training_util.get_global_step() is not None:
    _warn_of_step()


def about_followers(train_op: Operation) -> None:
  """For a finished graph, in which ops may have been chained to `train_op`."""
  first = tf_graphs.op_id(train_op)
  later = {train_op}
  for op in train_op.graph.get_operations():
    if tf_graphs.op_id(op) > first:
      parents = [x.op for x in op.inputs] + op.control_inputs
      later.update([] if later.isdisjoint(parents) else [op])

  def always_written(variables: Sequence[Variable]) -> bool:
    return any(
      op in later and tf_graphs.flow_context(op) is None and "If" not in op.type
      for variable in variables
      for op in writes.since(train_op, tf_variables.components(variable)[0])
    )

  every = ops.get_collection(ops.GraphKeys.GLOBAL_VARIABLES)
  if always_written([v for v in every if "ExponentialMovingAverage" in v.name]):
    _warn_of_average()
  step = training_util.get_global_step()
  if hasattr(step, "assign") and always_written([step]):
    _warn_of_step()


def about_flushes(train_op: Operation, flushes: Sequence[Operation]) -> None:
  """For a finished graph, whose window only a flush ends."""
  if not tf_callers.estimator_is_training():
    return
  in_branch = any(op.graph is not train_op.graph for op in flushes)
  if not in_branch and train_op not in ancestry.ancestors(flushes):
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
