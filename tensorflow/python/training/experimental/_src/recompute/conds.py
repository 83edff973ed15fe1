"""Recomputes an `If` op, such as dropout's under a flag that is a tensor.

The `If` gets more outputs, for what cannot be made again: masks, random numbers
and values of variables. Each is an optional, so that the branches may differ.
The copy is a second `If`, whose branches hold only the pure ops.
"""

import functools
from typing import Dict, List, Optional, Sequence

from tensorflow.python.framework import dtypes, ops
from tensorflow.python.ops import cond_v2
from tensorflow.python.util import nest

from ..compat import tf_compat, tf_graphs, tf_tracing
from ..compat.type_aliases import Graph, Operation, Tensor
from ..graph import traversal
from . import masks
from . import passes as passes_lib

_WRAPS, _IS_EMPTY = "OptionalFromValue", "OptionalNone"


def content(output: Tensor) -> Optional[Tensor]:
  """What a branch's output holds, unwrapped; None for an empty optional."""
  while output.op.type == "Identity":
    output = output.op.inputs[0]
  if output.op.type == _IS_EMPTY:
    return None
  return output.op.inputs[0] if output.op.type == _WRAPS else output


class Replay:
  """How one branch makes some of its outputs again.

  Attributes:
    kept: What that takes, beside the inputs.
  """

  def __init__(self, branch: Graph, slots: Sequence[int]) -> None:
    self._branch = branch
    # The first input of the `If` is its predicate.
    self._inputs = {x.name: i for i, x in enumerate(branch.inputs, 1)}
    self._outputs = [branch.outputs[slot] for slot in slots]
    self.kept: List[Tensor] = []
    copied, pending, seen = set(), list(self._outputs), set(self._inputs)
    while pending:
      x = pending.pop()
      if x.name in seen:
        continue
      seen.add(x.name)
      if _is_made_again(x):
        copied.add(x.op)
        pending += x.op.inputs
      else:
        self.kept.append(x)
    self._ops = traversal.topological_order(copied)

  def keep(self) -> List[Tensor]:
    """In the original branch, an optional for each of `kept`."""
    with self._branch.as_default():
      return [
        tf_compat.optionals.optional_from_value(
          masks.pack(x) if masks.is_worth_packing(x) else [x]
        )
        for x in self.kept
      ]

  def build(
    self, inputs: Sequence[Tensor], kept: Sequence[Tensor]
  ) -> List[Tensor]:
    """The outputs, from inputs for the `If` and the optionals of `keep`."""
    late = {name: inputs[i] for name, i in self._inputs.items()}
    unwrap = tf_compat.optionals.optional_get_value
    for x, held in zip(self.kept, kept):
      if masks.is_worth_packing(x):
        parts = unwrap(held, [dtypes.int64, dtypes.int32], [[None], [None]])
        late[x.name] = masks.unpack(*parts)
        late[x.name].set_shape(x.shape)
      else:
        (late[x.name],) = unwrap(held, [x.dtype], [x.shape])
    for op in self._ops:
      copy = passes_lib.copy_of(op, [late[x.name] for x in op.inputs])
      for old, new in zip(op.outputs, copy.outputs):
        late.setdefault(old.name, new)
    return [late[x.name] for x in self._outputs]


def _is_made_again(x: Tensor) -> bool:
  if x.dtype == dtypes.variant:
    return x.op.type in (_WRAPS, _IS_EMPTY, "Identity")
  if "_gradient_op_type" in x.op.node_def.attr:
    return False  # A custom gradient may hold on to tensors of its own branch.
  return passes_lib.is_pure(x.op) and not masks.is_worth_packing(x)


def copy(
  op: Operation, wanted: Sequence[Tensor], inputs: Sequence[Tensor]
) -> Dict[str, Tensor]:
  """By name, the `wanted` outputs of `op`, made again from these inputs."""
  slots = [x.value_index for x in wanted]
  branches = tf_graphs.branch_graphs(op)
  replays = [Replay(branch, slots) for branch in branches]
  held = [replay.keep() for replay in replays]
  count, kept = max(map(len, held)), []
  for branch, optionals in zip(branches, held):
    with branch.as_default():
      while len(optionals) < count:
        optionals.append(tf_compat.optionals.optional_none())
  if count:
    kept = tf_tracing.add_outputs_to_if(op, branches, held)
  with ops.name_scope(op.name):
    made = cond_v2.cond_v2(
      inputs[0], *(functools.partial(r.build, inputs, kept) for r in replays)
    )
  return {x.name: late for x, late in zip(wanted, nest.flatten(made))}
