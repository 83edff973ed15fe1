"""What each tensor of a step depends on, and where it has the batch axis.

It is best traced with a batch size of None. A tensor whose static shape is
known then has no batch axis. With a known size, a first axis of that size
stands in.
"""

import enum
from typing import Dict, Iterable, List, Optional, Set

import numpy as np
from tensorflow.python.framework import dtypes, tensor_util

from ...compat import tf_graphs
from ...compat.type_aliases import Graph, Operation, Tensor
from ...graph import op_types

_SELECTING = ("Where", "Unique", "UniqueV2", "DynamicPartition")
# Their second input lists the axes.
REDUCING = ("All", "Any", "EuclideanNorm", "Max", "Mean", "Min", "Prod", "Sum")


class On(enum.Flag):
  """What a tensor may depend on."""

  NOTHING = 0
  VALUES = enum.auto()  # Of the batch.
  SIZE = enum.auto()  # Of the batch.
  WEIGHTS = enum.auto()  # With a gradient.
  CHANCE = enum.auto()
  SELECTION = enum.auto()  # Its size follows values, as after `boolean_mask`.
  RANDOM_SELECTION = enum.auto()
  BATCH = VALUES | SIZE


class Dependence:
  """Follows a graph as it grows."""

  def __init__(
    self, graph: Graph, batch: Iterable[Tensor], size: Optional[int] = None
  ) -> None:
    self.size = size
    self._graph = graph
    self._of: Dict[str, On] = {t.name: On.BATCH for t in batch}
    self._given = frozenset(self._of)
    self._leading: Set[str] = set(self._of)
    self._seen = 0

  def of(self, tensor: Tensor) -> On:
    if tensor.name not in self._of:
      added = self._graph.get_operations()[self._seen :]
      self._seen += len(added)
      # In v1 control flow, an op may be older than its input.
      has_back_edges = any(op.type.endswith("Switch") for op in added)
      while sum(map(self._follow, added)) and has_back_edges:
        pass
    return self._of[tensor.name]

  def varies(self, value: object) -> bool:
    """Whether `value` is a tensor of this graph that the batch changes."""
    is_ours = tf_graphs.is_symbolic(value) and value.graph is self._graph
    return is_ours and bool(self.of(value) & On.BATCH)  # type: ignore[arg-type]

  def dims(self, tensor: Tensor) -> List[Optional[int]]:
    """The static shape, with None for the batch axis."""
    dims = tensor.shape.as_list() if tensor.shape else []
    return [None, *dims[1:]] if dims[:1] == [self.size] else dims

  def leads(self, tensor: Tensor) -> bool:
    """Whether its first axis is known to run over examples, and not time."""
    return bool(self.of(tensor)) and tensor.name in self._leading

  def _follow(self, op: Operation) -> bool:
    """Notes what the outputs depend on; tells whether that is news."""
    found = On.NOTHING
    for x in op.inputs:
      found |= self._of.get(x.name, On.NOTHING)
    if op.type in op_types.READS_ONLY_SHAPE:
      found &= On.SIZE | On.SELECTION | On.RANDOM_SELECTION
    elif op.type in _SELECTING and found & On.VALUES:
      found |= On.SELECTION
      if found & On.CHANCE:
        found |= On.RANDOM_SELECTION
    elif op.type.endswith(
      ("ScatterNd", "DynamicStitch")
    ) or self._undoes_unique(op):
      found &= ~(On.SELECTION | On.RANDOM_SELECTION)  # Each item has its slot.
    elif op.type == "StopGradient":
      found &= ~On.WEIGHTS
    elif any(word in op.type for word in ("Random", "Multinomial", "Normal")):
      found |= On.CHANCE
    elif op.type == "VariableV2" or any(
      x.dtype == dtypes.resource for x in op.inputs
    ):
      found |= On.WEIGHTS
    is_news = False
    for x in op.outputs:
      has_gradient = x.dtype.is_floating or x.dtype.is_complex
      is_cut = not has_gradient and x.dtype != dtypes.variant
      own = found & ~On.WEIGHTS if is_cut else found
      if x.name not in self._given and self._of.get(x.name) != own:
        self._of[x.name], is_news = own, True
    self._follow_axis(op)
    return is_news

  def _undoes_unique(self, op: Operation) -> bool:
    unique = op.inputs[1].op if op.type == "GatherV2" else op
    return (
      unique.type == "Unique"
      and unique is not op
      and not (self._of.get(unique.inputs[0].name, On.NOTHING) & On.SELECTION)
    )

  def _follow_axis(self, op: Operation) -> None:
    inputs = [
      x for x in op.inputs if self._of.get(x.name, On.NOTHING) & On.BATCH
    ]
    if not any(x.name in self._leading for x in inputs) or _moves_first_axis(
      op
    ):
      return
    for output in op.outputs:
      # An input of a lower rank may be broadcast along the first axis.
      peers = [x for x in inputs if x.shape.ndims == output.shape.ndims]
      is_led = any(x.name in self._leading for x in peers or inputs)
      if is_led and self.dims(output)[:1] == [None]:
        self._leading.add(output.name)


def names_first_axis(axes: Tensor, of: Tensor) -> bool:
  """Whether `axes` is known to hold the first axis of the tensor `of`."""
  known = tensor_util.constant_value(axes)
  return known is not None and any(
    axis in (0, -(of.shape.ndims or 0)) for axis in np.ravel(known)
  )


def _moves_first_axis(op: Operation) -> bool:
  if op.type in REDUCING:
    return names_first_axis(op.inputs[1], op.inputs[0])
  if op.type == "Transpose":
    order = tensor_util.constant_value(op.inputs[1])
    return order is None or bool(order[:1].any())
  if op.type == "StridedSlice":
    return bool(op.get_attr("shrink_axis_mask") & 1)
  return op.type == "MatMul" and op.get_attr("transpose_a")


def axes_of_shape(x: Tensor) -> Optional[List[int]]:
  """Which axes' sizes `x` holds, if it is a part of a shape."""
  op = x.op
  if op.type == "Shape":
    return list(range(op.inputs[0].shape.ndims or 1))
  if op.type == "Pack":
    parts = [
      [] if each.op.type == "Const" else axes_of_shape(each)
      for each in op.inputs
    ]
    return None if None in parts else [a for p in parts for a in p or ()]
  if op.type not in ("Cast", "StridedSlice", "Unpack"):
    return None
  axes = axes_of_shape(op.inputs[0])
  if axes is None or op.type == "Cast":
    return axes
  if len(axes) != op.inputs[0].shape.num_elements():
    return None
  if op.type == "Unpack":
    return [axes[x.value_index]]
  bounds = [tensor_util.constant_value(each) for each in op.inputs[1:]]
  if any(bound is None for bound in bounds):
    return None
  begin, end, stride = (int(bound[0]) for bound in bounds)
  if op.get_attr("shrink_axis_mask"):
    return [axes[begin]]
  first = None if op.get_attr("begin_mask") else begin
  return axes[first : None if op.get_attr("end_mask") else end : stride]
