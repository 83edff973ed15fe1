"""The memory of the update, which a probe must not run.

The ops between the gradients and the variables have static shapes. So their
buffers are simulated, and laid into the timeline of the probe.
"""

import math
from typing import Dict, List, Mapping, Sequence, Set

from ...compat import tf_graphs, tf_variables
from ...compat.type_aliases import GradAndVar, Operation, Tensor, Variable
from ...gradients import gradient_ops
from ...graph import traversal, variable_access
from . import categories, devices, simulation, traces

# By a variable's id, the most micro-batches in its window; perhaps infinity.
Steps = Mapping[int, float]


class Update:
  """The ops of the train op that the gradients do not need.

  Attributes:
    gradients: The tensors that a probe computes.
  """

  def __init__(
    self, pairs: Sequence[GradAndVar], probed: Set[Operation], steps: Steps
  ) -> None:
    self._sparse = [
      (g.values, v, steps.get(id(v), 1))
      for g, v in pairs
      if gradient_ops.is_sparse(g)
    ]
    self.gradients = list(
      {
        x.name: x for g, _ in pairs for x in gradient_ops.component_tensors(g)
      }.values()
    )
    every = self.gradients[0].graph.get_operations()
    later = _descendants(
      traversal.topological_order(set(every)), self.gradients
    )
    writers = _writers([op for op in every if op not in probed])
    roots = later & set().union(*writers.values())
    # Else they are a second set, beside those that `minimize` made.
    self._are_applied = bool(roots)
    for _, variable in pairs:
      for part in tf_variables.components(variable):
        own = set(writers.get(part.op, ())) - {part.initializer}
        own = {op for op in own if not _is_restore(op)}
        if own and not own & later:
          roots.add(min(own, key=tf_graphs.op_id))
    if not roots:
      raise ValueError(
        "No op of the graph trains the variables of `grads_and_vars`. Build "
        "the train op first, so that its slots, sums and update can be counted."
      )
    needed = traversal.ancestors(roots) - probed
    for op in set().union(*writers.values()):  # As those of the slots.
      if any(x.op in needed and x.op.inputs for x in op.inputs[1:]):
        needed.add(op)
    self._order = traversal.topological_order(needed)

  def buffers(
    self, probe: traces.Timeline, placer: devices.Placer
  ) -> List[traces.Buffer]:
    """The update's temporaries. The probe's gradients are kept until used.

    Args:
      probe: It frees each gradient once made.
      placer: Tells each op's device.
    """
    steps = probe.steps
    gradients = {x.name: probe.by_name.get(x.name) for x in self.gradients}
    end = 2 + max(
      *(step.end for step in steps.values()),
      *(buffer.end for buffer in probe.found if buffer.end < math.inf),
    )
    made = [steps.get(x.op.name) for x in self.gradients]
    last = traces.Step("gradients", categories.FORESEEN, end, [], made)
    if not self._are_applied:  # They stand in for those of the train op.
      for buffer in filter(None, gradients.values()):
        buffer.readers.append(last)

    own = set(self._order)

    def is_backward(op: Operation) -> bool:
      return op in own and bool(categories.BACKWARD.search(op.name))

    def earliest(op: Operation) -> float:
      if is_backward(op):
        return end
      return steps[op.name].end + 1 if op.name in steps else -1.0

    update = simulation.buffers(
      simulation.at_once(self._order, earliest),
      simulation.static_size,
      placer,
      traces.Timeline([], gradients, steps),
      categories.FORESEEN,
    )
    for op in filter(is_backward, self._order):
      update.steps[op.name].parents.append(last)
    found = update.found
    for values, table, count in self._sparse:
      gradient = gradients[values.name]
      if gradient is not None:
        device = placer.device_of(tf_variables.components(table)[0].op)
        found += _of_rows(gradient, table, count, device)
    return found


def _of_rows(
  gradient: traces.Buffer, table: Variable, steps: float, device: str
) -> List[traces.Buffer]:
  """Bounds for a sparse gradient's sum, and for the work of merging its rows.

  These have no static size. The bounds are reached if no id comes twice.
  """
  whole = (table.shape.num_elements() or 2**40) * table.dtype.size
  # A full buffer is merged, and then gets as much room again.
  earlier = min(steps * gradient.size, whole) if steps > 2 else 0
  held = int(2 * (earlier + gradient.size)) if steps > 1 else 0
  name = table.name.rpartition(":")[0]
  total = traces.Step(f"{name}/rows", "VarHandleOp", -math.inf)
  before = max([gradient.maker, *gradient.readers], key=lambda step: step.end)
  time = before.end + simulation.TICK
  merge = traces.Step(f"{name}/merge", categories.FORESEEN, time, [], [before])
  work = traces.Buffer(merge, device, 2 * (held or gradient.size), time)
  work.end = time + simulation.TICK
  return [traces.Buffer(total, device, held), work]


def _descendants(
  order: Sequence[Operation], tensors: Sequence[Tensor]
) -> Set[Operation]:
  found = {x.op for x in tensors}
  for op in order:
    if not found.isdisjoint(traversal.parents(op)):
      found.add(op)
  return found


def _writers(each: Sequence[Operation]) -> Dict[Operation, List[Operation]]:
  """For the op of each variable, those of `each` that may write it."""
  found: Dict[Operation, List[Operation]] = {}
  for op in each:
    for source in variable_access.handles_written_by([op]):
      found.setdefault(source.op, []).append(op)
  return found


def _is_restore(writer: Operation) -> bool:
  """Whether it writes what a checkpoint holds, or what is fed."""
  op = writer.inputs[-1].op
  while op.type == "Identity":
    op = op.inputs[0].op
  return op.type in ("RestoreV2", "Placeholder")
