"""A window's loss and throughput, which are summed on the host.

A variable for them would be one more that a checkpoint must hold.
"""

import time
from typing import Dict, List, Optional, Sequence

from tensorflow.python.framework import constant_op, dtypes
from tensorflow.python.ops import math_ops

from ..accumulation import window
from ..compat import tf_compat, tf_graphs
from ..compat.type_aliases import Tensor
from ..distribute import replicas


def of_each_replica(loss: object) -> List[Tensor]:
  """A user's `loss`; in replica context, with those of the other replicas."""
  losses = list(getattr(loss, "values", [loss]))
  if not all(tf_graphs.is_symbolic(x) and x.dtype.is_floating for x in losses):
    raise ValueError(f"`loss` must be a floating tensor or None, got {loss!r}.")
  if (
    tf_compat.distribute.in_cross_replica_context()
    or replicas.num_replicas_in_sync() == 1
  ):
    return losses
  return replicas.merge_call(lambda each: lambda: list(each), losses[0])()


def terms(
  run: window.Run, given: Optional[Sequence[Tensor]], divisor: int
) -> List[Tensor]:
  """What a run adds to the window's weight and, if it is known, to its loss.

  Args:
    run: What the window built.
    given: One loss for each local replica, or one for all; or None.
    divisor: What Estimator divides each replica's loss by.
  """
  unit = constant_op.constant(1 / run.window.replica_count, dtypes.float64)
  weights = [unit if weight is None else weight for weight in run.weights]
  total = math_ops.add_n(weights)
  known = [loss for loss in given or run.losses if loss is not None]
  losses = [
    math_ops.cast(math_ops.reduce_sum(x), dtypes.float64) for x in known
  ]
  if len(losses) != len(weights):
    return [total, *(math_ops.mul_no_nan(x, total) for x in losses[:1])]
  parts = [
    loss / divisor if weight is None else math_ops.mul_no_nan(loss, weight)
    for loss, weight in zip(losses, run.weights)
  ]
  return [total, math_ops.add_n(parts)]


class Progress:
  """Follows the windows of a session.

  Attributes:
    weight: What this process has been seen to add to the open window.
  """

  def __init__(self, takes_mean: bool) -> None:
    self._takes_mean = takes_mean
    self.restart()

  def restart(self) -> None:
    """Forgets all, as a new session starts from a checkpoint."""
    self.weight = 0.0
    self._loss: Optional[float] = None
    self._closed_weight = 0.0
    self._since: Optional[float] = None
    self._latest: Dict[str, float] = {}

  def start_clock(self) -> None:
    self._since = self._since or time.perf_counter()

  def add(self, weight: float, loss: Optional[float] = None) -> None:
    """Takes the values of `terms`."""
    self.weight += weight
    self._loss = None if loss is None else (self._loss or 0.0) + loss

  def close(self, applied: bool, weight: float, norm: Optional[float]) -> None:
    """Ends the open window, whose `weight` is that of all processes."""
    if weight > 0:  # Not the NaN of a window in which a run has failed.
      self._closed_weight += weight
    if applied:
      self._latest = {}
      if self._loss is not None and self.weight:
        mean = self._loss / self.weight
        self._latest["loss"] = mean if self._takes_mean else mean * weight
      if norm is not None:
        self._latest["gradient_norm"] = norm
    self.weight, self._loss = 0.0, None

  def take(self) -> Dict[str, float]:
    """The last update's figures, and the throughput since the last call."""
    found, self._latest = self._latest, {}
    if self._closed_weight and self._since is not None:
      now = time.perf_counter()
      found["weight_per_second"] = self._closed_weight / (now - self._since)
      self._closed_weight, self._since = 0.0, now
    return {name: float(f"{value:.7g}") for name, value in found.items()}
