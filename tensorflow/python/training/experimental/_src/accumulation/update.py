"""The update at the end of a window, in the order in which it runs:

sum over replicas, divide, test for finiteness, transform, apply, `on_update`,
clear.
"""

import contextlib
from typing import Callable, Iterator, List, Optional, Sequence

from tensorflow.python.framework import dtypes
from tensorflow.python.ops import array_ops, math_ops

from ..compat import tf_compat, tf_variables
from ..compat.type_aliases import Gradient, MaybeOp, MaybeOps, Tensor, Variable
from ..distribute import all_reduce
from ..gradients import clip_transforms, finiteness, gradient_ops, weighting
from ..gradients.weighting import Totals
from ..graph import (
  control_deps,
  control_flow,
  fills,
  graph_collections,
  name_scopes,
  ordering,
)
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
    self._name_scope = name_scopes.current_scope()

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
      gradients = list(map(gradient_ops.merge_duplicate_rows, totals.gradients))
      if self._settings.reduction == "mean":
        mean = weighting.make_divider(totals.weight)
        gradients = self._staging.mapped(mean, gradients)
      else:  # Not before the update has been counted as begun.
        with control_deps.wait_for([totals.weight]):
          gradients = self._staging.mapped(lambda total: total, gradients)

      # Test for finiteness, which moves the scale; then transform and apply.
      occupied = math_ops.not_equal(totals.weight, 0)
      overflows, norm = finiteness.compute_stats(gradients, totals.statistics)
      good = self._counters.move_scale(
        occupied & math_ops.is_finite(totals.weight),
        _none(overflows[: len(gradients)]),
        gradients,
      )
      faults = control_flow.cond(
        good & _none(overflows),
        lambda: self._transform_and_apply(
          gradients, totals.statistics, global_step
        ),
        lambda: array_ops.identity(overflows),
        large=True,
      )
      applied = good & _none(faults)
      skipped = occupied & math_ops.logical_not(applied)

      with control_deps.wait_for([self._counters.record(applied, skipped)]):
        finished = array_ops.identity(applied)
      on_update = self._settings.on_update
      if on_update:
        # In a cond of its own, so that a reference variable's value is sent to
        # other devices only after the update.
        finished = control_flow.run_if(finished, lambda: self._after(on_update))

      # Clear; only then may the run fail for too many skips.
      with control_deps.wait_for([finished]):
        cleared = self._counters.clear(
          self._buffers.clear() if self._buffers else None
        )
      with control_deps.wait_for([cleared]):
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
    return control_deps.identity_after([checked], built[:size])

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
    start = ordering.mark_position()
    with self._users_scope():
      pairs = apply.transformed(self._settings.transform, pairs)
    replaced = self._staging.replace(
      gradients,
      {places[id(v)]: g for g, v in pairs if id(g) not in tested},
      start,
    )
    if all(map(clip_transforms.preserves_finiteness, self._settings.transform)):
      tested = {id(gradient_ops.values(gradient)) for gradient, _ in pairs}
    pairs = [(gradient_ops.cast(g, v.dtype), v) for g, v in pairs]

    def apply_all() -> MaybeOp:
      own = [(gradient_ops.capture_locally(g), v) for g, v in pairs]
      with self._users_scope():
        applied = apply.once(
          self._apply_fn, own, global_step, self._reducer.replicas
        )
      with control_deps.wait_for([applied]):
        moved = [
          each.apply(total)
          for each, total in zip(self._layout.statistics, statistics)
        ]
      return control_deps.group([applied, moved])

    changed = [p for p in pairs if id(gradient_ops.values(p[0])) not in tested]
    size = len(gradients) + len(statistics)
    if not changed:
      return control_deps.identity_after(
        [apply_all(), *replaced], array_ops.zeros([size], dtypes.bool)
      )
    found = finiteness.compute_stats(
      [gradient for gradient, _ in changed]
    ).faults
    faults = math_ops.unsorted_segment_sum(
      math_ops.cast(found, dtypes.int32),
      [places[id(variable)] for _, variable in changed],
      size,
    )
    return control_deps.identity_after(
      [control_flow.run_if(_none(found), apply_all, large=True), *replaced],
      faults > 0,
    )

  def _after(self, on_update: Callable[[], MaybeOps]) -> MaybeOp:
    cached = filter(
      tf_variables.has_caching_device, tf_variables.all_variables()
    )
    with self._users_scope(), tf_variables.bypass_snapshots(cached):
      return apply.on_update_op(on_update)

  @contextlib.contextmanager
  def _users_scope(self) -> Iterator[None]:
    """Where a transform, the optimizer and `on_update` are built."""
    with graph_collections.hide_enclosing_cond(
      self._name_scope
    ), fills.fill_initial_values():
      yield


def _none(flags: Tensor) -> Tensor:
  return ~math_ops.reduce_any(flags)
