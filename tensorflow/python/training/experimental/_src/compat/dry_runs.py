"""Builds ops that never run, in order to learn about a user's function.

Such a "dry run" makes the function's variables, and shows the shapes and dtypes
of its outputs and the ops that compute them. It is like `jax.eval_shape`.
"""

import contextlib
from typing import Callable, ContextManager, List, Sequence

from tensorflow.python.eager import wrap_function
from tensorflow.python.framework import func_graph, ops

from .type_aliases import Tensor

_GRAPH_NAME = "dry_run"


class DryRun:
  """A place for ops that never run. They may use the default graph's tensors.

  Attributes:
    graph: The graph that holds the ops.
  """

  def __init__(self, separate_graph: bool = True) -> None:
    """Starts a dry run.

    Args:
      separate_graph: Whether the ops get a graph of their own. A `tf.function`
        needs that, since it runs every op that writes a variable. A Session
        runs only what is fetched, so there the ops may stay in the default
        graph, where new variables and their regularizers belong.
    """
    self._is_separate = separate_graph
    if separate_graph:
      self.graph = func_graph.FuncGraph(_GRAPH_NAME)
    else:
      self.graph = ops.get_default_graph()

  def building(self) -> ContextManager[object]:
    """Returns a scope whose ops belong to the dry run. It can be reentered."""
    if self._is_separate:
      return self.graph.as_default()
    return contextlib.nullcontext()

  def call_on_placeholders(
    self, fn: Callable[..., object], specs: Sequence[object]
  ) -> None:
    """Builds `fn` in the separate graph, with one input per `TensorSpec`.

    Afterwards, `graph.variables` lists the variables that `fn` has used.
    """

    def call(*inputs: Tensor) -> List[Tensor]:
      fn(*inputs)
      return []

    func_graph.func_graph_from_py_func(
      _GRAPH_NAME,
      call,
      None,
      None,
      specs,
      func_graph=self.graph,
      add_control_dependencies=False,
    )

  def extract_function(
    self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]
  ) -> Callable[..., List[Tensor]]:
    """Returns a function that does run, of just the ops that `outputs` need.

    It must follow `call_on_placeholders`.
    """
    holder = wrap_function.VariableHolder()
    function = wrap_function.WrappedFunction(self.graph, holder)
    return function.prune(list(inputs), list(outputs))
