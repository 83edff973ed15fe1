"""Counts micro-batches, updates and skips, and enforces the limit on skips.

A window is the group of micro-batches that add up to one update. Its update is
skipped if its gradients are not finite, or if a run failed while it was adding.
To detect such a failure, a run increments the counter `begun` before it adds,
and the counter `micro_step` afterwards.
"""

import contextlib
from typing import Any, Iterable, Iterator, Optional, Sequence, Union

import numpy as np
from tensorflow.python.framework import constant_op, dtypes, errors, ops
from tensorflow.python.ops import array_ops, math_ops

from ..checkpoint import format_1, restoring, window_variables
from ..compat import tf_compat, tf_graphs, tf_optimizers, tf_tracing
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
from . import status

_TOO_MANY_SKIPS = (
  "{} windows in a row were skipped because their gradients are not finite. "
  "The weights are intact. Check the input, the loss (log 0, 0/0), the "
  "learning rate and `transform`; in float16, try a lower `min_loss_scale`. "
  "To go on regardless, pass `max_consecutive_skips=None`."
)
_VARIABLES_AT_FAULT = (
  " If no variable is named here, runs failed in the backward pass, or a "
  "custom loss scale refused the windows. The variables at fault:"
)
_TOO_MANY_DROPS = (
  "Since the last update, the loss-scale optimizer has dropped as many "
  "micro-batches as {} windows hold (one each, with `steps=None`), at its "
  "lowest scale. The weights are intact. Check the input, the loss and the "
  "learning rate; in float16, try a lower `min_loss_scale`. To go on "
  "regardless, pass `max_consecutive_skips=None`."
)


class Counters:
  """Counts micro-batches, updates and skips, and updates the loss scale.

  Attributes:
    compiled_limit: Enforces the limit on skips under XLA.
  """

  def __init__(
    self,
    variables: window_variables.WindowVariables,
    device: str,
    settings: settings_lib.Settings,
    loss_scale: Optional[LossScalePolicy],
  ) -> None:
    def create_scalar(name: str) -> Variable:
      return variables.create_scalar(name, dtypes.int64, device)

    self._loss_scale = loss_scale
    self._max_skips = settings.max_consecutive_skips
    self._begun: Any = None
    self._micro_step: Any = None
    if settings.accumulates:
      self._begun = create_scalar(format_1.BEGUN)
      self._micro_step = create_scalar(format_1.MICRO_STEP)
    self._consecutive_skips = create_scalar(format_1.CONSECUTIVE_SKIPS)
    self.compiled_limit = CompiledSkipLimit(self._consecutive_skips)
    self._updates = variables.create_lasting_counter(format_1.UPDATES, device)
    self._skipped_updates = variables.create_lasting_counter(
      format_1.SKIPPED_UPDATES, device
    )
    if loss_scale is not None:
      restoring.allow_absent(tf_optimizers.loss_scale_variables(loss_scale))

  @property
  def device(self) -> str:
    """The device of the open window's count."""
    return self._micro_step.device

  def micro_step(self) -> Tensor:
    """Returns the number of micro-batches in the open window."""
    if self._micro_step is None:
      return array_ops.zeros([], dtypes.int64)
    return self._micro_step.read_value()

  def read(self) -> status.Counters:
    """Returns new reads of the counters that users see."""
    return status.Counters(
      micro_step=self.micro_step(),
      updates=self._updates.read_value(),
      skipped_updates=self._skipped_updates.read_value(),
      loss_scale=array_ops.identity(
        self._loss_scale() if self._loss_scale else 1.0
      ),
    )

  def begin_micro_step(
    self, weights_valid: Optional[Tensor], invalidate: Optional[Tensor]
  ) -> MaybeOp:
    """Counts a micro-batch as begun.

    Args:
      weights_valid: If false, the run will add nothing, so nothing is counted.
      invalidate: If true, marks the window incomplete, so that its update is
        skipped.
    """
    amount: Union[int, Tensor] = 1
    if invalidate is not None:
      amount = 1 + math_ops.cast(invalidate, dtypes.int64)
    if weights_valid is not None:
      amount *= math_ops.cast(weights_valid, dtypes.int64)
    return _increment(self._begun, amount)

  def finish_micro_step(self) -> MaybeOp:
    """Counts a micro-batch as added."""
    return _increment(self._micro_step, 1)

  def begin_update(self, weight: Tensor) -> Tensor:
    """Returns the total `weight`, or NaN if an earlier run failed halfway.

    This also marks the window incomplete until it is cleared. So an update that
    fails after it has changed the model's weights cannot be applied again.
    """
    if self._begun is None:
      return weight
    is_incomplete = math_ops.not_equal(
      self._begun.read_value(), self.micro_step()
    )
    weight = array_ops.where_v2(is_incomplete, np.float64("nan"), weight)
    with control_deps.wait_for([weight]):
      return control_deps.identity_after([_increment(self._begun, 1)], weight)

  def update_loss_scale(
    self, is_usable: Tensor, is_finite: Tensor, gradients: Iterable[Gradient]
  ) -> Tensor:
    """Updates any loss scale, and returns whether the update may go ahead.

    Args:
      is_usable: False for an empty or incomplete window, which leaves the scale
        as it is.
      is_finite: Whether all of `gradients` are finite.
      gradients: The window's unscaled gradients.
    """
    loss_scale = self._loss_scale
    if loss_scale is None:
      return is_usable
    values = subclassing.attach_metadata(
      map(gradient_ops.values, gradients), finiteness.KnownFiniteness(is_finite)
    )

    def update() -> Tensor:
      updated, should_apply = loss_scale.update(values)
      return control_deps.identity_after(
        [control_deps.group(updated)], should_apply
      )

    return control_flow.cond(
      is_usable, update, lambda: constant_op.constant(False)
    )

  def record_update(self, applied: Tensor, skipped: Tensor) -> MaybeOp:
    """Counts an update as applied or skipped."""
    applied = math_ops.cast(applied, dtypes.int64)
    skipped = math_ops.cast(skipped, dtypes.int64)
    skips = (self._consecutive_skips.read_value() + skipped) * (1 - applied)
    return control_deps.group(
      [
        _increment(self._updates, applied),
        _increment(self._skipped_updates, skipped),
        self._consecutive_skips.assign(skips, read_value=False),
      ]
    )

  def clear(self, sums_cleared: MaybeOps) -> MaybeOp:
    """Zeroes the open window's counts, but only once its sums are cleared."""
    counts = [v for v in (self._begun, self._micro_step) if v is not None]
    with control_deps.wait_for([control_deps.group(sums_cleared)]):
      return control_deps.group([v.assign(0, read_value=False) for v in counts])

  def record_drop(self, steps: settings_lib.Steps) -> MaybeOp:
    """Counts a dropped micro-batch, and fails the run at the limit."""
    if self._max_skips is None:
      return None
    message = _TOO_MANY_DROPS.format(self._max_skips)
    counted = _increment(self._consecutive_skips, 1)
    if tf_graphs.in_xla_function():
      static_steps = steps if isinstance(steps, int) else 1
      self.compiled_limit.enforce(self._max_skips * static_steps, message)
      return counted
    with control_deps.wait_for([counted]):
      num_dropped = self._consecutive_skips.read_value()
    with placement.on_host():
      limit = self._max_skips * (1 if steps is None else steps)
      return tf_compat.assert_op(num_dropped < limit, [message])

  def is_at_skip_limit(self) -> Tensor:
    """Whether a skip that has just been counted is one too many."""
    if self._max_skips is None:
      return constant_op.constant(False)
    return self._consecutive_skips.read_value() >= self._max_skips

  def check_skips(self, flags: Tensor, owners: Sequence[Variable]) -> MaybeOp:
    """Fails the run after too many skips, and names the variables at fault.

    Args:
      flags: A vector of zeros and ones. The first tells whether to fail, and
        the others tell which of `owners` to name.
      owners: The variable of each gradient and statistic.
    """
    if self._max_skips is None:
      return None
    message = _TOO_MANY_SKIPS.format(self._max_skips)
    if tf_graphs.in_xla_function():
      self.compiled_limit.enforce(self._max_skips, message)
      return None
    with placement.on_host():
      flags = flags > 0
      names = ops.convert_to_tensor([owner.name for owner in owners])
      at_fault = array_ops.reshape(array_ops.where_v2(flags[1:]), [-1])
      return tf_compat.assert_op(
        math_ops.logical_not(flags[0]),
        [message + _VARIABLES_AT_FAULT, array_ops.gather(names, at_fault)],
        summarize=20,
      )


class CompiledSkipLimit:
  """Enforces the limit on skips for a step that XLA compiles.

  XLA drops assertions, so a compiled step cannot fail by itself. So Python
  reads the count of skips before and after each call of the `tf.function`, and
  raises the error that the assertion would have raised.
  """

  def __init__(self, consecutive_skips: Variable) -> None:
    self._consecutive_skips = consecutive_skips
    self._limit: Optional[int] = None
    self._message = ""
    self._last_count = 0

  def enforce(self, limit: int, message: str) -> None:
    """Watches the functions being traced. Of two limits, the higher applies."""
    if tf_graphs.outermost_graph() is not None:
      return  # A Session runs the function, with no Python in between.
    if self._limit is None or limit > self._limit:
      self._limit, self._message = limit, message
    with ops.init_scope():
      self._last_count = self._read_count()
    tf_tracing.wrap_later_calls(self._watch_call)

  def check(self) -> None:
    """Raises if a skip since the last check has reached the limit."""
    if self._limit is None:
      return
    previous_count, self._last_count = self._last_count, self._read_count()
    if self._last_count != previous_count and self._last_count >= self._limit:
      raise errors.InvalidArgumentError(None, None, self._message)

  @contextlib.contextmanager
  def _watch_call(self) -> Iterator[None]:
    # A count that was restored from a checkpoint is no reason to fail.
    self._last_count = self._read_count()
    yield
    self.check()

  def _read_count(self) -> int:
    return int(self._consecutive_skips.numpy())


def _increment(variable: Variable, amount: Union[int, Tensor]) -> MaybeOp:
  return variable.assign_add(amount, read_value=False)
