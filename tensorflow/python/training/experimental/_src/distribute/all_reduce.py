"""Sums a closing window over replicas, workers and `all_reduce` processes."""

import contextlib
from typing import Any, Callable, Iterator, List, Optional

from tensorflow.python.eager import context
from tensorflow.python.framework import constant_op, dtypes, ops
from tensorflow.python.ops import math_ops, variable_scope

from ..gradients import gradient_ops
from ..graph import branching
from ..window import state
from . import replicas


class Exchange:
  """The one place where a window's sums leave their replica."""

  def __init__(
    self,
    where: replicas.Replicas,
    all_reduce: Optional[Callable[[List[Any]], Any]],
    has_tables: bool,
  ) -> None:
    if all_reduce and where.spans_workers:
      raise ValueError(
        "This strategy sums over workers already. Leave `all_reduce` out."
      )
    if all_reduce and where.uses_servers:
      raise ValueError(
        "With `all_reduce`, each process would apply the same sum to the "
        "parameter servers' variables. Leave `all_reduce` out."
      )
    if all_reduce and has_tables:
      raise ValueError(
        "`all_reduce` cannot sum dynamic embeddings, whose rows may be sharded "
        "over processes. Train them in one process."
      )
    self._replicas = where
    self._all_reduce = all_reduce
    self._met: Any = None

  def make_state(self, store: state.State) -> None:
    if self._replicas.spans_workers:
      self._met = store.scalar("met_workers", dtypes.bool, "")

  def meet(self) -> Any:
    """An op that, in a process's first run, waits for the other workers.

    Without a collective in its first run, a worker that starts late hangs.
    """
    if self._met is None:
      return None

    def meet() -> Any:
      ones = [[constant_op.constant(1.0)] for _ in self._replicas.devices]
      return self._met.assign(self._replicas.sum(ones)[0] > 0)

    return branching.when(math_ops.logical_not(self._met.read_value()), meet)

  def sum(self, held: List[List[Any]], name: str) -> List[Any]:
    """Adds up the replicas' lists of sums, whose last item is the weight.

    `name` is one that no other window of this graph has.
    """
    if self._replicas.count > 1 or self._all_reduce:
      held = [list(map(gradient_ops.merge_rows, sums)) for sums in held]
    totals = self._replicas.sum(held)
    if self._all_reduce is None:
      return totals
    # Horovod groups only tensors of one type.
    totals[-1] = math_ops.cast(totals[-1], totals[0].dtype)
    with _ops_named_under(name):
      reduced = self._all_reduce(list(totals))
    if not isinstance(reduced, (list, tuple)) or len(reduced) != len(totals):
      raise ValueError(
        f"`all_reduce` was given a list of {len(totals)} tensors, and must "
        f"return a list of their sums over all processes, not {reduced!r}."
      )
    return [_like(*pair) for pair in zip(reduced, totals)]


@contextlib.contextmanager
def _ops_named_under(name: str) -> Iterator[None]:
  """A name scope that the names of variables, which are stored, leave out.

  Horovod pairs reductions by their ops' names, and in each branch of control
  flow v2 names start anew, so it could add up two optimizers' gradients.
  """
  if context.executing_eagerly():
    yield
    return
  outer = branching.name_scope()

  def create_outside(create: Callable[..., Any], **kwargs: Any) -> Any:
    here = branching.name_scope().replace(scope, outer, 1)
    with ops.get_default_graph().name_scope(here or None):
      return create(**kwargs)

  with ops.get_default_graph().name_scope(name + "/all_reduce") as scope:
    with variable_scope.variable_creator_scope_v1(create_outside):
      yield


def _like(reduced: Any, local: Any) -> Any:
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
