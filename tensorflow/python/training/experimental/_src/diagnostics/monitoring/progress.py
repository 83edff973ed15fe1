"""Tracks the loss and the throughput of each update, on the host.

A *window* is the group of micro-batches that add up to one update. Summing its
loss in the graph would take one more variable, which a checkpoint must hold.
"""

import time
from typing import Dict, Optional


class Progress:
  """Follows the windows of one session.

  Args:
    takes_mean: Whether an update is the mean of its window, and not the sum.

  Attributes:
    open_weight: The weight that this process has added to the open window.
  """

  def __init__(self, takes_mean: bool) -> None:
    self.open_weight = 0.0
    self._open_loss: Optional[float] = None
    self._takes_mean = takes_mean
    self._closed_weight = 0.0
    self._clock_start: Optional[float] = None
    self._last_update: Dict[str, float] = {}

  def start_clock(self) -> None:
    """Starts timing the throughput, unless that has begun."""
    if self._clock_start is None:
      self._clock_start = time.perf_counter()

  def add_micro_batch(
    self, weight: float, weighted_loss: Optional[float]
  ) -> None:
    self.open_weight += weight
    if weighted_loss is not None:
      self._open_loss = (self._open_loss or 0.0) + weighted_loss

  def close_window(
    self, applied: bool, weight: float, gradient_norm: Optional[float]
  ) -> None:
    """Ends the open window, whose `weight` is that of all processes."""
    if weight > 0:  # It is NaN for a window in which a run has failed.
      self._closed_weight += weight
    if applied:
      self._last_update = {}
      if self._open_loss is not None and self.open_weight:
        mean = self._open_loss / self.open_weight
        self._last_update["loss"] = mean if self._takes_mean else mean * weight
      if gradient_norm is not None:
        self._last_update["gradient_norm"] = gradient_norm
    self.open_weight, self._open_loss = 0.0, None

  def pop_metrics(self) -> Dict[str, float]:
    """Returns the last update's metrics, and the throughput since last time."""
    metrics, self._last_update = self._last_update, {}
    if self._closed_weight and self._clock_start is not None:
      now = time.perf_counter()
      seconds = now - self._clock_start
      metrics["weight_per_second"] = self._closed_weight / seconds
      self._closed_weight, self._clock_start = 0.0, now
    return {name: float(f"{value:.7g}") for name, value in metrics.items()}
