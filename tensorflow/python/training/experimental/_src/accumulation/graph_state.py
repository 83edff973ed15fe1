"""What an accumulating optimizer has built in each graph that it serves."""

from typing import Dict, Optional

from tensorflow.python.framework import ops

from ..compat import tf_graphs
from ..compat.type_aliases import LossScalePolicy, MaybeOp
from ..graph import control_flow
from ..optimizers import scaling, wrapper
from ..utils import per_graph
from . import layer_statistics, status, window


class TrainOp:
  """The last `Run` of a graph, and what is built beside it.

  Attributes:
    run: What the window built.
    status: Its status.
  """

  def __init__(self, run: window.Run, may_be_dropped: bool) -> None:
    """`may_be_dropped` marks an eager call that a wrapper may leave out."""
    self.run = run
    self.status = status.Published(run.status, may_be_dropped)
    self._graph = tf_graphs.outermost_graph()
    self._flush_op = run.flush

  def flush(self) -> MaybeOp:
    """The flush. In a Session's graph, an unconditional one is built once."""
    graph, target = self._graph, self.run.window
    if graph is None or ops.get_default_graph().building_function:
      return target.flush()
    if not graph.finalized:
      with graph.as_default():
        if not control_flow.is_unconditional():
          return target.flush()
        self._flush_op = self._flush_op or target.flush()
    if self._flush_op is None:
      raise RuntimeError(
        "The graph is finalized. Call `flush()` before the session is made, "
        "and run that op when the input ends."
      )
    return self._flush_op


class GraphState:
  """What one optimizer has built in one graph.

  Attributes:
    loss_scale: This graph's policy, once a loss has been scaled.
    loss_divisor: What Estimator made `compute_gradients` divide the loss by.
    scaled: Both forms of the last result of `compute_gradients`.
    keywords: What `apply_gradients` last had for the inner optimizer.
    window: The engine.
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
  """An optimizer's `Use` of each graph.

  Attributes:
    statistics: Where layers offer what follows each graph's window.
  """

  def __init__(self) -> None:
    super().__init__(GraphState)
    self.statistics = per_graph.PerGraph(layer_statistics.Registry)

  def loss_divisor(self) -> int:
    """What Estimator has made `compute_gradients` divide the loss by."""
    return self.current().loss_divisor or tf_graphs.estimator_loss_divisor()

  def built(self, what: str) -> TrainOp:
    """The train op that `what` needs."""
    use = self.find()
    if use is None or use.train_op is None:
      raise status.not_built_error(what)
    return use.train_op


def find_graph_states(opt: object) -> Optional[GraphStates]:
  """The uses of the accumulating optimizer in the stack `opt`, if any."""
  found = wrapper.traits_of(wrapper.find_accumulator(opt)).windows
  return found if isinstance(found, GraphStates) else None
