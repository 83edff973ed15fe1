"""A `cond` that stays one `If` op, and so costs next to nothing when idle.

Lowered to Switch and Merge, a `cond` costs time for each tensor that its
branches use, in every run. An `If` costs time for each of its inputs, so its
branches open variables by name instead of being handed them.
"""

from typing import Any, Callable, Dict, Optional, Set

from tensorflow.python.framework import config, ops
from tensorflow.python.ops import (
  control_flow_util,
  resource_variable_ops,
  variables,
)

from . import tf_compat

_HANDLE = "VarHandleOp"
# Not a string, so that a MetaGraph leaves this collection out.
_NOTES = ("tf_headroom", "functional_if")


def can_stand_here() -> bool:
  """Whether such an `If` is known to be right in the default graph.

  It runs on one device and cannot write reference variables. TensorFlow has
  been seen to drop one from a lowered `cond`, so it nests only in its own kind.
  """
  graph = ops.get_default_graph()
  if graph.building_function:
    return _opener_of(graph) is not None
  kinds = {device.device_type for device in config.list_physical_devices()}
  return (
    control_flow_util.EnableControlFlowV2(graph)
    and tf_compat.resource_variables_enabled()
    and tf_compat.control_flow_scope() is None
    and kinds <= {"CPU", "XLA_CPU"}
    and _notes(graph).variables_suit()
  )


def open_by_name(variable: Any) -> None:
  """Lets branches open `variable`, by which nobody will differentiate."""
  if tf_compat.outer_graph() is not None:
    _notes(variable.graph).bookkeeping.add(variable.handle.op)


def cond(
  predicate: Any, true_fn: Callable[[], Any], false_fn: Callable[[], Any]
) -> tf_compat.Tensor:
  """`tf.cond` for branches that return one tensor, where `can_stand_here`."""
  graph = ops.get_default_graph()
  enclosing = _opener_of(graph)
  home = enclosing.home if enclosing else graph
  handles: Set[ops.Operation] = enclosing.handles if enclosing else set()

  def opening(fn: Callable[[], Any]) -> Callable[[], Any]:
    def branch() -> Any:
      inner = ops.get_default_graph()
      tf_compat.set_capturer(inner, _Opener(inner, home, handles))
      return fn()

    return branch

  def last_branch() -> Any:
    value = opening(false_fn)()
    if enclosing:  # What it takes in from now on are the inputs of this `If`.
      enclosing.only_passes_on = True
    return value

  try:
    result = tf_compat.cond(predicate, opening(true_fn), last_branch)
  finally:
    if enclosing:
      enclosing.only_passes_on = False
  if_op = result.op.inputs[0].op
  tf_compat.keep_functional(if_op)
  if handles and not enclosing:
    # A name opens a variable only on the device that holds it.
    tf_compat.colocate(if_op, handles)
  return result


class _Opener:
  """Stands in for a branch's `capture`, and opens variables in the branch.

  A weight that the branch itself uses is captured as usual, since
  `tf.gradients` finds no way from a copy of a handle back to its variable.

  Attributes:
    home: The Session's graph.
    handles: The handle ops of `home` that the outermost `If` has copied.
    only_passes_on: Whether the branch is gathering an inner `If`'s inputs.
  """

  def __init__(
    self, branch: Any, home: ops.Graph, handles: Set[ops.Operation]
  ) -> None:
    self.home = home
    self.handles = handles
    self.only_passes_on = False
    self._branch = branch
    self._capture = tf_compat.capturer(branch)
    self._opened: Dict[ops.Operation, tf_compat.Tensor] = {}

  def __call__(self, tensor: Any, *args: Any, **kwargs: Any) -> Any:
    at_home = getattr(tensor, "graph", None) is self.home
    if not at_home or not self._may_open(tensor.op):
      return self._capture(tensor, *args, **kwargs)
    op = tensor.op
    if op not in self._opened:
      attrs = {k: v for k, v in op.node_def.attr.items() if k[0] != "_"}
      with self._branch.control_dependencies(None):
        copy = self._branch.create_op(_HANDLE, [], attrs=attrs)
      self._opened[op] = copy.outputs[0]
      self.handles.add(op)
    return self._opened[op]

  def _may_open(self, op: ops.Operation) -> bool:
    return op.type == _HANDLE and (
      self.only_passes_on or _notes(self.home).is_no_weight(op)
    )


def _opener_of(graph: ops.Graph) -> Optional[_Opener]:
  capture = tf_compat.capturer(graph)
  return capture if isinstance(capture, _Opener) else None


class _Notes:
  """What is known of a graph's variables, so that no `cond` rescans them."""

  def __init__(self, graph: ops.Graph) -> None:
    self.bookkeeping: Set[ops.Operation] = set()
    self._graph = graph
    self._count = 0
    self._suit = True
    self._trainable: Set[ops.Operation] = set()

  def variables_suit(self) -> bool:
    """Whether all are plain resource variables on one local device."""
    known = variables.global_variables() + variables.local_variables()
    if len(known) != self._count:
      self._count = len(known)
      self._suit = (
        all(type(v) is resource_variable_ops.ResourceVariable for v in known)
        and len({v.device for v in known}) <= 1
        and not any("/job:" in v.device for v in known)
      )
      self._trainable = {v.op for v in known if self._suit and v.trainable}
    return self._suit

  def is_no_weight(self, op: ops.Operation) -> bool:
    """Whether the handle `op` is of our own state, or of a slot."""
    if op in self._trainable:
      return False
    group = op.colocation_groups()[0].decode()[len("loc:@") :]
    return op in self.bookkeeping or (
      group != op.name
      and self._graph.get_operation_by_name(group).type == _HANDLE
    )


def _notes(graph: ops.Graph) -> _Notes:
  held = graph.get_collection_ref(_NOTES)
  if not held:
    held.append(_Notes(graph))
  return held[0]
