"""Finds the side effects that a user's function asks for in a Session's graph.

Such a function does not run its updates. It adds them to collections, along
with its losses and summaries, whose ops belong to that one call.
"""

import contextlib
from typing import Any, Dict, Iterator, List, Sequence

from absl import logging
from tensorflow.python.framework import ops
from tensorflow.python.ops import array_ops
from tensorflow.python.util import nest

from ..compat import tf_graphs, tf_variables
from ..compat.type_aliases import Nest, Operation, Tensor
from ..graph import traversal, variable_access
from ..utils import warn

Collected = Dict[str, List[Any]]
_UPDATE_OPS = ops.GraphKeys.UPDATE_OPS


def warn_of_summaries(name: str, collected: Collected) -> None:
  if collected.get(ops.GraphKeys.SUMMARIES):
    logging.warning(
      f"Summaries made in `{name}` cannot be fetched, and are dropped. "
      "Summarize what is returned for the whole batch, or assign the value "
      "to a variable and summarize that."
    )


@contextlib.contextmanager
def divert_collections(micro_batch: Nest) -> Iterator[Dict[str, List[Tensor]]]:
  """Takes the block's losses, updates and summaries out of the collections.

  Otherwise `tf.losses.get_total_loss` would count them twice. A variable's
  regularizer stays, since it is made only once.

  Yields:
    A dict, which after the block holds the items taken from each collection.
  """
  graph = ops.get_default_graph()
  old_sizes = {key: len(graph.get_collection(key)) for key in graph.collections}
  input_ops = {x.op for x in nest.flatten(micro_batch)}
  diverted: Dict[str, List[Tensor]] = {}
  yield diverted

  def is_per_call(key: object, item: Any) -> bool:
    if key in (_UPDATE_OPS, ops.GraphKeys.SUMMARIES):
      return True
    is_tensor = isinstance(item, Tensor)
    if not is_tensor and not isinstance(item, Operation):
      return False
    if is_tensor and item.dtype.is_floating and "/Regularizer" not in item.name:
      return True
    op = item.op if is_tensor else item
    return not input_ops.isdisjoint(traversal.ancestors([op]))

  for key in graph.collections:
    collection = graph.get_collection_ref(key)
    new_items = collection[old_sizes.get(key, 0) :]
    del collection[old_sizes.get(key, 0) :]
    for item in new_items:
      if is_per_call(key, item):
        diverted.setdefault(key, []).append(item)
      else:
        collection.append(item)


def list_updates(
  name: str, start: Operation, outputs: Sequence[Tensor], collected: Collected
) -> List[Any]:
  """Returns a call's `UPDATE_OPS`, and Keras's updates of moving statistics.

  Keras layers do not put them into `UPDATE_OPS`. Any other write that nothing
  runs gets a warning.

  Args:
    name: The name of the argument that the function was passed as.
    start: An op that was created just before the call.
    outputs: The function's outputs.
    collected: The result of `divert_collections` for the call.
  """
  updates = list(collected.get(_UPDATE_OPS, ()))
  if not tf_graphs.in_session_graph():
    return updates  # A `tf.function` runs every write.
  # Statistics whose update is in another collection are meant to stand still.
  kept = [item for items in collected.values() for item in items]
  roots: List[Any] = [getattr(x, "op", x) for x in [*outputs, *kept]]
  running_ops = traversal.ancestors(roots)
  own_roots: List[Any] = [getattr(x, "op", x) for x in [*outputs, *updates]]
  own_ops = traversal.ancestors(own_roots)
  for variable in tf_variables.all_variables():
    component = tf_variables.components(variable)[0]
    if component.trainable:
      continue
    writers = variable_access.writers_since(start, component)
    idle_writers = [op for op in writers if op not in running_ops]
    if "moving_" in variable.name:
      # A lowered `If` runs only what its outputs need.
      exits = [_find_cond_exit(op, start) for op in idle_writers]
      updates += [
        array_ops.identity(op.outputs[0]) if op.outputs else op for op in exits
      ]
    elif not own_ops.issuperset(writers):
      warn.once(
        f"`{name}` builds an op that writes {variable.name}, and nothing "
        "runs it. To have it run, add it to `UPDATE_OPS` in "
        "that function."
      )
  return updates


def _find_cond_exit(op: Operation, outside: Operation) -> Operation:
  """Returns `op`, or the op that ends the v1 `cond` around it.

  Args:
    op: An op that may be in a branch.
    outside: An op outside the `cond`. It is returned if nothing waits for `op`.
  """
  context = tf_graphs.control_flow_context(outside)
  for descendant in traversal.walk([op], traversal.children):
    if tf_graphs.control_flow_context(descendant) is context:
      return descendant
  return outside
