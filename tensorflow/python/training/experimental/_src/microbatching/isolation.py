"""Keeps the copies of a user's function from disturbing one another."""

import contextlib
from typing import Any, Dict, Iterator, List, Sequence

from tensorflow.python.framework import ops
from tensorflow.python.util import nest

from ..compat import tf_variables
from ..compat.type_aliases import Nest, Operation, Tensor, Variable
from ..graph import traversal, variable_access


@contextlib.contextmanager
def kept_out_of_collections(
  micro_batch: Nest,
) -> Iterator[Dict[str, List[Tensor]]]:
  """Takes back the losses, updates and summaries that the block collects.

  Otherwise `tf.losses.get_total_loss` would count them twice. A variable's
  regularizer stays, since it is made only once.

  Yields:
    A dict, which afterwards holds what was taken from each collection.
  """
  graph = ops.get_default_graph()
  before = {key: len(graph.get_collection(key)) for key in graph.collections}
  inputs = {tensor.op for tensor in nest.flatten(micro_batch)}
  taken: Dict[str, List[Tensor]] = {}
  yield taken

  def is_per_call(key: object, item: Any) -> bool:
    if key in (ops.GraphKeys.UPDATE_OPS, ops.GraphKeys.SUMMARIES):
      return True
    is_tensor = isinstance(item, Tensor)
    if not is_tensor and not isinstance(item, Operation):
      return False
    if is_tensor and item.dtype.is_floating and "/Regularizer" not in item.name:
      return True
    return not inputs.isdisjoint(
      traversal.ancestors([getattr(item, "op", item)])
    )

  for key in graph.collections:
    items = graph.get_collection_ref(key)
    added = items[before.get(key, 0) :]
    del items[before.get(key, 0) :]
    for item in added:
      (taken.setdefault(key, []) if is_per_call(key, item) else items).append(
        item
      )


def snapshots_outdated_since(start: Operation) -> List[Variable]:
  """The variables with a snapshot that an op made after `start` may write."""
  known = tf_variables.all_variables()
  parts = [part for whole in known for part in tf_variables.components(whole)]
  return [
    v
    for v in parts
    if tf_variables.has_snapshot(v) and variable_access.writers_since(start, v)
  ]


@contextlib.contextmanager
def seeing_earlier_writes(
  written: Sequence[Variable], start: Tensor
) -> Iterator[None]:
  """Has the block read `written` only once the tensor `start` has its value.

  A parameter server or a `caching_device` would give every micro-batch the
  value from before the loop, and moving averages would go wrong.
  """
  with contextlib.ExitStack() as scopes:
    with ops.control_dependencies([start]):
      scopes.enter_context(tf_variables.bypass_snapshots(written))
    yield
