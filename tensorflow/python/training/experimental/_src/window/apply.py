"""The user's part of an update: `transform`, the optimizer, `on_update`."""

from typing import Any, Callable, Sequence

from tensorflow.python.framework import ops
from tensorflow.python.ops import (
  control_flow_ops,
)
from tensorflow.python.util import nest

from ..base import tf_compat
from ..distribute import replicas
from ..gradients import gradient_ops
from ..graph import branching
from . import global_step as step_count
from . import micro_batch as intake


def transformed(
  transforms: Sequence[Callable[..., Any]], pairs: gradient_ops.Pairs
) -> gradient_ops.Pairs:
  """Runs the transforms; returns the pairs that still have a gradient."""
  known = {id(variable) for _, variable in pairs}
  for transform in transforms:
    result = transform(list(pairs))
    try:
      pairs = [pair for pair in intake.converted(result) if pair[0] is not None]
      if not known.issuperset(id(variable) for _, variable in pairs):
        raise ValueError("It returned a variable that it was not given.")
    except (TypeError, ValueError) as error:
      raise ValueError(
        "`transform` must map (gradient, variable) pairs to such pairs, and "
        f"{transform!r} does not: {error}"
      ) from error
  return pairs


def apply(
  optimizer: Any,
  pairs: gradient_ops.Pairs,
  global_step: Any,
  where: replicas.Replicas,
) -> Any:
  """Applies `pairs`, and adds exactly 1 to `global_step` whoever does it."""
  return step_count.counted(
    lambda: where.apply_once(
      lambda: optimizer.apply_gradients(list(pairs), global_step=global_step)
    ),
    global_step,
    where.uses_servers,
  )


def on_update_op(on_update: Any) -> Any:
  """Calls `on_update`, and refuses a result that would not run in its turn."""
  if not tf_compat.in_session_graph():
    return branching.group(on_update())
  marker = control_flow_ops.no_op()
  result = [x for x in nest.flatten(on_update()) if x is not None]
  tops = [getattr(x, "op", x) for x in result]
  tops = [op for op in tops if isinstance(op, ops.Operation)]
  tops += [c for op in tops if op.type == "NoOp" for c in op.control_inputs]
  older = [
    op
    for op in tops
    if op not in marker.control_inputs
    and (
      op.graph is not marker.graph
      or tf_compat.op_id(op) < tf_compat.op_id(marker)
    )
  ]
  if not result or older or tf_compat.outer_control_inputs():
    raise ValueError(
      "`on_update` must build its op when it is called, and return it, as in "
      "`lambda: average.apply(variables)`. An op that was built earlier would "
      "run on every micro-batch, and one that is not returned would never run."
    )
  return branching.group(result)
