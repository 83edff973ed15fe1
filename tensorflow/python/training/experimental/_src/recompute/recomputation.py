"""Makes a backward pass recompute, whoever builds it:

backward = begin(loss)
gradients = backward.finish(tape.gradient(loss, variables), variables)
"""

from typing import Dict, List, Optional, Sequence, Tuple, Union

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
from ..graph import cycle_guard, fusions, traversal, variable_access
from ..utils import arguments
from . import activations, cheap_ops, delays, masks, rewire, savings, scopes
from . import passes as passes_lib
from . import plan as plan_lib

Tensors = Union[Tensor, Sequence[Tensor]]
Checkpoints = Union[str, Sequence[Tensor]]


def begin(
  ys: Tensors,
  checkpoints: Checkpoints = "auto",
  memory_budget: Optional[int] = None,
) -> "Backward":
  """Marks the end of the forward pass. Call it just before differentiating.

  The arguments are those of `recompute_gradients`.
  """
  check_options(checkpoints, memory_budget)
  targets = nest.flatten(ys)
  graph = ops.get_default_graph()
  if not graph.building_function:
    graph = (
      next((y.graph for y in targets if tf_graphs.is_symbolic(y)), None)
      or graph
    )
  if not any(map(tf_graphs.is_symbolic, targets)):
    require_graph()
  return Backward(graph, targets, checkpoints, memory_budget)


class Backward:
  """A backward pass that is being built.

  Attributes:
    graph: The graph to build it in, which need not be the default one.
  """

  def __init__(
    self,
    graph: Graph,
    ys: List[Tensor],
    checkpoints: Checkpoints,
    budget: Optional[int],
  ) -> None:
    self.graph = graph
    self._ys = ys
    self._checkpoints = checkpoints
    self._budget = budget
    # A Session that has run sees no change to an op, and then fails for good.
    ifs = list(filter(tf_graphs.is_if, graph.get_operations()))
    is_held = bool(ifs) and tf_sessions.may_have_session(graph)
    self._outputs = {op: len(op.outputs) for op in ifs if is_held}
    with graph.as_default():
      self._start = control_flow_ops.no_op(name="backward_pass")

  def finish(
    self, gradients: Sequence[Optional[Gradient]], xs: Sequence[Tensor]
  ) -> List[Optional[Gradient]]:
    """Makes the ops that were added since `begin` recompute.

    Args:
      gradients: What the backward pass gave.
      xs: The variable or tensor that each is the gradient by.

    Returns:
      The gradients. Only where a reference variable may be updated, its
      gradient is wrapped in an identity that waits for the recomputed ops which
      read it.
    """
    graph, budget = self.graph, self._budget
    is_chosen = not isinstance(self._checkpoints, str) or scopes.any_in(graph)
    packed, remade, scope = masks.Packed(), [], "recompute"
    with graph.as_default():
      passes, buffers = self._read(gradients, xs)
      plain = plan_lib.peak(activations.in_order(buffers), [])
      if budget is None and not is_chosen:
        with ops.name_scope(scope) as scope:
          if cheap_ops.remake(passes, buffers):
            passes, buffers = self._read(gradients, xs)
          remade += cheap_ops.unpack(passes, buffers, packed)
      plan = _plan(graph, buffers, self._checkpoints, budget)
      if budget is None:
        savings.warn_if_small(passes, buffers, plan, plain, is_chosen)
      if not (plan or remade):
        return list(gradients)
      with ops.name_scope(scope):
        delays.zeros(passes)
        copies = rewire.rewire(passes, buffers, plan, packed)
        delays.draws(passes, [*remade, *(op for each in copies for op in each)])
        home = tf_graphs.control_flow_context(self._start)
        fusions.keep_bias_gradients_apart(
          op
          for op in passes.backward
          if tf_graphs.control_flow_context(op) is home
        )
        cycle_guard.guard_ops(traversal.ops_created_since(self._start))
        # In a function, a placeholder may stand for a reference variable.
        if not graph.building_function and not any(
          variable_access.is_reference(a.tensor) for a in buffers.values()
        ):
          return list(gradients)
        waits = rewire.waits_for_copies(passes, copies)
        return [_after_readers(g, x, waits) for g, x in zip(gradients, xs)]

  def _read(
    self, gradients: Sequence[Optional[Gradient]], xs: Sequence[Tensor]
  ) -> Tuple[passes_lib.Passes, Dict[str, activations.Activation]]:
    graph = self.graph
    passes = passes_lib.Passes(
      self._start,
      _ops_in(graph, self._ys),
      _ops_in(graph, nest.flatten(list(gradients), expand_composites=True)),
      [x for x in xs if hasattr(x, "assign")],
      # No Session holds one that this backward pass could change.
      {op for op, count in self._outputs.items() if len(op.outputs) == count},
    )
    buffers = activations.activations(passes, self._budget is None)
    for x in xs:
      # From a copy of `x`, a second derivative would find no way back to it.
      if _ops_in(graph, [x]) and x.name in buffers:
        buffers[x.name].pinned = True
    return passes, buffers


def check_options(checkpoints: object, memory_budget: object) -> None:
  """Raises ValueError for a bad option. Makes no ops."""
  is_list = isinstance(checkpoints, (list, tuple)) and all(
    isinstance(t, Tensor) for t in checkpoints
  )
  if not is_list and not (
    isinstance(checkpoints, str) and checkpoints == "auto"
  ):
    raise ValueError(
      '`checkpoints` must be "auto" or a list of the tensors to keep, got '
      f"{checkpoints!r}."
    )
  if memory_budget is not None:
    arguments.check_positive_int(
      "memory_budget", memory_budget, " (bytes), or None"
    )


def _ops_in(graph: Graph, values: Sequence[Tensor]) -> List[Operation]:
  return [v.op for v in values if tf_graphs.is_symbolic(v) and v.graph is graph]


def require_graph() -> None:
  if context.executing_eagerly():
    raise RuntimeError(
      "Recomputation rewires a graph, and there is none when executing eagerly."
      " Build the model in a tf.Graph or in a tf.function."
    )


def _after_readers(
  gradient: Optional[Gradient],
  x: Tensor,
  waits: Dict[Optional[Operation], List[Operation]],
) -> Optional[Gradient]:
  """Holds back the update of `x`, which would overwrite what copies read."""
  if gradient is None or resource_variable_ops.is_resource_variable(x):
    return gradient  # A resource variable is copied on write.
  readers = waits.get(
    x.op if variable_access.is_reference(x) else None, waits[None]
  )
  with ops.device(gradient.device), ops.control_dependencies(readers):
    return gradient_ops.map_values(array_ops.identity, gradient)


def _plan(
  graph: Graph,
  buffers: Dict[str, activations.Activation],
  checkpoints: Checkpoints,
  budget: Optional[int],
) -> plan_lib.Plan:
  """The plan that the options ask for."""
  every = activations.in_order(buffers)
  # With a guessed size, only the smallest plan's peak is of use: in the error.
  unsized = [a for a in every if a.guessed and a.saved]
  limit = None if unsized else budget
  if not isinstance(checkpoints, str):
    listed = [
      buffers[t.name]
      for t in checkpoints
      if _ops_in(graph, [t]) and t.name in buffers
    ]
    if checkpoints and not listed:
      raise ValueError(
        f"The loss depends on none of `checkpoints`, such as {checkpoints[0]}."
        ' List tensors of its own forward pass, or use "auto".'
      )
    for a in listed:
      a.pinned = True
    cuts = sorted({a.position for a in listed + every[-1:]})
    plan = plan_lib.between(every, cuts)
  elif scopes.any_in(graph):
    plan = plan_lib.grouped(scopes.indices(graph, every))
  else:
    plan = plan_lib.automatic(every, limit)
  if budget is None:
    return plan
  least = min(plan_lib.peak(every, p) for p in (plan, []))
  unsized += [a for a in plan_lib.kept(every, plan) if a.guessed]
  if unsized:
    raise ValueError(
      "`memory_budget` cannot be checked, since static shapes do not tell how "
      f"much memory {unsized[0].tensor} takes. The least that can be reached "
      f"is about {least} bytes, if an unknown first axis is "
      f"{activations.BATCH} long, any other {activations.LENGTH}, and each "
      "loop runs once. Give the inputs full static shapes, or pass "
      "memory_budget=None to save as much as possible."
    )
  if least > budget:
    raise ValueError(
      f"The activations do not fit in a `memory_budget` of {budget} bytes. The "
      f"least that can be reached is {least} bytes. Raise the budget, use a "
      'smaller batch, or let checkpoints="auto" choose, with no scopes.'
    )
  return plan_lib.shortened(every, plan, budget)
