"""What packing needs of `tf.data` that differs between TensorFlow versions."""

from typing import Any, Callable

from tensorflow.python.data.experimental.ops import scan_ops


def scan(dataset: Any, initial_state: Any, step: Callable[..., Any]) -> Any:
  """`Dataset.scan`, which 1.15 has only as a transformation."""
  if hasattr(dataset, "scan"):
    return dataset.scan(initial_state, step)
  return dataset.apply(scan_ops.scan(initial_state, step))
