"""A `cond` that stays one `If` op, and so costs little when idle.

Lowered to Switch and Merge, a `cond` costs time for each tensor that its
branches use, in every run.

The `If` is handed every variable's handle. Opening them by name in the branch
would be faster, but an import sets a `tf.container` only on the graph's own
ops, so the branch would train another copy of the model.
"""

from typing import Any, Callable, Optional
import weakref

from tensorflow.python.eager import context
from tensorflow.python.framework import config, ops
from tensorflow.python.ops import (
  control_flow_util,
  resource_variable_ops,
)

from ..base import tf_compat, tf_graphs, tf_restores, tf_variables
from ..base.aliases import Graph, Tensor
from . import placement

_PLAIN = (resource_variable_ops.ResourceVariable, tf_restores.ListedVariable)
# The graphs of the branches that were built here.
_branches: Any = weakref.WeakSet()
# For each graph, how many variables it had, and whether they suited an `If`.
_verdicts: Any = weakref.WeakKeyDictionary()


def can_stand_here() -> bool:
  """Whether such an `If` is known to be right in the default graph.

  It runs on one device and cannot write reference variables. TensorFlow has
  been seen to drop one from a lowered `cond`, so it nests only in its own kind.
  A graph that names no device may yet be run on another machine's GPU, so its
  branches must hold no strings.
  """
  graph = ops.get_default_graph()
  if context.executing_eagerly() or graph.building_function:
    return graph in _branches
  kinds = {device.device_type for device in config.list_physical_devices()}
  return (
    control_flow_util.EnableControlFlowV2(graph)
    and tf_compat.resource_variables_enabled()
    and tf_graphs.control_flow_scope() is None
    and kinds <= {"CPU", "XLA_CPU"}
    and not placement.is_accelerator(placement.here())
    and _variables_suit(graph)
  )


def cond(
  predicate: Tensor,
  true_fn: Callable[[], Tensor],
  false_fn: Callable[[], Tensor],
  name: Optional[str] = None,
) -> Tensor:
  """`tf.cond` for branches that return one tensor, where `can_stand_here`."""

  def branch(fn: Callable[[], Tensor]) -> Tensor:
    _branches.add(ops.get_default_graph())
    return fn()

  result = tf_compat.cond(
    predicate, lambda: branch(true_fn), lambda: branch(false_fn), name=name
  )
  tf_graphs.keep_functional(result.op.inputs[0].op)
  return result


def _variables_suit(graph: Graph) -> bool:
  """Whether all are plain resource variables on one CPU of this process."""
  known = tf_variables.all_variables()
  count, suit = _verdicts.get(graph, (0, True))
  if count != len(known):  # Not for each `cond`, as each sparse sum builds one.
    suit = (
      all(type(v) in _PLAIN for v in known)
      and len({v.device for v in known}) <= 1
      and not any(
        "/job:" in v.device or placement.is_accelerator(v.device)
        for v in known[:1]
      )
    )
    _verdicts[graph] = len(known), suit
  return suit
