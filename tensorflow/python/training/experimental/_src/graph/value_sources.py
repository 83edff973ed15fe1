"""Follows tensors back to the values that they are computed from.

Unlike a search of ops, this ignores control inputs. It goes into the functions
that are called, along only the outputs that are used, and out of a function by
its captures.
"""

from typing import (
  Any,
  Callable,
  Dict,
  Iterable,
  Iterator,
  List,
  NamedTuple,
  Tuple,
)

from ..compat import tf_functions, tf_graphs
from ..compat.type_aliases import Graph, Operation, Tensor
from . import op_types, traversal

# The calls by which a function's tensor is reached, from the outermost inward.
Calls = Tuple[Operation, ...]


class Source(NamedTuple):
  """A tensor, and the calls around it."""

  tensor: Tensor
  calls: Calls = ()


class Finder:
  """Searches graphs that do not change meanwhile."""

  def __init__(self) -> None:
    self._bodies: Dict[Operation, Any] = {}
    self._captures: Dict[Graph, Dict[int, Tensor]] = {}
    self._positions: Dict[Graph, Dict[int, int]] = {}

  def walk(
    self,
    roots: Iterable[Source],
    follows: Callable[[Tensor], bool] = lambda _: True,
  ) -> List[Source]:
    """Lists the roots and their sources, as far as `follows` allows."""
    return list(
      traversal.walk(
        [x for x in roots if follows(x.tensor)],
        lambda source: [
          x for x in self.list_inputs(source) if follows(x.tensor)
        ],
        key=lambda source: (id(source.tensor), source.calls),
      )
    )

  def list_inputs(self, source: Source) -> List[Source]:
    """Returns the sources from which a tensor is computed directly."""
    tensor, calls = source
    op = tensor.op
    if op.type in op_types.CALL:
      output = self._find_body(op).outputs[tensor.value_index]
      return [Source(output, (*calls, op))]
    if op.type != "Placeholder":
      return [Source(x, calls) for x in op.inputs]
    if calls:
      position = self._positions[op.graph][id(tensor)]
      return [Source(calls[-1].inputs[position], calls[:-1])]
    outer = self._find_captured(tensor)
    return [Source(outer)] if tf_graphs.is_symbolic(outer) else []

  def is_fed(self, source: Source) -> bool:
    """Whether a tensor is a placeholder, or an argument of the traced step."""
    tensor, calls = source
    is_placeholder = tensor.op.type == "Placeholder" and not calls
    return is_placeholder and self._find_captured(tensor) is None

  def list_users(
    self, op: Operation, handle: Tensor, calls: Calls = ()
  ) -> Iterator[Tuple[Operation, Calls]]:
    """Yields `op` if its first input is `handle`, or such ops that it calls."""
    if op.type not in op_types.CALL:
      if op.inputs[0] is handle:
        yield op, calls
      return
    for argument, inner in zip(op.inputs, self._find_body(op).inputs):
      for reader in inner.consumers() if argument is handle else ():
        yield from self.list_users(reader, inner, (*calls, op))

  def _find_body(self, call: Operation) -> Any:
    if call not in self._bodies:
      name = call.get_attr("f").name
      body = tf_functions.function_graph(call, name, call.inputs)
      self._bodies[call] = body
      self._positions[body] = {id(x): i for i, x in enumerate(body.inputs)}
    return self._bodies[call]

  def _find_captured(self, tensor: Tensor) -> Any:
    graph = tensor.graph
    if graph not in self._captures:
      self._captures[graph] = traversal.map_captures(graph)
    return self._captures[graph].get(id(tensor))
