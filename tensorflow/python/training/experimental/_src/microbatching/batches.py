"""Cuts a batch into micro-batches."""

from typing import Any, List, Tuple, Union

from tensorflow.python.framework import dtypes, ops, tensor_util
from tensorflow.python.ops import array_ops, math_ops
from tensorflow.python.util import nest

from ..compat import tf_compat, tf_graphs
from ..compat.type_aliases import Nest, Tensor, TensorLike
from ..graph import assertions, control_deps, placement
from ..utils import arguments

_DISAGREE = "The tensors of `batch` must share their first dimension, got"
_SIZE = "`micro_batch_size` must be an integer scalar of at least 1"
_SIZE_RULE = assertions.ScalarRule(lambda size: size >= 1, _SIZE)


def check_micro_batch_size(size: Union[int, Tensor]) -> Union[int, Tensor]:
  """A user's `micro_batch_size`, as an int or an int32 tensor."""
  if not tensor_util.is_tensor(size):
    return arguments.check_positive_int(
      "micro_batch_size", size, ", or a tensor"
    )
  tensor = ops.convert_to_tensor(size)
  if not (tensor.dtype.is_integer and tensor.shape.is_compatible_with([])):
    raise ValueError(f"{_SIZE}, got {size!r}.")
  return _SIZE_RULE.enforce(math_ops.cast(tensor, dtypes.int32))


class Batch:
  """A nest of tensors, cut along the first dimension.

  Attributes:
    count: The number of micro-batches.
    size: The number of examples; an int if it is known.
    static_size: That of each micro-batch, if it is one known number.
  """

  def __init__(self, batch: Nest, micro_size: Union[int, Tensor]) -> None:
    self._structure = batch
    self._tensors = [_checked(tensor) for tensor in nest.flatten(batch)]
    if not self._tensors:
      raise ValueError("`batch` must hold at least one tensor.")
    known = [t.shape.as_list()[0] if t.shape else None for t in self._tensors]
    if len(set(known) - {None}) > 1:
      raise ValueError(f"{_DISAGREE} {known}.")
    self._micro_size = micro_size
    self.static_size = None
    self._is_compiled = tf_graphs.in_xla_function()
    size: Any = known[0]
    if None in known:
      sizes = tf_compat.stack([array_ops.shape(t)[0] for t in self._tensors])
      with placement.on_host():
        agree = math_ops.reduce_all(math_ops.equal(sizes, sizes[0]))
        check = tf_compat.assert_op(agree, [_DISAGREE, sizes], summarize=20)
      size = control_deps.identity_after([check], sizes[0])
    elif isinstance(micro_size, int) and (
      size <= micro_size or size % micro_size == 0
    ):
      self.static_size = min(size, micro_size)
    self.size = size
    self.count = (size + micro_size - 1) // micro_size

  def bounds(self, index: Union[int, Tensor]) -> Tuple[Tensor, Tensor]:
    """Where a micro-batch starts and ends."""
    start = ops.convert_to_tensor(index) * self._micro_size
    return start, math_ops.minimum(start + self._micro_size, self.size)

  def get(self, index: Union[int, Tensor]) -> Tuple[Nest, Tensor]:
    """A micro-batch, and the number of examples in it."""
    start, end = self.bounds(index)
    if self._is_compiled:
      return self._packed(self._of_one_size(start)), end - start
    parts = []
    for tensor in self._tensors:
      # Of unknown size until told, even where `index` is a constant.
      part = tensor[start : array_ops.placeholder_with_default(end, [])]
      if tensor.shape:
        part.set_shape([self.static_size, *tensor.shape.as_list()[1:]])
      parts.append(part)
    return self._packed(parts), end - start

  def _packed(self, parts: List[Tensor]) -> Nest:
    return nest.pack_sequence_as(self._structure, parts)

  def _of_one_size(self, start: Tensor) -> List[Tensor]:
    if self.static_size is None:
      raise ValueError(
        "XLA compiles micro-batches of one size only. Give the batch a static "
        "size that `micro_batch_size`, an int, divides; or compile only the "
        "model, with `jit_compile` on a function that `loss_fn` calls."
      )
    return self.cut(start, self.static_size)

  def cut(
    self, start: Union[int, Tensor], size: Union[int, Tensor]
  ) -> List[Tensor]:
    """`size` examples of each tensor. For XLA, it must follow from shapes."""
    return [self._rows(tensor, start, size) for tensor in self._tensors]

  def _rows(
    self, tensor: Tensor, start: Union[int, Tensor], size: Union[int, Tensor]
  ) -> Tensor:
    # Each axis gets its length. For a length of -1, or a slice by `[a:b]`, XLA
    # pads the whole batch to twice its size on every axis.
    shape, known = array_ops.shape(tensor), tensor.shape
    zeros = array_ops.zeros_like(shape[1:])
    if self._is_compiled:  # XLA checks a slice even in a loop of no turns.
      after = array_ops.concat(
        [[math_ops.maximum(size - shape[0], 0)], zeros], 0
      )
      before = array_ops.zeros_like(shape)
      tensor = array_ops.pad(tensor, tf_compat.stack([before, after], 1))
    part = array_ops.slice(
      tensor,
      array_ops.concat([[start], zeros], 0),
      array_ops.concat([[size], shape[1:]], 0),
    )
    if known.ndims is not None:
      rows = size if isinstance(size, int) else None
      part.set_shape([rows, *known.as_list()[1:]])
    return part


def _checked(value: TensorLike) -> Tensor:
  try:
    tensor = ops.convert_to_tensor(value)
  except (TypeError, ValueError) as error:
    raise ValueError(
      f"`batch` must be a nest of dense tensors, got {value!r}. Pad sparse and "
      "ragged tensors first."
    ) from error
  if tensor.shape.ndims == 0:
    raise ValueError(
      f"`batch` holds a scalar, {value!r}, which cannot be cut. Let `loss_fn` "
      "use it directly."
    )
  return tensor
