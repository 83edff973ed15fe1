"""The work behind `microbatch_gradients` and `two_pass_gradients`.

Both differentiate the user's loss on the whole batch, in the usual way, and
have `splitting.py` run that computation in micro-batches.
"""

from typing import Any, Callable, FrozenSet, List, NamedTuple, Optional, Tuple

from tensorflow.python.framework import dtypes, ops
from tensorflow.python.ops import array_ops, control_flow_ops, math_ops
from tensorflow.python.training import optimizer as optimizer_lib
from tensorflow.python.util import nest

from ..analysis import declarations
from ..compat import tf_graphs
from ..compat.type_aliases import (
  Gradient,
  GradsAndVars,
  IndexedSlices,
  Nest,
  Tensor,
  Variable,
  VarList,
)
from ..gradients import gradient_ops, gradient_pairs, weighting
from ..graph import placement, traversal
from ..utils import warn
from . import (
  all_replicas,
  backward,
  batches,
  copying,
  results,
  side_effects,
  splitting,
  tracing,
)

_REMEDY = (
  "For the same weights, keep the batch whole and use `RecomputingOptimizer`, "
  "or freeze the layer if it is a batch norm. To let the op see one "
  "micro-batch at a time, call `microbatch_gradients` with exact=False."
)


class Request(NamedTuple):
  """The arguments that both functions have.

  Attributes:
    batch: The batch.
    var_list: The user's `var_list`.
    optimizer: The user's `optimizer`.
    assumed_types: The user's `assume_per_example`.
  """

  batch: batches.Batch
  var_list: VarList
  optimizer: Optional[optimizer_lib.Optimizer]
  assumed_types: FrozenSet[str]


def compute_gradients(
  request: Request, loss_fn: Callable[..., Any], has_aux: bool
) -> Tuple[results.Result, GradsAndVars]:
  """Returns the whole batch's outputs and gradients."""
  has_own_weight = False

  def compute_result(batch: Nest) -> Tuple[results.Result, List[Any]]:
    nonlocal has_own_weight
    start, size = (
      control_flow_ops.no_op(),
      copying.read_size(nest.flatten(batch)[0], 0),
    )
    with side_effects.divert_collections(batch) as collected:
      returned = loss_fn(batch)
    result = results.parse_result(returned, size, has_aux)
    has_own_weight = results.is_pair(returned[0] if has_aux else returned)
    dtype = gradient_ops.accumulation_dtype(result.loss.dtype)
    result = result._replace(weight=math_ops.cast(result.weight, dtype))
    side_effects.warn_of_summaries("loss_fn", collected)
    return result, side_effects.list_updates(
      "loss_fn", start, nest.flatten(result), collected
    )

  result, grads_and_vars = _differentiate(request, compute_result)

  # A mean over no items is NaN. A batch of weight 0 must add nothing instead.
  def clear(x: Tensor) -> Tensor:
    return math_ops.mul_no_nan(
      x, weighting.nonzero_indicator(result.weight, x.dtype)
    )

  if has_own_weight:
    grads_and_vars = [
      (gradient_ops.map_values(clear, g), v) for g, v in grads_and_vars
    ]
  return result._replace(loss=clear(result.loss)), grads_and_vars


def compute_gradients_with_cut(
  request: Request,
  encode_fn: Callable[..., Nest],
  loss_fn: Callable[..., Tensor],
) -> Tuple[Tensor, GradsAndVars]:
  """Like `compute_gradients`, but `loss_fn` always runs on the whole batch."""

  def cut(output: Tensor) -> Tensor:
    # The gradient with respect to a float16 output would underflow.
    if output.dtype.is_floating and output.dtype.size < dtypes.float32.size:
      output = gradient_ops.upcast(output)
    return declarations.declare_cut(output)

  def compute_result(batch: Nest) -> Tuple[results.Result, List[Any]]:
    start = control_flow_ops.no_op()
    with side_effects.divert_collections(batch) as collected:
      outputs = batches.convert_outputs(
        encode_fn(batch), "What `encode_fn` returns"
      )
    _check_encoder(outputs, collected)
    updates = side_effects.list_updates(
      "encode_fn", start, nest.flatten(outputs), collected
    )
    loss = loss_fn(nest.map_structure(cut, outputs))
    if not results.is_scalar_loss(loss):
      raise ValueError(
        f"`loss_fn` must return the whole batch's loss, a scalar, got {loss!r}."
      )
    return results.Result(loss, None, ()), updates

  result, grads_and_vars = _differentiate(request, compute_result)
  return result.loss, grads_and_vars


def _check_encoder(outputs: Nest, collected: side_effects.Collected) -> None:
  if not nest.flatten(outputs):
    raise ValueError("`encode_fn` must return at least one tensor.")
  side_effects.warn_of_summaries("encode_fn", collected)
  for key in ops.GraphKeys.LOSSES, ops.GraphKeys.REGULARIZATION_LOSSES:
    if collected.get(key):
      raise ValueError(
        f"`encode_fn` adds to the collection {key!r}, which `loss_fn` cannot "
        "see. Return that term for each example, and add it in `loss_fn`."
      )


def _differentiate(
  request: Request,
  compute_result: Callable[[Nest], Tuple[results.Result, List[Any]]],
) -> Tuple[results.Result, GradsAndVars]:
  """Splits the computation of a result, its updates and its gradients."""
  batch = request.batch
  variables: List[Variable] = []

  def step(inputs: List[Tensor]) -> Any:
    result, updates = compute_result(batch.pack(inputs))
    chosen = backward.select_variables(request.var_list, [result.loss])
    pairs = gradient_pairs.convert_pairs(
      backward.compute_gradients(result.loss, chosen, request.optimizer)
      if chosen
      else []
    )
    # The optimizer may have returned other variables than it was given.
    variables.extend(variable for _, variable in pairs)
    gradients = [_list_terms(gradient) for gradient, _ in pairs]
    return result, gradients, [getattr(x, "op", x) for x in updates]

  options = splitting.Options(
    batch.micro_size,
    request.assumed_types,
    _REMEDY,
    warn.info_once,
    keeps_trace=True,
  )
  shard = tracing.Shard(batch.tensors, batch.size, placement.current_device())
  result, terms, _ = all_replicas.split(step, shard, options)
  grads_and_vars = list(zip(map(_add_terms, terms), variables))
  return result, backward.rewrap_variables(grads_and_vars, request.var_list)


def _list_terms(gradient: Optional[Gradient]) -> List[Gradient]:
  """Returns gradients that add up to `gradient`.

  A sparse gradient has a row for each token of the batch. Its terms are marked,
  so that a loop merges their duplicates as it goes, which keeps its memory low.
  """
  if gradient is None:
    return []
  if not gradient_ops.is_sparse(gradient) or tf_graphs.in_xla_function():
    return [gradient]
  is_wide = gradient.dtype in (dtypes.float32, dtypes.float64)
  if not (is_wide and gradient.values.shape[1:].is_fully_defined()):
    return [gradient]
  parts = [[x] for x in (gradient.values, gradient.indices)]
  joins = [traversal.skip_identities(x).op for (x,) in parts]
  if all(x.type == "ConcatV2" for x in joins):  # The table has several lookups.
    if len(joins[0].inputs) == len(joins[1].inputs):
      parts = [x.inputs[:-1] for x in joins]
  return [
    declarations.declare_mergeable(
      IndexedSlices(values, indices, gradient.dense_shape)
    )
    for values, indices in zip(*parts)
  ]


def _add_terms(terms: List[Any]) -> Optional[Gradient]:
  if len(terms) < 2:
    return terms[0] if terms else None
  values, indices = (
    array_ops.concat(x, 0)
    for x in zip(*map(gradient_ops.component_tensors, terms))
  )
  return gradient_ops.merge_duplicate_rows(
    IndexedSlices(values, indices, terms[0].dense_shape)
  )
