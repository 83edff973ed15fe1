"""Remembers the plain graph that the library's rewrites stand for.

Recomputation and micro-batching change how a gradient is computed, and not its
value. Code that wants to know what the gradient means reads the plain graph.
The notes are kept on the ops, so that they are freed with their graph.
"""

from typing import Any, Dict, List, Optional

from ..compat import tf_graphs
from ..compat.type_aliases import Operation, Tensor

_INPUT, _ORIGINAL, _COPY, _MEAN_WEIGHT = "input", "original", "copy", "weight"


def replace_input(op: Operation, index: int, tensor: Tensor) -> None:
  """Has an op read another tensor that has the same value."""
  _get_notes(op).setdefault((_INPUT, index), op.inputs[index])
  tf_graphs.replace_input(op, index, tensor)


def list_original_inputs(op: Operation) -> List[Tensor]:
  """Returns an op's inputs, as they were before any `replace_input`."""
  notes = getattr(op, "headroom_notes", None)
  if notes is None:
    return list(op.inputs)
  return [notes.get((_INPUT, i), x) for i, x in enumerate(op.inputs)]


def record_original(tensor: Tensor, original: Tensor) -> None:
  """Notes that `original` shows more plainly how `tensor` is computed."""
  if tensor is not original:
    _get_notes(tensor.op).setdefault((_ORIGINAL, tensor.value_index), original)


def find_original(tensor: Tensor) -> Optional[Tensor]:
  return _find_note(_ORIGINAL, tensor)


def record_copy(traced: Tensor, copy: Tensor) -> None:
  """Notes which tensor is computed in place of one that never runs."""
  _get_notes(traced.op)[_COPY, traced.value_index] = copy


def find_copy(traced: Tensor) -> Optional[Tensor]:
  return _find_note(_COPY, traced)


def record_mean_weight(mean: Tensor, weight: Tensor) -> None:
  """Notes that a tensor is a weighted mean, whose weights sum to `weight`."""
  _get_notes(mean.op)[_MEAN_WEIGHT, mean.value_index] = weight


def find_mean_weight(mean: Tensor) -> Optional[Tensor]:
  return _find_note(_MEAN_WEIGHT, mean)


def _get_notes(op: Any) -> Dict[object, Tensor]:
  if not hasattr(op, "headroom_notes"):
    op.headroom_notes = {}
  return op.headroom_notes


def _find_note(kind: str, tensor: Tensor) -> Optional[Tensor]:
  notes = getattr(tensor.op, "headroom_notes", {})
  return notes.get((kind, tensor.value_index))
