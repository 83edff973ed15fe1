"""The rules for ops that sum over the examples, or spread a value to them."""

from typing import Sequence

from ..analysis import dims, facts
from ..analysis.facts import Origin
from ..analysis.program import Node, Value
from ..graph import op_types
from . import constants, steps, terms
from .context import SHARES_TOTAL, TAKES_EXTREME, Context, Stuck, refuse
from .terms import Count, Finding, Findings, Kind, Role, State


def reduces_batch(
  context: Context, node: Node, value: Value, inputs: Sequence[State]
) -> bool:
  step = context.proof.steps_by_node.get(node)
  if step is None or not inputs:
    return False
  if context.fact(value).partial and any(step.layouts):
    # With one example, the gradient of any broadcast sums over the batch.
    readers = value.tensor.consumers()
    return not (
      context.static_size == 1
      and node.type == "Sum"
      and (steps.is_backward(node) or [x.type for x in readers] == ["Reshape"])
    )
  return (
    step.failure is not None
    and node.type in op_types.COLLECTS_ROWS
    or (
      node.type == "Sum"
      and inputs[0].kind is Kind.ROWS
      and context.is_scalar(value)
      and not (context.is_scalar(node.inputs[0]) or context.fact(value).layout)
    )
  )


def reduce(
  context: Context,
  node: Node,
  value: Value,
  inputs: Sequence[State],
  state: State,
) -> State:
  fact = context.fact(value)
  if state.kind < Kind.ROWS and state.is_plain:
    # With a static size, a weight or a constant may have seemed per-example.
    return _count_constants(context, node, state)
  if fact.partial not in (None, facts.SUM):
    if Origin.WEIGHTS in fact.origin or not inputs[0].is_plain:
      raise Stuck(Findings(mixing=Finding(node, TAKES_EXTREME)))
    return terms.FIXED._replace(role=Role.EXTREME, source=node)
  is_sure = fact.partial and node.type not in op_types.SCATTERS_ROWS
  if is_sure and state.kind > Kind.ROWS:
    refuse(node, SHARES_TOTAL, [state.terms])
  kind = Kind.TOTAL if is_sure else Kind.SCATTERED
  found = frozenset(
    t
    if t.kind > Kind.ROWS or not (is_sure or t.kind is Kind.ROWS)
    else t._replace(kind=kind)
    for t in state.terms
  )
  size = _count_reduced_items(context, node)
  count = context.sizes.make_count(node.inputs[0], size)
  if node.type == "Mean":
    if count and count.factor:
      context.record_division(node, count.factor, count)
      found = terms.scale(found, terms.power_of(*count.factor, -1))
    else:
      number = dims.as_int(size) or context.static_size
      found = terms.scale(found, terms.power_of(terms.STATED_SIZE, number, -1))
  elif (
    count
    and inputs[0].is_simple
    and inputs[0].is_plain
    and context.is_scalar(value)
  ):
    return State(found, as_count=count)  # It adds up ones.
  return State(found)


def line_up(context: Context, node: Node, value: Value, state: State) -> State:
  """Accounts for an output that has an axis of examples."""
  fact, kinds = context.fact(value), {x.kind for x in state.terms}
  # In a branch or a loop, the prover guesses no layout from a static size.
  rows = dims.as_int(fact.shape[0]) if fact.shape else None
  has_size = rows and context.static_size and rows % context.static_size == 0
  is_spread = node.type in op_types.BROADCASTS and state.is_simple
  if is_spread and (fact.layout or (has_size and context.is_inside)):
    context.spreads[node] = None
    state = state._replace(
      terms=constants.note_spread(context, node, state.terms)
    )
  if fact.layout is None:
    return _count_constants(context, node, state)
  if context.static_size == 1 and node.type == "AddN":
    return state  # A weight's gradient may seem to have the one example.
  has_rows = not fact.layout.batch.is_static or Kind.ROWS in kinds
  if has_rows and Kind.TOTAL in kinds:
    refuse(node, SHARES_TOTAL, [state.terms])
  if has_rows:
    return state._replace(terms=terms.raise_kinds(state.terms, Kind.ROWS))
  return state


def spread(context: Context, value: Value, state: State) -> State:
  """Makes a tensor per-example if its size is that of a batch of any size."""
  layout = context.fact(value).layout
  if layout and not layout.batch.is_static:
    return state._replace(terms=terms.raise_kinds(state.terms, Kind.ROWS))
  return state


def _count_constants(context: Context, node: Node, state: State) -> State:
  """Takes a sum of constants for their number, as `tf.losses` means it."""
  if not (node.type == "Sum" and state.is_simple and context.static_size):
    return state
  count = dims.as_int(_count_reduced_items(context, node))
  is_count = count and count % context.static_size == 0
  return state._replace(number=count) if is_count else state


def _count_reduced_items(context: Context, node: Node) -> dims.MaybeDim:
  before, after = (
    dims.product(context.fact(x).shape or ())
    for x in (node.inputs[0], node.outputs[0])
  )
  return dims.divide(before, after)


def add_count(context: Context, value: Value, state: State) -> State:
  """Marks a scalar that is a sum over the examples as a possible divisor."""
  if state.as_count or state.kind <= Kind.ROWS or len(state.terms) != 1:
    return state
  (term,) = state.terms
  if not context.is_scalar(value) or any(
    f.kind == terms.SUM for f, _ in term.powers
  ):
    return state
  return state._replace(
    as_count=Count(value, powers=term.powers, is_in_loop=context.is_in_loop)
  )
