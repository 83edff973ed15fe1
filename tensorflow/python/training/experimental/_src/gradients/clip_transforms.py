"""The machinery of the clipping transforms: groups of gradients, and norms.

A transform maps (gradient, variable) pairs to pairs. Each clipping transform
puts the gradients into groups, and clips every group by itself.

A Euclidean norm is computed as two factors: the largest magnitude, and the norm
of the values divided by that magnitude. No square is then larger than 1, so the
norm neither overflows nor underflows.
"""

import inspect
from typing import (
  Callable,
  Dict,
  Hashable,
  Iterable,
  List,
  Optional,
  Sequence,
  Tuple,
)
import weakref

import numpy as np
from tensorflow.python.framework import dtypes, ops
from tensorflow.python.ops import array_ops, math_ops, nn_ops

from ..compat import tf_compat, tf_variables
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
from ..graph import control_flow, ordering, placement
from . import gradient_ops

# The axes that a norm spans, or None for one norm of all values.
Axes = Optional[Sequence[int]]

# Above this norm, the squares that underflow in float32 are too small to count.
_SMALLEST_PLAIN_NORM = 1e-9

_clip_transforms: "weakref.WeakSet[Transform]" = weakref.WeakSet()
_global_norm_limits: "weakref.WeakKeyDictionary[Transform, float]" = (
  weakref.WeakKeyDictionary()
)


def preserves_finiteness(transform: Transform) -> bool:
  """Whether `transform` is one of the library's clips, which never overflow."""
  return inspect.isfunction(transform) and transform in _clip_transforms


def make_group_transform(
  name: str,
  group_key: Callable[[Variable], Optional[Hashable]],
  clip_group: Callable[[List[Gradient], List[Variable]], List[Gradient]],
) -> Transform:
  """Makes a transform that clips groups of gradients.

  Args:
    name: The name scope of the transform's ops.
    group_key: Maps a variable to its group's key, or to None to leave it out.
    clip_group: Maps one group's gradients and variables to new gradients. The
      gradients are all float32 or all float64, and a sparse gradient holds each
      row only once.
  """

  def transform(grads_and_vars: Iterable[MaybeGradAndVar]) -> GradsAndVars:
    pairs = [(gradient, variable) for gradient, variable in grads_and_vars]
    groups: Dict[Hashable, Dict[int, GradAndVar]] = {}
    for index, (gradient, variable) in enumerate(pairs):
      if gradient is not None:
        key = group_key(variable)
        if key is not None:
          groups.setdefault(key, {})[index] = (gradient, variable)
    with ops.name_scope(name):
      for group in groups.values():
        gradients = [_convert_gradient(*pair) for pair in group.values()]
        variables = [variable for _, variable in group.values()]
        clipped = clip_group(_upcast_and_merge_rows(gradients), variables)
        for index, old, new, v in zip(group, gradients, clipped, variables):
          pairs[index] = (gradient_ops.cast(new, old.dtype), v)
    return pairs

  _clip_transforms.add(transform)
  return transform


def make_global_norm_transform(max_norm: float) -> Transform:
  """Makes the transform that limits the norm of all gradients together."""
  transform = make_group_transform(
    "clip_by_global_norm",
    group_key=lambda variable: "all",
    clip_group=lambda gradients, _: limit_norm(gradients, max_norm, None),
  )
  _global_norm_limits[transform] = max_norm
  return transform


def find_global_norm_limit(transform: Transform) -> Optional[float]:
  """Returns the limit if `make_global_norm_transform` has made `transform`."""
  is_clip = preserves_finiteness(transform)
  return _global_norm_limits.get(transform) if is_clip else None


def make_clipping_divider(
  sums: Sequence[Gradient],
  norm: Tensor,
  total_weight: Optional[Tensor],
  max_norm: float,
) -> Callable[[Gradient], Gradient]:
  """Returns a function from a sum to its mean, clipped by the global norm.

  Unlike the transform, it does not need all the means in memory at once.

  Args:
    sums: All the sums, which are finite, of one type, and hold each row once.
    norm: Their global norm from a plain sum of squares, in float64. If that has
      overflowed or underflowed, the norm is computed again.
    total_weight: The divisor of the means, or None for 1.
    max_norm: The limit for the global norm of the means.
  """
  values = [gradient_ops.values(x) for x in sums]
  with ops.name_scope("clip_by_global_norm"):
    factors = control_flow.cond(
      math_ops.is_finite(norm) & (norm > _SMALLEST_PLAIN_NORM),
      lambda: tf_compat.stack([norm, np.float64(1)]),
      lambda: math_ops.cast(
        tf_compat.stack(norm_factors(values, None)), dtypes.float64
      ),
      large=True,
    )
    magnitude, relative_norm = factors[0], factors[1]
    one = array_ops.ones_like(magnitude)
    weight = one
    if total_weight is not None:
      weight = math_ops.cast(total_weight, dtypes.float64)
    is_too_large = magnitude / weight * relative_norm > max_norm
    divisor, factor = (
      math_ops.cast(array_ops.where_v2(is_too_large, *x), values[0].dtype)
      for x in [(magnitude, weight), (max_norm / relative_norm, one)]
    )
  return lambda total: gradient_ops.map_values(
    lambda x: x / divisor * factor, total
  )


def partition_key(variable: Variable) -> Hashable:
  """Returns a key that only the shards of one partitioned variable share."""
  slice_info = tf_variables.slice_info(variable)
  return id(variable) if slice_info is None else slice_info.full_name


def norm_factors(
  tensors: Sequence[Tensor], axes: Axes
) -> Tuple[Tensor, Tensor]:
  """Computes the norm of all `tensors` together, as two factors.

  Args:
    tensors: Tensors that are all float32, or all float64.
    axes: The axes that the norm spans, which are kept with length 1. With None
      the norm is one scalar.

  Returns:
    The largest magnitude, and the norm divided by that magnitude.
  """
  all_axes = gradient_ops.AllAxes()

  def max_abs_of(index: int) -> Tensor:
    x = tensors[index]
    reduced_axes = all_axes.of(x) if axes is None else axes
    with placement.on_device_of(x):
      return math_ops.reduce_max(
        math_ops.abs(x), reduced_axes, keepdims=axes is not None
      )

  maxima = ordering.build_in_groups(tensors, max_abs_of)
  max_abs = maxima[0]
  if len(maxima) > 1:
    max_abs = math_ops.reduce_max(tf_compat.stack(maxima), axis=0)
  # The floor keeps empty or all-zero tensors from being divided by zero.
  floor = gradient_ops.smallest_normal(tensors[0].dtype)
  max_abs = math_ops.maximum(max_abs, floor)

  def sum_squares_of(index: int) -> Tensor:
    with placement.on_device_of(tensors[index]):
      normalized = tensors[index] / max_abs
      if axes is None:
        return nn_ops.l2_loss(normalized)  # This is half of the sum.
      return math_ops.reduce_sum(math_ops.square(normalized), axes, True)

  total = math_ops.add_n(ordering.build_in_groups(tensors, sum_squares_of))
  return max_abs, math_ops.sqrt(2 * total if axes is None else total)


def limit_norm(
  gradients: List[Gradient], max_norm: Scalar, axes: Axes
) -> List[Gradient]:
  """Scales gradients down to a joint norm of `max_norm`, if theirs is larger.

  Otherwise no bit changes, so NaN and Inf are kept.
  """
  values = [gradient_ops.values(g) for g in gradients]
  max_abs, relative_norm = norm_factors(values, axes)
  is_too_large = max_abs * relative_norm > max_norm
  one = array_ops.ones_like(max_abs)
  # This takes two steps, because `max_norm` over the whole norm can underflow.
  divisor = array_ops.where_v2(is_too_large, max_abs, one)
  factor = array_ops.where_v2(is_too_large, max_norm / relative_norm, one)
  return [
    gradient_ops.map_values(lambda x: x / divisor * factor, g)
    for g in gradients
  ]


def _convert_gradient(gradient: Gradient, variable: Variable) -> Gradient:
  gradient = gradient_ops.map_values(ops.convert_to_tensor, gradient)
  if not gradient.dtype.is_floating:
    raise ValueError(
      f"Only real floating-point gradients can be clipped, but that of "
      f"{variable.name} is {gradient.dtype.name}. Leave this pair out."
    )
  return gradient


def _upcast_and_merge_rows(gradients: List[Gradient]) -> List[Gradient]:
  has_float64 = any(g.dtype == dtypes.float64 for g in gradients)
  dtype = dtypes.float64 if has_float64 else dtypes.float32
  upcast = [gradient_ops.cast(gradient_ops.upcast(g), dtype) for g in gradients]
  return list(map(gradient_ops.merge_duplicate_rows, upcast))
