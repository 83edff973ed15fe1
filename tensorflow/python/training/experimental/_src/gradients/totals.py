"""What a window adds up."""

from typing import List, NamedTuple, Sequence

from ..base.aliases import Gradient, Tensor
from . import gradient_ops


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
