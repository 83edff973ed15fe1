"""Takes a window's large sums through its update, with no second copy of them.

A sum's variable holds on to its memory. So if a stage of the update needs all
gradients at once, each is stored in its sum's variable, which frees the result
of the stage before. A run that fails in between leaves no sums, but its window
is skipped anyway.

An update in place is preferred, because storing gives the variable a new
buffer, and glibc cannot put an aligned tensor into the gap that one of the same
size has left. If all sums move at each update, the gaps grow to twice the size
of the model.
"""

from typing import Callable, Container, Dict, List, Optional, Sequence

from ..compat.type_aliases import Gradient, MaybeOp, Operation, Tensor, Variable
from ..gradients import gradient_ops
from ..graph import buffer_reuse, control_deps, fills, ordering, placement


class LargeSums:
  """The first replica's variables of the large dense sums."""

  def __init__(self, sum_variables: Sequence[Optional[Variable]]) -> None:
    """Takes the variable of each dense sum, and None for each sparse sum."""
    dense = [(i, v) for i, v in enumerate(sum_variables) if v is not None]
    groups = ordering.group_large_tensors([v for _, v in dense])
    # The variables, by the index of their gradient.
    self._variables = dict(dense[k] for group in groups for k in group)

  def list_variables(self) -> List[Variable]:
    return list(self._variables.values())

  def reread(self, gradients: Sequence[Gradient]) -> List[Gradient]:
    """Returns the sums again, inside a branch.

    An `If` op keeps its inputs in memory, so large sums are read from their
    variables instead of being passed in.
    """
    return [
      self._read(i) if i in self._variables else gradient_ops.capture_locally(g)
      for i, g in enumerate(gradients)
    ]

  def map_and_store(
    self, fn: Callable[[Gradient], Gradient], gradients: Sequence[Gradient]
  ) -> List[Gradient]:
    """Returns `fn` of each gradient. Large results replace their sums."""

    def compute_and_store(index: int) -> Tensor:
      result = gradient_ops.values(fn(gradients[index]))
      with placement.on_device_of(result):
        return control_deps.identity_after([self._store(index, result)], result)

    large = self._build_in_groups(compute_and_store)
    return [large[i] if i in large else fn(g) for i, g in enumerate(gradients)]

  def store(
    self, new_gradients: Dict[int, Gradient], old_gradients: Sequence[Gradient]
  ) -> List[MaybeOp]:
    """Returns ops that store the large ones of some gradients.

    Args:
      new_gradients: The gradients, by index.
      old_gradients: The gradients that they replace, which must be made first.
    """
    stored = []
    for index, variable in self._variables.items():
      gradient = new_gradients.get(index)
      if (
        isinstance(gradient, Tensor)
        and gradient.dtype == variable.dtype
        and gradient.shape.is_fully_defined()
        and gradient.shape == variable.shape
      ):
        with control_deps.wait_for([gradient_ops.values(old_gradients[index])]):
          stored.append(self._store(index, gradient))
    return stored

  def stagger_stores(self, start: Optional[Operation]) -> None:
    """Has the ops since `start` make and store a few gradients at a time."""
    ordering.stagger_updates(start, self.list_variables())

  def clear(self, finite: Container[int] = ()) -> List[MaybeOp]:
    """Returns ops that set the sums to 0.

    On a CPU, the sums whose index is in `finite` keep their buffers.
    """
    filler = fills.Filler()
    uses_glibc = buffer_reuse.may_use_glibc()

    def clear_one(index: int) -> MaybeOp:
      variable = self._variables[index]
      with placement.on_device_of(variable):
        if uses_glibc and index in finite:
          # A variable is copied if a read of it is alive when it is written.
          return variable.assign_add(-self._read(index), read_value=False)
        return self._store(index, filler.full(variable.shape, variable.dtype))

    return list(self._build_in_groups(clear_one).values())

  def _build_in_groups(
    self, build: Callable[[int], ordering.ResultT]
  ) -> Dict[int, ordering.ResultT]:
    indices = list(self._variables)
    results = ordering.build_in_groups(
      self.list_variables(), lambda position: build(indices[position])
    )
    return dict(zip(indices, results))

  def _read(self, index: int) -> Tensor:
    with placement.on_device_of(self._variables[index]):
      return self._variables[index].read_value()

  def _store(self, index: int, value: Tensor) -> MaybeOp:
    with placement.on_device_of(self._variables[index]):
      return self._variables[index].assign(value, read_value=False)
