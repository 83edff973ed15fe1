"""Rules for branches, loops, assertions and declared blocks.

A branch or a loop can run on micro-batches if all its ops can, and if every
micro-batch takes the same path through it.
"""

from typing import Any, List, Optional, Sequence

from ..graph import op_types
from . import declarations, dims, facts, program, steps
from .facts import Fact, Layout, Origin, require
from .rules import Call, rule

# Facts only lose detail from one round to the next, so few rounds are needed.
MAX_ROUNDS = 12
_DEPENDS_ON_EXAMPLES = "takes a path that depends on the examples"


@rule("ControlTrigger LoopCond NoOp")
def _control(call: Call) -> None:
  """Does nothing, since these ops carry no data."""


@rule("Assert")
def _check(call: Call) -> None:
  """If a condition holds for all examples, it holds in each micro-batch."""
  if any(x.is_activation for x in call.inputs):
    for i, fact in enumerate(call.inputs):
      if (
        fact.layout
        or fact.partial == facts.ALL
        or (i and call.context.is_inner)
      ):
        call.take_as_it_is(i)


def check_in_micro_batch(call: Call) -> bool:
  """Does the same for the v1 `cond` that `tf.Assert` builds around its op.

  Returns:
    Whether the op is one that routes that `cond`'s inputs.
  """
  node = call.node
  if "AssertGuard/" not in node.name:
    return False
  if node.type in op_types.MERGE:
    require(node.outputs[0].dtype.is_bool, _DEPENDS_ON_EXAMPLES)
  is_routing = node.type in op_types.SWITCH or node.type == "Identity"
  if not (
    is_routing
    and call.inputs[-1].partial == facts.ALL
    and call.inputs[-1].is_activation
  ):
    return False
  for i, fact in enumerate(call.inputs):
    if fact.partial in (None, facts.ALL):
      call.take_as_it_is(i)
  fact = call.inputs[0]
  call.outputs = [
    fact if fact.partial in (None, facts.ALL) else fact.as_whole()
  ] * len(call.outputs)
  return True


def _pass_in(call: Call, index: int) -> Fact:
  """Takes an input into a branch or a loop, and returns its fact in there."""
  fact = call.inputs[index]
  # With a static batch size, zeros for a weight's gradient may seem
  # per-example.
  is_doubtful = (
    fact.layout
    and fact.layout.batch.is_static
    and not fact.origin & (Origin.BATCH | Origin.CHANCE)
  )
  if not call.context.is_inner and (fact.partial or is_doubtful):
    return fact.as_whole()
  call.take_as_it_is(index)
  if fact.find_batch() is None:
    return fact
  return fact._replace(is_activation=True, items=None, guess=None)


def _unify(results: Sequence[Fact]) -> Fact:
  """Joins facts, of which those without a layout are sliced like the others."""
  rows = next((x for x in results if x.layout), results[0])
  sliced = [facts.slice_like(x, rows) or x for x in results]
  joined = sliced[0]
  for fact in sliced[1:]:
    joined = facts.join(joined, fact)
  return joined


def _is_unsized_dummy(value: program.Value, fact: Fact) -> bool:
  """Whether an output is a dummy that lacks the size of what it stands for."""
  if not (fact.layout and _is_dummy(program.skip_copies(value).node)):
    return False
  size = value.tensor.shape.as_list()[fact.layout.axis]
  return not size or dims.as_int(fact.layout.size()) != size


def _add_body(
  call: Call, body: program.Program, body_steps: Any, results: Sequence[Fact]
) -> None:
  require(not call.node.is_inside, "is of control flow v2, inside that of v1")
  layouts = [
    None if _is_unsized_dummy(value, fact) else fact.layout
    for value, fact in zip(body.outputs, results)
  ]
  call.step.bodies.append(steps.Body(body, body_steps, layouts))
  batches = [x.batch for x in body_steps] + [x.find_batch() for x in results]
  for batch in filter(None, batches):
    require(batch.parent is None, "takes rows whose number depends on data")
    require(call.step.batch in (None, batch))
    call.step.batch = batch


# Control flow v2.


@rule(
  "Case If PartitionedCall StatefulPartitionedCall StatelessCase StatelessIf"
)
def _branch(call: Call) -> None:
  node, first = call.node, program.count_selectors(call.node)
  is_assertion = (
    node.checks
    and call.inputs[0].partial == facts.ALL
    and all(x.dtype.is_bool for x in node.outputs)
    and any(x.is_activation for x in call.inputs)
  )
  arguments = []
  for i, fact in enumerate(call.inputs):
    if is_assertion and fact.partial == facts.ALL:
      call.take_part(i)
      arguments.append(fact)
    else:
      arguments.append(_pass_in(call, i) if i >= first else fact)
  proofs = [
    call.context.prove_body(
      body, [_pick_branch(node, x, i) for x in arguments[first:]]
    )
    for i, body in enumerate(node.bodies)
  ]
  results = [
    _join_branches([body.outputs[i] for body in node.bodies], each)
    for i, each in enumerate(zip(*[outputs for _, outputs in proofs]))
  ]
  for body, (body_steps, _) in zip(node.bodies, proofs):
    _add_body(call, body, body_steps, results)
  if is_assertion:
    results = [Fact(is_opaque=True, owner=call.step.batch)] * len(results)
  call.outputs = results


def _join_branches(
  outputs: Sequence[program.Value], results: Sequence[Fact]
) -> Fact:
  """Returns the fact of one output of a `cond`, given those of its branches."""
  sources = [program.skip_copies(x).node for x in outputs]
  if len(outputs) > 1 and all(
    x and x.type in op_types.MAKES_OPTIONAL for x in sources
  ):
    return Fact((), contents=tuple(results), is_by_branch=True)
  # Under XLA, a branch returns a dummy in the place of another's activation.
  # Where the batch has no static size, the branch also returns sizes, which XLA
  # could not fold if they were scaled there. So that cond stays whole.
  real = [x for x, source in zip(results, sources) if not _is_dummy(source)]
  is_sized = all(dims.as_int(x.layout.size()) for x in real if x.layout)
  return _unify(real if real and is_sized else results)


def _is_dummy(source: Optional[program.Node]) -> bool:
  return source is not None and source.type == "FakeParam"


def _pick_branch(node: program.Node, argument: Fact, index: int) -> Fact:
  """Gives the gradient of a branch the Optional that this branch has filled."""
  names = node.function_names
  is_gradient = len(names) > 1 and all("_grad" in name for name in names)
  if (
    argument.is_by_branch
    and is_gradient
    and len(argument.contents or ()) == len(names)
  ):
    return (argument.contents or ())[index]
  return argument


@rule("StatelessWhile While")
def _loop(call: Call) -> None:
  condition, body = call.node.bodies
  initial = [_pass_in(call, i) for i in range(len(call.inputs))]
  carry = list(initial)
  for _ in range(MAX_ROUNDS):
    body_steps, results = call.context.prove_body(body, carry)
    if _slice_initial_values(call, initial, results):
      carry = list(initial)
      continue
    joined = [
      carry[i] if i in body.invariants else _unify([carry[i], result])
      for i, result in enumerate(results)
    ]
    if joined == carry:
      break
    carry = joined
  else:
    raise facts.Unproved("has loop variables whose facts do not settle")
  condition_steps, (decision,) = call.context.prove_body(condition, carry)
  require(not decision.find_batch(), _DEPENDS_ON_EXAMPLES)
  _add_body(call, condition, condition_steps, [decision])
  _add_body(call, body, body_steps, carry)
  call.outputs = carry


def _slice_initial_values(
  call: Call, initial: List[Fact], results: Sequence[Fact]
) -> bool:
  """Slices the whole initial values of per-example loop variables, if any."""
  is_changed = False
  for i, result in enumerate(results):
    if result.layout and not initial[i].layout:
      sliced = facts.slice_like(initial[i], result)
      require(sliced, "starts a per-example loop variable with another shape")
      call.take(i, result.layout)
      initial[i], is_changed = sliced or result, True
  return is_changed


# Control flow v1. The prover goes over such a program until its facts settle.


@rule("Enter RefEnter Switch RefSwitch")
def _enter(call: Call) -> None:
  fact = _pass_in(call, 0)
  layout: Optional[Layout] = call.context.sliced_entries.get(call.node)
  if layout is not None:
    call.take(0, layout)
    fact = fact._replace(layout=layout, is_activation=True, items=None)
  call.outputs = [fact] * len(call.outputs)


@rule("Exit RefExit NextIteration RefNextIteration")
def _leave_iteration(call: Call) -> None:
  call.take_as_it_is(0)
  call.outputs[0] = facts.forget_inner(call.inputs[0])


@rule("Merge RefMerge")
def _merge(call: Call) -> None:
  node = call.node
  is_loop = program.is_loop_merge(node)
  # In the first round, the back edge of a loop has no fact yet.
  indices = [i for i, x in enumerate(node.inputs) if call.context.has_fact(x)]
  inputs = [call.inputs[i] for i in indices]
  if node.block:
    inputs.sort(key=lambda x: not x.is_opaque)
  joined = _unify(inputs if is_loop else list(map(facts.forget_inner, inputs)))
  for i in indices:
    entry = node.inputs[i].node
    if not joined.layout or call.inputs[i].layout:
      call.take_as_it_is(i)
    elif is_loop:
      require(entry and entry.type in op_types.ENTER)
      assert entry
      call.context.slice_entry(entry, joined.layout)
    else:
      call.take(i, joined.layout)
  call.outputs[0] = joined


# What the library's own code has declared.


def apply_declaration(call: Call) -> bool:
  """Proves a marker or an op of a block, and tells whether the op is one."""
  node = call.node
  if node.marker:
    _read_marker(call)
    return True
  owners = [x.owner for x in call.inputs if x.is_opaque]
  if not node.block or not (owners or node.is_inside):
    return False
  call.step.form = steps.Form.VERBATIM
  require(not any(x.layout and x.is_activation for x in call.inputs))
  call.step.batch = next(filter(None, owners), None)
  call.step.parts = {i for i, x in enumerate(call.inputs) if x.is_opaque}
  call.outputs = [Fact(is_opaque=True, owner=call.step.batch)] * len(
    node.outputs
  )
  return True


def _read_marker(call: Call) -> None:
  role, count = call.node.marker, len(call.inputs)
  ranks = [x.tensor.shape.ndims or 0 for x in call.node.inputs]
  rows = [["rows", *[None] * (rank - 1)] for rank in ranks]
  if role == declarations.CUT:
    call.set_shape(call.shape(0))
    call.update(layout=call.inputs[0].layout)
    raise facts.Mixes("is where the two passes are cut")
  if role == declarations.ENTRY:
    call.connect(rows, [None] * count)
  elif role == declarations.SPARSE_SUM:
    if (
      call.connect(
        rows, [[None] * len(x) for x in rows], combine=facts.SPARSE_SUM
      )
      is None
    ):
      call.outputs = [Fact(x.shape) for x in call.inputs]
  elif not call.inputs[-1].is_opaque:
    call.outputs = [Fact(x.shape) for x in call.inputs]
  elif role == declarations.ROWS:
    call.connect(rows[:1], rows)
    call.take_as_it_is(1)
  else:
    call.take_as_it_is(0)
    call.update(partial=facts.SUM, owner=call.step.batch)
