"""Runs any optimizer's update on the host, with the result that it would have.

The optimizer is called once, on the user's own variable objects. For that call
each of them is redirected to a stand-in on the host. A few stand-ins at a time
are filled from their weights, updated, copied back and freed.
"""

import collections
import contextlib
import threading
from typing import (
  Any,
  Callable,
  Dict,
  Iterable,
  Iterator,
  List,
  Optional,
  Sequence,
  Set,
  Tuple,
)

from tensorflow.python.eager import context

from ..compat import tf_graphs, tf_redirection, tf_variables
from ..compat.type_aliases import (
  GradAndVar,
  MaybeOp,
  Operation,
  Tensor,
  Variable,
)
from ..graph import (
  buffer_reuse,
  control_deps,
  control_flow,
  locking,
  name_scopes,
  op_types,
  ordering,
  placement,
  traversal,
  variable_access,
)
from . import stand_in as stand_in_lib

# One thread at a time may redirect variables, or update them eagerly.
_PYTHON_LOCK = threading.RLock()


def find_host(variables: Sequence[Variable]) -> Optional[str]:
  """Returns the first CPU of the variables' task, unless they all are there."""
  away = next(filter(_is_away, variables), None)
  if away is None:
    return None
  return placement.host_of(tf_redirection.find_first_copy(away).device)


def _is_away(variable: Variable) -> bool:
  """Whether a variable may be on an accelerator, as one with no device may."""
  copies = tf_redirection.list_copies(variable)
  return not all(placement.is_host(copy.device) for copy in copies)


@contextlib.contextmanager
def create_state_on_host(
  variables: Sequence[Variable], host: str
) -> Iterator[None]:
  """In the block, an optimizer makes one copy of its slots, on the host."""
  with _leave_accelerator(host), contextlib.ExitStack() as scopes:
    for variable in filter(_is_away, variables):
      scopes.enter_context(tf_redirection.redirect(variable, None))
    yield


def move_state(state: Iterable[Variable], weights: Sequence[Variable]) -> None:
  """Moves the eager slots to the host that a restore or a build has made.

  Args:
    state: The optimizer's own variables, which nothing else may depend on.
    weights: The variables that it trains.
  """
  host = find_host(weights)
  if host is None:
    return
  traced = tf_graphs.find_captured_ids()
  for variable in state:
    if not (variable.shape.ndims and _is_away(variable)):
      continue
    if tf_redirection.find_first_copy(variable) is not variable:
      raise ValueError(
        f"With `offload`, {variable.name} must be on the host, and the inner "
        "optimizer has mirrored it already. Pass an optimizer that has not "
        "been built, and restore after the wrapper has been built."
      )
    if id(variable_access.handle_of(variable)) in traced:
      raise ValueError(
        f"With `offload`, {variable.name} must move to the host, and this "
        "`tf.function` has used it already. Read the slots only after you "
        "apply the gradients. Under Keras, you may instead call the wrapper's "
        "`build(model.trainable_weights)` before the function."
      )
    with control_flow.at_top_level():
      tf_redirection.move_variable(variable, host)


@contextlib.contextmanager
def _leave_accelerator(host: str) -> Iterator[None]:
  def create(next_creator: Callable[..., Variable], **kwargs: Any) -> Variable:
    start = ordering.mark_position()
    with placement.on_device(host), context.device(host):
      variable = next_creator(**kwargs)
    if start is not None and variable_access.is_reference(variable):
      _release_weights(variable, start)
    return variable

  with contextlib.ExitStack() as scopes:
    scopes.enter_context(tf_redirection.outside_strategy())
    for graph in tf_graphs.list_creating_graphs():
      scopes.enter_context(tf_variables.variable_creator_scope(graph, create))
    yield


def _release_weights(slot: Variable, start: Operation) -> None:
  """Keeps a slot that starts at its weight's value from pulling that along.

  A reference variable copies the ops of its initial value beside itself.
  """

  def list_new_parents(op: Operation) -> List[Operation]:
    first = tf_graphs.op_id(start)
    return [x for x in traversal.parents(op) if tf_graphs.op_id(x) > first]

  for op in traversal.walk([slot.initializer], list_new_parents):
    handles = filter(variable_access.is_handle, op.inputs)
    owners = {variable_access.find_root_handle(x).op for x in handles}
    groups = {x.decode()[len("loc:@") :] for x in op.colocation_groups()}
    if owners - {slot.op} or groups - {op.name, slot.op.name}:
      tf_graphs.clear_placement(op)


class HostUpdate:
  """Builds the offloaded updates of one window.

  Attributes:
    host: The device of the optimizer's state.
  """

  def __init__(self, host: str, name: str) -> None:
    self.host, self._name = host, name
    # Two updates of one weight must not overlap, since each overwrites it. So
    # all windows share this lock.
    self._lock = locking.Lock("tf_headroom/offload", host)
    self._handles: Dict[int, Tensor] = {}

  def apply(
    self,
    apply_fn: Callable[[List[GradAndVar]], MaybeOp],
    pairs: Sequence[GradAndVar],
    global_step: Optional[Variable],
    start: Optional[Operation],
  ) -> Tuple[Operation, Set[Operation]]:
    """Applies the gradients, in cross-replica context and inside a branch.

    Args:
      apply_fn: Calls the optimizer.
      pairs: The gradients, which are summed over the replicas already.
      global_step: The step that the optimizer is given, or None.
      start: A position before the ops that make the gradients; eagerly, None.

    Returns:
      The update's op, and the ops that wait for another variable's update.
    """
    moved: List[Tuple[Any, Variable]] = [x for x in pairs if _is_away(x[1])]
    if (
      global_step is not None and len(tf_variables.components(global_step)) > 1
    ):
      moved.append((None, global_step))
    with _PYTHON_LOCK, tf_graphs.outside_xla():
      locks = [] if start is None else self._lock.acquire(None)
      stand_ins = {
        id(v): stand_in_lib.StandIn(v, g, self._find_handle(v), locks[-1:])
        for g, v in moved
      }
      host_pairs: List[Tuple[Any, Variable]] = [
        (stand_ins[id(v)].gradient if id(v) in stand_ins else g, v)
        for g, v in pairs
      ]
      each, position = list(stand_ins.values()), ordering.mark_position()
      with contextlib.ExitStack() as scopes:
        weights = [variable for _, variable in moved]
        scopes.enter_context(tf_redirection.pass_first_copies(weights))
        for stand_in in each:
          scopes.enter_context(stand_in.redirect_weight())
        scopes.enter_context(_leave_accelerator(self.host))
        scopes.enter_context(variable_access.compute_on(self.host))
        applied = control_deps.group(apply_fn(host_pairs))
      if start is None or position is None:
        return _finish_eagerly(each), set()
      _separate_gradients(position)
      finished = _finish_all(each, position, applied)
      groups = ordering.group_large_tensors([x.copies[0] for x in each])
      with placement.on_device(self.host):
        turns = [control_deps.group([finished[i] for i in x]) for x in groups]
    sources = [tensor.op for x in each for tensor in x.sources]
    delayed = ordering.take_turns(start, turns, sources)
    done = control_deps.group([applied, finished])
    # These ops write the weights again, so they must hold the lock too.
    moves = buffer_reuse.keep_buffers(start, done)
    released = self._lock.release(locks, control_deps.group([done, moves]))
    return control_deps.group(released), delayed

  def _find_handle(self, variable: Variable) -> Tensor:
    if id(variable) not in self._handles:
      with control_flow.at_top_level(), placement.on_device(self.host):
        self._handles[id(variable)] = tf_redirection.create_handle(
          tf_redirection.find_first_copy(variable),
          f"{self._name}/{name_scopes.STAND_IN}",
        )
    return self._handles[id(variable)]


def _separate_gradients(start: Operation) -> None:
  """Keeps each gradient from waiting for all others in a custom gradient's op.

  Keras sends them through one to sum over the replicas, even if there is one.
  """
  for op in traversal.ops_created_since(start):
    if op.type == "IdentityN" and "_gradient_op_type" in op.node_def.attr:
      for source, result in zip(op.inputs, op.outputs):
        for reader in [] if op.control_inputs else set(result.consumers()):
          for index, tensor in enumerate(list(reader.inputs)):
            if tensor is result:
              tf_graphs.replace_input(reader, index, source)


def _bypass_error(weight: Variable, finding: str) -> ValueError:
  return ValueError(
    f"With `offload`, the inner optimizer must use {weight.name} through the "
    f"variable that it is given, and {finding} in another way. Make a new "
    "optimizer, or leave `offload` out."
  )


def _finish_eagerly(stand_ins: Sequence[stand_in_lib.StandIn]) -> Operation:
  for stand_in in stand_ins:
    if stand_in.has_weight_changed():
      raise _bypass_error(stand_in.copies[0], "it has been written")
  return control_deps.group([x.finish(None, []) for x in stand_ins])


def _finish_all(
  stand_ins: Sequence[stand_in_lib.StandIn],
  start: Operation,
  applied: Operation,
) -> List[MaybeOp]:
  """Puts the optimizer's ops between each stand-in's fill and its copy back."""
  new_ops = traversal.ops_created_since(start)
  if tf_graphs.in_session_graph():
    # A Session never runs an op that is not needed.
    needed = traversal.ancestors([applied])
    new_ops = [op for op in new_ops if op in needed]
  users: Dict[int, List[Operation]] = collections.defaultdict(list)
  first_users: Dict[int, List[Operation]] = collections.defaultdict(list)
  for op in new_ops:
    for tensor in filter(variable_access.is_handle, op.inputs):
      key = id(variable_access.find_root_handle(tensor))
      users[key].append(op)
      if tf_graphs.op_id(tensor.op) < tf_graphs.op_id(start):
        first_users[key].append(op)

  finished = []
  for stand_in in stand_ins:
    for copy in stand_in.copies:
      for op in users[id(variable_access.handle_of(copy))]:
        raise _bypass_error(copy, f"the op `{op.name}` uses it")
    own = users[id(stand_in.handle)]
    _read_before_writing(first_users[id(stand_in.handle)], start)
    for op in first_users[id(stand_in.handle)]:
      tf_graphs.add_control_input(op, stand_in.fill)
    # An op in a v1 branch of the optimizer's own may never run.
    branch = tf_graphs.control_flow_context(start)
    all_run = all(tf_graphs.control_flow_context(x) is branch for x in own)
    finished.append(stand_in.finish(own, own if all_run else [applied]))
  return finished


def _read_before_writing(users: Sequence[Operation], start: Operation) -> None:
  """Has a read that waits for nothing see the old value, as it would in place.

  There it runs at once, long before any write has its gradient.
  """
  if not tf_graphs.in_session_graph():
    return
  first = tf_graphs.op_id(start)
  early_reads = [
    op
    for op in users
    if op.type == "ReadVariableOp"
    and all(tf_graphs.op_id(x) < first for x in op.control_inputs)
  ]
  for op in users:
    if op.type not in op_types.READS_VARIABLE | op_types.FORWARDS_HANDLE:
      for read in early_reads:
        tf_graphs.add_control_input(op, read)
