"""The user's part of an update: `transform`, the optimizer, `on_update`."""

from typing import Any, Callable, List, Optional, Sequence

from tensorflow.python.ops import control_flow_ops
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
from ..distribute import replicas
from ..gradients import gradient_pairs
from ..graph import control_deps, ordering
from . import global_step as global_step_lib

# Maps pairs and the global step to the op that applies them.
Function = Callable[[List[GradAndVar], Optional[Variable]], MaybeOp]


def transformed(
  transforms: Sequence[Transform], pairs: List[GradAndVar]
) -> List[GradAndVar]:
  """Runs the transforms; returns the pairs that still have a gradient."""
  known = {id(variable) for _, variable in pairs}
  for transform in transforms:
    result = transform(list(pairs))
    try:
      pairs = gradient_pairs.drop_missing(gradient_pairs.convert_pairs(result))
      if not known.issuperset(id(variable) for _, variable in pairs):
        raise ValueError("It returned a variable that it was not given.")
    except (TypeError, ValueError) as error:
      raise ValueError(
        "`transform` must map (gradient, variable) pairs to such pairs, and "
        f"{transform!r} does not: {error}"
      ) from error
  return pairs


def once(
  apply_fn: Function,
  pairs: List[GradAndVar],
  global_step: Optional[Variable],
  where: replicas.Replicas,
) -> MaybeOp:
  """Applies `pairs`, and adds exactly 1 to `global_step` whoever does it."""

  def update() -> Operation:
    start = ordering.mark_position()
    applied = where.apply_once(lambda: apply_fn(list(pairs), global_step))
    copies = [copy for _, v in pairs for copy in tf_variables.components(v)]
    ordering.stagger_updates(start, copies)
    return applied

  return global_step_lib.counted(update, global_step, where.uses_servers)


def on_update_op(on_update: Callable[[], MaybeOps]) -> MaybeOp:
  """Calls `on_update`, and refuses a result that would run out of order."""
  if not tf_graphs.in_session_graph():
    return control_deps.group(on_update())
  marker = control_flow_ops.no_op()
  result = [x for x in nest.flatten(on_update()) if x is not None]
  tops = [getattr(x, "op", x) for x in result]
  tops = [op for op in tops if isinstance(op, Operation)]
  tops += [c for op in tops if op.type == "NoOp" for c in op.control_inputs]
  older = [
    op
    for op in tops
    if op not in marker.control_inputs
    and (
      op.graph is not marker.graph
      or tf_graphs.op_id(op) < tf_graphs.op_id(marker)
    )
  ]
  older += [x for x in tf_graphs.outer_control_inputs() if not _is_cache(x)]
  if not result or older:
    raise ValueError(
      "`on_update` must build its op when it is called, and return it, as in "
      "`lambda: average.apply(variables)`. An op that was built earlier would "
      "run on every micro-batch, and one that is not returned would never run."
    )
  return control_deps.group(result)


def _is_cache(value: object) -> bool:
  """Whether this is the read that a new variable's `caching_device` holds."""
  op: Any = getattr(value, "op", value)
  return op.type == "Identity" and op.inputs[0].op.type == "ReadVariableOp"
