"""Tells whether a model's micro-batches add up to the whole batch."""

import contextlib
from typing import Iterable, Optional

from tensorflow.python.eager import context

from ._src.compat import tf_graphs, tf_variables
from ._src.compat.type_aliases import FeedDict, MaybeGradAndVar, Session, Tensor
from ._src.diagnostics import samples
from ._src.diagnostics.exactness import graph_clone, report, verdict
from ._src.gradients import gradient_ops
from ._src.utils import arguments


def check_accumulation(
  session: Session,
  loss: Tensor,
  grads_and_vars: Iterable[MaybeGradAndVar],
  sample: FeedDict,
  feed_dict: Optional[FeedDict] = None,
  *,
  weight: Optional[Tensor] = None,
  reduction: str = "mean",
) -> report.Report:
  """Checks on a sample that accumulating gives the whole batch's gradients.

  It runs a copy of the graph, so no variable and no iterator moves. The copy
  holds the weights once more, and has no dropout.

  >>> w = tf.Variable(1.0)
  >>> x = tf.placeholder(tf.float32, [None])
  >>> loss = tf.reduce_sum(w * x, name="total")
  >>> pairs = tf.train.AdamOptimizer().compute_gradients(loss)
  >>> with tf.Session() as session:
  ...   session.run(tf.global_variables_initializer())
  ...   report = hr.check_accumulation(session, loss, pairs, {x: [1, 2, 4, 8]})
  >>> report.exact, report.causes
  (False, ['total'])

  Args:
    session: A `Session` or `MonitoredSession` with initialised variables.
    loss: A micro-batch's scalar loss.
    grads_and_vars: Its (gradient, variable) pairs.
    sample: Maps each per-example tensor, a placeholder or an iterator's output,
      to an array. It needs two examples or more, which differ as real ones do,
      and as many as the tensors take if their size is fixed.
    feed_dict: Any other feeds.
    weight: The tensor that the optimizer is given as `weight`, if any.
    reduction: The optimizer's `reduction`.

  Returns:
    A report to print, with `exact` (True, False, or None for undecided),
    `errors` (relative, by variable name) and `causes` (names of ops).
  """
  reduction = arguments.check_choice("reduction", reduction, "mean", "sum")
  graph = getattr(session, "graph", None)
  pairs = [
    (g, tf_variables.unwrap_variable(v))
    for g, v in grads_and_vars
    if g is not None
  ]
  fetched = [x for g, _ in pairs for x in gradient_ops.component_tensors(g)]
  scalars = [loss] if weight is None else [loss, weight]
  for x in (*scalars, *fetched):
    if not tf_graphs.is_symbolic(x) or x.graph is not graph:
      raise ValueError(
        "`loss`, `weight` and the gradients must be tensors of the graph of "
        f"`session`, got {x!r}. Leave out a `weight` that is a constant."
      )
  is_scalar = all(x.shape.is_compatible_with([]) for x in scalars)
  if not (pairs and is_scalar and loss.dtype.is_floating):
    raise ValueError(
      "The check needs a scalar `loss`, a scalar `weight` or None, and at "
      f"least one gradient, got {scalars} and {len(pairs)}."
    )
  with context.graph_mode():
    inputs = samples.check_sample(session.graph, sample, feed_dict)
    copy = graph_clone.GraphClone(
      session, scalars + fetched, [*inputs.arrays, *inputs.others]
    )
    with contextlib.closing(copy):
      copy.load([variable for _, variable in pairs])
      return verdict.Check(
        copy, loss, pairs, inputs, weight, reduction
      ).report()
