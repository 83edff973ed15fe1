"""Builds each `cond` in the form that is right, and then fastest, here."""

import contextlib
from typing import (
  Callable,
  ContextManager,
  Iterable,
  List,
  Optional,
  Tuple,
  TypeVar,
  Union,
)

from tensorflow.python.eager import context
from tensorflow.python.framework import constant_op, ops, tensor_shape
from tensorflow.python.ops import (
  array_ops,
  control_flow_ops,
  resource_variable_ops,
)
from tensorflow.python.util import nest

from ..base import tf_compat, tf_graphs, tf_variables
from ..base.aliases import Effect, Effects, Operation, Tensor, TensorLike
from . import functional_if, placement

T = TypeVar("T")


def group(inputs: Effects, name: Optional[str] = None) -> Operation:
  """`tf.group` of a nest that may hold None, as eager ops return."""
  return control_flow_ops.group(_ops(nest.flatten(inputs)), name=name)


def following(inputs: Iterable[Effect]) -> ContextManager[None]:
  """`tf.control_dependencies` on inputs that may be None."""
  return ops.control_dependencies(_ops(inputs))


def _ops(inputs: Iterable[Effect]) -> List[Effect]:
  # In TensorFlow 2.3 a branch can wait for an op outside it, but no tensor.
  present = (x for x in inputs if x is not None)
  return [x.op if tf_graphs.is_symbolic(x) else x for x in present]


def after(inputs: Iterable[Effect], value: TensorLike = True) -> Tensor:
  """A tensor that holds `value` once the ops or tensors `inputs` have run."""
  with following(inputs):
    return array_ops.identity(value)


def cond(
  predicate: Union[bool, Tensor],
  true_fn: Callable[[], Tensor],
  false_fn: Callable[[], Tensor],
  large: bool = False,
  asserts: bool = False,
) -> Tensor:
  """`tf.cond` for branches that return one tensor and may write variables.

  `large` says that a branch uses a tensor or more for each variable, and
  `asserts` that it may have ops which only a CPU can run.
  """
  if context.executing_eagerly() or isinstance(predicate, bool):
    return true_fn() if predicate else false_fn()
  if not asserts and functional_if.can_stand_here():
    return functional_if.cond(predicate, true_fn, false_fn)
  if ops.get_default_graph().building_function:
    return tf_compat.cond(predicate, true_fn, false_fn)

  def branch(fn: Callable[[], Tensor]) -> Tensor:
    if not large or tf_graphs.in_xla_function():
      return fn()
    with tf_graphs.without_switches(placement.here()):
      return fn()

  with tf_graphs.control_flow_v1():
    return tf_compat.cond(
      predicate, lambda: branch(true_fn), lambda: branch(false_fn)
    )


def when(
  predicate: Union[bool, Tensor],
  make_op: Callable[[], Effect],
  large: bool = False,
  asserts: bool = False,
) -> Tensor:
  """Runs `make_op()` if `predicate` holds; the result tells whether it did."""
  return cond(
    predicate,
    lambda: after([make_op()]),
    lambda: constant_op.constant(False),
    large,
    asserts,
  )


def skip_number() -> None:
  """Uses up the number that a `cond` would get.

  A v1 `cond`'s number is in the stored names of the variables made in it, so a
  train op must use up as many as it did when a checkpoint was written.
  """
  if not context.executing_eagerly():
    ops.get_default_graph().unique_name("cond")


def loop(
  count: Union[int, Tensor], body: Callable[[Tensor, T], T], values: T
) -> T:
  """Runs `values = body(i, values)` `count` times, strictly one by one.

  `values` is a nest of tensors, which keep their static shapes. Nothing of a
  turn that uses `i` starts before all of them are there.
  """
  shapes = nest.map_structure(lambda value: value.shape, values)

  def iterate(i: Tensor, current: T) -> Tuple[Tensor, T]:
    result = body(i, current)
    return after(nest.flatten(result), i + 1), result

  known = tf_variables.all_variables()
  with contextlib.ExitStack() as scopes:
    if not all(map(resource_variable_ops.is_resource_variable, known)):
      scopes.enter_context(tf_graphs.control_flow_v1())
    result = tf_compat.while_loop(
      lambda i, _: i < count,
      iterate,
      (after(nest.flatten(values), 0), values),
      shape_invariants=(tensor_shape.TensorShape([]), shapes),
      parallel_iterations=1,
    )
  return result[1] if nest.flatten(values) else values


def name_scope() -> str:
  """The current name scope, in the form in which it can be entered again."""
  if context.executing_eagerly():
    return ""
  scope = ops.get_default_graph().get_name_scope()
  return scope + "/" if scope else ""


def is_unconditional() -> bool:
  """Whether a new op stands in no `cond` or loop, and waits for nothing."""
  if context.executing_eagerly():
    return True
  in_scope = tf_graphs.control_flow_scope() is not None
  return not in_scope and not control_flow_ops.no_op().control_inputs
