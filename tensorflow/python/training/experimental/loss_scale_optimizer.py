"""An optimizer that scales the loss, unscales gradients and skips overflows."""

from typing import (
  Any,
  Callable,
  Iterable,
  List,
  Optional,
  Sequence,
  Tuple,
  Union,
)

from tensorflow.python.framework import ops, smart_cond
from tensorflow.python.ops import array_ops, math_ops
from tensorflow.python.training import optimizer

from . import loss_scale as loss_scale_lib
from ._src.accumulation import status as status_lib
from ._src.checkpoint import restoring
from ._src.compat import tf_checkpoints, tf_compat, tf_optimizers
from ._src.compat.type_aliases import (
  GradsAndVars,
  Loss,
  LossScalePolicy,
  LossScaleSpec,
  MaybeGradAndVar,
  MaybeOp,
  Scalar,
  Tensor,
  Variable,
)
from ._src.distribute import replicas
from ._src.gradients import gradient_ops, gradient_pairs, weighting
from ._src.graph import (
  control_deps,
  control_flow,
  graph_collections,
  name_scopes,
)
from ._src.optimizers import nesting, scaling, subclassing, wrapper
from ._src.utils import per_graph


class _ApplyCall:
  """One replica's call of `apply_gradients`, and later the result of that call.

  This is a plain object, since a strategy would take a tuple apart.

  Attributes:
    pairs: The pairs that the policy tests.
    values: The values of their gradients.
    apply: Has the inner optimizer apply the gradients.
    loss: The loss, if `minimize` made the gradients.
    op: The train op.
    applied: Whether the gradients were applied, and not skipped.
  """

  def __init__(
    self, pairs: GradsAndVars, apply: Callable[[], MaybeOp], loss: MaybeOp
  ):
    self.pairs = pairs
    self.values = [
      None if g is None else gradient_ops.values(g) for g, _ in pairs
    ]
    self.apply = apply
    self.loss = loss
    self.op: MaybeOp = None
    self.applied: Union[bool, Tensor] = True


class MixedPrecisionLossScaleOptimizer(wrapper.Wrapper):
  """Keeps small float16 gradients from underflowing, by scaling the loss.

  >>> w = tf.Variable(3.0)
  >>> sgd = tf.train.GradientDescentOptimizer(0.25)
  >>> opt = hr.MixedPrecisionLossScaleOptimizer(sgd, "dynamic")
  >>> train_op = opt.minimize(w * w)
  >>> with tf.Session() as session:
  ...   session.run(tf.global_variables_initializer())
  ...   print(session.run(opt.status).applied, session.run(w))
  True 1.5

  Args:
    opt: The `tf.compat.v1.train.Optimizer` to wrap.
    loss_scale: A number, "dynamic" or a `LossScale`. As in stock TensorFlow, a
      fixed scale never skips.
  """

  def __init__(
    self, opt: optimizer.Optimizer, loss_scale: LossScaleSpec
  ) -> None:
    super().__init__(opt)
    if nesting.scales_loss(opt):
      raise nesting.two_scales_error()
    if loss_scale is None:
      raise ValueError(
        'loss_scale cannot be None. Pass "dynamic", a number or a LossScale.'
      )
    self._scale_spec = loss_scale
    # For each graph, a list that holds its one policy.
    self._scales: per_graph.PerGraph[List[Any]] = per_graph.PerGraph(list)
    self._make_policy()
    # For each graph, a list that holds the status of its latest train op.
    self._status: per_graph.PerGraph[
      List[status_lib.ScopedStatus[status_lib.ScaleStatus]]
    ] = per_graph.PerGraph(list)

  def _make_policy(self) -> loss_scale_lib.LossScale:
    policy: Any = loss_scale_lib.get(self._scale_spec)
    self._scales.current().append(policy)
    tf_checkpoints.track(self, policy, "loss_scale")
    return policy

  @property
  def _loss_scale(self) -> loss_scale_lib.LossScale:
    """The default graph's policy. "dynamic" makes a new one in each graph."""
    policies = self._scales.find()
    if policies:
      return policies[0]
    with control_flow.at_top_level():
      return self._make_policy()

  @property
  def loss_scale(self) -> loss_scale_lib.LossScale:
    """The `LossScale` that this optimizer uses."""
    return self._loss_scale

  @property
  def status(self) -> status_lib.ScaleStatus:
    """A run's `applied`, `skipped` and `loss_scale`. Fetching it trains."""
    latest = self._status.find()
    if not latest:
      raise status_lib.not_built_error("status")
    return latest[0].get()

  def variables(self) -> List[Variable]:
    return super().variables() + tf_optimizers.loss_scale_variables(
      self._loss_scale
    )

  def _traits(self) -> wrapper.Traits:
    return wrapper.Traits(
      scales_loss=True,
      skip_policy=self._loss_scale,
      base_class=MixedPrecisionLossScaleOptimizer,
    )

  def _without_loss_scale(
    self,
  ) -> Tuple[optimizer.Optimizer, Optional[LossScalePolicy]]:
    if type(self) is not MixedPrecisionLossScaleOptimizer:
      return self, None
    return self.inner_optimizer, self._loss_scale

  def _differentiate(
    self, inner: Callable[[Loss], GradsAndVars], loss: Loss
  ) -> GradsAndVars:
    overriding_class = wrapper.find_gradient_override(self.inner_optimizer)
    gradients = scaling.compute_scaled_gradients(
      inner, loss, self._loss_scale, overriding_class
    )
    return list(gradients.unscaled)

  @tf_compat.no_autograph
  def apply_gradients(
    self,
    grads_and_vars: Iterable[MaybeGradAndVar],
    global_step: Optional[Variable] = None,
    name: Optional[str] = None,
    *,
    weight: Optional[Scalar] = None,
    **keywords: object,
  ) -> MaybeOp:
    """Applies unscaled gradients unless the policy says to skip them."""
    replicas.check_replica_context()
    wrapper.check_takes_weight(self.inner_optimizer, weight)
    pairs = gradient_pairs.convert_pairs(grads_and_vars)
    if wrapper.find_accumulator(self.inner_optimizer) is None:
      pairs = [(gradient_ops.cast(g, v.dtype), v) for g, v in pairs]
    metadata = subclassing.find_metadata(
      grads_and_vars, wrapper.MinimizeMetadata
    )
    restoring.allow_absent(tf_optimizers.loss_scale_variables(self._loss_scale))

    def apply(op_name: Optional[str] = None) -> MaybeOp:
      extra = wrapper.with_weight(keywords, weight)
      return wrapper.Wrapper.apply_gradients(
        self, pairs, global_step, op_name, **extra
      )

    loss = None if metadata is None else metadata.loss
    call = _ApplyCall(_zero_if_weightless(pairs, weight), apply, loss)
    if _never_skips(self._loss_scale):
      pairs = subclassing.attach_metadata(pairs, metadata)  # `apply` reads it.
      call.op = apply(name)
    else:
      call = replicas.merge_call(
        lambda calls: self._apply_unless_skipped(calls, name), call
      )
    with control_deps.wait_for([call.op]):
      applied = array_ops.identity(call.applied)
      scale = array_ops.identity(self._loss_scale())
    status = status_lib.ScaleStatus(
      applied, math_ops.logical_not(applied), scale
    )
    self._status.current()[:] = [status_lib.ScopedStatus(status)]
    return call.op

  def _apply_unless_skipped(
    self, calls: Sequence[_ApplyCall], name: Optional[str]
  ) -> _ApplyCall:
    """Updates the policy, and applies on all replicas if the policy agrees.

    Returns:
      The first call, with its `op` and `applied` set.
    """
    scope = name_scopes.current_scope()

    def apply() -> MaybeOp:
      with graph_collections.hide_enclosing_cond(scope):
        return replicas.group(
          replicas.call_for_each_replica(lambda i: calls[i].apply())
        )

    policy = self._loss_scale
    record_drop = wrapper.traits_of(wrapper.find_accumulator(self)).record_drop
    old_scale: Any = None
    if record_drop is not None:
      losses = [call.loss for call in calls]
      old_scale = control_deps.identity_after(losses, policy())
    with control_deps.wait_for([old_scale]):
      scale_update, should_apply = policy.update(
        replicas.call_for_each_replica(lambda i: calls[i].values)
      )
    static_value = smart_cond.smart_constant_value(should_apply)
    result = calls[0]
    result.applied = control_flow.run_if(
      should_apply if static_value is None else bool(static_value),
      apply,
      large=True,
      force_lowering=record_drop is not None,
    )
    updates = [result.applied, scale_update]
    if record_drop is not None:
      # A skip that does not lower the scale may go on forever. The inner
      # AccumulatingOptimizer counts those, and fails after too many in a row.
      with control_deps.wait_for([control_deps.group(updates)]):
        is_skipped = math_ops.logical_not(result.applied)
        is_stuck = is_skipped & (policy() >= old_scale)
      with ops.name_scope("drop"):
        updates.append(
          control_flow.run_if(
            is_stuck, lambda: record_drop(result.pairs), force_lowering=True
          )
        )
    result.op = control_deps.group(updates, name=name or self.get_name())
    graph_collections.add_train_op(result.op)
    return result


def _never_skips(policy: LossScalePolicy) -> bool:
  """Whether the policy has the `update` of a fixed loss scale."""
  fixed_classes = (
    loss_scale_lib.FixedLossScale,
    tf_compat.stock_module("loss_scale").FixedLossScale,
  )
  return any(
    subclassing.inherits_method(policy, cls, "update") for cls in fixed_classes
  )


def _zero_if_weightless(
  pairs: GradsAndVars, weight: Optional[Scalar]
) -> GradsAndVars:
  """Zeroes the gradients at weight 0, where the NaN of 0/0 is no overflow."""
  if weight is None:
    return pairs
  has_weight = math_ops.not_equal(weighting.validate_weight(weight), 0)

  def mask(x: Tensor) -> Tensor:
    return array_ops.where_v2(has_weight, x, array_ops.zeros([], x.dtype))

  return [(gradient_ops.map_values(mask, g), v) for g, v in pairs]
