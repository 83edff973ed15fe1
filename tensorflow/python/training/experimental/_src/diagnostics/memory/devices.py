"""Finds a session's devices, and the device of an op that no trace shows."""

import os
from typing import List, Mapping, Optional

from tensorflow.python.framework import device as device_lib
from tensorflow.python.framework import dtypes

from ...compat.type_aliases import Operation, Session
from ...graph import variable_access
from .. import sessions

_LOCAL_CPU = "/job:localhost/replica:0/task:0/device:CPU:0"
_DEFAULT_CPU_POOL_MIB = 2**16


def list_devices(session: Session) -> Optional[List[str]]:
  """Returns the devices that ops may land on, or None if that is unknown."""
  session = sessions.unwrap_session(session)
  if not hasattr(session, "list_devices"):
    return None
  return [x.name for x in session.list_devices() if "XLA_" not in x.name]


def find_pool_limit(session: Session, device: str) -> int:
  """Returns the most bytes that a device's BFC allocator takes."""
  if is_cpu(device):  # The limit that a CPU lists is the same on any machine.
    mib = os.environ.get("TF_CPU_BFC_MEM_LIMIT_IN_MB") or _DEFAULT_CPU_POOL_MIB
    return int(mib) * 2**20
  limits = {x.name: x.memory_limit_bytes for x in session.list_devices()}
  return limits[device]


def is_cpu(device: str) -> bool:
  return "CPU:" in device


class Placer:
  """Places ops as a trace shows, or else by TensorFlow's rules.

  Args:
    session_devices: The result of `list_devices`. If it is None, any device
      that an op asks for is taken to exist.
    traced_devices: The device of each op that a trace shows, by the op's name.
  """

  def __init__(
    self,
    session_devices: Optional[List[str]],
    traced_devices: Mapping[str, str],
  ) -> None:
    self._traced_devices = traced_devices
    self._knows_all_devices = session_devices is not None
    # TensorFlow prefers an accelerator.
    self._by_preference = sorted(
      session_devices or set(traced_devices.values()) or [_LOCAL_CPU],
      key=lambda device: (is_cpu(device), device),
    )

  def device_of(self, op: Operation) -> str:
    colocated = [x.decode()[len("loc:@") :] for x in op.colocation_groups()]
    for name in (op.name, *colocated):
      if name in self._traced_devices:
        return self._traced_devices[name]
    # An op that takes a variable runs on the variable's device.
    variable_ops = [
      x.op
      for x in op.inputs
      if x.dtype == dtypes.resource or variable_access.is_reference(x)
    ]
    if variable_ops and not variable_ops[0].inputs:
      return self.device_of(variable_ops[0])
    return self._resolve(op.device)

  def for_branches_of(self, op: Operation) -> "Placer":
    """Returns a placer that puts every op on the device of `op`."""
    return Placer([self.device_of(op)], {})

  def _resolve(self, requested: str) -> str:
    """Returns the full name of the device that a request is granted."""
    parse = device_lib.DeviceSpec.from_string
    exact = parse(requested)
    # Soft placement drops the type and the index of a device that is absent.
    soft = exact.replace(device_type=None, device_index=None)
    for spec in exact, soft:
      candidates = [
        parse(device).make_merged_spec(spec).to_string()
        for device in self._by_preference
      ]
      existing = [x for x in candidates if x in self._by_preference]
      if existing:
        return existing[0]
      if not self._knows_all_devices:
        return candidates[0]
    return self._by_preference[0]
