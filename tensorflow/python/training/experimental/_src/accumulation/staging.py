"""Takes a window's gradients through the update without a second copy.

A sum's variable holds on to its buffer, so each stage of the update would add
one more copy of all gradients. Instead, a stage's result for a large gradient
takes the place of the sum at once, which frees the stage before. A run that
fails in between leaves no sums, but its window is skipped anyway.
"""

from typing import Callable, Dict, List, Optional, Sequence

from ..compat.type_aliases import Gradient, MaybeOp, Operation, Tensor, Variable
from ..gradients import gradient_ops
from ..graph import control_deps, ordering, placement


class Staging:
  """The variables that can hold a gradient, by the gradient's index."""

  def __init__(self, holders: Sequence[Optional[Variable]]) -> None:
    """`holders` has the variable of each dense sum, and None for the others."""
    dense = {i: v for i, v in enumerate(holders) if v is not None}
    indices = list(dense)
    self._holders: Dict[int, Variable] = {
      indices[k]: dense[indices[k]]
      for group in ordering.group_large_tensors(list(dense.values()))
      for k in group
    }

  def mapped(
    self, fn: Callable[[Gradient], Gradient], gradients: Sequence[Gradient]
  ) -> List[Gradient]:
    """`fn` of each gradient. The large results take the place of their sums."""
    indices = list(self._holders)

    def build(k: int) -> Tensor:
      result = gradient_ops.values(fn(gradients[indices[k]]))
      with placement.on_device_of(result):
        return control_deps.identity_after(
          [self._store(indices[k], result)], result
        )

    stored = ordering.build_in_groups(list(self._holders.values()), build)
    large = dict(zip(indices, stored))
    return [large[i] if i in large else fn(g) for i, g in enumerate(gradients)]

  def reread(self, gradients: Sequence[Gradient]) -> List[Gradient]:
    """The result of `mapped`, for a branch. An `If` holds what it is handed."""
    return [
      self._read(i)
      if i in self._holders
      else gradient_ops.capture_locally(gradient)
      for i, gradient in enumerate(gradients)
    ]

  def replace(
    self,
    old: Sequence[Gradient],
    new: Dict[int, Gradient],
    start: Optional[Operation],
  ) -> List[MaybeOp]:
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
        with control_deps.wait_for([gradient_ops.values(old[i])]):
          stored.append(self._store(i, result))
    ordering.stagger_updates(start, list(self._holders.values()))
    return stored

  def _read(self, index: int) -> Tensor:
    with placement.on_device_of(self._holders[index]):
      return self._holders[index].read_value()

  def _store(self, index: int, value: Tensor) -> MaybeOp:
    with placement.on_device_of(self._holders[index]):
      return self._holders[index].assign(value, read_value=False)
