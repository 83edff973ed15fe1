"""Checks the (gradient, variable) pairs that a user hands in."""

from typing import Iterable, List

from tensorflow.python.framework import ops

from ..compat import tf_variables
from ..compat.type_aliases import GradAndVar, GradsAndVars, MaybeGradAndVar
from . import gradient_ops


def convert_pairs(grads_and_vars: Iterable[MaybeGradAndVar]) -> GradsAndVars:
  """Checks the pairs, and converts each dense gradient to a tensor.

  Raises:
    ValueError: If an item is no such pair, or if no pair has a gradient.
    TypeError: If a gradient cannot be converted.
  """
  pairs: GradsAndVars = []
  for pair in grads_and_vars:
    if not isinstance(pair, (tuple, list)) or len(pair) != 2:
      raise ValueError(
        f"`grads_and_vars` must hold (gradient, variable) pairs, got {pair!r}. "
        "Pass `zip(gradients, variables)`."
      )
    gradient, variable = pair[0], tf_variables.unwrap_variable(pair[1])
    if not hasattr(variable, "assign"):
      raise ValueError(
        "`grads_and_vars` must hold (gradient, variable) pairs, in that order, "
        f"and {variable!r} is not a variable. Pass `zip(gradients, variables)`."
      )
    if gradient is not None and not gradient_ops.is_sparse(gradient):
      dtype = variable.dtype.base_dtype
      try:
        gradient = ops.convert_to_tensor(gradient, dtype_hint=dtype)
      except TypeError as error:
        raise TypeError(
          "Gradient must be convertible to a Tensor or IndexedSlices, or be "
          f"None. That of {variable.name} is {gradient!r}."
        ) from error
    pairs.append((gradient, variable))
  if not pairs:
    raise ValueError(
      "No variables provided. `grads_and_vars` is empty. Pass a new "
      "`zip(gradients, variables)`, since one can be read only once."
    )
  if all(gradient is None for gradient, _ in pairs):
    raise ValueError(
      f"No gradients provided for any variable: {[v.name for _, v in pairs]}. "
      "Check that the loss depends on them, through ops that have gradients."
    )
  return pairs


def drop_missing(pairs: Iterable[MaybeGradAndVar]) -> List[GradAndVar]:
  """Returns the pairs whose gradient is not None."""
  return [(g, v) for g, v in pairs if g is not None]
