"""Warns of programs that would stop at the wrong time, or never.

`global_step` counts updates, and `max_steps` relies on that.
"""

from typing import Sequence

from tensorflow.python.training import training_util

from ..compat import call_stack, tf_graphs, tf_variables
from ..compat.type_aliases import Operation
from ..graph import op_types, traversal, variable_access
from ..utils import warn


def warn_if_global_step_missing() -> None:
  """Warns under Estimator that the optimizer was given no `global_step`."""
  if call_stack.in_estimator() and training_util.get_global_step() is not None:
    _warn_of_global_step()


def warn_if_step_counts_runs(train_op: Operation) -> None:
  """Warns if a finished graph increments the global step after `train_op`."""
  step = training_util.get_global_step()
  if not hasattr(step, "assign"):
    return
  chained_ops = traversal.descendants(
    [train_op], among=traversal.ops_created_since(train_op)
  )
  if any(
    op in chained_ops
    and tf_graphs.control_flow_context(op) is None
    and op.type not in op_types.IF
    for op in variable_access.writers_since(
      train_op, tf_variables.components(step)[0]
    )
  ):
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


def _warn_of_global_step() -> None:
  warn.once(
    "`global_step` is not left to the AccumulatingOptimizer to increment. If "
    "every run increments it, it counts micro-batches and not updates, and so "
    "do `max_steps` and schedules. Pass it to `minimize` and increment it "
    "nowhere else, or multiply those lengths by `steps`."
  )
