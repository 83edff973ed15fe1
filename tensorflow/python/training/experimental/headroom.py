"""Every public name. A fork, which gets no `__init__.py`, imports this."""

from . import keras_api as keras
from . import loss_scale
from .accumulating_optimizer import AccumulatingOptimizer
from .accumulation_check import check_accumulation
from .adaptive_clipping import adaptive_clip
from .batch_norm import batch_normalization
from .chunked_loss import chunked_softmax_cross_entropy
from .clipping import clip_by_global_norm, clip_by_norm, clip_by_value
from .loss_scale import DynamicLossScale, FixedLossScale, LossScale
from .loss_scale_optimizer import MixedPrecisionLossScaleOptimizer
from .loss_scaling_gradient_tape import LossScaleGradientTape
from .master_weights import float32_master_getter
from .micro_batch_size import find_micro_batch_size
from .microbatch import microbatch_gradients, two_pass_gradients
from .mixed_precision import (
  disable_mixed_precision_graph_rewrite,
  enable_mixed_precision_graph_rewrite,
)
from .packing import pack_sequences, packed_attention_mask
from .peak_memory import measure_peak_memory
from .precision_config import mixed_precision_config
from .recompute import recompute_gradients, recompute_scope
from .recomputing_optimizer import RecomputingOptimizer
from .saver import Saver
from .status_hook import StatusHook

__all__ = [
  "AccumulatingOptimizer",
  "DynamicLossScale",
  "FixedLossScale",
  "LossScale",
  "LossScaleGradientTape",
  "MixedPrecisionLossScaleOptimizer",
  "RecomputingOptimizer",
  "Saver",
  "StatusHook",
  "adaptive_clip",
  "batch_normalization",
  "check_accumulation",
  "chunked_softmax_cross_entropy",
  "clip_by_global_norm",
  "clip_by_norm",
  "clip_by_value",
  "disable_mixed_precision_graph_rewrite",
  "enable_mixed_precision_graph_rewrite",
  "find_micro_batch_size",
  "float32_master_getter",
  "measure_peak_memory",
  "microbatch_gradients",
  "mixed_precision_config",
  "pack_sequences",
  "packed_attention_mask",
  "recompute_gradients",
  "recompute_scope",
  "two_pass_gradients",
  "keras",
  "loss_scale",
]
