"""What the host must know in a run, brought from the device in one copy.

A GPU's host waits at each copy until the device has caught up. Dense gradients
do not wait even for this one, or all of them would be held until then. So the
device tests the weights too, and adds nothing if one is bad.
"""

from typing import List, Optional, Sequence

from tensorflow.python.framework import dtypes
from tensorflow.python.ops import math_ops

from ..compat import tf_graphs
from ..compat.type_aliases import MaybeOp, Tensor
from ..gradients import weighting
from ..graph import control_deps, placement
from . import settings


class Readback:
  """Checks one run's numbers, and decides whether it updates.

  Attributes:
    admitted: On the device, whether all weights are good; None if they are.
    steps_checked: What fails the run if `steps` is bad.
    checked: What fails the run if anything is.
    due: 1 if this run fills the window, and else 0; None if only a flush does.
      A GPU keeps int32 in the host's memory. A bool would be copied there.
    counted: For each replica, 0 if its weight is 0, and else 1; or None.
    used: For each replica and sparse sum, the rows that it holds.
  """

  def __init__(
    self,
    micro_step: Tensor,
    steps: settings.Steps,
    weights: Sequence[Optional[Tensor]],
    used: Sequence[Sequence[Tensor]],
  ) -> None:
    """The arguments are as the run finds them; the last two, per replica."""
    unknown = [
      w for w in weights if not (w is None or weighting.is_constant(w))
    ]
    self.admitted: Optional[Tensor] = None
    if unknown and not tf_graphs.in_xla_function():  # XLA drops assertions.
      for good in map(weighting.WEIGHT_RULE.holds, unknown):
        self.admitted = good if self.admitted is None else self.admitted & good

    wanted = [*unknown, *(count for each in used for count in each)]
    wanted += [] if steps is None else [micro_step]
    wanted += [steps] if isinstance(steps, Tensor) else []
    copies = dict(zip(map(id, wanted), placement.copy_to_host(wanted)))

    # A control edge from the device would be one more copy, of nothing.
    with placement.on_host(), tf_graphs.without_control_inputs():
      self.steps_checked: MaybeOp = None
      if isinstance(steps, Tensor):
        steps = settings.STEPS_RULE.enforce(copies[id(steps)])
        self.steps_checked = steps
      checks = [weighting.WEIGHT_RULE.enforce(copies[id(w)]) for w in unknown]
      self.checked = control_deps.group([checks, self.steps_checked])
      self.due: Optional[Tensor] = None
      if steps is not None:
        is_due = copies[id(micro_step)] >= steps - 1
        self.due = math_ops.cast(is_due, dtypes.int32)
      self.counted: List[Optional[Tensor]] = [
        None
        if weight is None
        else weighting.nonzero_indicator(
          copies.get(id(weight), weight), dtypes.int32
        )
        for weight in weights
      ]
      with control_deps.wait_for([self.checked]):
        self.used = [
          [math_ops.cast(copies[id(count)], dtypes.int32) for count in each]
          for each in used
        ]
