"""Builds the ops of a plan's steps in the default graph, for the whole batch.

`micro_batch.py` extends this to the steps of one micro-batch.
"""

import contextlib
from typing import (
  Any,
  ContextManager,
  Dict,
  List,
  Mapping,
  Optional,
  Sequence,
  Tuple,
  Union,
)

import numpy as np
from tensorflow.core.framework import attr_value_pb2
from tensorflow.python.framework import constant_op, dtypes, ops
from tensorflow.python.ops import array_ops, control_flow_ops, math_ops

from ..analysis import dims, program, prover
from ..analysis.dims import MaybeDim, Symbol
from ..analysis.facts import Batch
from ..analysis.program import Node, Value
from ..analysis.steps import Form, Step
from ..compat import tf_compat, tf_functions, tf_graphs
from ..compat.type_aliases import DType, Operation, Tensor, TensorShape
from ..graph import control_deps, op_types, placement

# A size is an int if it is known statically, and otherwise an int32 scalar.
Size = Union[int, Tensor]


class Scope:
  """The copies of the steps that run in one place.

  Attributes:
    proof: The proof that the steps are from.
    totals: The number of examples in each batch of the inputs.
    tensors: The copy of each value that has been computed here.
    operations: The copy of each node that has been built here.
  """

  def __init__(self, proof: prover.Proof, totals: Mapping[Batch, Size]) -> None:
    self.proof = proof
    self.totals = totals
    self.tensors: Dict[Value, Tensor] = {}
    self.operations: Dict[Node, Optional[Operation]] = {}
    self._frame_suffix = f"/copy_{ops.uid()}".encode()
    self._back_edges: Dict[Value, List[Tuple[Operation, int]]] = {}
    self._vectors: Dict[object, Tensor] = {}

  def find(self, value: Value) -> Tensor:
    """Returns a value that has been computed here, or is given from outside."""
    tensor = self.tensors.get(value, value.outer)
    assert tensor is not None, value
    return tensor

  def run(self, step: Step, after: Sequence[Operation] = ()) -> List[Tensor]:
    """Builds a step, which waits for `after`, and returns its outputs."""
    if step.form is Form.SIZES:
      symbols = self._read_symbols(step)
      outputs = [self._make_sizes(x, symbols) for x in step.outputs]
    else:
      with contextlib.ExitStack() as scopes:
        if step.node.is_inside:  # An edge from another frame would be an error.
          scopes.enter_context(tf_graphs.without_control_inputs())
        scopes.enter_context(self._waiting(step, after))
        outputs = self._compute(step)
    self.tensors.update(zip(step.outputs, outputs))
    for value, tensor in zip(step.outputs, outputs):
      for merge, index in self._back_edges.pop(value, ()):
        tf_graphs.replace_input(merge, index, tensor)
    return outputs

  def _waiting(
    self, step: Step, after: Sequence[Operation]
  ) -> ContextManager[Any]:
    triggers = list(after)
    if step.runs_its_op:
      triggers += filter(
        None, map(self._find_trigger, step.node.control_inputs)
      )
    return (
      ops.control_dependencies(triggers)
      if triggers
      else contextlib.nullcontext()
    )

  def _find_trigger(self, node: Node) -> Optional[Operation]:
    """Returns the copy of a control input, if that is in this place.

    Other control inputs can be dropped, since the plan orders all effects.
    """
    if node not in self.operations and node.type == "NoOp":
      sources = list(filter(None, map(self._find_trigger, node.control_inputs)))
      with ops.control_dependencies(sources):
        self.operations[node] = control_flow_ops.no_op() if sources else None
    return self.operations.get(node)

  def _compute(self, step: Step) -> List[Tensor]:
    if step.form is Form.FILL:
      return [self._fill(step)]
    if step.form is Form.SYMBOL:
      return [self._read_symbol(step)]
    inputs = self._take_inputs(step)
    if step.form is Form.ADD:
      return [math_ops.add_n(inputs)]
    return self._copy(step, inputs)

  def _take_inputs(self, step: Step) -> List[Tensor]:
    inputs: List[Tensor] = []
    for i, value in enumerate(step.inputs):
      inputs.append(
        inputs[0] if self.is_back_edge(value) else self._take(step, i)
      )
    return inputs

  def _take(self, step: Step, index: int) -> Tensor:
    return self.find(step.inputs[index])

  def is_back_edge(self, value: Value) -> bool:
    """Whether a value closes a v1 loop's cycle, and has not been built yet."""
    is_next = (
      value.node is not None and value.node.type in op_types.NEXT_ITERATION
    )
    return is_next and value not in self.tensors

  # Copies of ops.

  def _copy(self, step: Step, inputs: Sequence[Tensor]) -> List[Tensor]:
    node, attrs = step.node, self._choose_attrs(step)
    op_type = self._choose_type(step)
    if op_type != node.type:
      attrs = {
        "T": attr_value_pb2.AttrValue(
          type=node.outputs[0].dtype.base_dtype.as_datatype_enum
        )
      }
    for name in node.function_names:
      tf_functions.add_function(node.op.graph, name)
    op = tf_functions.create_op(
      op_type,
      inputs,
      [x.dtype for x in node.outputs],
      node.name,
      attrs,
      node.device,
    )
    self.operations[node] = op
    if node.must_run and program.count_selectors(node):
      # A lowered `If` runs only the ops that its used outputs need.
      self.operations[node] = control_deps.group(
        list(map(array_ops.identity, op.outputs)) or op
      )
    for i, value in enumerate(step.inputs):
      if self.is_back_edge(value):
        self._back_edges.setdefault(value, []).append((op, i))
    outputs = list(op.outputs)
    for value, tensor in zip(step.outputs, outputs):
      self._describe(step, value, tensor)
    return outputs

  def _choose_type(self, step: Step) -> str:
    node = step.node
    if node.type == "Squeeze" and "squeeze_dims" in step.attrs:
      if not step.attrs["squeeze_dims"].list.i:
        return "Identity"  # An empty list would mean every axis.
    # Reading a reference variable makes no copy, so a later write would show.
    if node.type == "Identity" and node.reads & self.proof.program.written:
      return "DeepCopy"
    return node.type

  def _choose_attrs(self, step: Step) -> tf_functions.Attributes:
    attrs = {**step.node.attrs, **step.attrs}
    attrs.pop("_output_shapes", None)
    attrs.pop("_gradient_op_type", None)  # No copy is differentiated.
    if "_class" in attrs and not tf_graphs.in_session_graph():
      del attrs["_class"]
    elif "_class" in attrs:
      attrs["_class"] = self._keep_given_colocations(step, attrs["_class"])
    if step.node.type in op_types.ENTER:
      name = attrs["frame_name"].s + self._frame_suffix
      attrs["frame_name"] = attr_value_pb2.AttrValue(s=name)
    return attrs

  def _keep_given_colocations(self, step: Step, groups: Any) -> Any:
    """Keeps an op with a variable, but not with a traced op that never runs."""
    graph, kept = ops.get_default_graph(), []
    for group in groups.list.s if graph is step.node.op.graph else ():
      leader = graph.get_operation_by_name(group.decode()[len("loc:@") :])
      if leader.type in op_types.VARIABLE:
        kept.append(group)
    return attr_value_pb2.AttrValue(
      list=attr_value_pb2.AttrValue.ListValue(s=kept)
    )

  def _describe(self, step: Step, value: Value, tensor: Tensor) -> None:
    """Gives a copy the static shape of its original, if it lacks one."""
    if value.dtype in (dtypes.resource, dtypes.variant):
      tf_functions.copy_handle_data(value.tensor, tensor)
    if not tensor.shape.is_fully_defined():
      tensor.set_shape(value.tensor.shape)

  # Sizes.

  def _read_symbols(self, step: Step) -> Dict[Symbol, Tensor]:
    return {x: self._take(step, i) for i, x in enumerate(step.symbols)}

  def _read_symbol(self, step: Step) -> Tensor:
    (symbol,), source = step.symbols, self._take(step, 0)
    if symbol.is_item:
      item = array_ops.reshape(source, [-1])[symbol.index]
      return math_ops.cast(item, dtypes.int32)
    size: Any = read_size(source, symbol.index)
    if symbol.divisor is not None:
      size //= at_least_one(self._count_divisor(step))
    return ops.convert_to_tensor(size, dtypes.int32)

  def _count_divisor(self, step: Step) -> Size:
    """Returns the divisor of a symbol, for the tensor that it is read from."""
    layout = self.proof.facts[step.inputs[0]].layout
    assert layout
    factor = dims.as_int(
      dims.divide(step.symbols[0].divisor, layout.batch.size)
    )
    return (factor or 1) * self.count_examples(layout.batch)

  def count_examples(self, batch: Batch) -> Size:
    """Returns the number of examples of the tensors that are computed here."""
    return self.count_total(batch)

  def count_total(self, batch: Batch) -> Size:
    """Returns the number of examples, or derived rows, in the whole batch."""
    if batch.parent is None:
      return self.totals[batch]
    return read_size(self.find(batch.size.symbols[0].value), 0)

  def _evaluate(
    self, size: MaybeDim, symbols: Mapping[Symbol, Tensor], dtype: DType
  ) -> Size:
    assert size is not None
    result: Any = size.factor
    for symbol in size.symbols:
      factor = (
        symbols[symbol] if symbol in symbols else self.totals[symbol.batch]
      )
      factor = math_ops.cast(factor, dtype)
      result = (
        factor if isinstance(result, int) and result == 1 else result * factor
      )
    return result

  def _make_sizes(
    self, value: Value, symbols: Mapping[Symbol, Tensor]
  ) -> Tensor:
    fact = self.proof.facts[value]
    key = fact.items, fact.shape, value.dtype
    if key not in self._vectors:
      items = [
        self._evaluate(x, symbols, value.dtype) for x in fact.items or ()
      ]
      shape = [dims.as_int(x) for x in fact.shape or ()]
      self._vectors[key] = pack_sizes(items, shape, value.dtype)
    return self._vectors[key]

  def _fill(self, step: Step) -> Tensor:
    (value,), symbols = step.outputs, self._read_symbols(step)
    sizes = [
      self._evaluate(x, symbols, dtypes.int32)
      for x in self.proof.facts[value].shape or ()
    ]
    shape = self._adapt_fill_shape(step, sizes)
    fill = array_ops.zeros if step.node.type == "ZerosLike" else array_ops.ones
    with placement.on_device_of(step.node):
      return fill(pack_sizes(shape, [len(shape)], dtypes.int32), value.dtype)

  def _adapt_fill_shape(self, step: Step, sizes: List[Size]) -> List[Size]:
    return sizes


def read_size(tensor: Tensor, axis: int) -> Size:
  """Returns the size of one axis."""
  shape: TensorShape = tensor.shape
  size = None if shape.ndims is None else shape.as_list()[axis]
  return array_ops.shape(tensor)[axis] if size is None else size


def at_least_one(size: Size) -> Size:
  return max(size, 1) if isinstance(size, int) else math_ops.maximum(size, 1)


def pack_sizes(
  items: Sequence[Size], shape: Sequence[Any], dtype: DType
) -> Tensor:
  """Makes a tensor of some sizes, in a form that shape inference can read."""
  if all(isinstance(x, int) for x in items):
    return constant_op.constant(np.reshape(np.array(items, dtype.name), shape))
  tensors = [
    math_ops.cast(x, dtype)
    if not isinstance(x, int)
    else constant_op.constant(x, dtype)
    for x in items
  ]
  if not shape:
    return tensors[0]
  vector = tf_compat.stack(tensors)
  return vector if len(shape) == 1 else array_ops.reshape(vector, shape)
