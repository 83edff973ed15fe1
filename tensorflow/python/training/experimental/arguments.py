"""Checks of arguments, with errors that name the argument and what it takes."""

import math
import numbers
from typing import Any


def positive_int(name: str, value: Any, otherwise: str = "") -> int:
  """Returns `value` as an int; `otherwise` names what else `name` takes."""
  is_int = isinstance(value, numbers.Integral) and not isinstance(value, bool)
  if not is_int or value < 1:
    raise ValueError(
      f"`{name}` must be an integer of at least 1{otherwise}, got {value!r}."
    )
  return int(value)


def number_above(name: str, value: Any, bound: float = 0) -> float:
  """Returns `value` as a float, if it is finite and greater than `bound`."""
  is_real = isinstance(value, numbers.Real) and not isinstance(value, bool)
  if not is_real or not bound < value < math.inf:
    raise ValueError(
      f"`{name}` must be a finite number above {bound}, got {value!r}."
    )
  return float(value)
