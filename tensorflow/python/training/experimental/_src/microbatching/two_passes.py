"""Gradients of a loss that couples examples (Gao et al., arXiv:2101.06983).

The first pass encodes each micro-batch and keeps only the outputs. The loss is
differentiated by these. The second pass encodes each micro-batch again, and
pushes its rows of that gradient back through the model.
"""

from typing import Any, Callable, Dict, List, Optional, Sequence, Tuple

from tensorflow.python.framework import constant_op, dtypes, ops
from tensorflow.python.ops import (
  array_ops,
  control_flow_ops,
  gradients_impl,
  math_ops,
)
from tensorflow.python.training import optimizer as optimizer_lib
from tensorflow.python.util import nest

from ..compat import tf_graphs
from ..compat.type_aliases import (
  Gradient,
  GradsAndVars,
  MaybeOp,
  Nest,
  Tensor,
  TensorShape,
  Variable,
  VarList,
)
from ..gradients import barriers, dead_branches, gradient_ops, gradient_pairs
from ..graph import control_deps, traversal, variable_access
from ..optimizers import nesting, scaling
from . import (
  batches,
  calls,
  encoders,
  per_example,
  randomness,
  scan,
  variable_snapshot,
)

Slopes = List[Optional[Tensor]]  # The loss's gradient by each output.


class TwoPasses:
  """Builds the passes over one batch; see `two_pass_gradients`."""

  def __init__(
    self,
    encode_fn: Callable[..., Nest],
    batch: batches.Batch,
    optimizer: Optional[optimizer_lib.Optimizer],
  ) -> None:
    self._encode_fn = encode_fn
    self._batch = batch
    self._optimizer = optimizer
    # An empty batch is encoded too, which gives the outputs their shapes.
    self._count = math_ops.maximum(batch.count, 1)
    self._key = randomness.new_key()
    self._calls = calls.Calls(
      "encode_fn", batch, lambda part, _: (self._encode(part), [])
    )
    self._first = first = self._calls.first
    encoders.check(first, batch)
    self._records = any(
      map(randomness.is_recorded, traversal.ops_created_since(first.start))
    )
    self._used = variable_access.handles_needed_by(first.outputs())
    written = variable_access.handles_written_since(first.start)
    # In a Session, the second pass can leave out writes that it does not need.
    self._rewinds = self._calls.in_function or not set(
      map(id, written)
    ).isdisjoint(map(id, self._used))
    self._written = written if self._rewinds else []

  def gradients(
    self, loss_fn: Callable[..., Tensor], var_list: VarList
  ) -> Tuple[Tensor, GradsAndVars]:
    saved = variable_snapshot.save(self._written)
    outputs, record = self._first_pass(saved)
    start = control_flow_ops.no_op()
    loss = _checked(loss_fn(nest.pack_sequence_as(self._first.result, outputs)))
    encoders.check_unwritten(self._used, start)
    with self._calls.rehearsing():
      sources = calls.trained(var_list, self._first.outputs())
    sources += calls.trained(var_list, [loss])
    sources = list({id(variable): variable for variable in sources}.values())
    slopes, direct = self._differentiate(loss, outputs, sources)

    like = self._rehearse(slopes, sources)
    divisor = (
      1 if self._optimizer is None else tf_graphs.estimator_loss_divisor()
    )
    found = [
      gradient_ops.values(g) for g in (*slopes, *direct) if g is not None
    ]
    sums: Dict[int, Gradient] = {}
    checked: MaybeOp = loss
    if like:  # Else only variables of `loss_fn` are trained.
      with control_deps.wait_for([loss, *found]):
        rewound = variable_snapshot.restore(self._written, saved)
      sums, checked = self._second_pass(
        outputs, record, slopes, like, [loss, *found, *rewound]
      )

    def total(own: Optional[Gradient], variable: Variable) -> Any:
      if divisor > 1:  # As the optimizer has divided the other part.
        own = gradient_ops.map_values(lambda x: x / divisor, own)
      parts = [g for g in (own, sums.get(id(variable))) if g is not None]
      if not parts:
        return None
      result = gradient_ops.add(*parts) if parts[1:] else parts[0]
      if own is not None:
        result = gradient_ops.merge_duplicate_rows(result)
      if self._optimizer is None or not nesting.scales_loss(self._optimizer):
        result = gradient_ops.cast(result, variable.dtype)
      return gradient_ops.map_values(
        lambda x: control_deps.identity_after([checked], x), result
      )

    pairs = gradient_pairs.convert_pairs(
      zip(map(total, direct, sources), sources)
    )
    return loss, calls.as_given(pairs, var_list)

  def _encode(self, part: Nest) -> Nest:
    return per_example.tensors(
      self._encode_fn(part), "What `encode_fn` returns"
    )

  def _first_pass(
    self, after: Sequence[MaybeOp]
  ) -> Tuple[List[Tensor], Optional[Tensor]]:
    """The whole batch's outputs, and each micro-batch's `Draws.record`."""

    def terms(index: Tensor) -> scan.Terms:
      draws = randomness.Draws(self._key, index)

      def build(part: Nest, _: Tensor) -> Tuple[Nest, GradsAndVars]:
        with draws.building():
          return self._encode(part), []

      copy = self._calls.again(index, build)
      start, end = self._batch.bounds(index)
      sized = per_example.check(copy.outputs(), end - start)
      return scan.Terms(
        joined=copy.outputs() + ([draws.record()] if self._records else []),
        effects=[*copy.updates(), sized],
      )

    joined = [(x.dtype.base_dtype, x.shape) for x in self._first.outputs()]
    joined += [(dtypes.string, TensorShape([1, None]))] * self._records
    done = scan.run(
      control_deps.identity_after(after, self._count), terms, joined=joined
    )
    self._calls.check_replaced(done.joined)
    outputs = list(done.joined)
    record = outputs.pop() if self._records else None
    with control_deps.wait_for(done.effects):
      outputs = list(map(_detached, outputs))
    if isinstance(self._batch.size, int):
      for x in outputs:
        x.set_shape([self._batch.size, *x.shape.as_list()[1:]])
    return outputs, record

  def _differentiate(
    self, loss: Tensor, outputs: Sequence[Tensor], sources: Sequence[Variable]
  ) -> Tuple[Slopes, List[Optional[Gradient]]]:
    """The loss's gradients by the outputs, and directly by the variables."""
    # Not by the optimizer, whose work on a gradient must be done only once.
    policy = nesting.loss_scale_of(self._optimizer)
    target, factor = (
      (loss, None) if policy is None else scaling.scale(loss, policy())
    )
    floats = [x for x in outputs if x.dtype.is_floating]
    found = gradients_impl.gradients(target, [*floats, *sources])
    if factor is not None:
      found = [scaling.unscale(g, factor) for g in found]
    by_output = dict(zip(map(id, floats), found))
    slopes = [by_output.get(id(x)) for x in outputs]
    return (
      [
        None if g is None else _detached(ops.convert_to_tensor(g))
        for g in slopes
      ],
      found[len(floats) :],
    )

  def _pushed(
    self, outputs: Sequence[Tensor], slopes: Slopes, sources: Sequence[Variable]
  ) -> GradsAndVars:
    """The gradients that `slopes` by the outputs give the variables."""
    products = [
      math_ops.reduce_sum(math_ops.cast(x, g.dtype) * g)
      for x, g in zip(outputs, slopes)
      if g is not None
    ]
    if not products or not sources:
      return []
    stand_in = math_ops.add_n(
      [math_ops.cast(x, products[0].dtype) for x in products]
    )
    return calls.differentiate(stand_in, sources, self._optimizer)

  def _rehearse(
    self, slopes: Slopes, sources: Sequence[Variable]
  ) -> GradsAndVars:
    """Which of `sources` get a gradient from the second pass, and its kind."""
    with self._calls.rehearsing():
      ones = [
        None if g is None else constant_op.constant(1, g.dtype) for g in slopes
      ]
      pairs = self._pushed(self._first.outputs(), ones, sources)
    return [(g, v) for g, v in pairs if g is not None]

  def _second_pass(
    self,
    outputs: Sequence[Tensor],
    record: Optional[Tensor],
    slopes: Slopes,
    like: GradsAndVars,
    after: Sequence[MaybeOp],
  ) -> Tuple[Dict[int, Gradient], MaybeOp]:
    """The sums by the id of their variable, and the check of both passes."""
    sources = [variable for _, variable in like]

    def terms(index: Tensor) -> scan.Terms:
      start, end = self._batch.bounds(index)
      rows = [None if g is None else g[start:end] for g in slopes]
      earlier = None if record is None else record[index]
      draws = randomness.Draws(self._key, index, earlier)

      def build(part: Nest, _: Tensor) -> Tuple[Nest, GradsAndVars]:
        with draws.building():
          result = self._encode(part)
        return result, self._pushed(nest.flatten(result), rows, sources)

      copy = self._calls.again(index, build)
      differences = [
        encoders.differs(x, whole[start:end])
        for x, whole, g in zip(copy.outputs(), outputs, slopes)
        if g is not None
      ]
      present = gradient_pairs.drop_missing(copy.pairs)
      return scan.Terms(
        summed=[
          math_ops.add_n(differences),
          *(dead_branches.drop_dead_branch_rows(g) for g, _ in present),
        ],
        effects=copy.updates() if self._rewinds else [],
      )

    summed = [(constant_op.constant(0.0), TensorShape([]))]
    summed += [(g, v.shape) for g, v in gradient_pairs.drop_missing(like)]
    done = scan.run(
      control_deps.identity_after(after, self._count), terms, summed
    )
    differences, *sums = done.summed
    with control_deps.wait_for(done.effects):
      checked = encoders.check_same(gradient_ops.values(differences))
    return dict(zip(map(id, sources), sums)), checked


def _checked(loss: object) -> Tensor:
  if not isinstance(loss, Tensor) or not (
    loss.dtype.is_floating and loss.shape.is_compatible_with([])
  ):
    raise ValueError(
      f"`loss_fn` must return the whole batch's loss, a scalar, got {loss!r}."
    )
  return loss


def _detached(x: Tensor) -> Tensor:
  """`x`, cut off from its makers, and in float32 or wider if it is floating.

  A gradient by a float16 output would underflow.
  """
  if not (x.dtype.is_floating or x.dtype.is_complex):
    return array_ops.identity(x)
  return barriers.detach(gradient_ops.upcast(x))
