"""One optimizer's window in one graph, in the order in which it runs:

accumulate, sum over replicas, divide, test for finiteness, transform, apply,
`on_update`, clear.
"""

from typing import Any, Callable, List, NamedTuple, Optional, Sequence

from absl import logging
from tensorflow.python.framework import constant_op, dtypes
from tensorflow.python.ops import array_ops, math_ops

from ..base import tf_compat
from ..distribute import all_reduce as exchange
from ..distribute import replicas
from ..gradients import finiteness, gradient_ops
from ..graph import branching, shared_variables
from ..optimizers import wrapper
from . import apply as callbacks
from . import buffers, dynamic_embedding, state, sums
from . import counters as ledger
from . import locking as turns
from . import micro_batch as intake


class Settings(NamedTuple):
  """The arguments of `AccumulatingOptimizer`, checked."""

  optimizer: Any
  steps: Any
  transforms: Sequence[Callable[..., Any]]
  reduction: str
  all_reduce: Optional[Callable[..., Any]]
  on_update: Optional[Callable[[], Any]]
  max_consecutive_skips: Optional[int]
  name: str


class Window:
  """Makes the state, and in cross-replica context the ops that use it."""

  def __init__(
    self, settings: Settings, loss_scale: Any, like: intake.MicroBatch
  ) -> None:
    self._settings = settings
    self._variables = [variable for _, variable in like.pairs]
    self._tallies = like.tallies
    self._layout = like.layout()
    self._global_step = None
    self._name_scope = branching.name_scope()
    self._shared = shared_variables.SharedVariables()

    devices = [buffers.device_of(variable) for variable in self._variables]
    tables = [dynamic_embedding.table_of(v) for v in self._variables]
    tables = [table for table in tables if table is not None]
    self.replicas = replicas.Replicas(
      devices + [device for table in tables for device in table.devices]
    )
    saved = not (
      self.replicas.spans_workers
      or self.replicas.uses_servers
      or settings.all_reduce
    )
    self._exchange = exchange.Exchange(
      self.replicas, settings.all_reduce, has_tables=bool(tables)
    )
    self.state = state.State(settings.name, self.replicas, saved)
    self._turns = turns.Turns(self.state.prefix, self.replicas)
    self._buffers: Any = None
    if not (isinstance(settings.steps, int) and settings.steps == 1):
      self._buffers = buffers.Buffers(self.state, self.replicas, like)
      self._exchange.make_state(self.state)
      if not saved:
        logging.warning(
          "Each process has its own window, which checkpoints cannot hold. A "
          "restart drops the open window's sums and count together."
        )
    self.ledger = ledger.Ledger(
      self.state,
      devices[0],
      loss_scale,
      settings.max_consecutive_skips,
      accumulates=self._buffers is not None,
    )

  def step(
    self, batches: Sequence[intake.MicroBatch], global_step: Any
  ) -> tf_compat.Tensor:
    """Adds a micro-batch per local replica; returns [applied, skipped]."""
    for batch in batches:
      batch.match(self._layout)
    self._global_step = global_step
    if self._buffers is None:
      own = []
      for i, batch in enumerate(batches):
        with self.replicas.on(i):
          terms = buffers.terms(batch, self.replicas.count)
          own.append([weighting.weigh(value) for value, weighting in terms])
      with self._shared.building():
        return self._close(own)

    # Nothing is added until the input has proved good, so that a run that
    # fails on it, as at its end, leaves the window as it was.
    steps = intake.steps_in_run(self._settings.steps)
    inputs = [batch.inputs() for batch in batches]
    inputs.append([self._turns.claim_run(), self._exchange.meet()])
    if not isinstance(steps, int):
      inputs.append([steps])

    def add_and_close() -> tf_compat.Tensor:
      with branching.following([self.ledger.begin_micro_step()]):
        added = self._buffers.add(batches)
      with branching.following([branching.group(added)]):
        count = self.ledger.count_micro_step()
      return self._close_if(count >= steps)

    return self._turns.take(branching.group(inputs), add_and_close)

  def flush(self) -> Any:
    """An op that closes the window unless it is empty. Any context will do."""
    if self._buffers is None:
      return branching.group([])

    def build() -> Any:
      claim = self._turns.claim_run() if branching.is_unconditional() else None
      outcome = self._turns.take(
        claim, lambda: self._close_if(self.ledger.micro_step() > 0)
      )
      return branching.group(outcome, self.state.prefix + "/flush")

    return self.replicas.across(build)

  def _close_if(self, due: tf_compat.Tensor) -> tf_compat.Tensor:
    with self._shared.building():
      return branching.cond(
        due, lambda: self._close(self._buffers.read()), _neither
      )

  def _close(self, held: List[List[Any]]) -> tf_compat.Tensor:
    with self.replicas.on(0):
      # Sum over replicas, and divide.
      held[0][-1] = self.ledger.begin_close(held[0][-1])
      *totals, weight = self._exchange.sum(held, self.state.prefix)
      count = len(self._variables)
      gradients = [gradient_ops.merge_rows(total) for total in totals[:count]]
      if self._settings.reduction == "mean":
        gradients = sums.divide(gradients, weight)
      tallies = totals[count:]

      # Test for finiteness, which moves the scale; then transform and apply.
      occupied = math_ops.not_equal(weight, 0)
      overflows = finiteness.faults(gradients + tallies)
      good = self.ledger.judge(
        occupied & math_ops.is_finite(weight),
        _none(overflows[:count]),
        gradients,
      )
      faults = branching.cond(
        good & _none(overflows),
        lambda: self._transform_and_apply(gradients, tallies),
        lambda: array_ops.identity(overflows),
      )
      applied = good & _none(faults)
      skipped = occupied & ~applied

      with branching.following([self.ledger.record(applied, skipped)]):
        finished = array_ops.identity(applied)
      if self._settings.on_update:
        # In a cond of its own, so that a reference variable's value is sent to
        # other devices only after the update.
        finished = branching.when(finished, self._on_update)

      # Clear, and only then fail if there were too many skips.
      with branching.following([finished]):
        cleared = self.ledger.clear(self._buffers and self._buffers.clear())
      with branching.following([cleared]):
        owners = self._variables + [tally.owner for tally in self._tallies]
        checked = self.ledger.check_skips(skipped, owners, faults)
        return branching.after([checked], tf_compat.stack([applied, skipped]))

  def _transform_and_apply(
    self, gradients: List[Any], tallies: List[Any]
  ) -> tf_compat.Tensor:
    """Applies the gradients, or else returns which have ceased to be finite."""
    pairs = list(map(dynamic_embedding.as_pair, gradients, self._variables))
    places = {id(variable): i for i, (_, variable) in enumerate(pairs)}
    tested = {id(gradient_ops.values(gradient)) for gradient, _ in pairs}
    with wrapper.as_if_unwrapped(self._name_scope):
      pairs = callbacks.transformed(self._settings.transforms, pairs)
    pairs = [(gradient_ops.cast(g, v.dtype), v) for g, v in pairs]

    def apply() -> Any:
      with wrapper.as_if_unwrapped(self._name_scope):
        applied = callbacks.apply(
          self._settings.optimizer, pairs, self._global_step, self.replicas
        )
      with branching.following([applied]):
        moved = [t.apply(total) for t, total in zip(self._tallies, tallies)]
      return branching.group([applied, moved])

    changed = [p for p in pairs if id(gradient_ops.values(p[0])) not in tested]
    size = len(gradients) + len(tallies)
    if not changed:
      return branching.after([apply()], array_ops.zeros([size], dtypes.bool))
    found = finiteness.faults([gradient for gradient, _ in changed])
    faults = math_ops.unsorted_segment_sum(
      math_ops.cast(found, dtypes.int32),
      [places[id(variable)] for _, variable in changed],
      size,
    )
    return branching.after([branching.when(_none(found), apply)], faults > 0)

  def _on_update(self) -> Any:
    with wrapper.as_if_unwrapped(self._name_scope):
      return callbacks.on_update_op(self._settings.on_update)


def _none(flags: tf_compat.Tensor) -> tf_compat.Tensor:
  return ~math_ops.reduce_any(flags)


def _neither() -> tf_compat.Tensor:
  return constant_op.constant([False, False])
