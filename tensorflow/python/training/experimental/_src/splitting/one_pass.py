"""A mean loss's gradients, as the weighted mean of its micro-batches'."""

from typing import Any, Callable, List, NamedTuple, Optional, Tuple

from tensorflow.python.framework import dtypes
from tensorflow.python.ops import array_ops, math_ops
from tensorflow.python.training import optimizer as optimizer_lib
from tensorflow.python.util import nest

from ..base.aliases import Gradient, Nest, Pairs, Tensor, TensorShape, VarList
from ..gradients import gradient_ops, untaken, weighting
from ..gradients import pairs as pairs_lib
from ..graph import branching
from . import batches, calls, copies, loop, per_example


class Result(NamedTuple):
  """What is known of a batch, or of a micro-batch, beside its gradients."""

  loss: Tensor
  weight: Tensor
  aux: Nest


def gradients(
  loss_fn: Callable[..., object],
  batch: batches.Batch,
  var_list: VarList,
  optimizer: Optional[optimizer_lib.Optimizer],
  has_aux: bool = False,
) -> Tuple[Result, Pairs]:
  """See `microbatch_gradients`."""
  sources: VarList = None

  def build(part: Nest, size: Tensor) -> Tuple[Result, Pairs]:
    result = _result(loss_fn(part), size, has_aux)
    by = calls.trained(var_list, [result.loss]) if sources is None else sources
    pairs = calls.differentiate(result.loss, by, optimizer) if by else []
    return result, pairs_lib.converted(pairs)

  made = calls.Calls("loss_fn", batch, build)
  first = made.first
  sources = [variable for _, variable in first.pairs]
  weighting.warn_if_trained(first.result.weight, sources)
  per_example.check_static(_rows(first), batch)

  def terms(index: Tensor) -> loop.Terms:
    copy = made.again(index, build)
    made.check_stands_for_first(copy)
    start, end = batch.bounds(index)
    weigh = weighting.Weighting(copy.result.weight).weigh
    means = [weigh(untaken.without_filler(x)) for x in _means(copy)]
    return loop.Terms(
      summed=[copy.result.weight, *means],
      joined=_rows(copy),
      effects=[*copy.updates(), per_example.check(_rows(copy), end - start)],
    )

  with made.rehearsing():
    summed = [first.result.weight, *_means(first)]
  shapes = [v.shape for _, v in pairs_lib.present(first.pairs)]
  shapes = [TensorShape([])] * (len(summed) - len(shapes)) + shapes
  totals = loop.run(
    batch.count,
    terms,
    list(zip(summed, shapes)),
    [(x.dtype.base_dtype, x.shape) for x in _rows(first)],
  )
  made.check_replaced(
    [*map(gradient_ops.values, totals.summed), *totals.joined]
  )
  result, pairs = _divided(first, totals)
  return result, calls.as_given(pairs, var_list)


def _rows(copy: copies.Copy) -> List[Tensor]:
  return [x for x in nest.flatten(copy.result.aux) if x.shape.ndims]


def _means(copy: copies.Copy) -> List[Gradient]:
  """What is averaged: the loss, the scalars of `aux`, and the gradients."""
  scalars = [x for x in nest.flatten(copy.result.aux) if not x.shape.ndims]
  present = [gradient for gradient, _ in pairs_lib.present(copy.pairs)]
  return [copy.result.loss, *map(gradient_ops.widen, scalars), *present]


def _divided(first: copies.Copy, totals: loop.Terms) -> Tuple[Result, Pairs]:
  """The means, in the structure and with the types that `first` has."""
  weight = branching.after(
    totals.effects, gradient_ops.values(totals.summed[0])
  )
  divisor = array_ops.where_v2(weight > 0, weight, array_ops.ones_like(weight))
  means = map(weighting.dividing_by(divisor), totals.summed[1:])
  rows = iter(totals.joined)

  def whole(x: Tensor) -> Any:
    if x.shape.ndims:
      return next(rows)
    mean = next(means)
    return gradient_ops.cast(mean, x.dtype) if x.dtype.is_floating else mean

  loss = whole(first.result.loss)
  aux = nest.map_structure(whole, first.result.aux)
  pairs = [
    (None if g is None else gradient_ops.cast(next(means), g.dtype), v)
    for g, v in first.pairs
  ]
  weight = math_ops.cast(weight, gradient_ops.wide_dtype(loss.dtype))
  return Result(loss, weight, aux), pairs


def _result(returned: Any, size: Tensor, has_aux: bool) -> Result:
  """Checks what `loss_fn` has returned."""
  aux: Nest = ()
  if has_aux:
    if not _is_pair(returned):
      raise ValueError(
        "With `has_aux`, `loss_fn` must return (loss, aux) or "
        f"((loss, weight), aux), got {returned!r}."
      )
    returned, aux = returned[0], per_example.tensors(returned[1], "`aux`")
  for x in nest.flatten(aux):
    if x.dtype == dtypes.string and not x.shape.ndims:
      raise ValueError(f"A scalar in `aux` is averaged, and {x} is a string.")
  loss, weight = returned if _is_pair(returned) else (returned, size)
  if not isinstance(loss, Tensor) or not (
    loss.dtype.is_floating and loss.shape.is_compatible_with([])
  ):
    raise ValueError(
      "`loss_fn` must return a scalar mean loss, or (loss, weight), got "
      f"{returned!r}. To return more, pass `has_aux=True`."
    )
  if loss.shape.ndims is None:
    loss = array_ops.reshape(loss, [])
  weight = weighting.checked_weight(size if weight is None else weight)
  return Result(loss, weight, aux)


def _is_pair(value: object) -> bool:
  return isinstance(value, (tuple, list)) and len(value) == 2
