"""A softmax cross-entropy and its gradients, from a few tokens at a time.

A chunk's gradients are made while its logits exist, and kept in float32. They
are multiplied by the incoming gradient last, so each logit is computed once.
"""

from typing import Any, Callable, List, NamedTuple, Optional, Tuple, Union

from tensorflow.python.ops import (
  array_ops,
  custom_gradient,
  gen_array_ops,
  gen_nn_ops,
  list_ops,
  math_ops,
  nn_ops,
)

from ..analysis import mixing
from ..compat import tf_compat, tf_graphs
from ..compat.type_aliases import Tensor
from ..gradients import barriers, gradient_ops
from ..graph import control_deps, control_flow

# No loss scale reaches the loop, and a probability of 1 / 32,000 is subnormal
# in float16. So the logits' gradient is multiplied by `_BOOST`. The other
# factor of the table's gradient is scaled so that a chunk adds up to `_REACH`
# at most, and their product cannot overflow.
_BOOST, _REACH = 2.0**8, 2.0**7
# The table's gradient is added up in this many blocks of words, so that no
# second tensor of its size is needed.
_BLOCKS = 16


class Tokens(NamedTuple):
  """The differentiable inputs, with one axis of tokens."""

  hidden: Tensor
  weights: Tensor
  table: Tensor
  bias: Optional[Tensor] = None

  def tensors(self) -> List[Tensor]:
    return [x for x in self if x is not None]


class Options(NamedTuple):
  smoothing: float
  chunk_size: int
  training: bool


def summed_loss(tokens: Tokens, labels: Tensor, options: Options) -> Tensor:
  """The sum of the tokens' losses, each times its weight."""
  tripwire = barriers.forbid_second_derivative(tokens.tensors())

  def weighted(*inputs: Tensor) -> Tuple[Tensor, Callable[..., List[Tensor]]]:
    given = Tokens(*map(barriers.detach, inputs))
    losses, early = _Sweep(given, labels, options, options.training).run()

    def gradients(upstream: Tensor) -> List[Tensor]:
      # Only the sum below uses the result, so all of `upstream` is alike.
      factor = math_ops.reduce_sum(upstream[:1])
      made = early
      if not options.training:
        late = control_deps.identity_after([factor], labels)
        _, made = _Sweep(given, late, options, True).run()
      factor += math_ops.cast(tripwire, factor.dtype)
      return [_like(x, g * factor) for g, x in zip(made, inputs)]

    return losses * given.weights, gradients

  losses = custom_gradient.custom_gradient(weighted)(*tokens.tensors())
  return math_ops.reduce_sum(losses)


class _Carried(NamedTuple):
  """Lists with an item for each chunk, and sums over the chunks."""

  lists: List[Tensor]
  sums: List[Tensor]


class _Sweep:
  """One loop over the chunks. They are of one size, as XLA needs."""

  def __init__(
    self, given: Tokens, labels: Tensor, options: Options, with_gradients: bool
  ) -> None:
    self._given, self._with_gradients = given, with_gradients
    self._smoothing = options.smoothing
    self._wide = given.weights.dtype
    self._table = math_ops.cast(given.table, given.hidden.dtype)
    self._words = array_ops.shape(given.table)[0]
    self._block = _block_size(self._words)
    self._total = array_ops.size(labels)
    self._count = math_ops.maximum(-(-self._total // options.chunk_size), 1)
    self._size = -(-self._total // self._count)
    padding = self._count * self._size - self._total
    self._rows = [
      gradient_ops.pad_rows(x, padding)
      for x in (given.hidden, given.weights, labels)
    ]
    most = _largest(given.hidden) * _largest(given.weights)
    unit = most * math_ops.cast(self._size, self._wide) / _REACH
    self._unit = math_ops.maximum(
      unit, gradient_ops.smallest_normal(self._wide), mixing.NEUTRAL
    )

  def run(self) -> Tuple[Tensor, List[Tensor]]:
    """Each token's loss, and the sum's padded gradients, as in `Tokens`."""
    given, width = self._given, self._given.hidden.shape.as_list()[1]
    shapes, sums = [[self._size]], []
    if self._with_gradients:
      shapes.append([self._size, width])
      bias = [array_ops.zeros_like(x, self._wide) for x in given.tensors()[3:]]
      sums = [self._empty_table(), *bias]
    lists = [
      list_ops.tensor_list_reserve(
        tf_compat.stack(shape), self._count, self._wide
      )
      for shape in shapes
    ]
    with tf_compat.recording.stop_recording():
      end = control_flow.fori_loop(
        self._count, self._turn, _Carried(lists, sums)
      )
    losses, *hidden = [
      array_ops.reshape(
        list_ops.tensor_list_stack(held, self._wide), [-1, *shape[1:]]
      )[: self._total]
      for held, shape in zip(end.lists, shapes)
    ]
    losses.set_shape(given.weights.shape)
    if not self._with_gradients:
      return losses, []
    table, *bias = end.sums
    table = array_ops.reshape(table, [-1, width])
    return losses, [hidden[0], losses, table * (self._unit / _BOOST), *bias]

  def _empty_table(self) -> Tensor:
    """A buffer that nothing else shares, since it is added to in place."""
    if tf_graphs.in_xla_function():
      return array_ops.zeros_like(self._table, self._wide)
    shape = [_BLOCKS, self._block, self._table.shape.as_list()[1]]
    with tf_graphs.outside_xla():
      return gen_array_ops.empty(tf_compat.stack(shape), self._wide, init=True)

  def _turn(self, index: Tensor, carried: _Carried) -> _Carried:
    hidden, weights, labels = (
      _slice(x, index * self._size, self._size) for x in self._rows
    )
    losses, slopes = self._losses_and_slopes(hidden, labels)
    items, sums = [losses], carried.sums
    if self._with_gradients:
      factors = weights[:, None] / _BOOST
      slopes *= _BOOST
      of_bias = [
        total + math_ops.matmul(factors, slopes, transpose_a=True)[0]
        for total in sums[1:]
      ]
      with control_deps.wait_for(of_bias):
        slopes = math_ops.cast(slopes, hidden.dtype)
      of_hidden = gradient_ops.upcast(math_ops.matmul(slopes, self._table))
      items.append(of_hidden * factors)
      rows = gradient_ops.upcast(hidden) * (weights[:, None] / self._unit)
      sums = [self._with_product(sums[0], slopes, rows), *of_bias]
    lists = [
      list_ops.tensor_list_set_item(held, index, item)
      for held, item in zip(carried.lists, items)
    ]
    return _Carried(lists, sums)

  def _losses_and_slopes(
    self, hidden: Tensor, labels: Tensor
  ) -> Tuple[Tensor, Tensor]:
    """Each token's loss, and its gradient by the logits."""
    logits = math_ops.matmul(hidden, self._table, transpose_b=True)
    logits = gradient_ops.upcast(logits)
    if self._given.bias is not None:
      logits = nn_ops.bias_add(
        logits, math_ops.cast(self._given.bias, self._wide)
      )
    if not self._smoothing:
      return gen_nn_ops.sparse_softmax_cross_entropy_with_logits(logits, labels)
    floor = self._smoothing / math_ops.cast(self._words, self._wide)
    peak = floor + (1 - self._smoothing)
    targets = array_ops.one_hot(labels, self._words, peak, floor)
    return gen_nn_ops.softmax_cross_entropy_with_logits(logits, targets)

  def _with_product(
    self, total: Tensor, slopes: Tensor, rows: Tensor
  ) -> Tensor:
    """`total` plus the transposed `slopes` times `rows`."""
    rows = math_ops.cast(rows, slopes.dtype)

    def product(part: Tensor) -> Tensor:
      return gradient_ops.upcast(math_ops.matmul(part, rows, transpose_a=True))

    if tf_graphs.in_xla_function():
      return total + product(slopes)
    words = self._table.shape.as_list()[0]
    totals = [total, total]
    for i in range(_BLOCKS):
      # Two blocks at a time, so that one is copied while one is multiplied.
      with control_deps.wait_for([totals[i]]):
        term = product(slopes[:, i * self._block : (i + 1) * self._block])
      if words is None or (i + 1) * _block_size(words) > words:
        term = gradient_ops.pad_rows(
          term, self._block - array_ops.shape(term)[0]
        )
      with tf_graphs.outside_xla():
        totals.append(gen_array_ops.inplace_add(totals[-1], [i], term[None]))
    return totals[-1]


def _block_size(words: Union[int, Tensor]) -> Any:
  """A multiple of 8: a float16 product may sum its odd rows less exactly."""
  return 8 * -(-words // (8 * _BLOCKS))


def _like(x: Tensor, gradient: Tensor) -> Tensor:
  """Cuts padding off last, since no op can work in place on a slice."""
  rows = math_ops.cast(gradient, x.dtype)[: array_ops.shape(x)[0]]
  return array_ops.ensure_shape(rows, x.shape)


def _slice(x: Tensor, start: Tensor, size: Tensor) -> Tensor:
  rest = x.shape.as_list()[1:]
  return array_ops.slice(x, [start, *[0] * len(rest)], [size, *rest])


def _largest(x: Tensor) -> Tensor:
  """The largest magnitude in `x`, or 0."""
  ends = [math_ops.reduce_max(x), -math_ops.reduce_min(x), 0]
  return gradient_ops.upcast(math_ops.reduce_max(tf_compat.stack(ends)))
