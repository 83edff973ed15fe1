"""Multiplies a loss by the loss scale, and divides its gradients again.

A float16 loss rounds the scale, and another worker may change the scale between
two reads. So the gradients are divided by the factor that the loss really got.
"""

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
from ..graph import name_scopes
from ..utils import warn
from . import gradient_overrides


class ScaledLoss(NamedTuple):
  """A loss times `factor`, which is the scale as the loss's type rounded it."""

  loss: Tensor
  factor: Optional[Tensor]


class ScaledGradients(NamedTuple):
  """The gradients of a scaled loss, before and after they are unscaled.

  Attributes:
    scaled: The pairs as the backward pass gave them. The list is empty if some
      gradients had to be unscaled inside an override of `compute_gradients`.
    unscaled: The pairs with gradients divided by `factor`, in float32 or wider.
    factor: The number that the loss was multiplied by.
  """

  scaled: GradsAndVars
  unscaled: Tuple[MaybeGradAndVar, ...]
  factor: Tensor

  def matches(self, pairs: GradsAndVars) -> bool:
    """Whether `pairs` are exactly `unscaled`, so that `scaled` can stand in."""
    own_ids = [(id(g), id(v)) for g, v in self.unscaled]
    return bool(self.scaled) and own_ids == [(id(g), id(v)) for g, v in pairs]


def scale(loss: Tensor, loss_scale: Tensor) -> ScaledLoss:
  """Multiplies a loss by the scale, in the type of the loss."""
  loss = ops.convert_to_tensor(loss)
  factor = math_ops.cast(loss_scale, loss.dtype.base_dtype)
  # A window must not take a fixed scale for the batch's size.
  with ops.name_scope(name_scopes.PER_MICRO_BATCH):
    return ScaledLoss(loss * factor, math_ops.cast(factor, dtypes.float32))


def unscale(gradient: gradient_ops.G, factor: Tensor) -> gradient_ops.G:
  """Divides a gradient by `factor`, in float32 or wider; None stays None."""
  # This cannot be a product: the reciprocal of 2**127 is flushed to 0.
  with ops.name_scope(name_scopes.PER_MICRO_BATCH):
    return gradient_ops.map_values(
      lambda x: x / math_ops.cast(factor, x.dtype),
      gradient_ops.upcast(gradient),
    )


def compute_scaled_gradients(
  compute_gradients: Callable[[Loss], GradsAndVars],
  loss: Loss,
  loss_scale: LossScalePolicy,
  overriding_class: Optional[str] = None,
) -> ScaledGradients:
  """Differentiates the scaled loss.

  Args:
    compute_gradients: Maps a loss, as tensor or function, to its gradients.
    loss: A tensor, or a function that returns one.
    loss_scale: The policy. It is read once, since other workers may change the
      scale at any time.
    overriding_class: The name of a class in the stack with its own
      `compute_gradients`, which may do more than differentiate.
  """
  factor: Any = loss_scale()
  scaled_loss: Any = None

  def scale_loss(value: Tensor) -> Tensor:
    nonlocal factor, scaled_loss
    scaled_loss, factor = scale(value, factor)
    return scaled_loss

  if callable(loss):
    pairs = list(compute_gradients(lambda: scale_loss(loss())))
  else:
    pairs = list(compute_gradients(scale_loss(loss)))

  is_scaled = [True] * len(pairs)
  has_graph = not callable(loss) and tf_graphs.is_symbolic(scaled_loss)
  if overriding_class and has_graph:
    is_scaled = gradient_overrides.unscale_before_nonlinear_ops(
      scaled_loss,
      [gradient for gradient, _ in pairs],
      overriding_class,
      lambda x: unscale(x, factor),
    )
  elif overriding_class:
    warn.once(
      f"{overriding_class}.compute_gradients is given a scaled loss. That is "
      "right if it only differentiates. If it adds to the loss or the "
      "gradients, or clips them, the result is wrong: do that in the loss, or "
      "in `transform`."
    )
  unscaled = tuple(
    (unscale(gradient, factor) if has_scale else gradient, variable)
    for (gradient, variable), has_scale in zip(pairs, is_scaled)
  )
  return ScaledGradients(pairs if all(is_scaled) else [], unscaled, factor)
