"""Reads the state of a window along with the user's own `Session.run` calls.

A *window* is the group of micro-batches that add up to one update. It closes
after its last micro-batch, or when a *flush* op applies it early.
"""

from typing import (
  Any,
  Dict,
  FrozenSet,
  List,
  Mapping,
  NamedTuple,
  Optional,
  Sequence,
)

from tensorflow.python.framework import constant_op, dtypes, ops
from tensorflow.python.ops import math_ops
from tensorflow.python.training import optimizer as optimizer_lib
from tensorflow.python.training import training_util
from tensorflow.python.util import nest

from ...accumulation import window
from ...compat import tf_compat, tf_graphs, tf_variables
from ...compat.type_aliases import Operation, Session, Tensor
from ...distribute import replicas
from ...graph import control_deps, placement, traversal
from ...optimizers import nesting, wrapper

_COUNTERS = ("micro_step", "updates", "skipped_updates", "loss_scale")


class Reading(NamedTuple):
  """The numbers that one run has fetched.

  Only a training run has the fields from `applied` on.

  Attributes:
    micro_step: The number of micro-batches in the open window.
    updates: The number of windows that were applied.
    skipped_updates: The number of windows that were skipped.
    loss_scale: The current loss scale.
    global_step: The global step if the graph has one, and else `updates`.
    applied: Whether the run closed a window, and applied it.
    skipped: Whether the run closed a window, and skipped it.
    weight: The total weight of that window.
    gradient_norm: The norm of that window's gradient.
    added_weight: The weight of the run's micro-batches, in this process.
    added_loss: Their loss times their weight, if the loss is known.
  """

  micro_step: int
  updates: int
  skipped_updates: int
  loss_scale: float
  global_step: int
  applied: bool = False
  skipped: bool = False
  weight: float = 0.0
  gradient_norm: float = 0.0
  added_weight: Optional[float] = None
  added_loss: Optional[float] = None


class RunEffects(NamedTuple):
  """Whether a run adds a micro-batch, and the flushes that it may run."""

  trains: bool
  flushes: List[Operation]


def list_replica_losses(loss: object) -> List[Tensor]:
  """Returns a user's `loss`; in replica context, that of every replica."""
  losses = list(getattr(loss, "values", [loss]))
  if not all(tf_graphs.is_symbolic(x) and x.dtype.is_floating for x in losses):
    raise ValueError(f"`loss` must be a floating tensor or None, got {loss!r}.")
  if (
    tf_compat.distribute.in_cross_replica_context()
    or replicas.num_replicas_in_sync() == 1
  ):
    return losses
  # The list comes back in a function, or each replica would get only its item.
  get_losses = replicas.merge_call(lambda xs: lambda: list(xs), losses[0])
  return get_losses()


class WindowReader:
  """Builds the fetches for a `Reading` in the default graph.

  Args:
    optimizer: An `AccumulatingOptimizer`, or a wrapper around one.
    run: The ops that the window has built for the train op.
    losses: One loss for each local replica, or one for all. If it is None, the
      losses that `minimize` was given are used.
    loss_divisor: The number that Estimator divides each replica's loss by.

  Attributes:
    training_fetches: The fields of a `Reading`, to fetch with the train op.
      They must not be fetched otherwise, since that would train.
    may_lag: Whether those fields are only counters that may be a run behind.
  """

  def __init__(
    self,
    optimizer: optimizer_lib.Optimizer,
    run: window.Run,
    losses: Optional[Sequence[Tensor]],
    loss_divisor: int,
  ) -> None:
    self._graph = ops.get_default_graph()
    self._outcome_op = run.outcome.op
    self._flush_outcomes = run.window.flushes
    self._effects: Dict[FrozenSet[Operation], RunEffects] = {}

    accumulator: Any = wrapper.find_accumulator(optimizer)
    counters = _get_fields(accumulator.counters, *_COUNTERS)
    for layer in wrapper.walk_optimizers(optimizer):
      loss_scale = wrapper.traits_of(layer).skip_policy
      if loss_scale is not None:
        counters["loss_scale"] = loss_scale()
    self._counter_fetches = _build_fetches(counters, {})
    try:
      status = accumulator.status
    except ValueError:  # The window is inside another wrapper's `cond`.
      self.training_fetches, self.may_lag = self._counter_fetches, True
      return
    fields = _get_fields(status, "applied", "skipped", *_COUNTERS)
    if nesting.is_scale_optimizer(optimizer):
      fields["loss_scale"] = counters["loss_scale"]
    totals = _get_fields(status, "weight", "gradient_norm")
    totals.update(_sum_micro_batches(run, losses, loss_divisor))
    self.training_fetches, self.may_lag = _build_fetches(fields, totals), False

  def read_counters(self, session: Session) -> Reading:
    """Returns a reading from a run of its own, which does not train."""
    return Reading(**session.run(self._counter_fetches))

  def find_effects(self, fetches: object) -> RunEffects:
    """Returns the effects on the window of a run of the user's `fetches`."""
    if self.may_lag:  # The counters are safe to fetch with any run.
      return RunEffects(trains=True, flushes=[])
    flat = nest.flatten(fetches, expand_composites=True)
    elements = [self._graph.as_graph_element(x) for x in flat if x is not None]
    roots = frozenset(getattr(element, "op", element) for element in elements)
    if roots not in self._effects:
      needed = traversal.ancestors(roots)
      # A flush in a functional `cond` is no op of this graph, and may run too.
      flushes = [
        op
        for op in self._flush_outcomes
        if op in needed or op.graph is not self._graph
      ]
      self._effects[roots] = RunEffects(self._outcome_op in needed, flushes)
    return self._effects[roots]

  def find_outcomes(self, flushes: Sequence[Operation]) -> List[Tensor]:
    """Returns the `Outcome` vector of each flush that is not in a `cond`."""
    return [
      self._flush_outcomes[op]
      for op in flushes
      if op in self._flush_outcomes
      and op.graph is self._graph
      and tf_graphs.control_flow_context(op) is None
    ]


def _get_fields(source: object, *names: str) -> Dict[str, Tensor]:
  return {name: getattr(source, name) for name in names}


def _build_fetches(
  fields: Mapping[str, Tensor], totals: Mapping[str, Tensor]
) -> Dict[str, Tensor]:
  """Adds the global step, and brings all the numbers to the host in one copy.

  The `fields` keep their dtypes, and the `totals` arrive as float64.
  """
  global_step = training_util.get_global_step()
  if global_step is None:
    step = fields["updates"]
  else:
    with control_deps.wait_for([fields["updates"]]):
      step = tf_variables.components(global_step)[0].read_value()
  fields = {**fields, "global_step": step}
  scalars = {**fields, **totals}
  fetches = dict(zip(scalars, placement.copy_to_host(list(scalars.values()))))
  with placement.on_host():
    for name, tensor in fields.items():
      fetches[name] = math_ops.cast(fetches[name], tensor.dtype.base_dtype)
  return fetches


def _sum_micro_batches(
  run: window.Run, user_losses: Optional[Sequence[Tensor]], loss_divisor: int
) -> Dict[str, Tensor]:
  """Returns `added_weight` and, if the loss is known, `added_loss`."""
  default = constant_op.constant(1 / run.window.replica_count, dtypes.float64)
  total_weight = math_ops.add_n(
    [default if weight is None else weight for weight in run.weights]
  )
  losses = [
    math_ops.cast(math_ops.reduce_sum(loss), dtypes.float64)
    for loss in user_losses or run.losses
    if loss is not None
  ]
  if not losses:
    return {"added_weight": total_weight}
  if len(losses) == len(run.weights):
    if run.has_read_weights:  # The replicas add up, as their gradients do.
      losses = [x * (run.window.replica_count / loss_divisor) for x in losses]
    total_loss = math_ops.add_n(
      [
        x / loss_divisor if weight is None else math_ops.mul_no_nan(x, weight)
        for x, weight in zip(losses, run.weights)
      ]
    )
  else:  # One loss stands for all replicas.
    total_loss = math_ops.mul_no_nan(losses[0], total_weight)
  return {"added_weight": total_weight, "added_loss": total_loss}
