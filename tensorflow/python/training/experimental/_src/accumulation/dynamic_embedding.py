"""Accumulates by id for the hash tables of TensorFlow Recommenders Addons.

There, the trainable variable is a `TrainableWrapper`: a stand-in that holds
only the rows of one lookup, so its gradients cannot be summed by position.
"""

from typing import Any

from tensorflow.python.framework import dtypes, ops
from tensorflow.python.ops import array_ops, math_ops

from ..compat import tf_compat, tf_graphs, tf_variables
from ..compat.type_aliases import (
  DType,
  GradAndVar,
  Gradient,
  IndexedSlices,
  Variable,
)
from ..graph import control_deps


def table_of(variable: Variable) -> Any:
  """The table that `variable` stands in for; None for an ordinary variable."""
  if not tf_compat.is_instance_by_name(
    tf_variables.components(variable)[0], "TrainableWrapper"
  ):
    return None
  in_plain_graph = (
    tf_graphs.in_session_graph()
    and not ops.get_default_graph().building_function
    and not tf_compat.distribute.has_strategy()
  )
  if not in_plain_graph or tf_compat.is_instance_by_name(
    variable, "ShadowVariable"
  ):
    raise ValueError(
      "Dynamic embeddings can be accumulated only from `embedding_lookup` in a "
      "Session's graph, with no strategy and no stock loss-scale optimizer "
      "outside."
    )
  return variable.params


def id_dtype(stand_in: Variable) -> DType:
  """The type in which a sum keeps the ids of this lookup's table."""
  dtype = stand_in.ids.dtype.base_dtype
  return dtypes.int64 if dtype.is_integer else dtype


def by_id(gradient: Gradient, stand_in: Variable) -> IndexedSlices:
  """Turns the gradient of one lookup into a sparse gradient of its table."""
  ids = array_ops.reshape(stand_in.ids, [-1])
  ids = math_ops.cast(ids, id_dtype(stand_in))
  rows = ops.convert_to_tensor(gradient)  # As large as the lookup, no more.
  return IndexedSlices(array_ops.reshape(rows, [-1, stand_in.params.dim]), ids)


def as_pair(gradient: Gradient, variable: Variable) -> GradAndVar:
  """Pairs a merged gradient with its variable, or with a lookup of its rows."""
  table = table_of(variable)
  if table is None:
    return gradient, variable
  graph = ops.get_default_graph()
  ids = math_ops.cast(gradient.indices, table.key_dtype)
  with ops.control_dependencies(None):  # A variable cannot be made in a cond.
    _, rows = table.embedding_lookup(
      ids, name=graph.unique_name("window"), max_norm=variable.max_norm
    )
  trainable = graph.get_collection_ref(ops.GraphKeys.TRAINABLE_VARIABLES)
  trainable[:] = [v for v in trainable if v is not rows]
  # Reading the stand-in loads it, which the optimizer counts on.
  return control_deps.identity_after([rows.read_value()], gradient.values), rows
