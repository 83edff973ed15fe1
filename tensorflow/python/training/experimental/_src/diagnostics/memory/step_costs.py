"""Estimates from the shapes in a split step's plan what its tensors take.

These figures guide a search that measures. They leave out scratch space, and
take a size that only a run can tell for 1.
"""

from typing import Dict, List, Tuple

from ...analysis.facts import Origin
from ...analysis.program import Value
from ...graph import op_types
from ...microbatching import planning
from . import categories

_MAX_ROWS = 10


class Costs:
  """The estimates for one plan.

  Attributes:
    saved: The bytes of one example's activations that the backward pass reads.
    largest: The `(op name, bytes)` of one example's largest activations.
    logits: The bytes of one example's logits, if a softmax loss takes them.
  """

  def __init__(self, plan: planning.Plan) -> None:
    self._plan, self._flow = plan, plan.flow
    forward = {
      value: self._count_bytes(value, 1)
      for step in self._flow.steps
      if step.node.type not in op_types.VIEW
      and not categories.is_backward(step.node.name)
      for value in step.outputs
      if self._has_rows(value)
      and Origin.WEIGHTS in self._flow.facts[value].origin
    }
    self.saved = sum(
      size
      for value, size in forward.items()
      if any(
        categories.is_backward(x.node.name) and x.runs_its_op
        for x in self._flow.readers[value]
      )
    )
    ranked = sorted(forward, key=forward.__getitem__, reverse=True)
    self.largest: List[Tuple[str, int]] = [
      (self._flow.producers[x].node.name, forward[x])
      for x in ranked[:_MAX_ROWS]
    ]
    self.logits = max(
      (
        self._count_bytes(step.inputs[0], 1)
        for step in self._flow.steps
        if op_types.is_softmax_loss(step.node.type) and step.inputs
      ),
      default=0,
    )

  def estimate_example(self, recomputes: bool) -> int:
    """Returns the least that one example is likely to take."""
    largest = max((size for _, size in self.largest), default=0)
    return max(2 * largest, 0 if recomputes else self.saved)

  def estimate_whole(self, batch_size: int) -> int:
    """Returns the peak of the tensors that exist for the whole batch."""
    order = []
    for stage in self._plan.stages:
      order += [
        (x.inputs, x.outputs)
        for x in stage.steps
        if x.node.type not in op_types.VIEW
      ]
      order += [
        ([x for step in loop.steps for x in step.inputs], loop.results * 2)
        for loop in stage.loops
      ]
    last_use = {x: i for i, (inputs, _) in enumerate(order) for x in inputs}
    live: Dict[Value, int] = {}
    peak = 0
    for i, (_, outputs) in enumerate(order):
      made = [x for x in outputs if self._has_rows(x)]
      sizes = [self._count_bytes(x, batch_size) for x in made]
      peak = max(peak, sum(live.values()) + sum(sizes))
      live.update(zip(made, sizes))
      live = {x: size for x, size in live.items() if last_use.get(x, i) > i}
    return peak

  def _has_rows(self, value: Value) -> bool:
    fact = self._flow.facts[value]
    sizes = filter(None, fact.shape or ())
    return bool(fact.layout or any(s.batch for x in sizes for s in x.symbols))

  def _count_bytes(self, value: Value, batch_size: int) -> int:
    fact = self._flow.facts[value]
    if not value.dtype.is_numpy_compatible:
      return 0
    total = max(value.dtype.size, 1)
    for size in filter(None, fact.shape or ()):
      total *= size.factor * batch_size ** sum(
        bool(x.batch) for x in size.symbols
      )
    if fact.layout and fact.layout.batch.is_static:
      return total * batch_size // fact.layout.batch.size.factor
    return total
