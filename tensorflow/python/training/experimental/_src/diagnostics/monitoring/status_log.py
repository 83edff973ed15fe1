"""Writes a hook's log lines, TensorBoard summaries and warnings.

A *window* is the group of micro-batches that add up to one update.
"""

import collections
from typing import Deque, Mapping, Optional

from absl import logging
from tensorflow.core.framework import summary_pb2
from tensorflow.python.summary.writer import writer_cache

from ..memory import report
from .window_reader import Reading

# Skips are frequent when this many fall within this many windows.
_MANY_SKIPS, _RECENT_WINDOWS = 10, 100


class StatusLog:
  """Reports on one session.

  Args:
    name: The prefix of each log line and of each summary's tag.
    output_dir: The folder for summaries, or None to write none.
  """

  def __init__(self, name: str, output_dir: Optional[str]) -> None:
    self._name, self._output_dir = name, output_dir
    self._skipped_windows: Deque[int] = collections.deque(maxlen=_MANY_SKIPS)

  def write(
    self,
    reading: Reading,
    metrics: Mapping[str, float],
    memory: Optional[report.PeakMemory],
  ) -> None:
    """Logs the counters, the metrics and the memory, and writes a summary."""
    values = {
      "updates": reading.updates,
      "skipped_updates": reading.skipped_updates,
      "loss_scale": reading.loss_scale,
      **metrics,
    }
    table = ""
    if memory is not None:
      table = f"\n{memory}"
      for device, size in memory.peak_bytes.items():
        values[f"peak_memory_mib{device}"] = round(size / 2**20, 3)
      for device, size in memory.total_bytes.items():
        values[f"total_memory_mib{device}"] = round(size / 2**20, 3)
    line = ", ".join(f"{key} = {value!s}" for key, value in values.items())
    logging.info("%s: %s%s", self._name, line, table)
    if self._output_dir:
      summary = summary_pb2.Summary()
      for key, value in values.items():
        summary.value.add(tag=f"{self._name}/{key}", simple_value=float(value))
      writer = writer_cache.FileWriterCache.get(self._output_dir)
      writer.add_summary(summary, reading.global_step)
      writer.flush()

  def record_skip(self, reading: Reading) -> None:
    """Counts a skipped window, and warns if skips have become frequent."""
    window_number = reading.updates + reading.skipped_updates
    self._skipped_windows.append(window_number)
    span = window_number - self._skipped_windows[0] + 1
    if len(self._skipped_windows) == _MANY_SKIPS and span <= _RECENT_WINDOWS:
      logging.warning(
        "%d of the last %d windows were skipped as not finite; the loss scale "
        "is %g. Check the input, the loss and the learning rate.",
        _MANY_SKIPS,
        span,
        reading.loss_scale,
      )
      self._skipped_windows.clear()
