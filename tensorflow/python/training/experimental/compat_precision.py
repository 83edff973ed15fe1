"""Version differences and private names for mixed precision and the tape."""

import importlib
from typing import Any, Dict, Optional, Tuple

from tensorflow.python.framework import config, versions

from . import tf_compat

# could_possibly_record, stop_recording.
recording = tf_compat._find("eager.record", "eager.tape")


def release_tape(tape: Any) -> None:
  """Frees a persistent tape, after which it acts as a used-up plain one."""
  tape._watched_variables = tape.watched_variables()
  tape._tape = None


def end_recording(tape: Any) -> None:
  """Stops a tape, if its `with` block is still open."""
  if tape._recording:
    tape._pop_tape()


def stock_scale_wrappers() -> Dict[type, Tuple[Any, type]]:
  """Maps each optimizer class that TensorFlow can scale to (maker, class)."""
  if not versions.VERSION.startswith("1."):
    module = tf_compat.stock("mixed_precision")
    return getattr(module, "_REGISTERED_WRAPPER_OPTIMIZER_CLS", {})
  # 1.15 has no registry. Keras imports this folder, hence the late import.
  base, scaler = (
    importlib.import_module("tensorflow.python.keras." + name)
    for name in (
      "optimizer_v2.optimizer_v2",
      "mixed_precision.experimental.loss_scale_optimizer",
    )
  )
  return {base.OptimizerV2: (scaler.LossScaleOptimizer,) * 2}


def onednn_is_on() -> bool:
  """Whether this process uses oneDNN; for TensorFlow 2 only."""
  port = importlib.import_module("tensorflow.python.util._pywrap_util_port")
  return port.IsMklEnabled()


def compute_capability(gpu: Any) -> Optional[Tuple[int, int]]:
  """That of a physical NVIDIA GPU; None for others, and on 1.15."""
  if not hasattr(config, "get_device_details"):
    return None
  return config.get_device_details(gpu).get("compute_capability")
