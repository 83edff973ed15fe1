"""A weight's copy on the host, which holds memory only during its update."""

from typing import ContextManager, List, Optional, Sequence

from tensorflow.python.ops import (
  array_ops,
  gen_array_ops,
  gen_resource_variable_ops,
  gen_state_ops,
  math_ops,
  state_ops,
)

from ..compat import tf_graphs, tf_redirection
from ..compat.type_aliases import (
  Gradient,
  IndexedSlices,
  MaybeOp,
  Operation,
  Tensor,
  Variable,
)
from ..gradients import gradient_ops
from ..graph import (
  control_deps,
  name_scopes,
  op_types,
  placement,
  variable_access,
)


class StandIn:
  """Builds one update's ops that fill a stand-in, copy it back, and empty it.

  Attributes:
    handle: The stand-in's storage.
    copies: The weight on each local replica.
    gradient: The gradient on the host, or None if the weight has none.
    fill: The op that gives the stand-in its weight's value.
    sources: The ops whose results are sent to the host as soon as they exist.
  """

  def __init__(
    self,
    weight: Variable,
    gradient: Optional[Gradient],
    handle: Tensor,
    ready: Sequence[MaybeOp],
  ) -> None:
    """The weight is read once the ops in `ready` have run."""
    self._weight, self.handle, self._host = weight, handle, handle.device
    self.copies = tf_redirection.list_copies(weight)
    first = self.copies[0]
    self._is_reference = variable_access.is_reference(handle)
    self.sources: List[Tensor] = []
    self.gradient = None if gradient is None else self._receive(gradient)
    self._touched_rows: Optional[Tensor] = None
    if isinstance(self.gradient, IndexedSlices) and tf_graphs.is_symbolic(
      self.gradient.indices
    ):
      self._touched_rows = self._fetch_rows(self.gradient.indices, ready)
    with placement.on_device(first.device), control_deps.wait_for(ready):
      value = first.read_value()
    self.sources.append(value)
    with placement.on_device(self._host):
      self._value = array_ops.identity(placement.send(value, self._host))
      self.fill = self._assign(handle, self._value)

  def redirect_weight(self) -> ContextManager[None]:
    """In the block, the weight's object reads and writes the stand-in."""
    snapshot = None
    if self._is_reference:
      with placement.on_device(self._host), control_deps.wait_for([self.fill]):
        snapshot = array_ops.identity(self.handle)
    storage = tf_redirection.Storage(
      self.handle, snapshot, tf_redirection.watch_branch()
    )
    return tf_redirection.redirect(self._weight, storage)

  def has_weight_changed(self) -> bool:
    """Eagerly, whether the weight differs from the value that was sent."""
    with placement.on_device(self.copies[0].device):
      change = self.copies[0].read_value() - self.sources[-1]
      return bool(math_ops.reduce_any(math_ops.abs(change) > 0))

  def finish(
    self, users: Optional[Sequence[Operation]], after: Sequence[MaybeOp]
  ) -> MaybeOp:
    """Returns an op that copies the stand-in back, and then frees it.

    Args:
      users: The optimizer's ops that take the stand-in; eagerly, None.
      after: The ops to wait for.
    """
    takes_rows = users is not None and self._are_row_wise(users)
    if takes_rows:
      tf_graphs.replace_input(self._value.op, 0, self._touched_rows)
    is_written = users is None or any(
      op.type not in op_types.READS_VARIABLE | op_types.FORWARDS_HANDLE
      for op in users
    )
    with control_deps.wait_for([self.fill, *after]):
      written = self._copy_back(takes_rows) if is_written else []
      with placement.on_device(self._host), control_deps.wait_for(written):
        if self._is_reference:
          nothing = array_ops.zeros([0], self.handle.dtype.base_dtype)
          return self._assign(self.handle, nothing)
        return gen_resource_variable_ops.destroy_resource_op(
          self.handle, name=name_scopes.STAND_IN
        )

  def _receive(self, gradient: Gradient) -> Gradient:
    def move(tensor: Tensor) -> Tensor:
      # The sender is an op of its own, so that it can be made to wait.
      with placement.on_device(tensor.device):
        self.sources.append(array_ops.identity(tensor))
      return placement.send(self.sources[-1], self._host)

    values = move(gradient_ops.values(gradient))
    if not gradient_ops.is_sparse(gradient):
      return values
    return IndexedSlices(values, move(gradient.indices), gradient.dense_shape)

  def _fetch_rows(self, ids: Tensor, ready: Sequence[MaybeOp]) -> Tensor:
    """Returns a table on the host in which only these rows are set."""
    first = self.copies[0]
    with placement.on_device(first.device), control_deps.wait_for(ready):
      rows = array_ops.gather(first, ids)
    self.sources.append(rows)
    with placement.on_device(self._host):
      unset = gen_array_ops.empty(first.shape.as_list(), rows.dtype)
      return gen_array_ops.tensor_scatter_update(
        unset, ids[:, None], placement.send(rows, self._host)
      )

  def _are_row_wise(self, users: Sequence[Operation]) -> bool:
    """Whether the ops are proved to touch only the rows of the gradient."""
    if self._touched_rows is None:
      return False
    assert isinstance(self.gradient, IndexedSlices)
    ids = self.gradient.indices

    def is_row_wise(op: Operation) -> bool:
      if op.type in op_types.FORWARDS_HANDLE or op.type == "ReadVariableOp":
        # A v1 optimizer leaves reads behind whose value nothing takes.
        return all(
          any(map(variable_access.is_handle, op.outputs)) or not x.consumers()
          for x in op.outputs
        )
      if not op_types.takes_only_indexed_rows(op.type):
        return False
      names = [argument.name for argument in op.op_def.input_arg]
      takes_it_once = not any(
        x is self.handle
        for x in variable_access.find_outermost_handles(op.inputs[1:])
      )
      return (
        takes_it_once
        and (
          "batch_dims" not in op.node_def.attr or not op.get_attr("batch_dims")
        )
        and _are_among(op.inputs[names.index("indices")], ids)
      )

    return all(map(is_row_wise, users))

  def _copy_back(self, takes_rows: bool) -> List[MaybeOp]:
    ids = getattr(self.gradient, "indices", None)
    dtype = self.copies[0].dtype.base_dtype
    with placement.on_device(self._host):
      if self._is_reference:
        value = array_ops.identity(self.handle)
      else:
        value = gen_resource_variable_ops.read_variable_op(self.handle, dtype)
      if takes_rows:
        value = array_ops.gather(value, ids)
    written: List[MaybeOp] = []
    for copy in self.copies:
      received = placement.send(value, copy.device)
      handle = variable_access.handle_of(copy)
      with placement.on_device(copy.device):
        if not takes_rows:
          written.append(self._assign(handle, received))
        elif self._is_reference:
          written.append(state_ops.scatter_update(handle, ids, received))
        else:
          written.append(
            gen_resource_variable_ops.resource_scatter_update(
              handle, ids, received
            )
          )
    return written

  def _assign(self, handle: Tensor, value: Tensor) -> Operation:
    name = name_scopes.STAND_IN if handle is self.handle else None
    if self._is_reference:
      return gen_state_ops.assign(handle, value, False, name=name).op
    return gen_resource_variable_ops.assign_variable_op(
      handle, value, name=name
    )


def _are_among(indices: Tensor, ids: Tensor) -> bool:
  """Whether each value of `indices` is seen to be one of `ids`."""
  while indices is not ids:
    op = indices.op
    is_unique = op.type == "Unique" and not indices.value_index
    if not (is_unique or op.type in op_types.VIEW):
      return False
    indices = op.inputs[0]
  return True
