"""Scales a loss, and unscales its gradients by that very factor."""

from typing import Any, Callable, NamedTuple, Optional, Tuple

from tensorflow.python.framework import dtypes, ops
from tensorflow.python.ops import math_ops

from ..base.aliases import Loss, MaybePair, Pairs, Policy, Tensor
from ..gradients import gradient_ops


class ScaledLoss(NamedTuple):
  """A loss times `factor`: the scale, as the loss's type rounded it."""

  loss: Tensor
  factor: Optional[Tensor]


class ScaledGradients(NamedTuple):
  """The gradients of a scaled loss, in both forms, with the factor between.

  Attributes:
    scaled: As the backward pass gave them.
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
    return mine == theirs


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
) -> ScaledGradients:
  """Differentiates the scaled loss.

  Args:
    compute_gradients: Maps a loss, as tensor or function, to its gradients.
    loss: A tensor, or a function that returns one.
    loss_scale: It is read once, since others may move it at any time.
  """
  factor: Any = loss_scale()

  def scaled(value: Tensor) -> Tensor:
    nonlocal factor
    value, factor = scale(value, factor)
    return value

  pairs = list(
    compute_gradients(
      (lambda: scaled(loss())) if callable(loss) else scaled(loss)
    )
  )
  unscaled = tuple((unscale(g, factor), v) for g, v in pairs)
  return ScaledGradients(pairs, unscaled, factor)
