"""Finds the loss from its gradients, since a training step mostly fetches it.

The ops that only the loss needs take memory too. They also hold their inputs,
so that the backward pass may be unable to overwrite those.
"""

import contextlib
from typing import Iterator, List, Sequence, Set

from tensorflow.python.ops import control_flow_util

from ...compat.type_aliases import Operation, Tensor
from ...graph import traversal
from .. import samples

_LOOPS = ("Exit", "StatelessWhile", "While")


def behind(needed: Set[Operation], fed: Sequence[Tensor]) -> List[Tensor]:
  """The tensors that these ops differentiate, and the scalars of their loops.

  Args:
    needed: The ops that the gradients need.
    fed: The tensors that have values. A loss that needs others is left out.
  """
  forward = {x for op in needed for x in _differentiated(op)}
  inner = traversal.ancestors(
    x for op in forward for x in traversal.parents(op)
  )
  found = [x for op in forward - inner for x in op.outputs[:1]]
  loops = set()
  for op in needed:
    if op.type in _LOOPS:
      loops.add(op)
    elif op.type == "LoopCond":
      loops.update(
        user
        for switch in op.outputs[0].consumers()
        for x in switch.outputs
        for user in x.consumers()
        if user.type in _LOOPS
      )
  found += [x for op in loops for x in op.outputs if x.shape.ndims == 0]
  return [
    x
    for x in sorted(found, key=lambda x: x.name)
    if x.dtype.is_floating and _can_be_fetched(x, needed, fed)
  ]


def _differentiated(op: Operation) -> Iterator[Operation]:
  """The forward op in a name like "gradients/tower/Mean_grad/Tile", if any."""
  scope, separator, _ = op.name.partition("_grad/")
  while separator and "/" in scope:
    scope = scope.partition("/")[2]
    with contextlib.suppress(KeyError):
      yield op.graph.get_operation_by_name(scope)
      return


def _can_be_fetched(
  loss: Tensor, needed: Set[Operation], fed: Sequence[Tensor]
) -> bool:
  try:
    samples.check_self_contained(
      list(samples.ops_run([loss.op], fed) - needed), fed
    )
  except ValueError:
    return False
  context = control_flow_util.GetOutputContext(loss.op)
  is_in_loop = control_flow_util.GetContainingWhileContext(context) is not None
  return loss.graph.is_fetchable(loss.op) and not is_in_loop
