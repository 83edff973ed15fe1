"""Takes a window's gradients through the update without a second copy.

A sum's variable holds on to its buffer, so each stage of the update would add
one more copy of all gradients. Instead, a stage's result for a large gradient
takes the place of the sum at once, which frees the stage before. A run that
fails in between leaves no sums, but its window is skipped anyway.
"""

from typing import Callable, Dict, List, Optional, Sequence

from ..base.aliases import Effect, Gradient, Operation, Tensor, Variable
from ..gradients import gradient_ops
from ..graph import branching, ordering, placement


class Staging:
  """The variables that can hold a gradient, by the gradient's index."""

  def __init__(self, holders: Sequence[Optional[Variable]]) -> None:
    """`holders` has the variable of each dense sum, and None for the others."""
    dense = {i: v for i, v in enumerate(holders) if v is not None}
    indices = list(dense)
    self._holders: Dict[int, Variable] = {
      indices[k]: dense[indices[k]]
      for group in ordering.groups(list(dense.values()))
      for k in group
    }

  def mapped(
    self, fn: Callable[[Gradient], Gradient], gradients: Sequence[Gradient]
  ) -> List[Gradient]:
    """`fn` of each gradient. The large results take the place of their sums."""
    indices = list(self._holders)

    def build(k: int) -> Tensor:
      result = gradient_ops.values(fn(gradients[indices[k]]))
      with placement.beside(result):
        return branching.after([self._store(indices[k], result)], result)

    stored = ordering.in_groups(list(self._holders.values()), build)
    large = dict(zip(indices, stored))
    return [large[i] if i in large else fn(g) for i, g in enumerate(gradients)]

  def reread(self, gradients: Sequence[Gradient]) -> List[Gradient]:
    """The result of `mapped`, for a branch. An `If` holds what it is handed."""
    return [
      self._read(i) if i in self._holders else gradient_ops.local(gradient)
      for i, gradient in enumerate(gradients)
    ]

  def replace(
    self,
    old: Sequence[Gradient],
    new: Dict[int, Gradient],
    start: Optional[Operation],
  ) -> List[Effect]:
    """The ops by which gradients that were made since `start` free the old."""
    stored = []
    for i, holder in self._holders.items():
      result = new.get(i)
      if (
        isinstance(result, Tensor)
        and result.dtype == holder.dtype
        and result.shape.is_fully_defined()
        and result.shape == holder.shape
      ):
        with branching.following([gradient_ops.values(old[i])]):
          stored.append(self._store(i, result))
    ordering.stagger(start, list(self._holders.values()))
    return stored

  def _read(self, index: int) -> Tensor:
    with placement.beside(self._holders[index]):
      return self._holders[index].read_value()

  def _store(self, index: int, value: Tensor) -> Effect:
    with placement.beside(self._holders[index]):
      return self._holders[index].assign(value, read_value=False)
