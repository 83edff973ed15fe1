"""Checks one micro-batch's arguments, and puts them in the window's form."""

from typing import Dict, Iterable, List, NamedTuple, Optional, Sequence

from tensorflow.python.framework import dtypes, ops
from tensorflow.python.ops import array_ops, check_ops, math_ops

from ..compat import tf_compat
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
from ..gradients.weighting import Totals
from ..graph import control_deps, placement
from . import dynamic_embedding, layer_statistics, layout


class Terms(NamedTuple):
  """What a micro-batch adds to each sum, and how it is to be weighed."""

  values: Totals
  of_gradients: weighting.Weighting
  of_statistics: weighting.Weighting

  def weighed(self) -> Totals:
    """The totals of a window that holds this micro-batch alone."""
    gradients, statistics, weight = self.values
    return Totals(
      list(map(self.of_gradients.weigh, gradients)),
      list(map(self.of_statistics.weigh, statistics)),
      weight,
    )


class MicroBatch:
  """What one replica adds to the window in one run; see `Window.add`.

  Attributes:
    loss: What its gradients are known to be of; or None.
    statistics: One for each owner.
    weight: The one that it was given, which no run has checked; or None.
  """

  def __init__(
    self,
    pairs: Iterable[MaybeGradAndVar],
    weight: Optional[Scalar],
    scale: Optional[Tensor],
    statistics: Sequence[layer_statistics.Statistic],
    loss: Optional[Tensor],
  ) -> None:
    given = gradient_pairs.drop_missing(gradient_pairs.convert_pairs(pairs))
    self.weight = None if weight is None else weighting.convert_weight(weight)
    self._pairs = _one_per_variable(given)
    weighting.warn_if_trained(self.weight, self.variables())
    self._scale = scale
    self.loss = loss
    self.statistics = list(statistics)

  def variables(self) -> List[Variable]:
    """Those that have a gradient, each once."""
    return [variable for _, variable in self._pairs]

  def sparse(self) -> List[Variable]:
    """Those of `variables` whose gradient is sparse."""
    return [v for g, v in self._pairs if gradient_ops.is_sparse(g)]

  def sort_as(self, summed: layout.Layout) -> None:
    """Takes the order of a layout that has the same variables."""
    places = {id(owner): i for i, owner in enumerate(summed.owners())}
    self._pairs.sort(key=lambda pair: places[id(pair[1])])
    self.statistics.sort(key=lambda each: places[id(each.owner)])

  def inputs(self) -> List[MaybeOp]:
    """Tensors that cannot be computed if this micro-batch's input is bad."""
    found: List[MaybeOp] = [self.weight, *(s.value for s in self.statistics)]
    if self.loss is not None:
      # Not the gradients, so that each is added, and freed, early.
      return [*found, self.loss]
    for gradient, _ in self._pairs:
      found += [
        gradient_ops.values(gradient),
        getattr(gradient, "indices", None),
      ]
    return found

  def terms(
    self,
    unit: float,
    weight: Optional[Tensor],
    counted: Optional[Tensor] = None,
  ) -> Terms:
    """Its terms at `weight`, or at `unit` if that is None; see `Weighting`."""
    is_counted = None
    if weight is not None:
      is_counted = weighting.nonzero_indicator(weight, dtypes.float64)
    return Terms(
      Totals(
        gradients=[gradient for gradient, _ in self._pairs],
        statistics=[each.value for each in self.statistics],
        weight=ops.convert_to_tensor(
          unit if weight is None else weight, dtypes.float64
        ),
      ),
      of_gradients=weighting.Weighting(weight, self._scale, counted),
      of_statistics=weighting.Weighting(is_counted),
    )

  def alone(self, unit: float) -> Totals:
    """The totals of a window that holds only this, if its input is good."""
    weight = self.weight
    checked = None if weight is None else weighting.validate_weight(weight)
    totals = self.terms(unit, checked).weighed()
    return totals._replace(
      weight=control_deps.identity_after([self.loss], totals.weight)
    )


def _one_per_variable(pairs: List[GradAndVar]) -> List[GradAndVar]:
  """Checks shapes, and adds up a repeated variable's gradients."""
  extended = tf_compat.distribute.get_strategy().extended
  found: Dict[int, GradAndVar] = {}
  for gradient, variable in pairs:
    variable = extended.value_container(variable)
    table = dynamic_embedding.table_of(variable)
    if table is None:
      with placement.on_device_of(gradient_ops.values(gradient)):
        gradient = _checked_gradient(gradient, variable)
    else:
      gradient = dynamic_embedding.by_id(gradient, variable)
    key = id(variable if table is None else table)
    if key in found:
      earlier, variable = found[key]
      gradient = gradient_ops.add(earlier, gradient)
    found[key] = (gradient, variable)
  return list(found.values())


def _checked_gradient(gradient: Gradient, variable: Variable) -> Gradient:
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
  if gradient_ops.accumulation_dtype(
    values.dtype
  ) != gradient_ops.accumulation_dtype(dtype):
    values = math_ops.cast(values, gradient_ops.accumulation_dtype(dtype))
  if not gradient_ops.is_sparse(gradient):
    return values
  return IndexedSlices(
    values,
    math_ops.cast(array_ops.reshape(gradient.indices, [-1]), dtypes.int64),
    ops.convert_to_tensor(variable.shape, dtypes.int64),
  )
