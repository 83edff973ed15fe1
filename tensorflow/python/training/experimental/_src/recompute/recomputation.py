"""Gradient checkpointing, as a rewrite of a finished backward pass.

A backward pass reads activations of the forward pass, so all of them stay in
memory until it gets to them. Gradient checkpointing keeps only a few, the
checkpoints, and computes the others again from the nearest checkpoint when they
are needed. `torch.utils.checkpoint` and `jax.checkpoint` do that by calling a
function twice. This package edits the graph instead, so the model needs no
change, and `tf.gradients`, a tape or an optimizer may build the backward pass:

    backward = begin(loss)
    gradients = tape.gradient(loss, variables)
    gradients = backward.finish(gradients, variables)

`begin` marks the place in the graph where the backward pass starts. `finish`
then takes these steps:

1. `passes.py` tells the forward ops from the backward ops, and finds the
   forward ops that are safe to run twice.
2. `activations.py` estimates the size of each activation, and notes which are
   saved for the backward pass.
3. If the choice is automatic and there is no budget, `cheap_ops.py` recomputes
   the results of cheap ops, such as dropout's, right before their use.
4. `plan.py` cuts the forward pass into segments: at the user's checkpoints, by
   the scopes of `scopes.py`, or where a search finds the lowest peak. An
   activation that crosses a cut is kept, and the others are dropped.
   `savings.py` warns if that saves little.
5. `rewire.py` copies the ops of each segment, makes the copies wait until the
   backward pass reaches the segment, and has the backward ops read the copies.
   Nothing late reads the originals any more, so TensorFlow frees them.
   `conds.py` copies `If` ops. Stateful random ops never run twice, so dropout's
   mask is kept, and `masks.py` packs it into one bit per element.
6. `delays.py` holds back random numbers and zeros that would be made long
   before their use. `guards.py` refuses to feed, or differentiate with respect
   to, a tensor that now has a copy.
"""

from typing import List, Optional, Sequence, Tuple, Union

from tensorflow.python.eager import context
from tensorflow.python.framework import ops
from tensorflow.python.ops import (
  array_ops,
  control_flow_ops,
  resource_variable_ops,
)
from tensorflow.python.util import nest

from ..compat import tf_graphs, tf_sessions
from ..compat.type_aliases import Gradient, Graph, Operation, Tensor
from ..gradients import gradient_ops
from ..graph import (
  cycle_guard,
  fusions,
  name_scopes,
  split_traces,
  traversal,
  variable_access,
)
from ..utils import arguments
from . import activations as activations_lib
from . import cheap_ops, delays, masks, rewire, savings, scopes
from . import passes as passes_lib
from . import plan as plan_lib
from .activations import Activation, ActivationMap

Tensors = Union[Tensor, Sequence[Tensor]]
Checkpoints = Union[str, Sequence[Tensor]]


def begin(
  ys: Tensors,
  checkpoints: Checkpoints = "auto",
  memory_budget: Optional[int] = None,
) -> Union["BackwardPass", "_DeferredPass"]:
  """Marks the end of the forward pass. Call it just before differentiating.

  The arguments are those of `recompute_gradients`.
  """
  check_options(checkpoints, memory_budget)
  losses = nest.flatten(ys)
  symbolic_losses = list(filter(tf_graphs.is_symbolic, losses))
  graph = ops.get_default_graph()
  if not symbolic_losses:
    require_graph()
  elif not graph.building_function:
    graph = symbolic_losses[0].graph
  if split_traces.find_rewrites(graph) is not None:
    return _DeferredPass(graph, checkpoints, memory_budget)
  return BackwardPass(
    graph, losses, checkpoints, memory_budget, scopes.find_scopes(graph)
  )


class _DeferredPass:
  """A backward pass that will be copied into a loop over micro-batches.

  It is a `split_traces.Rewrite`. Each copy is rewired, by its own shapes.
  """

  def __init__(
    self, graph: Graph, checkpoints: Checkpoints, memory_budget: Optional[int]
  ) -> None:
    self.graph = graph
    self.needs_static_shapes = memory_budget is not None
    self.variables: Sequence[Tensor] = []
    self._checkpoints = checkpoints
    self._memory_budget = memory_budget
    with graph.as_default():
      self.start = self.end = control_flow_ops.no_op(name="backward_pass")

  def finish(
    self, gradients: Sequence[Optional[Gradient]], xs: Sequence[Tensor]
  ) -> List[Optional[Gradient]]:
    with self.graph.as_default():
      self.end = control_flow_ops.no_op(name="end_of_backward_pass")
    self.variables = [x for x in xs if hasattr(x, "assign")]
    rewrites = split_traces.find_rewrites(self.graph)
    assert rewrites is not None
    rewrites.append(self)
    return list(gradients)

  def begin(
    self, results: Sequence[Tensor], copies: split_traces.Copies
  ) -> "BackwardPass":
    checkpoints = self._checkpoints
    if not isinstance(checkpoints, str):
      found = map(copies.find_copy, checkpoints)
      checkpoints = [x for x in found if x is not None] or checkpoints
    return BackwardPass(
      ops.get_default_graph(),
      list(results),
      checkpoints,
      None if copies.is_ragged else self._memory_budget,
      scopes.find_scopes(self.graph, copies.find_position),
    )


class BackwardPass:
  """A backward pass that is being built.

  Attributes:
    graph: The graph to build it in, which need not be the default one.
  """

  def __init__(
    self,
    graph: Graph,
    losses: List[Tensor],
    checkpoints: Checkpoints,
    memory_budget: Optional[int],
    find_scope: Optional[scopes.FindScope],
  ) -> None:
    self.graph = graph
    self._find_scope = find_scope
    self._losses = losses
    self._checkpoints = checkpoints
    self._memory_budget = memory_budget
    # Copying an `If` adds outputs to it. A Session that has run the op would
    # not see that change, and would then fail for good.
    if_ops = list(filter(tf_graphs.is_if, graph.get_operations()))
    self._if_output_counts = {}
    if if_ops and tf_sessions.may_have_session(graph):
      self._if_output_counts = {op: len(op.outputs) for op in if_ops}
    with graph.as_default():
      self._start = control_flow_ops.no_op(name="backward_pass")

  def finish(
    self, gradients: Sequence[Optional[Gradient]], xs: Sequence[Tensor]
  ) -> List[Optional[Gradient]]:
    """Rewires the ops added since `begin` to read recomputed activations.

    Args:
      gradients: The results of the backward pass.
      xs: For each gradient, the variable or tensor that it belongs to.

    Returns:
      The same gradients, unless a reference variable may be updated. Then its
      gradient is wrapped in an identity that waits for the copies of the ops
      that read the variable.
    """
    graph, budget = self.graph, self._memory_budget
    is_manual = not isinstance(self._checkpoints, str) or bool(self._find_scope)
    packed_masks = masks.PackedMasks()
    mask_ops: List[Operation] = []
    scope = name_scopes.RECOMPUTE
    with graph.as_default():
      passes, by_name = self._analyze(gradients, xs)
      plain_peak = plan_lib.peak_bytes(activations_lib.in_order(by_name), [])
      if budget is None and not is_manual:
        with ops.name_scope(scope) as scope:
          if cheap_ops.recompute_before_use(passes, by_name):
            passes, by_name = self._analyze(gradients, xs)
          mask_ops = cheap_ops.unpack_masks_before_use(
            passes, by_name, packed_masks
          )
      plan = _make_plan(
        graph, by_name, self._checkpoints, budget, self._find_scope
      )
      if budget is None:
        savings.warn_if_small(passes, by_name, plan, plain_peak, is_manual)
      if not (plan or mask_ops):
        return list(gradients)
      with ops.name_scope(scope):
        delays.delay_dead_branch_zeros(passes)
        copies = rewire.rewire(passes, by_name, plan, packed_masks)
        copied_ops = [op for segment in copies for op in segment]
        delays.delay_random_ops(passes, mask_ops + copied_ops)
        self._guard_against_fusions(passes)
        # In a function, a placeholder may stand for a reference variable.
        if not graph.building_function and not any(
          variable_access.is_reference(x.tensor) for x in by_name.values()
        ):
          return list(gradients)
        barriers = rewire.build_copy_barriers(passes, copies)
        return [_wait_for_copies(g, x, barriers) for g, x in zip(gradients, xs)]

  def _analyze(
    self, gradients: Sequence[Optional[Gradient]], xs: Sequence[Tensor]
  ) -> Tuple[passes_lib.Passes, ActivationMap]:
    """Finds the two passes and the activations, as the graph is now."""
    graph = self.graph
    gradient_tensors = nest.flatten(list(gradients), expand_composites=True)
    # If this backward pass has itself added outputs to an `If`, no Session can
    # be holding that op.
    frozen_ifs = {
      op
      for op, count in self._if_output_counts.items()
      if len(op.outputs) == count
    }
    passes = passes_lib.Passes(
      self._start,
      loss_ops=[y.op for y in self._losses if _is_in(graph, y)],
      gradient_ops=[g.op for g in gradient_tensors if _is_in(graph, g)],
      updated_variables=[x for x in xs if hasattr(x, "assign")],
      frozen_ifs=frozen_ifs,
    )
    by_name = activations_lib.find_activations(
      passes, skip_false_branches=self._memory_budget is None
    )
    # From a copy of `x`, a second derivative would find no way back to `x`.
    for activation in _look_up(graph, by_name, xs):
      activation.must_keep = True
    return passes, by_name

  def _guard_against_fusions(self, passes: passes_lib.Passes) -> None:
    """Keeps Grappler's fusions from making a cycle of the rewired graph."""
    own_context = tf_graphs.control_flow_context(self._start)
    fusions.keep_bias_gradients_apart(
      op
      for op in passes.backward
      if tf_graphs.control_flow_context(op) is own_context
    )
    cycle_guard.guard_ops(traversal.ops_created_since(self._start))


def check_options(checkpoints: object, memory_budget: object) -> None:
  """Raises a ValueError for a bad option. Makes no ops."""
  is_auto = isinstance(checkpoints, str) and checkpoints == "auto"
  is_tensor_list = isinstance(checkpoints, (list, tuple)) and all(
    isinstance(x, Tensor) for x in checkpoints
  )
  if not (is_auto or is_tensor_list):
    raise ValueError(
      '`checkpoints` must be "auto" or a list of the tensors to keep (not of '
      f"their names), got {checkpoints!r}."
    )
  if memory_budget is not None:
    arguments.check_positive_int(
      "memory_budget", memory_budget, " (bytes), or None"
    )


def require_graph() -> None:
  """Raises a RuntimeError when executing eagerly."""
  if context.executing_eagerly():
    raise RuntimeError(
      "Recomputation rewires a graph, and there is none when executing eagerly."
      " Build the model in a tf.Graph or in a tf.function."
    )


def _is_in(graph: Graph, value: Tensor) -> bool:
  return tf_graphs.is_symbolic(value) and value.graph is graph


def _look_up(
  graph: Graph, by_name: ActivationMap, tensors: Sequence[Tensor]
) -> List[Activation]:
  """Returns the activations of the tensors that are in the forward pass."""
  return [
    by_name[x.name] for x in tensors if _is_in(graph, x) and x.name in by_name
  ]


def _wait_for_copies(
  gradient: Optional[Gradient], x: Tensor, barriers: rewire.Barriers
) -> Optional[Gradient]:
  """Holds back the update of `x`, which would overwrite an input of a copy."""
  if gradient is None or resource_variable_ops.is_resource_variable(x):
    return gradient  # A resource variable is copied on write.
  variable_op = x.op if variable_access.is_reference(x) else None
  barrier = barriers.get(variable_op, barriers[None])
  with ops.device(gradient.device), ops.control_dependencies(barrier):
    return gradient_ops.map_values(array_ops.identity, gradient)


def _make_plan(
  graph: Graph,
  by_name: ActivationMap,
  checkpoints: Checkpoints,
  budget: Optional[int],
  find_scope: Optional[scopes.FindScope],
) -> plan_lib.Plan:
  """Returns the plan that the user's options ask for."""
  activations = activations_lib.in_order(by_name)
  unsized = [x for x in activations if x.size_is_guess and x.is_saved]
  if not isinstance(checkpoints, str):
    listed = _look_up(graph, by_name, checkpoints)
    if checkpoints and not listed:
      raise ValueError(
        f"The loss depends on none of `checkpoints`, such as {checkpoints[0]}."
        ' List tensors of its own forward pass, or use "auto".'
      )
    for activation in listed:
      activation.must_keep = True
    cuts = sorted({x.position for x in listed + activations[-1:]})
    plan = plan_lib.plan_from_cuts(activations, cuts)
  elif find_scope is not None:
    plan = plan_lib.plan_from_groups(
      scopes.assign_scopes(find_scope, activations)
    )
  else:
    # With a guessed size the budget is refused below, and that error reports
    # the peak of the smallest plan.
    plan = plan_lib.search_plan(activations, None if unsized else budget)
  if budget is None:
    return plan

  lowest_peak = min(plan_lib.peak_bytes(activations, p) for p in (plan, []))
  kept = plan_lib.kept_activations(activations, plan)
  unsized += [x for x in kept if x.size_is_guess]
  if unsized:
    raise ValueError(
      "`memory_budget` cannot be checked, since static shapes do not tell how "
      f"much memory {unsized[0].tensor} takes. The least that can be reached "
      f"is about {lowest_peak} bytes, if an unknown first axis is "
      f"{activations_lib.ASSUMED_BATCH_SIZE} long, any other "
      f"{activations_lib.ASSUMED_LENGTH}, and each loop runs once. Give the "
      "inputs full static shapes, or pass memory_budget=None to save as much "
      "as possible."
    )
  if lowest_peak > budget:
    raise ValueError(
      f"The activations do not fit in a `memory_budget` of {budget} bytes. The "
      f"least that can be reached is {lowest_peak} bytes. Raise the budget, "
      'use a smaller batch, or let checkpoints="auto" choose, with no scopes.'
    )
  return plan_lib.trim_to_budget(activations, plan, budget)
