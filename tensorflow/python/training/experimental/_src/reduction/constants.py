"""Tells a mean from a sum where a constant has replaced the count.

With a static batch size, TensorFlow folds `tf.shape(x)[0]` to a number.
"""

from typing import List, Optional, Sequence, cast

import numpy as np

from ..analysis import dims
from ..analysis.program import Node, Value
from ..graph import op_types
from . import (
  terms,
)
from .context import (
  Context,
)
from .terms import (
  Kind,
  Powers,
  State,
)


def find_scale(
  context: Context,
  node: Node,
  index: int,
  scaled: State,
  scalar: State,
  exponent: int,
) -> Powers:
  """Returns the power by which a constant or a fed scalar scales a loss.

  Only such a constant tells a mean from a sum if the batch's size is static.

  Args:
    node: A product or a quotient.
    index: The index of the input that is scaled.
    scaled: The state of that input.
    scalar: The state of the other input.
    exponent: 1 for a product, and -1 for a quotient.
  """
  number, count = scalar.number, scalar.as_count
  if not (scaled.is_simple or scaled.kind > Kind.ROWS):
    return terms.NO_POWERS
  if count and count.factor and count.factor.kind == terms.FED:
    if exponent < 0:
      context.record_division(node, count.factor, count)
    return terms.power_of(*count.factor, exponent)
  if not number:
    return terms.NO_POWERS
  number = abs(number)
  if (
    number < 1 and round(1 / number, 3) == context.static_size and exponent > 0
  ):
    number, exponent = 1 / number, -1
  is_whole = number < np.inf and abs(number - round(number)) < 1e-3
  if not is_whole or round(number) < (1 if exponent < 0 else 2):
    return terms.NO_POWERS
  if scaled.is_simple and not _spans_batch(
    context, node.inputs[index], round(number)
  ):
    return terms.NO_POWERS
  if exponent > 0 and not context.is_scalar(node.inputs[index]):
    return terms.NO_POWERS  # It is like the 2 in the gradient of a square.
  source = node.inputs[index].node
  is_mean = (
    exponent < 0
    and context.fact(node.inputs[index]).layout
    and source is not None
    and source.type in op_types.BROADCASTS
  )
  kind = terms.STATIC_SIZE if is_mean else terms.CONSTANT
  return terms.power_of(kind, round(number), exponent)


def _spans_batch(context: Context, value: Value, number: int) -> bool:
  """Whether dividing a loss's gradient here may average over the examples."""
  fact, node = context.fact(value), value.node
  if fact.layout is None or fact.shape is None:
    return True
  if node is None or node.type not in op_types.BROADCASTS:
    return number in (
      context.static_size,
      dims.as_int(dims.product(fact.shape)),
    )
  before = context.fact(node.inputs[0]).shape or ()
  before = (dims.ONE,) * (len(fact.shape) - len(before)) + before
  return dims.ONE in (before[0], before[fact.layout.axis])


def find_constant_count(powers: Powers, sizes: Sequence[int]) -> Optional[int]:
  """Returns a constant divisor that is a multiple of a static batch size."""

  def list_counts(kind: str, exponent: int) -> List[int]:
    numbers = [
      cast(int, f.key) for f, e in powers if (f.kind, e) == (kind, exponent)
    ]
    return [x for x in numbers if any(x % size == 0 for size in sizes)]

  counts = list_counts(terms.STATIC_SIZE, -1) or list_counts(terms.CONSTANT, -1)
  # A mean times its number of items is a sum.
  factors = list_counts(terms.CONSTANT, 1)
  return max((x for x in counts if x not in factors), default=None)
