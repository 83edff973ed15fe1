"""Tells code whether the ops that it builds will be split into micro-batches.

To split a step, the library traces it once on the whole batch, and then copies
the traced ops into loops. The traced ops themselves never run. Recomputation
and declared blocks need to know that they are part of such a trace.
"""

import contextlib
from typing import Any, Iterator, List, MutableMapping, Optional, Sequence, Set
import weakref

from ..compat import tf_graphs
from ..compat.type_aliases import Graph, Operation, Protocol, Tensor


class Rewrite(Protocol):
  """A change to a backward pass, which is to be made to the pass's copies.

  Attributes:
    start: An op that was created just before the backward pass.
    end: An op that was created just after it.
    variables: The variables that the pass computes gradients for.
    needs_static_shapes: Whether micro-batches should have one static size.
  """

  start: Operation
  end: Operation
  variables: Sequence[Tensor]
  needs_static_shapes: bool

  def begin(self, results: Sequence[Tensor], copies: "Copies") -> Any:
    """Starts a copy's backward pass; the result has a `finish` method."""


class Copies(Protocol):
  """Relates the traced ops to their copies for one micro-batch.

  Attributes:
    is_ragged: Whether the micro-batch is the last one, of an unknown size.
  """

  is_ragged: bool

  def find_copy(self, tensor: Tensor) -> Optional[Tensor]:
    """Returns the copy of a traced tensor, if there is one."""

  def find_position(self, op: Operation) -> Optional[int]:
    """Returns the id of the traced op that `op` is a copy of, if any."""


_rewrites: MutableMapping[Graph, List[Rewrite]] = weakref.WeakKeyDictionary()
_traced_names: MutableMapping[Graph, Set[str]] = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def tracing(graph: Graph) -> Iterator[List[Rewrite]]:
  """Marks the block as such a trace, and yields the list of its rewrites."""
  outer_rewrites = _rewrites.get(graph)
  _rewrites[graph] = []
  start = len(graph.get_operations())
  try:
    yield _rewrites[graph]
  finally:
    names = _traced_names.setdefault(graph, set())
    names.update(op.name for op in graph.get_operations()[start:])
    del _rewrites[graph]
    if outer_rewrites is not None:
      _rewrites[graph] = outer_rewrites


def find_rewrites(graph: Graph) -> Optional[List[Rewrite]]:
  """Returns the list to add a rewrite to, if `graph` holds such a trace."""
  return _rewrites.get(graph)


def was_traced(op: Operation) -> bool:
  """Whether `op` is of a finished trace, and would run on the whole batch."""
  return op.name in _traced_names.get(op.graph, ())


def is_traced(graph: Any) -> bool:
  """Whether `graph`, or a graph around it, holds such a trace."""
  return any(x in _rewrites for x in tf_graphs.walk_outward(graph))
