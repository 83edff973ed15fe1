"""Finds variables that change with each micro-batch, and not with each update.

The train op runs once per micro-batch, and so does whatever is built around it.
A moving average of the weights then moves `steps` times as often as it would
with the large batch, and so does a schedule whose step is counted there.
"""

from typing import (
  Dict,
  Iterable,
  Iterator,
  List,
  NamedTuple,
  Optional,
  Sequence,
  Set,
)

from tensorflow.python.framework import ops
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
from ..graph import op_types, traversal, value_sources, variable_access
from ..graph.value_sources import Source

_ON_PURPOSE = "If it is meant for each micro-batch, pass `exact=False`."
_AVERAGE_REMEDY = (
  "Put the averaging optimizer inside the AccumulatingOptimizer, or pass "
  "`on_update=lambda: average.apply(variables)`."
)
_ADVANCES_STATE = (
  "The op `{}` changes a variable with every micro-batch, and the next one "
  "depends on it. Build it in `on_update`, or use `microbatch_gradients` or "
  "`enable_microbatching`. " + _ON_PURPOSE
)
_COUNTS_MICRO_BATCHES = (
  "The op `{}` increments a step with every micro-batch, so the schedule that "
  "reads it runs too fast. Remove that op, and pass the step to `minimize`, or "
  "read the optimizer's `iterations` under Keras. If the schedule counts "
  "micro-batches, pass `exact=False`."
)


def find_state_update(
  gradients: Sequence[Gradient], static_size: Optional[int]
) -> Optional[Operation]:
  """Returns an op that advances a float variable which the gradients read.

  Spectral normalization has one, and so has a baseline that is averaged.

  Args:
    gradients: The gradients.
    static_size: The batch's static size, if any. A variable that holds a vector
      for each of that many examples is the state of an RNN, which is meant to
      go from one run to the next.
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
  finder = value_sources.Finder()
  sources = finder.walk(Source(gradient_ops.values(x)) for x in gradients)
  read = set(map(id, _list_root_handles(sources)))
  for op in sorted(writers, key=tf_graphs.op_id):
    handle = variable_access.find_root_handle(op.inputs[0])
    if id(handle) in read and _advances_state(
      finder, op, (), handle, static_size
    ):
      return op
  return None


def _writes_floats(op: Operation) -> bool:
  is_write = op.type in op_types.ASSIGN | op_types.ASSIGN_IN_PLACE or (
    op_types.writes_part_of_variable(op.type)
  )
  return is_write and op.inputs[-1].dtype.is_floating


def _list_root_handles(sources: Iterable[Source]) -> List[Tensor]:
  tensors = (x.tensor for x in sources if not x.calls)
  return variable_access.find_outermost_handles(
    filter(variable_access.is_handle, tensors)
  )


def _advances_state(
  finder: value_sources.Finder,
  writer: Operation,
  calls: value_sources.Calls,
  root_handle: Tensor,
  static_size: Optional[int],
) -> bool:
  """Whether a variable's new value depends on its old one, or on the batch.

  The state of an RNN does not count; see `find_state_update`.
  """
  sources = finder.walk(Source(x, calls) for x in writer.inputs[1:])
  if any(
    op_types.starts_batch(x.tensor.op.type)
    or (finder.is_fed(x) and x.tensor.shape.ndims)
    for x in sources
  ):
    is_partial = op_types.writes_part_of_variable(writer.type)
    return is_partial or not _has_rows_of_batch(root_handle, static_size)
  return not op_types.overwrites(writer.type) or any(
    x is root_handle for x in _list_root_handles(sources)
  )


def _has_rows_of_batch(handle: Tensor, static_size: Optional[int]) -> bool:
  """Whether a variable's shape follows the batch.

  So it is with the state of an RNN, and with the rows that a dynamic embedding
  has looked up.
  """
  if variable_access.is_reference(handle):
    sizes = None if handle.shape.ndims is None else handle.shape.as_list()
  else:
    sizes = tf_functions.variable_shape(handle)
  return sizes is None or any(x in (None, static_size) for x in sizes[:-1])


def _find_schedule_steps(
  finder: value_sources.Finder, sources: Sequence[Source]
) -> Set[int]:
  """Returns the ids of the integer handles that become a rate or a flag.

  A step that becomes a seed, or a position in the data, is meant to change with
  each micro-batch.
  """

  def is_integer(x: Tensor) -> bool:
    """The handle of an integer variable counts too."""
    is_other = x.dtype.is_floating or x.dtype.is_bool
    return not (is_other or op_types.is_random(x.op.type))

  scalars = [
    x
    for x in sources
    if (x.tensor.dtype.is_floating or x.tensor.dtype.is_bool)
    and not (x.tensor.shape.ndims or op_types.is_random(x.tensor.op.type))
  ]
  inputs = (x for scalar in scalars for x in finder.list_inputs(scalar))
  integers = finder.walk(inputs, is_integer)
  return set(map(id, _list_root_handles(integers)))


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
    results: Sequence[Tensor],
    variables: Sequence[Variable],
    own_variables: Sequence[Variable],
    static_size: Optional[int],
  ) -> None:
    """Starts to guard.

    Args:
      start: An op that was created just before the window's ops.
      outcome: The result of those ops.
      results: The gradients, and what `transform` and the optimizer compute.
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
    finder = value_sources.Finder()
    sources = finder.walk(map(Source, results))
    managed = {
      id(variable_access.handle_of(copy))
      for variable in (*variables, *own_variables)
      for copy in tf_variables.components(variable)
    }
    self._other_handles = [
      x
      for root in _list_root_handles(sources)
      if id(root) not in managed
      for x in tf_graphs.find_captures(self._graph, root)
    ]
    self._step_ids = _find_schedule_steps(finder, sources)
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
    finder = value_sources.Finder()
    for handle in self._other_handles:
      writes += self._find_state_writes(finder, handle)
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

  def _find_state_writes(
    self, finder: value_sources.Finder, handle: Tensor
  ) -> Iterator[_Write]:
    """Finds the ops that advance a variable on which the update depends."""
    root_handle = variable_access.find_root_handle(handle)
    for reader in self._list_readers(handle):
      for op, calls in finder.list_users(reader, handle):
        if _writes_floats(op):
          if _advances_state(finder, op, calls, root_handle, self._static_size):
            yield _Write(reader, _ADVANCES_STATE.format(op.name))
        elif id(root_handle) in self._step_ids and _builds_on_old_value(op):
          yield _Write(reader, _COUNTS_MICRO_BATCHES.format(op.name))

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
