"""A gradient tape that lowers the loss scale and tries again on overflow."""

from typing import (
  Any,
  Callable,
  List,
  NamedTuple,
  NoReturn,
  Optional,
  Tuple,
  Union,
)

from tensorflow.python.distribute import distribute_lib
from tensorflow.python.eager import backprop, context
from tensorflow.python.framework import dtypes, ops, tensor_shape
from tensorflow.python.ops import array_ops, math_ops
from tensorflow.python.ops.unconnected_gradients import UnconnectedGradients
from tensorflow.python.util import nest

from . import loss_scale as loss_scale_lib
from ._src.compat import tf_compat, tf_optimizers
from ._src.compat.type_aliases import Gradient, LossScalePolicy, Nest, Tensor
from ._src.gradients import gradient_ops
from ._src.graph import variable_access
from ._src.optimizers import scaling

# Enough to halve the largest float32 down to 1.
_MAX_TRIES = 128
_NONE = UnconnectedGradients.NONE
_Gradients = List[Optional[Gradient]]


class _Attempt(NamedTuple):
  """The result of one backward pass on all replicas."""

  should_retry: Union[bool, Tensor]
  scale: Tensor
  # The tensors that the gradients of all replicas consist of.
  tensors: List[Tensor]


class LossScaleGradientTape(backprop.GradientTape):
  """A `tf.GradientTape` that scales the target and unscales the gradients.

  When a gradient is not finite, the policy lowers its scale and the tape
  differentiates again, so no batch is lost. It gives up after a try at the
  policy's `min_loss_scale` (1 if it has none) or after 128 tries, and then
  returns the gradients as they are. Apply them with an optimizer that has no
  loss scale of its own.

  >>> scale = hr.DynamicLossScale(2**17)
  >>> x = tf.constant(3.0, tf.float16)
  >>> with hr.LossScaleGradientTape(scale) as tape:
  ...   tape.watch(x)
  ...   y = x * x
  >>> gradient = tape.gradient(y, x)
  >>> with tf.Session() as session:
  ...   session.run(tf.global_variables_initializer())
  ...   print(session.run(gradient), session.run(scale()))
  6.0 8192.0

  Args:
    loss_scale: A `LossScale`. It is updated once per try.
    persistent: Whether `gradient` may be called more than once.
    watch_accessed_variables: Whether trainable variables are watched
      automatically.
  """

  def __init__(
    self,
    loss_scale: loss_scale_lib.LossScale,
    persistent: bool = False,
    watch_accessed_variables: bool = True,
  ) -> None:
    # The underlying tape is always persistent, since every try replays it.
    super().__init__(True, watch_accessed_variables)
    if not tf_optimizers.is_loss_scale(loss_scale, loss_scale_lib.LossScale):
      raise ValueError(
        f"`loss_scale` must be an instance of LossScale, but got: {loss_scale}."
        " Make one, such as DynamicLossScale(), outside the training step."
      )
    self._loss_scale = loss_scale
    self._single_use = not persistent

  @tf_compat.no_autograph
  def gradient(
    self,
    target: Nest,
    sources: Nest,
    output_gradients: Nest = None,
    unconnected_gradients: Union[str, UnconnectedGradients] = _NONE,
  ) -> Any:
    """Returns unscaled gradients; the arguments are those of `tf.GradientTape`.

    Under a strategy, call it on every replica: they try again together. In a
    graph, the result can be differentiated only by a tape that is open now.
    """
    if not tf_compat.tape_has_record(self):
      raise RuntimeError(
        "LossScaleGradientTape.gradient can only be called once on "
        "non-persistent tapes, and only after the tape has recorded. For "
        "several calls, pass persistent=True."
      )
    if tf_compat.distribute.in_cross_replica_context():
      raise ValueError(
        "LossScaleGradientTape.gradient() must be called in a replica context. "
        "Call it in the function that the strategy runs on each replica."
      )
    for source in nest.flatten(sources):
      if hasattr(source, "assign") and variable_access.is_reference(source):
        raise ValueError(
          f"A tape cannot watch {source.name}, a reference variable. Make it "
          "with use_resource=True, or use MixedPrecisionLossScaleOptimizer."
        )
    targets = [
      tf_compat.convert_tape_target(self, t) for t in nest.flatten(target)
    ]
    if self._single_use:
      tf_compat.end_recording(self)
    output_grads = _convert_output_grads(targets, output_gradients)
    tape_gradient = super().gradient

    def differentiate(scale: Tensor) -> _Gradients:
      # This has the effect of scaling the target, and adds no op to the tape.
      scaled_output_grads, factor = _scale_output_grads(output_grads, scale)
      scaled_gradients = tape_gradient(
        targets,
        nest.flatten(sources),
        scaled_output_grads,
        unconnected_gradients,
      )
      return [g if g is None else _unscale(g, factor) for g in scaled_gradients]

    replica = _Replica(differentiate)
    has_outer_tape = tf_compat.recording.could_possibly_record()
    with tf_compat.recording.stop_recording():
      scale = tf_compat.distribute.get_replica_context().merge_call(
        _search_scale, args=(replica, self._loss_scale)
      )
    if has_outer_tape:
      # That tape must record the last try alone: the zeros that it would send
      # back through a try that overflowed would come out as NaN.
      gradients = differentiate(scale)
    else:
      gradients = _forbid_differentiation(replica.gradients)
    if self._single_use:
      tf_compat.release_tape(self)
    return nest.pack_sequence_as(sources, gradients)

  def jacobian(self, *args: object, **kwargs: object) -> NoReturn:
    """Raises a NotImplementedError."""
    raise NotImplementedError(
      "LossScaleGradientTape.jacobian is not yet implemented: this tape "
      "computes no Jacobians. Use a tf.GradientTape."
    )

  def batch_jacobian(self, *args: object, **kwargs: object) -> NoReturn:
    """Raises a NotImplementedError."""
    raise NotImplementedError(
      "LossScaleGradientTape.batch_jacobian is not yet implemented: this tape "
      "computes no Jacobians. Use a tf.GradientTape."
    )


class _Replica:
  """One replica's backward pass, and the gradients of its latest try."""

  def __init__(self, differentiate: Callable[[Tensor], _Gradients]) -> None:
    self._differentiate = differentiate
    self.gradients: _Gradients = []

  def attempt(self, scale: Tensor) -> _Gradients:
    self.gradients = self._differentiate(scale)
    return self.gradients


def _search_scale(
  strategy: distribute_lib.Strategy,
  per_replica: object,
  policy: LossScalePolicy,
) -> Tensor:
  """Differentiates until the policy accepts the gradients, or gives up.

  Args:
    strategy: The current strategy, in cross-replica context.
    per_replica: A `_Replica` for each replica. Its `gradients` are set to those
      of the last try.
    policy: The loss scale.

  Returns:
    The scale of the last try.
  """
  replicas = strategy.experimental_local_results(per_replica)
  min_scale = _get_min_scale(policy)

  def attempt() -> _Attempt:
    scale = array_ops.identity(policy())
    gradients = strategy.extended.call_for_each_replica(
      lambda replica: replica.attempt(scale), args=(per_replica,)
    )
    update, is_accepted = policy.update(gradients)
    flat = nest.flatten([r.gradients for r in replicas], expand_composites=True)
    with ops.control_dependencies([] if update is None else [update]):
      tensors = [array_ops.identity(x) for x in flat if x is not None]
      scale = array_ops.identity(scale)
      if is_accepted is True:
        return _Attempt(False, scale, tensors)
      should_retry = math_ops.logical_not(is_accepted) & (scale > min_scale)
      return _Attempt(should_retry, scale, tensors)

  first = attempt()
  structure = [replica.gradients for replica in replicas]
  last = first if first.should_retry is False else _retry(attempt, first)
  tensors = iter(last.tensors)
  flat = [
    None if x is None else next(tensors)
    for x in nest.flatten(structure, expand_composites=True)
  ]
  results = nest.pack_sequence_as(structure, flat, expand_composites=True)
  for replica, gradients in zip(replicas, results):
    replica.gradients = gradients
  return last.scale


def _get_min_scale(policy: LossScalePolicy) -> float:
  """Returns the policy's lowest scale, or 1 if its config names none."""
  try:
    return (policy.get_config() or {}).get("min_loss_scale", 1.0)
  except NotImplementedError:  # A policy that is never saved needs no config.
    return 1.0


def _retry(attempt: Callable[[], _Attempt], first: _Attempt) -> _Attempt:
  """Calls `attempt` while `should_retry` is true; returns the last result."""

  def body(num_tries: Tensor, should_retry: Tensor, *_: Tensor) -> List[object]:
    # A try must read the scale after the previous try has updated it.
    with ops.control_dependencies([should_retry]):
      result = attempt()
    return [num_tries + 1, result.should_retry, result.scale, *result.tensors]

  first_values = [first.scale, *first.tensors]
  loop_vars = [ops.convert_to_tensor(1), first.should_retry, *first_values]
  _, _, scale, *tensors = tf_compat.while_loop(
    lambda num_tries, should_retry, *_: should_retry & (num_tries < _MAX_TRIES),
    body,
    loop_vars,
    # A backward pass can lose static shapes inside a loop.
    shape_invariants=[tensor_shape.TensorShape(None)] * len(loop_vars),
    parallel_iterations=1,
  )
  for last_value, first_value in zip([scale, *tensors], first_values):
    last_value.set_shape(first_value.shape)
  return _Attempt(False, array_ops.stop_gradient(scale), tensors)


def _convert_output_grads(
  targets: List[Tensor], output_gradients: Nest
) -> List[Tensor]:
  """Returns the gradient that each target starts with; ones by default."""
  if output_gradients is None:
    output_gradients = [None] * len(targets)
  output_grads = nest.flatten(output_gradients)
  if len(output_grads) != len(targets):
    raise ValueError(
      f"`output_gradients` must hold one gradient for each of the "
      f"{len(targets)} targets, got {len(output_grads)}. Pass that many, or "
      "None."
    )
  return [
    array_ops.ones_like(target)
    if grad is None
    else ops.convert_to_tensor(grad, target.dtype.base_dtype)
    for target, grad in zip(targets, output_grads)
  ]


def _scale_output_grads(
  output_grads: List[Tensor], scale: Tensor
) -> Tuple[List[Tensor], Tensor]:
  """Returns the scaled gradients, and the scale as their types round it."""
  for half_dtype in (dtypes.bfloat16, dtypes.float16):
    if any(grad.dtype == half_dtype for grad in output_grads):
      scale = gradient_ops.upcast(math_ops.cast(scale, half_dtype))
  return [g * math_ops.cast(scale, g.dtype) for g in output_grads], scale


def _unscale(gradient: Gradient, factor: Tensor) -> Gradient:
  if gradient.dtype.is_complex:
    raise ValueError(
      "LossScaleGradientTape takes no complex sources. Use a tf.GradientTape, "
      "or keep the real and imaginary parts in two variables."
    )
  return gradient_ops.cast(scaling.unscale(gradient, factor), gradient.dtype)


def _forbid_differentiation(gradients: _Gradients) -> _Gradients:
  """Makes a second derivative an error, since its result would be wrong."""
  if context.executing_eagerly():
    return gradients
  message = (
    "To differentiate the result of LossScaleGradientTape.gradient, call it "
    "inside another tape's `with` block, in the same graph or tf.function."
  )
  return [
    gradient_ops.map_values(lambda x: array_ops.prevent_gradient(x, message), g)
    for g in gradients
  ]
