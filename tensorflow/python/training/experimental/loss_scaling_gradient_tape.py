"""A gradient tape that lowers the loss scale and tries again on overflow."""

from typing import Any, Callable, List, NoReturn, Optional, Tuple, Union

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
# Whether to try again, the scale, and the tensors of the gradients.
_Attempt = Tuple[Union[bool, Tensor], Tensor, List[Tensor]]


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
    watch_accessed_variables: Whether trainable variables are watched unasked.
  """

  def __init__(
    self,
    loss_scale: loss_scale_lib.LossScale,
    persistent: bool = False,
    watch_accessed_variables: bool = True,
  ) -> None:
    super().__init__(True, watch_accessed_variables)  # Every try replays it.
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
    """As `tf.GradientTape.gradient`; the result is unscaled.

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
    seeds = _seeds(targets, output_gradients)
    replay = super().gradient

    def differentiate(scale: Tensor) -> _Gradients:
      # Scaling the seeds scales the target, and adds no op to the tape.
      scaled, factor = _scaled(seeds, scale)
      found = replay(
        targets, nest.flatten(sources), scaled, unconnected_gradients
      )
      return [g if g is None else _unscaled(g, factor) for g in found]

    replica = _Replica(differentiate)
    is_nested = tf_compat.recording.could_possibly_record()
    with tf_compat.recording.stop_recording():
      scale = tf_compat.distribute.get_replica_context().merge_call(
        _search, args=(replica, self._loss_scale)
      )
    # An outer tape sees the last try alone: the zeros that it would send back
    # through an overflowed one would come out as NaN.
    gradients = (
      differentiate(scale) if is_nested else _sealed(replica.gradients)
    )
    if self._single_use:
      tf_compat.release_tape(self)
    return nest.pack_sequence_as(sources, gradients)

  def jacobian(self, *args: object, **kwargs: object) -> NoReturn:
    """Not supported."""
    raise NotImplementedError(
      "LossScaleGradientTape.jacobian is not yet implemented: this tape "
      "computes no Jacobians. Use a tf.GradientTape."
    )

  def batch_jacobian(self, *args: object, **kwargs: object) -> NoReturn:
    """Not supported."""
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


def _search(
  strategy: distribute_lib.Strategy,
  per_replica: object,
  policy: LossScalePolicy,
) -> Tensor:
  """Tries until done; sets each replica's gradients and returns their scale."""
  replicas = strategy.experimental_local_results(per_replica)
  floor = _floor(policy)

  def attempt() -> _Attempt:
    scale = array_ops.identity(policy())
    gradients = strategy.extended.call_for_each_replica(
      lambda replica: replica.attempt(scale), args=(per_replica,)
    )
    update, accepted = policy.update(gradients)
    held = nest.flatten([r.gradients for r in replicas], expand_composites=True)
    with ops.control_dependencies([] if update is None else [update]):
      tensors = [array_ops.identity(x) for x in held if x is not None]
      scale = array_ops.identity(scale)
      if accepted is True:
        return False, scale, tensors
      return math_ops.logical_not(accepted) & (scale > floor), scale, tensors

  again, scale, tensors = attempt()
  first = [replica.gradients for replica in replicas]
  if again is not False:
    scale, tensors = _repeat(attempt, again, scale, tensors)
  rest = iter(tensors)
  flat = [x if x is None else next(rest) for x in nest.flatten(first, True)]
  for replica, own in zip(replicas, nest.pack_sequence_as(first, flat, True)):
    replica.gradients = own
  return scale


def _floor(policy: LossScalePolicy) -> float:
  """The policy's lowest scale. One that is never saved may have no config."""
  try:
    return (policy.get_config() or {}).get("min_loss_scale", 1.0)
  except NotImplementedError:
    return 1.0


def _repeat(
  attempt: Callable[[], _Attempt],
  again: Union[bool, Tensor],
  scale: Tensor,
  first: List[Tensor],
) -> Tuple[Tensor, List[Tensor]]:
  """Calls `attempt` while it asks to; returns its last scale and tensors."""

  def body(tries: Tensor, *previous: Tensor) -> List[object]:
    with ops.control_dependencies(previous[:1]):  # It follows the last update.
      again, scale, tensors = attempt()
    return [tries + 1, again, scale, *tensors]

  carried = [scale, *first]
  start = [ops.convert_to_tensor(1), again, *carried]
  _, _, scale, *last = tf_compat.while_loop(
    lambda tries, again, *_: again & (tries < _MAX_TRIES),
    body,
    start,
    # A backward pass can lose static shapes inside a loop.
    shape_invariants=[tensor_shape.TensorShape(None)] * len(start),
    parallel_iterations=1,
  )
  for new, old in zip([scale, *last], carried):
    new.set_shape(old.shape)
  return array_ops.stop_gradient(scale), last


def _seeds(targets: List[Tensor], given: Nest) -> List[Tensor]:
  """The gradient that each target starts with."""
  listed = [None] * len(targets) if given is None else nest.flatten(given)
  if len(listed) != len(targets):
    raise ValueError(
      f"`output_gradients` must hold one gradient for each of the "
      f"{len(targets)} targets, got {len(listed)}."
    )
  return [
    array_ops.ones_like(target)
    if seed is None
    else ops.convert_to_tensor(seed, target.dtype.base_dtype)
    for target, seed in zip(targets, listed)
  ]


def _scaled(seeds: List[Tensor], scale: Tensor) -> Tuple[List[Tensor], Tensor]:
  """Returns the scaled seeds, and the scale as their types round it."""
  for half in (dtypes.bfloat16, dtypes.float16):
    if any(seed.dtype == half for seed in seeds):
      scale = gradient_ops.upcast(math_ops.cast(scale, half))
  return [seed * math_ops.cast(scale, seed.dtype) for seed in seeds], scale


def _unscaled(gradient: Gradient, factor: Tensor) -> Gradient:
  if gradient.dtype.is_complex:
    raise ValueError(
      "LossScaleGradientTape takes no complex sources. Use a tf.GradientTape."
    )
  return gradient_ops.cast(scaling.unscale(gradient, factor), gradient.dtype)


def _sealed(gradients: _Gradients) -> _Gradients:
  """Makes differentiating these an error, in place of a wrong result."""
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
