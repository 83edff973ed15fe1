"""The engine: it sums micro-batches, and updates when the window is full.

It knows no optimizer. A front end hands it gradients, and the function that
applies them:

    window = Window(settings.make_settings(steps=8), apply_fn, loss_scale)
    window.build(variables)  # Optional: the first `add` does it.
    scaled = window.scale_loss(loss)
    pairs = zip(tf.gradients(scaled.loss, variables), variables)
    run = window.add(pairs, weight=count, scale=scaled.factor)
"""

from typing import Dict, Iterable, List, Optional, Sequence, Set

from absl import logging
from tensorflow.python.framework import constant_op, dtypes, ops
from tensorflow.python.ops import array_ops, math_ops

from ..checkpoint import format_1, window_variables
from ..compat import tf_checkpoints, tf_graphs, tf_variables
from ..compat.type_aliases import (
  LossScalePolicy,
  MaybeGradAndVar,
  MaybeOp,
  Operation,
  Scalar,
  Tensor,
  Variable,
)
from ..distribute import all_reduce, replicas
from ..graph import (
  control_deps,
  control_flow,
  graph_collections,
  shared_variables,
)
from ..optimizers import scaling
from . import (
  apply,
  buffers,
  counters,
  dynamic_embedding,
  layer_statistics,
  layout,
  locking,
  micro_batch,
  readback,
  snapshots,
  status,
  update,
)
from . import global_step as global_step_lib
from . import settings as settings_lib


class Run:
  """What one `add` built, for all replicas.

  Attributes:
    window: The window that took the micro-batches. If each replica has one of
      its own, as under Estimator, that is the first replica's.
    op: The train op.
    outcome: A `status.Outcome` as a vector, which every training run computes.
    losses: That of each local replica, or None where it is not known.
    weights: That of each local replica, or None where it was not given.
    status: The outcome, and the counters as the run leaves them.
    counters: In a Session's graph, reads that wait for nothing; else None.
    flush: A flush that waits for nothing, if one had to be built.
  """

  def __init__(
    self,
    window: "Window",
    outcome: Tensor,
    batches: Sequence[micro_batch.MicroBatch],
    name: str,
  ) -> None:
    self.losses = [batch.loss for batch in batches]
    self.weights = [batch.weight for batch in batches]
    self.window = window
    self.outcome = outcome
    self.op = control_deps.group(outcome, name)
    graph_collections.add_train_op(self.op)
    with control_deps.wait_for([outcome]):
      self.status = status.Status.of(outcome, window.counters())
    self.flush: MaybeOp = None
    self.counters: Optional[status.Counters] = None
    if tf_graphs.outermost_graph() is not None:
      with ops.init_scope():
        self.counters = window.counters()


class Window:
  """The window of one set of variables, in one graph or eagerly.

  Attributes:
    built: Whether its state has been made.
    flushes: Those that have been built for a Session, with their outcomes.
  """

  def __init__(
    self,
    settings: settings_lib.Settings,
    apply_fn: apply.Function,
    loss_scale: Optional[LossScalePolicy] = None,
    owner: Optional[object] = None,
  ) -> None:
    """Makes no ops and no variables.

    Args:
      settings: The options.
      apply_fn: Maps a window's (gradient, variable) pairs and the global step,
        which it may ignore, to the op that applies them. Under a strategy it is
        called on each replica, and the strategy sums nothing again.
      loss_scale: The policy, which moves once per window.
      owner: An `owner.Owner`. In a `tf.train.Checkpoint`, the state is its
        child `window`.
    """
    self._settings = settings
    self._apply_fn = apply_fn
    self._loss_scale = loss_scale
    self._owner = owner
    self._global_step: Optional[Variable] = None
    self._shared = shared_variables.SharedVariables()
    self._kinds: Set[bool] = set()  # Whether micro-batches had a weight.
    self.built = False
    self.flushes: Dict[Operation, Tensor] = {}
    self._layout: layout.Layout

  def build(
    self,
    variables: Sequence[Variable],
    sparse: Sequence[Variable] = (),
    statistics: Sequence[layer_statistics.Statistic] = (),
    global_step: Optional[Variable] = None,
  ) -> None:
    """Makes the state, so that it can be restored before the first step.

    Under a strategy, call it in cross-replica context.

    Args:
      variables: Those that every micro-batch will have a gradient for.
      sparse: Those of them whose gradients will be `IndexedSlices`.
      statistics: Like those that every micro-batch will bring.
      global_step: As in `add`, for a flush that comes before it.
    """
    self._global_step = global_step
    wanted = layout.Layout(variables, sparse, statistics)
    if self.built:
      self._layout.check_same(wanted)
      return
    settings, self._layout = self._settings, wanted
    found = map(dynamic_embedding.table_of, variables)
    tables = [table for table in found if table is not None]
    self._replicas = where = replicas.Replicas(
      [tf_variables.device_of(variable) for variable in variables]
      + [device for table in tables for device in table.devices]
    )
    self._reducer = all_reduce.Reducer(where, settings.all_reduce, bool(tables))
    saved = not (
      where.spans_workers or where.uses_servers or settings.all_reduce
    )
    self._state = window_variables.State(settings.name, where, saved)
    self._state.window.kinds = self._kinds
    if isinstance(settings.steps, int):
      self._state.window.most_steps = settings.steps
    self._buffers = self._met_workers = None
    if settings.accumulates:
      self._buffers = buffers.Buffers(self._state, where, wanted)
      if where.spans_workers:
        self._met_workers = self._state.scalar("met_workers", dtypes.bool, "")
      if not saved:
        logging.warning(
          "Each process has its own window, which checkpoints cannot hold. A "
          "restart drops the open window's sums and count together."
        )
    self._counters = counters.Counters(
      self._state, wanted.home(), settings, self._loss_scale
    )
    if settings.accumulates:
      self._lock = locking.Lock(self._state.prefix, self._counters.device)
    self._update = update.Update(
      settings,
      self._apply_fn,
      wanted,
      self._reducer,
      self._counters,
      self._buffers,
      self._state.prefix,
    )
    self.built = True
    with control_flow.at_top_level():
      self._state.window.finish()
    if self._owner is not None:
      stored = tf_checkpoints.pending_restore(self._owner, "window")
      if stored is not None:
        self._state.window.before_object_restore(stored, stored)
      tf_checkpoints.track(self._owner, self._state, "window")

  @property
  def steps(self) -> settings_lib.Steps:
    """How many micro-batches fill the window; None if only a flush ends it."""
    return self._settings.steps

  @property
  def takes_mean(self) -> bool:
    return self._settings.reduction == "mean"

  @property
  def replica_count(self) -> int:
    """In all processes of its strategy."""
    return self._replicas.count

  def variables(self) -> List[Variable]:
    """The window's own variables, without the loss scale's."""
    return list(self._state.made) if self.built else []

  def counters(self) -> status.Counters:
    """New reads of the counters."""
    self._check_built("counters")
    return self._counters.read()

  def check_compiled_skips(self) -> None:
    """Enforces the limit on skips after the first call of a compiled step."""
    if self.built:
      self._counters.compiled_limit.check()

  def snapshot(self) -> snapshots.Snapshot:
    """What it holds. Call it eagerly."""
    return snapshots.take(self._state, self._buffers)

  def restore(self, snapshot: snapshots.Snapshot) -> None:
    """Takes a snapshot whose sums are in the order that `build` was given."""
    with ops.init_scope():
      self._replicas.across(
        lambda: snapshots.put(snapshot, self._state, self._buffers)
      )

  def scale_loss(self, loss: Tensor) -> scaling.ScaledLoss:
    """The loss to differentiate, and the factor to give `add` as `scale`."""
    if self._loss_scale is None:
      return scaling.ScaledLoss(loss, None)
    return scaling.scale(loss, self._loss_scale())

  def add(
    self,
    pairs: Iterable[MaybeGradAndVar],
    *,
    weight: Optional[Scalar] = None,
    scale: Optional[Tensor] = None,
    loss: Optional[Tensor] = None,
    statistics: Sequence[layer_statistics.Statistic] = (),
    global_step: Optional[Variable] = None,
    name: Optional[str] = None,
  ) -> Run:
    """Adds a micro-batch, and updates if the window is then full.

    Under a strategy, call it on each replica.

    Args:
      pairs: (gradient, variable) pairs.
      weight: How many items the loss is the mean of.
      scale: The factor that the gradients still hold; None if unscaled.
      loss: The loss, if these are known to be its gradients. They are then
        added, and freed, one by one.
      statistics: What layers sum beside the gradients.
      global_step: A variable that rises by 1 with each applied update.
      name: The name of the train op.
    """
    replicas.check_replica_context()
    replicas.check_strategy()
    global_step_lib.check(global_step)
    own = micro_batch.MicroBatch(pairs, weight, scale, statistics, loss)

    def merged(batches: Sequence[micro_batch.MicroBatch]) -> Run:
      self._kinds.update(batch.weight is not None for batch in batches)
      for batch in batches:
        self.build(
          batch.variables(), batch.sparse(), batch.statistics, global_step
        )
        batch.sort_as(self._layout)
      outcome = self._add(batches)
      run = Run(self, outcome, batches, name or self._state.prefix + "/train")
      if self.steps is None and tf_graphs.outermost_graph() is not None:
        run.flush = self._make_slots()
      return run

    return replicas.merge_call(merged, own)

  def record_drop(self, pairs: Iterable[MaybeGradAndVar]) -> MaybeOp:
    """The op for a micro-batch that was withheld, as finite at no scale."""
    if not self.built:
      batch = micro_batch.MicroBatch(pairs, None, None, (), None)
      self.build(batch.variables(), batch.sparse())
    return self._counters.record_drop(self._settings.steps_in_run())

  def flush(self) -> MaybeOp:
    """An op that updates unless the window is empty. Any context will do."""
    self._check_built("flush")
    held = self._buffers
    if held is None:
      return control_deps.group([])

    def update_unless_empty() -> Tensor:
      return self._update_if(self._counters.micro_step() > 0, held)

    def build() -> MaybeOp:
      outcome = self._lock.hold(self._lock.claim_run(), update_unless_empty)
      op = control_deps.group(outcome, self._state.prefix + "/flush")
      if tf_graphs.in_session_graph():
        self.flushes[op] = outcome
      return op

    return self._replicas.across(build)

  def _make_slots(self) -> MaybeOp:
    """Builds an update now, before any saver; returns it if it can be run."""
    is_pruned = tf_graphs.in_session_graph() and not tf_graphs.in_xla_function()
    if is_pruned and control_flow.is_unconditional():
      return self.flush()
    # XLA and `tf.function` run an op though nothing asks for it.
    known = dict(self.flushes)
    control_flow.run_if(constant_op.constant(False), self.flush)
    self.flushes = known
    return None

  def _add(self, batches: Sequence[micro_batch.MicroBatch]) -> Tensor:
    """Adds a micro-batch per local replica; returns the outcome."""
    held = self._buffers
    if held is None:
      totals = []
      for i, batch in enumerate(batches):
        with self._replicas.on(i):
          totals.append(batch.alone(1 / self._replicas.count))
      with self._shared.building():
        built = self._update.build(totals, self._global_step)
      if self._settings.max_consecutive_skips is not None:
        format_1.skip_cond_name()
      return self._update.outcome(built)

    # Nothing is added until the input has proved good, so that a run that
    # fails on it, as at its end, leaves the window as it was.
    steps = self._settings.steps_in_run()
    inputs = [batch.inputs() for batch in batches]
    claim = self._lock.claim_run()
    inputs.append([claim, self._meet_workers()])
    if isinstance(steps, Tensor):
      inputs.append([steps])

    # A stock Saver restores a Session's window without telling us.
    is_exposed = self._state.saved and tf_graphs.in_session_graph()
    kinds = self._kinds if is_exposed else set()

    def add_and_update() -> Tensor:
      so_far, is_mixed = self._counters.micro_step(), None
      if kinds == {True}:
        is_mixed = format_1.is_marked(held.first_weight(), so_far)
      weights = [batch.weight for batch in batches]
      known = readback.Readback(so_far, steps, weights, held.rows_used())
      with control_deps.wait_for([known.steps_checked]):
        begun = self._counters.begin_micro_step(known.admitted, is_mixed)
      with control_deps.wait_for([begun]):
        added = held.add(batches, known)
      with control_deps.wait_for([control_deps.group([added, known.checked])]):
        with control_deps.wait_for([known.due]):
          counted = self._counters.count_micro_step()
      with control_deps.wait_for([counted]):
        if known.due is None:
          return status.no_update()
        due = known.due > 0
      return self._update_if(due, held, kinds == {False})

    with self._replicas.on(0):
      outcome = self._lock.hold(control_deps.group(inputs), add_and_update)
    return self._lock.release_run(claim, outcome)

  def _update_if(
    self, due: Tensor, held: buffers.Buffers, only_unweighted: bool = False
  ) -> Tensor:
    # The check of skips costs an idle run nothing if it stands in the branch.
    # But its message is a string, which an `If` must not hold.
    is_if = control_flow.can_use_functional_if()

    def update_now() -> Tensor:
      each = held.read()
      if self._state.saved:
        total = math_ops.add_n([totals.weight for totals in each])
        count = self._counters.micro_step()
        total = format_1.unmarked(total, count, only_unweighted)
        weights = [total] + [array_ops.zeros_like(total)] * (len(each) - 1)
        each = [t._replace(weight=w) for t, w in zip(each, weights)]
      built = self._update.build(each, self._global_step)
      return built if is_if else self._update.outcome(built)

    def idle() -> Tensor:
      return self._update.idle() if is_if else status.no_update()

    with self._shared.building():
      if not is_if:
        return control_flow.cond(due, update_now, idle, large=True)
      # Grappler puts this name into those by which Horovod pairs its ops.
      name = self._state.prefix + "/update"
      built = control_flow.functional_cond(due, update_now, idle, name)
    return self._update.outcome(built)

  def _meet_workers(self) -> MaybeOp:
    if self._met_workers is None:
      return None
    return self._reducer.meet(self._met_workers)

  def _check_built(self, what: str) -> None:
    if not self.built:
      raise status.not_built_error(what)
