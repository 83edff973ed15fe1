"""A hook that reports on the window, and flushes it when training ends."""

import collections
import os
from typing import (
  Any,
  Deque,
  Dict,
  FrozenSet,
  List,
  NamedTuple,
  Optional,
  Sequence,
  Tuple,
  Union,
)

from absl import logging
from tensorflow.core.framework import summary_pb2
from tensorflow.core.protobuf import config_pb2
from tensorflow.python.framework import ops
from tensorflow.python.ops import math_ops
from tensorflow.python.summary.writer import writer_cache
from tensorflow.python.training import optimizer as optimizer_lib
from tensorflow.python.training import saver, session_run_hook, training_util
from tensorflow.python.util import nest

from ._src.accumulation import graph_state, user_warnings
from ._src.accumulation import status as status_lib
from ._src.compat import tf_checkpoints, tf_graphs, tf_sessions, tf_variables
from ._src.compat.type_aliases import Graph, Operation, Session, Tensor
from ._src.diagnostics import progress
from ._src.diagnostics.memory import malloc, traces
from ._src.diagnostics.memory import report as report_lib
from ._src.graph import control_deps, placement, traversal
from ._src.optimizers import nesting, wrapper
from ._src.utils import arguments

# Skips are frequent when this many fall within this many windows.
_MANY_SKIPS, _RECENT_WINDOWS = 10, 100
_Report = Union[status_lib.Counters, status_lib.Status]


class _Reading(NamedTuple):
  """What is fetched in one copy to the host.

  Attributes:
    report: The counters, and with a training run whether it has updated.
    step: The global step, or else the number of updates.
    more: With a training run, the window's weight and norm, then its `terms`.
  """

  report: _Report
  step: Any
  more: List[Any]


class StatusHook(session_run_hook.SessionRunHook):
  """Logs each update's loss, norm and throughput, and flushes at the end.

  >>> w = tf.Variable(3.0)
  >>> sgd = tf.train.GradientDescentOptimizer(0.25)
  >>> opt = hr.AccumulatingOptimizer(sgd, steps=4)
  >>> train_op = opt.minimize(w * w)
  >>> hook = hr.StatusHook(opt, every_n_updates=10)
  >>> with tf.train.MonitoredSession(hooks=[hook]) as session:
  ...   session.run(train_op)  # The hook flushes this one micro-batch.

  Args:
    optimizer: An `AccumulatingOptimizer`, or a wrapper around one.
    every_n_updates: How often to report. The loss and the norm are those of the
      last update, and the throughput is that since the last report.
    output_dir: Where summaries and the last checkpoint go. Give it on the
      chief alone.
    flush_at_end: Whether to flush the last window. If False, the last
      checkpoint keeps it open for the next start.
    log_peak_memory: Whether to report peak memory too, from a trace of the run
      that makes the second update, and of the one before each report.
    loss: A micro-batch's loss; by default, what `minimize` was given. Under a
      strategy, make the hook on each replica, or pass a per-replica value.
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
    found = graph_state.find_graph_states(optimizer)
    if found is None:
      raise ValueError(
        "`optimizer` must be an AccumulatingOptimizer or wrap one, got "
        f"{optimizer!r}. To skip and count without accumulating, use steps=1."
      )
    self._uses = found
    self._optimizer: Any = wrapper.find_accumulator(optimizer)
    self._stack = optimizer
    self._period = arguments.check_positive_int(
      "every_n_updates", every_n_updates
    )
    self._folder = None if output_dir is None else os.fspath(output_dir)
    self._flush_at_end = flush_at_end
    self._log_peak_memory = log_peak_memory
    self._losses = None if loss is None else progress.of_each_replica(loss)
    self._warned_of_xla = self._is_tracing = False

  def begin(self) -> None:
    counters = self._optimizer.counters
    for outer in wrapper.walk_optimizers(self._stack):
      scale = wrapper.traits_of(outer).skips_by
      if scale is not None:
        counters = counters._replace(loss_scale=scale())
    run = self._uses.built("StatusHook").run
    self._outcome, self._steps = run.outcome, run.window.steps
    self._flushes = run.window.flushes
    self._progress = progress.Progress(run.window.takes_mean)
    self._graph = ops.get_default_graph()
    if wrapper.accumulates(self._stack):
      user_warnings.warn_about_chained_ops(run.op)
    if self._steps is None:
      user_warnings.warn_if_never_flushed(run.outcome.op, list(self._flushes))
    tf_sessions.call_before_hooks_end(self._finish)
    self._reading = self._with_step(counters)
    try:
      status = self._optimizer.status
    except ValueError:  # Inside another wrapper's cond. These may lag by a run.
      self._training = self._reading
    else:
      terms = progress.terms(run, self._losses, self._uses.loss_divisor())
      more = [status.weight, status.gradient_norm, *terms]
      if nesting.is_scale_optimizer(self._stack):
        status = status._replace(loss_scale=counters.loss_scale)
      self._training = self._with_step(status, more)
    self._work: Dict[FrozenSet[Operation], Tuple[bool, List[Operation]]] = {}
    self._flush = self._optimizer.flush() if self._flush_at_end else None
    self._spare_saver = None
    if self._folder and not _savers(self._graph):
      self._spare_saver = saver.Saver(sharded=True, max_to_keep=None)

  def _with_step(
    self, report: _Report, more: Sequence[Tensor] = ()
  ) -> _Reading:
    step = training_util.get_global_step()
    if step is None:
      step = report.updates
    else:
      with control_deps.wait_for([report.updates]):
        step = tf_variables.components(step)[0].read_value()
    numbers = [*report, step]
    copies = placement.copy_to_host([*numbers, *more])
    with placement.on_host():
      types = [x.dtype.base_dtype for x in numbers]
      *fields, step = map(math_ops.cast, copies, types)
    return _Reading(type(report)(*fields), step, copies[len(numbers) :])

  def after_create_session(self, session: Session, coord: object) -> None:
    self._last = session.run(self._reading).report
    self._progress.restart()
    self._has_ended = False
    self._first_update = self._last.updates
    self._skipped_at: Deque[int] = collections.deque(maxlen=_MANY_SKIPS)
    self._memory: Optional[report_lib.PeakMemory] = None

  def before_run(self, run_context: session_run_hook.SessionRunContext) -> Any:
    trains, flushes = self._trains_and_flushes(
      run_context.original_args.fetches
    )
    if trains:
      self._feeds = run_context.original_args.feed_dict
    elif not flushes:
      return None
    self._progress.start_clock()
    is_usual = trains or self._steps is None
    self._set_tracing(
      self._log_peak_memory and is_usual and self._is_worth_a_trace()
    )
    options = traces.options() if self._is_tracing else None
    fetches: Dict[str, object] = {}
    if trains:  # Fetching `status` trains.
      fetches["training"] = self._training
    if flushes:
      fetches["flushes"] = self._outcomes(flushes)
    return session_run_hook.SessionRunArgs(fetches, options=options)

  def _outcomes(self, flushes: Sequence[Operation]) -> List[Tensor]:
    """Those of the flushes that stand in no `cond`, and so can be fetched."""
    return [
      self._flushes[op]
      for op in flushes
      if op in self._flushes
      and op.graph is self._graph
      and tf_graphs.control_flow_context(op) is None
    ]

  def _is_worth_a_trace(self) -> bool:
    """The first window is left out: it tunes kernels, and copies slots."""
    done, steps = self._last.updates - self._first_update, self._steps
    is_due = done == 1 or (
      done and (self._last.updates + 1) % self._period == 0
    )
    # A count that is a tensor is not known yet, and a reading may lag.
    is_known = isinstance(steps, int) and self._training is not self._reading
    return bool(is_due) and not (is_known and self._last.micro_step + 1 < steps)

  def _set_tracing(self, tracing: bool) -> None:
    if tracing:
      malloc.map_large_blocks()
    elif self._is_tracing:
      malloc.keep_large_blocks()
    self._is_tracing = tracing

  def _trains_and_flushes(
    self, fetches: object
  ) -> Tuple[bool, List[Operation]]:
    if self._training is self._reading:
      return True, []
    flat = nest.flatten(fetches, expand_composites=True)
    elements = [self._graph.as_graph_element(x) for x in flat if x is not None]
    roots = frozenset(getattr(element, "op", element) for element in elements)
    if roots not in self._work:
      needed = traversal.ancestors(roots)
      # A flush in a functional `cond` is no op of this graph.
      flushes = [
        op
        for op in self._flushes
        if op in needed or op.graph is not self._graph
      ]
      self._work[roots] = self._outcome.op in needed, flushes
    return self._work[roots]

  def after_run(
    self,
    run_context: session_run_hook.SessionRunContext,
    run_values: session_run_hook.SessionRunValues,
  ) -> None:
    if self._is_tracing:
      self._set_tracing(False)
      self._note_memory(run_values.run_metadata)
    results = run_values.results
    if not results:
      return
    if "training" in results:
      now, step, more = results["training"]
      if more:
        self._progress.add(*more[2:])
        if now.applied or now.skipped:
          self._progress.close(now.applied, *more[:2])
    if "flushes" in results:
      now, step, _ = run_context.session.run(self._reading)
      self._note_flushes(results["flushes"], now)
    if now.skipped_updates > self._last.skipped_updates:
      self._note_skip(now)
    if now.updates // self._period > self._last.updates // self._period:
      self._report(now, step)
    self._last = now

  def _note_flushes(self, outcomes: Sequence[Any], now: _Report) -> None:
    for applied, skipped, weight, norm in outcomes:
      if applied or skipped:
        self._progress.close(applied, weight, norm)
    if self._progress.weight and not now.micro_step:  # By one in a `cond`.
      applied = now.updates > self._last.updates
      self._progress.close(applied, self._progress.weight, None)

  def end(self, session: Session) -> None:
    self._finish(session)

  def _finish(self, session: Session) -> None:
    """Flushes and saves, before any other hook saves, evaluates or exports."""
    if self._has_ended:
      return
    self._has_ended = True
    self._set_tracing(False)  # The last run may have met the input's end.
    try:
      if self._flush is not None and session.run(self._reading)[0].micro_step:
        # The update may read a placeholder, such as a fed learning rate.
        fetches = self._flush, self._outcomes([self._flush])
        _, outcomes = session.run(fetches, getattr(self, "_feeds", None))
        self._note_flushes(outcomes, session.run(self._reading).report)
    finally:  # If the flush fails, the checkpoint holds the open window.
      now, step, _ = session.run(self._reading)
      self._report(now, step)
      if self._folder:
        self._save(session, step)

  def _note_memory(self, trace: config_pb2.RunMetadata) -> None:
    found = report_lib.of(trace, self._graph)
    self._memory = max(
      found, self._memory or found, key=lambda x: sum(x.total_bytes.values())
    )
    if not self._warned_of_xla and not found.complete:
      self._warned_of_xla = True
      logging.warning(
        "XLA ran, and a trace does not show its buffers, so peak_memory_mib is "
        "too low. To measure, turn XLA off."
      )

  def _note_skip(self, now: _Report) -> None:
    window = now.updates + now.skipped_updates
    self._skipped_at.append(window)
    span = window - self._skipped_at[0] + 1
    if len(self._skipped_at) == _MANY_SKIPS and span <= _RECENT_WINDOWS:
      logging.warning(
        "%d of the last %d windows were skipped as not finite; the loss scale "
        "is %g. Check the input, the loss and the learning rate.",
        _MANY_SKIPS,
        span,
        now.loss_scale,
      )
      self._skipped_at.clear()

  def _report(self, now: _Report, step: int) -> None:
    values = {
      "updates": now.updates,
      "skipped_updates": now.skipped_updates,
      "loss_scale": now.loss_scale,
      **self._progress.take(),
    }
    memory, self._memory = self._memory, None
    if memory is not None:
      for kind, sizes in (
        ("peak", memory.peak_bytes),
        ("total", memory.total_bytes),
      ):
        for device, size in sizes.items():
          values[f"{kind}_memory_mib{device}"] = round(size / 2**20, 3)
    name = self._optimizer.get_name()
    listed = ", ".join(f"{key} = {value!s}" for key, value in values.items())
    logging.info("%s: %s%s", name, listed, f"\n{memory}" if memory else "")
    if self._folder:
      summary = summary_pb2.Summary()
      for key, value in values.items():
        summary.value.add(tag=f"{name}/{key}", simple_value=float(value))
      writer = writer_cache.FileWriterCache.get(self._folder)
      writer.add_summary(summary, step)
      writer.flush()

  def _save(self, session: Session, step: int) -> None:
    """The stock hook would not save if the global step has stood still."""
    folder: Any = self._folder
    chosen = (_savers(self._graph) or [self._spare_saver])[0]
    earlier = tf_checkpoints.get_checkpoint_state(folder)
    if earlier and not chosen.last_checkpoints:
      chosen.recover_last_checkpoints(earlier.all_model_checkpoint_paths)
    chosen.save(session, os.path.join(folder, "model.ckpt"), global_step=step)


def _savers(graph: Graph) -> Any:
  return graph.get_collection(ops.GraphKeys.SAVERS)
