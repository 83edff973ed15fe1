"""Tells a mean from a sum where a constant has replaced the count.

With a static batch size, TensorFlow folds `tf.shape(x)[0]` to a number.
"""

from typing import List, Optional, Sequence, cast

import numpy as np

from ..analysis import dims
from ..analysis.program import Node, Value
from . import terms
from .context import Context
from .terms import Kind, Powers, State, Terms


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
  number, size = abs(number or np.inf), context.static_size
  if number < 1 and round(1 / number, 3) == size and exponent > 0:
    number, exponent = 1 / number, -1
  if number == np.inf or abs(number - round(number)) > 1e-3 or number < 0.5:
    return terms.NO_POWERS
  whole, is_size = round(number), _is_cast_integer(node.inputs[1 - index])
  is_scalar = context.is_scalar(node.inputs[index])
  if exponent > 0:  # A literal is the weight of a loss, and not a size.
    is_count = is_size and is_scalar
    return (
      terms.power_of(terms.CONSTANT, whole) if is_count else terms.NO_POWERS
    )
  spreads = [
    x for t in scaled.terms for x in _list_keys(t.powers, terms.SPREAD)
  ]
  if scaled.is_simple and spreads:
    if node.inputs[index].node in context.batch_spreads:
      kind = terms.STATED_SIZE if whole in spreads else terms.CONSTANT
      return terms.power_of(kind, whole, -1)
    is_averaged = whole == size or (size != 1 and whole in spreads)
    if not is_averaged or node.inputs[index].node in context.spreads:
      return terms.NO_POWERS  # It may be a mean over features.
  elif scaled.is_simple and not is_scalar:
    return terms.NO_POWERS
  # Keras's losses and `tf.nn.compute_average_loss` divide in this way.
  is_stated = is_size and (node.type == "DivNoNan" or whole == size)
  return terms.power_of(
    terms.STATED_SIZE if is_stated else terms.CONSTANT, whole, -1
  )


def _is_cast_integer(value: Value) -> bool:
  node = value.node
  return bool(node and node.type == "Cast" and node.inputs[0].dtype.is_integer)


def note_spread(context: Context, node: Node, found: Terms) -> Terms:
  """Marks the terms of a broadcast, if it makes the axis of a static batch.

  An earlier broadcast to a size that only looks like the batch's is undone.
  """
  fact, source = context.fact(node.outputs[0]), context.fact(node.inputs[0])
  if not (context.static_size and fact.shape):
    return found
  axis = fact.layout.axis if fact.layout else 0
  before = source.shape or ()
  before = (dims.ONE,) * (len(fact.shape) - len(before)) + before
  items = dims.as_int(
    dims.divide(dims.product(fact.shape), dims.product(before))
  )
  is_spread = any(_list_keys(x.powers, terms.SPREAD) for x in found)
  if context.static_size == 1:
    is_batch = not is_spread and dims.ONE in fact.shape
  else:
    is_first = (
      not is_spread or dims.as_int(fact.shape[0]) == context.static_size
    )
    is_batch = dims.ONE in (before[axis], is_first and before[0])
  if not (is_batch and items):
    return found
  context.batch_spreads.add(node)

  def mark(powers: Powers) -> Powers:
    undone = _list_keys(powers, terms.SPREAD)
    kept = frozenset(
      x
      for x in powers
      if x[0].key not in undone
      or x[0].kind not in (terms.SPREAD, terms.STATED_SIZE)
    )
    return kept | terms.power_of(terms.SPREAD, items)

  return frozenset(x._replace(powers=mark(x.powers)) for x in found)


def forget_spread(found: Terms) -> Terms:
  """Unmarks the terms of a sum of stacked losses, as many as the examples."""

  def unmark(powers: Powers) -> Powers:
    if _list_keys(powers, terms.STATED_SIZE, -1):
      return powers  # It may be a mean of each example's own loss.
    return frozenset(x for x in powers if x[0].kind != terms.SPREAD)

  return frozenset(x._replace(powers=unmark(x.powers)) for x in found)


def find_constant_count(powers: Powers, sizes: Sequence[int]) -> Optional[int]:
  """Returns the constant divisor that stands for the batch's count, if any.

  Args:
    powers: The factors of a term.
    sizes: The batch's static size, if any, and then those of earlier traces.
  """
  stated = _list_keys(powers, terms.STATED_SIZE, -1)
  divisors = _list_keys(powers, terms.CONSTANT, -1)
  multiples = [x for x in divisors for size in sizes[:1] if x % size == 0] or [
    x for x in divisors for size in sizes[1:] if x % size == 0
  ]
  # A mean times its number of items is a sum.
  factors = _list_keys(powers, terms.CONSTANT)
  counts = [x for x in stated or multiples if x not in factors]
  # With one example, every constant is a multiple of the size.
  likely = [1] * (1 in sizes[:1]) + _list_keys(powers, terms.SPREAD)
  return next((x for x in likely if x in counts), min(counts, default=None))


def is_over_size(powers: Powers, size: Optional[int]) -> bool:
  """Whether a term that is no mean is divided by the batch's static size."""
  is_mean = _list_keys(powers, terms.SPREAD)
  return not is_mean and size in _list_keys(powers, terms.STATED_SIZE, -1)


def list_divisors(powers: Powers) -> List[int]:
  """Returns all the constants that a term is divided by."""
  kinds = terms.CONSTANT, terms.STATED_SIZE
  return [x for kind in kinds for x in _list_keys(powers, kind, -1)]


def _list_keys(powers: Powers, kind: str, exponent: int = 1) -> List[int]:
  return sorted(
    cast(int, f.key) for f, e in powers if (f.kind, e) == (kind, exponent)
  )
