"""What each tensor of a step depends on, and where examples meet.

It is best traced with a batch size of None. A tensor whose static shape is known
then has no batch axis. With a known size, a first axis of that size stands in.
"""

import enum
from typing import Dict, Iterable, List, Optional, Set

import numpy as np
from tensorflow.python.framework import dtypes, tensor_util

from ..base import tf_compat
from ..base.aliases import Graph, Operation, Tensor
from ..graph import ancestry

_SELECTING = ("Where", "Unique", "UniqueV2", "DynamicPartition")
_REDUCING = (
  "EuclideanNorm",
  "L2Loss",
  "Max",
  "Mean",
  "Min",
  "Prod",
  "Sum",
)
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
    self._graph = graph
    self._size = size
    self._of: Dict[str, On] = {t.name: On.BATCH for t in batch}
    self._seen = 0
    self._shortcuts: Dict[str, List[Tensor]] = {}
    self._apart: Set[str] = set()

  def of(self, tensor: Tensor) -> On:
    if tensor.name not in self._of:
      added = self._graph.get_operations()[self._seen :]
      self._seen += len(added)
      for op in added:
        self._follow(op)
    return self._of[tensor.name]

  def varies(self, value: object) -> bool:
    """Whether `value` is a tensor of this graph that the batch changes."""
    is_ours = tf_compat.is_symbolic(value) and value.graph is self._graph
    return is_ours and bool(self.of(value) & On.BATCH)  # type: ignore[arg-type]

  def excuse(self, output: Tensor, source: Tensor) -> None:
    """Lets examples meet on the way from `source` to `output`."""
    self._shortcuts[output.name] = [source]

  def meeting(self, tensor: Tensor) -> Optional[Operation]:
    """An op behind `tensor` by which one example is seen to affect another."""
    pending, seen = [tensor], set()
    while pending:
      x = pending.pop()
      if x.name in seen or x.name in self._apart or not self.of(x) & On.VALUES:
        continue
      seen.add(x.name)
      if x.name not in self._shortcuts and self._mixes(x):
        return x.op
      pending += self._shortcuts.get(x.name, x.op.inputs)
    self._apart |= seen
    return None

  def _mixes(self, x: Tensor) -> bool:
    op = x.op
    if op.type in _FUSED_NORMS:
      # Layer norm uses this op too, on [1, rows, width, 1].
      dims = self._dims(op.inputs[0])
      is_layer_norm = self._size == 1 and dims[-1:] == [1]
      return (
        op.get_attr("is_training") and dims[:1] == [None] and not is_layer_norm
      )
    if not x.dtype.is_floating:  # As the longest length, which cuDNN is told.
      return False
    if op.inputs and _runs_along_batch(op, self._dims(op.inputs[0])):
      return True
    shapes = [self._dims(t) for t in op.inputs if self.of(t) & On.VALUES]
    has_batch = not x.shape.is_fully_defined() or None in self._dims(x)
    if op.type in _REDUCING + _PRODUCTS and not has_batch:
      return any(None in shape for shape in shapes)
    if op.type in _PRODUCTS:  # Each example with each other.
      return [*map(len, shapes)] == [2, 2] and self._dims(x) == [None, None]
    heads = [shape[:2] for shape in shapes]
    return [1, None] in heads and any(h in heads for h in ([None, 1], [None]))

  def _dims(self, tensor: Tensor) -> List[Optional[int]]:
    """The static shape, with None for the batch axis."""
    dims = tensor.shape.as_list() if tensor.shape else []
    return [None, *dims[1:]] if dims[:1] == [self._size] else dims

  def _follow(self, op: Operation) -> None:
    found = On.NOTHING
    for x in op.inputs:
      found |= self._of.get(x.name, On.NOTHING)  # A v1 loop has edges back.
    if op.type in ancestry.OF_SHAPE:
      found &= On.SIZE | On.SELECTION | On.RANDOM_SELECTION
    elif op.type in _SELECTING and found & On.VALUES:
      found |= On.SELECTION
      if found & On.CHANCE:
        found |= On.RANDOM_SELECTION
    elif op.type == "ScatterNd":  # It has a slot for each item again.
      found &= ~(On.SELECTION | On.RANDOM_SELECTION)
    elif op.type == "StopGradient":
      found &= ~On.WEIGHTS
    elif any(word in op.type for word in ("Random", "Multinomial", "Normal")):
      found |= On.CHANCE
    elif any(x.dtype == dtypes.resource for x in op.inputs):
      found |= On.WEIGHTS
    for x in op.outputs:
      has_gradient = x.dtype.is_floating or x.dtype.is_complex
      is_cut = not has_gradient and x.dtype != dtypes.variant
      self._of.setdefault(x.name, found & ~On.WEIGHTS if is_cut else found)


def _runs_along_batch(op: Operation, dims: List[Optional[int]]) -> bool:
  """Whether `op` works along the only axis whose size is unknown."""
  if op.type in _ALONG_INPUT:
    axes = tensor_util.constant_value(op.inputs[_ALONG_INPUT[op.type]])
  elif op.type == "GatherV2" and "Shuffle" in op.inputs[1].op.type:
    axes = tensor_util.constant_value(op.inputs[2])
  else:
    axes = _ALONG.get(op.type)
  if axes is None:
    return False
  return dims.count(None) == 1 and any(dims[a] is None for a in np.ravel(axes))
