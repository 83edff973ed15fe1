"""Makes a window's variables: their names, devices, and how they are saved.

The names are a stored format; see docs/checkpoints.md.
"""

import functools
import itertools
from typing import Callable, List, Optional, Sequence

from tensorflow.python.framework import dtypes, ops
from tensorflow.python.ops import array_ops, resource_variable_ops, variables
from tensorflow.python.training.saving import saveable_object

from ..compat import tf_checkpoints, tf_compat, tf_graphs, tf_variables
from ..compat.type_aliases import DType, MaybeOp, Tensor, TensorShape, Variable
from ..distribute import replicas
from ..graph import control_deps, control_flow
from . import restoring

# Not a string, so that a MetaGraph leaves this collection out.
_PREFIXES = ("tf_headroom", "prefixes")


class State(tf_checkpoints.SlotKeeper):
  """The variables of one optimizer in one graph.

  Attributes:
    prefix: What their names start with.
    saved: Whether checkpoints hold the open window. Otherwise its variables
      are local: other processes neither share nor overwrite them.
    made: All of them.
    window: Those that hold the open window.
  """

  def __init__(self, name: str, where: replicas.Replicas, saved: bool) -> None:
    super().__init__()
    self.saved = saved
    self.made: List[Variable] = []
    self._replicas = where
    self.window = restoring.OpenWindow(saved)
    graph = tf_graphs.outermost_graph()
    # Numbered apart from ops, whose names must not change a checkpoint's keys.
    taken = [] if graph is None else graph.get_collection_ref(_PREFIXES)
    numbered = (f"{name}_{i}" if i else name for i in itertools.count())
    self.prefix = next(prefix for prefix in numbered if prefix not in taken)
    taken.append(self.prefix)

  def total(self, name: str, device: str) -> Variable:
    """A count since training began, which is always saved."""

    def zero() -> Tensor:
      # So `global_variables_initializer` sets up local variables too.
      local = [] if self.saved else self.window.variables
      return control_deps.identity_after(
        [v.initializer for v in local], array_ops.zeros([], dtypes.int64)
      )

    variable = self._make(name, zero, device, saved=True)
    tf_checkpoints.track(self, variable, name)
    restoring.allow_absent([variable])
    self.window.named[name] = variable
    return variable

  def scalar(self, name: str, dtype: DType, device: str) -> Variable:
    """A zero that belongs to the open window, once per process."""
    zero = functools.partial(array_ops.zeros, [], dtype)
    variable = self._make(name, zero, self._devices(device)[0], self.saved)
    self._add_to_window(variable, None, name, zero)
    return variable

  def per_replica(
    self,
    owner: Optional[Variable],
    name: str,
    empty: Callable[[], Tensor],
    shape: TensorShape,
    pool: Callable[[], Tensor],
    device: str,
    owner_name: str = "",
  ) -> List[Variable]:
    """Part of the open window, as one variable per local replica.

    Args:
      owner: The variable that it belongs to, or None.
      name: The last part of its name.
      empty: Returns its first value.
      shape: Its static shape.
      pool: Returns what one replica would hold in place of all. That is saved,
        so a checkpoint suits any number of replicas.
      device: Where it goes if replicas and servers do not decide.
      owner_name: The middle part of its name.
    """
    path = f"{owner_name}/{name}" if owner_name else name
    devices = self._devices(device)
    if not self.saved:
      copies = [self._make(path, empty, d, False, shape) for d in devices]
      for copy in copies:
        self._add_to_window(copy, owner, name, empty)
      return copies
    if len(devices) == 1:
      variable = self._make(path, empty, devices[0], True, shape)
    else:
      variable = self._make_distributed(path, empty, shape, pool)
    self._add_to_window(variable, owner, name, empty)
    return tf_variables.components(variable)

  def _devices(self, preferred: str) -> List[str]:
    if self._replicas.strategy is None and not self._replicas.uses_servers:
      return [preferred]
    return self._replicas.devices

  def _add_to_window(
    self,
    variable: Variable,
    owner: Optional[Variable],
    name: str,
    empty: Callable[[], Tensor],
  ) -> None:
    self.window.add(variable, owner, name, empty)
    if self.saved:
      if owner is None:
        tf_checkpoints.track(self, variable, name)
      else:
        self.keep(owner, name, variable)

  def _make(
    self,
    name: str,
    initial_value: Callable[[], Tensor],
    device: str,
    saved: bool,
    shape: Optional[TensorShape] = None,
  ) -> Variable:
    keys = ops.GraphKeys
    by_name = saved and tf_graphs.outermost_graph() is not None
    plain = resource_variable_ops.ResourceVariable
    # Made directly, so that no strategy, getter or partitioner takes part.
    with control_flow.at_top_level(), ops.device(None), ops.device(device):
      variable = (tf_checkpoints.RestoreAwareVariable if by_name else plain)(
        initial_value,
        trainable=False,
        collections=[keys.GLOBAL_VARIABLES if saved else keys.LOCAL_VARIABLES],
        name=f"{self.prefix}/{name}",
        shape=shape,
      )
    if by_name:
      variable.on_listed = self.window.check_listing
    self.made.append(variable)
    return variable

  def _make_distributed(
    self,
    name: str,
    empty: Callable[[], Tensor],
    shape: TensorShape,
    pool: Callable[[], Tensor],
  ) -> Variable:
    with control_flow.at_top_level():
      variable = tf_compat.VariableV1(
        empty,
        trainable=False,
        name=f"{self.prefix}/{name}",
        shape=shape,
        use_resource=True,
        synchronization=variables.VariableSynchronization.ON_READ,
        aggregation=variables.VariableAggregation.SUM,
      )
    key = restoring.plain_name(variable)
    tf_checkpoints.set_saveable(
      variable, lambda name=key: _Pooled(variable, name, pool, empty)
    )
    self.made.append(variable)
    return variable


class _Pooled(saveable_object.SaveableObject):
  """Saves all replicas' content as one, and restores it to the first."""

  def __init__(
    self,
    variable: Variable,
    name: str,
    pool: Callable[[], Tensor],
    empty: Callable[[], Tensor],
  ) -> None:
    self._first, *self._others = tf_variables.components(variable)
    self._empty = empty
    spec = saveable_object.SaveSpec(
      pool, "", name, dtype=variable.dtype, device=self._first.device
    )
    super().__init__(self._first, [spec], name)

  def restore(
    self, restored_tensors: Sequence[Tensor], restored_shapes: object
  ) -> MaybeOp:
    emptied = [copy.assign(self._empty()) for copy in self._others]
    return control_deps.group(
      [self._first.assign(restored_tensors[0]), emptied]
    )
