"""Builds one loop of a plan: a scan over micro-batches with accumulators."""

from typing import Any, Dict, List, NamedTuple, Optional, Sequence, Set, Tuple

import numpy as np
from tensorflow.python.framework import constant_op, dtypes, tensor_shape
from tensorflow.python.ops import array_ops, math_ops

from ..analysis import dims, facts
from ..analysis.program import Value
from ..analysis.steps import Form, Step
from ..compat import tf_graphs
from ..compat.type_aliases import (
  IndexedSlices,
  MaybeOp,
  Operation,
  Tensor,
  TensorShape,
)
from ..gradients import gradient_ops
from ..graph import control_deps, split_traces
from . import (
  accumulators,
  copying,
  micro_batch,
  planning,
  replay,
  scan,
  slicing,
)
from .copying import Size

# How to combine two parts, and what to start from, given the dtype.
_COMBINATIONS: Dict[str, Tuple[Any, Any]] = {
  facts.SUM: (math_ops.add, lambda _: 0),
  facts.MAX: (math_ops.maximum, lambda x: -np.inf if x.is_floating else x.min),
  facts.MIN: (math_ops.minimum, lambda x: np.inf if x.is_floating else x.max),
  facts.ALL: (math_ops.logical_and, lambda _: True),
  facts.ANY: (math_ops.logical_or, lambda _: False),
}


class Shared(NamedTuple):
  """What all the loops of one step have in common.

  Attributes:
    plan: The plan.
    whole: The scope of the whole batch, which gets the loops' results.
    micro_size: The largest number of examples in a micro-batch.
    stream: The source of random numbers, if any step draws some.
    rewrites: The changes to make to the copies of backward passes.
  """

  plan: planning.Plan
  whole: copying.Scope
  micro_size: Size
  stream: Optional[replay.RandomStream]
  rewrites: Sequence[split_traces.Rewrite]


def build_loop(
  shared: Shared, loop: planning.Loop, after: Sequence[MaybeOp]
) -> Tensor:
  """Builds a loop that starts after `after`; returns a tensor for its end."""
  return _LoopBuilder(shared, loop).build(after)


class _LoopBuilder:
  """Builds one loop.

  Where micro-batches must have one static size, as under XLA, the last one is
  built a second time, outside the loop. It runs first, and the loop adds to it.
  """

  def __init__(self, shared: Shared, loop: planning.Loop) -> None:
    self._shared, self._loop = shared, loop
    self._facts = shared.plan.flow.facts
    self._total = shared.whole.totals[loop.batch]
    self._is_compiled = tf_graphs.in_xla_function()
    # The indices of a sparse gradient go along with its values.
    self._results = [x for x in loop.results if not self._is_sparse_indices(x)]
    self._from_float16: Set[Value] = set()

  def build(self, after: Sequence[MaybeOp]) -> Tensor:
    total, size = self._total, self._shared.micro_size
    # An empty batch counts as one micro-batch, which gives results their
    # shapes.
    count: Any = copying.at_least_one((total + size - 1) // size)
    is_even = (
      isinstance(total, int) and isinstance(size, int) and total == count * size
    )
    needs_static_size = self._is_compiled or any(
      x.needs_static_shapes for x in self._shared.rewrites
    )
    last: Sequence[Any] = [None] * len(self._results)
    last_size: Size = 0
    is_peeled = needs_static_size and not (
      is_even and self._has_static_results()
    )
    if is_peeled:
      count -= 1
      last_size = total - count * size
      with control_deps.wait_for(after):
        last, effects = self._compute_terms(count, last_size, is_peeled=True)
      after = [*effects, *(gradient_ops.values(x) for x in last)]

    def compute_terms(index: Tensor) -> Tuple[List[Any], List[MaybeOp]]:
      is_full = is_even or is_peeled
      own_size = (
        size if is_full else math_ops.minimum(size, total - index * size)
      )
      return self._compute_terms(index, own_size, is_peeled=False)

    each = [
      self._make_accumulator(value, term, count, last_size)
      for value, term in zip(self._results, last)
    ]
    # XLA needs to see that the count is a constant, and orders effects itself.
    bound = (
      count if self._is_compiled else control_deps.identity_after(after, count)
    )
    totals, finished = scan.scan(
      bound, compute_terms, (each, accumulators.SideEffects())
    )
    for value, result, term in zip(self._results, totals, last):
      self._store(value, result, term, count)
    ends = [finished, *map(gradient_ops.values, totals), *after]
    return control_deps.identity_after(ends)

  def _compute_terms(
    self, index: Size, size: Size, is_peeled: bool
  ) -> Tuple[List[Any], List[MaybeOp]]:
    """Returns one micro-batch's term of each result, and its effects."""
    shared, loop = self._shared, self._loop
    span = slicing.Span(index * shared.micro_size, size, self._total)
    scope = micro_batch.MicroBatch(
      shared.whole, loop.batch, span, index, shared.stream
    )
    rewriter = _Rewriter(
      shared, loop, scope, is_peeled and not isinstance(size, int)
    )
    for step in loop.steps:
      rewriter.advance_to(step)
      if step in shared.plan.summed:
        scope.run_on_parts(step, shared.plan.summed[step])
      else:
        scope.run(step)
    scope.finish()
    rewriter.advance_to(None)
    terms = [self._make_term(scope, x) for x in self._results]
    return terms, [scope.operations.get(x.node) for x in loop.effects]

  def _make_term(self, scope: micro_batch.MicroBatch, value: Value) -> Any:
    tensor, layout = scope.tensors[value], self._facts[value].layout
    if layout is not None:
      tensor.set_shape([None] * len(self._facts[value].shape or ()))
      return slicing.to_rows(tensor, layout, scope.count_examples(layout.batch))
    if self._find_combination(value) == facts.SPARSE_SUM:
      indices = self._shared.plan.flow.producers[value].outputs[1]
      return IndexedSlices(tensor, scope.tensors[indices])
    if gradient_ops.was_float16(tensor):
      self._from_float16.add(value)
    return tensor

  # Accumulators.

  def _find_combination(self, value: Value) -> Optional[str]:
    plan = self._shared.plan
    if plan.flow.producers[value].form is Form.SYMBOL:
      return facts.MAX  # A micro-batch with no rows may read 0.
    return plan.parts[value].partial if value in plan.parts else None

  def _is_sparse_indices(self, value: Value) -> bool:
    is_sparse = self._find_combination(value) == facts.SPARSE_SUM
    return is_sparse and value.dtype.is_integer

  def _find_static_shape(self, value: Value) -> TensorShape:
    shape = self._facts[value].shape
    if shape is None:
      return tensor_shape.unknown_shape()
    return TensorShape(list(map(dims.as_int, shape)))

  def _has_static_results(self) -> bool:
    return not self._is_compiled or all(
      self._find_static_shape(x).is_fully_defined()
      and (self._facts[x].layout or x in self._shared.plan.parts)
      for x in self._results
    )

  def _make_accumulator(
    self, value: Value, last: Any, count: Size, last_size: Size
  ) -> accumulators.Accumulator:
    combination = self._find_combination(value)
    shape, dtype = self._find_static_shape(value), value.dtype.base_dtype
    if self._facts[value].layout is not None:
      return self._make_concat(value, last, count, last_size)
    if combination == facts.SPARSE_SUM:
      indices = self._shared.plan.flow.producers[value].outputs[1]
      return accumulators.MergedSparseSum(shape, dtype, indices.dtype)
    if combination == facts.SUM and dtype.is_floating:
      if last is not None:
        return accumulators.Sum(gradient_ops.upcast(last))
      if shape.is_fully_defined():
        return accumulators.DenseSum(shape, dtype)
      dtype = gradient_ops.accumulation_dtype(dtype)
    combine, make_start = _COMBINATIONS.get(combination or "", (None, None))
    if last is None:
      number = (
        make_start(dtype) if make_start else np.zeros([], dtype.as_numpy_dtype)
      )
      start = constant_op.constant(
        b"" if dtype == dtypes.string else number, dtype
      )
      last = array_ops.placeholder_with_default(start, None)
    return accumulators.Reduce(last, combine or (lambda _, term: term))

  def _make_concat(
    self, value: Value, last: Optional[Tensor], count: Size, last_size: Size
  ) -> accumulators.Accumulator:
    layout, size = self._facts[value].layout, self._shared.micro_size
    assert layout
    shape: List[Any] = self._find_static_shape(value).as_list()
    is_folded = layout.outer != dims.ONE
    shape[layout.axis : layout.axis + 1] = [
      dims.as_int(layout.outer)
    ] * is_folded
    if not self._is_compiled:
      return accumulators.Concat(TensorShape([None, *shape]), value.dtype)
    per_example: Any = dims.as_int(layout.inner)
    if last is not None:
      per_example = copying.read_size(last, 0) // copying.at_least_one(
        last_size
      )
      shape = [copying.read_size(last, a) for a in range(1, len(shape) + 1)]
    # XLA compiles the body even if it never runs, and so needs one list item.
    return accumulators.FixedSizeConcat(
      [per_example * size, *shape], value.dtype, copying.at_least_one(count)
    )

  def _store(self, value: Value, result: Any, last: Any, count: Size) -> None:
    """Hands the whole batch's value to the steps after the loop."""
    whole, fact = self._shared.whole, self._facts[value]
    if fact.layout is not None:
      if last is not None:
        if self._is_compiled:
          result = result[
            : copying.read_size(result, 0) * math_ops.minimum(count, 1)
          ]
        result = _join_rows(result, last, self._is_compiled)
      result = slicing.from_rows(result, fact.layout)
    elif self._find_combination(value) == facts.SPARSE_SUM:
      result = result if last is None else gradient_ops.add(result, last)
      indices = self._shared.plan.flow.producers[value].outputs[1]
      whole.tensors[indices], whole.tensors[value] = (
        result.indices,
        result.values,
      )
      return
    elif value not in self._shared.plan.parts and last is not None:
      result = last  # XLA knows a size as a constant only if it is from there.
    result = math_ops.cast(result, value.dtype.base_dtype)
    if value in self._from_float16 and value in self._shared.plan.parts:
      result = _overflow_like_float16(result)
    result.set_shape(self._find_static_shape(value))
    whole.tensors[value] = result


def _join_rows(rows: Tensor, last: Tensor, is_compiled: bool) -> Tensor:
  if (
    not is_compiled
  ):  # After no iteration, the list knows no shape for its rows.
    shape = array_ops.concat(
      [array_ops.shape(rows)[:1], array_ops.shape(last)[1:]], 0
    )
    rows = array_ops.reshape(rows, shape)
  joined = array_ops.concat([rows, last], 0)
  joined.set_shape([None, *last.shape.as_list()[1:]])
  return joined


def _overflow_like_float16(total: Tensor) -> Tensor:
  """Lets the loss scale see the overflow that one backward pass would have."""
  fits = math_ops.is_finite(math_ops.cast(total, dtypes.float16))
  return array_ops.where_v2(fits, total, math_ops.cast(np.inf, total.dtype))


class _Rewriter:
  """Makes the rewrites, such as recomputation, to one micro-batch's copies.

  It is the `split_traces.Copies` of those rewrites.
  """

  def __init__(
    self,
    shared: Shared,
    loop: planning.Loop,
    scope: micro_batch.MicroBatch,
    is_ragged: bool,
  ) -> None:
    self.is_ragged = is_ragged
    self._scope = scope
    positions = [x.node.position for x in loop.steps if x.is_activation]
    self._waiting = [
      x
      for x in shared.rewrites
      if any(
        tf_graphs.op_id(x.start) < i < tf_graphs.op_id(x.end) for i in positions
      )
    ]
    self._backward_pass: Any = None
    self._steps: List[Step] = []
    self._positions: Dict[Operation, int] = {}

  def advance_to(self, step: Optional[Step]) -> None:
    """Begins or ends a rewrite, if `step` is the first after its marker."""
    position = np.inf if step is None else step.node.position
    if self._backward_pass and position > tf_graphs.op_id(self._waiting[0].end):
      gradients = self._list_outputs()
      self._backward_pass.finish(gradients, self._waiting.pop(0).variables)
      self._backward_pass = None
    if self._waiting and not self._backward_pass:
      if position > tf_graphs.op_id(self._waiting[0].start):
        self._backward_pass = self._waiting[0].begin(self._list_outputs(), self)
    if step is not None and self._waiting:
      self._steps.append(step)

  def _list_outputs(self) -> List[Tensor]:
    """Returns the activations that were built since the last call."""
    outputs = []
    for step in self._steps:
      tensors = [self._scope.tensors[x] for x in step.outputs]
      # A loop hands an eager variable's handle back as it has got it.
      tensors = list(filter(tf_graphs.is_symbolic, tensors))
      self._positions.update((x.op, step.node.position) for x in tensors)
      if (
        step.is_activation
        and not step.node.is_inside
        or step.node.type == "Exit"
      ):
        outputs += tensors
    self._steps = []
    return outputs

  def find_copy(self, tensor: Tensor) -> Optional[Tensor]:
    copies = self._scope.tensors.items()
    return next(
      (copy for value, copy in copies if value.tensor is tensor), None
    )

  def find_position(self, op: Operation) -> Optional[int]:
    return self._positions.get(op)
