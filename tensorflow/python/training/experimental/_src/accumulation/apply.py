"""Calls the user's code in an update: `transform`, the optimizer, `on_update`.

That code can do anything, so its results are checked here. An optimizer may
increment the global step or ignore it, and the step must rise by exactly 1 in
either case.
"""

from typing import Any, Callable, List, Optional, Sequence, Set, Tuple

from tensorflow.python.framework import tensor_util
from tensorflow.python.ops import control_flow_ops, math_ops, state_ops
from tensorflow.python.util import nest

from ..compat import tf_graphs, tf_variables
from ..compat.type_aliases import (
  GradAndVar,
  MaybeOp,
  MaybeOps,
  Operation,
  Transform,
  Variable,
)
from ..distribute import replicas as replicas_lib
from ..gradients import gradient_pairs
from ..graph import (
  buffer_reuse,
  control_deps,
  op_types,
  ordering,
  traversal,
  variable_access,
)
from ..offloading import host_update

# Maps (gradient, variable) pairs and the global step to the update's op.
ApplyFn = Callable[[List[GradAndVar], Optional[Variable]], MaybeOp]


def run_transforms(
  transforms: Sequence[Transform], pairs: List[GradAndVar]
) -> List[GradAndVar]:
  """Runs the transforms, and returns the pairs that still have a gradient."""
  variable_ids = {id(variable) for _, variable in pairs}
  for transform in transforms:
    result = transform(list(pairs))
    try:
      pairs = gradient_pairs.drop_missing(gradient_pairs.convert_pairs(result))
      if not variable_ids.issuperset(id(variable) for _, variable in pairs):
        raise ValueError("It returned a variable that it was not given.")
      if len({id(variable) for _, variable in pairs}) < len(pairs):
        raise ValueError("It returned a variable twice.")
    except (TypeError, ValueError) as error:
      raise ValueError(
        "`transform` must map (gradient, variable) pairs to such pairs, and "
        f"{transform!r} does not: {error}"
      ) from error
  return pairs


def apply_gradients(
  apply_fn: ApplyFn,
  pairs: List[GradAndVar],
  global_step: Optional[Variable],
  replicas: replicas_lib.Replicas,
  start: Optional[Operation] = None,
  on_host: Optional[host_update.HostUpdate] = None,
) -> Tuple[Operation, Set[Operation]]:
  """Applies gradients that are summed already, and adds 1 to `global_step`.

  A few variables are updated at a time. If `start` marks a position before the
  ops that make the gradients, those ops are put in that order too. With
  `on_host`, the optimizer runs there.

  Returns:
    The op, and the result of `ordering.stagger_updates`.
  """
  delayed: Set[Operation] = set()

  def build_update() -> Operation:
    position = start or ordering.mark_position()
    if on_host is not None:
      applied, waiting = on_host.apply(
        lambda moved: apply_fn(moved, global_step), pairs, global_step, position
      )
      delayed.update(waiting)
      return applied
    applied = replicas.apply_once(lambda: apply_fn(list(pairs), global_step))
    copies = [copy for _, v in pairs for copy in tf_variables.components(v)]
    delayed.update(ordering.stagger_updates(position, copies))
    moves = buffer_reuse.keep_buffers(position, applied)
    return control_deps.group([applied, moves]) if moves else applied

  op = update_and_count(build_update, global_step, replicas.uses_servers)
  return op, delayed


def check_global_step(global_step: object) -> None:
  is_variable = hasattr(global_step, "assign") or variable_access.is_reference(
    global_step
  )
  if global_step is not None and not is_variable:
    raise ValueError(
      f"`global_step` must be a variable or None, got {global_step!r}. Pass "
      "`tf.train.get_or_create_global_step()`."
    )


def update_and_count(
  build_update: Callable[[], Operation],
  global_step: Optional[Variable],
  on_servers: bool,
) -> Operation:
  """Returns an op that runs an update, and increments `global_step` once.

  Other optimizers, threads and workers may increment the step meanwhile. So
  where possible, the update's ops decide whether to add 1, and not its value.

  Args:
    build_update: Builds the update, which may or may not increment the step.
    global_step: The variable to increment, or None.
    on_servers: Whether the step is on a parameter server. Other workers
      increment it there all the time, so it must never be overwritten.
  """
  if global_step is None:
    return build_update()
  copies = tf_variables.components(global_step)
  next_step = None
  if not on_servers:
    first = copies[0]
    value = first.read_value() if hasattr(first, "read_value") else first
    next_step = math_ops.add(value, 1)
  start = control_flow_ops.no_op()
  with control_deps.wait_for([next_step]):
    applied = build_update()

  if tf_graphs.outermost_graph() is not None:  # An eager write leaves no op.
    writers = variable_access.writers_since(start, copies[0])
    if writers and not traversal.ancestors([applied]).isdisjoint(writers):
      if on_servers or (len(writers) == 1 and _adds_one(start, writers[0])):
        return applied
    if on_servers or not writers:
      with control_deps.wait_for([applied]):
        return control_deps.group(
          [state_ops.assign_add(copy, 1, use_locking=True) for copy in copies]
        )
  # It is unclear what the update does to the step, so overwrite the step.
  with control_deps.wait_for([applied]):
    return control_deps.group(
      [state_ops.assign(copy, next_step) for copy in copies]
    )


def _adds_one(start: Operation, op: Operation) -> bool:
  """Whether `op` adds 1 in every run in which `start` runs."""
  return (
    op.type in op_types.ASSIGN_ADD
    and tf_graphs.control_flow_context(op)
    is tf_graphs.control_flow_context(start)
    and tensor_util.constant_value(op.inputs[1]) == 1
  )


def build_on_update(on_update: Callable[[], MaybeOps]) -> MaybeOp:
  """Calls `on_update`, and refuses a result that would run out of order."""
  if not tf_graphs.in_session_graph():
    return control_deps.group(on_update())
  start = control_flow_ops.no_op()
  results = [x for x in nest.flatten(on_update()) if x is not None]
  if not results or _uses_older_ops(results, start):
    raise ValueError(
      "`on_update` must build its op when it is called, and return it, as in "
      "`lambda: average.apply(variables)`. An op that was built earlier would "
      "run on every micro-batch, and one that is not returned would never run."
    )
  return control_deps.group(results)


def _uses_older_ops(results: Sequence[MaybeOp], start: Operation) -> bool:
  """Whether any result is, or groups, an op that was made before `start`."""
  candidates = [getattr(result, "op", result) for result in results]
  result_ops = [op for op in candidates if isinstance(op, Operation)]
  grouped_ops = [
    member
    for op in result_ops
    if op.type == "NoOp"
    for member in op.control_inputs
  ]

  def is_older(op: Operation) -> bool:
    if op in start.control_inputs:
      return False  # Every new op here waits for it.
    if op.graph is not start.graph:
      return True
    return tf_graphs.op_id(op) < tf_graphs.op_id(start)

  return any(map(is_older, result_ops + grouped_ops)) or not all(
    map(_is_cached_read, tf_graphs.outer_control_inputs())
  )


def _is_cached_read(value: object) -> bool:
  """Whether `value` is the read that a new variable's caching device holds."""
  op: Any = getattr(value, "op", value)
  return op.type == "Identity" and op.inputs[0].op.type == "ReadVariableOp"
