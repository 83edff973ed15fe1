"""Proves a loop that has one iteration for each example, as `tf.map_fn` builds.

Its body needs no rules: whatever an iteration does, it has only one example.
The proof is that the iterations do not communicate. Each may read and write its
own item of a list, add to a sum, and hand values to its own iteration of the
gradient's loop. A micro-batch then runs the same body for its own examples.

Only control flow v2 is covered.
"""

import collections
import copy
from typing import Dict, List, Optional

from tensorflow.core.framework import attr_value_pb2

from ..graph import op_types
from . import dims, facts, program, steps
from .facts import Batch, Fact, Layout, Mixes, require
from .program import Node, Program, Value
from .rules import Call

# The roles of the values in such a loop. A stack's is "stack of" its items'.
_DATA, _POSITION, _COUNTER, _LENGTH, _LIST = (
  "data",
  "position",
  "counter",
  "length",
  "list",
)
_STACK_OF = "stack of "
_COMMUNICATES = "loops over the examples, and lets one iteration affect another"


def apply_to_mapped_lists(call: Call) -> bool:
  """Proves an op that makes or takes a list of examples; tells if it is one."""
  node = call.node
  if call.context.is_inner:
    return False
  if node.type in op_types.MAKES_LIST_FOR_MAP:
    return _make_list(call)
  owners = [x.owner for x in call.inputs if x.role]
  if owners and owners[0] and node.type in op_types.WHILE:
    _MappedLoop(call, owners[0]).prove()
    return True
  if owners and owners[0] and node.type == "TensorListStack":
    require(call.inputs[0].role == _LIST)
    call.take_as_it_is(0)
    call.step.attrs["num_elements"] = attr_value_pb2.AttrValue(i=-1)
    require(
      node.outputs[0].tensor.shape.ndims, "gives a tensor of unknown rank"
    )
    call.give(Layout(owners[0], 0))
    return True
  return False


def _make_list(call: Call) -> bool:
  layout = call.context.sliced_entries.get(call.node)
  if call.node.type == "TensorListReserve":
    if layout is None:
      return False
    require(call.items(1) == (layout.size(),))
    call.scale(1, [0], layout.batch)
    call.step.batch = layout.batch
  else:
    fact = call.inputs[0]
    if fact.layout and fact.is_activation and fact.layout.axis == 0:
      layout = Layout(fact.layout.batch, 0)
    if layout is None:
      return False
    require(
      call.shape(0)[0] == layout.size(), "loops over parts of the examples"
    )
    call.take(0, layout)
  call.outputs[0] = Fact(is_opaque=True, owner=layout.batch, role=_LIST)
  return True


class _MappedLoop:
  """The proof for one loop."""

  def __init__(self, call: Call, batch: Batch) -> None:
    self._call, self._batch = call, batch
    self._condition, self._body = call.node.bodies
    self._roles: Dict[Value, str] = {}
    self._readers: Dict[Value, List[Node]] = collections.defaultdict(list)
    for node in self._body.nodes:
      for value in () if node.type in op_types.IDENTITY else node.inputs:
        self._readers[program.skip_copies(value)].append(node)
    self._results = list(map(program.skip_copies, self._body.outputs))
    self._pops = any(x.type == "TensorListPopBack" for x in self._body.nodes)

  def prove(self) -> None:
    call, node = self._call, self._call.node
    require(
      node.is_repeatable and not node.draws, "maps a function with effects"
    )
    require(self._batch.parent is None)
    call.step.batch, call.step.form = self._batch, steps.Form.MAP
    indices = range(len(call.inputs))
    initial_roles = list(map(self._start_variable, indices))
    self._roles.update(
      (x, role) for x, role in zip(self._body.inputs, initial_roles) if role
    )
    self._check_condition(initial_roles)
    for inner in self._body.nodes:
      self._roles.update(zip(inner.outputs, self._find_output_roles(inner)))
    call.outputs = list(map(self._finish_variable, indices, initial_roles))
    call.step.bodies = [self._describe(x) for x in node.bodies]

  def _start_variable(self, index: int) -> Optional[str]:
    """Takes one input of the loop, and returns its role in the body."""
    call, fact = self._call, self._call.inputs[index]
    source, readers = (
      call.node.inputs[index].node,
      self._readers[self._body.inputs[index]],
    )
    if fact.role:
      call.take_as_it_is(index)
      return fact.role
    if source and source.type in op_types.MAKES_LIST_FOR_MAP:
      is_indexed = any(x.type in op_types.INDEXES_LIST for x in readers)
      if is_indexed or index not in self._body.invariants:
        call.context.slice_entry(source, Layout(self._batch, 0))
        return _LIST
    if index in self._body.invariants:
      return None
    if fact.contents == ():
      return _STACK_OF
    step = self._find_update(index)
    is_counter = fact.items == (dims.ZERO,) and step and _is_increment(step)
    return _COUNTER if is_counter else None

  def _find_update(self, index: int) -> Optional[Node]:
    """Returns the node that maps a variable's value to its next one."""
    node = self._results[index].node
    return node if node in self._readers[self._body.inputs[index]] else None

  def _check_condition(self, roles: List[Optional[str]]) -> None:
    """Requires that the loop runs while counters are below the batch's size."""
    inputs = [
      Fact(x.shape, items=x.items) if i in self._body.invariants else Fact()
      for i, x in enumerate(self._call.inputs)
    ]
    # With the limits as its outputs, a proof of the condition gives their
    # facts.
    limits = copy.copy(self._condition)
    tests = [x for x in limits.nodes if x.type == "Less"]
    limits.outputs = [x.inputs[1] for x in tests]
    _, limit_facts = self._call.context.prove_body(limits, inputs)
    sizes = {x.items for x in limit_facts}
    require(sizes == {(self._batch.size,)}, _COMMUNICATES)
    counters = {
      x for x, role in zip(self._condition.inputs, roles) if role == _COUNTER
    }
    for node in self._condition.nodes:
      if node.type == "Less":
        require(node.inputs[0] in counters, _COMMUNICATES)
      else:
        is_glue = node.type == "LogicalAnd" or node.type in op_types.IDENTITY
        is_limit = node.type == "Const" and node.outputs[0].dtype.is_integer
        require(
          is_limit or (is_glue and all(x.node for x in node.inputs)),
          _COMMUNICATES,
        )

  def _find_output_roles(self, node: Node) -> List[str]:
    roles = [self._roles.get(x, _DATA) for x in node.inputs]
    # The gradient's loop goes backwards, so its counter is no example's
    # position.
    is_own = roles[1:2] == [_POSITION] or (
      roles[1:2] == [_COUNTER] and not self._pops
    )
    if set(roles) <= {_DATA}:
      return [_DATA] * len(node.outputs)
    if node.type in op_types.IDENTITY or (
      node.type == "AddN" and set(roles) == {_LIST}
    ):
      return roles[:1]
    if roles[0] == _COUNTER and _is_increment(node):
      return ["next counter"]
    if roles[0] == _STACK_OF and node.type == "TensorListPushBack":
      require(not self._pops, _COMMUNICATES)
      return [_STACK_OF + roles[1].replace(_COUNTER, _POSITION)]
    if roles[0].startswith(_STACK_OF) and node.type == "TensorListPopBack":
      return [_STACK_OF, roles[0][len(_STACK_OF) :]]
    if roles[0] == _LIST and node.type in op_types.INDEXES_LIST and is_own:
      if roles[2] == _DATA:
        return [_DATA if node.type == "TensorListGetItem" else _LIST]
    by_type = {
      ("TensorListElementShape", _LIST): _DATA,
      ("TensorListLength", _LIST): _LENGTH,
      ("TensorListReserve", _DATA, _LENGTH): _LIST,
      ("ZerosLike", _LIST): _LIST,
    }
    if (node.type, *roles) not in by_type:
      raise Mixes(_COMMUNICATES)
    return [by_type[(node.type, *roles)]]

  def _finish_variable(self, index: int, role: Optional[str]) -> Fact:
    """Checks how a loop variable changes, and returns its result's fact."""
    fact, start = self._call.inputs[index], self._body.inputs[index]
    if index in self._body.invariants:
      return fact
    if role == _COUNTER:
      self._call.step.counters.append(index)
      return Fact((), items=(self._batch.size,))
    result_role = self._roles.get(self._body.outputs[index], _DATA)
    if role == _LIST:
      require(result_role == _LIST, _COMMUNICATES)
      return Fact(is_opaque=True, owner=self._batch, role=_LIST)
    # A stack or a sum is touched once, by the op that gives its next value.
    update = self._find_update(index)
    require(update and self._readers[start] == [update], _COMMUNICATES)
    assert update
    result = self._results[index]
    is_hidden = self._results.count(result) == 1 and start not in self._results
    require(is_hidden and not self._readers[result], _COMMUNICATES)
    if role is not None:
      return Fact(is_opaque=True, owner=self._batch, role=result_role)
    is_sum = update.type in op_types.ADD_OR_SUBTRACT - {"Sub"} and fact.is_zero
    require(is_sum and not fact.is_activation, _COMMUNICATES)
    return Fact(fact.shape, partial=facts.SUM, owner=self._batch)

  def _describe(self, body: Program) -> steps.Body:
    inner_steps = [steps.Step(x, steps.Form.VERBATIM) for x in body.nodes]
    for step in inner_steps:
      step.parts = set(range(len(step.inputs)))
    return steps.Body(body, inner_steps, [None] * len(body.outputs))


def _is_increment(node: Node) -> bool:
  if (
    node.type not in op_types.ADD_OR_SUBTRACT - {"Sub"} or len(node.inputs) != 2
  ):
    return False
  step = node.inputs[1].node
  return bool(step and step.type == "Const") and (
    list(step.attrs["value"].tensor.int_val) == [1]  # type: ignore[union-attr]
  )
