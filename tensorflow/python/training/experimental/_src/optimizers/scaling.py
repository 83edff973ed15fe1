"""Scales a loss, and unscales its gradients by that very factor."""

from typing import Any, Callable, Tuple

from tensorflow.python.framework import dtypes, ops
from tensorflow.python.ops import math_ops

from ..base import tf_compat
from ..gradients import gradient_ops


def scale(loss: Any, loss_scale: tf_compat.Tensor) -> Tuple[Any, Any]:
  """Returns the scaled loss, and the factor as the loss's type rounded it."""
  loss = ops.convert_to_tensor(loss)
  factor = math_ops.cast(loss_scale, loss.dtype.base_dtype)
  return loss * factor, math_ops.cast(factor, dtypes.float32)


def unscale(gradient: gradient_ops.Gradient, factor: Any) -> Any:
  """Divides a gradient by `factor`, in float32 or wider; None stays None."""
  # Not a product with the reciprocal, which is flushed to 0 for 2**127.
  return gradient_ops.map_values(
    lambda x: x / math_ops.cast(factor, x.dtype), gradient_ops.widen(gradient)
  )


def differentiate(
  compute_gradients: Callable[[Any], gradient_ops.Pairs],
  loss: Any,
  loss_scale: Callable[[], tf_compat.Tensor],
) -> Tuple[gradient_ops.Pairs, tf_compat.Tensor]:
  """Returns the gradients of the scaled loss, and the factor that they hold.

  Args:
    compute_gradients: Maps a loss, as tensor or function, to its gradients.
    loss: A tensor, or a function that returns one.
    loss_scale: It is read once, since others may move it at any time.
  """
  factor = loss_scale()

  def scaled(value: Any) -> tf_compat.Tensor:
    nonlocal factor
    value, factor = scale(value, factor)
    return value

  pairs = compute_gradients(
    (lambda: scaled(loss())) if callable(loss) else scaled(loss)
  )
  return list(pairs), factor
