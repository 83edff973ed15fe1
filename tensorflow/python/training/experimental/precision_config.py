"""Session configurations that turn a mixed precision graph rewrite on."""

import os
from typing import Optional, Union

from tensorflow.core.protobuf import config_pb2, rewriter_config_pb2
from tensorflow.python.framework import config as device_config
from tensorflow.python.framework import dtypes
from tensorflow.python.platform import tf_logging

from ._src.compat import tf_compat
from ._src.compat.type_aliases import DType
from ._src.utils import arguments

_Rewriter = rewriter_config_pb2.RewriterConfig
# The field of RewriterConfig that turns each rewrite on.
_FIELDS = {
  ("float16", "GPU"): "auto_mixed_precision",
  ("float16", "CPU"): "auto_mixed_precision_cpu",
  ("bfloat16", "CPU"): "auto_mixed_precision_onednn_bfloat16",
}
_EMULATION = _FIELDS["float16", "CPU"]
# The emulation crashes the process on ops that are out of topological order,
# as the default passes may leave them. A "dependency" pass sorts them, and
# after a first one has nothing left to remove, which would move them again.
_SORTING = ["pruning", "function", "constfold", "dependency", "dependency"]
# No order suits a loop's back edge, so what a loop carries must stay float32.
# A configuration has no field for that.
_UNLISTED = "TF_AUTO_MIXED_PRECISION_GRAPH_REWRITE_CLEARLIST_REMOVE"
_LEAST_COMPUTE_CAPABILITY = (7, 0)
_CAST_BY_HAND = "cast by hand, with float32_master_getter."


def mixed_precision_config(
  config: Optional[config_pb2.ConfigProto] = None,
  *,
  dtype: Union[str, DType] = "float16",
  device: str = "GPU",
) -> config_pb2.ConfigProto:
  """Returns a Session configuration that computes in a half type.

  Other Sessions keep their precision. Variables stay float32. For float16, also
  give the optimizer a loss scale.

  >>> config = hr.mixed_precision_config(tf.ConfigProto(allow_soft_placement=1))
  >>> rewrites = config.graph_options.rewrite_options
  >>> rewrites.auto_mixed_precision == rewrites.ON, config.allow_soft_placement
  (True, True)

  Args:
    config: A `ConfigProto` whose other settings are copied; it is not changed.
    dtype: "float16" or "bfloat16", or such a type.
    device: "GPU" or "CPU", whose ops are rewritten. On the CPU, float16 is
      emulated: it rounds and underflows, but is no faster.

  Raises:
    ValueError: This TensorFlow, or `config`, would not run that rewrite. If
      only a suitable GPU is missing, it warns instead, since the Session may
      run on another machine.
  """
  result = config_pb2.ConfigProto()
  if config is not None:
    if not isinstance(config, config_pb2.ConfigProto):
      raise TypeError(
        f"`config` must be a tf.ConfigProto or None, got {config!r}."
      )
    result.CopyFrom(config)
  device = arguments.check_choice("device", device, "GPU", "CPU")
  field = _available_field(_half_type_name(dtype), device)
  rewrites = result.graph_options.rewrite_options
  if rewrites.optimizers[: len(_SORTING) + 1] == [*_SORTING, _EMULATION]:
    rewrites.ClearField("optimizers")  # From an earlier call.
  _require_default_passes(result.graph_options)
  for (_, its_device), other in _FIELDS.items():
    if its_device == device and hasattr(rewrites, other):
      rewrites.ClearField(other)  # A device takes one half type.
  setattr(rewrites, field, _Rewriter.ON)
  if getattr(rewrites, _EMULATION, None) == _Rewriter.ON:
    rewrites.optimizers.extend([*_SORTING, _EMULATION])
    unlisted = set(os.environ.get(_UNLISTED, "Merge").split(","))
    os.environ[_UNLISTED] = ",".join(sorted(unlisted | {"Merge"}))
    if rewrites.auto_mixed_precision == _Rewriter.ON:
      rewrites.optimizers.append(_FIELDS["float16", "GPU"])
  rewrites.min_graph_nodes = -1  # Or else small graphs are left as they are.
  if device == "GPU":
    warn_unless_a_gpu_can_use_float16()
  return result


def warn_unless_a_gpu_can_use_float16() -> None:
  """Says why the GPU rewrite will do nothing on this machine, if so."""
  gpus = device_config.get_visible_devices("GPU")
  capabilities = [tf_compat.compute_capability(gpu) for gpu in gpus]
  if any(c is None or c >= _LEAST_COMPUTE_CAPABILITY for c in capabilities):
    return
  tf_logging.warn(
    "No GPU of this process can use the float16 graph rewrite: %s. To try "
    'float16 without one, use mixed_precision_config(device="CPU") or %s',
    "it needs compute capability 7.0" if gpus else "TensorFlow sees no GPU",
    _CAST_BY_HAND,
  )


def _half_type_name(dtype: Union[str, DType]) -> str:
  try:
    name = dtypes.as_dtype(dtype).name
  except TypeError:
    name = None
  if name not in ("float16", "bfloat16"):
    raise ValueError(f'`dtype` must be "float16" or "bfloat16", got {dtype!r}.')
  return name


def _available_field(dtype: str, device: str) -> str:
  field = _FIELDS.get((dtype, device))
  if field is None:
    raise ValueError(
      "TensorFlow has no bfloat16 graph rewrite for the GPU. Use "
      f'dtype="float16", or {_CAST_BY_HAND}'
    )
  if field not in _Rewriter.DESCRIPTOR.fields_by_name:
    raise ValueError(
      f"This TensorFlow has no {dtype} graph rewrite for the CPU. Use "
      f"TensorFlow 2.15 or later, or {_CAST_BY_HAND}"
    )
  if dtype == "bfloat16" and not tf_compat.onednn_is_on():
    raise ValueError(
      "The bfloat16 graph rewrite needs oneDNN, which is off. Set "
      "TF_ENABLE_ONEDNN_OPTS=1 before TensorFlow is imported. If this build "
      f"has no oneDNN, {_CAST_BY_HAND}"
    )
  return field


def _require_default_passes(options: config_pb2.GraphOptions) -> None:
  rewrites = options.rewrite_options
  obstacles = {
    "place_pruned_graph": options.place_pruned_graph,
    "rewrite_options.disable_meta_optimizer": rewrites.disable_meta_optimizer,
    "rewrite_options.optimizers": rewrites.optimizers,
  }
  for name, value in obstacles.items():
    if value:
      raise ValueError(
        f"`config` sets graph_options.{name}, which keeps the mixed precision "
        f"rewrite from running. Clear that field, or {_CAST_BY_HAND}"
      )
