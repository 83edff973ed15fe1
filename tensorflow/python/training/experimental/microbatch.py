"""Computes a whole batch's gradients in one run, one micro-batch at a time.

Only one micro-batch has its activations in memory at any moment.
"""

from typing import Any, Callable, Optional, Sequence, Tuple, Union

from tensorflow.python.eager import context
from tensorflow.python.training import optimizer as optimizer_lib

from ._src.analysis import assumed
from ._src.compat import tf_compat, tf_tracing
from ._src.compat.type_aliases import GradsAndVars, Nest, Tensor, VarList
from ._src.microbatching import batches, unchecked, whole_batch
from ._src.utils import arguments


@tf_compat.no_autograph
def microbatch_gradients(
  loss_fn: Callable[..., object],
  batch: Nest,
  micro_batch_size: Union[int, Tensor],
  var_list: VarList = None,
  *,
  optimizer: Optional[optimizer_lib.Optimizer] = None,
  has_aux: bool = False,
  exact: bool = True,
  assume_per_example: Sequence[str] = (),
) -> Tuple[Any, ...]:
  """Differentiates a batch in micro-batches, in a loop inside the graph.

  The gradients are the whole batch's, for any loss. They take one pass over the
  model if the loss allows that, and two if it couples the examples.

  >>> w = tf.Variable(1.0)
  >>> loss, pairs, weight = hr.microbatch_gradients(
  ...     lambda x: tf.reduce_mean(w * x), tf.constant([1.0, 2.0, 6.0]), 2)
  >>> with tf.Session() as session:
  ...   session.run(tf.global_variables_initializer())
  ...   print(*session.run([loss, pairs[0][0], weight]))
  3.0 3.0 3.0

  Args:
    loss_fn: Maps the batch to its scalar loss, or to `(loss, weight)`. It is
      called once, on tensors that stand for the whole batch, and may make
      variables. The `UPDATE_OPS` that it adds run along with the results, and
      leave that collection. Its summaries are dropped.
    batch: A nest of tensors that share their first dimension.
    micro_batch_size: The largest number of examples in a micro-batch, as an
      int or a scalar integer tensor.
    var_list: The variables to compute gradients for. The default is all
      trainable variables, or in a `tf.function` those that are read.
    optimizer: If given, its `compute_gradients` differentiates the loss, so
      its loss scale and its recomputation are used.
    has_aux: Whether `loss_fn` returns a pair of its usual result and `aux`, a
      nest of further tensors.
    exact: With False, `loss_fn` sees one micro-batch at a time, and nothing is
      proved or refused. The results are then the means of the micro-batches',
      by their weights, and the per-example tensors of `aux` are concatenated.
    assume_per_example: Op types for which the library has no rule, such as a
      custom op's, and that treat each row of their first axis by itself.

  Returns:
    The whole batch's loss, (gradient, variable) pairs and weight, which is the
    number of examples by default. With `has_aux`, a fourth item is its `aux`.

  Raises:
    ValueError: If most of the model would have to run on the whole batch, as
      with batch norm in training mode.
  """
  _check_call("microbatch_gradients", optimizer, loss_fn=loss_fn)
  request = whole_batch.Request(
    batches.Batch(batch, batches.check_micro_batch_size(micro_batch_size)),
    var_list,
    optimizer,
    assumed.check_op_types(assume_per_example),
  )
  loss_fn = tf_tracing.convert_like_caller(loss_fn)
  if arguments.check_bool("exact", exact):
    result, grads_and_vars = whole_batch.compute_gradients(
      request, loss_fn, has_aux
    )
  else:
    result, grads_and_vars = unchecked.compute_gradients(
      loss_fn, request.batch, var_list, optimizer, has_aux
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
  assume_per_example: Sequence[str] = (),
) -> Tuple[Tensor, GradsAndVars]:
  """Like `microbatch_gradients`, but you say where the examples first meet.

  The outputs of `encode_fn` are joined for the whole batch, as in GradCache.

  >>> w = tf.Variable(1.0)
  >>> loss, pairs = hr.two_pass_gradients(
  ...     lambda x: w * x, tf.math.reduce_variance,
  ...     tf.constant([1.0, 1.0, -1.0, -1.0]), 2)
  >>> with tf.Session() as session:
  ...   session.run(tf.global_variables_initializer())
  ...   print(*session.run([loss, pairs[0][0]]))
  1.0 2.0

  Args:
    encode_fn: Maps the batch to a nest of tensors with a row for each example.
      It is called once, on tensors that stand for the whole batch, and may make
      variables. Its ops run twice on each micro-batch, with the same random
      numbers.
    loss_fn: Maps that nest for the whole batch to the scalar loss. It gets
      float16 and bfloat16 outputs as float32.
    batch: A nest of tensors that share their first dimension.
    micro_batch_size: The largest number of examples in a micro-batch, as an
      int or a scalar integer tensor.
    var_list: The variables to compute gradients for. The default is all
      trainable variables, or in a `tf.function` those that are read.
    optimizer: If given, its loss scale and its recomputation are used.
    assume_per_example: See `microbatch_gradients`.

  Returns:
    The whole batch's loss, and its (gradient, variable) pairs.

  Raises:
    ValueError: If `encode_fn` lets examples affect one another.
  """
  _check_call(
    "two_pass_gradients", optimizer, encode_fn=encode_fn, loss_fn=loss_fn
  )
  request = whole_batch.Request(
    batches.Batch(batch, batches.check_micro_batch_size(micro_batch_size)),
    var_list,
    optimizer,
    assumed.check_op_types(assume_per_example),
  )
  return whole_batch.compute_gradients_with_cut(
    request,
    tf_tracing.convert_like_caller(encode_fn),
    tf_tracing.convert_like_caller(loss_fn),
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
