"""What the ops behind a loss show, and no run on a sample can."""

from typing import List, NamedTuple, Optional, Sequence, Set

import numpy as np
from tensorflow.python.framework import dtypes, tensor_util

from ...compat import tf_graphs
from ...compat.type_aliases import DType, Operation, Tensor
from ...graph import traversal
from .. import samples
from . import freeze_random_ops, graph_clone, mixing
from .dependence import Dependence, On

_QUOTIENTS = ("Div", "DivNoNan", "RealDiv")
_LINEAR = ("Add", "AddN", "AddV2", "Cast", "Identity", "Neg", "Reshape", "Sub")
_MOVING = ("GatherV2", "ReverseV2", "Roll", "StridedSlice")
# The most that rounding is taken to change a gradient by.
_TOLERANCES = (
  (dtypes.bfloat16, 5e-2),
  (dtypes.float16, 1e-2),
  (dtypes.float32, 1e-4),
  (dtypes.float64, 1e-9),
)


class Count(NamedTuple):
  """A number that the batch's data give, and that the loss may divide by.

  Attributes:
    tensor: The number or, if `is_size`, a tensor with that many items.
    is_size: See above.
  """

  tensor: Tensor
  is_size: bool

  def __str__(self) -> str:
    name = f"<the tensor {self.tensor.name}>"
    return f"tf.size({name})" if self.is_size else name


class Structure:
  """The graph behind a loss and its gradients.

  Attributes:
    counts: Those that can be fetched.
    hidden: The ops that may hold others: a `cond`, a loop or a function.
    by_chance: Those that may mix examples for other random numbers than the
      constants of the check, as mixup does.
    is_half: Whether the batch passes through a type of 16 bits.
    tolerance: For the narrowest type that the batch passes through.
  """

  def __init__(
    self, twin: graph_clone.GraphClone, loss: Tensor, sample: samples.Sample
  ) -> None:
    size = sample.size if sample.is_fixed else None
    self._on = Dependence(loss.graph, sample.arrays, size)
    self._finder = mixing.Finder(self._on)
    self._size = sample.size
    self._run = set(twin.ops)
    self._fed = {x.name for x in (*sample.arrays, *sample.other_feeds)}
    self._maybe_dead = _maybe_dead(twin.ops)
    self.counts: List[Count] = []
    self.hidden: List[Operation] = []
    self.by_chance: List[Operation] = []
    for x in self.behind([loss], floats_only=False):
      if self._on.of(x) & On.CHANCE and self._may_move_rows(x):
        self.by_chance.append(x.op)
      count = self._count(x)
      if count is not None and self.can_fetch(count.tensor):
        self.counts.append(count)
      elif count is not None or self._may_divide_inside(x, twin.functions):
        self.hidden.append(x.op)
    types: Set[DType] = {
      x.dtype.base_dtype
      for op in twin.ops
      for x in op.inputs
      if self._on.varies(x) and self._on.of(x) & On.WEIGHTS
    }
    types.add(loss.dtype.base_dtype)
    self.is_half = not types.isdisjoint([dtypes.bfloat16, dtypes.float16])
    self.tolerance = max(value for t, value in _TOLERANCES if t in types)

  def can_fetch(self, x: Tensor) -> bool:
    return x.name in self._fed or x.op not in self._maybe_dead

  def inputs(self, x: Tensor) -> List[Tensor]:
    """Those of its op's inputs that the batch or chance changes."""
    if x.name in self._fed:
      return []
    return [
      t
      for t in x.op.inputs
      if (t.op in self._run or t.name in self._fed)
      and self._on.of(t) & (On.BATCH | On.CHANCE)
    ]

  def behind(
    self, roots: Sequence[Tensor], floats_only: bool = True
  ) -> List[Tensor]:
    """`roots`, and the `inputs` that lead to them."""
    found = list(roots)
    seen = {x.name for x in found}
    for x in found:
      for t in self.inputs(x):
        if t.name not in seen and (t.dtype.is_floating or not floats_only):
          seen.add(t.name)
          found.append(t)
    return found

  def unlike(self, x: Tensor, kind: str) -> Optional[Operation]:
    """An op that keeps `x` from reading as a "mean" or a "sum" of examples."""
    op = x.op
    if not self._on.varies(x):
      is_penalty = self._on.of(x) & On.WEIGHTS
      return op if is_penalty and kind == "sum" else None
    if op.type in ("Mean", "Sum", "L2Loss") and not x.shape.ndims:
      if op.inputs[0].shape.num_elements() != 1:
        is_apart = self._finder.meeting(op.inputs[0]) is None
        return (
          None if is_apart and (op.type == "Mean") == (kind == "mean") else op
        )
    parts = list(op.inputs[:1] if op.type in ("Mean", "Sum") else op.inputs)
    if op.type in _QUOTIENTS:
      parts = parts[:1]
      if (
        self._on.varies(op.inputs[1]) and self._on.of(op.inputs[1]) & On.WEIGHTS
      ):
        return op
      if self._counts_examples(op.inputs[1]):
        return op if kind == "sum" else self.unlike(parts[0], "sum")
    elif op.type == "Mul":
      parts = list(filter(self._on.varies, parts))
    elif op.type not in (*_LINEAR, "Mean", "Sum"):
      return op
    found = (self.unlike(t, kind) for t in parts if t.dtype.is_floating)
    return next(filter(None, found), None)

  def _may_move_rows(self, x: Tensor) -> bool:
    op = x.op
    if tf_graphs.is_if(op) and self._on.of(op.inputs[0]) & On.CHANCE:
      inner = (
        y for b in tf_graphs.branch_graphs(op) for y in b.get_operations()
      )
      return any(
        y.type in _MOVING and y.outputs[0].dtype.is_floating for y in inner
      )
    return op.type in _MOVING and self._on.varies(x) and self._finder.mixes(x)

  def _counts_examples(self, divisor: Tensor) -> bool:
    known = tensor_util.constant_value(divisor)
    if known is not None:
      return bool(np.all(known % self._size == 0))
    # A static shape makes `tf.losses` count a constant's items.
    return self._on.varies(divisor) or divisor.op.type == "Sum"

  def _count(self, x: Tensor) -> Optional[Count]:
    op, on = x.op, self._on.of(x)
    if op.type in ("Mean", "Shape", "Size") and on & On.SELECTION:
      if x.shape.ndims == 0 if op.type == "Mean" else _becomes_a_float(x):
        return Count(op.inputs[0], True)
    is_sum = op.type in ("Mean", "Sum") or op.type.endswith("Bincount")
    is_data = on & (On.VALUES | On.CHANCE) and not on & On.WEIGHTS
    if is_sum and is_data and (x.shape.ndims == 0 or self._finder.pools(x)):
      return Count(x, False)
    return None

  def _may_divide_inside(
    self, x: Tensor, functions: freeze_random_ops.Functions
  ) -> bool:
    if x.shape.ndims or not x.dtype.is_floating or not self._on.varies(x):
      return False
    _, *inner = traversal.nodes_with_callees([x.op.node_def], functions)
    return any(node.op in (*_QUOTIENTS, "Where") for node in inner)


def _becomes_a_float(size: Tensor) -> bool:
  """Whether a size is used as a number, and not only to shape tensors."""
  return any(
    x.dtype.is_floating or _becomes_a_float(x)
    for op in size.consumers()
    if op.type
    in ("Cast", "Identity", "Maximum", "Prod", "StridedSlice", "Unpack")
    and op.inputs[0] is size
    for x in op.outputs
  )


def _maybe_dead(each: Sequence[Operation]) -> Set[Operation]:
  """Those that stand in a v1 loop, or in a branch that may not be taken."""
  found: Set[Operation] = set()
  for op in each:
    scope, kind = tf_graphs.control_flow_context(op), op.type.replace("Ref", "")
    if kind == "Exit" and scope is not None:
      scope = scope.outer_context
    is_after = kind not in ("Exit", "Merge") and any(
      x in found for x in (*(t.op for t in op.inputs), *op.control_inputs)
    )
    if scope is not None or kind in ("Enter", "Switch") or is_after:
      found.add(op)
  return found
