"""Says so if a plan saves next to nothing, and why."""

import collections
from typing import Dict

from ..compat.type_aliases import Operation
from ..utils import warn
from . import activations
from . import passes as passes_lib
from . import plan as plan_lib

_LEAST_SHARE = 0.1
# What a loop stores is known for one turn.
_TURNS = activations.BATCH

_LOOP = (
  "a `while_loop`, such as `dynamic_rnn`'s, keeps what each turn makes. Pass "
  "it `swap_memory=True`, unroll it, or use micro-batches"
)
_CALL = (
  "an inner `tf.function` keeps all that it makes. Remove the decorator, or "
  "take the gradients inside it"
)
_IMPURE = (
  "most come from ops that cannot run twice: random, stateful and custom ones, "
  "and those that read a reference variable which may change. Use resource "
  "variables, stateless noise, or micro-batches"
)
_FLAT = (
  "a few large tensors are all needed at once, as in a shallow model or with "
  "large logits. Use micro-batches, or chunked_softmax_cross_entropy"
)
_SCOPES = (
  "little of this loss is inside a `recompute_scope`, or between `checkpoints`."
  " Mark each block, or none"
)


def warn_if_small(
  passes: passes_lib.Passes,
  buffers: Dict[str, activations.Activation],
  plan: plan_lib.Plan,
  saved_before: int,
  is_chosen: bool,
) -> None:
  """Judges by static shapes.

  Args:
    passes: The graph.
    buffers: Its activations.
    plan: What is recomputed.
    saved_before: The bytes that the backward pass needed as it was built.
    is_chosen: Whether the user has said what to recompute.
  """
  causes: Dict[str, int] = collections.Counter()
  otherwise = _SCOPES if is_chosen else _FLAT
  every, in_turns = activations.in_order(buffers), 0
  for a in plan_lib.kept(every, plan):
    op, size = _origin(a.tensor.op, passes), a.size
    if activations.in_inner_loop(op, passes.start):
      in_turns += size * (_TURNS - 1)
      cause, size = _LOOP, size * _TURNS
    elif op.type.endswith("While"):
      cause = _LOOP
    elif op.type.endswith("PartitionedCall"):
      cause = _CALL
    elif op not in passes.copyable:
      cause = _IMPURE
    else:
      cause = otherwise
    causes[cause] += size
  before, after = saved_before + in_turns, plan_lib.peak(every, plan) + in_turns
  causes[otherwise] += after - sum(causes.values())
  if after > (1 - _LEAST_SHARE) * before:
    cause = max(causes, key=causes.__getitem__)
    warn.once(
      f"Recomputation saves under 10% of the activations, since {cause}."
    )


def _origin(op: Operation, passes: passes_lib.Passes) -> Operation:
  """The op whose output `op` only stretches or shifts; or else `op`."""
  while op in passes.copyable and op.type.startswith(("Add", "Mul")):
    sources = [x.op for x in op.inputs if x.op not in passes.constant]
    if len(sources) != 1:
      break
    (op,) = sources
  return op
