"""Builds a branch or a loop of control flow v2 anew, for one micro-batch.

Its functions cannot be shared with the traced op, since their ops must be
adapted to the micro-batch as any others are.
"""

import functools
from typing import Any, List, Optional, Sequence

from tensorflow.python.framework import constant_op, tensor_shape
from tensorflow.python.ops import math_ops

from ..analysis import program
from ..analysis.program import Value
from ..analysis.steps import Body, Form, Step
from ..compat import tf_functions
from ..compat.type_aliases import Protocol, Tensor, TensorShape
from ..graph import control_deps, op_types
from .slicing import Span


class Place(Protocol):
  """The `micro_batch.MicroBatch` in which the op is built."""

  proof: Any
  span: Span

  def open_body(self, iteration: Optional[Tensor]) -> Any:
    """Returns a scope for a branch, or for one iteration of a loop."""

  def find_static_shape(self, value: Value) -> TensorShape: ...


def rebuild(place: Place, step: Step, inputs: List[Tensor]) -> List[Tensor]:
  """Returns the op's outputs, and then a scalar that waits for its effects."""
  node = step.node
  arguments = inputs[program.count_selectors(node) :]
  if node.type in op_types.WHILE:
    return _rebuild_loop(place, step, arguments)
  branches = [
    functools.partial(_build_body, place, x, arguments) for x in step.bodies
  ]
  if node.type in op_types.CALL:
    return tf_functions.compile_with_xla(branches[0])()
  if node.type in op_types.IF:
    return tf_functions.cond_v2(inputs[0], *branches)
  return tf_functions.case_v2(inputs[0], branches)


def _build_body(
  place: Place,
  body: Body,
  arguments: Sequence[Tensor],
  iteration: Optional[Tensor] = None,
) -> List[Tensor]:
  """Returns the body's outputs, and then a zero that waits for its effects."""
  scope = place.open_body(iteration)
  scope.tensors.update(zip(body.program.inputs, arguments))
  for step in body.steps:
    scope.run(step)
  effects = [scope.operations[x.node] for x in body.steps if x.node.must_run]
  outputs = [
    scope.take(value, layout, is_part=layout is None)
    for value, layout in zip(body.program.outputs, body.output_layouts)
  ]
  return [*outputs, control_deps.identity_after(effects, 0)]


def _rebuild_loop(
  place: Place, step: Step, arguments: List[Tensor]
) -> List[Tensor]:
  condition, body = step.bodies
  variables = body.program.inputs
  carried = [
    i for i in range(len(variables)) if i not in body.program.invariants
  ]
  shapes = [_find_shape_invariant(place, step, variables[i]) for i in carried]

  def merge(carry: Sequence[Tensor]) -> List[Tensor]:
    by_index = dict(zip(carried, carry))
    return [by_index.get(i, x) for i, x in enumerate(arguments)]

  def select(tensors: Sequence[Tensor]) -> List[Tensor]:
    for i, shape in zip(carried, shapes):
      tensors[i].set_shape(shape)
    return [tensors[i] for i in carried]

  def goes_on(iteration: Tensor, *carry: Tensor) -> Tensor:
    if step.form is Form.MAP:
      return iteration < place.span.size
    return _build_body(place, condition, merge(carry), iteration)[0]

  def iterate(iteration: Tensor, *carry: Tensor) -> List[Tensor]:
    *outputs, zero = _build_body(place, body, merge(carry), iteration)
    return [iteration + 1 + zero, *select(outputs)]

  count, *results = tf_functions.while_v2(
    goes_on,
    iterate,
    [constant_op.constant(0), *select(arguments)],
    shape_invariants=[TensorShape([]), *shapes],
    parallel_iterations=step.node.attrs["parallel_iterations"].i,
  )
  outputs = merge(results)
  for i in step.counters:
    outputs[i] = math_ops.cast(place.span.total, outputs[i].dtype)
  return [*outputs, count]


def _find_shape_invariant(
  place: Place, loop: Step, value: Value
) -> TensorShape:
  if loop.form is Form.MAP:  # No shape in its body has the batch's size.
    return value.tensor.shape
  if place.proof.facts[value].is_opaque:
    return tensor_shape.unknown_shape()
  return place.find_static_shape(value)
