"""An optimizer that gives several micro-batches the update of one batch."""

from typing import Any, Callable, Dict, List, Optional, Sequence, Tuple

from tensorflow.python.eager import context
from tensorflow.python.framework import dtypes, ops
from tensorflow.python.ops import math_ops
from tensorflow.python.training import optimizer

from . import loss_scale as loss_scale_lib
from ._src.base import arguments, per_graph, tf_compat
from ._src.distribute import replicas
from ._src.gradients import gradient_ops
from ._src.graph import branching
from ._src.optimizers import nesting as stack
from ._src.optimizers import scaling, wrapper
from ._src.window import global_step as step_count
from ._src.window import layer_statistics as tallies
from ._src.window import micro_batch as intake
from ._src.window import state, window
from ._src.window import status as reports


class _Use:
  """What one optimizer has built in one graph."""

  def __init__(self) -> None:
    self.graph = tf_compat.outer_graph()
    self.loss_scale: Any = None
    # Set by `compute_gradients`: what Estimator divided the loss by.
    self.loss_divisor: Optional[int] = None
    # Its last results, each with its scaled form and that form's factor.
    self.scaled: Dict[int, Tuple[Any, Any, Any]] = {}
    self.window: Any = None
    self.outcome: Any = None
    self.flush_op: Any = None
    self.status: Any = None
    self.counters: Any = None


class _Run:
  """The train op and its reports, for all replicas."""

  def __init__(self, source: window.Window, outcome: Any, name: Any) -> None:
    self.window = source
    self.outcome = outcome
    self.op = branching.group(outcome, name or source.state.prefix + "/train")
    wrapper.add_train_op(self.op)
    with branching.following([outcome]):
      self.status = reports.Status(
        outcome[0], outcome[1], *source.ledger.read()
      )
    self.counters = None
    if tf_compat.outer_graph() is not None:
      with ops.init_scope():
        self.counters = source.ledger.read()


class AccumulatingOptimizer(wrapper.Wrapper):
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
    steps: Micro-batches per window: an int, or a scalar integer tensor.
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
    steps: Any,
    *,
    loss_scale: Any = None,
    transform: Any = None,
    reduction: str = "mean",
    all_reduce: Optional[Callable[[List[Any]], Any]] = None,
    on_update: Optional[Callable[[], Any]] = None,
    max_consecutive_skips: Optional[int] = 100,
    name: Optional[str] = None,
  ) -> None:
    wrapper.check_optimizer(opt)
    opt, inner_scale = _take_scale(opt)
    stack.check_inside_window(opt)
    if inner_scale is not None and loss_scale is not None:
      raise stack.two_scales_error()
    super().__init__(opt, arguments.scope_name(name) or "AccumulatingOptimizer")
    if max_consecutive_skips is not None:
      max_consecutive_skips = arguments.positive_int(
        "max_consecutive_skips", max_consecutive_skips, " or None"
      )
    transforms = (
      transform if isinstance(transform, (list, tuple)) else [transform]
    )
    self._settings = window.Settings(
      optimizer=opt,
      steps=intake.checked_steps(steps),
      transforms=[
        arguments.function("transform", t) for t in transforms if t is not None
      ],
      reduction=arguments.choice("reduction", reduction, "mean", "sum"),
      all_reduce=arguments.function("all_reduce", all_reduce),
      on_update=arguments.function("on_update", on_update),
      max_consecutive_skips=max_consecutive_skips,
      name=self.get_name(),
    )
    self._scale_spec = inner_scale if loss_scale is None else loss_scale
    if not (isinstance(loss_scale, str) and loss_scale == "dynamic"):
      self._scale_spec = loss_scale_lib.get(self._scale_spec)
    self._has_loss_scale = self._scale_spec is not None
    self._uses = per_graph.PerGraph(_Use)
    self._registries = per_graph.PerGraph(tallies.Registry)

  def _with_loss_scale(self, loss_scale: Any) -> "AccumulatingOptimizer":
    """A fresh optimizer with this one's arguments and `loss_scale`."""
    if self._has_loss_scale:
      raise stack.two_scales_error()
    settings = self._settings
    scaled = type(self)(
      settings.optimizer,
      settings.steps,
      loss_scale=loss_scale,
      transform=settings.transforms,
      reduction=settings.reduction,
      all_reduce=settings.all_reduce,
      on_update=settings.on_update,
      max_consecutive_skips=settings.max_consecutive_skips,
      name=settings.name,
    )
    scaled._registries = self._registries  # Layers may hold this optimizer.
    return scaled

  @property
  def status(self) -> reports.Status:
    """`applied`, `skipped` and the counters after a run. Fetching it trains."""
    return self._built("status").status.get()

  @property
  def counters(self) -> reports.Counters:
    """`micro_step`, `updates`, `skipped_updates`, `loss_scale`; only reads."""
    use = self._built("counters")
    if use.graph is None or ops.get_default_graph().building_function:
      return use.window.ledger.read()
    return use.counters

  def variables(self) -> List[Any]:
    """The inner optimizer's variables, the window's and the loss scale's."""
    use = self._uses.current()
    found = super().variables() + (use.window.state.made if use.window else [])
    if use.loss_scale is not None:
      found += tf_compat.scale_weights(use.loss_scale)
    return found

  def _differentiate(
    self, inner: Callable[[Any], gradient_ops.Pairs], loss: Any
  ) -> gradient_ops.Pairs:
    self._check_callers()
    use = self._uses.current()
    self._tallies().note_loss(loss)
    if self._has_loss_scale:
      scaled, factor = scaling.differentiate(inner, loss, self._loss_scale())
      pairs = [(scaling.unscale(g, factor), v) for g, v in scaled]
      if not context.executing_eagerly():
        use.scaled = {
          id(g): (g, raw, factor) for (g, _), (raw, _) in zip(pairs, scaled)
        }
    else:
      pairs = inner(loss)
    use.loss_divisor = tf_compat.estimator_loss_divisor()
    return pairs

  def _apply_own(
    self, loss: Any, pairs: Any, global_step: Any, name: Any, weight: Any
  ) -> Any:
    if type(self).apply_gradients is not AccumulatingOptimizer.apply_gradients:
      return super()._apply_own(loss, pairs, global_step, name, weight)
    # Nobody can feed or change these gradients, so the window may take their
    # scaled form, and unscale in the pass that adds.
    scaled, factor = self._uses.current().scaled, None
    if pairs and all(id(g) in scaled for g, _ in pairs):
      factor = scaled[id(pairs[0][0])][2]
      pairs = [(scaled[id(g)][1], v) for g, v in pairs]
    loss = loss if isinstance(loss, tf_compat.Tensor) else None
    return self._accumulate(pairs, global_step, name, weight, factor, loss)

  @tf_compat.no_autograph
  def apply_gradients(
    self,
    grads_and_vars: Any,
    global_step: Any = None,
    name: Optional[str] = None,
    *,
    weight: Any = None,
  ) -> Any:
    """Adds a micro-batch to the window, and closes the window if it is full.

    Args:
      grads_and_vars: (unscaled gradient, variable) pairs.
      global_step: A variable that rises by 1 with each applied update.
      name: The name of the returned op.
      weight: How many items the loss is the mean of; a scalar of at least 0.

    Returns:
      The train op, to be run once per micro-batch.
    """
    return self._accumulate(grads_and_vars, global_step, name, weight)

  def _accumulate(
    self,
    pairs: Any,
    global_step: Any,
    name: Any,
    weight: Any,
    scale: Any = None,
    loss: Any = None,
  ) -> Any:
    wrapper.check_replica_context()
    use = self._uses.current()
    use.scaled = {}
    self._check_can_accumulate(use)
    step_count.check(global_step)
    pairs = intake.converted(pairs)
    weight = intake.checked_weight(weight)
    if weight is not None:
      scale = _with_loss_divisor(scale, use.loss_divisor)
    batch = intake.MicroBatch(
      pairs, weight, scale, self._tallies().behind(pairs), loss
    )

    def merged(batches: Sequence[intake.MicroBatch]) -> _Run:
      target = use.window
      if target is None:
        target = window.Window(self._settings, use.loss_scale, batches[0])
        tf_compat.track(self, target.state, "window")
      return _Run(target, target.step(batches, global_step), name)

    # Estimator has one optimizer per replica and merges on the first alone.
    run = replicas.merge(merged, batch)
    use.window = run.window
    use.counters = run.counters
    use.outcome = run.outcome
    self._tallies().close(batch.tallies)
    may_be_dropped = context.executing_eagerly() and _under_scale_optimizer()
    use.status = reports.Published(run.status, may_be_dropped)
    return run.op

  @tf_compat.no_autograph
  def flush(self) -> Any:
    """An op that closes a short window, and does nothing to an empty one.

    Run it by itself, or under a control dependency on the train op.
    """
    use = self._built("flush")
    if use.graph is None or ops.get_default_graph().building_function:
      return use.window.flush()
    if not use.graph.finalized:
      with use.graph.as_default():
        if not branching.is_unconditional():
          return use.window.flush()
        use.flush_op = use.flush_op or use.window.flush()
    if use.flush_op is None:
      raise RuntimeError(
        "The graph is finalized. Call `flush()` before the session is made, "
        "and run that op when the input ends."
      )
    return use.flush_op

  def _tallies(self) -> tallies.Registry:
    """Where a layer adds statistics that follow this graph's window."""
    return self._registries.current()

  def _training_op(self) -> ops.Operation:
    """An op that every run which trains has to execute."""
    return self._built("StatusHook").outcome.op

  def _built(self, what: str) -> _Use:
    use = self._uses.find()
    if use is None or use.window is None:
      raise reports.not_built_error(what)
    return use

  def _loss_scale(self) -> Any:
    """This graph's policy."""
    use = self._uses.current()
    if use.loss_scale is None:
      with state.at_top_level():
        policy = loss_scale_lib.get(self._scale_spec)
      for variable in tf_compat.scale_weights(policy):
        if not tf_compat.belongs_to(variable, use.graph):
          raise ValueError(
            "`loss_scale` has its variables in another graph. Make it in this "
            'one, or pass "dynamic", which serves any graph.'
          )
      tf_compat.track(self, policy, "loss_scale")
      use.loss_scale = policy
    return use.loss_scale

  def _check_callers(self) -> None:
    for caller in stack.callers():
      stack.check_beside_window(caller)
    if self._has_loss_scale and _under_scale_optimizer():
      raise stack.two_scales_error()

  def _check_can_accumulate(self, use: _Use) -> None:
    replicas.check_strategy()
    self._check_callers()
    if use.window is not None and tf_compat.in_session_graph():
      raise ValueError(
        "This optimizer already has a train op in this graph, and a second "
        "would share its window. Make a second AccumulatingOptimizer."
      )
    if self._has_loss_scale and use.loss_scale is None:
      raise ValueError(
        "With `loss_scale`, gradients must come from this optimizer's "
        "`compute_gradients`, which scales the loss; these were never scaled. "
        "Call it in place of `tf.gradients`."
      )
    if self._settings.all_reduce and _under_scale_optimizer():
      raise ValueError(
        "A loss-scale optimizer outside drops micro-batches in one process "
        "alone, so `all_reduce` would fall out of step. Pass `loss_scale=`."
      )


def _under_scale_optimizer() -> bool:
  return any(map(stack.is_scale_optimizer, stack.callers()))


def _with_loss_divisor(scale: Any, divisor: Optional[int]) -> Any:
  """Adds Estimator's division by the replica count to what must be undone."""
  if divisor is None and tf_compat.estimator_loss_divisor() > 1:
    raise ValueError(
      "Under Estimator another optimizer's `compute_gradients` has divided a "
      "loss by the replica count, and `weight` must know if these gradients "
      "were. Get them from this optimizer's `compute_gradients`."
    )
  if divisor in (None, 1):
    return scale
  return math_ops.cast(1 if scale is None else scale, dtypes.float64) / divisor


def _take_scale(opt: optimizer.Optimizer) -> Tuple[optimizer.Optimizer, Any]:
  """Returns the stack `opt` without its loss-scale optimizer, and the scale."""
  if type(opt).__name__ == stack.LOSS_SCALE_OPTIMIZER:
    return tf_compat.scale_optimizer_parts(opt)
  if isinstance(opt, wrapper.Wrapper) and not stack.is_scale_optimizer(opt):
    inner, scale = _take_scale(opt.inner_optimizer)
    if scale is not None:
      return opt._around(inner), scale
  return opt, None
