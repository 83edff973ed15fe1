"""Creates a window's variables, with their devices and how they are saved.

A window is the group of micro-batches that add up to one update. Its variables
are a sum for each gradient and a few scalars. `format_1.py` has their names.
"""

import contextlib
import functools
from typing import Any, Callable, Iterator, List, Optional, Sequence, Set

from tensorflow.python.framework import dtypes, ops
from tensorflow.python.ops import array_ops, resource_variable_ops, variables
from tensorflow.python.training.saving import saveable_object

from ..compat import tf_checkpoints, tf_compat, tf_graphs, tf_variables
from ..compat.type_aliases import DType, MaybeOp, Tensor, TensorShape, Variable
from ..distribute import replicas as replicas_lib
from ..graph import control_deps, control_flow, placement
from . import by_name, format_1, restoring

# This key is not a string, so that a MetaGraph leaves the collection out.
_PREFIXES = ("tf_headroom", "prefixes")


class WindowVariables(tf_checkpoints.SlotKeeper):
  """Creates and tracks the variables of one optimizer in one graph.

  Attributes:
    prefix: The first part of the variables' names.
    is_saved: Whether checkpoints hold the open window. Otherwise its variables
      are local, so that other processes neither share nor overwrite them.
    all_variables: Every variable that has been created.
    open_window: The variables that are restored or dropped together.
  """

  def __init__(
    self,
    name: str,
    replicas: replicas_lib.Replicas,
    is_saved: bool,
    is_weighted: Set[bool],
  ) -> None:
    """See `restoring.OpenWindow` for `is_weighted`."""
    super().__init__()
    self.is_saved = is_saved
    self.all_variables: List[Variable] = []
    self.open_window = restoring.OpenWindow(is_saved, is_weighted)
    self._replicas = replicas
    self._device_of_copies: Optional[str] = None
    self._guard = by_name.StockRestoreGuard(self.open_window)
    graph = tf_graphs.outermost_graph()
    prefixes = [] if graph is None else graph.get_collection_ref(_PREFIXES)
    self.prefix = format_1.choose_prefix(name, prefixes)
    prefixes.append(self.prefix)

  @contextlib.contextmanager
  def place_copies(self, device: Optional[str]) -> Iterator[None]:
    """In the block, the copies of all replicas go to `device`, if given."""
    self._device_of_copies = device
    try:
      yield
    finally:
      self._device_of_copies = None

  def create_lasting_counter(self, name: str, device: str) -> Variable:
    """Creates a counter that outlasts the window, and is always saved."""

    def initial_value() -> Tensor:
      # This makes `global_variables_initializer` set up local variables too.
      local_variables = [] if self.is_saved else self.open_window.variables
      return control_deps.identity_after(
        [v.initializer for v in local_variables],
        array_ops.zeros([], dtypes.int64),
      )

    variable = self._create(name, initial_value, device, is_saved=True)
    tf_checkpoints.track(self, variable, name)
    restoring.allow_absent([variable])
    self.open_window.scalars[name] = variable
    return variable

  def create_scalar(self, name: str, dtype: DType, device: str) -> Variable:
    """Creates a scalar of the open window, with one copy in each process."""
    make_zero = functools.partial(array_ops.zeros, [], dtype)
    device = self._choose_devices(device)[0]
    variable = self._create(name, make_zero, device, self.is_saved)
    self._add_to_window(variable, None, name, make_zero)
    return variable

  def create_per_replica(
    self,
    owner: Optional[Variable],
    name: str,
    make_empty: Callable[[], Tensor],
    shape: TensorShape,
    merge_replicas: Callable[[], Tensor],
    device: str,
    scope: str = "",
  ) -> List[Variable]:
    """Creates a part of the open window, as one variable per local replica.

    Args:
      owner: The model's variable that the part belongs to, or None.
      name: The last part of the name.
      make_empty: Returns the value in an empty window.
      shape: The static shape.
      merge_replicas: Returns the value that one replica would hold in place of
        all. That value is saved, so a checkpoint suits any number of replicas.
      device: The device, unless replicas or parameter servers decide it.
      scope: The middle part of the name.
    """
    path = f"{scope}/{name}" if scope else name
    devices = [
      self._device_of_copies or x for x in self._choose_devices(device)
    ]
    if not self.is_saved:
      copies = [
        self._create(path, make_empty, x, False, shape) for x in devices
      ]
      for copy in copies:
        self._add_to_window(copy, owner, name, make_empty)
      return copies
    if len(devices) == 1:
      variable = self._create(path, make_empty, devices[0], True, shape)
    else:
      variable = self._create_distributed(
        path, make_empty, shape, merge_replicas
      )
    self._add_to_window(variable, owner, name, make_empty)
    return tf_variables.components(variable)

  def _choose_devices(self, preferred: str) -> List[str]:
    if self._replicas.strategy is None and not self._replicas.uses_servers:
      return [preferred]
    return self._replicas.devices

  def _add_to_window(
    self,
    variable: Variable,
    owner: Optional[Variable],
    name: str,
    make_empty: Callable[[], Tensor],
  ) -> None:
    self.open_window.add_variable(variable, owner, name, make_empty)
    if self.is_saved:
      if owner is None:
        tf_checkpoints.track(self, variable, name)
      else:
        self.add_slot(owner, name, variable)

  def _create(
    self,
    name: str,
    initial_value: Callable[[], Tensor],
    device: str,
    is_saved: bool,
    shape: Optional[TensorShape] = None,
  ) -> Variable:
    keys = ops.GraphKeys
    collection = keys.GLOBAL_VARIABLES if is_saved else keys.LOCAL_VARIABLES
    is_saved_by_name = is_saved and tf_graphs.outermost_graph() is not None
    variable_class = resource_variable_ops.ResourceVariable
    if is_saved_by_name:
      variable_class = tf_checkpoints.RestoreAwareVariable
    # Calling the class keeps strategies, getters and partitioners out of this.
    with control_flow.at_top_level(), ops.device(None), ops.device(device):
      variable = variable_class(
        initial_value,
        trainable=False,
        collections=[collection],
        name=f"{self.prefix}/{name}",
        shape=shape,
      )
    if is_saved_by_name:
      variable.on_restore_request = self._guard.check
    self.all_variables.append(variable)
    return variable

  def _create_distributed(
    self,
    name: str,
    make_empty: Callable[[], Tensor],
    shape: TensorShape,
    merge_replicas: Callable[[], Tensor],
  ) -> Variable:
    def create_copy(create: Callable[..., Variable], **kwargs: Any) -> Variable:
      if self._device_of_copies is None:
        return create(**kwargs)
      with placement.on_device(self._device_of_copies):
        return create(**{**kwargs, "initial_value": make_empty})

    with control_flow.at_top_level(), tf_variables.variable_creator_scope(
      ops.get_default_graph(), create_copy, is_innermost=True
    ):
      variable = tf_compat.VariableV1(
        make_empty,
        trainable=False,
        name=f"{self.prefix}/{name}",
        shape=shape,
        use_resource=True,
        synchronization=variables.VariableSynchronization.ON_READ,
        aggregation=variables.VariableAggregation.SUM,
      )
    key = format_1.variable_name(variable)

    def make_saveable(name: str = key) -> _MergedSaveable:
      return _MergedSaveable(variable, name, merge_replicas, make_empty)

    tf_checkpoints.set_saveable(variable, make_saveable)
    self.all_variables.append(variable)
    return variable


class _MergedSaveable(saveable_object.SaveableObject):
  """Saves all replicas' values as one, and restores it to the first replica."""

  def __init__(
    self,
    variable: Variable,
    name: str,
    merge_replicas: Callable[[], Tensor],
    make_empty: Callable[[], Tensor],
  ) -> None:
    self._first, *self._others = tf_variables.components(variable)
    self._make_empty = make_empty
    spec = saveable_object.SaveSpec(
      merge_replicas, "", name, dtype=variable.dtype, device=self._first.device
    )
    super().__init__(self._first, [spec], name)

  def restore(
    self, restored_tensors: Sequence[Tensor], restored_shapes: object
  ) -> MaybeOp:
    emptied = [copy.assign(self._make_empty()) for copy in self._others]
    return control_deps.group(
      [self._first.assign(restored_tensors[0]), emptied]
    )
