"""Checks a micro-batch before it is added to a window.

A window is the group of micro-batches that add up to one update. `MicroBatch`
checks types and shapes while the graph is built. `RunChecks` checks the numbers
that only a run knows.
"""

from typing import Dict, Iterable, List, Optional, Sequence, Union

import numpy as np
from tensorflow.python.framework import dtypes, ops, tensor_util
from tensorflow.python.ops import array_ops, check_ops, math_ops

from ..compat import tf_compat, tf_graphs
from ..compat.type_aliases import (
  GradAndVar,
  Gradient,
  IndexedSlices,
  MaybeGradAndVar,
  MaybeOp,
  Scalar,
  Tensor,
  Variable,
)
from ..gradients import gradient_ops, gradient_pairs, weighting
from ..gradients.weighting import ReadWeight, Totals
from ..graph import control_deps, placement
from . import dynamic_embedding, layer_statistics, settings


class MicroBatch:
  """One replica's contribution to the window in one run; see `Window.add`.

  Attributes:
    loss: The loss that the gradients are known to come from, or None.
    statistics: One statistic for each variable that a layer updates.
    weight: The weight, whose value is not yet checked, or None.
    stored_weight: The number to add to the total weight, if it is not `weight`.
    is_read: Whether the weight is not the user's, but read from the graph.
    may_hold_nan: Whether a gradient may be NaN because the weight is 0.
  """

  def __init__(
    self,
    pairs: Iterable[MaybeGradAndVar],
    weight: Union[Scalar, ReadWeight, None] = None,
    scale: Optional[Tensor] = None,
    statistics: Sequence[layer_statistics.Statistic] = (),
    loss: Optional[Tensor] = None,
  ) -> None:
    present = gradient_pairs.drop_missing(gradient_pairs.convert_pairs(pairs))
    self._pairs = _merge_pairs(present)
    self._scale = scale
    self.weight: Optional[Tensor] = None
    self.stored_weight: Optional[Tensor] = None
    self.is_read = self.may_hold_nan = False
    if isinstance(weight, ReadWeight):
      self.set_read_weight(weighting.convert_weight(weight.value))
      self.may_hold_nan = not weight.has_finite_gradients
    elif weight is not None:
      self.weight = weighting.convert_weight(weight)
      self.may_hold_nan = not tensor_util.constant_value(self.weight)
      weighting.warn_if_trained(self.weight, self.variables())
    self.loss = loss
    self.statistics = list(statistics)

  def set_read_weight(
    self, weight: Tensor, stored_weight: Optional[Tensor] = None
  ) -> None:
    self.weight, self.stored_weight, self.is_read = weight, stored_weight, True

  def gradients(self) -> List[Gradient]:
    return [gradient for gradient, _ in self._pairs]

  def variables(self) -> List[Variable]:
    """Returns the variables that have a gradient, each once."""
    return [variable for _, variable in self._pairs]

  def sparse_variables(self) -> List[Variable]:
    """Returns the variables that have a sparse gradient."""
    return [v for g, v in self._pairs if gradient_ops.is_sparse(g)]

  def sort_like(self, owners: Sequence[Variable]) -> None:
    """Puts the gradients and the statistics in the order of their variables."""
    position = {id(owner): i for i, owner in enumerate(owners)}
    self._pairs.sort(key=lambda pair: position[id(pair[1])])
    self.statistics.sort(key=lambda statistic: position[id(statistic.owner)])

  def input_tensors(self) -> List[MaybeOp]:
    """Returns tensors that cannot be computed if the input is bad."""
    tensors: List[MaybeOp] = [self.weight, *(s.value for s in self.statistics)]
    if self.loss is not None:
      # Waiting for the gradients would keep all of them in memory at once.
      return [*tensors, self.loss]
    for gradient, _ in self._pairs:
      tensors += gradient_ops.component_tensors(gradient)
    return tensors

  def find_scale(self, num_replicas: int) -> Optional[Tensor]:
    """Returns the number that the gradients are still to be divided by.

    The replicas' gradients add up without a window. They still do with a weight
    that was read, although the window takes their weighted mean.
    """
    if not self.is_read or num_replicas == 1:
      return self._scale
    scale = 1 if self._scale is None else self._scale
    return math_ops.cast(scale, dtypes.float64) / num_replicas

  def as_whole_window(self, default_weight: float) -> Totals:
    """Returns the sums of a window that holds only this micro-batch.

    The total weight waits for the loss, so bad input updates nothing.
    """
    weight = self.weight
    if weight is not None:
      weight = weighting.validate_weight(weight)
    weigh = weighting.Weighting(weight, self._scale).weigh
    total_weight = np.float64(default_weight) if weight is None else weight
    return Totals(
      list(map(weigh, self.gradients())),
      list(
        map(weigh_statistics(weight).weigh, (x.value for x in self.statistics))
      ),
      control_deps.identity_after([self.loss], total_weight),
    )


def weigh_statistics(weight: Optional[Tensor]) -> weighting.Weighting:
  """Returns a weighting by 0 or 1, since a statistic holds its own count."""
  if weight is None:
    return weighting.Weighting()
  return weighting.Weighting(
    weighting.nonzero_indicator(weight, dtypes.float64)
  )


class RunChecks:
  """Checks one run's `weight` and `steps`, and decides whether it updates.

  A GPU's host waits at each copy until the device has caught up, so all that
  the host must know travels in one copy. Dense gradients do not wait even for
  that copy, or all of them would stay in memory until then. So the device tests
  the weights too, and adds nothing if one is bad.

  Attributes:
    weights_valid: On the device, whether all weights are valid. None if there
      is nothing to test.
    steps_check: Fails the run if `steps` is invalid.
    all_checks: Fails the run if `steps` or a weight is invalid.
    fills_window: 1 if this run fills the window, and otherwise 0. None if only
      a flush ends the window. It is an int32, which a GPU keeps in the host's
      memory, whereas a bool would have to be copied there.
    has_nonzero_weight: For each replica, 0 if its weight is 0, and otherwise 1.
      None for a replica without a weight.
    used_rows: For each replica, the number of rows in each sparse sum.
  """

  def __init__(
    self,
    micro_step: Tensor,
    steps: settings.Steps,
    batches: Sequence[MicroBatch],
    used_rows: Sequence[Sequence[Tensor]],
  ) -> None:
    """Takes the values from before the run; the last two for each replica."""
    weights = [batch.weight for batch in batches]
    is_read = any(batch.is_read for batch in batches)
    rule = weighting.READ_WEIGHT_RULE if is_read else weighting.WEIGHT_RULE
    dynamic_weights = [
      x for x in weights if x is not None and not weighting.is_constant(x)
    ]
    self.weights_valid: Optional[Tensor] = None
    # XLA drops assertions, and that of TensorFlow 2.3 refuses their messages.
    checked_weights = [] if tf_graphs.in_xla_function() else dynamic_weights
    for weight in checked_weights:
      is_valid = rule.holds(weight)
      if self.weights_valid is not None:
        is_valid = self.weights_valid & is_valid
      self.weights_valid = is_valid

    to_copy = [*dynamic_weights, *(x for counts in used_rows for x in counts)]
    if steps is not None:
      to_copy.append(micro_step)
    if isinstance(steps, Tensor):
      to_copy.append(steps)
    on_host = dict(zip(map(id, to_copy), placement.copy_to_host(to_copy)))

    # A control edge from the device would be one more copy, of nothing.
    with placement.on_host(), tf_graphs.without_control_inputs():
      self.steps_check: MaybeOp = None
      if isinstance(steps, Tensor):
        steps = settings.STEPS_RULE.enforce(on_host[id(steps)])
        self.steps_check = steps
      weight_checks = [rule.enforce(on_host[id(x)]) for x in checked_weights]
      self.all_checks = control_deps.group([weight_checks, self.steps_check])
      self.fills_window: Optional[Tensor] = None
      if steps is not None:
        is_last = on_host[id(micro_step)] >= steps - 1
        self.fills_window = math_ops.cast(is_last, dtypes.int32)
      self.has_nonzero_weight: List[Optional[Tensor]] = [
        None
        if x is None
        else weighting.nonzero_indicator(on_host.get(id(x), x), dtypes.int32)
        for x in weights
      ]
      with control_deps.wait_for([self.all_checks]):
        self.used_rows = [
          [math_ops.cast(on_host[id(x)], dtypes.int32) for x in counts]
          for counts in used_rows
        ]


def _merge_pairs(pairs: List[GradAndVar]) -> List[GradAndVar]:
  """Checks each gradient, and adds up the gradients of a repeated variable."""
  extended = tf_compat.distribute.get_strategy().extended
  merged: Dict[int, GradAndVar] = {}
  for gradient, variable in pairs:
    variable = extended.value_container(variable)
    table = dynamic_embedding.find_table(variable)
    if table is None:
      with placement.on_device_of(gradient_ops.values(gradient)):
        gradient = _conform_gradient(gradient, variable)
    else:
      gradient = dynamic_embedding.to_table_gradient(gradient, variable)
    key = id(variable if table is None else table)
    if key in merged:
      earlier_gradient, variable = merged[key]
      gradient = gradient_ops.add(earlier_gradient, gradient)
    merged[key] = (gradient, variable)
  return list(merged.values())


def _conform_gradient(gradient: Gradient, variable: Variable) -> Gradient:
  """Checks a gradient, and gives it a static shape and a type to sum in."""
  dtype = variable.dtype.base_dtype
  if not dtype.is_floating or not gradient.dtype.is_floating:
    raise ValueError(
      f"{variable.name} and its gradient must have a floating type, got "
      f"{dtype.name} and {gradient.dtype.name}. Leave that variable out."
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
  sum_dtype = gradient_ops.accumulation_dtype(dtype)
  if gradient_ops.accumulation_dtype(values.dtype) != sum_dtype:
    values = math_ops.cast(values, sum_dtype)
  if not gradient_ops.is_sparse(gradient):
    return values
  return IndexedSlices(
    values,
    math_ops.cast(array_ops.reshape(gradient.indices, [-1]), dtypes.int64),
    ops.convert_to_tensor(variable.shape, dtypes.int64),
  )
