"""Finds the most memory that a step can hold, in any order of its ops.

TensorFlow runs ready ops in an order that varies, so one trace shows only one
of many schedules. Two buffers can exist together unless the producer of one
waits for every user of the other. So the worst schedule holds the heaviest set
of buffers of which no two are ordered: an *antichain*.

Loop iterations and function calls cut the step into *phases*, which keep their
traced order. But an op that no loop or call waits for may be put off until the
last phase.
"""

import bisect
import collections
import itertools
import math
import random
from typing import Callable, Dict, Iterable, List, Sequence, Set, Tuple

from ...graph import op_types, traversal
from . import antichain, devices, timeline
from .timeline import AllocatorEvent, Buffer, OpRun

# Maps a buffer to its *users*: the ops that must finish before it is freed.
Users = Dict[Buffer, List[OpRun]]


class Schedules:
  """The orders in which a step may allocate and free memory on one device.

  Attributes:
    buffers: The device's buffers. Their sizes may change between calls.
  """

  def __init__(self, buffers: Sequence[Buffer]) -> None:
    self.buffers = buffers
    self._users = find_users(buffers)
    op_runs = _list_with_ancestors(itertools.chain(*self._users.values()))

    phases: List[List[OpRun]] = [[]]
    traced_phase = {}
    for op_run in op_runs:
      if _starts_phase(op_run):
        phases.append([])
      phases[-1].append(op_run)
      traced_phase[op_run] = len(phases) - 1
    start_times = [phase[0].end for phase in phases[1:]]
    pinned = set(
      _list_with_ancestors(x for x in op_runs if x.loops or _starts_phase(x))
    )
    final = len(phases) - 1
    latest_phase = {
      x: traced_phase[x] if x in pinned else final for x in op_runs
    }
    phases[final] = [x for x in op_runs if latest_phase[x] == final]
    self._phase_ops = phases

    producers_after_loop = collections.defaultdict(list)
    for op_run in _find_first_producers_after_loops(op_runs, self._users):
      producers_after_loop[traced_phase[op_run]].append(op_run)
    # The first and the last phase in which each buffer may exist.
    self._spans: Dict[Buffer, Tuple[int, int]] = {}
    users_by_phase: List[Users] = [{} for _ in phases]
    for buffer, users in self._users.items():
      freed_in = bisect.bisect(start_times, buffer.counted_until)
      if any(user.type in op_types.ENTER for user in users):
        users += producers_after_loop[freed_in]
      first = traced_phase[buffer.producer]
      last = max(latest_phase[user] for user in users)
      if buffer.counted_until == math.inf:
        last = freed_in
        users.clear()
      elif freed_in > last:  # A loop, a stack or a list held it for longer.
        last = freed_in - 1
        users.clear()
      self._spans[buffer] = first, last
      users_by_phase[first][buffer] = []
      if users:
        last_users = [user for user in users if latest_phase[user] == last]
        users_by_phase[last][buffer] = last_users
    self._phases = list(map(_Phase, phases, users_by_phase))

  def worst_peak(self) -> List[Buffer]:
    """Returns the buffers that the worst schedule holds at its peak."""
    changes = [0] * (len(self._phases) + 1)
    for buffer, (first, last) in self._spans.items():
      changes[first] += buffer.size
      changes[last + 1] -= buffer.size
    # A phase cannot hold more than all the buffers that it spans.
    bounds = list(itertools.accumulate(changes[:-1]))
    peak_bytes, peak_phase, absent_at_peak = -1, 0, set()
    for phase in sorted(range(len(bounds)), key=lambda i: -bounds[i]):
      if bounds[phase] <= peak_bytes:
        break
      absent = self._phases[phase].find_absent_at_peak()
      total = bounds[phase] - sum(buffer.size for buffer in absent)
      if total > peak_bytes:
        peak_bytes, peak_phase, absent_at_peak = total, phase, absent

    def is_live(buffer: Buffer) -> bool:
      first, last = self._spans[buffer]
      return first <= peak_phase <= last and buffer not in absent_at_peak

    return [x for x in self.buffers if not x.is_temporary or is_live(x)]

  def worst_events(self) -> List[AllocatorEvent]:
    """Returns the events of a schedule that reaches `worst_peak`."""
    live = [buffer for buffer in self.worst_peak() if buffer.is_temporary]
    before_peak = _list_with_ancestors(
      parent for buffer in live for parent in buffer.producer.parents
    )
    slow = {user for x in live for user in self._users[x]} - set(before_peak)
    return self._make_events(lambda op_run: 1e6 if op_run in slow else 1)

  def random_events(self, seed: int) -> List[AllocatorEvent]:
    """Returns the events of a schedule in which a few ops are far slower."""
    generator = random.Random(seed)
    return self._make_events(lambda _: generator.paretovariate(1))

  def _make_events(
    self, duration_of: Callable[[OpRun], float]
  ) -> List[AllocatorEvent]:
    """Returns the events in order, if each op starts as soon as it can."""
    starts: Dict[OpRun, float] = {}
    ends: Dict[OpRun, float] = {}
    phase_starts = [0.0]
    for op_runs in self._phase_ops:
      for op_run in op_runs:
        parent_ends = (ends[parent] for parent in op_run.parents)
        starts[op_run] = max([phase_starts[-1], *parent_ends])
        ends[op_run] = starts[op_run] + duration_of(op_run)
      phase_starts.append(max((ends[x] for x in op_runs), default=0))
    last_allocation_time = {
      buffer.producer: buffer.start
      for buffer in sorted(self._users, key=lambda buffer: buffer.start)
    }

    # At one time, finished ops release first. Then the kernels that start
    # allocate, and may free scratch space in between, in their traced order.
    finished, starting = 0, 1
    events = []
    for buffer, users in self._users.items():
      producer, start = buffer.producer, starts[buffer.producer]
      source = buffer.overwrites
      source_users = self._users.get(source, []) if source else []
      is_in_place = bool(source_users) and all(
        user is producer or ends[user] <= start for user in source_users
      )
      allocation = AllocatorEvent(buffer, True, source if is_in_place else None)
      events.append(((start, starting, buffer.start), allocation))

      release = AllocatorEvent(buffer, False)
      if buffer.is_scratch and buffer.end <= last_allocation_time[producer]:
        events.append(((start, starting, buffer.end), release))
      else:
        last_phase_end = phase_starts[self._spans[buffer][1] + 1]
        end = max((ends[user] for user in users), default=last_phase_end)
        events.append(((end, finished, 0), release))
    events.sort(key=lambda keyed_event: keyed_event[0])
    return [event for _, event in events]


class _Phase:
  """Ops that may run in any order that their edges allow.

  For speed, a set of ops or of buffers is held as the bits of an int.

  Args:
    op_runs: The ops, parents first.
    users: The buffers that the ops allocate or free. A buffer with no users
      outlasts the phase.
  """

  def __init__(self, op_runs: List[OpRun], users: Users) -> None:
    self._buffers = sorted(users, key=lambda buffer: buffer.counted_until)
    buffer_bit = {buffer: 1 << i for i, buffer in enumerate(self._buffers)}
    index = {op_run: i for i, op_run in enumerate(op_runs)}
    parents = [[index[x] for x in op.parents if x in index] for op in op_runs]
    descendants = [0] * len(op_runs)
    for i in reversed(range(len(op_runs))):
      for parent in parents[i]:
        descendants[parent] |= descendants[i] | 1 << i

    def common_descendants(ancestors: Sequence[OpRun]) -> int:
      common = -1  # Every bit is set.
      for ancestor in ancestors:
        common &= descendants[index[ancestor]]
      return common

    # The buffers that are freed before each op starts. Only the first ops after
    # a buffer's users are marked, and their descendants inherit the mark.
    freed_before_op = [0] * len(op_runs)
    for buffer, buffer_users in users.items():
      later_ops = common_descendants(buffer_users) if buffer_users else 0
      while later_ops:
        first = (later_ops & -later_ops).bit_length() - 1
        freed_before_op[first] |= buffer_bit[buffer]
        later_ops &= ~(descendants[first] | 1 << first)
    for i in range(len(op_runs)):
      for parent in parents[i]:
        freed_before_op[i] |= freed_before_op[parent]

    scratch = collections.defaultdict(list)
    for buffer in self._buffers:
      if buffer.is_scratch and users[buffer]:
        scratch[buffer.producer].append(buffer)
    # For each buffer, the buffers that are freed before it is allocated.
    self._predecessors = []
    for buffer in self._buffers:
      producer, source = buffer.producer, buffer.overwrites
      freed = freed_before_op[index[producer]] if producer in index else 0
      if producer in index and source is not None and users.get(source):
        # The op is sure to work in place if it waits for all other users.
        other_users = [x for x in users[source] if x is not producer]
        if common_descendants(other_users) >> index[producer] & 1:
          freed |= buffer_bit[source]
      for other in scratch.get(producer, ()):  # A kernel keeps its own order.
        if other.start < buffer.start and other.end <= buffer.start:
          freed |= buffer_bit[other]
      self._predecessors.append(freed)

  def find_absent_at_peak(self) -> Set[Buffer]:
    """Returns the buffers that are freed, or not yet made, at the peak."""
    sizes = [buffer.size for buffer in self._buffers]
    live = antichain.find_heaviest(sizes, self._predecessors)
    return set(self._buffers) - {self._buffers[i] for i in live}


def _starts_phase(op_run: OpRun) -> bool:
  """Whether the op starts a loop iteration or a function, or ends a call."""
  if op_run.type == "_Arg":
    return op_run.is_function_argument
  return op_run.type in op_types.RUNS_FUNCTION or any(
    parent.type in op_types.NEXT_ITERATION for parent in op_run.parents
  )


def _list_with_ancestors(op_runs: Iterable[OpRun]) -> List[OpRun]:
  """Lists the ops and all that they wait for, by end time and parents first."""
  ordered = traversal.postorder(op_runs, lambda op_run: op_run.parents)
  return sorted(ordered, key=_end_time)


def _find_first_producers_after_loops(
  op_runs: Sequence[OpRun], buffers: Iterable[Buffer]
) -> List[OpRun]:
  """Returns the ops that may allocate while a loop still holds its inputs.

  A loop hands on its results before it lets go of its own inputs.
  """
  producers = {buffer.producer for buffer in buffers if buffer.size}
  children = traversal.reverse_edges(op_runs, lambda op_run: op_run.parents)
  reached = traversal.walk(
    (op_run for op_run in op_runs if op_run.type in op_types.EXIT),
    lambda op_run: () if op_run in producers else children[op_run],
  )
  return [op_run for op_run in reached if op_run in producers]


def find_users(buffers: Sequence[Buffer]) -> Users:
  """Maps each temporary to the ops that must finish before it is freed.

  Most are its producer and its readers. But a tensor list holds its elements
  for the op that joins them, and if a loop's iterations overlap, then a reader
  may fall behind.
  """
  users = {x: _find_direct_users(x) for x in buffers if x.is_temporary}
  _add_tensor_list_users(users)
  _add_later_iterations(users)
  return users


def _find_direct_users(buffer: Buffer) -> List[OpRun]:
  if buffer.is_assigned:  # The assignment frees the variable's old buffer.
    assignments = [x for x in buffer.readers if x.type == "AssignVariableOp"]
    return [buffer.producer, *assignments[:1]]
  users = [buffer.producer]
  for reader in buffer.readers:
    # A Merge names both of its inputs, of which one is from an earlier
    # iteration. And the executor reads a shape at once.
    is_stale = reader.type in op_types.MERGE and reader.end > buffer.end + 1
    if not is_stale and reader.type not in op_types.SHAPE_OPS:
      users.append(reader)
    if reader.type == timeline.RECEIVE and devices.is_cpu(buffer.device):
      for copy in filter(None, reader.outputs):
        if devices.is_cpu(copy.device):  # Two CPUs share the memory.
          users += copy.readers
  return users


def _add_tensor_list_users(users: Users) -> None:
  """Adds to each element of a tensor list the op that joins the list."""
  joins = [
    buffer.producer
    for buffer in users
    if op_types.joins_tensor_list(buffer.producer.type)
  ]
  for buffer, op_runs in users.items():
    if any(op_types.stores_in_tensor_list(x.type) for x in op_runs):
      # No edge leads there, so take the op that ended when the buffer did.
      candidates = [max(op_runs, key=_end_time), *joins]
      distances = [abs(x.end - buffer.end) for x in candidates]
      op_runs.append(candidates[distances.index(min(distances))])


def _add_later_iterations(users: Users) -> None:
  """Keeps a buffer for as many more iterations as its loop runs at once.

  That is not needed if the producer's next iteration waits for all the users.
  """
  runs_by_name: Dict[str, List[OpRun]] = collections.defaultdict(list)
  iteration = {}
  for op_run in _list_with_ancestors(itertools.chain(*users.values())):
    if op_run.parallel_iterations > 1:
      iteration[op_run] = len(runs_by_name[op_run.name])
      runs_by_name[op_run.name].append(op_run)
  cycle = _label_cycles(
    {
      name: {x.name for run in runs for x in run.parents if x in iteration}
      for name, runs in runs_by_name.items()
    }
  )
  # Producers are matched by name, since a trace does not record which iteration
  # read a buffer.
  producers_that_run_ahead = {
    buffer.producer.name
    for buffer, op_runs in users.items()
    for user in op_runs
    if user in iteration and cycle[user.name] != cycle.get(buffer.producer.name)
  }
  for buffer, op_runs in users.items():
    in_loop = [user for user in op_runs if user in iteration]
    if in_loop and buffer.producer.name in producers_that_run_ahead:
      last = max(in_loop, key=_end_time)
      runs = runs_by_name[last.name]
      latest = min(iteration[last] + last.parallel_iterations, len(runs) - 1)
      op_runs.append(runs[latest])


def _label_cycles(parents: Dict[str, Set[str]]) -> Dict[str, int]:
  """Gives one label to the ops that all wait for one another.

  This is Kosaraju's algorithm for strongly connected components.
  """
  children = traversal.reverse_edges(parents, parents.__getitem__)
  finished = traversal.postorder(parents, children.__getitem__)
  return traversal.first_reached_by(
    ([name] for name in reversed(finished)), parents.__getitem__
  )


def _end_time(op_run: OpRun) -> float:
  return op_run.end
