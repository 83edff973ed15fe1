"""A language model's loss that never holds the logits of all tokens at once.

This module checks the arguments. `_src/losses/` has the computation.
"""

import numbers
from typing import Optional, Tuple

import numpy as np
from tensorflow.python.framework import dtypes, ops, tensor_util
from tensorflow.python.ops import array_ops, math_ops

from ._src.compat import tf_compat, tf_graphs
from ._src.compat.type_aliases import Tensor, TensorLike
from ._src.gradients import gradient_ops
from ._src.graph import control_deps, placement
from ._src.losses import chunked_cross_entropy
from ._src.utils import arguments

_OUT_OF_RANGE = (
  "A label is no row of `table`, and its weight is not 0. To ignore a label, "
  "such as padding, give it the weight 0. The number of rows, and such labels:"
)
_SHAPE_MISMATCH = (
  "`labels` must have the shape of `hidden` without its last axis, got"
)


@tf_compat.no_autograph
def chunked_softmax_cross_entropy(
  hidden: TensorLike,
  table: TensorLike,
  labels: TensorLike,
  weights: Optional[TensorLike] = None,
  *,
  bias: Optional[TensorLike] = None,
  label_smoothing: float = 0.0,
  chunk_size: int = 256,
  training: bool = True,
) -> Tuple[Tensor, Tensor]:
  """Returns the mean cross-entropy of the logits `hidden @ table.T + bias`.

  Only `chunk_size` tokens have their logits at one time.

  >>> loss, tokens = hr.chunked_softmax_cross_entropy(
  ...     tf.ones([3, 8]), tf.ones([4, 8]), [2, 0, -100], [1, 1, 0])
  >>> with tf.Session() as session:
  ...   print("%.3f %d" % session.run((loss, tokens)))
  1.386 2

  Args:
    hidden: Floats of the shape [..., width]. The products are in its type.
    table: Floats of the shape [vocab_size, width], such as the embedding table.
    labels: Integers of the shape [...]: for each token, a row of `table`.
    weights: Each token's weight, or a mask; 1 by default. It is a scalar, or
      has the rank of `labels` and broadcasts to them. A token of weight 0 may
      have any label, but needs a finite row of `hidden`.
    bias: Floats of the shape [vocab_size], or None.
    label_smoothing: The share of the target that is spread over the
      vocabulary.
    chunk_size: The largest number of tokens in a chunk.
    training: Whether the gradients are computed along with the loss, which then
      takes three times as long. With False the gradients are the same, but the
      backward pass computes the logits a second time.

  Returns:
    The weighted mean loss, which is 0 if there is no weight, and the sum of the
    weights. Both are float32, or float64 if `hidden` is.

  Raises:
    ValueError: If an argument is invalid. A label out of range fails the run;
      under XLA it makes the loss NaN.
  """
  options = _check_options(label_smoothing, chunk_size, training)
  with ops.name_scope("chunked_loss"):
    hidden = _convert_floats("hidden", hidden)
    table = _convert_floats("table", table, 2)
    bias = None if bias is None else _convert_floats("bias", bias, 1)
    width = _check_shapes(hidden, table, bias)
    labels = _convert_labels(labels, hidden)
    weights = _convert_weights(
      weights, labels, gradient_ops.accumulation_dtype(hidden.dtype)
    )
    labels, weights = _check_label_range(
      array_ops.reshape(labels, [-1]), array_ops.reshape(weights, [-1]), table
    )
    rows = array_ops.reshape(hidden, [-1, width])
    inputs = chunked_cross_entropy.Inputs(rows, weights, table, bias)
    total_loss = chunked_cross_entropy.sum_losses(inputs, labels, options)
    total_weight = math_ops.reduce_sum(weights)
    return math_ops.div_no_nan(total_loss, total_weight), total_weight


def _check_options(
  smoothing: float, size: int, training: bool
) -> chunked_cross_entropy.Options:
  if not (isinstance(smoothing, numbers.Real) and 0 <= float(smoothing) <= 1):
    raise ValueError(
      f"`label_smoothing` must be a number from 0 to 1, got {smoothing!r}."
    )
  if tensor_util.is_tensor(training) or training not in (None, False, True):
    raise ValueError(f"`training` must be True or False, got {training!r}.")
  size = arguments.check_positive_int("chunk_size", size)
  return chunked_cross_entropy.Options(float(smoothing), size, bool(training))


def _convert_floats(
  name: str, value: TensorLike, rank: Optional[int] = None
) -> Tensor:
  tensor = ops.convert_to_tensor(value)
  if not tensor.dtype.is_floating or rank not in (None, tensor.shape.ndims):
    kind = "floating" if rank is None else f"floating, and of rank {rank}"
    raise ValueError(f"`{name}` must be {kind}, got {tensor!r}.")
  return tensor


def _check_shapes(hidden: Tensor, table: Tensor, bias: Optional[Tensor]) -> int:
  """Checks that the shapes fit together, and returns the hidden width."""
  vocab_size, width = table.shape.as_list()
  if width is None or not hidden.shape[-1:].is_compatible_with([width]):
    raise ValueError(
      "`table` must be [vocab_size, width], with a known width, for a "
      f"`hidden` of [..., width], got {table.shape} and {hidden.shape}. "
      "Transpose a dense layer's kernel."
    )
  if bias is not None and not bias.shape.is_compatible_with([vocab_size]):
    raise ValueError(
      f"`bias` must be of the shape [{vocab_size}], got {bias.shape}."
    )
  return width


def _convert_labels(value: TensorLike, hidden: Tensor) -> Tensor:
  """Returns int64 labels, after comparing their shape with that of `hidden`.

  Flattening would hide that one is [batch, time] and the other [time, batch].
  """
  labels = ops.convert_to_tensor(value)
  if not labels.dtype.is_integer:
    raise ValueError(f"`labels` must be integer ids, got {labels!r}.")
  labels = math_ops.cast(labels, dtypes.int64)
  expected_shape = hidden.shape[:-1]
  if not labels.shape.is_compatible_with(expected_shape):
    raise ValueError(f"{_SHAPE_MISMATCH} {labels.shape} and {hidden.shape}.")
  is_static = (
    expected_shape.is_fully_defined() and labels.shape.is_fully_defined()
  )
  if is_static or tf_graphs.in_xla_function():
    return labels
  shapes = [array_ops.shape(labels), array_ops.shape(hidden)]
  with placement.on_host():
    shapes_match = math_ops.reduce_all(
      math_ops.equal(shapes[0], shapes[1][:-1])
    )
    check = tf_compat.assert_op(
      shapes_match, [_SHAPE_MISMATCH, *shapes], summarize=8
    )
  return control_deps.identity_after([check], labels)


def _convert_weights(
  value: Optional[TensorLike], labels: Tensor, dtype: dtypes.DType
) -> Tensor:
  """Returns the weights in `dtype`, broadcast to the shape of `labels`."""
  value = 1 if value is None else value
  weights = math_ops.cast(ops.convert_to_tensor(value, dtype_hint=dtype), dtype)
  rank, label_rank = weights.shape.ndims, labels.shape.ndims
  if rank not in (None, 0) and label_rank not in (None, rank):
    raise ValueError(
      "`weights` must be a scalar or of the rank of `labels`, got "
      f"{weights.shape} and {labels.shape}."
    )
  weights = array_ops.broadcast_to(weights, array_ops.shape(labels))
  weights.set_shape(labels.shape)
  return weights


def _check_label_range(
  labels: Tensor, weights: Tensor, table: Tensor
) -> Tuple[Tensor, Tensor]:
  """Replaces labels that are out of range by 0; returns labels and weights.

  Such a label fails the run unless its weight is 0.
  """
  vocab_size = array_ops.shape(table, out_type=dtypes.int64)[0]
  is_in_range = (labels >= 0) & (labels < vocab_size)
  is_invalid = ~is_in_range & math_ops.not_equal(weights, 0)
  safe_labels = array_ops.where_v2(
    is_in_range, labels, array_ops.zeros_like(labels)
  )
  if tf_graphs.in_xla_function():  # XLA drops assertions.
    nan = math_ops.cast(np.nan, weights.dtype)
    return safe_labels, array_ops.where_v2(is_invalid, nan, weights)
  with placement.on_host():
    invalid_labels = array_ops.gather_nd(labels, array_ops.where_v2(is_invalid))
    check = tf_compat.assert_op(
      math_ops.equal(array_ops.size(invalid_labels), 0),
      [_OUT_OF_RANGE, vocab_size, invalid_labels],
    )
  return control_deps.identity_after([check], safe_labels), weights
