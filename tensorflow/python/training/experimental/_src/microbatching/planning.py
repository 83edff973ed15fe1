"""Arranges the steps of a proof into loops over micro-batches.

A loop can hand results to the rest of the program only when it ends: sums over
the examples, and per-example tensors that are joined. If a later per-example
step needs something that is computed from such a result, it must wait for the
next loop, which computes the activations again. So a mean takes one loop, since
its gradient does not depend on its value, and Dice or a contrastive loss take
two. The second case is the method of GradCache (Gao et al., arXiv:2101.06983).

Time is counted in *stages*. The steps that run whole at stage `t` come before
the loops of stage `t`, of which there is one for each replica.
"""

import collections
from typing import Dict, Iterator, List, NamedTuple, Optional, Set, Tuple

from ..analysis import facts
from ..analysis.facts import Batch, Fact, Layout, Origin
from ..analysis.program import Value
from ..analysis.steps import Form, Step
from ..graph import traversal
from . import modes as modes_lib
from . import whole_draws
from .modes import Dataflow, Mode

# The steps of a stage run whole, which saves a pass, if that holds no more than
# this share of the bytes of all activations and their gradients.
_SMALL_SHARE = 1 / 32
# With more passes than this, such as one for each batch norm layer, all but the
# first and the last run whole.
_MAX_PASSES = 3


class Loop(NamedTuple):
  """One loop over the micro-batches of one batch.

  Attributes:
    batch: The batch.
    steps: The steps of an iteration, in order.
    results: The values that leave the loop.
    effects: The steps that must run in each iteration.
  """

  batch: Batch
  steps: List[Step]
  results: List[Value]
  effects: List[Step]

  def runs_model(self) -> bool:
    return any(x.is_activation for x in self.steps)


class Stage(NamedTuple):
  """The steps that run whole, and the loops that follow them."""

  steps: List[Step]
  loops: List[Loop]


class Plan(NamedTuple):
  """How to run a program.

  Attributes:
    flow: Its steps.
    stages: The stages. The last has no loops.
    modes: The mode of each step.
    parts: The fact of each value of which a loop computes parts.
    summed: For each linear step that takes such parts, their indices.
  """

  flow: Dataflow
  stages: List[Stage]
  modes: Dict[Step, Mode]
  parts: Dict[Value, Fact]
  summed: Dict[Step, List[int]]


def make_plan(flow: Dataflow) -> Plan:
  """Returns a plan with few passes over the model."""
  shrinking = modes_lib.find_shrinking_steps(flow)
  kept_whole: Set[Step] = set()
  schedule = _Schedule(flow, kept_whole, shrinking)
  more = _find_stages_to_keep_whole(schedule)
  while True:
    if more:
      kept_whole |= more
      schedule = _Schedule(flow, kept_whole, shrinking)
    plan = _Builder(schedule).build()
    loops = [loop for stage in plan.stages for loop in stage.loops]
    more = _find_unrepeatable_steps(plan) | whole_draws.find_whole_draws(
      flow,
      (x for loop in loops for x in loop.steps),
      (x for stage in plan.stages for x in stage.steps),
      (x for loop in loops for x in loop.results),
    )
    more -= kept_whole
    if not more:
      return plan


class _Schedule:
  """The earliest stage at which each step can run.

  Attributes:
    flow: The steps.
    modes: Their modes.
    stages: The stage of each step that runs in a loop.
    depths: Like `stages`, but as if no variable were written. A GAN's second
      update thus has the same depths as its first.
    roots: The batch in whose loops each step can run, or None for any batch.
    parts: See `Plan`.
    summed: See `Plan`.
  """

  def __init__(
    self, flow: Dataflow, kept_whole: Set[Step], shrinking: Set[Step]
  ) -> None:
    self.flow = flow
    self._chosen_modes = modes_lib.choose_modes(flow, kept_whole)
    self._shrinking = shrinking - kept_whole
    self._find_stages(0, follows_writes=False)
    # The model waits for the loops that only read the inputs. Otherwise a
    # metric would run it in the first of those, and the gradient would run it
    # again.
    first_stage = self._find_first_model_stage()
    if first_stage:
      self._find_stages(first_stage, follows_writes=False)
    self.depths = self.stages
    if any(step.node.after for step in flow.steps):
      self._find_stages(first_stage, follows_writes=True)

  def is_local(self, value: Value, layout: Optional[Layout]) -> bool:
    """Whether a loop can take a value as its own steps compute it."""
    own_layout = self.flow.facts[value].layout
    if own_layout is not None:
      return own_layout.matches(layout)
    is_total = value in self.parts or self.flow.facts[value].partial
    return not is_total

  def list_inputs(self, step: Step) -> Iterator[Tuple[Value, bool]]:
    """Yields each input of a step in a loop, and whether it may be local."""
    parts = step.parts.union(self.summed.get(step, ()))
    for i, (value, layout) in enumerate(zip(step.inputs, step.layouts)):
      is_bound = i in parts or not self.flow.can_leave_loop(value)
      yield value, is_bound or self.is_local(value, layout)
    batches = [x.batch for x in step.layouts if x] + [step.batch]
    for batch in {x for x in batches if x and x.parent}:
      while batch.parent is not None:
        for value in batch.selection or [batch.size.symbols[0].value]:
          yield value, False
        batch = batch.parent

  def _find_stages(self, first_stage: int, follows_writes: bool) -> None:
    self._first_stage, self._follows_writes = first_stage, follows_writes
    # For each step, the first stages at which its outputs exist whole, and at
    # which a loop can compute them or take them.
    self.whole_from: Dict[Step, int] = {}
    self.local_from: Dict[Step, int] = {}
    self.roots: Dict[Step, Optional[Batch]] = {}
    has_back_edges = any(x.node.frames for x in self.flow.steps)
    while True:
      previous = dict(self.whole_from)
      self.modes = dict(self._chosen_modes)
      self.parts: Dict[Value, Fact] = {}
      self.summed: Dict[Step, List[int]] = {}
      for step in self.flow.steps:
        self._place(step)
      if not has_back_edges or previous == self.whole_from:
        break
    self.stages = {
      step: self.local_from[step]
      for step, mode in self.modes.items()
      if mode is Mode.LOOP
    }

  def _place(self, step: Step) -> None:
    flow = self.flow
    if step in self._shrinking:
      self._try_to_sum_later(step)
    mode = self.modes[step]
    earlier = flow.list_earlier_accesses(step) if self._follows_writes else []
    whole = local = 0
    if mode is not Mode.LOOP:
      parents = flow.list_parents(step) + earlier
      whole = local = max(
        (self.whole_from.get(x, 0) for x in parents), default=0
      )
    if mode is not Mode.WHOLE:
      self.roots[step] = root = self._find_root(step)
      times = [
        self._find_time(value, is_local and self.may_compute(value, root))
        for value, is_local in self.list_inputs(step)
      ]
      times += [
        self.local_from.get(x, 0) for x in flow.list_triggers(step) + earlier
      ]
      local = max(times, default=0)
    if mode is Mode.LOOP:
      local = max(local, self._first_stage if step.is_activation else 0)
      whole = local + 1
      for value in step.outputs:
        if flow.facts[value].partial:
          self.parts[value] = flow.facts[value]
    self.whole_from[step], self.local_from[step] = whole, min(local, whole)

  def _find_root(self, step: Step) -> Optional[Batch]:
    """Returns the batch in whose loops a step can run, or None for any."""
    flow = self.flow
    if step in flow.groups:
      return flow.find_group_batch(step)
    if step.batch is not None:
      return step.batch.root
    if step in self.summed:
      return self.roots[flow.producers[step.inputs[self.summed[step][0]]]]
    bound = [
      self.roots.get(x)
      for x in flow.list_producers(step.inputs)
      if self.local_from.get(x, 0) < self.whole_from.get(x, 0)
    ]
    return next(filter(None, bound), None)

  def may_compute(self, value: Value, root: Optional[Batch]) -> bool:
    """Whether a value is not bound to the loops of another replica."""
    producer = self.flow.producers.get(value)
    own_root = producer and self.roots.get(producer)
    return own_root is None or own_root is root

  def _find_time(self, value: Value, is_local: bool) -> int:
    producer = self.flow.producers.get(value)
    times = self.local_from if is_local else self.whole_from
    return times.get(producer, 0) if producer else 0

  def _try_to_sum_later(self, step: Step) -> None:
    """Moves a linear step into the loop that computes its inputs' parts."""
    indices = modes_lib.find_summed_inputs(self.flow, step, self.parts)
    stages = {self._find_time(step.inputs[i], True) for i in indices}
    others = [x for i, x in enumerate(step.inputs) if i not in indices]
    roots = [self.parts[step.inputs[i]].owner for i in indices]
    root = roots[0].root if roots and roots[0] else None
    times = [
      self._find_time(x, self.is_local(x, None) and self.may_compute(x, root))
      for x in others
    ]
    if len(stages) == 1 and max(times, default=0) <= min(stages):
      self.modes[step], self.summed[step] = Mode.LOOP, indices
      self.parts[step.outputs[0]] = self.parts[step.inputs[indices[0]]]

  def _find_first_model_stage(self) -> int:
    flow = self.flow
    activations = [x for x in self.stages if x.is_activation]
    children = traversal.reverse_edges(flow.steps, flow.list_parents)
    after_model = set(traversal.walk(activations, children.__getitem__))
    return max(
      (
        self._find_time(value, is_local)
        for step in activations
        for value, is_local in self.list_inputs(step)
        if flow.producers.get(value) not in after_model
      ),
      default=0,
    )


def _find_stages_to_keep_whole(schedule: _Schedule) -> Set[Step]:
  """Returns the steps of the later passes that are not worth a pass."""
  flow = schedule.flow
  by_depth: Dict[int, Set[Step]] = collections.defaultdict(set)
  for step, depth in schedule.depths.items():
    by_depth[depth].add(step)
  first_depth = min(
    (depth for step, depth in schedule.depths.items() if step.is_activation),
    default=0,
  )
  later = sorted(x for x in by_depth if x > first_depth)
  limit = _SMALL_SHARE * sum(
    flow.count_bytes(_list_rows(flow, x.outputs)) for x in schedule.depths
  )
  costly = [
    x for x in later if _count_extra_bytes(schedule, by_depth[x]) > limit
  ]
  passes = costly[-1:] if len(costly) >= _MAX_PASSES else costly
  return {step for x in later if x not in passes for step in by_depth[x]}


def _list_rows(flow: Dataflow, values: List[Value]) -> List[Value]:
  return [x for x in values if flow.facts[x].layout]


def _count_extra_bytes(schedule: _Schedule, steps: Set[Step]) -> float:
  """Estimates the memory that it would take to run a loop's steps whole."""
  flow, outputs = schedule.flow, set(schedule.flow.proof.program.outputs)
  if any(
    x in flow.groups and not steps.issuperset(flow.groups[x]) for x in steps
  ):
    return float("inf")

  def is_joined(value: Value) -> bool:
    modes = (schedule.modes[x] for x in flow.readers[value])
    return value in outputs or Mode.WHOLE in modes

  made = [x for step in steps for x in _list_rows(flow, step.outputs)]
  taken = {x for step in steps for x in _list_rows(flow, step.inputs)}
  newly_joined = [
    x
    for x in taken.difference(made)
    if flow.producers.get(x) in schedule.depths and not is_joined(x)
  ]
  # Tensors that are joined in any case, such as the rows of a sparse gradient,
  # cost nothing more. Neither does elementwise work on tensors of their size.
  free_bytes = max(
    (flow.count_bytes([x]) for x in made if is_joined(x)), default=0
  )
  costly = [
    x
    for x in made
    if flow.count_bytes([x]) > free_bytes
    or applies_a_layer(flow, flow.producers[x])
  ]
  joined_bytes = max(flow.count_bytes(newly_joined) - free_bytes, 0)
  return joined_bytes + flow.count_bytes(costly)


def applies_a_layer(flow: Dataflow, step: Step) -> bool:
  """Whether a step applies other weights to its examples than scalars."""
  return step.applies_weights and any(
    flow.facts[x].origin & ~Origin.CHANCE == Origin.WEIGHTS
    and flow.facts[x].shape != ()
    and not flow.facts[x].layout
    for x in step.inputs
  )


class _Builder:
  """Collects the steps that each stage needs, from the last stage backwards."""

  def __init__(self, schedule: _Schedule) -> None:
    self._schedule, self._flow = schedule, schedule.flow
    self._order = {step: i for i, step in enumerate(schedule.flow.steps)}
    self._whole_steps: Set[Step] = set()
    # By stage and batch: the values that a loop must hand out, and its effects.
    self._results: Dict[Tuple[int, Batch], Dict[Value, None]] = {}
    self._effects: Dict[Tuple[int, Batch], List[Step]] = {}

  def build(self) -> Plan:
    flow, schedule = self._flow, self._schedule
    last_steps = [x for x in flow.effects if x not in schedule.stages]
    for step in flow.effects:
      if step in schedule.stages:
        self._effects.setdefault(self._find_loop(step), []).append(step)
    last_steps += self._ask_for(flow.proof.program.outputs)
    self._add_whole_steps(last_steps)
    loops: List[List[Loop]] = []
    needs = [last_steps]
    for stage in range(max(schedule.stages.values(), default=-1), -1, -1):
      keys = dict.fromkeys([*self._results, *self._effects])
      built = [self._build_loop(*key) for key in keys if key[0] == stage]
      if built:
        loops.insert(0, [loop for loop, _ in built])
        needs.insert(0, [step for _, steps in built for step in steps])
        self._add_whole_steps(needs[0])
    # A step runs as late as it can. If weight decay ran before a loop that
    # reads the old weights, those would have to be copied.
    stage_of = traversal.first_reached_by(needs, self._list_whole_parents)
    stages = [Stage([], x) for x in [*loops, []]]
    for step in self._sort(set(stage_of)):
      stages[stage_of[step]].steps.append(step)
    return Plan(flow, stages, schedule.modes, schedule.parts, schedule.summed)

  def _sort(self, steps: Set[Step]) -> List[Step]:
    return sorted(steps, key=self._order.__getitem__)

  def _find_loop(self, step: Step) -> Tuple[int, Batch]:
    root = self._schedule.roots[step]
    assert root
    return self._schedule.stages[step], root

  def _ask_for(self, values: List[Value]) -> List[Step]:
    """Has loops hand out some values; returns the steps that make the rest."""
    steps = []
    for value in values:
      producer = self._flow.producers.get(value)
      if producer in self._schedule.stages:
        is_pair = self._flow.facts[value].partial == facts.SPARSE_SUM
        results = self._results.setdefault(self._find_loop(producer), {})
        results.update(dict.fromkeys(producer.outputs if is_pair else [value]))
      elif producer is not None:
        steps.append(producer)
    return steps

  def _add_whole_steps(self, roots: List[Step]) -> None:
    def list_new_parents(step: Step) -> List[Step]:
      parents = self._ask_for(step.inputs) + self._flow.list_triggers(step)
      return [x for x in parents if x not in self._whole_steps]

    self._whole_steps.update(list(traversal.walk(roots, list_new_parents)))

  def _list_whole_parents(self, step: Step) -> List[Step]:
    flow = self._flow
    parents = flow.list_parents(step) + flow.list_earlier_accesses(step)
    return [x for x in parents if x in self._whole_steps]

  def _build_loop(self, stage: int, batch: Batch) -> Tuple[Loop, List[Step]]:
    """Returns a loop, and the steps that must run whole before it."""
    flow, schedule = self._flow, self._schedule
    results = list(self._results.get((stage, batch), ()))
    effects = self._effects.get((stage, batch), [])
    taken: List[Value] = []
    earlier: List[Step] = []

    def list_local_parents(step: Step) -> List[Step]:
      parents = flow.list_triggers(step)
      earlier.extend(
        x for x in flow.list_earlier_accesses(step) if x not in schedule.stages
      )
      for value, is_local in schedule.list_inputs(step):
        if is_local and self._is_computed_in_loop(value, stage, batch):
          parents.append(flow.producers[value])
        else:
          taken.append(value)
      return parents

    roots = flow.list_producers(results) + effects
    steps = self._sort(set(traversal.walk(roots, list_local_parents)))
    return Loop(batch, steps, results, effects), self._ask_for(taken) + earlier

  def _is_computed_in_loop(
    self, value: Value, stage: int, batch: Batch
  ) -> bool:
    schedule, producer = self._schedule, self._flow.producers.get(value)
    if producer is None or schedule.modes[producer] is Mode.WHOLE:
      return False
    if not schedule.may_compute(value, batch):
      return False
    if schedule.modes[producer] is Mode.LOOP:
      # A size that an earlier loop has read is not worth its tensor.
      return (
        producer.form is not Form.SYMBOL or schedule.stages[producer] == stage
      )
    fact = self._flow.facts[value]
    if fact.layout or schedule.whole_from[producer] > stage:
      return True
    # Work on the weights alone, such as a cast, would be held if it were whole.
    return Origin.BATCH not in fact.origin and producer.batch is None


def _find_unrepeatable_steps(plan: Plan) -> Set[Step]:
  """Returns the steps in loops that would not give the same values each time.

  A lookup must not be repeated after its table has been updated, and an op that
  has an effect must not be repeated at all.
  """
  last_stages: Dict[Step, int] = {}
  found = set()
  for index, stage in enumerate(plan.stages):
    for step in (x for loop in stage.loops for x in loop.steps):
      if step.node.writes and last_stages.get(step, index) != index:
        found.add(step)
      last_stages[step] = index
  for index, stage in enumerate(plan.stages):
    for writer in stage.steps:
      readers = plan.flow.list_earlier_accesses(writer)
      found.update(x for x in readers if last_stages.get(x, -1) >= index)
  return found
