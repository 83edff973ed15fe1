"""Runs a Keras model's own step on a batch, one micro-batch at a time.

The step runs as written on the last micro-batch, which may be short. When it
asks its tape for the gradient, a loop runs the step on all the other
micro-batches, without their updates, and the tape returns the sum. So whatever
follows, such as clipping, loss scaling and the update, happens once and is
Keras's own code.

A micro-batch's "share" is its fraction of the batch's examples. Each loss is
rewritten as `step_analysis` has planned, and multiplied by that share.
"""

import contextlib
from typing import (
  Any,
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
from ..compat import tf_graphs, tf_tracing
from ..compat.type_aliases import Gradient, Graph, Nest, Scalar, Tensor
from ..microbatching import accumulators, batches, scan
from . import compat, hooks, moving_statistics, patches, step_analysis

T = TypeVar("T")


class Options(NamedTuple):
  """The arguments of `enable_microbatching` with the same names."""

  micro_batch_size: int
  batch_norm: str


def run(
  model: compat.Model,
  step: Callable[[Nest], object],
  data: Nest,
  options: Options,
  differentiate: compat.OriginalFn,
) -> object:
  """Returns what `step(data)` would return, and has the same effects.

  Args:
    model: The owner of `step`.
    step: Its `train_step` or `test_step`.
    data: The batch.
    options: How to split it.
    differentiate: Maps `GradientTape.gradient` and its arguments to gradients.
  """
  flat_data = nest.flatten(data)

  def step_on_tensors(tensors: Sequence[Tensor]) -> object:
    remaining = iter(tensors)
    with_nones = [None if x is None else next(remaining) for x in flat_data]
    return step(nest.pack_sequence_as(data, with_nones))

  batch = batches.Batch(
    [x for x in flat_data if x is not None], options.micro_batch_size
  )
  return _SplitStep(model, step_on_tensors, batch, options, differentiate).run()


class _SplitStep:
  """Builds the step for one whole batch.

  Attributes:
    analysis: The results of the step's dry run.
    differentiate: See `run`.
    static_batch_size: The number of examples, if it is known statically.
  """

  def __init__(
    self,
    model: compat.Model,
    step: step_analysis.Step,
    batch: batches.Batch,
    options: Options,
    differentiate: compat.OriginalFn,
  ) -> None:
    self.differentiate = differentiate
    self.static_batch_size = batch.size if isinstance(batch.size, int) else None
    self._model, self._step, self._batch = model, step, batch
    self._micro_size = options.micro_batch_size
    # Python's `max` keeps a static number static.
    maximum = math_ops.maximum if self.static_batch_size is None else max
    self._num_in_loop = maximum(batch.num_micro_batches - 1, 0)
    last_start = self._num_in_loop * self._micro_size
    self._last_inputs = batch.slice_tensors(last_start, batch.size - last_start)
    self.analysis = step_analysis.StepAnalysis(
      model, step, self._last_inputs, options.batch_norm
    )
    # An empty batch, as a replica may get, counts as one micro-batch.
    size = math_ops.cast(maximum(batch.size, 1), dtypes.float64)
    self._loop_share = self._micro_size / size
    self._last_share = (size - math_ops.cast(last_start, dtypes.float64)) / size
    self._counts = self._compute_counts()
    self._loop_logs: Dict[str, Tensor] = {}

  def run(self) -> object:
    """Builds the step, and returns the whole batch's logs."""
    whole = reweighing.Whole(self._last_share, self._counts)
    last = _MicroBatch(self, whole, add_others=self._run_loop)
    if not self.analysis.trains:  # No gradient will start the loop.
      self._run_loop(last)
    logs = self._run_step(last, self._last_inputs)
    if not isinstance(logs, Mapping):
      return logs
    batch_logs = dict(logs)
    for name, last_log in last.weigh_logs(logs).items():
      total = last_log + self._loop_logs[name]
      batch_logs[name] = math_ops.cast(total, logs[name].dtype)
    return batch_logs

  def _run_step(self, listener: "_MicroBatch", inputs: Sequence[Tensor]) -> Any:
    with hooks.intercept_step(self._model, listener):
      return self._step(inputs)

  def _scan(self, body: Callable[[List[Tensor]], object], sums: object) -> Any:
    """Adds `body(inputs)` to `sums`, for each micro-batch but the last."""
    size = self._micro_size
    return scan.scan(
      self._num_in_loop,
      lambda index: body(self._batch.slice_tensors(index * size, size)),
      sums,
      skip_if_empty=True,
    )

  def _compute_counts(self) -> List[Tensor]:
    """Returns the whole batch's divisors, such as its number of tokens."""
    count_fn = self.analysis.make_count_fn()
    if count_fn is None:
      return []
    last_counts = count_fn(self._last_inputs, self._last_share)
    return self._scan(
      lambda inputs: count_fn(inputs, self._loop_share),
      list(map(accumulators.Sum, last_counts)),
    )

  def _run_loop(self, last: "_MicroBatch") -> List[Gradient]:
    """Runs the other micro-batches, and returns the whole batch's gradients."""
    whole = reweighing.Whole(self._loop_share, self._counts)

    def compute_terms(inputs: Sequence[Tensor]) -> Tuple[object, ...]:
      micro_batch = _MicroBatch(self, whole)
      logs = micro_batch.weigh_logs(self._run_step(micro_batch, inputs))
      _offset_seeds(ops.get_default_graph())
      if len(micro_batch.gradients) != len(last.gradients):
        raise reweighing.differs_error("other variables have a gradient")
      calls = micro_batch.batch_norm_calls
      moments = list(map(moving_statistics.to_sums, calls))
      return micro_batch.gradients, moments, logs

    gradient_sums = [
      accumulators.continue_gradient_sum(gradient, self._num_in_loop)
      for gradient in last.gradients
    ]
    moment_sums = [
      accumulators.Sum(moving_statistics.to_sums(call))
      for call in last.batch_norm_calls
    ]
    log_sums = {
      name: accumulators.Sum(array_ops.zeros(shape, dtypes.float64))
      for name, shape in self.analysis.log_shapes.items()
    }
    gradients, moments, self._loop_logs = self._scan(
      compute_terms, (gradient_sums, moment_sums, log_sums)
    )
    for call, sums in zip(last.batch_norm_calls, moments):
      moving_statistics.update_statistics(call, sums)
    return gradients


class _MicroBatch:
  """The `hooks.Listener` that rewrites the step for one micro-batch.

  Attributes:
    gradients: Its share of each variable's gradient, without the Nones.
    batch_norm_calls: The moments from each call of a batch norm layer.
  """

  def __init__(
    self,
    split: _SplitStep,
    whole: reweighing.Whole,
    add_others: Optional[Callable[["_MicroBatch"], List[Gradient]]] = None,
  ) -> None:
    """Starts to follow a trace in the default graph.

    Args:
      split: The step of the whole batch.
      whole: This micro-batch's share, and the counts of the whole batch.
      add_others: For the last micro-batch only, a function that returns its
        `gradients` plus those of all the other micro-batches.
    """
    self._split, self._whole, self._add_others = split, whole, add_others
    self._graph = ops.get_default_graph()
    self._loss_rewrites = iter(split.analysis.loss_rewrites)
    self._mask_count_indices = iter(split.analysis.mask_count_indices)
    self._mean_updates = iter(split.analysis.mean_updates)
    self.skips_update = add_others is None
    self.gradients: List[Gradient] = []
    self.batch_norm_calls: List[hooks.BatchNormCall] = []

  def weigh_logs(self, logs: Mapping[str, Tensor]) -> Dict[str, Tensor]:
    """Returns this micro-batch's share of each log that no metric keeps."""
    shares = {}
    for name, rewrite in self._split.analysis.log_rewrites.items():
      value = reweighing.apply(rewrite, logs[name], self._whole)
      shares[name] = math_ops.cast(value, dtypes.float64) * self._whole.share
    return shares

  def in_step_graph(self) -> bool:
    return ops.get_default_graph() is self._graph

  def on_mean(
    self, values: Tensor, weight: Optional[Scalar], is_static_size: bool
  ) -> Tuple[Tensor, Optional[Scalar]]:
    update, whole = _next_planned(self._mean_updates), self._whole
    if is_static_size:
      weight = self._split.static_batch_size
    if weight is None and not update.is_per_batch:
      return values, None
    if update.weight_rewrite is not None:
      weight = update.weight_rewrite(ops.convert_to_tensor(weight), whole)
    new_weight = math_ops.cast(1 if weight is None else weight, dtypes.float64)
    if update.is_per_batch:
      new_weight *= whole.share
    return reweighing.apply(update.values_rewrite, values, whole), new_weight

  def on_loss(self, loss: Tensor, is_total: bool = False) -> Tensor:
    rewrite = _next_planned(self._loss_rewrites)
    return reweighing.apply(rewrite, loss, self._whole)

  def on_mask(self, mask: Tensor) -> Tensor:
    size = math_ops.cast(array_ops.size(mask), dtypes.float64)
    num_unmasked = self._whole.counts[_next_planned(self._mask_count_indices)]
    return math_ops.div_no_nan(size, num_unmasked * self._whole.share)

  def on_batch_norm(
    self, call: hooks.BatchNormCall, inputs: Tensor, outputs: Tensor
  ) -> None:
    self.batch_norm_calls.append(call)

  def on_update(self, arguments: List[object]) -> None:
    """Does nothing, since the last micro-batch makes the update."""

  def on_gradient(
    self,
    original: compat.OriginalFn,
    tape: backprop.GradientTape,
    target: Tensor,
    sources: object,
    output_gradients: Optional[Tensor] = None,
    *args: object,
    **kwargs: object,
  ) -> object:
    args = (output_gradients, *args)
    if not self.in_step_graph():
      return original(tape, target, sources, *args, **kwargs)
    # The loss is weighed, and not its gradient, so that a float16 backward pass
    # holds the same numbers as the whole batch's.
    with contextlib.nullcontext() if tf_tracing.is_recording(tape) else tape:
      target = nest.map_structure(self._weigh_loss, target)
    flat_sources = nest.flatten(sources)
    if not any(map(compat.is_variable, flat_sources)):
      with patches.direct_calls_to(None):
        return original(tape, target, sources, *args, **kwargs)
    gradients = self._split.differentiate(
      original, tape, target, flat_sources, *args, **kwargs
    )
    summed_indices = [
      i
      for i, (gradient, source) in enumerate(zip(gradients, flat_sources))
      if gradient is not None and compat.is_variable(source)
    ]
    self.gradients = [gradients[i] for i in summed_indices]
    if self._add_others is not None:
      for i, total in zip(summed_indices, self._add_others(self)):
        gradients[i] = total
    return nest.pack_sequence_as(sources, gradients)

  def _weigh_loss(self, loss: Tensor) -> Tensor:
    return self.on_loss(loss) * math_ops.cast(self._whole.share, loss.dtype)


def _next_planned(plans: Iterator[T]) -> T:
  """Returns the dry run's plan for the next loss, mask or metric."""
  try:
    return next(plans)
  except StopIteration:
    raise reweighing.differs_error(
      "it computes more losses or metrics"
    ) from None


def _offset_seeds(loop_body: Graph) -> None:
  """Makes the loop draw other random numbers than the last micro-batch does.

  With a global seed, each graph numbers its random ops from 0. So an op in the
  loop's body has the same seeds as its counterpart outside.
  """
  for op in loop_body.get_operations():
    if tf_graphs.is_stateful(op) and "seed2" in op.node_def.attr:
      if op.get_attr("seed") or op.get_attr("seed2"):
        tf_graphs.set_int_attr(op, "seed2", op.get_attr("seed2") + 2**32)
