"""Reports what a run held at its peak, as numbers and as a table."""

import collections
import re
from typing import Any, Dict, Iterable, List, Optional, Sequence, Set, Tuple

from tensorflow.core.protobuf import config_pb2
from tensorflow.python.framework import ops

from ...compat.type_aliases import Graph
from ...graph import name_scopes
from . import categories, devices, simulation, timeline, traces

_Rows = List[Tuple[str, int]]  # (label, bytes) pairs.
_Scope = Tuple[str, ...]  # The parts of a name, between its slashes.

_MAX_ROWS = 10
# A scope gets no row of its own if it has less than this share of the bytes.
_MIN_SHARE = 1 / 50
# Grappler adds this to the name of an op that it has inlined.
_INLINING_SUFFIX = re.compile(r"_tfg_.*")


class PeakMemory:
  """The result of `measure_peak_memory`. It prints as a table.

  Attributes:
    results: The result of `Session.run`.
    total_bytes: For each device, the most bytes that it held at once, with
      variables, constants, fed values and the tensors that other devices sent.
    peak_bytes: For each device that allocated, the most bytes that the buffers
      of its own ops held at once.
    largest: For each device, the ops that allocated most of `peak_bytes`, as up
      to ten `(op name, bytes)` pairs, largest first.
    complete: False if XLA ran. A trace does not show XLA's buffers, so the true
      peak is then higher.
  """

  def __init__(
    self,
    results: Any,
    total_bytes: Dict[str, int],
    peak_bytes: Dict[str, int],
    largest: Dict[str, _Rows],
    complete: bool,
    tables: Sequence[str],
  ) -> None:
    self.results = results
    self.total_bytes = total_bytes
    self.peak_bytes = peak_bytes
    self.largest = largest
    self.complete = complete
    self._tables = tables

  def __repr__(self) -> str:
    paragraphs = list(self._tables)
    if not self.complete:
      paragraphs.append("XLA ran, and its buffers are not counted.")
    return "\n".join(paragraphs) or "The run held nothing."


def build_report(
  trace: config_pb2.RunMetadata,
  graph: Optional[Graph],
  results: object = None,
  session_devices: Optional[List[str]] = None,
) -> PeakMemory:
  """Returns the report on a traced run.

  Args:
    trace: The metadata of a run with `traces.make_run_options()`.
    graph: The graph that ran. If it is given, the variables that the run did
      not touch count too.
    results: The result of the run.
    session_devices: The result of `devices.list_devices`. If it is None, any
      device that an untouched variable asks for is taken to exist.
  """
  buffers = traces.read_timeline(trace, graph).buffers
  trained_variables = []
  if graph is not None:
    placer = devices.Placer(session_devices, traces.find_op_devices(trace))
    buffers = simulation.add_persistent_buffers(buffers, graph, placer)
    trained_variables = graph.get_collection(ops.GraphKeys.TRAINABLE_VARIABLES)
  categorizer = categories.Categorizer(buffers, trained_variables)

  total_bytes, peak_bytes, largest, tables = {}, {}, {}, []
  for device, on_device in sorted(timeline.group_by_device(buffers).items()):
    allocated = [x for x in on_device if x.is_temporary and not x.is_received]
    peak = timeline.find_peak(allocated, has_variables=False)
    if peak.buffers:
      peak_bytes[device] = peak.total_bytes
      by_op = _sum_by_label((x.producer.name, x.size) for x in peak.buffers)
      largest[device] = by_op[:_MAX_ROWS]
    peak = timeline.find_peak(on_device, has_variables=True)
    if peak.buffers:
      total_bytes[device] = peak.total_bytes
      tables.append(format_table(peak, categorizer))
  is_complete = not traces.ran_xla(trace, graph)
  return PeakMemory(
    results, total_bytes, peak_bytes, largest, is_complete, tables
  )


def format_table(
  peak: timeline.Peak, categorizer: categories.Categorizer
) -> str:
  """Returns a table of the peak by category, and then by name scope."""
  total = peak.total_bytes
  lines = [f"{format_bytes(total)}  at the peak on {peak.buffers[0].device}"]
  lines += format_rows(sum_by_category(peak, categorizer), total)
  by_op = [(x.producer.name, x.size) for x in peak.buffers if x.is_temporary]
  allocated = sum(size for _, size in by_op)
  if allocated:
    by_scope = sum_by_scope(by_op)
    remainder = allocated - sum(size for _, size in by_scope)
    if remainder:
      by_scope.append(("(other scopes)", remainder))
    lines.append(
      f"{format_bytes(allocated)}  of that was made in the run, by name scope"
    )
    lines += format_rows(by_scope, total)
  return "\n".join(lines)


def format_rows(rows: _Rows, total: int) -> List[str]:
  return [
    f"{format_bytes(size)}  {size / total:4.0%}  {label}"
    for label, size in rows
  ]


def format_bytes(size: float) -> str:
  """Returns a size such as "  12.0 MiB", padded to line up in a table."""
  for unit in ("B  ", "KiB", "MiB"):
    if size < 1024:
      return f"{size:6.1f} {unit}"
    size /= 1024
  return f"{size:6.1f} GiB"


def sum_by_category(
  peak: timeline.Peak, categorizer: categories.Categorizer
) -> _Rows:
  """Returns the (category, bytes) pairs of a peak, largest first."""
  return _sum_by_label(
    (categorizer.categorize(buffer, peak.time), buffer.size)
    for buffer in peak.buffers
  )


def sum_by_scope(op_sizes: Iterable[Tuple[str, int]]) -> _Rows:
  """Sums (op name, bytes) pairs into up to ten name scopes, largest first.

  The names form a tree. Starting from the top, the largest scope is replaced by
  its children for as long as there are rows to spare. Numbered scopes, as of
  layers, count together under a name with a `*`.
  """
  leaves: Dict[_Scope, int] = collections.Counter()
  for name, size in op_sizes:
    leaves[_normalize_name(name)] += size
  min_bytes = _MIN_SHARE * sum(leaves.values())
  rows = _sum_children((), leaves)
  unsplittable: Set[_Scope] = set()
  while True:
    ranked = sorted(rows, key=lambda scope: (-rows[scope], scope))
    shown = [scope for scope in ranked if rows[scope] >= min_bytes]
    largest = next((x for x in shown if x not in unsplittable), None)
    if largest is None:
      return [("/".join(scope), rows[scope]) for scope in shown[:_MAX_ROWS]]
    children = _sum_children(largest, leaves)
    shown_sizes = [size for size in children.values() if size >= min_bytes]
    is_an_op = largest in children
    loses_little = sum(shown_sizes) >= rows[largest] - min_bytes
    has_room = len(shown) - 1 + len(shown_sizes) <= _MAX_ROWS
    if loses_little and has_room and not is_an_op:
      del rows[largest]
      rows.update(children)
    else:
      unsplittable.add(largest)


def _normalize_name(op_name: str) -> _Scope:
  """Returns the scopes that an op shares with its gradient and its siblings."""
  name = _INLINING_SUFFIX.sub("", op_name)
  # The backward pass and recomputation repeat the scopes of the forward pass.
  for pattern in name_scopes.BACKWARD_PATTERN, name_scopes.RECOMPUTE_PATTERN:
    while pattern.search(name):
      name = pattern.split(name, maxsplit=1)[-1]
  scopes = (re.sub("_grad$", "", scope) for scope in name.split("/"))
  return tuple(re.sub(r"\d+$", "*", scope) for scope in scopes)


def _sum_children(
  parent: _Scope, leaves: Dict[_Scope, int]
) -> Dict[_Scope, int]:
  children: Dict[_Scope, int] = collections.Counter()
  for leaf, size in leaves.items():
    if leaf[: len(parent)] == parent:
      children[leaf[: len(parent) + 1]] += size
  return dict(children)


def _sum_by_label(sizes: Iterable[Tuple[str, int]]) -> _Rows:
  totals: Dict[str, int] = collections.Counter()
  for label, size in sizes:
    totals[label] += size
  rows = [(label, size) for label, size in totals.items() if size]
  return sorted(rows, key=lambda row: (-row[1], row[0]))
