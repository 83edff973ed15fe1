"""Refuses the uses of a recomputed tensor that its copy would bypass."""

import functools
from typing import Dict, FrozenSet, List, NamedTuple, Optional

from tensorflow.core.framework import attr_value_pb2
from tensorflow.python.framework import ops

from ..compat import tf_graphs, tf_sessions
from ..compat.type_aliases import Operation, Tensor
from ..graph import traversal
from ..utils import per_graph

# A collection that a MetaGraph holds, so that an import guards them again.
_KEY = "tf_headroom_recomputed"


class _Pair(NamedTuple):
  tensor: Tensor
  copy: Operation


def guard(tensor: Tensor, copy: Operation) -> None:
  """The copy would not see a fed value, nor lead a gradient to `tensor`."""
  pair = _guarded(_Pair(tensor, copy))
  tensor.graph.prevent_feeding(tensor)
  if not tensor.graph.building_function:
    tensor.graph.add_to_collection(_KEY, pair)


def _guarded(pair: _Pair) -> _Pair:
  def check(ys: List[Tensor]) -> None:
    needed = traversal.ancestors(y.op for y in ys if tf_graphs.is_symbolic(y))
    if pair.copy in needed:
      raise ValueError(
        f"{pair.tensor.name} is recomputed, so a gradient cannot be "
        "differentiated by it. List it in `checkpoints`."
      )

  tf_graphs.on_differentiation(pair.tensor, check)
  return pair


def _to_proto(
  pair: Optional[_Pair], export_scope: Optional[str] = None
) -> object:
  if pair is None or not all(
    x.name.startswith(export_scope or "") for x in pair
  ):
    return None
  names = [ops.strip_name_scope(x.name, export_scope).encode() for x in pair]
  return attr_value_pb2.AttrValue.ListValue(s=names)


def _from_proto(
  proto: attr_value_pb2.AttrValue.ListValue, import_scope: Optional[str] = None
) -> Optional[_Pair]:
  names = [ops.prepend_name_scope(x.decode(), import_scope) for x in proto.s]
  try:
    pair = _Pair(*map(ops.get_default_graph().as_graph_element, names))
  except KeyError:  # The backward pass was pruned.
    return None
  _imported.current()[pair.tensor.name] = pair.copy
  return _guarded(pair)


def _guard_imported() -> Dict[str, Operation]:
  """An imported graph may serve a forward pass, where any feed is right."""
  copies: Dict[str, Operation] = {}
  needed = functools.lru_cache(8)(traversal.ancestors)

  def may_feed(tensor: Tensor, fetched: FrozenSet[Operation]) -> bool:
    return tensor.name not in copies or copies[tensor.name] not in needed(
      fetched
    )

  tf_sessions.guard_feeds(ops.get_default_graph(), may_feed)
  return copies


_imported = per_graph.PerGraph(_guard_imported)


if ops.get_to_proto_function(_KEY) is None:  # A fork may be loaded beside us.
  ops.register_proto_function(
    _KEY, attr_value_pb2.AttrValue.ListValue, _to_proto, _from_proto
  )
