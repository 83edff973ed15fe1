"""How many bytes a tensor takes."""

from ..compat.type_aliases import DType, TensorShape

# Below this size, an extra op or edge costs more time than it saves memory.
_LARGE_BYTES = 2**16


def num_bytes(num_elements: float, dtype: DType) -> int:
  """Returns the bytes of that many elements.

  A variable's handle and a loop's list count as 0, since they only point to
  the memory of other tensors.
  """
  return int(num_elements * dtype.size) if dtype.is_numpy_compatible else 0


def static_bytes(shape: TensorShape, dtype: DType) -> int:
  """Returns the bytes of a tensor, or 0 if its static shape does not tell."""
  return num_bytes(shape.num_elements() or 0, dtype)


def is_large(shape: TensorShape, dtype: DType) -> bool:
  """Whether the tensor is known to be worth extra ops that save its memory."""
  return static_bytes(shape, dtype) >= _LARGE_BYTES
