"""Measures the memory that one `Session.run` needs."""

import collections
import itertools
from typing import Any, Dict, List, NamedTuple, Optional, Tuple

from tensorflow.core.protobuf import config_pb2

_HOLDERS = 10
# Ops that run compiled code, whose buffers bypass the trace.
_XLA_OPS = ("_XlaRun(", "XlaLaunch(", "XlaLaunchV2(")

_Event = Tuple[str, int]  # An op's name, and bytes taken (+) or freed (-).


class PeakMemory(NamedTuple):
  """What `measure_peak_memory` found. Read the fields by name.

  Attributes:
    results: What `Session.run` returned.
    peak_bytes: For each device that allocated, the most bytes held at once.
    largest: For each device, up to ten `(op name, bytes)` pairs, largest
      first: the ops that allocated what was held at the peak.
    complete: False if XLA ran. The trace does not show its buffers, so the
      true peak is higher.
  """

  results: Any
  peak_bytes: Dict[str, int]
  largest: Dict[str, List[Tuple[str, int]]]
  complete: bool

  def __str__(self) -> str:
    lines = []
    for device, peak in self.peak_bytes.items():
      lines.append(f"{_readable(peak)}  peak on {device}")
      rows = list(self.largest[device])
      rest = peak - sum(size for _, size in rows)
      if rest:
        rows.append(("(other ops)", rest))
      for name, size in rows:
        lines.append(f"{_readable(size)}  {size / peak:4.0%}  {name}")
    if not self.complete:
      lines.append("XLA ran, and its buffers are not counted.")
    return "\n".join(lines) or "The run allocated nothing."


def measure_peak_memory(
  session: Any, fetches: Any, feed_dict: Optional[Dict[Any, Any]] = None
) -> PeakMemory:
  """Runs `fetches` once, and reports the most memory held at any moment.

  It counts what the run's ops allocate, scratch space included. Variables,
  constants and fed values exist before the run, and are not counted.

  >>> x = tf.placeholder(tf.float32, [512, 512])
  >>> y = tf.tile(x, [2, 1], name="twice")
  >>> with tf.Session() as session:
  ...   report = hr.measure_peak_memory(session, y, {x: np.ones([512, 512])})
  >>> list(report.peak_bytes.values())
  [2097152]
  >>> print(report)
     2.0 MiB  peak on /job:localhost/replica:0/task:0/device:CPU:0
     2.0 MiB  100%  twice

  Args:
    session: A `Session` or a `MonitoredSession`.
    fetches: As in `Session.run`. A train op does train.
    feed_dict: As in `Session.run`.

  Returns:
    An object with the fields `results`, `peak_bytes` (by device), `largest`
    (by device, `(op name, bytes)` pairs) and `complete` (False if XLA ran,
    whose buffers are not counted). It prints as a table.

  Raises:
    TypeError: If `session` is not a session.
  """
  if not callable(getattr(session, "run", None)):
    raise TypeError(
      f"`session` must be a Session or a MonitoredSession, got {session!r}."
    )
  trace = config_pb2.RunMetadata()
  options = config_pb2.RunOptions(trace_level=config_pb2.RunOptions.FULL_TRACE)
  results = session.run(
    fetches, feed_dict=feed_dict, options=options, run_metadata=trace
  )
  peaks, largest = {}, {}
  for device, events in _events_up_to_peak(trace).items():
    held: Dict[str, int] = collections.defaultdict(int)
    for name, size in events:
      held[name] += size
    peaks[device] = sum(held.values())
    ranked = sorted(held.items(), key=lambda item: (-item[1], item[0]))
    largest[device] = [item for item in ranked[:_HOLDERS] if item[1] > 0]
  return PeakMemory(results, peaks, largest, not ran_xla(trace))


def peaks_from_trace(run_metadata: config_pb2.RunMetadata) -> Dict[str, int]:
  """Peak bytes by device, from the metadata of a run with `FULL_TRACE`."""
  return {
    device: sum(size for _, size in events)
    for device, events in _events_up_to_peak(run_metadata).items()
  }


def _events_up_to_peak(
  trace: config_pb2.RunMetadata,
) -> Dict[str, List[_Event]]:
  """Each device's allocations and releases in time order, up to its peak."""
  timed = collections.defaultdict(list)
  for device in trace.step_stats.dev_stats:
    for node in device.node_stats:
      for memory in node.memory:
        owner = _owner(device.device, memory.allocator_name)
        last_taken = None
        for record in memory.allocation_records:
          time, size = record.alloc_micros, record.alloc_bytes
          if size > 0:
            last_taken = time
          # Within one microsecond releases come first, but never ahead of
          # the allocation that they undo.
          late = time == last_taken
          timed[owner].append(((time, late), (node.node_name, size)))
  found = {}
  for owner in sorted(timed):
    events = [event for _, event in sorted(timed[owner], key=lambda x: x[0])]
    totals = list(itertools.accumulate(size for _, size in events))
    if max(totals) > 0:
      found[owner] = events[: totals.index(max(totals)) + 1]
  return found


def _owner(device: str, allocator: str) -> str:
  """The device whose memory it is: an accelerator's ops use the host's too."""
  on_host = "cpu" in allocator.lower() or "host" in allocator.lower()
  if not on_host or "CPU:" in device:
    return device
  return device.partition("/device:")[0] + "/device:CPU:0"


def ran_xla(trace: config_pb2.RunMetadata) -> bool:
  """Whether a trace lacks buffers, since XLA does not report its own."""
  return any(
    node.timeline_label.partition(" = ")[2].startswith(_XLA_OPS)
    for device in trace.step_stats.dev_stats
    for node in device.node_stats
  )


def _readable(size: float) -> str:
  for unit in ("B  ", "KiB", "MiB", "GiB"):
    if size < 1024 or unit == "GiB":
      break
    size /= 1024
  return f"{size:6.1f} {unit}"
