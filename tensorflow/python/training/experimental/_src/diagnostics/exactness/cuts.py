"""Cuts a sample into micro-batches, in several uneven ways."""

from typing import Dict, List, NamedTuple, Optional, Sequence

import numpy as np

from ...compat.type_aliases import Tensor
from .. import samples

# The indices of a batch's examples in the sample.
Batch = Sequence[int]
# Each cut gives its first micro-batch about this share of the examples.
_SHARES = 0.4, 0.7, 0.25, 0.6


class Cut(NamedTuple):
  """Two ways to deal out the same examples, which must give one gradient.

  Attributes:
    micro_batches: The first way.
    reference: The whole sample or, if the size is fixed, other micro-batches.
  """

  micro_batches: Sequence[Batch]
  reference: Sequence[Batch]


def list_cuts(sample: samples.Sample) -> List[Cut]:
  """Returns cuts of a sample that has two examples or more."""
  random = np.random.RandomState(0)
  # Two examples can only be cut evenly, unless one comes twice.
  whole = [0, 1, 1] if sample.size == 2 and not sample.is_fixed else None
  whole = whole or list(range(sample.size))
  cuts, order = [], whole
  for share in _SHARES:
    if sample.is_fixed:
      half = len(order) // 2
      a, b, odd = order[:half], order[half : 2 * half], order[2 * half :]
      mixed = [a + b + odd, b[::-1] + a[::-1] + odd]
      cuts.append(Cut([a + a + odd, b + b + odd], mixed))
    else:
      size = min(max(round(share * len(order)), 1), len(order) - 1)
      size -= 2 * size == len(order)
      cuts.append(Cut([order[:size], order[size:]], [whole]))
    order = random.permutation(whole).tolist()
  return cuts


def trim_padding(sample: samples.Sample, batch: Batch) -> Dict[Tensor, object]:
  """Returns feeds in which each sequence is padded to the batch's longest."""
  feeds = sample.make_feeds(np.array(batch))
  for tensor, array in sample.arrays.items():
    is_open = array.ndim > 1 and (
      tensor.shape.ndims is None or tensor.shape.as_list()[1] is None
    )
    lengths = _find_lengths(sample, array) if is_open else None
    if lengths is not None:
      feeds[tensor] = array[list(batch), : max(lengths[list(batch)].max(), 1)]
  return feeds


def _find_lengths(
  sample: samples.Sample, array: np.ndarray
) -> Optional[np.ndarray]:
  """Returns the sample's own lengths for an array, or else counts them."""
  width = array.shape[1]
  for lengths in sample.arrays.values():
    if lengths.ndim == 1 and lengths.dtype.kind in "iu":
      padding = array[np.arange(width) >= lengths[:, None]]
      if lengths.max() == width and len(np.unique(padding)) == 1:
        return lengths
  if not array.size:
    return None
  values, counts = np.unique(array[:, -1], return_counts=True)
  is_real = (array != values[counts.argmax()]).reshape(len(array), width, -1)
  return (is_real.any(2) * np.arange(1, width + 1)).max(1)
