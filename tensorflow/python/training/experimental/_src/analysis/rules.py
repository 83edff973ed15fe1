"""The registry of rules, and the tools that a rule is written with.

A rule looks at one op's inputs, and states the facts of its outputs. It raises
`Unproved` if the op cannot run on micro-batches. An op with no rule proves
nothing, so a gap in the rules costs memory, and never gives a wrong result.

Most rules only label the op's axes, as `einsum` does, and call `Call.connect`.
They are like the sharding rules of XLA's partitioner. The rules cover the ops
of the backward pass too, so a custom gradient gets no special trust.
"""

from typing import (
  Any,
  Callable,
  Container,
  Dict,
  Hashable,
  List,
  Mapping,
  Optional,
  Sequence,
  Tuple,
)

from ..compat.type_aliases import Protocol
from . import dims, facts, steps
from .dims import MaybeDim
from .facts import Batch, Fact, Layout, Mixes, Origin, require
from .program import Node, Program, Value

# A label for each axis of a tensor. None is an axis that the op works along.
Labels = Sequence[Optional[Hashable]]
Rule = Callable[["Call"], None]

RULES: Dict[str, Rule] = {}


def rule(op_types: str) -> Callable[[Rule], Rule]:
  """Registers a rule for some op types, which are separated by spaces."""

  def register(function: Rule) -> Rule:
    RULES.update(dict.fromkeys(op_types.split(), function))
    return function

  return register


class Context(Protocol):
  """What a rule may ask of the prover.

  Attributes:
    is_inner: Whether the op is in a branch or a loop.
    containers: The fact of the items in each v1 TensorArray and stack.
    sliced_entries: The layouts that were passed to `slice_entry`.
  """

  is_inner: bool
  containers: Dict[object, Fact]
  sliced_entries: Dict[Node, Layout]

  def guess_layout(
    self, value: Value, sizes: Sequence[MaybeDim]
  ) -> Optional[Layout]:
    """Returns a layout for a tensor that may be cut anywhere, or else None."""

  def derive_batch(self, where: Node, parent: Batch) -> Optional[Batch]:
    """Returns a batch for the rows that a `Where` op selects, if possible."""

  def has_fact(self, value: Value) -> bool:
    """Whether a value has a fact; a v1 loop's back edge has none at first."""

  def slice_entry(self, enter: Node, layout: Layout) -> None:
    """Has the initial value of a v1 loop's variable sliced by `layout`."""

  def note_meeting(self, fact: Fact, axis: int, layout: Layout) -> None:
    """Learns from an axis that an op has lined up with a batch axis."""

  def prove_body(self, body: Program, inputs: Sequence[Fact]) -> Any:
    """Returns the steps of a function, and the facts of its outputs."""

  def counts_examples(self, size: MaybeDim) -> bool:
    """Whether a size may be a multiple of a batch's size."""


class Call:
  """One op, as its rule sees it.

  Attributes:
    node: The op.
    context: The prover.
    inputs: The facts of its inputs.
    outputs: The facts of its outputs, which the rule sets. If the rule raises,
      their shapes are kept.
    step: How to run it on a micro-batch, which the rule fills in.
  """

  def __init__(self, node: Node, inputs: List[Fact], context: Context) -> None:
    self.node = node
    self.context = context
    self.inputs = inputs
    self.outputs = [Fact()] * len(node.outputs)
    self.step = steps.Step(node)

  def attr(self, name: str) -> Any:
    return self.node.op.get_attr(name)

  def shape(self, index: int) -> Tuple[MaybeDim, ...]:
    shape = self.inputs[index].shape
    if shape is None:
      raise facts.Unproved("takes a tensor of unknown rank")
    return shape

  def rank(self, index: int) -> int:
    return len(self.shape(index))

  def axes(self, index: int) -> List[Any]:
    """Returns the numbers of an input's axes, to be used as its labels."""
    return list(range(self.rank(index)))

  def items(self, index: int) -> Tuple[MaybeDim, ...]:
    items = self.inputs[index].items
    if items is None:
      raise facts.Unproved("takes sizes or axes that are not known")
    return items

  def sizes(self, index: int) -> Tuple[MaybeDim, ...]:
    """Like `items`, but with None for an item that may be negative."""
    return tuple(x if x and x.is_size() else None for x in self.items(index))

  def ints(self, index: int) -> List[int]:
    numbers = [dims.as_int(x) for x in self.items(index)]
    require(None not in numbers, "takes an argument that is not a constant")
    return numbers  # type: ignore[return-value]

  def axis_argument(self, index: int, rank: int) -> int:
    return self.ints(index)[0] % max(rank, 1)

  def set_shape(self, shape: Sequence[MaybeDim], index: int = 0) -> None:
    self.outputs[index] = self.outputs[index]._replace(shape=tuple(shape))

  def update(self, index: int = 0, **changes: Any) -> None:
    self.outputs[index] = self.outputs[index]._replace(**changes)

  def take(self, index: int, layout: Layout) -> None:
    """States that a micro-batch takes its slice of an input, by `layout`."""
    fact = self.inputs[index]
    if not layout.matches(fact.layout):
      self.context.note_meeting(fact, layout.axis, layout)
      if fact.is_activation:
        raise Mixes("combines each example with others")
      size = self.shape(index)[layout.axis]
      is_known = dims.divide(size, layout.batch.size) is not None
      require(is_known or layout.outer == dims.ONE)
      require(dims.as_int(size) is not None or not self.node.is_inside)
    self.step.batch = self.step.batch or layout.batch
    self.step.layouts[index] = layout

  def take_part(self, index: int) -> None:
    """States that a micro-batch takes its own part of a partial input."""
    self.step.batch = self.step.batch or self.inputs[index].owner
    self.step.parts.add(index)

  def take_as_it_is(self, index: int) -> None:
    """States that a micro-batch takes an input in the form that it has."""
    fact = self.inputs[index]
    if fact.layout:
      self.take(index, fact.layout)
    elif fact.find_batch():
      self.step.batch = self.step.batch or fact.find_batch()
      self.step.parts.add(index)

  def is_activation(self, index: int) -> bool:
    return self.inputs[index].is_activation

  def pointer(self, index: int) -> Optional[facts.Pointer]:
    """Returns an input's `Fact.pointer`, if it is taken by its own layout."""
    fact = self.inputs[index]
    is_own = fact.layout and fact.layout.matches(self.step.layouts[index])
    return fact.pointer if is_own else None

  def give(self, layout: Layout, index: int = 0) -> None:
    """States that an output is per-example."""
    require(
      dims.as_int(layout.outer) is not None
      or dims.as_int(layout.inner) is not None,
      "folds the batch between two unknown sizes",
    )
    self.step.batch = self.step.batch or layout.batch
    self.update(index, layout=layout)

  def scale(self, index: int, items: Sequence[int], batch: Batch) -> None:
    """States that some items of an input are multiples of the batch's size."""
    if items:
      self.step.size_arguments[index] = steps.SizeArgument(tuple(items), batch)

  def connect(
    self,
    inputs: Sequence[Optional[Labels]],
    outputs: Sequence[Optional[Labels]],
    *,
    along: Container[Hashable] = (),
    sizes: Optional[Mapping[int, Labels]] = None,
    known: Optional[Mapping[Any, MaybeDim]] = None,
    combine: Optional[str] = None,
    broadcasts: bool = False,
    generates: bool = False,
  ) -> Optional[Layout]:
    """Proves an op from the labels of its axes.

    Axes with one label have one size, and the op treats each position on them
    by itself. So it can run on slices of those axes.

    Args:
      inputs: The labels of the first inputs. An input without labels is an
        argument that every micro-batch needs whole.
      outputs: The labels of each output, or None for an opaque output.
      along: The labels of axes that keep their size, but that the op works
        along, as a softmax does.
      sizes: The inputs that are shapes, by index, with a label for each item.
      known: The sizes of labels that no input has.
      combine: How the op reduces a label that an output lacks, if it does.
      broadcasts: Whether an axis of size 1 may stand for any size.
      generates: Whether the op fills a shape, so that it can do so for one
        micro-batch at a time even if no input is per-example.

    Returns:
      The layout of the label that is cut, or None if the op runs whole.
    """
    inputs = [*inputs, *[None] * (len(self.inputs) - len(inputs))]
    sizes = sizes or {}
    label_sizes = self._find_label_sizes(inputs, sizes, broadcasts)
    label_sizes.update(known or {})
    for i, labels in enumerate(outputs):
      if labels is not None:
        self.set_shape([label_sizes.get(x) for x in labels], i)

    label, layout, guess = self._choose_label(inputs, along, generates)
    if layout is None and generates and outputs[0] is not None:
      guess = self.node.outputs[0]
      layout = self.context.guess_layout(guess, self.outputs[0].shape or ())
      label = layout and outputs[0][layout.axis]
    if layout is None or label is None:
      return None
    for i, labels in enumerate(inputs):
      self._take_label(i, labels, label, layout, broadcasts)
    for i, labels in sizes.items():
      items = [j for j, x in enumerate(labels) if x == label]
      self.scale(i, [j for j in items if self.sizes(i)[j]], layout.batch)
      require(
        all(
          self.sizes(i)[j] or self.items(i)[j] == dims.MINUS_ONE for j in items
        )
      )
    if label_sizes.get(label) != layout.size():
      layout = facts.with_size(layout, label_sizes.get(label))
    for i, labels in enumerate(outputs):
      if labels is None:
        self.update(i, is_opaque=True, owner=layout.batch)
      elif label in labels:
        require(list(labels).count(label) == 1)
        self.give(layout.at(list(labels).index(label)), i)
        self.update(i, guess=guess)
      elif combine is None:
        raise Mixes("works along the axis of the examples")
      else:
        self.update(i, partial=combine, owner=layout.batch)
    return layout

  def _find_label_sizes(
    self,
    inputs: Sequence[Optional[Labels]],
    sizes: Mapping[int, Labels],
    broadcasts: bool,
  ) -> Dict[Any, MaybeDim]:
    found: Dict[Any, MaybeDim] = {}
    for i, labels in enumerate(inputs):
      if labels is None:
        continue
      require(len(labels) == self.rank(i))
      for label, size in zip(labels, self.shape(i)):
        if label not in found:
          found[label] = size
        elif broadcasts:
          found[label] = dims.broadcast(found[label], size)
        elif dims.as_int(size) is not None:
          found[label] = size
    for i, labels in sizes.items():
      require(len(labels) == len(self.items(i)))
      found.update((x, size) for x, size in zip(labels, self.sizes(i)) if size)
    found.pop(None, None)
    return found

  def _choose_label(
    self,
    inputs: Sequence[Optional[Labels]],
    along: Container[Hashable],
    generates: bool,
  ) -> Tuple[Optional[Hashable], Optional[Layout], Any]:
    """Returns the label to cut, its layout, and the layout's `Fact.guess`.

    An activation decides, since any other input can be used whole.
    """
    ranked = sorted(
      (pair for pair in zip(self.inputs, inputs) if pair[0].layout),
      key=lambda pair: (
        not pair[0].is_activation,
        Origin.BATCH not in pair[0].origin,
        pair[0].guess is not None,
      ),
    )
    for fact, labels in ranked:
      assert fact.layout
      label = None if labels is None else labels[fact.layout.axis]
      if label is not None and label not in along:
        return label, fact.layout, fact.guess
      if fact.is_activation or (Origin.BATCH in fact.origin and not generates):
        raise Mixes("works along the axis of the examples")
    return None, None, None

  def _take_label(
    self,
    index: int,
    labels: Optional[Labels],
    label: Hashable,
    layout: Layout,
    broadcasts: bool,
  ) -> None:
    fact = self.inputs[index]
    if labels is not None and label in labels:
      require(list(labels).count(label) == 1, "takes a diagonal of the batch")
      own_layout = layout.at(list(labels).index(label))
      is_broadcast = (
        broadcasts and self.shape(index)[own_layout.axis] == dims.ONE
      )
      if own_layout.matches(fact.layout) or not is_broadcast:
        self.take(index, own_layout)
        return
    if fact.layout and fact.is_activation:
      raise Mixes("combines each example with others")


def right_aligned(call: Call, indices: Sequence[int]) -> List[Any]:
  """Returns labels for all inputs, by which those at `indices` broadcast."""
  return [
    list(range(-call.rank(i), 0)) if i in indices else None
    for i in range(len(call.inputs))
  ]


def longest(labels: Sequence[Optional[Labels]]) -> List[Any]:
  lists = [list(x or ()) for x in labels]
  return max(lists, key=len)
