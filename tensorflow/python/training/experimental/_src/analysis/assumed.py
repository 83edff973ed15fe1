"""The rule for the ops that a user lists in `assume_per_example`."""

import re
from typing import Any, FrozenSet, List

from ..graph import name_scopes
from . import dims, facts
from .facts import Origin, require
from .program import Node
from .rules import Call

_PY_FUNCTION = "EagerPyFunc"


def check_op_types(op_types: Any) -> FrozenSet[str]:
  """Returns the user's argument as a set."""
  if not isinstance(op_types, (list, tuple, set, frozenset)) or not all(
    isinstance(x, str) and re.fullmatch(r"[A-Z][\w>]*", x) for x in op_types
  ):
    raise ValueError(
      "`assume_per_example` must be a list of op types, such as "
      f'["MyCustomOp"], got {op_types!r}.'
    )
  if _PY_FUNCTION in op_types:
    raise ValueError(
      "A `tf.py_function` keeps its activations in Python, so it stays whole. "
      f'Remove "{_PY_FUNCTION}" from `assume_per_example`, and use '
      "`tf.numpy_function` with a `tf.custom_gradient`."
    )
  return frozenset(op_types)


def can_be_assumed(node: Node) -> bool:
  """Whether the op has no state that a user's word could not vouch for."""
  takes_state = (
    any(x.dtype.name == "resource" for x in node.inputs) and node.writes
  )
  return not (
    node.type == _PY_FUNCTION or node.draws or node.bodies or takes_state
  )


def is_assumed(node: Node, op_types: FrozenSet[str]) -> bool:
  """Whether the node has one of the types, or is named as its gradient op."""
  stem = re.sub(r"(Grad|Backprop|Backward)\w*$", "", node.type)
  return (node.type in op_types or stem in op_types) and can_be_assumed(node)


def apply_assumption(call: Call) -> None:
  """Takes each output for per-example, unless it is a weight's gradient."""
  rows = [x for x in call.inputs if x.layout]
  layout = next((x.layout for x in rows if Origin.BATCH in x.origin), None)
  require(layout and layout.axis == 0, "has no examples on its first axis")
  assert layout
  for i, fact in enumerate(call.inputs):
    has_that_size = (fact.shape or ())[:1] == (layout.size(),)
    if fact.layout and (has_that_size or Origin.BATCH in fact.origin):
      require(fact.layout.axis == 0, "has no examples on its first axis")
      call.take(i, layout)
    else:
      is_weight = fact.origin == Origin.WEIGHTS
      require(is_weight or not has_that_size, "has an input of unclear kind")
  weight_shapes: List[Any] = []
  if name_scopes.BACKWARD_PATTERN.search(call.node.name):
    weight_shapes = [x.shape for x in call.inputs if x.origin == Origin.WEIGHTS]
  for i, value in enumerate(call.node.outputs):
    static = value.tensor.shape
    sizes = None
    if static.ndims is not None:
      sizes = tuple(x if x is None else dims.Dim(x) for x in static.as_list())
    if sizes is not None and sizes in weight_shapes:
      require(
        all(x.shape != sizes for x in rows), "has outputs of unclear kind"
      )
      call.update(i, partial=facts.SUM, owner=layout.batch)
      continue
    # An op without a shape function is followed by `set_shape` or a reshape.
    require(sizes, "has an output whose rank is 0 or unknown")
    require(
      sizes and sizes[0] in (None, layout.size()), "changes the first axis"
    )
    call.give(layout.at(0), i)
    call.update(i, is_activation=True)
