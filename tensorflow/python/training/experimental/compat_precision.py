"""Version differences and private names for precision and clipping."""

from typing import Any


def slice_info(variable: Any) -> Any:
  """The `SaveSliceInfo` of a partitioned variable's shard, or else None."""
  return getattr(variable, "_save_slice_info", None)
