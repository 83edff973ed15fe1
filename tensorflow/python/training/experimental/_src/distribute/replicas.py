"""Runs code on the replicas of a `tf.distribute` strategy, and sums over them.

All of it also works without a strategy, where there is one replica. A window is
the micro-batches that add up to one update.
"""

import contextlib
import functools
from typing import (
  Any,
  Callable,
  Dict,
  Iterable,
  Iterator,
  List,
  NoReturn,
  Sequence,
  Tuple,
  TypeVar,
)

from tensorflow.python.distribute import reduce_util
from tensorflow.python.framework import device as device_lib
from tensorflow.python.framework import ops
from tensorflow.python.ops import array_ops

from ..compat import tf_compat, tf_graphs, tf_tracing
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
# A strategy is supported if its `extended` is an instance of one of these.
_SUPPORTED_CLASSES = ("MirroredExtended", "OneDeviceExtended")


def merge_call(fn: Callable[[Sequence[T]], R], value: T) -> R:
  """Calls `fn` once, on a list with the `value` of each local replica.

  Every replica gets the result. Neither `value` nor the result may be a nest,
  which a strategy takes apart.
  """
  if not tf_compat.distribute.has_strategy():
    return fn([value])

  @tf_tracing.skip_autograph
  def merge(strategy: Any, values: object) -> R:
    return fn(strategy.experimental_local_results(values))

  return tf_compat.distribute.get_replica_context().merge_call(merge, (value,))


def call_for_each_replica(fn: Callable[[int], object]) -> Any:
  """From cross-replica context, calls `fn(index)` on each local replica."""
  if not tf_compat.distribute.has_strategy():
    return fn(0)
  strategy = tf_compat.distribute.get_strategy()
  # Replicas start one after another, in order.
  indices = iter(range(strategy.num_replicas_in_sync))
  return strategy.extended.call_for_each_replica(
    tf_tracing.skip_autograph(lambda: fn(next(indices)))
  )


def group(result: object) -> Operation:
  """Groups the results of `call_for_each_replica` into one op."""
  strategy = tf_compat.distribute.get_strategy()
  return control_deps.group(strategy.experimental_local_results(result))


def num_replicas_in_sync() -> int:
  """Counts the replicas of the current strategy, in all processes."""
  return tf_compat.distribute.get_strategy().num_replicas_in_sync


def check_replica_context() -> None:
  """Refuses a call of `apply_gradients` in cross-replica context."""
  if tf_compat.distribute.in_cross_replica_context():
    raise ValueError(
      "apply_gradients() must be called in a replica context. Call it through "
      "`strategy.run` or `call_for_each_replica`."
    )


def check_strategy() -> None:
  """Refuses a strategy under which the window is not known to be exact."""
  strategy = tf_compat.distribute.get_strategy()
  is_supported = any(
    tf_compat.is_instance_by_name(strategy.extended, name)
    for name in _SUPPORTED_CLASSES
  )
  if tf_compat.distribute.has_strategy() and not is_supported:
    raise ValueError(
      f"AccumulatingOptimizer does not support {type(strategy).__name__}. Use "
      "MirroredStrategy or MultiWorkerMirroredStrategy, or, for parameter "
      "servers, `replica_device_setter`. No TPU has been run."
    )


class Replicas:
  """The replicas of the current strategy, or the only one.

  Attributes:
    strategy: The strategy, or None.
    devices: The device of each replica in this process; "" leaves it open.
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
      own_device = placement.current_device()
      tasks = set(map(_job_and_task, variable_devices))
      local_tasks = {_job_and_task(""), _job_and_task(own_device)}
      self.uses_servers = bool(tasks - local_tasks)
      if self.uses_servers:
        self.devices = [own_device]
    self.spans_workers = self.count > len(self.devices)

  @contextlib.contextmanager
  def on_device(self, index: int) -> Iterator[None]:
    """Places new ops on a replica's device."""
    with contextlib.ExitStack() as scopes:
      if self.devices[index]:
        scopes.enter_context(ops.device(self.devices[index]))
      yield

  def call_cross_replica(self, fn: Callable[[], R]) -> R:
    """Calls `fn` once in cross-replica context, from any context."""
    if self.strategy is None or tf_compat.distribute.in_cross_replica_context():
      return fn()
    if tf_compat.distribute.has_strategy():
      return merge_call(lambda _: fn(), 0)
    with self.strategy.scope():
      return fn()

  def sum(self, per_replica: Sequence[Sequence[Gradient]]) -> List[Gradient]:
    """Adds up one list of gradients per local replica, over all replicas."""
    if self.strategy is None or self.count == 1:
      return list(per_replica[0])
    totals = {}
    # A strategy may pack a batch into one tensor, so a batch has one type.
    batches: Dict[DType, List[int]] = {}
    for i, gradient in enumerate(per_replica[0]):
      if gradient_ops.is_sparse(gradient):
        totals[i] = self._sum_sparse(
          [gradients[i] for gradients in per_replica]
        )
      else:
        batches.setdefault(gradient.dtype, []).append(i)
    for batch in batches.values():
      reduced = self._reduce(
        [[gradients[i] for i in batch] for gradients in per_replica]
      )
      totals.update(zip(batch, reduced))
    return [totals[i] for i in range(len(totals))]

  def _sum_sparse(self, per_replica: List[Gradient]) -> Gradient:
    total = functools.reduce(gradient_ops.add, per_replica)
    if not self.spans_workers:
      return total

    def all_gather(chunk: IndexedSlices) -> Gradient:
      # The first local replica sends the rows. The others must send as many,
      # and give theirs the id -1, which marks padding.
      padding = IndexedSlices(
        chunk.values, -array_ops.ones_like(chunk.indices), chunk.dense_shape
      )
      paddings = [[padding]] * (len(per_replica) - 1)
      return self._reduce([[chunk], *paddings])[0]

    return sparse_reduce.gather(
      gradient_ops.merge_duplicate_rows(total), all_gather
    )

  def _reduce(
    self, per_replica: Sequence[Sequence[Gradient]]
  ) -> List[Gradient]:
    """Has the strategy sum one list per local replica, on the first device."""
    distributed = call_for_each_replica(
      lambda i: list(map(_copy_to_current_device, per_replica[i]))
    )
    # The sum goes to all devices, since a strategy does not use its all-reduce
    # for a single destination.
    reduced = tf_compat.distribute.get_strategy().extended.batch_reduce_to(
      _SUM, [(value, gradient_ops.values(value)) for value in distributed]
    )
    return list(map(self._take_first_after_all, reduced))

  def _take_first_after_all(self, reduced: object) -> Gradient:
    """Returns the first device's result, once those of all devices exist.

    A collective hangs unless it runs on every device.
    """
    strategy = tf_compat.distribute.get_strategy()
    first, *others = strategy.experimental_local_results(reduced)
    if not (others and tf_graphs.is_symbolic(gradient_ops.values(first))):
      return first
    sources = [
      _skip_copies(x)
      for part in (first, *others)
      for x in gradient_ops.component_tensors(part)
    ]
    with self.on_device(0), control_deps.wait_for(sources):
      return _copy_to_current_device(first)

  def apply_once(self, apply: Callable[[], MaybeOp]) -> Operation:
    """Runs an `apply_gradients` whose gradients are summed already.

    An override of that method runs on each replica, as it would without a
    window. Only the strategy's second sum is left out. No argument of an
    optimizer turns that sum off, so the methods that do it are replaced on this
    strategy object, for the length of this call.
    """
    if self.strategy is None or self.count == 1:
      return group(call_for_each_replica(lambda _: apply()))

    def refuse(*args: object, **kwargs: object) -> NoReturn:
      raise ValueError(
        "The inner optimizer reduces over replicas in its own way, but the "
        "window has summed its gradients already. Remove that reduction."
      )

    def skip_batch_reduce(
      reduce_op: object,
      pairs: Iterable[Tuple[object, object]],
      *args: object,
      **kwargs: object,
    ) -> Any:
      if reduce_op != _SUM:
        refuse()
      strategy = tf_compat.distribute.get_strategy()
      return [strategy.experimental_local_results(x)[0] for x, _ in pairs]

    def skip_all_reduce(
      reduce_op: object, value: T, options: object = None
    ) -> T:
      if reduce_op != _SUM:
        refuse()
      return value

    replacements = {
      "batch_reduce_to": skip_batch_reduce,
      "reduce_to": refuse,
      # Keras calls this one where replicas reduce with no `merge_call`.
      "_replica_ctx_all_reduce": skip_all_reduce,
    }
    vars(self.strategy.extended).update(replacements)
    try:
      return group(call_for_each_replica(lambda _: apply()))
    finally:
      for name in replacements:
        delattr(self.strategy.extended, name)


def _copy_to_current_device(gradient: Gradient) -> Gradient:
  values = array_ops.identity(gradient_ops.values(gradient))
  if not gradient_ops.is_sparse(gradient):
    return values
  indices = array_ops.identity(gradient.indices)
  return IndexedSlices(values, indices, gradient.dense_shape)


def _skip_copies(tensor: Tensor) -> Tensor:
  """Returns the original of a copy, so that waiting for it copies nothing."""
  # A Switch runs in both branches, so only the Identity after it marks one.
  while tensor.op.type == "Identity":
    if tensor.op.inputs[0].op.type == "Switch":
      break
    tensor = tensor.op.inputs[0]
  return tensor


def _job_and_task(device: str) -> Any:
  spec = device_lib.DeviceSpec.from_string(device)
  return (None, None) if spec.job == "localhost" else (spec.job, spec.task)
