"""Refuses the uses of a recomputed tensor that would silently go wrong.

The backward pass reads a copy of the tensor. So it would not see a value that
is fed for the original, and a second derivative with respect to the original
would miss every path through the copy.
"""

import functools
from typing import Dict, FrozenSet, List, NamedTuple, Optional

from tensorflow.core.framework import attr_value_pb2
from tensorflow.python.framework import ops

from ..compat import tf_graphs, tf_sessions
from ..compat.type_aliases import Operation, Tensor
from ..graph import traversal
from ..utils import per_graph

# A MetaGraph stores this collection, so that an imported graph is guarded too.
_COLLECTION = "tf_headroom_recomputed"


class _RecomputedTensor(NamedTuple):
  tensor: Tensor
  copy: Operation


def guard_original(tensor: Tensor, copy: Operation) -> None:
  """Forbids feeding `tensor`, and differentiating `copy` with respect to it."""
  entry = _RecomputedTensor(tensor, copy)
  _forbid_differentiation(entry)
  tensor.graph.prevent_feeding(tensor)
  if not tensor.graph.building_function:
    tensor.graph.add_to_collection(_COLLECTION, entry)


def _forbid_differentiation(entry: _RecomputedTensor) -> None:
  def check(ys: List[Tensor]) -> None:
    needed = traversal.ancestors(y.op for y in ys if tf_graphs.is_symbolic(y))
    if entry.copy in needed:
      raise ValueError(
        f"{entry.tensor.name} is recomputed, so a gradient cannot be "
        "differentiated by it: the backward pass reads a copy of this tensor. "
        "List the tensor in `checkpoints`."
      )

  tf_graphs.on_differentiation(entry.tensor, check)


def _to_proto(
  entry: Optional[_RecomputedTensor], export_scope: Optional[str] = None
) -> object:
  if entry is None or not all(
    x.name.startswith(export_scope or "") for x in entry
  ):
    return None
  names = [ops.strip_name_scope(x.name, export_scope).encode() for x in entry]
  return attr_value_pb2.AttrValue.ListValue(s=names)


def _from_proto(
  proto: attr_value_pb2.AttrValue.ListValue, import_scope: Optional[str] = None
) -> Optional[_RecomputedTensor]:
  names = [ops.prepend_name_scope(x.decode(), import_scope) for x in proto.s]
  graph = ops.get_default_graph()
  try:
    entry = _RecomputedTensor(*map(graph.as_graph_element, names))
  except KeyError:  # The backward pass was pruned.
    return None
  _imported_copies.current()[entry.tensor.name] = entry.copy
  _forbid_differentiation(entry)
  return entry


def _guard_imported_feeds() -> Dict[str, Operation]:
  """Refuses a feed in the default graph only if the run needs the copy.

  An imported graph may be used for inference only, where any feed is safe.

  Returns:
    A dict for the caller to fill, from the name of a tensor to its copy.
  """
  copies: Dict[str, Operation] = {}
  needed_by = functools.lru_cache(8)(traversal.ancestors)

  def may_feed(tensor: Tensor, fetched: FrozenSet[Operation]) -> bool:
    copy = copies.get(tensor.name)
    return copy is None or copy not in needed_by(fetched)

  tf_sessions.guard_feeds(ops.get_default_graph(), may_feed)
  return copies


_imported_copies = per_graph.PerGraph(_guard_imported_feeds)

# A fork of TensorFlow may have loaded its own copy of this module already.
if ops.get_to_proto_function(_COLLECTION) is None:
  ops.register_proto_function(
    _COLLECTION, attr_value_pb2.AttrValue.ListValue, _to_proto, _from_proto
  )
