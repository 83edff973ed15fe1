"""Builds each `cond` in the form that is right, and then fastest, here."""

import contextlib
from typing import Any, Callable, ContextManager, Dict, Iterable, List, Optional

from tensorflow.python.eager import context
from tensorflow.python.framework import config, constant_op, ops, tensor_shape
from tensorflow.python.ops import (
  array_ops,
  control_flow_ops,
  control_flow_util,
  resource_variable_ops,
  variables,
)
from tensorflow.python.util import nest

from . import tf_compat

_HANDLE = "VarHandleOp"


def group(inputs: Any, name: Optional[str] = None) -> Any:
  """`tf.group` of a nest that may hold None, as eager ops return."""
  present = [x for x in nest.flatten(inputs) if x is not None]
  return control_flow_ops.group(present, name=name)


def following(inputs: Iterable[Any]) -> ContextManager[Any]:
  """`tf.control_dependencies` on inputs that may be None."""
  return ops.control_dependencies([x for x in inputs if x is not None])


def after(inputs: Iterable[Any], value: Any = True) -> tf_compat.Tensor:
  """A tensor that holds `value` once the ops or tensors `inputs` have run."""
  with following(inputs):
    return array_ops.identity(value)


def cond(
  predicate: Any, true_fn: Callable[[], Any], false_fn: Callable[[], Any]
) -> tf_compat.Tensor:
  """`tf.cond` for branches that return one tensor and may write variables."""
  if context.executing_eagerly() or isinstance(predicate, bool):
    return true_fn() if predicate else false_fn()
  graph = ops.get_default_graph()
  if graph.building_function:
    return tf_compat.cond(predicate, true_fn, false_fn)
  if not _can_be_functional(graph):
    with tf_compat.control_flow_v1():
      return tf_compat.cond(predicate, true_fn, false_fn)

  def with_own_handles() -> Any:
    _open_slots_in_branch(ops.get_default_graph(), graph)
    return true_fn()

  result = tf_compat.cond(predicate, with_own_handles, false_fn)
  # Switch and Merge ops cost time on every run, even in an idle branch.
  tf_compat.keep_functional(result.op.inputs[0].op)
  return result


def when(predicate: Any, make_op: Callable[[], Any]) -> tf_compat.Tensor:
  """Runs `make_op()` if `predicate` holds; the result tells whether it did."""
  return cond(
    predicate, lambda: after([make_op()]), lambda: constant_op.constant(False)
  )


def loop(count: Any, body: Callable[..., Any], values: Any, shapes: Any) -> Any:
  """Runs `values = body(i, values)` `count` times, strictly one by one."""

  def iterate(i: Any, current: Any) -> Any:
    result = body(i, current)
    return after(nest.flatten(result), i + 1), result

  with contextlib.ExitStack() as scopes:
    if not all(map(resource_variable_ops.is_resource_variable, _variables())):
      scopes.enter_context(tf_compat.control_flow_v1())
    return tf_compat.while_loop(
      lambda i, _: i < count,
      iterate,
      (0, values),
      shape_invariants=(tensor_shape.TensorShape([]), shapes),
      parallel_iterations=1,
    )[1]


def is_unconditional() -> bool:
  """Whether a new op stands in no `cond` or loop, and waits for nothing."""
  if context.executing_eagerly():
    return True
  in_scope = tf_compat.control_flow_scope() is not None
  return not in_scope and not control_flow_ops.no_op().control_inputs


def _can_be_functional(graph: ops.Graph) -> bool:
  """Whether a functional `If` can stand here.

  It runs on one device, cannot write reference variables, and is known to be
  dropped when it stands inside another `cond`.
  """
  known = _variables()
  kinds = {device.device_type for device in config.list_physical_devices()}
  return (
    control_flow_util.EnableControlFlowV2(graph)
    and tf_compat.resource_variables_enabled()
    and tf_compat.control_flow_scope() is None
    and all(type(v) is resource_variable_ops.ResourceVariable for v in known)
    and len({v.device for v in known}) <= 1
    and not any("/job:" in v.device for v in known)
    and kinds <= {"CPU", "XLA_CPU"}
  )


def _open_slots_in_branch(branch: Any, outer: Any) -> None:
  """Has a branch open slots by name, so that an idle run opens none.

  The variable that a slot is colocated with stays an input of the `If`, which
  keeps the branch on the slot's device.
  """
  capture = branch.capture
  opened: Dict[Any, tf_compat.Tensor] = {}

  def capture_or_open(tensor: Any, *args: Any, **kwargs: Any) -> Any:
    in_outer = getattr(tensor, "graph", None) == outer
    if not in_outer or tensor.op.type != _HANDLE:
      return capture(tensor, *args, **kwargs)
    op = tensor.op
    group = op.colocation_groups()[0].decode()
    owner = outer.get_operation_by_name(group[len("loc:@") :])
    if owner is op or owner.type != _HANDLE:
      return capture(tensor, *args, **kwargs)
    if op not in opened:
      capture(owner.outputs[0])
      attrs = {k: v for k, v in op.node_def.attr.items() if k[0] != "_"}
      with ops.control_dependencies(None):
        opened[op] = branch.create_op(_HANDLE, [], attrs=attrs).outputs[0]
    return opened[op]

  branch.capture = capture_or_open


def _variables() -> List[Any]:
  return variables.global_variables() + variables.local_variables()
