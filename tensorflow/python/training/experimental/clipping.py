"""Gradient clipping by norm and by value, as transforms.

A transform maps (gradient, variable) pairs to pairs. The transforms here
compute in float32 or wider, keep each gradient's type, keep a sparse gradient
sparse, and pass None through.
"""

from tensorflow.python.ops import array_ops, math_ops

from ._src.compat.type_aliases import Tensor, Transform
from ._src.gradients import clip_transforms, gradient_ops
from ._src.utils import arguments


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
  clip_norm = arguments.check_positive_number("clip_norm", clip_norm)
  return clip_transforms.make_global_norm_transform(clip_norm)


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
  clip_norm = arguments.check_positive_number("clip_norm", clip_norm)
  return clip_transforms.make_group_transform(
    "clip_by_norm",
    group_key=clip_transforms.partition_key,
    clip_group=lambda gradients, _: clip_transforms.limit_norm(
      gradients, clip_norm, None
    ),
  )


def clip_by_value(clip_value: float) -> Transform:
  """Limits each element of each gradient to [-clip_value, clip_value].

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
  clip_value = arguments.check_positive_number("clip_value", clip_value)

  def clamp(x: Tensor) -> Tensor:
    clamped = math_ops.maximum(math_ops.minimum(x, clip_value), -clip_value)
    return array_ops.where_v2(math_ops.is_finite(x), clamped, x)

  return clip_transforms.make_group_transform(
    "clip_by_value",
    group_key=id,
    clip_group=lambda gradients, _: [
      gradient_ops.map_values(clamp, g) for g in gradients
    ],
  )
