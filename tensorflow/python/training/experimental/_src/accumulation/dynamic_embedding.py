"""Sums gradients by id, for the hash tables of TensorFlow Recommenders Addons.

There, the trainable variable is a `TrainableWrapper`: a stand-in that holds
only the rows of one lookup. The same position means another id in each
micro-batch, so its gradients cannot be summed by position.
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


def find_table(variable: Variable) -> Any:
  """Returns the table that `variable` stands in for, or None if it is plain."""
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
  """Returns the type in which a sum keeps the ids of a lookup's table."""
  dtype = stand_in.ids.dtype.base_dtype
  return dtypes.int64 if dtype.is_integer else dtype


def to_table_gradient(gradient: Gradient, stand_in: Variable) -> IndexedSlices:
  """Turns the gradient of one lookup into a sparse gradient of its table."""
  ids = array_ops.reshape(stand_in.ids, [-1])
  ids = math_ops.cast(ids, id_dtype(stand_in))
  rows = ops.convert_to_tensor(gradient)  # This is only as large as the lookup.
  return IndexedSlices(array_ops.reshape(rows, [-1, stand_in.params.dim]), ids)


def to_trainable_pair(gradient: Gradient, variable: Variable) -> GradAndVar:
  """Returns the (gradient, variable) pair to hand to the optimizer.

  For a hash table, the variable is a new stand-in that looks up the gradient's
  ids, which must be distinct. Any other pair is returned as it is.
  """
  table = find_table(variable)
  if table is None:
    return gradient, variable
  graph = ops.get_default_graph()
  ids = math_ops.cast(gradient.indices, table.key_dtype)
  with ops.control_dependencies(None):  # A variable cannot be made in a cond.
    _, stand_in = table.embedding_lookup(
      ids, name=graph.unique_name("window"), max_norm=variable.max_norm
    )
  trainable = graph.get_collection_ref(ops.GraphKeys.TRAINABLE_VARIABLES)
  trainable[:] = [v for v in trainable if v is not stand_in]
  # Reading the stand-in loads it, which the optimizer counts on.
  values = control_deps.identity_after([stand_in.read_value()], gradient.values)
  return values, stand_in
