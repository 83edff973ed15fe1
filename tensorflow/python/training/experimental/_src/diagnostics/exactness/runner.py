"""Runs the model on batches of a sample's examples.

To save memory, a gradient is kept as a *sketch*: a random projection, which is
linear in the gradient and has about its norm.
"""

from typing import Any, Dict, List, NamedTuple, Optional, Sequence, Tuple

import numpy as np
from tensorflow.python.framework import errors

from ...compat.type_aliases import GradAndVar, Tensor
from ...gradients import gradient_ops
from .. import samples
from . import cuts, graph_clone

# A sketch has at most about this many numbers.
_SKETCH_SIZE = 2**16
# A gradient that is smaller than this share of the largest is mostly rounding.
_NOISE_FLOOR = 1e-2

Sketches = List[np.ndarray]  # One for the gradient of each variable.


class Result(NamedTuple):
  """One batch's gradients, the user's `weight`, and the loss's divisor."""

  gradients: Sketches
  weight: float
  divisor: float


class Runner:
  """Runs batches on a clone of the user's graph."""

  def __init__(
    self,
    clone: graph_clone.GraphClone,
    sample: samples.Sample,
    grads_and_vars: Sequence[GradAndVar],
    counts: Tuple[Tensor, Tensor],
  ) -> None:
    """`counts` are the clone's tensors for a result's weight and divisor."""
    self._clone, self._sample = clone, sample
    self._grads_and_vars, self._counts = grads_and_vars, counts
    self._results: Dict[Tuple[int, ...], Result] = {}

  def find_result(self, batch: cuts.Batch) -> Result:
    """Returns the result from the variables' loaded values."""
    if tuple(batch) not in self._results:
      self._clone.reset_variables()
      self._results[tuple(batch)] = self.run(batch)
    return self._results[tuple(batch)]

  def run(self, batch: cuts.Batch) -> Result:
    """Computes a result with the variables as the last run left them."""
    gradients = [
      list(map(self._clone.clone_of, gradient_ops.component_tensors(gradient)))
      for gradient, _ in self._grads_and_vars
    ]
    fetches = gradients, self._counts
    try:
      values = self._clone.run(
        fetches, self._sample.make_feeds(np.array(batch))
      )
    except errors.InvalidArgumentError:
      # A decoder may stop at the longest row, and expect no more padding.
      self._clone.reset_variables()
      values = self._clone.run(fetches, cuts.trim_padding(self._sample, batch))
    sketches = [
      _make_sketch(variable.shape.as_list(), *components)
      for components, (_, variable) in zip(values[0], self._grads_and_vars)
    ]
    return Result(sketches, *map(float, values[1]))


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
  """Adds up runs' gradients, each times its factor. Even NaN times 0 is 0."""
  return [
    sum(
      (factor * x for factor, x in zip(factors, sketches) if factor),
      np.zeros_like(sketches[0]),
    )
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
