"""Multiplies and divides terms. A count that does so becomes their factor."""

import functools
from typing import List, Optional, Sequence, Tuple

from ..analysis.program import Node
from ..graph import op_types
from . import constants, steps, terms
from .context import NONLINEAR, SHARES_TOTAL, Context, Stuck, refuse
from .terms import (
  Count,
  Factor,
  Finding,
  Findings,
  Kind,
  Role,
  State,
  Term,
  Terms,
)


def apply_argument(
  context: Context, node: Node, found: Terms, state: State
) -> Terms:
  """Accounts for an input in which the op is not linear."""
  if context.is_trusted:
    return terms.raise_kinds(found, min(state.kind, Kind.ROWS))
  if state.kind is Kind.SCATTERED and not any(
    t.batch_powers for t in state.terms
  ):
    if node.type not in op_types.SCATTERS_ROWS | op_types.COLLECTS_ROWS:
      raise Stuck(Findings(unknown=Finding(node, steps.UNPROVED)))
    return terms.raise_kinds(found, Kind.SCATTERED)
  if not state.is_plain:
    refuse(node, NONLINEAR, [state.terms])
  if state.kind is Kind.ROWS and any(t.kind > Kind.ROWS for t in found):
    refuse(node, SHARES_TOTAL, [found])
  return terms.raise_kinds(found, state.kind)


def multiply(
  context: Context, node: Node, operands: List[Tuple[int, State]]
) -> Terms:
  states = [state for _, state in operands]
  if len(states) == 2 and not context.is_trusted:
    for own, other in (1, 0), (0, 1):
      if (
        states[own].as_count and states[own].has_data and states[other].has_data
      ):
        states[own] = State(_as_factor(context, states[own]))
    for own, other in (1, 0), (0, 1):
      powers = constants.find_scale(
        context, node, operands[other][0], states[other], states[own], 1
      )
      if powers:
        states[own] = State(terms.scale(states[own].terms, powers))
        break
  return functools.reduce(
    functools.partial(_multiply_terms, context, node), [x.terms for x in states]
  )


def _multiply_terms(context: Context, node: Node, a: Terms, b: Terms) -> Terms:
  products = set()
  for x in a:
    for y in b:
      powers = terms.multiply_powers(x.powers, y.powers)
      if context.is_trusted:  # A factor on both sides cancels once.
        powers = x.powers | y.powers
      low, high = sorted([x.kind, y.kind])
      if low >= Kind.ROWS and high > Kind.ROWS and not context.is_trusted:
        reason = SHARES_TOTAL if low is Kind.ROWS else NONLINEAR
        refuse(node, reason, [a, b])
      if any(f.kind == terms.SUM and abs(e) > 1 for f, e in powers):
        raise Stuck(Findings(mixing=Finding(node, NONLINEAR)))
      products.add(Term(high, powers))
  return frozenset(products)


def divide(context: Context, node: Node, inputs: Sequence[State]) -> Terms:
  numerator = inputs[0] if len(inputs) == 2 else terms.SIMPLE
  divisor, count = inputs[-1], inputs[-1].as_count
  if context.is_trusted:
    return terms.raise_kinds(numerator.terms, min(divisor.kind, Kind.ROWS))
  if divisor.role is Role.SIZES:
    return _divide_by_unclear_size(context, node, numerator, count)
  if count is not None and count.factor != Factor(terms.FED, count.value):
    (term,) = _as_factor(context, divisor)
    context.record_division(node, context.find_factor(count), count)
    inverse = terms.multiply_powers(terms.NO_POWERS, term.powers, -1)
    return _multiply_terms(
      context, node, numerator.terms, frozenset([Term(Kind.FIXED, inverse)])
    )
  if divisor.kind is Kind.FIXED and len(divisor.terms) == 1:
    (term,) = divisor.terms
    powers = terms.multiply_powers(terms.NO_POWERS, term.powers, -1)
    scale = constants.find_scale(context, node, 0, numerator, divisor, -1)
    for factor, _ in term.batch_powers:  # The divisor is a multiple of it.
      context.record_division(node, factor, Count(node.inputs[-1], factor))
    return terms.scale(numerator.terms, terms.multiply_powers(powers, scale))
  return apply_argument(context, node, numerator.terms, divisor)


def _divide_by_unclear_size(
  context: Context, node: Node, numerator: State, count: Optional[Count]
) -> Terms:
  """Takes the first such divisor of a loss for the count of its mean."""
  if count is None or not (numerator.is_simple and numerator.is_plain):
    return numerator.terms
  factor = Factor(terms.SIZE, context.assumption.batch)
  context.record_division(node, factor, count)
  return terms.scale(numerator.terms, terms.power_of(*factor, -1))


def _as_factor(context: Context, state: State) -> Terms:
  """Returns the terms of a count, with the count itself as their factor."""
  count = state.as_count
  assert count
  if not state.has_data:
    return state.terms
  powers = terms.power_of(*context.find_factor(count))
  return frozenset(
    [Term(Kind.FIXED, terms.multiply_powers(powers, count.powers))]
  )
