"""The rules for constants, shapes and guards, which need no terms."""

from typing import List, Optional, Sequence

import numpy as np
from tensorflow.python.framework import tensor_util

from ..analysis import dims
from ..analysis.facts import Origin
from ..analysis.program import Node, Value
from ..graph import op_types
from . import batch_axis, guard_rules, terms
from .context import Context
from .terms import Kind, Role, State


def read_shape(
  context: Context, node: Node, value: Value, inputs: Sequence[State]
) -> State:
  if node.type not in op_types.SHAPE_OPS:
    return (
      terms.ZERO
      if node.type == "ZerosLike"
      else batch_axis.spread(context, value, terms.SIMPLE)
    )
  if context.is_trusted:
    return terms.SIMPLE
  return context.sizes.describe_integers(value, inputs)


def apply_special_rule(
  context: Context, node: Node, value: Value, inputs: Sequence[State]
) -> Optional[State]:
  if node.type == "Const":
    return _describe_constant(node)
  if context.is_trusted:
    return None
  if _is_self_comparison(node):
    return terms.SIMPLE._replace(role=Role.USUALLY_TRUE)
  if node.type in op_types.VIEW and inputs[0].kind is not Kind.ROWS:
    if inputs[0].role is not Role.SIZES or value.dtype.is_floating:
      return inputs[0]
  guarded = guard_rules.apply(
    context, node, _list_guard_inputs(context, node, inputs)
  )
  if guarded is not None and node.type.startswith("Select"):
    context.has_fallback |= not guarded.terms and any(
      x.terms for x in inputs[1:]
    )
  if guarded is not None and not (
    value.dtype.is_integer and guarded.role is Role.SIZES
  ):
    return guarded
  are_sizes = inputs and all(
    x.dtype.is_integer and state.is_simple and state.role in (None, Role.SIZES)
    for x, state in zip(node.inputs, inputs)
  )
  if are_sizes and node.is_pure and not context.fact(value).layout:
    if value.dtype.is_integer or value.dtype.is_bool:
      return context.sizes.describe_integers(value, inputs)
    if node.type == "Cast" and (
      inputs[0].role or context.fact(node.inputs[0]).items
    ):
      state = context.sizes.cast_to_floats(node.inputs[0], value)
      return state if state != terms.SIMPLE else inputs[0]
  if inputs and inputs[0].sizes:
    return _pick_size(context, node, value, inputs[0])
  if node.type == "Cast" and (inputs[0].as_count or inputs[0].number):
    return None if value.dtype.is_bool else inputs[0]
  return None


def _list_guard_inputs(
  context: Context, node: Node, inputs: Sequence[State]
) -> List[State]:
  """Gives integer sizes a count, and takes it from sums of activations."""
  states = list(inputs)
  for i, (value, state) in enumerate(zip(node.inputs, inputs)):
    if state.role is Role.SIZES and value.dtype.is_integer:
      states[i] = state._replace(as_count=context.sizes.find_count(value))
    elif state.as_count and state.has_data:
      if Origin.WEIGHTS in context.fact(value).origin:
        states[i] = state._replace(as_count=None)
  return states


def _pick_size(
  context: Context, node: Node, value: Value, vector: State
) -> Optional[State]:
  """Takes some items of a shape that has been cast to floats."""
  picked = None
  if node.type == "Unpack":
    picked = [vector.sizes[node.outputs.index(value)]]
  elif node.type == "StridedSlice":
    bounds = [context.fact(x).items or [None] for x in node.inputs[1:]]
    begin, end, step = (dims.as_int(x[0]) for x in bounds)
    if None not in (begin, end, step) and len(bounds[0]) == 1:
      begin = None if node.attrs["begin_mask"].i else begin
      is_single = node.attrs["shrink_axis_mask"].i
      end = None if node.attrs["end_mask"].i or is_single else end
      picked = list(vector.sizes[begin:end:step][: 1 if is_single else None])
  return context.sizes.describe_floats(picked, value) if picked else None


def _describe_constant(node: Node) -> State:
  value = node.outputs[0]
  is_number = value.dtype.is_floating or value.dtype.is_integer
  if not is_number or value.tensor.shape.num_elements() != 1:
    proto = node.attrs["value"].tensor
    listed = [*proto.float_val, *proto.double_val, *proto.half_val]
    is_zero = not (any(listed) or proto.tensor_content.strip(b"\0"))
    return terms.ZERO if value.dtype.is_floating and is_zero else terms.SIMPLE
  number = float(tensor_util.MakeNdarray(node.attrs["value"].tensor).flat[0])
  if not number and value.dtype.is_floating:
    return terms.ZERO
  return terms.SIMPLE._replace(number=None if np.isnan(number) else number)


def _is_self_comparison(node: Node) -> bool:
  """Whether the op is `x == x`, by which `tf.recompute_grad` waits for `x`."""
  return node.type == "Equal" and node.inputs[0] is node.inputs[1]
