"""What the wrappers report. Read fields by name: more may be added.

A field holds a tensor, and once it has been fetched, a NumPy value.
"""

from typing import Any, Generic, NamedTuple, Optional, TypeVar

from tensorflow.python.eager import context
from tensorflow.python.framework import ops

from ..base import tf_compat
from ..base.aliases import Graph


class Counters(NamedTuple):
  micro_step: Any
  updates: Any
  skipped_updates: Any
  loss_scale: Any


class Status(NamedTuple):
  applied: Any
  skipped: Any
  micro_step: Any
  updates: Any
  skipped_updates: Any
  loss_scale: Any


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
    self._scope = tf_compat.control_flow_scope()
    self._function = _function()

  def get(self) -> T:
    scope = self._scope
    if self._conditional or scope not in (None, tf_compat.control_flow_scope()):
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
