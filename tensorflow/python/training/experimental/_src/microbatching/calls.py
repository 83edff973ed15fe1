"""Builds a user's function once to learn from, and then in each loop."""

import contextlib
from typing import (
  Callable,
  ContextManager,
  List,
  Optional,
  Sequence,
  Tuple,
  Union,
)

from absl import logging
from tensorflow.python.framework import ops
from tensorflow.python.ops import control_flow_ops, gradients_impl, variables
from tensorflow.python.training import optimizer as optimizer_lib
from tensorflow.python.util import nest

from ..compat import tf_graphs, tf_tracing, tf_variables
from ..compat.type_aliases import GradsAndVars, Nest, Tensor, Variable, VarList
from ..graph import shared_variables, variable_access
from . import batches, copies, isolation

# From a micro-batch and its size to a copy's `result` and `pairs`.
Build = Callable[[Nest, Tensor], Tuple[Nest, GradsAndVars]]


class Calls:
  """The copies of one function, which share the variables of the first.

  Attributes:
    in_function: Whether they are built in a `tf.function`.
    first: A copy that never runs. It shows what the loops must carry.
  """

  def __init__(self, name: str, batch: batches.Batch, build: Build) -> None:
    self._name = name
    self._batch = batch
    self._shared = shared_variables.SharedVariables()
    self._changing: List[Variable] = []
    self.in_function = not tf_graphs.in_session_graph()
    # A function would run the writes of any copy that stood in it.
    self._scratch = tf_tracing.scratch_graph() if self.in_function else None
    with self.rehearsing():
      self.first = self._copy(0, build)
      self._changing = isolation.snapshots_outdated_since(self.first.start)
    if self.first.collected.get(ops.GraphKeys.SUMMARIES):
      logging.warning(
        f"Summaries made in `{name}` cannot be fetched, and are dropped. "
        "Summarise what is returned for the whole batch, or a variable."
      )

  def rehearsing(self) -> ContextManager[object]:
    """Where to build on `first`."""
    scratch = self._scratch
    return contextlib.nullcontext() if scratch is None else scratch.as_default()

  def again(self, index: Tensor, build: Build) -> copies.Copy:
    """A copy in a loop."""
    copy = self._copy(index, build)
    copies.check_alike(self.first, copy)
    return copy

  def check_stands_for_first(self, copy: copies.Copy) -> None:
    if not self.in_function:  # There TensorFlow refuses another call's tensor.
      copies.check_no_leak(self.first, copy)

  def check_replaced(self, results: Sequence[Tensor]) -> None:
    if not self.in_function:
      copies.check_replaced(self.first, list(results))

  def _copy(self, index: Union[int, Tensor], build: Build) -> copies.Copy:
    part, size = self._batch.get(index)
    start = control_flow_ops.no_op()
    with isolation.kept_out_of_collections(part) as taken:
      with self._shared.building():
        with isolation.seeing_earlier_writes(self._changing, size):
          result, pairs = build(part, size)
    copy = copies.Copy(self._name, start, part, result, pairs, taken)
    return copy if self.in_function else copies.with_moving_statistics(copy)


def trained(var_list: VarList, tensors: Sequence[Tensor]) -> List[Variable]:
  """What to differentiate `tensors` by; Keras 3's variables come unwrapped."""
  in_function = not tf_graphs.in_session_graph()
  if var_list is not None:
    found = list(map(tf_variables.unwrap_variable, nest.flatten(var_list)))
  elif in_function:
    found = tf_variables.drop_frozen_weights(
      variable_access.trainable_variables(
        variable_access.handles_needed_by(tensors)
      )
    )
  else:
    found = variables.trainable_variables()
  lost = (
    variable_access.find_variable_outside_function(tensors, found)
    if in_function
    else None
  )
  if lost is not None:
    raise ValueError(
      f"The batch, or a tensor from outside, is computed from {lost.name}, and "
      "in a tf.function that part of its gradient would be lost. Compute it "
      "inside the function that takes the micro-batch, or stop its gradient."
    )
  return found


def differentiate(
  loss: Tensor,
  sources: Sequence[Variable],
  optimizer: Optional[optimizer_lib.Optimizer],
) -> GradsAndVars:
  if optimizer is not None:
    return list(optimizer.compute_gradients(loss, var_list=list(sources)))
  # As in an optimizer, gates keep a weight's gradient from falling behind and
  # holding its inputs.
  found = gradients_impl.gradients(loss, list(sources), gate_gradients=True)
  return list(zip(found, sources))


def as_given(pairs: GradsAndVars, var_list: VarList) -> GradsAndVars:
  """The pairs, with the very objects that the user listed."""
  listed = [] if var_list is None else nest.flatten(var_list)
  given = {id(tf_variables.unwrap_variable(v)): v for v in listed}
  return [(g, given.get(id(v), v)) for g, v in pairs]
