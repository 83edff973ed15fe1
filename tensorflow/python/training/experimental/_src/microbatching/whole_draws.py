"""Finds the random draws that a loop could make, but that must be made once.

A micro-batch draws other numbers than its slice of the whole batch's draw. That
is harmless for a dropout mask. It is wrong for a matrix that only seemed to
have an axis of examples, and for a draw that must agree with one that is made
whole.
"""

from typing import Hashable, Iterable, List, Set

from ..analysis import size_rules
from ..analysis.facts import Origin
from ..analysis.program import Node, Value
from ..analysis.steps import Step
from ..graph import op_types, traversal
from . import replay
from .modes import Dataflow


def find_whole_draws(
  flow: Dataflow,
  looped: Iterable[Step],
  whole: Iterable[Step],
  results: Iterable[Value],
) -> Set[Step]:
  """Returns the steps among `looped` that must run whole.

  Args:
    flow: The steps.
    looped: Those that a plan runs in loops.
    whole: Those that it runs whole.
    results: The values that leave its loops.
  """
  drawing = [x for x in looped if _list_draws(x)]
  draws = {x for x in drawing if x.batch}
  noise = [
    x
    for x in results
    if flow.facts[x].layout and Origin.BATCH not in flow.facts[x].origin
  ]

  def list_per_example_parents(step: Step) -> List[Step]:
    return [x for x in flow.list_producers(step.inputs) if x.batch]

  found = draws.intersection(
    traversal.walk(flow.list_producers(noise), list_per_example_parents)
  )
  # A draw that all micro-batches share has the whole batch's numbers too.
  whole_draws = [(x, _list_draws(x)) for x in whole]
  whole_draws += [(x, _list_inner_draws(x, False)) for x in drawing]
  whole_seeds = {x for pair in whole_draws for x in _list_seeds(flow, *pair)}
  return found | {
    x
    for x in draws
    if whole_seeds & _list_seeds(flow, x, _list_inner_draws(x, True))
  }


def _list_draws(step: Step) -> List[Node]:
  nodes = replay.list_with_inner_nodes([step.node]) if step.runs_its_op else []
  return [x for x in nodes if op_types.is_random(x.type)]


def _list_inner_draws(step: Step, is_per_example: bool) -> List[Node]:
  """Returns a looped step's draws that are per-example, or else the others."""
  inner_steps = traversal.walk(
    [step], lambda x: [y for body in x.bodies for y in body.steps]
  )
  return [
    draw
    for x in inner_steps
    if not x.bodies and bool(x.batch) == is_per_example
    for draw in _list_draws(x)
  ]


def _list_seeds(flow: Dataflow, step: Step, draws: List[Node]) -> Set[Hashable]:
  """Returns the seeds of some draws in a step, or the values they come from."""
  seeds: Set[Hashable] = {x for x in map(replay.read_seeds, draws) if any(x)}
  if all(x.draws for x in draws):
    return seeds

  def may_be_seed(value: Value) -> bool:
    fact = flow.facts[value]
    is_small = flow.count_items(value) <= size_rules.MAX_ITEMS
    return value.dtype.is_integer and is_small and bool(fact.origin)

  def list_sources(value: Value) -> List[Value]:
    producer = flow.producers.get(value)
    inputs = producer.inputs if producer and producer.node.is_pure else []
    return list(filter(may_be_seed, inputs))

  return seeds.union(
    traversal.walk(filter(may_be_seed, step.inputs), list_sources)
  )
