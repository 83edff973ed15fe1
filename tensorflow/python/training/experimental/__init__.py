"""Large-batch training in little memory, for TensorFlow graph mode."""

import importlib.util

# A bare folder named `tensorflow`, as in a checkout, has no origin.
if getattr(importlib.util.find_spec("tensorflow"), "origin", None) is None:
  raise ImportError(
    "tf-headroom needs TensorFlow 1.15.5 or later. Install your own build, or "
    'one of the extras: "tf-headroom[tensorflow]", '
    '"tf-headroom[tensorflow-cpu]".'
  )

from .headroom import *  # noqa: F403
from .headroom import __all__ as __all__
