"""A mean loss's gradients, as the weighted mean of its micro-batches'."""

from typing import Any, Callable, List, NamedTuple, Optional, Tuple

from tensorflow.python.framework import dtypes
from tensorflow.python.ops import array_ops, math_ops
from tensorflow.python.training import optimizer as optimizer_lib
from tensorflow.python.util import nest

from ..compat.type_aliases import (
  Gradient,
  GradsAndVars,
  Nest,
  Tensor,
  TensorShape,
  VarList,
)
from ..gradients import dead_branches, gradient_ops, gradient_pairs, weighting
from ..graph import control_deps
from . import batches, calls, copies, per_example, scan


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
) -> Tuple[Result, GradsAndVars]:
  """See `microbatch_gradients`."""
  sources: VarList = None

  def build(part: Nest, size: Tensor) -> Tuple[Result, GradsAndVars]:
    result = _result(loss_fn(part), size, has_aux)
    by = calls.trained(var_list, [result.loss]) if sources is None else sources
    pairs = calls.differentiate(result.loss, by, optimizer) if by else []
    return result, gradient_pairs.convert_pairs(pairs)

  made = calls.Calls("loss_fn", batch, build)
  first = made.first
  sources = [variable for _, variable in first.pairs]
  weighting.warn_if_trained(first.result.weight, sources)
  per_example.check_static(_rows(first), batch)

  def terms(index: Tensor) -> scan.Terms:
    copy = made.again(index, build)
    made.check_stands_for_first(copy)
    start, end = batch.bounds(index)
    weigh = weighting.Weighting(copy.result.weight).weigh
    means = [
      weigh(dead_branches.drop_dead_branch_rows(x)) for x in _means(copy)
    ]
    return scan.Terms(
      summed=[copy.result.weight, *means],
      joined=_rows(copy),
      effects=[*copy.updates(), per_example.check(_rows(copy), end - start)],
    )

  with made.rehearsing():
    summed = [first.result.weight, *_means(first)]
  shapes = [v.shape for _, v in gradient_pairs.drop_missing(first.pairs)]
  shapes = [TensorShape([])] * (len(summed) - len(shapes)) + shapes
  totals = scan.run(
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
  present = [
    gradient for gradient, _ in gradient_pairs.drop_missing(copy.pairs)
  ]
  return [copy.result.loss, *map(gradient_ops.upcast, scalars), *present]


def _divided(
  first: copies.Copy, totals: scan.Terms
) -> Tuple[Result, GradsAndVars]:
  """The means, in the structure and with the types that `first` has."""
  weight = control_deps.identity_after(
    totals.effects, gradient_ops.values(totals.summed[0])
  )
  divisor = array_ops.where_v2(weight > 0, weight, array_ops.ones_like(weight))
  means = map(weighting.make_divider(divisor), totals.summed[1:])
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
  weight = math_ops.cast(weight, gradient_ops.accumulation_dtype(loss.dtype))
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
  weight = weighting.validate_weight(size if weight is None else weight)
  return Result(loss, weight, aux)


def _is_pair(value: object) -> bool:
  return isinstance(value, (tuple, list)) and len(value) == 2
