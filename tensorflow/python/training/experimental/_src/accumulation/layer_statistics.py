"""Lets a layer, such as batch norm, sum statistics beside the gradients.

A window is the group of micro-batches that add up to one update. A layer that
sums over the window updates its moving statistics once per update, as it would
for one large batch.
"""

from typing import (
  Callable,
  Dict,
  Iterable,
  List,
  NamedTuple,
  Optional,
  Sequence,
  Set,
  Tuple,
)

from ..compat import tf_graphs, tf_sessions
from ..compat.type_aliases import (
  GradsAndVars,
  Loss,
  MaybeOp,
  Operation,
  Tensor,
  Variable,
)
from ..gradients import gradient_ops
from ..graph import traversal, variable_access


class Statistic(NamedTuple):
  """A value that a layer sums over the window.

  Attributes:
    owner: The variable that the sum updates.
    value: This micro-batch's term, a float64 tensor of static shape.
    apply: Maps the window's sum to an op that runs with each applied update.
    weights: The trainable variables of the layer.
  """

  owner: Variable
  value: Tensor
  apply: Callable[[Tensor], MaybeOp]
  weights: Sequence[Variable] = ()


class Registry:
  """The statistics that layers register with one optimizer in one graph."""

  def __init__(self) -> None:
    # Each statistic has a witness: an op that runs whenever its layer does.
    self._registered: List[Tuple[Statistic, Operation]] = []
    self._losses: List[Tensor] = []
    # The ids of the owners that the train op updates, once it is built.
    self._taken: Optional[Set[int]] = None
    self._checked_fetches: Set[Operation] = set()

  def register(self, statistic: Statistic, witness: Operation) -> None:
    """Records `statistic`, which is used if training needs the op `witness`."""
    if self._taken is not None and id(statistic.owner) not in self._taken:
      raise ValueError(
        f"{statistic.owner.name} would never be updated, since the optimizer's "
        "train op is built already. Build the layer before `minimize`."
      )
    if not self._registered:
      tf_sessions.guard_fetches(witness.graph, self._check_fetch)
    self._registered.append((statistic, witness))

  def note_loss(self, loss: Loss) -> None:
    """Records a loss whose layers count, even if no gradient needs them."""
    if self._registered and isinstance(loss, Tensor):
      self._losses.append(loss)

  def collect(self, pairs: GradsAndVars) -> List[Statistic]:
    """Returns one statistic per owner, from the layers behind these gradients.

    That leaves out evaluation towers, and other replicas' layers.
    """
    if not self._registered:
      return []
    gradients = [gradient_ops.values(g) for g, _ in pairs if g is not None]
    needed = _find_needed_ops(tensor.op for tensor in gradients + self._losses)
    self._losses = []
    by_owner: Dict[int, Statistic] = {}
    for statistic, witness in self._registered:
      if witness in needed:
        if id(statistic.owner) in by_owner:
          value = by_owner[id(statistic.owner)].value + statistic.value
          statistic = statistic._replace(value=value)
        by_owner[id(statistic.owner)] = statistic
    for statistic, _ in self._registered:
      if id(statistic.owner) not in by_owner:
        _check_not_fed(statistic, pairs)
    return list(by_owner.values())

  def freeze(self, taken: List[Statistic]) -> None:
    """Records that the train op is built, with these statistics."""
    self._taken = {id(statistic.owner) for statistic in taken}

  def _check_fetch(self, fetched: Operation) -> None:
    """Refuses to train through a layer whose statistics nothing would move.

    This check waits for a fetch, since the layer's own optimizer may still get
    a train op while the graph is being built.
    """
    if fetched in self._checked_fetches:
      return
    taken = self._taken or set()
    untaken = [
      (statistic, witness)
      for statistic, witness in self._registered
      if id(statistic.owner) not in taken
    ]
    needed = _find_needed_ops([fetched]) if untaken else set()
    stuck = [statistic for statistic, witness in untaken if witness in needed]
    with fetched.graph.as_default():
      if stuck and variable_access.trainable_variables(
        variable_access.handles_written_by(needed)
      ):
        raise ValueError(
          f"{stuck[0].owner.name} would never be updated, since {fetched.name} "
          "trains through that layer, but the optimizer that the layer was "
          "given never does. Give `batch_normalization` the optimizer that "
          "trains it, or `trainable=False`."
        )
    self._checked_fetches.add(fetched)


def _check_not_fed(statistic: Statistic, pairs: GradsAndVars) -> None:
  """Refuses a gradient of the layer that comes from a feed, not from a loss."""
  for gradient, variable in pairs:
    if gradient is not None and any(variable is w for w in statistic.weights):
      values = gradient_ops.values(gradient)
      is_fed = any(
        op.type == "Placeholder" for op in _find_needed_ops([values.op])
      )
      if (
        is_fed
        and variable_access.find_source_variable(values, [variable]) is None
      ):
        raise ValueError(
          f"{statistic.owner.name} would never be updated, since the gradient "
          f"of {variable.name} is fed, and the train op does not run the "
          "layer. Compute and apply the gradients in one run."
        )


def _find_needed_ops(roots: Iterable[Operation]) -> Set[Operation]:
  """Returns the ancestors of `roots`, and the originals of recomputed ones."""
  needed = traversal.ancestors_across_captures(roots)
  return needed.union(map(tf_graphs.original_op, needed))
