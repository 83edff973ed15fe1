"""A whole batch's gradients in one run, from one micro-batch at a time."""

from typing import Optional, Tuple

from tensorflow.python.training import optimizer as optimizer_lib

from ._src.base import arguments, tf_compat
from ._src.base.aliases import Nest, Pairs, Tensor, VarList
from ._src.optimizers import wrapper
from ._src.splitting import batches, loop


@tf_compat.no_autograph
def microbatch_gradients(
  loss_fn: loop.LossFunction,
  batch: Nest,
  micro_batch_size: int,
  var_list: VarList = None,
  *,
  optimizer: Optional[optimizer_lib.Optimizer] = None,
) -> Tuple[Tensor, Pairs, Tensor]:
  """Differentiates a batch in micro-batches, in a loop inside the graph.

  >>> w = tf.Variable(1.0)
  >>> loss, pairs, weight = hr.microbatch_gradients(
  ...     lambda x: tf.reduce_mean(w * x), tf.constant([1.0, 2.0, 6.0]), 2)
  >>> with tf.Session() as session:
  ...   session.run(tf.global_variables_initializer())
  ...   print(*session.run([loss, pairs[0][0], weight]))
  3.0 3.0 3.0

  Args:
    loss_fn: Maps a micro-batch to its mean loss, or to `(loss, weight)` if the
      mean is not over its examples. It is called twice while the graph is
      built, and may make variables. The `UPDATE_OPS` that it adds run once per
      micro-batch, and leave that collection. Its summaries are dropped.
    batch: A nest of tensors that share their first dimension.
    micro_batch_size: The most examples in a micro-batch.
    var_list: What to differentiate by; by default, all trainable variables.
    optimizer: If given, its `compute_gradients` differentiates each of them.

  Returns:
    The whole batch's mean loss, (gradient, variable) pairs and total weight.
  """
  if not tf_compat.in_session_graph():
    raise ValueError(
      "microbatch_gradients builds a loop for a Session. Eagerly or in a "
      "tf.function, loop over an AccumulatingOptimizer instead."
    )
  if not callable(loss_fn):
    raise ValueError(f"`loss_fn` must be a function, got {loss_fn!r}.")
  if optimizer is not None:
    wrapper.check_optimizer(optimizer)
  size = arguments.positive_int("micro_batch_size", micro_batch_size)
  return loop.gradients(
    loss_fn, batches.Batch(batch, size), var_list, optimizer
  )
