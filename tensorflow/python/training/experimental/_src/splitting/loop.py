"""The loop in the graph that differentiates one micro-batch at a time."""

from typing import (
  Any,
  Callable,
  List,
  NamedTuple,
  Optional,
  Sequence,
  Tuple,
  Union,
)

from absl import logging
from tensorflow.python.framework import dtypes, ops
from tensorflow.python.ops import (
  array_ops,
  control_flow_ops,
  gradients_impl,
  math_ops,
  variables,
)
from tensorflow.python.training import optimizer as optimizer_lib
from tensorflow.python.util import nest

from ..base.aliases import (
  Number,
  Pairs,
  Tensor,
  TensorShape,
  Variable,
  VarList,
)
from ..gradients import gradient_ops, untaken, weighting
from ..gradients import pairs as pairs_lib
from ..graph import branching, shared_variables
from . import batches, copies, isolation, running_sums

LossFunction = Callable[..., Union[Tensor, Tuple[Tensor, Optional[Number]]]]


class _Sums(NamedTuple):
  """What the loop carries: the weighted sums so far, and their weight."""

  loss: running_sums.Sum
  gradients: List[running_sums.Sum]
  weight: Tensor


def gradients(
  loss_fn: LossFunction,
  batch: batches.Batch,
  var_list: VarList,
  optimizer: Optional[optimizer_lib.Optimizer],
) -> Tuple[Tensor, Pairs, Tensor]:
  """The whole batch's loss, pairs and weight; see `microbatch_gradients`."""
  shared = shared_variables.SharedVariables()

  def evaluate(
    index: Union[int, Tensor], changing: Sequence[Variable] = ()
  ) -> copies.Copy:
    part, size = batch.get(index)
    begun = control_flow_ops.no_op()
    with isolation.kept_out_of_collections(part) as taken, shared.building():
      with isolation.seeing_earlier_writes(changing, size):
        loss, weight = _loss_and_weight(loss_fn(part), size)
      pairs = _differentiate(loss, var_list, optimizer)
    copy = copies.Copy(begun, part, loss, weight, pairs, taken)
    return copies.with_moving_statistics(copy)

  # This copy never runs. It makes the variables and shows what must be summed.
  start = control_flow_ops.no_op()
  first = evaluate(0)
  changing = isolation.snapshots_outdated_since(start)
  if first.collected.get(ops.GraphKeys.SUMMARIES):
    logging.warning(
      "Summaries made in `loss_fn` cannot be fetched, and are dropped. "
      "Summarise what `microbatch_gradients` returns, or a variable."
    )
  var_list = [variable for _, variable in first.pairs]
  weighting.warn_if_trained(first.weight, var_list)

  def add(index: Tensor, sums: _Sums) -> _Sums:
    copy = evaluate(index, changing)
    copies.check_alike(first, copy)
    weigh = weighting.Weighting(copy.weight).weigh
    terms = [
      weigh(untaken.without_filler(g)) for g, _ in pairs_lib.present(copy.pairs)
    ]
    update_ops = copy.collected.get(ops.GraphKeys.UPDATE_OPS, [])
    return _Sums(
      loss=running_sums.add(sums.loss, weigh(copy.loss)),
      gradients=list(map(running_sums.add, sums.gradients, terms)),
      weight=branching.after(update_ops, sums.weight + copy.weight),
    )

  present = pairs_lib.present(first.pairs)
  zeros = _Sums(
    loss=running_sums.zero(first.loss, TensorShape([])),
    gradients=[running_sums.zero(g, v.shape) for g, v in present],
    weight=array_ops.zeros([], dtypes.float64),
  )
  sums = _loop(batch.count, add, zeros)
  copies.check_replaced(first, nest.flatten(sums))
  return _means(first, sums)


def _loop(
  count: Union[int, Tensor],
  body: Callable[[Tensor, _Sums], _Sums],
  zeros: _Sums,
) -> _Sums:
  try:
    return branching.loop(count, body, zeros)
  except ValueError as error:
    if "in different while loops" not in str(error):
      raise
    raise ValueError(
      "A micro-batch's gradient cannot pass through a `while_loop`, such as an "
      "RNN's, that was built outside `loss_fn`. Build it inside."
    ) from error


def _means(first: copies.Copy, sums: _Sums) -> Tuple[Tensor, Pairs, Tensor]:
  """Divides the sums, and gives them the types that `first` has."""
  totals = [
    running_sums.as_gradient(total, variable.shape)
    for total, (_, variable) in zip(
      sums.gradients, pairs_lib.present(first.pairs)
    )
  ]
  weight = sums.weight
  divisor = array_ops.where_v2(weight > 0, weight, array_ops.ones_like(weight))
  mean_loss, *means = map(
    weighting.dividing_by(divisor),
    [running_sums.as_gradient(sums.loss), *totals],
  )
  loss = math_ops.cast(mean_loss, first.loss.dtype.base_dtype)
  pairs = [
    (None if g is None else gradient_ops.cast(means.pop(0), g.dtype), v)
    for g, v in first.pairs
  ]
  return loss, pairs, math_ops.cast(weight, gradient_ops.wide_dtype(loss.dtype))


def _loss_and_weight(result: Any, size: Tensor) -> Tuple[Tensor, Tensor]:
  is_pair = isinstance(result, (tuple, list)) and len(result) == 2
  loss, weight = result if is_pair else (result, size)
  if not isinstance(loss, Tensor) or not (
    loss.dtype.is_floating and loss.shape.is_compatible_with([])
  ):
    raise ValueError(
      "`loss_fn` must return a scalar mean loss, or (loss, weight), got "
      f"{result!r}."
    )
  if loss.shape.ndims is None:
    loss = array_ops.reshape(loss, [])
  return loss, weighting.checked_weight(size if weight is None else weight)


def _differentiate(
  loss: Tensor, var_list: VarList, optimizer: Optional[optimizer_lib.Optimizer]
) -> Pairs:
  if optimizer is not None:
    return pairs_lib.converted(
      optimizer.compute_gradients(loss, var_list=var_list)
    )
  if var_list is None:
    var_list = variables.trainable_variables()
  sources = nest.flatten(var_list)
  return pairs_lib.converted(
    zip(gradients_impl.gradients(loss, sources), sources)
  )
