"""Keeps two uses of one window in a Session from overlapping.

When a run that waits for one of TensorFlow's mutexes is cancelled, as by a
timeout, it opens the mutex under its holder. So an update holds spare mutexes
too, and a run that finds work unfinished waits for those. Each takes one more
timeout within that one update to break.
"""

from typing import Callable, Optional

from tensorflow.python.framework import constant_op, dtypes, ops
from tensorflow.python.ops import gen_resource_variable_ops, gen_state_ops

from ..base import tf_compat
from ..base.aliases import Effect, Tensor
from ..distribute import replicas
from ..graph import branching

_SPARES = 4
_Build = Callable[[], Tensor]


class Lock:
  """Runs from several threads wait; two uses in one run are an error."""

  def __init__(self, name: str, where: replicas.Replicas) -> None:
    self._name = name
    self._replicas = where

  def hold(self, ready: Effect, is_unfinished: _Build, build: _Build) -> Tensor:
    """Runs the ops of `build()` after `ready`, while no other run does."""

    def after_any_update() -> Tensor:
      # In a scope, since the number of a `cond` is in its variables' names.
      with self._replicas.on(0), ops.name_scope("lock"):
        waited = branching.when(
          is_unfinished(), lambda: self.guard(lambda: constant_op.constant(0))
        )
      with branching.following([waited]):
        return build()

    with branching.following([ready]):
      if not _is_run_op_by_op():
        return build()
      return self._holding("lock", after_any_update)

  def guard(self, build: _Build, spares: int = _SPARES) -> Tensor:
    """Runs the ops of `build()` under the spare mutexes."""
    if not spares or not _is_run_op_by_op():
      return build()
    return self._holding(
      f"lock_{spares}", lambda: self.guard(build, spares - 1)
    )

  def _holding(self, name: str, build: _Build) -> Tensor:
    with self._replicas.on(0):
      shared_name = f"{self._name}/{name}"
      mutex = gen_resource_variable_ops.mutex_v2(shared_name=shared_name)
      lock = gen_resource_variable_ops.mutex_lock(mutex)
    with branching.following([lock]):
      result = build()
    with self._replicas.on(0), branching.following([result]):
      released = gen_resource_variable_ops.consume_mutex_lock(lock)
      return branching.after([released], result)

  def claim_run(self) -> Optional[Tensor]:
    """Makes a resource of the run, which fails if another claim is held.

    The train op releases its claim and a flush does not, so a run that has both
    fails unless the flush comes second.
    """
    if not _is_run_op_by_op() or tf_compat.in_loop():
      return None
    with self._replicas.on(0):
      return gen_state_ops.temporary_variable(
        [0],
        dtypes.float32,
        var_name=f"{self._name}: do not fetch flush() and the train op in one "
        "run; run the flush afterwards, or build it under a control dependency "
        "on the train op",
      )

  def release_run(self, claim: Optional[Tensor], result: Tensor) -> Tensor:
    """`result`, once that is known and `claim` is released."""
    if claim is None:
      return result
    name = claim.op.get_attr("var_name")
    with ops.colocate_with(claim.op), branching.following([result]):
      released = gen_state_ops.destroy_temporary_variable(claim, name)
    return branching.after([released], result)


def _is_run_op_by_op() -> bool:
  return tf_compat.in_session_graph() and not tf_compat.in_xla_function()
