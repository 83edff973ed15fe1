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
from ._src.accumulation import user_warnings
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


class _Call:
  """One replica's call of `apply_gradients`, and then its result."""

  def __init__(
    self, pairs: GradsAndVars, apply: Callable[[], MaybeOp], loss: MaybeOp
  ):
    self.pairs = pairs
    self.loss = loss
    self.values = [
      None if g is None else gradient_ops.values(g) for g, _ in pairs
    ]
    self.apply = apply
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
      raise ValueError("loss_scale cannot be None")
    self._scale_spec = loss_scale
    self._scales: per_graph.PerGraph[List[Any]] = per_graph.PerGraph(list)
    self._new_scale()
    self._status: per_graph.PerGraph[
      List[status_lib.Published[status_lib.ScaleStatus]]
    ] = per_graph.PerGraph(list)

  def _new_scale(self) -> loss_scale_lib.LossScale:
    policy: Any = loss_scale_lib.get(self._scale_spec)
    self._scales.current().append(policy)
    tf_checkpoints.track(self, policy, "loss_scale")
    return policy

  @property
  def _loss_scale(self) -> loss_scale_lib.LossScale:
    """Given as "dynamic", it is made anew in each graph."""
    found = self._scales.find()
    if found:
      return found[0]
    with control_flow.at_top_level():
      return self._new_scale()

  @property
  def loss_scale(self) -> loss_scale_lib.LossScale:
    """The policy."""
    return self._loss_scale

  @property
  def status(self) -> status_lib.ScaleStatus:
    """`applied`, `skipped` and `loss_scale` of a run; fetching it trains."""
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
      skips_by=self._loss_scale,
      applies_as=MixedPrecisionLossScaleOptimizer,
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
    foreign = wrapper.find_gradient_override(self.inner_optimizer)
    found = scaling.compute_scaled_gradients(
      inner, loss, self._loss_scale, foreign
    )
    return list(found.unscaled)

  @tf_compat.no_autograph
  @wrapper.warn_on_none_weight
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
    elif wrapper.accumulates(self):
      user_warnings.warn_if_gradients_clipped(gradient for gradient, _ in pairs)
    own = subclassing.find_metadata(grads_and_vars, wrapper.MinimizeMetadata)
    restoring.allow_absent(tf_optimizers.loss_scale_variables(self._loss_scale))

    def apply(op_name: Optional[str] = None) -> MaybeOp:
      extra = wrapper.with_weight(keywords, weight)
      return wrapper.Wrapper.apply_gradients(
        self, pairs, global_step, op_name, **extra
      )

    call = _Call(_counted(pairs, weight), apply, own and own.loss)
    if _never_skips(self._loss_scale):
      pairs = subclassing.attach_metadata(pairs, own)
      call.op = apply(name)
    else:
      call = replicas.merge_call(
        lambda calls: self._apply_if_good(calls, name), call
      )
    with control_deps.wait_for([call.op]):
      applied = array_ops.identity(call.applied)
      scale = array_ops.identity(self._loss_scale())
    result = status_lib.ScaleStatus(
      applied, math_ops.logical_not(applied), scale
    )
    self._status.current()[:] = [status_lib.Published(result)]
    return call.op

  def _apply_if_good(
    self, calls: Sequence[_Call], name: Optional[str]
  ) -> _Call:
    scope = name_scopes.current_scope()

    def apply() -> MaybeOp:
      with graph_collections.hide_enclosing_cond(scope):
        return replicas.group(
          replicas.call_for_each_replica(lambda i: calls[i].apply())
        )

    policy = self._loss_scale
    record_drop = wrapper.traits_of(wrapper.find_accumulator(self)).record_drop
    before: Any = record_drop and control_deps.identity_after(
      [c.loss for c in calls], policy()
    )
    with control_deps.wait_for([before]):
      moved, good = policy.update(
        replicas.call_for_each_replica(lambda i: calls[i].values)
      )
    known = smart_cond.smart_constant_value(good)
    result = calls[0]
    result.applied = control_flow.run_if(
      good if known is None else bool(known),
      apply,
      large=True,
      asserts=record_drop is not None,
    )
    done = [result.applied, moved]
    if record_drop is not None:
      with control_deps.wait_for([control_deps.group(done)]):
        is_stuck = math_ops.logical_not(result.applied) & (policy() >= before)
      with ops.name_scope("drop"):
        done.append(
          control_flow.run_if(
            is_stuck, lambda: record_drop(result.pairs), asserts=True
          )
        )
    result.op = control_deps.group(done, name=name or self.get_name())
    graph_collections.add_train_op(result.op)
    return result


def _never_skips(policy: LossScalePolicy) -> bool:
  fixed = (
    loss_scale_lib.FixedLossScale,
    tf_compat.stock_module("loss_scale").FixedLossScale,
  )
  return any(
    subclassing.inherits_method(policy, cls, "update") for cls in fixed
  )


def _counted(pairs: GradsAndVars, weight: Optional[Scalar]) -> GradsAndVars:
  """The pairs for the policy to see: 0/0 at weight 0 is no overflow."""
  if weight is None:
    return pairs
  counts = math_ops.not_equal(weighting.validate_weight(weight), 0)

  def mask(x: Tensor) -> Tensor:
    return array_ops.where_v2(counts, x, array_ops.zeros([], x.dtype))

  return [(gradient_ops.map_values(mask, g), v) for g, v in pairs]
