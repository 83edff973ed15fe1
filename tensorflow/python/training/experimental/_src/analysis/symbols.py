"""Gives unknown sizes their symbols, and finds the batch axis in a shape.

Any tensor that exists whole can be sliced along any axis. So a layout that is
guessed here can waste memory, but cannot change a result, provided that no op
writes the tensor in place. If a later op shows that another choice would have
been better, the proof starts over with a hint.
"""

from typing import Dict, List, Optional, Sequence, Set, Tuple

from tensorflow.python.framework import dtypes

from . import dims, facts, size_rules
from .dims import Dim, MaybeDim, Symbol
from .facts import Batch, Fact, Layout
from .program import Node, Value


class Hints:
  """What one attempt at a proof has learned for the next.

  Attributes:
    folds: For a value whose layout is guessed, the outer and the inner factor
      that its readers want. One of them may be None.
    first_sizes: For an output of an op with no rule, the size of its first axis
      that its readers show. A run checks that size.
  """

  def __init__(self) -> None:
    self.folds: Dict[Value, Tuple[Optional[int], Optional[int]]] = {}
    self.first_sizes: Dict[Value, Dim] = {}

  def count(self) -> int:
    return len(self.folds) + len(self.first_sizes)


class Symbols:
  """The symbols and the derived batches of one attempt at a proof."""

  def __init__(self, batches: Dict[str, Batch], hints: Hints) -> None:
    """Takes the batch of the inputs on each device, and the hints so far."""
    self._batches = batches
    self._hints = hints
    self._first_sizes = dict(hints.first_sizes)
    self._symbols: Dict[Tuple[Value, int, bool], Symbol] = {}
    self._derived: Dict[Value, Batch] = {}

  def bind(self, value: Value, fact: Fact, is_inner: bool) -> Fact:
    """Completes a fact by the static shape, and by symbols for what is left."""
    if fact.is_opaque or value.dtype in (dtypes.variant, dtypes.resource):
      return fact
    static = value.tensor.shape
    known = None if static.ndims is None else static.as_list()
    if fact.shape is None and known is None:
      return fact
    shape: List[MaybeDim] = list(fact.shape or [None] * len(known or ()))
    if fact.shape is not None and len(known or ()) != len(fact.shape):
      shape, known = list(fact.shape), None
    layout = fact.layout
    for axis, size in enumerate(shape):
      number = known[axis] if known else None
      if layout and axis == layout.axis:
        layout = self._complete_layout(value, layout, size, is_inner)
        shape[axis] = layout.size()
      elif number is not None and not _find_batches(size):
        shape[axis] = Dim(number)
      elif axis == 0 and size is None and value in self._first_sizes:
        shape[axis] = self._first_sizes[value]
      elif size is None:
        shape[axis] = self._make(value, axis, False, is_inner)
    items = fact.items
    numbers = list(map(dims.as_int, shape))
    if (
      items is None
      and not layout
      and size_rules.has_items(value.dtype, numbers)
    ):
      items = (None,) * (dims.as_int(dims.product(shape)) or 0)
    if items is not None:
      items = tuple(
        x or self._make(value, i, True, is_inner) for i, x in enumerate(items)
      )
    return fact._replace(shape=tuple(shape), layout=layout, items=items)

  def _complete_layout(
    self, value: Value, layout: Layout, size: MaybeDim, is_inner: bool
  ) -> Layout:
    if layout.size() is None:
      layout = facts.with_size(layout, size)
    if layout.size() is not None:
      return layout
    factor = self._make(value, layout.axis, False, is_inner)
    known = layout.outer or layout.inner
    factor.symbols[0].divisor = dims.multiply(known, layout.batch.size)
    return layout._replace(
      outer=layout.outer or factor, inner=layout.inner or factor
    )

  def _make(
    self, value: Value, index: int, is_item: bool, is_inner: bool
  ) -> Dim:
    # A loop is proved several times, and must get the same symbols each time.
    key = value, index, is_item
    if key not in self._symbols:
      self._symbols[key] = Symbol(value, index, is_item)
    symbol = self._symbols[key]
    symbol.is_inner = is_inner or value.is_inside
    symbol.divisor, symbol.guards, symbol.is_size = None, None, not is_item
    return dims.of_symbol(symbol)

  def derive_batch(
    self, value: Value, parent: Batch, where: Optional[Node] = None
  ) -> Batch:
    """Returns a batch for the rows of `value`, which `where` may select."""
    if value not in self._derived or self._derived[value].parent is not parent:
      selection = (where.inputs[0], value) if where else None
      size = self._make(value, 0, False, False)
      self._derived[value] = Batch(size, parent, selection)
    return self._derived[value]

  def find_replica_batch(self, value: Value) -> Batch:
    """Returns the batch of the replica that computes a value."""
    device = value.node.device if value.node else ""
    return self._batches.get(device) or next(iter(self._batches.values()))

  def counts_examples(self, size: MaybeDim) -> bool:
    """Whether a size may be a multiple of a batch's size."""
    return bool(_find_batches(size)) or any(
      x.is_static and size != dims.ZERO and dims.divide(size, x.size)
      for x in self._batches.values()
      if size and size.is_size()
    )

  def guess_layout(
    self, value: Value, sizes: Sequence[MaybeDim], may_use_numbers: bool
  ) -> Optional[Layout]:
    """Returns a layout for the one axis that counts examples, if there is one.

    Args:
      value: The tensor.
      sizes: Its shape.
      may_use_numbers: Whether to take a multiple of a static batch size for a
        number of examples, although it may be a width.
    """
    found = [
      (a, x) for a, size in enumerate(sizes) for x in _find_batches(size)
    ]
    batch = self.find_replica_batch(value)
    if not found and may_use_numbers and batch.is_static and sizes:
      axis = list(sizes).index(batch.size) if batch.size in sizes else 0
      found = [(axis, batch)]
    if len(found) != 1:
      return None
    axis, batch = found[0]
    folded = dims.divide(sizes[axis], batch.size)
    if folded in (None, dims.ZERO):
      return None
    outer, inner = self._hints.folds.get(value, (1, None))
    if outer is None and inner and dims.divide(folded, Dim(inner)):
      return Layout(batch, axis, dims.divide(folded, Dim(inner)), Dim(inner))
    if outer and dims.divide(folded, Dim(outer)):
      return Layout(batch, axis, Dim(outer), dims.divide(folded, Dim(outer)))
    return Layout(batch, axis, dims.ONE, folded)

  def note_meeting(self, fact: Fact, axis: int, layout: Layout) -> None:
    """Learns from an axis that an op has lined up with a batch axis."""
    own = fact.layout
    if fact.guess and own and own.axis == axis and own.batch is layout.batch:
      fold = dims.as_int(layout.outer), dims.as_int(layout.inner)
      self._hints.folds.setdefault(fact.guess, fold)
    if len(fact.shape or ()) <= axis:
      return
    sizes = (fact.shape or ())[axis], layout.size()
    for size, other in sizes, sizes[::-1]:
      for batch in _find_batches(size):
        if batch.parent and not batch.selection:
          self._note_first_size(batch, dims.divide(size, batch.size), other)

  def _note_first_size(
    self, batch: Batch, factor: MaybeDim, total: MaybeDim
  ) -> None:
    """Notes that `factor` times a derived batch's size is `total`."""
    root = batch.root.size
    per_example = dims.divide(total, root)
    count = dims.as_int(dims.divide(per_example, factor))
    if factor and per_example and factor.symbols:
      # Both are flattened and name their length otherwise, or that length is 1.
      if per_example.symbols or per_example == dims.ONE:
        count = count or 1
    size = dims.multiply(root, Dim(count or 0))
    if count and size:
      self._hints.first_sizes.setdefault(batch.size.symbols[0].value, size)


def _find_batches(size: MaybeDim) -> List[Batch]:
  return [x.batch for x in (size.symbols if size else ()) if x.batch]


def list_symbols(sizes: Sequence[MaybeDim]) -> List[Symbol]:
  """Returns the symbols in some sizes, but for those of the inputs' batches."""
  found: Set[Symbol] = {x for size in sizes if size for x in size.symbols}
  unknown = [x for x in found if x.batch is None or x.batch.parent]
  return sorted(unknown, key=lambda x: x.serial_number)
