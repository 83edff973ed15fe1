"""Walks over a TensorFlow graph, or over any other directed graph.

`walk` (breadth first) and `postorder` (depth first) search any graph. The other
functions are helpers, mostly for TensorFlow's ops. None of them recurses, since
a model's graph is often deeper than Python's stack.
"""

import collections
from typing import (
  Callable,
  Dict,
  Hashable,
  Iterable,
  Iterator,
  List,
  Mapping,
  Optional,
  Sequence,
  Set,
  TypeVar,
)

from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.core.framework.node_def_pb2 import NodeDef
from tensorflow.python.eager import context
from tensorflow.python.framework import dtypes, ops

from ..compat import tf_graphs
from ..compat.type_aliases import Operation, Tensor
from . import op_types

T = TypeVar("T")


def walk(
  roots: Iterable[T],
  neighbors: Callable[[T], Iterable[T]],
  key: Optional[Callable[[T], Hashable]] = None,
) -> Iterator[T]:
  """Yields the roots and every node that they reach, once each, breadth first.

  The search is lazy, so a caller that stops early does not pay for the rest.

  Args:
    roots: The nodes to start from.
    neighbors: Maps a node to the nodes to visit from it.
    key: Maps a node to its identity, if the node cannot be hashed. Pass `id`
      for tensors.
  """
  seen: Set[object] = set()
  pending = collections.deque(roots)
  while pending:
    node = pending.popleft()
    identity = node if key is None else key(node)
    if identity not in seen:
      seen.add(identity)
      yield node
      pending.extend(neighbors(node))


def postorder(
  roots: Iterable[T], neighbors: Callable[[T], Iterable[T]]
) -> List[T]:
  """Lists the roots and every node that they reach, each after its neighbors.

  This is a depth-first search that takes the roots in the given order. Only a
  neighbor that closes a cycle comes after its node.
  """
  order: List[T] = []
  seen: Set[T] = set()
  pending = [(node, False) for node in reversed(list(roots))]
  while pending:
    node, is_finished = pending.pop()
    if is_finished:
      order.append(node)
    elif node not in seen:
      seen.add(node)
      pending.append((node, True))
      pending += [(neighbor, False) for neighbor in neighbors(node)]
  return order


def reverse_edges(
  nodes: Iterable[T], neighbors: Callable[[T], Iterable[T]]
) -> Dict[T, List[T]]:
  """Returns the reversed adjacency list.

  It maps any node to the members of `nodes` that point to that node.
  """
  sources: Dict[T, List[T]] = collections.defaultdict(list)
  for node in nodes:
    for neighbor in neighbors(node):
      sources[neighbor].append(node)
  return sources


def first_reached_by(
  root_groups: Iterable[Iterable[T]], neighbors: Callable[[T], Iterable[T]]
) -> Dict[T, int]:
  """Maps each node to the index of the first group of roots to reach it."""
  group_of: Dict[T, int] = {}

  def drop_known(nodes: Iterable[T]) -> List[T]:
    return [node for node in nodes if node not in group_of]

  for index, roots in enumerate(root_groups):
    for node in walk(drop_known(roots), lambda x: drop_known(neighbors(x))):
      group_of[node] = index
  return group_of


def parents(op: Operation) -> List[Operation]:
  """Returns the ops that `op` directly waits for, by data or control edges."""
  return [tensor.op for tensor in op.inputs] + list(op.control_inputs)


def children(op: Operation) -> List[Operation]:
  """Returns the ops that directly wait for `op`, by data or control edges."""
  readers = [reader for tensor in op.outputs for reader in tensor.consumers()]
  return readers + tf_graphs.control_outputs(op)


def ancestors(roots: Iterable[Operation]) -> Set[Operation]:
  """Returns `roots` and every op of their graph that they wait for."""
  return set(walk(roots, parents))


def descendants(
  roots: Iterable[Operation], among: Iterable[Operation]
) -> Set[Operation]:
  """Returns `roots` and their descendants, visiting only ops in `among`."""
  return set(walk(roots, reverse_edges(among, parents).__getitem__))


def map_captures(graph: object) -> Dict[int, Tensor]:
  """Maps the id of each of a function's captures to the outer tensor."""
  return {id(inner): outer for outer, inner in getattr(graph, "captures", ())}


def captured_tensor(tensor: Tensor) -> Optional[Tensor]:
  """Returns the outer tensor that `tensor` stands for in a function, if any."""
  if tensor.op.type != "Placeholder":
    return None
  captures = getattr(tensor.graph, "captures", ())
  return next((outer for outer, inner in captures if inner is tensor), None)


def ancestors_across_captures(roots: Iterable[Operation]) -> Set[Operation]:
  """Like `ancestors`, but goes on into the graphs that enclose a function."""
  outer_ops: Dict[object, Dict[Operation, Operation]] = {}

  def parents_and_capture(op: Operation) -> List[Operation]:
    if op.graph not in outer_ops:
      outer_ops[op.graph] = {
        inner.op: outer.op
        for outer, inner in getattr(op.graph, "captures", ())
        if tf_graphs.is_symbolic(outer)
      }
    outer_op = outer_ops[op.graph].get(op)
    return parents(op) if outer_op is None else [outer_op, *parents(op)]

  return set(walk(roots, parents_and_capture))


def float_tensors(tensors: Iterable[Tensor]) -> List[Tensor]:
  """Keeps the float, complex and variant tensors.

  A variant may be a loop's TensorList of floats.
  """
  return [
    x
    for x in tensors
    if x.dtype.is_floating or x.dtype.is_complex or x.dtype == dtypes.variant
  ]


def float_descendants(
  sources: Iterable[Tensor],
  may_pass: Callable[[Operation], bool] = lambda op: True,
) -> Set[Operation]:
  """Returns the ops into which the floating-point values of `sources` flow.

  The search leaves out an op, and goes no further, if `may_pass` is false.
  """

  def readers(tensors: Iterable[Tensor]) -> List[Operation]:
    every = (op for x in float_tensors(tensors) for op in x.consumers())
    return [op for op in every if may_pass(op)]

  return set(walk(readers(sources), lambda op: readers(op.outputs)))


def topological_order(
  unordered: Set[Operation],
  list_parents: Callable[[Operation], List[Operation]] = parents,
) -> List[Operation]:
  """Sorts ops so that parents come first, and otherwise by their creation.

  The order of creation alone is not enough, since an op can be given an input
  that is younger than itself. The back edges of v1 loops are ignored.
  """

  def listed_parents(op: Operation) -> List[Operation]:
    return [
      parent
      for parent in list_parents(op)
      if parent in unordered and parent.type not in op_types.NEXT_ITERATION
    ]

  return postorder(sorted(unordered, key=tf_graphs.op_id), listed_parents)


def depths(order: Sequence[Operation]) -> Dict[Operation, int]:
  """Maps each op to the length of the longest chain that ends at it.

  Args:
    order: The ops that chains may consist of, in topological order.
  """
  depth: Dict[Operation, int] = {}
  for op in order:
    depth[op] = 1 + max((depth.get(p, 0) for p in parents(op)), default=0)
  return depth


def ops_created_since(start: Operation) -> List[Operation]:
  """Returns the ops that were added to the graph of `start` after it."""
  first = tf_graphs.op_id(start)
  every = start.graph.get_operations()
  return [op for op in every if tf_graphs.op_id(op) > first]


def watch_new_ops() -> Callable[[], List[Operation]]:
  """Returns a function that lists the default graph's ops from now on.

  Unlike the mark for `ops_created_since`, this adds no op.
  """
  if context.executing_eagerly():
    return list
  graph = ops.get_default_graph()
  last_id = graph.version
  return lambda: [
    op for op in graph.get_operations() if tf_graphs.op_id(op) > last_id
  ]


def skip_identities(tensor: Tensor) -> Tensor:
  """Returns the tensor at the start of a chain of `Identity` ops."""
  while tensor.op.type in op_types.IDENTITY:
    tensor = tensor.op.inputs[0]
  return tensor


def called_function_names(node: NodeDef) -> List[str]:
  """Returns the functions that a node names, such as a `cond`'s branches."""
  references = (
    function
    for attribute in node.attr.values()
    for function in (attribute.func, *attribute.list.func)
  )
  return [function.name for function in references if function.name]


def nodes_with_callees(
  nodes: Iterable[NodeDef], functions: Mapping[str, FunctionDef]
) -> Iterator[NodeDef]:
  """Yields `nodes`, and then the nodes of every function that they may run."""

  def callees(callers: Iterable[NodeDef]) -> List[str]:
    names = (x for n in callers for x in (n.op, *called_function_names(n)))
    return [name for name in names if name in functions]

  nodes = list(nodes)
  yield from nodes
  for name in walk(callees(nodes), lambda x: callees(functions[x].node_def)):
    yield from functions[name].node_def
