"""Tells whether a restored window was filled with `weight` or without.

The two must not be mixed, and a checkpoint has no key for it. So without
`weight` a micro-batch counts as a trace more than 1, unlike any count.
"""

from typing import Set

import numpy as np
from tensorflow.python.eager import context
from tensorflow.python.framework import dtypes, ops
from tensorflow.python.ops import array_ops, math_ops

from ..compat.type_aliases import Tensor

UNIT = 1 + 2.0**-36
_NEAR_UNIT, _NEAR_COUNT = 2.0**-38, 2.0**-30


def is_marked(weight: Tensor, count: Tensor) -> Tensor:
  """Whether `weight` is that of `count` unweighted micro-batches, and not 0."""
  ratio = weight / math_ops.cast(count, dtypes.float64)
  return math_ops.abs(ratio - UNIT) < _NEAR_UNIT


def unmarked(weight: Tensor, count: Tensor, required: bool) -> Tensor:
  """The weight to divide by: NaN if `required` to be a count, and it is not."""
  count = math_ops.cast(count, dtypes.float64)
  is_count = math_ops.abs(weight - count) <= count * _NEAR_COUNT
  other = np.float64(np.nan) if required else weight
  return array_ops.where_v2(is_count, count, other)


def fits(weight: float, count: int, kinds: Set[bool]) -> bool:
  """The same two tests on the host; `kinds` has True for `weight`."""
  if kinds == {True}:
    return abs(weight - count * UNIT) >= count * _NEAR_UNIT
  return kinds != {False} or abs(weight - count) <= count * _NEAR_COUNT


def skip_cond_name() -> None:
  """Uses up the number that a `cond` would get.

  A v1 `cond`'s number is in the stored names of the variables made in it, so a
  train op must use up as many as it did when a checkpoint was written.
  """
  if not context.executing_eagerly():
    ops.get_default_graph().unique_name("cond")
