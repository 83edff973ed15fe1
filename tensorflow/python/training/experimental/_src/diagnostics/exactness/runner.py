"""Runs the model on batches that are put together from a sample's two halves.

A batch is named by its parts: "a" and "b" are the halves, and "r" is "a" in
reverse. So "ab" is the whole sample, and "aa" is the first half twice.

To save memory, a gradient is kept as a *sketch*: a random projection, which is
linear in the gradient and has about its norm.
"""

from typing import Any, Dict, List, Optional, Sequence, Tuple

import numpy as np

from ...compat.type_aliases import GradAndVar, Tensor
from ...gradients import gradient_ops
from .. import samples
from . import graph_clone

# A sketch has at most about this many numbers.
_SKETCH_SIZE = 2**16
# A gradient that is smaller than this share of the largest is mostly rounding.
_NOISE_FLOOR = 1e-2

Sketches = List[np.ndarray]  # One for the gradient of each variable.


class Runner:
  """Runs named batches on a clone of the user's graph.

  Attributes:
    permutation: The examples' indices. The first half is "a", and the next "b".
      It must not change once gradients have been computed.
  """

  def __init__(
    self,
    clone: graph_clone.GraphClone,
    sample: samples.Sample,
    grads_and_vars: Sequence[GradAndVar],
  ) -> None:
    self.permutation = np.arange(sample.size)
    self._clone, self._sample = clone, sample
    self._grads_and_vars = grads_and_vars
    self._cache: Dict[str, Sketches] = {}

  def gradients(self, batch: str) -> Sketches:
    """Returns the gradients on `batch`, from the variables' loaded values."""
    if batch not in self._cache:
      self._clone.reset_variables()
      self._cache[batch] = self.run_gradients(batch)
    return self._cache[batch]

  def run_gradients(self, batch: str) -> Sketches:
    """Computes the gradients with the variables as the last run left them."""
    fetches = [
      list(map(self._clone.clone_of, gradient_ops.component_tensors(gradient)))
      for gradient, _ in self._grads_and_vars
    ]
    gradients = self._clone.run(fetches, self._make_feeds(batch))
    return [
      _make_sketch(variable.shape.as_list(), *components)
      for components, (_, variable) in zip(gradients, self._grads_and_vars)
    ]

  def run_checksums(
    self, batch: str, tensors: Sequence[Tensor]
  ) -> List[Tuple[int, np.ndarray]]:
    """Returns each tensor's size, and a few sums that are linear in it."""
    if not tensors:
      return []
    fetches = list(map(self._clone.checksum_of, tensors))
    self._clone.reset_variables()
    return self._clone.run(fetches, self._make_feeds(batch))

  def _make_feeds(self, batch: str) -> Dict[Tensor, object]:
    half = self._sample.size // 2
    a, b, leftover = np.split(self.permutation, [half, 2 * half])
    parts = [{"a": a, "b": b, "r": a[::-1]}[letter] for letter in batch]
    if self._sample.is_fixed:  # An odd size needs this example in every batch.
      parts.append(leftover)
    return self._sample.make_feeds(np.concatenate(parts))


def _make_sketch(
  shape: List[Any], values: np.ndarray, indices: Optional[np.ndarray] = None
) -> np.ndarray:
  """Adds a gradient's rows, with pseudo-random signs, into a few buckets.

  Args:
    shape: The shape of the variable.
    values: A dense gradient, or the rows of a sparse one.
    indices: The indices of a sparse gradient's rows.
  """
  row_shape = shape[1:][-1:] if indices is None else shape[1:]
  row_size = max(int(np.prod(row_shape)), 1)
  rows = np.reshape(values, [-1, row_size])
  ids = np.arange(len(rows)) if indices is None else np.ravel(indices)
  ids = ids.astype(np.int64)
  num_buckets = max(min(_SKETCH_SIZE, int(np.prod(shape))) // row_size, 1)
  # The sign is a hash of the row, so that errors in many rows do not cancel.
  hashes = ids // num_buckets * 2654435761 + ids * 40503
  signs = 1.0 - 2 * (hashes >> 13 & 1)
  sketch = np.zeros([num_buckets, row_size])
  for start in range(0, len(rows), num_buckets):
    chunk = slice(start, start + num_buckets)
    signed_rows = rows[chunk].astype(np.float64) * signs[chunk, None]
    np.add.at(sketch, ids[chunk] % num_buckets, signed_rows)
  return sketch


def weighted_sum(
  factors: Sequence[float], gradients: Sequence[Sketches]
) -> Sketches:
  """Returns the sum of several runs' gradients, each times its factor."""
  return [
    np.sum([factor * x for factor, x in zip(factors, sketches)], axis=0)
    for sketches in zip(*gradients)
  ]


def relative_errors(
  actual: Sketches, expected: Sketches, variable_sizes: Sequence[int]
) -> List[float]:
  """Returns the norm of each difference, divided by the expected norm."""
  sqrt_sizes = np.sqrt(np.maximum(variable_sizes, 1))
  actual_norms = np.array([np.linalg.norm(x) for x in actual])
  expected_norms = np.array([np.linalg.norm(x) for x in expected])
  largest_rms = (np.maximum(actual_norms, expected_norms) / sqrt_sizes).max()
  floors = np.maximum(_NOISE_FLOOR * largest_rms * sqrt_sizes, 1e-300)
  distances = [np.linalg.norm(x - y) for x, y in zip(actual, expected)]
  return (distances / np.maximum(expected_norms, floors)).tolist()
