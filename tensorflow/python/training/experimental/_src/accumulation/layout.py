"""What a window keeps sums for."""

from typing import Sequence

from ..compat import tf_variables
from ..compat.type_aliases import Variable
from . import layer_statistics


class Layout:
  """The variables and layers of one window, in the order of their sums.

  Attributes:
    variables: Those that are trained.
    statistics: One for each layer whose statistics follow the window.
  """

  def __init__(
    self,
    variables: Sequence[Variable],
    sparse: Sequence[Variable],
    statistics: Sequence[layer_statistics.Statistic],
  ) -> None:
    """`sparse` lists those of `variables` whose gradients are sparse."""
    self.variables = list(variables)
    self.statistics = list(statistics)
    self._sparse = set(map(id, sparse))
    # By id, and once, so that a deep copy agrees with no gradients at all.
    self._described = {
      (id(v), f"{v.name} ({'sparse' if self.is_sparse(v) else 'dense'})")
      for v in variables
    }
    self._described.update((id(s.owner), s.owner.name) for s in statistics)

  def is_sparse(self, variable: Variable) -> bool:
    return id(variable) in self._sparse

  def owners(self) -> Sequence[Variable]:
    """The variable behind each gradient, and then behind each statistic."""
    return self.variables + [each.owner for each in self.statistics]

  def home(self) -> str:
    """The device of the window's scalars: that of its first variable."""
    return tf_variables.device_of(self.variables[0])

  def check_same(self, other: "Layout") -> None:
    """Refuses a layout that differs from this one by more than its order."""
    differing = self._described ^ other._described
    if differing:
      raise ValueError(
        "Every call and replica must give one optimizer gradients for the same "
        f"variables, but these differ: {sorted(d for _, d in differing)}. Pass "
        "zeros in place of None, or make a second optimizer."
      )
