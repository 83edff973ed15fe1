"""Scales a loss, and unscales its gradients by that very factor."""

from typing import Any, Callable, NamedTuple, Optional, Set, Tuple

from tensorflow.python.framework import dtypes, ops
from tensorflow.python.ops import math_ops

from ..base import tf_compat, warn
from ..base.aliases import (
  Gradient,
  Loss,
  MaybePair,
  Operation,
  Pairs,
  Policy,
  Tensor,
)
from ..gradients import afterwork, gradient_ops


class ScaledLoss(NamedTuple):
  """A loss times `factor`: the scale, as the loss's type rounded it."""

  loss: Tensor
  factor: Optional[Tensor]


class ScaledGradients(NamedTuple):
  """The gradients of a scaled loss, in both forms, with the factor between.

  Attributes:
    scaled: As the backward pass gave them; empty if it has no such form.
    unscaled: Divided by `factor`, in float32 or wider.
    factor: What the loss was multiplied by.
  """

  scaled: Pairs
  unscaled: Tuple[MaybePair, ...]
  factor: Tensor

  def gave(self, pairs: Pairs) -> bool:
    """Whether `pairs` are `unscaled`, with nothing changed."""
    mine, theirs = (
      [(id(g), id(v)) for g, v in each] for each in (self.unscaled, pairs)
    )
    return bool(self.scaled) and mine == theirs


def scale(loss: Tensor, loss_scale: Tensor) -> ScaledLoss:
  loss = ops.convert_to_tensor(loss)
  factor = math_ops.cast(loss_scale, loss.dtype.base_dtype)
  return ScaledLoss(loss * factor, math_ops.cast(factor, dtypes.float32))


def unscale(gradient: gradient_ops.G, factor: Tensor) -> gradient_ops.G:
  """Divides a gradient by `factor`, in float32 or wider; None stays None."""
  # Not a product with the reciprocal, which is flushed to 0 for 2**127.
  return gradient_ops.map_values(
    lambda x: x / math_ops.cast(factor, x.dtype), gradient_ops.widen(gradient)
  )


def differentiate(
  compute_gradients: Callable[[Loss], Pairs],
  loss: Loss,
  loss_scale: Policy,
  foreign: Optional[str] = None,
) -> ScaledGradients:
  """Differentiates the scaled loss.

  Args:
    compute_gradients: Maps a loss, as tensor or function, to its gradients.
    loss: A tensor, or a function that returns one.
    loss_scale: It is read once, since others may move it at any time.
    foreign: The name of a class with a `compute_gradients` of its own, which
      may do more than differentiate.
  """
  factor: Any = loss_scale()
  used: Any = None

  def scaled(value: Tensor) -> Tensor:
    nonlocal factor, used
    used, factor = scale(value, factor)
    return used

  pairs = list(
    compute_gradients(
      (lambda: scaled(loss())) if callable(loss) else scaled(loss)
    )
  )
  done: Set[Operation] = set()
  if foreign and (callable(loss) or not tf_compat.is_symbolic(used)):
    warn.once(
      f"{foreign}.compute_gradients is given a scaled loss. If it adds to the "
      "loss or the gradients, or clips them, the result is wrong: do that in "
      "the loss, or in `transform`."
    )
  elif foreign:
    done = _unscale_early(used, pairs, factor, foreign)
  unscaled = tuple(
    (g, v) if _made_by(g, done) else (unscale(g, factor), v) for g, v in pairs
  )
  return ScaledGradients([] if done else pairs, unscaled, factor)


def _made_by(gradient: Optional[Gradient], makers: Set[Operation]) -> bool:
  if gradient is None or not makers:
    return False
  return gradient_ops.values(gradient).op in makers


def _unscale_early(
  loss: Tensor, pairs: Pairs, factor: Tensor, foreign: str
) -> Set[Operation]:
  """Has work that does not commute with a scale see unscaled gradients.

  Other work, such as an all-reduce in float16, is better off with scaled ones.

  Returns:
    The ops whose results are unscaled now.
  """
  scaled = afterwork.reached([loss.op.inputs[1]], lambda op: True)

  def breaks(op: Operation) -> bool:
    tests = afterwork.is_curved, afterwork.is_offset
    return any(test(op, scaled.__contains__) for test in tests)

  before = afterwork.reached([loss], lambda op: not afterwork.is_backward(op))
  if any(map(breaks, before)):
    raise ValueError(
      f"{foreign}.compute_gradients changes the loss, which is scaled by then. "
      "Make that change before the loss is given to the optimizer."
    )
  work = afterwork.leading_to(g for g, _ in pairs)
  if not any(map(breaks, work & scaled)):
    return set()
  for op in sorted(work, key=tf_compat.op_id):
    for i, x in enumerate(op.inputs):
      if x.dtype.is_floating and x.op in scaled and afterwork.is_backward(x.op):
        tf_compat.replace_input(
          op, i, gradient_ops.cast(unscale(x, factor), x.dtype)
        )
  return work
