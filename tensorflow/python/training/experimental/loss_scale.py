"""Loss scale policies: by how much to multiply the loss, and when to skip.

Small gradients underflow in float16. Multiplying the loss by a large scale, and
dividing the gradients by it afterwards, keeps them. A policy chooses the scale,
and tells the optimizer to skip an update whose gradients have overflowed.
"""

import abc
from typing import (
  Any,
  Dict,
  List,
  Mapping,
  Optional,
  Sequence,
  Tuple,
  Union,
  cast,
)

import numpy as np
import six
from tensorflow.python.distribute import reduce_util
from tensorflow.python.eager import context
from tensorflow.python.framework import dtypes, ops
from tensorflow.python.ops import array_ops, control_flow_ops, math_ops
from tensorflow.python.util import nest

from ._src.compat import (
  tf_checkpoints,
  tf_compat,
  tf_graphs,
  tf_optimizers,
  tf_variables,
)
from ._src.compat.type_aliases import (
  DType,
  Gradient,
  Graph,
  LossScaleSpec,
  MaybeOp,
  Scalar,
  Tensor,
  TensorLike,
  Variable,
)
from ._src.gradients import finiteness
from ._src.graph import control_deps, control_flow
from ._src.optimizers import subclassing
from ._src.utils import arguments

_Gradients = Union[
  Gradient, None, Sequence["_Gradients"], Mapping[str, "_Gradients"]
]
_FLOAT32 = np.finfo(np.float32)


def _check_scale(name: str, value: object) -> float:
  """Returns the argument as a float, if it is a positive normal float32."""
  scale = arguments.check_positive_number(name, value)
  if not float(_FLOAT32.tiny) <= scale <= float(_FLOAT32.max):
    raise ValueError(f"`{name}` must fit a float32, got {value!r}.")
  return scale


def _to_number(name: str, value: object, kind: type = float) -> Any:
  """Converts with `float` or `int`, as stock TensorFlow's class does.

  A bool is returned as it is, so that the next check refuses it.
  """
  try:
    return value if isinstance(value, bool) else kind(value)
  except TypeError as error:
    raise TypeError(f"`{name}` cannot be read as a number: {error}") from None
  except (ValueError, OverflowError) as error:
    raise ValueError(f"`{name}` cannot be read as a number: {error}") from None


@six.add_metaclass(abc.ABCMeta)
class LossScale(tf_compat.Trackable):
  """The base class of loss scale policies.

  A subclass implements `__call__`, `update` and `get_config`.

  >>> isinstance(hr.FixedLossScale(8), hr.LossScale)
  True
  """

  def __init__(self) -> None:
    self._weights: Dict[Tuple[str, Optional[Graph]], Variable] = {}

  @abc.abstractmethod
  def __call__(self) -> Tensor:
    """Returns the current scale, a float32 scalar."""

  @abc.abstractmethod
  def update(self, grads: _Gradients) -> Tuple[MaybeOp, Union[bool, Tensor]]:
    """Updates the scale. Under a strategy, call it in cross-replica context.

    Args:
      grads: A nest of unscaled gradients, which may hold None.

    Returns:
      The op or tensor that updates the scale (None eagerly), and a bool or a
      bool tensor that tells whether to apply `grads`.
    """

  @abc.abstractmethod
  def get_config(self) -> Dict[str, Any]:
    """Returns the arguments from which `from_config` makes this policy."""

  @classmethod
  def from_config(cls, config: Dict[str, Any]) -> "LossScale":
    """Makes a policy from the result of `get_config`."""
    return cls(**config)

  def _add_weight(
    self, name: str, initial_value: TensorLike, dtype: Optional[DType] = None
  ) -> Variable:
    """Makes a variable that is saved with this policy."""
    key = (name, tf_graphs.outermost_graph())
    if key in self._weights:
      raise RuntimeError(
        f"Duplicate variables detected. {key}. Give each variable of the "
        "LossScale its own name."
      )
    self._weights[key] = tf_compat.VariableV1(
      initial_value, name=name, dtype=dtype, trainable=False, use_resource=True
    )
    tf_checkpoints.track(self, self._weights[key], name)
    return self._weights[key]


class FixedLossScale(LossScale):
  """A loss scale that never changes.

  >>> hr.FixedLossScale(128)
  FixedLossScale(128.0)
  """

  def __init__(self, loss_scale_value: float) -> None:
    super().__init__()
    if not isinstance(loss_scale_value, (*six.integer_types, float)):
      raise ValueError("loss_scale_value must be a Python int or float.")
    if loss_scale_value < 1:
      raise ValueError("loss_scale_value must be at least 1.")
    self._loss_scale_value = _check_scale("loss_scale_value", loss_scale_value)

  def __call__(self) -> Tensor:
    return ops.convert_to_tensor(self._loss_scale_value)

  def update(self, grads: _Gradients) -> Tuple[MaybeOp, Union[bool, Tensor]]:
    return control_flow_ops.no_op(), True

  def get_config(self) -> Dict[str, Any]:
    return {"loss_scale_value": self._loss_scale_value}

  def __repr__(self) -> str:
    return f"FixedLossScale({self._loss_scale_value})"


class DynamicLossScale(LossScale):
  """A loss scale that falls on overflow, and rises after many finite updates.

  >>> scale = hr.DynamicLossScale(1024, min_loss_scale=1 / 16)
  >>> update, _ = scale.update([tf.constant(np.inf)])
  >>> with tf.Session() as session:
  ...   session.run(tf.global_variables_initializer())
  ...   _ = session.run(update)
  ...   print(session.run(scale()))
  512.0

  Args:
    initial_loss_scale: The first scale.
    increment_period: The scale rises after this many finite updates in a row.
    multiplier: The factor by which the scale rises and falls.
    min_loss_scale: The lowest scale, which may be less than 1.
    max_loss_scale: The highest scale, or None for no limit. Both limits also
      hold for a scale that is restored from a checkpoint.
    hysteresis: The number of overflows in a row at which the scale starts to
      fall. The gradients of every overflow are skipped all the same.
  """

  def __init__(
    self,
    initial_loss_scale: float = 2**15,
    increment_period: int = 2000,
    multiplier: float = 2.0,
    *,
    min_loss_scale: float = 1.0,
    max_loss_scale: Optional[float] = None,
    hysteresis: int = 1,
  ) -> None:
    super().__init__()
    initial_loss_scale = _to_number("initial_loss_scale", initial_loss_scale)
    increment_period = _to_number("increment_period", increment_period, int)
    multiplier = _to_number("multiplier", multiplier)
    self._initial_loss_scale = _check_scale(
      "initial_loss_scale", initial_loss_scale
    )
    self._increment_period = arguments.check_positive_int(
      "increment_period", increment_period
    )
    self._multiplier = arguments.check_positive_number("multiplier", multiplier)
    self._min = _check_scale("min_loss_scale", min_loss_scale)
    self._max = max_loss_scale
    if max_loss_scale is not None:
      self._max = _check_scale("max_loss_scale", max_loss_scale)
    self._hysteresis = arguments.check_positive_int("hysteresis", hysteresis)
    if self._multiplier < 1:
      raise ValueError(f"`multiplier` must be at least 1, got {multiplier}.")
    initial = self._initial_loss_scale
    if not self._min <= initial <= (self._max or initial):
      raise ValueError(
        f"`initial_loss_scale` ({initial}) must lie between "
        f"`min_loss_scale` ({self._min}) and `max_loss_scale` ({self._max})."
      )
    self._current_loss_scale = self._add_weight(
      "current_loss_scale", initial, dtypes.float32
    )
    self._num_good_steps = self._add_weight("good_steps", 0, dtypes.int64)
    if self._hysteresis > 1:
      self._num_bad_steps = self._add_weight("bad_steps", 0, dtypes.int64)

  @property
  def initial_loss_scale(self) -> float:
    return self._initial_loss_scale

  @property
  def increment_period(self) -> int:
    return self._increment_period

  @property
  def multiplier(self) -> float:
    return self._multiplier

  def __call__(self) -> Tensor:
    # Any saver may have restored a scale that was reached under other limits.
    stored = ops.convert_to_tensor(self._current_loss_scale)
    scale = math_ops.maximum(stored, self._min)
    return scale if self._max is None else math_ops.minimum(scale, self._max)

  @tf_compat.no_autograph
  def update(self, grads: _Gradients) -> Tuple[MaybeOp, Union[bool, Tensor]]:
    known = subclassing.find_metadata(grads, finiteness.KnownFiniteness)
    if known is None:
      finite = _finite_on_all_replicas(nest.flatten(grads))
    else:
      finite = known.finite
    updated: Any = control_flow.cond(
      finite, self._on_finite_gradients, self._on_overflow
    )
    if context.executing_eagerly():
      return None, finite
    # Stock TensorFlow returns a tensor here. This one also has an op's `run`.
    updated.run = updated.op.run
    return updated, finite

  def _on_finite_gradients(self) -> Tensor:
    def raise_scale() -> MaybeOp:
      scale = self()
      higher = scale * self._multiplier
      if self._max is not None:
        higher = math_ops.minimum(higher, self._max)
      # The scale stays as it is rather than overflow.
      higher = array_ops.where_v2(math_ops.is_finite(higher), higher, scale)
      return control_flow_ops.group(
        _assign(self._current_loss_scale, higher),
        _assign(self._num_good_steps, 0),
      )

    is_due = _increment(self._num_good_steps) >= self._increment_period
    updates: List[MaybeOp] = [control_flow.run_if(is_due, raise_scale)]
    if self._hysteresis > 1:
      updates.append(_assign(self._num_bad_steps, 0))
    return control_deps.identity_after(updates)

  def _on_overflow(self) -> Tensor:
    def lower_scale() -> MaybeOp:
      lower = math_ops.maximum(self() / self._multiplier, self._min)
      return _assign(self._current_loss_scale, lower)

    is_due: Union[bool, Tensor] = True
    if self._hysteresis > 1:
      is_due = _increment(self._num_bad_steps) >= self._hysteresis
    return control_deps.identity_after(
      [
        control_flow.run_if(is_due, lower_scale),
        _assign(self._num_good_steps, 0),
      ]
    )

  def get_config(self) -> Dict[str, Any]:
    config = {
      "initial_loss_scale": self._initial_loss_scale,
      "increment_period": self._increment_period,
      "multiplier": self._multiplier,
    }
    # Defaults are left out, so that the stock class can read the result.
    if self._min != 1:
      config["min_loss_scale"] = self._min
    if self._max is not None:
      config["max_loss_scale"] = self._max
    if self._hysteresis != 1:
      config["hysteresis"] = self._hysteresis
    return config

  def __repr__(self) -> str:
    fields = DynamicLossScale.get_config(self)
    if context.executing_eagerly() and hasattr(self(), "numpy"):
      fields = {
        "current_loss_scale": self().numpy(),
        "num_good_steps": self._num_good_steps.numpy(),
        **fields,
      }
    listed = ", ".join(f"{name}={value!s}" for name, value in fields.items())
    return f"DynamicLossScale({listed})"


def get(identifier: Optional[LossScaleSpec]) -> Optional[LossScale]:
  """Returns the policy for a number, "dynamic", a `LossScale` or None.

  >>> hr.loss_scale.get(8)
  FixedLossScale(8.0)
  """
  if identifier is None or tf_optimizers.is_loss_scale(identifier, LossScale):
    return cast(Optional[LossScale], identifier)
  if isinstance(identifier, (int, float)):
    return FixedLossScale(identifier)
  if isinstance(identifier, str) and identifier == "dynamic":
    return DynamicLossScale()
  raise ValueError(
    f"Could not interpret loss scale identifier: {identifier}. `loss_scale` "
    'takes a Python number, "dynamic" or a LossScale.'
  )


def get_loss_scale_weights(loss_scale: LossScale) -> List[Variable]:
  """Returns a policy's variables. TensorFlow 1.15's Keras calls this."""
  return tf_optimizers.loss_scale_variables(loss_scale)


def _assign(variable: Variable, value: Scalar) -> MaybeOp:
  """Assigns to every replica's copy of a variable."""
  copies = tf_variables.components(variable)
  return control_flow_ops.group([copy.assign(value) for copy in copies])


def _increment(variable: Variable) -> Tensor:
  """Adds 1 to a counter and returns its new value."""
  copies = tf_variables.components(variable)
  with ops.control_dependencies([copy.assign_add(1) for copy in copies]):
    return copies[0].read_value()


def _finite_on_all_replicas(grads: List[Optional[Gradient]]) -> Tensor:
  """Returns a bool scalar: whether no replica has a NaN or an Inf."""
  grads = [
    ops.convert_to_tensor(g) if isinstance(g, (np.ndarray, np.generic)) else g
    for g in grads
  ]
  if not tf_compat.distribute.has_strategy():
    return finiteness.all_finite(grads)
  if not tf_compat.distribute.in_cross_replica_context():
    raise ValueError(
      "Under a strategy, update() must be called in cross-replica context. "
      "Call it through `merge_call`."
    )
  strategy = tf_compat.distribute.get_strategy()
  overflows = strategy.extended.call_for_each_replica(
    lambda local: 1 - math_ops.cast(finiteness.all_finite(local), "float32"),
    args=(grads,),
  )
  total = strategy.reduce(reduce_util.ReduceOp.SUM, overflows, axis=None)
  return math_ops.equal(total, 0)
