"""Runs a function of a batch in micro-batches, to the whole batch's results.

The function may be a whole training step, with its backward pass, its metrics
and its update. It is traced once, on the whole batch, and that trace never
runs.

1. `tracing.py` makes the trace, and reads it as a program.
2. `analysis/prover.py` proves which ops keep examples apart.
3. `modes.py` and `planning.py` arrange those ops into loops over micro-batches.
   All other ops stay outside, and see the whole batch.
4. `explaining.py` refuses a plan that would save little.
5. `loops.py` and `copying.py` copy the traced ops into the default graph.

The copy computes what the trace would, in another order. Nothing is rewritten
by formula, so the results are exact for any loss.
"""

from typing import (
  Any,
  Callable,
  FrozenSet,
  List,
  NamedTuple,
  Optional,
  Sequence,
  Tuple,
)

from tensorflow.python.framework import ops
from tensorflow.python.ops import array_ops, math_ops

from ..analysis import dims, prover
from ..analysis.steps import Step
from ..compat import tf_compat, tf_graphs
from ..compat.type_aliases import MaybeOp, Operation, Tensor
from ..graph import control_deps, op_types, placement
from . import copying, explaining, loops, modes, planning, replay, tracing
from .copying import Size

_OTHER_SIZE = (
  "An op has not given the number of rows that the ops after it expect. Give "
  "its output a static shape with `tf.ensure_shape`. The op and the numbers:"
)


class Options(NamedTuple):
  """How to split, and how to speak to the user.

  Attributes:
    micro_size: The largest number of examples in a micro-batch.
    assumed_types: The user's `assume_per_example`.
    remedy: The sentences that end a refusal.
    log: Takes the sentence that says how many passes there are.
    find_layer: Names the layer that holds an op.
    keeps_trace: Whether the results are gradients, which a window may read.
    note_plan: Takes the plan, and whether it saves memory.
  """

  micro_size: Size
  assumed_types: FrozenSet[str]
  remedy: str
  log: Callable[[str], None]
  find_layer: explaining.FindLayer = lambda name: None
  keeps_trace: bool = False
  note_plan: Callable[[planning.Plan, bool], None] = lambda *_: None


def needs_no_split(shards: Sequence[tracing.Shard], micro_size: Size) -> bool:
  """Whether each shard is known to fit in one micro-batch."""
  limit = micro_size if isinstance(micro_size, int) else 1
  return all(isinstance(x.size, int) and x.size <= limit for x in shards)


def run(
  fn: tracing.TracedFn, shards: Sequence[tracing.Shard], options: Options
) -> Any:
  """Returns what `fn` would return for the shards, and has the same effects."""
  trace = tracing.trace(fn, shards)
  proof = prover.prove(
    trace.program,
    trace.layouts,
    {shard.device: batch for shard, batch in zip(shards, trace.shard_batches)},
    prover.Options(options.assumed_types, not tf_graphs.in_xla_function()),
  )
  static_size = (
    options.micro_size if isinstance(options.micro_size, int) else None
  )
  plan = planning.make_plan(modes.Dataflow(proof, static_size))
  explaining.check_cuts(plan)
  refusal = explaining.find_refusal(plan, options.find_layer, options.remedy)
  options.note_plan(plan, refusal is None)
  if refusal is not None and not needs_no_split(shards, options.micro_size):
    raise refusal
  options.log(explaining.describe_passes(plan, options.find_layer))
  awaited = (
    list(trace.program.awaited_ops) if tf_graphs.in_session_graph() else []
  )
  with tf_compat.recording.stop_recording(), ops.control_dependencies(awaited):
    whole, outputs = _build(plan, trace, shards, options.micro_size)
  if options.keeps_trace:
    tracing.record_equivalents(trace, whole, outputs)
  return trace.pack(outputs)


def _build(
  plan: planning.Plan,
  trace: tracing.Trace,
  shards: Sequence[tracing.Shard],
  micro_size: Size,
) -> Tuple[copying.Scope, List[Tensor]]:
  """Builds the stages. Returns the whole batch's tensors, and the outputs."""
  proof = plan.flow.proof
  shard_of = dict(zip(trace.shard_batches, shards))
  whole = copying.Scope(proof, {x: shard.size for x, shard in shard_of.items()})
  whole.tensors.update(zip(proof.program.inputs, trace.arguments))
  in_loops = (
    x for stage in plan.stages for loop in stage.loops for x in loop.steps
  )
  draws = [x.node for x in in_loops if x.node.draws]
  stream = replay.RandomStream(draws) if draws else None
  shared = loops.Shared(plan, whole, micro_size, stream, trace.rewrites)
  # A write or a loop waits for the earlier loops, so that it does not add to
  # their memory. It waits for the checks, so that a failed one stops it.
  barrier: List[Operation] = []
  effects: List[MaybeOp] = []
  for stage in plan.stages:
    for step in stage.steps:
      _build_whole_step(plan, whole, step, barrier)
      if step.node.must_run:
        effects.append(whole.operations[step.node])
        if not step.node.writes:
          barrier = [control_deps.group([barrier, effects[-1]])]
    ends = []
    for loop in stage.loops:
      with placement.on_device_of(shard_of[loop.batch]), ops.name_scope(
        "micro_batches"
      ):
        ends.append(loops.build_loop(shared, loop, [*barrier, *effects]))
    if ends:
      barrier = [control_deps.group(ends)]
  outputs = list(map(whole.find, proof.program.outputs))
  if not tf_graphs.in_session_graph():
    return whole, outputs
  tracing.redirect_to_copies(trace, whole)
  # A Session runs only what is fetched. And an update of a reference variable
  # must not start while a loop still reads that variable.
  with ops.control_dependencies([control_deps.group([barrier, effects])]):
    return whole, list(map(_copy_on_own_device, outputs))


def _copy_on_own_device(tensor: Tensor) -> Tensor:
  with placement.on_device_of(tensor):
    return array_ops.identity(tensor)


def _build_whole_step(
  plan: planning.Plan,
  whole: copying.Scope,
  step: Step,
  barrier: List[Operation],
) -> None:
  node, after = step.node, []
  if not node.is_inside and (
    node.writes or node.reads or node.type in op_types.ENTER_OR_SWITCH
  ):
    earlier = plan.flow.list_earlier_accesses(step)
    copies = [
      whole.operations.get(x.node) for x in earlier if x.node.can_be_waited_for
    ]
    after = barrier + [x for x in copies if x is not None]
  whole.run(step, after)
  for value in step.outputs:
    if value in whole.proof.first_sizes and not value.is_inside:
      whole.tensors[value] = _check_first_size(whole, step, value)


def _check_first_size(whole: copying.Scope, step: Step, value: Any) -> Tensor:
  """Returns a value, but fails the run unless it has the assumed rows."""
  tensor, size = whole.tensors[value], whole.proof.first_sizes[value]
  expected: Optional[Size] = dims.as_int(size)
  if expected is None:
    expected = size.factor * whole.totals[size.symbols[0].batch]
  actual = array_ops.shape(tensor)[0]
  with placement.on_host():
    check = tf_compat.assert_op(
      math_ops.equal(actual, expected),
      [_OTHER_SIZE, step.node.name, actual, expected],
    )
  return control_deps.identity_after([check], tensor)
