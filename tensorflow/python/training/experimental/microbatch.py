"""Computes a whole batch's gradients in one run, one micro-batch at a time.

Only one micro-batch has its activations in memory at any moment.
"""

from typing import Any, Callable, Optional, Tuple, Union

from tensorflow.python.eager import context
from tensorflow.python.training import optimizer as optimizer_lib

from ._src.compat import tf_compat, tf_graphs, tf_tracing
from ._src.compat.type_aliases import GradsAndVars, Nest, Tensor, VarList
from ._src.microbatching import batches, one_pass, two_passes
from ._src.optimizers import wrapper


@tf_compat.no_autograph
def microbatch_gradients(
  loss_fn: Callable[..., object],
  batch: Nest,
  micro_batch_size: Union[int, Tensor],
  var_list: VarList = None,
  *,
  optimizer: Optional[optimizer_lib.Optimizer] = None,
  has_aux: bool = False,
) -> Tuple[Any, ...]:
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
    micro_batch_size: The largest number of examples in a micro-batch, as an
      int or a scalar integer tensor.
    var_list: The variables to compute gradients for. The default is all
      trainable variables, or in a `tf.function` those that are read.
    optimizer: If given, its `compute_gradients` differentiates each
      micro-batch, so its loss scale and its recomputation are used.
    has_aux: Whether `loss_fn` returns a pair of its usual result and `aux`, a
      nest of further tensors.

  Returns:
    The whole batch's mean loss, (gradient, variable) pairs and total weight.
    With `has_aux`, a fourth item is the whole batch's `aux`. Its scalars are
    weighted means, and its per-example tensors are concatenated.
  """
  _check_call("microbatch_gradients", optimizer, loss_fn=loss_fn)
  result, grads_and_vars = one_pass.compute_gradients(
    tf_tracing.convert_like_caller(loss_fn),
    batches.Batch(batch, batches.check_micro_batch_size(micro_batch_size)),
    var_list,
    optimizer,
    has_aux,
  )
  if has_aux:
    return result.loss, grads_and_vars, result.weight, result.aux
  return result.loss, grads_and_vars, result.weight


@tf_compat.no_autograph
def two_pass_gradients(
  encode_fn: Callable[..., Nest],
  loss_fn: Callable[..., Tensor],
  batch: Nest,
  micro_batch_size: Union[int, Tensor],
  var_list: VarList = None,
  *,
  optimizer: Optional[optimizer_lib.Optimizer] = None,
) -> Tuple[Tensor, GradsAndVars]:
  """Differentiates, in micro-batches, a loss that couples a batch's examples.

  A contrastive loss is one such loss. The method is that of GradCache.

  >>> w = tf.Variable(1.0)
  >>> loss, pairs = hr.two_pass_gradients(
  ...     lambda x: w * x, tf.math.reduce_variance,
  ...     tf.constant([1.0, 1.0, -1.0, -1.0]), 2)
  >>> with tf.Session() as session:
  ...   session.run(tf.global_variables_initializer())
  ...   print(*session.run([loss, pairs[0][0]]))
  1.0 2.0

  Args:
    encode_fn: Maps a micro-batch to a nest of tensors with a row for each
      example. It is called three times while the graph is built, and may make
      variables. It runs twice on each micro-batch, with the same random
      numbers; what it writes to variables counts once.
    loss_fn: Maps that nest for the whole batch to the scalar loss. It gets
      float16 and bfloat16 outputs as float32.
    batch: A nest of tensors that share their first dimension.
    micro_batch_size: The largest number of examples in a micro-batch, as an
      int or a scalar integer tensor.
    var_list: The variables to compute gradients for. The default is all
      trainable variables, or in a `tf.function` those that are read.
    optimizer: If given, its loss scale and its recomputation are used.

  Returns:
    The whole batch's loss, and its (gradient, variable) pairs.
  """
  _check_call(
    "two_pass_gradients", optimizer, encode_fn=encode_fn, loss_fn=loss_fn
  )
  if tf_graphs.in_xla_function():
    raise ValueError(
      "Under XLA nothing can check that the two passes agree. Compile without "
      "`jit_compile`, or recompute the whole batch instead."
    )
  overriding_class = optimizer and wrapper.find_gradient_override(optimizer)
  if overriding_class:
    raise ValueError(
      f"{overriding_class}.compute_gradients does work of its own, which "
      "cannot be spread over two passes. Leave `optimizer` out, or pass the "
      "one inside it, and do that work on the returned gradients."
    )
  passes = two_passes.TwoPasses(
    tf_tracing.convert_like_caller(encode_fn, inline=True),
    batches.Batch(batch, batches.check_micro_batch_size(micro_batch_size)),
    optimizer,
  )
  return passes.compute_gradients(
    tf_tracing.convert_like_caller(loss_fn), var_list
  )


def _check_call(name: str, optimizer: object, **functions: object) -> None:
  """Checks the mode and the arguments of the public function `name`."""
  if context.executing_eagerly():
    raise ValueError(
      f"{name} builds a loop for a Session or a tf.function, and cannot run "
      "eagerly. Decorate the step with `tf.function`."
    )
  for argument, function in functions.items():
    if not callable(function):
      raise ValueError(f"`{argument}` must be a function, got {function!r}.")
  if optimizer is not None and not isinstance(
    optimizer, optimizer_lib.Optimizer
  ):
    raise ValueError(
      f"`optimizer` must be a tf.compat.v1.train optimizer, got {optimizer!r}. "
      "With one of Keras, leave it out, and scale the loss in `loss_fn`."
    )
