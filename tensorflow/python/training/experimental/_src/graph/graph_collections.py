"""Keeps a graph's collections and names as an unwrapped optimizer leaves them.

The library builds an optimizer's update inside a `cond`. Ops in a branch cannot
be fetched, so they must not stay in a collection from which programs fetch.
"""

import contextlib
from typing import Iterator

from absl import logging
from tensorflow.python.eager import context
from tensorflow.python.framework import ops

from ..compat.type_aliases import MaybeOp


@contextlib.contextmanager
def hide_enclosing_cond(outer_name_scope: str) -> Iterator[None]:
  """Hides the enclosing `cond` from the code that runs in the block.

  New variables get the names that they would have had outside the `cond`. The
  train ops and summaries that the block adds to collections are removed again.

  Args:
    outer_name_scope: The name scope that was current outside the `cond`.
  """
  if context.executing_eagerly():
    yield
    return
  graph = ops.get_default_graph()
  train_ops = graph.get_collection_ref(ops.GraphKeys.TRAIN_OP)
  summaries = graph.get_collection_ref(ops.GraphKeys.SUMMARIES)
  train_op_count, summary_count = len(train_ops), len(summaries)
  with graph.name_scope(outer_name_scope):
    yield
  if summaries[summary_count:]:
    logging.warning(
      "Summaries made during an update cannot be fetched, and are dropped: "
      "%s. Assign the value to a variable, and summarise that.",
      [summary.name for summary in summaries[summary_count:]],
    )
  del train_ops[train_op_count:], summaries[summary_count:]


def add_train_op(op: MaybeOp) -> None:
  """Adds `op` to the `TRAIN_OP` collection, as `Optimizer.minimize` does."""
  if not context.executing_eagerly():
    ops.add_to_collection(ops.GraphKeys.TRAIN_OP, op)
