"""Tells whether a model's micro-batches add up to the whole batch."""

import contextlib
from typing import Iterable, Optional

from tensorflow.python.eager import context

from ._src.accumulation import settings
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
  reduction: str = "auto",
) -> report.Report:
  """Checks that accumulating gives the whole batch's gradients.

  The check reads the graph as `AccumulatingOptimizer` does. It also compares
  several uneven cuts of a sample, which decide what the graph leaves open. For
  those it runs a copy of the graph, so no variable changes and no iterator
  advances. The copy holds a second set of the weights, and has no dropout.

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
    session: A `Session` or `MonitoredSession` with initialized variables.
    loss: A micro-batch's scalar loss.
    grads_and_vars: The (gradient, variable) pairs of `loss`.
    sample: Maps each per-example tensor (a placeholder or an iterator's output)
      to an array. The sample needs two examples or more, which differ as real
      ones do. If the tensors have a fixed batch size, it needs that many.
    feed_dict: Any other feeds.
    weight: The tensor that the optimizer is given as `weight`, if any.
    reduction: The optimizer's `reduction`.

  Returns:
    A report that prints as the verdict, the cause and the remedy. It has these
    fields:

    - `exact`: True, False, or None if the check cannot tell.
    - `errors`: the relative error of each gradient, by its variable's name.
    - `causes`: the names of the ops that are at fault.
  """
  reduction = arguments.check_choice(
    "reduction", reduction, *settings.REDUCTIONS
  )
  graph = getattr(session, "graph", None)
  pairs = [
    (gradient, tf_variables.unwrap_variable(variable))
    for gradient, variable in grads_and_vars
    if gradient is not None
  ]
  scalars = [loss] if weight is None else [loss, weight]
  gradients = [x for g, _ in pairs for x in gradient_ops.component_tensors(g)]
  for tensor in scalars + gradients:
    if not tf_graphs.is_symbolic(tensor) or tensor.graph is not graph:
      raise ValueError(
        "`loss`, `weight` and the gradients must be tensors of the graph of "
        f"`session`, got {tensor!r}. Leave out a `weight` that is a constant."
      )
  are_scalars = all(x.shape.is_compatible_with([]) for x in scalars)
  if not (pairs and are_scalars and loss.dtype.is_floating):
    raise ValueError(
      "The check needs a scalar `loss`, a scalar `weight` or None, and at "
      f"least one gradient, got {scalars} and {len(pairs)} gradients."
    )
  with context.graph_mode(), session.graph.as_default():
    inputs = samples.check_sample(session.graph, sample, feed_dict)
    fed = [*inputs.arrays, *inputs.other_feeds]
    clone = graph_clone.GraphClone(session, scalars + gradients, fed)
    with contextlib.closing(clone):
      clone.load_variables(perturbed=[variable for _, variable in pairs])
      return verdict.Check(clone, pairs, inputs, weight, reduction).run()
