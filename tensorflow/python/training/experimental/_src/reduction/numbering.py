"""Tells when two counts are in proportion, by how they are computed.

A loss often counts the same mask twice. This is a compiler's value numbering,
which also ignores the ops that change a sum only by a constant factor.
"""

from typing import Dict, Hashable, List, Mapping

from tensorflow.python.framework import tensor_util

from ..analysis.facts import Fact, Origin
from ..analysis.program import Node, Value
from ..graph import op_types, traversal


class Numbering:
  """Gives equal numbers to values whose sums are in proportion."""

  def __init__(
    self, facts: Mapping[Value, Fact], outer_values: Mapping[Value, Value]
  ) -> None:
    """`outer_values` maps the inputs of branches and loops to the arguments."""
    self._facts, self._outer_values = facts, outer_values
    self._numbers: Dict[Value, int] = {}
    self._by_key: Dict[Hashable, int] = {}
    self._summands: Dict[Hashable, Value] = {}

  def number_sum(self, value: Value) -> int:
    """Numbers the sum of a value's items."""
    *_, summand = traversal.walk([value], self._list_same_sum)
    for x in traversal.postorder([summand], self._list_inputs):
      if x not in self._numbers:
        self._numbers[x] = self._make_number(x)
    self._summands[self._numbers[summand]] = summand
    return self._numbers[summand]

  def number_nonzeros(self, number: Hashable) -> Hashable:
    """Maps the numbers of `sum(mask)` and of `sum(mask > 0)` to one number."""
    node = self._summands[number].node if number in self._summands else None
    if node and node.type in op_types.TESTS_FOR_NONZERO:
      if _is_filled_with(0, node.inputs[1].node):
        return self.number_nonzeros(self.number_sum(node.inputs[0]))
    return number

  def _list_same_sum(self, value: Value) -> List[Value]:
    """Returns the input whose sum is in proportion to the value's, if any."""
    node = value.node
    if node is None or node.type not in op_types.KEEPS_SUM_IN_PROPORTION:
      return self._list_same_items(value)
    varying = [
      x for x in node.inputs[: 1 + _is_binary(node)] if self._varies(x)
    ]
    is_inverse = node.type == "RealDiv" and node.inputs[1] in varying
    return varying if len(varying) == 1 and not is_inverse else []

  def _list_same_items(self, value: Value) -> List[Value]:
    """Returns the input that has the value's items, if any."""
    node = value.node
    if node is None:
      return [self._outer_values[value]] if value in self._outer_values else []
    if node.type == "Cast":
      is_same = value.dtype.is_floating or node.inputs[0].dtype.is_bool
    elif node.type == "Mul":
      return [
        x
        for x, y in (node.inputs, node.inputs[::-1])
        if _is_filled_with(1, y.node)
      ][:1]
    else:
      is_same = node.type in op_types.IDENTITY | op_types.ENTER_OR_SWITCH
    return node.inputs[:1] * is_same

  def _varies(self, value: Value) -> bool:
    fact = self._facts.get(value, Fact(origin=Origin.BATCH))
    is_scalar = fact.shape == () and Origin.BATCH not in fact.origin
    return not (is_scalar or _is_filled_with(1, value.node))

  def _list_inputs(self, value: Value) -> List[Value]:
    if value in self._numbers:
      return []
    return self._list_same_items(value) or (
      value.node.inputs if value.node and self._is_function(value) else []
    )

  def _is_function(self, value: Value) -> bool:
    """Whether a value is worth numbering by its op and that op's inputs."""
    node, fact = value.node, self._facts.get(value, Fact())
    return (
      node is not None
      and node.is_pure
      and not node.bodies
      and node.type not in op_types.V1_CONTROL_FLOW | op_types.READS_ONLY_SHAPE
      and not (fact.layout and Origin.WEIGHTS in fact.origin)
    )

  def _make_number(self, value: Value) -> int:
    same, node = self._list_same_items(value), value.node
    if same:
      return self._numbers[same[0]]
    key: Hashable = value
    if node is not None and node.type in op_types.READS_ONLY_SHAPE:
      key = node.type
    elif node is not None and self._is_function(value):
      attributes = sorted(
        (name, x.SerializeToString())
        for name, x in node.attrs.items()
        if not name.startswith("_")
      )
      inputs = [self._numbers[x] for x in node.inputs]
      key = (node.type, node.outputs.index(value), *attributes, *inputs)
    return self._by_key.setdefault(key, len(self._by_key))


def _is_binary(node: Node) -> bool:
  return node.type in op_types.SCALES


def _is_filled_with(number: int, node: object) -> bool:
  if not isinstance(node, Node):
    return False
  if node.type == "Fill":
    return _is_filled_with(number, node.inputs[1].node)
  if node.type == "Const":
    return bool(
      (tensor_util.MakeNdarray(node.attrs["value"].tensor) == number).all()
    )
  return node.type == ("OnesLike" if number else "ZerosLike")
