"""Holds back large tensors that could be made long before they are needed.

Random numbers depend on no activation. So every layer's would be drawn as the
run begins, and would use the memory that was to be saved.
"""

from typing import Dict, Iterable, Optional, Set

from ..compat import tf_graphs
from ..compat.type_aliases import Operation
from ..graph import fusions, op_types, traversal
from . import activations
from . import passes as passes_lib

# The most ops from a draw to the activation that it changes.
_LONGEST_WAY = 12


def draws(passes: passes_lib.Passes, remade: Iterable[Operation]) -> None:
  """Delays the draws that lead to these ops, which are recomputed."""
  depth = traversal.depths(passes.forward)
  wanted = set(remade)
  for op in filter(_draws, passes.forward):
    anchor = _anchor(op, passes, depth, wanted)
    # An older op cannot depend on the draw, and a certain one always runs.
    while anchor is not None and not (
      anchor in passes.certain
      and passes.position[anchor] < passes.position[op]
      and not fusions.may_fuse_with_its_reader(anchor)
    ):
      anchor = _deepest(anchor, depth)
    if anchor is not None and anchor not in op.control_inputs:
      if passes_lib.loop_of(anchor) is passes_lib.loop_of(op):
        tf_graphs.add_control_input(op, anchor)


def zeros(passes: passes_lib.Passes) -> None:
  """Delays the gradient that a v1 `cond` gives for the branch not taken.

  It is zeros in the shape of an activation, made as soon as that is there.
  """
  depth = traversal.depths(passes.backward)

  def deepest(op: Operation) -> Optional[Operation]:
    above = (x.op for x in op.inputs if x.op in depth)
    return max(above, key=depth.__getitem__, default=None)

  for merge in passes.backward:
    fills = [x.op for x in merge.inputs if x.op.type == "Fill"]
    if (
      merge.type != "Merge"
      or len(fills) != 1
      or fills[0] not in passes.conditional
    ):
      continue
    others = [x.op for x in merge.inputs if x.op is not fills[0]]
    gradient: Optional[Operation] = others[0]
    while gradient is not None and gradient not in passes.certain:
      gradient = deepest(gradient)
    if gradient is not None and tf_graphs.op_id(gradient) < tf_graphs.op_id(
      fills[0]
    ):
      tf_graphs.add_control_input(fills[0], gradient)


def _draws(op: Operation) -> bool:
  inner = (x for b in tf_graphs.branch_graphs(op) for x in b.get_operations())
  return passes_lib.is_random(op) or any(map(passes_lib.is_random, inner))


def _deepest(op: Operation, depth: Dict[Operation, int]) -> Optional[Operation]:
  return max((x.op for x in op.inputs), key=depth.__getitem__, default=None)


def _anchor(
  draw: Operation,
  passes: passes_lib.Passes,
  depth: Dict[Operation, int],
  wanted: Set[Operation],
) -> Optional[Operation]:
  """The op whose output the numbers change, if that is all that they are for.

  Other noise, such as a generator's input, may be used without that op's feeds.
  """
  if tf_graphs.is_if(draw):
    return _deepest(draw, depth) if draw in wanted else None
  op, is_wanted = draw, draw in wanted
  for _ in range(_LONGEST_WAY):
    users = {
      user
      for x in op.outputs
      for user in x.consumers()
      if user.type not in op_types.SHAPE_OPS
      and (
        user in depth or tf_graphs.op_id(user) < tf_graphs.op_id(passes.start)
      )
    }
    user = users.pop() if len(users) == 1 else None
    if user not in depth or activations.is_heavy(op):
      return None
    is_wanted |= user in wanted
    other = _deepest(user, depth)
    if other is not None and depth[other] > depth[op]:
      return other if is_wanted else None
    op = user
  return None
