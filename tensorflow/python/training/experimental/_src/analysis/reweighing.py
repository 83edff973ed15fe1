"""Rewrites a micro-batch's loss, so that its mean is the whole batch's loss.

Let a micro-batch hold the share `s` of the examples. A mean over examples needs
no change: times `s`, it adds up to the batch's. A sum must be divided by `s`,
and a mean over tokens by the whole batch's tokens and not by its own.

The last few ops of a loss, those after the batch axis is gone, tell which is
which. `Reader` reads them once, in a trace with a batch size of None, and gives
a `Rewrite`, which builds them anew in each trace that runs.
"""

from typing import Callable, List, NamedTuple, Optional, Sequence, Set

from tensorflow.python.framework import dtypes, tensor_util
from tensorflow.python.ops import array_ops, math_ops

from ..compat import tf_tracing
from ..compat.type_aliases import Operation, Tensor
from . import mixing
from .dependence import On, axes_of_shape

_SUMS = ("Sum", "L2Loss")
_QUOTIENTS = ("RealDiv", "DivNoNan")
_LINEAR = (
  "Add",
  "AddN",
  "AddV2",
  "Cast",
  "CheckNumerics",
  "ConcatV2",
  "EnsureShape",
  "ExpandDims",
  "Identity",
  "Mean",
  "Neg",
  "Pack",
  "Reshape",
  "Squeeze",
  "StopGradient",
  "StridedSlice",
  "Sub",
  "Sum",
)
_OPAQUE = (
  "EagerPyFunc",
  "IdentityN",
  "If",
  "PartitionedCall",
  "PyFunc",
  "StatefulPartitionedCall",
  "StatelessIf",
  "StatelessWhile",
  "While",
)


class Whole(NamedTuple):
  """What a micro-batch is told of its batch, in float64.

  Attributes:
    share: Its part of the examples.
    counts: The value of each `Count` for the whole batch.
  """

  share: Tensor
  counts: Sequence[Tensor]


class Count(NamedTuple):
  """A sum or a mean over examples that must be known before any gradient."""

  tensor: Tensor
  is_mean: bool = False


# None leaves a tensor as it is.
Rewrite = Optional[Callable[[Tensor, Whole], Tensor]]


class MixingError(ValueError):
  """The loss of a batch does not follow from those of its parts."""

  ag_pass_through = True  # Or AutoGraph would raise a `StagingError` instead.


def _mixed(op: Operation) -> MixingError:
  return MixingError(
    f"The loss mixes examples, at the op `{op.name}` ({op.type}), so "
    "micro-batches would train other weights than the whole batch. Make it a "
    "mean or a sum of per-example losses, and divide by counts only after the "
    "sum; or keep the batch whole and save memory by recomputation."
  )


def apply(rewrite: Rewrite, tensor: Tensor, whole: Whole) -> Tensor:
  return tensor if rewrite is None else rewrite(tensor, whole)


class Reader:
  """Finds the rewrites for one trace.

  Attributes:
    counts: What they need to know of the whole batch.
    unread: The ops that hide a part of a loss, which is taken for a mean.
  """

  def __init__(self, finder: mixing.Finder) -> None:
    self._finder, self._on = finder, finder.on
    self._rewritten: Set[str] = set()
    self.counts: List[Count] = []
    self.unread: List[Operation] = []

  def read(self, loss: Tensor) -> Rewrite:
    """To a value whose mean over micro-batches is the batch's `loss`.

    Raises:
      MixingError: If there is none.
    """
    return self._or_no_counts(self._as_mean, loss)

  def read_whole(self, value: Tensor) -> Rewrite:
    """To the batch's `value`, which is the same in each micro-batch."""
    return self._or_no_counts(self._as_whole, value)

  def note_replaced(self, loss: Tensor) -> None:
    """Says that whatever uses `loss` will get its rewritten form."""
    self._rewritten.add(loss.name)

  def read_summed(self, losses: Tensor) -> Rewrite:
    """The rewrite for per-example losses that will be added up."""
    self._check_apart(losses)
    return _per_share(1)

  def count(self, tensor: Tensor, is_mean: bool = False) -> int:
    """Asks for a count, and returns its index."""
    if self._on.of(tensor) & (On.WEIGHTS | On.CHANCE | On.RANDOM_SELECTION):
      raise _mixed(tensor.op)
    self.counts.append(Count(tensor, is_mean))
    return len(self.counts) - 1

  def _or_no_counts(
    self, read: Callable[[Tensor], Rewrite], x: Tensor
  ) -> Rewrite:
    known = len(self.counts)
    try:
      return read(x)
    except MixingError:
      del self.counts[known:]
      raise

  def _as_mean(self, x: Tensor) -> Rewrite:
    op, on = x.op, self._on.of(x)
    if not on & On.BATCH or x.name in self._rewritten:
      return None
    if op.type in _OPAQUE or x.shape.ndims is None:
      self.unread.append(op)
      return None
    if _pools(op):
      self._check_apart(op.inputs[0])
      if op.type in _SUMS:
        return _per_share(1)
      return self._mean_of_selection(op) if on & On.SELECTION else None
    if not x.shape.is_fully_defined():
      raise _mixed(op)
    if not on & (On.VALUES | On.WEIGHTS):
      return self._as_whole(x)
    summed = _integer_sum(x)
    if summed is not None:  # Divided as an integer, it would be rounded.
      self._check_apart(summed.inputs[0])
      return _per_share(1)
    if op.type in ("Select", "SelectV2"):
      test, *branches = op.inputs
      return _rebuilt(op, [self._as_whole(test), *map(self._as_mean, branches)])
    if op.type in _LINEAR:
      return _rebuilt(op, [self._as_mean(each) for each in op.inputs])
    if op.type not in ("Mul", *_QUOTIENTS):
      raise _mixed(op)
    ranks = [
      (self._on.varies(t), *(bool(self._on.of(t) & f) for f in _LEADING))
      for t in op.inputs
    ]
    lead = int(op.type == "Mul" and ranks[1] > ranks[0])
    return _rebuilt(
      op,
      [
        self._as_mean(t) if i == lead else self._as_whole(t)
        for i, t in enumerate(op.inputs)
      ],
    )

  def _as_whole(self, x: Tensor) -> Rewrite:
    op, on = x.op, self._on.of(x)
    if not on & On.BATCH:
      return None
    degree = self._degree(x)
    if degree is not None and not on & On.SELECTION:
      return _per_share(degree)
    if degree == 1 or (_pools(op) and op.type in _SUMS):
      return _counted(self.count(x))
    if _pools(op) and not on & On.SELECTION:
      return _counted(self.count(x, is_mean=True))
    is_known = x.shape.is_fully_defined() and x.name not in self._rewritten
    if not is_known or op.type in _OPAQUE or len(op.outputs) > 1:
      raise _mixed(op)
    return _rebuilt(op, [self._as_whole(each) for each in op.inputs])

  def _degree(self, x: Tensor) -> Optional[int]:
    """`d`, if `x` is a constant times the batch size to the power of `d`."""
    op, on = x.op, self._on.of(x)
    if not on & On.BATCH:
      return 0
    if on & On.VALUES:
      return None
    if op.type == "Size":
      return 1
    if op.type in ("Prod", "StridedSlice", "Unpack"):
      axes = axes_of_shape(x if op.type != "Prod" else op.inputs[0])
      return None if axes is None else int(0 in axes)
    degrees = [self._degree(each) for each in op.inputs]
    known = [d for d in degrees if d is not None]
    if len(known) < len(degrees):
      return None
    if op.type in ("Cast", "Identity", "Mul", "Pack"):
      return sum(known)
    if op.type == "Maximum":  # A guard against an empty batch.
      bounds = [tensor_util.constant_value(each) for each in op.inputs]
      is_guard = any(b is not None and (b <= 1).all() for b in bounds)
      return max(known) if is_guard else None
    return known[0] - known[1] if op.type in _QUOTIENTS else None

  def _mean_of_selection(self, op: Operation) -> Rewrite:
    index = self.count(array_ops.size(op.inputs[0], out_type=dtypes.int64))

    def rewrite(mean: Tensor, whole: Whole) -> Tensor:
      values, axes = _checked(mean, op.type).inputs
      total = math_ops.reduce_sum(values, axes, mean.op.get_attr("keep_dims"))
      size = math_ops.cast(array_ops.size(total), dtypes.float64)
      factor = math_ops.div_no_nan(size, whole.counts[index] * whole.share)
      return total * math_ops.cast(factor, total.dtype)

    return rewrite

  def _check_apart(self, values: Tensor) -> None:
    op = self._finder.meeting(values)
    if op is not None:
      raise _mixed(op)


# Of two factors, the one with the first of these stays the micro-batch's own.
_LEADING = (On.WEIGHTS, On.CHANCE, On.VALUES)


def _pools(op: Operation) -> bool:
  """Whether `op` sums or averages the batch axis away."""
  return (
    op.type in ("Mean", *_SUMS)
    and op.outputs[0].shape.is_fully_defined()
    and not op.inputs[0].shape.is_fully_defined()
  )


def _integer_sum(x: Tensor) -> Optional[Operation]:
  """The sum of integers over the batch, if `x` is that as a float."""
  if x.op.type != "Cast" or not x.dtype.is_floating:
    return None
  while x.op.type in ("Cast", "Identity") and x.op.inputs[0].dtype.is_integer:
    x = x.op.inputs[0]
  return x.op if x.op.type == "Sum" and _pools(x.op) else None


def _per_share(degree: int) -> Rewrite:
  def rewrite(x: Tensor, whole: Whole) -> Tensor:
    factor = whole.share**-degree
    if x.dtype.is_floating:
      return x * math_ops.cast(factor, x.dtype)
    wide = math_ops.cast(x, dtypes.float64) * factor
    return math_ops.cast(math_ops.round(wide), x.dtype)

  return rewrite if degree else None


def _counted(index: int) -> Rewrite:
  return lambda x, whole: math_ops.cast(whole.counts[index], x.dtype)


def _rebuilt(op: Operation, inputs: Sequence[Rewrite]) -> Rewrite:
  def rewrite(x: Tensor, whole: Whole) -> Tensor:
    twin = _checked(x, op.type)
    new = [apply(each, t, whole) for each, t in zip(inputs, twin.inputs)]
    return tf_tracing.rebuild_op(twin, new)

  return rewrite if any(inputs) else None


def _checked(x: Tensor, op_type: str) -> Operation:
  if x.op.type != op_type:
    raise differs_error(f"`{x.op.name}` is no {op_type}")
  return x.op


def differs_error(what: str) -> ValueError:
  return ValueError(
    f"The step is built differently from one trace to the next: {what}. It must"
    " not branch in Python on the batch size, or on how often it was called. "
    "`keras.ops.shape` does so where it can give an int: use `tf.shape`."
  )
