"""Lists the gradients and the statistics that a window sums."""

from typing import (
  Sequence,
)

from ..compat import tf_variables
from ..compat.type_aliases import (
  Variable,
)
from . import layer_statistics


class Layout:
  """The variables and layers of one window, in the order of their sums.

  Attributes:
    variables: The variables that are trained.
    statistics: One statistic for each layer that sums over the window.
  """

  def __init__(
    self,
    variables: Sequence[Variable],
    sparse: Sequence[Variable],
    statistics: Sequence[layer_statistics.Statistic],
  ) -> None:
    """`sparse` is the subset of `variables` whose gradients are sparse."""
    self.variables = list(variables)
    self.statistics = list(statistics)
    self._sparse_ids = set(map(id, sparse))
    # The ids are taken only now. So a deep copy of a window keeps the original
    # variables' ids, and refuses the gradients of their copies.
    self._entries = {
      (id(v), f"{v.name} ({'sparse' if self.is_sparse(v) else 'dense'})")
      for v in variables
    }
    self._entries.update((id(s.owner), s.owner.name) for s in statistics)

  def is_sparse(self, variable: Variable) -> bool:
    return id(variable) in self._sparse_ids

  def owners(self) -> Sequence[Variable]:
    """Returns the variable of each gradient, and then of each statistic."""
    return self.variables + [statistic.owner for statistic in self.statistics]

  def scalar_device(self) -> str:
    """Returns the device for the window's scalars: the first variable's."""
    return tf_variables.device_of(self.variables[0])

  def check_same(self, other: "Layout") -> None:
    """Refuses a layout that differs from this one by more than its order."""
    differing = sorted(label for _, label in self._entries ^ other._entries)
    if differing:
      raise ValueError(
        "Every call and replica must give one optimizer gradients for the same "
        f"variables, but these differ: {differing}. Pass zeros in place of "
        "None, or make a second optimizer."
      )
