"""An optimizer that scales the loss, unscales gradients and skips overflows."""

from typing import Any, Callable, List, Optional, Sequence

from tensorflow.python.framework import smart_cond
from tensorflow.python.ops import array_ops, math_ops
from tensorflow.python.training import optimizer

from . import loss_scale as loss_scale_lib
from ._src.base import per_graph, tf_compat
from ._src.distribute import replicas
from ._src.gradients import gradient_ops
from ._src.graph import branching
from ._src.optimizers import nesting as stack
from ._src.optimizers import scaling, wrapper
from ._src.window import micro_batch as intake
from ._src.window import restoring
from ._src.window import status as reports


class _Call:
  """One replica's call of `apply_gradients`, and then its result."""

  def __init__(self, pairs: gradient_ops.Pairs, apply: Callable[[], Any]):
    self.gradients = [gradient for gradient, _ in pairs]
    self.apply = apply
    self.op: Any = None
    self.applied: Any = True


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

  def __init__(self, opt: optimizer.Optimizer, loss_scale: Any) -> None:
    super().__init__(opt)
    if stack.scales_loss(opt):
      raise stack.two_scales_error()
    self._loss_scale: Any = loss_scale_lib.get(loss_scale)
    if self._loss_scale is None:
      raise ValueError("loss_scale cannot be None")
    tf_compat.track(self, self._loss_scale, "loss_scale")
    self._status: per_graph.PerGraph[List[Any]] = per_graph.PerGraph(list)

  @property
  def loss_scale(self) -> loss_scale_lib.LossScale:
    """The policy."""
    return self._loss_scale

  @property
  def status(self) -> reports.ScaleStatus:
    """`applied`, `skipped` and `loss_scale` of a run; fetching it trains."""
    latest = self._status.find()
    if not latest:
      raise reports.not_built_error("status")
    return latest[0].get()

  def variables(self) -> List[Any]:
    return super().variables() + tf_compat.scale_weights(self._loss_scale)

  def _differentiate(
    self, inner: Callable[[Any], gradient_ops.Pairs], loss: Any
  ) -> gradient_ops.Pairs:
    pairs, factor = scaling.differentiate(inner, loss, self._loss_scale)
    return [(scaling.unscale(g, factor), v) for g, v in pairs]

  @tf_compat.no_autograph
  def apply_gradients(
    self,
    grads_and_vars: Any,
    global_step: Any = None,
    name: Optional[str] = None,
    *,
    weight: Any = None,
  ) -> Any:
    """Applies unscaled gradients unless the policy says to skip them."""
    wrapper.check_replica_context()
    self._check_takes_weight(weight)
    pairs = intake.converted(grads_and_vars)
    if stack.accumulator(self._optimizer) is None:
      pairs = [(gradient_ops.cast(g, v.dtype), v) for g, v in pairs]
    restoring.allow_absent(tf_compat.scale_weights(self._loss_scale))

    def apply(op_name: Optional[str] = None) -> Any:
      return wrapper.Wrapper.apply_gradients(
        self, pairs, global_step, op_name, weight=weight
      )

    call = _Call(_counted(pairs, weight), apply)
    if _never_skips(self._loss_scale):
      call.op = apply(name)
    else:
      call = replicas.merge(
        lambda calls: self._apply_if_good(calls, name), call
      )
    with branching.following([call.op]):
      applied = array_ops.identity(call.applied)
      scale = array_ops.identity(self._loss_scale())
    result = reports.ScaleStatus(applied, math_ops.logical_not(applied), scale)
    self._status.current()[:] = [reports.Published(result)]
    return call.op

  def _apply_if_good(self, calls: Sequence[_Call], name: Optional[str]) -> Any:
    scope = branching.name_scope()

    def apply() -> Any:
      with wrapper.as_if_unwrapped(scope):
        return replicas.group(replicas.for_each(lambda i: calls[i].apply()))

    moved, good = self._loss_scale.update(
      replicas.for_each(
        lambda i: [gradient_ops.values(g) for g in calls[i].gradients]
      )
    )
    known = smart_cond.smart_constant_value(good)
    result = calls[0]
    result.applied = branching.when(
      good if known is None else bool(known), apply
    )
    result.op = branching.group(
      [result.applied, moved], name=name or self.get_name()
    )
    wrapper.add_train_op(result.op)
    return result


def _never_skips(policy: Any) -> bool:
  fixed = (
    loss_scale_lib.FixedLossScale,
    tf_compat.stock("loss_scale").FixedLossScale,
  )
  return any(type(policy).update is cls.update for cls in fixed)


def _counted(pairs: gradient_ops.Pairs, weight: Any) -> gradient_ops.Pairs:
  """The pairs for the policy to see: 0/0 at weight 0 is no overflow."""
  if weight is None:
    return pairs
  counts = math_ops.not_equal(intake.checked_weight(weight), 0)

  def mask(x: Any) -> Any:
    return array_ops.where_v2(counts, x, array_ops.zeros([], x.dtype))

  return [(gradient_ops.map_values(mask, g), v) for g, v in pairs]
