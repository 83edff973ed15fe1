"""Keeps a boolean mask in one bit for each unit, and not in a byte."""

from typing import Dict, List

import numpy as np
from tensorflow.python.framework import dtypes
from tensorflow.python.ops import array_ops, gen_bitwise_ops, math_ops

from ..compat import tf_graphs
from ..compat.type_aliases import Operation, Tensor
from ..gradients import gradient_ops
from ..graph import control_deps, placement

BITS = 8
# For a smaller one, the ops cost more time than they save memory.
_FEWEST_UNITS = 2**14
# The mask is cut into eight parts, and each gets one bit of every byte. So all
# arithmetic is on words of eight units.
_WORD = 8
_SHIFTS = np.arange(BITS, dtype=np.int64)[:, None]
_LOW_BITS = np.int64(0x0101010101010101)


def is_worth_packing(tensor: Tensor) -> bool:
  units = tensor.shape.num_elements()
  return (
    tensor.dtype == dtypes.bool
    and (units is None or units >= _FEWEST_UNITS)
    and not tf_graphs.in_xla_function()  # It plans its own memory.
  )


def pack(mask: Tensor) -> List[Tensor]:
  """The mask's bits, and its shape."""
  with tf_graphs.outside_xla():
    flat, units = array_ops.reshape(mask, [-1]), mask.shape.num_elements()
    if units is None or units % (BITS * _WORD):
      flat = gradient_ops.pad_rows(flat, -array_ops.size(flat) % (BITS * _WORD))
    count = array_ops.size(flat) // (BITS * _WORD)
    parts = array_ops.reshape(
      math_ops.cast(flat, dtypes.uint8), [BITS, count, _WORD]
    )
    words = array_ops.bitcast(parts, dtypes.int64)
    shifted = gen_bitwise_ops.left_shift(words, _SHIFTS)
    return [math_ops.reduce_sum(shifted, 0), array_ops.shape(mask)]


def unpack(bits: Tensor, shape: Tensor) -> Tensor:
  with tf_graphs.outside_xla():
    words = gen_bitwise_ops.right_shift(bits[None], _SHIFTS)
    words = gen_bitwise_ops.bitwise_and(words, _LOW_BITS)
    flat = math_ops.cast(array_ops.bitcast(words, dtypes.uint8), dtypes.bool)
    units = math_ops.reduce_prod(shape)
    return array_ops.reshape(array_ops.reshape(flat, [-1])[:units], shape)


class Packed:
  """The masks of one forward pass, each of which is packed once."""

  def __init__(self) -> None:
    self._parts: Dict[str, List[Tensor]] = {}

  def after(self, mask: Tensor, op: Operation) -> Tensor:
    """`mask` again, unpacked once `op` has run."""
    with placement.on_device(mask.device):
      if mask.name not in self._parts:
        self._parts[mask.name] = pack(mask)
      bits, shape = self._parts[mask.name]
      late = unpack(control_deps.identity_after([op], bits), shape)
    late.set_shape(mask.shape)
    return late
