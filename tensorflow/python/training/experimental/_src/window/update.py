"""The update at the end of a window, in the order in which it runs:

sum over replicas, divide, test for finiteness, transform, apply, `on_update`,
clear.
"""

import contextlib
from typing import Callable, Iterator, List, Optional, Sequence

from tensorflow.python.framework import dtypes
from tensorflow.python.ops import array_ops, math_ops

from ..base import tf_compat, tf_variables
from ..base.aliases import Effect, Effects, Gradient, Tensor, Variable
from ..distribute import all_reduce
from ..gradients import finiteness, gradient_ops, transforms, weighting
from ..gradients.totals import Totals
from ..graph import branching, collected, fills, ordering
from . import (
  apply,
  buffers,
  counters,
  dynamic_embedding,
  layout,
  staging,
  status,
)
from . import settings as settings_lib


class Update:
  """Builds the ops of one window's update, in cross-replica context."""

  def __init__(
    self,
    settings: settings_lib.Settings,
    apply_fn: apply.Function,
    summed: layout.Layout,
    reducer: all_reduce.Reducer,
    counts: counters.Counters,
    held: Optional[buffers.Buffers],
    name: str,
  ) -> None:
    self._settings = settings
    self._apply_fn = apply_fn
    self._layout = summed
    self._reducer = reducer
    self._counters = counts
    self._buffers = held
    self._staging = staging.Staging(held.holders() if held else [])
    self._name = name
    self._name_scope = branching.name_scope()

  def build(
    self, each: Sequence[Totals], global_step: Optional[Variable]
  ) -> Tensor:
    """Updates by each local replica's totals; returns what `outcome` takes."""
    with self._reducer.replicas.on(0):
      # Sum over replicas, and divide.
      first, *others = each
      first = first._replace(weight=self._counters.begin_update(first.weight))
      totals = self._reducer.sum(
        [first, *others], self._name, self._buffers is not None
      )
      gradients = list(map(gradient_ops.merge_rows, totals.gradients))
      if self._settings.reduction == "mean":
        mean = weighting.dividing_by(totals.weight)
        gradients = self._staging.mapped(mean, gradients)
      else:  # Not before the update has been counted as begun.
        with branching.following([totals.weight]):
          gradients = self._staging.mapped(lambda total: total, gradients)

      # Test for finiteness, which moves the scale; then transform and apply.
      occupied = math_ops.not_equal(totals.weight, 0)
      overflows, norm = finiteness.examine(gradients, totals.statistics)
      good = self._counters.move_scale(
        occupied & math_ops.is_finite(totals.weight),
        _none(overflows[: len(gradients)]),
        gradients,
      )
      faults = branching.cond(
        good & _none(overflows),
        lambda: self._transform_and_apply(
          gradients, totals.statistics, global_step
        ),
        lambda: array_ops.identity(overflows),
        large=True,
      )
      applied = good & _none(faults)
      skipped = occupied & math_ops.logical_not(applied)

      with branching.following([self._counters.record(applied, skipped)]):
        finished = array_ops.identity(applied)
      on_update = self._settings.on_update
      if on_update:
        # In a cond of its own, so that a reference variable's value is sent to
        # other devices only after the update.
        finished = branching.when(finished, lambda: self._after(on_update))

      # Clear; only then may the run fail for too many skips.
      with branching.following([finished]):
        cleared = self._counters.clear(
          self._buffers.clear() if self._buffers else None
        )
      with branching.following([cleared]):
        too_many = skipped & self._counters.is_at_limit()
        norm = array_ops.where_v2(occupied, norm, array_ops.zeros_like(norm))
        fields = [
          *status.Outcome(applied, skipped, totals.weight, norm),
          too_many,
        ]
        head = tf_compat.stack(
          [math_ops.cast(x, dtypes.float64) for x in fields]
        )
        return array_ops.concat(
          [head, math_ops.cast(faults, dtypes.float64)], 0
        )

  def idle(self) -> Tensor:
    """In place of `build`, for a run that does not update."""
    return status.no_update(1 + len(self._layout.owners()))

  def outcome(self, built: Tensor) -> Tensor:
    """An `Outcome` as a vector, which fails the run after too many skips."""
    size = status.OUTCOME_SIZE
    checked = self._counters.check_skips(built[size:], self._layout.owners())
    return branching.after([checked], built[:size])

  def _transform_and_apply(
    self,
    gradients: List[Gradient],
    statistics: List[Tensor],
    global_step: Optional[Variable],
  ) -> Tensor:
    """Applies the gradients, or else returns which have ceased to be finite."""
    variables = self._layout.variables
    gradients = self._staging.reread(gradients)
    pairs = list(map(dynamic_embedding.as_pair, gradients, variables))
    places = {id(variable): i for i, (_, variable) in enumerate(pairs)}
    tested = {id(gradient_ops.values(gradient)) for gradient, _ in pairs}
    start = ordering.mark()
    with self._users_scope():
      pairs = apply.transformed(self._settings.transform, pairs)
    replaced = self._staging.replace(
      gradients,
      {places[id(v)]: g for g, v in pairs if id(g) not in tested},
      start,
    )
    if all(map(transforms.keeps_finite, self._settings.transform)):
      tested = {id(gradient_ops.values(gradient)) for gradient, _ in pairs}
    pairs = [(gradient_ops.cast(g, v.dtype), v) for g, v in pairs]

    def apply_all() -> Effect:
      own = [(gradient_ops.local(g), v) for g, v in pairs]
      with self._users_scope():
        applied = apply.once(
          self._apply_fn, own, global_step, self._reducer.replicas
        )
      with branching.following([applied]):
        moved = [
          each.apply(total)
          for each, total in zip(self._layout.statistics, statistics)
        ]
      return branching.group([applied, moved])

    changed = [p for p in pairs if id(gradient_ops.values(p[0])) not in tested]
    size = len(gradients) + len(statistics)
    if not changed:
      return branching.after(
        [apply_all(), *replaced], array_ops.zeros([size], dtypes.bool)
      )
    found = finiteness.examine([gradient for gradient, _ in changed]).faults
    faults = math_ops.unsorted_segment_sum(
      math_ops.cast(found, dtypes.int32),
      [places[id(variable)] for _, variable in changed],
      size,
    )
    return branching.after(
      [branching.when(_none(found), apply_all, large=True), *replaced],
      faults > 0,
    )

  def _after(self, on_update: Callable[[], Effects]) -> Effect:
    cached = filter(tf_variables.is_cached, tf_variables.all_variables())
    with self._users_scope(), tf_variables.reading_afresh(cached):
      return apply.on_update_op(on_update)

  @contextlib.contextmanager
  def _users_scope(self) -> Iterator[None]:
    """Where a transform, the optimizer and `on_update` are built."""
    with collected.as_if_unwrapped(self._name_scope), fills.for_new_variables():
      yield


def _none(flags: Tensor) -> Tensor:
  return ~math_ops.reduce_any(flags)
