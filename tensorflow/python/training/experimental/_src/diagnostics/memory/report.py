"""What a traced run held at its peak, as numbers and as a table."""

import collections
from typing import Any, Dict, Iterable, List, NamedTuple, Optional, Tuple

from tensorflow.core.protobuf import config_pb2
from tensorflow.python.framework import ops

from ...compat.type_aliases import Graph
from . import categories, devices, name_tree, persistent_buffers, traces

_Rows = List[Tuple[str, int]]

_HOLDERS = 10


class _Fields(NamedTuple):
  results: Any
  peak_bytes: Dict[str, int]
  largest: Dict[str, _Rows]
  complete: bool


class PeakMemory(_Fields):
  """What `measure_peak_memory` found. Read the fields by name.

  Attributes:
    results: What `Session.run` returned.
    peak_bytes: For each device that allocated, the most bytes that the buffers
      of its own ops held at once.
    largest: For each device, up to ten `(op name, bytes)` pairs, largest
      first: the ops that allocated what `peak_bytes` counts.
    complete: False if XLA ran. The trace does not show its buffers, so the
      true peak is higher.
    total_bytes: For each device, the peak with variables, constants, fed values
      and what other devices send it. It is no part of the tuple, which programs
      may unpack.
  """

  total_bytes: Dict[str, int] = {}  # noqa: RUF012

  def _replace(self, **fields: Any) -> "PeakMemory":  # type: ignore[misc]
    changed = super()._replace(**fields)
    vars(changed).update(vars(self))
    return changed

  def __str__(self) -> str:
    caveat = ["XLA ran, and its buffers are not counted."] * (not self.complete)
    return (
      "\n".join([*vars(self).get("tables", ()), *caveat])
      or "The run held nothing."
    )


class Peak:
  """One device's buffers, at the moment when it holds most.

  Attributes:
    held: Those that exist then.
    total: Their bytes.
    by_purpose: The bytes for each purpose, largest first.
  """

  def __init__(
    self,
    moment: float,
    held: List[traces.Buffer],
    purpose: categories.Categorizer,
  ) -> None:
    self.held = held
    self.total = sum(buffer.size for buffer in self.held)
    self.by_purpose = _ranked(
      (purpose.of(b, moment), b.size) for b in self.held
    )

  def table(self) -> str:
    def lines(rows: _Rows) -> List[str]:
      return [
        f"{readable(n)}  {n / self.total:4.0%}  {name}" for name, n in rows
      ]

    text = [f"{readable(self.total)}  at the peak on {self.held[0].device}"]
    text += lines(self.by_purpose)
    new = [(b.maker.name, b.size) for b in self.held if b.is_new]
    made, by_scope = sum(size for _, size in new), name_tree.rows(new)
    rest = made - sum(size for _, size in by_scope)
    if made:
      text.append(
        f"{readable(made)}  of that was made in the run, by name scope"
      )
      text += lines(by_scope + [("(other scopes)", rest)] * bool(rest))
    return "\n".join(text)


def of(
  trace: config_pb2.RunMetadata,
  graph: Optional[Graph],
  results: object = None,
  listed: Optional[List[str]] = None,
) -> PeakMemory:
  """The report on a run of `graph` with `traces.options()`.

  Args:
    trace: The run's metadata.
    graph: With it, the variables that the run did not touch count too.
    results: What the run returned.
    listed: The session's devices, from `devices.listed`. Without them, a device
      that such a variable asks for is taken to exist.
  """
  every, trained = traces.read(trace, graph).found, []
  if graph is not None:
    placer = devices.Placer(listed, traces.op_devices(trace))
    every = persistent_buffers.with_variables(every, graph, placer)
    trained = graph.get_collection(ops.GraphKeys.TRAINABLE_VARIABLES)
  purpose = categories.Categorizer(every, trained)
  by_device = collections.defaultdict(list)
  for buffer in every:
    by_device[buffer.device].append(buffer)

  report = PeakMemory(results, {}, {}, not traces.ran_xla(trace))
  totals, tables = {}, []
  for device, held in sorted(by_device.items()):
    _, new = traces.held_at_peak(
      (b for b in held if b.is_new and not b.is_received), until_adopted=False
    )
    if new:
      report.peak_bytes[device] = sum(buffer.size for buffer in new)
      by_op = _ranked((buffer.maker.name, buffer.size) for buffer in new)
      report.largest[device] = by_op[:_HOLDERS]
    peak = Peak(*traces.held_at_peak(held, until_adopted=True), purpose)
    if peak.held:
      totals[device] = peak.total
      tables.append(peak.table())
  vars(report).update(total_bytes=totals, tables=tuple(tables))
  return report


def _ranked(sizes: Iterable[Tuple[str, int]]) -> _Rows:
  summed: Dict[str, int] = collections.Counter()
  for name, size in sizes:
    summed[name] += size
  rows = [row for row in summed.items() if row[1]]
  return sorted(rows, key=lambda row: (-row[1], row[0]))


def readable(size: float) -> str:
  for unit in ("B  ", "KiB", "MiB", "GiB"):
    if size < 1024 or unit == "GiB":
      break
    size /= 1024
  return f"{size:6.1f} {unit}"
