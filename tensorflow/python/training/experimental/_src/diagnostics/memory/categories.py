"""Tells what each buffer of a run is for: activations, gradients and so on.

Grappler renames, fuses and inlines ops, so a buffer is recognized by its
producer's inputs and by its readers. Only the backward pass and recomputation
are recognized by their name scopes.
"""

import re
from typing import Dict, Iterable, Set

from ...compat import tf_variables
from ...compat.type_aliases import Variable
from ...graph import name_scopes, op_types
from . import timeline
from .timeline import Buffer, OpRun

# The categories, as reports show them.
VARIABLES = "variables"
SLOTS = "optimizer slots"
GRADIENT_SUMS = "gradient sums"
CONSTANTS = "constants and fed values"
INITIAL_VALUES = "initial values, unless the variables were restored"
ACTIVATIONS = "saved activations"
GRADIENTS = "gradients and the backward pass"
UPDATE = "temporaries of the update"
RECEIVED = "received from other devices"
OTHER = "other temporaries"

# The names of an `AccumulatingOptimizer`'s sums; see docs/checkpoints.md.
_GRADIENT_SUM_NAME = re.compile(r"/(sum|rows|ids)(_\d+)?(/replica_\d+)?$")
_UPDATE_INPUTS = (SLOTS, GRADIENT_SUMS, GRADIENTS, UPDATE)


def is_backward(op_name: str) -> bool:
  """Whether the name is that of an op of the backward pass."""
  in_scope = name_scopes.BACKWARD_PATTERN.search(op_name) is not None
  return in_scope or "_grad/" in op_name


def is_recomputed(op_name: str) -> bool:
  return name_scopes.RECOMPUTE_PATTERN.search(op_name) is not None


class Categorizer:
  """Assigns a category to each buffer of one run.

  Args:
    buffers: The run's buffers, each after the buffers that it was made from.
    trained_variables: The variables that may have slots and gradient sums.
  """

  def __init__(
    self, buffers: Iterable[Buffer], trained_variables: Iterable[Variable]
  ) -> None:
    self._trained_names: Set[str] = {
      copy.name.rpartition(":")[0]
      for variable in trained_variables
      for copy in tf_variables.components(variable)
    }
    self._by_producer: Dict[Buffer, str] = {}
    for buffer in buffers:
      self._by_producer[buffer] = self._categorize_by_producer(buffer)

  def categorize(self, buffer: Buffer, time: float) -> str:
    """Returns the buffer's category at `time`. In-place ops may change it."""
    category = self._by_producer[buffer]
    if not buffer.is_temporary or buffer.is_received:
      return category
    users = [buffer.producer, *(x for x in buffer.readers if x.end <= time)]
    if any(name_scopes.RUNNING_SUM in user.name for user in users):
      return GRADIENT_SUMS
    if category != OTHER:
      return category
    if any(is_backward(reader.name) for reader in buffer.readers):
      return ACTIVATIONS
    if buffer.is_assigned or any(map(self._is_update, buffer.readers)):
      return UPDATE
    return OTHER

  def _categorize_by_producer(self, buffer: Buffer) -> str:
    producer = buffer.producer
    if producer.type == timeline.INITIAL_VALUE:
      return INITIAL_VALUES
    if buffer.is_received:
      return RECEIVED
    if not buffer.is_temporary:
      if producer.type in op_types.VARIABLE:
        return self._categorize_variable(producer.name)
      return CONSTANTS
    if is_backward(producer.name):
      return GRADIENTS
    if is_recomputed(producer.name):
      return ACTIVATIONS
    return UPDATE if self._is_update(producer) else OTHER

  def _is_update(self, op_run: OpRun) -> bool:
    """Whether the op computes with gradients, slots or their results."""
    if op_run.type == timeline.ESTIMATED_UPDATE:
      return True
    if op_run.type in op_types.HANDS_OVER:
      return False
    sources = []
    for buffer in op_run.inputs:
      sources += buffer.producer.inputs if buffer.is_received else [buffer]
    return any(self._by_producer.get(x) in _UPDATE_INPUTS for x in sources)

  def _categorize_variable(self, name: str) -> str:
    # The name of a slot, or of a sum, contains that of its trained variable.
    scopes = name.split("/")
    contained_names = {
      "/".join(scopes[start:stop])
      for stop in range(len(scopes) + 1)
      for start in range(stop)
    }
    is_trained = name in self._trained_names
    if is_trained or contained_names.isdisjoint(self._trained_names):
      return VARIABLES
    return GRADIENT_SUMS if _GRADIENT_SUM_NAME.search(name) else SLOTS
