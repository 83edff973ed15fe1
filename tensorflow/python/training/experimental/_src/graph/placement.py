"""Where new ops go: beside their data, or on the CPU of the same task."""

import contextlib
from typing import ContextManager, Iterator, List, Sequence, Union

from tensorflow.python.eager import context
from tensorflow.python.framework import device as device_lib
from tensorflow.python.framework import dtypes, ops
from tensorflow.python.ops import control_flow_ops, gen_array_ops, math_ops

from ..compat import tf_compat, tf_graphs
from ..compat.type_aliases import Tensor, Variable


def current_device() -> str:
  """The device that a new op of a graph asks for; "" leaves the choice open."""
  if context.executing_eagerly():
    return ""
  return control_flow_ops.no_op(name="here").device


def is_accelerator(device: str) -> bool:
  kind = device_lib.DeviceSpec.from_string(device).device_type
  return kind not in (None, "CPU", "XLA_CPU")


@contextlib.contextmanager
def on_device(device: str) -> Iterator[None]:
  """Asks for just this device, whatever scopes and functions are in force."""
  graph = ops.get_default_graph()
  with graph.colocate_with(None, ignore_existing=True):
    with graph.device(None), graph.device(device):
      yield


def on_device_of(value: Union[Tensor, Variable]) -> ContextManager[None]:
  """Keeps work on a large value on the device that holds it, if one is set."""
  device = getattr(value, "device", "")
  if not device or context.executing_eagerly():
    return contextlib.nullcontext()
  return ops.device(device)


def on_host() -> ContextManager[None]:
  """The CPU of this task. Strings, as in an `Assert`, have no GPU kernel."""
  if context.executing_eagerly() or tf_graphs.in_xla_function():
    return contextlib.nullcontext()
  spec = device_lib.DeviceSpec.from_string(current_device())
  if spec.device_type != "CPU":
    spec = spec.replace(device_type="CPU", device_index=0)
  return on_device(spec.to_string())


def copy_to_host(scalars: Sequence[Tensor]) -> List[Tensor]:
  """The numbers as float64, in one copy: each copy makes a GPU's host wait."""
  wide = [math_ops.cast(x, dtypes.float64) for x in scalars]
  if len(wide) < 2:  # It must still wait for what an op built here waits for.
    return list(map(gen_array_ops.identity, wide))
  packed = tf_compat.stack(wide)
  with on_host(), tf_graphs.without_control_inputs():
    return gen_array_ops.unpack(packed, len(wide))
