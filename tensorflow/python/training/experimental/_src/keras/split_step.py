"""Runs a model's own step on a batch, one micro-batch at a time.

The step runs as written on the last micro-batch, which may be short. When it
asks its tape for the gradient, a loop runs it on all the others, with their
updates held back, and it is handed the sum. So whatever follows, such as
clipping, loss scaling and the update, happens once and is stock.
"""

import contextlib
from typing import (
  Callable,
  Dict,
  Iterator,
  List,
  Mapping,
  NamedTuple,
  Optional,
  Sequence,
  Tuple,
  TypeVar,
)

from tensorflow.python.eager import backprop
from tensorflow.python.framework import dtypes, ops
from tensorflow.python.ops import array_ops, math_ops
from tensorflow.python.util import nest

from ..analysis import reweighing
from ..compat import tf_tracing
from ..compat.type_aliases import Gradient, Nest, Scalar, Tensor
from ..graph import control_flow
from ..microbatching import batches, joined_sums, randomness
from . import compat, hooks, moving_statistics, patches, step_analysis

T = TypeVar("T")


class Options(NamedTuple):
  size: int
  batch_norm: str


def run(
  model: compat.Model,
  step: Callable[[Nest], object],
  data: Nest,
  options: Options,
  differentiate: compat.Stock,
) -> object:
  """What `step(data)` would return, with the same effects.

  Args:
    model: The owner of `step`.
    step: Its `train_step` or `test_step`.
    data: The batch.
    options: How to split it.
    differentiate: Maps `GradientTape.gradient` and its arguments to gradients.
  """
  flat = nest.flatten(data)

  def step_on(tensors: Sequence[Tensor]) -> object:
    given = iter(tensors)
    filled = [None if x is None else next(given) for x in flat]
    return step(nest.pack_sequence_as(data, filled))

  batch = batches.Batch([x for x in flat if x is not None], options.size)
  return _Split(model, step_on, batch, options, differentiate).run()


class _Sums(NamedTuple):
  gradients: List[joined_sums.Sum]
  statistics: List[Tensor]
  logs: Dict[str, Tensor]


class _Split:
  """One batch."""

  def __init__(
    self,
    model: compat.Model,
    step: step_analysis.Step,
    batch: batches.Batch,
    options: Options,
    differentiate: compat.Stock,
  ) -> None:
    self.differentiate = differentiate
    self.static_size = batch.size if isinstance(batch.size, int) else None
    self._model, self._step, self._batch = model, step, batch
    self._size = options.size
    larger = math_ops.maximum if self.static_size is None else max
    self._others = larger(batch.count - 1, 0)
    start = self._others * options.size
    self._last = batch.cut(start, batch.size - start)
    self.plan = step_analysis.StepAnalysis(
      model, step, self._last, options.batch_norm
    )
    # An empty batch, as a replica may get, is one micro-batch.
    total = math_ops.cast(larger(batch.size, 1), dtypes.float64)
    self._share = options.size / total
    self._last_share = (total - math_ops.cast(start, dtypes.float64)) / total
    self._counts = self._count()
    self._logs: Dict[str, Tensor] = {}

  def run(self) -> object:
    whole = reweighing.Whole(self._last_share, self._counts)
    last = _MicroBatch(self, whole, self._add_others)
    if not self.plan.trains:
      self._add_others(last, [])
    logs = self._run(last, self._last)
    if not isinstance(logs, Mapping):
      return logs
    own = last.logged(logs)
    return {
      name: math_ops.cast(own[name] + self._logs[name], value.dtype)
      if name in own
      else value
      for name, value in logs.items()
    }

  def _run(self, listener: "_MicroBatch", part: Sequence[Tensor]) -> object:
    with hooks.listening(self._model, listener):
      return self._step(part)

  def _loop(self, body: Callable[[Sequence[Tensor], Tensor, T], T], x: T) -> T:
    if self.static_size is not None and not self._others:
      return x
    return control_flow.fori_loop(
      self._others,
      lambda i, x: body(self._batch.cut(i * self._size, self._size), i, x),
      x,
    )

  def _count(self) -> List[Tensor]:
    count = self.plan.counter()
    if count is None:
      return []

    def add(
      part: Sequence[Tensor], _: Tensor, sums: List[Tensor]
    ) -> List[Tensor]:
      return list(map(math_ops.add, sums, count(part, self._share)))

    return self._loop(add, count(self._last, self._last_share))

  def _add_others(
    self, last: "_MicroBatch", gradients: Sequence[Gradient]
  ) -> List[Gradient]:
    """Runs the other micro-batches, and returns the sums with `gradients`."""
    whole = reweighing.Whole(self._share, self._counts)

    def add(part: Sequence[Tensor], index: Tensor, sums: _Sums) -> _Sums:
      own = _MicroBatch(self, whole)
      logs = own.logged(self._run(own, part))
      # With a global seed, each graph numbers its random ops from 0.
      randomness.reseed(ops.get_default_graph().get_operations())
      moments = map(moving_statistics.as_sums, own.moments)
      if len(own.gradients) != len(gradients):
        raise reweighing.differs_error("other variables have a gradient")
      return _Sums(
        [
          joined_sums.add(total, term, index)
          for total, term in zip(sums.gradients, own.gradients)
        ],
        list(map(math_ops.add, sums.statistics, moments)),
        {name: sums.logs[name] + logs[name] for name in logs},
      )

    sums = self._loop(
      add,
      _Sums(
        [joined_sums.begin(g, self._others) for g in gradients],
        [moving_statistics.as_sums(moments) for moments in last.moments],
        {
          name: array_ops.zeros(shape, dtypes.float64)
          for name, shape in self.plan.log_shapes.items()
        },
      ),
    )
    moving_statistics.move(last.moments, sums.statistics)
    self._logs = sums.logs
    return [
      joined_sums.end(total, first, self._others)
      for total, first in zip(sums.gradients, gradients)
    ]


class _MicroBatch:
  """Listens to the step as it runs on one micro-batch.

  Attributes:
    gradients: Its share of each gradient by a variable, without the Nones.
    moments: One for each call of a batch norm layer.
  """

  def __init__(
    self,
    split: _Split,
    whole: reweighing.Whole,
    complete: Optional[Callable[..., List[Gradient]]] = None,
  ) -> None:
    self._split, self._whole, self._complete = split, whole, complete
    self._graph = ops.get_default_graph()
    self._rewrites = iter(split.plan.rewrites)
    self._masks = iter(split.plan.masks)
    self._means = iter(split.plan.means)
    self.holds_update = complete is None
    self.gradients: List[Gradient] = []
    self.moments: List[hooks.Moments] = []

  def logged(self, logs: object) -> Dict[str, Tensor]:
    """Its share of each log that is no metric's."""
    shares = {}
    for name, rewrite in self._split.plan.logs.items():
      value = reweighing.apply(rewrite, logs[name], self._whole)  # type: ignore[index]
      shares[name] = math_ops.cast(value, dtypes.float64) * self._whole.share
    return shares

  def is_here(self) -> bool:
    return ops.get_default_graph() is self._graph

  def on_mean(
    self, values: Tensor, weight: Optional[Scalar], is_static_size: bool
  ) -> Tuple[Tensor, Optional[Scalar]]:
    plan, whole = _next(self._means), self._whole
    if is_static_size:
      weight = self._split.static_size
    if weight is None and not plan.is_pooled:
      return values, None
    wide = math_ops.cast(1 if weight is None else weight, dtypes.float64)
    if plan.weight is not None:
      given = ops.convert_to_tensor(weight)
      wide = math_ops.cast(plan.weight(given, whole), dtypes.float64)
    if plan.is_pooled:
      wide *= whole.share
    return reweighing.apply(plan.values, values, whole), wide

  def on_loss(self, loss: Tensor, is_total: bool = False) -> Tensor:
    return reweighing.apply(_next(self._rewrites), loss, self._whole)

  def on_mask(self, mask: Tensor) -> Tensor:
    size = math_ops.cast(array_ops.size(mask), dtypes.float64)
    valid = self._whole.counts[_next(self._masks)]
    return math_ops.div_no_nan(size, valid * self._whole.share)

  def on_batch_norm(self, moments: hooks.Moments, x: Tensor, y: Tensor) -> None:
    self.moments.append(moments)

  def on_update(self, arguments: List[object]) -> None:
    """The last micro-batch makes the update."""

  def on_gradient(
    self,
    stock: compat.Stock,
    tape: backprop.GradientTape,
    target: Tensor,
    sources: object,
    output_gradients: Optional[Tensor] = None,
    *args: object,
    **kwargs: object,
  ) -> object:
    if not self.is_here():
      return stock(tape, target, sources, output_gradients, *args, **kwargs)
    # The loss is weighed, and not its gradient, so that a float16 backward pass
    # holds the same numbers as the whole batch's.
    with contextlib.nullcontext() if tf_tracing.is_recording(tape) else tape:
      target = nest.map_structure(self._weighed, target)
    flat = nest.flatten(sources)
    if not any(map(compat.is_variable, flat)):
      with patches.directed_to(None):
        return stock(tape, target, sources, output_gradients, *args, **kwargs)
    found = self._split.differentiate(
      stock, tape, target, flat, output_gradients, *args, **kwargs
    )
    summed = [
      i
      for i, g in enumerate(found)
      if g is not None and compat.is_variable(flat[i])
    ]
    self.gradients = [found[i] for i in summed]
    if self._complete is not None:
      for i, total in zip(summed, self._complete(self, self.gradients)):
        found[i] = total
    return nest.pack_sequence_as(sources, found)

  def _weighed(self, loss: Tensor) -> Tensor:
    return self.on_loss(loss) * math_ops.cast(self._whole.share, loss.dtype)


def _next(planned: Iterator[T]) -> T:
  for item in planned:
    return item
  raise reweighing.differs_error("it computes more losses or metrics")
