"""Turns the float16 graph rewrite on for the whole process, with loss scaling.

The rewrite is a pass of Grappler, TensorFlow's graph optimizer. It casts the
inputs of matmuls, convolutions and their neighbors to float16.
"""

from typing import Any, Callable, Dict, Optional, Tuple

from tensorflow.python.framework import config, ops
from tensorflow.python.platform import tf_logging
from tensorflow.python.training import optimizer

from . import loss_scale as loss_scale_lib
from . import loss_scale_optimizer, precision_config
from . import mixed_precision_global_state as flags
from ._src.compat import tf_compat, tf_optimizers, tf_variables
from ._src.compat.type_aliases import LossScaleSpec
from ._src.optimizers import nesting, wrapper

_ScaleOptimizer = loss_scale_optimizer.MixedPrecisionLossScaleOptimizer
# The arguments that stock TensorFlow's `DynamicLossScale` takes.
_STOCK_ARGUMENTS = {"initial_loss_scale", "increment_period", "multiplier"}
# Maps a base class of optimizers to the function that adds a loss scale to one,
# and to the class of that function's result.
_wrappers: Dict[type, Tuple[Any, Any]] = {
  optimizer.Optimizer: (_ScaleOptimizer, _ScaleOptimizer)
}


def enable_mixed_precision_graph_rewrite(
  opt: object, loss_scale: LossScaleSpec = "dynamic"
) -> Any:
  """Has new Sessions and `tf.function`s compute in float16 on the GPU.

  Variables stay float32. Compute gradients only with the optimizer that this
  returns: `tf.gradients` would not scale the loss. To choose the precision of
  one Session instead, use `mixed_precision_config`.

  >>> opt = hr.AccumulatingOptimizer(tf.train.AdamOptimizer(), steps=4)
  >>> opt = hr.enable_mixed_precision_graph_rewrite(opt)
  >>> type(opt).__name__
  'AccumulatingOptimizer'
  >>> hr.disable_mixed_precision_graph_rewrite()

  Args:
    opt: A `tf.train.Optimizer`, or a Keras optimizer that TensorFlow's function
      of this name takes. It must not have a loss scale yet.
    loss_scale: "dynamic", a number or a `LossScale`.

  Returns:
    For an `AccumulatingOptimizer`, a new one with `loss_scale=` set. For any
    other optimizer, a loss-scale optimizer around it.

  Raises:
    ValueError: `opt` cannot be scaled, or Keras has a mixed precision policy.
  """
  if flags.is_using_mixed_precision_policy():
    raise ValueError(
      "The mixed precision graph rewrite cannot be enabled, because the global "
      "Keras dtype Policy has been set to a mixed precision policy. Use one of "
      "the two: drop this call, or the earlier one that set the policy "
      "(tf.keras.mixed_precision.set_global_policy, or set_policy on 1.15)."
    )
  if flags.non_mixed_precision_session_created():
    tf_logging.warn(
      "You already have existing Sessions that do not use mixed precision. "
      "enable_mixed_precision_graph_rewrite() will not affect these Sessions."
    )
  scaled = _add_loss_scale(opt, loss_scale)
  precision_config.warn_unless_a_gpu_can_use_float16()
  _set_rewrite(True)
  return scaled


def disable_mixed_precision_graph_rewrite() -> None:
  """Turns the rewrite off for new Sessions and `tf.function`s.

  Sessions that exist keep it, and optimizers go on scaling the loss.

  >>> opt = hr.enable_mixed_precision_graph_rewrite(tf.train.AdamOptimizer())
  >>> hr.disable_mixed_precision_graph_rewrite()
  >>> tf.config.optimizer.get_experimental_options()["auto_mixed_precision"]
  False
  """
  if not flags.is_mixed_precision_graph_rewrite_enabled():
    tf_logging.warn(
      "disable_mixed_precision_graph_rewrite() called when mixed precision is "
      "already disabled."
    )
  _set_rewrite(False)


# TensorFlow imports the next two functions. They are not aliases, because 1.15
# exports them apart from the two above, and a function is exported only once.


def enable_mixed_precision_graph_rewrite_v1(
  opt: object, loss_scale: LossScaleSpec = "dynamic"
) -> Any:
  """The same as `enable_mixed_precision_graph_rewrite`."""
  return enable_mixed_precision_graph_rewrite(opt, loss_scale)


def disable_mixed_precision_graph_rewrite_v1() -> None:
  """The same as `disable_mixed_precision_graph_rewrite`."""
  disable_mixed_precision_graph_rewrite()


def register_loss_scale_wrapper(
  optimizer_cls: type,
  wrapper_fn: Callable[[Any, Any], Any],
  wrapper_cls: Optional[type] = None,
) -> None:
  """Lets the rewrite scale another family of optimizers. Keras calls this.

  Args:
    optimizer_cls: The base class of the family.
    wrapper_fn: Maps an optimizer and a loss scale to an optimizer that scales.
    wrapper_cls: The class of that result, if it is not `wrapper_fn` itself.
  """
  _wrappers[optimizer_cls] = (wrapper_fn, wrapper_cls or wrapper_fn)


def _set_rewrite(enabled: bool) -> None:
  config.set_optimizer_experimental_options({"auto_mixed_precision": enabled})
  flags.set_mixed_precision_graph_rewrite_enabled(enabled)


def _add_loss_scale(opt: object, loss_scale: LossScaleSpec) -> Any:
  """Returns an optimizer like `opt` that scales the loss."""
  if loss_scale is None:
    raise ValueError(
      'loss_scale cannot be None. Pass "dynamic", a number or a LossScale.'
    )
  is_v1 = isinstance(opt, optimizer.Optimizer)
  if is_v1 and nesting.is_scale_optimizer(opt):
    raise _already_wrapped_error(_ScaleOptimizer)
  wrappers = [
    *_wrappers.items(),
    *tf_optimizers.stock_scale_wrappers().items(),
  ]
  for _, (_, wrapper_cls) in wrappers:
    if isinstance(opt, wrapper_cls):
      raise _already_wrapped_error(wrapper_cls)
  if is_v1 and nesting.scales_loss(opt):
    raise ValueError(
      '"opt" must not already have a loss scale. Give the scale to '
      "enable_mixed_precision_graph_rewrite alone, or keep it and pass "
      "mixed_precision_config() to the Session instead."
    )
  scaled = wrapper.with_loss_scale(opt, loss_scale)
  if scaled is not None:
    return scaled
  for optimizer_cls, (wrapper_fn, _) in wrappers:
    if isinstance(opt, optimizer_cls):
      if (
        optimizer_cls not in _wrappers
      ):  # It is registered with stock's module.
        loss_scale = _to_stock_policy(loss_scale)
      return wrapper_fn(opt, loss_scale)
  raise ValueError(
    '"opt" must be an instance of a tf.train.Optimizer or a '
    f"tf.keras.optimizers.Optimizer, but got: {opt}. Of Keras's optimizers, "
    "only the legacy ones (OptimizerV2) can be scaled this way."
  )


def _to_stock_policy(policy: LossScaleSpec) -> LossScaleSpec:
  """Converts a policy to stock TensorFlow's class, for Keras's wrapper.

  The result shares the policy's variables. A policy that stock TensorFlow
  cannot express is returned as it is, for that wrapper to take or refuse.
  """
  stock = tf_compat.stock_module("loss_scale")
  if type(policy) is loss_scale_lib.FixedLossScale:
    return stock.FixedLossScale(**policy.get_config())
  if type(policy) is not loss_scale_lib.DynamicLossScale:
    return policy
  arguments = policy.get_config()
  if stock is loss_scale_lib or arguments.keys() - _STOCK_ARGUMENTS:
    return policy
  # The scale and its counter differ in type, which tells them apart.
  variables = {v.dtype: v for v in tf_optimizers.loss_scale_variables(policy)}
  with tf_variables.variable_creator_scope(
    ops.get_default_graph(), lambda _, dtype, **rest: variables[dtype]
  ):
    return stock.DynamicLossScale(**arguments)


def _already_wrapped_error(wrapper_cls: type) -> ValueError:
  return ValueError(
    f'"opt" must not already be an instance of a {wrapper_cls.__name__}. '
    "enable_mixed_precision_graph_rewrite adds one, so pass it the optimizer "
    "inside."
  )
