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
    fetches: As in `Session.run`. If they include a train op, the model trains.
    feed_dict: As in `Session.run`.

  Returns:
    A report that prints as a table. It has these fields:

    - `results`: the result of the run.
    - `total_bytes`: each device's peak, with variables, constants, fed values
      and the tensors that other devices send.
    - `peak_bytes`: each device's peak, counting only what its own ops allocate.
    - `largest`: for each device, the `(op name, bytes)` pairs that make up most
      of `peak_bytes`.
    - `complete`: False if XLA ran, whose buffers are not counted.

  Raises:
    TypeError: If `session` is not a session.
  """
  sessions.check_session(session)
  graph = getattr(session, "graph", None)
  session_devices = devices.list_devices(session)
  results, trace = traces.run(session, fetches, feed_dict)
  return report.build_report(trace, graph, results, session_devices)
