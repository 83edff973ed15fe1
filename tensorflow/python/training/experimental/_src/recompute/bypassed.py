"""Refuses the uses of a recomputed tensor that its copy would bypass."""

from typing import List, NamedTuple, Optional

from tensorflow.core.framework import attr_value_pb2
from tensorflow.python.framework import ops

from ..base import tf_callers, tf_compat
from ..base.aliases import Operation, Tensor
from ..graph import ancestry

# A collection that a MetaGraph holds, so that an import guards them again.
_KEY = "tf_headroom_recomputed"


class _Pair(NamedTuple):
  tensor: Tensor
  copy: Operation


def guard(tensor: Tensor, copy: Operation) -> None:
  """The copy would not see a fed value, nor lead a gradient to `tensor`."""
  pair = _guarded(_Pair(tensor, copy))
  if not tensor.graph.building_function:
    tensor.graph.add_to_collection(_KEY, pair)


def _guarded(pair: _Pair) -> _Pair:
  def check(ys: List[Tensor]) -> None:
    needed = ancestry.ancestors(y.op for y in ys if tf_compat.is_symbolic(y))
    if pair.copy in needed:
      raise ValueError(
        f"{pair.tensor.name} is recomputed, so a gradient cannot be "
        "differentiated by it. List it in `checkpoints`."
      )

  pair.tensor.graph.prevent_feeding(pair.tensor)
  tf_callers.when_differentiated_by(pair.tensor, check)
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
  return _guarded(pair)


if ops.get_to_proto_function(_KEY) is None:  # A fork may be loaded beside us.
  ops.register_proto_function(
    _KEY, attr_value_pb2.AttrValue.ListValue, _to_proto, _from_proto
  )
