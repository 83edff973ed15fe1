"""Symbolic sizes, such as `3 * batch_size * length`.

A size that is not known statically gets a `Symbol`, so that two uses of it are
known to be equal. This is like JAX's shape polymorphism, with products only.
Every size is that of the whole batch's tensor, never of a micro-batch's.

The functions accept None for an unknown size, and return None if the result is
no product of known things.
"""

import itertools
from typing import Any, Iterable, NamedTuple, Optional, Tuple

_serial_numbers = itertools.count()


class Symbol:
  """An integer that is known only when the graph runs.

  Attributes:
    value: The `program.Value` from which the integer can be read.
    index: The axis of `value`, or the flat index of one of its items.
    is_item: Whether the integer is an item, and not the size of an axis.
    is_size: Whether it is known to be at least 0 and to fit an int32.
    is_inner: Whether `value` is in a branch or a loop, so that the integer
      means nothing outside, or in another iteration.
    divisor: If not None, the integer is the axis's size divided by this.
    batch: The `facts.Batch` whose number of examples this is, if any.
    guards: If not None, the integer is the larger of this size and 1.
  """

  def __init__(self, value: Any, index: int, is_item: bool = False) -> None:
    self.value = value
    self.index = index
    self.is_item = is_item
    self.is_size = not is_item
    self.is_inner = False
    self.divisor: Optional[Dim] = None
    self.batch: Any = None
    self.guards: Optional[Dim] = None
    self.serial_number = next(_serial_numbers)

  def __repr__(self) -> str:
    return f"{'s' if self.batch is None else 'batch'}{self.serial_number}"


class Dim(NamedTuple):
  """The product of an integer and some symbols, which are sorted."""

  factor: int
  symbols: Tuple[Symbol, ...] = ()

  def is_size(self) -> bool:
    """Whether the number is known to be at least 0."""
    return self.factor >= 0 and all(x.is_size for x in self.symbols)


MaybeDim = Optional[Dim]
Shape = Optional[Tuple[MaybeDim, ...]]

ZERO, ONE, MINUS_ONE = Dim(0), Dim(1), Dim(-1)


def of_symbol(symbol: Symbol) -> Dim:
  return Dim(1, (symbol,))


def as_int(dim: MaybeDim) -> Optional[int]:
  """Returns the number, if it is known statically."""
  return None if dim is None or dim.symbols else dim.factor


def multiply(a: MaybeDim, b: MaybeDim) -> MaybeDim:
  if a is None or b is None:
    return None
  if not (a.factor and b.factor):
    return ZERO
  symbols = sorted(a.symbols + b.symbols, key=lambda x: x.serial_number)
  return Dim(a.factor * b.factor, tuple(symbols))


def product(dims: Iterable[MaybeDim]) -> MaybeDim:
  result: MaybeDim = ONE
  for dim in dims:
    result = multiply(result, dim)
  return result


def divide(a: MaybeDim, b: MaybeDim) -> MaybeDim:
  """Returns `a / b` if `b` divides `a`, whatever values the symbols have."""
  if a is None or b is None or not b.factor or a.factor % b.factor:
    return None
  if not a.factor:
    return ZERO
  symbols = list(a.symbols)
  for symbol in b.symbols:
    if symbol not in symbols:
      return None
    symbols.remove(symbol)
  return Dim(a.factor // b.factor, tuple(symbols))


def add(a: MaybeDim, b: MaybeDim) -> MaybeDim:
  if a is None or b is None:
    return None
  if ZERO in (a, b):
    return b if a == ZERO else a
  if a.symbols != b.symbols:
    return None
  factor = a.factor + b.factor
  return Dim(factor, a.symbols) if factor else ZERO


def total(dims: Iterable[MaybeDim]) -> MaybeDim:
  result: MaybeDim = ZERO
  for dim in dims:
    result = add(result, dim)
  return result


def subtract(a: MaybeDim, b: MaybeDim) -> MaybeDim:
  return add(a, multiply(b, MINUS_ONE))


def broadcast(a: MaybeDim, b: MaybeDim) -> MaybeDim:
  """Returns the size to which NumPy would broadcast two axes."""
  if a == ONE or b == ONE:
    return b if a == ONE else a
  if as_int(a) is not None or a == b:
    return a
  if as_int(b) is not None:
    return b
  return next((x for x in (a, b) if not may_be_one(x)), None)


def may_be_one(dim: MaybeDim) -> bool:
  return dim is None or abs(dim.factor) == 1


def forget_inner(dim: MaybeDim) -> MaybeDim:
  """Returns None for a size that has a meaning only in a branch or a loop."""
  return None if dim is None or any(x.is_inner for x in dim.symbols) else dim
