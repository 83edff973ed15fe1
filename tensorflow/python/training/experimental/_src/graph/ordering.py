"""Has the work on large tensors done a few at a time.

An executor starts every op whose inputs are ready. Work that is the same for
each variable then holds its temporaries for all of them at once, which is
several times the size of the model. Small tensors are left alone, since for
them an edge costs more time than it saves memory.
"""

import collections
from typing import (
  Callable,
  Dict,
  Iterable,
  List,
  Optional,
  Sequence,
  Set,
  TypeVar,
)

from tensorflow.python.ops import control_flow_ops

from ..base import tf_graphs
from ..base.aliases import (
  DType,
  Effect,
  Operation,
  Tensor,
  TensorShape,
  Variable,
)
from . import branching, fusions, writes

E = TypeVar("E", bound=Effect)

_LARGE_BYTES = 2**16
_GROUP_BYTES = 2**23
# These make no buffer, or must run whenever their `cond` or loop does.
_FREE = (
  "Const",
  "Enter",
  "Exit",
  "Identity",
  "IdentityN",
  "Merge",
  "NextIteration",
  "Placeholder",
  "Switch",
)


def size_of(shape: TensorShape, dtype: DType) -> int:
  """Bytes, or 0 if the static shape does not tell."""
  return (shape.num_elements() or 0) * dtype.size


def is_large(shape: TensorShape, dtype: DType) -> bool:
  return size_of(shape, dtype) >= _LARGE_BYTES


def groups(tensors: Sequence[Tensor]) -> List[List[int]]:
  """The large tensors' indices, in runs of a few MiB; none if all are less."""
  found: List[List[int]] = []
  room = 0
  for i, tensor in enumerate(tensors):
    size = size_of(tensor.shape, tensor.dtype)
    if size >= _LARGE_BYTES:
      if size > room:
        found.append([])
        room = _GROUP_BYTES
      found[-1].append(i)
      room -= size
  return found if len(found) > 1 or room < 0 else []


def in_groups(tensors: Sequence[Tensor], build: Callable[[int], E]) -> List[E]:
  """`build(i)` for each tensor, such that each of `groups` follows the last."""
  results: Dict[int, E] = {}
  last: List[int] = []
  for group in groups(tensors):
    with branching.following([results[i] for i in last]):
      results.update((i, build(i)) for i in group)
    last = group
  return [results[i] if i in results else build(i) for i in range(len(tensors))]


def mark() -> Optional[Operation]:
  """The `start` for `stagger`; eagerly, None."""
  return control_flow_ops.no_op()


def stagger(start: Optional[Operation], variables: Sequence[Variable]) -> None:
  """Orders ops that somebody else built, and which write `variables`.

  What only the writes of a later group need waits for the writes of the group
  before, on the same device. An op belongs to the first group that needs it, so
  no edge can make a cycle, and work that joins all groups stays where it was.

  Args:
    start: An op made just before those ops, in the same place.
    variables: What they write. Each is a single variable, not a mirrored one.
  """
  by_device = collections.defaultdict(list)
  for variable in variables:
    by_device[variable.device].append(variable)
  runs = [
    (device, [held[i] for i in group])
    for device, held in by_device.items()
    for group in groups(held)
  ]
  if start is None or not runs:
    return
  first = tf_graphs.op_id(start)
  new = [
    op for op in start.graph.get_operations() if tf_graphs.op_id(op) > first
  ]
  parents = {op: [t.op for t in op.inputs] + op.control_inputs for op in new}
  written = [
    [op for v in run for op in writes.since(start, v)] for _, run in runs
  ]
  late = _descendants([op for each in written for op in each], parents)
  # Whatever touches a variable belongs to its group at the latest, so that no
  # read is moved behind the write.
  stage = _stages(
    [
      [op for v in run for op in writes.users_since(start, v) if op not in late]
      for _, run in runs
    ],
    parents,
  )
  context = tf_graphs.flow_context(start)
  gates = [
    [
      op
      for op in each
      if op not in late and tf_graphs.flow_context(op) is context
    ]
    for each in written
  ]
  work: List[List[Operation]] = [[] for _ in runs]
  for op in new:
    if op in stage and tf_graphs.flow_context(op) is context:
      work[stage[op]] += [op] * _makes_large_buffer(op)
  # An op that lies in a branch, as its gradient's do, may never run.
  all_run = not any(op.type.endswith("Merge") for op in new)
  for index, (device, run) in enumerate(runs):
    follows = index and runs[index - 1][0] == device
    own = set(work[index])
    for op in work[index] if follows else []:
      if own.isdisjoint(parents[op]):
        _wait(op, gates[index - 1])
    if all_run and size_of(run[0].shape, run[0].dtype) > _GROUP_BYTES:
      for before, op in zip(work[index], work[index][1:]):
        _wait(op, [before] if before not in parents[op] else [])


def _wait(op: Operation, gates: Sequence[Operation]) -> None:
  for gate in gates:
    # A tf.function adds edges of its own, from older ops to younger ones.
    is_older = tf_graphs.op_id(gate) < tf_graphs.op_id(op)
    may_wait = is_older or tf_graphs.in_session_graph()
    if may_wait and not fusions.may_fuse_with_its_reader(gate):
      tf_graphs.add_control_input(op, gate)


_Parents = Dict[Operation, List[Operation]]


def _descendants(
  roots: Iterable[Operation], parents: _Parents
) -> Set[Operation]:
  children = collections.defaultdict(list)
  for op, above in parents.items():
    for parent in above:
      children[parent].append(op)
  found: Set[Operation] = set()
  pending = list(roots)
  while pending:
    fresh = set(children[pending.pop()]) - found
    found |= fresh
    pending += fresh
  return found


def _stages(
  seeds: Sequence[List[Operation]], parents: _Parents
) -> Dict[Operation, int]:
  """For each new op that any seed needs, the first list that has such a one."""
  stage: Dict[Operation, int] = {}
  for index, each in enumerate(seeds):
    pending = list(each)
    while pending:
      op = pending.pop()
      if op in parents and op not in stage:
        stage[op] = index
        pending += parents[op]
  return stage


def _makes_large_buffer(op: Operation) -> bool:
  if op.type in _FREE or (
    tf_graphs.is_stateful(op) and "Random" not in op.type
  ):
    return False
  return any(
    t.dtype.is_floating
    and not writes.is_reference(t)
    and (not t.shape.is_fully_defined() or is_large(t.shape, t.dtype))
    for t in op.outputs
  )
