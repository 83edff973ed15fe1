"""Reads the allocations of a traced run."""

import collections
import itertools
from typing import Dict, List, Tuple

from tensorflow.core.protobuf import config_pb2

# Ops that run compiled code, whose buffers bypass the trace.
_XLA_OPS = ("_XlaRun(", "XlaLaunch(", "XlaLaunchV2(")

_Event = Tuple[str, int]  # An op's name, and bytes taken (+) or freed (-).


def peaks(run_metadata: config_pb2.RunMetadata) -> Dict[str, int]:
  """Peak bytes by device, from the metadata of a run with `FULL_TRACE`."""
  return {
    device: sum(size for _, size in events)
    for device, events in events_up_to_peak(run_metadata).items()
  }


def events_up_to_peak(
  trace: config_pb2.RunMetadata,
) -> Dict[str, List[_Event]]:
  """Each device's allocations and releases in time order, up to its peak."""
  timed = collections.defaultdict(list)
  for device in trace.step_stats.dev_stats:
    for node in device.node_stats:
      for memory in node.memory:
        owner = _owner(device.device, memory.allocator_name)
        last_taken = None
        for record in memory.allocation_records:
          time, size = record.alloc_micros, record.alloc_bytes
          if size > 0:
            last_taken = time
          # Within one microsecond releases come first, but never ahead of
          # the allocation that they undo.
          late = time == last_taken
          timed[owner].append(((time, late), (node.node_name, size)))
  found = {}
  for owner in sorted(timed):
    events = [event for _, event in sorted(timed[owner], key=lambda x: x[0])]
    totals = list(itertools.accumulate(size for _, size in events))
    if max(totals) > 0:
      found[owner] = events[: totals.index(max(totals)) + 1]
  return found


def _owner(device: str, allocator: str) -> str:
  """The device whose memory it is: an accelerator's ops use the host's too."""
  on_host = "cpu" in allocator.lower() or "host" in allocator.lower()
  if not on_host or "CPU:" in device:
    return device
  return device.partition("/device:")[0] + "/device:CPU:0"


def ran_xla(trace: config_pb2.RunMetadata) -> bool:
  """Whether a trace lacks buffers, since XLA does not report its own."""
  return any(
    node.timeline_label.partition(" = ")[2].startswith(_XLA_OPS)
    for device in trace.step_stats.dev_stats
    for node in device.node_stats
  )
