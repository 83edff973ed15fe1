"""Sums a window's totals over replicas, workers and `all_reduce` processes.

A window is the micro-batches that add up to one update. Each replica sums its
own micro-batches, so the replicas communicate only once per update.
"""

import contextlib
import functools
from typing import Callable, Iterator, List, Optional, Sequence

from tensorflow.python.eager import context
from tensorflow.python.framework import constant_op, ops
from tensorflow.python.ops import (
  array_ops,
  gen_array_ops,
  math_ops,
  variable_scope,
)

from ..compat import tf_graphs
from ..compat.type_aliases import (
  Gradient,
  IndexedSlices,
  MaybeOp,
  Tensor,
  Variable,
)
from ..gradients import gradient_ops
from ..gradients.weighting import Totals
from ..graph import control_flow, fills, name_scopes, placement
from . import replicas as replicas_lib

# The type of a user's `all_reduce`.
AllReduceFn = Callable[[List[Gradient]], Sequence[Gradient]]


class Reducer:
  """Does all the communication of a window.

  Attributes:
    replicas: The replicas of the current strategy.
    is_identity: Whether there is one replica in all, so that nothing is summed.
  """

  def __init__(
    self,
    replicas: replicas_lib.Replicas,
    all_reduce: Optional[AllReduceFn],
    has_dynamic_embeddings: bool,
  ) -> None:
    if all_reduce and replicas.spans_workers:
      raise ValueError(
        "This strategy sums over workers already. Leave `all_reduce` out."
      )
    if all_reduce and replicas.uses_servers:
      raise ValueError(
        "With `all_reduce`, each process would apply the same sum to the "
        "parameter servers' variables. Leave `all_reduce` out."
      )
    if all_reduce and has_dynamic_embeddings:
      raise ValueError(
        "`all_reduce` cannot sum dynamic embeddings, whose rows may be sharded "
        "over processes. Train them in one process."
      )
    self.replicas = replicas
    self.is_identity = replicas.count == 1 and not all_reduce
    self._all_reduce = all_reduce

  def wait_for_workers(self, has_met: Variable) -> Tensor:
    """Waits for the other workers, unless the flag `has_met` is set; sets it.

    Without a collective in its first run, a worker that starts late hangs.
    """

    def wait_for_workers() -> MaybeOp:
      ones = [[constant_op.constant(1.0)] for _ in self.replicas.devices]
      return has_met.assign(gradient_ops.values(self.replicas.sum(ones)[0]) > 0)

    is_first_run = math_ops.logical_not(has_met.read_value())
    return control_flow.run_if(is_first_run, wait_for_workers)

  def sum(
    self,
    per_replica: Sequence[Totals],
    name: str,
    are_stored: bool,
    host: Optional[str] = None,
  ) -> Totals:
    """Adds up the totals of the local replicas and of all other processes.

    Args:
      per_replica: The totals of each local replica.
      name: A name that no other window of this graph has.
      are_stored: Whether the totals are read from variables.
      host: The device of all replicas' gradient sums, if they are offloaded.
    """
    lists = [totals.flatten() for totals in per_replica]
    if not self.is_identity:
      lists = [list(map(gradient_ops.merge_duplicate_rows, x)) for x in lists]
    num_on_host = len(per_replica[0].gradients) if host else 0
    with placement.on_device(host) if host else contextlib.nullcontext():
      on_host = list(map(_add_up, zip(*(x[:num_on_host] for x in lists))))
    others = self.replicas.sum([x[num_on_host:] for x in lists])
    summed = per_replica[0].unflatten(on_host + others)
    if self._all_reduce is None:
      return summed
    # Horovod groups only tensors of one type.
    weight = math_ops.cast(summed.weight, summed.gradients[0].dtype)
    totals = summed._replace(weight=weight).flatten()
    device_scope = ops.device(host) if host else contextlib.nullcontext()
    with _all_reduce_scope(name), device_scope:
      reduced = self._all_reduce(_hide_from_grappler(totals, are_stored))
    if not isinstance(reduced, (list, tuple)) or len(reduced) != len(totals):
      raise ValueError(
        f"`all_reduce` was given a list of {len(totals)} tensors, and must "
        f"return a list of their sums over all processes, not {reduced!r}."
      )
    return summed.unflatten(list(map(_check_result, reduced, totals)))


def _add_up(parts: Sequence[Gradient]) -> Gradient:
  """Adds the replicas' gradients in the order in which a strategy does."""
  if len(parts) == 1 or gradient_ops.is_sparse(parts[0]):
    return functools.reduce(gradient_ops.add, parts)
  return math_ops.add_n(list(parts))


@contextlib.contextmanager
def _all_reduce_scope(window_name: str) -> Iterator[None]:
  """Enters a top-level name scope, which the names of new variables leave out.

  Horovod pairs reductions by the names of their ops and inputs. Those must not
  hold the number of a `cond`, since one process may have built more. And
  in each branch of control flow v2 names start anew, so without `window_name`
  Horovod could add up the gradients of two optimizers.
  """
  if context.executing_eagerly():
    yield
    return
  outer_scope = name_scopes.current_scope()

  def create_in_outer_scope(
    create: Callable[..., Variable], **kwargs: object
  ) -> Variable:
    plain_scope = name_scopes.current_scope().replace(scope, outer_scope, 1)
    with ops.get_default_graph().name_scope(plain_scope or None):
      return create(**kwargs)

  graph = ops.get_default_graph()
  with graph.name_scope(None), graph.name_scope(
    window_name + "/all_reduce"
  ) as scope:
    with variable_scope.variable_creator_scope_v1(create_in_outer_scope):
      yield


def _hide_from_grappler(
  totals: Sequence[Gradient], are_stored: bool
) -> List[Gradient]:
  """Renames the totals, and hides from Grappler any that are constant or equal.

  Horovod's ops are not marked stateful. Grappler runs one whose input is
  constant while it optimizes, which it does anew for each set of fetches. And
  it merges two ops whose inputs are equal, as they may be in just one process.
  Totals that are read from variables are neither, and must not be copied.
  """
  if context.executing_eagerly() or tf_graphs.in_xla_function():
    return list(totals)
  count = 2 * len(totals)
  if not are_stored:
    with placement.on_host():
      runtime_zeros = array_ops.fill([count], fills.runtime_zero())
      zeros = gen_array_ops.unpack(runtime_zeros, count)

  def hide(x: Tensor) -> Tensor:
    with placement.on_device_of(x):
      if are_stored:
        return array_ops.identity(x, name="total")
      return math_ops.add(x, math_ops.cast(zeros.pop(), x.dtype), name="total")

  return [
    IndexedSlices(hide(g.values), hide(g.indices), g.dense_shape)
    if gradient_ops.is_sparse(g)
    else hide(g)
    for g in totals
  ]


def _check_result(reduced: Gradient, local: Gradient) -> Gradient:
  """Checks a result of `all_reduce`, and gives it back its static shape."""
  if not gradient_ops.is_sparse(reduced):
    reduced = ops.convert_to_tensor(reduced)
  if gradient_ops.is_sparse(reduced) != gradient_ops.is_sparse(local):
    raise ValueError(
      "`all_reduce` must return IndexedSlices for IndexedSlices, and tensors "
      "for tensors. To sum densely, make the gradient dense before the window."
    )
  shape = gradient_ops.values(local).shape.as_list()
  if gradient_ops.is_sparse(local):
    shape[0] = None
  gradient_ops.values(reduced).set_shape(shape)
  return gradient_ops.cast(reduced, local.dtype)
