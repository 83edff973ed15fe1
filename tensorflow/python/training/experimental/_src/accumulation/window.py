"""Sums the gradients of several micro-batches, and then updates once.

A window is the group of micro-batches that add up to one update. `Window` knows
no optimizer. Its caller gives it gradients, and a function that applies them:

    window = Window(settings.make_settings(steps=8), apply_fn, loss_scale)
    window.build(variables)  # Optional: the first `add` does it.
    scaled = window.scale_loss(loss)
    pairs = zip(tf.gradients(scaled.loss, variables), variables)
    run = window.add(pairs, weight=count, scale=scaled.factor)
"""

from typing import Dict, Iterable, List, Optional, Sequence, Set, Tuple, Union

from absl import logging
from tensorflow.python.framework import constant_op, dtypes, ops
from tensorflow.python.ops import array_ops, math_ops

from ..checkpoint import by_object, format_1, restoring, window_variables
from ..compat import tf_graphs, tf_variables
from ..compat.type_aliases import (
  Gradient,
  LossScalePolicy,
  MaybeGradAndVar,
  MaybeOp,
  Operation,
  Scalar,
  Tensor,
  Variable,
)
from ..distribute import all_reduce, replicas
from ..gradients import gradient_ops
from ..gradients.weighting import ReadWeight, Totals
from ..graph import (
  control_deps,
  control_flow,
  graph_collections,
  locking,
  ordering,
  shared_variables,
  traversal,
)
from ..offloading import host_update
from ..optimizers import scaling
from . import (
  apply,
  counters,
  dynamic_embedding,
  extra_writes,
  layer_statistics,
  micro_batch,
  startup,
  status,
  sums,
  update,
)
from . import settings as settings_lib
from .layout import Layout


class Run:
  """The ops that one call of `Window.add` built, for all replicas.

  Attributes:
    window: The window that took the micro-batches. If each replica has its own
      window, as under Estimator, this is the first replica's.
    op: The train op.
    outcome: A `status.Outcome` as a vector. Every training run computes it.
    losses: Each local replica's loss, or None where it is not known.
    weights: Each local replica's weight, or None where it has none.
    has_read_weights: Whether those were read from the graph.
    status: The outcome, and the counters after the run.
    counters: In a Session's graph, reads of the counters that wait for nothing.
      Otherwise None.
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
    self.has_read_weights = batches[0].is_read
    self.window = window
    self.outcome = outcome
    self.op = control_deps.group(outcome, name)
    graph_collections.add_train_op(self.op)
    with control_deps.wait_for([outcome]):
      self.status = status.make_status(outcome, window.counters())
    self.flush: MaybeOp = None
    self.counters: Optional[status.Counters] = None
    if tf_graphs.outermost_graph() is not None:
      with ops.init_scope():
        self.counters = window.counters()


class Window:
  """Accumulates gradients for one set of variables, in one graph or eagerly.

  Attributes:
    built: Whether the window's variables exist.
    flushes: Maps each flush op that was built for a Session to its outcome.
  """

  def __init__(
    self,
    settings: settings_lib.Settings,
    apply_fn: apply.ApplyFn,
    loss_scale: Optional[LossScalePolicy] = None,
    owner: Optional[object] = None,
  ) -> None:
    """Stores the arguments, and creates no ops and no variables.

    Args:
      settings: The options.
      apply_fn: Maps a window's (gradient, variable) pairs and the global step,
        which it may ignore, to the op that applies the gradients. Under a
        strategy it is called on each replica, and the strategy does not sum the
        gradients again.
      loss_scale: The loss scale, which is updated once per window.
      owner: A `by_object.WindowTrackable`. In a `tf.train.Checkpoint`, the
        window's variables are its child `window`.
    """
    self._settings = settings
    self._apply_fn = apply_fn
    self._loss_scale = loss_scale
    self._owner = owner
    self._global_step: Optional[Variable] = None
    self._shared_variables = shared_variables.SharedVariables()
    # Holds True once a micro-batch had a `weight`, and False once one had none.
    self._is_weighted: Set[bool] = set()
    self._reads_weights = False
    self.built = False
    self.flushes: Dict[Operation, Tensor] = {}
    self._layout: Layout
    # This stays None with `steps=1`, where every micro-batch is an update.
    self._sums: Optional[sums.WindowSums] = None
    self._met_workers: Optional[Variable] = None

  def build(
    self,
    variables: Sequence[Variable],
    sparse: Sequence[Variable] = (),
    statistics: Sequence[layer_statistics.Statistic] = (),
    global_step: Optional[Variable] = None,
  ) -> None:
    """Creates the variables, so that they can be restored before any step.

    A later call only checks that its arguments agree with the first call's.
    Under a strategy, call this in cross-replica context.

    Args:
      variables: The variables for which every micro-batch has a gradient.
      sparse: The subset of `variables` whose gradients are `IndexedSlices`.
      statistics: An example of the statistics that every micro-batch has.
      global_step: As in `add`, for a flush that comes before the first `add`.
    """
    self._global_step = global_step
    layout = Layout(variables, sparse, statistics)
    if self.built:
      self._layout.check_same(layout)
      return
    self._layout = layout
    tables = [
      table
      for table in map(dynamic_embedding.find_table, variables)
      if table is not None
    ]
    self._replicas = replicas.Replicas(
      [tf_variables.device_of(variable) for variable in variables]
      + [device for table in tables for device in table.devices]
    )
    self._reducer = all_reduce.Reducer(
      self._replicas, self._settings.all_reduce, bool(tables)
    )
    host = self._choose_host(bool(tables))
    self._create_variables(host if self._settings.offloads_sums else None)
    prefix, on_host = self._variables.prefix, None
    if self._settings.accumulates:
      self._lock = locking.Lock(prefix, self._counters.device)
    if host is not None:
      on_host = host_update.HostUpdate(host, prefix)
      control_flow.rule_out_functional_if()
    self._is_offloaded = host is not None
    self._update = update.Update(
      self._settings,
      self._apply_fn,
      layout,
      self._reducer,
      self._counters,
      self._sums,
      on_host,
      prefix,
    )
    self.built = True
    with control_flow.at_top_level():
      self.open_window.build_restore_ops()
    if self._owner is not None:
      by_object.track_window(self._owner, self._variables)

  def _choose_host(self, has_hash_tables: bool) -> Optional[str]:
    """Returns the device to offload to, if there is anything to offload."""
    if self._settings.offload is None:
      return None
    if has_hash_tables or self._replicas.uses_servers:
      raise ValueError(
        "Dynamic embeddings and parameter servers keep the optimizer's state "
        "where the weights are. Leave `offload` out."
      )
    if self._settings.offloads_sums and self._replicas.spans_workers:
      raise ValueError(
        "This strategy adds up the workers' sums on their accelerators, so the "
        'sums cannot be offloaded. Pass `offload="slots"`.'
      )
    return host_update.find_host(self._layout.variables)

  def _create_variables(self, sums_device: Optional[str]) -> None:
    """Creates the sums and the counters."""
    settings = self._settings
    spans_processes = bool(
      self._replicas.spans_workers
      or self._replicas.uses_servers
      or settings.all_reduce
    )
    self._variables = window_variables.WindowVariables(
      settings.name, self._replicas, not spans_processes, self._is_weighted
    )
    if isinstance(settings.steps, int):
      self.open_window.max_steps = settings.steps
    if settings.accumulates:
      self._sums = sums.WindowSums(
        self._variables, self._replicas, self._layout, sums_device
      )
      if self._replicas.spans_workers:
        self._met_workers = self._variables.create_scalar(
          "met_workers", dtypes.bool, ""
        )
      if spans_processes:
        logging.warning(
          "Each process has its own window, which checkpoints cannot hold. So "
          "a restart loses the micro-batches since the last update."
        )
    self._counters = counters.Counters(
      self._variables, self._layout.scalar_device(), settings, self._loss_scale
    )

  @property
  def steps(self) -> settings_lib.Steps:
    """The micro-batches that fill the window; None if only a flush ends it."""
    return self._settings.steps

  @property
  def takes_mean(self) -> bool:
    """Whether the sums are divided by the total weight."""
    return self._settings.takes_mean

  @property
  def replica_count(self) -> int:
    """The number of replicas in all processes of the strategy."""
    return self._replicas.count

  @property
  def open_window(self) -> restoring.OpenWindow:
    """The variables that a restore keeps or drops together."""
    return self._variables.open_window

  def variables(self) -> List[Variable]:
    """Returns the window's own variables, without the loss scale's."""
    return list(self._variables.all_variables) if self.built else []

  def counters(self) -> status.Counters:
    """Returns new reads of the counters."""
    self._check_built("counters")
    return self._counters.read()

  def check_compiled_skips(self) -> None:
    """Enforces the limit on skips after the first call of a compiled step."""
    if self.built:
      self._counters.compiled_limit.check()

  def read_sums(self) -> Tuple[List[Gradient], Tensor]:
    """Returns the gradient sums and total weight of all replicas, eagerly."""
    assert self._sums is not None
    return self._sums.read_merged()

  def clear_sums(self) -> None:
    """Empties the sums eagerly, and leaves the counters as they are."""
    if self._sums is not None:
      self._replicas.call_cross_replica(self._sums.clear)

  def fill_sums(self, gradients: Sequence[Gradient], weight: Tensor) -> None:
    """Eagerly gives empty sums the values that `read_sums` has returned."""
    window_sums = self._sums
    assert window_sums is not None
    self._replicas.call_cross_replica(
      lambda: window_sums.fill(gradients, weight)
    )

  def expect_weight(self, weight: Union[Scalar, ReadWeight, None]) -> None:
    """Notes the kind of a weight, which decides if a stored window fits."""
    self._is_weighted.add(weight is not None)
    if isinstance(weight, ReadWeight):
      self._is_weighted.add(False)
      self._reads_weights = True

  def scale_loss(self, loss: Tensor) -> scaling.ScaledLoss:
    """Returns the loss to differentiate, and the `scale` to pass to `add`."""
    if self._loss_scale is None:
      return scaling.ScaledLoss(loss, None)
    return scaling.scale(loss, self._loss_scale())

  def add(
    self,
    pairs: Iterable[MaybeGradAndVar],
    *,
    weight: Union[Scalar, ReadWeight, None] = None,
    scale: Optional[Tensor] = None,
    loss: Optional[Tensor] = None,
    statistics: Sequence[layer_statistics.Statistic] = (),
    global_step: Optional[Variable] = None,
    static_size: Optional[int] = None,
    name: Optional[str] = None,
  ) -> Run:
    """Adds a micro-batch, and updates if the window is then full.

    Under a strategy, call this on each replica.

    Args:
      pairs: (gradient, variable) pairs.
      weight: The number of items that the loss is the mean of.
      scale: The factor by which the gradients are still scaled, or None.
      loss: The loss, if the gradients are known to be its own. Each gradient is
        then added, and freed, as soon as it is computed.
      statistics: The values that layers sum beside the gradients.
      global_step: A variable that rises by 1 with each applied update.
      static_size: The micro-batch's static size, if it is known.
      name: The name of the train op.
    """
    replicas.check_replica_context()
    replicas.check_strategy()
    apply.check_global_step(global_step)
    self.expect_weight(weight)
    local_batch = micro_batch.MicroBatch(pairs, weight, scale, statistics, loss)

    def add_all(batches: Sequence[micro_batch.MicroBatch]) -> Run:
      list_new_ops = traversal.watch_new_ops()
      for batch in batches:
        self.build(
          batch.variables(),
          batch.sparse_variables(),
          batch.statistics,
          global_step,
        )
        batch.sort_like(self._layout.owners())
      self._check_host_is_reachable()
      start = ordering.mark_position()
      with self._update.record_optimizer_ops() as optimizer_ops:
        if self._sums is None:
          outcome = self._update_directly(batches)
        else:
          outcome = self._accumulate(batches, self._sums)
        train_op_name = name or self._variables.prefix + "/train"
        run = Run(self, outcome, batches, train_op_name)
        if self.steps is None and tf_graphs.outermost_graph() is not None:
          run.flush = self._create_slots()
      if start is not None and self._settings.checks_exactness:
        self._guard_train_op(start, run, batches, optimizer_ops, static_size)
      if tf_graphs.in_session_graph():
        startup.start_handles_together(
          list_new_ops(), self.variables(), optimizer_ops
        )
      return run

    return replicas.merge_call(add_all, local_batch)

  def _check_host_is_reachable(self) -> None:
    if self._is_offloaded and tf_graphs.in_xla_function():
      raise ValueError(
        "XLA cannot reach the host's variables, so a step with `offload` "
        "cannot be compiled as a whole. Pass `jit_compile=False` to "
        "`compile` or `tf.function`. To have XLA compile the rest of the "
        'step, call `tf.config.optimizer.set_jit("autoclustering")`.'
      )

  def _guard_train_op(
    self,
    start: Operation,
    run: Run,
    batches: Sequence[micro_batch.MicroBatch],
    optimizer_ops: Sequence[Operation],
    static_size: Optional[int],
  ) -> None:
    """Refuses ops beside the train op that write with every micro-batch."""
    gradients = [x for batch in batches for x in batch.gradients()]
    results = [x for op in optimizer_ops for x in op.outputs]
    results += map(gradient_ops.values, gradients)
    extra_writes.TrainOpGuard(
      start,
      run.outcome,
      results,
      self._layout.variables,
      self.variables(),
      static_size,
    )

  def record_drop(self, pairs: Iterable[MaybeGradAndVar]) -> MaybeOp:
    """Counts a micro-batch that overflowed even at the lowest loss scale."""
    if not self.built:
      batch = micro_batch.MicroBatch(pairs)
      self.build(batch.variables(), batch.sparse_variables())
    return self._counters.record_drop(self._settings.read_steps())

  def flush(self) -> MaybeOp:
    """Returns an op that updates unless the window is empty, in any context."""
    self._check_built("flush")
    window_sums = self._sums
    if window_sums is None:
      return control_deps.group([])

    def update_unless_empty() -> Tensor:
      return self._update_if(self._counters.micro_step() > 0, window_sums)

    def build_flush() -> MaybeOp:
      outcome = self._lock.hold(self._lock.claim_run(), update_unless_empty)
      op = control_deps.group(outcome, self._variables.prefix + "/flush")
      if tf_graphs.in_session_graph():
        self.flushes[op] = outcome
      return op

    return self._replicas.call_cross_replica(build_flush)

  def _create_slots(self) -> MaybeOp:
    """Builds a flush now, so that the optimizer's slots exist before a Saver.

    Returns:
      The flush op, if it can be run.
    """
    is_pruned = tf_graphs.in_session_graph() and not tf_graphs.in_xla_function()
    if is_pruned and control_flow.is_unconditional():
      return self.flush()
    # XLA and `tf.function` run an op even if nothing asks for it.
    runnable_flushes = dict(self.flushes)
    control_flow.run_if(constant_op.constant(False), self.flush)
    self.flushes = runnable_flushes
    return None

  def _update_directly(
    self, batches: Sequence[micro_batch.MicroBatch]
  ) -> Tensor:
    """Updates by one micro-batch per local replica, and returns the outcome."""
    totals = []
    for replica, batch in enumerate(batches):
      with self._replicas.on_device(replica):
        totals.append(batch.as_whole_window(1 / self._replicas.count))
    with self._shared_variables.building():
      result = self._update.build(totals, self._global_step)
    if self._settings.max_consecutive_skips is not None:
      format_1.skip_cond_name()
    return self._update.check_outcome(result)

  def _accumulate(
    self,
    batches: Sequence[micro_batch.MicroBatch],
    window_sums: sums.WindowSums,
  ) -> Tensor:
    """Adds one micro-batch per local replica, and returns the outcome."""
    # Nothing is added until the input has proved good. So a run that fails on
    # its input, as at the end of a dataset, leaves the window as it was.
    steps = self._settings.read_steps()
    inputs = [batch.input_tensors() for batch in batches]
    claim = self._lock.claim_run()
    inputs.append([claim, self._meet_workers()])
    if isinstance(steps, Tensor):
      inputs.append([steps])

    # A stock Saver restores a Session's window without telling us. So the graph
    # itself must keep weighted and unweighted micro-batches apart.
    is_restorable = self._variables.is_saved and tf_graphs.in_session_graph()
    require_weighted = is_restorable and self._is_weighted == {True}
    require_unweighted = is_restorable and self._is_weighted == {False}

    def add_and_update() -> Tensor:
      micro_step = self._counters.micro_step()
      is_mixed = None
      if require_weighted:
        is_mixed = format_1.has_unweighted_offset(
          window_sums.first_replica_weight(), micro_step
        )
      if self._reads_weights and self._variables.is_saved:
        self._store_read_weights(
          batches, window_sums.first_replica_weight(), micro_step
        )
      checks = micro_batch.RunChecks(
        micro_step, steps, batches, window_sums.used_rows()
      )
      with control_deps.wait_for([checks.steps_check]):
        begun = self._counters.begin_micro_step(checks.weights_valid, is_mixed)
      with control_deps.wait_for([begun]):
        added = window_sums.add(batches, checks)
      added_and_checked = control_deps.group([added, checks.all_checks])
      with control_deps.wait_for([added_and_checked, checks.fills_window]):
        counted = self._counters.finish_micro_step()
      with control_deps.wait_for([counted]):
        if checks.fills_window is None:
          return status.no_update()
        is_full = checks.fills_window > 0
      return self._update_if(is_full, window_sums, require_unweighted)

    with self._replicas.on_device(0):
      outcome = self._lock.hold(control_deps.group(inputs), add_and_update)
    return self._lock.release_run(claim, outcome)

  def _store_read_weights(
    self,
    batches: Sequence[micro_batch.MicroBatch],
    total_weight: Tensor,
    micro_step: Tensor,
  ) -> None:
    """Fits each weight that is not the user's to the window that is open."""
    for replica, batch in enumerate(batches):
      if batch.is_read or batch.weight is None:
        batch.set_read_weight(
          *format_1.store_read_weight(
            batch.weight, total_weight, micro_step, replica, len(batches)
          )
        )

  def _update_if(
    self,
    predicate: Tensor,
    window_sums: sums.WindowSums,
    require_unweighted: bool = False,
  ) -> Tensor:
    """Updates by the sums if `predicate` is true, and returns the outcome."""

    def build_update() -> Tensor:
      totals = window_sums.read()
      if self._variables.is_saved:
        totals = self._remove_weight_offset(totals, require_unweighted)
      return self._update.build(totals, self._global_step)

    # Inside the branch, the check of the skip limit costs nothing in a run
    # that makes no update. But the check's message is a string, which a
    # functional `If` must not hold.
    use_functional_if = control_flow.can_use_functional_if()
    with self._shared_variables.building():
      if not use_functional_if:
        return control_flow.cond(
          predicate,
          lambda: self._update.check_outcome(build_update()),
          status.no_update,
          large=True,
        )
      # Grappler puts this name into the names by which Horovod pairs its ops.
      name = self._variables.prefix + "/update"
      result = control_flow.functional_cond(
        predicate, build_update, self._update.idle_result, name
      )
    return self._update.check_outcome(result)

  def _remove_weight_offset(
    self, totals: List[Totals], require_unweighted: bool
  ) -> List[Totals]:
    """Moves all weight to the first replica, without format 1's offset."""
    weight = format_1.remove_offset(
      math_ops.add_n([x.weight for x in totals]),
      self._counters.micro_step(),
      require_unweighted,
      self._reads_weights,
    )
    zero = array_ops.zeros_like(weight)
    first, *others = totals
    return [
      first._replace(weight=weight),
      *(x._replace(weight=zero) for x in others),
    ]

  def _meet_workers(self) -> MaybeOp:
    if self._met_workers is None:
      return None
    return self._reducer.wait_for_workers(self._met_workers)

  def _check_built(self, feature: str) -> None:
    if not self.built:
      raise status.not_built_error(feature)
