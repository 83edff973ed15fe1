"""Builds the weight of a micro-batch from the divisor of its loss."""

from typing import Callable, Dict, List, Optional, Sequence

import numpy as np
from tensorflow.python.framework import dtypes, ops
from tensorflow.python.ops import array_ops, math_ops

from ..analysis import dims
from ..analysis.dims import MaybeDim, Symbol
from ..analysis.program import Value
from ..compat import tf_compat, tf_functions, tf_graphs
from ..compat.type_aliases import Operation, Tensor
from ..gradients import postprocessing, weighting
from ..graph import equivalents, op_types, split_traces, traversal
from . import constants, linear_rules, steps, terms
from .interpreter import Interpreter
from .subgraph import Subgraph
from .terms import Count, Division

# Maps a tensor of the gradients' graph to the tensor that new ops should read.
Translate = Callable[[Tensor], Tensor]

# A guarded loss has a gradient even without items: that of its penalties. With
# this weight, it counts if the whole window has no items, and not otherwise.
_WEIGHT_OF_NO_ITEMS = 2.0**-60


class _OutOfReach(Exception):
  """A divisor is computed where no new op can read it, or repeat it."""


class Divisor:
  """The count that all terms of some gradients are divided by."""

  def __init__(
    self,
    subgraph: Subgraph,
    interpreter: Interpreter,
    divisions: Sequence[Division],
  ) -> None:
    self._subgraph, self._interpreter = subgraph, interpreter
    self._divisions = divisions

  def __str__(self) -> str:
    division = self._divisions[0]
    place = f"the divisor of {terms.describe(division.node)}"
    if division.divisor.size is not None:
      return f"its number of items, which is {place}"
    return f"`{division.divisor.value.tensor.name}`, which is {place}"

  @property
  def op_name(self) -> str:
    return terms.find_name(self._divisions[0].node)

  @property
  def counts_data(self) -> bool:
    """Whether it depends on the examples' values, as a count of tokens does."""
    factor, batch = (
      self._divisions[0].divisor.factor,
      self._interpreter.assumption.batch,
    )
    return factor is None or factor.key is not batch

  def build(self, translate: Translate = lambda x: x) -> weighting.ReadWeight:
    """Returns the weight. It is NaN in a run that it cannot make exact.

    Raises:
      ValueError: If the count is inside a function, and depends on its state.
    """
    try:
      return self._build(translate)
    except _OutOfReach:
      raise ValueError(
        f"Each micro-batch must be weighed by {self}, but that is inside a "
        "function, a `cond` or a loop, and cannot be computed again. Return it "
        "from there, and pass it as `weight`."
      ) from None

  def _build(self, translate: Translate) -> weighting.ReadWeight:
    builder = _Builder(self._subgraph, self._interpreter, translate)
    count = self._divisions[0].divisor
    is_safe = all(x.is_safe for x in self._divisions)
    with ops.name_scope("divisor"):
      if count.size is not None:
        weight = self._build_size(builder)
        if (
          not count.factor
          or count.factor.key is self._interpreter.assumption.batch
        ):
          return weighting.ReadWeight(weight, is_safe)
      elif all(x.divisor.nonzero for x in self._divisions):
        assert count.nonzero
        return weighting.ReadWeight(
          builder.build_sum(count.nonzero, count), is_safe
        )
      else:
        weight = builder.build_sum(count.value, count)
      is_lost = self._find_lost_terms(weight, builder)
      if is_safe:
        weight = array_ops.where_v2(
          math_ops.equal(weight, 0), np.float64(_WEIGHT_OF_NO_ITEMS), weight
        )
      return weighting.ReadWeight(_invalidate(is_lost, weight), is_safe)

  def _build_size(self, builder: "_Builder") -> Tensor:
    """Returns a size, if all the sizes that were taken for equal are."""
    counts = {
      x.divisor.value: x.divisor for x in self._divisions if x.divisor.size
    }
    sizes = list(map(builder.build_size, counts.values()))
    if len(sizes) == 1:
      return sizes[0]
    factors = [x.size.factor for x in counts.values() if x.size]
    ratios = tf_compat.stack(sizes) / np.array(factors, np.float64)
    differ = math_ops.reduce_any(math_ops.not_equal(ratios, ratios[0]))
    # A trace of the same step with a static size takes the least one too.
    return _invalidate(differ, ratios[0] * min(factors))

  def _find_lost_terms(self, count: Tensor, builder: "_Builder") -> Tensor:
    """Tells whether a guard has changed a sum that is not 0.

    A detector divides the loss of all anchors by the number of positive ones.
    No weight gives a micro-batch without positives its share of that loss.
    """
    context = self._interpreter.context
    divisors = [x.divisor for x in self._divisions]
    thresholds = [
      x.threshold
      for x in context.guards.values()
      if context.find_factor(x.compared) == context.find_factor(divisors[0])
    ]
    floor = max([x.floor for x in divisors] + thresholds)
    is_lost = (count > 0) & (count < floor)
    if context.has_fallback:
      return count < floor if floor else math_ops.equal(count, 0)
    for division in self._divisions:
      for total in self._list_divided_sums(division):
        is_nonzero = math_ops.abs(builder.translate(total)) > 0
        is_lost |= math_ops.equal(count, 0) & math_ops.reduce_any(is_nonzero)
    return is_lost

  def _list_divided_sums(self, division: Division) -> List[Tensor]:
    """Returns the scalars of the loss that must be 0 if the count is."""
    divisor = division.node.inputs[-1].tensor
    if self._subgraph.find_tensor(division.node.inputs[-1]) is None:
      return []
    divisor = traversal.skip_identities(divisor)
    quotients = [
      op
      for x in traversal.walk([divisor], _list_copies, key=id)
      for op in x.consumers()
      if linear_rules.is_quotient(op.type)
      and op.inputs[-1] is x
      and not postprocessing.is_backward_op(op)
    ]
    sums = [x for op in quotients for x in _find_scalars_around(op)]
    place = tf_graphs.control_flow_context(divisor.op)
    found = [
      equivalents.find_copy(x) if split_traces.was_traced(x.op) else x
      for x in sums
      if tf_graphs.control_flow_context(x.op) is place and _is_differentiated(x)
    ]
    return [x for x in found if x is not None]


def _list_copies(tensor: Tensor) -> List[Tensor]:
  return [
    op.outputs[0] for op in tensor.consumers() if op.type in op_types.IDENTITY
  ]


def _find_scalars_around(quotient: Operation) -> List[Tensor]:
  """Returns a quotient's numerator, or the first scalars that it goes into."""

  def is_sum(x: Tensor) -> bool:
    is_inverse = x.op is quotient and x.shape.ndims == 0
    return x.shape.ndims == 0 and not is_inverse

  def list_results(x: Tensor) -> List[Tensor]:
    readers = [] if is_sum(x) else x.consumers()
    return [
      op.outputs[0]
      for op in readers
      if op.type in op_types.REDUCES_LOSS
      and not postprocessing.is_backward_op(op)
    ]

  numerator = quotient.inputs[0]
  if (
    len(quotient.inputs) == 2
    and is_sum(numerator)
    and _is_differentiated(numerator)
  ):
    return [numerator]
  return list(
    filter(is_sum, traversal.walk(quotient.outputs, list_results, key=id))
  )


def _is_differentiated(tensor: Tensor) -> bool:
  """Whether floats lead from a variable to a tensor, unlike to an accuracy."""

  def list_sources(x: Tensor) -> List[Tensor]:
    if x.op.type in op_types.READS_ONLY_SHAPE:
      return []
    return [
      y for y in x.op.inputs if not (y.dtype.is_integer or y.dtype.is_bool)
    ]

  return any(
    x.dtype == dtypes.resource or x.op.type in op_types.VARIABLE
    for x in traversal.walk([tensor], list_sources, key=id)
  )


def _invalidate(condition: Tensor, weight: Tensor) -> Tensor:
  return array_ops.where_v2(condition, np.float64(np.nan), weight)


class _Builder:
  """Finds the tensor of a value, or repeats the ops that compute it."""

  def __init__(
    self, subgraph: Subgraph, interpreter: Interpreter, translate: Translate
  ) -> None:
    self._subgraph, self._interpreter = subgraph, interpreter
    self.translate = translate
    self._tensors: Dict[Value, Tensor] = {}

  def build_sum(self, value: Value, count: Count) -> Tensor:
    """Returns a count as a float64 scalar. For a mean, returns its sum."""
    total = _to_scalar(self._build(value))
    assumption: steps.Assumption = self._interpreter.assumption
    size = assumption.static_size
    if any(factor.kind == terms.SIZE for factor, _ in count.powers):
      return total * _to_scalar(self._evaluate(assumption.batch.size))
    if size and constants.find_constant_count(count.powers, [size]):
      return total * size
    return total

  def build_size(self, count: Count) -> Tensor:
    """Returns a size as a float64 scalar, without lengths that are hidden."""
    size, fact = count.size, self._interpreter.context.fact(count.value)
    assert size
    tensor = self._subgraph.find_tensor(count.value)
    if tensor is not None and fact.items == (size,):
      return _to_scalar(self.translate(tensor))
    if tensor is not None and dims.product(fact.shape or ()) == size:
      return _to_scalar(
        array_ops.size(self.translate(tensor), out_type=dtypes.int64)
      )
    symbols = [
      x
      for x in size.symbols
      if x.batch or self._subgraph.find_tensor(x.value) is not None
    ]
    return _to_scalar(self._evaluate(size._replace(symbols=tuple(symbols))))

  def _build(self, value: Value) -> Tensor:
    for x in traversal.postorder([value], self._list_sources):
      if x not in self._tensors:
        self._tensors[x] = self._build_one(x)
    return self._tensors[value]

  def _list_sources(self, value: Value) -> List[Value]:
    if value in self._tensors or self._subgraph.find_tensor(value) is not None:
      return []
    node = value.node
    if node is None:
      if value not in self._interpreter.outer_values:
        raise _OutOfReach
      return [self._interpreter.outer_values[value]]
    if self._find_sizes(value) is not None:
      return []
    if node.type in op_types.FORWARDS_HANDLE and not node.frames:
      return node.inputs[:1]
    if node.bodies or not node.is_pure or node.type in op_types.V1_CONTROL_FLOW:
      raise _OutOfReach
    return node.inputs

  def _find_sizes(self, value: Value) -> Optional[Sequence[MaybeDim]]:
    """Returns the sizes that give a shape or a filled tensor, if they do."""
    node, fact = value.node, self._interpreter.context.fact(value)
    if node is None or node.type not in op_types.READS_ONLY_SHAPE:
      return None
    return fact.items if node.type in op_types.SHAPE_OPS else fact.shape

  def _build_one(self, value: Value) -> Tensor:
    tensor, node = self._subgraph.find_tensor(value), value.node
    if tensor is not None:
      return self.translate(tensor)
    sizes, sources = self._find_sizes(value), self._list_sources(value)
    if node is None or node.type in op_types.FORWARDS_HANDLE:
      return self._tensors[sources[0]]
    if sizes is not None:
      vector = ops.convert_to_tensor(
        list(map(self._evaluate, sizes)), dtypes.int32
      )
      if node.type in op_types.SHAPE_OPS:
        shape = [-1] * (value.tensor.shape.ndims or 0)
        return math_ops.cast(array_ops.reshape(vector, shape), value.dtype)
      fill = array_ops.ones if node.type == "OnesLike" else array_ops.zeros
      return fill(vector, value.dtype)
    op = tf_functions.create_op(
      node.type,
      [self._tensors[x] for x in sources],
      [x.dtype for x in node.outputs],
      node.type,
      {k: x for k, x in node.attrs.items() if not k.startswith("_")},
      "",
    )
    return op.outputs[node.outputs.index(value)]

  def _evaluate(self, size: MaybeDim) -> Tensor:
    if size is None:
      raise _OutOfReach
    result = ops.convert_to_tensor(size.factor, dtypes.int32)
    for symbol in size.symbols:
      result *= self._read_symbol(symbol)
    return result

  def _read_symbol(self, symbol: Symbol) -> Tensor:
    if self._find_sizes(symbol.value) is not None:
      raise _OutOfReach
    tensor = self._build(symbol.value)
    if symbol.is_item:
      item = array_ops.reshape(tensor, [-1])[symbol.index]
      return math_ops.cast(item, dtypes.int32)
    size = array_ops.shape(tensor)[symbol.index]
    if symbol.divisor is None:
      return size
    return size // math_ops.maximum(self._evaluate(symbol.divisor), 1)


def _to_scalar(tensor: Tensor) -> Tensor:
  return array_ops.reshape(math_ops.cast(tensor, dtypes.float64), [])
