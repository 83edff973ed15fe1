"""Follows the batch's size, and its longest length, into a loss's arithmetic.

An integer that only shapes tensors is harmless. It matters once it is cast to a
float, as it is for the divisor of a mean.
"""

from typing import Dict, List, Mapping, Optional, Sequence, Set

from ..analysis import dims, prover
from ..analysis.dims import MaybeDim, Symbol
from ..analysis.facts import Batch, Fact
from ..analysis.program import Node, Value
from . import terms
from .numbering import Numbering
from .terms import Count, Factor, Kind, Role, State, Term


class Sizes:
  """Knows which symbolic sizes depend on the batch as a whole."""

  def __init__(
    self,
    proof: prover.Proof,
    states: Mapping[Value, State],
    numbering: Numbering,
  ) -> None:
    self._facts, self._states, self._numbering = proof.facts, states, numbering
    # The op that takes a maximum, for each length that is computed from it.
    self._extremes: Dict[Symbol, Optional[Node]] = {}

  def make_factor(self, batch: Batch) -> Factor:
    """Returns the factor for the number of examples or rows in a batch."""
    if batch.selection:
      return Factor(terms.SIZE, self._numbering.number_sum(batch.selection[0]))
    return Factor(terms.SIZE, batch)

  def describe_integers(self, value: Value, inputs: Sequence[State]) -> State:
    """Returns the state of integers that are computed from shapes alone."""
    items = self._find_items(value)
    symbols = _list_symbols(items or ())
    older = [x for x in symbols if x.value is not value]
    may_count = any(map(self._may_count, older))
    if items is None or len(older) < len(symbols):
      may_count |= any(x.role is Role.SIZES or x.has_data for x in inputs)
    return terms.SIMPLE._replace(
      number=dims.as_int(items[0]) if items and len(items) == 1 else None,
      role=Role.SIZES if may_count else None,
    )

  def cast_to_floats(self, integers: Value, floats: Value) -> State:
    """Returns the state of some sizes, once they are cast to floats."""
    items = self._find_items(integers)
    if items and len(items) > 1:
      return self.describe_floats(items, floats)
    return self.describe_floats(items or [None], integers)

  def describe_floats(self, sizes: Sequence[MaybeDim], value: Value) -> State:
    """Like `cast_to_floats`, for sizes that `value` holds."""
    symbols = _list_symbols(sizes)
    if len(sizes) > 1:
      is_harmless = not any(map(self._may_count, symbols))
      role = None if is_harmless else Role.SIZES
      return terms.SIMPLE._replace(role=role, sizes=tuple(sizes))
    (size,) = sizes
    source = next(filter(None, map(self._extremes.get, symbols)), None)
    if source is not None:
      return terms.SIMPLE._replace(role=Role.EXTREME, source=source)
    count = self.make_count(value, size)
    if count is not None and count.factor is not None:
      powers = terms.power_of(*count.factor, len(_list_batches(count.size)))
      return State(
        frozenset([Term(Kind.FIXED, powers)]), is_simple=True, as_count=count
      )
    if size is None or any(map(self._may_count, symbols)):
      return terms.SIMPLE._replace(role=Role.SIZES, as_count=Count(value))
    return terms.SIMPLE._replace(number=dims.as_int(size))

  def make_count(self, value: Value, size: MaybeDim) -> Optional[Count]:
    """Returns a count for a size, if that is a multiple of a batch's size."""
    guarded = size.symbols[0].guards if size and size.symbols else None
    if size and guarded and size == dims.of_symbol(size.symbols[0]):
      count = self.make_count(value, guarded)
      return count and count._replace(floor=1)
    batches = _list_batches(size)
    if not batches:
      return None
    return Count(value, self.make_factor(batches[0]), size=size)

  def find_count(self, value: Value) -> Optional[Count]:
    """Like `make_count`, for a scalar integer."""
    items = self._find_items(value)
    return (
      self.make_count(value, items[0]) if items and len(items) == 1 else None
    )

  def note_extreme_lengths(self, node: Node, inputs: Sequence[State]) -> None:
    """Notes the sizes of an op's outputs that follow from a longest length."""
    sources = [
      state.source
      for value, state in zip(node.inputs, inputs)
      if state.role is Role.EXTREME and value.dtype.is_integer
    ]
    if self._extremes and not (sources or node.bodies):
      shapes = [self._facts.get(x, Fact()).shape or () for x in node.inputs]
      symbols = _list_symbols([size for shape in shapes for size in shape])
      sources = list(filter(None, map(self._extremes.get, symbols)))
    for value in node.outputs if sources else ():
      for symbol in _list_symbols(self._facts.get(value, Fact()).shape or ()):
        if symbol.value is value and symbol.batch is None:
          self._extremes[symbol] = sources[0]

  def _find_items(self, value: Value) -> Optional[Sequence[MaybeDim]]:
    return self._facts.get(value, Fact()).items

  def _may_count(self, symbol: Symbol) -> bool:
    """Whether a symbol may differ between a micro-batch and the whole batch."""
    if symbol.batch is not None or symbol in self._extremes:
      return True
    state = self._states.get(symbol.value, terms.FIXED)
    if symbol.is_item:
      return state.role is Role.SIZES
    return state.has_data and self._facts[symbol.value].layout is None


def _list_symbols(sizes: Sequence[MaybeDim]) -> Set[Symbol]:
  return {symbol for size in sizes if size for symbol in size.symbols}


def _list_batches(size: MaybeDim) -> List[Batch]:
  return [x.batch for x in (size.symbols if size else ()) if x.batch]
