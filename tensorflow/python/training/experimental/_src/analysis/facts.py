"""What the analysis knows about a tensor, and the ways in which a proof ends.

A fact always describes the tensor of the whole batch. Its `layout` or `partial`
then says how that tensor relates to those that the micro-batches compute.
"""

import enum
from typing import Any, FrozenSet, NamedTuple, Optional, Tuple

from . import dims
from .dims import Dim, MaybeDim, Shape

# The ways to combine the micro-batches' values of a `Fact.partial`.
SUM, MAX, MIN, ALL, ANY = "sum", "max", "min", "all", "any"
# The parts are the values or the indices of a sparse gradient.
SPARSE_SUM = "sparse sum"


class Unproved(Exception):
  """An op is not known to give the same result in micro-batches.

  The message completes a sentence about the op.

  Attributes:
    node: The `program.Node` of the op, once the prover has set it.
  """

  node: Any = None


class Mixes(Unproved):
  """An op is known to let one example affect another's result."""


class NeedsWhole(Mixes):
  """An op reads a tensor that only exists for one micro-batch at a time."""


class NoRule(Unproved):
  """The analysis knows nothing about the type of an op."""


def require(condition: object, reason: str = "has a form with no rule") -> None:
  if not condition:
    raise Unproved(reason)


class Batch:
  """An axis of examples that is cut into micro-batches.

  There is one for each replica. A *derived* batch has its own number of rows,
  as the result of `tf.boolean_mask` does, and is cut along with its parent.

  Attributes:
    size: The number of examples or rows.
    parent: The batch that a derived batch is cut along with, or None.
    root: The batch of the inputs from which this one descends.
    selection: If the rows are those that a `Where` op has selected from the
      parent's, its input and its output. Otherwise they are cut in proportion.
  """

  def __init__(
    self,
    size: Dim,
    parent: Optional["Batch"] = None,
    selection: Optional[Tuple[Any, Any]] = None,
  ) -> None:
    self.size = size
    self.parent = parent
    self.root: Batch = self if parent is None else parent.root
    self.selection = selection
    for symbol in size.symbols:
      symbol.batch = self

  @property
  def is_static(self) -> bool:
    return not self.size.symbols


class Layout(NamedTuple):
  """Says that a tensor is per-example, and where its examples are.

  The size of `axis` is `outer * batch.size * inner`, in row-major order. So
  flattening [batch, time] gives an `inner` of `time`, and concatenating two
  views of each image gives an `outer` of 2. A micro-batch's tensor is the slice
  of its examples. One of the two factors is always a known number.
  """

  batch: Batch
  axis: int
  outer: MaybeDim = dims.ONE
  inner: MaybeDim = dims.ONE

  def size(self) -> MaybeDim:
    return dims.product([self.outer, self.batch.size, self.inner])

  def at(self, axis: int) -> "Layout":
    return self._replace(axis=axis)

  def folds_like(self, other: "Layout") -> bool:
    """Whether two axes of one size hold the same examples in the same order."""
    outers = dims.as_int(self.outer), dims.as_int(other.outer)
    inners = dims.as_int(self.inner), dims.as_int(other.inner)
    return self.batch is other.batch and any(
      a is not None and a == b for a, b in (outers, inners)
    )

  def matches(self, other: Optional["Layout"]) -> bool:
    return (
      other is not None and self.axis == other.axis and self.folds_like(other)
    )


def with_size(layout: Layout, size: MaybeDim) -> Layout:
  """Returns the layout of an axis of `size`, which may be unknown."""
  if dims.as_int(layout.outer) is not None:
    known = dims.multiply(layout.outer, layout.batch.size)
    return layout._replace(inner=dims.divide(size, known))
  known = dims.multiply(layout.inner, layout.batch.size)
  return layout._replace(outer=dims.divide(size, known))


class Pointer(NamedTuple):
  """Says that per-example integers are positions along a batch axis.

  `tf.range(batch_size) * length + positions` is an example.

  Attributes:
    batch: The batch of that axis.
    stride: The number of positions that each example has on it.
    is_proved: Whether each integer is sure to point into its own example.
    column: If not None, only this column of the last axis is such a position.
  """

  batch: Batch
  stride: MaybeDim
  is_proved: bool
  column: Optional[int] = None


class Origin(enum.Flag):
  """What a tensor's values are computed from."""

  NOTHING = 0
  BATCH = enum.auto()
  WEIGHTS = enum.auto()
  # Random numbers, or integers that may differ in each step, such as a seed.
  CHANCE = enum.auto()


class Fact(NamedTuple):
  """What is known about one tensor.

  Attributes:
    shape: Its symbolic shape, or None if the rank is unknown.
    layout: Where its examples are, if it is per-example.
    partial: How to combine the micro-batches' values into it, if it is a
      reduction over examples.
    is_opaque: Whether each micro-batch has a value of its own that only certain
      ops can read, such as cuDNN's reserve space.
    owner: The batch of a partial or opaque tensor.
    is_activation: Whether it is computed for each micro-batch from the model's
      weights, so that holding it for the whole batch would cost memory.
    origin: What its values are computed from.
    items: The items of a small integer tensor, flattened.
    is_zero: Whether all its items are 0.
    is_uniform: Whether it is per-example, and the same for every example.
    contents: The facts of what a list, an Optional or a variable holds. The
      tuple is empty if nothing has been stored yet.
    is_by_branch: Whether it is an Optional that each branch of a `cond` fills
      with something else. `contents` then has a fact for each branch.
    role: For an opaque list of a loop over the examples, what it holds; see
      `map_rules`.
    container: The key of the v1 TensorArray or stack that it is a handle of.
    broadcast_axes: For an output of `BroadcastGradientArgs`, the axes that it
      surely lists, and those that it may list.
    pointer: Set if its items are positions along a batch axis.
    guess: The value at which `layout`'s factors were chosen freely, if any.
  """

  shape: Shape = None
  layout: Optional[Layout] = None
  partial: Optional[str] = None
  is_opaque: bool = False
  owner: Optional[Batch] = None
  is_activation: bool = False
  origin: Origin = Origin.NOTHING
  items: Optional[Tuple[MaybeDim, ...]] = None
  is_zero: bool = False
  is_uniform: bool = False
  contents: Optional[Tuple[Any, ...]] = None
  is_by_branch: bool = False
  role: Optional[str] = None
  container: Any = None
  broadcast_axes: Optional[Tuple[FrozenSet[int], FrozenSet[int]]] = None
  pointer: Optional[Pointer] = None
  guess: Any = None

  def find_batch(self) -> Optional[Batch]:
    """Returns the batch whose micro-batches each have their own value."""
    if self.layout is not None:
      return self.layout.batch
    inner_batches = (x.find_batch() for x in self.contents or ())
    return self.owner or next(filter(None, inner_batches), None)

  def as_whole(self) -> "Fact":
    """Returns the fact as a reader of the whole batch's tensor sees it."""
    return self._replace(
      layout=None,
      partial=None,
      owner=None,
      is_activation=False,
      pointer=None,
      guess=None,
    )


def forget_inner(fact: Fact) -> Fact:
  """Drops what holds only in one iteration of a loop, or in one branch."""

  def forget_each(sizes: Shape) -> Shape:
    return None if sizes is None else tuple(map(dims.forget_inner, sizes))

  layout = fact.layout and fact.layout._replace(
    outer=dims.forget_inner(fact.layout.outer),
    inner=dims.forget_inner(fact.layout.inner),
  )
  return fact._replace(
    shape=forget_each(fact.shape),
    items=forget_each(fact.items),
    layout=layout,
    pointer=None,
    guess=None,
  )


def slice_like(whole: Fact, rows: Fact) -> Optional[Fact]:
  """Returns `whole` with the layout of `rows`, if it has that many examples."""
  layout = rows.layout
  if layout is None or whole.find_batch() or whole.shape is None:
    return None
  size = layout.size()
  if size is None or whole.shape[layout.axis :][:1] != (size,):
    return None
  return whole._replace(layout=layout, is_activation=True, items=None)


def join(a: Fact, b: Fact) -> Fact:
  """Returns what holds for a tensor of which either fact may be true."""

  def common(x: Any, y: Any) -> Any:
    return x if x == y else None

  def common_sizes(x: Shape, y: Shape) -> Shape:
    if x is None or y is None or len(x) != len(y):
      return None
    return tuple(map(common, x, y))

  reason = "gives other kinds of tensors in other branches or iterations"
  layout, shape = a.layout, common_sizes(a.shape, b.shape)
  if a.layout or b.layout:
    require(a.layout and a.layout.matches(b.layout) and shape, reason)
    assert a.layout and b.layout
    layout = a.layout._replace(
      outer=common(a.layout.outer, b.layout.outer),
      inner=common(a.layout.inner, b.layout.inner),
    )
  if a.partial != b.partial:
    # Zero is a sum to which each micro-batch adds zero.
    is_zero = (b if a.partial else a).is_zero
    require(is_zero and {a.partial, b.partial} == {SUM, None}, reason)
  require(a.is_opaque == b.is_opaque or a.is_zero or b.is_zero, reason)
  require(not (a.owner and b.owner) or a.owner.root is b.owner.root, reason)
  require(None in (a.container, b.container) or a.container == b.container)
  require((a.contents is None) == (b.contents is None), reason)
  require(a.is_by_branch == b.is_by_branch, reason)
  require(len({len(x.contents) for x in (a, b) if x.contents}) < 2, reason)
  contents = a.contents or b.contents
  if a.contents and b.contents:
    contents = tuple(map(join, a.contents, b.contents))
  return Fact(
    shape=shape,
    layout=layout,
    partial=a.partial or b.partial,
    is_opaque=a.is_opaque or b.is_opaque,
    owner=a.owner or b.owner,
    is_activation=a.is_activation or b.is_activation,
    origin=a.origin | b.origin,
    items=common_sizes(a.items, b.items),
    is_zero=a.is_zero and b.is_zero,
    contents=contents,
    is_by_branch=a.is_by_branch,
    container=a.container or b.container,
    broadcast_axes=common(a.broadcast_axes, b.broadcast_axes),
  )
