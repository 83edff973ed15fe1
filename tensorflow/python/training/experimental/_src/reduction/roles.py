"""Follows sizes, positions and maxima of the batch to where they meet data."""

from typing import Sequence

from ..analysis import dims
from ..analysis.facts import Origin
from ..analysis.program import Node, Value
from ..graph import op_types
from . import steps
from .context import TAKES_EXTREME, Context
from .terms import Finding, Findings, Role, State

_UNCLEAR_SIZE = "uses a size that may depend on the number of examples"


def add_role(
  context: Context,
  node: Node,
  value: Value,
  inputs: Sequence[State],
  state: State,
) -> State:
  """Passes on the roles of the inputs, or ends them where they meet data."""
  fact = context.fact(value)
  if context.is_trusted or state.role:
    return state
  if node.type == "Range" and fact.layout and context.static_size != 1:
    if not context.static_size or fact.layout.inner == dims.ONE:
      return state._replace(role=Role.POSITIONS)
  step = context.proof.steps_by_node.get(node)
  for i, (source, known) in enumerate(zip(node.inputs, inputs)):
    is_float = source.dtype.is_floating
    if known.role is Role.SIZES and (is_float or source.dtype.is_bool):
      state = state.add_findings(Findings(unknown=Finding(node, _UNCLEAR_SIZE)))
    elif known.role is Role.EXTREME:
      state = _use_extreme(context, node, value, source, known, state)
    elif known.role is Role.POSITIONS and fact.layout and step:
      is_data = Origin.BATCH in fact.origin
      if i not in step.index_arguments and (
        value.dtype.is_integer or not is_data
      ):
        state = state._replace(role=Role.POSITIONS)
  return state


def _use_extreme(
  context: Context,
  node: Node,
  value: Value,
  source: Value,
  known: State,
  state: State,
) -> State:
  """An extreme may shape a tensor, but may not enter a value."""
  assert known.source
  has_data = Origin.BATCH in context.fact(value).origin and state.has_data
  if node.type == "Range":
    return state  # Only its length is the extreme.
  is_operand = (
    source.dtype.is_floating or node.type in op_types.COMBINES_INTEGERS
  )
  if is_operand and has_data:
    return state.add_findings(
      Findings(mixing=Finding(known.source, TAKES_EXTREME))
    )
  is_mask = source.dtype.is_bool and not context.is_in_loop
  # A batch of 1 broadcasts, so its tensors need not show their examples' axis.
  may_have_rows = context.fact(value).layout or context.static_size == 1
  is_slice = node.type in op_types.SLICES and (has_data or may_have_rows)
  if is_slice or (has_data and is_mask):
    finding = Finding(known.source, steps.LONGEST_LENGTH)
    return state.add_findings(Findings(unknown=finding))
  only_shapes = value.dtype.is_floating and not (
    source.dtype.is_floating or node.type == "Cast"
  )
  if has_data or only_shapes:
    return state
  return state._replace(role=Role.EXTREME, source=known.source)
