"""Traces some of a hook's runs, and keeps the report on the fullest one."""

from typing import Optional

from absl import logging
from tensorflow.core.protobuf import config_pb2
from tensorflow.python.training import coordinator

from ...compat.type_aliases import Session
from .. import heap_trimmer
from ..memory import devices, report, traces


class MemoryTracer:
  """Measures the peak memory of the runs between `start` and `finish`."""

  def __init__(self) -> None:
    self._trimmer: Optional[heap_trimmer.HeapTrimmer] = None
    self._fullest: Optional[report.PeakMemory] = None
    self._has_warned_of_xla = False

  def attach(self, session: Session, coord: coordinator.Coordinator) -> None:
    """Starts afresh with the arguments of a hook's `after_create_session`."""
    self.cancel()
    self._graph = session.graph
    self._session_devices = devices.list_devices(session)
    self._coord = coord
    self._fullest = None

  def start(self) -> config_pb2.RunOptions:
    """Prepares for a traced run, and returns its options."""
    # No hook is called if the run fails, but the session's end stops `coord`.
    coord = self._coord
    self._trimmer = heap_trimmer.HeapTrimmer(
      lambda: coord is not None and coord.should_stop()
    )
    return traces.make_run_options()

  def cancel(self) -> None:
    """Cleans up after a traced run, even one that has failed."""
    if self._trimmer is not None:
      self._trimmer.close()
      self._trimmer = None

  def finish(self, metadata: config_pb2.RunMetadata) -> None:
    """Reads the trace of the run that has just ended, if it was traced."""
    if self._trimmer is None:
      return
    self.cancel()
    latest = report.build_report(
      metadata, self._graph, None, self._session_devices
    )
    self._fullest = max(
      latest, self._fullest or latest, key=lambda x: sum(x.total_bytes.values())
    )
    if not latest.complete and not self._has_warned_of_xla:
      self._has_warned_of_xla = True
      logging.warning(
        "XLA ran, and a trace does not show its buffers, so peak_memory_mib is "
        "too low. To measure, turn XLA off."
      )

  def pop_report(self) -> Optional[report.PeakMemory]:
    """Returns the report on the fullest run since the last call, if any."""
    fullest, self._fullest = self._fullest, None
    return fullest
