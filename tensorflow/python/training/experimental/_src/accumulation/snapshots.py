"""A window's content as plain values, for files that are not TensorFlow's.

A snapshot suits any number of replicas, and dense sums as well as sparse ones.
"""

import functools
from typing import Dict, List, NamedTuple, Optional

from tensorflow.python.ops import math_ops

from ..checkpoint import format_1, restoring, window_variables
from ..compat import tf_variables
from ..compat.type_aliases import Gradient, Tensor
from ..gradients import gradient_ops
from . import buffers

_TOTALS = ("updates", "skipped_updates", "consecutive_skips")
_OF_WINDOW = ("begun", "micro_step")


class Snapshot(NamedTuple):
  """The counters by name and, if a window is open, its `weight` and sums."""

  counts: Dict[str, Tensor]
  sums: List[Gradient]


def take(
  store: window_variables.State, held: Optional[buffers.Buffers]
) -> Snapshot:
  """Reads the window, eagerly."""
  named = store.window.named
  counts = {name: named[name].read_value() for name in _TOTALS}
  if held is None or not store.saved or not named["begun"].read_value():
    return Snapshot(counts, [])
  counts.update((name, named[name].read_value()) for name in _OF_WINDOW)
  each = held.read()
  counts["weight"] = math_ops.add_n([totals.weight for totals in each])
  by_variable = zip(*(totals.gradients for totals in each))
  sums = [functools.reduce(gradient_ops.add, parts) for parts in by_variable]
  return Snapshot(counts, sums)


def put(
  snapshot: Snapshot,
  store: window_variables.State,
  held: Optional[buffers.Buffers],
) -> None:
  """Overwrites the window, eagerly."""
  counts, named = dict(snapshot.counts), store.window.named
  if held is not None:
    held.clear()
  if snapshot.sums:
    weight, count = float(counts["weight"]), int(counts["micro_step"])
    fits = store.saved and format_1.fits(weight, count, store.window.kinds)
    if held is not None and fits:
      held.fill(snapshot.sums, counts["weight"])
    else:
      restoring.log_drop("The file", "micro_step", count)
      counts = {name: counts[name] for name in _TOTALS}
  for name in filter(named.__contains__, _TOTALS + _OF_WINDOW):
    for copy in tf_variables.components(named[name]):
      copy.assign(counts.get(name, 0))
