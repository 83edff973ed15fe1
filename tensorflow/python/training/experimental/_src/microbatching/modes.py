"""Decides for each step of a proof whether it runs in a loop, or once.

The proof says which steps *can* run on micro-batches. Those that compute the
model's activations must, to save memory. Cheap ones, such as a count of the
unmasked tokens, can just as well run up front on the whole batch.
"""

import collections
import enum
import math
from typing import Container, Dict, Iterable, List, Optional, Set

from tensorflow.python.framework import dtypes

from ..analysis import dims, facts, math_rules, prover
from ..analysis.facts import Batch, Fact, Layout
from ..analysis.program import Value
from ..analysis.steps import Form, Step
from ..graph import op_types, traversal

# These stand in for unknown sizes. They steer choices between exact plans only.
_ASSUMED_LENGTH = 128
_ASSUMED_MICRO_BATCHES = 16
_ASSUMED_MICRO_BATCH_SIZE = 32
# A tensor is cheap to hold for the whole batch with this many items per
# example, and also with up to the second number if an input is that large.
_FEW_ITEMS, _MAX_CHEAP_ITEMS = 16, 4096


class Mode(enum.Enum):
  WHOLE = enum.auto()  # The step runs once, on the whole batch.
  LOOP = enum.auto()  # It runs on each micro-batch.
  EITHER = enum.auto()  # It is cheap, and runs wherever its outputs are needed.


class Dataflow:
  """The steps that a program's outputs and effects need.

  Attributes:
    proof: The proof that they come from.
    steps: The steps, in topological order.
    producers: The step that computes each value, unless it is given.
    readers: The steps that read each value.
    effects: The steps that must run, although no output may need them.
    groups: For each step that shares tensors with others that cannot leave a
      loop, such as the lists of an RNN, all the steps that do.
  """

  def __init__(self, proof: prover.Proof, micro_size: Optional[int]) -> None:
    self.proof, self.facts = proof, proof.facts
    self._num_examples = _ASSUMED_MICRO_BATCHES * (
      micro_size or _ASSUMED_MICRO_BATCH_SIZE
    )
    self.producers = {x: step for step in proof.steps for x in step.outputs}
    # The last step of a node is the one that has its outputs.
    self.by_node = {step.node: step for step in proof.steps}
    self.effects = [x for x in self.by_node.values() if x.node.must_run]
    roots = self.effects + self.list_producers(proof.program.outputs)
    needed = set(traversal.walk(roots, self.list_parents))
    self.steps = [step for step in proof.steps if step in needed]
    self.by_node = {
      k: step for k, step in self.by_node.items() if step in needed
    }
    self.readers: Dict[Value, List[Step]] = collections.defaultdict(list)
    for step in self.steps:
      for value in step.inputs:
        self.readers[value].append(step)
    self.groups = self._find_groups()
    self._group_batches: Dict[int, Optional[Batch]] = {}

  def list_producers(self, values: Iterable[Value]) -> List[Step]:
    return [self.producers[x] for x in values if x in self.producers]

  def list_triggers(self, step: Step) -> List[Step]:
    """Returns the control inputs that a step needs, and not only waits for."""
    if not step.runs_its_op:
      return []
    return [
      self.by_node[x]
      for x in step.node.control_inputs
      if step.node.is_inside or x.is_inside
    ]

  def list_parents(self, step: Step) -> List[Step]:
    return self.list_producers(step.inputs) + self.list_triggers(step)

  def list_earlier_accesses(self, step: Step) -> List[Step]:
    """Returns the steps that must use a variable before this step does."""
    if self.by_node.get(step.node) is not step:
      return []
    return [self.by_node[x] for x in step.node.after if x in self.by_node]

  def can_leave_loop(self, value: Value) -> bool:
    fact = self.facts[value]
    is_handle = value.dtype in (dtypes.variant, dtypes.resource)
    return not (
      is_handle or value.is_inside or fact.is_opaque or fact.container
    )

  def find_group_batch(self, member: Step) -> Optional[Batch]:
    """Returns the batch of a step's group, unless that has none, or several."""
    members = self.groups[member]
    if id(members) not in self._group_batches:
      roots = {x.batch.root for x in members if x.batch}
      self._group_batches[id(members)] = (
        roots.pop() if len(roots) == 1 else None
      )
    return self._group_batches[id(members)]

  def count_items(self, value: Value) -> float:
    """Estimates the number of items in a value of the whole batch."""
    return self._count(self.facts[value].shape or ())

  def count_examples(self, layout: Layout) -> float:
    return self._count([layout.batch.root.size])

  def count_bytes(self, values: Iterable[Value]) -> float:
    dense = [x for x in values if x.dtype.is_numpy_compatible]
    return sum(self.count_items(x) * max(x.dtype.size, 1) for x in dense)

  def _count(self, sizes: Iterable[dims.MaybeDim]) -> float:
    total = 1.0
    for size in sizes:
      total *= size.factor if size else _ASSUMED_LENGTH
      for symbol in size.symbols if size else ():
        total *= self._num_examples if symbol.batch else _ASSUMED_LENGTH
    return total

  def _find_groups(self) -> Dict[Step, List[Step]]:
    def list_bound_parents(step: Step) -> List[Step]:
      # A handle from outside any loop, such as a table's, can be passed in.
      bound = [
        x
        for x in step.inputs
        if not self.can_leave_loop(x)
        and (
          x.dtype != dtypes.resource or x.is_inside or self.facts[x].container
        )
      ]
      return self.list_producers(bound) + self.list_triggers(step)

    children = traversal.reverse_edges(self.steps, list_bound_parents)
    groups: Dict[Step, List[Step]] = {}
    for step in list(children):
      if step not in groups:
        members = list(
          traversal.walk([step], lambda x: list_bound_parents(x) + children[x])
        )
        groups.update(dict.fromkeys(members, members))
    return groups


def choose_modes(
  flow: Dataflow, kept_whole: Container[Step]
) -> Dict[Step, Mode]:
  """Returns each step's mode, which is `WHOLE` for those in `kept_whole`."""
  chooser = _Chooser(flow, kept_whole)
  for step in flow.steps:
    chooser.choose(step)
  return chooser.modes


class _Chooser:
  """Goes through the steps in order."""

  def __init__(self, flow: Dataflow, kept_whole: Container[Step]) -> None:
    self.modes: Dict[Step, Mode] = {}
    self._flow, self._kept_whole = flow, kept_whole
    self._group_modes: Dict[int, Mode] = {}
    self._joined: Set[Value] = set()
    # For each value that `EITHER` steps compute from tensors that exist whole:
    # the most items that one of those steps makes, and the most that is cheap.
    self._peaks: Dict[Value, float] = {}
    self._limits: Dict[Value, float] = {}

  def choose(self, step: Step) -> None:
    self.modes[step] = self._find_mode(step)
    self._joined.update(step.joins)

  def _find_mode(self, step: Step) -> Mode:
    flow, node = self._flow, step.node
    if step in flow.groups:
      return self._find_group_mode(flow.groups[step])
    if step in self._kept_whole or step.failure:
      return Mode.WHOLE
    is_pure = node.is_pure or not step.runs_its_op
    outputs = [flow.facts[x] for x in step.outputs]
    if step.batch is None:
      is_cheap = all(self._is_cheap(x) for x in step.outputs)
      is_free = is_pure and is_cheap and not node.must_run
      return Mode.EITHER if is_free and step.outputs else Mode.WHOLE
    if self._scatters_few_rows(step):
      return Mode.WHOLE
    is_activation = step.is_activation or any(x.is_activation for x in outputs)
    is_random = node.draws or op_types.is_random(node.type)
    if is_activation or (is_random and step.form is Form.COPY) or step.parts:
      return Mode.LOOP
    if not self._is_cheap_whole(step):
      return Mode.LOOP
    return Mode.EITHER if is_pure and not node.must_run else Mode.WHOLE

  def _find_group_mode(self, members: List[Step]) -> Mode:
    if id(members) not in self._group_modes:
      can_loop = self._flow.find_group_batch(members[0]) and not any(
        x.failure
        or x in self._kept_whole
        or not (x.batch or x.node.is_repeatable or x.form is Form.VERBATIM)
        or x.node.follows_outer_branch
        for x in members
      )
      self._group_modes[id(members)] = Mode.LOOP if can_loop else Mode.WHOLE
    return self._group_modes[id(members)]

  def _is_cheap(self, value: Value) -> bool:
    """Whether a value without examples may be computed in each iteration."""
    fact = self._flow.facts[value]
    if fact.layout or not self._flow.can_leave_loop(value):
      return False
    return not any(s.batch for x in fact.shape or () if x for s in x.symbols)

  def _is_cheap_whole(self, step: Step) -> bool:
    """Whether running a step whole needs no larger tensor than exists."""
    flow, peak, limit = self._flow, 0.0, 0.0
    for value, layout in zip(step.inputs, step.layouts):
      if layout is None:
        continue
      producer = flow.producers.get(value)
      if value in self._peaks:
        peak = max(peak, self._peaks[value])
        limit = max(limit, self._limits[value])
      elif producer is None:
        cheap = _MAX_CHEAP_ITEMS * flow.count_examples(layout)
        limit = max(limit, min(flow.count_items(value), cheap))
      elif self.modes[producer] is Mode.LOOP and value not in self._joined:
        return False
      else:
        limit = max(limit, flow.count_items(value))
    assert step.batch
    limit = max(limit, _FEW_ITEMS * flow.count_examples(Layout(step.batch, 0)))
    rows = [x for x in step.outputs if flow.facts[x].layout]
    own_items = max(map(flow.count_items, rows), default=0)
    if peak > max(limit, own_items):
      return False
    for value in rows:
      self._peaks[value], self._limits[value] = max(peak, own_items), limit
    return True

  def _scatters_few_rows(self, step: Step) -> bool:
    """Whether all the rows that a step adds up are smaller than their table."""
    flow = self._flow
    if (
      step.node.type not in op_types.SCATTERS_ROWS or step.form is not Form.COPY
    ):
      return False
    output = step.outputs[0]
    rows = max(map(flow.count_items, step.inputs))
    return bool(flow.facts[output].partial) and rows <= flow.count_items(output)


def find_summed_inputs(
  flow: Dataflow, step: Step, parts: Dict[Value, Fact]
) -> List[int]:
  """Returns the inputs among `parts` in which a step is linear, if it is."""
  if (
    step.batch or step.form not in (Form.COPY, Form.ADD) or step in flow.groups
  ):
    return []
  inputs = [parts.get(x) or flow.facts[x].as_whole() for x in step.inputs]
  if step.form is Form.ADD:
    is_linear = all(x.partial == facts.SUM for x in inputs)
    return (
      list(range(len(inputs)))
      if is_linear and len({x.owner for x in inputs}) == 1
      else []
    )
  return math_rules.find_summed_inputs(step.node, inputs)


def find_shrinking_steps(flow: Dataflow) -> Set[Step]:
  """Returns the steps after which running sums would be fewer or smaller.

  That is so after the sum of a shared weight's gradients, and after the product
  that turns the gradient of a LoRA layer's kernel into that of its factors. Any
  other linear work on a gradient is better done once, after the loop.
  """
  parts: Dict[Value, Fact] = {}
  summed: Dict[Step, List[Value]] = {}
  for step in flow.steps:
    indices = find_summed_inputs(flow, step, parts)
    if indices:
      summed[step] = [step.inputs[i] for i in indices]
      parts[step.outputs[0]] = parts[summed[step][0]]
    parts.update(
      (x, flow.facts[x])
      for x in step.outputs
      if flow.facts[x].partial == facts.SUM
    )

  def count(value: Value) -> float:
    shape = flow.facts[value].shape
    is_static = shape is not None and None not in map(dims.as_int, shape)
    return flow.count_items(value) if is_static else math.inf

  shrinking: Set[Step] = set()
  # For each part, the number of items in the sums that would be kept for it.
  costs: Dict[Value, float] = {}
  outputs = set(flow.proof.program.outputs)
  for step in reversed(flow.steps):
    for value in step.outputs:
      if value not in parts:
        continue
      readers, costs[value] = set(flow.readers[value]), count(value)
      if value in outputs or not readers or not readers <= summed.keys():
        continue
      later = sum(costs[x.outputs[0]] / len(summed[x]) for x in readers)
      if later < costs[value] and all(value in summed[x] for x in readers):
        costs[value] = later
        shrinking |= readers
  return shrinking
