"""A window in front of a Keras optimizer, and what Keras's files hold of both.

The keys in a file are a stored format; see docs/checkpoints.md.
"""

import functools
from typing import Dict, List, Mapping, Optional, Sequence

import numpy as np
from tensorflow.python.framework import dtypes, ops
from tensorflow.python.ops import math_ops
from tensorflow.python.platform import tf_logging

from ..accumulation import settings, snapshots, status, window
from ..checkpoint import trackable
from ..compat import (
  tf_checkpoints,
  tf_compat,
  tf_graphs,
  tf_optimizers,
  tf_variables,
)
from ..compat.type_aliases import (
  GradAndVar,
  Gradient,
  IndexedSlices,
  LossScalePolicy,
  MaybeOp,
  Scalar,
  Tensor,
  Variable,
)
from ..distribute import replicas
from ..gradients import gradient_ops, gradient_pairs
from . import compat

Arrays = Dict[str, np.ndarray]
_WINDOW, _SCALE, _SUM, _ROWS, _IDS = (
  "window_",
  "scale_",
  "sum_",
  "rows_",
  "ids_",
)

_COUNTS = ("micro_step", "updates", "skipped_updates")


class Accumulator(trackable.WindowTrackable):
  """All of `hr.keras.AccumulatingOptimizer` that is not Keras's protocol."""

  def __init__(
    self,
    inner: compat.Optimizer,
    options: settings.Settings,
    policy: Optional[LossScalePolicy],
  ) -> None:
    super().__init__()
    self._inner, self._policy = inner, policy
    self._window = window.Window(options, self._update, policy, self)
    self._strategy = tf_compat.distribute.get_strategy()
    self._known: List[Variable] = []  # Keras's variables, in the files' order.
    self._summed: List[int] = []  # Those that have a sum.
    self._is_sparse: Dict[int, bool] = {}
    self._scaled_in: Optional[int] = None
    # From a file, until there is something to put them in.
    self._for_inner: List[np.ndarray] = []
    self._taken = 0  # How many of those are in place, and may have changed.
    self._for_window: Arrays = {}
    if policy is not None:
      tf_checkpoints.track(self, policy, "loss_scale")

  def build(self, variables: Sequence[Variable]) -> None:
    """Makes the inner optimizer's state. The window waits for gradients."""
    if self._known:
      return
    with ops.init_scope():
      compat.build_optimizer(self._inner, variables)
      self._known = list(variables)
      self._places = {id(compat.raw(v)): i for i, v in enumerate(self._known)}
      if self._for_inner:
        self._restore_inner()

  def scale_loss(self, loss: Tensor) -> Tensor:
    self._scaled_in = id(ops.get_default_graph())
    return self._window.scale_loss(loss).loss

  def add(
    self,
    gradients: Sequence[Optional[Gradient]],
    variables: Optional[Sequence[Variable]],
    weight: Optional[Scalar],
  ) -> None:
    """Adds a micro-batch whose gradients hold the loss scale."""
    variables = self._known if variables is None else list(variables)
    if len(gradients) != len(variables):
      raise ValueError(
        f"There are {len(gradients)} gradients for {len(variables)} variables. "
        "Pass one for each, and the variables unless `build` was given them."
      )
    replicas.check_replica_context()
    pairs = gradient_pairs.drop_missing(
      gradient_pairs.convert_pairs(zip(gradients, variables))
    )
    scale = self._scale_in(pairs)
    if weight is not None and replicas.num_replicas_in_sync() > 1:
      # A Keras loss is divided by this, and `weight` is that of a plain mean.
      factor = math_ops.cast(1 if scale is None else scale, dtypes.float64)
      scale = factor / replicas.num_replicas_in_sync()
    self.build(variables)
    pairs = list(map(self._as_summed, pairs))
    if not self._window.built:
      kinds = {self._place(v): gradient_ops.is_sparse(g) for g, v in pairs}
      replicas.merge_call(lambda _: self._build_window(kinds), 0)
    self._window.add(pairs, weight=weight, scale=scale)
    if self._scaled_in == id(ops.get_default_graph()):
      self._scaled_in = None

  def flush(self) -> None:
    if self._resume():
      self._window.flush()
    elif self._waiting().get("micro_step"):
      raise ValueError(
        "The restored window is open, and not yet in place, so it cannot be "
        "flushed. After `load_weights`, call `build(model.trainable_weights)` "
        "first. That of a `tf.train.Checkpoint` waits for the next `apply`."
      )

  def end_fit(self) -> None:
    """With `steps_per_execution`, all of `fit` may be the step's first call."""
    self._window.check_compiled_skips()

  def counters(self) -> status.Counters:
    if self._resume():
      return self._window.counters()
    waiting = self._waiting()
    micro_step, updates, skipped = [
      ops.convert_to_tensor(waiting.get(name, 0), dtypes.int64)
      for name in _COUNTS
    ]
    scale = ops.convert_to_tensor(self._policy() if self._policy else 1.0)
    return status.Counters(micro_step, updates, skipped, scale)

  def arrays(self) -> Arrays:
    """What a file holds. Numbers are the keys that the inner would use."""
    inner = [v.numpy() for v in compat.optimizer_variables(self._inner)]
    if self._for_inner:
      inner[self._taken :] = self._for_inner[self._taken :]
    found = {str(i): value for i, value in enumerate(inner)}
    found.update((k, v.numpy()) for k, v in self._scale_variables().items())
    if not self._window.built:
      return {**found, **self._for_window}
    counts, sums = self._window.snapshot()
    found.update((_WINDOW + name, x.numpy()) for name, x in counts.items())
    for i, total in zip(self._summed, sums):
      if gradient_ops.is_sparse(total):
        found[f"{_ROWS}{i}"] = total.values.numpy()
        found[f"{_IDS}{i}"] = total.indices.numpy()
      else:
        found[f"{_SUM}{i}"] = total.numpy()
    return found

  def load(self, arrays: Arrays) -> None:
    """Takes what `arrays` gave, or what the bare inner optimizer saved."""
    count = sum(key.isdigit() for key in arrays)
    self._for_inner = [arrays[str(i)] for i in range(count)]
    self._for_window = {
      key: value
      for key, value in arrays.items()
      if key.startswith((_WINDOW, _SUM, _ROWS, _IDS))
    }
    self._taken = 0
    if self._known:
      self._restore_inner()
    else:  # The rate is there already, and may be set before the first step.
      present = compat.optimizer_variables(self._inner)
      for variable, value in zip(present, self._for_inner):
        if tuple(variable.shape) or value.shape:
          break
        _assign(variable, value)
        self._taken += 1
    for key, variable in self._scale_variables().items():
      if key in arrays:
        _assign(variable, arrays[key])
    if self._window.built:
      self._restore_window()

  def _waiting(self) -> Dict[str, int]:
    """The counts of a restored window that waits for its variables."""
    stored = tf_checkpoints.pending_restore(self, "window")
    if stored is None:
      held = {name: self._for_window.get(_WINDOW + name) for name in _COUNTS}
    else:
      children = stored.children()
      held = {n: children[n].value() for n in _COUNTS if n in children}
    return {name: int(x) for name, x in held.items() if x is not None}

  def _scale_variables(self) -> Mapping[str, Variable]:
    named = (
      {}
      if self._policy is None
      else tf_optimizers.loss_scale_variables_by_name(self._policy)
    )
    return {_SCALE + name: variable for name, variable in named.items()}

  def _scale_in(self, pairs: Sequence[GradAndVar]) -> Optional[Tensor]:
    if self._policy is None:
      if any(gradient_ops.was_float16(gradient) for gradient, _ in pairs):
        tf_logging.warning(
          "The model computes in float16 and the optimizer has no loss scale, "
          'so small gradients become 0. Pass loss_scale="dynamic".'
        )
      return None
    if self._scaled_in is None:
      raise ValueError(
        "With `loss_scale`, gradients must be those of `scale_loss(loss)`, and "
        "it was not called for these. Call it inside the tape, and do not "
        "unscale."
      )
    return self._policy()

  def _place(self, variable: Variable) -> int:
    if id(variable) not in self._places:
      raise ValueError(
        f"This optimizer was built for other variables than {variable.name}. "
        "Make a new one, as after unfreezing layers."
      )
    return self._places[id(variable)]

  def _as_summed(self, pair: GradAndVar) -> GradAndVar:
    """XLA cannot resize a sparse sum, so there the sums are dense."""
    gradient, variable = pair
    wanted = self._is_sparse.get(self._place(variable))
    if not gradient_ops.is_sparse(gradient):
      return pair
    if not (wanted is False or tf_graphs.in_xla_function()):
      return pair
    if wanted:
      raise ValueError(
        f"The sum for {variable.name} was made sparse, without XLA, which "
        "cannot compile it. Keep jit_compile=False, or make a new optimizer."
      )
    return _dense(gradient, variable), variable

  def _build_window(self, is_sparse: Dict[int, bool]) -> None:
    self._summed, self._is_sparse = list(is_sparse), is_sparse
    raw = [compat.raw(self._known[i]) for i in self._summed]
    sparse = [v for v, flag in zip(raw, is_sparse.values()) if flag]
    self._check_saved_sums()
    self._window.build(raw, sparse)
    if self._for_window:
      self._restore_window()

  def _resume(self) -> bool:
    """Builds the window of a file, if need be; tells whether there is one."""
    if self._for_window and not self._window.built and self._known:
      saved = self._saved_sums()
      if saved:
        self._anywhere(functools.partial(self._build_window, saved))
    return self._window.built

  def _saved_sums(self) -> Dict[int, bool]:
    """Whether each sum in the file is sparse, by its variable's place."""
    parts = (key.rpartition("_") for key in self._for_window)
    kinds = {_SUM: False, _ROWS: True}
    return {int(i): kinds[a + b] for a, b, i in parts if a + b in kinds}

  def _check_saved_sums(self) -> None:
    saved = self._saved_sums()
    if saved and set(saved) != set(self._summed):
      raise _other_variables_error()

  def _restore_window(self) -> None:
    self._check_saved_sums()
    saved = self._saved_sums()
    with ops.init_scope():
      held = {k: ops.convert_to_tensor(v) for k, v in self._for_window.items()}

      def total(i: int) -> Gradient:
        if not saved[i]:
          return held[f"{_SUM}{i}"]
        shape = ops.convert_to_tensor(tuple(self._known[i].shape), dtypes.int64)
        return IndexedSlices(held[f"{_ROWS}{i}"], held[f"{_IDS}{i}"], shape)

      counts = {
        key[len(_WINDOW) :]: value
        for key, value in held.items()
        if key.startswith(_WINDOW)
      }
      sums = [total(i) for i in self._summed] if saved else []
      self._window.restore(snapshots.Snapshot(counts, sums))
    self._for_window = {}

  def _restore_inner(self) -> None:
    variables = compat.optimizer_variables(self._inner)
    shapes = [tuple(v.shape) for v in variables][: len(self._for_inner)]
    # An optimizer that was saved before it was built has only its scalars.
    is_whole = len(self._for_inner) == len(variables) or not any(shapes)
    if shapes != [x.shape for x in self._for_inner] or not is_whole:
      raise _other_variables_error()
    for variable, value in list(zip(variables, self._for_inner))[self._taken :]:
      _assign(variable, value)
    self._for_inner = []

  def _anywhere(self, fn: compat.Stock) -> None:
    """Calls `fn` in cross-replica context, whatever the present one."""
    if tf_compat.distribute.has_strategy():
      is_across = tf_compat.distribute.in_cross_replica_context()
      fn() if is_across else replicas.merge_call(lambda _: fn(), 0)
    else:
      with self._strategy.scope():
        fn()

  def _update(self, pairs: List[GradAndVar], _: Optional[Variable]) -> MaybeOp:
    # Keras's own variables have the constraints.
    self._inner.apply_gradients(
      [(g, self._known[self._place(v)]) for g, v in pairs]
    )
    return None


def _assign(variable: Variable, value: np.ndarray) -> None:
  """Sets every replica's copy, from any context."""
  for copy in tf_variables.components(compat.raw(variable)):
    copy.assign(value)


def _dense(rows: IndexedSlices, variable: Variable) -> Tensor:
  return math_ops.unsorted_segment_sum(
    rows.values, rows.indices, variable.shape[0]
  )


def _other_variables_error() -> ValueError:
  return ValueError(
    "The file holds the state of another kind of optimizer, or for other "
    "trainable variables. Use the same, or load the weights before `compile`."
  )
