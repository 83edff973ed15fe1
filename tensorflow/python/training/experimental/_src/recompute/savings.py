"""Warns when recomputation saves almost no memory, and names the main cause."""

import collections
from typing import Dict

from ..compat.type_aliases import Operation
from ..graph import op_types
from ..utils import warn
from . import activations as activations_lib
from . import passes as passes_lib
from . import plan as plan_lib

_MIN_SAVED_FRACTION = 0.1
# Static shapes give the size of one iteration of a loop, and not their number.
_ASSUMED_ITERATIONS = 32

# The causes, each with its remedy.
_LOOP = (
  "a `while_loop`, such as `dynamic_rnn`'s, keeps the activations of every "
  "iteration. Pass it `swap_memory=True`, unroll it, or use micro-batches"
)
_FUNCTION_CALL = (
  "an inner `tf.function` keeps all of its activations. Remove the decorator, "
  "or take the gradients inside it"
)
_NOT_RECOMPUTABLE = (
  "most come from ops that cannot run twice: random, stateful and custom ones, "
  "and those that read a reference variable which may change. Use resource "
  "variables, stateless noise, or micro-batches"
)
_FEW_LARGE_TENSORS = (
  "a few large tensors are all needed at once, as in a shallow model or with "
  "large logits. Use micro-batches, or chunked_softmax_cross_entropy"
)
_LITTLE_MARKED = (
  "little of this loss is inside a `recompute_scope`, or between `checkpoints`."
  " Mark each block, or none"
)


def warn_if_small(
  passes: passes_lib.Passes,
  by_name: activations_lib.ActivationMap,
  plan: plan_lib.Plan,
  plain_peak: int,
  is_manual: bool,
) -> None:
  """Warns if, by static shapes, the plan saves under a tenth of the memory.

  Args:
    passes: The analyzed graph.
    by_name: The activations of the forward pass.
    plan: The activations that are recomputed.
    plain_peak: The bytes of activations without any recomputation.
    is_manual: Whether the user has chosen the checkpoints or the scopes.
  """
  default_cause = _LITTLE_MARKED if is_manual else _FEW_LARGE_TENSORS
  activations = activations_lib.in_order(by_name)
  bytes_by_cause: Dict[str, int] = collections.Counter()
  later_iteration_bytes = 0
  for activation in plan_lib.kept_activations(activations, plan):
    op = _skip_scale_and_shift(activation.tensor.op, passes)
    num_bytes = activation.num_bytes
    if activations_lib.is_in_inner_loop(op, passes.start):
      later_iteration_bytes += num_bytes * (_ASSUMED_ITERATIONS - 1)
      num_bytes *= _ASSUMED_ITERATIONS
      cause = _LOOP
    elif op.type in op_types.WHILE:
      cause = _LOOP
    elif op.type in op_types.CALL:
      cause = _FUNCTION_CALL
    elif op not in passes.recomputable:
      cause = _NOT_RECOMPUTABLE
    else:
      cause = default_cause
    bytes_by_cause[cause] += num_bytes
  peak_before = plain_peak + later_iteration_bytes
  peak_after = plan_lib.peak_bytes(activations, plan) + later_iteration_bytes
  bytes_by_cause[default_cause] += peak_after - sum(bytes_by_cause.values())
  if peak_after > (1 - _MIN_SAVED_FRACTION) * peak_before:
    cause = max(bytes_by_cause, key=bytes_by_cause.__getitem__)
    warn.once(
      f"Recomputation saves under 10% of the activations, since {cause}. "
      "Otherwise turn recomputation off. This estimate uses static shapes."
    )


def _skip_scale_and_shift(
  op: Operation, passes: passes_lib.Passes
) -> Operation:
  """Walks up through ops that only scale or shift one tensor by constants."""
  while op in passes.recomputable and (
    op.type == "Mul" or op.type in op_types.ADD_OR_SUBTRACT
  ):
    sources = [x.op for x in op.inputs if x.op not in passes.constant]
    if len(sources) != 1:
      break
    (op,) = sources
  return op
