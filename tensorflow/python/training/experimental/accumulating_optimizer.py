"""Gradient accumulation: several micro-batches get the update of one batch.

The micro-batches that add up to one update are called a window.
"""

import functools
import inspect
from typing import Callable, Iterable, List, Optional

from tensorflow.python.eager import context
from tensorflow.python.framework import dtypes, ops
from tensorflow.python.ops import math_ops
from tensorflow.python.training import optimizer

from . import loss_scale as loss_scale_lib
from ._src.accumulation import (
  extra_writes,
  graph_state,
  settings,
  user_warnings,
  window,
)
from ._src.accumulation import status as status_lib
from ._src.checkpoint import by_object, format_1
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
from ._src.offloading import host_update
from ._src.optimizers import nesting, scaling, subclassing, wrapper


class AccumulatingOptimizer(by_object.WindowTrackable, wrapper.Wrapper):
  """Sums gradients over `steps` runs of the train op, then updates once.

  Each run takes one micro-batch, and the micro-batches of one update are called
  a window. The update is the large batch's: each micro-batch is weighed by the
  divisor of its loss, which is read from the graph. If a window's gradient is
  not finite, its update is skipped.

  >>> w = tf.Variable(0.0)
  >>> x = tf.placeholder(tf.float32, [None])
  >>> sgd = tf.train.GradientDescentOptimizer(1.0)
  >>> opt = hr.AccumulatingOptimizer(sgd, steps=2)
  >>> train_op = opt.minimize(tf.reduce_mean(w * x))
  >>> with tf.Session() as session:
  ...   session.run(tf.global_variables_initializer())
  ...   for batch in [4.0], [1.0, 1.0, 2.0]:
  ...     print(session.run(opt.status, {x: batch}).applied, session.run(w))
  False 0.0
  True -2.0

  Args:
    opt: The `tf.compat.v1.train.Optimizer` that makes the updates.
    steps: The number of micro-batches in a window, as an int or a scalar
      integer tensor. With None, only `flush` ends a window.
    loss_scale: None, a number, "dynamic" or a `LossScale`.
    transform: A function from (gradient, variable) pairs to such pairs, or a
      list of them. It sees the whole window's unscaled, finite gradient.
    reduction: "mean" divides the summed gradients by the window's total weight.
      "sum" does not divide them. "auto" is "mean", but refuses a loss that is
      summed over the batch.
    exact: Whether to read the gradients' graph, and to refuse what would not
      give the large batch's weights. With False, each micro-batch is taken as
      it is, and counts equally unless it has a `weight`.
    offload: "slots" keeps the inner optimizer's state, and runs its update, on
      the host's CPU. "all" keeps the gradient sums there too. The weights come
      out the same.
    all_reduce: Maps a list of tensors and `IndexedSlices` to their sums over
      all processes. It runs once per window.
    on_update: Builds and returns an op that runs after each applied update.
    max_consecutive_skips: The run fails at this many skipped windows in a row.
      None means no limit.
    name: The prefix of this optimizer's variables in checkpoints.
  """

  def __init__(
    self,
    opt: optimizer.Optimizer,
    steps: settings.Steps,
    *,
    loss_scale: Optional[LossScaleSpec] = None,
    transform: settings.Transforms = None,
    reduction: str = "auto",
    exact: bool = True,
    offload: Optional[str] = None,
    all_reduce: Optional[all_reduce_lib.AllReduceFn] = None,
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
      exact=exact,
      offload=offload,
      all_reduce=all_reduce,
      on_update=on_update,
      max_consecutive_skips=max_consecutive_skips,
      name=name,
    )
    super().__init__(opt, self._settings.name)
    self._scale_spec = inner_scale if loss_scale is None else loss_scale
    # "dynamic" stays a string, so that each graph gets a scale of its own.
    if not (isinstance(loss_scale, str) and loss_scale == "dynamic"):
      self._scale_spec = loss_scale_lib.get(self._scale_spec)
    self._states = graph_state.GraphStates()

  @property
  def status(self) -> status_lib.Status:
    """The result of a training run, as a named tuple. Fetching it trains.

    It has `applied`, `skipped`, the four `counters` after the run, and then the
    `weight` and the `gradient_norm` of the window that the run closed, if any.
    """
    return self._states.require_train_op("status").status.get()

  @property
  def counters(self) -> status_lib.Counters:
    """The progress of training, as a named tuple. Fetching it does not train.

    It has `micro_step`, `updates`, `skipped_updates` and `loss_scale`.
    """
    run = self._states.require_train_op("counters").run
    if run.counters is None or ops.get_default_graph().building_function:
      return run.window.counters()
    return run.counters

  def variables(self) -> List[Variable]:
    """Returns the variables of the inner optimizer, window and loss scale."""
    state = self._states.current()
    variables = super().variables()
    if state.train_op is not None:
      variables += state.train_op.run.window.variables()
    if state.loss_scale is not None:
      variables += tf_optimizers.loss_scale_variables(state.loss_scale)
    return variables

  @tf_compat.no_autograph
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
      weight: The number of items that the loss is the mean of, as a scalar of
        at least 0. By default it is read from the graph. Eager code has no
        graph, so there micro-batches count equally.
      **keywords: Passed to the inner optimizer's `apply_gradients`.

    Returns:
      The train op, to be run once per micro-batch.

    Raises:
      ValueError: If the gradients are seen not to accumulate exactly.
    """
    replicas.check_replica_context()
    state = self._states.current()
    scaled, state.last_gradients = state.last_gradients, None
    self._check_can_accumulate(state)
    from_minimize = subclassing.find_metadata(
      grads_and_vars, wrapper.MinimizeMetadata
    )
    pairs = gradient_pairs.convert_pairs(grads_and_vars)
    if keywords:
      # Check them now. Eagerly, the update may be many calls away.
      inspect.signature(self.inner_optimizer.apply_gradients).bind(
        pairs, **keywords
      )
    state.apply_kwargs = keywords
    if self._settings.accumulates and global_step is None:
      user_warnings.warn_if_global_step_missing()
    scale = None
    if (
      from_minimize is not None and scaled is not None and scaled.matches(pairs)
    ):
      # Nobody can feed these gradients, so the window may take their scaled
      # form, and unscale in the pass that adds.
      pairs, scale = scaled.scaled, scaled.factor
    if weight is not None:
      scale = _include_loss_divisor(scale, state.loss_divisor)
    chosen_weight = state.weigher.choose_weight(
      self._settings, gradient_pairs.drop_missing(pairs), weight
    )
    registry = self._states.statistics.current()
    statistics = registry.collect(pairs)
    if self._settings.offload and tf_graphs.outermost_graph() is None:
      # A restore, or the bare optimizer, may have made slots at any time.
      host_update.move_state(
        self.inner_optimizer.variables(), [v for _, v in pairs]
      )
    run = self._get_window(state).add(
      pairs,
      weight=chosen_weight,
      scale=scale,
      loss=None if from_minimize is None else from_minimize.loss,
      statistics=statistics,
      global_step=global_step,
      static_size=state.weigher.static_size,
      name=name,
    )
    registry.freeze(statistics)
    may_be_dropped = (
      context.executing_eagerly() and nesting.under_scale_optimizer()
    )
    state.window = run.window
    state.train_op = graph_state.TrainOp(run, may_be_dropped)
    return run.op

  @tf_compat.no_autograph
  def flush(self) -> MaybeOp:
    """Returns an op that ends the open window early, and updates by it.

    The op does nothing if the window is empty. Run it by itself, or under a
    control dependency on the train op.
    """
    return self._states.require_train_op("flush").flush()

  def _traits(self) -> wrapper.Traits:
    return wrapper.Traits(
      graph_states=self._states,
      scales_loss=self._scale_spec is not None,
      accumulates=self._settings.accumulates,
      record_drop=self._record_drop,
      base_class=AccumulatingOptimizer,
    )

  def _with_loss_scale(self, loss_scale: LossScaleSpec) -> wrapper.Wrapper:
    if self._scale_spec is not None:
      raise nesting.two_scales_error()
    options = self._settings._asdict()
    steps = options.pop("steps")
    replacement = type(self)(
      self.inner_optimizer, steps, loss_scale=loss_scale, **options
    )
    # Layers may have been given this optimizer, and offer it their statistics.
    replacement._states.statistics = self._states.statistics
    return replacement

  def _differentiate(
    self, inner: Callable[[Loss], GradsAndVars], loss: Loss
  ) -> GradsAndVars:
    self._check_callers()
    state = self._states.current()
    self._states.statistics.current().note_loss(loss)
    policy = self._get_loss_scale(state)
    if policy is None:
      pairs = inner(loss)
    else:
      override = wrapper.find_gradient_override(self.inner_optimizer)
      scaled = scaling.compute_scaled_gradients(inner, loss, policy, override)
      pairs = list(scaled.unscaled)
      state.last_gradients = None if context.executing_eagerly() else scaled
    state.loss_divisor = tf_graphs.estimator_loss_divisor()
    return pairs

  def _get_window(self, state: graph_state.GraphState) -> window.Window:
    if state.window is None or not state.window.built:
      apply_fn = functools.partial(_apply_update, self.inner_optimizer, state)
      state.window = window.Window(
        self._settings, apply_fn, state.loss_scale, self
      )
    return state.window

  def _record_drop(self, pairs: GradsAndVars) -> MaybeOp:
    return self._get_window(self._states.current()).record_drop(pairs)

  def _get_loss_scale(
    self, state: graph_state.GraphState
  ) -> Optional[LossScalePolicy]:
    """Returns the graph's loss scale, and creates it on first use."""
    if state.loss_scale is None and self._scale_spec is not None:
      with control_flow.at_top_level():
        policy = loss_scale_lib.get(self._scale_spec)
      for variable in tf_optimizers.loss_scale_variables(policy):
        if not tf_variables.belongs_to(variable, tf_graphs.outermost_graph()):
          raise ValueError(
            "`loss_scale` has its variables in another graph. Make it in this "
            'one, or pass "dynamic", which serves any graph.'
          )
      tf_checkpoints.track(self, policy, format_1.LOSS_SCALE_CHILD)
      state.loss_scale = policy
    return state.loss_scale

  def _check_callers(self) -> None:
    """Refuses optimizers that wrap this one and cannot work with a window."""
    for caller in nesting.running_optimizers():
      nesting.check_beside_window(caller)
      if self._settings.checks_exactness:
        extra_writes.check_wrapper(caller)
    if self._scale_spec is not None and nesting.under_scale_optimizer():
      raise nesting.two_scales_error()

  def _check_can_accumulate(self, state: graph_state.GraphState) -> None:
    self._check_callers()
    if state.train_op is not None and tf_graphs.in_session_graph():
      raise ValueError(
        "This optimizer already has a train op in this graph, and a second "
        "would share its window. Make a second AccumulatingOptimizer."
      )
    if self._scale_spec is not None and state.loss_scale is None:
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


def _apply_update(
  opt: optimizer.Optimizer,
  state: graph_state.GraphState,
  pairs: List[GradAndVar],
  global_step: Optional[Variable],
) -> MaybeOp:
  return opt.apply_gradients(
    pairs, global_step=global_step, **state.apply_kwargs
  )


def _include_loss_divisor(
  scale: Optional[Tensor], divisor: Optional[int]
) -> Optional[Tensor]:
  """Folds Estimator's division by the replica count into the loss scale."""
  if divisor is None and tf_graphs.estimator_loss_divisor() > 1:
    raise ValueError(
      "Under Estimator, another optimizer's `compute_gradients` has divided a "
      "loss by the replica count. With `weight` that division must be "
      "undone, and it is not known whether it affected these gradients. Get "
      "them from this optimizer's `compute_gradients`."
    )
  if divisor in (None, 1):
    return scale
  return math_ops.cast(1 if scale is None else scale, dtypes.float64) / divisor
