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
from . import exactness, layer_statistics, status, window


class TrainOp:
  """A graph's latest train op, with its status and its flush op.

  Attributes:
    run: The ops that the window built.
    status: The status after a run of the train op.
  """

  def __init__(self, run: window.Run, may_be_dropped: bool) -> None:
    """Records `run`. See `status.ScopedStatus` for `may_be_dropped`."""
    self.run = run
    self.status = status.ScopedStatus(run.status, may_be_dropped)
    self._graph = tf_graphs.outermost_graph()
    self._flush_op = run.flush

  def flush(self) -> MaybeOp:
    """Returns a flush op.

    In a Session's graph the op is cached, unless it is built under a `cond` or
    a control dependency.
    """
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
    last_gradients: The last gradients from `compute_gradients`, both with and
      without the loss scale.
    apply_kwargs: The last keyword arguments for the inner optimizer's
      `apply_gradients`.
    weigher: Reads the weight of each micro-batch from the graph.
    window: The window, once there have been gradients.
    train_op: The `TrainOp` that the last `apply_gradients` recorded.
  """

  def __init__(self) -> None:
    self.loss_scale: Optional[LossScalePolicy] = None
    self.loss_divisor: Optional[int] = None
    self.last_gradients: Optional[scaling.ScaledGradients] = None
    self.apply_kwargs: Dict[str, object] = {}
    self.weigher = exactness.Weigher(exactness.SESSION_API)
    self.window: Optional[window.Window] = None
    self.train_op: Optional[TrainOp] = None


class GraphStates(per_graph.PerGraph[GraphState]):
  """An optimizer's `GraphState` for each graph.

  Attributes:
    statistics: For each graph, the statistics that layers have registered.
  """

  def __init__(self) -> None:
    super().__init__(GraphState)
    self.statistics = per_graph.PerGraph(layer_statistics.Registry)

  def loss_divisor(self) -> int:
    """Returns the loss's divisor: under Estimator, the number of replicas."""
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
