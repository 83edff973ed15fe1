"""A whole batch's gradients in one run, from one small piece at a time."""

from typing import Any, Callable, Dict, List, NamedTuple, Sequence, Tuple

from absl import logging
from tensorflow.python.framework import dtypes, ops
from tensorflow.python.ops import (
  array_ops,
  control_flow_ops,
  gradients_impl,
  math_ops,
  variables,
)
from tensorflow.python.util import nest

from ._src.base import arguments, tf_compat
from ._src.gradients import gradient_ops
from ._src.graph import ancestry, branching, shared_variables
from ._src.optimizers import wrapper
from ._src.splitting import batches as pieces
from ._src.window import micro_batch as intake
from ._src.window import sums

_DIFFERS = (
  "`loss_fn` is built twice, and used other variables, losses or updates the "
  "second time. Make its variables and lookups beforehand or with "
  "`tf.get_variable`, collect only each call's own losses and updates, and "
  "keep no tensor between calls."
)


class _Copy(NamedTuple):
  """The ops of one call of `loss_fn`."""

  piece: Any
  loss: Any
  weight: Any
  pairs: gradient_ops.Pairs
  collected: Dict[str, List[Any]]


@tf_compat.no_autograph
def microbatch_gradients(
  loss_fn: Callable[[Any], Any],
  batch: Any,
  micro_batch_size: int,
  var_list: Any = None,
  *,
  optimizer: Any = None,
) -> Tuple[Any, gradient_ops.Pairs, Any]:
  """Differentiates a batch piece by piece, in a loop inside the graph.

  >>> w = tf.Variable(1.0)
  >>> loss, pairs, weight = hr.microbatch_gradients(
  ...     lambda x: tf.reduce_mean(w * x), tf.constant([1.0, 2.0, 6.0]), 2)
  >>> with tf.Session() as session:
  ...   session.run(tf.global_variables_initializer())
  ...   print(*session.run([loss, pairs[0][0], weight]))
  3.0 3.0 3.0

  Args:
    loss_fn: Maps a piece of `batch` to its mean loss, or to `(loss, weight)` if
      the mean is not over its examples. It is called twice while the graph is
      built, and may make variables. The `UPDATE_OPS` that it adds run once per
      piece, and leave that collection. Its summaries are dropped.
    batch: A nest of tensors that share their first dimension.
    micro_batch_size: The most examples in a piece.
    var_list: What to differentiate by; by default, all trainable variables.
    optimizer: If given, its `compute_gradients` differentiates each piece.

  Returns:
    The whole batch's mean loss, (gradient, variable) pairs and total weight.
  """
  if not tf_compat.in_session_graph():
    raise ValueError(
      "microbatch_gradients builds a loop for a Session. Eagerly or in a "
      "tf.function, loop over an AccumulatingOptimizer instead."
    )
  if not callable(loss_fn):
    raise ValueError(f"`loss_fn` must be a function, got {loss_fn!r}.")
  if optimizer is not None:
    wrapper.check_optimizer(optimizer)
  source = pieces.Pieces(
    batch, arguments.positive_int("micro_batch_size", micro_batch_size)
  )
  shared = shared_variables.SharedVariables()

  def evaluate(index: Any, changing: Sequence[Any] = ()) -> _Copy:
    piece, size = source.get(index)
    with pieces.kept_out_of_collections(piece) as collected, shared.building():
      with pieces.seeing_earlier_writes(changing, size):
        loss, weight = _loss_and_weight(loss_fn(piece), size)
      pairs = _differentiate(loss, var_list, optimizer)
    return _Copy(piece, loss, weight, pairs, collected)

  # This copy never runs. It makes the variables and shows what must be summed.
  start = control_flow_ops.no_op()
  first = evaluate(0)
  changing = pieces.snapshots_outdated_since(start)
  if first.collected.get(ops.GraphKeys.SUMMARIES):
    logging.warning(
      "Summaries made in `loss_fn` cannot be fetched, and are dropped. "
      "Summarise what `microbatch_gradients` returns, or a variable."
    )
  sample_loss, sample = first.loss, first.pairs
  var_list = [variable for _, variable in sample]
  summed = [(sample_loss, None)] + [p for p in sample if p[0] is not None]
  zeros = [_zero(*pair) for pair in summed]

  def add_piece(index: Any, totals: List[Any]) -> List[Any]:
    _, loss, weight, pairs, collected = copy = evaluate(index, changing)
    if _outline(copy) != _outline(first):
      raise ValueError(_DIFFERS)
    weighting = sums.Weighting(weight)
    terms = [loss] + [g for g, _ in pairs if g is not None]
    added = list(map(_add, totals, map(weighting.weigh, terms)))
    update_ops = collected.get(ops.GraphKeys.UPDATE_OPS, [])
    return [*added, branching.after(update_ops, totals[-1] + weight)]

  zeros.append(array_ops.zeros([], dtypes.float64))
  *totals, weight = _loop(source.count, add_piece, zeros)
  _check_replaces(first, nest.flatten([totals, weight]))
  totals = [_as_gradient(t, v) for t, (_, v) in zip(totals, summed)]
  divisor = array_ops.where_v2(weight > 0, weight, array_ops.ones_like(weight))
  loss, *means = map(
    gradient_ops.cast,
    sums.divide(totals, divisor),
    [g.dtype for g, _ in summed],
  )
  pairs = [(None if g is None else means.pop(0), v) for g, v in sample]
  return loss, pairs, math_ops.cast(weight, gradient_ops.wide_dtype(loss.dtype))


def _loop(count: Any, body: Callable[..., Any], zeros: List[Any]) -> Any:
  shapes = nest.map_structure(lambda zero: zero.shape, zeros)
  try:
    return branching.loop(count, body, zeros, shapes)
  except ValueError as error:
    if "in different while loops" not in str(error):
      raise
    raise ValueError(
      "A piece's gradient cannot pass through a `while_loop`, such as an "
      "RNN's, that was built outside `loss_fn`. Build it inside."
    ) from error


def _loss_and_weight(result: Any, size: Any) -> Tuple[Any, Any]:
  is_pair = isinstance(result, (tuple, list)) and len(result) == 2
  loss, weight = result if is_pair else (result, size)
  if not isinstance(loss, tf_compat.Tensor) or not (
    loss.dtype.is_floating and loss.shape.is_compatible_with([])
  ):
    raise ValueError(
      "`loss_fn` must return a scalar mean loss, or (loss, weight), got "
      f"{result!r}."
    )
  if loss.shape.ndims is None:
    loss = array_ops.reshape(loss, [])
  return loss, intake.checked_weight(size if weight is None else weight)


def _differentiate(loss: Any, var_list: Any, optimizer: Any) -> Any:
  if optimizer is not None:
    return intake.converted(
      optimizer.compute_gradients(loss, var_list=var_list)
    )
  if var_list is None:
    var_list = variables.trainable_variables()
  var_list = nest.flatten(var_list)
  return intake.converted(
    zip(gradients_impl.gradients(loss, var_list), var_list)
  )


def _outline(copy: _Copy) -> Any:
  """What must be the same in both calls."""
  kinds = [(g is None, gradient_ops.is_sparse(g), id(v)) for g, v in copy.pairs]
  counts = {key: len(items) for key, items in copy.collected.items()}
  counts.pop(ops.GraphKeys.SUMMARIES, None)
  return kinds, counts


def _check_replaces(first: _Copy, results: List[Any]) -> None:
  """Checks that the loop reads all the first copy's variables, and not it."""
  needed = ancestry.ancestors(tensor.op for tensor in results)
  read = ancestry.ancestors([first.loss.op])
  lost = [
    op for op in read - needed if op.type in ("VarHandleOp", "VariableV2")
  ]
  if lost or any(tensor.op in needed for tensor in nest.flatten(first.piece)):
    raise ValueError(_DIFFERS)


def _zero(gradient: Any, variable: Any) -> Any:
  """An empty sum: a tensor, or for a sparse gradient, (rows, ids)."""
  dtype = gradient_ops.wide_dtype(gradient.dtype)
  shape = [] if variable is None else variable.shape.as_list()
  if not gradient_ops.is_sparse(gradient):
    return array_ops.zeros(shape, dtype)
  # With a constant 0 here, Grappler may fold the sum's size to 0 for good.
  none = array_ops.placeholder_with_default(0, [])
  return (
    array_ops.zeros([none, *shape[1:]], dtype),
    array_ops.zeros([none], gradient.indices.dtype),
  )


def _add(total: Any, term: gradient_ops.Gradient) -> Any:
  result = gradient_ops.add(_as_gradient(total), term)
  result = gradient_ops.merge_rows(result)
  if gradient_ops.is_sparse(result):
    result = (result.values, result.indices)
  nest.map_structure(lambda new, old: new.set_shape(old.shape), result, total)
  return result


def _as_gradient(total: Any, variable: Any = None) -> gradient_ops.Gradient:
  if not isinstance(total, tuple):
    return total
  if variable is None:
    return tf_compat.IndexedSlices(*total)
  shape = ops.convert_to_tensor(variable.shape, total[1].dtype)
  return tf_compat.IndexedSlices(*total, shape)
