"""Statistics that layers have summed over the window, beside the gradients."""

from typing import Any, Callable, Dict, List, NamedTuple, Optional, Set, Tuple

from ..base import tf_compat
from ..gradients import gradient_ops
from ..graph import ancestry


class Tally(NamedTuple):
  """A statistic that is summed beside the gradients, such as batch norm's.

  Attributes:
    owner: The variable that it moves.
    value: This micro-batch's term, a float64 tensor of static shape.
    apply: Maps the window's total to an op, run with each applied update.
  """

  owner: Any
  value: Any
  apply: Callable[[Any], Any]


class Registry:
  """The tallies that layers offer one optimizer in one graph."""

  def __init__(self) -> None:
    self._offered: List[Tuple[Tally, Any]] = []
    self._losses: List[Any] = []
    self._taken: Optional[Set[int]] = None

  def offer(self, tally: Tally, witness: Any) -> None:
    """Offers `tally`, which counts if training needs the op `witness`."""
    if self._taken is not None and id(tally.owner) not in self._taken:
      raise ValueError(
        f"{tally.owner.name} would never move, since the optimizer's train op "
        "is built already. Build the layer before `minimize`."
      )
    self._offered.append((tally, witness))

  def note_loss(self, loss: Any) -> None:
    if self._offered and isinstance(loss, tf_compat.Tensor):
      self._losses.append(loss)

  def behind(self, pairs: gradient_ops.Pairs) -> List[Tally]:
    """One tally per owner, from the layers that these gradients come from.

    That leaves out evaluation towers, and other replicas' layers.
    """
    if not self._offered:
      return []
    ends = [gradient_ops.values(g) for g, _ in pairs if g is not None]
    needed = ancestry.ancestors(tensor.op for tensor in ends + self._losses)
    self._losses = []
    found: Dict[int, Tally] = {}
    for tally, witness in self._offered:
      if witness in needed:
        if id(tally.owner) in found:
          value = found[id(tally.owner)].value + tally.value
          tally = tally._replace(value=value)
        found[id(tally.owner)] = tally
    return list(found.values())

  def close(self, taken: List[Tally]) -> None:
    """Records that the train op is built, with these tallies."""
    self._taken = {id(tally.owner) for tally in taken}
