"""Points a variable object at other storage, with TensorFlow's private names.

The object keeps its identity, its names and its constraint. So an optimizer
finds the variable's slots, and its exclusions from decay, by whichever key it
uses.
"""

import contextlib
import functools
import threading
from typing import (
  Any,
  Callable,
  Dict,
  Iterator,
  List,
  NamedTuple,
  Optional,
  Sequence,
)
import uuid

from tensorflow.python.eager import context
from tensorflow.python.framework import ops
from tensorflow.python.ops import (
  control_flow_util,
  gen_resource_variable_ops,
  resource_variable_ops,
  state_ops,
)
from tensorflow.python.training import optimizer

from . import patches, tf_compat, tf_graphs, tf_variables
from .type_aliases import Tensor, Variable


class Storage(NamedTuple):
  """Where a redirected variable is read and written.

  Attributes:
    handle: A resource handle, or the output of a reference variable's op.
    snapshot: For a reference variable, the read that all its uses share.
    is_visible: Tells whether an op that is built now is to use this storage.
  """

  handle: Tensor
  snapshot: Optional[Tensor]
  is_visible: Callable[[], bool]


def find_first_copy(variable: Variable) -> Variable:
  """Returns the plain variable in a distributed or an autocast variable."""
  inner = vars(variable).get("_variable")
  return tf_variables.components(
    inner if isinstance(inner, Variable) else variable
  )[0]


def _is_replica_copy(variable: Variable) -> bool:
  return tf_variables.distributed_container(variable) is not variable


def list_copies(variable: Variable) -> List[Variable]:
  """Returns the plain variable of each local replica."""
  container = tf_variables.distributed_container(find_first_copy(variable))
  return tf_variables.components(container)


def create_handle(like: Variable, name: str) -> Tensor:
  """Returns storage of the kind, type and shape of `like`, without a value."""
  dtype, shape = like.dtype.base_dtype, like.shape
  if not resource_variable_ops.is_resource_variable(like):
    return state_ops.variable_op_v2(shape, dtype, name)
  if not context.executing_eagerly():
    unique_name = ops.get_default_graph().unique_name(name, mark_as_used=False)
    return gen_resource_variable_ops.var_handle_op(
      dtype, shape, shared_name=unique_name, name=name
    )
  # Unlike an anonymous resource, a named one can be destroyed and made again.
  handle = gen_resource_variable_ops.var_handle_op(
    dtype, shape, shared_name=f"{name}_{uuid.uuid4().hex}"
  )
  handle._handle_data = like.handle._handle_data
  return handle


def watch_branch() -> Callable[[], bool]:
  """Returns a test of whether ops are still built inside the current branch.

  They are not under `init_scope`, where a slot may take its initial value from
  the variable.
  """
  if context.executing_eagerly():
    thread = threading.get_ident()
    return lambda: threading.get_ident() == thread
  branch_graph = ops.get_default_graph()
  v1_branch = branch_graph._get_control_flow_context()

  def is_inside() -> bool:
    if context.executing_eagerly():
      return False
    graph = ops.get_default_graph()
    while graph is not branch_graph and graph.building_function:
      graph = graph.outer_graph
    return graph is branch_graph and control_flow_util.IsContainingContext(
      graph._get_control_flow_context(), v1_branch
    )

  return is_inside


@contextlib.contextmanager
def redirect(variable: Variable, storage: Optional[Storage]) -> Iterator[None]:
  """In the block, `variable` is a plain variable that uses `storage`.

  Where that is not visible, or is None, it uses its own first copy. The first
  copy of a mirrored variable is redirected with it.
  """
  first = find_first_copy(variable)
  fields: Dict[str, object] = {
    **vars(first),
    "_storage": storage,
    "_own_name": first.name,
    "_distribute_strategy": None,
    "_caching_device": None,
    "_cached_value": None,
    "_values": patches.ABSENT,
    "_distributed_container": patches.ABSENT,
  }
  subclass = _make_subclass(type(first))
  with contextlib.ExitStack() as undo:
    for each in [variable, first] if _is_replica_copy(first) else [variable]:
      undo.enter_context(patches.override_attributes(each, **fields))
      undo.callback(object.__setattr__, each, "__class__", type(each))
      object.__setattr__(each, "__class__", subclass)
    yield


class _NoReplica:
  """Stands for the replica id while an optimizer runs once for all replicas.

  A mirrored variable uses that id as an index, to pick the copy to update.
  """

  def __index__(self) -> int:
    raise ValueError(
      "With `offload`, the inner optimizer's rule runs once for all replicas, "
      "so it cannot update a mirrored variable other than its weight. Make "
      "that variable in the optimizer's `build`, and pass an optimizer that "
      "has not been built. Or leave `offload` out."
    )


@contextlib.contextmanager
def pass_first_copies(variables: Sequence[Variable]) -> Iterator[None]:
  """Gives an optimizer's rule for one variable the first replica's copy.

  A strategy does the same, and an optimizer may look that copy up in a list.
  A rule that writes another mirrored variable is refused.
  Enter this before `redirect`.
  """
  pairs = zip(variables, map(find_first_copy, variables))
  copies = {id(x): first for x, first in pairs if _is_replica_copy(first)}

  def get_processor(original: Any, variable: Variable) -> object:
    return original(copies.get(id(variable), variable))

  def update(
    original: Any, self: object, var: Variable, *args: Any, **kwargs: Any
  ) -> object:
    return original(self, copies.get(id(var), var), *args, **kwargs)

  def update_without_replica(
    original: Any, self: object, _: object, *args: Any, **kwargs: Any
  ) -> object:
    return original(self, _NoReplica(), *args, **kwargs)

  with outside_strategy():
    extended = type(tf_compat.distribute.get_strategy().extended)
  with patches.intercept(optimizer, "_get_processor", get_processor):
    with patches.intercept(extended, "update", update):
      with patches.intercept(
        extended, "_update_non_slot", update_without_replica
      ):
        yield


@functools.lru_cache(maxsize=None)
def _make_subclass(base: type) -> type:
  is_resource = issubclass(base, resource_variable_ops.BaseResourceVariable)
  handle_field = "_handle" if is_resource else "_variable"

  def redirect_field(field: str, replacement: str) -> property:
    def get(variable: Any) -> Tensor:
      storage = variable._storage
      if storage is not None and storage.is_visible():
        return getattr(storage, replacement)
      return vars(variable)[field]

    return property(get)

  members = {
    handle_field: redirect_field(handle_field, "handle"),
    "op": property(lambda variable: vars(variable)[handle_field].op),
    "name": property(lambda variable: variable._own_name),
  }
  if not is_resource:
    members["_snapshot"] = redirect_field("_snapshot", "snapshot")
  return type(base)(base.__name__, (base,), members)


@contextlib.contextmanager
def outside_strategy() -> Iterator[None]:
  """Runs the block as if no `tf.distribute` strategy had been entered."""
  graphs: Sequence[Any] = tf_graphs.list_creating_graphs()
  with contextlib.ExitStack() as undo:
    for graph in graphs:
      for field in "_distribution_strategy_stack", "_variable_creator_stack":
        undo.callback(setattr, graph, field, getattr(graph, field))
      graph._distribution_strategy_stack = []
      graph._variable_creator_stack = [
        (priority, creator)
        for priority, creator in graph._variable_creator_stack
        if getattr(creator, "__name__", "") != "creator_with_resource_vars"
      ]
    yield


def move_variable(variable: Variable, device: str) -> None:
  """Moves an eager variable for good. An earlier trace cannot update it."""
  with ops.device(device):
    moved = resource_variable_ops.ResourceVariable(variable.read_value())
  tf_variables.destroy(variable)
  for field in "_handle", "_handle_deleter":
    if field in vars(moved):
      vars(variable)[field] = vars(moved)[field]
