"""Estimates the memory of the optimizer's update, which must not be run.

A *probe* is a traced run of the gradients alone. The ops between the gradients
and the variables have static shapes. So their buffers are simulated, and added
to the timeline of the probe.
"""

import math
from typing import Dict, List, Mapping, Sequence, Set

from ...compat import tf_graphs, tf_variables
from ...compat.type_aliases import GradAndVar, Operation, Tensor, Variable
from ...gradients import gradient_ops
from ...graph import tensor_sizes, traversal, variable_access
from . import categories, devices, simulation, timeline
from .timeline import Buffer, OpRun, Timeline

# Maps a variable's id to the most micro-batches that add up to one update of
# it, which may be infinity. A variable that is absent has 1.
AccumulationSteps = Mapping[int, float]

# This stands for the number of elements of a table with no static size.
_UNBOUNDED = 2**40


class UpdateEstimator:
  """Simulates the ops of the train op that the gradients do not need.

  Args:
    grads_and_vars: The gradients, and the variables that they train.
    probed_ops: The ops that a probe runs.
    accumulation_steps: See `AccumulationSteps`.

  Attributes:
    gradient_tensors: The tensors that a probe computes.
  """

  def __init__(
    self,
    grads_and_vars: Sequence[GradAndVar],
    probed_ops: Set[Operation],
    accumulation_steps: AccumulationSteps,
  ) -> None:
    self._sparse_gradients = [
      (gradient.values, table, accumulation_steps.get(id(table), 1))
      for gradient, table in grads_and_vars
      if gradient_ops.is_sparse(gradient)
    ]
    by_name = {
      tensor.name: tensor
      for gradient, _ in grads_and_vars
      for tensor in gradient_ops.component_tensors(gradient)
    }
    self.gradient_tensors = list(by_name.values())

    all_ops = self.gradient_tensors[0].graph.get_operations()
    after_gradients = traversal.descendants(
      (tensor.op for tensor in self.gradient_tensors), all_ops
    )
    writers = _find_writers([op for op in all_ops if op not in probed_ops])
    all_writers = set().union(*writers.values())
    roots = after_gradients & all_writers
    # If no write needs the gradients, then `minimize` has built its own.
    self._are_gradients_applied = bool(roots)
    for _, variable in grads_and_vars:
      for copy in tf_variables.components(variable):
        updates = [
          op
          for op in writers.get(copy.op, ())
          if op is not copy.initializer and not _loads_value(op)
        ]
        if updates and after_gradients.isdisjoint(updates):
          roots.add(min(updates, key=tf_graphs.op_id))
    if not roots:
      raise ValueError(
        "No op of the graph trains the variables of `grads_and_vars`. Build "
        "the train op first, so that its slots, sums and update can be counted."
      )
    update_ops = traversal.ancestors(roots) - probed_ops
    # Add the other writes of the update's results, such as those to slots.
    for op in all_writers:
      if any(x.op in update_ops and x.op.inputs for x in op.inputs[1:]):
        update_ops.add(op)
    self._update_ops = traversal.topological_order(update_ops)

  def estimate(self, probe: Timeline, placer: devices.Placer) -> List[Buffer]:
    """Returns the update's buffers.

    Args:
      probe: The timeline of a probe, which frees each gradient once it is made.
        The gradients' buffers are changed to last until the update uses them.
      placer: Tells each op's device.
    """
    op_runs = probe.op_runs
    gradients = {
      x.name: probe.by_tensor.get(x.name) for x in self.gradient_tensors
    }
    probe_end = 2 + max(
      *(op_run.end for op_run in op_runs.values()),
      *(buffer.end for buffer in probe.buffers if buffer.end < math.inf),
    )
    all_gradients_done = OpRun(
      "gradients",
      timeline.ESTIMATED_UPDATE,
      probe_end,
      parents=[op_runs.get(x.op.name) for x in self.gradient_tensors],
    )
    if not self._are_gradients_applied:
      # The probe's gradients substitute for those of the train op.
      for buffer in filter(None, gradients.values()):
        buffer.readers.append(all_gradients_done)

    # The train op's own backward pass, if it has one, starts after the probe.
    backward_ops = {
      op for op in self._update_ops if categories.is_backward(op.name)
    }

    def not_before(op: Operation) -> float:
      if op in backward_ops:
        return probe_end
      return op_runs[op.name].end + 1 if op.name in op_runs else -1.0

    update = simulation.simulate(
      simulation.schedule_earliest(self._update_ops, not_before),
      simulation.static_bytes,
      placer,
      Timeline([], gradients, op_runs),
      timeline.ESTIMATED_UPDATE,
    )
    for op in backward_ops:
      update.op_runs[op.name].parents.append(all_gradients_done)
    buffers = update.buffers
    for values, table, steps in self._sparse_gradients:
      gradient = gradients[values.name]
      if gradient is not None:
        device = placer.device_of(tf_variables.components(table)[0].op)
        buffers += _bound_sparse_buffers(gradient, table, steps, device)
    return buffers


def _bound_sparse_buffers(
  gradient: Buffer, table: Variable, steps: float, device: str
) -> List[Buffer]:
  """Returns a sparse gradient's sum, and the space to merge duplicate rows in.

  Neither has a static size. The sizes here are reached if no id comes twice.
  """
  num_elements = table.shape.num_elements() or _UNBOUNDED
  table_bytes = tensor_sizes.num_bytes(num_elements, table.dtype)
  # When the sum is full, its rows are merged, and it gets as much room again.
  earlier_bytes = min(steps * gradient.size, table_bytes) if steps > 2 else 0
  sum_bytes = int(2 * (earlier_bytes + gradient.size)) if steps > 1 else 0
  name = table.name.rpartition(":")[0]
  sum_variable = OpRun(f"{name}/rows", "VarHandleOp", -math.inf)

  last_user = max([gradient.producer, *gradient.readers], key=lambda x: x.end)
  time = last_user.end + simulation.OP_DURATION
  merge = OpRun(
    f"{name}/merge", timeline.ESTIMATED_UPDATE, time, parents=[last_user]
  )
  workspace = Buffer(merge, device, 2 * (sum_bytes or gradient.size), time)
  workspace.end = time + simulation.OP_DURATION
  return [Buffer(sum_variable, device, sum_bytes), workspace]


def _find_writers(
  candidates: Sequence[Operation],
) -> Dict[Operation, List[Operation]]:
  """Maps each variable's op to the `candidates` that may write the variable."""
  writers: Dict[Operation, List[Operation]] = {}
  for op in candidates:
    for handle in variable_access.handles_written_by([op]):
      writers.setdefault(handle.op, []).append(op)
  return writers


def _loads_value(writer: Operation) -> bool:
  """Whether the op writes a value from a checkpoint, or a fed value."""
  value: Tensor = traversal.skip_identities(writer.inputs[-1])
  is_restored = value.op.type == "RestoreV2"
  return is_restored or value.op.type == "Placeholder"
