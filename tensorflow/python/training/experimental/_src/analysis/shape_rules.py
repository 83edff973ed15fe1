"""Rules for the ops that make, reshape, join and cut tensors.

Some of them change how the examples are folded into their axis; see `Layout`.
"""

from typing import Any, List, NamedTuple, Optional, Sequence, Tuple

from tensorflow.core.framework import attr_value_pb2

from . import dims, facts
from .dims import MINUS_ONE, ONE, ZERO, Dim, MaybeDim
from .facts import Layout, Mixes, Pointer, require
from .rules import Call, rule

# Ops that hand a tensor on.


@rule("""
  CheckNumerics CheckNumericsV2 EnsureShape Identity IdentityN
  PlaceholderWithDefault PreventGradient RefIdentity Snapshot StopGradient
""")
def hand_on(call: Call) -> None:
  for i, fact in enumerate(call.inputs[: len(call.outputs)]):
    if fact.partial and not call.context.is_inner:
      fact = fact.as_whole()
    else:
      call.take_as_it_is(i)
    call.outputs[i] = fact


@rule("Bitcast")
def _bitcast(call: Call) -> None:
  """The narrower of the two types has one more axis, at the end."""
  old, new = call.node.inputs[0].dtype.size, call.node.outputs[0].dtype.size
  labels = call.axes(0)
  if old == new:
    call.connect([labels], [labels])
  else:
    call.connect([labels], [labels[:-1] if old < new else [*labels, None]])


# Ops that fill a shape.


@rule("Fill")
def _fill(call: Call) -> None:
  labels = list(range(len(call.items(0))))
  call.update(is_zero=call.inputs[1].is_zero)
  call.connect([], [labels], sizes={0: labels}, generates=True)


@rule("FakeParam")
def _fake(call: Call) -> None:
  call.update(is_zero=True)  # Nothing reads its value.


@rule("""
  RandomStandardNormal RandomUniform RandomUniformInt TruncatedNormal
  StatelessRandomNormal StatelessRandomNormalV2 StatelessRandomUniform
  StatelessRandomUniformInt StatelessRandomUniformIntV2 StatelessRandomUniformV2
  StatelessTruncatedNormal StatelessTruncatedNormalV2
""")
def _draw(call: Call) -> None:
  """Each micro-batch draws numbers of its own, from the same distribution."""
  labels = list(range(len(call.items(0))))
  call.connect([], [labels], sizes={0: labels}, generates=True)


@rule("Multinomial StatelessMultinomial")
def _draw_classes(call: Call) -> None:
  call.connect([[0, None]], [[0, "draws"]], sizes={1: ["draws"]})


@rule("BroadcastTo")
def _broadcast(call: Call) -> None:
  labels = list(range(-len(call.items(1)), 0))
  own_labels = labels[len(labels) - call.rank(0) :]
  call.update(is_zero=call.inputs[0].is_zero)
  call.connect(
    [own_labels], [labels], sizes={1: labels}, broadcasts=True, generates=True
  )
  _keep_pointer(call)


@rule("Range")
def _range(call: Call) -> None:
  """The range is made whole, and each micro-batch takes its slice."""
  (start,), (limit,), (step,) = map(call.items, range(3))
  length = dims.divide(limit, step) if start == ZERO else None
  require(length and length.is_size() and step and step.is_size())
  call.set_shape([length])
  layout = call.context.guess_layout(call.node.outputs[0], [length])
  if layout and layout.outer == ONE and not call.context.is_inner:
    stride = dims.multiply(layout.inner, step)
    call.update(layout=layout, pointer=Pointer(layout.batch, stride, True))


@rule("Tile")
def _tile(call: Call) -> None:
  shape, counts = call.shape(0), call.sizes(1)
  call.set_shape(list(map(dims.multiply, shape, counts)))
  layout = call.inputs[0].layout
  is_flexible = call.inputs[0].guess is not None and not call.is_activation(0)
  if layout and not (is_flexible and counts[layout.axis] != ONE):
    call.take(0, layout)
    outer = dims.multiply(layout.outer, counts[layout.axis])
    call.give(layout._replace(outer=outer))
    call.update(guess=call.inputs[0].guess)
    _keep_pointer(call)
    return
  layout = call.context.guess_layout(call.node.outputs[0], counts)
  if layout and (shape[layout.axis] == ONE or layout.outer == ONE):
    call.scale(1, [layout.axis], layout.batch)
    inner = dims.multiply(layout.inner, shape[layout.axis])
    call.give(layout._replace(inner=inner))
    if shape[layout.axis] == ONE:
      call.update(guess=call.node.outputs[0])


@rule("OneHot")
def _one_hot(call: Call) -> None:
  labels = call.axes(0)
  labels.insert(call.attr("axis") % (len(labels) + 1), "classes")
  call.connect([call.axes(0)], [labels], sizes={1: ["classes"]})


# Ops that move axes.


@rule("Transpose ConjugateTranspose")
def _transpose(call: Call) -> None:
  order = [x % call.rank(0) for x in call.ints(1)]
  call.connect([call.axes(0)], [order])
  _keep_pointer(call, order[-1:] == call.axes(0)[-1:])


@rule("ExpandDims")
def _expand(call: Call) -> None:
  labels = call.axes(0)
  labels.insert(call.axis_argument(1, len(labels) + 1), "new")
  call.connect([call.axes(0)], [labels], known={"new": ONE})
  _keep_pointer(call, labels[-1] != "new")


@rule("Squeeze")
def _squeeze(call: Call) -> None:
  shape, layout = call.shape(0), call.inputs[0].layout
  squeezed = [x % len(shape) for x in call.attr("squeeze_dims")]
  if not squeezed:
    # A micro-batch may have one example, whose axis must not be dropped.
    kept_axis = layout.axis if layout else None
    sizes = {a: dims.as_int(x) for a, x in enumerate(shape) if a != kept_axis}
    require(None not in sizes.values(), "squeezes a size that is unknown")
    squeezed = [a for a, size in sizes.items() if size == 1]
    axes = attr_value_pb2.AttrValue.ListValue(i=squeezed)
    call.step.attrs["squeeze_dims"] = attr_value_pb2.AttrValue(list=axes)
  labels = [x for x in call.axes(0) if x not in squeezed]
  call.connect([call.axes(0)], [labels])
  _keep_pointer(call, len(shape) - 1 not in squeezed)


@rule("Reshape")
def _reshape(call: Call) -> None:
  """Row-major order keeps the numbers of items before and after an example."""
  fact, items = call.inputs[0], call.items(1)
  has_rest = MINUS_ONE in items
  # Beside a -1, no other item can be negative.
  target = [
    None if x == MINUS_ONE else x
    for x in (items if has_rest else call.sizes(1))
  ]
  if has_rest and fact.shape is not None:
    others = dims.product(x for x in items if x != MINUS_ONE)
    target[items.index(MINUS_ONE)] = dims.divide(
      dims.product(fact.shape), others
    )
  call.update(shape=tuple(target), is_zero=fact.is_zero)
  if fact.layout is None:
    return
  layout = _find_reshaped_layout(call.shape(0), fact.layout, target)
  call.take(0, fact.layout)
  call.give(layout)
  if items[layout.axis] != MINUS_ONE:
    require(call.sizes(1)[layout.axis])
    call.scale(1, [layout.axis], layout.batch)
  call.update(guess=fact.guess)
  _keep_pointer(call, tuple(target[-1:]) == call.shape(0)[-1:])


def _find_reshaped_layout(
  shape: Sequence[MaybeDim],
  layout: Layout,
  target: Sequence[MaybeDim],
) -> Layout:
  before = dims.product([*shape[: layout.axis], layout.outer])
  after = dims.product([layout.inner, *shape[layout.axis + 1 :]])
  for axis, size in enumerate(target):
    outer = dims.divide(before, dims.product(target[:axis]))
    inner = dims.divide(after, dims.product(target[axis + 1 :]))
    # If the axis holds the batch's size, then one side gives the other.
    folded = dims.divide(size, layout.batch.size)
    outer = outer or dims.divide(folded, inner)
    inner = inner or dims.divide(folded, outer)
    if outer and inner:
      return Layout(layout.batch, axis, outer, inner)
  raise Mixes("cuts across the examples")


def _keep_pointer(call: Call, keeps_last_axis: bool = True) -> None:
  pointer = call.pointer(0)
  if pointer and (pointer.column is None or keeps_last_axis):
    call.update(pointer=pointer)


# Ops that join tensors.


@rule("Pack")
def _stack(call: Call) -> None:
  labels, count = call.axes(0), len(call.inputs)
  axis = call.attr("axis") % (len(labels) + 1)
  output = [*labels[:axis], "new", *labels[axis:]]
  call.connect([labels] * count, [output], known={"new": Dim(count)})
  pointers = list(map(call.pointer, range(count)))
  if axis < len(labels):
    if len(set(pointers)) == 1:
      _keep_pointer(call)
  else:
    # A column of the old last axis is no column of the new one.
    plain = [x if x and x.column is None else None for x in pointers]
    _join_pointers(call, plain, [ONE] * count)


@rule("ConcatV2")
def _concatenate(call: Call) -> None:
  parts, labels = range(len(call.inputs) - 1), call.axes(0)
  axis = call.axis_argument(-1, len(labels))
  sizes = [call.shape(i)[axis] for i in parts]
  total = dims.total(sizes)
  layouts = [x.layout for x in call.inputs if x.layout and x.is_activation]
  layouts += [x.layout for x in call.inputs if x.layout and x.guess is None]
  if layouts and layouts[0].axis == axis:
    call.set_shape([total if a == axis else call.shape(0)[a] for a in labels])
    for i in parts:
      call.take(i, _count_blocks(layouts[0], sizes[i]))
    call.give(_count_blocks(layouts[0], total))
    return
  own_labels = [None if x == axis else x for x in labels]
  call.connect([own_labels] * len(parts), [labels], known={axis: total})
  if axis == len(labels) - 1:
    _join_pointers(call, list(map(call.pointer, parts)), sizes)


def _count_blocks(layout: Layout, size: MaybeDim) -> Layout:
  """Returns the layout of `size` items, in blocks that each hold the batch."""
  count = dims.divide(size, dims.multiply(layout.batch.size, layout.inner))
  if count is None:
    raise Mixes("cuts or joins along the axis of the examples")
  return layout._replace(outer=count)


def _join_pointers(
  call: Call, pointers: Sequence[Optional[Pointer]], widths: Sequence[MaybeDim]
) -> None:
  """Notes which column of coordinates is the example's."""
  column: MaybeDim = ZERO
  for pointer, width in zip(pointers, widths):
    number = dims.as_int(column)
    if pointer and number is not None and dims.as_int(width):
      call.update(
        pointer=pointer._replace(column=number + (pointer.column or 0))
      )
      return
    column = dims.add(column, width)


@rule("Pad PadV2 MirrorPad MirrorPadGrad")
def _pad(call: Call) -> None:
  shape, layout = call.shape(0), call.inputs[0].layout
  edges = [call.items(1)[2 * a : 2 * a + 2] for a in call.axes(0)]
  sizes = [dims.add(x, dims.add(*pair)) for x, pair in zip(shape, edges)]
  if call.node.type == "MirrorPadGrad":
    sizes = [dims.subtract(x, dims.add(*pair)) for x, pair in zip(shape, edges)]
  padded = [a for a, pair in enumerate(edges) if pair != (ZERO, ZERO)]
  if layout and layout.axis in padded and call.node.type == "Pad":
    # This is the gradient of a slice that takes some blocks of the examples.
    call.set_shape(sizes)
    for edge in edges[layout.axis]:
      _count_blocks(layout, edge)
    call.take(0, layout)
    call.scale(1, [2 * layout.axis, 2 * layout.axis + 1], layout.batch)
    call.give(_count_blocks(layout, sizes[layout.axis]))
    return
  labels = [None if a in padded else a for a in call.axes(0)]
  call.connect([labels], [call.axes(0)], known={a: sizes[a] for a in padded})


@rule("XlaDynamicUpdateSlice")
def _update_slice(call: Call) -> None:
  """This is a slice's gradient under XLA. A whole axis always starts at 0."""
  shape, axes = call.shape(0), call.axes(0)
  is_whole = [x is not None and x == y for x, y in zip(shape, call.shape(1))]
  labels = [a if is_whole[a] else None for a in axes]
  known = {a: shape[a] for a in axes if not is_whole[a]}
  call.connect([labels, labels], [axes], known=known)


# Ops that cut tensors.


@rule("Unpack")
def _unstack(call: Call) -> None:
  axis = call.attr("axis") % call.rank(0)
  labels = [x for x in call.axes(0) if x != axis]
  call.connect([call.axes(0)], [labels] * len(call.outputs))


@rule("Split SplitV")
def _split(call: Call) -> None:
  index, axis_index = (1, 0) if call.node.type == "Split" else (0, 2)
  shape, layout = call.shape(index), call.inputs[index].layout
  axis, count = call.axis_argument(axis_index, len(shape)), len(call.outputs)
  sizes: Sequence[MaybeDim] = [dims.divide(shape[axis], Dim(count))] * count
  if call.node.type == "SplitV":
    given = [i for i, x in enumerate(call.items(1)) if x != MINUS_ONE]
    rest = dims.subtract(
      shape[axis], dims.total(call.sizes(1)[i] for i in given)
    )
    sizes = [x if i in given else rest for i, x in enumerate(call.sizes(1))]
  if layout and layout.axis == axis:
    for i, size in enumerate(sizes):
      call.set_shape([*shape[:axis], size, *shape[axis + 1 :]], i)
    for i, size in enumerate(sizes):
      call.give(_count_blocks(layout, size), i)
    call.take(index, layout)
    if call.node.type == "SplitV":
      call.scale(1, given, layout.batch)
    return
  labels = call.axes(index)
  call.connect(
    [None] * index + [[None if x == axis else x for x in labels]],
    [[("part", i) if x == axis else x for x in labels] for i in range(count)],
    known={("part", i): size for i, size in enumerate(sizes)},
  )


@rule("Slice")
def _slice(call: Call) -> None:
  shape, begins, layout = call.shape(0), call.items(1), call.inputs[0].layout
  sizes = [
    dims.subtract(whole, begin) if item == MINUS_ONE else size
    for whole, begin, item, size in zip(
      shape, begins, call.items(2), call.sizes(2)
    )
  ]
  call.set_shape(sizes)
  if layout is None:
    return
  axis = layout.axis
  if begins[axis] == ZERO and sizes[axis] == shape[axis]:
    call.give(layout)
    call.update(guess=call.inputs[0].guess)
  else:
    _count_blocks(layout, begins[axis])
    call.give(_count_blocks(layout, sizes[axis]))
    call.scale(1, [axis], layout.batch)
  call.take(0, layout)
  if call.items(2)[axis] != MINUS_ONE:
    call.scale(2, [axis], layout.batch)


class _Cut(NamedTuple):
  """How a `StridedSlice` cuts one axis. A bound of None is the axis's end.

  Attributes:
    position: The index of the bounds in the op's arguments, or None.
    output_axis: The axis that it becomes, or None if one item is picked.
  """

  position: Optional[int]
  output_axis: Optional[int]
  begin: MaybeDim = None
  end: MaybeDim = None
  step: MaybeDim = ONE

  def is_whole(self, size: MaybeDim) -> bool:
    is_kept = self.output_axis is not None and self.step == ONE
    return is_kept and self.begin in (None, ZERO) and self.end in (None, size)

  def count_items(self, size: MaybeDim) -> MaybeDim:
    """Returns how many of an axis's `size` items are taken."""
    bounds = [self.begin, self.end, self.step]
    if all(x is None or not x.symbols for x in [size, *bounds]) and size:
      return Dim(len(range(size.factor)[slice(*map(dims.as_int, bounds))]))
    return size if self.is_whole(size) else None


def _read_cuts(call: Call, rank: int) -> Tuple[List[_Cut], int]:
  """Returns the cut of each of the input's axes, and the output's rank."""

  def has(mask: str, i: int) -> bool:
    return bool(call.attr(mask + "_mask") >> i & 1)

  specs = list(zip(*map(call.items, [1, 2, 3])))
  is_special = [
    has("ellipsis", i) or has("new_axis", i) for i in range(len(specs))
  ]
  cuts: List[_Cut] = []
  output_rank = 0

  def keep_axes(count: int) -> None:
    nonlocal output_rank
    cuts.extend(_Cut(None, output_rank + i) for i in range(count))
    output_rank += count

  for i, (begin, end, step) in enumerate(specs):
    if has("ellipsis", i):
      keep_axes(rank - is_special.count(False))
    elif has("new_axis", i):
      output_rank += 1
    elif has("shrink_axis", i):
      cuts.append(_Cut(i, None))
    else:
      begin, end = (
        None if has("begin", i) else begin,
        None if has("end", i) else end,
      )
      cuts.append(_Cut(i, output_rank, begin, end, step))
      output_rank += 1
  keep_axes(rank - len(cuts))
  return cuts, output_rank


def _cut_layout(
  call: Call, cut: _Cut, layout: Layout, size: MaybeDim
) -> Layout:
  """Returns the layout that a cut along the examples' axis leaves."""
  if cut.output_axis is None:
    raise Mixes("picks one example")
  result, step = layout.at(cut.output_axis), dims.as_int(cut.step) or 0
  begin = cut.begin or ZERO
  if cut.end is not None and cut.position is not None:
    call.scale(2, [cut.position], layout.batch)
  if cut.is_whole(size):
    return result
  if step > 1 and cut.end in (None, size) and dims.as_int(begin) in range(step):
    # It takes one of every few rows, such as the first text of each pair.
    inner = dims.divide(layout.inner, cut.step)
    if inner is not None:
      return result._replace(inner=inner)
  bounds = [begin, size if cut.end is None else cut.end, size]
  first, last, count = [
    dims.as_int(_count_blocks(layout, x).outer) for x in bounds
  ]
  if step != 1 or first is None or last is None or count is None:
    raise Mixes("cuts along the axis of the examples")
  if cut.begin is not None and cut.position is not None:
    call.scale(1, [cut.position], layout.batch)
  return result._replace(outer=Dim(len(range(count)[first:last])))


@rule("StridedSlice")
def _strided_slice(call: Call) -> None:
  shape, layout = call.shape(0), call.inputs[0].layout
  cuts, output_rank = _read_cuts(call, len(shape))
  sizes: List[Any] = [ONE] * output_rank
  for cut, size in zip(cuts, shape):
    if cut.output_axis is not None:
      sizes[cut.output_axis] = cut.count_items(size)
  call.set_shape(sizes)
  if layout is not None:
    cut = cuts[layout.axis]
    call.give(_cut_layout(call, cut, layout, shape[layout.axis]))
    call.take(0, layout)
    call.update(guess=call.inputs[0].guess)
    pointer = call.pointer(0)
    is_picked = cuts[-1].output_axis is None and cuts[-1].position is not None
    if pointer and pointer.column is not None and is_picked:
      if call.items(1)[cuts[-1].position or 0] == Dim(pointer.column):
        call.update(pointer=pointer._replace(column=None))
    else:
      is_last = cuts[-1].output_axis == output_rank - 1
      _keep_pointer(call, is_last and cuts[-1].is_whole(shape[-1]))


@rule("StridedSliceGrad")
def _strided_slice_gradient(call: Call) -> None:
  shape, taken = call.sizes(0), call.inputs[4].layout
  call.set_shape(shape)
  if taken is None:
    return
  cuts, _ = _read_cuts(call, len(shape))
  axes = [a for a, cut in enumerate(cuts) if cut.output_axis == taken.axis]
  require(axes)
  cut, size = cuts[axes[0]], shape[axes[0]]
  layout = taken.at(axes[0])
  if cut.is_whole(size):
    layout = facts.with_size(layout, size)
  elif cut.step == ONE:
    layout = _count_blocks(layout, size)
  else:
    layout = layout._replace(inner=dims.multiply(layout.inner, cut.step))
    require(layout.size() == size)
  require(_cut_layout(call, cut, layout, size).matches(taken))
  call.take(4, taken)
  call.scale(0, axes, layout.batch)
  call.give(layout)
  call.update(guess=call.inputs[4].guess)
