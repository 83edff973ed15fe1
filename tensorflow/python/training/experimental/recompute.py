"""Gradients that keep few activations, and recompute the others."""

import bisect
import contextlib
import math
from typing import Any, Callable, Dict, Iterator, List, Optional, Sequence
import weakref

from absl import logging
from tensorflow.python.eager import context
from tensorflow.python.framework import ops
from tensorflow.python.ops import (
  array_ops,
  control_flow_ops,
  gradients_impl,
  resource_variable_ops,
)
from tensorflow.python.util import nest

from ._src.base import arguments, tf_compat
from ._src.gradients import gradient_ops
from ._src.graph import writes
from ._src.recompute import passes as recompute_graph
from ._src.recompute import plan as recompute_plan
from ._src.recompute import rewire as recompute_rewire
from ._src.recompute import sizes as recompute_sizes

# For each graph, the [after, up to] op ids of its outermost scopes, in order.
_scopes: Any = weakref.WeakKeyDictionary()


@tf_compat.no_autograph
def recompute_gradients(
  ys: Any,
  xs: Any,
  grad_ys: Any = None,
  *,
  checkpoints: Any = "auto",
  memory_budget: Optional[int] = None,
) -> List[gradient_ops.Gradient]:
  """Like `tf.gradients`, but keeps few activations for the backward pass.

  The others are computed again when they are needed. Random and stateful ops
  run once, and whatever cannot be recomputed safely is kept. A tensor that is
  recomputed can no longer be fed.

  >>> w = tf.constant(2.0)
  >>> y = tf.square(tf.square(w))
  >>> with tf.Session() as session:
  ...   print(session.run(hr.recompute_gradients(y, w)[0]))
  32.0

  Args:
    ys: A tensor or a list of tensors to differentiate.
    xs: A tensor or variable, or a list of them, to differentiate by.
    grad_ys: As in `tf.gradients`.
    checkpoints: "auto", or a list of the tensors to keep. "auto" chooses by
      size; in a graph that has a `recompute_scope` it recomputes just the
      tensors of those scopes.
    memory_budget: The bytes of activations that may wait for the backward pass
      at once. As little as possible is recomputed to fit. None saves as much
      as possible.

  Returns:
    A list with the gradient of each of `xs`, as `tf.gradients` gives it.

  Raises:
    ValueError: If an option is invalid, or if the budget cannot be met or the
      static shapes do not tell whether it is.
    RuntimeError: If executing eagerly.
  """
  xs = list(xs) if isinstance(xs, (list, tuple)) else [xs]

  def differentiate() -> gradient_ops.Pairs:
    # As an optimizer does, lest an update overtake the gradient of an input.
    gate = any(map(writes.is_reference, xs))
    gradients = gradients_impl.gradients(ys, xs, grad_ys, gate_gradients=gate)
    return list(zip(gradients, xs))

  pairs = with_recomputation(
    differentiate, ys, checkpoints=checkpoints, memory_budget=memory_budget
  )
  return [gradient for gradient, _ in pairs]


@contextlib.contextmanager
def recompute_scope() -> Iterator[None]:
  """Marks the tensors made inside as those to recompute.

  It takes effect in `recompute_gradients` and `RecomputingOptimizer`, with
  `checkpoints="auto"`. The tensors of one scope are recomputed together, so
  give each block its own. A nested scope is part of the outer one. Names of
  ops and variables do not change.

  >>> w = tf.constant(2.0)
  >>> with hr.recompute_scope():
  ...   h = tf.square(w)
  >>> with tf.Session() as session:
  ...   print(session.run(hr.recompute_gradients(tf.square(h), w)[0]))
  32.0

  Raises:
    RuntimeError: If executing eagerly.
  """
  _require_graph()
  graph = ops.get_default_graph()
  spans = _scopes.setdefault(graph, [])
  if spans and spans[-1][1] == math.inf:
    yield
    return
  span = [_mark(graph), math.inf]
  spans.append(span)
  try:
    yield
  finally:
    span[1] = _mark(graph)


def _mark(graph: ops.Graph) -> int:
  """An id above that of every op so far. `Graph.version` lags on 2.x."""
  with graph.as_default():
    return tf_compat.op_id(control_flow_ops.no_op("recompute_scope"))


def check_options(checkpoints: Any, memory_budget: Any) -> None:
  """Raises ValueError for a bad option. Makes no ops."""
  is_list = isinstance(checkpoints, (list, tuple)) and all(
    isinstance(t, tf_compat.Tensor) for t in checkpoints
  )
  if not is_list and not (
    isinstance(checkpoints, str) and checkpoints == "auto"
  ):
    raise ValueError(
      '`checkpoints` must be "auto" or a list of the tensors to keep, got '
      f"{checkpoints!r}."
    )
  if memory_budget is not None:
    arguments.positive_int("memory_budget", memory_budget, " (bytes), or None")


def with_recomputation(
  differentiate: Callable[[], List[Any]],
  ys: Any,
  *,
  checkpoints: Any,
  memory_budget: Optional[int],
) -> List[Any]:
  """Calls `differentiate()`, and makes the ops that it added recompute.

  Args:
    differentiate: Builds the backward ops of `ys`. Returns a list of gradients
      or of (gradient, variable) pairs.
    ys: A tensor or a list of tensors.
    checkpoints: As in `recompute_gradients`.
    memory_budget: As in `recompute_gradients`.

  Returns:
    What `differentiate` returned. Only where a reference variable may be
    updated, its gradient is wrapped in an identity that waits for the
    recomputed ops which read it.
  """
  check_options(checkpoints, memory_budget)
  ys = nest.flatten(ys)
  graph = ops.get_default_graph()
  if not graph.building_function:
    graph = next((y.graph for y in ys if _is_symbolic(y)), None) or graph
  if not any(map(_is_symbolic, ys)):
    _require_graph()
  with graph.as_default():
    start = control_flow_ops.no_op(name="backward_pass")
    result = list(differentiate())
    pairs = [r if isinstance(r, (tuple, list)) else (r, None) for r in result]
    parts = nest.flatten([g for g, _ in pairs], expand_composites=True)
    passes = recompute_graph.Passes(
      start,
      _ops_in(graph, ys),
      _ops_in(graph, parts),
      [x for _, x in pairs if hasattr(x, "assign")],
    )
    buffers = recompute_sizes.activations(passes)
    for _, x in pairs:
      # From a copy of `x`, a second derivative would find no way back to `x`.
      if _ops_in(graph, [x]) and x.name in buffers:
        buffers[x.name].pinned = True
    plan = _plan(graph, buffers, checkpoints, memory_budget)
    if not plan:
      return result
    with ops.name_scope("recompute"):
      copies = recompute_rewire.rewire(passes, buffers, plan)
      # In a function, a placeholder may stand for a reference variable.
      if not graph.building_function and not any(
        writes.is_reference(a.tensor) for a in buffers.values()
      ):
        return result
      waits = recompute_rewire.waits_for_copies(passes, copies)
      held = [_after_readers(g, x, waits) for g, x in pairs]
  return [
    (gradient, r[1]) if isinstance(r, (tuple, list)) else gradient
    for gradient, r in zip(held, result)
  ]


def _is_symbolic(value: Any) -> bool:
  is_tensor = isinstance(value, tf_compat.Tensor)
  return is_tensor and not isinstance(value, ops.EagerTensor)


def _ops_in(graph: ops.Graph, values: Sequence[Any]) -> List[ops.Operation]:
  return [v.op for v in values if _is_symbolic(v) and v.graph is graph]


def _require_graph() -> None:
  if context.executing_eagerly():
    raise RuntimeError(
      "Recomputation rewires a graph, and there is none when executing eagerly."
      " Build the model in a tf.Graph or in a tf.function."
    )


def _after_readers(gradient: Any, x: Any, waits: Dict[Any, Any]) -> Any:
  """Holds back the update of `x`, which would overwrite what copies read."""
  if gradient is None or resource_variable_ops.is_resource_variable(x):
    return gradient  # A resource variable is copied on write.
  readers = waits.get(x.op if writes.is_reference(x) else None, waits[None])
  with ops.device(gradient.device), ops.control_dependencies(readers):
    return gradient_ops.map_values(array_ops.identity, gradient)


def _plan(
  graph: ops.Graph,
  buffers: Dict[str, recompute_plan.Activation],
  checkpoints: Any,
  budget: Optional[int],
) -> recompute_plan.Plan:
  """The plan that the options ask for."""
  every = list(dict.fromkeys(buffers.values()))
  # With a guessed size, only the smallest plan's peak is of use: in the error.
  unsized = [a for a in every if a.guessed and a.saved]
  limit = None if unsized else budget
  if not isinstance(checkpoints, str):
    listed = [
      buffers[t.name]
      for t in checkpoints
      if _ops_in(graph, [t]) and t.name in buffers
    ]
    if not checkpoints:
      logging.warning("`checkpoints` is empty, which saves no memory.")
    elif not listed:
      raise ValueError(
        f"The loss depends on none of `checkpoints`, such as {checkpoints[0]}."
        ' List tensors of its own forward pass, or use "auto".'
      )
    for a in listed:
      a.pinned = True
    cuts = sorted({a.position for a in listed + every[-1:]})
    plan = recompute_plan.between(every, cuts)
  elif graph in _scopes:
    scoped = _scope_indices(_scopes[graph], every)
    if not scoped:
      logging.warning(
        "Nothing is recomputed: this graph has a `recompute_scope`, and none "
        "holds a tensor of this loss. Put its blocks in scopes too."
      )
    plan = recompute_plan.grouped(scoped)
  else:
    plan = recompute_plan.automatic(every, limit)
  if budget is None:
    return plan
  least = min(recompute_plan.peak(every, p) for p in (plan, []))
  unsized += [a for a in recompute_plan.kept(every, plan) if a.guessed]
  if unsized:
    raise ValueError(
      "`memory_budget` cannot be checked, since static shapes do not tell how "
      f"much memory {unsized[0].tensor} takes. The least that can be reached "
      f"is about {least} bytes, if each unknown dimension is "
      f"{recompute_sizes.GUESS} and each loop runs once. Give the inputs full "
      "static shapes, or pass memory_budget=None to save as much as possible."
    )
  if least > budget:
    raise ValueError(
      f"The activations do not fit in a `memory_budget` of {budget} bytes. The "
      f"least that can be reached is {least} bytes. Raise the budget, use a "
      'smaller batch, or let checkpoints="auto" choose, with no scopes.'
    )
  return recompute_plan.shortened(every, plan, budget)


def _scope_indices(
  spans: List[List[float]], every: Sequence[recompute_plan.Activation]
) -> Dict[recompute_plan.Activation, int]:
  """The scope of each activation that was made in one."""
  starts = [start for start, _ in spans]
  found = {}
  for a in every:
    made = tf_compat.op_id(a.tensor.op)
    index = bisect.bisect_left(starts, made) - 1
    if index >= 0 and made <= spans[index][1]:
      found[a] = index
  return found
