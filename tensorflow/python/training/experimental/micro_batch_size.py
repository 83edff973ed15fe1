"""Finds the largest micro-batch that fits in a budget of memory."""

from typing import Iterable, Optional

from tensorflow.python.eager import context

from ._src.checkpoint import restoring
from ._src.compat import tf_graphs, tf_variables
from ._src.compat.type_aliases import FeedDict, MaybeGradAndVar, Session, Tensor
from ._src.diagnostics import samples, sessions
from ._src.diagnostics.memory import (
  categories,
  peak_demand,
  probes,
  report,
  search,
  size_plan,
)
from ._src.gradients import gradient_ops
from ._src.utils import arguments


def find_micro_batch_size(
  session: Session,
  grads_and_vars: Iterable[MaybeGradAndVar],
  sample: FeedDict,
  memory_budget: int,
  feed_dict: Optional[FeedDict] = None,
  *,
  micro_batch_size: Optional[Tensor] = None,
  max_size: Optional[int] = None,
) -> size_plan.Plan:
  """Finds the largest micro-batch with which a training step fits.

  It runs the gradients at small sizes first, and then only at sizes that those
  runs show to fit, in any order of the ops and with the loss fetched too. The
  update is counted from the graph, and is not run. No variable and no iterator
  moves.

  >>> x = tf.placeholder(tf.float32, [None, 1024])
  >>> loss = tf.reduce_mean(tf.tanh(x * tf.Variable(1.0)))
  >>> optimizer = tf.train.GradientDescentOptimizer(0.1)
  >>> pairs = optimizer.compute_gradients(loss)
  >>> train_op = optimizer.apply_gradients(pairs)
  >>> with tf.Session() as session:
  ...   session.run(tf.global_variables_initializer())
  ...   sample = {x: [[1] * 1024]}
  ...   plan = hr.find_micro_batch_size(session, pairs, sample, 2**20)
  >>> plan.size > 32, plan.peak_bytes <= 2**20
  (True, True)

  Args:
    session: A `Session` or `MonitoredSession` with initialised variables. Its
      graph must hold the train op.
    grads_and_vars: The (gradient, variable) pairs that the train op applies;
      after `minimize`, those of the same optimizer's `compute_gradients`.
    sample: Maps each per-example tensor, a placeholder or an iterator's output,
      to an array of the longest examples. They are repeated to make each size.
      With `micro_batch_size`, it is a whole batch.
    memory_budget: The bytes that one device's tensors may take, variables
      included.
    feed_dict: Any other feeds.
    micro_batch_size: The tensor that `microbatch_gradients` or
      `two_pass_gradients` was given. If None, the fed batch's size is varied.
    max_size: No larger size is tried. Pass the size of the whole batch.

  Returns:
    A plan to print, with `size` (0 if not even one example fits),
    `peak_bytes` (of a training step at that size, or else with one example, in
    the worst order of its ops) and `usual_peak_bytes` (in the order that the
    search saw).
  """
  sessions.check_session(session)
  budget = arguments.check_positive_int(
    "memory_budget", memory_budget, " (bytes)"
  )
  if max_size is not None:
    max_size = arguments.check_positive_int("max_size", max_size, " or None")
  pairs = [
    (g, tf_variables.unwrap_variable(v))
    for g, v in grads_and_vars
    if g is not None
  ]
  tensors = [x for g, _ in pairs for x in gradient_ops.component_tensors(g)]
  sizes = [] if micro_batch_size is None else [micro_batch_size]
  for x in [*tensors, *sizes] if tensors else [None]:
    if not tf_graphs.is_symbolic(x) or x.graph is not session.graph:
      raise ValueError(
        "The gradients and `micro_batch_size` must be tensors of the graph of "
        f"`session`, got {x!r}."
      )
  with context.graph_mode():
    inputs = samples.check_sample(session.graph, sample, feed_dict)
    if inputs.is_fixed and micro_batch_size is None:
      raise ValueError(
        "The tensors of `sample` have a fixed batch size, so no other can be "
        "tried. Build the model with a batch size of None."
      )
    steps = {
      id(variable): window.most_steps
      for window in restoring.open_windows(session.graph)
      for variable in window.weights
    }
    prober = probes.Prober(session, pairs, inputs, micro_batch_size, steps)
    size, need = search.largest_size(prober, session.graph, budget, max_size)
  purpose = categories.Categorizer(
    need.every, [variable for _, variable in pairs]
  )
  peak = report.Peak(need.moment, need.held, purpose)
  usual = peak_demand.as_scheduled(need.every).total
  return size_plan.Plan(size, budget, peak, usual, prober.ops)
