"""Runs batches that are made of a sample's halves, a and b."""

from typing import (
  Any,
  Dict,
  List,
  Optional,
  Sequence,
  Tuple,
)

import numpy as np

from ...compat.type_aliases import GradAndVar, Tensor
from ...gradients import gradient_ops
from ..samples import Sample
from . import graph_clone

# A gradient is kept as a sketch of at most about this many numbers.
_SKETCH = 2**16
# A gradient that is smaller than this share of the largest is mostly rounding.
_FLOOR = 1e-2

Sketches = List[np.ndarray]


class Runner:
  """Names a batch by its halves: "a", "ab", "bb" and so on.

  Attributes:
    order: The examples, of which the first half is a and the next is b.
  """

  def __init__(
    self,
    twin: graph_clone.GraphClone,
    sample: Sample,
    pairs: Sequence[GradAndVar],
  ) -> None:
    self._twin, self._sample, self._pairs = twin, sample, pairs
    self.order = np.arange(sample.size)
    self._known: Dict[str, Sketches] = {}

  def gradients(self, batch: str) -> Sketches:
    if batch not in self._known:
      self._twin.reset()
      self._known[batch] = self.gradients_again(batch)
    return self._known[batch]

  def gradients_again(self, batch: str) -> Sketches:
    """They are computed with the variables as the last run left them."""
    fetches = [
      [self._twin.own(x) for x in gradient_ops.component_tensors(g)]
      for g, _ in self._pairs
    ]
    found = self._twin.run(fetches, self._feeds(batch))
    return [
      _sketch(v.shape.as_list(), *x) for x, (_, v) in zip(found, self._pairs)
    ]

  def folded(
    self, batch: str, tensors: Sequence[Tensor]
  ) -> List[Tuple[int, np.ndarray]]:
    """For each tensor, its size and sums that are linear in it."""
    if not tensors:
      return []
    fetches = list(map(self._twin.folded, tensors))
    self._twin.reset()
    return self._twin.run(fetches, self._feeds(batch))

  def _feeds(self, batch: str) -> Dict[Tensor, object]:
    half = self._sample.size // 2
    a, b = self.order[:half], self.order[half : 2 * half]
    parts = [{"a": a, "b": b, "r": a[::-1]}[letter] for letter in batch]
    if self._sample.is_fixed:  # An odd example is in every batch.
      parts.append(self.order[2 * half :])
    rows = np.concatenate(parts)
    chosen = {k: x[rows] for k, x in self._sample.arrays.items()}
    return {**self._sample.others, **chosen}


def _sketch(
  shape: List[Any], values: np.ndarray, ids: Optional[np.ndarray] = None
) -> np.ndarray:
  """Few numbers that are linear in a gradient, and have about its norm."""
  width = max(int(np.prod(shape[1:] if ids is not None else shape[1:][-1:])), 1)
  rows = np.reshape(values, [-1, width])
  ids = np.arange(len(rows)) if ids is None else np.ravel(ids)
  height = max(min(_SKETCH, int(np.prod(shape))) // width, 1)
  ids = ids.astype(np.int64)
  # A hash of the row, so that errors in many rows do not cancel.
  signs = 1.0 - 2 * ((ids // height * 2654435761 + ids * 40503) >> 13 & 1)
  sketch = np.zeros([height, rows.shape[1]])
  for start in range(0, len(rows), height):
    chunk = slice(start, start + height)
    np.add.at(
      sketch,
      ids[chunk] % height,
      rows[chunk].astype(np.float64) * signs[chunk, None],
    )
  return sketch


def combined(*terms: Tuple[float, Sketches]) -> Sketches:
  """The sum of these (factor, gradients)."""
  by_variable = zip(*(sketches for _, sketches in terms))
  return [
    np.sum([factor * x for (factor, _), x in zip(terms, each)], 0)
    for each in by_variable
  ]


def errors(got: Sketches, want: Sketches, sizes: Sequence[int]) -> List[float]:
  """For each variable, the norm of the difference over that of `want`."""
  roots = np.sqrt(np.maximum(sizes, 1))
  norms = np.array([[np.linalg.norm(x) for x in each] for each in (got, want)])
  floors = np.maximum(_FLOOR * (norms / roots).max() * roots, 1e-300)
  gaps = [np.linalg.norm(x - y) for x, y in zip(got, want)]
  return (gaps / np.maximum(norms[1], floors)).tolist()
