"""Keeps a graph's collections free of ops that cannot be fetched."""

import contextlib
from typing import Iterator

from absl import logging
from tensorflow.python.eager import context
from tensorflow.python.framework import ops

from ..compat.type_aliases import MaybeOp


@contextlib.contextmanager
def hide_enclosing_cond(outer_name_scope: str) -> Iterator[None]:
  """Hides a `cond` from what is built inside it.

  Variables get the names that they would have outside, and no op that cannot
  be fetched is left in a collection.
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
  if not context.executing_eagerly():
    ops.add_to_collection(ops.GraphKeys.TRAIN_OP, op)
