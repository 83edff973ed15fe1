"""What a training step needs of the devices that the budget is for."""

import collections
from typing import Dict, List, NamedTuple, Sequence

from . import categories, devices, schedules, traces


class Need(NamedTuple):
  """The peak on the fullest device.

  Attributes:
    moment: When it comes, as far as the probe's times can tell.
    held: The buffers that exist then.
    every: All the buffers of the step, on any device.
  """

  moment: float
  held: List[traces.Buffer]
  every: List[traces.Buffer]

  @property
  def total(self) -> int:
    return sum(buffer.size for buffer in self.held)


class Needs:
  """A step's buffers. Their sizes may change between questions.

  Attributes:
    orders: Those of each device.
  """

  def __init__(self, buffers: List[traces.Buffer]) -> None:
    self._every = buffers
    self.orders = {
      device: schedules.Orders(each)
      for device, each in budgeted(buffers).items()
    }

  def in_any_order(self) -> Need:
    found = [as_scheduled(self._every)]
    for each in self.orders.values():
      held = each.worst()
      moment = max((b.maker.end for b in held if b.is_new), default=0)
      found.append(Need(moment, held, self._every))
    return max(found, key=lambda need: need.total)


def as_scheduled(buffers: List[traces.Buffer]) -> Need:
  """The need of just the order that the buffers' times tell."""
  found = [
    Need(*traces.held_at_peak(each, until_adopted=True), buffers)
    for each in budgeted(buffers).values()
  ]
  return max(found, key=lambda need: need.total)


def budgeted(
  buffers: Sequence[traces.Buffer],
) -> Dict[str, List[traces.Buffer]]:
  """By device, the buffers that count against the budget.

  If an accelerator works on the gradients, the budget is the accelerator's, and
  the host may keep larger variables. What the host makes for the gradients
  still counts there, so that no size is too large for it.
  """

  def is_of_gradients(buffer: traces.Buffer) -> bool:
    is_foreseen = buffer.maker.type in (categories.FORESEEN, traces.RECEIVE)
    return buffer.is_new and not is_foreseen

  is_accelerated = any(
    is_of_gradients(b) and not devices.is_cpu(b.device) for b in buffers
  )
  by_device = collections.defaultdict(list)
  for b in buffers:
    if is_of_gradients(b) or not (is_accelerated and devices.is_cpu(b.device)):
      by_device[b.device].append(b)
  return by_device
