"""The base of our optimizer wrappers, which passes every call inward."""

import contextlib
import inspect
from typing import Any, Callable, Iterator, List, Optional

from absl import logging
from tensorflow.python.eager import context
from tensorflow.python.framework import ops
from tensorflow.python.training import optimizer

from ..base import tf_compat
from ..gradients import gradient_ops
from . import nesting as stack


class Wrapper(optimizer.Optimizer):
  """An optimizer around another, with the slots of that one and no others."""

  def __init__(
    self, opt: optimizer.Optimizer, name: Optional[str] = None
  ) -> None:
    check_optimizer(opt)
    super().__init__(tf_compat.uses_locking(opt), name or opt.get_name())
    self._optimizer = opt
    tf_compat.track(self, opt, "base_optimizer")

  @property
  def inner_optimizer(self) -> optimizer.Optimizer:
    """The optimizer that this one wraps."""
    return self._optimizer

  def _around(self, opt: optimizer.Optimizer) -> "Wrapper":
    """A wrapper like this one around `opt`, or itself if that cannot be."""
    return self

  @tf_compat.no_autograph
  def compute_gradients(
    self,
    loss: Any,
    var_list: Any = None,
    gate_gradients: int = optimizer.Optimizer.GATE_OP,
    aggregation_method: Any = None,
    colocate_gradients_with_ops: bool = False,
    grad_loss: Any = None,
  ) -> gradient_ops.Pairs:
    """As stock. Gradients come unscaled, and if scaled, in float32 or wider."""
    return self._differentiate(
      lambda changed_loss: self._optimizer.compute_gradients(
        changed_loss,
        var_list=var_list,
        gate_gradients=gate_gradients,
        aggregation_method=aggregation_method,
        colocate_gradients_with_ops=colocate_gradients_with_ops,
        grad_loss=grad_loss,
      ),
      loss,
    )

  def _differentiate(
    self, inner: Callable[[Any], gradient_ops.Pairs], loss: Any
  ) -> gradient_ops.Pairs:
    """Returns the gradients of `loss`; `inner` maps a loss to gradients."""
    return inner(loss)

  @tf_compat.no_autograph
  def apply_gradients(
    self,
    grads_and_vars: Any,
    global_step: Any = None,
    name: Optional[str] = None,
    *,
    weight: Any = None,
  ) -> Any:
    """As stock; `weight` goes to an `AccumulatingOptimizer` inside."""
    self._check_takes_weight(weight)
    extra = {} if weight is None else {"weight": weight}
    return self._optimizer.apply_gradients(
      grads_and_vars, global_step=global_step, name=name, **extra
    )

  @tf_compat.no_autograph
  def minimize(
    self,
    loss: Any,
    global_step: Any = None,
    var_list: Any = None,
    gate_gradients: int = optimizer.Optimizer.GATE_OP,
    aggregation_method: Any = None,
    colocate_gradients_with_ops: bool = False,
    name: Optional[str] = None,
    grad_loss: Any = None,
    *,
    weight: Any = None,
  ) -> Any:
    """As stock; `weight` is how many items `loss` is the mean of."""
    pairs = self.compute_gradients(
      loss,
      var_list=var_list,
      gate_gradients=gate_gradients,
      aggregation_method=aggregation_method,
      colocate_gradients_with_ops=colocate_gradients_with_ops,
      grad_loss=grad_loss,
    )
    return self._apply_own(loss, pairs, global_step, name, weight)

  def _apply_own(
    self, loss: Any, pairs: Any, global_step: Any, name: Any, weight: Any
  ) -> Any:
    """Applies gradients of `loss` that nobody else has seen."""
    extra = {} if weight is None else {"weight": weight}
    return self.apply_gradients(pairs, global_step, name, **extra)

  def _check_takes_weight(self, weight: Any) -> None:
    if weight is not None and stack.accumulator(self._optimizer) is None:
      raise ValueError(
        "`weight` weighs micro-batches within a window, and this stack has "
        "none. Wrap an AccumulatingOptimizer, or leave `weight` out."
      )

  def get_slot(self, var: Any, name: str) -> Any:
    return self._optimizer.get_slot(var, name)

  def get_slot_names(self) -> List[str]:
    # A Checkpoint asks every optimizer, and refuses a slot that two list.
    frame: Any = inspect.currentframe()
    if tf_compat.lists_slots_to_save(frame.f_back.f_code.co_name):
      return []
    return self._optimizer.get_slot_names()

  def variables(self) -> List[Any]:
    return list(self._optimizer.variables())


def check_optimizer(opt: Any) -> None:
  if not isinstance(opt, optimizer.Optimizer):
    raise ValueError(
      f'"opt" must be an instance of Optimizer, but got: {type(opt)}. Pass a '
      "tf.compat.v1.train optimizer; Keras optimizers are not supported."
    )


def check_replica_context() -> None:
  if tf_compat.distribute.in_cross_replica_context():
    raise ValueError(
      "apply_gradients() must be called in a replica context. Call it through "
      "`strategy.run` or `call_for_each_replica`."
    )


@contextlib.contextmanager
def as_if_unwrapped(outer_name_scope: str) -> Iterator[None]:
  """Hides a `cond` from what is built inside it.

  Variables get the names that they would have outside, and no op that cannot
  be fetched is left in a collection.
  """
  if context.executing_eagerly():
    yield
    return
  graph = ops.get_default_graph()
  train_ops = graph.get_collection_ref(ops.GraphKeys.TRAIN_OP)
  summaries = graph.get_collection_ref(ops.GraphKeys.SUMMARIES)
  train_op_count, summary_count = len(train_ops), len(summaries)
  with graph.name_scope(outer_name_scope):
    yield
  if summaries[summary_count:]:
    logging.warning(
      "Summaries made during an update cannot be fetched, and are dropped: "
      "%s. Assign the value to a variable, and summarise that.",
      [summary.name for summary in summaries[summary_count:]],
    )
  del train_ops[train_op_count:], summaries[summary_count:]


def add_train_op(op: Any) -> None:
  if not context.executing_eagerly():
    ops.add_to_collection(ops.GraphKeys.TRAIN_OP, op)
