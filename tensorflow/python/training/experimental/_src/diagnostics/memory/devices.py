"""Tells the device of an op that no trace has shown."""

import os
from typing import List, Mapping, Optional

from tensorflow.python.framework import device as device_lib
from tensorflow.python.framework import dtypes

from ...compat.type_aliases import Operation, Session
from ...graph import variable_access
from .. import sessions

_HOST = "/job:localhost/replica:0/task:0/device:CPU:0"
_parse = device_lib.DeviceSpec.from_string


def listed(session: Session) -> Optional[List[str]]:
  """The devices that the placer chooses from; None if `session` cannot say."""
  plain = sessions.unwrap_session(session)
  if not hasattr(plain, "list_devices"):
    return None
  return [each.name for each in plain.list_devices() if "XLA_" not in each.name]


def pool_limit(session: Session, name: str) -> int:
  """The most that a device's BFC allocator takes from the system."""
  if is_cpu(name):  # The limit that a CPU lists is the same on any machine.
    return int(os.environ.get("TF_CPU_BFC_MEM_LIMIT_IN_MB") or 2**16) * 2**20
  limits = {x.name: x.memory_limit_bytes for x in session.list_devices()}
  return limits[name]


def is_cpu(name: str) -> bool:
  return "CPU:" in name


class Placer:
  """Follows a trace where it can, and else the rules of TensorFlow's placer."""

  def __init__(
    self, present: Optional[List[str]], traced: Mapping[str, str]
  ) -> None:
    """Takes the session's devices, if known, and the traced ops' by name."""
    self._traced = traced
    self._knows_all = present is not None
    # The placer prefers an accelerator.
    self._ranked = sorted(
      present or set(traced.values()) or [_HOST],
      key=lambda name: (is_cpu(name), name),
    )

  def device_of(self, op: Operation) -> str:
    partners = [
      op.name,
      *(group.decode()[len("loc:@") :] for group in op.colocation_groups()),
    ]
    # An op that takes a variable runs beside it.
    variables = [
      x.op
      for x in op.inputs
      if x.dtype == dtypes.resource or variable_access.is_reference(x)
    ]
    for name in partners:
      if name in self._traced:
        return self._traced[name]
    if variables and not variables[0].inputs:
      return self.device_of(variables[0])
    return self._granted(op.device)

  def only(self, op: Operation) -> "Placer":
    """The placer for the ops inside `op`, which count on its device."""
    return Placer([self.device_of(op)], {})

  def _granted(self, requested: str) -> str:
    """Soft placement drops the type and number of a device that is absent."""
    whole = _parse(requested)
    for spec in whole, whole.replace(device_type=None, device_index=None):
      merged = [
        _parse(name).make_merged_spec(spec).to_string() for name in self._ranked
      ]
      found = [name for name in merged if name in self._ranked]
      if found or not self._knows_all:
        return (found or merged)[0]
    return self._ranked[0]
