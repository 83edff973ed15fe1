"""Session configurations that turn a mixed precision graph rewrite on.

Such a rewrite is a pass of Grappler, TensorFlow's graph optimizer. It casts the
inputs of matmuls, convolutions and their neighbors to float16 or bfloat16.
"""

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
_REWRITE_FIELDS = {
  ("float16", "GPU"): "auto_mixed_precision",
  ("float16", "CPU"): "auto_mixed_precision_cpu",
  ("bfloat16", "CPU"): "auto_mixed_precision_onednn_bfloat16",
}
# This pass emulates float16 on a CPU.
_EMULATION_PASS = _REWRITE_FIELDS["float16", "CPU"]
# The emulation crashes the process on ops that are out of topological order,
# as the default passes may leave them. A "dependency" pass sorts the ops, but
# moves them again if it removes any. A second one has nothing left to remove.
_SORTING_PASSES = [
  "pruning",
  "function",
  "constfold",
  "dependency",
  "dependency",
]
# No order suits a loop's back edge, so a loop's Merge ops must stay float32.
# Only this environment variable can say that; a `ConfigProto` has no field.
_FLOAT32_OPS_VARIABLE = "TF_AUTO_MIXED_PRECISION_GRAPH_REWRITE_CLEARLIST_REMOVE"
_MIN_COMPUTE_CAPABILITY = (7, 0)
_CAST_BY_HAND = "cast by hand, with float32_master_getter."


def mixed_precision_config(
  config: Optional[config_pb2.ConfigProto] = None,
  *,
  dtype: Union[str, DType] = "float16",
  device: str = "GPU",
) -> config_pb2.ConfigProto:
  """Returns a Session configuration that computes in float16 or bfloat16.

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
  field = _find_rewrite_field(_check_half_dtype(dtype), device)
  rewrites = result.graph_options.rewrite_options
  if rewrites.optimizers[: len(_SORTING_PASSES) + 1] == [
    *_SORTING_PASSES,
    _EMULATION_PASS,
  ]:
    rewrites.ClearField("optimizers")  # From an earlier call.
  _require_default_passes(result.graph_options)
  for (_, field_device), other_field in _REWRITE_FIELDS.items():
    if field_device == device and hasattr(rewrites, other_field):
      rewrites.ClearField(other_field)  # A device takes one half type.
  setattr(rewrites, field, _Rewriter.ON)
  if getattr(rewrites, _EMULATION_PASS, None) == _Rewriter.ON:
    _schedule_emulation(rewrites)
  rewrites.min_graph_nodes = -1  # Or else small graphs are left as they are.
  if device == "GPU":
    warn_unless_a_gpu_can_use_float16()
  return result


def warn_unless_a_gpu_can_use_float16() -> None:
  """Logs a warning if the GPU rewrite will do nothing on this machine."""
  gpus = device_config.get_visible_devices("GPU")
  capabilities = [tf_compat.compute_capability(gpu) for gpu in gpus]
  if any(c is None or c >= _MIN_COMPUTE_CAPABILITY for c in capabilities):
    return
  tf_logging.warn(
    "No GPU of this process can use the float16 graph rewrite: %s. To try "
    'float16 without one, use mixed_precision_config(device="CPU") or %s',
    "it needs compute capability 7.0" if gpus else "TensorFlow sees no GPU",
    _CAST_BY_HAND,
  )


def _schedule_emulation(rewrites: rewriter_config_pb2.RewriterConfig) -> None:
  """Lists Grappler's passes by hand, so that the emulation does not crash."""
  rewrites.optimizers.extend([*_SORTING_PASSES, _EMULATION_PASS])
  float32_ops = set(os.environ.get(_FLOAT32_OPS_VARIABLE, "Merge").split(","))
  os.environ[_FLOAT32_OPS_VARIABLE] = ",".join(sorted(float32_ops | {"Merge"}))
  if rewrites.auto_mixed_precision == _Rewriter.ON:
    rewrites.optimizers.append(_REWRITE_FIELDS["float16", "GPU"])


def _check_half_dtype(dtype: Union[str, DType]) -> str:
  """Returns the name of `dtype`, which must be float16 or bfloat16."""
  try:
    name = dtypes.as_dtype(dtype).name
  except TypeError:
    name = None
  if name not in ("float16", "bfloat16"):
    raise ValueError(f'`dtype` must be "float16" or "bfloat16", got {dtype!r}.')
  return name


def _find_rewrite_field(dtype: str, device: str) -> str:
  """Names the field that turns a rewrite on, if this TensorFlow can run it."""
  field = _REWRITE_FIELDS.get((dtype, device))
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
  """Refuses options under which Grappler would not run the rewrite."""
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
