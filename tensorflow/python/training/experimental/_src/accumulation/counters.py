"""A window's counters, its loss scale, and its limit on skips."""

from typing import Any, Optional, Sequence, Union

import numpy as np
from tensorflow.python.framework import constant_op, dtypes, ops
from tensorflow.python.ops import array_ops, math_ops

from ..checkpoint import restoring, window_variables
from ..compat import tf_compat, tf_graphs, tf_optimizers
from ..compat.type_aliases import (
  Gradient,
  LossScalePolicy,
  MaybeOp,
  MaybeOps,
  Tensor,
  Variable,
)
from ..gradients import finiteness, gradient_ops
from ..graph import control_deps, control_flow, placement
from ..optimizers import subclassing
from . import settings as settings_lib
from . import skip_limit, status

_TOO_MANY_SKIPS = (
  "{} windows in a row were skipped because their gradients are not finite. "
  "The weights are intact. Check the input, the loss (log 0, 0/0), the "
  "learning rate and `transform`; in float16, try a lower `min_loss_scale`. "
  "To go on regardless, pass `max_consecutive_skips=None`."
)
_TOO_MANY_DROPS = (
  "Since the last update, the loss-scale optimizer has dropped as many "
  "micro-batches as {} windows hold (one each, with `steps=None`), at its "
  "lowest scale. The weights are intact. Check the input and the loss. To go "
  "on regardless, pass `max_consecutive_skips=None`."
)


class Counters:
  """Counts micro-batches, updates and skips, and moves the loss scale.

  Attributes:
    compiled_limit: What enforces the limit on skips under XLA.
  """

  def __init__(
    self,
    store: window_variables.State,
    device: str,
    settings: settings_lib.Settings,
    loss_scale: Optional[LossScalePolicy],
  ) -> None:
    self._scale = loss_scale
    self._max_skips = settings.max_consecutive_skips
    self._begun: Any = None
    self._micro_step: Any = None
    if settings.accumulates:
      self._begun = store.scalar("begun", dtypes.int64, device)
      self._micro_step = store.scalar("micro_step", dtypes.int64, device)
    self._in_a_row = store.scalar("consecutive_skips", dtypes.int64, device)
    self.compiled_limit = skip_limit.CompiledSkipLimit(self._in_a_row)
    self._updates = store.total("updates", device)
    self._skipped = store.total("skipped_updates", device)
    if loss_scale is not None:
      restoring.allow_absent(tf_optimizers.loss_scale_variables(loss_scale))

  @property
  def device(self) -> str:
    """Where the count of the open window is."""
    return self._micro_step.device

  def micro_step(self) -> Tensor:
    if self._micro_step is None:
      return array_ops.zeros([], dtypes.int64)
    return self._micro_step.read_value()

  def read(self) -> status.Counters:
    return status.Counters(
      micro_step=self.micro_step(),
      updates=self._updates.read_value(),
      skipped_updates=self._skipped.read_value(),
      loss_scale=array_ops.identity(self._scale() if self._scale else 1.0),
    )

  def begin_micro_step(
    self, admitted: Optional[Tensor], spoils: Optional[Tensor]
  ) -> MaybeOp:
    """If `spoils` holds, the window counts as one that failed halfway."""
    amount = 1 if spoils is None else 1 + math_ops.cast(spoils, dtypes.int64)
    if admitted is not None:
      amount *= math_ops.cast(admitted, dtypes.int64)
    return _add(self._begun, amount)

  def is_unfinished(self) -> Tensor:
    """Whether an earlier run has begun, and failed or is still running."""
    return math_ops.not_equal(self._begun.read_value(), self.micro_step())

  def begin_update(self, weight: Tensor) -> Tensor:
    """Returns `weight`, or NaN if an earlier run failed halfway.

    Until it is cleared, the window counts as such itself, so that an update
    which fails after it has moved the weights cannot be applied again.
    """
    if self._begun is None:
      return weight
    weight = array_ops.where_v2(self.is_unfinished(), np.float64("nan"), weight)
    with control_deps.wait_for([weight]):
      return control_deps.identity_after([_add(self._begun, 1)], weight)

  def count_micro_step(self) -> MaybeOp:
    return _add(self._micro_step, 1)

  def move_scale(
    self, occupied: Tensor, finite: Tensor, gradients: Sequence[Gradient]
  ) -> Tensor:
    """Moves the scale unless the window is empty; tells whether to apply."""
    scale = self._scale
    if scale is None:
      return occupied

    def move() -> Tensor:
      values = map(gradient_ops.values, gradients)
      moved, good = scale.update(
        subclassing.attach_metadata(values, finiteness.KnownFiniteness(finite))
      )
      return control_deps.identity_after([control_deps.group(moved)], good)

    return control_flow.cond(
      occupied, move, lambda: constant_op.constant(False)
    )

  def record(self, applied: Tensor, skipped: Tensor) -> MaybeOp:
    """The op that counts an update as applied or skipped."""
    applied = math_ops.cast(applied, dtypes.int64)
    skipped = math_ops.cast(skipped, dtypes.int64)
    in_a_row = (self._in_a_row.read_value() + skipped) * (1 - applied)
    return control_deps.group(
      [
        _add(self._updates, applied),
        _add(self._skipped, skipped),
        self._in_a_row.assign(in_a_row, read_value=False),
      ]
    )

  def clear(self, sums_cleared: MaybeOps) -> MaybeOp:
    """The op that empties the window: its sums, and only then its count."""
    counts = [v for v in (self._begun, self._micro_step) if v is not None]
    with control_deps.wait_for([control_deps.group(sums_cleared)]):
      return control_deps.group([x.assign(0, read_value=False) for x in counts])

  def record_drop(self, steps: settings_lib.Steps) -> MaybeOp:
    """Counts a micro-batch that never came, and fails the run at the limit."""
    if self._max_skips is None:
      return None
    message = _TOO_MANY_DROPS.format(self._max_skips)
    counted = _add(self._in_a_row, 1)
    if tf_graphs.in_xla_function():
      known = steps if isinstance(steps, int) else 1
      self.compiled_limit.enforce(self._max_skips * known, message)
      return counted
    with control_deps.wait_for([counted]):
      dropped = self._in_a_row.read_value()
    with placement.on_host():
      limit = self._max_skips * (1 if steps is None else steps)
      return tf_compat.assert_op(dropped < limit, [message])

  def is_at_limit(self) -> Tensor:
    """Whether a skip that has just been counted is one too many."""
    if self._max_skips is None:
      return constant_op.constant(False)
    return self._in_a_row.read_value() >= self._max_skips

  def check_skips(self, alarm: Tensor, owners: Sequence[Variable]) -> MaybeOp:
    """Fails the run if `alarm[0]` is 1; the rest marks `owners` to name."""
    if self._max_skips is None:
      return None
    message = _TOO_MANY_SKIPS.format(self._max_skips)
    if tf_graphs.in_xla_function():
      self.compiled_limit.enforce(self._max_skips, message)
      return None
    with placement.on_host():
      alarm = alarm > 0
      names = ops.convert_to_tensor([owner.name for owner in owners])
      at_fault = array_ops.reshape(array_ops.where_v2(alarm[1:]), [-1])
      return tf_compat.assert_op(
        math_ops.logical_not(alarm[0]),
        [
          message + " The variables at fault:",
          array_ops.gather(names, at_fault),
        ],
        summarize=20,
      )


def _add(variable: Variable, amount: Union[int, Tensor]) -> MaybeOp:
  return variable.assign_add(amount, read_value=False)
