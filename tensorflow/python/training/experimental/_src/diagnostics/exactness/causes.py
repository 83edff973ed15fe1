"""Finds the op at which accumulation stops being exact.

A tensor T that is per-example, constant, summed or averaged is *additive*:

    T(ab) + T(ba) = T(aa) + T(bb)

for batches that are made of a sample's halves a and b. So the cause is the op
at which that first fails, on the way to the loss. This needs no batch axis and
no table of ops.
"""

from typing import List, Mapping, Sequence, Set

import numpy as np

from ...compat import tf_graphs
from ...compat.type_aliases import Operation, Tensor
from ...graph import traversal
from . import runner as runner_lib
from . import structure as structure_lib

# The four batches of the equation, with their signs if it is set equal to 0.
BATCH_SIGNS = {"ab": 1, "ba": 1, "aa": -1, "bb": -1}


class CauseFinder:
  """Compares the values that a model's tensors have in several batches."""

  def __init__(
    self, structure: structure_lib.Structure, runner: runner_lib.Runner
  ) -> None:
    self._structure, self._runner = structure, runner
    # Batches of one shape round alike, so this can be stricter.
    self._tolerance = structure.tolerance / 10

  def find_mixing_ops(
    self, root: Tensor, weights: Mapping[str, float]
  ) -> List[Operation]:
    """Returns the first ops before `root` whose outputs are not additive.

    Args:
      root: The loss, or a gradient.
      weights: The weight of each batch. A tensor also passes if its product
        with the weight is additive, as that of a mean over tokens is.
    """
    tensors = self._list_fetchable_ancestors(root)
    runs = [self._runner.run_checksums(batch, tensors) for batch in BATCH_SIGNS]
    signs = list(BATCH_SIGNS.values())
    weighted_signs = [sign * weights[x] for x, sign in BATCH_SIGNS.items()]
    passed: Set[str] = set()
    failed: Set[str] = set()
    for tensor, checksums in zip(tensors, zip(*runs)):
      sizes, sums = zip(*checksums)
      if len(set(sizes)) > 1 or not np.isfinite(sums).all():
        continue  # These values cannot be compared.
      if self._cancels(sums, signs) or self._cancels(sums, weighted_signs):
        passed.add(tensor.name)
      else:
        failed.add(tensor.name)
    return self._find_first_failures(root, passed, failed)

  def find_summing_ops(self, loss: Tensor) -> List[Operation]:
    """Returns the first reductions that change if each example comes twice."""
    tensors = self._list_fetchable_ancestors(loss)
    once = self._runner.run_checksums("a", tensors)
    twice = self._runner.run_checksums("aa", tensors)
    failed = {
      tensor.name
      for tensor, (size, sums), (size_2, sums_2) in zip(tensors, once, twice)
      if size == size_2
      and np.abs(sums - sums_2).max() > self._tolerance * np.abs(sums_2).max()
    }
    passed = {tensor.name for tensor in tensors} - failed
    return self._find_first_failures(loss, passed, failed)

  def _list_fetchable_ancestors(self, root: Tensor) -> List[Tensor]:
    ancestors = self._structure.behind([root])
    return list(filter(self._structure.can_fetch, ancestors))

  def _cancels(
    self, sums: Sequence[np.ndarray], factors: Sequence[float]
  ) -> bool:
    terms = [factor * x for factor, x in zip(factors, sums)]
    return np.abs(sum(terms)).max() <= self._tolerance * np.abs(terms).max()

  def _find_first_failures(
    self, root: Tensor, passed: Set[str], failed: Set[str]
  ) -> List[Operation]:
    """Follows failed tensors back from `root`, and returns where they begin.

    The search stops at a tensor that passed, since a fault that cancels out
    before the root is no cause. It looks through tensors that were not tested.
    """

    def inputs_if_untested(x: Tensor) -> List[Tensor]:
      is_tested = x.name in passed or x.name in failed
      if is_tested or not x.dtype.is_floating:
        return []
      return self._structure.inputs(x)

    def nearest_failures(tensors: Sequence[Tensor]) -> List[Tensor]:
      reached = traversal.walk(tensors, inputs_if_untested, key=id)
      return [x for x in reached if x.name in failed and x.dtype.is_floating]

    def earlier_failures(x: Tensor) -> List[Tensor]:
      return nearest_failures(self._structure.inputs(x))

    chain = traversal.walk(nearest_failures([root]), earlier_failures, key=id)
    causes = {x.op for x in chain if not earlier_failures(x)}
    return sorted(causes, key=tf_graphs.op_id)
