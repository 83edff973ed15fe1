"""Large-batch training in little memory, for TensorFlow and Keras."""

import importlib.util
import sys

# Once TensorFlow 1.14 is imported, `find_spec` raises. And a bare folder named
# `tensorflow`, as in a checkout, has no version.
_version = None
if "tensorflow" in sys.modules or importlib.util.find_spec("tensorflow"):
  _version = getattr(importlib.import_module("tensorflow"), "__version__", None)
if _version is None:
  raise ImportError(
    "tf-headroom needs TensorFlow 1.15.5 or later. Install your own build, or "
    'one of the extras: "tf-headroom[tensorflow]", '
    '"tf-headroom[tensorflow-cpu]".'
  )
if tuple(map(int, _version.split(".")[:2])) < (1, 15):
  raise ImportError(
    f"tf-headroom needs TensorFlow 1.15.5 or later, and this is {_version}."
  )

from .headroom import *  # noqa: F403
from .headroom import __all__ as __all__
from .headroom import keras as _keras

# For `from tf_headroom.keras import ...`. A file of that name would hide Keras
# from the tests beside it.
sys.modules[__name__ + ".keras"] = _keras
