"""Orders the work on large tensors, so that few of them are in flight at once.

An executor starts every op whose inputs are ready. Work that is the same for
each variable, such as an optimizer's update, then holds its temporary tensors
for all variables at once, which takes several times the size of the model. So
the large tensors are put into groups of a few MiB, and each group waits for the
one before. Small tensors stay unordered, since for them a control edge costs
more time than it saves memory.
"""

import collections
from typing import (
  Callable,
  Dict,
  List,
  NamedTuple,
  Optional,
  Sequence,
  Set,
  Tuple,
  TypeVar,
)

from tensorflow.python.ops import control_flow_ops, gen_array_ops

from ..compat import tf_graphs
from ..compat.type_aliases import MaybeOp, Operation, Tensor, Variable
from . import (
  control_deps,
  fusions,
  op_types,
  placement,
  tensor_sizes,
  traversal,
  variable_access,
)

ResultT = TypeVar("ResultT", bound=MaybeOp)

_GROUP_BYTES = 2**23
# One group can then be on its way between devices while another is at work.
_OVERLAPPING_TURNS = 2


def group_large_tensors(tensors: Sequence[Tensor]) -> List[List[int]]:
  """Splits the indices of the large tensors into groups of a few MiB.

  The result is empty if all of them fit into one group, and so need no order.
  """
  groups: List[List[int]] = []
  room = 0
  for i, tensor in enumerate(tensors):
    if tensor_sizes.is_large(tensor.shape, tensor.dtype):
      size = tensor_sizes.static_bytes(tensor.shape, tensor.dtype)
      if size > room:
        groups.append([])
        room = _GROUP_BYTES
      groups[-1].append(i)
      room -= size
  return groups if len(groups) > 1 or room < 0 else []


def build_in_groups(
  tensors: Sequence[Tensor], build: Callable[[int], ResultT]
) -> List[ResultT]:
  """Calls `build(i)` for each tensor; each group's ops wait for the last's."""
  results: Dict[int, ResultT] = {}
  previous: List[int] = []
  for group in group_large_tensors(tensors):
    with control_deps.wait_for([results[i] for i in previous]):
      results.update((i, build(i)) for i in group)
    previous = group
  return [results[i] if i in results else build(i) for i in range(len(tensors))]


def mark_position() -> Optional[Operation]:
  """Returns an op to pass to `stagger_updates` later; eagerly, None."""
  return control_flow_ops.no_op()


class _Group(NamedTuple):
  """Variables of one device that are updated at the same time."""

  device: str
  variables: List[Variable]


def stagger_updates(
  start: Optional[Operation], variables: Sequence[Variable]
) -> Set[Operation]:
  """Orders an update that other code has built, by adding control edges.

  Each op belongs to the first group of variables whose update needs it, and
  waits for the writes of the group before that, on the same device. So no edge
  can make a cycle, and work that all groups need stays where it was.

  Args:
    start: The result of `mark_position`, from just before the update was built.
    variables: The variables that it writes: single ones, not mirrored ones.

  Returns:
    The ops that now wait for an earlier group.
  """
  groups = _group_by_device(variables)
  if start is None or not groups:
    return set()
  new_ops = traversal.ops_created_since(start)
  parents = {op: traversal.parents(op) for op in new_ops}
  writers = [
    [op for v in group for op in variable_access.writers_since(start, v)]
    for _, group in groups
  ]
  children = traversal.reverse_edges(new_ops, parents.__getitem__)
  after_a_write = set(
    traversal.walk(
      [child for ops in writers for op in ops for child in children[op]],
      children.__getitem__,
    )
  )
  # An op that touches a variable belongs to that variable's group at the
  # latest, so that no read is moved behind the write.
  users = [
    [op for v in group for op in variable_access.users_since(start, v)]
    for _, group in groups
  ]
  group_of = traversal.first_reached_by(
    ([op for op in ops if op not in after_a_write] for ops in users),
    lambda op: [parent for parent in parents[op] if parent in parents],
  )

  def is_beside_start(op: Operation) -> bool:
    context = tf_graphs.control_flow_context(op)
    return context is tf_graphs.control_flow_context(start)

  first_writers = [
    [op for op in ops if op not in after_a_write and is_beside_start(op)]
    for ops in writers
  ]
  work: List[List[Operation]] = [[] for _ in groups]
  for op in new_ops:
    if op in group_of and is_beside_start(op) and _allocates_large_tensor(op):
      work[group_of[op]].append(op)
  # An op in a v1 branch, or in the gradient of one, may never run.
  all_ops_run = not any(op.type in op_types.MERGE for op in new_ops)
  add_edge = _make_edge_adder(new_ops, parents)
  delayed: Set[Operation] = set()
  for index, (device, group) in enumerate(groups):
    if index and groups[index - 1].device == device:
      own_work = set(work[index])
      for op in work[index]:
        if own_work.isdisjoint(parents[op]):
          delayed.update(
            op for x in first_writers[index - 1] if add_edge(x, op)
          )
        elif not delayed.isdisjoint(parents[op]):
          delayed.add(op)
    size = tensor_sizes.static_bytes(group[0].shape, group[0].dtype)
    if all_ops_run and size > _GROUP_BYTES:
      # A variable that is a group by itself has its ops run one at a time.
      for earlier, op in zip(work[index], work[index][1:]):
        if earlier not in parents[op]:
          add_edge(earlier, op)
  return delayed


def take_turns(
  start: Operation, ends: Sequence[Operation], senders: Sequence[Operation]
) -> Set[Operation]:
  """Orders the ops since `start` in turns, of which two may overlap.

  Each op belongs to the first turn that needs it, so no edge makes a cycle.

  Args:
    start: A result of `mark_position`.
    ends: The last op of each turn.
    senders: Ops that are to wait for their turn, although they allocate nothing
      on their own device.

  Returns:
    The ops that now wait for an earlier turn.
  """
  new_ops = traversal.ops_created_since(start)
  parents = {op: traversal.parents(op) for op in new_ops}
  if not tf_graphs.in_session_graph():
    # A tf.function will order the users of each resource, and all other
    # stateful ops, by their age.
    last_users: Dict[Optional[int], Operation] = {}
    for op in new_ops:
      keys: List[Optional[int]] = [
        id(x) for x in op.inputs if variable_access.is_handle(x)
      ]
      for key in set(keys or [None] * tf_graphs.is_stateful(op)):
        parents[op] += [last_users[key]] if key in last_users else []
        last_users[key] = op
  turn_of = traversal.first_reached_by(
    ([end] for end in ends), lambda op: [x for x in parents[op] if x in parents]
  )
  branch, sending = tf_graphs.control_flow_context(start), set(senders)
  gates: Dict[Operation, Operation] = {}
  delayed: Set[Operation] = set()
  for op in new_ops:
    turn = turn_of.get(op, 0)
    if turn < _OVERLAPPING_TURNS:
      continue
    if any(x in delayed and turn_of[x] == turn for x in parents[op]):
      delayed.add(op)
    elif tf_graphs.control_flow_context(op) is branch and (
      op in sending or _allocates_large_tensor(op)
    ):
      _make_wait(op, ends[turn - _OVERLAPPING_TURNS], gates)
      delayed.add(op)
  return delayed


def _group_by_device(variables: Sequence[Variable]) -> List[_Group]:
  by_device = collections.defaultdict(list)
  for variable in variables:
    by_device[variable.device].append(variable)
  return [
    _Group(device, [on_device[i] for i in indices])
    for device, on_device in by_device.items()
    for indices in group_large_tensors(on_device)
  ]


def _make_edge_adder(
  new_ops: Sequence[Operation], parents: Dict[Operation, List[Operation]]
) -> Callable[[Operation, Operation], bool]:
  """Returns a function that makes an op wait for another, if that is safe.

  A tf.function adds edges of its own, from older stateful ops to younger ones.
  So each op is ranked by the oldest stateful op that needs it, and an edge that
  follows the ranks makes no cycle.
  """
  in_session = tf_graphs.in_session_graph()
  gates: Dict[Operation, Operation] = {}
  deadlines = traversal.first_reached_by(
    ([op] for op in new_ops if not in_session and tf_graphs.is_stateful(op)),
    lambda op: [parent for parent in parents[op] if parent in parents],
  )

  def rank(op: Operation) -> Tuple[int, int]:
    return deadlines.get(op, len(new_ops)), tf_graphs.op_id(op)

  def add_edge(source: Operation, op: Operation) -> bool:
    may_wait = in_session or rank(source) < rank(op)
    if not may_wait or fusions.may_fuse_with_its_reader(source):
      return False
    _make_wait(op, source, gates)
    return True

  return add_edge


def _make_wait(
  op: Operation, source: Operation, gates: Dict[Operation, Operation]
) -> None:
  """Makes `op` wait for `source`, and leaves its rounding as it is.

  Grappler reorders a product such as `weight * decay * rate` only if its ops
  have no control input. So the edge goes to a *gate*, which is an identity of
  the op's large input. `gates` holds the gate of each op.
  """
  if op not in gates:
    gates[op] = op
    large = [i for i, x in enumerate(op.inputs) if _may_be_large(x)]
    if large and op.type not in op_types.IDENTITY:
      with placement.on_device(op.device):
        gate = gen_array_ops.identity(op.inputs[large[0]])
      tf_graphs.replace_input(op, large[0], gate)
      gates[op] = gate.op
  tf_graphs.add_control_input(gates[op], source)


def _allocates_large_tensor(op: Operation) -> bool:
  if op.type in op_types.ALLOCATES_NOTHING:
    return False
  if tf_graphs.is_stateful(op) and not op_types.is_random(op.type):
    return False
  return any(map(_may_be_large, op.outputs))


def _may_be_large(x: Tensor) -> bool:
  if not x.dtype.is_floating or variable_access.is_reference(x):
    return False
  return not x.shape.is_fully_defined() or tensor_sizes.is_large(
    x.shape, x.dtype
  )
