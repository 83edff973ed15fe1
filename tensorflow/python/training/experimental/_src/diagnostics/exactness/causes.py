"""Finds the op at which accumulation stops being exact.

Whatever is per-example, constant, summed or averaged obeys

    T(ab) + T(ba) = T(aa) + T(bb)

for two halves a and b. So the cause is where that first fails, on the way to
the loss. This needs no batch axis and no table of ops.
"""

from typing import List, Mapping, Sequence, Set

import numpy as np

from ...compat import tf_graphs
from ...compat.type_aliases import Operation, Tensor
from . import runner
from . import structure as structure_lib

SIGNS = {"ab": 1, "ba": 1, "aa": -1, "bb": -1}


class Search:
  """Looks at the tensors behind some roots, in the four batches."""

  def __init__(
    self, structure: structure_lib.Structure, trials: runner.Runner
  ) -> None:
    self._structure, self._trials = structure, trials
    # Batches of one shape round alike, so this can be stricter.
    self._tolerance = structure.tolerance / 10

  def mixing(
    self, roots: Sequence[Tensor], weights: Mapping[str, float]
  ) -> List[Operation]:
    """The first ops that break the rule, with `weights` as well as without."""
    tensors = self._visible(roots)
    runs = [self._trials.folded(batch, tensors) for batch in SIGNS]
    kept: Set[str] = set()
    broken: Set[str] = set()
    for x, values in zip(tensors, zip(*runs)):
      sizes, sums = zip(*values)
      if len(set(sizes)) == 1 and np.isfinite(sums).all():
        options = [1] * len(SIGNS), [weights[batch] for batch in SIGNS]
        holds = any(self._holds(sums, factors) for factors in options)
        (kept if holds else broken).add(x.name)
    return self._first(roots, kept, broken)

  def growing(self, loss: Tensor) -> List[Operation]:
    """The first scalars that change when each example is there twice."""
    tensors = self._visible([loss])
    once, twice = (self._trials.folded(batch, tensors) for batch in ("a", "aa"))
    broken = {
      x.name
      for x, (size, a), (more, b) in zip(tensors, once, twice)
      if size == more
      and np.abs(a - b).max() > self._tolerance * np.abs(b).max()
    }
    return self._first([loss], {x.name for x in tensors} - broken, broken)

  def _visible(self, roots: Sequence[Tensor]) -> List[Tensor]:
    return list(
      filter(self._structure.can_fetch, self._structure.behind(roots))
    )

  def _holds(
    self, sums: Sequence[np.ndarray], factors: Sequence[float]
  ) -> bool:
    terms = [s * f * x for s, f, x in zip(SIGNS.values(), factors, sums)]
    return np.abs(sum(terms)).max() <= self._tolerance * np.abs(terms).max()

  def _first(
    self, roots: Sequence[Tensor], kept: Set[str], broken: Set[str]
  ) -> List[Operation]:
    """Walks back along what is broken: a fault that heals is no cause."""
    found: Set[Operation] = set()
    pending = self._next_broken(roots, kept, broken)
    seen = {x.name for x in pending}
    for x in pending:
      earlier = self._next_broken(self._structure.inputs(x), kept, broken)
      if not earlier:
        found.add(x.op)
      pending += [t for t in earlier if t.name not in seen]
      seen.update(t.name for t in earlier)
    return sorted(found, key=tf_graphs.op_id)

  def _next_broken(
    self, tensors: Sequence[Tensor], kept: Set[str], broken: Set[str]
  ) -> List[Tensor]:
    """The broken ones among `tensors`, or behind those that cannot be seen."""
    found, pending, seen = [], list(tensors), set()
    for x in pending:
      if x.name in seen or x.name in kept or not x.dtype.is_floating:
        continue
      seen.add(x.name)
      if x.name in broken:
        found.append(x)
      else:
        pending += self._structure.inputs(x)
    return found
