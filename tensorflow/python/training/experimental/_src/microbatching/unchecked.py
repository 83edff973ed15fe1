"""Computes the weighted mean of the micro-batches' own losses and gradients.

This is the work behind `microbatch_gradients` with `exact=False`. Each
micro-batch's loss is taken as it is. Its weight is the number of items, such as
examples or tokens, that the loss is the mean of.
"""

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
from ..graph import control_deps, equivalents
from . import accumulators, backward, batches, function_copies, results
from .results import Result


class _Terms(NamedTuple):
  """The layout of the scan's accumulators, of its terms and of its results.

  Attributes:
    weight: The weight.
    weighted: The loss, the scalars of `aux` and the gradients, in that order,
      each times the weight.
    per_example: The tensors of `aux` that have a row for each example.
    side_effects: The update ops and the assertions.
  """

  weight: Any
  weighted: List[Any]
  per_example: List[Any]
  side_effects: Any


def compute_gradients(
  loss_fn: Callable[..., object],
  batch: batches.Batch,
  var_list: VarList,
  optimizer: Optional[optimizer_lib.Optimizer],
  has_aux: bool = False,
) -> Tuple[Result, GradsAndVars]:
  """Returns the whole batch's outputs and gradients.

  The arguments are those of `microbatch_gradients`.
  """
  variables: VarList = None

  def build(micro_batch: Nest, size: Tensor) -> Tuple[Result, GradsAndVars]:
    nonlocal variables
    result = results.parse_result(loss_fn(micro_batch), size, has_aux)
    _check_can_average(result.aux)
    if variables is None:  # This is the dry run, which may have made them.
      variables = backward.select_variables(var_list, [result.loss])
    grads_and_vars = []
    if variables:
      grads_and_vars = backward.compute_gradients(
        result.loss, variables, optimizer
      )
    return result, gradient_pairs.convert_pairs(grads_and_vars)

  copies = function_copies.FunctionCopies("loss_fn", batch, build)
  first = copies.first
  # The optimizer may have returned other variables than it was given.
  variables = [variable for _, variable in first.grads_and_vars]
  weighting.warn_if_trained(first.result.weight, variables)
  batch.check_static_rows(_list_per_example(first))

  def compute_terms(index: Tensor) -> _Terms:
    copy = copies.build_in_loop(index, build)
    copies.check_no_leak(copy)
    start, end = batch.bounds(index)
    weigh = weighting.Weighting(copy.result.weight).weigh
    weighted = [
      weigh(dead_branches.drop_dead_branch_rows(x))
      for x in _list_averaged(copy)
    ]
    per_example = _list_per_example(copy)
    rows_check = batches.assert_rows(per_example, end - start)
    side_effects = [*copy.update_ops(), rows_check]
    return _Terms(copy.result.weight, weighted, per_example, side_effects)

  totals = copies.scan(
    batch.num_micro_batches, compute_terms, _make_accumulators(copies)
  )
  sums = map(gradient_ops.values, totals.weighted)
  copies.check_replaces_first([totals.weight, *sums, *totals.per_example])
  result, grads_and_vars = _divide_by_weight(totals, first)
  for gradient, _ in gradient_pairs.drop_missing(grads_and_vars):
    equivalents.record_mean_weight(gradient_ops.values(gradient), result.weight)
  return result, backward.rewrap_variables(grads_and_vars, var_list)


def _list_per_example(copy: function_copies.Copy) -> List[Tensor]:
  return [x for x in nest.flatten(copy.result.aux) if x.shape.ndims]


def _list_averaged(copy: function_copies.Copy) -> List[Gradient]:
  """Returns the loss, the scalars of `aux`, and the gradients that exist."""
  scalars = [x for x in nest.flatten(copy.result.aux) if not x.shape.ndims]
  grads = [g for g, _ in gradient_pairs.drop_missing(copy.grads_and_vars)]
  return [copy.result.loss, *map(gradient_ops.upcast, scalars), *grads]


def _make_accumulators(copies: function_copies.FunctionCopies) -> _Terms:
  """Returns accumulators for the dtypes and shapes that the dry run shows."""
  first, scalar = copies.first, TensorShape([])
  with copies.dry_run.building():
    averaged = _list_averaged(first)
  trained = gradient_pairs.drop_missing(first.grads_and_vars)
  shapes = [scalar] * (len(averaged) - len(trained))
  shapes += [variable.shape for _, variable in trained]
  return _Terms(
    accumulators.DenseSum(scalar, first.result.weight.dtype),
    list(map(accumulators.make_gradient_sum, averaged, shapes)),
    [accumulators.Concat(x.shape, x.dtype) for x in _list_per_example(first)],
    accumulators.SideEffects(),
  )


def _divide_by_weight(
  totals: _Terms, first: function_copies.Copy
) -> Tuple[Result, GradsAndVars]:
  """Returns the means, with the structure and the dtypes of the first copy."""
  weight = control_deps.identity_after([totals.side_effects], totals.weight)
  divisor = array_ops.where_v2(weight > 0, weight, array_ops.ones_like(weight))
  means = map(weighting.make_divider(divisor), totals.weighted)
  per_example = iter(totals.per_example)

  def take_result_for(output: Tensor) -> Any:
    if output.shape.ndims:
      return next(per_example)
    if output.dtype.is_floating:
      return gradient_ops.cast(next(means), output.dtype)
    return next(means)  # The mean of integers is no integer.

  loss = take_result_for(first.result.loss)
  aux = nest.map_structure(take_result_for, first.result.aux)
  grads_and_vars = [
    (None if grad is None else gradient_ops.cast(next(means), grad.dtype), v)
    for grad, v in first.grads_and_vars
  ]
  weight = math_ops.cast(weight, gradient_ops.accumulation_dtype(loss.dtype))
  return Result(loss, weight, aux), grads_and_vars


def _check_can_average(aux: Nest) -> None:
  for x in nest.flatten(aux):
    if x.dtype == dtypes.string and not x.shape.ndims:
      raise ValueError(
        f"A scalar in `aux` is averaged, and {x} is a string. Return a number, "
        "or one string for each example."
      )
