"""Keeps two uses of one window, or two offloaded updates, from overlapping.

A window is the group of micro-batches that add up to one update. Runs from
several threads must add to it in turn, and one run must not race a flush
against the train op.
"""

from typing import Callable, List, Optional

from tensorflow.python.framework import dtypes
from tensorflow.python.ops import gen_resource_variable_ops, gen_state_ops

from ..compat import tf_graphs
from ..compat.type_aliases import MaybeOp, Tensor
from . import control_deps, placement

# Cancelling a run that waits for a TensorFlow mutex, as a timeout does, wrongly
# releases that mutex. Each run therefore holds five mutexes, so that the lock
# survives four such cancellations.
_NUM_MUTEXES = 5


class Lock:
  """Makes concurrent runs wait, and makes two uses in one run an error."""

  def __init__(self, name: str, device: str) -> None:
    """Each device has its own resources, so all uses must name one `device`."""
    self._name = name
    self._device = device

  def hold(self, ready: MaybeOp, build: Callable[[], Tensor]) -> Tensor:
    """Runs the ops of `build()` after `ready`, while no other run does."""
    locks = self.acquire(ready) if _needs_lock() else []
    with control_deps.wait_for([locks[-1] if locks else ready]):
      result = build()
    if not locks:
      return result
    with placement.on_device(self._device):
      return control_deps.identity_after(self.release(locks, result), result)

  def acquire(self, ready: MaybeOp) -> List[Tensor]:
    """Returns the tensors that hold the lock. Wait for the last of them."""
    locks: List[Tensor] = []
    for i in range(_NUM_MUTEXES):
      with placement.on_device(self._device):
        shared_name = f"{self._name}/lock_{i}"
        mutex = gen_resource_variable_ops.mutex_v2(shared_name=shared_name)
        with control_deps.wait_for([locks[-1] if locks else ready]):
          locks.append(gen_resource_variable_ops.mutex_lock(mutex))
    return locks

  def release(self, locks: List[Tensor], done: MaybeOp) -> List[MaybeOp]:
    """Returns the ops that let go of the lock after `done`, in a graph."""
    with placement.on_device(self._device), control_deps.wait_for([done]):
      return list(map(gen_resource_variable_ops.consume_mutex_lock, locks))

  def claim_run(self) -> Optional[Tensor]:
    """Claims the window for this run, and fails if the run has another claim.

    The claim is a temporary variable, whose name appears in TensorFlow's error.
    The train op releases its claim and a flush does not, so a run that has both
    fails unless the flush comes second.
    """
    if not _needs_lock() or tf_graphs.in_loop():
      return None
    with placement.on_device(self._device):
      return gen_state_ops.temporary_variable(
        [0],
        dtypes.float32,
        var_name=f"{self._name}: do not fetch flush() and the train op in one "
        "run; run the flush afterwards, or build it under a control dependency "
        "on the train op, and restart from a checkpoint",
      )

  def release_run(self, claim: Optional[Tensor], result: Tensor) -> Tensor:
    """Releases `claim` once `result` is computed, and then returns `result`."""
    if claim is None:
      return result
    name = claim.op.get_attr("var_name")
    with placement.on_device(self._device), control_deps.wait_for([result]):
      released = gen_state_ops.destroy_temporary_variable(claim, name)
    return control_deps.identity_after([released], result)


def _needs_lock() -> bool:
  """Whether a Session will run the ops one by one, and not compiled by XLA."""
  return tf_graphs.in_session_graph() and not tf_graphs.in_xla_function()
