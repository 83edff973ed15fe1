"""Checks and unpacks what a user's `loss_fn` returns."""

from typing import Any, NamedTuple, Union

from tensorflow.python.ops import array_ops

from ..compat.type_aliases import Nest, Tensor
from ..gradients import weighting
from . import batches


class Result(NamedTuple):
  """The outputs of `loss_fn`, for a micro-batch or for the whole batch."""

  loss: Tensor
  weight: Any
  aux: Nest


def parse_result(
  returned: Any, size: Union[int, Tensor], has_aux: bool
) -> Result:
  """Checks and unpacks the return value of `loss_fn`."""
  aux: Nest = ()
  if has_aux:
    if not is_pair(returned):
      raise ValueError(
        "With `has_aux`, `loss_fn` must return (loss, aux) or "
        f"((loss, weight), aux), got {returned!r}."
      )
    returned, aux = returned[0], batches.convert_outputs(returned[1], "`aux`")
  loss, weight = returned if is_pair(returned) else (returned, size)
  if not is_scalar_loss(loss):
    raise ValueError(
      "`loss_fn` must return a scalar loss, or (loss, weight), got "
      f"{returned!r}. To return more, pass `has_aux=True`."
    )
  if loss.shape.ndims is None:
    loss = array_ops.reshape(loss, [])
  weight = weighting.validate_weight(size if weight is None else weight)
  return Result(loss, weight, aux)


def is_pair(value: object) -> bool:
  return isinstance(value, (tuple, list)) and len(value) == 2


def is_scalar_loss(loss: object) -> bool:
  is_float = isinstance(loss, Tensor) and loss.dtype.is_floating
  return is_float and loss.shape.is_compatible_with([])  # type: ignore[attr-defined]
