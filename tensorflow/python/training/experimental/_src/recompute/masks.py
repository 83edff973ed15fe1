"""Stores a boolean mask, such as dropout's, in one bit per element.

TensorFlow gives each boolean a byte. `pack` cuts the mask into eight equal
parts, and gives each part one bit of every byte of the result. Eight bytes are
viewed as one int64, so every shift and sum handles eight elements at once.
"""

from typing import Dict, List

import numpy as np
from tensorflow.python.framework import dtypes
from tensorflow.python.ops import array_ops, gen_bitwise_ops, math_ops

from ..compat import tf_graphs
from ..compat.type_aliases import Operation, Tensor
from ..gradients import gradient_ops
from ..graph import control_deps, placement

BITS_PER_BYTE = 8
_BYTES_PER_WORD = 8
_BITS_PER_WORD = BITS_PER_BYTE * _BYTES_PER_WORD
# For a mask with fewer elements, the ops cost more time than they save memory.
_MIN_ELEMENTS = 2**14
_SHIFTS = np.arange(BITS_PER_BYTE, dtype=np.int64)[:, None]
_LOW_BIT_OF_EACH_BYTE = np.int64(0x0101010101010101)


def is_worth_packing(tensor: Tensor) -> bool:
  """Whether the tensor is a mask that may be large."""
  size = tensor.shape.num_elements()
  return (
    tensor.dtype == dtypes.bool
    and (size is None or size >= _MIN_ELEMENTS)
    and not tf_graphs.in_xla_function()  # XLA plans its own memory.
  )


def pack(mask: Tensor) -> List[Tensor]:
  """Returns the mask's bits as an int64 vector, and the mask's shape."""
  with tf_graphs.outside_xla():
    flat = array_ops.reshape(mask, [-1])
    size = mask.shape.num_elements()
    if size is None or size % _BITS_PER_WORD:
      flat = gradient_ops.pad_rows(flat, -array_ops.size(flat) % _BITS_PER_WORD)
    num_words = array_ops.size(flat) // _BITS_PER_WORD
    parts = array_ops.reshape(
      math_ops.cast(flat, dtypes.uint8),
      [BITS_PER_BYTE, num_words, _BYTES_PER_WORD],
    )
    words = array_ops.bitcast(parts, dtypes.int64)
    shifted = gen_bitwise_ops.left_shift(words, _SHIFTS)
    return [math_ops.reduce_sum(shifted, 0), array_ops.shape(mask)]


def unpack(bits: Tensor, shape: Tensor) -> Tensor:
  """Returns the mask for the two results of `pack`."""
  with tf_graphs.outside_xla():
    words = gen_bitwise_ops.right_shift(bits[None], _SHIFTS)
    words = gen_bitwise_ops.bitwise_and(words, _LOW_BIT_OF_EACH_BYTE)
    padded = math_ops.cast(array_ops.bitcast(words, dtypes.uint8), dtypes.bool)
    size = math_ops.reduce_prod(shape)
    return array_ops.reshape(array_ops.reshape(padded, [-1])[:size], shape)


class PackedMasks:
  """The masks of one forward pass, each of which is packed only once."""

  def __init__(self) -> None:
    self._packed: Dict[str, List[Tensor]] = {}

  def unpack_after(self, mask: Tensor, trigger: Operation) -> Tensor:
    """Returns a copy of `mask` that is unpacked once `trigger` has run."""
    with placement.on_device(mask.device):
      if mask.name not in self._packed:
        self._packed[mask.name] = pack(mask)
      bits, shape = self._packed[mask.name]
      unpacked = unpack(control_deps.identity_after([trigger], bits), shape)
    unpacked.set_shape(mask.shape)
    return unpacked
