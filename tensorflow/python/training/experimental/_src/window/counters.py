"""A window's bookkeeping: its counters, its loss scale, its limit on skips."""

from typing import Any, Optional, Sequence

import numpy as np
from tensorflow.python.framework import constant_op, dtypes, ops
from tensorflow.python.ops import array_ops, math_ops

from ... import loss_scale as loss_scale_lib
from ..base import tf_compat
from ..gradients import gradient_ops
from ..graph import branching
from . import restoring, state
from . import status as reports

_TOO_MANY_SKIPS = (
  "{} windows in a row were skipped because their gradients are not finite. "
  "The weights are intact. Check the input, the loss (log 0, 0/0), the "
  "learning rate and `transform`; in float16, try a lower `min_loss_scale`. "
  "To go on regardless, pass `max_consecutive_skips=None`. The variables at "
  "fault:"
)


class Ledger:
  """Counts micro-batches, updates and skips, and moves the loss scale."""

  def __init__(
    self,
    store: state.State,
    device: str,
    loss_scale: Any,
    max_skips: Optional[int],
    accumulates: bool,
  ) -> None:
    self._scale = loss_scale
    self._max_skips = max_skips
    self._micro_step = self._begun = None
    if accumulates:
      self._begun = store.scalar("begun", dtypes.int64, device)
      self._micro_step = store.scalar("micro_step", dtypes.int64, device)
    self._in_a_row = store.scalar("consecutive_skips", dtypes.int64, device)
    self._updates = store.total("updates", device)
    self._skipped = store.total("skipped_updates", device)
    if loss_scale is not None:
      restoring.allow_absent(tf_compat.scale_weights(loss_scale))

  def micro_step(self) -> tf_compat.Tensor:
    if self._micro_step is None:
      return array_ops.zeros([], dtypes.int64)
    return self._micro_step.read_value()

  def read(self) -> reports.Counters:
    return reports.Counters(
      micro_step=self.micro_step(),
      updates=self._updates.read_value(),
      skipped_updates=self._skipped.read_value(),
      loss_scale=array_ops.identity(self._scale() if self._scale else 1.0),
    )

  def begin_micro_step(self) -> Any:
    return _add(self._begun, 1)

  def begin_close(self, weight: tf_compat.Tensor) -> tf_compat.Tensor:
    """Returns `weight`, or NaN if an earlier run failed halfway.

    Until it is cleared, the window counts as such itself, so that a close which
    fails after its update cannot be applied again.
    """
    if self._begun is None:
      return weight
    whole = math_ops.equal(self._begun.read_value(), self.micro_step())
    weight = array_ops.where_v2(whole, weight, np.float64(np.nan))
    with branching.following([weight]):
      return branching.after([_add(self._begun, 1)], weight)

  def count_micro_step(self) -> tf_compat.Tensor:
    """Counts a micro-batch, and returns how many the window then holds."""
    with branching.following([_add(self._micro_step, 1)]):
      return self.micro_step()

  def judge(
    self, occupied: Any, finite: Any, gradients: Sequence[Any]
  ) -> tf_compat.Tensor:
    """Moves the scale unless the window is empty; tells whether to apply."""
    if self._scale is None:
      return occupied

    def move() -> tf_compat.Tensor:
      if type(self._scale).update is loss_scale_lib.DynamicLossScale.update:
        return branching.after([self._scale._record(finite)])  # No second test.
      moved, good = self._scale.update(
        list(map(gradient_ops.values, gradients))
      )
      return branching.after([branching.group(moved)], good)

    return branching.cond(occupied, move, lambda: constant_op.constant(False))

  def record(self, applied: Any, skipped: Any) -> Any:
    """The op that counts a closed window's outcome."""
    applied = math_ops.cast(applied, dtypes.int64)
    skipped = math_ops.cast(skipped, dtypes.int64)
    in_a_row = (self._in_a_row.read_value() + skipped) * (1 - applied)
    return branching.group(
      [
        _add(self._updates, applied),
        _add(self._skipped, skipped),
        self._in_a_row.assign(in_a_row, read_value=False),
      ]
    )

  def clear(self, sums_cleared: Any) -> Any:
    """The op that empties the window: its count, together with its sums."""
    counts = [v for v in (self._begun, self._micro_step) if v is not None]
    reset = [count.assign(0, read_value=False) for count in counts]
    return branching.group([reset, sums_cleared])

  def check_skips(
    self, skipped: Any, owners: Sequence[Any], faults: Any
  ) -> Any:
    """An op that fails the run at the limit, naming `owners` with `faults`."""
    if self._max_skips is None or tf_compat.in_xla_function():
      return None  # XLA drops assertions, and compiles no strings.

    def fail() -> Any:
      names = ops.convert_to_tensor([owner.name for owner in owners])
      return tf_compat.assert_op(
        ~skipped,
        [
          _TOO_MANY_SKIPS.format(self._max_skips),
          array_ops.boolean_mask(names, faults),
        ],
        summarize=20,
      )

    at_limit = self._in_a_row.read_value() >= self._max_skips
    return branching.when(skipped & at_limit, fail)


def _add(variable: Any, amount: Any) -> Any:
  return variable.assign_add(amount, read_value=False)
