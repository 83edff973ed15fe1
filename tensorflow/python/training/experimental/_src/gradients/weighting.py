"""Weighs a micro-batch's gradients, and takes the mean of their sums."""

from typing import (
  Callable,
  Dict,
  List,
  NamedTuple,
  Optional,
  Sequence,
  Tuple,
  TypeVar,
  cast,
)

import numpy as np
from tensorflow.python.framework import dtypes, ops, tensor_util
from tensorflow.python.ops import array_ops, math_ops

from ..compat.type_aliases import (
  DType,
  Gradient,
  IndexedSlices,
  Tensor,
  TensorLike,
  Variable,
)
from ..graph import assertions, placement, variable_access
from ..utils import warn
from . import gradient_ops

G = TypeVar("G", bound=Gradient)
_WEIGHT = "`weight` must be a finite scalar of at least 0"
WEIGHT_RULE = assertions.ScalarRule(lambda x: (x >= 0) & (x < np.inf), _WEIGHT)


def convert_weight(given: TensorLike) -> Tensor:
  """`weight` as a float64 scalar, checked as far as it is known now."""
  if not tensor_util.is_tensor(given):
    array = np.asarray(given)
    if array.dtype.kind not in "iuf":
      raise ValueError(f"{_WEIGHT}, got {given!r}.")
    given = array.astype(np.float64)
  weight = ops.convert_to_tensor(given)
  is_real = weight.dtype.is_floating or weight.dtype.is_integer
  if not is_real or not weight.shape.is_compatible_with([]):
    raise ValueError(f"{_WEIGHT}, got {weight!r}. Pass the number of items.")
  known = tensor_util.constant_value(weight)
  if known is not None and not 0 <= float(known) < np.inf:
    raise ValueError(f"{_WEIGHT}, got {known}.")
  return WEIGHT_RULE.as_scalar(math_ops.cast(weight, dtypes.float64))


def is_constant(weight: Tensor) -> bool:
  """Whether `as_weight` has seen its value, so that no run need check it."""
  return tensor_util.constant_value(weight) is not None


def validate_weight(given: TensorLike) -> Tensor:
  """`as_weight`, which also fails a run in which it is bad."""
  weight = convert_weight(given)
  return weight if is_constant(weight) else WEIGHT_RULE.enforce(weight)


def warn_if_trained(
  weight: Optional[Tensor], variables: Sequence[Variable]
) -> None:
  """A weight that is no count of the input is most often a metric."""
  variable = variable_access.find_source_variable(weight, variables)
  if variable is not None:
    warn.once(
      f"The weight of a micro-batch depends on {variable.name}, which is "
      "trained. It must be the number of items that the loss is the mean of: "
      "check that it is no metric, such as an accuracy."
    )


class Weighting:
  """How much one micro-batch counts: its `weight` over its loss `scale`."""

  def __init__(
    self,
    weight: Optional[Tensor] = None,
    scale: Optional[Tensor] = None,
    counted: Optional[Tensor] = None,
  ) -> None:
    """`counted` is the weight's `is_counted` as int32, if the host has that."""
    self.weight = weight
    self._counted = counted
    self._scale = scale
    self.is_plain = weight is None and scale is None
    self._factors: Dict[Tuple[DType, int], Tensor] = {}

  def factor(self, dtype: DType, sign: int = 1) -> Tensor:
    """What to multiply gradients by, built once per type."""
    if (dtype, sign) not in self._factors:
      self._factors[dtype, sign] = self._make_factor(dtype, sign)
    return self._factors[dtype, sign]

  def _make_factor(self, dtype: DType, sign: int) -> Tensor:
    # A factor that underflows would drop gradients unseen, so it becomes NaN.
    scale = math_ops.cast(1 if self._scale is None else self._scale, dtype)
    if self.weight is None:
      value = sign / scale
      return value * (value / value)
    value = math_ops.cast(self.weight, dtype) / scale
    lost = value < gradient_ops.smallest_normal(dtype)
    lost &= math_ops.not_equal(self.weight, 0)
    return array_ops.where_v2(
      lost, ops.convert_to_tensor(np.nan, dtype), sign * value
    )

  def weigh(self, gradient: G) -> G:
    """A gradient's term in the sum. At weight 0 it has no NaN and no rows."""
    gradient = gradient_ops.upcast(gradient)
    if self.is_plain:
      return gradient
    factor = self.factor(gradient.dtype)
    if self.weight is None:
      return gradient_ops.map_values(lambda x: x * factor, gradient)
    if not gradient_ops.is_sparse(gradient):
      return gradient_ops.map_values(
        lambda x: math_ops.mul_no_nan(x, factor), gradient
      )
    counted = self._counted
    if counted is None:
      counted = nonzero_indicator(self.weight, dtypes.int32)
    with placement.on_device_of(gradient.values):
      kept = array_ops.size(gradient.indices) * counted
      rows, ids = gradient.values[:kept] * factor, gradient.indices[:kept]
    return cast(G, IndexedSlices(rows, ids, gradient.dense_shape))


def nonzero_indicator(weight: Tensor, dtype: DType) -> Tensor:
  """0 for a weight of 0, and otherwise 1."""
  return math_ops.cast(math_ops.not_equal(weight, 0), dtype)


def make_divider(weight: Tensor) -> Callable[[Gradient], Gradient]:
  """A function from a weighted sum to its mean."""
  types = (dtypes.float32, dtypes.float64)
  divisors = {dtype: math_ops.cast(weight, dtype) for dtype in types}
  return lambda total: gradient_ops.map_values(
    lambda x: x / divisors[x.dtype], total
  )


class Totals(NamedTuple):
  """The weighted sums over some micro-batches.

  Attributes:
    gradients: One for each variable.
    statistics: One for each layer whose statistics follow the window.
    weight: The sum of the weights, a scalar.
  """

  gradients: List[Gradient]
  statistics: List[Tensor]
  weight: Tensor

  def flat(self) -> List[Gradient]:
    """All in one list, the weight last, as a user's `all_reduce` gets them."""
    return [*self.gradients, *self.statistics, self.weight]

  def with_flat(self, items: Sequence[Gradient]) -> "Totals":
    """Totals like these, from a list in the order of `flat`."""
    count = len(self.gradients)
    *statistics, weight = map(gradient_ops.values, items[count:])
    return Totals(list(items[:count]), statistics, weight)
