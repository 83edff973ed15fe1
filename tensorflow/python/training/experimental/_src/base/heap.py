"""Finds objects that nothing else lists, such as Sessions and Keras layers."""

import gc
from typing import Any, List, Optional

from .aliases import Graph


def live_objects() -> Optional[List[Any]]:
  """Python's objects; None if `gc.freeze` may hide some that TensorFlow made.

  A freeze hides all that exists at the time. So if a class of TensorFlow's can
  be seen, so can everything that was made after its import.
  """
  found = gc.get_objects()
  return found if any(x is Graph for x in found) else None
