"""Builds the update that ends a window of micro-batches.

The update runs these stages in order: sum over replicas, test for finiteness,
divide, `transform`, apply, `on_update`, and clear the sums.
"""

import contextlib
from typing import (
  Callable,
  ContextManager,
  Dict,
  Iterator,
  List,
  NamedTuple,
  Optional,
  Sequence,
  Set,
  Tuple,
)

import numpy as np
from tensorflow.python.framework import dtypes
from tensorflow.python.ops import array_ops, math_ops

from ..compat import tf_compat, tf_variables
from ..compat.type_aliases import (
  GradAndVar,
  Gradient,
  MaybeOp,
  MaybeOps,
  Operation,
  Tensor,
  Transform,
  Variable,
)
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
  traversal,
  variable_access,
)
from ..offloading import host_update
from . import apply, dynamic_embedding, large_sums, status, sums
from . import counters as counters_lib
from . import settings as settings_lib
from .layout import Layout


class _Step(NamedTuple):
  """What an update needs beside the gradients."""

  transforms: Sequence[Transform]
  statistics: List[Tensor]
  global_step: Optional[Variable]


class Update:
  """Builds the ops of one window's update, in cross-replica context.

  The update's result is one float64 vector, so that it can leave a `cond`. It
  holds a `status.Outcome`, then whether there were too many skips, and then,
  for each gradient and statistic, whether it was not finite.
  """

  def __init__(
    self,
    settings: settings_lib.Settings,
    apply_fn: apply.ApplyFn,
    layout: Layout,
    reducer: all_reduce.Reducer,
    counters: counters_lib.Counters,
    window_sums: Optional[sums.WindowSums],
    on_host: Optional[host_update.HostUpdate],
    name: str,
  ) -> None:
    self._on_host = on_host
    self._sums_device = window_sums.device if window_sums else None
    self._settings = settings
    self._apply_fn = apply_fn
    self._layout = layout
    self._reducer = reducer
    self._counters = counters
    self._sums = window_sums
    self._large_sums = large_sums.LargeSums(
      window_sums.dense_variables() if window_sums else []
    )
    self._name = name
    self._name_scope = name_scopes.current_scope()
    self._optimizer_ops: Optional[List[Operation]] = None

  @contextlib.contextmanager
  def record_optimizer_ops(self) -> Iterator[List[Operation]]:
    """Yields a list for the ops that `transform` and the optimizer build."""
    self._optimizer_ops = []
    try:
      yield self._optimizer_ops
    finally:
      self._optimizer_ops = None

  def build(
    self, per_replica: Sequence[Totals], global_step: Optional[Variable]
  ) -> Tensor:
    """Updates by the local replicas' sums, and returns the result vector."""
    with self._reducer.replicas.on_device(0):
      totals = self._sum_over_replicas(per_replica)
      divisor = totals.weight if self._settings.takes_mean else None
      with self._beside_sums():
        totals = totals._replace(gradients=self._merge_gradients(totals))
        overflows, norm = finiteness.compute_stats(
          totals.gradients, totals.statistics, divisor
        )
      has_weight = math_ops.not_equal(totals.weight, 0)
      divide = weighting.make_divider(divisor)

      def apply_sums() -> Tensor:
        with self._beside_sums():
          return self._apply_sums(totals, norm, divisor, global_step)

      may_apply = self._counters.update_loss_scale(
        has_weight & math_ops.is_finite(totals.weight),
        _none_true(overflows[: len(totals.gradients)]),
        map(divide, totals.gradients),
      )
      faults = control_flow.cond(
        may_apply & _none_true(overflows),
        apply_sums,
        lambda: control_deps.identity_after(
          self._large_sums.clear(), overflows
        ),
        large=True,
      )
      applied = may_apply & _none_true(faults)
      skipped = has_weight & math_ops.logical_not(applied)

      # A run may fail for too many skips only once the window is empty again.
      with control_deps.wait_for([self._finish_window(applied, skipped)]):
        too_many_skips = skipped & self._counters.is_at_skip_limit()
        norm = array_ops.where_v2(has_weight, divide(norm), np.float64(0))
        outcome = status.Outcome(applied, skipped, totals.weight, norm)
        scalars = tf_compat.stack(
          [math_ops.cast(x, dtypes.float64) for x in (*outcome, too_many_skips)]
        )
        return array_ops.concat(
          [scalars, math_ops.cast(faults, dtypes.float64)], 0
        )

  def idle_result(self) -> Tensor:
    """Returns the result vector of a run that does not update."""
    return status.no_update(padding=1 + len(self._layout.owners()))

  def check_outcome(self, result: Tensor) -> Tensor:
    """Returns a result's `Outcome`, and fails the run after too many skips."""
    size = status.OUTCOME_SIZE
    check = self._counters.check_skips(result[size:], self._layout.owners())
    return control_deps.identity_after([check], result[:size])

  def _sum_over_replicas(self, per_replica: Sequence[Totals]) -> Totals:
    first, *others = per_replica
    first = first._replace(weight=self._counters.begin_update(first.weight))
    return self._reducer.sum(
      [first, *others], self._name, self._sums is not None, self._sums_device
    )

  def _beside_sums(self) -> ContextManager[None]:
    """Keeps the work on the gradients on the host, if their sums are there."""
    if not self._sums_device:
      return contextlib.nullcontext()
    return variable_access.compute_on(self._sums_device)

  def _merge_gradients(self, totals: Totals) -> List[Gradient]:
    """Merges duplicate rows, and stores the large sums over all replicas."""
    gradients = list(map(gradient_ops.merge_duplicate_rows, totals.gradients))
    if self._reducer.is_identity:
      return gradients
    # No sum may be overwritten before the update has been counted as begun.
    with control_deps.wait_for([totals.weight]):
      return self._large_sums.map_and_store(lambda total: total, gradients)

  def _make_divider(
    self, totals: Sequence[Gradient], norm: Tensor, divisor: Optional[Tensor]
  ) -> Tuple[Callable[[Gradient], Gradient], Sequence[Transform]]:
    """Returns a function from a sum to its gradient, and the transforms left.

    A clip by the global norm that comes first becomes a part of the division.
    """
    transforms = self._settings.transform
    limit = None
    if transforms:
      limit = clip_transforms.find_global_norm_limit(transforms[0])
    if limit is None or len({x.dtype for x in totals}) > 1:
      return weighting.make_divider(divisor), transforms
    divide = clip_transforms.make_clipping_divider(totals, norm, divisor, limit)
    return divide, transforms[1:]

  def _apply_sums(
    self,
    totals: Totals,
    norm: Tensor,
    divisor: Optional[Tensor],
    global_step: Optional[Variable],
  ) -> Tensor:
    """Applies finite sums, and empties the large ones.

    Returns:
      For each gradient and statistic, whether `transform` or a cast has
      overflowed it. Nothing is applied then.
    """
    variables = self._layout.variables
    gradients = self._large_sums.reread(totals.gradients)
    divide, transforms = self._make_divider(gradients, norm, divisor)
    step = _Step(transforms, totals.statistics, global_step)
    stays_finite = all(
      map(clip_transforms.preserves_finiteness, transforms)
    ) and all(
      g.dtype == v.dtype.base_dtype for g, v in zip(gradients, variables)
    )
    start = ordering.mark_position()
    if start is not None and stays_finite:
      return self._apply_in_turns(gradients, divide, step, start)
    gradients = self._large_sums.map_and_store(divide, gradients)
    faults = self._test_and_apply(gradients, step)
    with control_deps.wait_for([faults]):
      return control_deps.identity_after(self._large_sums.clear(), faults)

  def _apply_in_turns(
    self,
    totals: List[Gradient],
    divide: Callable[[Gradient], Gradient],
    step: _Step,
    start: Operation,
  ) -> Tensor:
    """Divides and clips each sum only when its variable is next to change."""
    gradients = list(map(divide, totals))
    pairs = self._transform(gradients, step)
    applied, delayed = self._apply(list(pairs.values()), step, start)
    # An optimizer that clips by the global norm needs all gradients at once.
    early = {
      index: gradient
      for index, (gradient, _) in pairs.items()
      if gradient is not totals[index]
      and gradient_ops.values(gradients[index]).op not in delayed
    }
    stored = self._large_sums.store(early, gradients)
    intact = set(pairs).difference(early) if self._reducer.is_identity else ()
    with control_deps.wait_for([applied, *stored]):
      cleared = self._large_sums.clear(finite=intact)
    return control_deps.identity_after(
      [applied, *cleared], array_ops.zeros([self._count_sums()], dtypes.bool)
    )

  def _test_and_apply(self, gradients: List[Gradient], step: _Step) -> Tensor:
    """Transforms and casts the gradients; if all are finite, applies them."""
    finite_ids = {id(gradient_ops.values(g)) for g in gradients}
    start = ordering.mark_position()
    transformed = self._transform(gradients, step)
    stored = self._large_sums.store(
      {i: g for i, (g, _) in transformed.items() if id(g) not in finite_ids},
      gradients,
    )
    self._large_sums.stagger_stores(start)
    if all(map(clip_transforms.preserves_finiteness, step.transforms)):
      finite_ids = {id(gradient_ops.values(g)) for g, _ in transformed.values()}
    pairs = {
      index: (gradient_ops.cast(gradient, variable.dtype), variable)
      for index, (gradient, variable) in transformed.items()
    }

    def apply_all() -> MaybeOp:
      return self._apply(list(pairs.values()), step)[0]

    untested = {
      index: gradient
      for index, (gradient, _) in pairs.items()
      if id(gradient_ops.values(gradient)) not in finite_ids
    }
    if not untested:
      return control_deps.identity_after(
        [apply_all(), *stored],
        array_ops.zeros([self._count_sums()], dtypes.bool),
      )
    overflows = finiteness.compute_stats(list(untested.values())).is_nonfinite
    overflow_counts = math_ops.unsorted_segment_sum(
      math_ops.cast(overflows, dtypes.int32), list(untested), self._count_sums()
    )
    applied = control_flow.run_if(_none_true(overflows), apply_all, large=True)
    return control_deps.identity_after([applied, *stored], overflow_counts > 0)

  def _transform(
    self, gradients: List[Gradient], step: _Step
  ) -> Dict[int, GradAndVar]:
    """Returns the transformed pairs, each under the index of its sum."""
    variables = self._layout.variables
    pairs = list(map(dynamic_embedding.to_trainable_pair, gradients, variables))
    index_of = {id(variable): i for i, (_, variable) in enumerate(pairs)}
    with self._optimizer_scope():
      pairs = apply.run_transforms(step.transforms, pairs)
    return {index_of[id(pair[1])]: pair for pair in pairs}

  def _apply(
    self,
    pairs: List[GradAndVar],
    step: _Step,
    start: Optional[Operation] = None,
  ) -> Tuple[MaybeOp, Set[Operation]]:
    """Like `apply.apply_gradients`, but then updates the layers' statistics."""
    pairs = [(gradient_ops.capture_locally(g), v) for g, v in pairs]
    with self._optimizer_scope():
      applied, delayed = apply.apply_gradients(
        self._apply_fn,
        pairs,
        step.global_step,
        self._reducer.replicas,
        start,
        self._on_host,
      )
    with control_deps.wait_for([applied]):
      layer_updates = [
        statistic.apply(total)
        for statistic, total in zip(self._layout.statistics, step.statistics)
      ]
    return control_deps.group([applied, layer_updates]), delayed

  def _count_sums(self) -> int:
    return len(self._layout.owners())

  def _finish_window(self, applied: Tensor, skipped: Tensor) -> MaybeOp:
    """Counts the update, runs `on_update`, and empties the window."""
    counted = self._counters.record_update(applied, skipped)
    finished = control_deps.identity_after([counted], applied)
    on_update = self._settings.on_update
    if on_update:
      # This has a cond of its own, so that a reference variable's value is sent
      # to other devices only after the update.
      finished = control_flow.run_if(
        finished, lambda: self._build_on_update(on_update)
      )
    with control_deps.wait_for([finished]):
      cleared = None
      if self._sums:
        cleared = self._sums.clear(self._large_sums.list_variables())
      return self._counters.clear(cleared)

  def _build_on_update(self, on_update: Callable[[], MaybeOps]) -> MaybeOp:
    # A caching device would hand `on_update` the values from before the update.
    cached = filter(
      tf_variables.has_caching_device, tf_variables.all_variables()
    )
    with self._user_code_scope(), tf_variables.bypass_snapshots(cached):
      return apply.build_on_update(on_update)

  @contextlib.contextmanager
  def _optimizer_scope(self) -> Iterator[None]:
    """Surrounds the calls of `transform` and the optimizer."""
    list_new_ops = traversal.watch_new_ops()
    with self._user_code_scope():
      yield
    if self._optimizer_ops is not None:
      self._optimizer_ops += list_new_ops()

  @contextlib.contextmanager
  def _user_code_scope(self) -> Iterator[None]:
    """Surrounds the calls of `transform`, the optimizer and `on_update`."""
    with graph_collections.hide_enclosing_cond(self._name_scope):
      with fills.fill_initial_values():
        yield


def _none_true(flags: Tensor) -> Tensor:
  return ~math_ops.reduce_any(flags)
