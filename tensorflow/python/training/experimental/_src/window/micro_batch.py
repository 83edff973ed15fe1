"""Checks one micro-batch's arguments, and puts them in the window's form."""

from typing import Any, Dict, List, Optional, Sequence

import numpy as np
from tensorflow.python.framework import dtypes, ops, tensor_util
from tensorflow.python.ops import array_ops, check_ops, math_ops

from ..base import arguments, tf_compat
from ..gradients import gradient_ops
from ..graph import branching
from . import dynamic_embedding
from . import layer_statistics as tallies

_WEIGHT = "`weight` must be a finite scalar of at least 0"
_STEPS = " or a scalar integer tensor"


class MicroBatch:
  """What one replica adds to the window in one run.

  Attributes:
    pairs: One (gradient, variable) pair for each variable that has a gradient.
    weight: A float64 scalar, or None.
    scale: The loss scale that the gradients still hold, or None.
    tallies: One for each owner.
    loss: The loss, if the gradients are known to be its own; otherwise None.
  """

  def __init__(
    self,
    pairs: gradient_ops.Pairs,
    weight: Any,
    scale: Any,
    statistics: Sequence[tallies.Tally],
    loss: Any,
  ) -> None:
    self.pairs = _one_per_variable(pairs)
    self.weight = weight
    self.scale = scale
    self.loss = loss
    self.tallies = list(statistics)

  def layout(self) -> Dict[int, str]:
    """What the window needs a sum for: a description by variable, in order."""
    found = {}
    for gradient, variable in self.pairs:
      kind = "sparse" if gradient_ops.is_sparse(gradient) else "dense"
      found[id(variable)] = f"{variable.name} ({kind})"
    found.update((id(t.owner), t.owner.name) for t in self.tallies)
    return found

  def match(self, layout: Dict[int, str]) -> None:
    """Takes the order of an earlier `layout`, which it must agree with."""
    differing = set(self.layout().items()) ^ set(layout.items())
    if differing:
      raise ValueError(
        "Every call and replica must give one optimizer gradients for the same "
        f"variables, but these differ: {sorted(d for _, d in differing)}. Pass "
        "zeros in place of None, or make a second optimizer."
      )
    places = {key: i for i, key in enumerate(layout)}
    self.pairs.sort(key=lambda pair: places[id(pair[1])])
    self.tallies.sort(key=lambda tally: places[id(tally.owner)])

  def inputs(self) -> List[Any]:
    """Tensors that cannot be computed if this micro-batch's input is bad."""
    found = [self.weight, *(tally.value for tally in self.tallies)]
    if self.loss is not None:
      return [*found, self.loss]  # So each gradient is added, and freed, early.
    for gradient, _ in self.pairs:
      found += [
        gradient_ops.values(gradient),
        getattr(gradient, "indices", None),
      ]
    return found


def converted(grads_and_vars: Any) -> gradient_ops.Pairs:
  """The pairs, with gradients as tensors; at least one is not None."""
  pairs = []
  for pair in grads_and_vars:
    if not isinstance(pair, (tuple, list)) or len(pair) != 2:
      raise ValueError(
        f"`grads_and_vars` must hold (gradient, variable) pairs, got {pair!r}."
      )
    gradient, variable = pair
    if not hasattr(variable, "assign"):
      raise ValueError(
        "`grads_and_vars` must hold (gradient, variable) pairs, in that order, "
        f"and {variable!r} is not a variable."
      )
    if gradient is not None and not gradient_ops.is_sparse(gradient):
      hint = variable.dtype.base_dtype
      gradient = ops.convert_to_tensor(gradient, dtype_hint=hint)
    pairs.append((gradient, variable))
  if not pairs:
    raise ValueError("No variables provided. `grads_and_vars` is empty.")
  if all(gradient is None for gradient, _ in pairs):
    raise ValueError(
      f"No gradients provided for any variable: {[v.name for _, v in pairs]}. "
      "Check that the loss depends on them, through ops that have gradients."
    )
  return pairs


def checked_weight(weight: Any) -> Optional[tf_compat.Tensor]:
  """`weight` as a float64 scalar, which fails a run in which it is bad."""
  if weight is None:
    return None
  if not tensor_util.is_tensor(weight):
    array = np.asarray(weight)
    if array.dtype.kind not in "iuf":
      raise ValueError(f"{_WEIGHT}, got {weight!r}.")
    weight = array.astype(np.float64)
  weight = ops.convert_to_tensor(weight)
  is_real = weight.dtype.is_floating or weight.dtype.is_integer
  if not is_real or not weight.shape.is_compatible_with([]):
    raise ValueError(f"{_WEIGHT}, got {weight!r}. Pass the number of items.")
  known = tensor_util.constant_value(weight)
  if known is not None and not 0 <= float(known) < np.inf:
    raise ValueError(f"{_WEIGHT}, got {known}.")
  weight = math_ops.cast(weight, dtypes.float64)
  if known is not None:
    return weight
  return _checked_in_run(weight, (weight >= 0) & (weight < np.inf), _WEIGHT)


def checked_steps(steps: Any) -> Any:
  """`steps` as an int, or the tensor that it is. Makes no ops."""
  if not tensor_util.is_tensor(steps):
    return arguments.positive_int("steps", steps, _STEPS)
  if not steps.dtype.is_integer or not steps.shape.is_compatible_with([]):
    arguments.positive_int("steps", steps, _STEPS)
  if isinstance(steps, tf_compat.Tensor):
    known = tensor_util.constant_value(steps)
    if known is not None:
      arguments.positive_int("steps", int(known), _STEPS)
  return steps


def steps_in_run(steps: Any) -> Any:
  """`steps` for one run, which fails if a schedule gives a bad value."""
  if isinstance(steps, int):
    return steps
  value = math_ops.cast(ops.convert_to_tensor(steps), dtypes.int64)
  return _checked_in_run(
    value, value >= 1, "`steps` must be a scalar of at least 1"
  )


def _checked_in_run(value: Any, good: Any, message: str) -> tf_compat.Tensor:
  if value.shape.ndims is None:
    good = math_ops.reduce_all(good) & math_ops.equal(array_ops.rank(value), 0)
  check = tf_compat.assert_op(good, [message + ", got", value])
  return array_ops.reshape(branching.after([check], value), [])


def _one_per_variable(pairs: gradient_ops.Pairs) -> gradient_ops.Pairs:
  """Drops None, checks shapes, and adds up a repeated variable's gradients."""
  extended = tf_compat.distribute.get_strategy().extended
  found: Dict[int, Any] = {}
  for gradient, variable in pairs:
    if gradient is None:
      continue
    variable = extended.value_container(variable)
    table = dynamic_embedding.table_of(variable)
    if table is None:
      gradient = _checked_gradient(gradient, variable)
    else:
      gradient = dynamic_embedding.by_id(gradient, variable)
    key = id(variable if table is None else table)
    if key in found:
      earlier, variable = found[key]
      gradient = gradient_ops.add(earlier, gradient)
    found[key] = (gradient, variable)
  return list(found.values())


def _checked_gradient(gradient: Any, variable: Any) -> gradient_ops.Gradient:
  dtype = variable.dtype.base_dtype
  if not dtype.is_floating or not gradient.dtype.is_floating:
    raise ValueError(
      f"{variable.name} and its gradient must have a floating type, got "
      f"{dtype.name} and {gradient.dtype.name}."
    )
  if not variable.shape.is_fully_defined():
    raise ValueError(
      f"{variable.name} has no static shape, which its sum needs. Call its "
      "`set_shape`, or make it with `validate_shape=True`."
    )
  shape = variable.shape.as_list()
  if gradient_ops.is_sparse(gradient):
    shape[0] = None
  values = gradient_ops.values(gradient)
  if not values.shape.is_compatible_with(shape):
    raise ValueError(
      f"The gradient of {variable.name} has shape {values.shape}, and must "
      f"have {shape}. Check the order of `grads_and_vars`."
    )
  if values.shape.ndims is None or values.shape.as_list() != shape:
    values = check_ops.ensure_shape(values, shape)
  if gradient_ops.wide_dtype(values.dtype) != gradient_ops.wide_dtype(dtype):
    values = math_ops.cast(values, gradient_ops.wide_dtype(dtype))
  if not gradient_ops.is_sparse(gradient):
    return values
  return tf_compat.IndexedSlices(
    values,
    math_ops.cast(array_ops.reshape(gradient.indices, [-1]), dtypes.int64),
    ops.convert_to_tensor(variable.shape, dtypes.int64),
  )
