"""The ways in which `scan` can combine the terms of its iterations.

An accumulator has three methods. `init` makes the carry, which is the state
that the loop passes from one iteration to the next. `update` takes one term
into the carry, and `finalize` turns the last carry into the result.
"""

import abc
from typing import Any, Callable, NamedTuple, Optional, Sequence, Tuple, Union

from tensorflow.python.framework import constant_op, dtypes, ops
from tensorflow.python.ops import array_ops, gen_array_ops, list_ops, math_ops

from ..compat import tf_compat, tf_graphs
from ..compat.type_aliases import (
  DType,
  Gradient,
  IndexedSlices,
  MaybeOp,
  Tensor,
  TensorShape,
)
from ..gradients import gradient_ops
from ..graph import control_deps, fills, name_scopes

# `MatmulSum` adds each product in this many blocks of rows.
_NUM_BLOCKS = 16


class Accumulator(abc.ABC):
  """Combines one term from each iteration of a `scan`.

  Attributes:
    is_optional: Whether a graph should leave it out if its result is not used.
  """

  is_optional = False

  @abc.abstractmethod
  def init(self) -> Any:
    """Returns the carry before the first iteration, as a nest of tensors."""

  @abc.abstractmethod
  def update(self, carry: Any, term: Any, index: Tensor) -> Any:
    """Returns the carry after iteration `index`, with the same static shape."""

  def finalize(self, carry: Any) -> Any:
    """Returns the result, given the carry after the last iteration."""
    return carry


def make_gradient_sum(example: Gradient, shape: TensorShape) -> Accumulator:
  """Returns a sum from zero, for gradients of the same kind as `example`.

  Args:
    example: Shows the dtype, and whether the gradients are sparse. Its value is
      not used, so it may come from a dry run.
    shape: The shape of the variable.
  """
  if gradient_ops.is_sparse(example):
    return MergedSparseSum(shape, example.dtype, example.indices.dtype)
  return DenseSum(shape, example.dtype)


class Sum(Accumulator):
  """Adds the terms to `initial`, in the dtype of `initial`."""

  def __init__(self, initial: Tensor) -> None:
    self._initial = initial

  def init(self) -> Tensor:
    return self._initial

  def update(self, carry: Tensor, term: Gradient, index: Tensor) -> Tensor:
    total = carry + math_ops.cast(ops.convert_to_tensor(term), carry.dtype)
    total.set_shape(carry.shape)
    return total


class Reduce(Accumulator):
  """Combines the terms with `initial` by a function such as `tf.maximum`."""

  def __init__(
    self, initial: Tensor, combine: Callable[[Tensor, Tensor], Tensor]
  ) -> None:
    self._initial = initial
    self._combine = combine

  def init(self) -> Tensor:
    return self._initial

  def update(self, carry: Tensor, term: Tensor, index: Tensor) -> Tensor:
    result = self._combine(carry, math_ops.cast(term, carry.dtype))
    result.set_shape(carry.shape)
    return result


class DenseSum(Accumulator):
  """Adds up dense gradients from zero, in float32 or wider.

  The ops are in the name scope by which a memory report recognizes such sums.
  """

  def __init__(self, shape: TensorShape, dtype: DType) -> None:
    self._shape = shape
    self._dtype = gradient_ops.accumulation_dtype(dtype)

  def init(self) -> Tensor:
    with ops.name_scope(name_scopes.RUNNING_SUM):
      return fills.full(self._shape, self._dtype)

  def update(self, carry: Tensor, term: Gradient, index: Tensor) -> Tensor:
    with ops.name_scope(name_scopes.RUNNING_SUM):
      total = gradient_ops.values(gradient_ops.add(carry, term))
    total.set_shape(carry.shape)
    return total


class _RowBuffer(NamedTuple):
  """Sparse rows and their indices, of which the first `num_used` are valid."""

  values: Tensor
  indices: Tensor
  num_used: Tensor

  def merge_rows(self, shape: Optional[TensorShape] = None) -> Any:
    """Returns the valid rows as `IndexedSlices` without duplicates."""
    values, indices, num_used = self
    dense_shape = None
    if shape is not None:
      dense_shape = ops.convert_to_tensor(shape, indices.dtype)
    return gradient_ops.merge_duplicate_rows(
      IndexedSlices(values[:num_used], indices[:num_used], dense_shape)
    )


class MergedSparseSum(Accumulator):
  """Adds up `IndexedSlices` from zero, and merges their duplicate rows.

  Rows are appended to a buffer. A full buffer has its duplicates merged and
  gets as much free room again. So on average an iteration takes time for its
  own rows only, and not for all the rows before them.

  The terms must be float32 or float64. XLA cannot compile this sum, because its
  size depends on the indices.
  """

  def __init__(
    self, shape: TensorShape, dtype: DType, index_dtype: DType
  ) -> None:
    self._shape = shape
    self._dtype = gradient_ops.accumulation_dtype(dtype)
    self._index_dtype = index_dtype

  def init(self) -> _RowBuffer:
    # With a constant 0 here, Grappler may fold the buffer's size to 0 for good.
    zero = array_ops.placeholder_with_default(0, [])
    return _RowBuffer(
      array_ops.zeros([zero, *self._shape.as_list()[1:]], self._dtype),
      array_ops.zeros([zero], self._index_dtype),
      zero,
    )

  def update(
    self, carry: _RowBuffer, term: IndexedSlices, index: Tensor
  ) -> _RowBuffer:
    with ops.name_scope(name_scopes.RUNNING_SUM):
      num_new = array_ops.size(term.indices)
      is_full = carry.num_used + num_new > array_ops.size(carry.indices)
      values, indices, num_used = tf_compat.cond(
        is_full, lambda: self._make_room(carry, num_new), lambda: carry
      )
      positions = math_ops.range(num_used, num_used + num_new)
      # A scatter would copy the buffer, to which the loop still refers.
      buffer = _RowBuffer(
        gen_array_ops.inplace_update(values, positions, term.values),
        gen_array_ops.inplace_update(indices, positions, term.indices),
        num_used + num_new,
      )
    for new, old in zip(buffer, carry):
      new.set_shape(old.shape)
    return buffer

  def finalize(self, carry: _RowBuffer) -> IndexedSlices:
    return carry.merge_rows(
      self._shape if self._shape.is_fully_defined() else None
    )

  def _make_room(self, buffer: _RowBuffer, num_new: Tensor) -> _RowBuffer:
    merged = buffer.merge_rows()
    num_distinct = array_ops.size(merged.indices)
    num_free = num_distinct + 2 * num_new
    return _RowBuffer(
      gradient_ops.pad_rows(merged.values, num_free),
      gradient_ops.pad_rows(merged.indices, num_free),
      num_distinct,
    )


class MatmulSum(Accumulator):
  """Adds up `transpose(a) @ b` in place, for terms that are pairs `(a, b)`.

  Each product is computed and added in blocks of rows, so that no second tensor
  of the sum's size is needed. Under XLA, which plans memory itself, the product
  is added whole.

  The result has the shape of `like`, followed by some rows of zeros. The caller
  should cut those off last, since no op can work in place on a slice.
  """

  is_optional = True

  def __init__(self, like: Tensor, dtype: DType, count: Tensor) -> None:
    """Takes a matrix like each product, the dtype, and the number of terms."""
    self._count = count
    self._like = like
    self._dtype = dtype
    self._static_rows, self._width = like.shape.as_list()
    self._block_size = _rows_per_block(array_ops.shape(like)[0])

  def init(self) -> Tensor:
    if tf_graphs.in_xla_function():
      return array_ops.zeros_like(self._like, self._dtype)
    # In-place adds need a buffer that nothing else shares. Grappler neither
    # folds nor merges a result of `Empty`, but a function always runs that op,
    # so it makes only a scalar. The buffer also depends on the loop's count, so
    # that a split step makes a new one for each micro-batch.
    shape = [_NUM_BLOCKS, self._block_size, self._width]
    with tf_graphs.outside_xla():
      scalar_shape = array_ops.zeros([0], dtypes.int32)
      zero = gen_array_ops.empty(scalar_shape, self._dtype, init=True)
      zero += math_ops.cast(math_ops.minimum(self._count, 0), self._dtype)
      return array_ops.fill(tf_compat.stack(shape), zero)

  def update(
    self, carry: Tensor, term: Tuple[Tensor, Tensor], index: Tensor
  ) -> Tensor:
    a, b = term

    def multiply(columns: Tensor) -> Tensor:
      return gradient_ops.upcast(math_ops.matmul(columns, b, transpose_a=True))

    if tf_graphs.in_xla_function():
      return carry + multiply(a)
    size, rows = self._block_size, self._static_rows
    previous_total = total = carry
    for i in range(_NUM_BLOCKS):
      # A block waits for the last but one. So two are in flight, and one can be
      # copied while the other is multiplied.
      with control_deps.wait_for([previous_total]):
        block = multiply(a[:, i * size : (i + 1) * size])
      may_be_short = rows is None or (i + 1) * _rows_per_block(rows) > rows
      if may_be_short:
        block = gradient_ops.pad_rows(block, size - array_ops.shape(block)[0])
      previous_total = total
      with tf_graphs.outside_xla():
        total = gen_array_ops.inplace_add(total, [i], block[None])
    return total

  def finalize(self, carry: Tensor) -> Tensor:
    return array_ops.reshape(carry, [-1, self._width])


class Concat(Accumulator):
  """Concatenates the terms along their first axis, whose size may vary."""

  def __init__(self, shape: TensorShape, dtype: DType) -> None:
    """Takes the static shape and the dtype of a term."""
    self._shape = _with_any_rows(shape)
    self._dtype = dtype.base_dtype
    # A GPU has no kernels for a list of int32.
    is_int32 = self._dtype == dtypes.int32
    self._list_dtype = dtypes.int64 if is_int32 else self._dtype

  def init(self) -> Tensor:
    return list_ops.empty_tensor_list(self._shape, self._list_dtype)

  def update(self, carry: Tensor, term: Tensor, index: Tensor) -> Tensor:
    item = math_ops.cast(term, self._list_dtype)
    return list_ops.tensor_list_push_back(carry, item)

  def finalize(self, carry: Tensor) -> Tensor:
    rows = list_ops.tensor_list_concat(carry, self._list_dtype, self._shape)
    rows.set_shape(self._shape)
    return math_ops.cast(rows, self._dtype)


class FixedSizeConcat(Accumulator):
  """Like `Concat`, for `count` terms of one shape. XLA can compile it."""

  def __init__(
    self,
    shape: Sequence[Union[int, Tensor]],
    dtype: DType,
    count: Union[int, Tensor],
  ) -> None:
    self._shape = shape
    self._dtype = dtype
    self._count = count

  def init(self) -> Tensor:
    shape = tf_compat.stack(self._shape)
    return list_ops.tensor_list_reserve(shape, self._count, self._dtype)

  def update(self, carry: Tensor, term: Tensor, index: Tensor) -> Tensor:
    return list_ops.tensor_list_set_item(carry, index, term)

  def finalize(self, carry: Tensor) -> Tensor:
    stacked = list_ops.tensor_list_stack(carry, self._dtype)
    return array_ops.reshape(stacked, [-1, *self._shape[1:]])


class SideEffects(Accumulator):
  """Runs a list of ops in each iteration, such as updates and assertions.

  The result is a scalar that gets its value when all of those ops have run.
  """

  def init(self) -> Tensor:
    return constant_op.constant(0.0)

  def update(
    self, carry: Tensor, term: Sequence[MaybeOp], index: Tensor
  ) -> Tensor:
    return control_deps.identity_after(term, carry)


def _with_any_rows(shape: TensorShape) -> TensorShape:
  return TensorShape([None]).concatenate(shape[1:])


def _rows_per_block(num_rows: Union[int, Tensor]) -> Any:
  """Returns the size of a `MatmulSum`'s blocks, rounded up to a multiple of 8.

  A float16 product may sum the rows beyond a multiple of 8 less exactly.
  """
  return 8 * -(-num_rows // (8 * _NUM_BLOCKS))
