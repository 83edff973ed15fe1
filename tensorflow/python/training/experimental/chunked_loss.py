"""A language model's loss that never holds the logits of all tokens at once.

This module checks the arguments. `_src/losses/` has the computation.
"""

import math
import numbers
from typing import Optional, Tuple

import numpy as np
from tensorflow.python.framework import dtypes, ops, tensor_util
from tensorflow.python.ops import array_ops, math_ops

from ._src.compat import tf_compat, tf_graphs
from ._src.compat.type_aliases import Tensor, TensorLike
from ._src.gradients import gradient_ops
from ._src.graph import control_deps, name_scopes, placement
from ._src.losses import chunked_cross_entropy
from ._src.utils import arguments

_OUT_OF_RANGE = (
  "A label is no row of `table`, and its weight is not 0. To ignore a label, "
  "such as padding, give it the weight 0. The number of rows, and such labels:"
)
_WEIGHTS_CANCEL = (
  "The weights cancel, as centered advantages do, so the loss has no mean. Set "
  "`reduction` to sum or none. The sum of the weights:"
)
# A sum is taken for 0 below this share of the sum of its terms' magnitudes.
_ROUNDING = 1e-5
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
  logit_softcap: Optional[float] = None,
  z_loss: float = 0.0,
  reduction: str = "mean",
  chunk_size: int = 256,
  training: bool = True,
) -> Tuple[Tensor, Tensor]:
  """Returns the cross-entropy of the logits `hidden @ table.T + bias`.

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
    logit_softcap: With a number `c`, the logits become `c * tanh(logits / c)`.
    z_loss: Each token's loss gains this factor times `logsumexp(logits)**2`.
    reduction: "mean" divides the sum of the weighted losses by the sum of the
      weights, and "sum" does not. "none" returns each token's weighted loss, in
      the shape of `labels`; the backward pass then computes the logits again.
    chunk_size: The largest number of tokens in a chunk.
    training: Whether the gradients are computed along with the loss, which then
      takes three times as long. With False the gradients are the same, but the
      backward pass computes the logits a second time.

  Returns:
    The loss, and the sum of the weights. Both are float32, or float64 if
    `hidden` is. The mean is 0 if all the weights are.

  Raises:
    ValueError: If an argument is invalid. A label out of range fails the run,
      and so does a mean over weights that cancel. Under XLA the loss is NaN.
  """
  if tensor_util.is_tensor(training) or training not in (None, False, True):
    raise ValueError(f"`training` must be True or False, got {training!r}.")
  options = chunked_cross_entropy.Options(
    _check_number("label_smoothing", label_smoothing, 1),
    _check_softcap(logit_softcap),
    _check_number("z_loss", z_loss),
    arguments.check_choice("reduction", reduction, "mean", "sum", "none"),
    arguments.check_positive_int("chunk_size", chunk_size),
    bool(training),
  )
  with ops.name_scope("chunked_loss"):
    hidden = _convert_floats("hidden", hidden)
    table = _convert_floats("table", table, 2)
    bias = None if bias is None else _convert_floats("bias", bias, 1)
    width = _check_shapes(hidden, table, bias)
    labels = _convert_labels(labels, hidden)
    weights = _convert_weights(
      weights, labels, gradient_ops.accumulation_dtype(hidden.dtype)
    )
    flat_labels, weights = _check_label_range(
      array_ops.reshape(labels, [-1]), array_ops.reshape(weights, [-1]), table
    )
    total_weight = math_ops.reduce_sum(weights)
    if reduction == "mean":
      weights = _check_weights_do_not_cancel(weights, total_weight)
    rows = array_ops.reshape(hidden, [-1, width])
    inputs = chunked_cross_entropy.Inputs(rows, weights, table, bias)
    losses = chunked_cross_entropy.weigh_losses(inputs, flat_labels, options)
    if reduction == "none":
      losses = array_ops.reshape(losses, array_ops.shape(labels))
      losses.set_shape(labels.shape)
      return losses, total_weight
    loss = math_ops.reduce_sum(losses)
    if reduction == "mean":
      loss = math_ops.div_no_nan(loss, total_weight)
    return loss, total_weight


def _check_number(name: str, value: object, limit: float = math.inf) -> float:
  number = float(value) if isinstance(value, numbers.Real) else math.nan
  if not (0 <= number <= limit and math.isfinite(number)):
    bounds = "of at least 0" if limit == math.inf else f"from 0 to {limit}"
    raise ValueError(f"`{name}` must be a number {bounds}, got {value!r}.")
  return number


def _check_softcap(cap: Optional[float]) -> Optional[float]:
  if cap is not None and not _check_number("logit_softcap", cap):
    raise ValueError("`logit_softcap` must be above 0. For no cap, pass None.")
  return cap and float(cap)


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


def _check_weights_do_not_cancel(weights: Tensor, total: Tensor) -> Tensor:
  """Returns the weights, after a check that their sum is not just rounding."""
  with ops.name_scope(name_scopes.PER_MICRO_BATCH):
    magnitude = math_ops.reduce_sum(math_ops.abs(weights))
    cancel = math_ops.abs(total) < _ROUNDING * magnitude
    if tf_graphs.in_xla_function():  # XLA drops assertions.
      return array_ops.where_v2(
        cancel, math_ops.cast(np.nan, weights.dtype), weights
      )
    with placement.on_host():
      check = tf_compat.assert_op(~cancel, [_WEIGHTS_CANCEL, total])
    return control_deps.identity_after([check], weights)
