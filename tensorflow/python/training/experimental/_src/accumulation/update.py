"""Builds the update that ends a window of micro-batches.

The update runs these stages in order: sum over replicas, divide, test for
finiteness, `transform`, apply, `on_update`, and clear the sums.
"""

import contextlib
from typing import Callable, Dict, Iterator, List, Optional, Sequence

from tensorflow.python.framework import dtypes
from tensorflow.python.ops import array_ops, math_ops

from ..compat import tf_compat, tf_variables
from ..compat.type_aliases import (
  Gradient,
  MaybeOp,
  MaybeOps,
  Operation,
  Tensor,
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
  placement,
)
from . import apply, dynamic_embedding, status, sums
from . import counters as counters_lib
from . import settings as settings_lib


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
    layout: sums.Layout,
    reducer: all_reduce.Reducer,
    counters: counters_lib.Counters,
    window_sums: Optional[sums.WindowSums],
    name: str,
  ) -> None:
    self._settings = settings
    self._apply_fn = apply_fn
    self._layout = layout
    self._reducer = reducer
    self._counters = counters
    self._sums = window_sums
    self._buffers = _GradientBuffers(
      window_sums.dense_variables() if window_sums else []
    )
    self._name = name
    self._name_scope = name_scopes.current_scope()

  def build(
    self, per_replica: Sequence[Totals], global_step: Optional[Variable]
  ) -> Tensor:
    """Updates by the local replicas' sums, and returns the result vector."""
    with self._reducer.replicas.on_device(0):
      totals = self._sum_over_replicas(per_replica)
      gradients = self._reduce_gradients(totals)

      has_weight = math_ops.not_equal(totals.weight, 0)
      overflows, norm = finiteness.compute_stats(gradients, totals.statistics)
      may_apply = self._counters.update_loss_scale(
        has_weight & math_ops.is_finite(totals.weight),
        _none_true(overflows[: len(gradients)]),
        gradients,
      )
      faults = control_flow.cond(
        may_apply & _none_true(overflows),
        lambda: self._transform_and_apply(
          gradients, totals.statistics, global_step
        ),
        lambda: array_ops.identity(overflows),
        large=True,
      )
      applied = may_apply & _none_true(faults)
      skipped = has_weight & math_ops.logical_not(applied)

      # A run may fail for too many skips only once the window is empty again.
      with control_deps.wait_for([self._finish_window(applied, skipped)]):
        too_many_skips = skipped & self._counters.is_at_skip_limit()
        norm = array_ops.where_v2(has_weight, norm, array_ops.zeros_like(norm))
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
      [first, *others], self._name, self._sums is not None
    )

  def _reduce_gradients(self, totals: Totals) -> List[Gradient]:
    """Merges duplicate rows, and divides by the weight if a mean is wanted."""
    gradients = list(map(gradient_ops.merge_duplicate_rows, totals.gradients))
    if self._settings.takes_mean:
      divide = weighting.make_divider(totals.weight)
      return self._buffers.map_in_place(divide, gradients)
    # No sum may be overwritten before the update has been counted as begun.
    with control_deps.wait_for([totals.weight]):
      return self._buffers.map_in_place(lambda total: total, gradients)

  def _transform_and_apply(
    self,
    gradients: List[Gradient],
    statistics: List[Tensor],
    global_step: Optional[Variable],
  ) -> Tensor:
    """Applies finite gradients, unless `transform` or a cast overflows them.

    Returns:
      For each gradient and statistic, whether it has overflowed.
    """
    transforms = self._settings.transform
    gradients = self._buffers.reread(gradients)
    pairs = list(
      map(
        dynamic_embedding.to_trainable_pair, gradients, self._layout.variables
      )
    )
    index_of = {id(variable): i for i, (_, variable) in enumerate(pairs)}
    finite_ids = {id(gradient_ops.values(g)) for g, _ in pairs}
    start = ordering.mark_position()
    with self._user_code_scope():
      pairs = apply.run_transforms(transforms, pairs)
    stored = self._buffers.replace(
      gradients,
      {index_of[id(v)]: g for g, v in pairs if id(g) not in finite_ids},
      start,
    )
    if all(map(clip_transforms.preserves_finiteness, transforms)):
      finite_ids = {id(gradient_ops.values(g)) for g, _ in pairs}
    pairs = [(gradient_ops.cast(g, v.dtype), v) for g, v in pairs]

    def apply_all() -> MaybeOp:
      local_pairs = [(gradient_ops.capture_locally(g), v) for g, v in pairs]
      with self._user_code_scope():
        applied = apply.apply_gradients(
          self._apply_fn, local_pairs, global_step, self._reducer.replicas
        )
      with control_deps.wait_for([applied]):
        layer_updates = [
          statistic.apply(total)
          for statistic, total in zip(self._layout.statistics, statistics)
        ]
      return control_deps.group([applied, layer_updates])

    untested = [
      (g, v) for g, v in pairs if id(gradient_ops.values(g)) not in finite_ids
    ]
    num_sums = len(gradients) + len(statistics)
    if not untested:
      return control_deps.identity_after(
        [apply_all(), *stored], array_ops.zeros([num_sums], dtypes.bool)
      )
    overflows = finiteness.compute_stats([g for g, _ in untested]).is_nonfinite
    overflow_counts = math_ops.unsorted_segment_sum(
      math_ops.cast(overflows, dtypes.int32),
      [index_of[id(variable)] for _, variable in untested],
      num_sums,
    )
    applied = control_flow.run_if(_none_true(overflows), apply_all, large=True)
    return control_deps.identity_after([applied, *stored], overflow_counts > 0)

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
      return self._counters.clear(self._sums.clear() if self._sums else None)

  def _build_on_update(self, on_update: Callable[[], MaybeOps]) -> MaybeOp:
    # A caching device would hand `on_update` the values from before the update.
    cached = filter(
      tf_variables.has_caching_device, tf_variables.all_variables()
    )
    with self._user_code_scope(), tf_variables.bypass_snapshots(cached):
      return apply.build_on_update(on_update)

  @contextlib.contextmanager
  def _user_code_scope(self) -> Iterator[None]:
    """Surrounds the calls of `transform`, the optimizer and `on_update`."""
    with graph_collections.hide_enclosing_cond(self._name_scope):
      with fills.fill_initial_values():
        yield


class _GradientBuffers:
  """Takes large gradients through the update without a second copy of them.

  A sum's variable holds on to its memory, so each stage of the update would add
  one more copy of all gradients. Instead, a stage's result is assigned to the
  sum's variable at once, which frees the result of the stage before. A run that
  fails in between leaves no sums, but its window is skipped anyway.
  """

  def __init__(self, sum_variables: Sequence[Optional[Variable]]) -> None:
    """Takes the variable of each dense sum, and None for each sparse sum."""
    dense = [(i, v) for i, v in enumerate(sum_variables) if v is not None]
    groups = ordering.group_large_tensors([v for _, v in dense])
    # The variables of the large sums, by the index of their gradient.
    self._variables = dict(dense[k] for group in groups for k in group)

  def map_in_place(
    self, fn: Callable[[Gradient], Gradient], gradients: Sequence[Gradient]
  ) -> List[Gradient]:
    """Returns `fn` of each gradient. Large results overwrite their sums."""
    indices = list(self._variables)

    def compute_and_store(position: int) -> Tensor:
      index = indices[position]
      result = gradient_ops.values(fn(gradients[index]))
      with placement.on_device_of(result):
        return control_deps.identity_after([self._store(index, result)], result)

    results = ordering.build_in_groups(
      list(self._variables.values()), compute_and_store
    )
    large = dict(zip(indices, results))
    return [large[i] if i in large else fn(g) for i, g in enumerate(gradients)]

  def reread(self, gradients: Sequence[Gradient]) -> List[Gradient]:
    """Returns the results of `map_in_place` again, inside a branch.

    An `If` op keeps its inputs in memory, so large gradients are read from
    their variables instead of being passed in.
    """
    return [
      self._read(i) if i in self._variables else gradient_ops.capture_locally(g)
      for i, g in enumerate(gradients)
    ]

  def replace(
    self,
    old_gradients: Sequence[Gradient],
    new_gradients: Dict[int, Gradient],
    start: Optional[Operation],
  ) -> List[MaybeOp]:
    """Returns ops that store new gradients, and so free the old ones.

    Args:
      old_gradients: The gradients that the variables hold.
      new_gradients: The gradients that replace them, by index.
      start: Marks the position in the graph before the new gradients' ops.
    """
    stored = []
    for index, variable in self._variables.items():
      gradient = new_gradients.get(index)
      if (
        isinstance(gradient, Tensor)
        and gradient.dtype == variable.dtype
        and gradient.shape.is_fully_defined()
        and gradient.shape == variable.shape
      ):
        with control_deps.wait_for([gradient_ops.values(old_gradients[index])]):
          stored.append(self._store(index, gradient))
    ordering.stagger_updates(start, list(self._variables.values()))
    return stored

  def _read(self, index: int) -> Tensor:
    with placement.on_device_of(self._variables[index]):
      return self._variables[index].read_value()

  def _store(self, index: int, value: Tensor) -> MaybeOp:
    with placement.on_device_of(self._variables[index]):
      return self._variables[index].assign(value, read_value=False)


def _none_true(flags: Tensor) -> Tensor:
  return ~math_ops.reduce_any(flags)
