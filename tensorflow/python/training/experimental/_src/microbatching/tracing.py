"""Traces a function on the whole batch, into ops that never run.

A `tf.function` runs every op that has an effect, so there the trace gets a
graph of its own. A Session runs only what is fetched. There the trace stays in
the default graph, where new variables and their regularizers belong.
"""

from typing import (
  Any,
  Callable,
  Dict,
  List,
  NamedTuple,
  Optional,
  Sequence,
  Set,
  Tuple,
)

from tensorflow.python.framework import func_graph, ops
from tensorflow.python.ops import array_ops, control_flow_ops
from tensorflow.python.util import nest

from ..analysis import prover, reader
from ..analysis.facts import Batch, Layout, Origin
from ..analysis.program import Program, Value
from ..compat import dry_runs, tf_functions, tf_graphs, tf_tracing, tf_variables
from ..compat.type_aliases import Operation, Tensor, TensorShape
from ..graph import (
  equivalents,
  op_types,
  split_traces,
  traversal,
  variable_access,
)
from .copying import Scope, Size

# Maps each shard's tensors to a nest of results. In a Session's graph, the
# `Operation`s among them run whenever another result does.
TracedFn = Callable[[List[List[Tensor]]], Any]


class Shard(NamedTuple):
  """The part of a batch that one replica has.

  Attributes:
    tensors: Its tensors.
    size: The number of its examples.
    device: The replica's device, or "".
    num_uncut: This many of the last tensors have no axis of examples, as the
      components of a sparse tensor do not.
  """

  tensors: List[Tensor]
  size: Size
  device: str = ""
  num_uncut: int = 0

  def find_traced_size(self) -> Optional[int]:
    """Returns the batch's static size in the trace, if it has one there.

    A size of 1 is hidden, since that axis could not be told from a new one.
    """
    return self.size if isinstance(self.size, int) and self.size > 1 else None

  def list_shapes(self) -> List[TensorShape]:
    """Returns shapes that agree on whether the batch's size is static."""
    size = self.find_traced_size()
    num_cut = len(self.tensors) - self.num_uncut
    return [
      TensorShape([size]).concatenate(x.shape[1:]) if i < num_cut else x.shape
      for i, x in enumerate(self.tensors)
    ]


class Trace(NamedTuple):
  """A traced function.

  Attributes:
    program: The ops that its results and its effects need.
    arguments: The tensors that the program's inputs stand for.
    layouts: The layout of each input that is cut.
    shard_batches: The batch of each shard.
    rewrites: The changes to make to the copies of its backward passes.
    results: What the function has returned.
    operations: In a Session's graph, all the traced ops.
  """

  program: Program
  arguments: List[Tensor]
  layouts: Dict[Value, Layout]
  shard_batches: List[Batch]
  rewrites: List[split_traces.Rewrite]
  results: Any
  operations: List[Operation]

  def pack(self, outputs: Sequence[Tensor]) -> Any:
    """Returns `results`, with `outputs` in the places of the traced tensors."""
    remaining = iter(outputs)
    return nest.map_structure(
      lambda x: next(remaining) if tf_graphs.is_symbolic(x) else x,
      self.results,
      expand_composites=True,
    )


def trace(fn: TracedFn, shards: Sequence[Shard]) -> Trace:
  """Calls `fn` once, with tensors that stand in for those of the shards."""
  arguments = [x for shard in shards for x in shard.tensors]
  shapes = [x for shard in shards for x in shard.list_shapes()]
  results: List[Any] = []

  def call(*inputs: Tensor) -> None:
    remaining = iter(inputs)
    results.append(fn([[next(remaining) for _ in x.tensors] for x in shards]))

  in_session = tf_graphs.in_session_graph()
  dry_run = dry_runs.DryRun(separate_graph=not in_session)
  with split_traces.tracing(dry_run.graph) as rewrites:
    if in_session:
      inputs = list(map(array_ops.placeholder_with_default, arguments, shapes))
      start = control_flow_ops.no_op()
      call(*inputs)
    else:
      inputs = dry_run.call_on_placeholders(call, arguments, shapes)
  leaves = nest.flatten(results[0], expand_composites=True)
  outputs = list(filter(tf_graphs.is_symbolic, leaves))
  roots = [x.op for x in outputs] + [
    x for x in leaves if isinstance(x, Operation)
  ]
  traced_ops = traversal.ops_created_since(start) if in_session else []
  if in_session:
    operations = _find_session_ops(roots, start)
  else:
    operations = _find_function_ops(roots, dry_run.graph)
  program = reader.read_program(inputs, outputs, operations)
  if not in_session:
    _resolve_captures(program, dry_run.graph)
  layouts, shard_batches = _make_batches(program, shards)
  return Trace(
    program, arguments, layouts, shard_batches, rewrites, results[0], traced_ops
  )


def redirect_to_copies(trace: Trace, whole: Scope) -> None:
  """Has the traced ops of a Session's graph use what the split step computes.

  A user may fetch such an op, as a summary of `two_pass_gradients`' loss. That
  must not run the traced model on the whole batch, or its effects once more.
  """
  copies = {
    key: whole.tensors[value]
    for key, value in trace.program.values.items()
    if value in whole.tensors
    and value.node is not None
    and value.node.can_be_waited_for
    and not variable_access.is_reference(value)
    and (whole.proof.facts[value].origin & ~Origin.WEIGHTS or value.node.writes)
  }
  effects = {
    node.op: copy
    for node, copy in whole.operations.items()
    if node.must_run and copy
  }
  own_context = tf_graphs.current_control_flow()
  for op in trace.operations:
    if tf_graphs.control_flow_context(op) not in (None, own_context):
      continue
    for i, tensor in enumerate(op.inputs):
      if id(tensor) in copies and tensor.shape.is_compatible_with(
        copies[id(tensor)].shape
      ):
        equivalents.replace_input(op, i, copies[id(tensor)])
    if not effects.keys().isdisjoint(op.control_inputs):
      tf_graphs.set_control_inputs(
        op, [effects.get(x, x) for x in op.control_inputs]
      )


def record_equivalents(
  trace: Trace, whole: Scope, outputs: Sequence[Tensor]
) -> None:
  """Lets a window read the traced ops, to learn how `outputs` are computed."""
  for value, argument in zip(trace.program.inputs, trace.arguments):
    equivalents.record_original(value.tensor, argument)
  for value, copy in whole.tensors.items():
    if value.node is not None and value.tensor is not None:
      equivalents.record_copy(value.tensor, copy)
  leaves = nest.flatten(trace.results, expand_composites=True)
  for output, traced in zip(outputs, filter(tf_graphs.is_symbolic, leaves)):
    if split_traces.was_traced(traced.op) and output.op.inputs:
      equivalents.record_original(output, traced)


def _make_batches(
  program: Program, shards: Sequence[Shard]
) -> Tuple[Dict[Value, Layout], List[Batch]]:
  layouts, shard_batches, remaining = {}, [], iter(program.inputs)
  for shard in shards:
    values = [next(remaining) for _ in shard.tensors]
    shard_batches.append(prover.make_batch(values[0], shard.find_traced_size()))
    cut = values[: len(values) - shard.num_uncut]
    layouts.update(dict.fromkeys(cut, Layout(shard_batches[-1], 0)))
  return layouts, shard_batches


def _find_function_ops(
  roots: List[Operation], graph: func_graph.FuncGraph
) -> Set[Operation]:
  """Returns the ops that a `tf.function` would run."""
  inputs = {x.op for x in graph.inputs if x.op.type == "Placeholder"}
  effects = [
    op
    for op in graph.get_operations()
    if tf_graphs.is_stateful(op) and op.type not in op_types.READS_VARIABLE
  ]
  return reader.find_needed_ops(
    roots + effects, lambda op: op in inputs or op.graph is not graph
  )


def _resolve_captures(program: Program, graph: func_graph.FuncGraph) -> None:
  """Has copies use the outer tensors that the trace's graph has captured."""
  for variable in graph.variables:
    ops.get_default_graph().watch_variable(variable)
  outer_tensors = {
    id(inner): outer for outer, inner in tf_tracing.list_captures(graph)
  }
  for values in [program.outputs, *(node.inputs for node in program.nodes)]:
    for value in values:
      if value.outer is not None:
        value.outer = outer_tensors.get(id(value.tensor), value.outer)


def _find_session_ops(
  roots: List[Operation], start: Operation
) -> Set[Operation]:
  """Returns the traced ops that `roots` need, but for those with an identity.

  A variable, a table or a placeholder that the function has made must be used
  itself, and not in a copy.
  """
  start_id, kept = tf_graphs.op_id(start), tf_functions.find_entrances()
  written = set(map(id, variable_access.handles_written_since(start)))
  # A variable's snapshot is one read that all its uses share. If the function
  # writes that variable, the read must be ordered before the write.
  ordered_reads: Set[Operation] = set()
  for variable in tf_variables.all_variables():
    for component in tf_variables.components(variable):
      snapshot = tf_variables.find_snapshot(component)
      if snapshot is not None:
        reads = traversal.walk(
          [snapshot.op], lambda op: [x.op for x in op.inputs]
        )
        is_written = id(variable_access.handle_of(component)) in written
        (ordered_reads if is_written else kept).update(reads)

  def is_given(op: Operation) -> bool:
    if (
      op in kept or op.type in op_types.VARIABLE or op.graph is not start.graph
    ):
      return True
    if tf_graphs.op_id(op) <= start_id:
      return op not in ordered_reads
    if op.type in op_types.FEEDABLE:
      is_fed = start.graph.is_fetchable(op) or not op.inputs
      return is_fed and all(x.op.type == "Const" for x in op.inputs)
    return not op.inputs and bool(op.outputs) and tf_graphs.is_stateful(op)

  operations = reader.find_needed_ops(roots, is_given)
  _check_no_outer_loop(operations, start)
  return operations


def _check_no_outer_loop(operations: Set[Operation], start: Operation) -> None:
  """Refuses ops that differentiation has added to a v1 loop from before."""
  own_loop = tf_functions.find_v1_loop(start)
  for op in operations:
    loop = tf_functions.find_v1_loop(op)
    if loop not in (None, own_loop) and loop.pivot is not None:
      if tf_graphs.op_id(loop.pivot.op) < tf_graphs.op_id(start):
        raise ValueError(
          "A micro-batch's gradient cannot pass through a `while_loop`, such "
          "as an RNN's, that was built outside `loss_fn` or `encode_fn`. Build "
          "it inside."
        )
