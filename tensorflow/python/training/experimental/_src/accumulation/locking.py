"""Keeps two uses of one window in a Session from overlapping.

When a run that waits for one of TensorFlow's mutexes is cancelled, as by a
timeout, it opens the mutex under its holder. So a run holds several, and each
takes one more timeout within that one run to break.
"""

from typing import Callable, Optional

from tensorflow.python.framework import dtypes
from tensorflow.python.ops import gen_resource_variable_ops, gen_state_ops

from ..compat import tf_graphs
from ..compat.type_aliases import MaybeOp, Tensor
from ..graph import control_deps, placement

_MUTEXES = 5


class Lock:
  """Runs from several threads wait; two uses in one run are an error."""

  def __init__(self, name: str, device: str) -> None:
    """Each device has resources of its own, so all uses name this one."""
    self._name = name
    self._device = device

  def hold(self, ready: MaybeOp, build: Callable[[], Tensor]) -> Tensor:
    """Runs the ops of `build()` after `ready`, while no other run does."""
    locks = []
    for i in range(_MUTEXES if _is_run_op_by_op() else 0):
      with placement.on_device(self._device):
        shared_name = f"{self._name}/lock_{i}"
        mutex = gen_resource_variable_ops.mutex_v2(shared_name=shared_name)
        with control_deps.wait_for([ready]):
          ready = gen_resource_variable_ops.mutex_lock(mutex)
      locks.append(ready)
    with control_deps.wait_for([ready]):
      result = build()
    if not locks:
      return result
    with placement.on_device(self._device), control_deps.wait_for([result]):
      released = map(gen_resource_variable_ops.consume_mutex_lock, locks)
      return control_deps.identity_after(list(released), result)

  def claim_run(self) -> Optional[Tensor]:
    """Makes a resource of the run, which fails if another claim is held.

    The train op releases its claim and a flush does not, so a run that has both
    fails unless the flush comes second.
    """
    if not _is_run_op_by_op() or tf_graphs.in_loop():
      return None
    with placement.on_device(self._device):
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
    with placement.on_device(self._device), control_deps.wait_for([result]):
      released = gen_state_ops.destroy_temporary_variable(claim, name)
    return control_deps.identity_after([released], result)


def _is_run_op_by_op() -> bool:
  return tf_graphs.in_session_graph() and not tf_graphs.in_xla_function()
