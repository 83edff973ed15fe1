"""Recognizes the ways in which a loss guards against a count of 0.

`count + 1e-5`, `maximum(count, 1)` and `where(count > 0, mean, 0)` are not
linear in the count. But they are as good as linear wherever it is not 0. A
comparison is such a guard only if its count is the loss's divisor, which
`reading.py` checks at the end.
"""

import operator
from typing import Optional, Sequence

from ..analysis.program import Node
from . import terms
from .context import Context
from .terms import Role, State

# Each micro-batch adds its own epsilon, so a larger one would change the mean.
_MAX_EPSILON = 1e-4
_COMPARISONS = {
  "Equal": operator.eq,
  "Greater": operator.gt,
  "GreaterEqual": operator.ge,
  "Less": operator.lt,
  "LessEqual": operator.le,
  "NotEqual": operator.ne,
}
_ARITHMETIC = {
  "Add": operator.add,
  "AddV2": operator.add,
  "Maximum": max,
  "Minimum": min,
  "Mul": operator.mul,
  "Sub": operator.sub,
}
_FINITENESS_TESTS = {"IsFinite": True, "IsInf": False, "IsNan": False}
_KEEPS_TRUTH = frozenset("All Any LogicalAnd LogicalOr Pack".split())
# An upper bound of this size, as in `clip_by_value`, is never reached.
_HUGE = 2**30


def find_usual_truth(state: State) -> Optional[bool]:
  """Returns a guard's value in a micro-batch that is not empty."""
  is_guard = state.role in (Role.USUALLY_TRUE, Role.USUALLY_FALSE)
  return state.role is Role.USUALLY_TRUE if is_guard else None


def fold_numbers(node: Node, inputs: Sequence[State]) -> Optional[float]:
  """Returns the value of arithmetic on two known scalars."""
  numbers = [x.number for x in inputs]
  if len(numbers) != 2 or numbers[0] is None or numbers[1] is None:
    return None
  if "Div" in node.type and node.outputs[0].dtype.is_floating and numbers[1]:
    return numbers[0] / numbers[1]
  function = _ARITHMETIC.get(node.type)
  return None if function is None else function(*numbers)  # type: ignore[operator]


def apply(
  context: Context, node: Node, inputs: Sequence[State]
) -> Optional[State]:
  """Returns the state of an op's output, if the op is a part of a guard."""
  truths = list(map(find_usual_truth, inputs))
  if node.type in _FINITENESS_TESTS and not inputs[0].is_plain:
    return _make_guard(_FINITENESS_TESTS[node.type])
  if truths and truths[0] is not None:
    return _use_guard(node, inputs, truths)
  if len(inputs) != 2:
    return None
  for i, (own, other) in enumerate(zip(inputs, inputs[::-1])):
    if own.as_count is not None and other.number is not None:
      return _compare_or_bound(
        context, node, own, other.number, is_first=i == 0
      )
  return None


def _use_guard(
  node: Node, inputs: Sequence[State], truths: Sequence[Optional[bool]]
) -> Optional[State]:
  if node.type.startswith("Select"):
    return inputs[1 if truths[0] else 2]
  if node.type == "Cast":
    return terms.SIMPLE._replace(number=1) if truths[0] else terms.ZERO
  if node.type == "LogicalNot":
    return _make_guard(not truths[0])
  is_mixed = any(
    truth != truths[0] and x.dtype.is_bool
    for truth, x in zip(truths, node.inputs)
  )
  return inputs[0] if node.type in _KEEPS_TRUTH and not is_mixed else None


def _compare_or_bound(
  context: Context, node: Node, state: State, number: float, is_first: bool
) -> Optional[State]:
  count = state.as_count
  assert count
  # No sum is below 1 if it counts anything, whereas a mean may be.
  is_mean = any(exponent < 0 for _, exponent in count.powers)
  limit = _MAX_EPSILON if is_mean else 1
  if node.type in _COMPARISONS and 0 <= number <= limit:
    results = [
      _COMPARISONS[node.type](*((x, number) if is_first else (number, x)))
      for x in (1, 2)
    ]
    if results[0] != results[1]:
      return None
    if state.has_data or count.size:
      context.guards[node] = terms.Guard(node, count, number)
    return _make_guard(results[0])
  is_bound = node.type == "Maximum"
  if 0 < number <= _MAX_EPSILON and (is_bound or node.type.startswith("Add")):
    return state._replace(as_count=count._replace(nonzero=node.outputs[0]))
  if is_bound and 0 < number <= limit:
    return state._replace(as_count=count._replace(floor=number))
  return state if node.type == "Minimum" and number >= _HUGE else None


def _make_guard(truth: bool) -> State:
  role = Role.USUALLY_TRUE if truth else Role.USUALLY_FALSE
  return terms.SIMPLE._replace(role=role)
