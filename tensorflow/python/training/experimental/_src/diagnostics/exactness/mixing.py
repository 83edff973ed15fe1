"""Finds the ops by which one example of a batch is seen to affect another."""

from typing import Optional, Set

import numpy as np
from tensorflow.python.framework import tensor_util

from ...compat.type_aliases import Operation, Tensor
from ...graph import name_scopes
from .dependence import (
  REDUCING,
  Dependence,
  On,
  axes_of_shape,
  names_first_axis,
)

_POOLING = (*REDUCING, "L2Loss", "UnsortedSegmentSum")
_PRODUCTS = ("BatchMatMulV2", "BatchMatMulV3", "Einsum", "MatMul")
_FUSED_NORMS = ("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3")

# These work along one axis: the index of the input that names it, or the axis.
_ALONG_INPUT = {
  "Cumprod": 1,
  "Cumsum": 1,
  "CumulativeLogsumexp": 1,
  "ReverseV2": 1,
  "Roll": 2,
}
_ALONG = {"LogSoftmax": -1, "RandomShuffle": 0, "Softmax": -1}

# An integer passes through these as a number, by any input or by the first.
_ARITHMETIC = ("Add", "AddV2", "FloorDiv", "Maximum", "Minimum", "Mul", "Sub")
_CARRYING = ("Cast", "GatherV2", "Identity", "Prod", "Reshape", "StridedSlice")


class Finder:
  """Looks behind tensors that ought to be each example's own.

  Attributes:
    on: What the tensors depend on.
  """

  def __init__(self, on: Dependence) -> None:
    self.on = on
    self._apart: Set[str] = set()

  def meeting(self, tensor: Tensor) -> Optional[Operation]:
    """An op behind `tensor` where examples meet, or are counted."""
    pending, seen = [tensor], set()
    while pending:
      x = pending.pop()
      # Other integers that follow the batch's size only make shapes.
      matters = On.BATCH if x.dtype.is_floating else On.VALUES
      if x.name in seen or x.name in self._apart or not self.on.of(x) & matters:
        continue
      seen.add(x.name)
      if name_scopes.NEUTRAL in x.op.name:
        continue
      is_shape = axes_of_shape(x) is not None
      if x.dtype.is_floating and (is_shape or x.op.type == "Cast"):
        counting = self._counting(x)
        if counting is not None:
          return counting
      if self.on.of(x) & On.VALUES and self.mixes(x):
        return x.op
      pending += [] if is_shape else x.op.inputs
    self._apart |= seen
    return None

  def _counting(self, number: Tensor) -> Optional[Operation]:
    """The op that counts over the batch, if `number` is made of a count."""
    op = number.op
    if not self.on.varies(number):
      return None
    axes = axes_of_shape(number)
    if axes is not None:
      return op if 0 in axes and self._is_of_leading(number) else None
    if op.type == "Size" or self.pools(number):
      return op
    inputs = list(op.inputs) if op.type in _ARITHMETIC else []
    if op.type in _CARRYING:
      inputs = [op.inputs[0]]
    if op.type == "GatherV2" and axes_of_shape(inputs[0]) is not None:
      return None
    counts = (self._counting(x) for x in inputs if x.dtype.is_integer)
    return next(filter(None, counts), None)

  def _is_of_leading(self, sizes: Tensor) -> bool:
    if sizes.op.type == "Shape":
      return self.on.leads(sizes.op.inputs[0])
    return any(map(self._is_of_leading, sizes.op.inputs))

  def pools(self, x: Tensor) -> bool:
    """Whether `x` is a reduction over examples."""
    op, on = x.op, self.on
    sources = [t for t in op.inputs if on.of(t) & On.VALUES]
    if not sources:
      return False
    if op.type.endswith("Bincount"):
      return x.shape.ndims == 1
    if op.type in REDUCING and on.leads(op.inputs[0]):
      if names_first_axis(op.inputs[1], op.inputs[0]):
        return True
    has_batch = not x.shape.is_fully_defined() or None in on.dims(x)
    return (
      op.type in _POOLING + _PRODUCTS
      and not has_batch
      and any(None in on.dims(t) for t in sources)
    )

  def mixes(self, x: Tensor) -> bool:
    """Whether examples meet in the op of `x` itself."""
    op, on = x.op, self.on
    if op.type in _FUSED_NORMS:
      # Layer norm uses this op too, on [1, rows, width, 1].
      dims = on.dims(op.inputs[0])
      is_layer_norm = on.size == 1 and dims[-1:] == [1]
      is_training = op.get_attr("is_training")
      return is_training and dims[:1] == [None] and not is_layer_norm
    if op.type == "GatherV2" and self._picks_at_random(op):
      return True
    if not x.dtype.is_floating:  # As the longest length, which cuDNN is told.
      return False
    if self.pools(x) or self._runs_along_batch(op):
      return True
    shapes = [on.dims(t) for t in op.inputs if on.of(t) & On.VALUES]
    if op.type in _PRODUCTS:  # Each example with each other.
      return [*map(len, shapes)] == [2, 2] and on.dims(x) == [None, None]
    heads = [shape[:2] for shape in shapes]
    return [1, None] in heads and any(h in heads for h in ([None, 1], [None]))

  def _picks_at_random(self, gather: Operation) -> bool:
    """Whether it draws examples, as mixup does."""
    items, indices, axis = gather.inputs
    return (
      self.on.leads(items)
      and names_first_axis(axis, items)
      and self.on.of(indices) & (On.CHANCE | On.VALUES) == On.CHANCE
    )

  def _runs_along_batch(self, op: Operation) -> bool:
    if op.type == "StridedSlice":
      return self.on.leads(op.inputs[0]) and _shifts_first_axis(op)
    if op.type in _ALONG_INPUT:
      axes = tensor_util.constant_value(op.inputs[_ALONG_INPUT[op.type]])
    else:
      axes = _ALONG.get(op.type)
    dims = [] if axes is None else self.on.dims(op.inputs[0])
    if dims.count(None) == 1:
      return any(dims[axis] is None for axis in np.ravel(axes))
    is_first = bool(dims) and any(a % len(dims) == 0 for a in np.ravel(axes))
    return is_first and self.on.leads(op.inputs[0])


def _shifts_first_axis(op: Operation) -> bool:
  """Whether a `StridedSlice` is such as `x[::-1]` or `x[1:]`."""
  others = ("ellipsis_mask", "new_axis_mask", "shrink_axis_mask")
  begin, _, stride = map(tensor_util.constant_value, op.inputs[1:])
  if any(op.get_attr(mask) & 1 for mask in others) or stride is None:
    return False
  is_late = begin is not None and begin[0] and not op.get_attr("begin_mask") & 1
  return bool(is_late or stride[0] != 1)
