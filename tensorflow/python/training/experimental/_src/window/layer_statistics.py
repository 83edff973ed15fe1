"""Statistics that layers have summed over the window, beside the gradients."""

from typing import Callable, Dict, List, NamedTuple, Optional, Set, Tuple

from ..base import tf_graphs
from ..base.aliases import Effect, Loss, Operation, Pairs, Tensor, Variable
from ..gradients import gradient_ops
from ..graph import ancestry


class Statistic(NamedTuple):
  """What a layer sums beside the gradients, such as batch norm's.

  Attributes:
    owner: The variable that it moves.
    value: This micro-batch's term, a float64 tensor of static shape.
    apply: Maps the window's total to an op, run with each applied update.
  """

  owner: Variable
  value: Tensor
  apply: Callable[[Tensor], Effect]


class Registry:
  """The statistics that layers offer one optimizer in one graph."""

  def __init__(self) -> None:
    self._offered: List[Tuple[Statistic, Operation]] = []
    self._losses: List[Tensor] = []
    self._taken: Optional[Set[int]] = None

  def offer(self, statistic: Statistic, witness: Operation) -> None:
    """Offers `statistic`, which counts if training needs the op `witness`."""
    if self._taken is not None and id(statistic.owner) not in self._taken:
      raise ValueError(
        f"{statistic.owner.name} would never move, since the optimizer's "
        "train op is built already. Build the layer before `minimize`."
      )
    self._offered.append((statistic, witness))

  def note_loss(self, loss: Loss) -> None:
    if self._offered and isinstance(loss, Tensor):
      self._losses.append(loss)

  def behind(self, pairs: Pairs) -> List[Statistic]:
    """One statistic per owner, from the layers that these gradients come from.

    That leaves out evaluation towers, and other replicas' layers.
    """
    if not self._offered:
      return []
    ends = [gradient_ops.values(g) for g, _ in pairs if g is not None]
    needed = ancestry.ancestors(tensor.op for tensor in ends + self._losses)
    needed.update(list(map(tf_graphs.origin, needed)))  # Recomputed ops.
    self._losses = []
    found: Dict[int, Statistic] = {}
    for statistic, witness in self._offered:
      if witness in needed:
        if id(statistic.owner) in found:
          value = found[id(statistic.owner)].value + statistic.value
          statistic = statistic._replace(value=value)
        found[id(statistic.owner)] = statistic
    return list(found.values())

  def freeze(self, taken: List[Statistic]) -> None:
    """Records that the train op is built, with these statistics."""
    self._taken = {id(statistic.owner) for statistic in taken}
