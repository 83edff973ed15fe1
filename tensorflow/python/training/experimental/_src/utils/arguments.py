"""Checks of a user's arguments.

Each function returns the argument's value in its
plain Python form, or raises a ValueError that says what the argument takes.
"""

import math
import numbers
import re
from typing import Optional, TypeVar, cast

import numpy as np

T = TypeVar("T")


def check_positive_int(name: str, value: object, otherwise: str = "") -> int:
  """Returns `value` as an int, if it is an integer of at least 1.

  Args:
    name: The argument's name.
    value: The argument's value.
    otherwise: Words for the message on what else is allowed, as " or None".
  """
  is_bool = isinstance(value, bool)
  if is_bool or not isinstance(value, numbers.Integral) or value < 1:
    raise ValueError(
      f"`{name}` must be an integer of at least 1{otherwise}, got {value!r}."
    )
  return int(value)


def check_positive_number(name: str, value: object) -> float:
  """Returns `value` as a float, if it is finite and positive."""
  is_bool = isinstance(value, bool)
  if (
    is_bool
    or not isinstance(value, numbers.Real)
    or not 0 < cast(float, value) < math.inf
  ):
    raise ValueError(
      f"`{name}` must be a finite number above 0, got {value!r}."
    )
  return float(value)


def check_choice(name: str, value: object, *options: str) -> str:
  """Returns the option that `value` equals, ignoring upper and lower case."""
  by_lowercase = {option.lower(): option for option in options}
  if not isinstance(value, str) or value.lower() not in by_lowercase:
    listed = " or ".join(f'"{option}"' for option in options)
    raise ValueError(f"`{name}` must be {listed}, got {value!r}.")
  return by_lowercase[value.lower()]


def check_bool(name: str, value: object) -> bool:
  if not isinstance(value, (bool, np.bool_)):
    raise ValueError(f"`{name}` must be True or False, got {value!r}.")
  return bool(value)


def check_callable(name: str, value: T) -> T:
  """Returns `value`, if it is None or can be called."""
  if value is not None and not callable(value):
    raise ValueError(f"`{name}` must be a function or None, got {value!r}.")
  return value


def check_scope_name(value: Optional[str]) -> Optional[str]:
  """Returns `value`, if it is None or can name a scope."""
  pattern = r"[A-Za-z0-9.][\w.-]*(/[\w.-]+)*"
  is_name = isinstance(value, str) and re.fullmatch(pattern, value, re.ASCII)
  if value is not None and not is_name:
    raise ValueError(
      "`name` must be None or a scope name of letters, digits and `_.-/`, got "
      f"{value!r}."
    )
  return value
