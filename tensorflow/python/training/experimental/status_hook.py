"""A hook that reports on gradient accumulation, and finishes it at the end.

A *window* is the group of micro-batches that add up to one update. To *flush*
is to apply a window before it is full.
"""

import os
from typing import Any, Dict, Optional, Sequence

from tensorflow.python.training import coordinator, session_run_hook
from tensorflow.python.training import optimizer as optimizer_lib

from ._src.accumulation import graph_state, user_warnings
from ._src.compat import tf_sessions
from ._src.compat.type_aliases import FeedDict, Session, Tensor
from ._src.diagnostics.monitoring import (
  final_checkpoint,
  memory_tracer,
  progress,
  status_log,
  window_reader,
)
from ._src.optimizers import wrapper
from ._src.utils import arguments


class StatusHook(session_run_hook.SessionRunHook):
  """Logs each update's loss, norm and throughput, and flushes at the end.

  A window is the group of micro-batches that add up to one update. When the
  session ends, the hook applies a window that is not yet full ("flushes" it).

  >>> w = tf.Variable(3.0)
  >>> sgd = tf.train.GradientDescentOptimizer(0.25)
  >>> opt = hr.AccumulatingOptimizer(sgd, steps=4)
  >>> train_op = opt.minimize(w * w)
  >>> hook = hr.StatusHook(opt, every_n_updates=10)
  >>> with tf.train.MonitoredSession(hooks=[hook]) as session:
  ...   session.run(train_op)  # The hook flushes this one micro-batch.

  Args:
    optimizer: An `AccumulatingOptimizer`, or a wrapper around one.
    every_n_updates: How often to report. The loss and the gradient norm are
      those of the last update. The throughput covers the time since the last
      report.
    output_dir: The folder for summaries and for the last checkpoint. Pass it on
      the chief only.
    flush_at_end: Whether to flush the last window. If False, the last
      checkpoint keeps that window open for the next start.
    log_peak_memory: Whether to report peak memory too. The hook then traces the
      run that makes the second update, and the run before each report.
    loss: A micro-batch's loss. The default is the loss that `minimize` was
      given. Under a strategy, make the hook on each replica, or pass a
      per-replica value.
  """

  def __init__(
    self,
    optimizer: optimizer_lib.Optimizer,
    *,
    every_n_updates: int = 100,
    output_dir: Optional[str] = None,
    flush_at_end: bool = True,
    log_peak_memory: bool = False,
    loss: Optional[Tensor] = None,
  ) -> None:
    graph_states = graph_state.find_graph_states(optimizer)
    if graph_states is None:
      raise ValueError(
        "`optimizer` must be an AccumulatingOptimizer or wrap one, got "
        f"{optimizer!r}. To skip and count without accumulating, use steps=1."
      )
    self._graph_states = graph_states
    self._optimizer = optimizer
    self._accumulator: Any = wrapper.find_accumulator(optimizer)
    self._every_n_updates = arguments.check_positive_int(
      "every_n_updates", every_n_updates
    )
    self._output_dir = None if output_dir is None else os.fspath(output_dir)
    self._flush_at_end = flush_at_end
    self._log_peak_memory = log_peak_memory
    self._tracer = memory_tracer.MemoryTracer()
    self._losses = None
    if loss is not None:
      self._losses = window_reader.list_replica_losses(loss)
    self._last_feeds: Optional[FeedDict] = None

  def begin(self) -> None:
    run = self._graph_states.require_train_op("StatusHook").run
    self._steps, self._takes_mean = run.window.steps, run.window.takes_mean
    self._progress = progress.Progress(self._takes_mean)
    if wrapper.accumulates(self._optimizer):
      user_warnings.warn_if_step_counts_runs(run.op)
    if self._steps is None:
      flushes = list(run.window.flushes)
      user_warnings.warn_if_never_flushed(run.outcome.op, flushes)
    tf_sessions.call_before_hooks_end(self._flush_and_save)
    self._reader = window_reader.WindowReader(
      self._optimizer, run, self._losses, self._graph_states.loss_divisor()
    )
    self._flush_op = self._accumulator.flush() if self._flush_at_end else None
    self._checkpoint = None
    if self._output_dir:
      self._checkpoint = final_checkpoint.FinalCheckpoint(self._output_dir)

  def after_create_session(
    self, session: Session, coord: coordinator.Coordinator
  ) -> None:
    # This is called again when a session recovers from a checkpoint.
    self._previous = self._reader.read_counters(session)
    self._updates_at_start = self._previous.updates
    self._progress = progress.Progress(self._takes_mean)  # Starts afresh.
    name = self._accumulator.get_name()
    self._log = status_log.StatusLog(name, self._output_dir)
    self._has_ended = False
    if self._log_peak_memory:
      self._tracer.attach(session, coord)

  def before_run(self, run_context: session_run_hook.SessionRunContext) -> Any:
    self._tracer.cancel()  # The previous run may have failed.
    user_args = run_context.original_args
    trains, flushes = self._reader.find_effects(user_args.fetches)
    if not trains and not flushes:
      return None
    self._progress.start_clock()
    fetches: Dict[str, object] = {}
    if trains:
      self._last_feeds = user_args.feed_dict
      fetches["training"] = self._reader.training_fetches
    if flushes:
      fetches["flushes"] = self._reader.find_outcomes(flushes)
    options = self._tracer.start() if self._should_trace(trains) else None
    return session_run_hook.SessionRunArgs(fetches, options=options)

  def after_run(
    self,
    run_context: session_run_hook.SessionRunContext,
    run_values: session_run_hook.SessionRunValues,
  ) -> None:
    self._tracer.finish(run_values.run_metadata)
    results = run_values.results
    if not results:
      return
    if "training" in results:
      reading = window_reader.Reading(**results["training"])
      self._record_training(reading)
    if "flushes" in results:
      reading = self._reader.read_counters(run_context.session)
      self._record_flushes(results["flushes"], reading)
    if reading.skipped_updates > self._previous.skipped_updates:
      self._log.record_skip(reading)
    period = self._every_n_updates
    if reading.updates // period > self._previous.updates // period:
      self._report(reading)
    self._previous = reading

  def end(self, session: Session) -> None:
    self._flush_and_save(session)

  def _should_trace(self, trains: bool) -> bool:
    """Whether the next run may make an update whose memory is reported."""
    # A flush is traced only with `steps=None`, where every update is a flush.
    if not self._log_peak_memory or not (trains or self._steps is None):
      return False
    num_updates = self._previous.updates - self._updates_at_start
    if num_updates == 0:  # The first window tunes kernels, and copies slots.
      return False
    is_report_next = (self._previous.updates + 1) % self._every_n_updates == 0
    if num_updates != 1 and not is_report_next:
      return False
    if self._reader.may_lag or not isinstance(self._steps, int):
      return True  # Any run may be the window's last.
    return self._previous.micro_step + 1 >= self._steps

  def _record_training(self, reading: window_reader.Reading) -> None:
    if reading.added_weight is not None:
      self._progress.add_micro_batch(reading.added_weight, reading.added_loss)
    if reading.applied or reading.skipped:
      self._progress.close_window(
        reading.applied, reading.weight, reading.gradient_norm
      )

  def _record_flushes(
    self, outcomes: Sequence[Sequence[Any]], reading: window_reader.Reading
  ) -> None:
    for applied, skipped, weight, gradient_norm in outcomes:
      if applied or skipped:
        self._progress.close_window(applied, weight, gradient_norm)
    # A flush in a `cond` has no outcome to fetch, but the counters show it.
    if self._progress.open_weight and not reading.micro_step:
      applied = reading.updates > self._previous.updates
      self._progress.close_window(applied, self._progress.open_weight, None)

  def _report(self, reading: window_reader.Reading) -> None:
    metrics = self._progress.pop_metrics()
    self._log.write(reading, metrics, self._tracer.pop_report())

  def _flush_and_save(self, session: Session) -> None:
    """Ends training, before any other hook saves, evaluates or exports."""
    if self._has_ended:
      return
    self._has_ended = True
    self._tracer.cancel()  # The last run may have met the end of the input.
    try:
      self._flush(session)
    finally:  # If the flush fails, the checkpoint holds the open window.
      reading = self._reader.read_counters(session)
      self._report(reading)
      if self._checkpoint is not None:
        self._checkpoint.save(session, reading.global_step)

  def _flush(self, session: Session) -> None:
    flush_op = self._flush_op
    if flush_op is not None and self._reader.read_counters(session).micro_step:
      fetches = flush_op, self._reader.find_outcomes([flush_op])
      # The update may read a placeholder, such as a fed learning rate.
      _, outcomes = session.run(fetches, self._last_feeds)
      self._record_flushes(outcomes, self._reader.read_counters(session))
