"""Measures the memory that one `Session.run` needs."""

from typing import Optional

from ._src.compat.type_aliases import FeedDict, Session
from ._src.diagnostics import sessions
from ._src.diagnostics.memory import devices, report, traces

PeakMemory = report.PeakMemory


def measure_peak_memory(
  session: Session, fetches: object, feed_dict: Optional[FeedDict] = None
) -> PeakMemory:
  """Runs `fetches` once, and reports the most memory held at any moment.

  >>> x = tf.get_variable("x", [512, 512])
  >>> y = tf.exp(x, name="grown")
  >>> with tf.Session() as session:
  ...   session.run(x.initializer)
  ...   report = hr.measure_peak_memory(session, y)
  >>> list(report.total_bytes.values()), list(report.peak_bytes.values())
  ([2097152], [1048576])
  >>> print(report)
     2.0 MiB  at the peak on /job:localhost/replica:0/task:0/device:CPU:0
     1.0 MiB   50%  other temporaries
     1.0 MiB   50%  variables
     1.0 MiB  of that was made in the run, by name scope
     1.0 MiB   50%  grown

  Args:
    session: A `Session` or a `MonitoredSession`.
    fetches: As in `Session.run`. A train op does train.
    feed_dict: As in `Session.run`.

  Returns:
    An object that prints as a table, with the fields `results`; `total_bytes`
    (by device, with variables, constants, fed values and what other devices
    send); `peak_bytes` (by device, only what its ops allocate); `largest` (by
    device, the `(op name, bytes)` pairs behind `peak_bytes`); and `complete`
    (False if XLA ran, whose buffers are not counted).

  Raises:
    TypeError: If `session` is not a session.
  """
  sessions.check_session(session)
  graph, listed = getattr(session, "graph", None), devices.listed(session)
  results, trace = traces.run(session, fetches, feed_dict)
  return report.of(trace, graph, results, listed)
