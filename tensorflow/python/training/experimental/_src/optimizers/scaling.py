"""Scales a loss, and unscales its gradients by that very factor."""

from typing import Any, Callable, NamedTuple, Optional, Tuple

from tensorflow.python.framework import dtypes, ops
from tensorflow.python.ops import math_ops

from ..compat import tf_graphs
from ..compat.type_aliases import (
  GradsAndVars,
  Loss,
  LossScalePolicy,
  MaybeGradAndVar,
  Tensor,
)
from ..gradients import gradient_ops
from ..utils import warn
from . import gradient_overrides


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

  scaled: GradsAndVars
  unscaled: Tuple[MaybeGradAndVar, ...]
  factor: Tensor

  def gave(self, pairs: GradsAndVars) -> bool:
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
    lambda x: x / math_ops.cast(factor, x.dtype), gradient_ops.upcast(gradient)
  )


def compute_scaled_gradients(
  compute_gradients: Callable[[Loss], GradsAndVars],
  loss: Loss,
  loss_scale: LossScalePolicy,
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
  if foreign and (callable(loss) or not tf_graphs.is_symbolic(used)):
    warn.once(
      f"{foreign}.compute_gradients is given a scaled loss. If it adds to the "
      "loss or the gradients, or clips them, the result is wrong: do that in "
      "the loss, or in `transform`."
    )
  elif foreign:
    holds_scale = gradient_overrides.unscale_before_nonlinear_ops(
      used, [g for g, _ in pairs], foreign, lambda x: unscale(x, factor)
    )
    if not all(holds_scale):
      mixed = tuple(
        (unscale(g, factor) if holds else g, v)
        for (g, v), holds in zip(pairs, holds_scale)
      )
      return ScaledGradients([], mixed, factor)
  unscaled = tuple((unscale(g, factor), v) for g, v in pairs)
  return ScaledGradients(pairs, unscaled, factor)
