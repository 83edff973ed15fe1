"""Feeds the gradients of a Keras optimizer to a window.

A window sums the micro-batches that add up to one update. It is built at the
first gradients, since only they tell which sums are needed and which are
sparse. `checkpoint/keras_files.py` keeps a file's contents until then.
"""

import contextlib
from typing import (
  Callable,
  ContextManager,
  Dict,
  List,
  Mapping,
  Optional,
  Sequence,
)

from tensorflow.python.framework import dtypes, ops
from tensorflow.python.ops import math_ops
from tensorflow.python.platform import tf_logging

from ..accumulation import exactness, settings, status, window
from ..checkpoint import by_object, format_1, keras_files
from ..compat import (
  tf_checkpoints,
  tf_compat,
  tf_graphs,
  tf_optimizers,
  tf_tracing,
  tf_variables,
)
from ..compat.type_aliases import (
  GradAndVar,
  Gradient,
  LossScalePolicy,
  MaybeOp,
  Scalar,
  Tensor,
  Variable,
)
from ..distribute import replicas
from ..gradients import gradient_ops, gradient_pairs
from ..offloading import host_update
from . import compat


class Accumulator(by_object.WindowTrackable):
  """Does the work of `hr.keras.AccumulatingOptimizer`, without Keras's API."""

  def __init__(
    self,
    inner: compat.Optimizer,
    options: settings.Settings,
    loss_scale: Optional[LossScalePolicy],
  ) -> None:
    super().__init__()
    self._inner = inner
    self._is_offloaded = False
    self._loss_scale = loss_scale
    self._options = options
    self._window = self._make_window()
    self._weigher = exactness.Weigher(exactness.KERAS_API)
    # Tells whether the trace that has last added to the window is going on.
    self._is_in_last_trace: Callable[[], bool] = lambda: False
    self._strategy = tf_compat.distribute.get_strategy()
    # The Keras variables. A file refers to a variable by its index here.
    self._variables: List[Variable] = []
    self._index_by_id: Dict[int, int] = {}
    # The indices of the variables that have a sum, in the order of the sums.
    self._sparse_by_index: Dict[int, bool] = {}
    # The id of the graph in which `scale_loss` was called, until an `add`.
    self._scaled_graph_id: Optional[int] = None
    self._pending_inner = keras_files.PendingOptimizerState({})
    self._pending_window = keras_files.PendingWindow({})
    if loss_scale is not None:
      tf_checkpoints.track(self, loss_scale, format_1.LOSS_SCALE_CHILD)

  def build(self, variables: Sequence[Variable]) -> None:
    """Builds the inner optimizer. The window waits for the first gradients."""
    if self._variables:
      return
    self._build_inner(variables)
    with ops.init_scope():
      self._variables = list(variables)
      self._index_by_id = {
        id(compat.unwrap_variable(variable)): i
        for i, variable in enumerate(variables)
      }
      self._pending_inner.restore(self._inner_variables())

  def _build_inner(self, variables: Sequence[Variable]) -> None:
    weights = list(map(compat.unwrap_variable, variables))
    with ops.init_scope():
      host = host_update.find_host(weights) if self._options.offload else None
      if host is None:
        compat.build_optimizer(self._inner, variables)
        return
      self._is_offloaded = True
      with host_update.create_state_on_host(weights, host), self._inner_scope():
        compat.build_optimizer(self._inner, variables)
    # This is outside `init_scope`, so that it sees what the trace has used.
    host_update.move_state(compat.list_own_state(self._inner), weights)

  def _inner_scope(self) -> ContextManager[None]:
    if self._is_offloaded:
      return compat.run_on_one_device(self._inner)
    return contextlib.nullcontext()

  def scale_loss(self, loss: Tensor) -> Tensor:
    self._scaled_graph_id = id(ops.get_default_graph())
    return self._window.scale_loss(loss).loss

  def add(
    self,
    gradients: Sequence[Optional[Gradient]],
    variables: Optional[Sequence[Variable]],
    weight: Optional[Scalar],
  ) -> None:
    """Adds a micro-batch whose gradients are still scaled by the loss scale."""
    variables = self._variables if variables is None else list(variables)
    if len(gradients) != len(variables):
      raise ValueError(
        f"There are {len(gradients)} gradients for {len(variables)} variables. "
        "Pass one for each, and the variables unless `build` was given them."
      )
    replicas.check_replica_context()
    pairs = gradient_pairs.drop_missing(
      gradient_pairs.convert_pairs(zip(gradients, variables))
    )
    scale = self._find_gradient_scale(pairs)
    if weight is not None and replicas.num_replicas_in_sync() > 1:
      # A Keras loss is divided by the number of replicas. Undo that, since
      # `weight` belongs to the plain mean.
      factor = math_ops.cast(1 if scale is None else scale, dtypes.float64)
      scale = factor / replicas.num_replicas_in_sync()
    self._check_weight_swaps()
    chosen_weight = self._weigher.choose_weight(self._options, pairs, weight)
    self.build(variables)
    indices = {self._find_index(v) for _, v in pairs}
    if self._window.built and indices != set(self._sparse_by_index):
      replicas.merge_call(lambda _: self._replace_idle_window(), 0)
    self._window.expect_weight(chosen_weight)
    pairs = [(self._densify_if_needed(g, v), v) for g, v in pairs]
    if not self._window.built:
      sparse_by_index = {
        self._find_index(v): gradient_ops.is_sparse(g) for g, v in pairs
      }
      replicas.merge_call(lambda _: self._build_window(sparse_by_index), 0)
    self._window.add(
      pairs,
      weight=chosen_weight,
      scale=scale,
      static_size=self._weigher.static_size,
    )
    self._is_in_last_trace = tf_tracing.watch_outermost_trace()
    if self._scaled_graph_id == id(ops.get_default_graph()):
      self._scaled_graph_id = None

  def _check_weight_swaps(self) -> None:
    """Refuses at the first step what `end_fit` could only refuse at the end."""
    steps = self._options.steps
    for callback in compat.list_fit_callbacks("swap_on_epoch"):
      if isinstance(steps, int) and (callback.params["steps"] or 0) % steps:
        raise _swapped_weights_error()

  def flush(self) -> None:
    self._build_pending_window()
    if self._window.built:
      self._window.flush()
    elif self._pending_counters().get(format_1.MICRO_STEP):
      raise ValueError(
        "The restored window is open, and not yet in place, so it cannot be "
        "flushed. After `load_weights`, call `build(model.trainable_weights)` "
        "first. That of a `tf.train.Checkpoint` waits for the next `apply`, so "
        "flush before you save."
      )

  def end_fit(self) -> None:
    """Applies the open window, and enforces the limit on skips.

    A compiled step's first call escapes that limit. With `steps_per_execution`,
    that one call may be all of `fit`.
    """
    self._window.check_compiled_skips()
    if not (self._window.built and self._window.counters().micro_step):
      return
    if compat.list_fit_callbacks("swap_on_epoch"):
      self._window.open_window.drop_eagerly()
      raise _swapped_weights_error()
    keepers = compat.list_fit_callbacks("restore_best_weights")
    # Keras 2.15 has restored older weights already, and later versions will.
    if any(x.stopped_epoch for x in keepers):
      self._window.open_window.drop_eagerly()
      return
    self._window.flush()
    for keeper in keepers:
      if keeper.best_epoch == keeper.params["epochs"] - 1:
        keeper.best_weights = keeper.model.get_weights()

  def counters(self) -> status.Counters:
    self._build_pending_window()
    if self._window.built:
      return self._window.counters()
    pending = self._pending_counters()
    micro_step, updates, skipped_updates = [
      ops.convert_to_tensor(pending.get(name, 0), dtypes.int64)
      for name in format_1.PROGRESS_COUNTERS
    ]
    scale = self._loss_scale() if self._loss_scale else 1.0
    return status.Counters(
      micro_step, updates, skipped_updates, ops.convert_to_tensor(scale)
    )

  def save(self) -> keras_files.Arrays:
    """Returns the optimizer's entries for a Keras file."""
    arrays = self._pending_inner.save(
      [v.numpy() for v in compat.optimizer_variables(self._inner)]
    )
    arrays.update(keras_files.save_loss_scale(self._loss_scale_variables()))
    if not self._window.built:
      return {**arrays, **self._pending_window.arrays}
    window_arrays = keras_files.save_window(
      self._window.open_window, self._sparse_by_index, self._window.read_sums
    )
    return {**arrays, **window_arrays}

  def load(self, arrays: keras_files.Arrays) -> None:
    """Takes the entries that `save` or the bare inner optimizer has written."""
    self._pending_inner = keras_files.PendingOptimizerState(arrays)
    self._pending_window = keras_files.PendingWindow(arrays)
    if self._variables:
      self._pending_inner.restore(self._inner_variables())
    else:
      self._pending_inner.restore_scalars(self._inner_variables())
    keras_files.restore_loss_scale(self._loss_scale_variables(), arrays)
    if self._window.built:
      self._restore_window()

  def _inner_variables(self) -> List[Variable]:
    return [
      compat.unwrap_variable(v) for v in compat.optimizer_variables(self._inner)
    ]

  def _loss_scale_variables(self) -> Mapping[str, Variable]:
    if self._loss_scale is None:
      return {}
    return tf_optimizers.loss_scale_variables_by_name(self._loss_scale)

  def _find_gradient_scale(
    self, pairs: Sequence[GradAndVar]
  ) -> Optional[Tensor]:
    """Returns the factor by which the gradients are scaled, or None."""
    if self._loss_scale is None:
      if any(gradient_ops.was_float16(gradient) for gradient, _ in pairs):
        tf_logging.warning(
          "The model computes in float16 and the optimizer has no loss scale, "
          'so small gradients become 0. Pass loss_scale="dynamic".'
        )
      return None
    if self._scaled_graph_id is None:
      raise ValueError(
        "With `loss_scale`, gradients must be those of `scale_loss(loss)`, and "
        "it was not called for these. Call it inside the tape, and do not "
        "unscale."
      )
    return self._loss_scale()

  def _find_index(self, variable: Variable) -> int:
    if id(variable) not in self._index_by_id:
      raise ValueError(
        f"This optimizer was built for other variables than {variable.name}. "
        "Make a new one, as after unfreezing layers."
      )
    return self._index_by_id[id(variable)]

  def _densify_if_needed(
    self, gradient: Gradient, variable: Variable
  ) -> Gradient:
    """Makes a gradient dense if its sum is, or if XLA will compile the step.

    XLA cannot resize a sparse sum.
    """
    # This is None before the window is built.
    sum_is_sparse = self._sparse_by_index.get(self._find_index(variable))
    needs_dense = sum_is_sparse is False or tf_graphs.in_xla_function()
    if not (gradient_ops.is_sparse(gradient) and needs_dense):
      return gradient
    if sum_is_sparse:
      raise ValueError(
        f"The sum for {variable.name} was made sparse, without XLA, which "
        "cannot compile it. Keep jit_compile=False, or make a new optimizer."
      )
    return math_ops.unsorted_segment_sum(
      gradient.values, gradient.indices, variable.shape[0]
    )

  def _make_window(self) -> window.Window:
    return window.Window(
      self._options, self._apply_update, self._loss_scale, self
    )

  def _replace_idle_window(self) -> None:
    """Starts over for another set of variables, as after freezing a layer.

    A window that is in use stays, and will refuse the new set.
    """
    old, is_same_trace = self._window, self._is_in_last_trace()
    with ops.init_scope():
      if is_same_trace or old.counters().micro_step:
        return
      arrays = keras_files.save_window(old.open_window, [], old.read_sums)
      # An earlier trace must fail, and not add to sums that nothing applies.
      for variable in old.variables():
        tf_variables.destroy(variable)
    self._pending_window = keras_files.PendingWindow(arrays)
    self._window, self._sparse_by_index = self._make_window(), {}

  def _build_window(self, sparse_by_index: Dict[int, bool]) -> None:
    self._sparse_by_index = sparse_by_index
    self._pending_window.check_indices(sparse_by_index)
    variables = self._summed_variables()
    sparse = [v for i, v in variables.items() if sparse_by_index[i]]
    self._window.build(list(variables.values()), sparse)
    if self._pending_window.arrays:
      self._restore_window()

  def _build_pending_window(self) -> None:
    """Builds the window early, if a file tells which sums it has."""
    if self._variables and not self._window.built:
      sparse_by_index = self._pending_window.sparse_by_index()
      if sparse_by_index:
        self._call_cross_replica(lambda: self._build_window(sparse_by_index))

  def _restore_window(self) -> None:
    self._pending_window.restore(
      self._window.open_window,
      self._summed_variables(),
      self._window.clear_sums,
      self._window.fill_sums,
    )

  def _summed_variables(self) -> Dict[int, Variable]:
    return {
      i: compat.unwrap_variable(self._variables[i])
      for i in self._sparse_by_index
    }

  def _pending_counters(self) -> Dict[str, int]:
    """Returns the counters of a restored window that is not yet built."""
    counters = by_object.pending_counters(self)
    return self._pending_window.counters() if counters is None else counters

  def _call_cross_replica(self, fn: Callable[[], None]) -> None:
    """Calls `fn` in cross-replica context, from any context."""
    if not tf_compat.distribute.has_strategy():
      with self._strategy.scope():
        fn()
    elif tf_compat.distribute.in_cross_replica_context():
      fn()
    else:
      replicas.merge_call(lambda _: fn(), 0)

  def _apply_update(
    self, pairs: List[GradAndVar], global_step: Optional[Variable]
  ) -> MaybeOp:
    del global_step  # A Keras optimizer counts in its own `iterations`.
    # Only the Keras variables have the constraints.
    with self._inner_scope():
      self._inner.apply_gradients(
        [(g, self._variables[self._find_index(v)]) for g, v in pairs]
      )
    return None


def _swapped_weights_error() -> ValueError:
  return ValueError(
    "`SwapEMAWeights(swap_on_epoch=True)` overwrites the trained weights "
    "before the last micro-batches of `fit` can update them. Make the number "
    "of batches in an epoch a multiple of `steps`, or use "
    "`hr.keras.enable_microbatching`."
  )
