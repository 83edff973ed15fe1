"""Plans how to split a Keras model's step, from a dry run of that step.

The dry run traces the step with an unknown batch size, in a graph that never
runs. It builds the model, and refuses what micro-batches would get wrong. For
each loss, metric and log it finds a "rewrite": a function that turns a
micro-batch's value into one whose mean over micro-batches is the whole batch's
value. A rewrite may need "counts" of the whole batch, such as its number of
unmasked tokens. `analysis/reweighing.py` explains both.
"""

import re
from typing import (
  Callable,
  Dict,
  List,
  Mapping,
  NamedTuple,
  Optional,
  Sequence,
  Tuple,
)

from tensorflow.python.eager import backprop
from tensorflow.python.framework import constant_op, dtypes, ops, tensor_spec
from tensorflow.python.ops import array_ops, control_flow_ops, math_ops
from tensorflow.python.platform import tf_logging
from tensorflow.python.util import nest

from ..analysis import dependence, mixing, reweighing
from ..compat import dry_runs, tf_graphs, tf_variables
from ..compat.type_aliases import (
  Gradient,
  Operation,
  Scalar,
  Tensor,
  TensorShape,
)
from ..graph import traversal, variable_access
from . import compat, hooks, moving_statistics, patches

# A model's step, as a function of the batch's tensors.
Step = Callable[[Sequence[Tensor]], object]

# Matches the errors from code that takes a batch size of None for a number.
_NONE_SIZE_ERROR = re.compile(r"None values|NoneType|convert.*\[None")


class MeanUpdate(NamedTuple):
  """The plan for one update of a `Mean` metric.

  Attributes:
    is_per_batch: Whether the metric gets one value for the batch, and not one
      for each example.
    values_rewrite: The rewrite of that value.
    weight_rewrite: Turns the update's weight into that of the whole batch.
  """

  is_per_batch: bool
  values_rewrite: reweighing.Rewrite
  weight_rewrite: reweighing.Rewrite


class StepAnalysis:
  """Makes the dry run as its `hooks.Listener`, and holds the resulting plan.

  The lists are in the order in which the step makes its calls.

  Attributes:
    loss_rewrites: A rewrite for each loss and each differentiated tensor.
    mask_count_indices: For each masked mean, the index of its count of items.
    mean_updates: A plan for each update of a `Mean` metric.
    log_rewrites: The rewrite for each log that depends on the batch, and that
      no metric keeps.
    log_shapes: The shape of each of those logs.
    trains: Whether the step takes the gradients of some variables.
  """

  skips_update = True

  def __init__(
    self,
    model: compat.Model,
    step: Step,
    batch: Sequence[Tensor],
    batch_norm: str,
  ) -> None:
    self.loss_rewrites: List[reweighing.Rewrite] = []
    self.mask_count_indices: List[int] = []
    self.mean_updates: List[MeanUpdate] = []
    self.log_rewrites: Dict[str, reweighing.Rewrite] = {}
    self.log_shapes: Dict[str, TensorShape] = {}
    self.trains = False
    self._model, self._step = model, step
    self._batch_norm_mode = batch_norm
    self._has_batch_norm = False
    self._has_batch_norm_after_gradient = False
    self._first_update: Optional[Operation] = None
    self._total_loss_error: Optional[ValueError] = None
    self._inexact_logs: List[str] = []
    self._fake_gradients: List[Gradient] = []

    self._dry_run = dry_runs.DryRun()
    self._graph = self._dry_run.graph
    unknown_size = TensorShape([None])
    specs = [
      tensor_spec.TensorSpec(unknown_size.concatenate(x.shape[1:]), x.dtype)
      for x in batch
    ]
    self._dry_run.call_on_placeholders(self._trace_step, specs)
    # These two need the graph's variables, which only a finished trace lists.
    self._check_writes()
    self._warn_of_reads_after_update()

  def make_count_fn(self) -> Optional[Callable[..., List[Tensor]]]:
    """Returns a function that computes a micro-batch's part of each count.

    The function takes the micro-batch's tensors, and its fraction of the
    batch's examples. The result is None if no counts are needed.
    """
    counts = self._loss_reader.counts
    if not counts:
      return None
    compute_counts = self._dry_run.extract_function(
      self._inputs, [count.tensor for count in counts]
    )

    def count_fn(inputs: Sequence[Tensor], share: Tensor) -> List[Tensor]:
      parts = [
        math_ops.cast(x, dtypes.float64) for x in compute_counts(*inputs)
      ]
      return [x * share if c.is_mean else x for x, c in zip(parts, counts)]

    return count_fn

  def in_step_graph(self) -> bool:
    return ops.get_default_graph() is self._graph

  def on_loss(self, loss: Tensor, is_total: bool = False) -> Tensor:
    rewrite = None
    if self._depends_on_batch(loss) and loss.shape.is_fully_defined():
      try:
        rewrite = self._loss_reader.read(loss)
        self._loss_reader.note_replaced(loss)
      except reweighing.MixingError as error:
        # If the step trains on this loss, `on_gradient` raises the error again.
        if is_total:
          self._total_loss_error = error
    self.loss_rewrites.append(rewrite)
    return loss

  def on_mean(
    self, values: Tensor, weight: Optional[Scalar], is_static_size: bool
  ) -> Tuple[Tensor, Optional[Scalar]]:
    is_per_batch = values.shape.is_fully_defined()
    values_rewrite = weight_rewrite = None
    try:
      if is_per_batch and self._depends_on_batch(values):
        values_rewrite = self._loss_reader.read(values)
      if tf_graphs.is_symbolic(weight) and self._depends_on_batch(weight):
        weight_rewrite = self._loss_reader.read_whole(weight)
    except reweighing.MixingError:
      self._inexact_logs.append(values.op.name)
    if is_per_batch and self._depends_on_gradient(values):
      self._inexact_logs.append(values.op.name)
    elif not is_per_batch and self._depends_on_batch(values):
      mixing_op = self._mixing_finder.meeting(values)
      if mixing_op is not None:
        self._inexact_logs.append(mixing_op.name)
    self.mean_updates.append(
      MeanUpdate(is_per_batch, values_rewrite, weight_rewrite)
    )
    return values, weight

  def on_mask(self, mask: Tensor) -> Tensor:
    index = self._loss_reader.count(math_ops.count_nonzero(mask))
    self.mask_count_indices.append(index)
    return constant_op.constant(1.0)

  def on_batch_norm(
    self, call: hooks.BatchNormCall, inputs: Tensor, outputs: Tensor
  ) -> None:
    moving_statistics.check_poolable(
      call.layer, self._batch_norm_mode, is_nested=not self.in_step_graph()
    )
    self._mixing_finder.excuse(outputs, inputs)
    self._has_batch_norm = True
    if self.trains:
      self._has_batch_norm_after_gradient = True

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
    flat_sources = nest.flatten(sources)
    if self.in_step_graph():
      self.loss_rewrites += map(self._plan_target, nest.flatten(target))
      if any(map(compat.is_variable, flat_sources)):
        self._start_training(flat_sources, output_gradients)
        return nest.pack_sequence_as(sources, self._fake_gradients)
    with patches.direct_calls_to(None):
      gradients = original(
        tape, target, sources, output_gradients, *args, **kwargs
      )
    for gradient, source in zip(nest.flatten(gradients), flat_sources):
      # The gradient of an input holds the mean's factor 1 / n. That mixes no
      # examples, since weighing the target makes n the whole batch's size.
      if self._depends_on_batch(gradient) and self._depends_on_batch(source):
        self._mixing_finder.excuse(gradient, source)
    return gradients

  def on_update(self, arguments: List[object]) -> None:
    if not self.trains or not self.in_step_graph():
      raise _unsplittable_error(
        "has an update that does not follow a `tf.GradientTape` in the step "
        "itself, outside any `tf.cond` or inner `tf.function`"
      )
    if self._first_update is None:
      self._first_update = control_flow_ops.no_op()
    values = [getattr(x, "values", x) for x in nest.flatten(arguments)]
    if any(map(self._depends_on_batch, values)):
      raise _unsplittable_error(
        "gives the optimizer something from the batch beside the gradient, "
        "such as a divisor, which belongs in the loss"
      )

  def _trace_step(self, *inputs: Tensor) -> None:
    """Calls the step on the dry run's placeholders."""
    self._inputs = inputs
    self._dependence = dependence.Dependence(self._graph, inputs)
    self._mixing_finder = mixing.Finder(self._dependence)
    self._loss_reader = reweighing.Reader(self._mixing_finder)
    self._start = control_flow_ops.no_op()
    with hooks.intercept_step(self._model, self):
      try:
        logs = self._step(inputs)
      except (TypeError, ValueError) as error:
        if not _NONE_SIZE_ERROR.search(str(error)):
          raise
        raise _unsplittable_error(
          "seems to need the static batch size, `x.shape[0]`, where it must "
          f"use `tf.shape(x)[0]`. It raised: {error}"
        ) from error
    if self._total_loss_error is not None and not self.trains:
      raise self._total_loss_error
    if self._has_batch_norm_after_gradient or (
      self._has_batch_norm and not self.trains
    ):
      raise _unsplittable_error(
        "runs batch norm in training mode for no gradient"
      )
    self._plan_logs(logs)
    self._warn_of_inexact_logs()
    self._warn_of_added_losses()
    self._warn_of_padding()

  def _start_training(
    self, sources: Sequence[object], output_gradients: Optional[Tensor]
  ) -> None:
    """Notes that the step asks for the gradients of its variables."""
    if self.trains:
      raise _unsplittable_error("takes more than one gradient by its variables")
    if any(map(self._depends_on_batch, nest.flatten(output_gradients))):
      raise _unsplittable_error(
        "gives its tape `output_gradients` from the batch"
      )
    self.trains = True
    self._fake_gradients = list(map(_make_fake_gradient, sources))

  def _plan_target(self, loss: Tensor) -> reweighing.Rewrite:
    """Returns the rewrite for a tensor that the tape differentiates."""
    if not self._depends_on_batch(loss):
      return None
    if loss.shape.ndims and not loss.shape.is_fully_defined():
      return self._loss_reader.read_summed(loss)  # The tape adds the rows up.
    rewrite = self._loss_reader.read(loss)
    if self._loss_reader.unread:
      op = self._loss_reader.unread[0]
      tf_logging.warning(
        "A part of the loss is hidden in `%s` (%s), and is taken to be a mean "
        "over examples. If it is a sum or has a mask, the weights will differ "
        "from the whole batch's: compute it outside any inner `tf.function`, "
        "`tf.cond` or loop.",
        op.name,
        op.type,
      )
    return rewrite

  def _plan_logs(self, logs: object) -> None:
    """Finds a rewrite for each returned value that depends on the batch."""
    has_names = isinstance(logs, Mapping)
    named_logs = logs if isinstance(logs, Mapping) else {"": logs}
    for name, value in named_logs.items():
      if not any(map(self._depends_on_batch, nest.flatten(value))):
        continue
      if not (
        has_names
        and tf_graphs.is_symbolic(value)
        and value.dtype.is_floating
        and value.shape.is_fully_defined()
      ):
        raise _unsplittable_error(
          f"returns a log, `{name}`, that cannot be averaged and is no metric's"
        )
      self.log_shapes[name] = value.shape
      try:
        self.log_rewrites[name] = self._loss_reader.read(value)
      except reweighing.MixingError:
        self._inexact_logs.append(name)
        self.log_rewrites[name] = None

  def _depends_on_batch(self, value: object) -> bool:
    return self._dependence.varies(value)

  def _depends_on_gradient(self, value: Tensor) -> bool:
    if not self._fake_gradients:
      return False
    ancestors = traversal.ancestors([value.op])
    return any(gradient.op in ancestors for gradient in self._fake_gradients)

  def _check_writes(self) -> None:
    """Refuses a step that changes any variable but metrics and random state."""
    metric_ids = set(map(id, compat.metric_variables(self._model)))
    for variable in self._graph.variables:
      container = tf_variables.distributed_container(variable)
      if id(container) in metric_ids or compat.is_random_state(variable.name):
        continue
      writers = variable_access.writers_since(self._start, variable)
      if not all(map(_is_initializer, writers)):
        raise _unsplittable_error(
          f"writes the variable `{container.name}`, which would happen once "
          "for each micro-batch. If a metric or an optimizer owns it, make "
          "that an attribute of the model. Else write it in a callback"
        )

  def _warn_of_inexact_logs(self) -> None:
    if self._inexact_logs and self._total_loss_error is None:
      tf_logging.warning(
        "The logged value `%s` is no mean or sum over examples, so the history "
        "shows the mean of its values for the micro-batches. The weights are "
        "not affected. For an exact value, use a metric that keeps its own "
        "sums.",
        self._inexact_logs[0],
      )

  def _warn_of_added_losses(self) -> None:
    for loss in self._model.losses:
      if self._depends_on_batch(loss) and not self._is_activity_penalty(loss):
        tf_logging.warning(
          "An `add_loss` depends on the inputs (`%s`). The weights are those "
          "of the whole batch only if it is a mean or a sum over examples that "
          "do not affect one another.",
          loss.op.name,
        )
        return

  def _is_activity_penalty(self, loss: Tensor) -> bool:
    """Whether `loss` is divided by the batch size, as Keras does to these."""
    is_quotient = loss.op.type == "RealDiv" or loss.op.type == "DivNoNan"
    return is_quotient and self._depends_on_batch(loss.op.inputs[1])

  def _warn_of_padding(self) -> None:
    if self._mixing_finder.padding:
      tf_logging.warning(
        "`%s` pads each micro-batch to its own longest row. Unless the padding "
        "is masked, the weights differ from the whole batch's: pad to a fixed "
        "length, as with `output_sequence_length`.",
        self._mixing_finder.padding[0].name,
      )

  def _warn_of_reads_after_update(self) -> None:
    if self._first_update is None:
      return
    reads = [
      x
      for variable in self._graph.variables
      if variable.trainable
      for op in variable_access.users_since(self._first_update, variable)
      for x in op.outputs
    ]
    readers = traversal.float_descendants(reads)
    if any(self._depends_on_batch(x) for op in readers for x in op.outputs):
      tf_logging.warning(
        "The step runs the model after its update, and there all micro-batches "
        "but one see the weights from before it. What it logs of that differs "
        "from plain `fit`'s. The weights are not affected."
      )


def _is_initializer(op: Operation) -> bool:
  """Whether `op` is the `cond` that gives a new variable its first value."""
  if op.type != "If":
    return False
  predicate_ops = traversal.ancestors([op.inputs[0].op])
  return any(x.type == "VarIsInitializedOp" for x in predicate_ops)


def _make_fake_gradient(source: object) -> Gradient:
  """Returns a stand-in for a gradient, which would take long to trace."""
  variable = compat.unwrap_variable(source)
  unknown = array_ops.placeholder_with_default(0.0, [])
  # Under a mixed policy, a Keras 2 variable's `dtype` is not its gradient's.
  dtype = getattr(variable, "true_dtype", variable.dtype)
  is_static = variable.shape.is_fully_defined()
  return array_ops.broadcast_to(
    math_ops.cast(unknown, dtype),
    variable.shape if is_static else array_ops.shape(variable),
  )


def _unsplittable_error(reason: str) -> ValueError:
  return ValueError(
    f"The model's step cannot be split into micro-batches: it {reason}. "
    "`hr.keras.enable_recomputation` saves memory without splitting it."
  )
