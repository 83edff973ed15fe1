"""Builds a user's function several times, and checks that the copies agree.

A loop must know its carry before its body is built. So with `exact=False`,
`loss_fn` is first called in a dry run, whose ops never run. That call makes the
variables and shows the outputs. The function is then called again in the body
of the loop. A "copy" is the ops of one such call.

User code does not expect to be called twice. This module makes the copies share
their variables, keeps them from filling the graph's collections, and refuses a
function whose later call does not do the same as its first.
"""

import collections
import contextlib
from typing import (
  Any,
  Callable,
  Counter,
  Dict,
  Iterable,
  Iterator,
  List,
  NamedTuple,
  Sequence,
  Set,
  Tuple,
  Union,
)

from tensorflow.python.framework import ops
from tensorflow.python.ops import control_flow_ops
from tensorflow.python.util import nest

from ..compat import dry_runs, tf_graphs, tf_variables
from ..compat.type_aliases import (
  GradsAndVars,
  MaybeOp,
  Nest,
  Operation,
  Tensor,
  Variable,
)
from ..gradients import gradient_ops
from ..graph import op_types, shared_variables, traversal, variable_access
from . import batches, scan, side_effects

# Maps a micro-batch and its size to a copy's `result` and `grads_and_vars`.
BuildFn = Callable[[Nest, Tensor], Tuple[Nest, GradsAndVars]]

_UPDATE_OPS = ops.GraphKeys.UPDATE_OPS


class Copy(NamedTuple):
  """One call of a user's function.

  Attributes:
    name: The name of the argument that the function was passed as.
    start: A marker. All ops of the call were created after this one.
    micro_batch: The function's input.
    result: The function's output, as a nest of tensors.
    grads_and_vars: The gradients, if they were built.
    collected: The items that the call added to each of the graph's collections,
      and that were taken out again.
  """

  name: str
  start: Operation
  micro_batch: Nest
  result: Any
  grads_and_vars: GradsAndVars
  collected: Dict[str, List[Any]]

  def outputs(self) -> List[Tensor]:
    return nest.flatten(self.result)

  def update_ops(self) -> List[MaybeOp]:
    return self.collected.get(_UPDATE_OPS, [])


class FunctionCopies:
  """The copies of one function, which share the variables of the first copy.

  Attributes:
    in_function: Whether the copies are built in a `tf.function`.
    dry_run: The dry run that holds the first copy.
    first: The copy that never runs, and shows what the loops must carry.
  """

  def __init__(self, name: str, batch: batches.Batch, build: BuildFn) -> None:
    self._name = name
    self._batch = batch
    self._shared_variables = shared_variables.SharedVariables()
    self._stale_variables: List[Variable] = []
    self.in_function = not tf_graphs.in_session_graph()
    self.dry_run = dry_runs.DryRun(separate_graph=self.in_function)
    with self.dry_run.building():
      self.first = self._build_copy(0, build)
      self._stale_variables = _find_stale_snapshots(self.first.start)
    side_effects.warn_of_summaries(name, self.first.collected)

  def scan(
    self,
    count: Union[int, Tensor],
    body: Callable[[Tensor], object],
    accumulators: object,
  ) -> Any:
    """Calls `scan.scan` for a body that uses `build_in_loop`."""
    try:
      return scan.scan(count, body, accumulators)
    except ValueError as error:
      if "in different while loops" not in str(error):
        raise
      raise ValueError(
        "A micro-batch's gradient cannot pass through a `while_loop`, such as "
        "an RNN's, that was built outside `loss_fn`. Build it inside."
      ) from error

  def build_in_loop(self, index: Tensor, build: BuildFn) -> Copy:
    """Builds the copy for micro-batch `index`, and compares it to the first."""
    copy = self._build_copy(index, build)
    _check_same_signature(self.first, copy)
    return copy

  def check_no_leak(self, copy: Copy) -> None:
    """Raises if `copy` also uses a tensor that belongs to the first copy."""
    # In a function, TensorFlow itself refuses a tensor of the dry run's graph.
    if not self.in_function:
      _check_no_leak(self.first, copy)

  def check_replaces_first(self, loop_results: Sequence[Tensor]) -> None:
    """Checks that a loop uses the first copy's variables, but not its input."""
    if self.in_function:
      return
    first = self.first
    needed = traversal.ancestors(x.op for x in loop_results)
    for op in traversal.ancestors(x.op for x in first.outputs()) - needed:
      if op.type in op_types.VARIABLE:
        raise _mismatch_error(first, f"it did not use {op.name}")
    if any(x.op in needed for x in nest.flatten(first.micro_batch)):
      raise _mismatch_error(
        first, "it used a tensor of the first call's micro-batch"
      )

  def _build_copy(self, index: Union[int, Tensor], build: BuildFn) -> Copy:
    micro_batch, size = self._batch.get_micro_batch(index)
    start = control_flow_ops.no_op()
    with side_effects.divert_collections(micro_batch) as collected:
      with self._shared_variables.building():
        with _read_after(size, self._stale_variables):
          result, grads_and_vars = build(micro_batch, size)
    outputs = nest.flatten(result)
    updates = side_effects.list_updates(self._name, start, outputs, collected)
    if updates:
      collected[_UPDATE_OPS] = updates
    return Copy(
      self._name, start, micro_batch, result, grads_and_vars, collected
    )


# Keeping the copies from disturbing one another.


def _find_stale_snapshots(start: Operation) -> List[Variable]:
  """Returns the variables that have a snapshot, and are written after `start`.

  A snapshot is one read of a variable that all its uses share.
  """
  return [
    component
    for variable in tf_variables.all_variables()
    for component in tf_variables.components(variable)
    if tf_variables.find_snapshot(component) is not None
    and variable_access.writers_since(start, component)
  ]


@contextlib.contextmanager
def _read_after(tensor: Tensor, variables: List[Variable]) -> Iterator[None]:
  """Makes the block read `variables` anew, once `tensor` has been computed.

  A parameter server or a `caching_device` would give every micro-batch the
  value from before the loop, and moving averages would go wrong.
  """
  with contextlib.ExitStack() as scopes:
    with ops.control_dependencies([tensor]):
      scopes.enter_context(tf_variables.bypass_snapshots(variables))
    yield


# Checking that a later copy does the same as the first.


def _check_same_signature(first: Copy, later: Copy) -> None:
  """Compares the kinds of gradients, the collections and the output dtypes."""
  for (first_grad, variable), (later_grad, _) in zip(
    first.grads_and_vars, later.grads_and_vars
  ):
    expected, actual = _gradient_kind(first_grad), _gradient_kind(later_grad)
    if actual != expected:
      raise _mismatch_error(
        first, f"the gradient of {variable.name} is {actual}, not {expected}"
      )
  first_counts, later_counts = _count_collected(first), _count_collected(later)
  # The keys may differ, since one may hold a name scope, as the key of
  # tf-slim's end points does.
  if (
    sorted(first_counts.values()) != sorted(later_counts.values())
    or first_counts[_UPDATE_OPS] != later_counts[_UPDATE_OPS]
  ):
    raise _mismatch_error(
      first,
      f"it added {dict(later_counts)} to collections, and not "
      f"{dict(first_counts)}",
    )
  first_dtypes = [x.dtype.name for x in first.outputs()]
  later_dtypes = [x.dtype.name for x in later.outputs()]
  if first_dtypes != later_dtypes:
    raise _mismatch_error(
      first, f"it returned {later_dtypes}, and not {first_dtypes}"
    )


def _check_no_leak(first: Copy, later: Copy) -> None:
  """Refuses a later copy that computes more than the first, from its tensors.

  A tensor of the first copy may stand in for a new one, as a cached value does.
  It must not be used in addition, as when losses pile up in a Python list.
  """
  first_ops = _find_float_ancestors(first.outputs())
  later_ops = _find_float_ancestors(later.outputs())
  first_counts = _count_op_types(first_ops)
  later_counts = _count_op_types(later_ops)
  if not (op_types.IF | op_types.WHILE).isdisjoint(first_counts - later_counts):
    # The loop has v1 control flow, which does not hide its ops in functions.
    # So the counts cannot be compared.
    return
  surplus = later_counts - first_counts
  start_id = tf_graphs.op_id(first.start)
  for op in sorted(first_ops & later_ops, key=tf_graphs.op_id):
    is_of_first_copy = (
      op.graph is first.start.graph and tf_graphs.op_id(op) > start_id
    )
    if is_of_first_copy and surplus[op.type]:
      raise _mismatch_error(
        first, f"it used the first call's {op.name} beside its own"
      )
  for op_type in sorted(op_types.JOINS_TENSORS):
    if surplus[op_type]:
      raise _mismatch_error(
        first,
        f"its {op_type} ops had {later_counts[op_type]} inputs, and not "
        f"{first_counts[op_type]}",
      )


def _find_float_ancestors(outputs: List[Tensor]) -> Set[Operation]:
  """Returns the ops whose floats reach `outputs`, also in the outer graph."""
  captures = getattr(outputs[0].graph, "captures", ())
  outer_tensors = {id(inner): outer for outer, inner in captures}

  def producers(tensors: Iterable[Tensor]) -> List[Operation]:
    floats = (x for x in tensors if x.dtype.is_floating)
    return [outer_tensors.get(id(x), x).op for x in floats]

  return set(
    traversal.walk(producers(outputs), lambda op: producers(op.inputs))
  )


def _count_op_types(operations: Iterable[Operation]) -> Counter[str]:
  """Counts the ops that compute. One that joins tensors counts per input."""
  counts: Counter[str] = collections.Counter()
  for op in operations:
    if op.type in op_types.JOINS_TENSORS:
      counts[op.type] += len(op.inputs)
    elif op.type not in op_types.GRAPH_PLUMBING:
      counts[op.type] += 1
  return counts


def _count_collected(copy: Copy) -> Counter[str]:
  counts = {key: len(items) for key, items in copy.collected.items()}
  counts.pop(ops.GraphKeys.SUMMARIES, None)
  return collections.Counter(counts)


def _gradient_kind(gradient: object) -> str:
  if gradient is None:
    return "None"
  return "sparse" if gradient_ops.is_sparse(gradient) else "dense"


def _mismatch_error(copy: Copy, difference: str) -> ValueError:
  return ValueError(
    f"`{copy.name}` is built twice or more, and the second time {difference}. "
    "Make its variables and lookups beforehand or with `tf.get_variable`, "
    "collect only each call's own losses and updates, and keep no tensor "
    "between calls."
  )
