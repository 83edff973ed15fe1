"""Cuts a batch into micro-batches along the axis of its examples.

It also checks that what a user's function computes from a micro-batch has one
row for each example, so that the rows can be concatenated again.
"""

from typing import Any, Sequence, Tuple, Union

from tensorflow.python.framework import dtypes, ops, tensor_util
from tensorflow.python.ops import array_ops, math_ops
from tensorflow.python.util import nest

from ..compat import tf_compat, tf_graphs
from ..compat.type_aliases import MaybeOp, Nest, Tensor, TensorLike
from ..graph import assertions, control_deps, placement
from ..utils import arguments
from . import slicing

_UNEQUAL_SIZES = (
  "Give every tensor the same number of examples. The tensors of `batch` must "
  "share their first dimension, got"
)
_BAD_SIZE = "`micro_batch_size` must be an integer scalar of at least 1"
_SIZE_RULE = assertions.ScalarRule(lambda size: size >= 1, _BAD_SIZE)
_NOT_PER_EXAMPLE = (
  "What is joined over micro-batches must have one row for each example. "
  "Return a vector for each example, and reduce in `loss_fn` or afterwards. "
  "The numbers of examples and of rows are"
)


def check_micro_batch_size(size: Union[int, Tensor]) -> Union[int, Tensor]:
  """Returns a user's `micro_batch_size` as an int or an int32 tensor."""
  if not tensor_util.is_tensor(size):
    return arguments.check_positive_int(
      "micro_batch_size", size, ", or a tensor"
    )
  tensor = ops.convert_to_tensor(size)
  if not (tensor.dtype.is_integer and tensor.shape.is_compatible_with([])):
    raise ValueError(f"{_BAD_SIZE}, got {size!r}.")
  return _SIZE_RULE.enforce(math_ops.cast(tensor, dtypes.int32))


class Batch:
  """A nest of tensors that is cut along the first axis.

  Attributes:
    tensors: The tensors, as a flat list.
    micro_size: The largest number of examples in a micro-batch.
    size: The number of examples. It is an int if it is known statically.
    num_micro_batches: The number of micro-batches. The last may be short.
    static_micro_size: The size of every micro-batch, if they all have the same
      known size, and otherwise None.
  """

  def __init__(self, batch: Nest, micro_size: Union[int, Tensor]) -> None:
    self._structure = batch
    self.tensors = [_convert_input(value) for value in nest.flatten(batch)]
    if not self.tensors:
      raise ValueError("`batch` must hold at least one tensor.")
    static_sizes = [
      x.shape.as_list()[0] if x.shape else None for x in self.tensors
    ]
    if len(set(static_sizes) - {None}) > 1:
      raise ValueError(f"{_UNEQUAL_SIZES} {static_sizes}.")
    self.micro_size = micro_size
    self._is_compiled = tf_graphs.in_xla_function()
    self.static_micro_size = None
    size: Any = static_sizes[0]
    if None in static_sizes:
      size = _count_examples(self.tensors)
    elif isinstance(micro_size, int) and (
      size <= micro_size or size % micro_size == 0
    ):
      self.static_micro_size = min(size, micro_size)
    self.size = size
    self.num_micro_batches = (size + micro_size - 1) // micro_size

  def pack(self, tensors: Sequence[Tensor]) -> Nest:
    """Arranges a tensor for each of `self.tensors` as the batch is arranged."""
    return nest.pack_sequence_as(self._structure, tensors)

  def bounds(self, index: Union[int, Tensor]) -> Tuple[Tensor, Tensor]:
    """Returns where a micro-batch starts and ends."""
    start = ops.convert_to_tensor(index) * self.micro_size
    return start, math_ops.minimum(start + self.micro_size, self.size)

  def get_micro_batch(self, index: Union[int, Tensor]) -> Tuple[Nest, Tensor]:
    """Returns a micro-batch, and the number of examples in it."""
    start, end = self.bounds(index)
    if not self._is_compiled:
      slices = [self._slice_between(x, start, end) for x in self.tensors]
    elif self.static_micro_size is not None:
      size = self.static_micro_size
      slices = [slicing.slice_axis(x, 0, start, size) for x in self.tensors]
    else:
      raise ValueError(
        "With exact=False, XLA compiles micro-batches of one size only. Give "
        "the batch a static size that `micro_batch_size`, an int, divides; or "
        "compile only the model, by a function that `loss_fn` calls."
      )
    return self.pack(slices), end - start

  def check_static_rows(self, outputs: Sequence[Tensor]) -> None:
    """Refuses an output whose static shape has no row for each example."""
    size = self.static_micro_size
    for x in outputs:
      dims = x.shape.as_list()
      if not dims or not x.shape[:1].is_compatible_with([size]):
        raise ValueError(f"{_NOT_PER_EXAMPLE} {size} and {dims[:1]} in {x}.")

  def _slice_between(self, x: Tensor, start: Tensor, end: Tensor) -> Tensor:
    # The placeholder hides the size, even where the index is a constant. So a
    # dry run sees the same static shape as the loop does.
    rows = x[start : array_ops.placeholder_with_default(end, [])]
    if x.shape:
      rows.set_shape([self.static_micro_size, *x.shape.as_list()[1:]])
    return rows


def convert_outputs(outputs: Nest, description: str) -> Nest:
  """Converts what a user's function returns to dense tensors of known rank."""

  def convert(value: TensorLike) -> Tensor:
    try:
      tensor = ops.convert_to_tensor(value)
    except (TypeError, ValueError):
      tensor = None
    if tensor is None or tensor.shape.ndims is None:
      raise ValueError(
        f"{description} must be a nest of dense tensors whose rank is known, "
        f"got {value!r}. Pad it, or call its `set_shape`."
      )
    return tensor

  return nest.map_structure(convert, outputs)


def assert_rows(outputs: Sequence[Tensor], size: Tensor) -> MaybeOp:
  """Returns an op that fails the run unless each output has `size` rows."""
  if not outputs or tf_graphs.in_xla_function():
    return None
  num_rows = tf_compat.stack([array_ops.shape(x)[0] for x in outputs])
  with placement.on_host():
    all_equal = math_ops.reduce_all(math_ops.equal(num_rows, size))
    return tf_compat.assert_op(
      all_equal, [_NOT_PER_EXAMPLE, size, num_rows], summarize=20
    )


def _count_examples(tensors: Sequence[Tensor]) -> Tensor:
  """Returns the tensors' first dimension, and fails the run if they differ."""
  sizes = tf_compat.stack([array_ops.shape(x)[0] for x in tensors])
  if tf_graphs.in_xla_function():
    # XLA drops assertions, but cannot compile a stack of unequal shapes.
    columns = [array_ops.zeros(sizes[i : i + 1]) for i in range(len(tensors))]
    return array_ops.shape(tf_compat.stack(columns), name="equal_batch_sizes")[
      1
    ]
  with placement.on_host():
    all_equal = math_ops.reduce_all(math_ops.equal(sizes, sizes[0]))
    check = tf_compat.assert_op(
      all_equal, [_UNEQUAL_SIZES, sizes], summarize=20
    )
  return control_deps.identity_after([check], sizes[0])


def _convert_input(value: TensorLike) -> Tensor:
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
