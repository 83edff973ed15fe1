"""Computes a softmax cross-entropy and its gradients, a few tokens at a time.

The logits of all tokens, [num_tokens, vocab_size], are often a language model's
largest tensor. Here only one chunk of tokens has its logits at a time. A
chunk's gradients are computed while its logits exist, and kept in float32. They
are multiplied by the incoming gradient last, so each logit is computed once.
If each token has an incoming gradient of its own, the logits are computed
again.
"""

from typing import Any, Callable, Dict, List, NamedTuple, Optional, Tuple

from tensorflow.python.eager import context
from tensorflow.python.framework import ops
from tensorflow.python.ops import (
  array_ops,
  custom_gradient,
  gen_math_ops,
  gen_nn_ops,
  math_ops,
  nn_ops,
)

from ..analysis import declarations
from ..compat import tf_compat
from ..compat.type_aliases import Tensor
from ..gradients import barriers, gradient_ops
from ..graph import control_deps, name_scopes
from ..microbatching import accumulators, scan

# No loss scale reaches the loop, and a probability of 1 / 32,000 is subnormal
# in float16. So the gradient of the logits is multiplied by this factor.
_LOGIT_GRAD_SCALE = 2.0**8
# The table's gradient is the product of that gradient and the hidden states.
# These are scaled so that a chunk of them adds up to at most this limit, and so
# the product cannot overflow in float16.
_HIDDEN_SUM_LIMIT = 2.0**7

# One for each of `Inputs.tensors`, or None where it is not wanted.
Gradients = List[Optional[Tensor]]


class Inputs(NamedTuple):
  """The differentiable inputs of the loss.

  Attributes:
    hidden: The hidden states, [num_tokens, width].
    weights: The weight of each token, [num_tokens], in float32 or float64.
    table: The output embeddings, [vocab_size, width].
    bias: The bias of the logits, [vocab_size], or None.
  """

  hidden: Tensor
  weights: Tensor
  table: Tensor
  bias: Optional[Tensor] = None

  def tensors(self) -> List[Tensor]:
    return [x for x in self if x is not None]


class Options(NamedTuple):
  """The arguments of `chunked_softmax_cross_entropy` with the same names."""

  label_smoothing: float
  logit_softcap: Optional[float]
  z_loss: float
  reduction: str
  chunk_size: int
  training: bool


class _Wanted(NamedTuple):
  """Which gradients a loop computes: any at all, and the table's."""

  gradients: bool
  table: bool


def weigh_losses(inputs: Inputs, labels: Tensor, options: Options) -> Tensor:
  """Returns each token's loss times its weight.

  Unless the reduction is "none", only their sum may be differentiated.
  """
  # This zero fails any run that takes a second derivative through it.
  tripwire = barriers.forbid_second_derivative(inputs.tensors())
  # A graph prunes the gradient of a frozen table. Eager code must not make it.
  wants_table = not context.executing_eagerly() or (
    tf_compat.recording.should_record_backprop([inputs.table])
  )
  is_summed = options.reduction != "none"
  is_early = options.training and is_summed

  def forward(*tensors: Tensor) -> Tuple[Tensor, Callable[..., Gradients]]:
    detached = Inputs(*map(barriers.detach, tensors))
    losses, early_grads = _run_loop(
      detached, labels, options, _Wanted(is_early, is_early and wants_table)
    )

    def compute_gradients(output_grads: Tensor) -> Tuple[Gradients, Any]:
      """Returns the gradients, and the factor that they still lack."""
      wanted = _Wanted(True, wants_table)
      if not is_summed:
        output_grads = barriers.detach(ops.convert_to_tensor(output_grads))
        scaled = detached._replace(weights=detached.weights * output_grads)
        grads = _run_loop(scaled, labels, options, wanted)[1]
        return [grads[0], losses * output_grads, *grads[2:]], 1
      # In a sum, all the losses' gradients are equal.
      factor = math_ops.reduce_sum(output_grads[:1])
      if is_early:
        return early_grads, factor
      late_labels = control_deps.identity_after([factor], labels)
      return _run_loop(detached, late_labels, options, wanted)[1], factor

    def backpropagate(output_grads: Tensor) -> Gradients:
      with ops.name_scope(name_scopes.PER_MICRO_BATCH):
        grads, factor = compute_gradients(output_grads)
        factor += math_ops.cast(tripwire, losses.dtype)
        return [
          None if grad is None else _trim_like(x, grad * factor)
          for grad, x in zip(grads, tensors)
        ]

    return losses * detached.weights, backpropagate

  with ops.name_scope(name_scopes.PER_MICRO_BATCH):
    return custom_gradient.custom_gradient(forward)(*inputs.tensors())


def _run_loop(
  inputs: Inputs, labels: Tensor, options: Options, wanted: _Wanted
) -> Tuple[Tensor, Gradients]:
  """Calls `_ChunkLoop.run`, in a form that can be split into micro-batches."""
  block = declarations.Block()
  with block.building([inputs.hidden, inputs.weights, labels]) as rows:
    own_inputs = inputs._replace(hidden=rows[0], weights=rows[1])
    losses, grads = _ChunkLoop(own_inputs, rows[2], options, wanted).run()
  declarers = [block.declare_rows] * 2 + [block.declare_sum] * 2
  return block.declare_rows(losses), [
    None if grad is None else declare(grad)
    for grad, declare in zip(grads, declarers)
  ]


class _ChunkLoop:
  """One scan over the chunks, which are padded to one size, as XLA needs."""

  def __init__(
    self, inputs: Inputs, labels: Tensor, options: Options, wanted: _Wanted
  ) -> None:
    self._inputs = inputs
    self._options, self._wanted = options, wanted
    self._sum_dtype = inputs.weights.dtype
    self._table = math_ops.cast(inputs.table, inputs.hidden.dtype)
    self._vocab_size = array_ops.shape(inputs.table)[0]
    self._num_tokens = array_ops.size(labels)
    self._num_chunks = math_ops.maximum(
      _divide_rounding_up(self._num_tokens, options.chunk_size), 1
    )
    self._chunk_size = _divide_rounding_up(self._num_tokens, self._num_chunks)
    num_padding = self._num_chunks * self._chunk_size - self._num_tokens
    self._padded = [
      gradient_ops.pad_rows(x, num_padding)
      for x in (inputs.hidden, inputs.weights, labels)
    ]
    largest = _max_magnitude(inputs.hidden) * _max_magnitude(inputs.weights)
    largest_sum = largest * math_ops.cast(self._chunk_size, self._sum_dtype)
    # This maximum over the batch cancels out, and so does not mix examples.
    self._hidden_divisor = math_ops.maximum(
      largest_sum / _HIDDEN_SUM_LIMIT,
      gradient_ops.smallest_normal(self._sum_dtype),
    )

  def run(self) -> Tuple[Tensor, Gradients]:
    """Returns each token's loss, and the gradients of their weighted sum.

    The gradients are in the order of `Inputs`, and may have rows of padding.
    If none is wanted, the list is empty.
    """
    chunk_accumulators = self._make_accumulators()
    with tf_compat.recording.stop_recording():
      totals = scan.scan(
        self._num_chunks, self._compute_terms, chunk_accumulators
      )
    losses = totals["losses"][: self._num_tokens]
    losses.set_shape(self._inputs.weights.shape)
    if not self._wanted.gradients:
      return losses, []
    # A token's loss is the gradient of its weight.
    grads: Gradients = [totals["hidden_grad"][: self._num_tokens], losses, None]
    if self._wanted.table:
      factor = self._hidden_divisor / _LOGIT_GRAD_SCALE
      grads[2] = totals["table_grad"] * factor
    if self._inputs.bias is not None:
      grads.append(totals["bias_grad"])
    return losses, grads

  def _make_accumulators(self) -> Dict[str, accumulators.Accumulator]:
    size, count, dtype = self._chunk_size, self._num_chunks, self._sum_dtype
    by_name: Dict[str, accumulators.Accumulator] = {
      "losses": accumulators.FixedSizeConcat([size], dtype, count)
    }
    if self._wanted.gradients:
      shape: List[Any] = [size, self._inputs.hidden.shape.as_list()[1]]
      by_name["hidden_grad"] = accumulators.FixedSizeConcat(shape, dtype, count)
      if self._wanted.table:
        by_name["table_grad"] = accumulators.MatmulSum(
          self._table, dtype, count
        )
      if self._inputs.bias is not None:
        zeros = array_ops.zeros_like(self._inputs.bias, dtype)
        by_name["bias_grad"] = accumulators.Sum(zeros)
    return by_name

  def _compute_terms(self, index: Tensor) -> Dict[str, Any]:
    """Returns one chunk's term for each of `_make_accumulators`."""
    hidden, weights, labels = (
      _slice_rows(x, index * self._chunk_size, self._chunk_size)
      for x in self._padded
    )
    if self._inputs.bias is not None:
      labels = _avoid_banned_words(labels, weights, self._inputs.bias)
    losses, logit_grads = self._compute_cross_entropy(hidden, labels)
    terms: Dict[str, Any] = {"losses": losses}
    if not self._wanted.gradients:
      return terms
    factors = weights[:, None] / _LOGIT_GRAD_SCALE
    logit_grads *= _LOGIT_GRAD_SCALE
    if self._inputs.bias is not None:
      product = math_ops.matmul(factors, logit_grads, transpose_a=True)
      terms["bias_grad"] = product[0]
    # The cast waits for the bias, so that it is the last to use the float32
    # gradient of the logits, and frees it.
    with control_deps.wait_for([terms.get("bias_grad")]):
      logit_grads = math_ops.cast(logit_grads, hidden.dtype)
    hidden_grad = gradient_ops.upcast(math_ops.matmul(logit_grads, self._table))
    terms["hidden_grad"] = hidden_grad * factors
    if not self._wanted.table:
      return terms
    scaled_hidden = gradient_ops.upcast(hidden) * (
      weights[:, None] / self._hidden_divisor
    )
    terms["table_grad"] = (
      logit_grads,
      math_ops.cast(scaled_hidden, logit_grads.dtype),
    )
    return terms

  def _compute_cross_entropy(
    self, hidden: Tensor, labels: Tensor
  ) -> Tuple[Tensor, Tensor]:
    """Returns each token's loss, and the gradient of its logits."""
    logits = math_ops.matmul(hidden, self._table, transpose_b=True)
    logits = gradient_ops.upcast(logits)
    if self._inputs.bias is not None:
      bias = math_ops.cast(self._inputs.bias, self._sum_dtype)
      logits = nn_ops.bias_add(logits, bias)
    cap = self._options.logit_softcap
    if cap is None:
      return self._compute_from_logits(logits, labels)
    logits = cap * math_ops.tanh(logits / cap)
    losses, grads = self._compute_from_logits(logits, labels)
    with control_deps.wait_for([grads]):  # So it can overwrite the logits.
      return losses, gen_math_ops.tanh_grad(logits / cap, grads)

  def _compute_from_logits(
    self, logits: Tensor, labels: Tensor
  ) -> Tuple[Tensor, Tensor]:
    smoothing, z_loss = self._options.label_smoothing, self._options.z_loss
    off_value = smoothing / math_ops.cast(self._vocab_size, self._sum_dtype)
    on_value = off_value + (1 - smoothing)
    targets = None
    if smoothing or z_loss:
      targets = array_ops.one_hot(labels, self._vocab_size, on_value, off_value)

    def compute_cross_entropy() -> Tuple[Tensor, Tensor]:
      if smoothing:
        return gen_nn_ops.softmax_cross_entropy_with_logits(logits, targets)
      # Unlike the dense op, this one takes logits of minus infinity.
      return gen_nn_ops.sparse_softmax_cross_entropy_with_logits(logits, labels)

    if not z_loss:
      return compute_cross_entropy()
    # The cross-entropy is `logsumexp` minus the logit that the targets expect.
    chosen = array_ops.gather(logits, labels[:, None], axis=1, batch_dims=1)
    expected = (1 - smoothing) * chosen[:, 0]
    if smoothing:
      expected += smoothing * math_ops.reduce_mean(logits, 1)
    with control_deps.wait_for([expected]):
      losses, grads = compute_cross_entropy()
    log_sums = losses + expected
    # `grads + targets` are the probabilities, the gradient of `logsumexp`.
    factors = 2 * z_loss * log_sums[:, None]
    grads = grads * (1 + factors) + targets * factors
    return losses + z_loss * math_ops.square(log_sums), grads


def _avoid_banned_words(
  labels: Tensor, weights: Tensor, bias: Tensor
) -> Tensor:
  """Relabels ignored tokens whose loss would be infinite: Inf * 0 is NaN."""
  bias = gradient_ops.upcast(bias)
  is_banned = math_ops.is_inf(array_ops.gather(bias, labels))
  likeliest = math_ops.cast(math_ops.argmax(bias), labels.dtype)
  return array_ops.where_v2(
    is_banned & math_ops.equal(weights, 0), likeliest, labels
  )


def _divide_rounding_up(dividend: Tensor, divisor: Any) -> Tensor:
  return -(-dividend // divisor)


def _trim_like(x: Tensor, gradient: Tensor) -> Tensor:
  """Gives a padded gradient the dtype and the shape of `x`.

  The padding is cut off last, since no op can work in place on a slice.
  """
  rows = math_ops.cast(gradient, x.dtype)[: array_ops.shape(x)[0]]
  return array_ops.ensure_shape(rows, x.shape)


def _slice_rows(x: Tensor, start: Tensor, size: Tensor) -> Tensor:
  row_shape = x.shape.as_list()[1:]
  return array_ops.slice(x, [start] + [0] * len(row_shape), [size, *row_shape])


def _max_magnitude(x: Tensor) -> Tensor:
  """Returns the largest absolute value in `x`, or 0 if `x` is empty."""
  candidates = [math_ops.reduce_max(x), -math_ops.reduce_min(x), 0]
  return gradient_ops.upcast(math_ops.reduce_max(tf_compat.stack(candidates)))
