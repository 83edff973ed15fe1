"""Float32 variables for models that compute in float16 or bfloat16."""

from typing import Any, Callable

import numpy as np
from tensorflow.python.framework import dtypes, ops, tensor_util
from tensorflow.python.ops import math_ops

from ._src.compat import tf_variables
from ._src.compat.type_aliases import Tensor, Variable


def float32_master_getter(
  getter: Callable[..., Variable], name: str, **kwargs: Any
) -> Tensor:
  """A `custom_getter` that keeps trainable variables in float32.

  A request for a trainable float16 or bfloat16 variable makes a float32 one
  and returns it cast to the requested type, so small updates are not rounded
  away. Other requests, such as for moving statistics, are passed on unchanged.

  >>> with tf.variable_scope("model", custom_getter=hr.float32_master_getter):
  ...   kernel = tf.get_variable("kernel", [3, 2], tf.float16)
  >>> kernel.dtype.name, tf.trainable_variables()[0].dtype.base_dtype.name
  ('float16', 'float32')

  Args:
    getter: The function that `tf.get_variable` would have called.
    name: The variable's name.
    **kwargs: The other arguments of `tf.get_variable`.
  """
  requested = dtypes.as_dtype(kwargs.get("dtype") or dtypes.float32).base_dtype
  initializer: Any = kwargs.get("initializer")
  is_value = hasattr(initializer, "dtype") and not callable(initializer)
  if is_value and requested == dtypes.float32:
    # `tf.get_variable` lets an initial value's type override its default type.
    requested = dtypes.as_dtype(initializer.dtype).base_dtype
  is_half = requested in (dtypes.float16, dtypes.bfloat16)
  if not is_half or kwargs.get("trainable") not in (True, None):
    return getter(name, **kwargs)
  kwargs["dtype"] = dtypes.float32
  if isinstance(initializer, (np.ndarray, np.generic)):
    kwargs["initializer"] = initializer.astype(np.float32)
  elif tensor_util.is_tensor(initializer):
    with ops.init_scope():
      kwargs["initializer"] = math_ops.cast(initializer, dtypes.float32)
  master = getter(name, **kwargs)
  if master.dtype.base_dtype != dtypes.float32:
    raise ValueError(
      f"The initializer of {name} made a {master.dtype.base_dtype.name} "
      "variable, where a float32 master was wanted. Have it return float32."
    )
  half_value = math_ops.cast(master, requested)
  tf_variables.register_alias_with_layer(master, half_value)
  return half_value
