"""An optimizer that gives several micro-batches the update of one batch."""

import functools
import inspect
from typing import Callable, Iterable, List, Optional

from tensorflow.python.eager import context
from tensorflow.python.framework import dtypes, ops
from tensorflow.python.ops import math_ops
from tensorflow.python.training import optimizer

from . import loss_scale as loss_scale_lib
from ._src.accumulation import graph_state, settings, user_warnings, window
from ._src.accumulation import status as status_lib
from ._src.checkpoint import trackable
from ._src.compat import (
  tf_checkpoints,
  tf_compat,
  tf_graphs,
  tf_optimizers,
  tf_variables,
)
from ._src.compat.type_aliases import (
  GradAndVar,
  GradsAndVars,
  Loss,
  LossScalePolicy,
  LossScaleSpec,
  MaybeGradAndVar,
  MaybeOp,
  MaybeOps,
  Operation,
  Scalar,
  Tensor,
  Variable,
)
from ._src.distribute import all_reduce as all_reduce_lib
from ._src.distribute import replicas
from ._src.gradients import gradient_pairs
from ._src.graph import control_flow
from ._src.optimizers import nesting, scaling, subclassing, wrapper


class AccumulatingOptimizer(trackable.WindowTrackable, wrapper.Wrapper):
  """Sums gradients over `steps` runs of the train op, then updates once.

  >>> w = tf.Variable(0.0)
  >>> x = tf.placeholder(tf.float32, [None])
  >>> sgd = tf.train.GradientDescentOptimizer(1.0)
  >>> opt = hr.AccumulatingOptimizer(sgd, steps=2)
  >>> train_op = opt.minimize(tf.reduce_mean(w * x), weight=tf.size(x))
  >>> with tf.Session() as session:
  ...   session.run(tf.global_variables_initializer())
  ...   for batch in [4.0], [1.0, 1.0, 2.0]:
  ...     print(session.run(opt.status, {x: batch}).applied, session.run(w))
  False 0.0
  True -2.0

  Args:
    opt: The `tf.compat.v1.train.Optimizer` that makes the updates.
    steps: Micro-batches per window: an int, or a scalar integer tensor. With
      None, only `flush` ends a window.
    loss_scale: None, a number, "dynamic" or a `LossScale`.
    transform: A function from (gradient, variable) pairs to such pairs, or a
      list of them. It sees the whole window's unscaled, finite gradient.
    reduction: "mean", or "sum" to divide by nothing.
    all_reduce: Maps a list of tensors and `IndexedSlices` to their sums over
      all processes. It runs once per window.
    on_update: Builds and returns an op that runs after each applied update.
    max_consecutive_skips: The run fails at this many skipped windows in a row.
      None is no limit.
    name: The prefix of this optimizer's variables in checkpoints.
  """

  def __init__(
    self,
    opt: optimizer.Optimizer,
    steps: settings.Steps,
    *,
    loss_scale: Optional[LossScaleSpec] = None,
    transform: settings.Transforms = None,
    reduction: str = "mean",
    all_reduce: Optional[all_reduce_lib.Function] = None,
    on_update: Optional[Callable[[], MaybeOps]] = None,
    max_consecutive_skips: Optional[int] = 100,
    name: Optional[str] = None,
  ) -> None:
    wrapper.check_optimizer(opt)
    opt, inner_scale = wrapper.without_loss_scale(opt)
    nesting.check_inside_window(opt)
    if inner_scale is not None and loss_scale is not None:
      raise nesting.two_scales_error()
    self._settings = settings.make_settings(
      steps,
      transform=transform,
      reduction=reduction,
      all_reduce=all_reduce,
      on_update=on_update,
      max_consecutive_skips=max_consecutive_skips,
      name=name,
    )
    super().__init__(opt, self._settings.name)
    self._scale_spec = inner_scale if loss_scale is None else loss_scale
    if not (isinstance(loss_scale, str) and loss_scale == "dynamic"):
      self._scale_spec = loss_scale_lib.get(self._scale_spec)
    self._uses = graph_state.GraphStates()

  @property
  def status(self) -> status_lib.Status:
    """`applied`, `skipped` and the counters after a run. Fetching it trains."""
    return self._uses.built("status").status.get()

  @property
  def counters(self) -> status_lib.Counters:
    """`micro_step`, `updates`, `skipped_updates`, `loss_scale`; only reads."""
    run = self._uses.built("counters").run
    if run.counters is None or ops.get_default_graph().building_function:
      return run.window.counters()
    return run.counters

  def variables(self) -> List[Variable]:
    """The inner optimizer's variables, the window's and the loss scale's."""
    use = self._uses.current()
    found = super().variables()
    if use.train_op is not None:
      found += use.train_op.run.window.variables()
    if use.loss_scale is not None:
      found += tf_optimizers.loss_scale_variables(use.loss_scale)
    return found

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
  ) -> Operation:
    """Adds a micro-batch to the window, and updates if the window is full.

    Args:
      grads_and_vars: (unscaled gradient, variable) pairs.
      global_step: A variable that rises by 1 with each applied update.
      name: The name of the returned op.
      weight: How many items the loss is the mean of; a scalar of at least 0.
      **keywords: For the inner optimizer's `apply_gradients`.

    Returns:
      The train op, to be run once per micro-batch.
    """
    replicas.check_replica_context()
    use = self._uses.current()
    scaled, use.scaled = use.scaled, None
    self._check_can_accumulate(use)
    own = subclassing.find_metadata(grads_and_vars, wrapper.MinimizeMetadata)
    pairs, scale = gradient_pairs.convert_pairs(grads_and_vars), None
    if keywords:  # Eagerly, the update may be many calls away.
      inspect.signature(self.inner_optimizer.apply_gradients).bind(
        pairs, **keywords
      )
    use.keywords = keywords
    if self._settings.accumulates:
      user_warnings.warn_if_gradients_clipped(gradient for gradient, _ in pairs)
      for caller in nesting.running_optimizers():
        user_warnings.warn_if_wrapper_averages(caller)
      if global_step is None:
        user_warnings.warn_if_global_step_missing()
    if own is not None and scaled is not None and scaled.gave(pairs):
      # Nobody can feed these gradients, so the window may take their scaled
      # form, and unscale in the pass that adds.
      pairs, scale = scaled.scaled, scaled.factor
    if weight is not None:
      scale = _with_loss_divisor(scale, use.loss_divisor)
    registry = self._uses.statistics.current()
    statistics = registry.behind(pairs)
    run = self._window(use).add(
      pairs,
      weight=weight,
      scale=scale,
      loss=None if own is None else own.loss,
      statistics=statistics,
      global_step=global_step,
      name=name,
    )
    registry.freeze(statistics)
    may_drop = context.executing_eagerly() and nesting.under_scale_optimizer()
    use.window, use.train_op = run.window, graph_state.TrainOp(run, may_drop)
    return run.op

  @tf_compat.no_autograph
  def flush(self) -> MaybeOp:
    """An op that updates by a short window, and does nothing to an empty one.

    Run it by itself, or under a control dependency on the train op.
    """
    return self._uses.built("flush").flush()

  def _traits(self) -> wrapper.Traits:
    return wrapper.Traits(
      windows=self._uses,
      scales_loss=self._scale_spec is not None,
      accumulates=self._settings.accumulates,
      record_drop=self._record_drop,
      applies_as=AccumulatingOptimizer,
      policy=lambda: self._policy(self._uses.current()),
    )

  def _with_loss_scale(self, loss_scale: LossScaleSpec) -> wrapper.Wrapper:
    if self._scale_spec is not None:
      raise nesting.two_scales_error()
    options = self._settings._asdict()
    steps = options.pop("steps")
    scaled = type(self)(
      self.inner_optimizer, steps, loss_scale=loss_scale, **options
    )
    # Layers may hold this optimizer.
    scaled._uses.statistics = self._uses.statistics
    return scaled

  def _differentiate(
    self, inner: Callable[[Loss], GradsAndVars], loss: Loss
  ) -> GradsAndVars:
    self._check_callers()
    use = self._uses.current()
    self._uses.statistics.current().note_loss(loss)
    policy = self._policy(use)
    if policy is None:
      pairs = inner(loss)
    else:
      foreign = wrapper.find_gradient_override(self.inner_optimizer)
      scaled = scaling.compute_scaled_gradients(inner, loss, policy, foreign)
      pairs = list(scaled.unscaled)
      use.scaled = None if context.executing_eagerly() else scaled
    use.loss_divisor = tf_graphs.estimator_loss_divisor()
    return pairs

  def _window(self, use: graph_state.GraphState) -> window.Window:
    if use.window is None or not use.window.built:
      apply = functools.partial(_apply, self.inner_optimizer, use)
      use.window = window.Window(self._settings, apply, use.loss_scale, self)
    return use.window

  def _record_drop(self, pairs: GradsAndVars) -> MaybeOp:
    return self._window(self._uses.current()).record_drop(pairs)

  def _policy(self, use: graph_state.GraphState) -> Optional[LossScalePolicy]:
    """This graph's loss scale, made on first use."""
    if use.loss_scale is None and self._scale_spec is not None:
      with control_flow.at_top_level():
        policy = loss_scale_lib.get(self._scale_spec)
      for variable in tf_optimizers.loss_scale_variables(policy):
        if not tf_variables.belongs_to(variable, tf_graphs.outermost_graph()):
          raise ValueError(
            "`loss_scale` has its variables in another graph. Make it in this "
            'one, or pass "dynamic", which serves any graph.'
          )
      tf_checkpoints.track(self, policy, "loss_scale")
      use.loss_scale = policy
    return use.loss_scale

  def _check_callers(self) -> None:
    for caller in nesting.running_optimizers():
      nesting.check_beside_window(caller)
    if self._scale_spec is not None and nesting.under_scale_optimizer():
      raise nesting.two_scales_error()

  def _check_can_accumulate(self, use: graph_state.GraphState) -> None:
    self._check_callers()
    if use.train_op is not None and tf_graphs.in_session_graph():
      raise ValueError(
        "This optimizer already has a train op in this graph, and a second "
        "would share its window. Make a second AccumulatingOptimizer."
      )
    if self._scale_spec is not None and use.loss_scale is None:
      raise ValueError(
        "With `loss_scale`, gradients must come from this optimizer's "
        "`compute_gradients`, which scales the loss; these were never scaled. "
        "Call it in place of `tf.gradients`."
      )
    if self._settings.all_reduce and nesting.under_scale_optimizer():
      raise ValueError(
        "A loss-scale optimizer outside drops micro-batches in one process "
        "alone, so `all_reduce` would fall out of step. Pass `loss_scale=`."
      )


def _apply(
  opt: optimizer.Optimizer,
  use: graph_state.GraphState,
  pairs: List[GradAndVar],
  global_step: Optional[Variable],
) -> MaybeOp:
  return opt.apply_gradients(pairs, global_step=global_step, **use.keywords)


def _with_loss_divisor(
  scale: Optional[Tensor], divisor: Optional[int]
) -> Optional[Tensor]:
  """Adds Estimator's division by the replica count to what must be undone."""
  if divisor is None and tf_graphs.estimator_loss_divisor() > 1:
    raise ValueError(
      "Under Estimator another optimizer's `compute_gradients` has divided a "
      "loss by the replica count, and `weight` must know if these gradients "
      "were. Get them from this optimizer's `compute_gradients`."
    )
  if divisor in (None, 1):
    return scale
  return math_ops.cast(1 if scale is None else scale, dtypes.float64) / divisor
