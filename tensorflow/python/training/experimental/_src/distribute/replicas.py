"""Where a window's replicas run, and how gradients pass between them."""

import contextlib
import functools
from typing import (
  Any,
  Callable,
  Dict,
  Iterable,
  Iterator,
  List,
  Sequence,
  Tuple,
  TypeVar,
)

from tensorflow.python.distribute import reduce_util
from tensorflow.python.framework import device as device_lib
from tensorflow.python.framework import ops
from tensorflow.python.ops import array_ops

from ..compat import tf_compat, tf_graphs
from ..compat.type_aliases import (
  DType,
  Gradient,
  IndexedSlices,
  MaybeOp,
  Operation,
  Tensor,
)
from ..gradients import gradient_ops
from ..graph import control_deps, placement
from . import sparse_reduce

T = TypeVar("T")
R = TypeVar("R")
_SUM = reduce_util.ReduceOp.SUM
_SUPPORTED = ("MirroredExtended", "OneDeviceExtended")  # And their subclasses.


def merge_call(fn: Callable[[Sequence[T]], R], own: T) -> R:
  """Calls `fn` once, on every local replica's `own`; all get its result.

  Neither `own` nor the result may be a nest, which a strategy takes apart.
  """
  if not tf_compat.distribute.has_strategy():
    return fn([own])
  return tf_compat.distribute.get_replica_context().merge_call(
    lambda strategy, each: fn(strategy.experimental_local_results(each)),
    args=(own,),
  )


def call_for_each_replica(fn: Callable[[int], object]) -> Any:
  """From cross-replica context, calls `fn(index)` on each local replica."""
  if not tf_compat.distribute.has_strategy():
    return fn(0)
  strategy = tf_compat.distribute.get_strategy()
  # Replicas start one after another, in order.
  indices = iter(range(strategy.num_replicas_in_sync))
  return strategy.extended.call_for_each_replica(lambda: fn(next(indices)))


def group(result: object) -> Operation:
  """One op for what `for_each` returned."""
  strategy = tf_compat.distribute.get_strategy()
  return control_deps.group(strategy.experimental_local_results(result))


def num_replicas_in_sync() -> int:
  """The number of replicas of the current strategy, in all processes."""
  return tf_compat.distribute.get_strategy().num_replicas_in_sync


def check_replica_context() -> None:
  if tf_compat.distribute.in_cross_replica_context():
    raise ValueError(
      "apply_gradients() must be called in a replica context. Call it through "
      "`strategy.run` or `call_for_each_replica`."
    )


def check_strategy() -> None:
  """Refuses a strategy under which the window is not known to be exact."""
  strategy = tf_compat.distribute.get_strategy()
  supported = any(
    tf_compat.is_instance_by_name(strategy.extended, name)
    for name in _SUPPORTED
  )
  if tf_compat.distribute.has_strategy() and not supported:
    raise ValueError(
      f"AccumulatingOptimizer does not support {type(strategy).__name__}. Use "
      "MirroredStrategy or MultiWorkerMirroredStrategy, or, for parameter "
      "servers, `replica_device_setter`. No TPU has been run."
    )


class Replicas:
  """The replicas of the current strategy, or the only one.

  Attributes:
    devices: One per replica in this process; "" leaves the choice open.
    count: The number of replicas in all processes.
    spans_workers: Whether the strategy has replicas in other processes.
    uses_servers: Whether variables live in another process.
  """

  def __init__(self, variable_devices: Sequence[str]) -> None:
    self.strategy = None
    self.devices = [""]
    self.count = 1
    self.uses_servers = False
    if tf_compat.distribute.has_strategy():
      self.strategy = tf_compat.distribute.get_strategy()
      self.devices = list(self.strategy.extended.worker_devices)
      self.count = self.strategy.num_replicas_in_sync
    elif tf_graphs.outermost_graph() is not None:
      here = placement.current_device()
      hosts = {_host(device) for device in variable_devices}
      self.uses_servers = bool(hosts - {_host(""), _host(here)})
      if self.uses_servers:
        self.devices = [here]
    self.spans_workers = self.count > len(self.devices)

  @contextlib.contextmanager
  def on(self, index: int) -> Iterator[None]:
    """Places new ops on a replica's device."""
    with contextlib.ExitStack() as scopes:
      if self.devices[index]:
        scopes.enter_context(ops.device(self.devices[index]))
      yield

  def across(self, fn: Callable[[], R]) -> R:
    """Calls `fn` once in cross-replica context, from any context."""
    if self.strategy is None or tf_compat.distribute.in_cross_replica_context():
      return fn()
    if tf_compat.distribute.has_strategy():
      return merge_call(lambda _: fn(), 0)
    with self.strategy.scope():
      return fn()

  def sum(self, held: Sequence[Sequence[Gradient]]) -> List[Gradient]:
    """Adds up one list of gradients per local replica, over all replicas."""
    if self.strategy is None or self.count == 1:
      return list(held[0])
    totals = {}
    # A strategy may pack a batch into one tensor, so a batch has one type.
    batches: Dict[DType, List[int]] = {}
    for i, gradient in enumerate(held[0]):
      if gradient_ops.is_sparse(gradient):
        totals[i] = self._sum_rows([each[i] for each in held])
      else:
        batches.setdefault(gradient.dtype, []).append(i)
    for batch in batches.values():
      reduced = self._reduce([[each[i] for i in batch] for each in held])
      totals.update(zip(batch, reduced))
    return [totals[i] for i in range(len(totals))]

  def _sum_rows(self, parts: List[Gradient]) -> Gradient:
    total = functools.reduce(gradient_ops.add, parts)
    if not self.spans_workers:
      return total

    def gather_equal(chunk: IndexedSlices) -> Gradient:
      padding = IndexedSlices(
        chunk.values, -array_ops.ones_like(chunk.indices), chunk.dense_shape
      )
      return self._reduce([[chunk]] + [[padding]] * (len(parts) - 1))[0]

    return sparse_reduce.gather(
      gradient_ops.merge_duplicate_rows(total), gather_equal
    )

  def _reduce(self, held: Sequence[Sequence[Gradient]]) -> List[Gradient]:
    """The strategy's sum of one list per local replica, on the first device."""
    each = call_for_each_replica(lambda i: list(map(_brought_here, held[i])))
    # To all devices: for just one, a strategy leaves its own all-reduce unused.
    reduced = tf_compat.distribute.get_strategy().extended.batch_reduce_to(
      _SUM, [(value, gradient_ops.values(value)) for value in each]
    )
    return list(map(self._first_of_all, reduced))

  def _first_of_all(self, reduced: object) -> Gradient:
    """The first device's result. A collective hangs unless all of them run."""
    strategy = tf_compat.distribute.get_strategy()
    first, *others = strategy.experimental_local_results(reduced)
    if not (others and tf_graphs.is_symbolic(gradient_ops.values(first))):
      return first
    sources = [
      _source(x)
      for part in (first, *others)
      for x in gradient_ops.component_tensors(part)
    ]
    with self.on(0), control_deps.wait_for(sources):
      return _brought_here(first)

  def apply_once(self, apply: Callable[[], MaybeOp]) -> Operation:
    """Runs an `apply_gradients` whose gradients are summed already.

    Its override, if any, runs on each replica as it does unwrapped. Only the
    strategy's second sum is left out, for the length of this call. No argument
    of an optimizer turns that sum off, so it is shadowed on this one instance.
    """
    if self.strategy is None or self.count == 1:
      return group(call_for_each_replica(lambda _: apply()))

    def refuse(*args: object, **kwargs: object) -> None:
      raise ValueError(
        "The inner optimizer reduces over replicas in its own way, but the "
        "window has summed its gradients already. Remove that reduction."
      )

    def summed(
      reduce_op: object,
      pairs: Iterable[Tuple[object, object]],
      *args: object,
      **kwargs: object,
    ) -> Any:
      if reduce_op != _SUM:
        refuse()
      return [self._first(value) for value, _ in pairs]

    def summed_here(reduce_op: object, value: T, options: object = None) -> T:
      return value if reduce_op == _SUM else refuse()  # type: ignore[func-returns-value,return-value]

    shadows = {
      "batch_reduce_to": summed,
      "reduce_to": refuse,
      # What Keras calls where replicas reduce with no `merge_call`.
      "_replica_ctx_all_reduce": summed_here,
    }
    vars(self.strategy.extended).update(shadows)
    try:
      return group(call_for_each_replica(lambda _: apply()))
    finally:
      for name in shadows:
        delattr(self.strategy.extended, name)

  def _first(self, value: object) -> Gradient:
    strategy = tf_compat.distribute.get_strategy()
    return strategy.experimental_local_results(value)[0]


def _brought_here(gradient: Gradient) -> Gradient:
  parts = list(
    map(array_ops.identity, gradient_ops.component_tensors(gradient))
  )
  if gradient_ops.is_sparse(gradient):
    return IndexedSlices(parts[0], parts[1], gradient.dense_shape)
  return parts[0]


def _source(tensor: Tensor) -> Tensor:
  """What `tensor` is a mere copy of, so that the copy need not be made."""
  op = tensor.op
  while op.type == "Identity" and op.inputs[0].op.type != "Switch":
    tensor = op.inputs[0]
    op = tensor.op
  return tensor


def _host(device: str) -> Any:
  spec = device_lib.DeviceSpec.from_string(device)
  return (None, None) if spec.job == "localhost" else (spec.job, spec.task)
