"""Tells which steps must finish before each buffer of a run is freed.

Most are its maker and its readers. A list holds its elements for the op that
gathers them, and in a loop whose turns overlap, a reader may fall behind.
"""

import collections
import math
import re
from typing import Dict, Iterable, List, Sequence, Set

from ...graph import op_types
from . import devices, traces

Holders = Dict[traces.Buffer, List[traces.Step]]

_STORES = re.compile(r"Tensor(Array|List)(PushBack|SetItem|Write).*")
_GATHERS = re.compile(r"Tensor(Array|List)(Concat|Gather|Stack).*")


def of(buffers: Sequence[traces.Buffer]) -> Holders:
  """The holders of each buffer that the run allocates."""
  found = {buffer: _users(buffer) for buffer in buffers if buffer.is_new}
  _add_gatherers(found)
  _add_later_turns(found)
  return found


def with_ancestors(steps: Iterable[traces.Step]) -> List[traces.Step]:
  """These steps and all that they wait for, by their end and parents first."""
  found: List[traces.Step] = []
  pending = [(step, False) for step in steps]
  seen = set()
  while pending:
    step, has_parents_listed = pending.pop()
    if has_parents_listed:
      found.append(step)
    elif step not in seen:
      seen.add(step)
      pending += [(step, True), *((x, False) for x in step.parents)]
  return sorted(found, key=lambda step: step.end)


def first_makers_after_loops(
  steps: Sequence[traces.Step], found: Holders
) -> List[traces.Step]:
  """Those of `steps`, parents first, that may allocate as a loop winds up.

  A loop hands on its results before it lets go of its own inputs.
  """
  makers = {buffer.maker for buffer in found if buffer.size}
  reached: Dict[traces.Step, None] = {}
  for step in steps:
    is_next = any(x in reached and x not in makers for x in step.parents)
    if step.type in traces.EXITS or is_next:
      reached[step] = None
  return [step for step in reached if step in makers]


def _users(buffer: traces.Buffer) -> List[traces.Step]:
  if buffer.adopted < math.inf:  # What is freed is the variable's old buffer.
    writers = [x for x in buffer.readers if x.type == "AssignVariableOp"]
    return [buffer.maker, *writers[:1]]
  found = [buffer.maker]
  for step in buffer.readers:
    # The executor reads a shape at once. A Merge names both of its inputs, of
    # which one is from an earlier turn of the loop.
    is_stale = step.type == "Merge" and step.end > buffer.end + 1
    if step.type not in op_types.SHAPE_OPS and not is_stale:
      found.append(step)
    if step.type == traces.RECEIVE and devices.is_cpu(buffer.device):
      for copy in filter(None, step.outputs):  # Two CPUs share the memory.
        found += copy.readers if devices.is_cpu(copy.device) else []
  return found


def _add_gatherers(found: Holders) -> None:
  """No edge leads from an element to its gatherer, but the times tell."""
  gatherers = [b.maker for b in found if _GATHERS.fullmatch(b.maker.type)]
  for buffer, steps in found.items():
    if any(_STORES.fullmatch(step.type) for step in steps):
      likely = [max(steps, key=_end), *gatherers]
      distances = [abs(step.end - buffer.end) for step in likely]
      steps.append(likely[distances.index(min(distances))])


def _add_later_turns(found: Holders) -> None:
  """Keeps a buffer for as many more turns as its loop lets run at once.

  That is not needed if its maker's next turn waits for all of its readers.
  """
  every = with_ancestors(step for steps in found.values() for step in steps)
  runs: Dict[str, List[traces.Step]] = collections.defaultdict(list)
  turn = {}
  for step in every:
    if step.overlap > 1:
      turn[step] = len(runs[step.name])
      runs[step.name].append(step)
  cycle = _cycles(
    {
      name: {x.name for step in steps for x in step.parents if x in turn}
      for name, steps in runs.items()
    }
  )
  # By the maker's name, since a trace does not say which turn a reader was of.
  may_pile_up = {
    buffer.maker.name
    for buffer, steps in found.items()
    if any(
      x in turn and cycle[x.name] != cycle.get(buffer.maker.name) for x in steps
    )
  }
  for buffer, steps in found.items():
    in_loop = [step for step in steps if step in turn]
    if in_loop and buffer.maker.name in may_pile_up:
      last = max(in_loop, key=_end)
      steps += runs[last.name][turn[last] : turn[last] + last.overlap + 1][-1:]


def _cycles(parents: Dict[str, Set[str]]) -> Dict[str, str]:
  """Gives one label to the ops that all wait for one another (Kosaraju)."""
  children = collections.defaultdict(list)
  for name, above in parents.items():
    for parent in above:
      children[parent].append(name)
  finished, seen = [], set()
  pending = [(name, False) for name in parents]
  while pending:
    name, is_finished = pending.pop()
    if is_finished:
      finished.append(name)
    elif name not in seen:
      seen.add(name)
      pending += [(name, True), *((x, False) for x in children[name])]
  labels: Dict[str, str] = {}
  for root in reversed(finished):
    reached = [root]
    while reached:
      name = reached.pop()
      if name not in labels:
        labels[name] = root
        reached += parents[name]
  return labels


def _end(step: traces.Step) -> float:
  return step.end
