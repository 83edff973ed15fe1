"""Sums a full window over replicas, workers and `all_reduce` processes."""

import contextlib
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
from . import replicas

# A user's `all_reduce`.
Function = Callable[[List[Gradient]], Sequence[Gradient]]


class Reducer:
  """The one place where a window's sums leave their replica."""

  def __init__(
    self,
    where: replicas.Replicas,
    all_reduce: Optional[Function],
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
    self.replicas = where
    self._all_reduce = all_reduce

  def meet(self, met: Variable) -> Tensor:
    """An op that, until the flag `met` is set, waits for the other workers.

    Without a collective in its first run, a worker that starts late hangs.
    """

    def meet() -> MaybeOp:
      ones = [[constant_op.constant(1.0)] for _ in self.replicas.devices]
      return met.assign(gradient_ops.values(self.replicas.sum(ones)[0]) > 0)

    return control_flow.run_if(math_ops.logical_not(met.read_value()), meet)

  def sum(self, each: Sequence[Totals], name: str, are_stored: bool) -> Totals:
    """Adds up the local replicas' totals, and those of all other processes.

    `name` is one that no other window of this graph has. `are_stored` tells
    that the totals come from variables.
    """
    held = [own.flat() for own in each]
    if self.replicas.count > 1 or self._all_reduce:
      held = [list(map(gradient_ops.merge_duplicate_rows, own)) for own in held]
    summed = each[0].with_flat(self.replicas.sum(held))
    if self._all_reduce is None:
      return summed
    # Horovod groups only tensors of one type.
    weight = math_ops.cast(summed.weight, summed.gradients[0].dtype)
    totals = summed._replace(weight=weight).flat()
    with _ops_named_under(name):
      reduced = self._all_reduce(_prepared(totals, are_stored))
    if not isinstance(reduced, (list, tuple)) or len(reduced) != len(totals):
      raise ValueError(
        f"`all_reduce` was given a list of {len(totals)} tensors, and must "
        f"return a list of their sums over all processes, not {reduced!r}."
      )
    return summed.with_flat([_like(*pair) for pair in zip(reduced, totals)])


@contextlib.contextmanager
def _ops_named_under(name: str) -> Iterator[None]:
  """A name scope at the top, which the stored names of variables leave out.

  Horovod pairs reductions by the names of their ops and inputs. Those must not
  hold the number of a `cond`, of which one process may have built more. And in
  each branch of control flow v2 names start anew, so without `name` it could
  add up two optimizers' gradients.
  """
  if context.executing_eagerly():
    yield
    return
  outer = name_scopes.current_scope()

  def create_outside(
    create: Callable[..., Variable], **kwargs: object
  ) -> Variable:
    here = name_scopes.current_scope().replace(scope, outer, 1)
    with ops.get_default_graph().name_scope(here or None):
      return create(**kwargs)

  graph = ops.get_default_graph()
  with graph.name_scope(None), graph.name_scope(name + "/all_reduce") as scope:
    with variable_scope.variable_creator_scope_v1(create_outside):
      yield


def _prepared(totals: Sequence[Gradient], are_stored: bool) -> List[Gradient]:
  """The totals under new names, neither constant nor alike.

  Horovod's ops are not marked stateful. Grappler runs one whose input is
  constant while it optimises, which it does anew for each set of fetches. And
  it merges two whose inputs are equal, as they may be in one process alone.
  Totals that are read from variables are neither, and must not be copied.
  """
  if context.executing_eagerly() or tf_graphs.in_xla_function():
    return list(totals)
  count = 2 * len(totals)
  if not are_stored:
    with placement.on_host():
      unknown = array_ops.fill([count], fills.runtime_zero())
      zeros = gen_array_ops.unpack(unknown, count)

  def hidden(x: Tensor) -> Tensor:
    with placement.on_device_of(x):
      if are_stored:
        return array_ops.identity(x, name="total")
      return math_ops.add(x, math_ops.cast(zeros.pop(), x.dtype), name="total")

  return [
    IndexedSlices(hidden(g.values), hidden(g.indices), g.dense_shape)
    if gradient_ops.is_sparse(g)
    else hidden(g)
    for g in totals
  ]


def _like(reduced: Gradient, local: Gradient) -> Gradient:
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
