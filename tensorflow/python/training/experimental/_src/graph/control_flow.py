"""Builds conditionals and loops in the form that suits the current graph.

TensorFlow has two forms of `cond`. Control flow v1 (Switch and Merge ops) can
write reference variables and span devices, but in every run it costs time for
each tensor that its branches use. One functional `If` op costs next to nothing
when its branch is idle, and so it is used wherever it is known to be right.
"""

import contextlib
from typing import (
  Any,
  Callable,
  Iterator,
  List,
  Optional,
  Tuple,
  TypeVar,
  Union,
)
import weakref

from tensorflow.python.eager import context
from tensorflow.python.framework import constant_op, ops, tensor_shape
from tensorflow.python.ops import (
  control_flow_ops,
  control_flow_util,
  gen_array_ops,
  gen_control_flow_ops,
  resource_variable_ops,
)
from tensorflow.python.util import nest

from ..compat import tf_checkpoints, tf_compat, tf_graphs, tf_variables
from ..compat.type_aliases import Graph, MaybeOp, Tensor
from . import control_deps, placement, traversal, variable_access

T = TypeVar("T")

_PLAIN_VARIABLE_CLASSES = (
  resource_variable_ops.ResourceVariable,
  tf_checkpoints.RestoreAwareVariable,
)
# The graphs of the branches that `functional_cond` has built.
_functional_branches: Any = weakref.WeakSet()
_graphs_across_devices: Any = weakref.WeakSet()
# For each graph, its number of variables, and whether they suited an `If`.
_variable_checks: Any = weakref.WeakKeyDictionary()


def cond(
  predicate: Union[bool, Tensor],
  true_fn: Callable[[], Tensor],
  false_fn: Callable[[], Tensor],
  large: bool = False,
  force_lowering: bool = False,
) -> Tensor:
  """Like `tf.cond`, for branches that return a tensor and may write variables.

  Args:
    predicate: Chooses the branch.
    true_fn: Builds the branch for a true predicate.
    false_fn: Builds the other branch.
    large: Whether a branch uses at least one tensor for each model variable.
      A v1 branch then gets no Switch op for each of those tensors.
    force_lowering: Whether to rule out a functional `If`. That op cannot hold
      ops that only a CPU can run, and starts only once all its inputs exist.
  """
  if context.executing_eagerly() or isinstance(predicate, bool):
    return true_fn() if predicate else false_fn()
  if not force_lowering and can_use_functional_if():
    return functional_cond(predicate, true_fn, false_fn)
  if ops.get_default_graph().building_function:
    return tf_compat.cond(predicate, true_fn, false_fn)

  def build_branch(fn: Callable[[], Tensor]) -> Tensor:
    if not large or tf_graphs.in_xla_function():
      return fn()
    with tf_graphs.without_switches(placement.current_device()):
      return fn()

  with tf_graphs.control_flow_v1():
    return tf_compat.cond(
      predicate, lambda: build_branch(true_fn), lambda: build_branch(false_fn)
    )


def run_if(
  predicate: Union[bool, Tensor],
  make_op: Callable[[], MaybeOp],
  large: bool = False,
  force_lowering: bool = False,
) -> Tensor:
  """Runs the op of `make_op()` if `predicate` is true; see `cond`.

  Returns:
    A bool tensor that tells whether the op ran, once it has finished.
  """
  return cond(
    predicate,
    lambda: control_deps.identity_after([make_op()], True),
    lambda: constant_op.constant(False),
    large,
    force_lowering,
  )


def can_use_functional_if() -> bool:
  """Whether an `If` op that is never lowered is right in the default graph.

  Such an op runs on one device, and cannot write reference variables.
  TensorFlow has been seen to drop one from a lowered `cond`, so it may nest
  only in another of its kind. A graph that names no device may still be run on
  another machine's GPU, so the branches must hold no strings.
  """
  graph = ops.get_default_graph()
  if context.executing_eagerly() or graph.building_function:
    return graph in _functional_branches
  return (
    control_flow_util.EnableControlFlowV2(graph)
    and tf_compat.resource_variables_enabled()
    and tf_graphs.current_control_flow() is None
    and placement.has_only_cpus()
    and graph not in _graphs_across_devices
    and _variables_suit_functional_if(graph)
  )


def rule_out_functional_if() -> None:
  """Notes that the default graph's branches are going to span devices."""
  _graphs_across_devices.add(ops.get_default_graph())


def functional_cond(
  predicate: Tensor,
  true_fn: Callable[[], Tensor],
  false_fn: Callable[[], Tensor],
  name: Optional[str] = None,
) -> Tensor:
  """Builds an `If` op that is never lowered. Ask `can_use_functional_if` first.

  The op gets the handle of every variable that its branches use. Opening the
  variables by name inside a branch would be faster. But importing the graph
  under a `tf.container` changes only the graph's own ops, so the branch would
  then train another copy of the model.
  """
  branches: List[Graph] = []

  def build_branch(fn: Callable[[], Tensor]) -> Tensor:
    branches.append(ops.get_default_graph())
    _functional_branches.add(branches[-1])
    result = fn()
    _disable_unused_writes(branches[-1], result)
    return result

  # Under a persistent tape, TensorFlow would wrap the `If` in a function call,
  # from which a Session drops the writes to variables.
  with tf_compat.recording.stop_recording():
    result = tf_compat.cond(
      predicate,
      lambda: build_branch(true_fn),
      lambda: build_branch(false_fn),
      name=name,
    )
  if_op = result.op.inputs[0].op
  tf_graphs.prevent_lowering(if_op)
  tf_graphs.remember_branch_graphs(if_op, branches)
  return result


def _disable_unused_writes(branch: Graph, result: Tensor) -> None:
  """Disables the writes that a Session would prune, and an `If` would run."""
  needed = traversal.ancestors([ops.convert_to_tensor(result).op])
  for op in branch.get_operations():
    if op not in needed and variable_access.handles_written_by([op]):
      _, never = gen_control_flow_ops.switch(False, False)
      tf_graphs.add_control_input(op, gen_array_ops.identity(never).op)


def _variables_suit_functional_if(graph: Graph) -> bool:
  """Whether all variables are plain resource variables on one local CPU."""
  variables = tf_variables.all_variables()
  # The answer is cached, since each sparse gradient builds a `cond`.
  checked_count, are_suited = _variable_checks.get(graph, (0, True))
  if checked_count != len(variables):
    devices = {variable.device for variable in variables}
    are_suited = (
      all(type(variable) in _PLAIN_VARIABLE_CLASSES for variable in variables)
      and len(devices) <= 1
      and not any("/job:" in x or placement.is_accelerator(x) for x in devices)
    )
    _variable_checks[graph] = len(variables), are_suited
  return are_suited


def fori_loop(
  count: Union[int, Tensor],
  body: Callable[[Tensor, T], T],
  carry: T,
  select_awaited: Callable[[T], object] = lambda carry: carry,
) -> T:
  """Runs `carry = body(i, carry)` for `i` from 0 to `count - 1`, as JAX's does.

  Iterations do not overlap: an op that uses `i` starts only when the previous
  iteration has made its whole carry. So only one iteration holds memory.

  Args:
    count: The number of iterations.
    body: Maps the index and the carry to the next carry.
    carry: A nest of tensors, whose static shapes must not change.
    select_awaited: Returns the part of a carry that `i` waits for. TensorFlow
      can prune the ops of the rest if nothing uses their results.
  """
  shapes = nest.map_structure(lambda value: value.shape, carry)

  def pair_with_index(i: Union[int, Tensor], current: T) -> Tuple[Tensor, T]:
    awaited = nest.flatten(select_awaited(current))
    return control_deps.identity_after(awaited, i), current

  def iterate(i: Tensor, current: T) -> Tuple[Tensor, T]:
    result = body(i, current)
    return pair_with_index(i + 1, result)

  variables = tf_variables.all_variables()
  with contextlib.ExitStack() as scopes:
    if not all(map(resource_variable_ops.is_resource_variable, variables)):
      scopes.enter_context(tf_graphs.control_flow_v1())
    result = tf_compat.while_loop(
      lambda i, _: i < count,
      iterate,
      pair_with_index(0, carry),
      shape_invariants=(tensor_shape.TensorShape([]), shapes),
      parallel_iterations=1,
    )
  return result[1] if nest.flatten(carry) else carry


def is_unconditional() -> bool:
  """Whether a new op would be in no `cond` or loop, and wait for nothing."""
  if context.executing_eagerly():
    return True
  if tf_graphs.current_control_flow() is not None:
    return False
  return not control_flow_ops.no_op().control_inputs


@contextlib.contextmanager
def at_top_level() -> Iterator[None]:
  """Leaves every `cond`, function, control dependency and name scope."""
  with ops.init_scope(), ops.get_default_graph().name_scope(None):
    yield
