"""The private parts of TensorFlow's variables and variable scopes."""

import contextlib
import gc
from typing import (
  Any,
  Callable,
  ContextManager,
  Dict,
  Iterable,
  Iterator,
  List,
  Optional,
  Sequence,
)

from tensorflow.python.framework import ops
from tensorflow.python.ops import resource_variable_ops, variable_scope

from . import call_stack, tf_compat
from .type_aliases import Graph, Tensor, Variable


def all_variables() -> List[Variable]:
  """Returns the global and the local variables of the default graph."""
  keys = ops.GraphKeys.GLOBAL_VARIABLES, ops.GraphKeys.LOCAL_VARIABLES
  return [variable for key in keys for variable in ops.get_collection(key)]


def components(variable: Variable) -> List[Variable]:
  """Returns a distributed variable's local copies, or else `[variable]`."""
  return list(getattr(variable, "_values", [variable]))


def distributed_container(variable: Variable) -> Variable:
  """Returns the distributed variable that owns a copy, or else `variable`."""
  container = getattr(variable, "_distributed_container", None) or getattr(
    getattr(variable, "handle", None), "_distributed_container", None
  )
  return variable if container is None else container()


def device_of(variable: Variable) -> str:
  """Returns the device of a variable, or of its first local copy."""
  return components(variable)[0].device


def belongs_to(variable: Variable, graph: Optional[Graph]) -> bool:
  """Whether `variable` was made in `graph`, or eagerly if `graph` is None."""
  first = components(variable)[0]
  return (first.graph if first._in_graph_mode else None) is graph


def unwrap_variable(variable: Any) -> Any:
  """Returns the `tf.Variable` in a Keras 3 variable, or else the argument."""
  if isinstance(variable, Variable):
    return variable
  inner = getattr(variable, "_value", None)
  return inner if isinstance(inner, Variable) else variable


def drop_frozen_weights(variables: Sequence[Variable]) -> List[Variable]:
  """Returns the variables that are not weights of a frozen Keras layer.

  Freezing a layer leaves its `tf.Variable`s trainable, a variable does not know
  its layer, and Keras keeps no list of layers. Watching the layers that a step
  calls would miss one whose kernel it only reads, as a chunked loss does. So
  this searches all of Python's objects for layers.
  """
  objects = gc.get_objects()
  # `gc.freeze` hides every object that exists at the time. If a class of
  # TensorFlow can be seen, then so can all that was made after its import.
  if not any(x is Graph for x in objects):
    raise ValueError(
      "After `gc.freeze()`, the weights of frozen Keras layers cannot be told "
      "from the others. Pass `var_list`, such as `model.trainable_variables`."
    )
  # TensorFlow's wrappers of tuples and dicts have `non_trainable_weights` too.
  layer_members = {"add_weight", "non_trainable_weights"}
  layer_classes = {
    cls
    for cls in set(map(type, objects))
    if any(layer_members.issubset(vars(base)) for base in cls.__mro__)
  }
  frozen_handles = {
    id(copy.handle)
    for layer in objects
    if type(layer) in layer_classes
    and vars(layer).get("_trainable") is False
    and layer.built
    for weight in layer.non_trainable_weights
    for copy in components(unwrap_variable(weight))
  }
  return [
    v
    for v in variables
    if id(getattr(components(v)[0], "handle", v)) not in frozen_handles
  ]


def has_caching_device(variable: Variable) -> bool:
  fields = "_caching_device", "_cached_value"
  return any(getattr(variable, name, None) is not None for name in fields)


def find_snapshot(variable: Variable) -> Optional[Tensor]:
  """Returns the earlier read that all uses of the variable as a tensor share.

  There is one for a reference variable, and for one with a `caching_device`.
  """
  if hasattr(variable, "_snapshot"):
    return variable._snapshot
  return getattr(variable, "_cached_value", None)


@contextlib.contextmanager
def bypass_snapshots(variables: Iterable[Variable]) -> Iterator[None]:
  """In the block, the variables are read anew; see `find_snapshot`."""
  with contextlib.ExitStack() as undo:
    for variable in variables:
      field, fresh = "_cached_value", None
      if hasattr(variable, "_snapshot"):  # It is a reference variable.
        with ops.colocate_with(variable.op):
          field, fresh = "_snapshot", variable.read_value()
      undo.callback(setattr, variable, field, getattr(variable, field))
      setattr(variable, field, fresh)
    yield


def variable_creator_scope(
  graph: Graph, creator: Callable[..., Variable], is_innermost: bool = False
) -> ContextManager[None]:
  """Like `tf.variable_creator_scope`, for a graph that is not the default.

  A strategy calls an innermost creator once for each copy.
  """
  return graph._variable_creator_scope(creator, 0 if is_innermost else 100)


def scope_counts() -> Dict[str, int]:
  """Returns the mutable table by which variable scopes number their names."""
  return variable_scope.get_variable_scope_store().variable_scopes_count


def slice_info(variable: Variable) -> Any:
  """Returns where a shard lies in its partitioned variable, or else None."""
  return getattr(variable, "_save_slice_info", None)


def set_slice_info(variable: Variable, info: object) -> None:
  """Has a Saver store `variable` as a shard of a partitioned variable."""
  variable._set_save_slice_info(info)


def register_alias_with_layer(variable: Any, alias: Tensor) -> None:
  """Tells a reused `tf.layers` layer that `alias` is its existing `variable`.

  Call this from a custom getter that returns `alias`. Otherwise the layer takes
  it for a new variable, and adds the variable's regularizer a second time.
  """
  add_weight = call_stack.find_locals(call_stack.LAYER_ADD_WEIGHT)
  if add_weight is None or not add_weight["regularizer"]:
    return
  if tf_compat.is_instance_by_name(variable, "PartitionedVariable"):
    variable = next(iter(variable))
  existing = add_weight["existing_variables"]
  if variable in (existing or ()):
    existing.add(alias)


def destroy(variable: Variable) -> None:
  """Frees an eager variable at once, so that any later update of it fails.

  An earlier trace that only reads the variable may get an empty tensor.
  """
  for copy in components(variable):
    # Since TensorFlow 2.7, a trace keeps a destroyed variable alive and usable.
    with ops.device(copy.device):
      nothing = ops.convert_to_tensor([], copy.dtype)
      resource_variable_ops.assign_variable_op(copy.handle, nothing)
      resource_variable_ops.destroy_resource_op(copy.handle)
