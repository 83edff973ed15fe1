"""Gradient clipping by norm and by value, as transforms.

A transform maps (gradient, variable) pairs to pairs. These compute in float32
or wider, keep each gradient's type and sparseness, and pass None through.
"""

from typing import Any, Callable, Dict, Hashable, Iterable, List, Optional

from tensorflow.python.framework import dtypes, ops
from tensorflow.python.ops import array_ops, math_ops

from ._src.base import arguments, tf_compat
from ._src.gradients import gradient_ops, norms

Gradient = gradient_ops.Gradient
Transform = Callable[[Iterable[Any]], gradient_ops.Pairs]


def clip_by_global_norm(clip_norm: float) -> Transform:
  """Limits the norm of all gradients together, and keeps their direction.

  >>> a, b = tf.Variable(0.0), tf.Variable(0.0)
  >>> clip = hr.clip_by_global_norm(2.5)
  >>> pairs = clip([(tf.constant(3.0), a), (tf.constant(4.0), b)])
  >>> with tf.Session() as session:
  ...   print(*session.run([gradient for gradient, _ in pairs]))
  1.5 2.0

  Args:
    clip_norm: The largest Euclidean norm; a finite number above 0.

  Returns:
    A transform, for `AccumulatingOptimizer` or to call on pairs.
  """
  bound = arguments.number_above("clip_norm", clip_norm)
  return grouped_transform(
    "clip_by_global_norm",
    lambda variable: "all",
    lambda gradients, _: limit_norm(gradients, bound, None),
  )


def clip_by_norm(clip_norm: float) -> Transform:
  """Limits the norm of each variable's gradient.

  The shards of a partitioned variable count as one variable.

  >>> clip = hr.clip_by_norm(2.5)
  >>> [(clipped, _)] = clip([(tf.constant([3., 4.]), tf.Variable([0., 0.]))])
  >>> with tf.Session() as session:
  ...   session.run(clipped).tolist()
  [1.5, 2.0]

  Args:
    clip_norm: The largest Euclidean norm; a finite number above 0.

  Returns:
    A transform, for `AccumulatingOptimizer` or to call on pairs.
  """
  bound = arguments.number_above("clip_norm", clip_norm)
  return grouped_transform(
    "clip_by_norm",
    whole_variable,
    lambda gradients, _: limit_norm(gradients, bound, None),
  )


def clip_by_value(clip_value: float) -> Transform:
  """Limits each number of each gradient to [-clip_value, clip_value].

  NaN and Inf are kept, so that an overflow still skips the update.

  >>> clip = hr.clip_by_value(2.0)
  >>> [(clipped, _)] = clip([(tf.constant([1., -4.]), tf.Variable([0., 0.]))])
  >>> with tf.Session() as session:
  ...   session.run(clipped).tolist()
  [1.0, -2.0]

  Args:
    clip_value: The largest magnitude; a finite number above 0.

  Returns:
    A transform, for `AccumulatingOptimizer` or to call on pairs.
  """
  bound = arguments.number_above("clip_value", clip_value)

  def clamp(x: Any) -> Any:
    clamped = math_ops.maximum(math_ops.minimum(x, bound), -bound)
    return array_ops.where_v2(math_ops.is_finite(x), clamped, x)

  return grouped_transform(
    "clip_by_value",
    id,
    lambda gradients, _: [gradient_ops.map_values(clamp, g) for g in gradients],
  )


def grouped_transform(
  name: str,
  group_of: Callable[[Any], Optional[Hashable]],
  clip: Callable[[List[Gradient], List[Any]], List[Gradient]],
) -> Transform:
  """Makes a transform that clips groups of gradients.

  Args:
    name: The name scope of its ops.
    group_of: Maps a variable to its group's key, or to None to leave it out.
    clip: Maps one group's gradients and variables to new gradients. They come
      in one wide type, and sparse ones hold each row once.
  """

  def transform(grads_and_vars: Iterable[Any]) -> gradient_ops.Pairs:
    pairs = [(gradient, variable) for gradient, variable in grads_and_vars]
    groups: Dict[Hashable, List[int]] = {}
    for i, (gradient, variable) in enumerate(pairs):
      key = None if gradient is None else group_of(variable)
      if key is not None:
        groups.setdefault(key, []).append(i)
    with ops.name_scope(name):
      for members in groups.values():
        given = [_checked(*pairs[i]) for i in members]
        variables = [pairs[i][1] for i in members]
        clipped = clip(_merged_and_wide(given), variables)
        for i, old, new in zip(members, given, clipped):
          pairs[i] = (gradient_ops.cast(new, old.dtype), pairs[i][1])
    return pairs

  return transform


def whole_variable(variable: Any) -> Hashable:
  """A key that only the shards of one partitioned variable share."""
  info = tf_compat.slice_info(variable)
  return id(variable) if info is None else info.full_name


def limit_norm(
  gradients: List[Gradient], bound: Any, axes: norms.Axes
) -> List[Gradient]:
  """`norms.limit` for gradients, which may be sparse."""
  limited = norms.limit(
    [gradient_ops.values(g) for g in gradients], bound, axes
  )
  return [with_values(g, x) for g, x in zip(gradients, limited)]


def with_values(gradient: Gradient, values: tf_compat.Tensor) -> Gradient:
  return gradient_ops.map_values(lambda _: values, gradient)


def _checked(gradient: Gradient, variable: Any) -> Gradient:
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
  return [
    gradient_ops.merge_rows(gradient_ops.cast(g, dtype)) for g in gradients
  ]
