"""Accumulates by id for the hash tables of TensorFlow Recommenders Addons.

There, the trainable variable is a `TrainableWrapper`: a stand-in that holds
only the rows of one lookup, so its gradients cannot be summed by position.
"""

from typing import Any, Tuple

from tensorflow.python.framework import dtypes, ops
from tensorflow.python.ops import array_ops, math_ops

from ..base import tf_compat
from ..gradients import gradient_ops
from ..graph import branching
from ..optimizers import nesting as stack


def table_of(variable: Any) -> Any:
  """The table that `variable` stands in for; None for an ordinary variable."""
  if not stack.is_a(tf_compat.components(variable)[0], "TrainableWrapper"):
    return None
  in_plain_graph = (
    tf_compat.in_session_graph()
    and not ops.get_default_graph().building_function
    and not tf_compat.distribute.has_strategy()
  )
  if not in_plain_graph or stack.is_a(variable, "ShadowVariable"):
    raise ValueError(
      "Dynamic embeddings can be accumulated only from `embedding_lookup` in a "
      "Session's graph, with no strategy and no stock loss-scale optimizer "
      "outside."
    )
  return variable.params


def by_id(gradient: gradient_ops.Gradient, stand_in: Any) -> Any:
  """Turns the gradient of one lookup into a sparse gradient of its table."""
  ids = array_ops.reshape(stand_in.ids, [-1])
  if ids.dtype.is_integer:
    ids = math_ops.cast(ids, dtypes.int64)
  rows = ops.convert_to_tensor(gradient)  # As large as the lookup, no more.
  return tf_compat.IndexedSlices(
    array_ops.reshape(rows, [-1, stand_in.params.dim]), ids
  )


def as_pair(gradient: Any, variable: Any) -> Tuple[Any, Any]:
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
  return branching.after([rows.read_value()], gradient.values), rows
