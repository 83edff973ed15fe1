"""Keeps the state of an `AccumulatingOptimizer` for each graph that it serves.

One optimizer may be used in several graphs, as under Estimator. Each graph gets
its own loss scale and its own window, which sums micro-batches for one update.
"""

from typing import Dict, Optional

from tensorflow.python.framework import ops

from ..compat import tf_graphs
from ..compat.type_aliases import LossScalePolicy, MaybeOp
from ..graph import control_flow
from ..optimizers import scaling, wrapper
from ..utils import per_graph
from . import layer_statistics, status, window


class TrainOp:
  """A graph's latest train op, with its status and its flush op.

  Attributes:
    run: The ops that the window built.
    status: The status after a run of the train op.
  """

  def __init__(self, run: window.Run, may_be_dropped: bool) -> None:
    """`may_be_dropped` marks an eager call that a wrapper may leave out."""
    self.run = run
    self.status = status.ScopedStatus(run.status, may_be_dropped)
    self._graph = tf_graphs.outermost_graph()
    self._flush_op = run.flush

  def flush(self) -> MaybeOp:
    """Returns a flush op. A Session's graph reuses an unconditional one."""
    graph = self._graph
    if graph is None or ops.get_default_graph().building_function:
      return self.run.window.flush()
    if not graph.finalized:
      with graph.as_default():
        if not control_flow.is_unconditional():
          return self.run.window.flush()
        self._flush_op = self._flush_op or self.run.window.flush()
    if self._flush_op is None:
      raise RuntimeError(
        "The graph is finalized. Call `flush()` before the session is made, "
        "and run that op when the input ends."
      )
    return self._flush_op


class GraphState:
  """The state of one optimizer in one graph.

  Attributes:
    loss_scale: The graph's loss scale, once a loss has been scaled.
    loss_divisor: The number by which `compute_gradients` divided the loss,
      which under Estimator is the number of replicas.
    scaled: The last result of `compute_gradients`, scaled and unscaled.
    keywords: The last keywords for the inner optimizer's `apply_gradients`.
    window: The window, once there have been gradients.
    train_op: The last result of `apply_gradients`.
  """

  def __init__(self) -> None:
    self.loss_scale: Optional[LossScalePolicy] = None
    self.loss_divisor: Optional[int] = None
    self.scaled: Optional[scaling.ScaledGradients] = None
    self.keywords: Dict[str, object] = {}
    self.window: Optional[window.Window] = None
    self.train_op: Optional[TrainOp] = None


class GraphStates(per_graph.PerGraph[GraphState]):
  """An optimizer's `GraphState` for each graph.

  Attributes:
    statistics: For each graph, the statistics that layers offer to its window.
  """

  def __init__(self) -> None:
    super().__init__(GraphState)
    self.statistics = per_graph.PerGraph(layer_statistics.Registry)

  def loss_divisor(self) -> int:
    """Returns the number by which Estimator has the loss divided."""
    return self.current().loss_divisor or tf_graphs.estimator_loss_divisor()

  def require_train_op(self, feature: str) -> TrainOp:
    """Returns the train op, or raises an error that `feature` needs one."""
    state = self.find()
    if state is None or state.train_op is None:
      raise status.not_built_error(feature)
    return state.train_op


def find_graph_states(opt: object) -> Optional[GraphStates]:
  """Returns the states of the accumulating optimizer in a stack of wrappers."""
  states = wrapper.traits_of(wrapper.find_accumulator(opt)).graph_states
  return states if isinstance(states, GraphStates) else None
