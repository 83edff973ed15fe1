"""Measures the memory that one `Session.run` needs."""

import collections
from typing import Any, Dict, List, NamedTuple, Optional, Tuple

from tensorflow.core.protobuf import config_pb2

from ._src.base.aliases import Feeds, Session
from ._src.memory import traces

_HOLDERS = 10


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
  session: Session, fetches: object, feed_dict: Optional[Feeds] = None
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
  for device, events in traces.events_up_to_peak(trace).items():
    held: Dict[str, int] = collections.defaultdict(int)
    for name, size in events:
      held[name] += size
    peaks[device] = sum(held.values())
    ranked = sorted(held.items(), key=lambda item: (-item[1], item[0]))
    largest[device] = [item for item in ranked[:_HOLDERS] if item[1] > 0]
  return PeakMemory(results, peaks, largest, not traces.ran_xla(trace))


def _readable(size: float) -> str:
  for unit in ("B  ", "KiB", "MiB", "GiB"):
    if size < 1024 or unit == "GiB":
      break
    size /= 1024
  return f"{size:6.1f} {unit}"
