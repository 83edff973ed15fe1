"""Places new ops on the device of their data, or on the host's CPU."""

import contextlib
from typing import Callable, ContextManager, Iterator, List, Sequence, Union

from tensorflow.python.eager import context
from tensorflow.python.framework import config, dtypes, ops
from tensorflow.python.framework import device as device_lib
from tensorflow.python.ops import control_flow_ops, gen_array_ops, math_ops

from ..compat import tf_compat, tf_graphs
from ..compat.type_aliases import Operation, Tensor


def current_device() -> str:
  """Returns the device that a new op would ask for, or "" if there is none."""
  if context.executing_eagerly():
    return ""
  return control_flow_ops.no_op(name="here").device


def is_accelerator(device: str) -> bool:
  device_type = device_lib.DeviceSpec.from_string(device).device_type
  return device_type not in (None, "CPU", "XLA_CPU")


def host_of(device: str) -> str:
  """Returns the first CPU of a device's task."""
  spec = device_lib.DeviceSpec.from_string(device)
  return spec.replace(device_type="CPU", device_index=0).to_string()


def is_host(device: str) -> bool:
  spec = device_lib.DeviceSpec.from_string(device)
  return spec.device_type == "CPU" and not spec.device_index


def has_only_cpus() -> bool:
  """Whether neither this machine nor the current scope has an accelerator."""
  device_types = {x.device_type for x in config.list_physical_devices()}
  is_cpu_scope = not is_accelerator(current_device())
  return device_types <= {"CPU", "XLA_CPU"} and is_cpu_scope


@contextlib.contextmanager
def on_device(device: Union[str, Callable[[Operation], str]]) -> Iterator[None]:
  """Like `tf.device`, but overrides all enclosing scopes and colocations."""
  if context.executing_eagerly():
    with ops.device(device):
      yield
    return
  graph = ops.get_default_graph()
  with graph.colocate_with(None, ignore_existing=True):
    with graph.device(None), graph.device(device):
      yield


def on_device_of(value: object) -> ContextManager[None]:
  """Places new ops on the device of `value`, so that it need not be copied."""
  device = getattr(value, "device", "")
  if not device or context.executing_eagerly():
    return contextlib.nullcontext()
  return ops.device(device)


def send(tensor: Tensor, device: str) -> Tensor:
  """Returns a tensor's value on `device`."""
  with on_device(device):
    return gen_array_ops.identity(tensor)


def on_host() -> ContextManager[None]:
  """Places new ops on the CPU of the current task.

  Ops on strings, such as an `Assert` with its message, have no GPU kernel.
  """
  if context.executing_eagerly() or tf_graphs.in_xla_function():
    return contextlib.nullcontext()
  device = current_device()
  is_cpu = device_lib.DeviceSpec.from_string(device).device_type == "CPU"
  return on_device(device if is_cpu else host_of(device))


def copy_to_host(scalars: Sequence[Tensor]) -> List[Tensor]:
  """Returns the scalars as float64, for the host to read in one transfer.

  At each transfer from a GPU, the host waits until the GPU has caught up.
  """
  doubles = [math_ops.cast(x, dtypes.float64) for x in scalars]
  if len(doubles) < 2:
    # The identity gives the result the current control dependencies.
    return list(map(gen_array_ops.identity, doubles))
  packed = tf_compat.stack(doubles)
  with on_host(), tf_graphs.without_control_inputs():
    return gen_array_ops.unpack(packed, len(doubles))
