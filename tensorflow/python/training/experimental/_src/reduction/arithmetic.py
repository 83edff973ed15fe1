"""Derives the state of an op's output from those of its inputs.

This covers all ops but those of control flow.
"""

from typing import List, Optional, Sequence

from ..analysis import rules
from ..analysis.program import Node, Value
from ..graph import op_types
from . import (
  batch_axis,
  constants,
  guard_rules,
  linear_rules,
  products,
  roles,
  scalars,
  steps,
  terms,
)
from .context import NONLINEAR, Context, Stuck
from .terms import Count, Finding, Findings, Kind, State, Term


def compute(
  context: Context, node: Node, inputs: Sequence[State]
) -> List[State]:
  """Returns the states of an op's outputs, with its inputs' findings."""
  if node.type in op_types.READS_ONLY_SHAPE:
    return [scalars.read_shape(context, node, x, inputs) for x in node.outputs]
  context.sizes.note_extreme_lengths(node, inputs)
  inherited = terms.join_findings(x.findings for x in inputs)
  return [
    _compute_output(context, node, x, inputs).add_findings(inherited)
    for x in node.outputs
  ]


def _compute_output(
  context: Context, node: Node, value: Value, inputs: Sequence[State]
) -> State:
  special = scalars.apply_special_rule(context, node, value, inputs)
  if special is not None:
    return special
  try:
    state = _combine(context, node, value, inputs)
    state = roles.add_role(context, node, value, inputs, state)
  except Stuck as stuck:
    kind = min(max(x.kind for x in inputs), Kind.ROWS)
    powers = {t.powers for x in inputs for t in x.terms if t.powers}
    state = State(frozenset(Term(kind, x) for x in powers or [terms.NO_POWERS]))
    state = state.add_findings(stuck.args[0])
  return state


def _combine(
  context: Context, node: Node, value: Value, inputs: Sequence[State]
) -> State:
  linear = linear_rules.find_linear_inputs(node)
  is_quotient = linear_rules.is_quotient(node.type)
  if is_quotient and value.dtype.is_floating:
    linear, found = [0, 1], products.divide(context, node, inputs)
  elif linear is not None and linear_rules.is_product(node.type):
    found = products.multiply(context, node, [(i, inputs[i]) for i in linear])
  else:
    if linear is None and (context.is_trusted or node.type not in rules.RULES):
      _check_unknown_op(context, node, inputs)
      linear = _find_gradient_inputs(node, inputs)
    found = frozenset(t for i in linear or () for t in inputs[i].terms)
    if not linear:
      _check_not_clipped(context, node, inputs)
      found = terms.FIXED.terms
  for i, state in enumerate(inputs):
    if i not in (linear or ()):
      found = products.apply_argument(context, node, found, state)
  floats = [inputs[i] for i in linear_rules.list_float_inputs(node)]
  is_simple = all(
    x.is_simple for x in inputs if x.has_data or x in floats
  ) and not (node.draws or node.reads or op_types.is_random(node.type))
  if is_simple and node.type == "Unpack" and value.tensor.shape.ndims == 0:
    found = constants.forget_spread(found)
  state = State(
    found,
    is_simple=is_simple
    or (context.is_scalar(value) and all(x.kind < Kind.ROWS for x in inputs)),
    number=guard_rules.fold_numbers(node, inputs),
    as_count=_find_multiplied_size(node, inputs),
  )
  if context.is_trusted:
    return state
  if batch_axis.reduces_batch(context, node, value, inputs):
    state = batch_axis.reduce(context, node, value, inputs, state)
  else:
    state = batch_axis.line_up(context, node, value, state)
  return batch_axis.add_count(context, value, state)


def _find_multiplied_size(
  node: Node, inputs: Sequence[State]
) -> Optional[Count]:
  """Returns the count `size` for a product such as `2.0 * size`."""
  if node.type != "Mul" or not any(x.number for x in inputs):
    return None
  return next(
    (x.as_count for x in inputs if x.as_count and x.as_count.size), None
  )


def _check_unknown_op(
  context: Context, node: Node, inputs: Sequence[State]
) -> None:
  if context.is_trusted or all(x.is_plain for x in inputs):
    return
  if op_types.waits_for_other_replicas(node.type):
    is_count = all(x.as_count or x.is_plain for x in inputs)
    if not any(t.batch_powers for x in inputs for t in x.terms) or is_count:
      return  # It adds up counts, or gradients that all weigh the same.
    reason = "combines the gradients of micro-batches that may differ in size"
    raise Stuck(Findings(mixing=Finding(node, reason)))
  raise Stuck(Findings(unknown=Finding(node, steps.NO_RULE)))


def _check_not_clipped(
  context: Context, node: Node, inputs: Sequence[State]
) -> None:
  """Finds a clip in a backward pass that a static batch size has divided."""
  size = context.static_size
  if not size or context.is_trusted:
    return
  is_clip = node.type in op_types.NONLINEAR and steps.is_backward(node)
  for term in (t for x in inputs if x.has_data for t in x.terms):
    is_mean = any(f.kind == terms.STATED_SIZE for f, _ in term.powers)
    if (is_mean or is_clip) and constants.find_constant_count(
      term.powers, [size]
    ):
      raise Stuck(Findings(mixing=Finding(node, NONLINEAR)))


def _find_gradient_inputs(node: Node, inputs: Sequence[State]) -> List[int]:
  """Returns the inputs in which an op that has no rule is assumed linear."""
  floats = linear_rules.list_float_inputs(node)
  return [
    i
    for i in floats or range(len(inputs))
    if any(x.powers or x.kind > Kind.ROWS for x in inputs[i].terms)
  ]
