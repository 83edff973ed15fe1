"""Builds ops that never run, in order to learn about a user's function.

Such a "dry run" makes the function's variables, and shows the shapes and dtypes
of its outputs and the ops that compute them. It is like `jax.eval_shape`.
"""

import contextlib
from typing import Callable, ContextManager, List, Sequence

from tensorflow.python.framework import func_graph, ops, tensor_spec

from .type_aliases import Tensor, TensorShape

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
    self,
    fn: Callable[..., object],
    examples: Sequence[Tensor],
    shapes: Sequence[TensorShape],
  ) -> List[Tensor]:
    """Builds `fn` in the separate graph, and returns the inputs that it got.

    Afterwards, `graph.variables` lists the variables that `fn` has used.

    Args:
      fn: Takes one tensor for each of `examples`.
      examples: Tensors with the inputs' dtypes.
      shapes: The inputs' shapes.
    """

    def call(*inputs: Tensor) -> List[Tensor]:
      # Branches and loops inherit this. Without it they would lose each write
      # that none of their results needs.
      self.graph._add_control_dependencies = True
      fn(*inputs)
      return []

    specs = [
      tensor_spec.TensorSpec(x, y.dtype) for x, y in zip(shapes, examples)
    ]
    func_graph.func_graph_from_py_func(
      _GRAPH_NAME,
      call,
      None,
      None,
      specs,
      func_graph=self.graph,
      add_control_dependencies=False,
    )
    return self.graph.inputs[: len(specs)]
