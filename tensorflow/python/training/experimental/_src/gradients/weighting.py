"""The weighted mean of the gradients of several micro-batches.

A micro-batch's weight is the number of items, such as examples or tokens, that
its loss is the mean of. The gradient of the whole batch is then

    sum(weight * gradient) / sum(weight).

`Weighting` computes one term, `Totals` holds the sums, and `make_divider` does
the division.
"""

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

_BAD_WEIGHT = "`weight` must be a finite scalar of at least 0"
WEIGHT_RULE = assertions.ScalarRule(
  lambda weight: (weight >= 0) & (weight < np.inf), _BAD_WEIGHT
)
READ_WEIGHT_RULE = assertions.ScalarRule(
  WEIGHT_RULE.holds,
  "The loss's divisor cannot weigh this micro-batch, so nothing was "
  "added. Either the divisor is negative or not finite; or it is 0, or below "
  "its lower bound, while the sum that it divides is not 0; or the loss adds "
  "means over different numbers of examples. Use `microbatch_gradients` or "
  "`enable_microbatching`, or pass `exact=False`. The weight must be finite",
)


class ReadWeight(NamedTuple):
  """A weight that has been read from the graph, and not given by the user.

  Attributes:
    value: The divisor of the loss.
    has_finite_gradients: Whether the gradients stay finite if that is 0.
  """

  value: TensorLike
  has_finite_gradients: bool


def convert_weight(value: TensorLike) -> Tensor:
  """Returns a weight as a float64 scalar, checked as far as it is known now."""
  if not tensor_util.is_tensor(value):
    array = np.asarray(value)
    if array.dtype.kind not in "iuf":
      raise ValueError(f"{_BAD_WEIGHT}, got {value!r}.")
    value = array.astype(np.float64)
  weight = ops.convert_to_tensor(value)
  is_real = weight.dtype.is_floating or weight.dtype.is_integer
  if not is_real or not weight.shape.is_compatible_with([]):
    raise ValueError(
      f"{_BAD_WEIGHT}, got {weight!r}. Pass the number of items."
    )
  static_value = tensor_util.constant_value(weight)
  if static_value is not None and not 0 <= float(static_value) < np.inf:
    raise ValueError(f"{_BAD_WEIGHT}, got {static_value}.")
  return WEIGHT_RULE.as_scalar(math_ops.cast(weight, dtypes.float64))


def is_constant(weight: Tensor) -> bool:
  """Whether `convert_weight` has seen the value, so no run has to check it."""
  return tensor_util.constant_value(weight) is not None


def validate_weight(value: TensorLike) -> Tensor:
  """Like `convert_weight`, but a bad value also fails the run that has it."""
  weight = convert_weight(value)
  return weight if is_constant(weight) else WEIGHT_RULE.enforce(weight)


def warn_if_trained(
  weight: Optional[Tensor], variables: Sequence[Variable]
) -> None:
  """Warns if `weight` depends on a variable: it is then most often a metric."""
  variable = variable_access.find_source_variable(weight, variables)
  if variable is not None:
    warn.once(
      f"The weight of a micro-batch depends on {variable.name}, which is "
      "trained. It must be the number of items that the loss is the mean of: "
      "check that it is no metric, such as an accuracy."
    )


def nonzero_indicator(weight: Tensor, dtype: DType) -> Tensor:
  """Returns 0 for a weight of 0, and otherwise 1."""
  return math_ops.cast(math_ops.not_equal(weight, 0), dtype)


class Weighting:
  """Multiplies one micro-batch's gradients by its weight, and unscales them.

  Attributes:
    weight: The micro-batch's weight, or None if all micro-batches count alike.
    is_plain: Whether there is neither a weight nor a loss scale.
    masks_nan: Whether a weight of 0 must make NaN into 0. That takes a pass of
      its own over each gradient.
  """

  def __init__(
    self,
    weight: Optional[Tensor] = None,
    scale: Optional[Tensor] = None,
    is_nonzero: Optional[Tensor] = None,
    masks_nan: bool = True,
  ) -> None:
    """Makes no ops.

    Args:
      weight: A result of `convert_weight`, or None.
      scale: The loss scale that the gradients still hold, or None.
      is_nonzero: The weight's `nonzero_indicator` as int32, if the host has
        that value already.
      masks_nan: False if no gradient can hold NaN at a weight of 0.
    """
    self.masks_nan = masks_nan and weight is not None
    self.weight = weight
    self.is_plain = weight is None and scale is None
    self._scale = scale
    self._is_nonzero = is_nonzero
    self._factors: Dict[Tuple[DType, int], Tensor] = {}

  def factor(self, dtype: DType, sign: int = 1) -> Tensor:
    """Returns `sign * weight / scale`, which is built once for each type."""
    if (dtype, sign) not in self._factors:
      self._factors[dtype, sign] = self._build_factor(dtype, sign)
    return self._factors[dtype, sign]

  def _build_factor(self, dtype: DType, sign: int) -> Tensor:
    # A factor that underflows would silently drop gradients, so it becomes NaN.
    scale = math_ops.cast(1 if self._scale is None else self._scale, dtype)
    if self.weight is None:
      factor = sign / scale
      return factor * (factor / factor)
    factor = math_ops.cast(self.weight, dtype) / scale
    underflows = factor < gradient_ops.smallest_normal(dtype)
    underflows &= math_ops.not_equal(self.weight, 0)
    return array_ops.where_v2(
      underflows, ops.convert_to_tensor(np.nan, dtype), sign * factor
    )

  def weigh(self, gradient: G) -> G:
    """Returns the gradient's term of the sum, in float32 or wider.

    At weight 0 the term has no NaN, and a sparse term has no rows.
    """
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
    is_nonzero = self._is_nonzero
    if is_nonzero is None:
      is_nonzero = nonzero_indicator(self.weight, dtypes.int32)
    with placement.on_device_of(gradient.values):
      num_rows = array_ops.size(gradient.indices) * is_nonzero
      rows = gradient.values[:num_rows] * factor
      ids = gradient.indices[:num_rows]
    return cast(G, IndexedSlices(rows, ids, gradient.dense_shape))


class Totals(NamedTuple):
  """The weighted sums over some micro-batches.

  Attributes:
    gradients: The sum of each variable's gradients.
    statistics: The sum of the batch statistics of each normalization layer
      whose moving averages change once per update.
    weight: The sum of the weights, a scalar.
  """

  gradients: List[Gradient]
  statistics: List[Tensor]
  weight: Tensor

  def flatten(self) -> List[Gradient]:
    """Lists the sums, the weight last, as a user's `all_reduce` gets them."""
    return [*self.gradients, *self.statistics, self.weight]

  def unflatten(self, items: Sequence[Gradient]) -> "Totals":
    """Returns totals of the same structure, from a list as `flatten` gives."""
    num_gradients = len(self.gradients)
    *statistics, weight = map(gradient_ops.values, items[num_gradients:])
    return Totals(list(items[:num_gradients]), statistics, weight)


def make_divider(total_weight: Optional[Tensor]) -> Callable[[G], G]:
  """Returns a function from a weighted sum to the mean. None keeps the sum."""
  if total_weight is None:
    return lambda total: total
  divisors = {
    dtype: math_ops.cast(total_weight, dtype)
    for dtype in (dtypes.float32, dtypes.float64)
  }
  return lambda total: gradient_ops.map_values(
    lambda x: x / divisors[x.dtype], total
  )
