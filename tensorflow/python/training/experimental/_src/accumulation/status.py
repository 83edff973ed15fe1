"""What the wrappers report. Read fields by name: more may be added.

A field holds a tensor, and once it has been fetched, a NumPy value.
"""

from typing import Any, Generic, NamedTuple, Optional, TypeVar

from tensorflow.python.eager import context
from tensorflow.python.framework import constant_op, dtypes, ops

from ..compat import tf_graphs
from ..compat.type_aliases import Graph, Tensor


class Counters(NamedTuple):
  micro_step: Any
  updates: Any
  skipped_updates: Any
  loss_scale: Any


class Outcome(NamedTuple):
  """What became of the window that a run has closed; else all are 0.

  It leaves the update's `cond` as one float64 vector, in this order.
  """

  applied: Any
  skipped: Any
  weight: Any
  gradient_norm: Any


OUTCOME_SIZE = 4


def no_update(padding: int = 0) -> Tensor:
  """The vector of a run that closes no window."""
  return constant_op.constant(0, dtypes.float64, [OUTCOME_SIZE + padding])


class _Fields(NamedTuple):
  applied: Any
  skipped: Any
  micro_step: Any
  updates: Any
  skipped_updates: Any
  loss_scale: Any


class Status(_Fields):
  """A tuple of six, as programs unpack it, with two attributes beside them."""

  weight: Any
  gradient_norm: Any

  @classmethod
  def of(cls, outcome: Tensor, counters: Counters) -> "Status":
    applied, skipped, *more = (outcome[i] for i in range(OUTCOME_SIZE))
    status = cls(applied > 0, skipped > 0, *counters)
    status.weight, status.gradient_norm = more
    return status

  def __getattr__(self, name: str) -> Any:
    if name in ("weight", "gradient_norm"):
      raise AttributeError(
        f"`{name}` is not among the six fields that come with a fetched or "
        f"returned `status`. Fetch or return `opt.status.{name}` itself."
      )
    raise AttributeError(name)


class ScaleStatus(NamedTuple):
  applied: Any
  skipped: Any
  loss_scale: Any


T = TypeVar("T")


class Published(Generic[T]):
  """A status, which is handed out only where its tensors can be used."""

  def __init__(self, value: T, conditional: bool = False) -> None:
    """`conditional` marks an eager call that another wrapper may leave out."""
    self._value = value
    self._conditional = conditional
    self._scope = tf_graphs.current_control_flow()
    self._function = _function()

  def get(self) -> T:
    scope = self._scope
    if self._conditional or scope not in (
      None,
      tf_graphs.current_control_flow(),
    ):
      raise ValueError(
        "`status` was built inside another wrapper's `cond` or a loop, and "
        "cannot be read outside it. Read `counters`, or the outer wrapper's "
        "`status`; or pass `loss_scale=` instead of wrapping."
      )
    if self._function not in (None, _function()):
      raise ValueError(
        "`status` was built inside a tf.function. Return it from that "
        "function, or read `counters`."
      )
    return self._value


def not_built_error(what: str) -> ValueError:
  return ValueError(
    f"`{what}` needs the train op: call `minimize` or `apply_gradients` "
    "first, in this graph."
  )


def _function() -> Optional[Graph]:
  if context.executing_eagerly():
    return None
  graph = ops.get_default_graph()
  return graph if graph.building_function else None
