"""Keeps two uses of one window in a Session from overlapping."""

from typing import Callable

from tensorflow.python.framework import dtypes
from tensorflow.python.ops import gen_resource_variable_ops, gen_state_ops

from ..base import tf_compat
from ..base.aliases import Effect, Tensor
from ..distribute import replicas
from ..graph import branching


class Lock:
  """Runs from several threads wait; two uses in one run are an error."""

  def __init__(self, name: str, where: replicas.Replicas) -> None:
    self._name = name
    self._replicas = where

  def hold(self, ready: Effect, build: Callable[[], Tensor]) -> Tensor:
    """Runs the ops of `build()` after `ready`, while no other run does."""
    if not _is_run_op_by_op():
      with branching.following([ready]):
        return build()
    with self._replicas.on(0):
      mutex = gen_resource_variable_ops.mutex_v2(
        shared_name=self._name + "/lock"
      )
      with branching.following([ready]):
        lock = gen_resource_variable_ops.mutex_lock(mutex)
    with branching.following([lock]):
      result = build()
    with self._replicas.on(0), branching.following([result]):
      released = gen_resource_variable_ops.consume_mutex_lock(lock)
      return branching.after([released], result)

  def claim_run(self) -> Effect:
    """An op of which two cannot be in one run, since they make one resource.

    It refuses a run in which the train op and the flush have no order.
    """
    if not _is_run_op_by_op() or tf_compat.control_flow_scope():
      return None
    with self._replicas.on(0):
      return gen_state_ops.temporary_variable(
        [0],
        dtypes.float32,
        var_name=f"{self._name}: do not fetch flush() and the train op in one "
        "run; run the flush afterwards, by itself",
      ).op


def _is_run_op_by_op() -> bool:
  return tf_compat.in_session_graph() and not tf_compat.in_xla_function()
