"""Finds variables that change with each micro-batch, and not with each update.

The train op runs once per micro-batch, and so does whatever is built around it.
A moving average of the weights then moves `steps` times as often as it would
with the large batch, and so does a schedule whose step is counted there.
"""

from typing import Dict, Iterable, List, NamedTuple, Optional, Sequence, Set

from tensorflow.python.framework import dtypes, ops
from tensorflow.python.training import moving_averages, training_util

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
  writers = [
    op
    for op in candidates
    if (op.type in op_types.ASSIGN | op_types.ASSIGN_IN_PLACE)
    and op.inputs[1].dtype.is_floating
    and _runs_always(op)
    and not _has_rows(op.inputs[1], static_size)
  ]
  if not writers:
    return None
  read = {
    id(x)
    for x in variable_access.find_outermost_handles(_list_handles(operations))
  }
  for op in sorted(writers, key=tf_graphs.op_id):
    (handle,) = variable_access.find_outermost_handles(op.inputs[:1])
    if id(handle) in read and _carries_state(op, handle):
      return op
  return None


def _has_rows(tensor: Tensor, count: Optional[int]) -> bool:
  shape = tensor.shape.as_list() if tensor.shape.ndims else []
  return len(shape) > 1 and shape[0] == count


def _list_handles(operations: Iterable[Operation]) -> List[Tensor]:
  return [
    x
    for op in operations
    for x in op.inputs
    if x.dtype == dtypes.resource or variable_access.is_reference(x)
  ]


def _carries_state(writer: Operation, handle: Tensor) -> bool:
  """Whether a variable's new value depends on its old one, or on the batch."""
  if writer.type in op_types.ASSIGN_IN_PLACE:
    return True
  sources = list(
    traversal.walk([writer.inputs[1].op], lambda op: [x.op for x in op.inputs])
  )
  handles = variable_access.find_outermost_handles(_list_handles(sources))
  return any(x is handle for x in handles) or any(
    op_types.starts_batch(op.type)
    or (op.type == "Placeholder" and op.outputs[0].shape.ndims != 0)
    for op in sources
  )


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
    self, start: Operation, outcome: Tensor, variables: Sequence[Variable]
  ) -> None:
    """Starts to guard.

    Args:
      start: An op that was created just before the window's ops.
      outcome: The result of those ops.
      variables: The variables that the window trains.
    """
    self._graph: Graph = outcome.graph
    self._outcome = outcome.op
    self._own_ids = range(
      tf_graphs.op_id(start), tf_graphs.op_id(outcome.op) + 1
    )
    self._variables = variables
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
    step = training_util.get_global_step(self._graph)
    if hasattr(step, "assign"):
      writes += self._find_step_writes(step)
    return [x for x in writes if not self._reads_outcome(x.op)]

  def _list_handles(self, variable: Variable) -> List[Tensor]:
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

    handles, writes = self._list_handles(variable), []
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

  def _find_step_writes(self, step: Variable) -> List[_Write]:
    """Finds the ops that count micro-batches in a schedule's step."""
    handles = self._list_handles(step)
    writers = [
      op
      for handle in handles
      for op in self._list_readers(handle)
      if _builds_on_old_value(op) and op.inputs[0] is handle
    ]
    if not writers:
      return []

    def list_integer_results(tensor: Tensor) -> List[Tensor]:
      is_integer = not (tensor.dtype.is_floating or tensor.dtype.is_bool)
      readers = self._list_readers(tensor) if is_integer else []
      return [x for op in readers if op not in writers for x in op.outputs]

    needed = traversal.ancestors([self._outcome])
    is_scheduled = any(
      x.op in needed and (x.dtype.is_floating or x.dtype.is_bool)
      for x in traversal.walk(handles, list_integer_results, key=id)
    )
    message = (
      "The op `{}` increments the global step with every micro-batch, so the "
      "schedule that reads it runs too fast. Remove that op, and pass the step "
      "to `minimize`. If the schedule counts micro-batches, pass `exact=False`."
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
