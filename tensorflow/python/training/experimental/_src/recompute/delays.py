"""Holds back large tensors that would be made long before they are needed.

TensorFlow runs an op as soon as its inputs exist. Random numbers depend on no
activation, so those of every dropout layer would be made as the run begins, and
would fill the memory that recomputation is meant to save.
"""

from typing import Dict, Iterable, Optional, Set

from ..compat import tf_graphs
from ..compat.type_aliases import Operation
from ..graph import fusions, op_types, traversal
from . import passes as passes_lib

# The most ops between a random op and the activation that its noise changes.
_MAX_PATH_LENGTH = 12


def delay_random_ops(
  passes: passes_lib.Passes, recomputed_ops: Iterable[Operation]
) -> None:
  """Makes noise for `recomputed_ops` wait for the activation it changes."""
  depth = traversal.depths(passes.forward)
  recomputed = set(recomputed_ops)

  def can_wait_for(op: Operation, anchor: Operation) -> bool:
    return (
      anchor in passes.unconditional
      # An earlier op cannot depend on `op`, so the edge makes no cycle.
      and passes.position[anchor] < passes.position[op]
      and not fusions.may_fuse_with_its_reader(anchor)
    )

  for op in filter(_makes_noise, passes.forward):
    anchor = _find_noise_target(op, passes, depth, recomputed)
    while anchor is not None and not can_wait_for(op, anchor):
      anchor = _deepest_input_op(anchor, depth)
    if (
      anchor is not None
      and anchor not in op.control_inputs
      and passes_lib.enclosing_loop(anchor) is passes_lib.enclosing_loop(op)
    ):
      tf_graphs.add_control_input(op, anchor)


def delay_dead_branch_zeros(passes: passes_lib.Passes) -> None:
  """Delays the gradient that a v1 `cond` gives for the branch not taken.

  That gradient is zeros in the shape of an activation, so it could be made
  during the forward pass. Now it waits for the gradient of the other branch's
  output.
  """
  depth = traversal.depths(passes.backward)
  for merge in passes.backward:
    if merge.type != "Merge":
      continue
    fills = [x.op for x in merge.inputs if x.op.type == "Fill"]
    if len(fills) != 1 or fills[0] not in passes.conditional:
      continue
    (zeros,) = fills
    other_inputs = [x.op for x in merge.inputs if x.op is not zeros]
    anchor: Optional[Operation] = other_inputs[0]
    while anchor is not None and anchor not in passes.unconditional:
      anchor = _deepest_input_op(anchor, depth)
    if anchor is not None and tf_graphs.op_id(anchor) < tf_graphs.op_id(zeros):
      tf_graphs.add_control_input(zeros, anchor)


def _makes_noise(op: Operation) -> bool:
  """Whether `op` is a random op, or an `If` with one in a branch."""
  branches = tf_graphs.branch_graphs(op)
  inner_ops = [x for branch in branches for x in branch.get_operations()]
  return any(op_types.is_random_float(x.type) for x in [op, *inner_ops])


def _deepest_input_op(
  op: Operation, depth: Dict[Operation, int]
) -> Optional[Operation]:
  """Returns the deepest producer of an input, among the ops in `depth`."""
  producers = (x.op for x in op.inputs if x.op in depth)
  return max(producers, key=depth.__getitem__, default=None)


def _find_noise_target(
  random_op: Operation,
  passes: passes_lib.Passes,
  depth: Dict[Operation, int],
  recomputed: Set[Operation],
) -> Optional[Operation]:
  """Returns the op whose output the noise changes, if that is its only use.

  Other noise, such as a generator's input, must not wait: it may be fetched
  without the feeds that the other op needs. The result is also None if no op on
  the way there is recomputed.
  """
  if tf_graphs.is_if(random_op):
    is_recomputed = random_op in recomputed
    return _deepest_input_op(random_op, depth) if is_recomputed else None
  start_id = tf_graphs.op_id(passes.start)
  op, is_recomputed = random_op, random_op in recomputed
  for _ in range(_MAX_PATH_LENGTH):
    consumers = {
      consumer
      for x in op.outputs
      for consumer in x.consumers()
      if consumer.type not in op_types.SHAPE_OPS
      and (consumer in depth or tf_graphs.op_id(consumer) < start_id)
    }
    if len(consumers) != 1 or op_types.is_matmul_or_convolution(op.type):
      return None
    (consumer,) = consumers
    if consumer not in depth:  # The loss does not depend on it.
      return None
    is_recomputed |= consumer in recomputed
    target = _deepest_input_op(consumer, depth)
    if target is not None and depth[target] > depth[op]:
      return target if is_recomputed else None
    op = consumer
  return None
