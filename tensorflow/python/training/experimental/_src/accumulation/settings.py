"""Checks and holds the options of gradient accumulation.

A window is the group of micro-batches that add up to one update.
"""

from typing import Callable, NamedTuple, Optional, Sequence, Union

from tensorflow.python.framework import dtypes, ops, tensor_util
from tensorflow.python.ops import math_ops

from ..compat.type_aliases import MaybeOps, Tensor, Transform
from ..distribute import all_reduce as all_reduce_lib
from ..graph import assertions
from ..utils import arguments

Steps = Union[int, Tensor, None]
Transforms = Union[Transform, Sequence[Optional[Transform]], None]
REDUCTIONS = "auto", "mean", "sum"
_OTHER_FORMS_OF_STEPS = ", None or a scalar integer tensor"
STEPS_RULE = assertions.ScalarRule(
  lambda x: x >= 1, "`steps` must be a scalar of at least 1"
)


class Settings(NamedTuple):
  """The options of `AccumulatingOptimizer`, as `make_settings` returns them."""

  steps: Steps
  transform: Sequence[Transform]
  reduction: str
  exact: bool
  offload: Optional[str]
  all_reduce: Optional[all_reduce_lib.AllReduceFn]
  on_update: Optional[Callable[[], MaybeOps]]
  max_consecutive_skips: Optional[int]
  name: str

  @property
  def accumulates(self) -> bool:
    """Whether a window may hold more than one micro-batch, and needs sums."""
    return not (isinstance(self.steps, int) and self.steps == 1)

  @property
  def takes_mean(self) -> bool:
    """Whether the sums are divided by the total weight."""
    return self.reduction != "sum"

  @property
  def checks_exactness(self) -> bool:
    """Whether the gradients' graph is read, to weigh them or to refuse them."""
    return self.exact and self.accumulates

  @property
  def offloads_sums(self) -> bool:
    return self.offload == "all" and self.accumulates

  def read_steps(self) -> Steps:
    """Returns `steps` for one run. Check a tensor with `STEPS_RULE` later."""
    if self.steps is None or isinstance(self.steps, int):
      return self.steps
    value = math_ops.cast(ops.convert_to_tensor(self.steps), dtypes.int64)
    return STEPS_RULE.as_scalar(value)


def make_settings(
  steps: Steps,
  *,
  transform: Transforms = None,
  reduction: str = "auto",
  exact: bool = True,
  offload: Optional[str] = None,
  all_reduce: Optional[all_reduce_lib.AllReduceFn] = None,
  on_update: Optional[Callable[[], MaybeOps]] = None,
  max_consecutive_skips: Optional[int] = 100,
  name: Optional[str] = None,
) -> Settings:
  """Returns the options, or raises ValueError for a bad one. Builds no ops."""
  if max_consecutive_skips is not None:
    max_consecutive_skips = arguments.check_positive_int(
      "max_consecutive_skips", max_consecutive_skips, " or None"
    )
  if offload is not None:
    offload = arguments.check_choice("offload", offload, "slots", "all")
  transforms: Sequence = (
    transform if isinstance(transform, (list, tuple)) else [transform]
  )
  return Settings(
    steps=_check_steps(steps),
    transform=[_check_transform(t) for t in transforms if t is not None],
    reduction=arguments.check_choice("reduction", reduction, *REDUCTIONS),
    exact=arguments.check_bool("exact", exact),
    offload=offload,
    all_reduce=arguments.check_callable("all_reduce", all_reduce),
    on_update=arguments.check_callable("on_update", on_update),
    max_consecutive_skips=max_consecutive_skips,
    name=arguments.check_scope_name(name) or "AccumulatingOptimizer",
  )


def _check_transform(transform: Transform) -> Transform:
  arguments.check_callable("transform", transform)
  name = getattr(transform, "__name__", "")
  # Users often pass `tf.clip_by_norm`, or `hr.clip_by_norm` without calling it.
  module = getattr(transform, "__module__", "")
  if name.startswith("clip_by_") and module.endswith(
    (".clip_ops", ".clipping")
  ):
    raise ValueError(
      f"`transform` takes (gradient, variable) pairs, and {name} does not. "
      f"Pass the result of a call such as `hr.{name}(1.0)`."
    )
  return transform


def _check_steps(steps: Steps) -> Steps:
  if steps is None:
    return None
  if isinstance(steps, int) or not tensor_util.is_tensor(steps):
    return arguments.check_positive_int("steps", steps, _OTHER_FORMS_OF_STEPS)
  if not steps.dtype.is_integer or not steps.shape.is_compatible_with([]):
    # No tensor passes this check, so it raises the usual message.
    arguments.check_positive_int("steps", steps, _OTHER_FORMS_OF_STEPS)
  if isinstance(steps, Tensor):
    static_value = tensor_util.constant_value(steps)
    if static_value is not None:
      arguments.check_positive_int(
        "steps", int(static_value), _OTHER_FORMS_OF_STEPS
      )
  return steps
