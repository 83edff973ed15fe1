"""Finds variables that change with each micro-batch, and not with each update.

The train op runs once per micro-batch, and so does whatever is built around it.
A moving average of the weights then moves `steps` times as often as it would
with the large batch, and so does a schedule whose step is counted there.
"""

from typing import Dict, Iterable, List, NamedTuple, Optional, Sequence, Set

from tensorflow.python.framework import dtypes, ops
from tensorflow.python.training import moving_averages

from ..compat import (
  tf_functions,
  tf_graphs,
  tf_sessions,
  tf_tracing,
  tf_variables,
)
from ..compat.type_aliases import Gradient, Graph, Operation, Tensor, Variable
from ..gradients import gradient_ops, postprocessing
from ..graph import op_types, traversal, variable_access

_ON_PURPOSE = "If it is meant for each micro-batch, pass `exact=False`."
_AVERAGE_REMEDY = (
  "Put the averaging optimizer inside the AccumulatingOptimizer, or pass "
  "`on_update=lambda: average.apply(variables)`."
)


def find_state_update(
  operations: Set[Operation],
  gradients: Sequence[Gradient],
  static_size: Optional[int],
) -> Optional[Operation]:
  """Returns an op that advances a float variable which the gradients read.

  Spectral normalization has one, and so has a baseline that is averaged.

  Args:
    operations: The ops that compute the gradients.
    gradients: The gradients.
    static_size: The batch's static size, if any. A variable with that many rows
      is the state of an RNN, which is meant to go from one run to the next.
  """
  graph = ops.get_default_graph()
  if graph.building_function:  # It runs every write.
    candidates: Iterable[Operation] = graph.get_operations()
  else:
    candidates = traversal.ancestors(
      gradient_ops.values(x).op for x in gradients
    )
  writers = [op for op in candidates if _writes_floats(op) and _runs_always(op)]
  if not writers:
    return None
  read = set(map(id, _list_used_handles(operations)))
  for op in sorted(writers, key=tf_graphs.op_id):
    is_read = id(variable_access.find_root_handle(op.inputs[0])) in read
    if is_read and _advances_state(op, static_size):
      return op
  return None


def _writes_floats(op: Operation) -> bool:
  is_write = op.type in op_types.ASSIGN | op_types.ASSIGN_IN_PLACE or (
    op_types.writes_part_of_variable(op.type)
  )
  return is_write and op.inputs[-1].dtype.is_floating


def _list_used_handles(operations: Iterable[Operation]) -> List[Tensor]:
  inputs = (x for op in operations for x in op.inputs)
  return variable_access.find_outermost_handles(
    filter(variable_access.is_handle, inputs)
  )


def _list_sources(op: Operation) -> List[Operation]:
  return [x.op for x in op.inputs]


def _advances_state(writer: Operation, static_size: Optional[int]) -> bool:
  """Whether a variable's new value depends on its old one, or on the batch.

  The state of an RNN does not count; see `find_state_update`.
  """
  if op_types.writes_part_of_variable(writer.type):
    return True
  value = writer.inputs[-1]
  sources = list(traversal.walk([value.op], _list_sources))
  if any(
    op_types.starts_batch(op.type)
    or (op.type == "Placeholder" and _may_hold_examples(op.outputs[0]))
    for op in sources
  ):
    shape = value.shape.as_list() if value.shape.ndims else []
    return not (len(shape) > 1 and shape[0] == static_size)
  handle = variable_access.find_root_handle(writer.inputs[0])
  return writer.type in op_types.ASSIGN_IN_PLACE or any(
    x is handle for x in _list_used_handles(sources)
  )


def _may_hold_examples(placeholder: Tensor) -> bool:
  return placeholder.shape.ndims != 0 and placeholder.dtype != dtypes.resource


def _runs_always(op: Operation) -> bool:
  contexts = tf_functions.list_enclosing_contexts()
  return tf_graphs.control_flow_context(op) in contexts


def check_wrapper(opt: object) -> None:
  """Refuses an optimizer around the accumulating one that has an average."""
  average = moving_averages.ExponentialMovingAverage
  if any(isinstance(field, average) for field in vars(opt).values()):
    raise ValueError(
      f"{type(opt).__name__} would move its moving average with every "
      f"micro-batch, and not once per update. {_AVERAGE_REMEDY} {_ON_PURPOSE}"
    )


class _Write(NamedTuple):
  """An op that must not run with each micro-batch, and the error if it does."""

  op: Operation
  message: str


class TrainOpGuard:
  """Refuses the writes that run along with one train op.

  They may be built after the train op. So a `tf.function` is checked when its
  trace ends, and a Session's graph when an op is first fetched.
  """

  def __init__(
    self,
    start: Operation,
    outcome: Tensor,
    variables: Sequence[Variable],
    own_variables: Sequence[Variable],
    static_size: Optional[int],
  ) -> None:
    """Starts to guard.

    Args:
      start: An op that was created just before the window's ops.
      outcome: The result of those ops.
      variables: The variables that the window trains.
      own_variables: The window's sums and counters.
      static_size: As in `find_state_update`.
    """
    self._graph: Graph = outcome.graph
    self._outcome = outcome.op
    self._own_ids = range(
      tf_graphs.op_id(start), tf_graphs.op_id(outcome.op) + 1
    )
    self._variables, self._static_size = variables, static_size
    own_ops = traversal.ops_created_since(start)
    # The ops whose values go into the gradients or into the update.
    self._sources = set(traversal.walk(own_ops, _list_sources))
    managed = {
      id(x) for v in (*variables, *own_variables) for x in self._find_handles(v)
    }
    self._other_handles = {
      id(x): x
      for op in self._sources
      for x in op.inputs
      if variable_access.is_handle(x) and id(x) not in managed
    }
    self._contexts = tf_functions.list_enclosing_contexts()
    self._version = -1
    self._writes: List[_Write] = []
    self._needed: Dict[Operation, Set[Operation]] = {}
    if not self._graph.building_function:
      tf_sessions.guard_fetches(self._graph, self._check_fetch)
    else:
      tf_tracing.call_when_trace_ends(self._check_function)

  def _check_function(self) -> None:
    for write in self._find_writes():
      raise ValueError(write.message)

  def _check_fetch(self, fetched: Operation) -> None:
    if self._version != self._graph.version:
      self._version = self._graph.version
      self._writes, self._needed = self._find_writes(), {}
    for write in self._writes:
      if write.op in self._find_needed(fetched):
        together = [fetched, *tf_sessions.list_running_fetches()]
        if any(self._outcome in self._find_needed(x) for x in together):
          raise ValueError(write.message)

  def _find_needed(self, fetched: Operation) -> Set[Operation]:
    """Returns the guarded ops that a fetch needs."""
    if fetched not in self._needed:
      guarded = {self._outcome, *(x.op for x in self._writes)}
      self._needed[fetched] = guarded & traversal.ancestors([fetched])
    return self._needed[fetched]

  def _find_writes(self) -> List[_Write]:
    writes = [x for v in self._variables for x in self._find_weight_writes(v)]
    for handle in self._other_handles.values():
      writes += self._find_state_writes(handle) + self._find_step_writes(handle)
    return [x for x in writes if not self._reads_outcome(x.op)]

  def _find_handles(self, variable: Variable) -> List[Tensor]:
    handles = map(variable_access.handle_of, tf_variables.components(variable))
    return [x for h in handles for x in tf_graphs.find_captures(self._graph, h)]

  def _list_readers(self, tensor: Tensor) -> List[Operation]:
    """Lists the ops that take a tensor in every run, but for the window's."""
    if not tf_graphs.is_symbolic(tensor):
      return []
    return [
      op
      for op in tensor.consumers()
      if tf_graphs.op_id(op) not in self._own_ids
      and tf_graphs.control_flow_context(op) in self._contexts
      and not postprocessing.is_backward_op(op)
    ]

  def _find_weight_writes(self, variable: Variable) -> List[_Write]:
    """Finds the ops that blend a weight into a variable, itself included."""

    def list_blends(tensor: Tensor) -> List[Tensor]:
      return [
        op.outputs[0]
        for op in self._list_readers(tensor)
        if op.type in op_types.BLENDS and op.outputs[0].shape == variable.shape
      ]

    handles, writes = self._find_handles(variable), []
    for tensor in traversal.walk(handles, list_blends, key=id):
      for op in self._list_readers(tensor):
        if not (_builds_on_old_value(op) or op_types.applies_update(op.type)):
          continue
        if any(op.inputs[0] is x for x in handles):
          message = (
            f"The op `{op.name}` changes {variable.name} with every "
            "micro-batch, so the gradients of one update are taken at "
            f"different weights. Build it in `on_update`. {_ON_PURPOSE}"
          )
        else:
          message = (
            f"The op `{op.name}` moves an average of {variable.name} with "
            f"every micro-batch, and not once per update. {_AVERAGE_REMEDY} "
            + _ON_PURPOSE
          )
        writes.append(_Write(op, message))
    return writes

  def _find_state_writes(self, handle: Tensor) -> List[_Write]:
    """Like `find_state_update`, for ops that the gradients do not wait for."""
    return [
      _Write(
        op,
        f"The op `{op.name}` changes a variable with every micro-batch, and "
        "the next one depends on it. Build it in `on_update`, or use "
        f"`microbatch_gradients` or `enable_microbatching`. {_ON_PURPOSE}",
      )
      for op in self._list_readers(handle)
      if _writes_floats(op)
      and op.inputs[0] is handle
      and _advances_state(op, self._static_size)
    ]

  def _find_step_writes(self, handle: Tensor) -> List[_Write]:
    """Finds the ops that count micro-batches in a schedule's step."""
    writers = [
      op
      for op in self._list_readers(handle)
      if _builds_on_old_value(op)
      and op.inputs[0] is handle
      and op.inputs[1].dtype.is_integer
      and op.inputs[1].shape.ndims == 0
    ]
    if not writers:
      return []

    def list_integer_results(tensor: Tensor) -> List[Tensor]:
      is_integer = not (tensor.dtype.is_floating or tensor.dtype.is_bool)
      return [
        x
        for op in (self._list_readers(tensor) if is_integer else [])
        if not op_types.is_random(op.type)  # A seed is meant to change.
        for x in op.outputs
      ]

    is_scheduled = any(
      x.op in self._sources and (x.dtype.is_floating or x.dtype.is_bool)
      for x in traversal.walk([handle], list_integer_results, key=id)
    )
    message = (
      "The op `{}` increments a step with every micro-batch, so the schedule "
      "that reads it runs too fast. Remove that op, and pass the step to "
      "`minimize`, or read the optimizer's `iterations` under Keras. If the "
      "schedule counts micro-batches, pass `exact=False`."
    )
    return [
      _Write(op, message.format(op.name)) for op in writers if is_scheduled
    ]

  def _reads_outcome(self, writer: Operation) -> bool:
    """Whether a write depends on the window's status, and so may be idle."""

    def list_later_sources(op: Operation) -> List[Operation]:
      sources = [x.op for x in op.inputs]
      return [x for x in sources if tf_graphs.op_id(x) >= self._own_ids.start]

    return self._outcome in traversal.walk([writer], list_later_sources)


def _builds_on_old_value(op: Operation) -> bool:
  """Whether an op gives a variable a value that depends on its old one."""
  if op.type not in op_types.ASSIGN:
    return op.type in op_types.ASSIGN_IN_PLACE

  def list_blended(tensor: Tensor) -> Sequence[Tensor]:
    return tensor.op.inputs if tensor.op.type in op_types.BLENDS else ()

  sources = traversal.walk([op.inputs[1]], list_blended, key=id)
  return any(x is op.inputs[0] for x in sources)
