"""What the clipping transforms share: groups of gradients, and their norms."""

import inspect
from typing import Callable, Dict, Hashable, Iterable, List, Optional
import weakref

from tensorflow.python.framework import dtypes, ops

from ..compat import tf_variables
from ..compat.type_aliases import (
  GradAndVar,
  Gradient,
  GradsAndVars,
  MaybeGradAndVar,
  Scalar,
  Tensor,
  Transform,
  Variable,
)
from . import gradient_ops, norms

# The transforms that were made here.
_clips: "weakref.WeakSet[Transform]" = weakref.WeakSet()


def preserves_finiteness(transform: Transform) -> bool:
  """Whether it only ever makes numbers smaller, and so needs no second test."""
  return inspect.isfunction(transform) and transform in _clips


def make_group_transform(
  name: str,
  group_of: Callable[[Variable], Optional[Hashable]],
  clip: Callable[[List[Gradient], List[Variable]], List[Gradient]],
) -> Transform:
  """Makes a transform that clips groups of gradients.

  Args:
    name: The name scope of its ops.
    group_of: Maps a variable to its group's key, or to None to leave it out.
    clip: Maps one group's gradients and variables to new gradients. They come
      in one wide type, and sparse ones hold each row once.
  """

  def transform(grads_and_vars: Iterable[MaybeGradAndVar]) -> GradsAndVars:
    pairs = [(gradient, variable) for gradient, variable in grads_and_vars]
    groups: Dict[Hashable, Dict[int, GradAndVar]] = {}
    for i, (gradient, variable) in enumerate(pairs):
      key = None if gradient is None else group_of(variable)
      if gradient is not None and key is not None:
        groups.setdefault(key, {})[i] = (gradient, variable)
    with ops.name_scope(name):
      for members in groups.values():
        given = [_checked(*pair) for pair in members.values()]
        variables = [pairs[i][1] for i in members]
        clipped = clip(_merged_and_wide(given), variables)
        for i, old, new in zip(members, given, clipped):
          pairs[i] = (gradient_ops.cast(new, old.dtype), pairs[i][1])
    return pairs

  _clips.add(transform)
  return transform


def partition_key(variable: Variable) -> Hashable:
  """A key that only the shards of one partitioned variable share."""
  info = tf_variables.slice_info(variable)
  return id(variable) if info is None else info.full_name


def limit_norm(
  gradients: List[Gradient], bound: Scalar, axes: norms.Axes
) -> List[Gradient]:
  """`norms.limit` for gradients, which may be sparse."""
  limited = norms.limit(
    [gradient_ops.values(g) for g in gradients], bound, axes
  )
  return [with_values(g, x) for g, x in zip(gradients, limited)]


def with_values(gradient: Gradient, values: Tensor) -> Gradient:
  return gradient_ops.map_values(lambda _: values, gradient)


def _checked(gradient: Gradient, variable: Variable) -> Gradient:
  gradient = gradient_ops.map_values(ops.convert_to_tensor, gradient)
  if not gradient.dtype.is_floating:
    raise ValueError(
      f"Only real floating-point gradients can be clipped, but that of "
      f"{variable.name} is {gradient.dtype.name}. Leave this pair out."
    )
  return gradient


def _merged_and_wide(gradients: List[Gradient]) -> List[Gradient]:
  has_double = any(g.dtype == dtypes.float64 for g in gradients)
  dtype = dtypes.float64 if has_double else dtypes.float32
  wide = [gradient_ops.cast(gradient_ops.upcast(g), dtype) for g in gradients]
  return list(map(gradient_ops.merge_duplicate_rows, wide))
