"""Finds the largest micro-batch that fits in a budget of memory."""

from typing import Any, Iterable, List, Optional

from tensorflow.python.eager import context

from ._src.checkpoint import restoring
from ._src.compat import tf_graphs, tf_variables
from ._src.compat.type_aliases import FeedDict, MaybeGradAndVar, Session, Tensor
from ._src.diagnostics import samples, sessions
from ._src.diagnostics.memory import probes, search, size_plan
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

  The search measures small sizes first. It tries a larger size only if that is
  predicted to fit in the worst order of the ops, with the loss fetched too. The
  optimizer's update is not run: its memory is estimated from the graph. No
  variable changes, and no iterator advances.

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
    session: A `Session` or `MonitoredSession` with initialized variables. Its
      graph must hold the train op.
    grads_and_vars: The (gradient, variable) pairs that the train op applies.
      After `minimize`, pass the result of the same optimizer's
      `compute_gradients`.
    sample: Maps each per-example tensor (a placeholder or an iterator's output)
      to an array of your longest examples. They are repeated to fill each batch
      that is tried. With `micro_batch_size`, the sample must be a whole batch.
    memory_budget: The bytes that one device's tensors may take, variables
      included.
    feed_dict: Any other feeds.
    micro_batch_size: The tensor that you passed as `micro_batch_size` to
      `microbatch_gradients` or `two_pass_gradients`; the search feeds it. If
      None, the search varies the size of the fed batch.
    max_size: No larger size is tried. Pass the size of the whole batch.

  Returns:
    A plan that prints as a table. It has these fields:

    - `size`: the largest size that fits, or 0 if not even one example does.
    - `peak_bytes`: the worst-case peak of a training step at that size, or at
      size 1 if nothing fits.
    - `usual_peak_bytes`: the peak in the order of ops that was observed.
  """
  sessions.check_session(session)
  budget = arguments.check_positive_int(
    "memory_budget", memory_budget, " (bytes)"
  )
  if max_size is not None:
    max_size = arguments.check_positive_int("max_size", max_size, " or None")
  pairs = [
    (gradient, tf_variables.unwrap_variable(variable))
    for gradient, variable in grads_and_vars
    if gradient is not None
  ]
  tensors: List[Any] = [
    x for g, _ in pairs for x in gradient_ops.component_tensors(g)
  ]
  if not tensors:
    raise ValueError(
      "`grads_and_vars` has no gradient other than None. Check that the loss "
      "depends on the variables."
    )
  if micro_batch_size is not None:
    tensors.append(micro_batch_size)
  for tensor in tensors:
    if not tf_graphs.is_symbolic(tensor) or tensor.graph is not session.graph:
      raise ValueError(
        "The gradients and `micro_batch_size` must be tensors of the graph of "
        f"`session`, got {tensor!r}."
      )
  with context.graph_mode():
    inputs = samples.check_sample(session.graph, sample, feed_dict)
    if inputs.is_fixed and micro_batch_size is None:
      raise ValueError(
        "The tensors of `sample` have a fixed batch size, so no other can be "
        "tried. Build the model with a batch size of None."
      )
    accumulation_steps = {
      id(variable): window.max_steps
      for window in restoring.windows_in_graph(session.graph)
      for variable in window.model_variables
    }
    prober = probes.Prober(
      session, pairs, inputs, micro_batch_size, accumulation_steps
    )
    result = search.find_largest_size(prober, session.graph, budget, max_size)
  variables = [variable for _, variable in pairs]
  return size_plan.Plan(result, budget, variables, prober.ops)
