"""The named tuples in which the optimizer wrappers report on training.

Read their fields by name, since more may be added. A field holds a tensor, or a
NumPy value once it has been fetched. A window is the group of micro-batches
that add up to one update.
"""

from typing import Any, Generic, NamedTuple, Optional, TypeVar

from tensorflow.python.eager import context
from tensorflow.python.framework import constant_op, dtypes, ops

from ..compat import tf_graphs
from ..compat.type_aliases import Graph, Tensor

T = TypeVar("T")


class Counters(NamedTuple):
  """The progress of training.

  Attributes:
    micro_step: The number of micro-batches in the open window.
    updates: The number of updates that were applied.
    skipped_updates: The number of updates that were skipped.
    loss_scale: The current loss scale, or 1 if there is none.
  """

  micro_step: Any
  updates: Any
  skipped_updates: Any
  loss_scale: Any


class Outcome(NamedTuple):
  """The result of the window that a run closed. In other runs, all are 0.

  It leaves the update's `cond` as one float64 vector, in this order.

  Attributes:
    applied: Whether the update was applied.
    skipped: Whether the update was skipped.
    weight: The window's total weight.
    gradient_norm: The global norm of the window's gradient, before `transform`.
  """

  applied: Any
  skipped: Any
  weight: Any
  gradient_norm: Any


OUTCOME_SIZE = 4


class Status(NamedTuple):
  """The `Outcome` of one training run, and the `Counters` after that run."""

  applied: Any
  skipped: Any
  micro_step: Any
  updates: Any
  skipped_updates: Any
  loss_scale: Any
  weight: Any
  gradient_norm: Any


class ScaleStatus(NamedTuple):
  """The result of one run of a loss-scale optimizer, and its scale."""

  applied: Any
  skipped: Any
  loss_scale: Any


def no_update(padding: int = 0) -> Tensor:
  """Returns the outcome vector of a run that closes no window."""
  return constant_op.constant(0, dtypes.float64, [OUTCOME_SIZE + padding])


def make_status(outcome_vector: Tensor, counters: Counters) -> Status:
  outcome = Outcome(*(outcome_vector[i] for i in range(OUTCOME_SIZE)))
  return Status(
    applied=outcome.applied > 0,
    skipped=outcome.skipped > 0,
    weight=outcome.weight,
    gradient_norm=outcome.gradient_norm,
    **counters._asdict(),
  )


class ScopedStatus(Generic[T]):
  """Holds a status, and hands it out only where its tensors can be used."""

  def __init__(self, value: T, may_be_dropped: bool = False) -> None:
    """Holds `value`, and records the scope that it was built in.

    Args:
      value: The status.
      may_be_dropped: Whether this is an eager call under a loss-scale
        optimizer, which leaves such calls out on an overflow. The status could
        then be an earlier call's, so reading it raises an error.
    """
    self._value = value
    self._may_be_dropped = may_be_dropped
    self._control_flow = tf_graphs.current_control_flow()
    self._function = _current_function()

  def get(self) -> T:
    """Returns the status, or raises if it was built in an inner scope."""
    usable_scopes = None, tf_graphs.current_control_flow()
    if self._may_be_dropped or self._control_flow not in usable_scopes:
      raise ValueError(
        "`status` was built inside another wrapper's `cond` or a loop, and "
        "cannot be read outside it. Read `counters`, or the outer wrapper's "
        "`status`; or pass `loss_scale=` instead of wrapping."
      )
    if self._function not in (None, _current_function()):
      raise ValueError(
        "`status` was built inside a tf.function. Return it from that "
        "function, or read `counters`."
      )
    return self._value


def not_built_error(feature: str) -> ValueError:
  return ValueError(
    f"`{feature}` needs the train op: call `minimize` or `apply_gradients` "
    "first, in this graph."
  )


def _current_function() -> Optional[Graph]:
  """Returns the graph of the function that is being traced, if any is."""
  if context.executing_eagerly():
    return None
  graph = ops.get_default_graph()
  return graph if graph.building_function else None
