"""Tells the user how many passes a plan takes, or why it is refused.

Every plan is exact. One is refused only if it would save little memory.
"""

from typing import Callable, List, Optional, Set

from ..analysis import assumed, declarations, facts
from ..analysis.facts import Origin
from ..analysis.program import Node, Value
from ..analysis.steps import Step
from ..graph import name_scopes, op_types, traversal
from . import planning
from .modes import Mode

# Names the layer that holds an op of a given name, or returns None.
FindLayer = Callable[[str], Optional[str]]

_MAX_WHOLE_SHARE = 0.5
_NUMBERS = "no one two three four".split()


def describe_passes(plan: planning.Plan, find_layer: FindLayer) -> str:
  """Returns a sentence for the log."""
  count = count_passes(plan)
  if count < 2:
    return (
      "Micro-batches take one pass, since the gradient for each example needs "
      "no other example's outputs."
    )
  loops = [x for stage in plan.stages for x in stage.loops if x.runs_model()]
  # The last pass needs the model's outputs, unless it only follows an update.
  cause = _find_barrier(
    plan, [x for x in loops[-1].steps if x not in plan.summed]
  )
  reason = "the step's updates come in turn"
  if cause and (
    cause.joins or cause.is_activation or cause in plan.flow.groups
  ):
    reason = _describe(plan, cause, find_layer)
  number = _NUMBERS[count] if count < len(_NUMBERS) else count
  return f"Micro-batches take {number} passes, since {reason}."


def count_passes(plan: planning.Plan) -> int:
  return sum(any(x.runs_model() for x in stage.loops) for stage in plan.stages)


def find_refusal(
  plan: planning.Plan, find_layer: FindLayer, remedy: str
) -> Optional[ValueError]:
  """Returns an error if most of the model would run on the whole batch.

  The measure is a share of the forward pass, without the loss. So it is the
  same for a toy model as at a real size.
  """
  flow = plan.flow
  forward = _list_forward_steps(plan)
  layers = [x for x in forward if _is_layer(plan, x)]
  in_model = set(traversal.walk(layers, flow.list_parents)).intersection(
    forward
  )
  activations = [
    x for step in in_model for x in step.outputs if _is_activation(plan, x)
  ]
  sparse_types = {
    x.node.type for x in layers if not _is_dense(plan, x.outputs[0])
  }
  if sparse_types and sparse_types <= op_types.GATHERS_ROWS:
    # Only the data can tell how many rows a sparse input looks up.
    activations = [x for x in activations if _is_dense(plan, x)]
  in_loops = {
    x for stage in plan.stages for loop in stage.loops for x in loop.steps
  }
  whole_steps = {x for stage in plan.stages for x in stage.steps}
  held = [
    x
    for x in activations
    if flow.producers[x] not in in_loops
    or any(y in whole_steps and y in in_model for y in flow.readers[x])
  ]
  share = flow.count_bytes(held) / max(flow.count_bytes(activations), 1)
  if share <= _MAX_WHOLE_SHARE:
    return None
  cause = _find_barrier(plan, [flow.producers[x] for x in held])
  cause = cause or min(
    (flow.producers[x] for x in held), key=lambda x: x.node.position
  )
  node = _find_culprit(cause)
  is_unknown = isinstance(cause.failure, facts.NoRule)
  if is_unknown and assumed.can_be_assumed(node):
    remedy = (
      "If it treats each row of its first axis by itself, pass "
      f'assume_per_example=["{node.type}"]. Otherwise: {remedy}'
    )
  return ValueError(
    "Micro-batches would save little memory, since "
    f"{_describe(plan, cause, find_layer)}. For the whole batch's weights, "
    f"{share:.0%} of the model's activations would have to stay whole. {remedy}"
  )


def check_cuts(plan: planning.Plan) -> None:
  """Raises a ValueError if examples affect each other before a declared cut."""
  flow = plan.flow
  cuts = [x for x in flow.steps if x.node.marker == declarations.CUT]
  for cut in cuts:
    fact = flow.facts[cut.inputs[0]]
    if fact.partial or fact.shape == ():
      raise ValueError(
        "What `encode_fn` returns must have one row for each example. Return a "
        "vector for each example, and reduce in `loss_fn`."
      )
  parents = [x for cut in cuts for x in flow.list_parents(cut)]
  encoder = set(traversal.walk(parents, flow.list_parents))
  for step in flow.steps:
    if step in encoder and _mixes(plan, step):
      raise ValueError(
        f"`encode_fn` mixes examples: {_describe(plan, step, lambda _: None)}. "
        "Move that into `loss_fn`, or use `microbatch_gradients`, which finds "
        "the cut by itself."
      )


def _mixes(plan: planning.Plan, step: Step) -> bool:
  """Whether a step is known to combine the activations of several examples."""
  if isinstance(step.failure, facts.Mixes):
    return bool(step.joins)
  return step.is_activation and any(
    plan.flow.facts[x].partial for x in step.outputs
  )


def _list_forward_steps(plan: planning.Plan) -> List[Step]:
  """Returns the steps before the backward pass, and before a user's own cut."""
  flow = plan.flow
  backward: Set[Step] = set()
  for step in flow.steps:
    is_backward = step.node.marker == declarations.CUT or (
      name_scopes.BACKWARD_PATTERN.search(step.node.name)
    )
    if is_backward or not backward.isdisjoint(flow.list_producers(step.inputs)):
      if not step.symbols:  # Both passes share the steps that read sizes.
        backward.add(step)
  return [x for x in flow.steps if x not in backward]


def _is_activation(plan: planning.Plan, value: Value) -> bool:
  """Whether a value is computed from weights, and grows with the batch."""
  fact = plan.flow.facts[value]
  has_rows = fact.layout or any(x and x.symbols for x in (fact.shape or ())[:1])
  return bool(has_rows) and Origin.BATCH | Origin.WEIGHTS in fact.origin


def _is_dense(plan: planning.Plan, value: Value) -> bool:
  """Whether a value's size follows from the number of examples in the batch."""
  layout = plan.flow.facts[value].layout
  return layout is not None and layout.batch.parent is None


def _is_layer(plan: planning.Plan, step: Step) -> bool:
  flow = plan.flow
  has_weights = any(
    flow.facts[x].origin & ~Origin.CHANCE == Origin.WEIGHTS
    and flow.facts[x].shape != ()
    for x in step.inputs
  )
  has_activations = any(_is_activation(plan, x) for x in step.outputs)
  return has_weights and has_activations and not step.node.writes


def _find_barrier(plan: planning.Plan, waiting: List[Step]) -> Optional[Step]:
  """Returns the first step before `waiting` that needs all the model's outputs.

  If there is none, it is the first that needs all the inputs.
  """
  flow = plan.flow
  groups = {
    id(flow.groups[x]): flow.groups[x] for x in waiting if x in flow.groups
  }
  roots = [*waiting, *(x for members in groups.values() for x in members)]
  ancestors = set(traversal.walk(roots, flow.list_parents))
  # A v1 loop's Merge fails only because a later op of that loop has.
  ordered = sorted(
    (x for x in flow.steps if x in ancestors),
    key=lambda x: x.node.type in op_types.MERGE,
  )

  def needs_all_outputs(step: Step) -> bool:
    if step.failure:
      return bool(step.joins or step in flow.groups)
    if (
      step.is_activation
      and plan.modes[step] is Mode.WHOLE
      and not step.node.is_pure
    ):
      return True
    sums = [
      x for x in step.outputs if flow.facts[x].partial and not x.is_inside
    ]
    return step.is_activation and any(
      reader in ancestors and reader not in plan.summed
      for value in sums
      for reader in flow.readers[value]
    )

  failed = (x for x in ordered if x.failure)
  return next(filter(needs_all_outputs, ordered), None) or next(failed, None)


def _find_culprit(step: Step) -> Node:
  """Returns the step's node, or the one in its body that is to blame."""
  return step.failure.node if step.failure else step.node


def _describe(plan: planning.Plan, step: Step, find_layer: FindLayer) -> str:
  node = _find_culprit(step)
  is_sum = any(plan.flow.facts[x].partial for x in step.outputs)
  reason = str(
    step.failure
    or (
      "combines all the examples of the batch"
      if is_sum
      else "has state, and so cannot run again in a later pass"
    )
  )
  layer = find_layer(step.node.name) or find_layer(node.name)
  place = "" if node is step.node else f" inside {step.node}"
  place += "" if layer is None else f" in the layer `{layer}`"
  return f"the op {node}{place} {reason}"
