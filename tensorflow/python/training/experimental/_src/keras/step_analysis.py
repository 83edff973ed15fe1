"""A trace of a model's step that never runs, and shows how to split it.

It builds the model, refuses what micro-batches would get wrong, and finds the
rewrite of each loss and what these must know of the whole batch.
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
from ..compat import tf_graphs, tf_tracing, tf_variables
from ..compat.type_aliases import (
  Gradient,
  Operation,
  Scalar,
  Tensor,
  TensorShape,
)
from ..graph import traversal, variable_access
from . import compat, hooks, moving_statistics, patches

_ABOUT_NONE = re.compile(r"None values|NoneType|convert.*\[None")
Step = Callable[[Sequence[Tensor]], object]


class MeanUpdate(NamedTuple):
  """How to give a `Mean` metric a micro-batch.

  Attributes:
    is_pooled: Whether it gets one value for a batch, and not one per example.
    values: The rewrite of that.
    weight: The rewrite of its weight, to the whole batch's.
  """

  is_pooled: bool
  values: reweighing.Rewrite
  weight: reweighing.Rewrite


class StepAnalysis:
  """What the trace showed.

  Attributes:
    rewrites: One for each loss and each differentiated tensor, in order.
    masks: For each masked mean, in order, the index of its count of items.
    means: One for each update of a `Mean` metric, in order.
    logs: The rewrite for each log that comes from the batch and no metric.
    log_shapes: The shape of each of those.
    trains: Whether the step takes the gradient by some variables.
  """

  holds_update = True

  def __init__(
    self,
    model: compat.Model,
    step: Step,
    batch: Sequence[Tensor],
    batch_norm: str,
  ) -> None:
    self._model = model
    self._batch_norm = batch_norm
    self._has_norm = self._has_late_norm = False
    self._updated: Optional[Operation] = None
    self._mixed: Optional[ValueError] = None
    self.rewrites: List[reweighing.Rewrite] = []
    self.masks: List[int] = []
    self.means: List[MeanUpdate] = []
    self._unaveraged: List[str] = []
    self._gradients: List[Gradient] = []
    self.logs: Dict[str, reweighing.Rewrite] = {}
    self.log_shapes: Dict[str, TensorShape] = {}
    self.trains = False

    def run(*inputs: Tensor) -> None:
      self._graph, self._inputs = ops.get_default_graph(), inputs
      self._on = dependence.Dependence(self._graph, inputs)
      self._finder = mixing.Finder(self._on)
      self._reader = reweighing.Reader(self._finder)
      self._start = control_flow_ops.no_op()
      with hooks.listening(model, self):
        try:
          logs = step(inputs)
        except (TypeError, ValueError) as error:
          if not _ABOUT_NONE.search(str(error)):
            raise
          raise _unsplittable(
            "seems to need the static batch size, `x.shape[0]`, where it must "
            f"use `tf.shape(x)[0]`. It raised: {error}"
          ) from error
      if self._mixed is not None and not self.trains:
        raise self._mixed
      if self._has_late_norm or (self._has_norm and not self.trains):
        raise _unsplittable("runs batch norm in training mode for no gradient")
      self._read_logs(logs)
      self._warn_of_added_losses()
      self._warn_of_padding()

    tf_tracing.trace(
      run,
      [
        tensor_spec.TensorSpec(
          TensorShape([None]).concatenate(t.shape[1:]), t.dtype
        )
        for t in batch
      ],
    )
    self._check_writes()  # Only a finished graph lists its variables.
    self._warn_of_late_reads()

  def counter(self) -> Optional[Callable[..., List[Tensor]]]:
    """Maps a micro-batch and its share to its part of each count."""
    counts = self._reader.counts
    if not counts:
      return None
    tensors = [count.tensor for count in counts]
    compute = tf_tracing.prune_graph(self._graph, self._inputs, tensors)

    def parts(batch: Sequence[Tensor], share: Tensor) -> List[Tensor]:
      wide = [math_ops.cast(x, dtypes.float64) for x in compute(*batch)]
      return [x * share if c.is_mean else x for x, c in zip(wide, counts)]

    return parts

  def is_here(self) -> bool:
    return ops.get_default_graph() is self._graph

  def on_loss(self, loss: Tensor, is_total: bool = False) -> Tensor:
    rewrite = None
    if self._on.varies(loss) and loss.shape.is_fully_defined():
      try:
        rewrite = self._reader.read(loss)
        self._reader.note_replaced(loss)
      except reweighing.MixingError as error:
        # If it is trained on, reading the gradient's target raises it again.
        if is_total:
          self._mixed = error
    self.rewrites.append(rewrite)
    return loss

  def on_mean(
    self, values: Tensor, weight: Optional[Scalar], is_static_size: bool
  ) -> Tuple[Tensor, Optional[Scalar]]:
    is_pooled = values.shape.is_fully_defined()
    of_values = of_weight = None
    try:
      if is_pooled and self._on.varies(values):
        of_values = self._reader.read(values)
      if tf_graphs.is_symbolic(weight) and self._on.varies(weight):
        of_weight = self._reader.read_whole(weight)
    except reweighing.MixingError:
      self._unaveraged.append(values.op.name)
    if is_pooled and self._follows_gradient(values):
      self._unaveraged.append(values.op.name)
    elif not is_pooled and self._on.varies(values):
      met = self._finder.meeting(values)
      self._unaveraged += [met.name] if met else []
    self.means.append(MeanUpdate(is_pooled, of_values, of_weight))
    return values, weight

  def on_mask(self, mask: Tensor) -> Tensor:
    self.masks.append(self._reader.count(math_ops.count_nonzero(mask)))
    return constant_op.constant(1.0)

  def on_batch_norm(self, moments: hooks.Moments, x: Tensor, y: Tensor) -> None:
    self._has_late_norm |= self.trains
    moving_statistics.check(moments, self._batch_norm, not self.is_here())
    self._finder.excuse(y, x)
    self._has_norm = True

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
    flat = nest.flatten(sources)
    if self.is_here():
      for loss in nest.flatten(target):
        self.rewrites.append(self._read_target(loss))
    if not self.is_here() or not any(map(compat.is_variable, flat)):
      with patches.directed_to(None):
        found = stock(tape, target, sources, output_gradients, *args, **kwargs)
      for gradient, source in zip(nest.flatten(found), flat):
        # Its 1 / n is made the whole batch's by weighing the target.
        if self._on.varies(gradient) and self._on.varies(source):
          self._finder.excuse(gradient, source)
      return found
    if self.trains:
      raise _unsplittable("takes more than one gradient by its variables")
    if any(map(self._on.varies, nest.flatten(output_gradients))):
      raise _unsplittable("gives its tape `output_gradients` from the batch")
    self.trains = True
    self._gradients = list(map(_stand_in, flat))
    return nest.pack_sequence_as(sources, self._gradients)

  def on_update(self, arguments: List[object]) -> None:
    if not self.trains or not self.is_here():
      raise _unsplittable(
        "has an update that does not follow a `tf.GradientTape` in the step "
        "itself, outside any `tf.cond` or inner `tf.function`"
      )
    self._updated = self._updated or control_flow_ops.no_op()
    flat = nest.flatten(arguments)
    values = [getattr(x, "values", x) for x in flat]
    if any(map(self._on.varies, values)):
      raise _unsplittable(
        "gives the optimizer something from the batch beside the gradient, "
        "such as a divisor, which belongs in the loss"
      )

  def _read_target(self, loss: Tensor) -> reweighing.Rewrite:
    if not self._on.varies(loss):
      return None
    if loss.shape.ndims and not loss.shape.is_fully_defined():
      return self._reader.read_summed(loss)
    rewrite = self._reader.read(loss)
    for op in self._reader.unread[:1]:
      tf_logging.warning(
        "A part of the loss is hidden in `%s` (%s), and is taken to be a mean "
        "over examples. If it is a sum or has a mask, the weights will differ "
        "from the whole batch's: compute it outside any inner `tf.function`, "
        "`tf.cond` or loop.",
        op.name,
        op.type,
      )
    return rewrite

  def _read_logs(self, logs: object) -> None:
    named = logs if isinstance(logs, Mapping) else {"": logs}
    for name, value in named.items():
      if not any(map(self._on.varies, nest.flatten(value))):
        continue
      if not (
        named is logs
        and tf_graphs.is_symbolic(value)
        and value.dtype.is_floating
        and value.shape.is_fully_defined()
      ):
        raise _unsplittable(
          f"returns a log, `{name}`, that cannot be averaged and is no metric's"
        )
      self.log_shapes[name] = value.shape
      try:
        self.logs[name] = self._reader.read(value)
      except reweighing.MixingError:
        self._unaveraged.append(name)
        self.logs[name] = None
    if self._unaveraged and self._mixed is None:
      tf_logging.warning(
        "The logged value `%s` is no mean or sum over examples, so the history "
        "shows the mean of its values for the micro-batches. The weights are "
        "not affected.",
        self._unaveraged[0],
      )

  def _follows_gradient(self, value: Tensor) -> bool:
    sources = {gradient.op for gradient in self._gradients}
    return bool(sources and sources & traversal.ancestors([value.op]))

  def _check_writes(self) -> None:
    """A micro-batch may change only metrics and random state."""
    tallies = set(map(id, compat.metric_variables(self._model)))
    for variable in self._graph.variables:
      whole = tf_variables.distributed_container(variable)
      if id(whole) in tallies or compat.is_random_state(variable.name):
        continue
      if not all(
        map(_initializes, variable_access.writers_since(self._start, variable))
      ):
        raise _unsplittable(
          f"writes the variable `{whole.name}`, which would happen once for "
          "each micro-batch. If a metric or an optimizer owns it, make that an "
          "attribute of the model. Else write it in a callback"
        )

  def _warn_of_added_losses(self) -> None:
    # Keras divides an activity regulariser by the batch size.
    added = [
      loss
      for loss in self._model.losses
      if self._on.varies(loss)
      and not (
        loss.op.type in ("RealDiv", "DivNoNan")
        and self._on.varies(loss.op.inputs[1])
      )
    ]
    if added:
      tf_logging.warning(
        "An `add_loss` depends on the inputs (`%s`). The weights are those of "
        "the whole batch only if it is a mean or a sum over examples that do "
        "not affect one another.",
        added[0].op.name,
      )

  def _warn_of_padding(self) -> None:
    for op in self._finder.padding[:1]:
      tf_logging.warning(
        "`%s` pads each micro-batch to its own longest row. Unless the padding "
        "is masked, the weights differ from the whole batch's: pad to a fixed "
        "length, as with `output_sequence_length`.",
        op.name,
      )

  def _warn_of_late_reads(self) -> None:
    mark = self._updated
    if mark is None:
      return
    reads = [
      x
      for variable in self._graph.variables
      if variable.trainable
      for op in variable_access.users_since(mark, variable)
      for x in op.outputs
    ]
    later = traversal.float_descendants(reads, lambda op: True)
    if any(self._on.varies(x) for op in later for x in op.outputs):
      tf_logging.warning(
        "The step runs the model after its update, and there all micro-batches "
        "but one see the weights from before it. What it logs of that differs "
        "from plain `fit`'s. The weights are not affected."
      )


def _initializes(op: Operation) -> bool:
  """Whether `op` is the `cond` that gives a new variable its first value."""
  tests = traversal.ancestors([op.inputs[0].op]) if op.type == "If" else ()
  return any(test.type == "VarIsInitializedOp" for test in tests)


def _stand_in(source: object) -> Gradient:
  """For a gradient, which it would take long to trace."""
  like = compat.raw(source)
  unknown = array_ops.placeholder_with_default(0.0, [])
  return array_ops.broadcast_to(
    math_ops.cast(unknown, getattr(like, "true_dtype", like.dtype)),
    like.shape if like.shape.is_fully_defined() else array_ops.shape(like),
  )


def _unsplittable(what: str) -> ValueError:
  return ValueError(
    f"The model's step cannot be split into micro-batches: it {what}. "
    "`hr.keras.enable_recomputation` saves memory without splitting it."
  )
