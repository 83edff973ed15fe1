"""Batch normalization whose moving statistics are updated once per window.

A window is the micro-batches that add up to one update of the weights. The
stock layer would move its statistics once for each of those micro-batches.
"""

import functools
import numbers
from typing import List, Optional, Sequence, Tuple, Union

import numpy as np
from tensorflow.python.framework import dtypes, ops, tensor_util
from tensorflow.python.ops import array_ops, init_ops, math_ops, variable_scope
from tensorflow.python.training import optimizer as optimizer_lib

from ._src.accumulation import graph_state, layer_statistics
from ._src.compat import tf_compat, tf_graphs, tf_variables
from ._src.compat.type_aliases import MaybeOp, Tensor, Variable
from ._src.gradients import gradient_ops, moments
from ._src.graph import control_deps, name_scopes
from ._src.utils import arguments


@tf_compat.no_autograph
def batch_normalization(
  inputs: Tensor,
  optimizer: Optional[optimizer_lib.Optimizer],
  *,
  training: Union[bool, Tensor],
  axis: int = -1,
  momentum: float = 0.99,
  epsilon: float = 1e-3,
  center: bool = True,
  scale: bool = True,
  trainable: bool = True,
  name: Optional[str] = None,
  reuse: object = None,
) -> Tensor:
  """Like `tf.layers.batch_normalization`, updating statistics once per window.

  A window is the micro-batches that add up to one update. Each applied update
  blends the whole window's mean and variance into the moving statistics. Each
  micro-batch is still normalized by its own statistics, so the
  gradients are not those of the large batch.

  >>> sgd = tf.train.GradientDescentOptimizer(0.1)
  >>> opt = hr.AccumulatingOptimizer(sgd, steps=2)
  >>> x = tf.placeholder(tf.float32, [None, 1])
  >>> y = hr.batch_normalization(x, opt, training=True, momentum=0.5)
  >>> train_op = opt.minimize(tf.reduce_mean(y * y))
  >>> with tf.Session() as session:
  ...   session.run(tf.global_variables_initializer())
  ...   session.run(train_op, {x: [[0], [0]]})
  ...   session.run(train_op, {x: [[2], [2]]})
  ...   print(session.run(tf.global_variables(".*moving_mean")[0]))
  [0.5]

  Args:
    inputs: A floating tensor of known rank, at least 2.
    optimizer: The `AccumulatingOptimizer` that will train this layer, or a
      wrapper around it. It may be None if `training` or `trainable` is False.
    training: A bool or a scalar bool tensor: whether to use batch statistics.
    axis: The axis of the channels.
    momentum: The share of the moving statistics that an update keeps.
    epsilon: A small number that is added to the variance.
    center: Whether to add `beta`.
    scale: Whether to multiply by `gamma`.
    trainable: If False, `gamma` and `beta` are frozen, and the moving
      statistics are not updated.
    name: The variable scope.
    reuse: Whether to share the variables of an earlier layer of this name.

  Returns:
    A tensor of the type and shape of `inputs`.
  """
  inputs = ops.convert_to_tensor(inputs)
  shape = _statistics_shape(inputs, axis)
  training = _check_training(training)
  epsilon = arguments.check_positive_number("epsilon", epsilon)
  if not isinstance(momentum, numbers.Real) or not 0 <= momentum <= 1:
    raise ValueError(
      f"`momentum` must be a number in [0, 1], got {momentum!r}."
    )
  updates_statistics = trainable and training is not False
  registry = _find_registry(optimizer) if updates_statistics else None
  x = gradient_ops.upcast(inputs)

  default_name = "batch_normalization"
  with variable_scope.variable_scope(
    name or (default_name if reuse else None), default_name, reuse=reuse
  ) as scope:
    scope.set_partitioner(None)

    def make_variable(key: str, value: int, is_trainable: bool) -> Variable:
      return variable_scope.get_variable(
        key,
        [shape[axis]],
        x.dtype.base_dtype,
        init_ops.constant_initializer(value),
        trainable=is_trainable,
      )

    gamma = make_variable("gamma", 1, trainable) if scale else None
    beta = make_variable("beta", 0, trainable) if center else None
    moving_statistics = (
      make_variable("moving_mean", 0, False),
      make_variable("moving_variance", 1, False),
    )
    with ops.name_scope(name_scopes.PER_MICRO_BATCH):
      mean, variance = (array_ops.reshape(v, shape) for v in moving_statistics)
      if training is not False:
        batch_mean, batch_variance, sums = _compute_moments(x, axis)
        mean = _select(training, batch_mean, mean)
        variance = _select(training, batch_variance, variance)
        if registry is not None:
          sums = _select(training, sums, array_ops.zeros_like(sums))
          update_fn = functools.partial(
            _update_statistics, moving_statistics, momentum
          )
          weights = [w for w in (gamma, beta) if w is not None]
          statistic = layer_statistics.Statistic(
            moving_statistics[0], sums, update_fn, weights
          )
          registry.register(statistic, batch_mean.op)

      factor = math_ops.rsqrt(variance + epsilon)
      if gamma is not None:
        factor *= array_ops.reshape(gamma, shape)
      y = (x - mean) * factor
      if beta is not None:
        y += array_ops.reshape(beta, shape)
      return math_ops.cast(y, inputs.dtype.base_dtype)


def _compute_moments(x: Tensor, axis: int) -> Tuple[Tensor, Tensor, Tensor]:
  """Returns the mean, the variance, and the sums from `moments.to_sums`."""
  axes = [i for i in range(x.shape.ndims) if i != axis % x.shape.ndims]
  # The count is float64: TensorFlow 1.15 has no int64 `reduce_prod` on a GPU.
  sizes = math_ops.cast(array_ops.shape(x, out_type=dtypes.int64), "float64")
  count = math_ops.reduce_prod(array_ops.gather(sizes, axes))
  divisor = math_ops.cast(math_ops.maximum(count, 1), x.dtype.base_dtype)

  def average(values: Tensor) -> Tensor:
    return math_ops.reduce_sum(values, axes, keepdims=True) / divisor

  mean = average(x)
  centered = x - array_ops.stop_gradient(mean)
  variance = average(math_ops.square(centered))
  sums = moments.to_sums(
    count,
    array_ops.reshape(mean, [-1]),
    array_ops.reshape(variance, [-1]),
    mean_error=array_ops.reshape(average(centered), [-1]),
  )
  sums.set_shape([3, x.shape[axis]])
  return mean, variance, array_ops.stop_gradient(sums)


def _update_statistics(
  moving_statistics: Sequence[Variable], momentum: float, sums: Tensor
) -> MaybeOp:
  """Returns an op that moves the mean and the variance towards the window's.

  The op changes nothing if the window had no input in training mode.
  """
  count, mean, variance = moments.from_sums(sums)
  updates = []
  for variable, target in zip(moving_statistics, (mean, variance)):
    for copy in tf_variables.components(variable):
      delta = copy.read_value() - math_ops.cast(target, copy.dtype.base_dtype)
      delta = _select(count > 0, delta, array_ops.zeros_like(delta))
      updates.append(copy.assign_sub(delta * (1 - momentum)))
  return control_deps.group(updates)


def _select(
  condition: Union[bool, Tensor], if_true: Tensor, if_false: Tensor
) -> Tensor:
  if condition is True:
    return if_true
  return array_ops.where_v2(condition, if_true, if_false)


def _statistics_shape(inputs: Tensor, axis: int) -> List[int]:
  """Returns the shape in which per-channel values broadcast to `inputs`."""
  rank = inputs.shape.ndims
  if not inputs.dtype.is_floating or rank is None or rank < 2:
    raise ValueError(
      f"`inputs` must be floating, with a known rank of 2 or more: {inputs!r}."
    )
  if not isinstance(axis, numbers.Integral) or not -rank <= int(axis) < rank:
    raise ValueError(
      f"`axis` must be an integer from {-rank} to {rank - 1}, got {axis!r}."
    )
  shape = [1] * rank
  shape[axis] = inputs.shape.as_list()[axis]
  if shape[axis] is None:
    raise ValueError(
      f"`inputs` must have a known size on axis {axis}. Call its `set_shape`."
    )
  return shape


def _check_training(training: Union[bool, Tensor]) -> Union[bool, Tensor]:
  """Returns `training` as a Python bool, or as a scalar tensor."""
  if isinstance(training, (bool, np.bool_)):
    return bool(training)
  if not (
    tensor_util.is_tensor(training)
    and training.dtype.is_bool
    and training.shape.is_compatible_with([])
  ):
    raise ValueError(
      f"`training` must be a bool or a scalar bool tensor, got {training!r}."
    )
  return array_ops.reshape(training, [])


def _find_registry(optimizer: object) -> layer_statistics.Registry:
  """Returns the registry in which layers record statistics for `optimizer`."""
  graph_states = graph_state.find_graph_states(optimizer)
  if graph_states is None:
    raise ValueError(
      "While training, `optimizer` must be the AccumulatingOptimizer that "
      f"trains this layer, or wrap it, got {optimizer!r}."
    )
  if not tf_graphs.in_session_graph() or tf_graphs.current_control_flow():
    raise ValueError(
      "batch_normalization can train only at the top level of a Session's "
      "graph: not eagerly, nor in a tf.function, `cond` or loop. In place of a "
      "`cond`, pass `training` a tensor; elsewhere, use the stock layer."
    )
  return graph_states.statistics.current()
