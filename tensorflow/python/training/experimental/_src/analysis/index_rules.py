"""Rules for the ops that gather and scatter by indices.

Indexing along the axis of the examples keeps them apart only if each example's
indices point into that example. `facts.Pointer` tracks such indices.
"""

from typing import Any, List, Optional

from ..compat import tf_functions
from ..graph import op_types
from . import dims, facts
from .dims import Dim, MaybeDim
from .facts import Layout, Mixes, Pointer, require
from .rules import Call, Labels, rule


@rule("ReadVariableOp")
def _read_variable(call: Call) -> None:
  """Does nothing, since TensorFlow knows the shape."""


@rule("ResourceGather")
def _gather_from_variable(call: Call) -> None:
  shape = tf_functions.variable_shape(call.node.op.inputs[0])
  require(shape is not None and not call.attr("batch_dims"))
  row_labels = [None] * (len(shape or ()) - 1)
  call.connect([None, call.axes(1)], [call.axes(1) + row_labels])


@rule("LookupTableFindV2")
def _look_up(call: Call) -> None:
  require(
    call.rank(2) == 0
    and call.node.op.outputs[0].shape.ndims in (None, call.rank(1))
  )
  is_vocabulary = not call.node.outputs[0].dtype.is_floating
  if is_vocabulary and not (call.is_activation(1) or call.context.is_inner):
    # The ids are as small as the data, and a ragged op may need them whole.
    call.set_shape(call.shape(1))
  else:
    call.connect([None, call.axes(1)], [call.axes(1)])


@rule("GatherV2")
def _gather(call: Call) -> None:
  table, num_shared = call.axes(0), call.attr("batch_dims")
  axis = call.axis_argument(2, len(table))
  num_shared += call.rank(1) if num_shared < 0 else 0
  indices = table[:num_shared] + [
    ("index", a) for a in call.axes(1)[num_shared:]
  ]
  output = table[:axis] + indices[num_shared:] + table[axis + 1 :]
  layout = call.inputs[0].layout
  if layout and layout.axis == axis and call.is_activation(0):
    _gather_own_rows(
      call, [*table[:axis], None, *table[axis + 1 :]], indices, output, None
    )
  else:
    table[axis] = None
    _connect_ignoring_table(call, table, indices, output)


@rule("GatherNd")
def _gather_nd(call: Call) -> None:
  depth = _count_coordinates(call, 1)
  table: List[Any] = [None if a < depth else ("row", a) for a in call.axes(0)]
  indices = [*call.axes(1)[:-1], None]
  output = indices[:-1] + table[depth:]
  layout = call.inputs[0].layout
  if layout and table[layout.axis] is None and call.is_activation(0):
    _gather_own_rows(call, table, indices, output, layout.axis)
  else:
    _connect_ignoring_table(call, table, indices, output)


def _count_coordinates(call: Call, index: int) -> int:
  count = dims.as_int(call.shape(index)[-1])
  if count is None:
    raise facts.Unproved("takes an unknown number of coordinates")
  return count


def _connect_ignoring_table(
  call: Call, table: Labels, indices: Labels, output: Labels
) -> None:
  """Uses the table whole, if its examples are on the axis that is indexed."""
  layout = call.inputs[0].layout
  if layout and table[layout.axis] is None:
    call.inputs[0] = call.inputs[0].as_whole()
  call.connect([table, indices], [output])


def _gather_own_rows(
  call: Call,
  table: Labels,
  indices: Labels,
  output: Labels,
  column: Optional[int],
) -> None:
  fact = call.inputs[0]
  assert fact.layout
  call.inputs[0] = fact.as_whole()
  call.connect([table, indices], [output])
  call.inputs[0] = fact
  own = _find_pointed_layout(call, 1, column, call.shape(0)[fact.layout.axis])
  if own is None or not own.folds_like(fact.layout) or call.step.layouts[0]:
    raise Mixes("gathers along the axis of the examples")
  call.take(0, fact.layout)


def _find_pointed_layout(
  call: Call, index: int, column: Optional[int], size: MaybeDim
) -> Optional[Layout]:
  """Returns the layout of an axis of `size` that an input points into, if any.

  Args:
    call: The op. If there is a layout, its step will shift the indices.
    index: The input that holds the indices.
    column: The column of the coordinates that is for this axis, if they are
      coordinates.
    size: The size of the axis.
  """
  pointer = call.pointer(index)
  if pointer is None or size is None:
    return None
  if column is not None and call.shape(index)[-1] == dims.ONE:
    pointer = pointer._replace(column=0)
  layout = Layout(pointer.batch, 0, dims.ONE, pointer.stride)
  if pointer.column != column or layout.size() != size:
    return None
  call.step.index_arguments[index] = pointer
  return layout


@rule("UnsortedSegmentSum UnsortedSegmentMax UnsortedSegmentMin")
def _reduce_segments(call: Call) -> None:
  labels, (count,) = call.axes(0), call.sizes(2)
  ids = labels[: call.rank(1)]
  combinations = {"Sum": facts.SUM, "Max": facts.MAX, "Min": facts.MIN}
  call.connect(
    [labels, ids],
    [["segments", *labels[len(ids) :]]],
    known={"segments": count},
    combine=combinations[call.node.type[-3:]],
  )
  if call.outputs[0].partial and call.node.type in op_types.SCATTERS_ROWS:
    _scatter_into_own_rows(call, _find_pointed_layout(call, 1, None, count), 2)


@rule("ScatterNd")
def _scatter_nd(call: Call) -> None:
  shape, leading = call.sizes(2), call.axes(0)[:-1]
  depth = _count_coordinates(call, 0)
  output = [("output", a) for a in range(len(shape))]
  call.connect(
    [[*leading, None], leading + output[depth:]],
    [output],
    sizes={2: output},
    combine=facts.SUM,
  )
  pointer = call.pointer(0)
  if call.outputs[0].partial and pointer:
    axis = pointer.column or 0
    layout = _find_pointed_layout(call, 0, axis, shape[axis])
    _scatter_into_own_rows(call, layout and layout.at(axis), 2)


def _scatter_into_own_rows(
  call: Call, layout: Optional[Layout], size_index: int
) -> None:
  if layout is not None:
    call.update(partial=None, owner=None)
    call.scale(size_index, [layout.axis], layout.batch)
    call.give(layout)


@rule("""
  TensorScatterAdd TensorScatterMax TensorScatterMin TensorScatterSub
  TensorScatterUpdate
""")
def _scatter_into_tensor(call: Call) -> None:
  shape, depth = call.shape(0), _count_coordinates(call, 1)
  require(call.rank(1) > 1)
  leading = [("update", a) for a in call.axes(1)[:-1]]
  table, indices = call.axes(0), [*leading, None]
  updates = [*leading, *table[depth:]] if call.rank(2) else None
  fact = call.inputs[0]
  if call.inputs[1].pointer is None:
    call.connect([table, indices, updates], [table], along=table[:depth])
    return
  call.inputs[0] = fact.as_whole()
  try:
    call.connect([None, indices, updates], [leading])
  finally:
    call.inputs[0], call.outputs[0] = fact, facts.Fact(shape)
  pointer = call.pointer(1)
  axis = (pointer.column or 0) if pointer else 0
  layout = _find_pointed_layout(call, 1, axis, shape[axis])
  if layout is None:
    raise Mixes("scatters along the axis of the examples")
  call.take(0, layout.at(axis))
  call.give(layout.at(axis))


@rule("CropAndResize CropAndResizeGradBoxes CropAndResizeGradImage")
def _crop_boxes(call: Call) -> None:
  """Each image must have one box, which is numbered by `tf.range`."""
  images, boxes = ["box", None, None, None], ["box", None]
  is_for_boxes = call.node.type == "CropAndResizeGradBoxes"
  is_for_images = call.node.type == "CropAndResizeGradImage"
  index = 3 if is_for_boxes else 2
  count = call.sizes(3)[0] if is_for_images else call.shape(index - 2)[0]
  require(call.shape(index) == (count,), "has not one box for each image")
  layout = call.connect(
    [*[images] * (index - 1), boxes, ["box"]],
    [boxes if is_for_boxes else images],
  )
  if layout is not None:
    if not layout.matches(_find_pointed_layout(call, index, None, count)):
      raise Mixes("crops boxes from any of the images")
    if is_for_images:
      call.scale(3, [0], layout.batch)


@rule("Where")
def _find_true_items(call: Call) -> None:
  """The op runs whole. Its rows are in order, so a micro-batch has a run."""
  rank, layout = call.rank(0), call.inputs[0].layout
  call.set_shape([None, Dim(rank)])
  if not layout or layout.axis != 0 or layout.outer != dims.ONE:
    return
  pointer = Pointer(layout.batch, layout.inner, True, None if rank == 1 else 0)
  if call.inputs[0].is_uniform and not call.context.is_inner:
    # Each example has the same mask, and so the same number of rows.
    call.update(layout=layout._replace(inner=None), pointer=pointer)
    return
  rows = call.context.derive_batch(call.node, layout.batch)
  if rows is not None:
    call.update(layout=Layout(rows, 0), pointer=pointer)


@rule("Unique UniqueWithCounts")
def _find_unique_items(call: Call) -> None:
  call.set_shape(call.shape(0), 1)
  if call.inputs[0].layout:
    raise Mixes("compares the examples with one another")


@rule("RandomShuffle")
def _shuffle(call: Call) -> None:
  call.set_shape(call.shape(0))
  if call.inputs[0].layout:
    raise Mixes("shuffles along its first axis")


@rule("ReverseSequence")
def _reverse_sequences(call: Call) -> None:
  labels = call.axes(0)
  call.connect(
    [labels, [labels[call.attr("batch_dim")]]],
    [labels],
    along=[labels[call.attr("seq_dim")]],
  )
